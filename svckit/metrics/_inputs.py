"""Read logits and labels, and determine the classes."""

__lazy_modules__ = ["svckit._inputs"]

import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import NamedTuple

import numpy as np

from svckit._inputs import InputSchema
from svckit._utils.arrays import is_tensor, to_numpy
from svckit._utils.threads import map_blocks
from svckit.files import LogitsData
from svckit.validation import (
    ClassesLike,
    CountsLike,
    InputError,
    LabelsLike,
    LogitsLike,
    align_counts,
    check_classes,
    get_column_names,
    match_columns,
)
from svckit.validation._columns import as_class_array
from svckit.validation._counts import get_keys_and_values
from svckit.validation._logits import LogitMatrix

# Larger integer labels are identifiers: as indices they would allocate gigabytes of empty classes.
_MAX_CLASS_INDEX = 10_000_000

type Logits = LogitsLike | LogitsData | LogitMatrix
#: Labels, or a `LogitsData` that supplies the labels, class names and training counts.
type LabelSource = LabelsLike | LogitsData


class LabeledLogits(NamedTuple):
    """Model outputs, which are converted and validated block by block, and their label indices."""

    outputs: LogitMatrix
    labels: np.ndarray
    classes: np.ndarray
    train_counts: np.ndarray | None

    def read_block(self, block: slice) -> np.ndarray:
        """Return a new array of the logits, with each row shifted to a maximum of 0."""
        logits, top = self.outputs.read(block)
        return to_numpy(logits - top)

    def map_rows(self, function: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> np.ndarray:
        """Concatenate ``function(shifted_logits, labels)`` over blocks, along the last axis."""
        blocks = map_blocks(
            lambda block: function(self.read_block(block), self.labels[block]),
            len(self.labels),
            len(self.classes),
        )
        return np.concatenate(blocks, axis=-1)


def read_logits(
    logits: Logits,
    y: LabelsLike | None,
    classes: ClassesLike | None = None,
    train_counts: CountsLike | None = None,
) -> LabeledLogits:
    """Read labeled logits as `SetPredictor.fit` does."""
    schema, dataset = InputSchema.infer(
        to_numpy(logits) if is_tensor(logits) else logits,
        y,
        classes=classes,
        train_counts=train_counts,
        check_columns=False,
    )
    if dataset.labels is None:
        raise InputError("y is required, because the logits come without labels.", parameter="y")
    return LabeledLogits(dataset.outputs, dataset.labels, schema.classes, schema.train_counts)


def unpack_labels(
    y: LabelSource, classes: ClassesLike | None, train_counts: CountsLike | None = None
) -> tuple[LabelsLike, ClassesLike | None, CountsLike | None]:
    """Take the labels from a `LogitsData`, and its class metadata unless given explicitly."""
    if not isinstance(y, LogitsData):
        return y, classes, train_counts
    if y.labels is None:
        raise InputError("The LogitsData passed as y has no labels.", parameter="y")
    classes = y.class_names if classes is None else classes
    return y.labels, classes, y.train_counts if train_counts is None else train_counts


def read_class_columns(
    matrix: object, classes: ClassesLike | None, name: str
) -> tuple[np.ndarray, ClassesLike | None]:
    """Return a matrix with its columns in the order of `classes`, or else a table's own classes."""
    if isinstance(matrix, np.ndarray):
        return matrix, classes
    if isinstance(matrix, LogitsData):
        method = "predict" if name == "sets" else name
        raise InputError(
            f"{name} is a LogitsData, which holds logits. Pass predictor.{method}(data) as {name}, "
            "and data as y.",
            parameter=name,
        )
    values, columns = to_numpy(matrix), get_column_names(matrix)
    if columns is None or classes is None:
        return values, columns if classes is None else classes
    order = match_columns(columns, as_class_array(classes))
    return values if order is None else values[:, order], classes


def infer_classes(
    label_vectors: Sequence[LabelsLike],
    classes: ClassesLike | None,
    train_counts: CountsLike | None = None,
) -> np.ndarray:
    """Return the class names or indices, where no matrix defines them."""
    if classes is not None:
        names = as_class_array(classes)
        return check_classes(names, len(names))
    keyed_counts = get_keys_and_values(train_counts)
    keys = keyed_counts[0] if keyed_counts else []
    seen = set(keys).union(*map(_find_distinct_labels, label_vectors))
    are_indices = all(not isinstance(name, str) and name < _MAX_CLASS_INDEX for name in seen)
    if train_counts is not None and keyed_counts is None:
        if are_indices:
            return np.arange(len(align_counts(train_counts)))
        raise InputError(
            "The labels are class names, so the order of train_counts is unknown. "
            "Pass classes=, or train_counts as a dict keyed by name.",
            parameter="train_counts",
        )
    if are_indices:
        return np.arange(1 + int(max([0, *seen])))
    if len({isinstance(name, str) for name in seen}) > 1:
        raise InputError(
            "Some classes are given by name and some by number, so they cannot be matched. "
            "Pass classes= with the names in column order.",
            parameter="classes",
        )
    return np.array(keys + sorted(seen.difference(keys)))


def _find_distinct_labels(labels: LabelsLike) -> set:
    """Return the classes in a vector or in one-hot rows. `encode_labels` rejects missing labels."""
    array = to_numpy(labels)
    if array.ndim == 2 and array.shape[1] > 1:
        names = get_column_names(labels)
        return {array.shape[1] - 1} if names is None else set(names.tolist())
    if array.dtype.kind == "U" and isinstance(labels, list | tuple):
        array = np.array(labels, dtype=object)  # NumPy would convert a missing label to "nan"
    values = (array.ravel() if array.dtype == object else np.unique(array)).tolist()
    return {
        value.decode() if isinstance(value, bytes) else value
        for value in values
        if isinstance(value, str | bytes) or (isinstance(value, Real) and math.isfinite(value))
    }
