import gzip
import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

from svckit.files import _tables, _text, load_logits, read_table, stream_logits

RNG = np.random.default_rng(0)
NAMES = ["cat", "Müller's dog", "鷺, grey"]
LOGITS = RNG.normal(size=(60, 3))
Y = np.arange(60) % 3


def make_frame(values=LOGITS, names=NAMES):
    return pd.DataFrame(values, columns=names)


@given(
    separators=st.sampled_from([",.", ";,", ";.", "\t.", "\t,", "|.", ",,"]),
    bom=st.sampled_from(["", "\ufeff"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    title=st.sampled_from(["", "Model 3", "Scores, run 3\n", "sep=;", "Scores{0}{0}{0}"]),
    blank=st.sampled_from([None, "", " ", "{0}{0}{0}"]),
    label=st.sampled_from(["label", "LABEL", "True Class", "y_true", "Target"]),
    label_index=st.integers(0, 3),
    index=st.sampled_from([None, "", "id", "Image ID"]),
    gzipped=st.booleans(),
)
def test_a_table_reads_the_same_however_it_was_saved(
    tmp_path_factory, separators, bom, newline, title, blank, label, label_index, index, gzipped
):
    table = make_frame()
    table.insert(label_index, label, np.array(NAMES)[Y])
    text = table.to_csv(
        sep=separators[0], decimal=separators[1], index=index is not None, index_label=index
    )
    lines = text.splitlines()
    if blank is not None:
        for line_index in (len(lines), 9, 1):
            lines.insert(line_index, blank.format(separators[0]))
    text = bom + "\n".join([title.format(separators[0])] * bool(title) + lines)
    content = text.replace("\n", newline).encode()
    path = tmp_path_factory.mktemp("csv") / ("a.csv.gz" if gzipped else "a.csv")
    path.write_bytes(gzip.compress(content) if gzipped else content)
    data = load_logits(path)
    assert_array_equal(data.logits, LOGITS)
    assert data.class_names.tolist() == NAMES
    assert_array_equal(data.labels, np.array(NAMES)[Y])
    assert (data.ids is None) == (index is None)


@pytest.mark.parametrize("values", [LOGITS, softmax(LOGITS, axis=1)])
@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize("label_index", [None, 0, 3])
def test_unnamed_columns(write_file, values, header, index, label_index):
    table = pd.DataFrame(values)
    if label_index is not None:
        table.insert(label_index, "label", Y)
    data = load_logits(write_file(table.to_csv(header=header, index=index)))
    assert_array_equal(data.logits, values)
    assert_array_equal(data.labels, None if label_index is None else Y)


@pytest.mark.parametrize(
    "options", [{}, {"fmt": "%12.8f"}, {"header": "a b c"}, {"header": "a,b,c", "delimiter": ","}]
)
def test_numpy_text(tmp_path, options):
    np.savetxt(tmp_path / "a.txt", LOGITS, **options)
    data = load_logits(tmp_path / "a.txt")
    assert_allclose(data.logits, LOGITS, atol=1e-8)
    assert_array_equal(data.class_names, ["a", "b", "c"] if "header" in options else None)


def test_r_row_names_and_ids_stay_text(write_file):
    data = load_logits(write_file('"a" "b"\n"007" 0.25 0.75\n"008" 0.5 0.5\n'))
    assert (data.ids.tolist(), data.class_names.tolist()) == (["007", "008"], ["a", "b"])


def test_classes_may_have_the_names_of_other_roles(write_file):
    data = load_logits(write_file(make_frame(names=["id", "y", "target"]).assign(label="y")))
    assert data.class_names.tolist() == ["id", "y", "target"]


@pytest.mark.parametrize(("stem", "first"), [("logit_", 0), ("", 0), ("class_", "class_0")])
def test_numbered_columns_are_put_in_order(write_file, stem, first):
    values = RNG.normal(size=(5, 12))
    table = (
        make_frame(values, [f"{stem}{j}" for j in range(12)]).sort_index(axis=1).assign(label=10)
    )
    data = load_logits(write_file(table))
    assert_array_equal(data.logits, values)
    assert data.class_names[0] == first


def test_probabilities_keep_a_class_that_is_never_predicted(write_file):
    table = make_frame(softmax(LOGITS, axis=1)).assign(lynx=0, rater=Y + 1, label="cat")
    assert load_logits(write_file(table)).class_names.tolist() == [*NAMES, "lynx"]


@pytest.mark.parametrize("delimiter", [",", " "])
@pytest.mark.parametrize("noisy_rows", [0, 4000])
def test_gzipped_text_is_limited_by_its_unpacked_size(tmp_path, delimiter, noisy_rows):
    # The noisy start, which compresses badly, hides the size of the rest.
    start = "".join(f"{a},{b}\n" for a, b in np.random.default_rng(0).random((noisy_rows, 2)))
    path = tmp_path / "a.csv.gz"
    text = (start + "0.25,0.75\n" * 200_000).replace(",", delimiter)
    path.write_bytes(gzip.compress(text.encode()))
    assert path.stat().st_size < 2**17
    for read in (load_logits, stream_logits):
        with pytest.raises(ValueError, match=r"above the limit.*--max-gib"):
            list(read(path, max_gib=2**-10))
    assert len(load_logits(path).logits) == noisy_rows + 200_000


def test_numbered_names_are_not_split_at_their_space(write_file):
    labels = [f"grade {y}" for y in Y]
    second = write_file(pd.DataFrame({"label": labels}), "y.csv")
    logits = write_file(make_frame(names=labels[:3]))
    assert load_logits(logits, second).labels.tolist() == labels


def test_ids_are_not_read_as_labels(write_file):
    with pytest.raises(ValueError, match="only its column 'id' has values"):
        load_logits(write_file(make_frame()[:3]), write_file("id,label\n0,\n1,\n2,\n", "y.csv"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n0.5,1.5\n0.5,oops\n1.5,2.5\n", "row 3 has 'oops' in column 'b'"),
        ("a,b\n0.5,\n0.5,1.5\n1.5,2.5\n", "'b' has no value in data row 1"),
        ("a,b,c\n0.5,1.5,2.5\n0.5,1.5,2.5\n0.5", r"row 4 \(0.5\) has 1 cells"),
        ("a,b,c\n0.5,1.5,12.5%\n0.5,1.5,2.5%\n", "'c' has '12.5%' in data row 1"),
        ("a,a\n0.5,1.5\n", "more than one column is named 'a'"),
        ("a,b,label,target\n0.5,1.5,0,1\n", "could be the labels.*--label-column"),
        ("0,1\n0.25,0.75\n0.5,0.5\n", "class names or data.*--no-header"),
        ("a,b,label\n", "no rows"),
    ],
)
def test_errors_name_the_row_and_column(write_file, text, message):
    with pytest.raises(ValueError, match=message):
        load_logits(write_file(text))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encodings_take_an_option(tmp_path, encoding):
    (tmp_path / "a.csv").write_text("é;ü\n0,5;1,5\n", encoding=encoding)
    with pytest.raises(ValueError, match="--encoding"):
        load_logits(tmp_path / "a.csv")
    data = load_logits(tmp_path / "a.csv", encoding=encoding)
    assert (data.class_names.tolist(), data.logits.tolist()) == (["é", "ü"], [[0.5, 1.5]])


def test_a_second_file_of_labels_is_joined_by_id(write_file):
    ids = [f"img{i}" for i in range(60)]
    labels = pd.DataFrame({"id": ids, "label": Y}).sample(frac=1, random_state=0)
    logits = write_file(make_frame().assign(id=ids))
    assert_array_equal(load_logits(logits, write_file(labels, "y.csv")).labels, Y)
    with pytest.raises(ValueError, match="ids differ"):
        load_logits(logits, write_file(labels.assign(id=range(60)), "y.csv"))


def test_parquet_with_columns_or_lists(tmp_path):
    values = LOGITS.astype(np.float32)
    wide = make_frame(values).assign(Label=pd.Categorical(np.array(NAMES)[Y]))
    wide.set_index(np.arange(60)[::-1] ** 2).to_parquet(tmp_path / "wide.parquet")
    lists = pd.DataFrame({"embedding": list(-values), "logits": list(values), "label": Y})
    lists.to_parquet(tmp_path / "lists.parquet")
    for name, labels in (("wide", np.array(NAMES)[Y]), ("lists", Y)):
        data = load_logits(tmp_path / f"{name}.parquet")
        assert_array_equal(data.logits, values, strict=True)
        assert_array_equal(data.labels, labels)
    with pytest.raises(ValueError, match="above the limit"):
        load_logits(tmp_path / "wide.parquet", max_gib=1e-7)


def test_streaming_gives_the_rows_of_loading(write_file, monkeypatch):
    monkeypatch.setattr(_text, "_BLOCK_BYTES", 1000)
    batches = list(stream_logits(write_file(make_frame().assign(id=range(60), label=None))))
    assert len(batches) > 2
    assert_array_equal(np.concatenate([batch.logits for batch in batches]), LOGITS)
    assert_array_equal(np.concatenate([batch.ids for batch in batches]).astype(int), range(60))


@pytest.mark.parametrize(
    "text",
    [
        'cat, dog, label\n0.2, 0.8, "dog"\n0.6, 0.4, "cat"\n',
        'cat, dog, note, label\n0.2, 0.8, "a, b", "dog"\n0.6, 0.4, "", cat\n',
        "CAT,DOG,label\n0.2,0.8,dog\n0.6,0.4,cat\n",
        "cat,dog,label\n0.2,0.8,DOG\n0.6,0.4,cat\n",
        f"text,cat,dog,label\n{'word ' * 40_000},0.2,0.8,dog\nb,0.6,0.4,cat\n",
        "text,cat,dog,label\n1 2 3 4 5 6 7,0.2,0.8,dog\n7 6 5 4 3 2 1,0.6,0.4,cat\n",
        'text,cat,dog,label\n"a;1;2;3\n\n4,5",0.2,0.8,dog\n"b\t""c""",0.6,0.4,cat\n',
        "note\tcat\tdog\tlabel\n1,2,3,4,x\t0.2\t0.8\tdog\nx\t0.6\t0.4\tcat\n",
    ],
    ids=range(8),
)
def test_quoting_letter_case_and_free_text(write_file, text):
    data = load_logits(write_file(text))
    assert data.logits.tolist() == [[0.2, 0.8], [0.6, 0.4]]
    assert data.labels.tolist() == data.class_names.tolist()[::-1]


def test_a_late_blank_row_does_not_repeat_streamed_rows(write_file, monkeypatch):
    monkeypatch.setattr(_text, "_BLOCK_BYTES", 1000)
    lines = make_frame().to_csv(index=False).splitlines()
    path = write_file("\n".join([*lines[:50], " ", *lines[50:]]))
    assert_array_equal(np.concatenate([batch.logits for batch in stream_logits(path)]), LOGITS)


def test_parquet_column_types(tmp_path):
    ids = [uuid.UUID(int=index) for index in range(60)]
    labels = pa.array(np.array(NAMES)[Y].tolist(), pa.string_view())
    common = {"id": pa.array([id_.bytes for id_ in ids], pa.uuid()), "label": labels}
    common |= {"image": [{"bytes": b"\xff", "path": "a.png"}] * 60, "raw": [b"\xff"] * 60}
    values = LOGITS.astype(np.float16)
    dtypes = (np.float16, np.float32, np.float64)
    mixed = {name: values[:, j].astype(dtypes[j]) for j, name in enumerate(NAMES)}
    tensor = {"logits": pa.FixedShapeTensorArray.from_numpy_ndarray(values.astype(np.float32))}
    for scores in (mixed, tensor):
        pyarrow.parquet.write_table(pa.table(common | scores), tmp_path / "a.parquet")
        data = load_logits(tmp_path / "a.parquet")
        assert_array_equal(data.logits, values)
        assert_array_equal(data.labels, np.array(NAMES)[Y])
        assert data.ids.tolist() == list(map(str, ids))


@pytest.mark.parametrize("name", ["id", "customer", None])
def test_a_parquet_range_index_is_the_row_id(tmp_path, write_file, name):
    index = pd.RangeIndex(100, 160, name=name)
    make_frame().set_index(index).to_parquet(tmp_path / "a.parquet")
    labels = pd.DataFrame({"label": Y}, index=index).sample(frac=1, random_state=0)
    labels.to_parquet(tmp_path / "y.parquet")
    for path in (write_file(labels.to_csv()), tmp_path / "y.parquet"):
        assert_array_equal(load_logits(tmp_path / "a.parquet", path).labels, Y)
    assert_array_equal(next(stream_logits(tmp_path / "a.parquet")).ids, index)


def test_a_row_number_is_not_joined_with_a_shuffled_index(write_file):
    logits = write_file(make_frame(np.tile(LOGITS + 9 * np.eye(3)[Y], (5, 1))).to_csv())
    index = np.random.default_rng(0).permutation(300)
    labels = pd.DataFrame({"label": np.tile(Y, 5)}, index=index)
    with pytest.raises(ValueError, match="by position, but not by index"):
        load_logits(logits, write_file(labels.to_csv(), "y.csv"))
    subset = write_file(labels.set_index(7 * index).to_csv(), "y.csv")
    assert_array_equal(load_logits(logits, subset).labels, labels["label"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"logits": [0.5, 1.5]}\n{"logits": [0.5, \n', "line 2 is not valid JSON"),
        ('{"logits": [0.5, 1.5]}\n{"logits": "none"}\n', "same fields and types"),
        ('{"logits": [0.5, 1.5]}\n{"logits": [0.5]}\n', "differ in length"),
        ('{"logits": [0.5, 1.5]}\n{"id": 3}\n', "'logits' has no value in data row 2"),
        ("\n\n", "no rows"),
    ],
)
def test_invalid_json_lines(write_file, text, message):
    for read in (load_logits, lambda path: list(stream_logits(path))):
        with pytest.raises(ValueError, match=message):
            read(write_file(text, "a.jsonl"))


def test_a_wide_parquet_file_streams_by_column_groups(tmp_path, monkeypatch):
    for name in ("_PARQUET_COLUMN_COUNT", "_PARQUET_BUFFER_BYTES", "BATCH_SIZE"):
        monkeypatch.setattr(_tables, name, 2)
    values = np.tile(LOGITS, (20, 1))
    table = make_frame(values).assign(label=pd.Categorical(np.tile(Y, 20)), note=[[1]] * 1200)
    table.rename_axis("id").to_parquet(tmp_path / "a.parquet", row_group_size=500)
    batches = list(stream_logits(tmp_path / "a.parquet"))
    assert [len(batch.logits) for batch in batches] == [200, 200, 100, 200, 200, 100, 200]
    assert_array_equal(np.concatenate([batch.logits for batch in batches]), values)
    assert_array_equal(np.concatenate([batch.ids for batch in batches]), range(1200))


def test_numbers_in_one_text_value_do_not_make_spaces_the_delimiter(write_file):
    labels = ["1 2 3 4", *NAMES[:2] * 3]
    label_file = write_file(pd.DataFrame({"id": list("abcdefg"), "label": labels}), "y.csv")
    assert load_logits(write_file(make_frame()[:7]), label_file).labels.tolist() == labels


def test_text_that_ends_in_a_number_is_not_a_decimal_comma(write_file):
    table = read_table(write_file("text,label\n" + "near sites 12 34,3\n" * 9))
    assert table.iloc[0].tolist() == ["near sites 12 34", 3]


def test_training_rows_must_be_excluded(write_file):
    split = np.repeat(["train", "calibration", "test"], 20)
    path = write_file(make_frame().assign(split=split, label=Y))
    with pytest.raises(ValueError, match=r"not trained on.*--split"):
        load_logits(path)
    assert_array_equal(load_logits(path, split=["calibration", "test"]).logits, LOGITS[20:])
    assert_array_equal(next(stream_logits(path, split="test")).logits, LOGITS[40:])
    assert len(next(stream_logits(path)).logits) == 60
    with pytest.raises(ValueError, match="no rows in the splits 'val'"):
        load_logits(path, split="val")
