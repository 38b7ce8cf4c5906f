"""Conformal quantiles and p-values: plain, weighted and per group.

A label is in the set when its p-value exceeds alpha, and the threshold is the largest score that
passes this test. With `delta`, a p-value is an upper confidence bound on the miscoverage, so that
the level holds for all but a fraction `delta` of the calibration sets.
"""

__lazy_modules__ = ["scipy.special", "scipy.stats"]

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betaincinv, lambertw
from scipy.stats import binom

from svckit._storage import Serializable, storable
from svckit.validation import check_rate

# Relative tolerance for products such as 0.18 * 150, which round to just below an integer.
ROUNDING_TOLERANCE = 1e-12


def count_allowed_misses(
    row_count: int | np.ndarray, alpha: float | np.ndarray, delta: float | None = None
) -> np.ndarray:
    """Return m such that the threshold is the m-th largest score; 0 means an infinite one."""
    if delta is None:
        misses = np.minimum(alpha * (row_count + 1) * (1 + ROUNDING_TOLERANCE), row_count)
        return np.asarray(misses, dtype=np.int64)
    return np.asarray(row_count - binom.ppf(1 - delta, row_count, 1 - alpha), dtype=np.int64)


def count_required_class_rows(alpha: float | np.ndarray, delta: float | None = None) -> np.ndarray:
    """Return, for each `alpha`, the fewest calibration rows that give a finite threshold."""
    if delta is None:
        return np.asarray(np.maximum(1, np.ceil(1 / (alpha * (1 + ROUNDING_TOLERANCE))) - 1))
    return np.asarray(np.ceil(np.log(delta) / np.log1p(-alpha)))


def count_required_rows(alpha: float, delta: float | None = None) -> int:
    """Return the fewest calibration rows that give a finite threshold."""
    return int(count_required_class_rows(alpha, delta))


def compute_p_values(
    tail_counts: np.ndarray, row_counts: int | np.ndarray, delta: float | None = None
) -> np.ndarray:
    """Return p-values, given how many of `row_counts` scores are at least as large."""
    if delta is None:
        return (tail_counts + 1) / (row_counts + 1)
    # The Clopper-Pearson bound is slow, so it is evaluated once per distinct pair of counts.
    base = np.max(row_counts) + 1
    keys, inverse = np.unique(row_counts * base + tail_counts, return_inverse=True)
    totals, tails = np.divmod(keys, base)
    return np.where(tails < totals, betaincinv(tails + 1, totals - tails, 1 - delta), 1.0)[inverse]


def bound_sum_below(mean: float, delta: float) -> float:
    """Return a value that a sum of independent terms in [0, 1] exceeds with probability 1 - delta.

    It inverts the Chernoff bound ``P(sum <= k) <= exp(k - mean) * (mean / k) ** k``, and is -1 if
    no value qualifies.
    """
    if mean <= -np.log(delta):
        return -1.0
    return float(mean * np.exp(1 + lambertw((-np.log(delta) / mean - 1) / np.exp(1), -1).real))


def bound_mean_above(sums: np.ndarray, delta: float) -> np.ndarray:
    """Invert `bound_sum_below`: return an upper confidence bound on the mean of each sum."""
    values, inverse = np.unique(sums, return_inverse=True)
    values = np.maximum(values, 0.01)  # keeps the exponential above the smallest float
    return (-values * lambertw(-np.exp(np.log(delta) / values - 1).clip(1e-300), -1).real)[inverse]


def conformal_quantile(scores: ArrayLike, alpha: float) -> float:
    """Return the ceil((n + 1)(1 - alpha))-th smallest score.

    Parameters
    ----------
    scores : array-like of shape (n,)
        The nonconformity scores of the true labels.
    alpha : float
        The error rate, in (0, 1).

    Returns
    -------
    float
        The threshold; infinite with fewer than 1 / alpha - 1 scores.

    Examples
    --------
    >>> conformal_quantile(range(1, 150), alpha=0.18)
    123.0
    """
    values = np.asarray(scores)
    misses = int(count_allowed_misses(len(values), check_rate("alpha", alpha)))
    return float(np.partition(values, -misses)[-misses]) if misses else np.inf


@storable("table.weighted_scores", "scores", "tail")
class WeightedScores(Serializable):
    """Sorted scores, with the cumulative weights of the largest ones."""

    def __init__(self, scores: np.ndarray, weights: np.ndarray) -> None:
        order = np.argsort(scores)
        self.scores = scores[order]
        #: Entry j is the weight of the j largest scores.
        self.tail = np.concatenate([[0.0], weights[order[::-1]].cumsum()])

    @property
    def total_weight(self) -> float:
        return float(self.tail[-1])

    def find_threshold(self, budget: float | np.ndarray) -> np.ndarray:
        """Return the smallest score that leaves a weight of at most `budget` above it."""
        budget = budget + ROUNDING_TOLERANCE * self.total_weight
        counts_above = self.tail.searchsorted(budget, side="right") - 1
        finite = self.scores.take(len(self.scores) - 1 - counts_above, mode="clip")
        return np.where(counts_above < 0, np.inf, finite.astype(np.float64))

    def compute_quantile(self, alpha: float, test_weight: float | np.ndarray) -> np.ndarray:
        """Return the weighted conformal quantile, with `test_weight` at infinity."""
        return self.find_threshold(alpha * (self.total_weight + test_weight) - test_weight)

    def get_tail_weights(self, scores: np.ndarray) -> np.ndarray:
        """Return the weight of the stored scores that are at least as large as each of these."""
        return self.tail[len(self.scores) - np.searchsorted(self.scores, scores)]

    def compute_p_values(self, scores: np.ndarray, test_weight: np.ndarray) -> np.ndarray:
        return (self.get_tail_weights(scores) + test_weight) / (self.total_weight + test_weight)


@storable("table.grouped_scores", "scores", "counts", "keys")
class GroupedScores(Serializable):
    """Scores sorted within groups 0 to G - 1, each of which is calibrated separately."""

    def __init__(self, scores: np.ndarray, groups: np.ndarray, group_count: int) -> None:
        order = np.argsort(scores)
        self.scores = scores[order]
        self.counts = np.bincount(groups, minlength=group_count)
        # One sorted key of group and overall rank serves the binary search of every group.
        self.keys = np.sort(groups[order] * (len(scores) + 1) + np.arange(len(scores)))

    def get_largest(self, ranks: np.ndarray) -> np.ndarray:
        """Return each group's `ranks`-th largest score; infinity for rank 0."""
        keys = self.keys.take(self.counts.cumsum() - ranks, mode="clip")
        return np.where(ranks > 0, self.scores[keys % (len(self.keys) + 1)].astype(float), np.inf)

    def compute_quantiles(
        self, alpha: float | np.ndarray, delta: float | None = None
    ) -> np.ndarray:
        return self.get_largest(count_allowed_misses(self.counts, alpha, delta))

    def compute_p_values(
        self, scores: np.ndarray, groups: np.ndarray, delta: float | None = None
    ) -> np.ndarray:
        keys = groups * (len(self.keys) + 1) + np.searchsorted(self.scores, scores)
        tail_counts = self.counts.cumsum()[groups] - np.searchsorted(self.keys, keys)
        return compute_p_values(tail_counts, self.counts[groups], delta)
