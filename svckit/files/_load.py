"""Load logits, with their labels, from any supported file."""

__lazy_modules__ = [
    "pyarrow",
    "svckit.files._join",
    "svckit.files._schema.labels",
    "svckit.files._table_data",
    "svckit.files._tables",
]

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from svckit._utils.atomic import StrPath
from svckit.files._array_fields import find_array, read_array_fields
from svckit.files._arrays import ARRAY_READERS
from svckit.files._class_order import order_classes
from svckit.files._data import LogitsData, check_shapes
from svckit.files._errors import ReadError, format_names, format_option, wrap_read_errors
from svckit.files._join import join_labels, join_on_shared_columns
from svckit.files._options import BATCH_SIZE, MAX_GIB, ReadOptions
from svckit.files._schema.labels import read_label_table
from svckit.files._schema.names import (
    is_index_name,
    is_one_based,
    list_distinct_labels,
    match_labels,
)
from svckit.files._schema.ranked import check_not_ranked
from svckit.files._schema.verify import verify_columns
from svckit.files._table_data import convert_batches, convert_table, select_split
from svckit.files._tables import read_tables
from svckit.validation import ClassesLike
from svckit.validation._columns import as_class_array

#: A table, or the labels and optional ids of an array file.
type LabelSource = pa.Table | tuple[np.ndarray, np.ndarray | None]


def load_logits(
    path: StrPath,
    labels: StrPath | None = None,
    *,
    class_names: ClassesLike | None = None,
    label_column: str | None = None,
    id_column: str | None = None,
    class_columns: Sequence[str] | str = (),
    ignore_columns: Sequence[str] | str = (),
    keep_columns: Sequence[str] | str = (),
    header: bool | None = None,
    encoding: str = "utf-8",
    key: str | None = None,
    split: Sequence | int | str = (),
    max_gib: float = MAX_GIB,
) -> LogitsData:
    """Load a model's logits or probabilities, with the file's labels and class metadata.

    Most options are needed only for an ambiguous file, and the error names the one to pass.

    Parameters
    ----------
    path : str or path-like
        An .npz, .npy, .pt, .safetensors, .mat, .parquet, .feather, .jsonl, .json, .csv, .tsv or
        .txt file. Text may be gzipped. An .npy or .safetensors array, and one above 256 MiB in an
        .npz, is memory-mapped.
    labels : str or path-like, optional
        A second file that holds the labels, in any of these formats.
    class_names : array-like of shape (K,) or mapping from index to name, optional
        The classes, in order. They name the columns of a file that has no names, and
        reorder those of a file that has.
    label_column, id_column : str, optional
        The column or array of true classes, and that of row identifiers. Without a
        header, columns are called "1", "2" and so on.
    class_columns, ignore_columns : str or sequence of str, default=()
        The columns that are classes, or that are not: names, ranges such as "cat:dog",
        or patterns such as "logit_*".
    keep_columns : str or sequence of str, default=()
        Columns or arrays to return unchanged in ``kept_columns``.
    header : bool, optional
        Whether a text file has a header. By default it is inferred from the first lines.
    encoding : str, default="utf-8"
        The encoding of text files.
    key : str, optional
        The array that holds the logits, in a file of several.
    split : int, str or sequence, default=()
        The rows to keep, by their value in the file's array or column ``split``.
    max_gib : float, default=64
        A file that declares more GiB than this is rejected before it is read.

    Returns
    -------
    LogitsData

    Raises
    ------
    AmbiguousColumnError
        If a column could be a class or metadata.
    ReadError
        If the file is otherwise ambiguous, or corrupt, pickled or too large.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = pathlib.Path(directory, "scores.csv")
    ...     _ = path.write_text("id;cat;dog;Label\\na;0,9;0,1;cat\\nb;0,2;0,8;dog\\n")
    ...     data = load_logits(path)
    >>> data.class_names.tolist(), data.labels.tolist()
    (['cat', 'dog'], ['cat', 'dog'])
    """
    options = _make_options(
        class_names=class_names,
        label_column=label_column,
        id_column=id_column,
        class_columns=class_columns,
        ignore_columns=ignore_columns,
        keep_columns=keep_columns,
        header=header,
        encoding=encoding,
        key=key,
        split=split,
        max_gib=max_gib,
    )
    if labels is None:
        data, unverified_columns = _convert_content(path, _read_content(path, options), options)
    else:
        data, unverified_columns = _load_with_labels(path, labels, options)
    with wrap_read_errors(path) as file:
        if data.labels is not None:
            own_names = options.class_names if data.class_names is None else data.class_names
            data.labels = match_labels(data.labels, own_names)
        _check_columns(data, unverified_columns, options)
        return order_classes(_name_numbered_classes(data, options, file), options)


