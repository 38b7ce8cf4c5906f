import csv
import json
import os
import signal
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import svckit
from svckit.calibration import Macro
from svckit.cli import evaluate
from svckit.files import _load, save_logits

NAMES = np.array(["cat", "=1+1", "Müller, 鷺", "<b>"])
COUNTS = [500, 120, 40, 5]
RNG = np.random.default_rng(0)
Y = RNG.choice(4, 600, p=[0.55, 0.25, 0.12, 0.08])
LOGITS = RNG.normal(size=(600, 4)) + 1.5 * np.eye(4)[Y]
IDS = ["=A1", "007", *(f"img{i}" for i in range(598))]


@pytest.fixture(autouse=True)
def write_inputs(run_command):
    save_logits("a.npz", LOGITS, Y, class_names=NAMES, train_counts=COUNTS)
    table = pd.DataFrame(LOGITS, columns=NAMES).assign(Label=NAMES[Y], image_id=IDS)
    table.to_csv("a.csv", index=False)
    table.drop(columns="Label").iloc[:, ::-1].to_csv("new.csv", index=False)


def fit_reference(**options):
    return svckit.SetPredictor(classes=NAMES, train_counts=COUNTS, **options).fit(LOGITS, Y)


def test_evaluate_matches_the_library(run_command):
    save_logits("test.npz", LOGITS[::2, ::-1] + 0.1, 3 - Y[::2], class_names=NAMES[::-1])
    result = run_command("evaluate a.npz --test test.npz --method aps --alpha 0.2 --seed 3 --json")
    predictor = fit_reference(method="aps", alpha=0.2, random_state=3)
    expected = predictor.evaluate(LOGITS[::2] + 0.1, Y[::2]).to_dict()
    assert {key: result[key] for key in expected} == expected


def test_every_format_gives_the_same_report(run_command, tmp_path):
    np.save("z.npy", LOGITS)
    np.save("y.npy", Y)
    (tmp_path / "names.txt").write_text("\n".join(NAMES), encoding="utf-8")
    pd.Series(COUNTS, NAMES)[::-1].to_csv("counts.csv")
    expected = run_command("evaluate a.npz --coverage macro --json")
    assert expected["n_rows"] == expected["n_calibration_rows"] + expected["n_tuning_rows"] == 300
    for files in ("a.csv", "z.npy --labels y.npy --class-names names.txt"):
        assert (
            run_command(f"evaluate {files} --counts counts.csv --coverage macro --json") == expected
        )
    assert run_command("evaluate a.npz --coverage macro --seed 1 --json") != expected


def test_fit_uses_the_logit_prior_of_the_file(run_command):
    save_logits("flat.npz", LOGITS, Y, class_names=NAMES, train_counts=COUNTS, logit_prior=[1] * 4)
    run_command("fit flat.npz --method pas -o p.npz")
    sets = svckit.SetPredictor.load("p.npz").predict(LOGITS)
    assert_array_equal(sets, fit_reference(method="pas", logit_prior=[1] * 4).predict(LOGITS))
    assert (sets != fit_reference(method="pas").predict(LOGITS)).any()


def test_readable_output_and_the_per_class_table(run_command):
    out = run_command("evaluate a.npz --method raps --adjust temperature --per-class classes.csv")
    assert "600 rows, 4 classes ('cat', '=1+1'" in out
    assert "macro coverage" in out
    assert pd.read_csv("classes.csv")["class"].tolist() == ["cat", "'=1+1", *NAMES[2:]]


