"""Format numbers and small tables. `tabulate` does the layout, so that pandas is not imported."""

__lazy_modules__ = ["tabulate"]

import math
from collections.abc import Iterable, Sequence
from numbers import Integral, Real

from tabulate import tabulate

type TableRows = Iterable[Sequence[object]]

_MAX_DECIMALS = 12


def format_cell(value: object) -> str:
    """Format a number to about four digits, and any other value as one line of text."""
    if value is None:
        return "-"
    if isinstance(value, Integral) and not isinstance(value, bool):
        return f"{int(value):,}"
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value)
        decimals = 3 if abs(number) < 10 else 2 if abs(number) < 100 else 1
        return "-" if math.isnan(number) else f"{number:,.{_count_decimals(number, decimals)}f}"
    # Escape control characters, which would break the row or reach the terminal.
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(value))


def format_percent(fraction: float, decimals: int = 1) -> str:
    """Format a fraction as a percentage that is 0% or 100% only if `fraction` is 0 or 1."""
    return f"{fraction:.{_count_decimals(fraction, decimals + 2) - 2}%}"


def format_text_table(rows: TableRows, header: Sequence[str] = (), align: str = "<") -> str:
    """Format `rows` as aligned text.

    `align` has ``<`` or ``>`` for each leading column. The other columns are right-aligned.
    """
    return _format_table(rows, header, align, "simple" if header else "plain")


def format_html_table(rows: TableRows, header: Sequence[str] = (), align: str = "<") -> str:
    """Format `rows` as an HTML table, with every cell escaped."""
    return _format_table(rows, header, align, "html")


def format_markdown_table(rows: TableRows, header: Sequence[str], align: str = "<") -> str:
    """Format `rows` as a Markdown table."""
    return _format_table(rows, header, align, "pipe")


def _format_table(rows: TableRows, header: Sequence[str], align: str, table_format: str) -> str:
    cells = [[format_cell(value) for value in row] for row in rows]
    table = tabulate(
        cells,
        [format_cell(name) for name in header],
        table_format,
        disable_numparse=True,
        colglobalalign="right",
        colalign=["left" if side == "<" else "right" for side in align] if cells else None,
    )
    return f"{table}"


def _count_decimals(number: float, decimals: int) -> int:
    """Increase `decimals` until a number strictly between 0 and 1 rounds to neither."""
    while 0 < number < 1 and round(number, decimals) in (0, 1) and decimals < _MAX_DECIMALS:
        decimals += 1
    return decimals
