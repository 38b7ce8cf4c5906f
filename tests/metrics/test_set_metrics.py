import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from svckit import metrics
from svckit.evaluation import evaluate
from svckit.metrics._slabs import find_lowest_window

seeds = st.integers(0, 10_000)


def make_random_sets(seed, n_rows=120, n_classes=15):
    rng = np.random.default_rng(seed)
    sets = rng.random((n_rows, n_classes)) < rng.random((n_rows, 1))
    return sets, rng.geometric(0.25, n_rows) % n_classes


@given(seeds)
def test_functions_agree_with_the_report(seed):
    sets, y = make_random_sets(seed)
    report = evaluate(sets, y, alpha=0.3)
    for arguments, names in [
        ((sets,), ["mean_size", "empty_rate", "singleton_rate"]),
        ((sets, y), ["coverage", "macro_coverage", "macro_size", "fraction_below_half"]),
        ((sets, y, 0.3), ["class_coverage_gap", "under_coverage_gap", "sscv"]),
    ]:
        for name in names:
            assert getattr(metrics, name)(*arguments) == pytest.approx(getattr(report, name))
    assert report.under_coverage_gap <= report.class_coverage_gap
    np.testing.assert_array_equal(metrics.decision_accuracy(sets, y, 1), report.class_coverage)


def test_agreement_with_torchcp():
    torchcp = pytest.importorskip("torchcp.classification.utils.metrics")
    import torch

    sets, y = make_random_sets(0, 2000)
    s, t = torch.tensor(sets), torch.tensor(y)
    assert metrics.macro_coverage(sets, y) == pytest.approx(
        torchcp.coverage_rate(s, t, "macro", 15)
    )
    assert metrics.mean_size(sets) == pytest.approx(torchcp.average_size(s))
    assert metrics.sscv(sets, y, 0.1) == pytest.approx(torchcp.SSCV(s, t, 0.1))
    gap = torchcp.CovGap(s, t, 0.1, 15) / 100
    assert metrics.class_coverage_gap(sets, y, 0.1) == pytest.approx(gap)


def test_full_sets_and_balanced_labels():
    full, y = np.ones((30, 6), bool), np.arange(30) % 6
    assert (metrics.coverage(full, y), metrics.mean_size(full)) == (1, 6)
    sets, _ = make_random_sets(1, 30, 6)
    assert metrics.macro_coverage(sets, y) == pytest.approx(metrics.coverage(sets, y))


def test_exactly_half_is_not_below_half():
    assert metrics.fraction_below_half([[0], [2], [2]], [0, 0, 1]) == 0.5


def test_sscv_counts_sets_of_over_a_thousand_labels():
    sets = np.ones((2, 1500), bool)
    sets[0, 1:], sets[1, 0] = False, False
    assert metrics.sscv(sets, [0, 0], 0.1) == pytest.approx(0.9)


def test_discounted_and_decision_accuracy():
    for sets, scores in [([[2]], (1, 1)), ([[1, 2]], (0.65, 0.8)), ([[]], (0, 0)), ([[1]], (0, 0))]:
        assert (metrics.u65(sets, [2]), metrics.u80(sets, [2])) == pytest.approx(scores)
    assert metrics.decision_accuracy([[0, 1, 2, 3]], [0], 0.2)[0] == pytest.approx(0.4)


@given(st.lists(st.lists(st.booleans(), min_size=9, max_size=9), min_size=1), st.integers(1, 9))
def test_lowest_window_matches_enumeration(rows, length):
    hits = np.array(rows[:4])
    means = [row[a:b].mean() for row in hits for a in range(9) for b in range(a + length, 10)]
    mean, row, start, stop = find_lowest_window(hits, length, np.inf)
    assert mean == pytest.approx(min(means))
    assert stop - start >= length
    assert hits[row, start:stop].mean() == pytest.approx(mean)
    assert find_lowest_window(hits, length, mean) is None


def test_worst_slab_detects_low_coverage_without_bias():
    rng = np.random.default_rng(0)
    features, y = rng.normal(size=(6000, 2)), np.zeros(6000, int)

    def compute_worst_coverage(rate):
        sets = rng.random((6000, 2)) < np.reshape(rate, (-1, 1))
        return metrics.worst_slab_coverage(features, sets, y, n_directions=200)

    assert compute_worst_coverage(np.where(features[:, 0] > 1, 0.4, 1)) == pytest.approx(
        0.4, abs=0.08
    )
    assert compute_worst_coverage(0.9) == pytest.approx(0.9, abs=0.04)


def test_worst_slab_ignores_row_order_and_is_not_biased_by_duplicates():
    rng = np.random.default_rng(0)
    features, sets = rng.normal(size=(3000, 20)), rng.random((3000, 2)) < 0.8
    repeated = np.repeat(range(3000), 6)
    results = [
        metrics.worst_slab_coverage(features[rows], sets[rows], rows * 0, n_directions=100)
        for rows in (repeated, rng.permutation(repeated))
    ]
    assert results[0] == results[1] == pytest.approx(0.8, abs=0.06)
