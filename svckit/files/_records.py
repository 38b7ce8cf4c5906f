"""Convert records and JSON documents to Arrow tables."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

import pyarrow as pa

from svckit.files._errors import ReadError
from svckit.files._schema import names

#: The key of the schema metadata that holds a document's class names, as JSON.
CLASS_NAMES_KEY = b"svckit.class_names"
_CLASS_NAME_FIELDS = ("class_names", "classes", "id2label")
_CONVERSION_ERRORS = (pa.ArrowInvalid, pa.ArrowTypeError, TypeError, OverflowError)


def convert_document(content: Sequence | Mapping) -> pa.Table:
    """Return the table of a JSON document, in any orientation of ``DataFrame.to_json``."""
    if not isinstance(content, Mapping):
        return convert_records(content)
    if content.keys() - {"index"} == {"columns", "data"}:
        columns = dict(zip(content["columns"], zip(*content["data"], strict=True), strict=False))
        return convert_records(
            {"index": content["index"]} | columns if "index" in content else columns
        )
    if content.keys() == {"schema", "data"}:
        return convert_records(content["data"])
    class_field = next((name for name in _CLASS_NAME_FIELDS if name in content), None)
    # Scalars describe the run, as in {"model": "resnet", "logits": [...]}.
    fields = {name: value for name, value in content.items() if isinstance(value, list | Mapping)}
    class_names = fields.pop(class_field, None)
    lists = [value for value in fields.values() if isinstance(value, list)]
    if len(lists) == 1 and lists[0] and isinstance(lists[0][0], Mapping):
        table = convert_records(lists[0])
    else:
        table = convert_records(fields or content)
    metadata = {CLASS_NAMES_KEY: json.dumps(class_names)}
    return table if class_names is None else table.replace_schema_metadata(metadata)


def convert_records(records: Sequence | Mapping) -> pa.Table:
    """Return the table of a list of rows or a mapping of columns, as JSON or a pipeline gives."""
    try:
        if not isinstance(records, Mapping):
            rows = _convert_rows(records)
        elif records and all(isinstance(value, Mapping) for value in records.values()):
            return _convert_nested_mapping(records)
        else:
            return pa.table({str(name): _convert_values(v) for name, v in records.items()})
    except _CONVERSION_ERRORS as error:
        raise ReadError(f"its rows must have the same fields and types ({error}).") from error
    if pa.types.is_struct(rows.type):
        return pa.Table.from_struct_array(rows)
    if not pa.types.is_nested(rows.type):
        return pa.table({"value": rows})
    return pa.table({"scores": rows})


def _convert_values(values: Sequence) -> pa.Array:
    if isinstance(values, str | Mapping):
        raise TypeError(f"expected a list of rows; got a {type(values).__name__}")
    return pa.array(values)


def _convert_rows(rows: Sequence) -> pa.Array:
    try:
        return _convert_values(rows)
    except _CONVERSION_ERRORS:
        if not all(isinstance(row, Mapping) for row in rows):
            raise
    header = list(dict.fromkeys(name for row in rows for name in row))
    columns = [_convert_field(str(name), [row.get(name) for row in rows]) for name in header]
    return pa.StructArray.from_arrays(columns, names=list(map(str, header)))


def _convert_field(name: str, values: list) -> pa.Array:
    """Convert one field of the records. Metadata of mixed types becomes text."""
    if _is_column_name(name) or any(isinstance(value, float) for value in values):
        return pa.array(values)
    with suppress(*_CONVERSION_ERRORS):
        return pa.array(values)
    return pa.array([None if value is None else str(value) for value in values])


def _is_column_name(name: object) -> bool:
    return names.is_label_name(str(name)) or names.is_output_name(str(name))


def _rate_as_header(keys: Iterable) -> int:
    """Return 2 if `keys` include a conventional column name, 0 if they are numbers, else 1."""
    texts = list(map(str, keys))
    return 2 if any(map(_is_column_name, texts)) else int(not all(map(str.isdecimal, texts)))


def _convert_nested_mapping(content: Mapping) -> pa.Table:
    """Convert {column: {row: value}} or {row: {column: value}}. The row keys become the index."""
    first = next(iter(content.values()))
    outer_rating, inner_rating = _rate_as_header(content), _rate_as_header(first)
    if outer_rating == inner_rating:
        raise ReadError(
            "it is a mapping of mappings, and either level could be the rows. Export a list of "
            "rows, as with orient='records' in pandas."
        )
    if inner_rating > outer_rating:
        index, table = list(content), convert_records(list(content.values()))
    else:
        index = list(dict.fromkeys(key for column in content.values() for key in column))
        table = convert_records({name: list(map(c.get, index)) for name, c in content.items()})
    return table.add_column(0, "__index_level_0__", [list(map(str, index))])
