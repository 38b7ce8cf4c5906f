"""Write tables as CSV or JSON Lines: atomically, and safe to open in a spreadsheet."""

import io
import json
import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from svckit._utils.atomic import StrPath, atomic_write

#: Appends a batch of rows, given as columns by name.
type TableWriter = Callable[[Mapping[str, Sequence]], None]

_FORMULA = re.compile(r"[\t\r]|\s*[-+=@](?![\d.]+([eE][-+]?\d+)?$)")

encode_json = json.JSONEncoder(ensure_ascii=False, default=str).encode


class JsonColumn(list[str]):
    """A column of values that are already encoded as JSON."""


@contextmanager
def open_table_writer(path: StrPath | None, as_json: bool = False) -> Iterator[TableWriter]:
    """Yield a function that appends rows to `path`, or to standard output if that is None."""
    has_header = False

    def write_csv(columns: Mapping[str, Sequence]) -> None:
        nonlocal has_header
        if not has_header:
            file.write(",".join(map(_format_cell, columns)) + "\n")
            has_header = True
        rows = zip(*map(_format_csv_column, columns.values()), strict=True)
        file.write("".join(f"{','.join(row)}\n" for row in rows))

    def write_json_lines(columns: Mapping[str, Sequence]) -> None:
        keys = (encode_json(name).replace("%", "%%") for name in columns)
        template = "{" + ", ".join(f"{key}: %s" for key in keys) + "}\n"
        rows = zip(*map(_format_json_column, columns.values()), strict=True)
        file.write("".join(template % row for row in rows))

    write = write_json_lines if as_json else write_csv
    if path is None:
        file = sys.stdout
        if isinstance(file, io.TextIOWrapper):
            file.reconfigure(encoding="utf-8")  # the same bytes in every locale
        yield write
        return
    with atomic_write(path) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
        yield write


def _quote(text: str) -> str:
    """Quote as `csv.writer` does, which is several times slower on long cells."""
    if '"' in text or "," in text or "\n" in text or "\r" in text:
        return '"' + text.replace('"', '""') + '"'
    return text


def _format_cell(value: object) -> str:
    """Prefix text such as =1+1 with an apostrophe, so that a spreadsheet does not evaluate it."""
    if isinstance(value, str):
        return _quote(f"'{value}" if _FORMULA.match(value) else value)
    if isinstance(value, list | dict):
        return _quote(encode_json(value))
    return "" if value is None or value != value else _quote(str(value))


def _format_csv_column(values: Sequence) -> Iterable[str]:
    if isinstance(values, JsonColumn):
        return map(_quote, values)
    return map(str if set(map(type, values)) <= {int} else _format_cell, values)


def _format_json_column(values: Sequence) -> Sequence:
    if isinstance(values, JsonColumn) or set(map(type, values)) <= {int}:
        return values
    return [
        "null" if isinstance(v, float) and not math.isfinite(v) else encode_json(v) for v in values
    ]
