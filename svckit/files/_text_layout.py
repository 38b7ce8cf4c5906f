"""Infer a text table's delimiter, decimal mark and header from its first lines."""

import csv
import gzip
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

from svckit.files._errors import ReadError, format_option
from svckit.files._options import ReadOptions
from svckit.files._schema.columns import NUMBER_LIST
from svckit.files._schema.names import is_count_name, is_id_name, is_label_name, is_output_name

_NUMBER = re.compile(r"[-+]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|inf|infinity|nan)", re.IGNORECASE)
_INTEGER = re.compile(r"[-+]?\d+")
_INTEGER_VALUED = re.compile(r"[-+]?\d+([.,]0*)?")
_DELIMITERS = "\t;|,"  # the first wins a tie
_MAX_LINE_LENGTH = 2**24

type Row = list[str]


@dataclass
class TextLayout:
    """The format of a text table."""

    delimiter: str
    decimal: str
    skipped_line_count: int  # before the first data row
    width: int
    header: Row | None
    is_float: list[bool]  # per column
    has_padding: bool  # spaces that Arrow's parser does not skip
    max_line_length: int
    is_quoted: bool = True  # if False, a quotation mark is ordinary text
    keeps_empty_rows: bool = False


def is_gzipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def open_text(path: Path, encoding: str) -> IO[str]:
    """Open a text file, gzipped or not, without translating line ends."""
    opener = gzip.open if is_gzipped(path) else open
    return opener(path, "rt", encoding=encoding, newline="")


def read_lines(file: IO[str]) -> Iterator[str]:
    """Yield the lines without a byte-order mark. Raise UnicodeError for binary data."""
    for index, line in enumerate(iter(partial(file.readline, _MAX_LINE_LENGTH), "")):
        if len(line) == _MAX_LINE_LENGTH or "\0" in line:
            raise UnicodeError
        yield line if index else line.removeprefix("\ufeff")


def parse_rows(
    lines: Iterable[str], delimiter: str, is_quoted: bool = True
) -> Iterator[tuple[int, Row]]:
    """Yield each row that is not blank, with the number of lines before it."""
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_LINE_LENGTH))
    if delimiter == " ":
        lines = (line.strip() for line in lines)
    quotechar = '"' if is_quoted else None
    reader = csv.reader(lines, delimiter=delimiter, quotechar=quotechar, skipinitialspace=True)
    start = 0
    try:
        for record in reader:
            if any(row := [cell.strip() for cell in record]):
                yield start, row
            start = reader.line_num
    except csv.Error as error:
        raise ReadError(f"it is not a text table ({error}).") from error


def read_header_layout(path: Path, options: ReadOptions) -> TextLayout:
    """Take the layout from the first row alone, for a table of free text."""
    with open_text(path, options.encoding) as file:
        start, line = next(((i, s) for i, s in enumerate(read_lines(file)) if s.strip()), (0, ""))
    # A single column is not split: no text has the ASCII unit separator.
    delimiter = max("\x1f" + _DELIMITERS, key=line.count)
    if not (rows := list(parse_rows([line], delimiter))):
        raise ReadError("it has no rows.")
    width = len(header := rows[0][1])
    layout = TextLayout(delimiter, ".", start + 1, width, header, [False] * width, False, 2**20)
    layout.is_quoted = _check_quotes(path, options, delimiter, is_header_quoted='"' in line)
    layout.keeps_empty_rows = width == 1  # pandas writes an empty text as ""
    return layout


def _check_quotes(path: Path, options: ReadOptions, delimiter: str, is_header_quoted: bool) -> bool:
    """Return whether cells are quoted, and reject a stray quote, which Arrow lets merge rows."""
    with open_text(path, options.encoding) as file:
        reader = csv.reader(read_lines(file), delimiter=delimiter, strict=True)
        while True:
            start = reader.line_num + 1
            try:
                if next(reader, None) is None:
                    return True
            except csv.Error as error:
                if delimiter in "\t\x1f" and not is_header_quoted:
                    return False  # TSV and plain lines of text are often written without quoting
                if reader.line_num > start:
                    raise ReadError(
                        f"line {start} opens a quote that does not close at the end of a cell. "
                        'Enclose that cell in quotes, and write each quote inside it as "".'
                    ) from error


