"""Read model outputs from any array container as logits, checked one block at a time."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from svckit._utils.arrays import (
    MAX_COLUMN_MAJOR_WIDTH,
    compute_row_max,
    estimate_row_sums,
    get_namespace,
    is_dask,
    is_tensor,
    to_numpy,
    to_same_device,
)
from svckit._utils.threads import split_row_blocks
from svckit._utils.typing import Array, Tensor
from svckit.validation._errors import InputError, make_unknown_name_error
from svckit.validation._input_type import (
    INPUT_FORMATS,
    INPUT_TYPES,
    InputFormat,
    check_same_format,
    detect_format,
    get_input_type,
)
from svckit.validation._types import LogitsLike


@dataclass
class LogitMatrix:
    """A view of a model's outputs. Values are converted and checked when a block is read.

    Attributes
    ----------
    values : array, tensor or Dask array of shape (n, K)
        The outputs, not copied.
    are_probabilities : bool
        Whether the logits are the logarithms of `values`.
    index : ndarray or None
        The selected rows of `values`, in ascending order; None for all.
    first_row : int
        The row index of ``values[0]`` in error messages.
    row_total : float or None
        What a row of probabilities sums to; None for one-vs-rest probabilities.
    class_columns : ndarray or None
        The column of each class, where some have none. Those have -1, and are read as masked.
    row_keys : ndarray or None
        A 64-bit hash of the input of each row of `values`, which then identifies duplicates.
    """

    values: Array
    are_probabilities: bool
    index: np.ndarray | None = None
    first_row: int = 0
    row_total: float | None = 1.0
    class_columns: np.ndarray | None = None
    row_keys: np.ndarray | None = None

    def __len__(self) -> int:
        return self.values.shape[0] if self.index is None else len(self.index)

    def take(self, rows: np.ndarray) -> LogitMatrix:
        """Select rows by index, without reading them."""
        return replace(self, index=rows if self.index is None else self.index[rows])

    @property
    def n_columns(self) -> int:
        """The width of a block. The single column of a binary model is expanded to two."""
        if self.class_columns is not None:
            return len(self.class_columns)
        return max(2, self.values.shape[1])

    @property
    def format(self) -> InputFormat:
        """The value of `fitted` with which `make_logit_matrix` reads further rows like these."""
        width, totals = self.values.shape[1], (1.0, 100.0)
        return InputFormat(
            width, self.are_probabilities, self.row_total, totals, self.class_columns
        )

    def read(self, rows: slice) -> tuple[Array, Array]:
        """Return a slice of the rows as float logits, and their (n, 1) row maxima."""
        logits = self.read_unchecked(rows)
        row_max = compute_row_max(logits)
        # NaN and +inf both propagate to the maximum, so the check needs no further pass.
        if not get_namespace(logits).isfinite(row_max).all():
            raise self.make_row_error()
        return logits, row_max

    def read_unchecked(self, rows: slice) -> Array:
        """Return a slice of the rows as float logits. An invalid row has a non-finite maximum."""
        indices: slice | Array = rows
        if self.index is not None:
            indices = self.index[rows]
            if is_tensor(self.values):
                indices = to_same_device(indices, self.values)
        logits = self._convert_block(self.values[indices])
        if self.class_columns is None:
            return logits
        xp = get_namespace(logits)
        padded = xp.concat([logits, xp.full_like(logits[:, :1], -xp.inf)], axis=1)
        return padded[:, to_same_device(self.class_columns, logits)]

    def _convert_block(self, block: Any) -> Array:
        block = block.compute() if is_dask(block) else block
        xp = get_namespace(block)
        dtype = xp.float64 if block.dtype in (xp.float64, xp.int64) else xp.float32
        if self.are_probabilities and self.row_total not in (1, None):
            block = xp.astype(block, dtype) / self.row_total
        if block.shape[1] == 1:
            block = xp.astype(block, dtype)
            negative_class = 1 - block if self.are_probabilities else xp.zeros_like(block)
            block = xp.concat([negative_class, block], axis=1)
        if xp is np:
            is_narrow = block.shape[1] <= MAX_COLUMN_MAJOR_WIDTH
            block = np.asarray(block, dtype, order="F" if is_narrow else "C")
        else:
            block = xp.astype(block, dtype, copy=False)
        if not self.are_probabilities:
            return block
        with np.errstate(divide="ignore", invalid="ignore"):
            # Rounding can at most double a sum. NaN marks the row for the check in `read`.
            if self.row_total is None:
                is_invalid = compute_row_max(block) > 1.01
            else:
                is_invalid = estimate_row_sums(block) > 2
            if xp is not np or is_invalid.any():
                block = xp.where(is_invalid, xp.nan, block)
            return xp.log(block)

    def make_row_error(self) -> InputError:
        """Describe the first invalid row. Threads and subsets find such rows in any order."""
        for rows in split_row_blocks(*self.values.shape):
            is_finite = np.isfinite(to_numpy(self._convert_block(self.values[rows])).max(axis=1))
            if not is_finite.all():
                break
        row_index = rows.start + is_finite.argmin()
        row, parameter = to_numpy(self.values[row_index]), None
        if np.isnan(row).any():
            problem = f"has NaN in column {np.isnan(row).argmax()}. Drop or recompute such rows"
        elif np.isposinf(row).any():
            problem = f"has +inf in column {row.argmax()}. Recompute it in float32 or wider"
        elif np.isneginf(row).all():
            problem = "is -inf for every class. Leave at least one class unmasked"
        elif not row.any():
            problem = "gives every class probability zero. Drop it, or save more decimals"
        else:
            parameter = "input_type"
            problem = (
                f"is not {get_input_type(True, self.row_total)}, as the other rows are: it sums to "
                f"{row.sum():.4g} and its minimum is {row.min():.4g}. Correct it, or pass "
                "input_type='logits'"
            )
        return InputError(
            f"Row {{row}} of the logits {problem}.",
            row_index=self.first_row + row_index,
            parameter=parameter,
        )


def make_logit_matrix(
    X: LogitsLike | LogitMatrix, input_type: str = "auto", fitted: tuple | None = None
) -> LogitMatrix:
    """Check the container and shape of model outputs, and resolve their format.

    `fitted` is the `InputFormat` of the rows given to `fit`. It replaces detection.
    """
    if isinstance(X, LogitMatrix):
        return X
    if input_type not in INPUT_TYPES:
        raise make_unknown_name_error("input_type", input_type, INPUT_TYPES)
    if fitted is None:
        values = _as_matrix(_as_numeric_array(X), None)
        if input_type == "auto" and values.shape[0]:
            are_probabilities, row_total = detect_format(values)
        else:
            are_probabilities, row_total = INPUT_FORMATS.get(input_type, INPUT_FORMATS["logits"])
        return LogitMatrix(values, are_probabilities, row_total=row_total)
    if not isinstance(fitted, InputFormat):
        fitted = InputFormat(*fitted)
    values = _as_matrix(_as_numeric_array(X), fitted.width)
    row_count, width = values.shape
    if max(2, width) != max(2, fitted.width):  # the caller reports this
        return LogitMatrix(values, fitted.are_probabilities)
    if row_count and input_type == "auto":
        check_same_format(values, fitted)
    return LogitMatrix(
        values, fitted.are_probabilities, None, 0, fitted.row_total, fitted.class_columns
    )


def as_logits(X: LogitsLike) -> np.ndarray:
    """Return checked float logits in host memory.

    Parameters
    ----------
    X : array-like or tensor of shape (n, K)
        Logits, log-probabilities, probabilities or percentages. A single column is the output of
        a binary model for class 1.

    Returns
    -------
    ndarray of shape (n, K)
    """
    outputs = make_logit_matrix(to_numpy(X) if is_tensor(X) else X)
    return np.ascontiguousarray(outputs.read(slice(None))[0])


def _shares_host_memory(tensor: Tensor) -> bool:
    return tensor.device.type == "cpu" and str(tensor.dtype) != "torch.bfloat16"


def _as_numeric_array(X: Any) -> Array:
    if type(X) is np.ndarray and X.dtype.kind == "f":
        return X
    if is_tensor(X):
        return X.detach().numpy() if _shares_host_memory(X) else X.detach()
    if is_dask(X):
        if np.isnan(X.shape).any():
            raise InputError("The Dask array's size is unknown. Call compute_chunk_sizes() on it.")
        return X
    if hasattr(X, "toarray"):
        raise TypeError("Sparse input is not supported. Pass dense logits, as from X.toarray().")
    if isinstance(X, list | tuple) and X and is_tensor(X[0]):
        X = [to_numpy(row) for row in X]
    if isinstance(X, list | tuple) and X and getattr(X[0], "ndim", 0) == 2:
        raise InputError("The logits are a list of batches. Concatenate them, or pass iter(X).")
    if isinstance(X, np.ma.MaskedArray):
        raise TypeError(
            "A masked array would lose its mask. Pass X.filled(-np.inf) for logits, or "
            "X.filled(0) for probabilities."
        )
    try:
        values = np.asarray(X)
        if values.dtype == object and values.ndim == 1:  # a Series of lists
            values = np.array(values.tolist())
        if values.dtype.kind in "OUST":
            values = values.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise type(error)(
            f"The logits must be a table of numbers with a column per class ({error}). Drop any "
            "label or id columns, and read files with svckit.load_logits."
        ) from None
    if values.dtype.kind not in "biuf":
        raise InputError(f"Complex data not supported, nor dates: the logits are {values.dtype}.")
    return values


def _as_matrix(values: Array, fitted_width: int | None) -> Array:
    if values.ndim == 1:
        length = values.shape[0]
        if fitted_width is not None and fitted_width > 1:
            return values.reshape(1, length) if length else values.reshape(0, fitted_width)
        return values.reshape(length, 1)
    if values.ndim != 2:
        raise InputError(
            f"The logits have shape {tuple(values.shape)}, but must be (rows, classes). Choose one "
            "slice, or flatten the leading axes with X.reshape(-1, X.shape[-1])."
        )
    if not values.shape[1]:
        raise InputError(
            f"The logits have 0 feature(s) (shape={tuple(values.shape)}) while a minimum of 1 is "
            "required. Give a column per class."
        )
    return values