def test_predict_matches_columns_by_name_and_keeps_ids(run_command, tmp_path):
    run_command("fit a.npz --method aps -o p.npz")
    expected = fit_reference(method="aps").predict_labels(LOGITS, alpha=0.05)
    for output in ("s.csv", "s.jsonl", "s.npz"):
        run_command(f"predict p.npz new.csv --alpha 0.05 -o {output}")
    text = (tmp_path / "s.csv").read_text(encoding="utf-8")
    assert run_command("predict p.npz new.csv --alpha 0.05") == text
    rows = list(csv.DictReader(text.splitlines()))
    assert [json.loads(row["labels"]) for row in rows] == expected
    assert [row["image_id"] for row in rows] == ["'=A1", *IDS[1:]]
    with (tmp_path / "s.jsonl").open(encoding="utf-8") as file:
        lines = [json.loads(line) for line in file]
    assert [(line["image_id"], line["labels"]) for line in lines] == list(
        zip(IDS, expected, strict=True)
    )
    with np.load("s.npz") as arrays:
        assert arrays["ids"].tolist() == IDS
        assert [set(arrays["class_names"][row]) for row in arrays["sets"]] == list(
            map(set, expected)
        )


def test_batch_size_affects_neither_sets_nor_row_indices(run_command, tmp_path, monkeypatch):
    run_command("fit a.npz --method aps -o p.npz")
    complete = run_command("predict p.npz a.npz")
    monkeypatch.setattr(_load, "BATCH_SIZE", 4 * 37)
    assert run_command("predict p.npz a.npz") == complete

    np.save("bad.npy", np.where(np.arange(600)[:, None] == 501, np.nan, LOGITS))
    (tmp_path / "s.csv").write_text("old")
    before = set(tmp_path.iterdir())
    assert "Row 501 " in run_command("predict p.npz bad.npy -o s.csv", exit_code=1)
    assert (tmp_path / "s.csv").read_text() == "old"
    assert set(tmp_path.iterdir()) == before


def test_a_size_needs_no_labels(run_command):
    run_command("fit new.csv --method avg_k --size 2 -o p.npz")
    run_command("predict p.npz a.csv -o s.npz")
    assert np.load("s.npz")["sizes"].mean() == pytest.approx(2, abs=0.02)


def test_a_binary_models_single_column(run_command):
    np.savez("b.npz", logits=LOGITS[:, 1] - LOGITS[:, 0], labels=Y == 1)
    run_command("fit b.npz -o p.npz")
    assert len(run_command("predict p.npz b.npz").splitlines()) == 601


def test_a_warning_is_one_line(run_command):
    save_logits("few.npz", LOGITS[:6], Y[:6])
    assert run_command("evaluate few.npz --method lac --json")["mean_size"] == 4
    assert run_command.stderr.startswith("svckit: warning: ")
    assert run_command.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("evaluate missing.npz", "no such file"),
        ("evaluate new.csv", "has no labels. Name their column with --label-column"),
        ("evaluate a.csv --label-column truth", "no column 'truth'"),
        ("evaluate a.npz --method rapz", "Did you mean 'raps'?"),
        ("evaluate a.npz --alpha 90", "between 0 and 1"),
        ("evaluate a.npz --test a.npz", "the calibration file"),
        ("evaluate a.npz --max-gib 1e-9", "raise the limit with max_gib= (--max-gib)."),
        ("evaluate a.npz --encoding klingon", "Unknown encoding"),
        ("evaluate a.npz --max-gib nan", "(--max-gib) must be above 0"),
        ("evaluate a.npz --method avg_k", "(See --size.)"),
        ("evaluate nan.npz", "nan.npz: Row 501 "),
        ("evaluate a.npz --alpha cat=0.1", "one error rate for each of the 4 classes"),
        ("evaluate a.npz --no-marginal", "needs --coverage macro"),
        ("evaluate a.npz --max-nodes 2", "--max-nodes needs --hierarchy"),
        ("evaluate a.npz --precision 0.9 --method aps", "--method cannot be combined with"),
        ("predict p.npz a.csv --explain -o s.npz", ".csv or .jsonl"),
        ("predict p.npz a.csv --keep-columns note", "no column 'note'"),
        ("fit a.npz -o a.npz", "one of the inputs"),
        ("fit a.npz -o nowhere/p.npz", "directory does not exist"),
        ("predict a.npz a.csv", "predictor"),
        ("predict p.npz a.csv -o s.xlsx", ".csv, .jsonl or .npz"),
        ("predict p.npz a.csv --ignore-columns cat", "missing: 'cat'"),
    ],
)
def test_an_error_is_one_line(run_command, line, message):
    save_logits("nan.npz", np.where(np.arange(600)[:, None] == 501, np.nan, LOGITS), Y)
    run_command("fit a.npz --method lac -o p.npz")
    error = run_command(line, exit_code=1)
    assert error.startswith("svckit: error: ")
    assert message in error
    assert error.count("\n") == 1