def infer_layout(path: Path, options: ReadOptions) -> TextLayout:
    lines: list[str] = []
    size = 0
    with open_text(path, options.encoding) as file:
        for line in read_lines(file):
            lines.append(line)
            size += len(line)
            if len(lines) >= (20 if size > 2**18 else 1000 if '"' in line else 200):
                break
    delimiter = _infer_delimiter(lines)
    if not (parsed := list(parse_rows(lines, delimiter))):
        raise ReadError("it has no rows.")
    starts, rows = [start for start, _ in parsed], [row for _, row in parsed]
    width = Counter(len(row) for row in reversed(rows)).most_common(1)[0][0]
    header, first = _find_header(rows, starts, width, options.header)
    if first == len(rows):
        raise ReadError("it has a header but no rows.")
    columns = _transpose_rows(rows[first:], width)
    is_float = [_is_float_column(column) for column in columns]
    cells = (
        cell for column, keep in zip(columns, is_float, strict=True) if keep for cell in column
    )
    decimal = "," if any("," in cell and _NUMBER.fullmatch(cell) for cell in cells) else "."
    has_padding = delimiter == " " or any(f'{delimiter} "' in line for line in lines)
    return TextLayout(
        delimiter,
        decimal,
        starts[first],
        width,
        header,
        is_float,
        has_padding,
        max(map(len, lines)),
    )


class _Rating(NamedTuple):
    """How well a delimiter splits the last rows of the sample. Earlier fields weigh more."""

    has_regular_numbers: bool
    number_count: int
    is_regular: bool
    fits_first_row: bool


