"""Labels that contradict the columns are an error, and weak models are not."""

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits, load_iris
from torch.utils.data import DataLoader, TensorDataset

from svckit import SetPredictor
from svckit.validation import ColumnMismatchError
from tests.simulated import draw, long_tail


@pytest.mark.parametrize("imbalance", [1, 30])
@pytest.mark.parametrize("class_count", [3, 12, 200])
def test_one_based_labels_without_the_last_class(class_count, imbalance):
    z, y = draw(1000, class_count, prior=long_tail(class_count, imbalance))
    is_kept = y < class_count - 1
    with pytest.raises(ColumnMismatchError, match="1-based"):
        SetPredictor("lac").fit(z[is_kept], y[is_kept] + 1)


@pytest.mark.parametrize("imbalance", [1, 30])
@pytest.mark.parametrize(
    ("order", "message"),
    [
        ([1, 0], "class 0 with column 1"),
        ([0, 2, 1], "class 1 with column 2"),
        (np.roll(np.arange(20), 3), r"shifted by \+3"),
        (np.argsort(np.arange(12).astype(str)), "sorted by name as text"),
        (np.random.default_rng(0).permutation(100), "permutation"),
    ],
)
def test_permuted_columns(order, message, imbalance):
    z, y = draw(1000, len(order), prior=long_tail(len(order), imbalance))
    with pytest.raises(ColumnMismatchError, match=message):
        SetPredictor("lac").fit(z[:, order], y)
    assert SetPredictor("lac", check_columns=False).fit(z[:, order], y).n_calibration_rows_ == 1000


@pytest.mark.parametrize("class_count", [2, 3, 10, 300])
@pytest.mark.parametrize("signal", [0, 0.2, 0.7])
def test_weak_models_fit(class_count, signal):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        y = rng.choice(class_count, 400, p=long_tail(class_count, 1 + 20 * (seed % 2)))
        z = rng.normal(size=(400, class_count)) + signal * np.eye(class_count)[y]
        z += rng.normal(size=class_count) * (seed % 3)
        assert SetPredictor("lac").fit(z, y).n_calibration_rows_ == 400


@pytest.mark.parametrize("load", [load_iris, load_digits])
def test_untrained_networks_fit(load):
    X, y = load(return_X_y=True)
    for seed in range(20):
        rng = np.random.default_rng(seed)
        hidden = np.maximum(X @ rng.normal(size=(X.shape[1], 32)), 0)
        z = hidden @ rng.normal(size=(32, y.max() + 1)) / 30
        assert SetPredictor("lac").fit(z, y).guarantee_.level == 0.9


def test_inputs_in_place_of_logits():
    X, y = load_digits(return_X_y=True)
    loader = DataLoader(TensorDataset(torch.tensor(X).float(), torch.tensor(y)), batch_size=256)
    for arguments in ([loader], [X / 16, y]):
        with pytest.raises(ColumnMismatchError, match=r"64 columns.*model's inputs"):
            SetPredictor().fit(*arguments)


def test_labels_may_cover_few_of_the_classes():
    z, y = draw(0, 100, signal=1, labels=np.arange(600) % 10)
    assert SetPredictor("lac").fit(iter([(z, y)])).n_calibration_rows_ == 600


@pytest.mark.parametrize("seed", range(5))
def test_swapped_columns_with_a_rare_class(seed):
    rng = np.random.default_rng(seed)
    y = rng.random(800) < 0.03
    log_odds = 1.2 * rng.normal(size=800) + 3 * y - 5
    with pytest.raises(ColumnMismatchError, match="class 0 with column 1"):
        SetPredictor("lac").fit(-log_odds, y)


@pytest.mark.parametrize("class_count", [3, 12])
@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (lambda z, y: -z, "Pass -X"),
        (lambda z, y: -np.sort(-z, axis=1), "columns are ranks"),
        (lambda z, y: np.column_stack([z, y]), "equals the labels"),
        (lambda z, y: np.column_stack([y, z]), "equals the labels"),
    ],
)
def test_arrays_that_are_not_class_logits(convert, message, class_count):
    z, y = draw(600, class_count)
    with pytest.raises(ColumnMismatchError, match=message):
        SetPredictor("lac").fit(convert(z, y), y)


@pytest.mark.parametrize("imbalance", [1, 20])
@pytest.mark.parametrize(
    ("class_count", "absent"), [(10, [6]), (100, [70]), (100, [50, 81, 90, 99])]
)
def test_labels_numbered_without_the_absent_classes(class_count, absent, imbalance):
    z, y = draw(3000, class_count, prior=long_tail(class_count, imbalance))
    z, y = z[~np.isin(y, absent)], y[~np.isin(y, absent)]
    SetPredictor("lac").fit(z, y)
    with pytest.raises(ColumnMismatchError, match="numbered without the classes"):
        SetPredictor("lac").fit(z, np.unique(y, return_inverse=True)[1])
