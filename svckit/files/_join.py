"""Match the rows of a second file of labels to the rows of the logits."""

__lazy_modules__ = ["pyarrow", "pyarrow.compute", "svckit.files._schema.columns"]

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from svckit.files._class_order import has_better_agreement
from svckit.files._data import LogitsData
from svckit.files._errors import ClassMismatchError, ReadError, format_names, format_option
from svckit.files._options import ReadOptions
from svckit.files._schema import names
from svckit.files._schema.columns import Column, get_columns, has_header

_POSITION_HINT = (
    f"If the rows match by position, list the logits' ids in {format_option('ignore_columns')}."
)


def join_on_shared_columns(
    table: pa.Table, label_table: pa.Table, options: ReadOptions
) -> tuple[pa.Table, list[str]]:
    """Select the row of `label_table` for each row of `table`, by the columns that both have.

    Also return the names of the key columns. Without a key, `label_table` is unchanged.
    """
    if not (has_header(table) and has_header(label_table)):
        return label_table, []
    own_columns = {column.name: column for column in get_columns(table)}
    pairs = [
        (own_columns[column.name], column)
        for column in get_columns(label_table)
        if column.name in own_columns and _can_be_key(own_columns[column.name], column, options)
    ]
    pairs.sort(key=lambda pair: not names.is_id_name(pair[0].name))
    for key in [*([pair] for pair in pairs), *([pairs] if len(pairs) > 1 else [])]:
        own_keys, label_keys = (_concatenate_keys(columns) for columns in zip(*key, strict=True))
        if len(label_keys.unique()) < len(label_keys):
            continue
        rows, key_names = pc.index_in(own_keys, label_keys), [column.name for column, _ in key]
        if rows.null_count == len(rows):  # the files spell this column differently
            continue
        if rows.null_count:
            raise ReadError(
                f"its ids differ from those of the logits: {rows.null_count} values of "
                f"{format_names(key_names)} have no label. {_POSITION_HINT}"
            )
        return label_table.take(rows), key_names
    return label_table, []


def _can_be_key(column: Column, label_column: Column, options: ReadOptions) -> bool:
    name = column.name
    if options.id_column is not None:
        return name == options.id_column
    has_role = names.is_index_name(name) or names.is_label_name(name)
    if has_role or name in (options.label_column, *options.ignore_columns):
        return False
    # A column of two values may be the one-hot label of the class with the same name.
    return column.is_discrete and label_column.is_discrete and len(label_column.values.unique()) > 2


def _concatenate_keys(columns: Sequence[Column]) -> pa.ChunkedArray:
    parts = [column.values.cast(pa.string()) for column in columns]
    return pc.binary_join_element_wise(*parts, "\0", null_handling="replace")


def join_labels(
    data: LogitsData, labels: np.ndarray, ids: np.ndarray | None, is_index: bool
) -> np.ndarray:
    """Order the labels by the ids of `data` if both have ids, and by position otherwise.

    `is_index` means that `ids` is an unnamed index, which may only number the rows.
    """
    if ids is None and _starts_with_header(labels, data):
        labels = labels[1:]
    if labels.shape[:1] != data.logits.shape[:1]:
        raise ReadError(
            f"it has {len(np.atleast_1d(labels))} labels for {len(data.logits)} rows of logits. "
            "Give one per row; a header above them must be 'label'."
        )
    if ids is None and data.ids is None:
        return labels
    logit_ids, label_ids = (
        (np.arange(len(labels)) if file_ids is None else file_ids).astype(str)
        for file_ids in (data.ids, ids)
    )
    if np.array_equal(logit_ids, label_ids):
        return labels
    has_both_ids = ids is not None and data.ids is not None
    logit_order, label_order = (np.argsort(a, kind="stable") for a in (logit_ids, label_ids))
    if not np.array_equal(logit_ids[logit_order], label_ids[label_order]):
        if is_index or not has_both_ids:
            return labels
        raise ReadError(f"its ids differ from those of the logits. {_POSITION_HINT}")
    joined = labels[label_order[np.argsort(logit_order)]]
    if not has_both_ids:  # the ids may be row numbers of the other file, whose index was not saved
        return joined if has_better_agreement(data, joined, labels) else labels
    if is_index and has_better_agreement(data, labels, joined):
        raise ClassMismatchError(
            f"its labels match the logits by position, but not by index. {_POSITION_HINT}"
        )
    return joined


def _starts_with_header(labels: np.ndarray, data: LogitsData) -> bool:
    """Detect a header such as 'species' above class names, which the text reader cannot."""
    if labels.shape != (len(data.logits) + 1,) or data.class_names is None:
        return False
    is_class = np.isin(names.match_labels(labels, data.class_names), data.class_names)
    return labels.dtype.kind == "U" and not is_class[0] and bool(is_class[1:].all())
