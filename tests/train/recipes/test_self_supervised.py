from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from svckit_train import Stage
from svckit_train.recipes import (
    self_supervised,
)
from tests.train.recipes.helpers import build_stage, make_smooth_net


@pytest.mark.parametrize("name", ["sdclr(prune=0)", "prototype_rebalanced_ssl(n_prototypes=1)"])
def test_no_pruning_or_one_cluster_is_simclr(make_blobs, name):
    training, batch = build_stage(make_smooth_net(), make_blobs(), name, augment=torch.neg)
    training.objective.before_epoch(training)
    n = len(batch.y)
    u = F.normalize(training.loss.projection(training.model[:2](-batch.x))).repeat(2, 1)
    simclr = F.cross_entropy(u @ u.T / 0.2 - 1e9 * torch.eye(2 * n), torch.arange(2 * n).roll(n))
    assert_close(training.objective(batch), simclr)


def test_pruned_copy_omits_the_smallest_weights_and_has_its_own_gains(make_blobs, make_net):
    training, batch = build_stage(make_net(), make_blobs(), "sdclr(prune=0.75)", augment=torch.neg)
    objective, magnitudes = training.objective, training.model[0].weight.abs()
    objective.before_epoch(training)
    assert torch.equal(objective.masks["0.weight"], magnitudes > magnitudes.quantile(0.75))
    objective.encode_second_view(batch).sum().backward()
    assert not training.model[0].weight.grad[~objective.masks["0.weight"]].any()
    assert training.model[1].weight.grad is None
    assert objective.twin_gains[0].grad.any()
    assert training.model[1].num_batches_tracked == 0


def test_clusters_have_equal_total_weight(make_blobs):
    x, y = make_blobs((40, 8, 0, 0, 0))
    stage = Stage(
        loss="supcon", objective=partial(self_supervised.ClusterBalancedObjective, n_prototypes=2)
    )
    training, _ = build_stage(nn.Linear(6, 5), (x + 20 * np.eye(6)[y], y), stage, augment=torch.neg)
    training.objective.before_epoch(training)
    np.testing.assert_allclose(np.bincount(y, training.objective.row_weights), 1, rtol=1e-6)
