"""Apply the schema step to tables in memory."""

__lazy_modules__ = [
    "pandas",
    "pyarrow",
    "svckit.files._records",
    "svckit.files._schema.schema",
    "svckit.files._table_data",
]

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeGuard

import numpy as np
import pandas as pd
import pyarrow as pa

from svckit._utils.typing import ArrayLike
from svckit.files._array_fields import read_array_fields
from svckit.files._class_order import has_better_agreement, order_classes
from svckit.files._data import LogitsData, check_shapes
from svckit.files._errors import ReadError
from svckit.files._options import ReadOptions
from svckit.files._records import convert_records
from svckit.files._schema.names import match_labels
from svckit.files._schema.ranked import check_not_ranked, make_top_one_error
from svckit.files._schema.schema import Schema
from svckit.files._schema.verify import verify_columns
from svckit.files._table_data import convert_table
from svckit.files._write import to_array
from svckit.validation import ClassesLike, InputError
from svckit.validation._columns import as_class_array

_SAMPLE_ROW_COUNT = 1000


def is_table(X: object) -> bool:
    """Return whether :func:`as_logits_data` reads `X`, without importing any table library.

    Parameters
    ----------
    X : object
        Any input of an estimator.

    Returns
    -------
    bool
        True for `LogitsData`, data frames, Arrow tables, Hugging Face datasets, mappings of
        columns, lists of records, and Series of lists.
    """
    if isinstance(X, np.ndarray) or hasattr(X, "toarray"):  # a DOK sparse array is a mapping
        return False
    if isinstance(X, list | tuple):
        first = X[0] if X else None
        return isinstance(first[0] if isinstance(first, list) and first else first, Mapping)
    if isinstance(X, LogitsData | Mapping) or hasattr(X, "collect_schema"):
        return True
    if _is_series(X):
        first = next(iter(X), "")
        return hasattr(first, "__len__") and not isinstance(first, str)
    return hasattr(X, "column_names") or (hasattr(X, "iloc") and hasattr(X, "columns"))


def _is_series(X: object) -> TypeGuard[Iterable]:
    return hasattr(X, "__arrow_c_stream__") and hasattr(X, "__len__") and not hasattr(X, "columns")


def as_logits_data(
    X: Any,
    y: ArrayLike | None = None,
    classes: ClassesLike | None = None,
    *,
    columns: Sequence[str] | None = None,
    read_labels: bool = True,
) -> LogitsData:
    """Find the logits, labels and class names of a table in memory, as `load_logits` does.

    Parameters
    ----------
    X : table
        A pandas or polars DataFrame, a LazyFrame, an Arrow table, a Hugging Face dataset, a
        mapping of columns, a Series of lists, the records of a Hugging Face pipeline, or
        `LogitsData`. The scores are one column per class, or one column of lists.
    y : array-like of shape (n,), optional
        The labels, which are returned unchanged. By default, the label column of `X`.
    classes : array-like of shape (K,) or mapping from index to name, optional
        The classes, in order. Columns with these names are selected and reordered; otherwise the
        names apply by position.
    columns : sequence of str, optional
        For prediction, the ``columns`` of the data that an estimator was fitted on, or an empty
        sequence if it had none. The result then does not depend on the other rows of `X`.
    read_labels : bool, default=True
        Whether to read the label column. It is never read as a class.

    Returns
    -------
    LogitsData
        ``class_names`` is None if the columns have no names, or if their number differs from that
        of `classes`, as for an ensemble.

    Raises
    ------
    AmbiguousColumnError
        If a column could be a class or metadata.

    Examples
    --------
    >>> data = as_logits_data({"prob_cat": [0.9, 0.2], "prob_dog": [0.1, 0.8], "label": [0, 1]})
    >>> data.class_names.tolist(), data.labels.tolist()
    (['cat', 'dog'], [0, 1])
    """
    options = ReadOptions(
        class_names=None if classes is None else as_class_array(classes),
        fitted_columns=() if columns is None else tuple(map(str, columns)),
        read_labels=read_labels and y is None,
        is_in_memory=True,
    )
    if isinstance(X, Mapping) and any(getattr(value, "ndim", 0) == 2 for value in X.values()):
        X = read_array_fields({str(name): partial(to_array, X[name]) for name in X}, options)
        check_shapes(X)
    if isinstance(X, LogitsData):
        if X.labels is not None and y is X.labels:  # index labels must follow their columns
            return order_classes(X, options)
        data = X if options.read_labels else replace(X, labels=None)
    else:
        data = _convert_frame(X, y, options, is_fitted=columns is not None)
    data = order_classes(data, options)
    _check_label_index(X, y, data)
    return data if y is None else replace(data, labels=y)  # type: ignore[arg-type]


