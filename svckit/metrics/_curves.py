"""Set size against coverage, as one threshold on a conformity matrix is swept.

The threshold is chosen on the evaluated rows, so these metrics rank methods at equal coverage.
They give no guarantee for new rows.
"""

from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np

from svckit._utils.arrays import to_numpy
from svckit._utils.threads import map_blocks, split_row_blocks
from svckit._utils.typing import ArrayLike
from svckit.metrics._arrays import get_label_index, require_rows
from svckit.metrics._inputs import LabelSource, infer_classes, read_class_columns, unpack_labels
from svckit.validation import ClassesLike, LabelsLike, check_positive, encode_labels

# Up to this many thresholds, one vectorized comparison each is faster than a binary search.
_MAX_COMPARED_THRESHOLDS = 256

#: True for macro coverage, False for marginal coverage, or "joint" for the smaller of the two.
type Averaging = bool | Literal["joint"]


class CoverageSizeCurve(NamedTuple):
    """The trade-off between mean set size and coverage.

    Attributes
    ----------
    sizes, coverages, thresholds : ndarray of shape (m,)
        The mean set size and the coverage at each threshold.
    macro : bool or "joint"
        The kind of coverage, as in `size_at_coverage`.
    """

    sizes: np.ndarray
    coverages: np.ndarray
    thresholds: np.ndarray
    macro: Averaging = True


def size_at_coverage(
    conformity: ArrayLike,
    y: LabelSource,
    levels: ArrayLike,
    macro: Averaging = True,
    *,
    classes: ClassesLike | None = None,
) -> np.ndarray | float:
    """Compute the mean size of the smallest sets ``conformity >= threshold`` at each coverage.

    Parameters
    ----------
    conformity : array-like of shape (n, K)
        Higher is more plausible: `SetPredictor.conformity`, or (log-)probabilities.
    y : array-like of shape (n,)
        The true labels, as column indices or class names.
    levels : float or array-like of shape (m,)
        Coverages in (0, 1].
    macro : bool or "joint", default=True
        True measures macro coverage, False marginal coverage, and "joint" the smaller of the two.
    classes : array-like of shape (K,), optional
        The class name of each column.

    Returns
    -------
    float or ndarray of shape (m,)
        One mean size per level.

    Examples
    --------
    >>> p = [[0.7, 0.2, 0.1], [0.6, 0.3, 0.1], [0.5, 0.1, 0.4], [0.8, 0.1, 0.1]]
    >>> size_at_coverage(p, [0, 1, 2, 0], [0.6, 1.0])
    array([1.25, 1.5 ])
    >>> size_at_coverage(p, [0, 1, 2, 0], 0.7, macro="joint")
    1.5
    """
    levels = to_numpy(levels)
    sizes = coverage_size_curve(conformity, y, levels, macro, classes=classes).sizes
    return sizes.reshape(levels.shape) if levels.ndim else float(sizes[0])


def coverage_size_curve(
    conformity: ArrayLike,
    y: LabelSource,
    levels: ArrayLike | None = None,
    macro: Averaging = True,
    *,
    classes: ClassesLike | None = None,
) -> CoverageSizeCurve:
    """Compute the trade-off between mean set size and coverage.

    Parameters
    ----------
    conformity : array-like of shape (n, K)
        Higher is more plausible: `SetPredictor.conformity`, or (log-)probabilities.
    y : array-like of shape (n,)
        The true labels, as column indices or class names.
    levels : array-like of shape (m,), optional
        Coverages in (0, 1]; by default 0.01, 0.02, ..., 1.
    macro : bool or "joint", default=True
        True measures macro coverage, False marginal coverage, and "joint" the smaller of the two.
    classes : array-like of shape (K,), optional
        The class name of each column.

    Returns
    -------
    CoverageSizeCurve
        Coverage is a step function, so ``coverages`` can exceed `levels`.
    """
    matrix, true_conformity, labels = _read_conformity(conformity, y, classes)
    levels = np.arange(1, 101) / 100 if levels is None else to_numpy(levels).ravel()
    thresholds, coverages = find_thresholds(true_conformity, labels, levels, macro)
    sizes = count_conforming(matrix, thresholds) / len(labels)
    return CoverageSizeCurve(sizes, coverages, thresholds, macro)


