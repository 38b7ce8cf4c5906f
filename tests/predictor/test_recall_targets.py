"""An `alpha` per class, `confidence`, probability cut-offs and `explain`."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax
from scipy.stats import norm

from svckit import SetPredictor
from svckit.validation import ParameterError
from tests.simulated import draw, long_tail, reaches

CLASSES = ["legit", "fraud"]
ALPHA = {"fraud": 0.05, "legit": 0.2}


def draw_fraud(row_count, seed=0):
    """Return P(fraud) and the labels. The log-odds are N(-2, 2**2) or, for fraud, N(2, 2**2)."""
    rng = np.random.default_rng(seed)
    y = (rng.random(row_count) < 0.1).astype(int)
    return expit(4 * y - 2 + 2 * rng.standard_normal(row_count)), y


def compute_true_recalls(predictor):
    log_odds = [np.log(p / (1 - p)) for p in predictor.probability_cutoffs_.values()]
    return norm.sf(log_odds, loc=2, scale=2)


def test_each_class_reaches_its_own_level_on_average():
    predictor = SetPredictor("lac", alpha=ALPHA, classes=CLASSES)
    recalls = np.array(
        [compute_true_recalls(predictor.fit(*draw_fraud(1000, s))) for s in range(150)]
    )
    assert reaches(recalls[:, 0], 0.8)
    assert reaches(recalls[:, 1], 0.95)
    assert recalls.mean(axis=0) == pytest.approx([0.8, 0.95], abs=0.01)


def test_confidence_bounds_the_fraction_of_fits_below_the_level():
    predictor = SetPredictor("lac", alpha=ALPHA, classes=CLASSES, confidence=0.9)
    recalls = np.array(
        [compute_true_recalls(predictor.fit(*draw_fraud(1500, s))) for s in range(150)]
    )
    assert reaches((recalls >= [0.8, 0.95]).all(axis=1), 0.9)
    assert predictor.guarantee_.confidence == 0.9


def test_alpha_is_keyed_by_name_or_index(tmp_path):
    p, y = draw_fraud(2000)
    predictor = SetPredictor("lac", alpha=ALPHA, classes=CLASSES).fit(p, y)
    expected = predictor.predict(p)
    for alpha in ({1: 0.05, 0: 0.2}, {"FRAUD": 0.05, 0: 0.2}, pd.Series(ALPHA)):
        SetPredictor("lac", alpha=alpha, classes=CLASSES).fit(p, y).save(tmp_path / "p.npz")
        assert np.array_equal(SetPredictor.load(tmp_path / "p.npz").predict(p), expected)
    class_wise = SetPredictor("lac", coverage="class_wise", classes=CLASSES).fit(p, y)
    assert np.array_equal(class_wise.predict(p, ALPHA), expected)
    assert np.array_equal(predictor.predict(p, 0.1), class_wise.predict(p))
    assert np.array_equal(predictor.predict_p(p) > [0.2, 0.05], expected)
    assert predictor.guarantee_.class_levels == {"legit": 0.8, "fraud": 0.95}
    assert f"P(fraud) >= {predictor.probability_cutoffs_['fraud']:.6g}" in predictor.guarantee_


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"alpha": {"fraud": 0.05}}, r"has none for \['legit'\]"),
        ({"alpha": ALPHA | {1: 0.1}}, "repeats a class"),
        ({"alpha": {"froud": 0.05, "legit": 0.1}}, "Did you mean 'fraud'"),
        ({"alpha": {"fraud": 5, "legit": 0.1}}, "strictly between 0 and 1"),
        ({"alpha": ALPHA, "coverage": "macro"}, "threshold per class"),
        ({"confidence": 95}, "strictly between 0 and 1"),
    ],
)
def test_invalid_targets(options, message):
    with pytest.raises(ParameterError, match=message):
        SetPredictor(classes=CLASSES, **options).fit(*draw_fraud(500))


def test_a_marginal_predictor_rejects_an_alpha_per_class():
    p, y = draw_fraud(500)
    with pytest.raises(ParameterError, match="threshold per class"):
        SetPredictor(classes=CLASSES).fit(p, y).predict(p, ALPHA)


@pytest.mark.parametrize(
    "options",
    [
        {"alpha": ALPHA},
        {"coverage": "macro"},
        {"method": "lac", "alpha": 0.4, "allow_empty": False},
        {"method": "pas", "adjust": "temperature"},
    ],
)
@pytest.mark.parametrize("is_two_columns", [False, True])
def test_cutoffs_reproduce_the_sets(options, is_two_columns):
    def convert(p):
        return np.log(np.column_stack([1 - p, p])) + 2 if is_two_columns else p

    p, y = draw_fraud(3000)
    predictor = SetPredictor(classes=CLASSES, **options).fit(convert(p), y)
    p, cutoffs = draw_fraud(3000, seed=1)[0], predictor.probability_cutoffs_
    expected = np.column_stack([1 - p >= cutoffs["legit"], p >= cutoffs["fraud"]])
    assert np.array_equal(predictor.predict(convert(p)), expected)


def test_there_are_no_cutoffs_for_randomized_scores_or_more_classes():
    assert SetPredictor("aps").fit(*draw_fraud(500)).probability_cutoffs_ is None
    assert SetPredictor("lac").fit(*draw(500, 3)).probability_cutoffs_ is None


def test_explain_agrees_with_the_other_outputs():
    z, y = draw(1500, 6, prior=long_tail(6, 20), signal=1.5)
    predictor = SetPredictor(coverage="macro", classes=list("abcdef")).fit(z, y)
    table = predictor.explain(z[:200])
    assert list(table) == ["row", "label", "probability", "p_value", "in_set"]
    wide = table.pivot(index="row", columns="label")
    assert np.allclose(wide["probability"], softmax(z[:200], axis=1), atol=1e-6)
    assert np.array_equal(wide["p_value"], predictor.predict_p(z[:200]))
    assert np.array_equal(wide["in_set"], predictor.predict(z[:200]))
    listed = [label for labels in predictor.predict_labels(z[:200]) for label in labels]
    assert table.label[table.in_set].tolist() == listed
    assert predictor.explain(z[:200], max_excluded=0).label.tolist() == listed
    assert predictor.explain(z[:200], max_excluded=1).query("~in_set").row.is_unique
    assert predictor.explain(z[:0]).shape == (0, 5)


def test_explain_without_p_values():
    z, _ = draw(100, 4)
    table = SetPredictor(size=2).fit(z).explain(z)
    assert table.p_value.isna().all()
    assert table.in_set.sum() == 200
