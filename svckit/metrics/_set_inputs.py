"""Convert prediction sets of any supported form to a membership matrix."""

__lazy_modules__ = ["scipy.sparse"]

from collections.abc import Collection, Set, Sized
from itertools import chain
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array, issparse, sparray

from svckit._utils.arrays import is_tensor, to_numpy
from svckit._utils.threads import split_row_blocks
from svckit._utils.typing import ArrayLike
from svckit.metrics._arrays import compute_class_means, get_label_index, require_rows
from svckit.metrics._inputs import LabelSource, infer_classes, read_class_columns, unpack_labels
from svckit.validation import ClassesLike, CountsLike, InputError, LabelsLike, encode_labels

#: An (n, K) bool or 0/1 array, tensor, table or sparse matrix, or n collections of labels.
type SetsLike = ArrayLike | sparray | Collection[Collection]
#: A dense bool array, or a CSR array without duplicates or stored zeros.
type Members = np.ndarray | csr_array


class LabeledSets(NamedTuple):
    """Prediction sets, their label indices, and the class metadata as given."""

    members: Members
    labels: np.ndarray
    classes: ClassesLike | None
    train_counts: CountsLike | None

    def get_hits(self) -> np.ndarray:
        """Return whether each set contains its true label."""
        members = self.members
        if not (isinstance(members, np.ndarray) and members.flags.c_contiguous):
            return members[get_label_index(self.labels)]
        # One flat index, built in place, is several times faster than a pair of indices.
        flat_index = np.arange(0, members.size, members.shape[1])
        flat_index += self.labels
        return members.take(flat_index)

    def average_by_class(self, values: np.ndarray) -> np.ndarray:
        return compute_class_means(values, self.labels, self.members.shape[1])


def read_sets(
    sets: SetsLike,
    y: LabelSource,
    classes: ClassesLike | None = None,
    train_counts: CountsLike | None = None,
) -> LabeledSets:
    """Validate sets and labels. For lists of labels, `train_counts` can add classes."""
    y, classes, train_counts = unpack_labels(y, classes, train_counts)
    members, classes = _convert_sets(sets, classes, y, train_counts)
    row_count, n_classes = members.shape
    labels = encode_labels(y, n_classes, classes, row_count)
    return LabeledSets(members, labels, classes, train_counts)


def read_members(sets: SetsLike) -> Members:
    return _convert_sets(sets, None, (), None)[0]


def count_members(members: Members) -> np.ndarray:
    """Return the size of each set."""
    if not isinstance(members, np.ndarray):
        return np.diff(members.indptr).astype(np.int64)
    # Summing bytes in the narrowest type that cannot overflow is several times faster than sum().
    dtype = np.min_scalar_type(members.shape[1])
    return np.einsum("ij->i", members.view(np.uint8), dtype=dtype).astype(np.int64)


def _convert_sets(
    sets: SetsLike, classes: ClassesLike | None, y: LabelsLike, train_counts: CountsLike | None
) -> tuple[Members, ClassesLike | None]:
    if not isinstance(sets, np.ndarray) and issparse(sets):
        return _convert_sparse(sets), classes
    if hasattr(sets, "to_pylist") and not hasattr(sets, "columns"):  # an Arrow column
        sets = sets.to_pylist()
    if len(getattr(sets, "shape", ())) == 1 and (column := to_numpy(sets)).dtype == object:
        sets = list(column)  # a Series or an object array of lists
    if isinstance(sets, list | tuple) and _are_label_lists(sets, classes):
        return _convert_label_lists(sets, classes, y, train_counts)
    values, classes = read_class_columns(sets, classes, "sets")
    return _convert_dense(values), classes


def _are_label_lists(sets: list | tuple, classes: ClassesLike | None) -> bool:
    """Return whether each row is a list of labels, as opposed to one flag per column."""
    for row_index, row in enumerate(sets):
        if isinstance(row, str | bytes) or not isinstance(row, Sized):
            raise InputError(
                f"Each set must be a list of labels, but row {{row}} is {row!r}. "
                "Write a single prediction as [label].",
                row_index=row_index,
            )
    widths = set(map(len, sets))
    if len(widths) != 1 or widths == {0} or any(isinstance(row, Set) for row in sets):
        return True
    table = np.array([to_numpy(row) for row in sets] if is_tensor(sets[0]) else sets)
    name_kind = "" if classes is None else to_numpy(classes).dtype.kind
    if table.ndim > 2 or (table.dtype == bool and name_kind != "b" and table.shape[1] > 1):
        return False
    if table.dtype.kind not in "biuf" or not np.isin(table, (0, 1)).all():
        return True
    if table.shape[1] == 2 and (table.sum(axis=1) == 1).all():
        if name_kind in ("U", "S", "O"):
            return False
        raise InputError(
            "Every set is [0, 1] or [1, 0], which could list two labels or flag one of two "
            "columns. Pass np.asarray(sets) for flags, or [set(s) for s in sets] for labels."
        )
    # A list of labels has no repeated value, and every remaining row of several flags has one.
    return table.shape[1] == 1


def _convert_label_lists(
    sets: list | tuple, classes: ClassesLike | None, y: LabelsLike, train_counts: CountsLike | None
) -> tuple[csr_array, np.ndarray]:
    require_rows(len(sets))
    rows = (row.tolist() if hasattr(row, "tolist") else row for row in sets)
    flat_labels = np.array(list(chain.from_iterable(rows)))
    names = infer_classes([flat_labels, y], classes, train_counts)
    offsets = np.cumsum([0, *map(len, sets)])
    try:
        columns = encode_labels(flat_labels, len(names), names)
    except InputError as error:
        if error.row_index is not None:
            error.row_index = int(np.searchsorted(offsets, error.row_index, "right") - 1)
        raise InputError(f"The sets list an invalid label. {error}", parameter="sets") from None
    members = csr_array((np.ones(len(columns), bool), columns, offsets), (len(sets), len(names)))
    members.sum_duplicates()
    return members, names


def _convert_sparse(sets: sparray) -> csr_array:
    _check_shape(sets.shape)
    members = csr_array(sets, copy=True)
    members.sum_duplicates()
    members.eliminate_zeros()
    if (invalid := np.flatnonzero(members.data != 1)).size:
        row_index = np.searchsorted(members.indptr, invalid[0], side="right") - 1
        raise _make_flag_error(members.data[invalid[0]], int(row_index))
    return members.astype(bool, copy=False)


def _convert_dense(array: np.ndarray) -> np.ndarray:
    if array.ndim == 3 and array.shape[2] == 1:  # MAPIE adds an axis for its confidence levels
        array = array[:, :, 0]
    _check_shape(array.shape)
    if array.dtype == bool:
        return array
    members = np.empty(array.shape, dtype=bool)
    for block in split_row_blocks(*array.shape):
        members[block] = array[block] == 1
        if (is_invalid := array[block] != members[block]).any():
            row, column = np.argwhere(is_invalid)[0]
            raise _make_flag_error(array[block][row, column], block.start + row)
    return members


def _check_shape(shape: tuple[int, ...]) -> None:
    if len(shape) != 2 or shape[1] == 0:
        raise InputError(
            f"sets must have shape (n_rows, n_classes) or be lists of labels; got shape {shape}."
        )
    require_rows(shape[0])


def _make_flag_error(value: object, row_index: int) -> InputError:
    return InputError(
        f"sets must contain only True/False or 0/1, but row {{row}} contains {value}. For logits, "
        "pass predictor.predict(logits); for an array of labels, pass sets.tolist(); from a table, "
        "drop the columns that are not classes.",
        row_index=row_index,
    )