def test_the_demo_shows_macro_coverage_improving_rare_classes(run_command):
    result = run_command("demo --save digits.npz --json")
    marginal, macro = result["marginal"], result["macro"]
    assert marginal["coverage"] == pytest.approx(0.9, abs=0.02)
    assert marginal["macro_coverage"] < 0.88 < macro["macro_coverage"]
    assert marginal["class_coverage"][-1] < macro["class_coverage"][-1]
    assert "nine" in run_command("evaluate digits.npz --json")["per_class"][-1].values()


def test_real_logits(run_command, data_dir):
    result = run_command(f"evaluate {data_dir}/logits/cifar100_resnet20.npz --method raps --json")
    assert result["coverage"] == pytest.approx(0.9, abs=0.02)
    assert len(result["per_class"]) == 100


def test_compare_matches_the_library(run_command):
    options = {"classes": NAMES, "train_counts": COUNTS, "methods": ["lac", "aps"], "n_splits": 2}
    expected = svckit.compare(LOGITS, Y, alpha=0.2, **options).to_dict()
    assert run_command("compare a.npz --methods lac,aps --splits 2 --alpha 0.2 --json") == expected


def test_compare_takes_models_with_the_same_rows(run_command):
    save_logits("noisy.npz", LOGITS + RNG.normal(size=LOGITS.shape), Y)
    assert "noisy" in run_command("compare a.npz noisy.npz --methods lac --splits 2")
    save_logits("other.npz", LOGITS, Y[::-1])
    assert "different labels" in run_command("compare a.npz other.npz", exit_code=1)


def test_each_compared_model_keeps_its_own_prior(run_command):
    save_logits("flat.npz", LOGITS, Y, logit_prior=[1] * 4)
    options = {"classes": NAMES, "train_counts": COUNTS, "methods": ["pas"], "n_splits": 2}
    priors = {"a": COUNTS, "flat": [1] * 4}
    expected = svckit.compare({"a": LOGITS, "flat": LOGITS}, Y, logit_prior=priors, **options)
    assert expected.table["mean_size"].nunique() == 2
    assert (
        run_command("compare a.npz flat.npz --methods pas --splits 2 --json") == expected.to_dict()
    )


def test_repeated_class_names_work_across_files(run_command):
    for name in ("c.npz", "d.npz"):
        save_logits(name, LOGITS, Y, class_names=["crane", "cat", "crane", "dog"])
    assert run_command("evaluate c.npz --test d.npz --method lac --json")["n_rows"] == 600
    run_command("fit c.npz --method lac -o p.npz")
    assert "crane [2]" in run_command("predict p.npz d.npz")


def test_the_predictor_checks_the_column_count(run_command):
    np.savez("b.npz", logits=LOGITS, labels=Y)
    run_command("fit b.npz --method lac -o p.npz")
    np.savetxt("z.csv", LOGITS, delimiter=",")
    run_command("predict p.npz z.csv")
    assert not run_command.stderr
    np.savetxt("z.csv", np.c_[LOGITS, LOGITS[:, 0]], delimiter=",")
    assert "5" in run_command("predict p.npz z.csv", exit_code=1)


def test_compare_takes_the_input_type(run_command):
    probabilities = np.exp(LOGITS) / np.exp(LOGITS).sum(axis=1, keepdims=True)
    np.savez("b.npz", probs=probabilities, labels=Y)
    line = "compare b.npz --methods aps --splits 1 --input-type {} --json"
    assert run_command(line.format("auto")) == run_command(line.format("probabilities"))
    assert run_command(line.format("auto")) != run_command(line.format("logits"))


