"""Array operations that the metrics share."""

import numpy as np

from svckit._utils.arrays import to_numpy
from svckit._utils.threads import split_row_blocks
from svckit._utils.typing import ArrayLike


def check_matrix(values: ArrayLike, name: str = "features") -> np.ndarray:
    """Return a finite, non-empty 2-D numeric array, without copying where possible."""
    array = to_numpy(values)
    if array.ndim != 2 or 0 in array.shape or array.dtype.kind not in "biuf":
        raise ValueError(
            f"{name} must be a non-empty 2-D array of numbers, one row per example; got shape "
            f"{array.shape} and dtype {array.dtype}."
        )
    if not (np.isfinite(array.min()) and np.isfinite(array.max())):
        row = np.flatnonzero(~np.isfinite(array).all(axis=1))[0]
        raise ValueError(f"{name} has NaN or infinity, first in row {row}. Drop or fix such rows.")
    return array


def draw_row_keys(values: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Draw a random key per row that depends on its content only, so duplicates share one."""
    weights = generator.integers(2**64, size=values.shape[1], dtype=np.uint64) | np.uint64(1)
    blocks = (values[block].astype(np.float32) + 0 for block in split_row_blocks(*values.shape))
    return np.concatenate([block.view(np.uint32) @ weights for block in blocks])


def require_rows(row_count: int) -> None:
    if row_count == 0:
        raise ValueError("The input has no rows. Pass at least one.")


def get_label_index(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the index that selects the true-label entry of each row of an (n, K) array."""
    return np.arange(len(labels)), labels


def count_group_hits(
    hits: np.ndarray, groups: np.ndarray, group_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Count the hits and the rows of each group, in one pass."""
    keys = groups * 2
    keys += hits
    counts = np.bincount(keys, minlength=2 * group_count)
    return counts[1::2], counts[::2] + counts[1::2]


def compute_class_means(values: np.ndarray, labels: np.ndarray, n_classes: int) -> np.ndarray:
    """Average `values` over the rows of each class; NaN for a class without rows."""
    if values.dtype == bool:
        return divide_or_nan(*count_group_hits(values, labels, n_classes))
    row_counts = np.bincount(labels, minlength=n_classes)
    return divide_or_nan(np.bincount(labels, weights=values, minlength=n_classes), row_counts)


def compute_nan_mean(values: np.ndarray) -> float:
    """Average the entries that are not NaN. Unlike `numpy.nanmean`, do not warn if none is left."""
    defined = values[~np.isnan(values)]
    return float(defined.sum() / defined.size) if defined.size else float("nan")


def divide_or_nan(numerator: np.ndarray, denominator: np.ndarray | float) -> np.ndarray:
    """Divide element-wise, with NaN where `denominator` is zero."""
    return numerator / np.where(denominator == 0, np.nan, denominator)
