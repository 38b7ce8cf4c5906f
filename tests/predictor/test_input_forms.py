"""Every form of input gives the clean result, or an error that names the cause."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from scipy.special import expit, log_softmax, softmax

from svckit import CoverageWarning, SetPredictor, load_logits, save_logits
from svckit.calibration import Macro
from svckit.files import stream_logits
from svckit.validation import InputError, UnknownClassError
from tests.simulated import coverage, draw

Z, Y = draw(1200, 8)
Z = torch.tensor(Z).bfloat16().float().numpy() / 2  # exact in every float type
NAMES = np.array(["wren", "ant", "émeu", "cat", "yak", "bee", "owl", "dog"])
every_method = pytest.mark.parametrize("method", ["auto", "lac", "aps", "raps", "saps", "top_k"])


def predict_test_sets(logits, labels=Y, method="raps", **options):
    predictor = SetPredictor(method, **options).fit(logits[:800], labels[:800])
    return np.asarray(predictor.predict(logits[800:]))


FORMS = {
    "list": lambda z: z.tolist(),
    "frame": pd.DataFrame,
    "named frame": lambda z: pd.DataFrame(z, columns=NAMES),
    "nullable frame": lambda z: pd.DataFrame(z).astype("Float64"),
    "tensor with grad": lambda z: torch.tensor(z, requires_grad=True),
    "bfloat16": lambda z: torch.tensor(z).bfloat16(),
    "list of tensors": lambda z: list(torch.tensor(z)),
    "float16": lambda z: z.astype(np.float16),
    "float64": lambda z: z.astype(np.float64),
    "big-endian": lambda z: z.astype(">f4"),
    "fortran": np.asfortranarray,
    "strided": lambda z: np.repeat(z, 2, axis=1)[:, ::2],
    "shifted": lambda z: z.astype(np.float64) + 1e9,
    "probabilities": lambda z: softmax(z.astype(np.float64), axis=1),
    "log-probabilities": lambda z: log_softmax(z.astype(np.float64), axis=1),
}


@every_method
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_logits_gives_the_same_sets(form, method):
    assert np.array_equal(
        predict_test_sets(FORMS[form](Z), method=method), predict_test_sets(Z, method=method)
    )


def test_read_only_memory_map(tmp_path):
    np.save(tmp_path / "z.npy", Z)
    assert np.array_equal(
        predict_test_sets(np.load(tmp_path / "z.npy", mmap_mode="r")), predict_test_sets(Z)
    )


@pytest.mark.parametrize(
    "labels",
    [
        Y.astype(float),
        Y.astype(np.uint8),
        Y[:, None],
        Y.tolist(),
        torch.tensor(Y),
        pd.Series(Y, index=np.arange(len(Y))[::-1]),
        pd.Series(Y, dtype="category"),
        np.eye(8)[Y],
    ],
)
def test_every_form_of_labels_gives_the_same_sets(labels):
    assert np.array_equal(predict_test_sets(Z, labels), predict_test_sets(Z))


@pytest.mark.parametrize("names", [NAMES, np.arange(8)[::-1] * 10])
def test_classes_in_any_order(names):
    z, y = draw(1200, 8)
    order = np.array([3, 1, 7, 0, 2, 6, 5, 4])
    shuffled = predict_test_sets(z[:, order], names[y], classes=names[order])
    assert np.array_equal(shuffled, predict_test_sets(z, y)[:, order])


@pytest.mark.parametrize("names", [NAMES, np.arange(8)[::-1]])
def test_one_hot_frames_are_read_by_name(names):
    assert np.array_equal(
        predict_test_sets(Z, pd.get_dummies(names[Y]), classes=names), predict_test_sets(Z)
    )
    with pytest.raises(ValueError, match="unknown class"):
        predict_test_sets(Z, pd.get_dummies(names[Y], prefix="is"), classes=names)


def test_one_hot_frames_may_lack_a_class():
    y = np.where(Y == 3, 4, Y)
    assert np.array_equal(predict_test_sets(Z, pd.get_dummies(y)), predict_test_sets(Z, y))


def test_a_mask_is_not_dropped_silently():
    with pytest.raises(TypeError, match=r"filled\(-np.inf\)"):
        predict_test_sets(np.ma.masked_less(Z, -2))


def test_repeated_names_get_their_column_index():
    names = ["crane", *NAMES[1:7], "crane"]
    predictor = SetPredictor(classes=names).fit(Z, Y)
    assert predictor.classes_[[0, 1, 7]].tolist() == ["crane [0]", "ant", "crane [7]"]
    with pytest.raises(ValueError, match="Did you mean 'crane \\["):
        predictor.fit(Z, np.array(names)[Y])


def test_digit_names_with_whole_number_labels():
    frame = pd.DataFrame(Z, columns=list("12345678"))
    assert np.array_equal(predict_test_sets(frame, Y + 1), predict_test_sets(Z))
    with pytest.raises(ValueError, match="names or column positions"):
        predict_test_sets(Z, classes=list("10234567"))


@every_method
def test_masks_zeros_and_dropped_columns_agree(method):
    z, y = draw(1200, 8)
    masked = np.hstack([z, np.full((len(z), 2), -np.inf)])
    sets = predict_test_sets(masked, y, method)
    assert not sets[:, 8:].any()
    assert np.array_equal(predict_test_sets(softmax(masked, axis=1), y, method), sets)
    if method != "auto":
        assert np.array_equal(sets[:, :8], predict_test_sets(z, y, method))
        lowest = np.maximum(masked, np.finfo(np.float32).min).astype(np.float32)
        assert np.array_equal(predict_test_sets(lowest, y, method), sets)


@pytest.mark.parametrize(("n_classes", "decimals"), [(8, 2), (300, 3)])
def test_rounded_probabilities_are_still_probabilities(n_classes, decimals):
    z, y = draw(1200, n_classes, signal=3)
    rounded = softmax(z, axis=1).round(decimals)
    with np.errstate(divide="ignore"):
        assert np.array_equal(predict_test_sets(rounded, y), predict_test_sets(np.log(rounded), y))


@every_method
def test_single_row_and_empty_input(method):
    predictor = SetPredictor(method).fit(Z, Y)
    assert np.array_equal(predictor.predict(Z[3]), predictor.predict(Z[:9])[3:4])
    for empty in (Z[:0], []):
        assert predictor.predict(empty).shape == predictor.predict_p(empty).shape == (0, 8)
        assert predictor.conformity(empty).shape == predictor.predict_sparse(empty).shape == (0, 8)
        assert predictor.predict_labels(empty) == []


def test_binary_column():
    z, y = draw(1200, 2, signal=1)
    margin = (z[:, 1] - z[:, 0]).astype(np.float64)
    for column in (margin, margin[:, None], expit(margin)):
        assert np.array_equal(predict_test_sets(column, y == 1), predict_test_sets(z, y))
    predictor = SetPredictor("lac").fit(margin, y)
    assert predictor.predict([0.02]).tolist() == [[True, True]]  # a logit, as in fit


def test_a_binary_column_on_another_scale_is_rejected():
    z, y = draw(1200, 2, signal=1)
    margin = z[:, 1] - z[:, 0]
    with pytest.raises(ValueError, match=r"fit saw logits.*within \[0, 1\]"):
        SetPredictor("lac").fit(margin, y).predict(expit(margin))
    with pytest.raises(ValueError, match=r"fit saw probabilities.*outside \[0, 1\]"):
        SetPredictor("lac").fit(expit(margin), y).predict([0.3, -2.0])


@pytest.mark.parametrize("calibration", ["marginal", Macro([1] * 8 + [0] * 2)])
def test_auto_treats_the_minimum_float_as_a_mask(calibration):
    z, y = draw(1200, 8)
    masked, lowest = (
        np.pad(z, [(0, 0), (0, 2)], constant_values=mask) for mask in (-np.inf, np.finfo("f4").min)
    )
    options = {"method": "auto", "coverage": calibration}
    assert np.array_equal(
        predict_test_sets(lowest, y, **options), predict_test_sets(masked, y, **options)
    )


def test_logits_that_happen_to_sum_to_one_stay_logits():
    z, y = draw(500, 2, signal=1)
    predictor = SetPredictor("lac").fit(z, y)
    row = np.array([[0.995, 0.004]])
    assert np.array_equal(predictor.conformity(row), predictor.conformity(row - 5))


@pytest.mark.parametrize("row", [[0, 0, 1], [0.2, 0.3, 0.5], [1 / 3] * 3, [10, 20, 70]])
def test_a_row_of_logits_has_the_same_set_in_any_batch(row):
    z, y = draw(500, 3, signal=1)
    predictor = SetPredictor("aps").fit(z, y)
    expected = predictor.conformity(np.vstack([row, z]))[0]
    for count in (1, 50):
        assert (predictor.conformity(np.tile(row, (count, 1))) == expected).all()


@pytest.mark.parametrize("rows", [slice(None), 0])
def test_another_scale_than_in_fit_is_rejected(rows):
    p = softmax(Z.astype(np.float64), axis=1)
    for fitted, given, name in [
        (Z, p, "logits"),
        (Z, 100 * p, "logits"),
        (p, Z, "probabilities"),
        (p, 100 * p, "probabilities"),
        (100 * p, p / 2, "percentages"),
    ]:
        with pytest.raises(InputError, match=f"fit saw {name}") as caught:
            SetPredictor("lac").fit(fitted, Y).predict(given[rows])
        assert caught.value.parameter == "input_type"


def test_scales_are_detected_and_saved(tmp_path):
    p = softmax(Z.astype(np.float64), axis=1)
    votes = np.random.default_rng(0).multinomial(40, p)
    one_vs_rest = expit(Z.astype(np.float64) - 3)
    for name, values in {
        "percentages": 100 * p,
        "counts": votes,
        "one_vs_rest": one_vs_rest,
    }.items():
        SetPredictor("lac").fit(values, Y).save(tmp_path / "p.npz")
        predictor = SetPredictor.load(tmp_path / "p.npz")
        normalized = values / values.sum(axis=1, keepdims=True)
        assert predictor.input_type_ == name
        assert np.allclose(np.exp(predictor.conformity(values)), normalized, atol=1e-5)
        assert np.array_equal(predictor.predict(values[0]), predictor.predict(values)[:1])


@every_method
@pytest.mark.parametrize("case", ["tied", "saturated", "one-hot"])
def test_degenerate_rows_keep_coverage(method, case):
    z, y = draw(8000, 8, signal=3 if case == "one-hot" else 1.5)
    z = {"tied": 0 * z, "saturated": 100 * z, "one-hot": np.eye(8)[z.argmax(axis=1)]}[case]
    predictor = SetPredictor(method).fit(z[:4000], y[:4000])
    assert coverage(predictor.predict(z[4000:]), y[4000:]) > 0.88


@pytest.mark.parametrize("signal", [1.5, 3.5])
def test_saturated_lac_is_no_larger_than_in_float64(signal):
    z, y = draw(4000, 20, signal=signal)
    scores = -log_softmax(100 * z.astype(np.float64), axis=1)
    reference = scores[2000:] <= np.sort(scores[np.arange(2000), y[:2000]])[1800]
    sets = SetPredictor("lac").fit(100 * z[:2000], y[:2000]).predict(100 * z[2000:])
    assert sets.sum() <= reference.sum()
    assert coverage(sets, y[2000:]) == pytest.approx(0.9, abs=0.025)


def test_too_many_zero_probability_labels_warn():
    with pytest.warns(CoverageWarning, match="probability zero"):
        assert predict_test_sets(
            np.eye(8)[(Y + (np.arange(len(Y)) % 3 == 0)) % 8], method="lac"
        ).all()


def replace_at(array, index, value):
    array = array.astype(np.result_type(array, np.array(value)))
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("logits", "labels", "message"),
    [
        (replace_at(Z, ([17, 900], 2), np.nan), Y, "Row 17 .* NaN in column 2"),
        (replace_at(Z, (5, 1), np.inf), Y, r"Row 5 .* \+inf"),
        (replace_at(Z, 40, -np.inf), Y, "Row 40 .* -inf for every class"),
        (replace_at(softmax(Z, axis=1), (7, 0), -0.2), Y, "Row 7 .* not probabilities"),
        (replace_at(softmax(Z, axis=1), 7, 0), Y, "Row 7 .* probability zero"),
        (Z, replace_at(Y, 9, -1), r"row 9 is negative \(-1\)"),
        (Z, replace_at(Y, 9, -100), r"row 9 is negative \(-100\)"),
        (Z, replace_at(Y, 9, 0.5), "row 9 is 0.5"),
        (Z, replace_at(Y, 9, np.nan), "row 9 is nan"),
        (Z, replace_at(Y, 9, 30), "row 9 is 30, out of range"),
        (Z, Y + 1, "1-based"),
        (Z, NAMES[Y], "unknown class.*classes="),
        (pd.DataFrame(Z, columns=NAMES), replace_at(NAMES[Y], 4, "cta"), "row 4 .* mean 'cat'"),
        (Z, Y[:-1], "1200 rows but 1199 labels"),
        (Z, softmax(Z, axis=1), "row 0 is not one-hot"),
        (Z, None, "requires y"),
        (Z[:0], Y[:0], "no rows"),
        (Z.reshape(2, -1, 8), Y, r"must be \(rows, classes\)"),
        ([Z[:700], Z[700:]], Y, "list of batches"),
        (np.column_stack([Z, NAMES[Y]]), Y, "label or id columns"),
    ],
)
@pytest.mark.parametrize("method", ["auto", "raps"])
def test_errors_name_the_invalid_row(method, logits, labels, message):
    with pytest.raises(ValueError, match=message):
        SetPredictor(method).fit(logits, labels)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *[({"alpha": alpha}, "strictly between 0 and 1") for alpha in (0, 1, 10, np.nan, "0.1")],
        ({"alpha": 0.1, "size": 2}, "not both"),
        ({"size": 9}, "more than the 8 classes"),
        ({"method": "rasp"}, "Did you mean 'raps'"),
        ({"method": "avg_k"}, "pass size="),
        ({"coverage": "classwise"}, "Did you mean 'class_wise'"),
        ({"coverage": 0.9}, "alpha=0.1"),
        ({"coverage": "class_wise", "size": 2}, "'class_wise' .* size="),
        ({"method": "f_beta", "coverage": "macro"}, "FBeta .*'macro'"),
        ({"classes": NAMES[:7]}, "7 names for 8"),
        ({"classes": dict(enumerate(NAMES, 1))}, "list of names .* got a dict"),
        ({"input_type": "logit"}, "Did you mean 'logits'"),
        ({"size": 0.5, "allow_empty": False}, "allow_empty"),
        ({"classes": [3] * 8}, "3 is listed 8 times"),
        ({"train_counts": [1, 2]}, "2 entries for 8"),
        ({"n_jobs": 0}, "n_jobs"),
    ],
)
def test_errors_name_the_invalid_parameter(options, message):
    with pytest.raises(ValueError, match=message):
        SetPredictor(**options).fit(Z, Y)


def test_columns_are_matched_by_name_in_predict():
    frame, expected = pd.DataFrame(Z, columns=NAMES), SetPredictor().fit(Z, Y).predict(Z)
    for predictor in (SetPredictor().fit(frame, Y), SetPredictor(classes=NAMES).fit(Z, Y)):
        assert np.array_equal(predictor.predict(frame[NAMES[::-1]]), expected)
        with pytest.raises(ValueError, match=r"7 features.*expecting 8"):
            predictor.predict(Z[:, :7])
        with pytest.raises(ValueError, match="wren"):
            predictor.predict(frame.rename(columns={"wren": "lynx"}))
    predictor = SetPredictor().fit(pd.DataFrame(Z), Y)
    assert np.array_equal(predictor.predict(pd.DataFrame(Z).iloc[:, ::-1]), expected)


@pytest.mark.parametrize("columns", [NAMES, [2, 0, 1, 3, 4, 5, 6, 7], np.arange(8)[::-1] * 10])
def test_sorted_columns_are_matched_in_frames_rows_and_batches(columns):
    frame = pd.DataFrame(Z, columns=columns)
    other = frame.sort_index(axis=1)
    predictor = SetPredictor("lac").fit(iter([frame[:700], other[700:]]), frame.columns[Y])
    reference = SetPredictor("lac", classes=columns).fit(Z, frame.columns[Y])
    expected = reference.predict_labels(Z)
    for rows in (frame, other, iter([frame[:5], other[5:]])):
        assert predictor.predict_labels(rows) == expected
    for row in (other.iloc[0], other.iloc[0].astype(object)):
        assert predictor.predict_labels(row) == expected[:1]


TABLES = {
    "label column": lambda frame: frame.assign(label=NAMES[Y]),
    "polars": lambda frame: pl.from_pandas(frame.assign(label=NAMES[Y])),
    "lazy polars": lambda frame: pl.from_pandas(frame.assign(label=NAMES[Y])).lazy(),
    "arrow": lambda frame: pa.table(frame.assign(label=NAMES[Y])),
    "chunks": lambda frame: iter([frame.assign(label=NAMES[Y])[i : i + 600] for i in (0, 600)]),
}


@pytest.mark.parametrize("form", TABLES)
def test_tables_carry_their_labels_and_class_names(form):
    frame = pd.DataFrame(Z, columns=NAMES)
    reference = SetPredictor("lac", classes=NAMES).fit(Z, Y)
    predictor = SetPredictor("lac").fit(TABLES[form](frame))
    assert predictor.predict_labels(TABLES[form](frame)) == reference.predict_labels(Z)
    assert predictor.evaluate(TABLES[form](frame)).coverage == reference.evaluate(Z, Y).coverage


def test_pipeline_records_with_id2label():
    p = softmax(Z.astype(np.float64), axis=1)
    records = [[{"label": NAMES[i], "score": row[i]} for i in np.argsort(-row)] for row in p]
    predictor = SetPredictor("lac", classes=dict(enumerate(NAMES))).fit(records, Y)
    expected = SetPredictor("lac").fit(p, Y).predict(p)
    assert np.array_equal(predictor.predict(records), expected)
    assert np.array_equal(predictor.predict(records[:1]), expected[:1])


def test_a_loaded_file_supplies_labels_names_counts_and_prior(tmp_path):
    metadata = {"train_counts": np.arange(8) + 1, "logit_prior": np.arange(8.0, 0, -1) / 36}
    save_logits(tmp_path / "z.npz", Z, Y, class_names=NAMES, **metadata)
    data = load_logits(tmp_path / "z.npz")
    reference = SetPredictor("pas", classes=NAMES, **metadata).fit(Z, Y)
    for arguments in ([data], [stream_logits(tmp_path / "z.npz"), Y]):
        predictor = SetPredictor("pas").fit(*arguments)
        assert predictor.predict_labels(data) == reference.predict_labels(Z)
        assert predictor.evaluate(data).to_dict() == reference.evaluate(Z, Y).to_dict()
    reordered = SetPredictor("pas", classes=NAMES[::-1]).fit(data)
    assert np.array_equal(reordered.predict(data)[:, ::-1], reference.predict(Z))
    assert SetPredictor(train_counts=[3] * 8).fit(data).train_counts_.tolist() == [3] * 8


def test_labels_without_a_column_are_counted():
    with pytest.raises(UnknownClassError, match=r"22 of 1,200 labels.*unknown_label=") as caught:
        SetPredictor(classes=NAMES).fit(Z, replace_at(NAMES[Y], slice(3, 25), "lynx"))
    assert caught.value.row_index == 3


def test_a_failed_refit_keeps_the_previous_fit():
    predictor = SetPredictor("raps").fit(Z, Y)
    before = predictor.predict(Z)
    with pytest.raises(ValueError, match="NaN"):
        predictor.fit(replace_at(Z[:, :5], 3, np.nan), Y % 5)
    assert np.array_equal(predictor.predict(Z), before)
