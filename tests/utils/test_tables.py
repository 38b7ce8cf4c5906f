import pytest
from hypothesis import given
from hypothesis import strategies as st

from svckit._utils.tables import (
    format_cell,
    format_html_table,
    format_markdown_table,
    format_percent,
    format_text_table,
)

ROWS, HEADER = [("猫", 1200), ("a\nb", float("nan"))], ("name", "rows")


def test_text_table_aligns_wide_characters_and_escapes_control_characters():
    assert format_text_table(ROWS, HEADER).splitlines()[2:] == ["猫       1,200", "a\\nb         -"]


def test_markdown_and_html_tables():
    assert format_markdown_table(ROWS, HEADER).splitlines()[1] == "|:-------|-------:|"
    assert "<b>" not in format_html_table([("<b>", 1)], ("<b>", "rows"))


def test_cells_have_about_four_digits():
    values = (0.12345, 12.345, 1234.56, 0.99996, 1.0)
    assert list(map(format_cell, values)) == ["0.123", "12.35", "1,234.6", "0.99996", "1.000"]


@pytest.mark.parametrize(("fraction", "expected"), [(0.9986, "99.9%"), (1, "100%"), (0, "0%")])
def test_percent_examples(fraction, expected):
    assert format_percent(fraction, 0) == expected


@given(st.floats(1e-9, 1 - 1e-9), st.integers(0, 2))
def test_percent_never_rounds_to_0_or_100(fraction, decimals):
    for value in (fraction, fraction**0.001):
        if value < 1 - 1e-10:
            assert 0 < float(format_percent(value, decimals)[:-1]) < 100
