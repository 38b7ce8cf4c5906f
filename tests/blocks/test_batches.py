"""Batches give the sets of an array in memory."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from svckit import SetPredictor
from tests.simulated import draw

Z, Y = draw(3000, 120)


def test_loader_gives_the_sets_of_an_array():
    loader = DataLoader(TensorDataset(torch.tensor(Z), torch.tensor(Y)), batch_size=700)
    streamed, in_memory = SetPredictor("raps").fit(loader), SetPredictor("raps").fit(Z, Y)
    assert np.array_equal(streamed.predict(loader), in_memory.predict(Z))
    assert streamed.evaluate(loader).to_dict() == in_memory.evaluate(Z, Y).to_dict()
    sparse = in_memory.predict_sparse(Z[start : start + 999] for start in range(0, 3000, 999))
    assert np.array_equal(sparse.toarray(), in_memory.predict(Z))


def test_predicting_needs_no_true_labels_in_the_batches():
    predictor, z = SetPredictor("lac").fit(Z, Y), torch.tensor(Z)
    for rows in (TensorDataset(z), TensorDataset(z, torch.full((len(z),), -1))):
        assert np.array_equal(predictor.predict(DataLoader(rows, 700)), predictor.predict(Z))


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([], "no rows"),
        ([Z, Z[:, :5]], r"Batch 1 .* \(3000, 5\)"),
        ([(Z.reshape(-1, 3, 5, 8), Y)], "Batch 0 .* the model's outputs"),
        ([(Z, Y, Y)], "Batch 0 has 3 fields"),
        ([(Z, Y)], "y must be None"),
    ],
)
def test_bad_batches_are_named(batches, message):
    with pytest.raises(ValueError, match=message):
        SetPredictor().fit(iter(batches), Y)
