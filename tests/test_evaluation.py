import json
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse
from scipy.stats import binomtest

from svckit.evaluation import Report, evaluate
from svckit.files import LogitsData
from svckit.metrics._intervals import compute_macro_interval

NAMES = ["cat", "<b>", "lynx", "ant"]
COUNTS = [500, 50, 5, 0]
SETS = np.array([[1, 0, 0, 0], [1, 1, 0, 0], [0, 0, 0, 0], [1, 1, 1, 0], [1, 0, 0, 0]], dtype=bool)
Y = np.array([0, 0, 0, 1, 2])


def list_labels(names):
    return [[names[k] for k in np.flatnonzero(row)] for row in SETS]


def test_metrics_match_manual_calculation():
    report = evaluate(SETS, Y, train_counts=COUNTS, alpha=0.2)
    assert (report.n_rows, report.n_classes, report.n_absent_classes) == (5, 4, 1)
    assert (report.coverage, report.mean_size) == (0.6, 1.4)
    assert (report.empty_rate, report.singleton_rate) == (0.2, 0.4)
    assert report.macro_coverage == pytest.approx((2 / 3 + 1 + 0) / 3)
    assert report.macro_size == pytest.approx((1 + 3 + 1) / 3)
    assert report.fraction_below_half == pytest.approx(1 / 3)
    assert report.under_coverage_gap == pytest.approx((0.8 - 2 / 3 + 0.8) / 3)
    assert report.class_coverage_gap == pytest.approx(report.under_coverage_gap + 0.2 / 3)
    assert report.sscv == pytest.approx(0.8 - 1 / 3)
    assert report.coverage_interval == pytest.approx(tuple(binomtest(3, 5).proportion_ci()))


def test_tables():
    report = evaluate(SETS, Y, train_counts=COUNTS, classes=NAMES)
    assert list(report.per_class.index) == NAMES
    assert list(report.per_class["shot"]) == ["many", "medium", "few", "few"]
    assert report.per_class.loc["ant", ["coverage", "coverage_low", "mean_size"]].isna().all()
    assert report.per_class.loc["lynx", "coverage_high"] == pytest.approx(0.975)
    assert report.by_shot["macro_coverage"].tolist() == pytest.approx([2 / 3, 1, 0])
    assert report.by_shot.loc["few", ["n_classes", "n_absent_classes"]].tolist() == [2, 1]


def test_shot_groups_require_row_counts_and_may_be_empty():
    assert evaluate(SETS, Y).by_shot is None
    assert evaluate(SETS, Y, train_counts=[0.7, 0.2, 0.1, 0]).by_shot is None
    assert np.isnan(evaluate(SETS, Y, train_counts=[500] * 4).by_shot.loc["few", "coverage"])


@pytest.mark.parametrize(
    "sets",
    [
        SETS.astype(np.uint8),
        SETS.astype(np.float32),
        np.asfortranarray(SETS),
        SETS[:, :, None],
        SETS.repeat(2, axis=1)[:, ::2],
        SETS.tolist(),
        SETS.astype(int).tolist(),
        pd.DataFrame(SETS, columns=NAMES),
        pd.DataFrame(SETS, columns=NAMES)[NAMES[::-1]],
        pl.DataFrame(SETS, schema=NAMES).select(NAMES[::-1]),
        pa.table(dict(zip(NAMES, SETS.T, strict=True))),
        pl.Series(list_labels(NAMES)),
        pa.array(list_labels(NAMES)),
        sparse.csr_matrix(SETS),
        sparse.coo_array(SETS.astype(float)),
        list_labels(range(4)),
        list_labels(NAMES),
        [set(row) for row in list_labels(NAMES)],
        [np.flatnonzero(row) for row in SETS],
        pd.Series(list_labels(NAMES), index=[4, 3, 2, 1, 0]),
    ],
)
def test_every_form_of_sets_gives_the_same_report(sets):
    expected = evaluate(SETS, Y, train_counts=COUNTS, classes=NAMES).to_dict()
    counts = dict(reversed(list(zip(NAMES, COUNTS, strict=True))))
    report = evaluate(sets, np.take(NAMES, Y), train_counts=counts, classes=NAMES)
    assert report.to_dict() == expected


