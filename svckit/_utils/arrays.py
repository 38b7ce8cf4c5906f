"""Operations on NumPy arrays and torch tensors that the array API lacks, or has in slow form.

Only `to_numpy` synchronizes a device with the host.
"""

from itertools import pairwise
from types import ModuleType
from typing import Any

import array_api_compat
import numpy as np

from svckit._utils.typing import Array, ArrayLike

#: NumPy iterates over short rows slowly, so blocks up to this width are column-major.
MAX_COLUMN_MAJOR_WIDTH = 48
#: Longer rows are summed pairwise, so that the rounding error does not grow with their length.
MAX_SEQUENTIAL_TERMS = 2048


def get_namespace(array: Array) -> ModuleType:
    """Return the array API namespace. NumPy's own is one, and has no wrapper overhead."""
    return np if isinstance(array, np.ndarray) else array_api_compat.array_namespace(array)


def is_tensor(value: object) -> bool:
    """Return whether `value` is a torch tensor, without importing torch."""
    return not isinstance(value, np.ndarray) and array_api_compat.is_torch_array(value)


def is_dask(value: object) -> bool:
    """Return whether `value` is a Dask array, without importing Dask."""
    return not isinstance(value, np.ndarray) and array_api_compat.is_dask_array(value)


def get_widest_float(array: Array) -> Any:
    """Return the dtype float64, or float32 where the device of `array` lacks it, as MPS does."""
    if isinstance(array, np.ndarray):
        return np.float64
    xp = get_namespace(array)
    try:
        return xp.float64 if array.is_cuda else array.new_empty(0, dtype=xp.float64).dtype
    except (TypeError, RuntimeError):  # fmt: skip
        return xp.float32


def to_numpy(value: Any) -> np.ndarray:
    """Convert an array-like, or a tensor on any device, to a NumPy array.

    Parameters
    ----------
    value : array-like or tensor
        A float tensor of under 32 bits becomes float32.

    Returns
    -------
    ndarray
        It shares memory with `value` where possible.
    """
    if not is_tensor(value):
        return np.asarray(value)
    tensor = value.detach().cpu()
    is_narrow_float = tensor.is_floating_point() and tensor.element_size() < 4
    return (tensor.float() if is_narrow_float else tensor).numpy()


def to_same_device(values: ArrayLike, reference: Array, dtype: object = None) -> Any:
    """Return `values` in the array library and on the device of `reference`."""
    if isinstance(reference, np.ndarray):
        return np.asarray(values, dtype=dtype)  # type: ignore[call-overload]
    tensor: Any = values
    if not is_tensor(values):
        array = np.array(values, order="C")
        if array.dtype == np.float64 and get_widest_float(reference).itemsize < 8:
            with np.errstate(over="ignore", under="ignore"):
                array = array.astype(np.float32)
        tensor = get_namespace(reference).from_numpy(array)
    # CUDA stages pageable host memory before it returns, so the source may be freed at once.
    return tensor.to(reference.device, dtype, non_blocking=reference.is_cuda)


def make_indices(length: int, reference: Array) -> Any:
    """Return 0, ..., length - 1 on the device of `reference`."""
    return get_namespace(reference).arange(length, device=reference.device)


def gather_columns(matrix: Array, columns: Array) -> Any:
    """Take the given columns, of shape (n, m), from each of the n rows."""
    n_rows, n_columns = matrix.shape
    if not isinstance(matrix, np.ndarray):
        return matrix.gather(1, columns)
    if n_rows == 1:
        return matrix.take(columns)
    # One flat index is several times faster than a pair of indices.
    if matrix.flags.f_contiguous:
        return matrix.T.take(columns * n_rows + np.arange(n_rows)[:, None])
    return matrix.take(columns + np.arange(0, matrix.size, n_columns)[:, None])


def scatter_columns(values: Array, columns: Array, n_columns: int) -> Any:
    """Invert `gather_columns`: write each row's values at its columns, and zeros elsewhere."""
    n_rows = values.shape[0]
    if not isinstance(values, np.ndarray):
        return values.new_zeros(n_rows, n_columns).scatter_(1, columns, values)
    flat = np.zeros(n_rows * n_columns, dtype=values.dtype)
    flat[columns + n_columns * np.arange(n_rows)[:, None]] = values
    return flat.reshape(n_rows, n_columns)