def _check_label_index(X: object, y: object, data: LogitsData) -> None:
    """Reject a pandas `y` that matches the rows of `X` by index instead of by position."""
    if not (hasattr(X, "iloc") and hasattr(y, "iloc")):
        return
    index, label_index = X.index, y.index  # type: ignore[attr-defined]
    if len(index) != len(label_index) or index.equals(label_index) or not label_index.is_unique:
        return
    rows, labels = label_index.get_indexer(index), to_array(y)  # type: ignore[arg-type]
    if (rows >= 0).all() and has_better_agreement(data, labels[rows], labels):
        raise InputError(
            "Rows are matched by position, but y matches X by its index, which is in another "
            "order. Pass y.loc[X.index].",
            parameter="y",
        )


def _convert_frame(
    X: Any, y: ArrayLike | None, options: ReadOptions, is_fitted: bool
) -> LogitsData:
    X = X.collect() if hasattr(X, "collect_schema") and not hasattr(X, "shape") else X
    first = X[0] if isinstance(X, list | tuple) and X else None
    is_top_one = isinstance(first, Mapping) and first.keys() == {"label", "score"}
    if is_top_one and not options.read_labels:  # the default output of a pipeline
        raise make_top_one_error("score")
    if hasattr(X, "iloc") and X.ndim == 2 and (data := _take_known_columns(X, options)):
        return data
    labels = None if y is None else to_array(y)
    data, schema = _convert_float_frame(X, options, labels) or convert_table(
        _to_arrow(X), options, labels
    )
    labels = data.labels if labels is None else labels
    if labels is not None:
        own_names = options.class_names if data.class_names is None else data.class_names
        labels = match_labels(labels, own_names)
        data.labels = None if y is not None else labels
    if not is_fitted:
        check_not_ranked(data.logits)
        is_matrix = y is not None and len(data.columns or ()) == getattr(X, "shape", (0, 0))[-1]
        verify_columns(replace(data, labels=labels), schema.unverified_columns, options, is_matrix)
        if schema.has_unexplained_columns:  # so that prediction also selects by `classes`
            data.columns = None
    return data


def _take_known_columns(frame: pd.DataFrame, options: ReadOptions) -> LogitsData | None:
    """Skip the inference for a numeric frame with default column names or those seen in `fit`."""
    dtypes = set(frame.dtypes)
    if len(dtypes) != 1 or not all(isinstance(d, np.dtype) and d.kind in "fiub" for d in dtypes):
        return None
    header = tuple(map(str, frame.columns))
    is_unnamed = frame.columns.tolist() == list(range(len(header)))
    if is_unnamed and sorted(header) != sorted(options.fitted_columns):
        return LogitsData(frame.to_numpy())
    if header == options.fitted_columns and len(header) > 1:
        return LogitsData(frame.to_numpy(), class_names=np.array(header), columns=header)
    return None


def _convert_float_frame(
    X: Any, options: ReadOptions, labels: np.ndarray | None
) -> tuple[LogitsData, Schema] | None:
    """Infer the schema of a large pandas frame of floats from a sample, to avoid copying it."""
    if not hasattr(X, "iloc") or X.ndim != 2 or len(X) <= _SAMPLE_ROW_COUNT:
        return None
    if not all(isinstance(dtype, np.dtype) and dtype.kind == "f" for dtype in set(X.dtypes)):
        return None
    data, schema = convert_table(_to_arrow(X.iloc[:: len(X) // _SAMPLE_ROW_COUNT]), options, labels)
    if schema.header is None or data.labels is not None:
        return None
    is_identity = schema.score_indices == list(range(X.shape[1]))
    logits = X.to_numpy() if is_identity else X.to_numpy()[:, schema.score_indices]
    return replace(data, logits=logits, ids=None), schema


def _to_arrow(X: Any) -> pa.Table:
    if isinstance(X, list | tuple | Mapping):
        return convert_records(X)
    if hasattr(X, "with_format"):  # a Hugging Face dataset
        return X.with_format("arrow")[:]
    if _is_series(X):
        return pa.table(
            {"scores": _convert_series(X) if hasattr(X, "iloc") else pa.chunked_array(X)}
        )
    if hasattr(X, "iloc"):
        return pa.table([_convert_series(s) for _, s in X.items()], names=list(map(str, X.columns)))
    if hasattr(X, "__arrow_c_stream__"):
        return pa.table(X)
    raise ReadError(f"expected a data frame or a list of records; got {type(X).__name__}.")


def _convert_series(series: pd.Series) -> pa.Array:
    """Convert a pandas column. NaN stays NaN, and objects that Arrow lacks become text."""
    if isinstance(series.dtype, np.dtype) and series.dtype.kind == "f":
        return pa.array(series.to_numpy(), from_pandas=False)
    if series.dtype == object and len(series) and hasattr(series.iloc[0], "detach"):
        series = series.map(to_array)
    try:
        return pa.array(series)
    except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError):  # fmt: skip
        return pa.array(series.astype(str))
