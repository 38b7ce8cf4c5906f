import numpy as np
import pytest
import torch

from svckit_train.data import (
    ArrayDataset,
    labels_of,
)

PIXELS = np.random.default_rng(0).integers(256, size=(4, 3, 32, 32), dtype=np.uint8)


@pytest.mark.parametrize("images", [PIXELS, PIXELS.transpose(0, 2, 3, 1)])
def test_images_are_returned_channels_first(images):
    x, y = ArrayDataset(images, [3, 2, 1, 0]).batch(torch.tensor([2, 0]))
    np.testing.assert_allclose(x, PIXELS[[2, 0]] / 255, atol=1e-6)
    assert x.is_contiguous()
    assert y.tolist() == [1, 3]


@pytest.mark.parametrize(
    ("inputs", "labels", "message"),
    [
        ([[0], [1]], [0], "2 rows of inputs but 1"),
        ([[0], [np.nan]], [0, 1], "Row 1 of the inputs"),
        ([[0], [1]], [0, -1], "row 1 is negative"),
        ([[0], [1]], [0, 0.5], "row 1 is 0.5"),
        ([[0], [1]], ["a", None], "missing"),
        (["a", "b"], [0, 1], "array of numbers"),
    ],
)
def test_invalid_arrays_are_rejected(inputs, labels, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ArrayDataset(inputs, labels)


def test_labels_attribute_that_disagrees_with_the_rows_is_ignored():
    class Rows(list):
        labels = (7, 8, 9)

    assert labels_of(Rows([(0, 2), (0, torch.tensor(0)), (0, 1)])).tolist() == [2, 0, 1]


def test_one_hot_labels_and_digit_class_names():
    assert ArrayDataset([[0], [1]], np.eye(3)[[2, 0]]).labels.tolist() == [2, 0]
    assert ArrayDataset([[0], [1]], [0, 1], ["1", "0"]).labels.tolist() == [0, 1]
