"""Separate the values of tables and batches from their labels and class metadata."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, cast

import numpy as np

from svckit._blocks.batches import join_batches
from svckit.files import LogitsData, as_logits_data, is_table
from svckit.validation import (
    ColumnMismatchError,
    LabelsLike,
    LogitsLike,
    check_column_order,
    get_column_names,
    match_columns,
    to_numpy,
)
from svckit.validation._logits import LogitMatrix

#: Everything that an estimator accepts as `X`.
type ModelOutputs = LogitsLike | LogitsData | LogitMatrix
#: Converts one table, with the labels given apart from it if any.
type TableReader = Callable[[ModelOutputs, LabelsLike | None], LogitsData]


def is_batch_stream(X: object) -> bool:
    """Return whether `X` is an iterator or a data loader."""
    return not (hasattr(X, "shape") or hasattr(X, "__getitem__")) and isinstance(X, Iterable)


def as_table_row(X: Any) -> ModelOutputs:
    """Convert a pandas Series of scalars, such as ``frame.iloc[0]``, to a table of one row."""
    if not hasattr(X, "iloc") or X.ndim != 1 or is_table(X):
        return X
    return X.to_frame().T.infer_objects()


def read_container(
    X: ModelOutputs, y: LabelsLike | None, read_table: TableReader
) -> tuple[LogitsLike | LogitMatrix, LabelsLike | None]:
    """Return the unchecked values and labels of an array, a table or a stream of batches."""
    if isinstance(X, np.ndarray | LogitMatrix):
        return X, y
    if is_table(X) and not hasattr(X, "toarray"):  # a DOK sparse array is a mapping too
        data = read_table(X, y)
        return data.logits, data.labels
    if not is_batch_stream(X):
        return cast("LogitsLike", X), y

    def convert_batches() -> Iterator[object]:
        for batch in cast("Iterable[Any]", X):
            is_pair = isinstance(batch, tuple | list) and len(batch) == 2 and is_table(batch[0])
            if is_pair or is_table(batch):
                data = read_table(*batch) if is_pair else read_table(batch, None)
                logits = data.logits if data.logits.ndim == 2 else data.logits[:, None]
                yield (logits,) if data.labels is None else (logits, data.labels)
            else:
                yield batch

    return join_batches(convert_batches(), y)


def read_first_table(
    X: ModelOutputs, y: LabelsLike | None, classes: np.ndarray | None, is_raw: bool
) -> LogitsData:
    """Read a table in `fit`. The result has fewer names than `classes` if some have no column."""
    if is_raw and hasattr(X, "columns") and not isinstance(X, LogitsData):
        names = get_column_names(X)
        columns = None if names is None else tuple(map(str, names.tolist()))
        return LogitsData(to_numpy(X), y, names if classes is None else None, columns=columns)  # type: ignore[arg-type]
    if classes is None:
        return as_logits_data(X, y)
    try:
        data = as_logits_data(X, y, classes)
    except ColumnMismatchError:
        if (data := as_logits_data(X, y)).n_classes >= len(classes):
            raise
        return data
    is_subset = data.class_names is None and data.n_classes < len(classes)
    return as_logits_data(X, y) if is_subset else data


def read_further_table(
    X: ModelOutputs,
    y: LabelsLike | None,
    classes: np.ndarray | None,
    columns: tuple[str, ...] | None,
    *,
    is_raw: bool,
    read_labels: bool,
) -> LogitsData:
    """Read a table with its columns in the order of those that `fit` saw."""
    if not (is_raw and hasattr(X, "columns")) or isinstance(X, LogitsData):
        data = as_logits_data(X, y, classes, columns=columns or (), read_labels=read_labels)
        return data if read_labels else replace(data, labels=None)
    values, names = to_numpy(X), get_column_names(X)
    if names is not None and columns is not None:
        if (order := match_columns(names, np.array(columns))) is None:
            check_column_order(names, names, np.array(columns))
        values = values[:, order]
    return LogitsData(values, y)  # type: ignore[arg-type]
