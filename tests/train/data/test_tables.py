import gzip

import pandas as pd
import pytest

from svckit_train.data import load_dataset, load_parts

TEXTS, LABELS = ["NA", 'a "b", c;\nd', "007", "é" * 200_000], ["None", "01", "1", "None"]
WRITERS = {
    "a.csv": lambda table, path: table.to_csv(path),
    "excel.csv": lambda table, path: table.rename(columns=str.upper).to_csv(
        path, sep=";", index=False, encoding="utf-8-sig", lineterminator="\r\n"
    ),
    "a.tsv": lambda table, path: table.to_csv(path, sep="\t", index=False),
    "a.csv.gz": lambda table, path: path.write_bytes(gzip.compress(table.to_csv().encode())),
    "a.jsonl": lambda table, path: table.to_json(path, orient="records", lines=True),
    "a.parquet": lambda table, path: table.to_parquet(path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_cells_stay_text_in_every_format(tmp_path, name):
    WRITERS[name](pd.DataFrame({"text": TEXTS, "label": LABELS}), tmp_path / name)
    data = load_dataset(tmp_path / name)
    assert (data.texts, [data.class_names[label] for label in data.labels]) == (TEXTS, LABELS)


def test_parts_share_their_classes_and_other_splits_add_none(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("title,y,fold\na,10,Train\nb,9,cal\nc,2,test\nd,7,unknown_class\n,,\n")
    parts = load_parts(path, text_column="title", label_column="y", split_column="fold")
    assert list(parts) == ["train", "calibration", "test", "unknown_class"]
    assert parts["train"].class_names == parts["test"].class_names == ["2", "9", "10"]


def test_spellings_of_a_label_are_one_class_unless_both_are_listed(tmp_path):
    labels = ["COOK", "cook", "cook", "caf\u00e9", "cafe\u0301", "A", "a"]
    pd.DataFrame({"text": "x", "label": labels}).to_csv(path := tmp_path / "a.csv")
    assert load_dataset(path).class_names == ["A", "a", "caf\u00e9", "cook"]
    data = load_dataset(path, class_names=["cook", "COOK", "Caf\u00e9", "a", "A"])
    assert data.labels.tolist() == [1, 0, 0, 2, 2, 4, 3]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"text,label\na,x\n ,y\n", "Data row 2 .* empty 'text'"),
        (b"text,label\na,x\nb,\n", "Data row 2 .* empty 'label'"),
        (b"text,label\na,x\nb,z\n", "Data row 2 .* 'z'"),
        (b"text,label,split\na,x,train\nb,y,trian\n", "Data row 2 .* Did you mean 'train'"),
        (b"title,label\na,x\n", "no column 'text'.* --text-column|--text-column"),
        (b"text,label,Label\na,x,y\n", "several columns"),
        (b"text,label\na,b,x\nc,y\n", "Cannot read"),
        (b"text,label\n", "no rows"),
        (b"text,label\n\xe9,x\n", "(?i)UTF-8"),
    ],
)
def test_errors_name_the_row_or_the_fix(tmp_path, content, message):
    (tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        load_parts(tmp_path / "a.csv", class_names=["x", "y"])


@pytest.mark.parametrize(("name", "class_count"), [("job_titles", 841), ("food_hazards", 175)])
def test_published_tables(data_dir, name, class_count):
    assert len(load_dataset(data_dir / "text" / f"{name}.csv").class_names) == class_count


def test_a_table_is_read_in_the_given_encoding(tmp_path):
    (path := tmp_path / "excel.csv").write_text("text,label\ncafé,crème\ntea,milk\n", "cp1252")
    data = load_parts(path, encoding="cp1252")["train"]
    assert (data.texts, data.class_names) == (["café", "tea"], ["crème", "milk"])


def test_hugging_face_parquet_supplies_its_class_names(tmp_path):
    datasets = pytest.importorskip("datasets")
    records = datasets.Dataset.from_dict({"text": ["a", "b", "c"], "label": [1, 0, -1]})
    records = records.cast_column("label", datasets.ClassLabel(names=["owl", "elk"]))
    records.select([0, 1]).to_parquet(path := tmp_path / "hub.parquet")
    data = load_parts(path)["train"]
    assert [data.class_names[label] for label in data.labels] == ["elk", "owl"]
    records.to_parquet(path)
    with pytest.raises(ValueError, match=r"Data row 3 .* empty 'label'"):
        load_parts(path)
