import copy

import pytest
import torch
from torch import nn

from svckit_train import make_model, train
from svckit_train.adapters import add_adapters, has_trained_weights, merge_adapters


@pytest.mark.parametrize(
    ("make_layer", "shape"),
    [
        (lambda: nn.Linear(8, 6), (3, 8)),
        (lambda: nn.Conv2d(4, 4, 3, groups=4), (2, 4, 5, 5)),
        (lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), (2, 5, 8)),
    ],
)
def test_adapters_start_at_zero_and_merge_exactly(make_layer, shape):
    model, x = make_layer().eval(), torch.randn(shape)
    keys, before = set(model.state_dict()), model(x)
    adapters = add_adapters(model, rank=2)
    torch.testing.assert_close(model(x), before)
    (model(x) * torch.randn_like(before)).sum().backward()
    assert all(adapter.up.grad.any() for adapter in adapters)
    for adapter in adapters:
        nn.init.normal_(adapter.up)
    adapted, duplicate = model(x), copy.deepcopy(model)
    assert not torch.allclose(adapted, before)
    merge_adapters(model)
    assert set(model.state_dict()) == keys
    torch.testing.assert_close(model(x), adapted)
    torch.testing.assert_close(duplicate(x), adapted)


def test_tied_weights_get_no_adapter():
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4), nn.Linear(4, 5))
    model[2].weight = model[0].weight
    assert len(add_adapters(model, rank=2)) == 1


@pytest.mark.parametrize("name", ["mlp", "small_cnn", "resnet32", "test_vit", "test_efficientnet"])
def test_new_models_are_not_pretrained(name):
    if name.startswith("test_"):
        pytest.importorskip("timm")
    assert not has_trained_weights(make_model(name, 10))


@pytest.mark.parametrize(
    "initialize",
    [nn.init.orthogonal_, nn.init.uniform_, nn.init.eye_, nn.init.ones_, nn.init.zeros_],
)
def test_no_initializer_counts_as_training(initialize):
    model = nn.Sequential(nn.Linear(20, 64), nn.Linear(64, 64), nn.Linear(64, 3))
    for layer in model:
        initialize(layer.weight)
    assert not has_trained_weights(model)


def test_trained_model_is_pretrained(make_blobs):
    model = make_model("mlp", 5, (6,), hidden=(64, 64))
    assert has_trained_weights(
        train(model, make_blobs((100,) * 5), "cross_entropy", epochs=10).model
    )
