"""Levels that hold for one calibration set, and levels per class."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy.stats import binom

from svckit import SetPredictor
from svckit.calibration import PAC, LabelWeighted, Macro, Mondrian, RiskControl
from svckit.calibration._quantile import bound_mean_above, bound_sum_below
from svckit.validation import ParameterError
from tests.simulated import draw

pytestmark = pytest.mark.filterwarnings("ignore::svckit.CoverageWarning")

PRIOR = np.array([0.6, 0.3, 0.1])
LOGITS, LABELS = draw(1500, 3, 0, 1.2, PRIOR)
GROUPS = Mondrian([0, 1, 1])
CLASS_ALPHAS = {0: 0.3, 1: 0.2, 2: 0.1}


def simulate_class_coverages(trial_count, **options):
    """Return exact per-class coverages: class k's true-label score is uniform on [0, widths[k]]."""
    rng, widths, coverages = np.random.default_rng(0), np.array([1.0, 0.9, 1.1]), []
    for _ in range(trial_count):
        labels = rng.choice(3, 600, p=PRIOR)
        scores = rng.random((600, 3)) * widths
        predictor = SetPredictor(lambda z: z, input_type="logits", check_columns=False, **options)
        coverages.append(np.minimum(predictor.fit(scores, labels).threshold_ / widths, 1))
    return np.array(coverages)


@pytest.mark.parametrize(
    ("calibration", "weights"),
    [
        ("marginal", [PRIOR]),
        ("risk_control", [PRIOR]),
        ("macro", [PRIOR, [1, 1, 1]]),
        (Macro([1, 1, 4], marginal=False), [[1, 1, 4]]),
        (LabelWeighted(target_prior=[1, 2, 3]), [[1, 2, 3]]),
        ("class_wise", np.eye(3)),
        (GROUPS, [[1, 0, 0], [0, 3, 1]]),
    ],
    ids=lambda value: str(value)[:12],
)
def test_the_level_holds_for_most_fits(calibration, weights):
    def compute_failure_rate(trial_count, confidence):
        coverages = simulate_class_coverages(
            trial_count, coverage=calibration, alpha=0.2, confidence=confidence
        )
        return ((coverages @ np.transpose(weights) / np.sum(weights, axis=1)) < 0.8).any(1).mean()

    assert compute_failure_rate(200, 0.95) <= 0.075
    assert compute_failure_rate(60, None) > 0.15


def test_each_class_reaches_its_own_level():
    levels = 1 - np.array(list(CLASS_ALPHAS.values()))
    assert simulate_class_coverages(150, alpha=CLASS_ALPHAS).mean(axis=0) == pytest.approx(
        levels + 0.005, abs=0.012
    )
    coverages = simulate_class_coverages(150, alpha=CLASS_ALPHAS, confidence=0.9)
    assert (coverages < levels).any(axis=1).mean() < 0.13


@pytest.mark.parametrize("calibration", ["class_wise", "rc3p", PAC(class_wise=True)], ids=str)
def test_a_level_per_class_equals_separate_fits(calibration):
    def predict_sets(alpha):
        return (
            SetPredictor("lac", coverage=calibration, alpha=alpha)
            .fit(LOGITS, LABELS)
            .predict(LOGITS)
        )

    expected = np.column_stack([predict_sets(a)[:, k] for k, a in CLASS_ALPHAS.items()])
    assert_array_equal(predict_sets(CLASS_ALPHAS), expected)


@pytest.mark.parametrize(
    "calibration", ["marginal", "macro", "class_wise", "pac", "clustered", GROUPS], ids=str
)
def test_p_values_agree_with_the_sets(calibration, tmp_path):
    SetPredictor("lac", coverage=calibration, confidence=0.8).fit(LOGITS, LABELS).save(
        tmp_path / "p.npz"
    )
    predictor = SetPredictor.load(tmp_path / "p.npz")
    assert predictor.guarantee_.confidence == pytest.approx(0.8)
    for alpha in (0.001, 0.1, 0.37):
        assert_array_equal(predictor.predict_p(LOGITS) > alpha, predictor.predict(LOGITS, alpha))


@pytest.mark.parametrize(
    "calibration",
    ["rc3p", RiskControl(loss=lambda sets, y: ~sets[np.arange(len(y)), y])],
    ids=["rc3p", "loss"],
)
def test_confidence_only_adds_labels(calibration):
    plain, confident = (
        SetPredictor("lac", coverage=calibration, alpha=0.2, confidence=confidence)
        .fit(LOGITS, LABELS)
        .predict(LOGITS)
        for confidence in (None, 0.99)
    )
    assert (confident >= plain).all()
    assert plain.mean() < confident.mean() < 1


@given(row_count=st.integers(1, 5000), alpha=st.floats(0.01, 0.9), delta=st.floats(1e-4, 0.5))
def test_the_chernoff_bound_holds_for_a_binomial(row_count, alpha, delta):
    bound = bound_sum_below(row_count * alpha, delta)
    assert binom.cdf(bound, row_count, alpha) <= delta
    if bound > 0.1:
        assert bound_mean_above(np.array([bound]), delta)[0] == pytest.approx(row_count * alpha)


@pytest.mark.parametrize(
    ("options", "parameter"),
    [
        ({"coverage": "aci", "confidence": 0.9}, "confidence"),
        ({"coverage": "fuzzy", "confidence": 0.9}, "confidence"),
        ({"coverage": LabelWeighted([1, 2, 3]), "confidence": 0.9}, "confidence"),
        ({"size": 2, "confidence": 0.9}, "confidence"),
        ({"method": "f_beta", "confidence": 0.9}, "confidence"),
        ({"confidence": 90}, "confidence"),
        ({"coverage": "macro", "alpha": CLASS_ALPHAS}, "alpha"),
    ],
)
def test_an_unproved_combination_is_an_error(options, parameter):
    with pytest.raises(ParameterError) as caught:
        SetPredictor(**options).fit(LOGITS, LABELS)
    assert caught.value.parameter == parameter
