"""Read text, Parquet, Arrow and JSON files into Arrow tables."""

__lazy_modules__ = ["pyarrow.ipc", "pyarrow.parquet", "svckit.files._text"]

import json
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import batched
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.ipc
from pyarrow.parquet import ParquetFile

from svckit.files._errors import ReadError
from svckit.files._options import BATCH_SIZE, ReadOptions
from svckit.files._records import convert_document, convert_records
from svckit.files._text import read_text
from svckit.files._text_layout import open_text, read_lines

_TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".tab", ".dat", "")
_PARQUET_COLUMN_COUNT = 32
_PARQUET_BUFFER_BYTES = 2**26


def _get_suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_text_file(path: Path) -> bool:
    return _get_suffix(path) in _TEXT_SUFFIXES


def read_tables(
    path: Path, options: ReadOptions, *, stream: bool = False, as_text: bool = False
) -> Iterator[pa.Table]:
    """Yield the file's table, whole or in batches of rows."""
    suffix = _get_suffix(path)
    if is_text_file(path):
        return read_text(path, options, stream=stream, as_text=as_text)
    if suffix in (".json", ".jsonl", ".ndjson"):
        return _read_json(path, options, stream, is_document=suffix == ".json")
    if path.suffix.lower() in (".parquet", ".pq"):
        return _read_parquet(path, options, stream)
    if path.suffix.lower() in (".feather", ".arrow"):
        return _read_feather(path, options)
    raise ReadError(
        f"the format {suffix} is not supported. Save it as .npz, .npy, .pt, .safetensors, .mat, "
        ".parquet, .feather, .jsonl, .json, .csv or .tsv (text may be gzipped)."
    )


def _read_json(
    path: Path, options: ReadOptions, stream: bool, is_document: bool
) -> Iterator[pa.Table]:
    options.check_size(path.stat().st_size)
    with open_text(path, options.encoding) as file:
        if is_document:
            text = file.read().removeprefix("\ufeff").lstrip()
            content, end = json.JSONDecoder().raw_decode(text)
            if not text[end:].strip():
                yield convert_document(content)
                return
            file.seek(0)  # pandas and Hugging Face datasets write JSON Lines to .json files
        tables = map(convert_records, batched(_parse_lines(file, options), 1024, strict=False))
        if stream:
            yield from tables
        elif parts := list(tables):
            try:
                yield pa.concat_tables(parts, promote_options="permissive")
            except pa.ArrowTypeError as error:
                raise ReadError(f"its rows must have the same types ({error}).") from error
        else:
            raise ReadError("it has no rows.")


def _parse_lines(file: IO[str], options: ReadOptions) -> Iterator[object]:
    size = 0
    for number, line in enumerate(read_lines(file), 1):
        options.check_size(size := size + len(line))
        if line.strip():
            try:
                yield json.loads(line)
            except json.JSONDecodeError as error:
                raise ReadError(f"line {number} is not valid JSON ({error.msg}).") from error


def _read_feather(path: Path, options: ReadOptions) -> Iterator[pa.Table]:
    options.check_size(path.stat().st_size)
    try:
        yield _add_range_index(pyarrow.ipc.open_file(pa.memory_map(str(path))).read_all(), 0)
    except pa.ArrowInvalid as error:
        raise EOFError(str(error)) from error


def _read_parquet(path: Path, options: ReadOptions, stream: bool) -> Iterator[pa.Table]:
    try:
        with ParquetFile(path, pre_buffer=False, buffer_size=2**16) as file:
            metadata = file.metadata
            groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
            value_count = sum(g.column(i).num_values for g in groups for i in range(g.num_columns))
            options.check_size(max(4 * value_count, sum(g.total_byte_size for g in groups)))
            if not metadata.num_rows:
                raise ReadError("it has no rows.")
            batch_rows = max(BATCH_SIZE * metadata.num_rows // max(value_count, 1), 200)
            row_offset = 0
            for batch in _read_parquet_batches(file, batch_rows) if stream else [file.read()]:
                yield _add_range_index(batch, row_offset)
                row_offset += len(batch)
    except pa.ArrowInvalid as error:
        raise EOFError(str(error)) from error


def _read_parquet_batches(file: ParquetFile, batch_rows: int) -> Iterator[pa.Table]:
    """Yield batches in memory that does not grow with the number of columns.

    Arrow buffers a dictionary and a page, up to 2 MB, for each column that it reads. Large row
    groups of a wide table are therefore decoded a few columns at a time, into temporary files.
    """
    metadata, schema = file.metadata, file.schema_arrow
    header = schema.names
    indices = range(metadata.num_row_groups)
    step = max(_PARQUET_COLUMN_COUNT, len(header) // 200)
    is_large = any(metadata.row_group(i).total_byte_size > _PARQUET_BUFFER_BYTES for i in indices)
    if not is_large or len(header) <= step or len(set(header)) < len(header):
        yield from map(pa.table, file.iter_batches(batch_rows))
        return
    for index in (index for index in indices if metadata.row_group(index).num_rows):
        with ExitStack() as stack:
            readers = []
            for names in batched(header, step, strict=False):
                spool = stack.enter_context(tempfile.TemporaryFile())
                with pyarrow.ipc.new_stream(spool, pa.schema(map(schema.field, names))) as writer:
                    for batch in file.iter_batches(batch_rows, [index], names):
                        writer.write_batch(batch)
                spool.seek(0)
                readers.append(pyarrow.ipc.open_stream(spool))
            for parts in zip(*readers, strict=True):
                columns = [column for part in parts for column in part.columns]
                yield pa.Table.from_arrays(columns, schema=schema)


def _add_range_index(table: pa.Table, row_offset: int) -> pa.Table:
    """Restore a pandas RangeIndex, which is stored as metadata, unless it is the default one."""
    for index in (table.schema.pandas_metadata or {}).get("index_columns", []):
        if not isinstance(index, dict) or (index["name"], index["start"], index["step"]) == (
            None,
            0,
            1,
        ):
            continue
        name = "__index_level_0__" if index["name"] is None else str(index["name"])
        values = range(index["start"], index["stop"], index["step"])[row_offset:][: len(table)]
        if name not in table.column_names and len(values) == len(table):
            table = table.add_column(0, name, [np.arange(values.start, values.stop, values.step)])
    return table
