"""Read CSV, TSV and space-separated text into Arrow tables."""

import codecs
import csv
import re
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import reduce
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from svckit.files._errors import ReadError
from svckit.files._options import ReadOptions
from svckit.files._schema.columns import NO_HEADER
from svckit.files._text_layout import (
    TextLayout,
    infer_layout,
    is_gzipped,
    open_text,
    parse_rows,
    read_header_layout,
    read_lines,
)

_BLOCK_BYTES = 2**22


class _BlankRowError(ReadError):
    """Arrow rejected a row that has only spaces and delimiters."""


def read_text(
    path: Path, options: ReadOptions, *, stream: bool = False, as_text: bool = False
) -> Iterator[pa.Table]:
    """Yield the table, whole or in batches, without its blank rows.

    Columns of fractions become float64 unless `as_text`. The others stay text, so that an id
    such as 007 is preserved. No Python callback (row handler or decoder) is passed to Arrow:
    its worker threads can deadlock on one when the interpreter exits.
    """
    options.check_size(_estimate_text_size(path))
    layout = (read_header_layout if as_text and options.header else infer_layout)(path, options)
    header = layout.header or [str(index + 1) for index in range(layout.width)]
    text_names = {options.label_column, options.id_column}
    text_names |= {*options.ignore_columns, *options.keep_columns}
    types = [
        pa.float64() if is_float and not as_text and name not in text_names else pa.string()
        for name, is_float in zip(header, layout.is_float, strict=True)
    ]

    def parse(source: Path, layout: TextLayout) -> Iterator[pa.Table]:
        try:
            for table in _parse_file(source, layout, types, options, stream):
                decimal = "." if as_text else layout.decimal
                table = _clean_table(table, decimal, layout.keeps_empty_rows)
                table = table.rename_columns(header)
                yield table if layout.header else table.replace_schema_metadata(NO_HEADER)
        except pa.ArrowInvalid:
            try:
                for _ in _parse_file(source, layout, types, options, stream=True):
                    pass  # only a serial read reports the row number
            except pa.ArrowInvalid as error:
                raise _translate_error(str(error), header, layout, options) from error
            raise

    row_count = 0
    if not layout.has_padding and codecs.lookup(options.encoding).name.startswith("utf-8"):
        try:
            for table in parse(path, layout):
                row_count += len(table)
                yield table
            return
        except _BlankRowError:
            pass
    with tempfile.TemporaryDirectory() as directory:
        normalized = _normalize_file(path, layout, options, Path(directory, "table.csv"))
        for table in parse(normalized, replace(layout, is_quoted=True)):
            yield table.slice(min(row_count, len(table)))
            row_count = max(row_count - len(table), 0)


def _estimate_text_size(path: Path) -> int:
    """Return the size of the text. Gzip declares none above 4 GiB, so extrapolate its start."""
    size = path.stat().st_size
    if not is_gzipped(path):
        return size
    with path.open("rb") as file:
        start = file.read(2**16)
    inflater = zlib.decompressobj(wbits=31)
    return size * len(inflater.decompress(start)) // (len(start) - len(inflater.unused_data))


def _limit_size(tables: Iterable[pa.Table], options: ReadOptions) -> Iterator[pa.Table]:
    """Enforce the size limit, as the start of a gzipped file may understate the rest."""
    size = 0
    for table in tables:
        options.check_size(size := size + table.nbytes)
        yield table


def _normalize_file(path: Path, layout: TextLayout, options: ReadOptions, target: Path) -> Path:
    """Rewrite the table as UTF-8, without padding or blank rows."""
    size = 0
    with (
        open_text(path, options.encoding) as source,
        target.open("w", encoding="utf-8", newline="") as output,
    ):
        output.write("\n" * layout.skipped_line_count)
        writer = csv.writer(output, delimiter=layout.delimiter)
        lines = islice(read_lines(source), layout.skipped_line_count, None)
        for _, row in parse_rows(lines, layout.delimiter, layout.is_quoted):
            options.check_size(size := size + writer.writerow(row))
    return target


def _parse_file(
    path: Path, layout: TextLayout, types: list[pa.DataType], options: ReadOptions, stream: bool
) -> Iterator[pa.Table]:
    column_types = {str(index): dtype for index, dtype in enumerate(types)}
    settings = {
        "read_options": arrow_csv.ReadOptions(
            column_names=list(column_types),
            skip_rows=layout.skipped_line_count,
            # A block must hold a row, and a serial read prefetches about thirty blocks.
            block_size=max(_BLOCK_BYTES * (1 if stream else 4), 8 * layout.max_line_length),
            use_threads=not stream,
        ),
        "parse_options": arrow_csv.ParseOptions(
            delimiter=layout.delimiter,
            quote_char='"' if layout.is_quoted else False,
            newlines_in_values=not all(layout.is_float),
        ),
        "convert_options": arrow_csv.ConvertOptions(
            column_types=column_types, decimal_point=layout.decimal, null_values=["", " ", "NA"]
        ),
    }
    with pa.input_stream(path, compression="gzip" if is_gzipped(path) else None) as source:
        if not stream and not is_gzipped(path):
            yield arrow_csv.read_csv(source, **settings)
            return
        tables = map(pa.table, arrow_csv.open_csv(source, **settings))
        limited = _limit_size(tables, options) if is_gzipped(path) else tables
        yield from limited if stream else [pa.concat_tables(limited)]


def _clean_table(table: pa.Table, decimal: str, keeps_empty_rows: bool) -> pa.Table:
    """Trim the text, write its numbers with a decimal point, and drop the blank rows."""
    columns = []
    for column in table.columns:
        if column.type == pa.string():
            column = pc.utf8_trim_whitespace(column)
            if decimal == ",":
                column = pc.replace_substring_regex(column, r"^([-+]?\d+),(\d+)$", r"\1.\2")
            if pc.min(pc.binary_length(column)).as_py() == 0:
                column = pc.if_else(pc.equal(column, ""), None, column)
        columns.append(column)
    table = pa.table(columns, names=table.column_names)
    if not keeps_empty_rows and all(column.null_count for column in columns):
        table = table.filter(reduce(pc.or_, (column.is_valid() for column in columns)))
    return table


def _translate_error(
    message: str, header: list[str], layout: TextLayout, options: ReadOptions
) -> Exception:
    """Convert a message of Arrow, whose errors have no fields."""
    if "UTF8" in message:
        return UnicodeError()
    if match := re.search(r"column #(\d+): Row #(\d+): .*invalid value (.*)", message):
        column, row, value = match.groups()
        return ReadError(
            f"row {row} has {value} in column {header[int(column)]!r}, which must hold numbers "
            f"such as -0{layout.decimal}25. Correct it or, if that column is not a class, "
            f"{options.exclusion_hint}."
        )
    if match := re.search(r"Row #(\d+): Expected (\d+) columns, got (\d+): ?(.{0,60})", message):
        row, expected, actual, text = match.groups()
        if not text.strip(f' \t"{layout.delimiter}'):
            return _BlankRowError(f"row {row} has the wrong number of cells.")
        return ReadError(
            f"row {row} ({text}) has {actual} cells, but the others have {expected}. The file may "
            "be truncated; otherwise correct or remove that row."
        )
    return ReadError(message)
