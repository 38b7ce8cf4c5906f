"""Helpers of the recipe tests."""

import pytest
import torch
from torch import nn

from svckit_train import make_recipe, train
from svckit_train.stages import Hook


def add_noise(x):
    return x + 0.1 * torch.randn_like(x)


def build_stage(model, data, recipe, **options):
    """Return the first stage of a recipe before its first step, and a batch of all its rows."""

    class Interrupt(Hook):
        def before_epoch(self, training):
            raise KeyboardInterrupt(training, training._runner)

    with pytest.raises(KeyboardInterrupt) as interrupt:
        train(
            model, data, make_recipe(make_recipe(recipe).stages()[0], hooks=[Interrupt]), **options
        )
    training, runner = interrupt.value.args
    training._runner = runner
    training.model.train()
    return training, next(training.load([torch.arange(len(training.labels))]))


def compute_flat_gradient(value, model):
    parts = torch.autograd.grad(value, list(model.parameters()), retain_graph=True)
    return torch.cat([part.flatten() for part in parts])


def make_smooth_net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 4), nn.Tanh(), nn.Linear(4, 5))
