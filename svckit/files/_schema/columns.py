"""Normalize the column types of an Arrow table, and classify each column's values."""

import re
from ast import literal_eval
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Literal
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from svckit.files._errors import ReadError, format_names
from svckit.files._schema import names

#: The schema metadata of a table without a header. Its columns are named 1, 2, 3 and so on.
NO_HEADER = {b"svckit": b"no header"}
_SAMPLE_ROW_COUNT = 200
_FORMATTED_NUMBER = r"^[^\pL\d]*(\d[\d ,.']*)?\d[.,]\d+([eE].?\d+)?[^\pL\d]*$"
NUMBER_LIST = re.compile(r"\s*\[\[?\s*[-+]?(\d|\.\d|inf|nan)[^\[\]]*\]\]?\s*", re.IGNORECASE)

type ColumnKind = Literal["empty", "text", "integer", "float", "list", "other"]


@dataclass(eq=False)
class Column:
    """One column of a table. Its `kind` depends on the values, not on the storage type."""

    index: int
    name: str
    values: pa.ChunkedArray

    @cached_property
    def numbers(self) -> pa.ChunkedArray | None:
        """The values as floats, or None if any is not a number."""
        dtype = self.values.type
        if pa.types.is_floating(dtype):
            return self.values
        if pa.types.is_boolean(dtype) or pa.types.is_temporal(dtype):
            return None
        try:
            self.values[:1].cast(pa.float64(), safe=False)  # fails early for text
            return self.values.cast(pa.float64(), safe=False)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):  # fmt: skip
            return None

    @cached_property
    def sample(self) -> np.ndarray:
        """The first rows as floats; NaN if the column is not numeric."""
        if self.numbers is None:
            return np.full(len(self.values[:_SAMPLE_ROW_COUNT]), np.nan)
        return convert_to_numpy(self.numbers[:_SAMPLE_ROW_COUNT])

    @cached_property
    def kind(self) -> ColumnKind:
        dtype = self.values.type
        if self.values.null_count == len(self.values):
            return "empty"
        if _is_list(dtype) and not pa.types.is_nested(dtype.value_type):
            return "list"
        if pa.types.is_nested(dtype) or pa.types.is_binary(dtype):
            return "other"
        if self.numbers is None:
            return "float" if self._has_formatted_numbers() else "text"
        has_fraction = _has_fraction(self.sample) or _has_fraction(convert_to_numpy(self.numbers))
        return "float" if has_fraction else "integer"

    @property
    def is_discrete(self) -> bool:
        return self.kind in ("text", "integer")

    @property
    def is_numeric(self) -> bool:
        return self.kind in ("integer", "float")

    @property
    def is_unique(self) -> bool:
        return self.is_discrete and pc.count_distinct(self.values).as_py() == len(self.values)

    def _has_formatted_numbers(self) -> bool:
        """Detect values such as 12.5%, which must raise an error instead of being ignored."""
        if self.values.type != pa.string():
            return False
        sample = self.values[:_SAMPLE_ROW_COUNT]
        fraction = pc.mean(pc.match_substring_regex(sample, _FORMATTED_NUMBER)).as_py() or 0
        is_date = pc.match_substring_regex(sample, r"^\d+\.\d+\.\d+$")
        return fraction > 0.5 and not pc.all(is_date).as_py()

    def check_no_nulls(self, row_offset: int = 0) -> None:
        if self.values.null_count:
            row = row_offset + pc.index(self.values.is_null(), True).as_py() + 1
            raise ReadError(
                f"column {self.name!r} has no value in data row {row}. Fill in or remove that row."
            )

    def to_array(self) -> np.ndarray:
        """Return integers and booleans as they are, and any other values as text."""
        dtype = self.values.type
        if (pa.types.is_integer(dtype) or dtype == pa.bool_()) and not self.values.null_count:
            return convert_to_numpy(self.values)
        text = self.values.cast(pa.string())
        distinct = pc.unique(text)
        strings = np.array([value or "" for value in distinct.to_pylist()], dtype=str)
        return strings[convert_to_numpy(pc.index_in(text, distinct))]

    def to_matrix(self, row_offset: int = 0) -> np.ndarray:
        """Stack a column of lists into an array with one row per list."""
        self.check_no_nulls(row_offset)
        lengths = pc.unique(pc.list_value_length(self.values)).to_pylist()
        if len(lengths) > 1:
            raise ReadError(
                f"the lists in column {self.name!r} differ in length: {format_names(lengths)}. "
                "Export a value for every class in every row."
            )
        items = Column(self.index, self.name, pc.list_flatten(self.values))
        array = (
            items.to_array() if items.values.type == pa.string() else convert_to_numpy(items.values)
        )
        return array.reshape(len(self.values), -1)


