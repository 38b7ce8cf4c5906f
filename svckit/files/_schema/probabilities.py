"""Use row sums to separate probability columns from metadata."""

import numpy as np

from svckit.files._schema import names
from svckit.files._schema.columns import Column
from svckit.validation import is_probability_row

_MIN_ROW_COUNT = 5
_MAX_METADATA_COLUMNS = 6


def _convert_samples(columns: list[Column]) -> list[np.ndarray]:
    """Return the (K, n) sample read as probabilities, percentages and log-probabilities."""
    sample = np.array([column.sample for column in columns], dtype=np.float64)
    sample = np.nan_to_num(sample, nan=0, posinf=1e30, neginf=-1e30)
    return [sample, sample / 100, np.exp(np.minimum(sample, 10))]


def are_probabilities(columns: list[Column]) -> bool:
    return len(columns) > 1 and any(
        is_probability_row(p.T).all() for p in _convert_samples(columns)
    )


def find_probability_columns(columns: list[Column]) -> list[Column]:
    """Return the columns that sum to one in every row; an empty list if there are none.

    The excluded columns are integers, columns with metadata names, any one column, a few at
    the ends, those outside [0, 1], or numbered features. A subset must reduce the error of the sums
    tenfold, so that a class with small probabilities is kept and a column of small metadata is not.
    """
    if len(columns) < 2:
        return []
    count = len(columns)
    is_float = np.array([c.kind == "float" or not c.sample.any() for c in columns])
    is_unnamed = np.array([not names.is_metadata_name(column.name) for column in columns])
    is_unnumbered = np.array([not column.name[-1:].isdecimal() for column in columns])
    masks = [is_float, is_unnamed, is_float & is_unnamed]
    has_enough_rows = len(columns[0].sample) >= _MIN_ROW_COUNT
    for excluded_count in range(2, _MAX_METADATA_COLUMNS + 1) if has_enough_rows else ():
        for start in range(excluded_count + 1):
            indices = np.arange(count) - start
            masks.append(is_float & (indices >= 0) & (indices < count - excluded_count))
    for sample in _convert_samples(columns):
        best = np.ones(count, dtype=bool)
        best_error = np.abs(sample.sum(axis=0) - 1).max()
        candidates = masks.copy()
        if has_enough_rows:
            errors = np.abs(sample[is_float].sum(axis=0) - 1 - sample).max(axis=1)
            candidates.insert(3, is_float & (np.arange(count) != errors.argmin()))
            is_in_range = ((sample >= 0) & (sample <= 1)).all(axis=1)
            candidates += [masks[2] & is_in_range, masks[2] & is_unnumbered]
        for mask in candidates:
            error = np.abs(mask @ sample - 1).max()
            if mask.sum() > 1 and best_error > 1e-5 and 10 * error < best_error:
                best, best_error = mask, error
        if best_error < 0.5 and is_probability_row(sample[best].T).all():
            return [column for column, is_kept in zip(columns, best, strict=True) if is_kept]
    return []
