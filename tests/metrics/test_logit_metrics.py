import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from scipy.stats import entropy
from sklearn import metrics as sk

from svckit import metrics
from svckit.files import LogitsData

seeds = st.integers(0, 10_000)
PROBABILITY_METRICS = ["ece", "adaptive_ece", "classwise_ece", "mce", "nll", "brier"]


def draw_calibrated_logits(seed, n_rows=300, n_classes=6):
    """Return logits, and labels drawn from their softmax."""
    rng = np.random.default_rng(seed)
    logits = 2 * rng.normal(size=(n_rows, n_classes))
    return logits, (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)


def compute_binned_gap(p, outcomes):
    bins = np.minimum((p * 15).astype(int), 14)
    return sum(abs((p - outcomes)[bins == b].sum()) for b in range(15)) / len(p)


@pytest.mark.parametrize("shape", [(300, 6), (5000, 60)])
def test_metrics_match_reference_formulas_and_scikit_learn(shape):
    logits, y = draw_calibrated_logits(0, *shape)
    p, top, classes = softmax(logits, axis=1), logits.argmax(axis=1), range(shape[1])
    groups = np.split(np.argsort(p.max(axis=1)), 10)
    expected = {
        "ece": compute_binned_gap(p.max(axis=1), top == y),
        "classwise_ece": np.mean([compute_binned_gap(p[:, k], y == k) for k in classes]),
        "nll": sk.log_loss(y, p),
        "brier": ((p - np.eye(shape[1])[y]) ** 2).sum(axis=1).mean(),
        "relative_cross_entropy": sk.log_loss(y, p) - entropy(p, axis=1).mean(),
        "balanced_accuracy": sk.balanced_accuracy_score(y, top),
    }
    for name, value in expected.items():
        assert getattr(metrics, name)(logits, y) == pytest.approx(value, abs=1e-5), name
    gaps = [abs((p.max(axis=1) - (top == y))[rows].mean()) for rows in groups]
    assert metrics.adaptive_ece(logits, y, n_bins=10) == pytest.approx(np.mean(gaps))
    np.testing.assert_array_equal(metrics.confusion_matrix(logits, y), sk.confusion_matrix(y, top))
    areas = [sk.roc_auc_score(y == k, p[:, k]) for k in classes]
    assert metrics.roc_curves(logits, y).auc == pytest.approx(areas)


@pytest.mark.parametrize(
    "name", [*PROBABILITY_METRICS, "relative_cross_entropy", "balanced_accuracy"]
)
def test_probabilities_names_and_masked_classes_change_nothing(name):
    logits, y = draw_calibrated_logits(1)
    measure, names = getattr(metrics, name), np.array(list("fedcba"))
    frame = pd.DataFrame(softmax(logits, axis=1), columns=names)
    masked = np.column_stack([logits, np.full(len(y), -np.inf)]).astype(np.float32)
    assert measure(frame, names[y]) == pytest.approx(measure(logits, y))
    assert measure(masked, y) == pytest.approx(measure(logits, y), abs=1e-5)


def test_uniform_and_certain_probabilities():
    uniform, y = np.zeros((8, 4)), np.arange(8) % 4
    assert metrics.brier(uniform, y) == pytest.approx(1 - 1 / 4)
    assert metrics.nll(uniform, y) == pytest.approx(np.log(4))
    assert metrics.reliability_curve(np.eye(4)[y], y).rows[-1] == 8
    assert metrics.nll(np.eye(4)[y], y[::-1]) == np.inf
    assert metrics.reliability_curve(uniform, y, adaptive=True).rows.max() == 8


def test_relative_cross_entropy_is_zero_when_calibrated_and_positive_when_overconfident():
    logits, y = draw_calibrated_logits(0, 20_000)
    assert abs(metrics.relative_cross_entropy(logits, y)) < 0.02
    assert metrics.relative_cross_entropy(2 * logits, y) > 0.3


@given(seeds)
def test_means_and_calibration_errors_are_ordered(seed):
    logits, y = draw_calibrated_logits(seed, 80)
    means = [
        np.nanmin(metrics.class_accuracy(logits, y)),
        metrics.harmonic_mean_accuracy(logits, y),
        metrics.geometric_mean_accuracy(logits, y),
        metrics.balanced_accuracy(logits, y),
    ]
    assert (np.diff(means) >= -1e-12).all()
    assert metrics.mce(logits, y) >= metrics.ece(logits, y)


def test_one_missed_class_zeroes_the_means_unless_floored():
    predicted, y = ["a", "a"], ["a", "b"]
    assert metrics.balanced_accuracy(predicted, y) == 0.5
    assert metrics.harmonic_mean_accuracy(predicted, y) == 0
    assert metrics.geometric_mean_accuracy(predicted, y) == 0
    assert metrics.geometric_mean_accuracy(predicted, y, floor=0.01) == pytest.approx(0.1)


def test_relative_and_shot_accuracy():
    assert metrics.relative_accuracy(55.5, 57.3, 60.2) == pytest.approx(0.922, abs=5e-4)
    by_shot = metrics.shot_accuracy([0, 1, 1, 1, 0], [0, 1, 1, 1, 2], [101, 100, 20, 19])
    assert by_shot == pytest.approx({"many": 1, "medium": 0.5, "few": np.nan}, nan_ok=True)


