"""The sets of ``method="auto"`` are small, monotone, and hold a nearly certain label."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from svckit import SetPredictor
from svckit._blocks.rows import Rows
from svckit.calibration import Macro
from svckit.metrics import size_at_coverage
from svckit.scores._auto import AutoScore
from svckit.scores._prototypes import Prototypes
from tests.simulated import class_coverage, draw, long_tail

pytestmark = pytest.mark.filterwarnings("ignore::svckit.CoverageWarning")

K = 60
PRIOR = long_tail(K, 200)
COUNTS = (PRIOR * 20_000).round()
TEST, TEST_Y = draw(0, K, 1, 2.2, PRIOR, np.tile(range(K), 100))


def measure_size(predictor, logits=TEST):
    return size_at_coverage(predictor.conformity(logits), TEST_Y, [0.8, 0.9]).prod() ** 0.5


@pytest.mark.parametrize("balanced_rows", [False, True])
@pytest.mark.parametrize("corrected", [False, True])
@pytest.mark.parametrize("counts", [COUNTS, None])
@pytest.mark.parametrize("scale", [1, 3])
def test_macro_comes_close_to_the_optimum(balanced_rows, corrected, counts, scale):
    z, y = draw(5000, K, 0, 2.2, PRIOR, np.arange(5000) % K if balanced_rows else None)
    optimum = measure_size(SetPredictor("pas", train_counts=PRIOR).fit(z, y))

    def distort(logits):
        return scale * (logits - corrected * np.log(PRIOR))

    predictor = SetPredictor(coverage=Macro(marginal=False), train_counts=counts).fit(distort(z), y)
    assert measure_size(predictor, distort(TEST)) < 1.06 * optimum


def test_marginal_is_no_worse_than_lac_and_corrects_a_wrong_temperature():
    (z, y), (new, new_y) = (draw(8000, K, seed, 2.2, PRIOR) for seed in (0, 1))

    def measure_marginal_size(method, scale):
        conformity = SetPredictor(method).fit(scale * z, y).conformity(scale * new)
        return size_at_coverage(conformity, new_y, 0.9, macro=False)

    assert measure_marginal_size("auto", 1) < 1.02 * measure_marginal_size("lac", 1)
    assert (
        measure_marginal_size("auto", 5)
        < 1.02 * measure_marginal_size("lac", 1)
        < measure_marginal_size("lac", 5)
    )


def test_size_with_macro_maximizes_macro_coverage():
    z, y = draw(5000, K, 0, 2.2, PRIOR)
    macro, plain, oracle = (
        SetPredictor(method, size=3, coverage=name, train_counts=COUNTS).fit(z, y)
        for method, name in (("auto", "macro"), ("lac", "marginal"), ("pas", "marginal"))
    )
    assert macro.predict(z).sum(axis=1).mean() == pytest.approx(3, abs=0.15)
    reached = [p.evaluate(TEST, TEST_Y).macro_coverage for p in (macro, plain, oracle)]
    assert reached[0] > max(reached[1] + 0.1, reached[2] - 0.015)


@pytest.mark.parametrize("method", ["auto", "wpas"])
def test_important_classes_are_covered_more(method):
    importances = np.where(np.arange(K) % 2, 10, 1)
    predictor = SetPredictor(
        method, coverage=Macro(importances, marginal=False), train_counts=COUNTS
    )
    covered = class_coverage(predictor.fit(*draw(5000, K, 0, 2.2, PRIOR)).predict(TEST), TEST_Y)
    assert covered[1::2].mean() > covered[::2].mean() + 0.1


def test_joint_tuning_favors_frequent_classes_where_marginal_coverage_binds():
    importances = np.where(np.arange(K) < 5, 0.02, 1)
    logits, labels = draw(20_000, K, 0, 2.2, PRIOR)
    auto, pas = (
        SetPredictor(method, coverage=Macro(importances), train_counts=COUNTS)
        .fit(logits[:18_000], labels[:18_000])
        .evaluate(logits[18_000:], labels[18_000:])
        for method in ("auto", "pas")
    )
    assert auto.coverage > 0.88
    assert auto.mean_size < 0.8 * pas.mean_size


def draw_confusable(row_count, class_count, seed=0):
    """Return the logits of a poorly trained linear model, whose other columns are informative."""
    rng = np.random.default_rng(seed)
    means, errors = rng.standard_normal((2, class_count, 12))
    labels = rng.choice(class_count, row_count, p=long_tail(class_count, 99))
    features = means[labels] + rng.standard_normal((row_count, 12))
    weights = (means + errors) / 2
    return features @ weights.T + np.log(long_tail(class_count, 99)), labels


@cache
def fit_predictor(class_count, coverage, row_count):
    logits, labels = draw_confusable(row_count, class_count)
    return SetPredictor(coverage=coverage, alpha=0.2).fit(logits, labels), logits


def test_prototypes_are_used_only_where_they_help():
    predictor, _ = fit_predictor(40, "macro", 3000)
    logits, labels = (part[3000:] for part in draw_confusable(6000, 40))
    pas = SetPredictor("pas", coverage="macro").fit(logits, labels)
    auto_size, pas_size = (
        size_at_coverage(p.conformity(logits), labels, 0.8) for p in (predictor, pas)
    )
    assert auto_size < 0.9 * pas_size
    assert predictor.score_.prototypes is not None
    assert SetPredictor().fit(*draw(4000, 1000, signal=3.4)).score_.prototypes is None


fitted_cases = given(
    class_count=st.sampled_from([2, 3, 10, 40]),
    coverage=st.sampled_from(["marginal", "macro", "class_wise"]),
    row_count=st.sampled_from([50, 3000]),
    seed=st.integers(0, 2**32),
    scale=st.sampled_from([0.1, 1, 10]),
)


def sweep_logit(row, label):
    rows = np.tile(row, (400, 1))
    rows[:, label] = np.sort(
        np.r_[row.max() + np.linspace(-8, 8, 300), np.linspace(-150, 150, 100)]
    )
    return rows


@fitted_cases
@settings(max_examples=150, deadline=None)
def test_raising_a_logit_never_removes_its_label(class_count, coverage, row_count, seed, scale):
    predictor, logits = fit_predictor(class_count, coverage, row_count)
    label = seed % class_count
    is_included = predictor.predict(sweep_logit(scale * logits[seed % row_count], label))[:, label]
    assert is_included[-1]
    assert is_included[is_included.argmax() :].all()


@fitted_cases
@settings(max_examples=100, deadline=None)
def test_a_nearly_certain_label_is_in_the_set(class_count, coverage, row_count, seed, scale):
    predictor, logits = fit_predictor(class_count, coverage, row_count)
    rows = np.tile(scale * logits[seed % row_count], (class_count, 1))
    np.fill_diagonal(rows, -np.inf)
    np.fill_diagonal(rows, np.logaddexp.reduce(rows, axis=1) + np.log(999))
    assert predictor.predict(rows).diagonal().all()
    assert predictor.predict(rows, alpha=0.9).diagonal().all()


@pytest.mark.parametrize("coverage", ["marginal", "macro", "class_wise"])
def test_a_confident_prediction_of_a_rare_positive_class_is_in_the_set(coverage):
    logits, labels = draw(10_000, 2, signal=2.5, prior=np.array([0.99, 0.01]))
    for seed in range(5):
        predictor = SetPredictor(coverage=coverage, alpha=0.05, random_state=seed)
        assert predictor.fit(logits, labels).predict(np.log([[0.003, 0.997]]))[0, 1]


@given(seed=st.integers(0, 2**32), class_count=st.integers(2, 30), tilt_weight=st.floats(0, 0.85))
@settings(max_examples=100, deadline=None)
def test_the_derivative_limit_makes_any_prototypes_monotone(seed, class_count, tilt_weight):
    rng = np.random.default_rng(seed)
    basis, means = rng.standard_normal((2, class_count, 3))
    prototypes = Prototypes(basis, rng.standard_normal(3), 20 * means, 1.0, 9 * rng.normal())
    softmax_weight, slopes = 1 - tilt_weight, rng.uniform(0.5, 2, class_count).astype(np.float32)
    prototypes.limit_derivatives(slopes * (1 - softmax_weight / 2 - tilt_weight))
    tilts = rng.random((1, class_count), dtype=np.float32) ** 6 + 1e-6
    score = AutoScore(
        1.5, 0 * slopes, softmax_weight, tilts, np.array([tilt_weight]), slopes, prototypes, True
    )
    row = 3 * rng.standard_normal(class_count)
    row[2:][rng.random(class_count - 2) < 0.2] = -np.inf
    assert np.diff(score.all_labels(Rows(sweep_logit(row, 0)))[:, 0]).max() < 1e-5
