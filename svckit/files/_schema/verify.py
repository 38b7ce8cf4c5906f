"""Check class columns that neither their names, their sums nor an option identify."""

import numpy as np

from svckit.files._data import LogitsData
from svckit.files._options import ReadOptions

_SAMPLE_ROW_COUNT = 1000
_MIN_ROW_COUNT = 10
#: Up to this many columns without labels are too few to be the tail of a class distribution.
_MAX_ISOLATED_COLUMNS = 3
_OUTLIER_REASON = "its values are distributed unlike those of the other columns"


def verify_columns(
    data: LogitsData, header: tuple[str, ...], options: ReadOptions, is_matrix: bool = False
) -> None:
    """Raise an `AmbiguousColumnError` unless each column is a label or resembles the classes.

    `is_matrix` means that the caller passed the columns as X, with the labels as y.
    """
    if len(header) < 2:
        return
    column_names, is_labeled = np.array(header), _find_labeled_columns(data)
    has_indices = data.labels is not None and data.labels.dtype.kind != "U"
    if is_labeled is not None and not has_indices and is_labeled.all():
        return
    if len(header) == 2:  # a score and a feature, such as 'risk' and 'amount'
        spreads = _measure_columns(data.logits)[1]
        if spreads.max() > 10 * spreads.min() > 0 and len(data.logits) >= 5 * _MIN_ROW_COUNT:
            raise options.make_ambiguity_error(column_names[[spreads.argmax()]], _OUTLIER_REASON)
        return
    if is_labeled is not None and has_indices and is_labeled[[0, -1]].all():
        return
    # An extra column shifts index labels, so they do not show which column it is.
    is_outlier = _find_outlier_columns(data.logits, None if has_indices else is_labeled)
    if is_outlier.any():
        raise options.make_ambiguity_error(column_names[is_outlier], _OUTLIER_REASON)
    if is_labeled is None or is_matrix or data.class_names is None:
        return
    if len(np.unique(np.asarray(data.labels))) > is_labeled.sum():
        return  # the error about the unknown label is more specific
    if (~is_labeled).sum() <= min(_MAX_ISOLATED_COLUMNS, is_labeled.sum()):
        if has_indices:
            first, last = np.flatnonzero(is_labeled)[[0, -1]]
            reason = f"the labels only range from {first} to {last}, for {len(header)} columns"
            raise options.make_ambiguity_error(header, reason)
        raise options.make_ambiguity_error(column_names[~is_labeled], "no row has it as its label")


def _find_labeled_columns(data: LogitsData) -> np.ndarray | None:
    """Return which columns occur as labels, or None if the labels do not match the columns."""
    if data.labels is None or data.labels.ndim != 1 or data.labels.dtype == object:
        return None
    distinct = np.unique(data.labels)
    classes = np.arange(data.n_classes)
    if data.class_names is not None and np.isin(distinct, data.class_names).any():
        classes = data.class_names
    is_labeled = np.isin(classes, distinct)
    return is_labeled if is_labeled.any() else None


def _measure_columns(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's median and its spread below that, which its class barely affects."""
    sample = np.asarray(logits[:: len(logits) // _SAMPLE_ROW_COUNT + 1], dtype=np.float64)
    medians = np.quantile(sample, 0.5, axis=0, method="nearest")
    with np.errstate(invalid="ignore", over="ignore"):
        spreads = np.sqrt(2 * np.mean(np.minimum(sample - medians, 0) ** 2, axis=0))
    return medians, np.nan_to_num(spreads, nan=0, posinf=0)


def _find_outlier_columns(logits: np.ndarray, is_labeled: np.ndarray | None) -> np.ndarray:
    """Mark the columns whose median or spread is far outside the range of the other columns'."""
    row_count, column_count = min(len(logits), _SAMPLE_ROW_COUNT), logits.shape[1]
    is_candidate = np.ones(column_count, dtype=bool) if is_labeled is None else ~is_labeled
    head = logits[:_SAMPLE_ROW_COUNT]
    is_in_unit_range = ((head >= 0) & (head <= 1)).all(axis=0)
    if row_count >= _MIN_ROW_COUNT and is_in_unit_range.mean() > 0.5:  # one-vs-rest probabilities
        return is_candidate & ~is_in_unit_range & ~np.isnan(head).any(axis=0)
    medians, spreads = _measure_columns(logits)
    is_valid = spreads > 0  # a masked class is constant
    is_reference = is_valid if is_labeled is None else is_valid & is_labeled
    if row_count < _MIN_ROW_COUNT or is_reference.sum() < 2 + (is_labeled is None):
        return np.zeros(column_count, dtype=bool)
    trim_count = 0 if is_labeled is not None else min(1 + column_count // 12, 3)

    def compute_bounds(values: np.ndarray) -> tuple[float, float]:
        ordered = np.sort(values[is_reference])
        count = len(ordered) - trim_count
        inner = ordered[trim_count:count]
        width = np.ptp(inner) if len(inner) else 0
        # The margin covers the sampling error of the rows, and that of having few columns.
        margin = width + 2.5 / np.sqrt(row_count) + 12 / max(count, 1) ** 2
        return ordered[min(trim_count, count)] - margin, ordered[count - 1] + margin

    typical_spread = np.median(spreads[is_reference])
    centers = np.where(is_valid, medians, 0) / typical_spread
    log_spreads = np.log(np.where(is_valid, spreads, 1) / typical_spread)
    min_center, max_center = compute_bounds(centers)
    min_spread, max_spread = compute_bounds(log_spreads)
    # The logits of a class without training rows are low, and may vary little.
    is_low = centers < np.median(centers[is_reference]) - 0.5
    is_outlier = (centers > max_center) | (centers < min_center - 20) | (log_spreads > max_spread)
    is_outlier |= (log_spreads < min_spread) & ~is_low
    return is_candidate & is_valid & is_outlier
