"""One block of rows, and the derived arrays that scores share."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from svckit._utils.arrays import (
    MAX_COLUMN_MAJOR_WIDTH,
    accumulate_columns,
    assign_column,
    compute_row_max,
    count_true,
    gather_columns,
    get_namespace,
    get_widest_float,
    make_indices,
    scatter_columns,
    select_smallest,
    select_smallest_columns,
    to_same_device,
)
from svckit._utils.typing import Array

#: Replaces the gap of a masked class where infinity would produce NaN.
MASKED_GAP = 1e30
#: With fewer units per class than this outside the top label, truncation dominates their sum.
MIN_UNITS_PER_CLASS = 1e5
# Up to this fraction of the labels, indexing them is faster than a pass over all labels.
_MAX_SPARSE_FRACTION = 0.06
# The cached arrays that `Rows.take` slices instead of recomputing them.
_SLICED_ATTRIBUTES = ("gaps", "total_mass", "odds_against_top", "u", "labels", "groups", "weights")

#: Maps (n, K) unnormalized probabilities, their (n, 1) sums and their relative error to (n, 1)
#: lower and upper bounds on the smallest such value in each set.
type CutoffFunction = Callable[[np.ndarray, np.ndarray, float], tuple[np.ndarray, np.ndarray]]


class RandomKey(NamedTuple):
    """The seeded constants that map a row to its random number."""

    frequency: float
    phase: float

    def draw_uniform(self, log_odds: Array | float) -> Any:
        """Return the fractional part of a large multiple of `log_odds`."""
        phases = log_odds * self.frequency + self.phase
        return phases - (
            np.floor(phases) if isinstance(phases, np.ndarray | float) else phases.floor()
        )


def get_mass_unit(n_classes: int) -> float:
    """Return the mass of the top label: the largest power of 2 at which row sums fit in int64."""
    return 2.0 ** (62 - n_classes.bit_length())


class Rows:
    """A block of n rows of validated logits, as scores receive it.

    Each derived array is computed on first use and then cached. Do not write into any of them.
    Values per row have shape (n, 1).

    Probability mass is held as integers, with `unit` for the top label. Integer sums are exact in
    any order, so a score has the same bits whether it is computed by sorting or by comparing,
    alone or in a batch. Ties therefore cannot reduce coverage.

    Parameters
    ----------
    logits : array or tensor of shape (n, K)
        Float logits, with a finite maximum in each row.
    top : array or tensor of shape (n, 1), optional
        The row maxima, if known.
    labels : ndarray of shape (n,), optional
        The column index of each true label.
    dither : RandomKey, optional
        Seeds `u`. None disables randomization.

    Attributes
    ----------
    n_rows, n_classes : int
    labels : array or tensor of shape (n, 1), or None
    xp : module
        The array API namespace of `logits`.
    wide_float : dtype
        float64, or float32 on a device that lacks float64.
    groups, weights : ndarray of shape (n,), or None
        The arguments of the same name, for the calibrations that read them.
    """

    groups: Any = None
    weights: Any = None

    def __init__(
        self,
        logits: Array,
        top: Array | None = None,
        labels: np.ndarray | None = None,
        dither: RandomKey | None = None,
    ) -> None:
        self.logits: Any = logits
        self.top: Any = compute_row_max(logits) if top is None else top
        self._set_layout(logits, labels, dither)

    def _set_layout(
        self, logits: Array, labels: np.ndarray | None, random_key: RandomKey | None
    ) -> None:
        """Set the attributes that depend only on the shape and the device of `logits`."""
        self.xp = get_namespace(logits)
        self.labels: Any = None if labels is None else to_same_device(labels, logits)[:, None]
        self.random_key = random_key
        self.n_rows: int = logits.shape[0]
        self.n_classes: int = logits.shape[1]
        self.unit = get_mass_unit(self.n_classes)
        self.wide_float = get_widest_float(logits)
        # Branching on values is free on the host. On a device it would force a synchronization.
        self._is_on_host = self.xp is np
        self._sorted_gaps: Any = None
        self._ranking: Any = None
        self._head_mass: Any = None
        self._scaled: tuple[float, Rows] | None = None

    def take(self, indices: np.ndarray) -> Rows:
        """Return a subset of the rows of a NumPy block."""
        subset = Rows(self.logits[indices], self.top[indices], dither=self.random_key)
        for name in _SLICED_ATTRIBUTES:
            if (values := vars(self).get(name)) is not None:
                setattr(subset, name, values[indices])
        return subset

    @cached_property
    def gaps(self) -> Any:
        """The (n, K) distances below each row's largest logit, in float32; inf where masked."""
        return self._to_gaps(self.logits)

    def _to_gaps(self, logits: Array) -> Any:
        return self.xp.astype(self.top - logits, self.xp.float32, copy=False)

    def mass_of(self, gaps: Array) -> Any:
        """Return the probability mass at these gaps, in integer units."""
        return self.xp.astype(self.units_of(gaps), self.xp.int64)

    def units_of(self, gaps: Array) -> Any:
        """Return the probability mass at these gaps, before truncation to integers."""
        return self._exponentiate(-gaps)

    def _exponentiate(self, values: Array) -> Any:
        self.xp.exp(values, out=values)
        values *= self.unit
        return values

    def _sum_truncated(self, units: Array) -> Any:
        return units.sum(axis=1, keepdims=True, dtype=self.xp.int64)

    @cached_property
    def all_units(self) -> Any:
        """The (n, K) probability mass, before truncation to integers."""
        if self._is_on_host and "gaps" not in vars(self):  # skips one pass
            return self._exponentiate((self.logits - self.top).astype(np.float32, copy=False))
        return self.units_of(self.gaps)

    @cached_property
    def total_mass(self) -> Any:
        """The mass of each row, in integer units."""
        return self._sum_truncated(self.all_units)

    @cached_property
    def per_unit(self) -> Any:
        """The probability of one unit of mass."""
        return 1 / self.xp.astype(self.total_mass, self.wide_float)

    @cached_property
    def odds_against_top(self) -> Any:
        """(1 - p) / p of the top label, which still orders the rows where p rounds to 1."""
        other_mass = self.xp.astype(self.total_mass - int(self.unit), self.wide_float)
        odds = other_mass / self.unit
        is_saturated = other_mass < MIN_UNITS_PER_CLASS * self.n_classes
        if not self._is_on_host:
            return self.xp.where(is_saturated, self._compute_saturated_odds(), odds)
        if len(saturated := is_saturated.ravel().nonzero()[0]):
            odds[saturated] = self.take(saturated)._compute_saturated_odds()
        return odds

    def _compute_saturated_odds(self) -> Any:
        gap, mass = (self.xp.astype(v, self.wide_float) for v in self._measure_from_runner_up())
        # The last term orders the rows whose exponential underflows.
        return mass / self.unit * self.xp.exp(-gap) + 1e-30 / (1 + gap.clip(max=1e6))

    def _measure_from_runner_up(self) -> tuple[Any, Any]:
        """Return the smallest positive gap, and the mass below the top relative to that label."""
        gaps = self.xp.where(self.gaps > 0, self.gaps, np.inf)
        runner_up_gap = self.xp.min(gaps, axis=1, keepdims=True).clip(max=MASKED_GAP)
        gaps -= runner_up_gap
        return runner_up_gap, self._sum_truncated(self.units_of(gaps))

    @cached_property
    def top_surprisal(self) -> Any:
        """-log p of the top label, in float32."""
        return self.xp.astype(self.xp.log1p(self.odds_against_top), self.xp.float32)

    @cached_property
    def probabilities(self) -> Any:
        """The (n, K) softmax, in float32."""
        return self.xp.exp(-self.top_surprisal - self.gaps)

    @cached_property
    def u(self) -> Any:
        """One random number in [0, 1) per row, or zeros without randomization.

        It is a function of the top label's log-odds. A function of the row alone keeps the rows
        exchangeable and the sets independent of the batch. This one is also independent of the
        column order, the dtype, and the choice between probabilities and logits.
        """
        if self.random_key is None:
            return self.xp.zeros_like(self.top, dtype=self.wide_float)
        return self.random_key.draw_uniform(self.xp.log(self.odds_against_top))

    def sorted_gaps(self, depth: int) -> Any:
        """Return the (n, depth) gaps at ranks 1 to `depth`."""
        if self._sorted_gaps is None or self._sorted_gaps.shape[1] < depth:
            if self._ranking is not None and self._ranking.shape[1] >= depth:
                self._sorted_gaps = gather_columns(self.gaps, self._ranking[:, :depth])
            else:
                self._sorted_gaps = self._select_smallest_gaps(depth)
        return self._sorted_gaps[:, :depth]

    def _select_smallest_gaps(self, depth: int) -> Any:
        # Non-negative floats order as their bits do, and integers sort faster.
        gaps = select_smallest(self.gaps.view(self.xp.int32), depth).view(self.xp.float32)
        is_narrow = self._is_on_host and depth <= MAX_COLUMN_MAJOR_WIDTH
        return np.asfortranarray(gaps) if is_narrow else gaps

    def ranking(self, depth: int) -> Any:
        """Return the (n, depth) columns at ranks 1 to `depth`; of tied ones, the leftmost first."""
        if self._ranking is None or self._ranking.shape[1] < depth:
            self._ranking = self._rank_columns(depth)
        return self._ranking[:, :depth]

    def _rank_columns(self, depth: int) -> Any:
        if not self._is_on_host or depth > _MAX_SPARSE_FRACTION * self.n_classes:
            return select_smallest_columns(self.gaps, depth)
        # Selecting by value alone is twice as fast, and leaves few columns to order.
        indices = self.prefix(np.full((self.n_rows, 1), depth), depth).ravel().nonzero()[0]
        columns = indices.reshape(-1, depth) % self.n_classes
        order = select_smallest_columns(gather_columns(self.gaps, columns), depth)
        return gather_columns(columns, order)

    @cached_property
    def ranks(self) -> Any:
        """The (n, K) rank of every label, from 1."""
        ranking = self.ranking(self.n_classes)
        ranks = self.xp.broadcast_to(make_indices(self.n_classes, ranking) + 1, ranking.shape)
        return scatter_columns(ranks, ranking, self.n_classes)

    def head_mass(self, depth: int) -> Any:
        """Return the (n, depth) cumulative mass at ranks 1 to `depth`."""
        if self._head_mass is None or self._head_mass.shape[1] < depth:
            self._head_mass = accumulate_columns(self.mass_of(self.sorted_gaps(depth)))
            if depth == self.n_classes:
                vars(self).setdefault("total_mass", self._head_mass[:, -1:])
        return self._head_mass[:, :depth]

    def screen_sets(self, compute_cutoffs: CutoffFunction, select: Callable[[Rows], Array]) -> Any:
        """Return ``select(self)``. A subclass may decide most rows from `compute_cutoffs`."""
        return select(self)

    def select_by_surprisal(self, threshold: float) -> Any:
        """Return the (n, K) mask of the labels whose -log p is at most `threshold`."""
        return self.gaps + self.top_surprisal <= threshold

    def prefix(self, sizes: Array, depth: int) -> Any:
        """Return the (n, K) mask of each row's first `sizes` labels, given ``sizes <= depth``."""
        xp = self.xp
        sorted_gaps = self.sorted_gaps(min(depth + 1, self.n_classes))
        cutoffs = xp.where(sizes > 0, gather_columns(sorted_gaps, sizes - xp.sign(sizes)), -1.0)
        if not self._is_on_host:
            return self._select_with_ties(cutoffs, sizes - count_true(sorted_gaps < cutoffs))
        sets = self.gaps <= cutoffs
        has_next = sizes < sorted_gaps.shape[1]
        splits_tie = has_next & (gather_columns(sorted_gaps, sizes * has_next) == cutoffs)
        if len(tied := splits_tie.ravel().nonzero()[0]):
            tie_counts = sizes[tied] - count_true(sorted_gaps[tied] < cutoffs[tied])
            sets[tied] = self.take(tied)._select_with_ties(cutoffs[tied], tie_counts)
        return sets

    def _select_with_ties(self, cutoffs: Array, tie_counts: Array) -> Any:
        """Select the gaps below each row's cutoff, and the first `tie_counts` equal to it."""
        is_tied = self.gaps == cutoffs
        is_tied &= is_tied.cumsum(1, dtype=self.xp.int32) <= tie_counts
        return is_tied | (self.gaps < cutoffs)

    @cached_property
    def label_gap(self) -> Any:
        """The gap of the true label."""
        if "gaps" in vars(self):
            return gather_columns(self.gaps, self.labels)
        return self._to_gaps(gather_columns(self.logits, self.labels))

    @cached_property
    def other_label_gap(self) -> Any:
        """The smallest gap of any label other than the true one."""
        has_gaps = "gaps" in vars(self)
        values = -self.gaps if has_gaps else self.xp.asarray(self.logits, copy=True)
        assign_column(values, self.labels, -np.inf)
        return -compute_row_max(values) if has_gaps else self._to_gaps(compute_row_max(values))

    @cached_property
    def label_rank(self) -> Any:
        """The rank of the true label, from 1, computed without a sort."""
        mask, indices, starts = self._label_prefix
        return count_true(mask) if indices is None else np.diff(starts)[:, None]

    @cached_property
    def label_head_mass(self) -> Any:
        """The cumulative mass at the rank of the true label, computed without a sort."""
        mask, indices, starts = self._label_prefix
        if indices is None:
            return self._sum_truncated(self.all_units * mask)
        masses = self.all_units.take(indices).astype(np.int64)
        return np.add.reduceat(masses, starts[:-1])[:, None]

    @cached_property
    def _label_prefix(self) -> tuple[Any, Any, Any]:
        """The labels ranked at or above the true label: a mask, or CSR indices and row starts."""
        gaps, label_gap = self.gaps, self.label_gap
        mask = gaps <= label_gap
        is_row_major = self._is_on_host and gaps.flags.c_contiguous
        if is_row_major and np.count_nonzero(mask) <= _MAX_SPARSE_FRACTION * mask.size:
            indices = mask.ravel().nonzero()[0]
            row_indices, columns = np.divmod(indices, self.n_classes)
            ranks_higher = gaps.take(indices) < label_gap.take(row_indices)
            indices = indices[ranks_higher | (columns <= self.labels.take(row_indices))]
            return None, indices, indices.searchsorted(np.arange(self.n_rows + 1) * self.n_classes)
        is_tied = gaps == label_gap
        if not self._is_on_host or np.count_nonzero(is_tied) > self.n_rows:
            mask ^= is_tied & (make_indices(self.n_classes, gaps) > self.labels)
        return mask, None, None

    def at_temperature(self, temperature: float) -> Rows:
        """Return these rows with their logits divided by `temperature`."""
        if temperature == 1:
            return self
        if self._scaled is None or self._scaled[0] != temperature:
            self._scaled = temperature, self._scale_gaps(1 / temperature)
        return self._scaled[1]

    def _scale_gaps(self, factor: float) -> Rows:
        scaled = Rows(self.logits, self.top, dither=self.random_key)
        scaled.labels, scaled.gaps = self.labels, self.gaps * factor
        return scaled
