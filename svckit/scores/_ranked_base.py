"""The search that scores share if they increase along a row's ranking."""

import math
from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import Any, Self, TypeGuard

import numpy as np

from svckit._blocks.rows import RandomKey, Rows
from svckit._blocks.single_row import SingleRow
from svckit._storage.registry import is_builtin
from svckit._utils.arrays import (
    count_true,
    gather_columns,
    make_indices,
    scatter_columns,
    to_same_device,
)
from svckit._utils.typing import Array
from svckit.scores._base import GAP_WEIGHT, Score, Threshold

# Up to this depth, or this many values, scoring every rank is faster than a two-level search.
_MAX_SCAN_DEPTH = 48
_MAX_HOST_SCAN_VALUES = 1 << 12
_MAX_DEVICE_SCAN_VALUES = 1 << 21
# Most sets are small, so large NumPy blocks are first ranked to this depth only. The rows whose
# sets reach it are ranked again, deeper by the growth factor.
_INITIAL_DEPTH = 31
_DEPTH_GROWTH = 16
# Up to this many classes, scoring costs more than ranking again, so the initial depth is halved.
_MAX_NARROW_WIDTH = 256
_MIN_DEEPENING_VALUES = 1 << 16
# With a threshold per class, this many rows of a block estimate the depth that the others need.
_PROBE_ROW_COUNT = 12


class Place:
    """Labels at given ranks of their rows: the argument of `RankedScore.at`.

    Parameters
    ----------
    rows : Rows
        The block of n rows.
    rank : array of shape (m,) or (n, m)
        The ranks, from 1. The attribute holds them as floats.
    gap : array of shape (n, m)
        The distances below each row's largest logit.
    head_mass : callable
        Returns the (n, m) cumulative mass at these ranks. It is called only for `p_after`.
    """

    def __init__(self, rows: Rows, rank: Array, gap: Array, head_mass: Callable[[], Array]) -> None:
        self.rows = rows
        self.xp = rows.xp
        self.rank: Any = rows.xp.astype(rank, rows.wide_float)
        self.gap: Any = gap
        self._compute_head_mass = head_mass

    @classmethod
    def from_true_labels(cls, rows: Rows) -> Self:
        """Return the (n, 1) true labels of a block."""
        return cls(rows, rows.label_rank, rows.label_gap, lambda: rows.label_head_mass)

    @classmethod
    def from_ranks(cls, rows: Rows, depth: int, step: int = 1) -> Self:
        """Return the labels at every `step`-th rank, up to `depth`."""
        columns = slice(step - 1, depth, step)
        ranks = rows.xp.arange(step, depth + 1, step, device=rows.logits.device)
        gaps = rows.sorted_gaps(depth)[:, columns]
        return cls(rows, ranks, gaps, lambda: rows.head_mass(depth)[:, columns])

    @cached_property
    def p(self) -> Any:
        """The probability of each label."""
        return self.rows.units_of(self.gap) * self.rows.per_unit

    @cached_property
    def p_after(self) -> Any:
        """The total probability of the labels at later ranks."""
        head_mass = self._compute_head_mass()  # first, because a full sort also yields the total
        return (self.rows.total_mass - head_mass) * self.rows.per_unit


class _ScalarPlace:
    """A `Place` that moves along the ranking of a `SingleRow`, with NumPy scalars for arrays."""

    __slots__ = ("_head_mass", "_index", "gap", "rank", "rows", "sorted_gaps")
    xp = SimpleNamespace(where=lambda condition, a, b: a if condition else b)

    def __init__(self, row: SingleRow) -> None:
        self.rows, self.sorted_gaps = row, row.gaps.copy()
        self.sorted_gaps.view(np.int32).sort()
        self._head_mass: Sequence[int] | np.ndarray = ()

    def move_to(self, index: int) -> Any:
        self._index, self.rank, self.gap = index, np.float64(index + 1), self.sorted_gaps[index]
        return self

    @property
    def p(self) -> float:
        return self.rows.per_unit * float(self.rows.units_of(self.gap))

    @property
    def p_after(self) -> float:
        if self._index >= len(self._head_mass):
            units = self.rows.units_of(self.sorted_gaps[: 16 * self._index + 64])
            self._head_mass = np.add.accumulate(units.astype(np.int64))
        return self.rows.per_unit * int(self.rows.total_mass - self._head_mass[self._index])


