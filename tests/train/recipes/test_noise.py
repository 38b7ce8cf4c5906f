import numpy as np
import pytest
import torch
from sklearn.mixture import GaussianMixture
from torch.nn import functional as F
from torch.testing import assert_close

from svckit_train.recipes import noise
from tests.train.recipes.helpers import build_stage, make_smooth_net


def test_flipped_labels_are_flagged_except_in_tiny_or_constant_classes(make_blobs):
    x, y = make_blobs((60, 40, 9, 3, 0))
    x = x + 10 * np.eye(6)[y]
    x[y == 2], noisy_labels = x[y == 2][0], y.copy()
    noisy_labels[:5], noisy_labels[60:64], noisy_labels[5] = 1, 0, 3
    is_noisy = noise.find_noisy_rows(x, noisy_labels)
    assert np.flatnonzero(is_noisy).tolist() == [0, 1, 2, 3, 4, 60, 61, 62, 63]


def test_mixture_matches_scikit_learn():
    rng = np.random.default_rng(0)
    distances = np.r_[rng.normal(1, 0.1, 80), rng.normal(1.6, 0.2, 30)]
    mixture = GaussianMixture(2, tol=1e-9, random_state=0).fit(distances[:, None])
    actual = noise._find_far_component(torch.tensor(distances), torch.zeros(110, dtype=torch.long))
    assert actual.tolist() == list(mixture.predict(distances[:, None]) == mixture.means_.argmax())


def test_flagged_rows_get_the_soft_label(make_blobs):
    training, batch = build_stage(
        make_smooth_net(), make_blobs(), "prototype_noise_detection(start=0)"
    )
    objective, logits, one_hot = training.objective, training.model(batch.x), torch.eye(5)
    objective.before_epoch(training)
    noisy_labels, nearest = one_hot[batch.y], one_hot[objective.nearest_classes]
    soft = 0.4 * one_hot[logits.argmax(1)] + 0.2 * (nearest + noisy_labels + 1 / 5)
    assert objective.is_noisy.any()
    expected = F.cross_entropy(logits, soft.where(objective.is_noisy[:, None], noisy_labels))
    assert_close(objective(batch), expected)


@pytest.mark.parametrize("dtype", ["int64", "float16"])
def test_features_may_have_any_numeric_dtype(dtype):
    features = np.eye(2, dtype=dtype).repeat(8, axis=0)
    assert noise.find_noisy_rows(features, [0] * 9 + [1] * 7).nonzero()[0].tolist() == [8]
