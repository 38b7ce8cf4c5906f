"""The interface of a nonconformity score."""

from abc import ABCMeta, abstractmethod
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator

from svckit._blocks.context import FitContext, LearnsFrom
from svckit._blocks.dataset import RowDataset
from svckit._blocks.devices import DEFAULT_WORKSPACE
from svckit._blocks.rows import RandomKey, Rows
from svckit._storage import Serializable
from svckit._utils.arrays import count_true, gather_columns, to_same_device
from svckit._utils.typing import Array
from svckit.validation import InputError

#: A scalar, or an array of shape (K,) per class, (n, 1) per row or (n, K) per row and class.
type Threshold = float | np.ndarray
#: Adding this multiple of the gap changes only the scores whose probability has underflowed. It
#: keeps such labels in order, and makes the scores of masked classes infinite.
GAP_WEIGHT = 1e-30


class Score(BaseEstimator, Serializable, metaclass=ABCMeta):
    """Abstract base of the nonconformity scores. A lower score is a more plausible label.

    A subclass implements `all_labels`, and `learns_from` and `fit` if it has parameters to learn.
    The other methods derive from `all_labels`; override one only to compute the same values faster.
    A row's scores must not depend on the other rows of its block.

    Attributes
    ----------
    takes_raw_input : bool, default=False
        Whether the input is passed unchanged, instead of being read as logits or probabilities.
    needs_logits : bool, default=False
        Whether probabilities are rejected, because the score depends on each row's offset.
    min_threshold : float, default=-inf
        Calibration raises the true-label scores to this value, so a label that scores at most
        this is in every set.

    Examples
    --------
    >>> from svckit import SetPredictor
    >>> class GapToTop(Score):
    ...     def all_labels(self, rows):
    ...         return rows.gaps
    >>> predictor = SetPredictor(GapToTop(), alpha=0.5).fit([[3.0, 2.0, -1.0]] * 3, [0, 1, 1])
    >>> predictor.predict([[-2.0, 4.0, 3.5]])
    array([[False,  True,  True]])
    """

    takes_raw_input = False
    needs_logits = False
    min_threshold: float = -np.inf

    def __copy__(self) -> Self:
        """Copy the attributes, without the version checks that scikit-learn adds to pickling."""
        copied = object.__new__(type(self))
        copied.__dict__ = vars(self).copy()
        return copied

    @abstractmethod
    def all_labels(self, rows: Rows) -> Any:
        """Return the (n, K) scores of a block, in its array library and on its device."""

    def learns_from(self, task: FitContext) -> LearnsFrom:
        """Return what `fit` reads: "nothing", "logits" or "labels". Such rows never calibrate."""
        return "nothing"

    def fit(self, task: FitContext, held_out: RowDataset) -> Self:
        """Validate the parameters and set the fitted attributes.

        Parameters
        ----------
        task : FitContext
            The class metadata and the target.
        held_out : RowDataset
            Rows that do not calibrate. It may be empty if `learns_from` returns "nothing".

        Returns
        -------
        self
        """
        return self

    def count_classes(self, n_columns: int) -> int:
        """Return the number of classes for input with `n_columns` columns."""
        return n_columns

    def true_label(self, rows: Rows) -> Any:
        """Return the (n, 1) scores of the true labels."""
        return gather_columns(self.all_labels(rows), rows.labels)

    def sets(self, rows: Rows, threshold: Threshold) -> Any:
        """Return the (n, K) mask of the labels whose score is at most `threshold`."""
        return compare_scores(self.all_labels(rows), threshold)

    def select_single_row(
        self, logits: np.ndarray, threshold: float, random_key: RandomKey | None
    ) -> np.ndarray | None:
        """Return `sets` for unvalidated (1, K) float logits, or None if there is no fast path."""
        return None

    def sizes(self, rows: Rows, thresholds: np.ndarray) -> Any:
        """Return the (n, m) set sizes at each of m thresholds."""
        scores = self.all_labels(rows)
        counts = [count_true(compare_scores(scores, value)) for value in thresholds.tolist()]
        return rows.xp.concat(counts, axis=1)

    def lowest(self, rows: Rows, bound: float) -> Any:
        """Return (n, m) scores, in any order, that include every score of at most `bound`."""
        return self.all_labels(rows)

    def order(self, rows: Rows) -> Any:
        """Return (n, K) values that order each row's labels as the scores do."""
        return self.all_labels(rows)

    def to_published(self, scores: Array) -> Any:
        """Map scores to the scale of the published formula, for methods that combine scores."""
        return scores

    def from_published(self, values: np.ndarray) -> np.ndarray:
        """Invert `to_published`."""
        return values

    def upper_bound(self, n_classes: int) -> float | None:
        """Return the largest finite score on the published scale; None if it is unbounded."""
        return None

    def estimate_workspace(self, n_classes: int, threshold: object = None) -> int:
        """Return the bytes per logit that `sets`, or `true_label` if `threshold` is None, allocate.

        This sets the block size for CUDA tensors, and assumes the Triton kernels.
        """
        return DEFAULT_WORKSPACE


class FunctionScore(Score):
    """A score defined by a function. `SetPredictor` wraps a function passed as `method` in this.

    Parameters
    ----------
    function : callable
        Maps (n, K) logits, as an ndarray or a device tensor, to (n, K) scores that are lower for
        more plausible labels. A row's scores must depend on that row alone.
    """

    def __init__(self, function: Callable[[Array], Array]) -> None:
        self.function = function

    def all_labels(self, rows: Rows) -> Any:
        xp = rows.xp
        scores = self.function(xp.asarray(rows.logits, copy=True))
        scores = to_same_device(scores, rows.logits, rows.wide_float)
        if (nan_count := int(xp.isnan(scores).sum())) or scores.shape != rows.logits.shape:
            raise InputError(
                f"A score function must return one number, never NaN, per row and class. For "
                f"logits of shape {tuple(rows.logits.shape)} it returned shape "
                f"{tuple(scores.shape)} with {nan_count} NaN.",
                parameter="method",
            )
        return scores


def compare_scores(scores: Array, threshold: Threshold) -> Any:
    """Return ``scores <= threshold``. Rounding to the scores' dtype is monotone, so it is safe."""
    if isinstance(threshold, float):
        return scores <= float(threshold)
    return scores <= to_same_device(threshold, scores, scores.dtype)


def apply_mask(rows: Rows, scores: Array) -> Any:
    """Give masked classes an infinite score, so that only an infinite threshold admits them."""
    if rows.xp is np and rows.gaps.max(initial=0) < np.inf:
        return scores
    return rows.xp.where(rows.gaps < np.inf, scores, np.inf)