def test_third_party_messages_are_not_rewritten(run_command, monkeypatch):
    message = "Setting alpha=1/C with size=3 and classes= is deprecated."

    def run(_):
        warnings.warn(message, stacklevel=1)
        raise ValueError(message)

    monkeypatch.setattr(evaluate, "run", run)
    error = run_command("evaluate a.npz", exit_code=1)
    assert error == f"svckit: warning: {message}\nsvckit: error: {message}\n"


def test_shifted_labels_are_rejected_before_the_split(run_command):
    logits = RNG.normal(size=(600, 5)) + 4 * np.eye(5)[Y]
    np.savez("b.npz", logits=logits, labels=Y + 1)
    for command in ("evaluate b.npz", "fit b.npz -o p.npz"):
        assert "--no-check-columns" in run_command(command, exit_code=1)
        run_command(f"{command} --method lac --no-check-columns")


def test_evaluate_keeps_duplicated_rows_in_one_half(run_command):
    np.savez("b.npz", logits=np.tile(LOGITS[:101], (4, 1)), labels=np.tile(Y[:101], 4))
    result = run_command("evaluate b.npz --method lac --json")
    assert result["n_rows"] + 4 * result["n_calibration_rows"] == 404


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--confidence 0.95", {"confidence": 0.95}),
        ("--coverage macro --no-marginal", {"coverage": Macro(marginal=False)}),
    ],
)
def test_guarantee_options_match_the_library(run_command, flags, options):
    result = run_command(f"fit a.npz --method lac {flags} -o p.npz --json")
    assert result["guarantee"] == str(fit_reference(method="lac", **options).guarantee_)


def test_an_error_rate_for_each_class(run_command):
    probability = 1 / (1 + np.exp(LOGITS[:, 0] - LOGITS[:, 1]))
    labels = np.where(Y == 1, "fraud", "legit")
    pd.DataFrame({"prob_fraud": probability, "label": labels}).to_csv("b.csv", index=False)
    alpha = {"fraud": 0.05, "legit": 0.2}
    expected = svckit.SetPredictor("lac", alpha=alpha, classes=["legit", "fraud"])
    expected.fit(probability, labels)
    for flags in ("--alpha fraud=0.05,legit=0.2", "--alpha legit=0.2 --alpha fraud=5e-2"):
        result = run_command(f"fit b.csv --method lac {flags} -o p.npz --json")
        assert result["probability_cutoffs"] == pytest.approx(expected.probability_cutoffs_)
    run_command("predict p.npz b.csv --alpha fraud=0.1,legit=0.3 -o s.npz")
    other_alpha = {"fraud": 0.1, "legit": 0.3}
    assert_array_equal(np.load("s.npz")["sets"], expected.predict(probability, other_alpha))
    np.savez("b.npz", logits=probability, labels=1 * (Y == 1))
    assert "P(1)" in run_command("fit b.npz --method lac --alpha 1=0.05,0=0.2 -o p.npz")
    with pytest.raises(SystemExit, match="2"):
        run_command("fit b.csv --alpha fraud=high -o p.npz")


@pytest.mark.parametrize("is_named", [True, False])
def test_labels_without_a_column(run_command, is_named):
    classes, labels = (NAMES[:3], NAMES[Y]) if is_named else (None, Y)
    save_logits("b.npz", LOGITS[:, :3], labels, class_names=classes)
    assert "unknown" in run_command("evaluate b.npz", exit_code=1)
    result = run_command("evaluate b.npz --method lac --unknown-label other --json")
    assert result["per_class"][-1]["class"] == "other"
    assert "lac" in run_command("compare b.npz --methods lac --splits 2 --unknown-label other")
    run_command("fit b.npz --method lac --unknown-label other -o p.npz")
    run_command("predict p.npz b.npz -o s.npz")
    expected = svckit.SetPredictor("lac", classes=classes, unknown_label="other")
    expected.fit(LOGITS[:, :3], labels)
    assert_array_equal(np.load("s.npz")["sets"], expected.predict(LOGITS[:, :3]))


