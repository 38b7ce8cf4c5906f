import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from svckit_train import make_loss, make_recipe, train
from svckit_train.losses.unequal import compute_dispersion_loss
from svckit_train.stages import Hook
from tests.train.recipes.helpers import build_stage


@pytest.mark.parametrize(("angle", "trust"), [(0, 1), (0.5, 0.9)])
def test_loss_matches_its_formula(angle, trust):
    torch.manual_seed(0)
    cosines, y = torch.rand(8, 2, dtype=torch.float64) - 0.5, torch.arange(8) % 2

    def compute_arcface(labels):
        return F.cross_entropy(30 * (cosines.acos() + angle * F.one_hot(labels, 2)).cos(), labels)

    loss = make_loss("unequal_training", [4, 4], angle=angle, trust=trust)
    expected = trust * compute_arcface(y) + (1 - trust) * compute_arcface(cosines.argmax(1))
    assert_close(loss(30 * cosines, y, features=cosines), expected)


def test_dispersion_is_zero_for_orthogonal_centroids():
    y = torch.tensor([0, 0, 0, 1, 2])
    assert compute_dispersion_loss(torch.eye(3)[y], y, y >= 0) == 0
    features = torch.tensor([[1.0, 0], [1, 1], [0, 1]])[y]
    assert compute_dispersion_loss(features, y, y < 2).item() == pytest.approx(
        2 * math.cos(math.pi / 4) ** 2 / 4
    )


def test_training_starts_on_head_classes_and_ends_with_centroids(make_blobs, make_net):
    training, _ = build_stage(make_net(), make_blobs(), "unequal_training")
    assert training.class_counts.tolist() == [0, 60, 0, 23, 0]
    logits, y = train(make_net(), make_blobs(), "unequal_training", epochs=2).predict(make_blobs())
    assert logits[y == 4, 4] == pytest.approx(30, abs=1e-3)


def test_batches_group_tail_classes_with_similar_centroids():
    torch.manual_seed(0)
    y = torch.arange(12).repeat_interleave(torch.tensor([9] * 6 + [3] * 6))
    # The tail classes form two clusters, of the even and of the odd labels.
    x = torch.eye(4)[y % 2] + 0.01 * torch.randn(len(y), 4)
    epochs = []

    class RecordRows(Hook):
        def after_epoch(self, training):
            epochs.append(torch.cat(training.sampler.batches()))

    stage = make_recipe("unequal_training").stages()[-1]
    recipe = make_recipe(stage, prepare=[], hooks=[*stage.hooks, RecordRows])
    train(nn.Linear(4, 12), (x, y), recipe, epochs=2, batch_size=36)
    for rows in epochs:
        assert sorted(rows.tolist()) == list(range(len(y)))
        tail_labels = y[rows][y[rows] >= 6]
        assert len(tail_labels.unique_consecutive()) == 6
        assert len((tail_labels % 2).unique_consecutive()) == 2
