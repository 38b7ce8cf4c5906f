"""Convert Arrow tables, from files or from memory, to `LogitsData`."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from svckit.files._data import LogitsData
from svckit.files._errors import ReadError, format_names, format_option
from svckit.files._options import ReadOptions
from svckit.files._records import CLASS_NAMES_KEY
from svckit.files._schema.columns import (
    Column,
    get_columns,
    get_index_name,
    has_header,
    select_columns,
)
from svckit.files._schema.inference import infer_schema
from svckit.files._schema.schema import Schema
from svckit.validation._columns import as_class_array


def convert_table(
    table: pa.Table, options: ReadOptions, labels: np.ndarray | None = None
) -> tuple[LogitsData, Schema]:
    """Return the table's data and its schema. `labels` are those given separately."""
    if not len(table):
        raise _make_empty_error(options)
    index_name = get_index_name(table)
    if options.id_column is None and index_name not in (
        options.label_column,
        *options.ignore_columns,
    ):
        options = replace(options, id_column=index_name)
    columns = get_columns(table)
    if (options.read_labels or labels is not None) and not options.split:
        _check_no_training_rows(columns, options)
    schema = infer_schema(columns, has_header(table), options, labels)
    data = schema.extract_data(columns)
    data.labels = schema.labels
    if data.class_names is None:
        data.class_names = schema.class_names = _get_stored_class_names(table, data.n_classes)
    return data, schema


def select_split(table: pa.Table, options: ReadOptions) -> pa.Table:
    """Keep the rows whose column `split` has one of the values in `options.split`."""
    if not options.split:
        return table
    column = select_columns(get_columns(table), "split")[0]
    return table.filter(np.isin(column.to_array().astype(str), options.split))


def _check_no_training_rows(columns: list[Column], options: ReadOptions) -> None:
    for column in columns:
        if column.name.lower() == "split" and column.kind == "text":
            parts = column.values.unique().drop_null().to_pylist()
            is_mixed = len(parts) > 1 and any(str(p).lower().startswith("train") for p in parts)
            if is_mixed and column.name not in options.ignore_columns:
                method = "" if options.is_in_memory else f" with {format_option('split')}"
                raise ReadError(
                    f"its rows belong to the splits {format_names(parts)}. Select those that the "
                    f"model was not trained on{method}."
                )


def convert_batches(
    tables: Iterable[pa.Table], options: ReadOptions
) -> Iterator[tuple[LogitsData, Schema]]:
    """Apply the schema of the first batch to every batch."""
    header, row_count = [], 0
    for table in filter(len, tables):
        if not row_count:
            data, schema = convert_table(table, options)
            header = table.column_names
        else:
            if table.column_names != header:  # the fields of JSON records may vary
                if missing := set(header) - set(table.column_names):
                    raise ReadError(
                        f"the rows from {row_count + 1} on lack {format_names(missing)}."
                    )
                table = table.select(header)
            data = schema.extract_data(get_columns(table), row_count)
        yield data, schema
        row_count += len(table)
    if not row_count:
        raise _make_empty_error(options)


def _make_empty_error(options: ReadOptions) -> ReadError:
    selection = f" in the splits {format_names(options.split)}" if options.split else ""
    return ReadError(f"it has no rows{selection}.")


def _get_stored_class_names(table: pa.Table, class_count: int) -> np.ndarray | None:
    """Return the class names of a JSON document, or of a Hugging Face `ClassLabel` feature."""
    if stored := (table.schema.metadata or {}).get(CLASS_NAMES_KEY):
        class_names = as_class_array(json.loads(stored))
        if len(class_names) != class_count:
            raise ReadError(f"it has {len(class_names)} class names for {class_count} classes.")
        return class_names
    metadata = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}"))
    features = metadata.get("info", {}).get("features", {})
    for name in ("label", "labels"):
        feature = features.get(name)
        if isinstance(feature, dict) and len(feature.get("names") or ()) == class_count:
            return np.array(feature["names"])
    return None
