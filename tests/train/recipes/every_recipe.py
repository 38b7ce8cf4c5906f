"""Train every recipe on a tiny data set. As a script, run as one of two ranks."""

import os
import sys
from pathlib import Path

import torch
from torch import nn

from svckit_train import make_recipe, recipe_names, train
from svckit_train.recipes.pretrained import PRETRAINED_RECIPES
from tests.train.recipes.helpers import add_noise

COUNTS = [7, 30, 0, 10, 1]
NAMES = sorted(set(recipe_names()) - set(PRETRAINED_RECIPES))
NAMES += ["ride(routing=1)", "crt(length=1)", "weight_balancing(length=1)", "meta_weight_net + sam"]


def make_data():
    y = torch.arange(5).repeat_interleave(torch.tensor(COUNTS))
    return 4 * torch.eye(6)[y] + torch.randn(48, 6, generator=torch.Generator().manual_seed(0)), y


def make_network(seed=0):
    torch.manual_seed(seed)
    layers = nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.1), nn.Linear(8, 5)
    return nn.Sequential(*layers)


def train_recipe(name, directory, model_seed=0, **options):
    """Train for two epochs. `from_run` reads a run that is first written to `directory`."""
    if name == "from_run":
        train_recipe("focal", directory, out=directory / "source", resume=True)
        name = make_recipe(name, folder=directory / "source")
    settings = {"epochs": 2, "batch_size": 24, "augment": add_noise, "device": "cpu"}
    return train(make_network(model_seed), make_data(), name, **settings | options)


if __name__ == "__main__":
    directory, results = Path(sys.argv[1]), {}
    for name in NAMES:
        try:
            results[name] = train_recipe(name, directory, batch_size=12).model.state_dict()
        except ValueError as error:
            results[name] = str(error)
    torch.save(results, directory / f"rank{os.environ['RANK']}.pt")
