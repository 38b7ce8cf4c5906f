import json

import numpy as np
import pandas as pd
import polars as pl
import pytest

from svckit import SetPredictor, compare
from svckit.comparison._data import generate_splits, read_model_data
from svckit.files import LogitsData
from svckit.metrics import size_at_coverage
from svckit.scores import RAPS
from tests.simulated import draw, long_tail

PRIOR = long_tail(15, 30)
CAL, TEST = (draw(3000, 15, seed, 1.8, PRIOR) for seed in (0, 1))
NAMES = np.array(list("onmlkjihgfedcba"))


@pytest.mark.filterwarnings("ignore::svckit.CoverageWarning")
def test_each_row_matches_its_predictor():
    adjusted = SetPredictor(size=2, adjust="temperature")
    methods = ["raps", "pas/macro", "rc3p", RAPS(0.1, 2), adjusted]
    comparison = compare(*CAL, *TEST, methods=methods, train_counts=PRIOR)
    for name, row in comparison.table.iterrows():
        predictor = comparison.predictors[name].fit(*CAL)
        report = predictor.evaluate(*TEST)
        assert (row.macro_coverage, row.mean_size) == (report.macro_coverage, report.mean_size)
        assert row.size_at_macro_low < row.size_at_macro < row.size_at_macro_high
        assert row.size_at_macro <= row.size_at_joint < row.size_at_joint_high
        if name != "rc3p":
            conformity = predictor.conformity(TEST[0])
            expected = [size_at_coverage(conformity, TEST[1], 0.9, m) for m in (True, "joint")]
            assert [row.size_at_macro, row.size_at_joint] == pytest.approx(expected, rel=0.02)


def test_per_class_thresholds_are_swept_through_alpha():
    row = compare(*CAL, *TEST, methods=["lac/class_wise"]).table.iloc[0]
    assert row.macro_coverage > 0.9
    assert 0.8 * row.mean_size < row.size_at_macro < row.mean_size


def test_models_and_splits():
    noisy = CAL[0] + 2 * np.random.default_rng(0).standard_normal(CAL[0].shape)
    models = {"<good>": CAL[0] - np.log(PRIOR), "noisy": noisy}
    priors = {"<good>": np.ones(15), "noisy": PRIOR}
    comparison = compare(models, CAL[1], methods=["lac", "pas"], logit_prior=priors, n_splits=3)
    table = comparison.table
    assert table.loc["<good>: lac"].equals(table.loc["<good>: pas"])
    assert comparison.best == "<good>: lac"
    assert (table.coverage_low < table.coverage).all()
    assert len(json.loads(json.dumps(comparison.to_dict(), allow_nan=False))["methods"]) == 4
    assert "&lt;good&gt;" in comparison._repr_html_()
    assert "3 splits" in str(comparison)


@pytest.mark.parametrize(("row_count", "expected"), [(9000, 5), (25_000, 2), (50_000, 1)])
def test_default_split_count_tests_25_000_rows(row_count, expected):
    assert compare(*draw(row_count, 3), methods="lac").n_splits == expected


def test_further_splits_keep_the_class_counts_of_each_part():
    test_logits, test_labels = draw(500, 15)
    data = read_model_data(*CAL, test_logits, test_labels)
    *_, [(calibration, test)] = generate_splits([data], 3, 0)
    assert np.array_equal(np.bincount(test.labels), np.bincount(test_labels))
    assert not set(calibration.outputs.index) & set(test.outputs.index)
    assert (test.outputs.index < 3000).any()


@pytest.mark.parametrize("test_rows", [(), TEST])
def test_results_do_not_depend_on_row_order(test_rows):
    order, options = np.argsort(CAL[1]), {"methods": ["raps", "class_wise"], "n_splits": 2}
    expected = compare(*CAL, *test_rows, **options)
    reversed_test = [array[::-1] for array in test_rows]
    actual = compare(CAL[0][order], CAL[1][order], *reversed_test, **options)
    pd.testing.assert_frame_equal(actual.table, expected.table)


def test_duplicates_stay_in_one_part_and_do_not_narrow_the_intervals():
    repeated = [np.repeat(array[:600], 5, axis=0) for array in CAL]
    [(calibration, test)] = next(generate_splits([read_model_data(*repeated, None, None)], 1, 0))
    assert not set(calibration.outputs.index // 5) & set(test.outputs.index // 5)
    comparison = compare(*repeated, methods="lac", n_splits=1)
    expected = compare(CAL[0][:600], CAL[1][:600], methods="lac", n_splits=1)
    columns = ["coverage_low", "macro_coverage_low", "mean_size_low"]
    pd.testing.assert_frame_equal(comparison.table[columns], expected.table[columns], atol=0.02)
    assert comparison.reports["lac"].n_effective_rows == 300
    assert "2,400 rows are duplicates" in str(comparison)


def test_test_rows_that_also_calibrate_are_counted():
    overlapping = [np.concatenate([cal[:40], test]) for cal, test in zip(CAL, TEST, strict=True)]
    assert compare(*CAL, *overlapping, methods="lac").n_shared_rows == 40
    assert compare(*CAL, *TEST, methods="lac").n_shared_rows == 0


def test_tables_and_logits_data_give_the_same_results():
    expected = compare(*CAL, *TEST, methods="pas", train_counts=PRIOR).table
    files = [LogitsData(logits, y, NAMES, PRIOR) for logits, y in (CAL, TEST)]
    frames = [pd.DataFrame(z, columns=NAMES).assign(label=NAMES[y]) for z, y in (CAL, TEST)]
    reordered = pl.from_pandas(frames[1].iloc[:, ::-1])
    for comparison in (
        compare(*files, methods="pas"),
        compare(frames[0], test_logits=reordered, methods="pas", train_counts=PRIOR),
        compare(
            {"logits": CAL[0], "label": CAL[1]}, None, *TEST, methods="pas", train_counts=PRIOR
        ),
    ):
        pd.testing.assert_frame_equal(comparison.table, expected)
    assert compare(dict.fromkeys("ab", files[0]), methods="lac", n_splits=1).best == "a: lac"


def test_rows_of_unknown_classes_are_evaluated():
    comparison = compare(CAL[0][:, :12], CAL[1], methods="lac", unknown_label=-1, n_splits=1)
    assert comparison.reports["lac"].classes[-1] == -1
    assert comparison.reports["lac"].class_rows[-1] > 0
    assert comparison.table.loc["lac", "size_at_joint"] < 12


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        (CAL, {"methods": ["macor"]}, "mean 'macro'"),
        (CAL, {"y_test": TEST[1]}, "both"),
        (CAL, {"test_logits": TEST[0]}, "both"),
        (CAL, {"methods": []}, "empty"),
        (CAL, {"n_splits": 0}, "n_splits"),
        (CAL[:1], {}, "labels are required"),
        ((CAL[0], (CAL[1] + 1) % 15), {}, "shifted"),
        (({"a": LogitsData(*CAL), "b": LogitsData(*TEST)},), {}, "different labels"),
    ],
)
def test_invalid_input_raises(inputs, options, message):
    with pytest.raises(ValueError, match=message):
        compare(*inputs, **options)