def coverage_size_area(
    conformity: ArrayLike,
    y: LabelSource,
    max_size: float,
    macro: Averaging = True,
    *,
    classes: ClassesLike | None = None,
) -> float:
    """Compute the mean coverage over mean set sizes from 0 to `max_size`. Higher is better.

    Parameters
    ----------
    conformity : array-like of shape (n, K)
        Higher is more plausible: `SetPredictor.conformity`, or (log-)probabilities.
    y : array-like of shape (n,)
        The true labels, as column indices or class names.
    max_size : float
        The end of the range of sizes. It has no standard value, so report it with the result.
    macro : bool or "joint", default=True
        True measures macro coverage, False marginal coverage, and "joint" the smaller of the two.
    classes : array-like of shape (K,), optional
        The class name of each column.

    Returns
    -------
    float
    """
    max_size = check_positive("max_size", max_size)
    matrix, true_conformity, labels = _read_conformity(conformity, y, classes)
    thresholds, coverages = _compute_steps(true_conformity, labels, macro)
    # A coarse pass first, so that the exact pass skips the steps beyond max_size.
    coarse = np.linspace(0, len(thresholds) - 1, 32).astype(np.int64)
    too_large = coarse[count_conforming(matrix, thresholds[coarse]) >= max_size * len(labels)]
    stop = too_large.min(initial=len(thresholds))
    sizes = count_conforming(matrix, thresholds[:stop]) / len(labels)
    return float(np.diff(coverages[:stop], prepend=0) @ (1 - sizes / max_size).clip(min=0))


def coverage_thresholds(
    true_conformity: ArrayLike, labels: LabelsLike, levels: ArrayLike, macro: Averaging = True
) -> np.ndarray:
    """Find the highest threshold that reaches each coverage level.

    This is the first step of `size_at_coverage`. For a matrix that does not fit in memory, follow
    it with the sum of `count_conforming` over blocks of rows.

    Parameters
    ----------
    true_conformity : array-like of shape (n,)
        The conformity of each row's true label.
    labels : array-like of shape (n,)
        The true labels.
    levels : float or array-like of shape (m,)
        Coverages in (0, 1].
    macro : bool or "joint", default=True
        True measures macro coverage, False marginal coverage, and "joint" the smaller of the two.

    Returns
    -------
    ndarray of shape (m,)
    """
    values = _as_floats(to_numpy(true_conformity))
    if values.ndim != 1:
        raise ValueError(f"true_conformity must have shape (n_rows,); got {values.shape}.")
    require_rows(len(values))
    classes = infer_classes([labels], None)
    indices = encode_labels(labels, len(classes), classes, len(values))
    return find_thresholds(values, indices, to_numpy(levels), macro)[0]


def count_conforming(
    conformity: ArrayLike, thresholds: ArrayLike, *, n_jobs: int | None = None
) -> np.ndarray:
    """Count the entries of a conformity matrix that are at or above each threshold.

    Parameters
    ----------
    conformity : array-like of shape (n, K)
        Higher is more plausible: `SetPredictor.conformity`, or (log-)probabilities.
    thresholds : array-like of shape (m,)
        The thresholds, in any order.
    n_jobs : int, optional
        The number of threads, as in `SetPredictor`.

    Returns
    -------
    ndarray of shape (m,)
    """
    matrix = _check_conformity(conformity)
    ascending, inverse = np.unique(_as_floats(to_numpy(thresholds)), return_inverse=True)
    if not len(ascending) or not len(matrix):
        return np.zeros(inverse.shape, dtype=np.int64)

    def read_block(block: slice) -> np.ndarray:
        values = _as_floats(matrix[block])
        _check_no_nan(values, block.start)
        return values.ravel()

    counts: Iterable[np.ndarray]
    if len(ascending) <= _MAX_COMPARED_THRESHOLDS:
        counts = map_blocks(
            lambda block: _count_by_comparison(read_block(block), ascending),
            len(matrix),
            matrix.shape[1],
            n_jobs,
        )
    else:  # sequential, because each block's result is as long as the thresholds
        blocks = split_row_blocks(*matrix.shape)
        counts = (_count_by_search(read_block(block), ascending) for block in blocks)
    return sum(counts, np.zeros(len(ascending), dtype=np.int64))[inverse]


