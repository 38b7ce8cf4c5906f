import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, softmax

from svckit import validation as v
from svckit.validation._logits import make_logit_matrix
from tests.simulated import draw

PETS = ["cat", "dog", "eel"]


def test_an_error_has_fields_and_renders_a_shifted_row_index():
    with pytest.raises(v.InputError) as caught:
        v.as_logits([[0.5, -1], [np.nan, 2]])
    error = pickle.loads(pickle.dumps(caught.value))
    error.row_index += 100
    assert str(error).startswith("Row 101 of the logits has NaN in column 0")


@pytest.mark.parametrize(
    ("check", "valid", "invalid"),
    [
        (v.check_rate, [0.5, np.float32(0.25)], [0, 1]),
        (v.check_positive, [3, 1e-9], [0, -1]),
        (v.check_count, [1, np.int64(7)], [0, 2.0]),
        (lambda name, x: v.check_number(name, x, 0, 1, closed="left"), [0, 0.5], [1, -0.1]),
    ],
)
def test_scalar_checks(check, valid, invalid):
    assert [check("x", value) for value in valid] == valid
    for value in (*invalid, np.nan, np.inf, "0.5", None):
        with pytest.raises(v.ParameterError, match="x must be") as caught:
            check("x", value)
        assert caught.value.parameter == "x"


@pytest.mark.parametrize(
    "classes",
    [
        {2: "eel", 0: "cat", 1: "dog"},
        {"1": "dog", "0": "cat", "2": "eel"},
        {"eel": 2, "cat": 0, "dog": 1},
        pl.Series(PETS),
        np.array(PETS, dtype=np.dtypes.StringDType()),
        np.array(PETS, dtype="S"),
    ],
)
def test_forms_of_classes(classes):
    assert v.check_classes(classes, 3).tolist() == PETS


def test_case_is_ignored_only_where_one_class_matches():
    assert v.encode_labels(["DOG", " cat", "Eel"], 3, PETS).tolist() == [1, 0, 2]
    assert v.encode_labels(["us", "US"], 2, ["US", "us"]).tolist() == [1, 0]
    with pytest.raises(v.UnknownClassError, match="'Us'"):
        v.encode_labels(["Us"], 2, ["US", "us"])


@pytest.mark.parametrize(
    "labels",
    [
        ["none", None],
        ["nan", np.nan],
        pd.Series(["nan", None], dtype="string"),
        pl.Series([0, None]),
    ],
)
def test_a_missing_label_never_matches_a_class(labels):
    with pytest.raises(v.InputError, match=r"row 1 .* missing"):
        v.encode_labels(labels, 2, ["none", "nan"])


@given(st.lists(st.text("abcAB1 ", min_size=1), min_size=2, max_size=6, unique=True), st.data())
def test_names_indices_and_one_hot_rows_encode_alike(names, data):
    indices = data.draw(st.lists(st.integers(0, len(names) - 1), min_size=1))
    labels = [names[index] for index in indices]
    assert v.encode_labels(labels, len(names), names).tolist() == indices
    assert v.encode_labels(np.eye(len(names))[indices], len(names)).tolist() == indices
    factorized, found = v.factorize_labels(labels)
    assert found[factorized].tolist() == labels


def test_factorize_labels_without_names():
    indices, names = v.factorize_labels(np.eye(3)[[2, 0]])
    assert (indices.tolist(), names) == ([2, 0], None)
    assert v.factorize_labels(pd.get_dummies(["dog", "cat"]))[1].tolist() == ["cat", "dog"]
    with pytest.raises(v.InputError, match="negative"):
        v.factorize_labels([0, -1])


LABELS = ["eel", "eel", "cat"]


@pytest.mark.parametrize(
    "counts",
    [
        pd.Series(LABELS).value_counts(),
        pd.Series(LABELS, name="y").value_counts().reset_index(),
        pd.DataFrame({"y": LABELS}).value_counts(),
        pl.Series("y", LABELS).value_counts(),
        pl.DataFrame({"y": LABELS}).group_by("y").len(),
        pa.array(LABELS).value_counts(),
        pl.Series([1, 0, 2]),
        {2: 2, 0: 1},
    ],
)
def test_forms_of_counts(counts):
    assert v.align_counts(counts, 3, PETS).tolist() == [1, 0, 2]


def test_two_keys_for_one_class_are_rejected():
    with pytest.raises(v.InputError, match="several entries"):
        v.align_counts({"dog": 1, "DOG": 2}, 3, PETS)


@given(st.permutations(list("abcde")))
def test_match_columns_restores_the_order(names):
    expected = np.array(list("dbeac"))
    assert (np.array(names)[v.match_columns(np.array(names), expected)] == expected).all()
    assert v.match_columns(np.array(names[1:]), expected) is None


Z = draw(300, 20)[0].astype(np.float64)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (softmax(Z, axis=1).round(2), (True, 1)),
        ((100 * softmax(Z, axis=1)).round(), (True, 100)),
        (100 * expit(Z[:, 0]), (True, 100)),
        (expit(Z), (True, None)),
        (expit(Z / 3), (True, None)),
        ((255 * softmax(Z, axis=1)).round(), (True, pytest.approx(255, abs=2))),
        ((10 * Z).round().clip(min=0), (False, 1)),
        (Z, (False, 1)),
        (np.abs(Z), (False, 1)),
        (Z + 1e4, (False, 1)),
        (0.25 + Z / 200, (False, 1)),  # cosine similarities
        (0 * Z, (False, 1)),
    ],
)
def test_format_detection(values, expected):
    outputs = make_logit_matrix(values)
    assert (outputs.are_probabilities, outputs.row_total) == expected


@pytest.mark.parametrize("values", [100 * expit(Z), (1000 * expit(Z[:, 0])).round()])
def test_an_unclear_scale_is_an_error(values):
    with pytest.raises(v.InputError, match="scale is unclear"):
        make_logit_matrix(values)
    assert not make_logit_matrix(values, "logits").are_probabilities
