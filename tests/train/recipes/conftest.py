import pytest
import torch

from svckit_train import train


@pytest.fixture
def train_tiny(make_blobs, make_net):
    def run(recipe, model=None, data=None, **options):
        options = {"epochs": 2, "batch_size": 48, "weight_decay": 0.01} | options
        return train(model or make_net(), data or make_blobs(), recipe, **options)

    return run


@pytest.fixture
def batch():
    torch.manual_seed(0)
    return torch.randn(8, 6), torch.tensor([0, 1, 1, 3, 4, 1, 0, 3])