def convert_to_numpy(values: pa.ChunkedArray) -> np.ndarray:
    """Convert numbers without `to_numpy` where possible: it imports pandas, which is slow."""
    if values.null_count or not (
        pa.types.is_integer(values.type) or pa.types.is_floating(values.type)
    ):
        return values.to_numpy()
    return np.from_dlpack(values.chunk(0) if values.num_chunks == 1 else values.combine_chunks())


def _has_fraction(numbers: np.ndarray) -> bool:
    return bool(((numbers != np.round(numbers)) & ~np.isnan(numbers) | np.isinf(numbers)).any())


def _is_list(dtype: pa.DataType) -> bool:
    return isinstance(dtype, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def get_filled_columns(table: pa.Table) -> list[Column]:
    """Return the columns with values. An empty column of class names is an error."""
    columns = get_columns(table)
    for column in columns:
        is_class_key = names.is_label_name(column.name) or "name" in column.name.lower()
        if column.kind == "empty" and is_class_key and not names.is_index_name(column.name):
            raise ReadError(f"its column {column.name!r} is empty. Fill it in or remove it.")
    return [column for column in columns if column.kind != "empty"]


def has_header(table: pa.Table) -> bool:
    return table.schema.metadata != NO_HEADER


def get_index_name(table: pa.Table) -> str | None:
    """Return the column that holds a named pandas index, unless that is the labels."""
    indexes = (table.schema.pandas_metadata or {}).get("index_columns", [])
    if len(indexes) != 1:
        return None
    name = indexes[0]["name"] if isinstance(indexes[0], dict) else indexes[0]
    is_id = name in table.column_names and not names.is_index_name(name)
    return name if is_id and not names.is_label_name(name) else None


def get_columns(table: pa.Table) -> list[Column]:
    """Return the columns with normalized types, and with nested model outputs flattened."""
    pairs = zip(table.column_names, table.columns, strict=True)
    flattened = (item for name, values in pairs for item in _flatten_column(name, values))
    return [Column(index, *item) for index, item in enumerate(flattened)]


def _flatten_column(name: str, values: pa.ChunkedArray) -> Iterator[tuple[str, pa.ChunkedArray]]:
    dtype = values.type
    if pa.types.is_floating(dtype):
        yield name, values
    elif isinstance(dtype, pa.UuidType):
        text = [str(item) if isinstance(item, UUID) else None for item in values.to_pylist()]
        yield name, pa.chunked_array([text], pa.string())
    elif isinstance(dtype, pa.BaseExtensionType):
        yield from _flatten_column(name, values.cast(dtype.storage_type))
    elif pa.types.is_struct(dtype) and names.is_output_name(name):
        for field, child in zip(dtype, values.flatten(), strict=True):
            yield from _flatten_column(f"{name}.{field.name}", child)
    elif pa.types.is_map(dtype):
        entry = pa.struct([dtype.key_field, dtype.item_field])
        yield from _flatten_column(name, values.cast(pa.list_(entry)))
    elif _is_list(dtype) and (fields := _find_score_fields(dtype.value_type)):
        lists = values.cast(pa.large_list(dtype.value_type)).combine_chunks()
        for suffix, field in zip(("labels", "scores"), fields, strict=True):
            items = lists.values.field(field)
            child = pa.LargeListArray.from_arrays(lists.offsets, items)
            yield from _flatten_column(f"{name}.{suffix}", pa.chunked_array([child]))
    elif _is_list(dtype) and _is_list(dtype.value_type) and _has_unit_lengths(values):
        yield from _flatten_column(name, pc.list_flatten(values))  # a batch of one row, (1, K)
    elif (parsed := _parse_literals(name, values)) is not None:
        yield from _flatten_column(name, parsed)
    else:
        yield name, _normalize_type(name, values)


def _has_unit_lengths(lists: pa.ChunkedArray) -> bool:
    return pc.unique(pc.list_value_length(lists)).to_pylist() == [1]


def _parse_literals(name: str, values: pa.ChunkedArray) -> pa.ChunkedArray | None:
    """Parse the lists of names, records and dicts of scores that pandas writes to CSV as text."""
    is_candidate = values.type == pa.string() and (name == "labels" or names.is_output_name(name))
    if is_candidate and len(values) and re.match(r"""\[?\{['"]|\[['"]""", values[0].as_py() or ""):
        with suppress(ValueError, SyntaxError, TypeError):
            return pa.chunked_array([[text and literal_eval(text) for text in values.to_pylist()]])
    return None


def _find_score_fields(dtype: pa.DataType) -> tuple[str, str] | None:
    """Return the class and score fields of a struct such as {"label": "cat", "score": 0.9}."""
    if not pa.types.is_struct(dtype) or dtype.num_fields != 2:
        return None
    key, score = sorted(dtype, key=lambda field: pa.types.is_floating(field.type))
    is_pair = pa.types.is_floating(score.type) and not pa.types.is_floating(key.type)
    return (key.name, score.name) if is_pair else None


def _get_plain_type(dtype: pa.DataType) -> pa.DataType:
    if pa.types.is_dictionary(dtype):
        return _get_plain_type(dtype.value_type)
    if _is_list(dtype) and (item_type := _get_plain_type(dtype.value_type)) != dtype.value_type:
        return pa.large_list(item_type)
    if dtype in (pa.large_binary(), pa.binary_view()):
        return pa.binary()
    if pa.types.is_decimal(dtype):
        return pa.float64()
    return pa.string() if dtype in (pa.large_string(), pa.string_view()) else dtype


def _normalize_type(name: str, values: pa.ChunkedArray) -> pa.ChunkedArray:
    dtype = _get_plain_type(values.type)
    if pa.types.is_dictionary(values.type):  # Arrow cannot decode a dictionary of string views
        values = values.cast(pa.dictionary(values.type.index_type, dtype))
    values = values.cast(dtype)
    if dtype == pa.string() and len(values) and (values[0].as_py() or "").startswith("[np.float"):
        values = pc.replace_substring_regex(values, r"np\.float\d+\(([^)]*)\)", r"\1")
    if dtype == pa.string() and len(values) and NUMBER_LIST.fullmatch(values[0].as_py() or ""):
        items = pc.ascii_trim(pc.replace_substring(values, ",", " "), "[] \t\r\n")
        with suppress(pa.ArrowInvalid):  # it is text after all
            return pc.ascii_split_whitespace(items).cast(pa.list_(pa.float64()))
    if _is_list(dtype) and dtype.value_type == pa.string() and names.is_output_name(name):
        with suppress(pa.ArrowInvalid):
            return values.cast(pa.large_list(pa.float64()))
    return values


def select_columns(columns: list[Column], pattern: str) -> list[Column]:
    """Find columns by name in any letter case, by a range 'first:last' or by a wildcard."""
    for convert in (str, str.casefold):
        if found := [column for column in columns if convert(column.name) == convert(pattern)]:
            return found
    header = [column.name for column in columns]
    first, _, last = pattern.partition(":")
    if first in header and last in header[header.index(first) :]:
        return columns[header.index(first) : header.index(last, header.index(first)) + 1]
    if found := [column for column in columns if fnmatchcase(column.name, pattern)]:
        return found
    raise ReadError(f"it has no column {pattern!r}. Its columns are {format_names(header, 12)}.")


def exclude_columns(columns: list[Column], excluded: Iterable[Column | None]) -> list[Column]:
    excluded = set(excluded)
    return [column for column in columns if column not in excluded]