def test_count_statistics():
    assert metrics.gini([7] * 5) == 0
    assert metrics.gini([0, 9, 0, 0]) == pytest.approx(3 / 4)
    summary = metrics.count_summary({"a": 0, "b": 300, "c": 3})
    assert (summary.imbalance_factor, summary.mean, summary.n_empty_classes) == (100, 101, 1)
    groups = metrics.lvis_frequency_groups([1, 10, 11, 100, 101]).tolist()
    assert groups == ["rare", "rare", "common", "common", "frequent"]
    with pytest.raises(ValueError, match="numbers of training rows"):
        metrics.shot_groups([0.9, 0.1])


def test_lvis_groups_have_their_published_sizes(data_dir):
    counts = np.load(data_dir / "counts" / "lvis_v1.npz")["image_counts"]
    groups = metrics.lvis_frequency_groups(counts)
    assert [(groups == g).sum() for g in ("rare", "common", "frequent")] == [337, 461, 405]


@given(seeds)
def test_margins_are_positive_exactly_when_correct(seed):
    logits, y = draw_calibrated_logits(seed, 80)
    original = logits.copy()
    result = metrics.class_margins(logits, y)
    np.testing.assert_array_equal(logits, original)
    np.testing.assert_array_equal(result.margins > 0, logits.argmax(axis=1) == y)
    class_margins = result.margins[y == y[0]]
    assert (result.mean[y[0]], result.variance[y[0]]) == pytest.approx(
        (class_margins.mean(), class_margins.var())
    )
    assert result.histogram(5)[0].sum(axis=1).tolist() == np.bincount(y, minlength=6).tolist()


def test_roc_keeps_ties_and_skips_absent_classes():
    logits, y = draw_calibrated_logits(0)
    rng = np.random.default_rng(0)
    votes = rng.multinomial(10, softmax(logits, axis=1)) / 10
    curves = metrics.roc_curves(np.column_stack([votes, np.zeros(len(y))]), y)
    areas = [sk.roc_auc_score(y == k, votes[:, k]) for k in range(6)]
    assert curves.auc == pytest.approx([*areas, np.nan], nan_ok=True)
    assert curves.macro_auc == pytest.approx(np.mean(areas))


def test_binary_model_with_one_column():
    logits, y = draw_calibrated_logits(0, n_classes=2)
    column = logits[:, 1] - logits[:, 0]
    for outputs in (column, softmax(logits, axis=1)[:, 1]):
        assert metrics.roc_curves(outputs, y).auc == pytest.approx(
            [sk.roc_auc_score(y, column)] * 2
        )
        assert metrics.balanced_accuracy(outputs, y) == metrics.balanced_accuracy(logits, y)


def test_confusion_matrix_of_a_huge_vocabulary_must_be_sparse():
    with pytest.raises(ValueError, match="sparse=True"):
        metrics.confusion_matrix([50_000], [3])
    assert metrics.confusion_matrix([50_000], [3], sparse=True)[3, 50_000] == 1


@pytest.mark.parametrize("name", ["ece", "nll", "balanced_accuracy"])
def test_tables_and_logits_data_supply_their_labels(name):
    (logits, y), names = draw_calibrated_logits(1), np.array(list("fedcba"))
    metric, probabilities = getattr(metrics, name), softmax(logits, axis=1)
    frame = pd.DataFrame(100 * probabilities, columns=names).assign(label=names[y])
    records = [
        [{"label": n, "score": p} for n, p in zip(names, row, strict=True)] for row in probabilities
    ]
    for inputs in ([LogitsData(logits, y)], [frame], [pl.from_pandas(frame)], [records, names[y]]):
        assert metric(*inputs) == pytest.approx(metric(logits, y), abs=1e-6)
    with pytest.raises(ValueError, match="y is required"):
        metric(logits)


def test_shot_accuracy_uses_the_counts_of_logits_data():
    (logits, y), counts = draw_calibrated_logits(1), np.array([500, 200, 50, 30, 5, 1])
    expected = metrics.shot_accuracy(logits, y, counts)
    assert metrics.shot_accuracy(LogitsData(logits, y, train_counts=counts)) == expected
    with pytest.raises(ValueError, match="requires train_counts"):
        metrics.shot_accuracy(logits, y)


@given(seeds)
def test_threshold_curve_matches_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    scores, is_positive = rng.integers(8, size=60), rng.permutation(60) < 20
    curve = metrics.threshold_curve(scores, is_positive)
    fpr, tpr, _ = sk.roc_curve(is_positive, scores, drop_intermediate=False)
    np.testing.assert_allclose([curve.false_positive_rate, curve.recall], [fpr[1:], tpr[1:]])
    rates = curve.get_rates(3.5)
    assert rates["precision"] == pytest.approx(sk.precision_score(is_positive, scores > 3.5))
    assert rates["selection_rate"] == (scores > 3.5).mean()
    assert curve.get_rates(9)["recall"] == 0