def stream_logits(path: StrPath, **options: Any) -> Iterator[LogitsData]:
    """Yield a file's logits and ids in batches of rows, for prediction in bounded memory.

    Parameters
    ----------
    path : str or path-like
        Any file that :func:`load_logits` reads. Its labels are not read.
    **options
        The keyword-only options of :func:`load_logits`.

    Yields
    ------
    LogitsData
        The next rows, with the file's class metadata.
    """
    settings = _make_options(**options, read_labels=False)
    with wrap_read_errors(path) as file:
        if file.suffix.lower() in ARRAY_READERS:
            data = _load_arrays(file, settings)
            check_not_ranked(data.logits)
            step = max(BATCH_SIZE // max(data.logits[:1].size, 1), 1)
            for start in range(0, max(len(data.logits), 1), step):
                yield order_classes(data.take(slice(start, start + step)), settings)
            return
        tables = _read_tables(file, settings, stream=True)
        for index, (batch, schema) in enumerate(convert_batches(tables, settings)):
            if not index:
                _check_columns(batch, schema.unverified_columns, settings)
            yield order_classes(batch, settings)


def _make_options(**options: Any) -> ReadOptions:
    for name in options.keys() & {"class_columns", "ignore_columns", "keep_columns", "split"}:
        options[name] = [str(item) for item in np.atleast_1d(options[name]) if item is not None]
    if options.get("class_names") is not None:
        options["class_names"] = as_class_array(options["class_names"])
    return ReadOptions(**options)


def _load_arrays(path: Path, options: ReadOptions) -> LogitsData:
    data = read_array_fields(ARRAY_READERS[path.suffix.lower()](path, options), options)
    data = data if options.read_labels else replace(data, labels=None)
    check_shapes(data)
    return data


def _read_tables(path: Path, options: ReadOptions, stream: bool) -> Iterator[pa.Table]:
    if options.key:
        raise ReadError(f"{format_option('key')} applies to arrays, not tables.")
    return (select_split(table, options) for table in read_tables(path, options, stream=stream))


def _check_columns(data: LogitsData, unverified: tuple[str, ...], options: ReadOptions) -> None:
    check_not_ranked(data.logits)
    verify_columns(data, unverified, options)


def _name_numbered_classes(data: LogitsData, options: ReadOptions, path: Path) -> LogitsData:
    """Read labels from 1 to K, as MATLAB and R write them, and the -1 and 1 of an SVM."""
    labels = data.labels
    is_unnamed = data.class_names is None and options.class_names is None
    if is_unnamed and data.n_classes == 2 and list_distinct_labels(labels) == ["-1", "1"]:
        return replace(data, class_names=np.array([-1, 1]))
    if labels is None or not is_one_based(labels, data.n_classes):
        return data
    if is_unnamed:
        return replace(data, class_names=np.arange(1, data.n_classes + 1))
    has_text_names = data.class_names is not None and data.class_names.dtype.kind == "U"
    return replace(data, labels=labels - 1) if has_text_names and path.suffix == ".mat" else data


def _open_labels(path: Path, options: ReadOptions) -> LabelSource:
    reader = ARRAY_READERS.get(path.suffix.lower())
    if reader is None:
        (table,) = read_tables(path, options)
        return table
    stored = reader(path, options)
    requested = next(iter(stored)) if len(stored) == 1 else options.label_column
    if (labels := find_array(stored, "labels", requested)) is None:
        raise ReadError(
            f"it has no array 'labels', only {format_names(stored)}. Choose one with "
            f"{format_option('label_column')}."
        )
    return np.array(labels), find_array(stored, "ids") if len(stored) > 1 else None


def _read_labels(
    source: LabelSource, class_names: np.ndarray | None, options: ReadOptions
) -> tuple[np.ndarray, np.ndarray | None, bool]:
    """Return the labels, their ids, and whether those are an unnamed index."""
    if isinstance(source, tuple):
        return source[0], source[1], False
    labels, id_ = read_label_table(source, class_names, options)
    if id_ is None:
        return labels, None, False
    return labels, id_.to_array(), is_index_name(id_.name)


def _load_with_labels(
    path: StrPath, label_path: StrPath, options: ReadOptions
) -> tuple[LogitsData, tuple[str, ...]]:
    """Return the data with the labels of a second file, and the unverified class columns."""
    label_options = replace(options, header=None)
    options = replace(options, label_column=None, read_labels=False)
    with wrap_read_errors(label_path) as file:
        source = _open_labels(file, label_options)
    content = _read_content(path, options)
    key_names: list[str] = []
    with wrap_read_errors(label_path):
        if not isinstance(content, LogitsData) and not isinstance(source, tuple):
            source, key_names = join_on_shared_columns(content, source, label_options)
            label_options = replace(label_options, key_columns=key_names)
            options = replace(options, key_columns=key_names)
        labels = _read_labels(source, None, label_options)[0]
    data, unverified_columns = _convert_content(path, content, options, labels)
    with wrap_read_errors(label_path):
        labels, ids, is_index = _read_labels(source, data.class_names, label_options)
        data.labels = labels if key_names else join_labels(data, labels, ids, is_index)
    return data, unverified_columns


def _read_content(path: StrPath, options: ReadOptions) -> LogitsData | pa.Table:
    with wrap_read_errors(path) as file:
        if file.suffix.lower() in ARRAY_READERS:
            return _load_arrays(file, options)
        (table,) = _read_tables(file, options, stream=False)
        return table


def _convert_content(
    path: StrPath,
    content: LogitsData | pa.Table,
    options: ReadOptions,
    labels: np.ndarray | None = None,
) -> tuple[LogitsData, tuple[str, ...]]:
    if isinstance(content, LogitsData):
        return content, ()
    with wrap_read_errors(path):
        data, schema = convert_table(content, options, labels)
    return data, schema.unverified_columns