def test_class_names_may_include_classes_without_a_column(run_command, tmp_path):
    (tmp_path / "names.txt").write_text("\n".join(NAMES[::-1]), encoding="utf-8")
    pd.DataFrame(LOGITS[:, :3], columns=NAMES[:3]).assign(label=NAMES[Y]).to_csv("b.csv")
    flags = "--class-names names.txt --method lac --alpha 0.2"
    assert len(run_command(f"evaluate b.csv {flags} --json")["per_class"]) == 4
    run_command(f"fit b.csv {flags} -o p.npz")
    run_command("predict p.npz b.csv -o s.npz")
    sets = np.load("s.npz")["sets"]
    assert sets[np.arange(600), 3 - Y].mean() == pytest.approx(0.8, abs=0.01)


def test_predict_explains_and_keeps_columns(run_command, monkeypatch):
    notes = [f"=note {index}" for index in range(600)]
    pd.read_csv("new.csv", dtype=str).assign(note=notes, size=0.5).to_csv("b.csv", index=False)
    run_command("fit a.npz --method lac -o p.npz")
    monkeypatch.setattr("svckit.files._text._BLOCK_BYTES", 5000)
    run_command("predict p.npz b.csv --explain 1 --keep-columns note,size -o s.jsonl")
    table = pd.read_json("s.jsonl", lines=True, dtype={"image_id": str})
    expected = fit_reference(method="lac").explain(LOGITS, max_excluded=1)
    pd.testing.assert_frame_equal(table.iloc[:, 3:], expected.iloc[:, 1:], check_dtype=False)
    assert table["note"].tolist() == [notes[row] for row in expected["row"]]
    assert table["image_id"].tolist() == [IDS[row] for row in expected["row"]]
    lines = run_command("predict p.npz b.csv --keep-columns note,size").splitlines()
    assert lines[0] == "image_id,note,input_size,size,labels"
    assert lines[1].startswith("'=A1,'=note 0,0.5,")


def run_process(line):
    command = [sys.executable, "-X", "importtime", "-m", "svckit", *line.split()]
    environment = os.environ | {"PYTHONPATH": str(Path(svckit.__file__).parents[1])}
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environment
    )


def parse_imports(stderr):
    return {line.rpartition("|")[2].strip() for line in stderr.splitlines()}


def test_help_imports_no_library():
    output, imports = run_process("evaluate --help").communicate()
    assert "--coverage" in output
    assert not parse_imports(imports) & {"numpy", "sklearn", "pandas", "scipy", "pyarrow", "torch"}


def test_evaluate_imports_no_slow_library():
    output, imports = run_process("evaluate a.csv --method raps").communicate()
    assert "macro coverage" in output
    assert not parse_imports(imports) & {"pandas", "scipy.stats", "joblib", "matplotlib", "torch"}


@pytest.mark.slow
def test_the_demo_process_prints_no_warning():
    output, imports = run_process("demo").communicate()
    assert "mean over classes" in output
    assert all(line.startswith("import time:") for line in imports.splitlines())


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGTERM")
def test_sigterm_leaves_no_temporary_file(run_command, tmp_path):
    run_command("fit a.npz --method lac -o p.npz")
    np.save("large.npy", np.tile(LOGITS.astype(np.float16), (5000, 1)))
    before = set(tmp_path.iterdir())
    process = run_process("predict p.npz large.npy -o s.csv")
    threading.Thread(target=process.stderr.read).start()
    while set(tmp_path.iterdir()) == before and process.poll() is None:
        time.sleep(0.01)
    process.terminate()
    assert process.wait(timeout=30) in (-signal.SIGTERM, 128 + signal.SIGTERM)
    assert set(tmp_path.iterdir()) == before
