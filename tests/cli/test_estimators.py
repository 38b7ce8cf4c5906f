"""The command-line forms of the selective, hierarchical and wrapped estimators."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from svckit import HierarchicalPredictor, SelectivePredictor, SetPredictor
from svckit.files import save_logits

RNG = np.random.default_rng(0)
NAMES = np.array(["cat", "lynx", "dog", "wolf"])
PARENTS = {"cat": "feline", "lynx": "feline", "dog": "canine", "wolf": "canine"}
Y = RNG.integers(4, size=600)
LOGITS = RNG.normal(size=(600, 4)) + 2 * np.eye(4)[Y]


@pytest.fixture(autouse=True)
def write_inputs(run_command):
    save_logits("a.npz", LOGITS, Y, class_names=NAMES)


def read_column(path, name):
    return [json.loads(line)[name] for line in Path(path).read_text().splitlines()]


def test_precision(run_command):
    expected = SelectivePredictor(0.85, 0.8, classes=NAMES).fit(LOGITS, Y)
    run_command("fit a.npz --precision 0.85 --confidence 0.8 -o p.npz")
    for output in ("s.jsonl", "s.csv", "s.npz"):
        run_command(f"predict p.npz a.npz -o {output}")
    assert read_column("s.jsonl", "label") == expected.predict_labels(LOGITS)
    assert_array_equal(pd.read_csv("s.csv")["label"].isna(), expected.predict(LOGITS) < 0)
    assert_array_equal(np.load("s.npz")["sizes"], expected.predict(LOGITS) >= 0)
    assert 0 < run_command("evaluate a.npz --precision 0.85 --json")["answer_rate"] < 1
    assert "--precision" in run_command("predict p.npz a.npz --alpha 0.2", exit_code=1)
    assert run_command("evaluate a.npz --precision 0.9999 --json")["precision"] is None
    assert "out of reach" in run_command.stderr


def test_hierarchy(run_command):
    Path("tree.json").write_text(json.dumps(PARENTS))
    pd.Series(PARENTS, name="family").to_csv("tree.csv", index_label="label")
    expected = HierarchicalPredictor(PARENTS, 1, classes=NAMES).fit(LOGITS, Y)
    for path in ("tree.json", "tree.csv"):
        run_command(f"fit a.npz --hierarchy {path} --max-nodes 1 -o p.npz")
        run_command("predict p.npz a.npz -o s.jsonl")
        assert read_column("s.jsonl", "labels") == expected.predict_labels(LOGITS)
    assert run_command("evaluate a.npz --hierarchy tree.csv --json")["coverage"] > 0.83
    Path("tree.json").write_text('{"cat": "feline"}')
    assert "lacks 3" in run_command("evaluate a.npz --hierarchy tree.json", exit_code=1)


def write_features():
    table = pd.DataFrame(LOGITS).add_prefix("x").mask(RNG.random(LOGITS.shape) < 0.02)
    table = table.assign(id=np.arange(600) + 7, site=np.where(Y < 2, "a", "12"), label=NAMES[Y])
    table.to_csv("train.csv", index=False)
    new_rows = table[table["site"] == "12"]  # its only category looks like a number
    new_rows.drop(columns="label").iloc[:, ::-1].to_csv("new.csv", index=False)
    return new_rows


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "tree_type"),
    [
        ("--estimator logistic", None),
        ("--estimator logistic --cv 3", None),
        ("--estimator random_forest", "sklearn.tree._tree.Tree"),
        (
            "--estimator gradient_boosting",
            "sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor",
        ),
    ],
)
def test_raw_features(run_command, flags, tree_type):
    new_rows = write_features()
    assert "5 features" in run_command(f"fit train.csv {flags} --method lac -o p.npz")
    line = "predict p.npz new.csv --keep-columns site -o s.jsonl"
    if tree_type is not None:
        assert tree_type in run_command(line, exit_code=1)
        line += f" --trusted {tree_type}"
    run_command(line)
    assert read_column("s.jsonl", "id") == new_rows["id"].tolist()
    assert set(read_column("s.jsonl", "site")) == {"12"}
    sets = read_column("s.jsonl", "labels")
    assert np.mean([y in labels for y, labels in zip(new_rows["label"], sets, strict=True)]) > 0.8
    assert np.mean(list(map(len, sets))) < 1.5


def test_raw_feature_errors(run_command):
    write_features()
    run_command("fit train.csv --estimator logistic --method lac -o p.npz")
    pd.read_csv("new.csv").drop(columns="x1").to_csv("b.csv", index=False)
    for line, message in [
        ("predict p.npz b.csv", "lacks the features 'x1'"),
        ("evaluate new.csv --estimator logistic", "--label-column"),
        ("evaluate train.csv --estimator embedding", "cannot read the text in 'site'"),
        ("evaluate train.csv --cv 3", "--cv needs --estimator"),
    ]:
        assert message in run_command(line, exit_code=1)


@pytest.mark.slow
def test_embeddings_and_free_text(run_command):
    np.savez("b.npz", embeddings=LOGITS, labels=Y)
    pd.DataFrame({"embedding": list(LOGITS), "label": Y}).to_parquet("b.parquet")
    texts = [
        f"{name} near sites {a} {b}"
        for name, a, b in zip(NAMES[Y], *RNG.integers(10, 50, (2, 600)), strict=True)
    ]
    pd.DataFrame({"text": texts, "label": Y}).to_csv("b.csv", index=False)
    for path, name in (("b.npz", "embedding"), ("b.parquet", "embedding"), ("b.csv", "logistic")):
        result = run_command(f"evaluate {path} --estimator {name} --method lac --json")
        assert result["coverage"] > 0.8
        assert result["mean_size"] < 2
        run_command(f"fit {path} --estimator {name} --method lac -o p.npz")
        assert len(run_command(f"predict p.npz {path}").splitlines()) == 601


@pytest.mark.slow
def test_report_passes_every_section_and_reproduces_its_command(run_command):
    Path("tree.json").write_text(json.dumps(PARENTS))
    save_logits("later.npz", LOGITS[::-1] / 3)
    alpha = "--alpha cat=0.1,lynx=0.2,dog=0.2,wolf=0.2"
    flags = f"{alpha} --precision 0.8 --hierarchy tree.json --max-nodes 2 --stream later.npz"
    run_command(f"report a.npz {flags} --save p.npz")
    assert f"svckit report a.npz {flags}" in Path("report.html").read_text(encoding="utf-8")
    assert SetPredictor.load("p.npz").alpha_.tolist() == [0.1, 0.2, 0.2, 0.2]
