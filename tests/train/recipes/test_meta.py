import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from svckit_train import ArrayDataset, make_model, make_recipe, train
from tests.train.recipes.helpers import build_stage, compute_flat_gradient, make_smooth_net


@pytest.mark.parametrize("name", ["learning_to_reweight", "har"])
def test_fused_layers_are_differentiated_twice(name):
    torch.manual_seed(0)
    data = torch.randint(9, (20, 3)), torch.arange(20) % 2
    attention = nn.TransformerEncoderLayer(4, 2, 4, dropout=0, batch_first=True)
    for model in (
        make_model("bag_of_tokens", 2, (3,), n_tokens=9, width=4),
        nn.Sequential(nn.Embedding(9, 4), attention, attention, nn.Flatten(), nn.Linear(12, 2)),
    ):
        assert np.isfinite(train(model, data, name, epochs=1).history[-1]["loss"])


def test_meta_rows_are_removed_only_from_large_classes(make_blobs):
    training, _ = build_stage(make_smooth_net(), make_blobs(), "learning_to_reweight(per_class=3)")
    assert training.objective.meta_set.counts.tolist() == [3, 3, 0, 3, 1]
    assert training.class_counts.tolist() == [12, 57, 0, 23, 1]


def test_user_meta_set_is_matched_by_class_name(make_blobs):
    x, y = make_blobs()
    recipe = make_recipe("meta_weight_net", meta=ArrayDataset(x[:2], ["e", "b"]))
    training, batch = build_stage(make_smooth_net(), ArrayDataset(x, y, list("abcde")), recipe)
    assert training.objective.meta_set.labels.tolist() == [4, 1]
    assert len(batch.y) == len(y)


def build_with_one_meta_row(make_blobs, name, **options):
    x, y = map(torch.as_tensor, make_blobs((3, 3, 0, 3, 1)))
    recipe = make_recipe(name, meta=(x[:1], y[:1]), **options)
    training, _ = build_stage(make_smooth_net(), (x, y), recipe, lr=0.5)
    return training.objective, F.cross_entropy(training.model(x), y, reduction="none"), x, y


def test_learning_to_reweight_weights_are_gradient_inner_products(make_blobs):
    objective, values, _, y = build_with_one_meta_row(make_blobs, "learning_to_reweight")
    gradients = torch.stack([compute_flat_gradient(value, objective.network) for value in values])
    expected = (gradients @ gradients[0]).clamp(min=0)
    assert_close(objective.compute_weights(values, y), expected / expected.sum())
    assert not objective.compute_weights(0 * values, y).any()


@pytest.mark.parametrize("by_rarity", [True, False])
def test_weight_net_descends_the_meta_loss_after_a_virtual_step(make_blobs, by_rarity):
    objective, values, x, y = build_with_one_meta_row(
        make_blobs, "meta_weight_net", by_rarity=by_rarity
    )
    net, start = objective.net.clone().requires_grad_(), dict(objective.network.named_parameters())
    loss = objective.apply_net(net, values, y) @ values
    steps = torch.autograd.grad(loss, list(start.values()), create_graph=True)
    virtual = {name: start[name] - 0.5 * step for name, step in zip(start, steps, strict=True)}
    logits = torch.func.functional_call(objective.network, virtual, x[:1])
    (expected,) = torch.autograd.grad(F.cross_entropy(logits, y[:1]), net, retain_graph=True)
    objective.compute_weights(values, y)
    assert_close(objective.moments[0] / 0.1, expected / 0.5, atol=1e-5, rtol=1e-3)
    assert (objective.net - net) @ expected < 0


@pytest.mark.parametrize("name", ["learning_to_reweight", "meta_weight_net(lr=0.01)"])
def test_meta_weights_balance_a_bias_only_model(name):
    data = np.zeros((500, 1), "float32"), np.repeat([0, 1], [450, 50])
    torch.manual_seed(0)
    run = train(nn.Linear(1, 2), data, name, epochs=20, lr=0.05)
    assert run.model.bias.softmax(0)[1].item() == pytest.approx(0.5, abs=0.15)


def test_constant_weight_net_gives_the_mean_and_keeps_batch_statistics(make_blobs, make_net):
    training, batch = build_stage(make_net(), make_blobs(), "meta_weight_net(lr=0)")
    training.objective.net.zero_()
    training.model[3].p = 0
    value = training.objective(batch)
    assert training.model[1].num_batches_tracked == 1
    assert_close(value, F.cross_entropy(training.model(batch.x), batch.y))
