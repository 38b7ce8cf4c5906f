"""A second file of labels is matched to the right rows of the logits."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from svckit.files import load_logits

RNG = np.random.default_rng(0)
ROWS = np.arange(300)
Y = RNG.integers(3, size=300)
LOGITS = pd.DataFrame(RNG.normal(size=(300, 3)) + 3 * np.eye(3)[Y], columns=["cat", "dog", "lynx"])
ORDER = RNG.permutation(300)


@pytest.mark.parametrize(
    "keys",
    [
        {"patient": ROWS + 7},
        {"slide": [f"slide {row}" for row in ROWS]},
        {"patient": ROWS // 5, "visit": ROWS % 5},
        {"site": np.array(list("abcd"))[ROWS % 4], "id": ROWS},
    ],
)
@pytest.mark.parametrize("rows", [ROWS, ROWS[:200], ROWS // 2], ids=["all", "subset", "repeated"])
def test_shared_columns_are_the_key(write_file, keys, rows):
    logits = write_file(LOGITS.assign(**keys).iloc[rows])
    labels = write_file(pd.DataFrame({"label": Y} | keys).iloc[ORDER], "labels.csv")
    data = load_logits(logits, labels)
    assert data.class_names.tolist() == ["cat", "dog", "lynx"]
    assert_array_equal(data.labels, Y[rows])


def test_a_key_without_a_label_is_an_error(write_file):
    labels = write_file(pd.DataFrame({"patient": ROWS + 2, "label": Y}), "labels.csv")
    with pytest.raises(ValueError, match="2 values of 'patient' have no label"):
        load_logits(write_file(LOGITS.assign(patient=ROWS)), labels)


def test_a_shared_column_of_predictions_is_not_a_key(write_file):
    logits = write_file(LOGITS.assign(species=LOGITS.idxmax(axis=1)))
    labels = write_file(pd.DataFrame({"species": LOGITS.columns[Y]}), "labels.csv")
    assert_array_equal(load_logits(logits, labels).labels, LOGITS.columns[Y])


@pytest.mark.parametrize("is_binary", [False, True])
@pytest.mark.parametrize("is_sorted_by_index", [False, True])
def test_an_index_is_joined_with_row_numbers_if_the_logits_agree(
    tmp_path, write_file, is_binary, is_sorted_by_index
):
    expected = (Y == 2).astype(int) if is_binary else Y
    (LOGITS[["lynx"]] - 9 if is_binary else LOGITS).to_parquet(tmp_path / "logits.parquet")
    labels = pd.DataFrame({"label": expected[ORDER] if is_sorted_by_index else expected}, ORDER)
    data = load_logits(tmp_path / "logits.parquet", write_file(labels.to_csv(), "labels.csv"))
    assert_array_equal(data.labels, expected)