def find_thresholds(
    true_conformity: np.ndarray, labels: np.ndarray, levels: np.ndarray, macro: Averaging
) -> tuple[np.ndarray, np.ndarray]:
    """Return the highest threshold that reaches each level, and the coverage that it gives."""
    if not ((levels > 0) & (levels <= 1)).all():
        raise ValueError(f"levels must be above 0 and at most 1, such as 0.9; got {levels}.")
    thresholds, coverages = _compute_steps(true_conformity, labels, macro)
    # The tolerance keeps rounding in the cumulative sum from skipping a level that is met exactly.
    steps = np.searchsorted(coverages, levels.astype(np.float64) - 1e-12)
    return thresholds[steps], coverages[steps]


def _count_by_comparison(values: np.ndarray, ascending: np.ndarray) -> np.ndarray:
    counts = np.empty(len(ascending), dtype=np.int64)
    for index, threshold in enumerate(ascending):
        is_above = values >= threshold
        counts[index] = np.count_nonzero(is_above)
        if counts[index] * 16 < len(values) and len(ascending) - index > 8:
            values = values[is_above]
    return counts


def _count_by_search(values: np.ndarray, ascending: np.ndarray) -> np.ndarray:
    bins = np.searchsorted(ascending[1:], values[values >= ascending[0]], side="right")
    return np.bincount(bins, minlength=len(ascending))[::-1].cumsum()[::-1]


def _compute_steps(
    true_conformity: np.ndarray, labels: np.ndarray, macro: Averaging
) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct true-label conformities, descending, and the coverage at each."""
    if macro not in (True, False, "joint"):
        raise ValueError(f'macro must be True, False or "joint"; got {macro!r}.')
    _check_no_nan(true_conformity)
    values, steps = np.unique(true_conformity, return_inverse=True)
    class_weights = 1 / np.bincount(labels)[labels]
    weightings = [None, class_weights] if macro == "joint" else [class_weights if macro else None]
    covered = np.array([np.bincount(steps, weights)[::-1].cumsum() for weights in weightings])
    return values[::-1], (covered / covered[:, -1:]).min(axis=0)


def _read_conformity(
    conformity: ArrayLike, y: LabelSource, classes: ClassesLike | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the matrix, the conformity of the true labels, and the label indices."""
    y, classes, _ = unpack_labels(y, classes)
    values, classes = read_class_columns(conformity, classes, "conformity")
    matrix = _check_conformity(values)
    require_rows(len(matrix))
    labels = encode_labels(y, matrix.shape[1], classes, len(matrix))
    return matrix, _as_floats(matrix[get_label_index(labels)]), labels


def _check_conformity(conformity: ArrayLike) -> np.ndarray:
    matrix = to_numpy(conformity)
    if matrix.ndim != 2 or matrix.shape[1] == 0 or matrix.dtype.kind not in "iuf":
        raise ValueError(
            f"conformity must be an (n_rows, n_classes) array of numbers; got shape {matrix.shape} "
            f"and dtype {matrix.dtype}. Compute it with predictor.conformity(logits)."
        )
    return matrix


def _as_floats(values: np.ndarray) -> np.ndarray:
    return values.astype(np.result_type(values.dtype, np.float32), copy=False)


def _check_no_nan(values: np.ndarray, first_row: int = 0) -> None:
    if np.isnan(values.min()):
        row = first_row + np.argwhere(np.isnan(values))[0, 0]
        raise ValueError(f"conformity has NaN in row {row}. Use -inf for an impossible class.")
