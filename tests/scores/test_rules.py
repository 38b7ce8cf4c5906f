"""Each decision rule against its definition."""

from itertools import combinations

import numpy as np
import pytest
from scipy.special import softmax

from svckit import SetPredictor, rules
from tests.simulated import coverage, draw

Z, Y = draw(500, 7, signal=1.5)
P = softmax(Z.astype(np.float64), axis=1)
RANK = (-Z).argsort(axis=1).argsort(axis=1) + 1


def predict_sets(method, labels=None, **options):
    return SetPredictor(method, **options).fit(Z, labels).predict(Z)


def test_fixed_top_k_selects_the_first_ranks():
    assert np.array_equal(predict_sets("fixed_top_k", size=3), RANK <= 3)


def test_pointwise_error_is_the_shortest_prefix():
    sizes = (np.sort(P, axis=1)[:, ::-1].cumsum(axis=1) < 0.8).sum(axis=1, keepdims=True) + 1
    assert np.array_equal(predict_sets("pointwise_error", alpha=0.2), sizes >= RANK)
    assert predict_sets("pointwise_error", alpha=0.99).any(axis=1).all()


def test_average_size_thresholds_all_probabilities():
    assert np.array_equal(predict_sets("average_size", size=2), np.sort(P, axis=None)[-1000] <= P)


def test_average_error_has_no_correction():
    assert (
        coverage(predict_sets("average_error", Y), Y) == 0.9 < coverage(predict_sets("lac", Y), Y)
    )


def test_penalized_thresholds_the_probability():
    assert np.array_equal(predict_sets(rules.Penalized(0.2)), P >= 0.2)


def test_hybrid_size_keeps_the_mean_under_a_cap():
    sizes = predict_sets(rules.HybridSize(3), size=2.5).sum(axis=1)
    assert (sizes.mean(), sizes.max()) == (2.5, 3)
    assert np.array_equal(
        predict_sets(rules.HybridSize(7), size=2), predict_sets("average_size", size=2)
    )


def test_hybrid_error_contains_the_pointwise_set():
    sets = predict_sets(rules.HybridError(0.3), Y)
    assert (sets >= predict_sets("pointwise_error", alpha=0.3)).all()
    assert coverage(sets, Y) == pytest.approx(0.9, abs=0.005)


@pytest.mark.parametrize("beta", [0.5, 1, 3])
def test_f_beta_maximizes_the_expected_score(beta):
    def compute_f_beta(sets):
        return (1 + beta**2) * (P * sets).sum() / (beta**2 * len(P) + sets.sum())

    predictor = SetPredictor(rules.FBeta(beta)).fit(Z)
    optimum = compute_f_beta(predictor.predict(Z))
    assert optimum == pytest.approx((1 + beta**2) * np.exp(-predictor.threshold_), rel=1e-5)
    assert optimum >= max(compute_f_beta(t <= P) for t in np.linspace(0.01, 0.9, 90)) - 1e-9


@pytest.mark.parametrize(
    ("name", "gain"),
    [
        ("u65", lambda j: 1.6 / j - 0.6 / j**2),
        ("u80", lambda j: 2.2 / j - 1.2 / j**2),
        ("f1", lambda j: 2 / (1 + j)),
        ("precision", lambda j: 1 / j),
    ],
)
def test_utility_matches_enumeration(name, gain):
    subsets = np.array(
        [np.isin(range(7), c) for j in range(1, 8) for c in combinations(range(7), j)]
    )
    optimum = subsets[(P @ subsets.T * gain(subsets.sum(axis=1))).argmax(axis=1)]
    assert np.array_equal(predict_sets(rules.Utility(name)), optimum)


@pytest.mark.parametrize(
    "name", ["pointwise_error", "average_error", "penalized", "f_beta", "utility"]
)
def test_rules_have_no_guarantee(name):
    guarantee = SetPredictor(name).fit(Z, Y).guarantee_
    assert guarantee.kind == "none"
    assert guarantee.startswith("No coverage guarantee")
