import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from svckit_train.data import (
    ImageFiles,
    labels_of,
    split_dataset,
    split_rows,
)


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 40)), min_size=1), st.integers(0, 99))
def test_splits_partition_the_rows_and_keep_groups_together(rows, seed):
    labels, groups = np.array(rows).T
    parts = split_rows(labels, groups=groups, seed=seed)
    assert sorted(np.concatenate(parts)) == list(range(len(labels)))
    assert sum(len(set(groups[part])) for part in parts) == len(set(groups))
    assert set(labels[parts.validation]) <= set(labels[parts.train])


def test_split_of_a_seed_is_stable():
    """Stored runs resume only on the same rows."""
    parts = split_rows([0] * 14 + [1, 1, 1, 2, 3, 4], validation=0.2, seed=3)
    assert [rows.tolist() for rows in parts] == [
        [0, 4, 5, 7, 9, 14, 17, 19],
        [1, 2, 6, 11],
        [3, 10, 13, 15],
        [8, 12, 16, 18],
    ]


@pytest.mark.parametrize("kind", ["array", "text", "image"])
def test_identical_inputs_stay_in_one_part(kind, tmp_path):
    ids = np.random.default_rng(0).permutation(np.arange(120) // 4)
    data = ids[:, None] / 2, ids
    if kind == "text":
        data = [["Cook  %d", "cook %d"][row % 2] % id_ for row, id_ in enumerate(ids)], ids
    elif kind == "image":
        paths = [tmp_path / f"{row}.png" for row in range(len(ids))]
        for path, id_ in zip(paths, ids.tolist(), strict=True):
            Image.new("L", (2, 2), id_).save(path)
        data = ImageFiles(paths, ids)
    parts = split_dataset(data, validation=0)
    assert [len(set(labels_of(part))) for part in parts if part] == [18, 6, 6]


def test_common_values_of_a_discrete_input_occur_in_every_part():
    values = np.arange(300) % 3
    assert all(len(set(labels_of(part))) == 3 for part in split_dataset((values[:, None], values)))


def test_calibration_and_test_rows_ignore_the_labels():
    first, second = split_rows(np.zeros(50)), split_rows(np.arange(50))
    np.testing.assert_array_equal(first[2:], second[2:])


def test_a_held_out_set_splits_without_a_training_part():
    data = np.zeros((11, 1)), np.arange(11)
    parts = split_dataset(data, validation=0.2, calibration=0.4, test=0.4)
    assert [part and len(part) for part in parts] == [None, 2, 5, 4]
    with pytest.raises(ValueError, match="sum to at most 1"):
        split_dataset(data, test=20)