class RankedScore(Score):
    """Abstract base of the scores that never decrease with the rank, so that a set is a prefix.

    A subclass implements `at`, which is evaluated only at the ranks that decide a result. It may
    also implement `deepest_rank`, which replaces the sort by a partial selection.

    Examples
    --------
    >>> class MassAbove(RankedScore):
    ...     def at(self, place):
    ...         return 1 - place.p_after - place.p
    """

    @abstractmethod
    def at(self, place: Place) -> Any:
        """Return the scores of the labels at `place`."""

    def deepest_rank(self, threshold: float) -> float:
        """Return an upper bound on the rank of any label whose score is at most `threshold`."""
        return math.inf

    def true_label(self, rows: Rows) -> Any:
        return self._compute_scores(Place.from_true_labels(rows))

    def all_labels(self, rows: Rows) -> Any:
        ranking = rows.ranking(rows.n_classes)
        return scatter_columns(self._score_ranks(rows, rows.n_classes), ranking, rows.n_classes)

    def sets(self, rows: Rows, threshold: Threshold) -> Any:
        if isinstance(threshold, float) or threshold.shape[1:] == (1,):
            depth = _INITIAL_DEPTH if rows.n_classes > _MAX_NARROW_WIDTH else _INITIAL_DEPTH // 2
            return self._select_prefix(rows, threshold, depth)
        if threshold.ndim == 1:
            return self._select_by_class(rows, threshold)
        return super().sets(rows, threshold)

    def sizes(self, rows: Rows, thresholds: np.ndarray) -> Any:
        depth = self._bound_depth(rows.n_classes, thresholds.max())
        return self._count_ranks(rows, thresholds[None], depth)

    def lowest(self, rows: Rows, bound: float) -> Any:
        depth = self._bound_depth(rows.n_classes, bound)
        if rows.xp is np and depth > _MAX_SCAN_DEPTH and bound < math.inf:
            depth = max(1, int(self._count_ranks(rows, float(bound), depth).max()))
        return self._score_ranks(rows, depth)

    def order(self, rows: Rows) -> Any:
        return rows.gaps

    def estimate_workspace(self, n_classes: int, threshold: object = None) -> int:
        if is_builtin(type(self)) and threshold is None:
            return 6
        if is_builtin(type(self)) and isinstance(threshold, float):
            return min(48, 6 + 126 * self._bound_depth(n_classes, threshold) // n_classes)
        return super().estimate_workspace(n_classes, threshold)

    def select_single_row(
        self, logits: np.ndarray, threshold: float, random_key: RandomKey | None
    ) -> np.ndarray | None:
        # A user's `at` may rely on the documented array shapes.
        if not (is_builtin(type(self)) and (row := SingleRow(logits[0])).is_regular):
            return None
        row.draw_uniform(random_key)
        place = _ScalarPlace(row)
        sorted_gaps, size, depth = place.sorted_gaps, 0, 0

        def score_rank(index: int) -> float:
            return self._compute_scores(place.move_to(index))

        while size == depth < len(sorted_gaps):  # exponential search, as most sets are small
            depth = min(4 * depth + 3, len(sorted_gaps))
            size = bisect_right(range(depth), threshold, lo=size, key=score_rank)
        cutoff = sorted_gaps[size - 1] if size else -1.0
        if size < len(sorted_gaps) and sorted_gaps[size] == cutoff:
            return None  # the set splits a tie
        return (row.gaps <= cutoff)[None]

    def _compute_scores(self, place: Place) -> Any:
        return self.at(place) + GAP_WEIGHT * place.gap

    def _bound_depth(self, n_classes: int, threshold: float) -> int:
        return int(max(1, min(self.deepest_rank(threshold) + 1e-6, n_classes)))

    def _score_ranks(self, rows: Rows, depth: int, step: int = 1) -> Any:
        """Score every `step`-th rank, up to `depth`."""
        return self._compute_scores(Place.from_ranks(rows, depth, step))

    def _count_ranks(self, rows: Rows, thresholds: Threshold, depth: int) -> Any:
        """Count the ranks up to `depth` that score at most a scalar or (1 or n, m) `thresholds`."""
        xp, n_rows = rows.xp, rows.n_rows
        # One further rank is selected, from which `Rows.prefix` detects ties.
        sorted_gaps = rows.sorted_gaps(min(depth + 1, rows.n_classes))
        max_values = _MAX_HOST_SCAN_VALUES if xp is np else _MAX_DEVICE_SCAN_VALUES
        step = 1 if depth <= _MAX_SCAN_DEPTH or n_rows * depth <= max_values else math.isqrt(depth)
        scores = self._score_ranks(rows, depth, step)
        limits: Any = thresholds
        if isinstance(thresholds, float):
            counts = count_true(scores <= float(thresholds))
        else:
            limits = to_same_device(thresholds, scores)[:, :, None]
            columns = [count_true(scores <= limits[:, i]) for i in range(limits.shape[1])]
            counts = xp.concat(columns, axis=1)
        if step == 1:
            return counts
        # The boundary lies among the step - 1 ranks that follow the last one that passed.
        counts *= step
        indices = (counts[:, :, None] + make_indices(step - 1, counts)).reshape(n_rows, -1)
        is_within_depth = indices < depth
        indices *= is_within_depth
        gaps = gather_columns(sorted_gaps, indices)
        place = Place(
            rows, indices + 1, gaps, lambda: gather_columns(rows.head_mass(depth), indices)
        )
        passes = self._compute_scores(place).reshape(n_rows, -1, step - 1) <= limits
        passes = passes.reshape(-1, step - 1) & is_within_depth.reshape(-1, step - 1)
        return counts + count_true(passes).reshape(n_rows, -1)

    def _select_prefix(self, rows: Rows, threshold: Threshold, depth: int) -> Any:
        """Return the sets at a scalar or (n, 1) threshold, first ranking to `depth` only."""
        largest = threshold if isinstance(threshold, float) else threshold.max()
        max_depth = self._bound_depth(rows.n_classes, largest)
        if not (_is_large(rows) and 3 * depth < max_depth):
            depth = max_depth
        sizes = self._count_ranks(rows, threshold, depth)
        sets = rows.prefix(sizes, depth)
        if depth < max_depth and len(unfinished := np.flatnonzero(sizes == depth)):
            threshold = threshold if isinstance(threshold, float) else threshold[unfinished]
            subset = rows.take(unfinished)
            sets[unfinished] = self._select_prefix(subset, threshold, _DEPTH_GROWTH * depth)
        return sets

    def _select_by_class(self, rows: Rows, thresholds: np.ndarray) -> Any:
        """Return the sets at (K,) thresholds, first ranking as deep as a few rows need."""
        is_infinite = thresholds == np.inf
        largest = float(thresholds.max(initial=-np.inf, where=~is_infinite))
        depth = max_depth = self._bound_depth(rows.n_classes, largest)
        if _is_large(rows) and max_depth > _MAX_SCAN_DEPTH:
            has_few_rows = rows.n_rows <= 2 * _PROBE_ROW_COUNT
            probe = rows if has_few_rows else rows.take(np.arange(_PROBE_ROW_COUNT))
            depth = min(int(1.2 * self._count_ranks(probe, largest, depth).max()) + 4, depth)
        ranking, scores = rows.ranking(depth), self._score_ranks(rows, depth)
        is_selected = scores <= to_same_device(thresholds, scores, scores.dtype)[ranking]
        sets = scatter_columns(is_selected, ranking, rows.n_classes)
        sets |= to_same_device(is_infinite, scores)
        if depth < max_depth and len(unfinished := np.flatnonzero(scores[:, -1] <= largest)):
            sets[unfinished] = self._select_by_class(rows.take(unfinished), thresholds)
        return sets


def _is_large(rows: Rows) -> bool:
    """Return whether a NumPy block is large enough to repay ranking it in stages."""
    return rows.xp is np and rows.n_rows * rows.n_classes >= _MIN_DEEPENING_VALUES


def score_true_labels(scores: Sequence[Score], rows: Rows) -> list[Array]:
    """Return the `true_label` of each score. Rank-based ones share their probabilities."""
    if not _are_plain_ranked(scores):
        return [score.true_label(rows) for score in scores]
    place = Place.from_true_labels(rows)
    return [score._compute_scores(place) for score in scores]


def count_set_sizes(scores: Sequence[Score], rows: Rows, thresholds: np.ndarray) -> list[Array]:
    """Return the `sizes` of each score at its row of `thresholds`, from one ranking if possible."""
    if not (rows.xp is np and _are_plain_ranked(scores)):
        return [score.sizes(rows, limits) for score, limits in zip(scores, thresholds, strict=True)]
    depth = min(rows.n_classes, _MAX_SCAN_DEPTH)
    place = Place.from_ranks(rows, depth)
    values = np.array([score._compute_scores(place).T for score in scores])
    passes = values[:, None] <= thresholds[:, :, None, None]
    counts = np.add.reduce(passes.view(np.uint8), axis=2, dtype=np.uint8).astype(np.int64)
    return [
        score.sizes(rows, limits) if depth < rows.n_classes and sizes.max() == depth else sizes.T
        for score, limits, sizes in zip(scores, thresholds, counts, strict=True)
    ]


def _are_plain_ranked(scores: Sequence[Score]) -> TypeGuard[Sequence[RankedScore]]:
    return all(type(score).true_label is RankedScore.true_label for score in scores)
