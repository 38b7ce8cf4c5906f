"""`unknown_label`, and classes that the model has no column for."""

import numpy as np
import pandas as pd
import pytest
import torch

from svckit import CoverageWarning, SetPredictor
from svckit.validation import ColumnMismatchError, InputError, ParameterError, _logits
from tests.simulated import coverage, draw, reaches

NAMES = np.array(list("abcdefghij"))


def draw_open_set(row_count, seed=0):
    """Return the logits of a model that knows 8 of 10 classes, and the class names."""
    z, y = draw(row_count, 10, seed)
    return z[:, :8], NAMES[y]


def fit_open_set(row_count=1500, seed=0, method="lac", **options):
    predictor = SetPredictor(method, classes=NAMES[:8], unknown_label="other", **options)
    return predictor.fit(*draw_open_set(row_count, seed))


@pytest.mark.parametrize("row_count", [150, 1200], ids=["fixed score", "trained score"])
def test_known_and_unknown_rows_each_reach_their_level(row_count):
    z, y = draw_open_set(2000, seed=999)
    labels = np.searchsorted(NAMES, y).clip(max=8)
    known, unknown, false_alarms = [], [], []
    for seed in range(100):
        sets = fit_open_set(row_count, seed).predict(z)
        known.append(coverage(sets[labels < 8], labels[labels < 8]))
        unknown.append(sets[labels == 8, 8].mean())
        false_alarms.append(sets[labels < 8, 8].mean())
    assert reaches(known, 0.89)  # the test rows are fixed, and have their own sampling error
    assert reaches(unknown, 0.885)
    assert np.mean(unknown) < 0.94
    assert np.mean(false_alarms) < 0.5


@pytest.mark.parametrize("options", [{}, {"method": "auto", "coverage": "macro"}])
def test_all_outputs_have_the_unknown_label(options, tmp_path, monkeypatch):
    fit_open_set(train_counts=[9] * 8, **options).save(tmp_path / "p.npz")
    predictor = SetPredictor.load(tmp_path / "p.npz")
    z, y = draw_open_set(300, seed=1)
    sets = predictor.predict(z)
    assert predictor.classes_.tolist() == [*"abcdefgh", "other"]
    assert "'other' at least 90%" in predictor.guarantee_
    assert np.array_equal(predictor.conformity(z) >= -predictor.threshold_, sets)
    assert np.array_equal(predictor.predict_p(z) > 0.1, sets)
    assert np.array_equal(predictor.predict_sparse(z).toarray(), sets)
    assert np.array_equal(predictor.explain(z).query("label == 'other'").in_set, sets[:, 8])
    assert [row[-1:] == ["other"] for row in predictor.predict_labels(z)] == sets[:, 8].tolist()
    assert predictor.evaluate(z, y).class_coverage[8] == sets[y > "h", 8].mean()
    assert np.array_equal(np.vstack([predictor.predict(row) for row in z]), sets)
    monkeypatch.setattr(_logits, "_shares_host_memory", lambda tensor: False)
    assert (predictor.predict(torch.tensor(z)).numpy() != sets).sum() <= 2


@pytest.mark.parametrize("label", [-1, "other"])
def test_unknown_label_with_index_labels(label):
    z, y = draw(1500, 10)
    expected = fit_open_set().predict(z[:, :8])
    for labels in (y, [label if index > 7 else index for index in y.tolist()]):
        predictor = SetPredictor("lac", unknown_label=label).fit(z[:, :8], labels)
        assert np.array_equal(predictor.predict(z[:, :8]), expected)
        assert predictor.classes_.tolist() == [*range(8), label]
        assert predictor.evaluate(z[:, :8], labels).class_rows[8] == (y > 7).sum()


def test_unknown_label_has_its_own_alpha_and_confidence():
    alpha = dict.fromkeys("abcdefgh", 0.2) | {"other": 0.02}
    predictor, (z, y) = fit_open_set(4000, alpha=alpha), draw_open_set(4000, seed=1)
    assert predictor.guarantee_.class_levels["other"] == 0.98
    assert predictor.evaluate(z, y).class_coverage[8] == pytest.approx(0.98, abs=0.015)
    assert fit_open_set(confidence=0.99).threshold_[8] > fit_open_set().threshold_[8]


