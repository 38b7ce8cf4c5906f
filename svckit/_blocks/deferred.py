"""A NumPy block that is converted to logits only if a score needs them."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from svckit._blocks.rows import CutoffFunction, RandomKey, Rows
from svckit._utils.arrays import MAX_COLUMN_MAJOR_WIDTH, MAX_SEQUENTIAL_TERMS, estimate_row_sums
from svckit._utils.typing import Array
from svckit.validation._logits import LogitMatrix

# Bounds the relative rounding error of the exact scores plus that of the weights, for weights above
# `_MIN_CUTOFF`. A float32 sum adds at most one epsilon per term.
_ROUNDING_ERROR = 1e-4
_FLOAT32_EPSILON = 1.2e-7
# Smaller weights approach the subnormal range, where they lose precision.
_MIN_CUTOFF = 1e-30
# The float32 exponential overflows at 88.7.
_MAX_LOGIT = 80.0


class DeferredRows(Rows):
    """`Rows` that decide most sets from unnormalized probabilities, without `logits` or `top`.

    Probabilities then need no logarithm and no exponential. Logits need one exponential, but no
    row maximum and no integer sum. Call `check` after use.
    """

    def __init__(
        self,
        outputs: LogitMatrix,
        row_slice: slice,
        labels: np.ndarray | None,
        random_key: RandomKey | None,
    ) -> None:
        self._outputs, self._where, self._is_valid = outputs, row_slice, False
        self._set_layout(outputs.values[: row_slice.stop - row_slice.start], labels, random_key)

    @staticmethod
    def supports(outputs: LogitMatrix) -> bool:
        """Return whether `outputs` are plain logits or probabilities, with a column per class."""
        is_plain = outputs.row_total == 1 and outputs.class_columns is None
        return is_plain and outputs.index is None and outputs.values.shape[1] > 1

    @cached_property
    def logits(self) -> Any:
        logits, self.top = self._outputs.read(self._where)
        self._is_valid = True
        return logits

    @cached_property
    def top(self) -> Any:
        self.logits  # noqa: B018
        return self.top

    def check(self) -> None:
        """Raise `InputError` if a row is invalid."""
        if not self._is_valid:
            self._outputs.read(self._where)

    def screen_sets(self, compute_cutoffs: CutoffFunction, select: Callable[[Rows], Array]) -> Any:
        weights = None if "logits" in vars(self) else self._compute_weights()
        if weights is None:
            return select(self)
        totals = estimate_row_sums(weights)
        # NaN fails every comparison, so invalid rows reach `select`, which reports them.
        if not totals.max() < (1.5 if self._outputs.are_probabilities else np.inf):
            return select(self)
        error = _ROUNDING_ERROR + _FLOAT32_EPSILON * min(self.n_classes, MAX_SEQUENTIAL_TERMS)
        lower, upper = compute_cutoffs(weights, totals, error)
        if not lower.min() > _MIN_CUTOFF:
            return select(self)
        self._is_valid = True
        sets, is_certain = weights >= lower, weights >= upper
        if np.count_nonzero(sets) > np.count_nonzero(is_certain):
            is_certain ^= sets
            order: Any = "F" if is_certain.flags.f_contiguous else "C"
            indices = is_certain.ravel("K").nonzero()[0]
            undecided = np.unique(np.unravel_index(indices, sets.shape, order)[0])
            subset = self._outputs.take(undecided + self._where.start)
            sets[undecided] = select(Rows(*subset.read(slice(None)), dither=self.random_key))
        return sets

    def _compute_weights(self) -> np.ndarray | None:
        """Return values proportional to the probabilities, or None if they would be invalid."""
        values = self._outputs.values[self._where]
        order: Any = "F" if self.n_classes <= MAX_COLUMN_MAJOR_WIDTH else "C"
        if self._outputs.are_probabilities:
            weights = np.asarray(values, np.promote_types(values.dtype, np.float32), order)
            return weights if weights.min() >= 0 else None
        if not abs(values[0].max()) < _MAX_LOGIT:  # the other rows would probably overflow too
            return None
        return np.exp(np.asarray(values, np.float32, order))
