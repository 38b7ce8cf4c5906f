import copy

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from svckit.adjust import SADEAggregate
from svckit_train import (
    expert_logits,
    make_model,
    make_recipe,
)
from svckit_train.experts import find_experts
from svckit_train.recipes import (
    ensembles,
)
from svckit_train.stages import Hook


def test_second_branch_of_bbn_starts_without_gradient(train_tiny):
    magnitudes = []

    class RecordGradients(Hook):
        def after_step(self, training):
            branches = find_experts(training.model).branches
            magnitudes.append([branch[0].weight.grad.abs().sum().item() for branch in branches])

    train_tiny(make_recipe(make_recipe("bbn").stages()[0], hooks=[RecordGradients]))
    assert magnitudes[0][0] > 0 == magnitudes[0][1] < magnitudes[1][1]


def test_divergence_is_the_summed_kl_from_the_mean():
    logits, ones = torch.randn(4, 3, 5), torch.ones(5)
    assert ensembles.compute_divergence(logits[:, [0, 0, 0]], ones).abs() < 1e-5
    mean = logits.mean(1).softmax(1)
    each = [F.kl_div(z.log_softmax(1), mean, reduction="batchmean") for z in logits.unbind(1)]
    assert_close(ensembles.compute_divergence(logits, ones), sum(each))


@pytest.mark.parametrize(("odds", "expert_count"), [(1e4, 3), (-1e4, 1)])
def test_routing_uses_all_experts_or_only_the_first(train_tiny, make_blobs, odds, expert_count):
    run = train_tiny("ride(routing=0.5)")
    each = expert_logits(run.model, make_blobs()).reshape(-1, 3, 5)
    assert_close(each, expert_logits(train_tiny("ride").model, make_blobs()).reshape(-1, 3, 5))
    for router in find_experts(run.model).routers:
        router.decision.bias.data.fill_(odds)
    np.testing.assert_allclose(
        run.predict(make_blobs())[0], each[:, :expert_count].mean(1), atol=1e-4
    )


def test_sade_reverses_ranks():
    counts = np.array([10, 60, 30])
    log_prior, log_reversed = np.log(counts / 100), np.log([0.6, 0.1, 0.3])
    expected = [[0] * 3, log_prior, log_prior - 2 * log_reversed]
    np.testing.assert_allclose(ensembles.compute_expert_offsets(counts, 2), expected)
    np.testing.assert_allclose(ensembles.compute_expert_offsets(counts, 0)[2], log_prior)
    assert np.ptp(ensembles.compute_expert_offsets(np.full(3, 7), 2), axis=1).max() == 0


def test_expert_logits_are_the_input_of_sade_aggregate(train_tiny, make_blobs):
    run = train_tiny("sade")
    views = [
        expert_logits(run.model, make_blobs(), augment=F.dropout, seed=seed) for seed in (0, 1)
    ]
    assert not np.allclose(*views)
    each = expert_logits(run.model, make_blobs())
    np.testing.assert_allclose(
        each.reshape(-1, 3, 5).mean(1), run.predict(make_blobs())[0], atol=1e-4
    )
    assert SADEAggregate(*views).fit_transform(each).shape == (96, 5)


def test_experts_copy_the_last_block_or_the_named_ones(train_tiny):
    data = torch.rand(6, 1, 8, 8), torch.arange(6) % 3
    model = make_model("resnet32", 3, (1, 8, 8), width=2)
    for branch, shared_count in [(None, 6), (5, 5)]:
        run = train_tiny(make_recipe("sade", branch=branch), copy.deepcopy(model), data, epochs=1)
        assert len(run.model) == shared_count + 1


def test_experts_of_a_compiled_model_copy_its_last_block(train_tiny):
    model = torch.compile(make_model("mlp", 5, (6,), hidden=(8, 7)), backend="eager")
    assert find_experts(train_tiny("sade", model).model).branches[0][0].in_features == 8
