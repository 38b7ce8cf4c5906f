from types import SimpleNamespace

import pytest
import torch
from torch import nn

from svckit_train import make_model, train
from svckit_train.heads import ClassifierNotFoundError, CosineHead, find_classifier, logits_of


class KeywordModel(nn.Linear):
    def forward(self, values, mask=None):
        return SimpleNamespace(logits=super().forward(values * mask))


class DictModel(nn.Linear):
    def forward(self, batch):
        return {"logits": super().forward(batch["values"] * batch["mask"])}


@pytest.mark.parametrize("model_type", [KeywordModel, DictModel])
def test_dict_inputs_and_outputs(model_type):
    model, values = model_type(4, 3), torch.randn(2, 4)
    logits = logits_of(model, {"values": values, "mask": torch.ones(2, 4), "id": torch.arange(2)})
    torch.testing.assert_close(logits, values @ model.weight.T + model.bias)


@pytest.mark.parametrize("dtypes", [(torch.float32, torch.float64), (torch.float64, torch.float32)])
def test_float64_data_or_model_trains(make_blobs, dtypes):
    x, y = map(torch.from_numpy, make_blobs())
    data = torch.utils.data.TensorDataset(x.to(dtypes[1]), y)
    history = train(nn.Linear(6, 5).to(dtypes[0]), data, epochs=3).history
    assert history[-1]["loss"] < history[0]["loss"]


@pytest.mark.slow
def test_compiled_model_gets_the_same_recipe(make_blobs):
    logits = []
    for wrap in (lambda model: model, lambda model: torch.compile(model, backend="eager")):
        torch.manual_seed(0)
        run = train(wrap(make_model("mlp", 5, (6,))), make_blobs(), "default + crt", epochs=2)
        logits.append(run.predict(make_blobs())[0])
    torch.testing.assert_close(*logits, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
def test_compiled_model_does_not_trace_the_embedding_head(make_blobs):
    model = torch.compile(make_model("mlp", 5, (6,)), backend="eager")
    logits, labels = train(model, make_blobs(), "frozen").predict(make_blobs())
    assert (logits.argmax(1) == labels).mean() > 0.9


@pytest.mark.parametrize("name", ["repvit_m0_9", "deit_tiny_distilled_patch16_224"])
def test_model_with_two_heads_is_rejected(name):
    pytest.importorskip("timm")
    with pytest.raises(ClassifierNotFoundError, match="several heads"):
        find_classifier(make_model(name, 3, image_size=32), torch.rand(2, 3, 32, 32))


def test_hidden_layer_as_wide_as_the_output_is_not_a_second_head():
    model = nn.Sequential(nn.Linear(3, 3), nn.ReLU(), nn.Linear(3, 3))
    assert find_classifier(model, torch.randn(2, 3)) is model[2]


def test_cosine_head_keeps_the_center_of_the_head_that_it_replaces():
    head, x = CosineHead(nn.Linear(4, 3), 10, center=torch.ones(4)), torch.randn(2, 4)
    torch.testing.assert_close(CosineHead(head, 20)(x), 2 * head(x))
