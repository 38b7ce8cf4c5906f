"""Detect whether model outputs are logits or probabilities, and on which scale."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from svckit._utils.arrays import to_numpy
from svckit._utils.typing import Array
from svckit.validation._errors import InputError

#: The values of ``input_type=`` other than "auto", as (are_probabilities, row_total).
INPUT_FORMATS: dict[str, tuple[bool, float | None]] = {
    "logits": (False, 1.0),
    "probabilities": (True, 1.0),
    "percentages": (True, 100.0),
    "one_vs_rest": (True, None),
}
INPUT_TYPES = ("auto", *INPUT_FORMATS)
# Fewer logits than this can look like probabilities by chance.
_MIN_DETECTION_SIZE = 16
# The same for the formats that have no row sum to check.
_MIN_RANGE_DETECTION_SIZE = 100
# The relative error of a sum of bfloat16 values.
_FLOAT_TOLERANCE = 0.01


class InputFormat(NamedTuple):
    """The format of the rows given to `fit`, which later rows must have too."""

    width: int
    are_probabilities: bool
    #: What a row of probabilities sums to; None for one-vs-rest probabilities.
    row_total: float | None = 1.0
    #: After a fit on logits, a batch whose rows all sum to one of these is an error.
    rejected_totals: tuple[float, ...] = (1.0,)
    #: See `LogitMatrix`.
    class_columns: np.ndarray | None = None


def get_input_type(are_probabilities: bool, row_total: float | None) -> str:
    """Return the name of a format. Rows with a total other than 1 or 100 are "counts"."""
    names = {value: name for name, value in INPUT_FORMATS.items()}
    return names.get((True, row_total), "counts") if are_probabilities else "logits"


def is_probability_row(values: ArrayLike, total: float = 1.0) -> np.ndarray:
    """Test which rows are non-negative and sum to `total`, within their rounding error.

    Parameters
    ----------
    values : array-like of shape (n, K)
        The rows. The number of decimals that they were rounded to is inferred from all of them.
    total : float, default=1
        The expected sum; 100 for percentages.

    Returns
    -------
    ndarray of shape (n,), bool

    Examples
    --------
    >>> is_probability_row([[0.33, 0.33, 0.33], [2.0, -1.0, 0.0]]).tolist()
    [True, False]
    """
    rows = to_numpy(values).astype(np.float64)
    is_in_range = (rows.min(axis=1) >= 0) & (rows.max(axis=1) <= total * (1 + _FLOAT_TOLERANCE))
    rows = rows[is_in_range]
    tolerance = total * _FLOAT_TOLERANCE
    for decimals in range(1 if total == 1 else 0, 7):
        if np.abs(rows - rows.round(decimals)).max(initial=0) < 1e-7 * total:
            tolerance += rows.shape[1] * 0.5 * 10.0**-decimals
            break
    sums = rows.sum(axis=1)
    is_in_range[is_in_range] = (sums > 0) & (np.abs(sums - total) <= min(total, tolerance))
    return is_in_range


def detect_format(values: Array) -> tuple[bool, float | None]:
    """Return (are_probabilities, row_total) for a non-empty (n, K) matrix."""
    if values.shape[1] == 1:
        return _detect_column_format(to_numpy(values))
    sample = _sample_rows(values)
    if 2 * np.count_nonzero(sample[:, 0] < 0) >= len(sample):  # the usual case, answered early
        return INPUT_FORMATS["logits"]
    if sample.min() >= 0 and np.abs(sample.sum(axis=1, dtype=np.float64) - 1).max() < 1e-3:
        return INPUT_FORMATS["probabilities"]
    # A majority decides, so that one invalid row raises an error instead of changing the format.
    majority = len(sample) // 2 + 1
    if np.count_nonzero(sample.min(axis=1) >= 0) < majority:
        return INPUT_FORMATS["logits"]
    if np.count_nonzero(is_probability_row(sample)) >= majority:
        return INPUT_FORMATS["probabilities"]
    if sample.size < _MIN_DETECTION_SIZE or not np.isfinite(sample).all():
        return INPUT_FORMATS["logits"]
    sums = sample.sum(axis=1, dtype=np.float64)
    total = float(np.median(sums))
    is_percentage = is_probability_row(sample, 100) & (50 < total < 150)
    if sample.max() > 1 and np.count_nonzero(is_percentage) >= max(majority, 0.9 * len(sample)):
        return INPUT_FORMATS["percentages"]
    if sample.size < _MIN_RANGE_DETECTION_SIZE:
        return INPUT_FORMATS["logits"]
    minimum, maximum = sample.min(), sample.max()
    if maximum > 1:
        # Quantised probabilities, such as round(255 * p), miss their total by the rounding error.
        is_quantized = maximum >= 20 and (sample == sample.round()).all()
        tolerance = 1.5 * np.sqrt(np.count_nonzero(sample, axis=1) + 1) * is_quantized
        if minimum == 0 and (np.abs(sums - total) <= tolerance + 1e-4 * total).mean() >= 0.95:
            return True, total
        if 0 <= minimum < 1 and 90 < maximum <= 100:
            raise _make_scale_error("lie between 0 and 100, but the rows do not sum to 100")
        return INPUT_FORMATS["logits"]
    # Cosine similarities can lie in [0, 1] too, but they have large sums and a narrow range.
    is_plausible = total > 0 and (total <= 2 or minimum < 0.01 or maximum - minimum > 0.8)
    if is_plausible and values.min() >= 0 and values.max() <= 1:
        return INPUT_FORMATS["one_vs_rest"]
    return INPUT_FORMATS["logits"]


def check_same_format(values: Array, fitted: InputFormat) -> None:
    """Reject a non-empty batch that clearly has another format than the rows given to `fit`.

    The format is never changed, so the result for a row does not depend on its batch.
    """
    problem = None
    if values.shape[1] == 1:
        problem = _find_column_mismatch(to_numpy(values), fitted)
    elif not fitted.are_probabilities:
        problem = _find_probabilities(values, fitted.rejected_totals)
    elif fitted.row_total is not None:
        sample = _sample_rows(values)
        if sample.min() < 0 and (sample.min(axis=1) < 0).mean() > 0.5:
            problem = "these rows have negative values. Apply a softmax to logits"
        elif 0 < (total := _find_other_total(sample, fitted.row_total)) < np.inf:
            problem = f"these rows sum to about {total:.4g}. Pass whole rows on the same scale"
    if problem:
        input_type = get_input_type(fitted.are_probabilities, fitted.row_total)
        raise InputError(
            f"fit saw {input_type}, but {problem}, or fit again on this kind of input.",
            parameter="input_type",
        )


def _sample_rows(values: Array) -> np.ndarray:
    sample_size = min(64, 3 + 30_000 // values.shape[1])
    return to_numpy(values[:: -(-values.shape[0] // sample_size)])


def _find_other_total(sample: np.ndarray, row_total: float) -> float:
    """Return the median row sum if most rows do not sum to `row_total`, else 0."""
    sums = sample.sum(axis=1)
    if np.abs(sums - row_total).max() <= _FLOAT_TOLERANCE * row_total:
        return 0.0
    return 0.0 if is_probability_row(sample, row_total).mean() >= 0.5 else float(np.median(sums))


def _find_probabilities(values: Array, totals: tuple[float, ...]) -> str | None:
    if values[0, 0] < 0 or values[0, -1] < 0 or values[0].min() < 0:  # the fast path for logits
        return None
    sample = _sample_rows(values)
    for total in totals:
        if sample.size >= _MIN_DETECTION_SIZE and len(np.unique(sample, axis=0)) > 3:
            # Integer rows such as [0, 0, 1] are plausible logits.
            is_match = is_probability_row(sample, total).all() and (sample != sample.round()).any()
        else:
            # So are a few rounded rows, but not rows whose sum is exact to the last digit.
            is_exact = np.abs(sample.sum(axis=1, dtype=np.float64) - total).max() < 5e-7 * total
            is_match = is_exact and len(np.unique(sample[sample != sample.round(4)])) > 1
        if is_match:
            return f"these rows are non-negative and sum to {total:g}. Pass np.log(X)"
    return None


def _detect_column_format(column: np.ndarray) -> tuple[bool, float | None]:
    if not (column < 0).any():
        if not (column > 1).any():
            return INPUT_FORMATS["probabilities"]
        # A binary model's logits do not reach 20 without ever being negative.
        if len(column) >= _MIN_DETECTION_SIZE and 20 < column.max() <= 100:
            return INPUT_FORMATS["percentages"]
        if len(column) >= _MIN_DETECTION_SIZE and 100 < column.max() < np.inf:
            raise _make_scale_error(f"are never negative and reach {column.max():g}")
    return INPUT_FORMATS["logits"]


def _make_scale_error(finding: str) -> InputError:
    return InputError(
        f"The values {finding}, so their scale is unclear. If they are scaled probabilities, "
        "divide them by the scale's maximum. If they are logits, pass input_type='logits'.",
        parameter="input_type",
    )


def _find_column_mismatch(column: np.ndarray, fitted: InputFormat) -> str | None:
    maximum = fitted.row_total or 1.0
    hint = "Pass the kind of values that fit saw"
    if fitted.are_probabilities and ((column < 0) | (column > maximum)).any():
        return f"this single column has values outside [0, {maximum:g}]. {hint}"
    is_unit_range = len(column) >= _MIN_DETECTION_SIZE and not ((column < 0) | (column > 1)).any()
    if is_unit_range and not fitted.are_probabilities:
        return f"this single column lies wholly within [0, 1]. {hint}"
    return None