def assign_column(matrix: Array, columns: Array, values: Array | float) -> None:
    """Write `values` into `matrix` at one column per row, given as (n, 1) indices."""
    if isinstance(matrix, np.ndarray):
        matrix[np.arange(len(matrix))[:, None], columns] = values
    else:
        matrix.scatter_(1, columns, values)


def compute_row_max(matrix: Array) -> Any:
    """Return the (n, 1) row maxima. NaN propagates."""
    if not isinstance(matrix, np.ndarray):
        return matrix.amax(1, keepdim=True)
    return _reduce_rows(np.maximum, matrix)


def compute_row_min(matrix: Array) -> Any:
    """Return the (n, 1) row minima. NaN propagates."""
    if not isinstance(matrix, np.ndarray):
        return matrix.amin(1, keepdim=True)
    return _reduce_rows(np.minimum, matrix)


def _reduce_rows(ufunc: np.ufunc, matrix: np.ndarray) -> np.ndarray:
    if matrix.flags.f_contiguous or not matrix.flags.c_contiguous:
        return ufunc.reduce(matrix, axis=1, keepdims=True)
    # `reduceat` has half the overhead per row of `reduce`.
    return ufunc.reduceat(matrix.ravel(), np.arange(0, matrix.size, matrix.shape[1]))[:, None]


def estimate_row_sums(matrix: Array) -> Any:
    """Return the (n, 1) row sums, with a rounding error of at most `MAX_SEQUENTIAL_TERMS` ulps."""
    if isinstance(matrix, np.ndarray) and matrix.shape[1] <= MAX_SEQUENTIAL_TERMS:
        return np.einsum("ij->i", matrix)[:, None]  # three times faster than the pairwise sum
    return matrix.sum(axis=1, keepdims=True)


def accumulate_columns(matrix: Array) -> Any:
    """Return the cumulative sums along each row. It may overwrite `matrix`."""
    if not (isinstance(matrix, np.ndarray) and matrix.flags.f_contiguous and len(matrix) > 400):
        return matrix.cumsum(1)
    for previous, column in pairwise(matrix.T):  # `cumsum` would iterate over the short rows
        column += previous
    return matrix


def compute_segment_min(matrix: Array, lengths: np.ndarray) -> Any:
    """Return the (n, m) minima of m consecutive groups of columns, of positive `lengths`."""
    if isinstance(matrix, np.ndarray):
        return np.minimum.reduceat(matrix, lengths.cumsum() - lengths, axis=1)
    segments = to_same_device(np.repeat(np.arange(len(lengths)), lengths), matrix)
    minima = matrix.new_full((len(matrix), len(lengths)), np.inf)
    return minima.scatter_reduce_(1, segments.expand_as(matrix), matrix, "amin")


def count_true(mask: Array) -> Any:
    """Return the (n, 1) number of True values in each row."""
    if isinstance(mask, np.ndarray) and mask.shape[1] < 1 << 16:
        # Adding bytes into a narrow counter is five times faster than `count_nonzero`.
        counts = np.add.reduce(mask.view(np.uint8), axis=1, dtype=np.uint16, keepdims=True)
        return counts.astype(np.int64)
    return mask.sum(axis=1, keepdims=True)


def select_smallest(matrix: Array, depth: int, overwrite: bool = False) -> Any:
    """Return the `depth` smallest values of each row, in ascending order."""
    is_partial = 3 * depth < matrix.shape[1] > 256
    if not isinstance(matrix, np.ndarray):
        values = matrix.topk(depth, dim=1, largest=False) if is_partial else matrix.sort(dim=1)
        return values.values[:, :depth]
    values = np.array(matrix, order="C", copy=None if overwrite else True)
    if is_partial:
        values.partition(depth - 1, axis=1)
        values = values[:, :depth].copy()
    values.sort(axis=1)
    return values[:, :depth]


def select_smallest_columns(gaps: Array, depth: int) -> Any:
    """Return the columns of each row's `depth` smallest values; of tied ones, the leftmost first.

    `gaps` is float32 and non-negative.
    """
    if not isinstance(gaps, np.ndarray):
        return gaps.argsort(dim=1, stable=True)[:, :depth]
    # Non-negative floats order as their bits do, so the low half of an integer key can hold the
    # column. Sorting such keys is many times faster than a stable argsort.
    keys = gaps.view(np.uint32).astype(np.uint64)
    keys <<= 33  # the extra bit drops the sign of -0.0
    keys |= np.arange(gaps.shape[1], dtype=np.uint64)
    return select_smallest(keys, depth, overwrite=True).view(np.int64) & 0xFFFFFFFF
