import pandas as pd
import pytest

from svckit.files import load_class_names, load_counts

BY_NAME = {"cat": 120, "grey heron": 3}


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.json", "[120, 3]", [120, 3]),
        ("a.json", '{"1": 3, "0": 120}', [120, 3]),
        ("a.json", '\ufeff{"cat": 120, "grey heron": 3}', BY_NAME),
        ("a.json", '[{"id": 1, "name": "cat", "n": 120}, {"id": 2, "name": "x", "n": 3}]', None),
        ("a.txt", "120\n3\n", [120, 3]),
        ("a.txt", "120,3", [120, 3]),
        ("a.txt", "1.200000e+02\n3.000000e+00\n", [120, 3]),
        ("a.txt", "a/1.jpg 0\na/2.jpg 2\nb/1.jpg 0\n", [2, 0, 1]),
        ("a.csv", "cat,120\ngrey heron,3\n", BY_NAME),
        ("a.csv", "cat,grey heron\n120,3\n", BY_NAME),
        ("a.csv", "Counts\n\nCount;Species\n120,0;cat\n3,0;grey heron\n123;Total\n", BY_NAME),
        ("a.csv", ",class,count\n0,cat,120\n1,grey heron,3\n", BY_NAME),
        ("a.csv", "label,count\n7,120\n9,3\n", {7: 120, 9: 3}),
    ],
)
def test_counts(write_file, name, text, expected):
    counts = load_counts(write_file(text, name))
    counts = counts if isinstance(counts, dict) else counts.tolist()
    assert counts == (expected or {"cat": 120, "x": 3})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("class;count\ncat;1.000\ndog;3\n", "decimal or group thousands"),
        ("class,count\ncat,n/a\ndog,3\nfox,4\nowl,5\n", "count 1 is 'n/a'"),
        ("class,count\n,1\n,3\n", "column 'class' is empty"),
        ("class,count\ncat,-1\ndog,3\n", "count 1 is '-1'"),
        ("class,count\ncat,1\ncat,3\n", "'cat' more than once"),
        ("class,train_count,test_count\ncat,1,2\ndog,3,4\n", "--counts-column"),
    ],
)
def test_invalid_counts(write_file, text, message):
    with pytest.raises(ValueError, match=message):
        load_counts(write_file(text))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("names.txt", "\ufefftench, Tinca\r\n\r\nlynx\r\n"),
        ("names.csv", 'name\n"tench, Tinca"\nlynx\n'),
        ("names.csv", "Index;Code;Class name\n2;n07;lynx\n1;n01;tench, Tinca\n"),
        ("names.csv", '"tench, Tinca",lynx\n'),
        ("names.tsv", "0\ttench, Tinca\n1\tlynx\n"),
        ("names.json", '["tench, Tinca", "lynx"]'),
        ("config.json", '{"id2label": {"1": "lynx", "0": "tench, Tinca"}}'),
    ],
)
def test_class_names(write_file, name, text):
    assert load_class_names(write_file(text, name)) == ["tench, Tinca", "lynx"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", '["cat", " "]', "class 1 has an empty name"),
        ("a.csv", "n01,tench\nn07,lynx\n", "could be the names"),
    ],
)
def test_invalid_class_names(write_file, name, text, message):
    with pytest.raises(ValueError, match=message):
        load_class_names(write_file(text, name))


@pytest.mark.parametrize("name", [None, "class_id"])
def test_a_parquet_range_index_keys_the_counts(tmp_path, name):
    index = pd.RangeIndex(1, 4, name=name)
    pd.DataFrame({"count": [9, 5, 2]}, index=index).to_parquet(tmp_path / "counts.parquet")
    assert load_counts(tmp_path / "counts.parquet") == {1: 9, 2: 5, 3: 2}