def test_tensors():
    torch = pytest.importorskip("torch")
    sets = torch.tensor(SETS, dtype=torch.bfloat16, requires_grad=True)
    assert evaluate(sets, torch.tensor(Y)).to_dict() == evaluate(SETS, Y).to_dict()


def test_stored_zeros_of_a_sparse_matrix_are_not_members():
    sets = sparse.csr_array(([1, 0, 1], [0, 1, 1], [0, 2, 3]), shape=(2, 2))
    assert evaluate(sets, [1, 1]).mean_size == 1
    assert sets.nnz == 3


@pytest.mark.parametrize(
    ("sets", "y", "counts", "classes"),
    [
        ([["b"], ["a", "b"]], ["c", "a"], None, ["a", "b", "c"]),
        ([["b"], ["a", "b"]], ["c", "a"], {"z": 9, "a": 3}, ["z", "a", "b", "c"]),
        ([[1], [0, 1]], [2, 0], [4, 3, 2, 1], [0, 1, 2, 3]),
        ([[1], [0, 1]], [2, 0], pd.Series({3: 9, 0: 1}), [0, 1, 2, 3]),
        ([[1], [0, 1]], np.eye(3)[[2, 0]], None, [0, 1, 2]),
        ([[10**12], [7, 10**12]], [8, 7], None, [7, 8, 10**12]),
    ],
)
def test_classes_are_inferred_from_label_lists(sets, y, counts, classes):
    report = evaluate(sets, y, train_counts=counts)
    assert (report.classes, report.coverage, report.mean_size) == (classes, 0.5, 1.5)


def test_sizes_do_not_overflow():
    for n_classes in (255, 256, 65_536):
        assert evaluate(np.ones((2, n_classes), bool), [0, 1]).mean_size == n_classes


@pytest.mark.parametrize(
    ("sets", "y", "options", "message"),
    [
        (SETS * 0.5, Y, {}, "row 0 contains 0.5"),
        (sparse.csr_array(SETS * [1, 1, 2, 1]), Y, {}, "row 3 contains 2"),
        (SETS, Y[:3], {}, "5 rows but 3 labels"),
        (SETS[:0], [], {}, "no rows"),
        ([], [], {}, "no rows"),
        (SETS[0], Y, {}, "shape"),
        ([0, 1], [0, 1], {}, r"as \[label\]"),
        ([[0, 1], [1, 0]], [0, 1], {}, "could list two labels"),
        ([[True, False]], [True], {"classes": [False, True]}, "could list two labels"),
        ([["a"], ["b"]], ["a", np.nan], {}, "row 1"),
        (pd.Series([[0], None]), [0, 1], {}, "row 1 is None"),
        ([["a"], ["b"]], [0, 1], {}, "some by number"),
        ([[0], [1]], [0, 1], {"train_counts": {"a": 3, "b": 2}}, "some by number"),
        ([["cow"]], ["cat"], {"classes": NAMES}, "sets list.*row 0 is 'cow'"),
        ([["a"], ["b"]], ["a", "b"], {"train_counts": [3, 2]}, "order of train_counts"),
        (LogitsData(SETS * 1.0), Y, {}, r"predictor.predict\(data\)"),
        (SETS, LogitsData(SETS * 1.0), {}, "no labels"),
        (SETS, Y, {"alpha": {0: 0.1, 1: 0.2}}, r"invalid for \[2, 3\]"),
        (SETS, Y, {"alpha": 10}, "alpha"),
    ],
)
def test_invalid_input_raises(sets, y, options, message):
    with pytest.raises(ValueError, match=message):
        evaluate(sets, y, **options)


@pytest.mark.parametrize("classes", [NAMES, [3, 0, 2, 1]])
def test_from_rows_matches_evaluate(classes):
    y = np.take(classes, Y)
    report = Report.from_rows(SETS[range(5), Y], SETS.sum(axis=1), y, 4, classes=classes)
    assert report.to_dict() == evaluate(SETS, y, classes=classes).to_dict()
    assert report.per_class.loc[classes[1], "coverage"] == 1
    with pytest.raises(ValueError, match="at least 1 for a hit"):
        Report.from_rows([True], [0], [0], 2)


