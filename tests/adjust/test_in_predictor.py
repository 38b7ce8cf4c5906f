"""Adjusters as ``SetPredictor(adjust=...)``."""

import os

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from svckit import SetPredictor, load_logits
from svckit._utils.threads import count_threads
from svckit.adjust import EMPrior, MatrixScaling, TemperatureScaling

NAMES = np.array(["oak", "ash", "yew", "elm", "fir"])


@pytest.mark.parametrize("method", ["lac", "auto"])
def test_each_adjuster_keeps_coverage_and_round_trips(adjuster, mixture, prior, tmp_path, method):
    (z, y), (test, y_test) = mixture(1500), mixture(2000, seed=1)
    z, test = np.tile(z, adjuster.n_models), np.tile(test, adjuster.n_models)
    predictor = SetPredictor(method, adjust=adjuster, train_counts=prior * 1000, classes=NAMES)
    sets = predictor.fit(z, NAMES[y]).predict(test)
    assert sets[np.arange(len(test)), y_test].mean() == pytest.approx(0.9, abs=0.04)
    assert adjuster.learns_from == "nothing" or predictor.n_tuning_rows_ > 0
    predictor.save(tmp_path / "predictor.npz")
    assert_array_equal(SetPredictor.load(tmp_path / "predictor.npz").predict(test), sets)


@pytest.mark.parametrize("first", ["temperature", "vector", "matrix", "logit_adjustment"])
def test_a_chain_corrects_the_prior_exactly_once(mixture, prior, first):
    z, y = mixture(6000)
    chain = SetPredictor("lac", adjust=[first, "logit_adjustment"], train_counts=prior * 1000)
    once = SetPredictor("lac", adjust="logit_adjustment", train_counts=prior * 1000)
    assert np.mean(chain.fit(z, y).predict(z) == once.fit(z, y).predict(z)) > 0.95


def test_unlabeled_rows_pass_through_the_earlier_adjusters(mixture, prior):
    (z, y), (new, _) = mixture(300), mixture(2000, prior[::-1], seed=1)
    chain = [TemperatureScaling(4.0), EMPrior(prior, unlabeled=4 * new)]
    actual = SetPredictor("lac", adjust=chain).fit(4 * z, y).adjusters_[1].estimated_prior_
    assert_allclose(actual, EMPrior(prior).fit(new).estimated_prior_, atol=1e-4)
    reordered = EMPrior(prior, unlabeled=pd.DataFrame(new, columns=NAMES[::-1]))
    with pytest.raises(ValueError, match="another order"):
        SetPredictor("lac", adjust=reordered, classes=NAMES).fit(z, y)


@pytest.mark.parametrize("name", ["sinkhorn", "otlm"])
def test_sinkhorn_keeps_the_distribution_of_long_tailed_rows(mixture, prior, name):
    z, y = mixture(4000)
    balanced = SetPredictor("lac", adjust=name).fit(z, y)
    assert_allclose(balanced.adjusters_[0].target_prior_, prior, atol=0.04)
    assert balanced.predict(z).sum() < 1.05 * SetPredictor("lac").fit(z, y).predict(z).sum()


def test_coverage_holds_with_an_overfitting_adjuster(mixture):
    distribution = np.full(10, 0.1)
    test, y_test = mixture(500, distribution, prior=distribution, seed=1000)
    overfitting = MatrixScaling(penalty=0.1)
    held_out, reused = [], []
    for seed in range(25):
        z, y = mixture(70, distribution, prior=distribution, seed=seed)
        predictor = SetPredictor("lac", adjust=overfitting, random_state=seed).fit(z, y)
        held_out.append(predictor.evaluate(test, y_test).coverage)
        if seed < 5:
            leaky = SetPredictor("lac").fit(overfitting.fit_transform(z, y), y)
            reused.append(leaky.evaluate(overfitting.transform(test), y_test).coverage)
    assert_allclose(np.mean(held_out), 0.9, atol=0.03)
    assert np.mean(reused) < 0.7  # the leak that the predictor's split prevents


def test_strength_search_does_not_enlarge_real_sets(data_dir):
    data = load_logits(data_dir / "logits/cifar100_lt_small_cnn.npz")
    z, y = data.logits, data.labels
    sizes = [
        SetPredictor("lac", adjust=adjust, train_counts=data.train_counts)
        .fit(z[::2], y[::2])
        .predict(z[1::2])
        .sum()
        for adjust in (None, "rescale_weights")
    ]
    assert sizes[1] < 1.05 * sizes[0]


@pytest.mark.parametrize("n_jobs", [1, 2])
def test_adjusters_follow_n_jobs(mixture, n_jobs, monkeypatch):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 8)
    thread_counts = []

    class RecordingAdjuster(TemperatureScaling):
        def _fit(self, z, labels):
            thread_counts.append(count_threads(None))
            super()._fit(z, labels)

    SetPredictor("lac", adjust=RecordingAdjuster(), n_jobs=n_jobs).fit(*mixture(200))
    assert thread_counts == [n_jobs]
