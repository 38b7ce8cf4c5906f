import csv
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from svckit import SetPredictor
from svckit.files import LogitsData, read_table, write_sets

TEXT = st.text(st.sampled_from('ab ,"\n\r%{é'), min_size=1).map("x{}".format)


@given(names=st.lists(TEXT, min_size=2, max_size=2, unique=True), note=TEXT, column=TEXT)
def test_any_text_round_trips_through_csv_and_json_lines(tmp_path_factory, names, note, column):
    directory, logits = tmp_path_factory.mktemp("sets"), np.array([[1.0, -1.0], [-2.0, 2.0]])
    predictor = SetPredictor("top_k", size=2, classes=names).fit(logits)
    data = LogitsData(logits, kept_columns={column: np.array([note, note], dtype=object)})
    assert write_sets(directory / "a.csv", predictor, data) == 2
    write_sets(directory / "a.jsonl", predictor, [data.take([0]), data.take([1])])
    with (directory / "a.csv").open(encoding="utf-8", newline="") as file:
        rows = [(int(r["row"]), r[column], json.loads(r["labels"])) for r in csv.DictReader(file)]
    with (directory / "a.jsonl").open(encoding="utf-8") as file:
        lines = [(r["row"], r[column], r["labels"]) for r in map(json.loads, file)]
    assert rows == lines == [(0, note, names), (1, note, names[::-1])]


def test_read_table_parses_numbers_and_keeps_codes(write_file):
    table = read_table(write_file("zip;count;rate;name\n007;1;0,5;a\n120;2;1,5;\n"))
    assert table.iloc[0].tolist() == ["007", 1, 0.5, "a"]
    assert table["name"].isna().tolist() == [False, True]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('text\na, b; c\nNA\n"x\ny"\n', {"text": ["a, b; c", "NA", "x\ny"]}),
        ("text;label\n1.50;007\n;null\n", {"text": ["1.50", ""], "label": ["007", "null"]}),
        ('text\na\n""\nb\n\n', {"text": ["a", "", "b"]}),
        ('text\n"a\nb\n"c" d\n', {"text": ['"a', "b", '"c" d']}),
        ('x\ty\n"a\t1\nb\t2\nc "d" e\t3\n', {"x": ['"a', "b", 'c "d" e'], "y": ["1", "2", "3"]}),
        ('x\ty\n"a\n""b"""\t1\n', {"x": ['a\n"b"'], "y": ["1"]}),
    ],
)
def test_read_table_as_text(write_file, text, expected):
    assert read_table(write_file(text), as_text=True).to_dict("list") == expected


def test_read_table_rejects_a_stray_quote_that_would_merge_rows(write_file):
    with pytest.raises(ValueError, match="line 3 opens a quote"):
        read_table(write_file('text,label\nok,a\n"open,a\nmid,b\nsay "hi" now,a\n'), as_text=True)


def test_read_table_keeps_unquoted_cells_in_another_encoding(tmp_path):
    (path := tmp_path / "a.tsv").write_text('x\ty\n"é\t1\n"b" c\t2\n', "cp1252")
    assert read_table(path, as_text=True, encoding="cp1252")["x"].tolist() == ['"é', '"b" c']