def test_dict_is_strict_json_under_attribute_names():
    report = evaluate(SETS, Y, train_counts=np.array(COUNTS), classes=np.array(NAMES))
    summary = report.to_dict()
    assert json.loads(json.dumps(summary, allow_nan=False)) == summary
    assert all(hasattr(report, key) for key in summary)
    assert summary["per_class"][3]["coverage"] is None
    assert "per_class" not in report.to_dict(per_class=False)
    assert pickle.loads(pickle.dumps(report)).to_dict() == summary


def test_text_and_html():
    report = evaluate(SETS, Y, train_counts=COUNTS, classes=NAMES, alpha=0.1)
    for phrase in ("target coverage 0.9", "0.556", "95% interval", "absent classes", "medium"):
        assert phrase in str(report)
    assert "&lt;b&gt;" in report._repr_html_()


@pytest.mark.parametrize(
    ("rows", "rates"),
    [
        ([1] * 40 + [200] * 160, [0.5] * 40 + [0.99] * 160),
        ([2] * 40 + [200] * 160, [0.5] * 40 + [0.99] * 160),
        ([1, 2, 3, 5, 8, 20, 50, 100, 300, 900], np.linspace(0.5, 0.97, 10)),
        ([3] * 30, [0.98] * 30),
    ],
)
def test_macro_interval_contains_the_true_macro_coverage(rows, rates):
    rows = np.array(rows)
    measured = np.random.default_rng(0).binomial(rows, rates, (1000, len(rows))) / rows
    low, high = np.transpose([compute_macro_interval(sample, rows) for sample in measured])
    assert ((low <= np.mean(rates)) & (np.mean(rates) <= high)).mean() >= 0.935
    assert (high - low).mean() < 2 * 3.92 * measured.mean(axis=1).std()


@pytest.mark.slow
def test_text_and_json_import_no_large_library():
    script = (
        "import sys, numpy as np; from svckit.evaluation import evaluate\n"
        "r = evaluate(np.eye(2), [0, 1], train_counts=[3, 300]); str(r); r.to_dict()\n"
        "print({'pandas', 'scipy.stats', 'matplotlib', 'torch'} & set(sys.modules))"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout.strip() == "set()", result.stderr


def test_logits_data_supplies_labels_classes_and_counts():
    data = LogitsData(np.zeros(SETS.shape), Y, np.array(NAMES), np.array(COUNTS))
    expected = evaluate(SETS, Y, train_counts=COUNTS, classes=NAMES)
    assert evaluate(SETS, data).to_dict() == expected.to_dict()


def test_per_class_targets():
    alpha = {"ant": 0.1, "lynx": 0.5, "<b>": 0.1, "cat": 0.2}
    report = evaluate(SETS, Y, classes=NAMES, alpha=alpha)
    assert (report.alpha, report.per_class["alpha"].tolist()) == (None, [0.2, 0.1, 0.5, 0.1])
    assert report.under_coverage_gap == pytest.approx((0.8 - 2 / 3 + 0.5) / 3)
    assert "target" in str(report)


def test_intervals_count_duplicates_once():
    columns = SETS[range(5), Y], SETS.sum(axis=1), Y
    expected = Report.from_rows(*columns, 4)
    repeated = [np.tile(column, 10) for column in columns]
    report = Report.from_rows(*repeated, 4, observation_ids=np.tile(range(5), 10))
    assert (report.n_rows, report.n_effective_rows) == (50, 5)
    assert report.coverage_interval == pytest.approx(expected.coverage_interval)
    assert report.macro_coverage_interval == pytest.approx(expected.macro_coverage_interval)
    assert report.per_class["coverage_low"].equals(expected.per_class["coverage_low"])
    assert "effective rows" in str(report)


def test_interval_contains_the_true_coverage_with_unequal_copy_counts():
    rng, contains = np.random.default_rng(0), []
    for _ in range(300):
        ids = np.repeat(np.arange(200), rng.geometric(0.2, 200))
        hits = (rng.random(200) < 0.8)[ids]
        low, high = Report.from_rows(hits, hits, ids % 2, 2, observation_ids=ids).coverage_interval
        contains.append(low <= 0.8 <= high)
    assert np.mean(contains) >= 0.93