def test_too_few_unknown_rows_warn():
    with pytest.warns(CoverageWarning, match="'other' is in every set.*at least 9"):
        predictor = fit_open_set(20)
    assert predictor.guarantee_.always_included_classes == ["other"]


def test_invalid_uses_of_unknown_label():
    z, y = draw(300, 8)
    with pytest.raises(InputError, match="every label is a known class"):
        SetPredictor(unknown_label="other").fit(z, y)
    with pytest.raises(InputError, match="No label is a class"):
        SetPredictor(unknown_label="other").fit(z, NAMES[y])
    with pytest.raises(ParameterError, match="not the name of a column"):
        SetPredictor(unknown_label="a", classes=NAMES[:8]).fit(z, y)
    for options in ({"size": 2}, {"coverage": "aci"}):
        with pytest.raises(ParameterError, match="cannot be combined"):
            fit_open_set(**options)


PRIOR = np.array([12, 12, 1, 12, 12, 12, 1, 12, 13, 13]) / 100
HAS_COLUMN = PRIOR > 0.01


def draw_without_columns(row_count, seed=0):
    z, y = draw(row_count, 10, seed, prior=PRIOR)
    return pd.DataFrame(z[:, HAS_COLUMN], columns=NAMES[HAS_COLUMN]), y


def test_marginal_coverage_counts_classes_without_a_column_as_misses():
    coverages = []
    for seed in range(60):
        frame, y = draw_without_columns(1000, seed)
        values, counts = frame.to_numpy(), 5 * HAS_COLUMN
        predictor = SetPredictor("lac", classes=NAMES, train_counts=counts)
        sets = predictor.fit(values[:500], y[:500]).predict(values[500:])
        coverages.append(coverage(sets, y[500:]))
        assert not sets[:, ~HAS_COLUMN].any()
    assert reaches(coverages, 0.9)
    assert "no column for 2 classes (c, g)" in predictor.guarantee_


@pytest.mark.parametrize("method", ["auto", "raps", "pas"])
def test_macro_coverage_excludes_classes_without_a_column(method, tmp_path):
    frame, y = draw_without_columns(3000)
    with pytest.warns(CoverageWarning, match="c, g"):
        predictor = SetPredictor(method, coverage="macro", classes=NAMES).fit(
            frame[:2000], NAMES[y[:2000]]
        )
    predictor.save(tmp_path / "p.npz")
    loaded = SetPredictor.load(tmp_path / "p.npz")
    report = loaded.evaluate(frame[2000:].iloc[:, ::-1], y[2000:])
    assert loaded.guarantee_ == predictor.guarantee_
    assert loaded.guarantee_.excluded_classes == ["c", "g"]
    assert report.class_coverage[HAS_COLUMN].mean() > 0.87
    assert report.mean_size < 2


@pytest.mark.filterwarnings("ignore::svckit.CoverageWarning")
@pytest.mark.parametrize("name", ["class_wise", "macro_all"])
def test_guarantees_for_all_classes_include_those_without_a_column(name):
    frame, y = draw_without_columns(1000)
    predictor = SetPredictor(coverage=name, classes=NAMES, adjust="temperature").fit(
        frame, NAMES[y]
    )
    assert predictor.predict(frame)[:, ~HAS_COLUMN].all()
    assert "every set includes them" in predictor.guarantee_


def test_unnamed_columns_need_evidence_of_which_classes_they_are():
    frame, y = draw_without_columns(1000)
    trailing = [*NAMES[HAS_COLUMN], *NAMES[~HAS_COLUMN]]
    predictor = SetPredictor("lac", classes=trailing).fit(frame.to_numpy(), NAMES[y])
    expected = SetPredictor("lac", classes=NAMES).fit(frame, NAMES[y]).predict_labels(frame)
    assert predictor.predict_labels(frame.to_numpy()) == expected
    with pytest.raises(ColumnMismatchError, match="not clear which have no column"):
        SetPredictor("lac", classes=NAMES).fit(frame.to_numpy(), NAMES[y])