def _infer_delimiter(lines: list[str]) -> str:
    samples, ratings = {}, {}
    for delimiter in (*_DELIMITERS, " "):
        has_delimiter = any(delimiter in line for line in lines)
        parsed = [row for _, row in parse_rows(lines if has_delimiter else lines[-10:], delimiter)]
        samples[delimiter] = rows = parsed[-10:]
        ((width, count),) = Counter(map(len, rows[len(rows) // 2 :] or [[]])).most_common(1)
        is_regular = width > 1 and count > len(rows) / 3
        number_count = sum(_count_numbers(cell) for row in rows for cell in row[:500])
        fits_first_row = is_regular and len(parsed[0]) == width
        ratings[delimiter] = _Rating(
            is_regular and number_count > 0, number_count, is_regular, fits_first_row
        )
    delimiter = max(_DELIMITERS, key=ratings.__getitem__)
    best, space = ratings[delimiter], ratings[" "]
    # Spaces also occur within text, so they delimit only if no other delimiter fits better.
    cells = (cell for row in samples[" "] for cell in row[:500])
    is_text = (
        best.is_regular > space.is_regular
        or best.fits_first_row > space.fits_first_row
        or (
            best.has_regular_numbers
            and any(delimiter in c and not _NUMBER.fullmatch(c) for c in cells)
        )
        or _are_numbered_names(samples[" "])
    )
    return " " if not is_text and space[:2] > best[:2] else delimiter


def _count_numbers(cell: str) -> int:
    if NUMBER_LIST.fullmatch(cell):
        return len(cell.replace(",", " ").split())
    return bool(_NUMBER.fullmatch(cell))


def _are_numbered_names(rows: list[Row]) -> bool:
    """Return whether the lines are names such as 'grade 1', instead of a key and a number."""
    stems = [row[0] for row in rows if len(row) == 2 and row[1].isdecimal()]
    return len(set(stems)) < len(stems) and not any(map(_NUMBER.fullmatch, stems))


def _transpose_rows(rows: list[Row], width: int) -> list[Row]:
    full = [row for row in rows if len(row) == width]
    return [[row[j] for row in full if row[j]] for j in range(width)]


def _is_fraction(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell)) and not _INTEGER_VALUED.fullmatch(cell)


def _is_numeric(column: Row) -> bool:
    sample = column[:15]
    return 2 * sum(bool(_NUMBER.fullmatch(cell)) for cell in sample) > len(sample)


def _is_float_column(column: Row) -> bool:
    return any(map(_is_fraction, column)) and _is_numeric(column)


def _find_header(
    rows: list[Row], starts: list[int], width: int, has_header: bool | None
) -> tuple[Row | None, int]:
    """Return the header, if any, and the index of the first row of data."""
    body = _transpose_rows(rows[len(rows) // 2 :], width)
    numeric = [j for j, column in enumerate(body) if _is_numeric(column)]
    used_count = sum(map(bool, body))

    def pad_row(row: Row) -> Row:
        # R omits the header of the row names, and data rows may end in a delimiter.
        if row[0].startswith("#") and len(row) > width:
            row = row[1:]
        if len(row) == width - 1 and width > 2:
            return ["", *row] if body[-1] else [*row, ""]
        return row[:width] if not any(row[width:]) else row

    def spans_table(row: Row) -> bool:
        return len(row) == width and 2 * sum(map(bool, row)) > used_count - (row[0] == "")

    def has_numbers(row: Row) -> bool:
        return 2 * sum(bool(_NUMBER.fullmatch(row[j])) for j in numeric) >= len(numeric)

    rows = list(map(pad_row, rows))
    # A row with several fractions is data even if it is malformed: the parser will report it.
    is_data = ((spans_table(r) and has_numbers(r)) or sum(map(_is_fraction, r)) > 1 for r in rows)
    first = next((index for index, found in enumerate(is_data) if found), len(rows))
    is_candidate = first < len(rows) and spans_table(rows[first])
    above = [index for index in range(first) if spans_table(rows[index])]
    named = [index for index in above if _has_known_name(rows[index])]
    if is_candidate and has_header is not False and not named and _has_known_name(rows[first]):
        return rows[first], first + 1
    if above:
        # The header is the text row with known names, or else the first of the last paragraph.
        opening = [p for p in above if p == 0 or starts[p] > starts[p - 1] + 1]
        index = (named[:1] or opening or above[:1])[-1]
        header = [rows[index][0].removeprefix("#").strip(), *rows[index][1:]]
        return (None if has_header is False else header), index + 1
    if is_candidate and _is_header(
        rows[first], _transpose_rows(rows[first + 1 :], width), has_header
    ):
        return rows[first], first + 1
    return None, first


def _has_known_name(row: Row) -> bool:
    checks = (is_label_name, is_id_name, is_count_name, is_output_name)
    has_name = any(is_known(cell) for cell in row if len(cell) > 1 for is_known in checks)
    return has_name and not any(map(_is_fraction, row))


def _is_header(row: Row, below: list[Row], has_header: bool | None) -> bool:
    """Decide on a first row that looks like data, such as the 0,1,2 that pandas writes."""
    if has_header is not None:
        return has_header
    if any(map(_is_fraction, row)):
        return False
    pairs = list(zip(row, below, strict=True))
    if any(_is_numeric(column) and not _NUMBER.fullmatch(cell) for cell, column in pairs):
        return True
    if row[0] == "" and below[0]:
        return True
    names = [cell for cell, column in pairs if _is_float_column(column)]
    if len(set(names)) < max(len(names), 2) or not all(map(_INTEGER.fullmatch, names)):
        return False
    numbers = sorted(int(cell) for cell in row if _INTEGER.fullmatch(cell))
    if len(numbers) > 2 and numbers == list(range(numbers[0], numbers[0] + len(numbers))):
        return True
    raise ReadError(
        f"its first row ({', '.join(row[:6])}) could be class names or data. Specify "
        f"{format_option('header')} or header=False (--no-header)."
    )
