import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

from svckit_train import Stage, train
from tests.train.recipes.helpers import build_stage


def test_step_uses_the_gradient_at_the_perturbed_weights(make_blobs):
    x, y = map(torch.as_tensor, make_blobs())
    model = nn.Linear(6, 5, bias=False)
    start = model.weight.detach().clone()
    gradient = torch.func.grad(lambda weight: nn.functional.cross_entropy(x @ weight.T, y))
    expected = start - 0.1 * gradient(start + 0.5 * gradient(start) / gradient(start).norm())
    train(model, (x, y), "sam(rho=0.5)", epochs=1, optimizer="sgd", weight_decay=0)
    assert_close(model.weight, expected)


@pytest.mark.parametrize("name", ["ib_oko_mb(k=2)", "online_prior", "dynamic_curriculum", "ghm"])
def test_both_passes_start_from_one_state_that_advances_once(make_blobs, make_net, name):
    def make_recording_objective(training):
        training.loss.register_forward_hook(lambda *call: values.append(call[-1].item()))
        losses.append(training.loss)
        return Stage().objective(training)

    values, losses, options = [], [], {"epochs": 2, "batch_size": 8, "optimizer": "sgd"}
    for recipe in (f"{name} + sam(rho=0)", name):
        train(
            make_net(), make_blobs(), [Stage(objective=make_recording_objective), recipe], **options
        )
    assert values[0:48:2] == values[1:48:2] == values[48:]
    assert_close(*(loss.state_dict() for loss in losses), rtol=0, atol=0)


def test_only_the_changed_rows_of_the_bank_are_copied(make_blobs):
    class RejectSquareTensors(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if getattr(result, "shape", None) == (50, 50):
                assert result is training.loss.bank
            return result

    training, _ = build_stage(nn.Linear(6, 50), make_blobs(), "ib_oko_mb + sam")
    batches = list(training.load([torch.tensor([0, 20]), torch.tensor([1, 95])]))
    with RejectSquareTensors():
        training.update(training, batches)
    assert training.loss.bank.any(1).nonzero()[:, 0].tolist() == [0, 1, 4]
