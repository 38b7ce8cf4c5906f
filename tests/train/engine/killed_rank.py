"""A torchrun script. Its arguments are a directory, and "kill" or "resume"."""

import os
import signal
import sys
from pathlib import Path

import torch
from torch import nn

from svckit_train import train

directory, mode = Path(sys.argv[1]), sys.argv[2]
STEPS_PER_EPOCH = 4
step_count = 0


def add_noise(x):
    """Augment a batch. In "kill" mode, rank 1 dies in the second step of the third epoch."""
    global step_count
    step_count += 1
    if mode == "kill" and os.environ["RANK"] == "1" and step_count == 2 * STEPS_PER_EPOCH + 2:
        os.kill(os.getpid(), signal.SIGKILL)
    return x + 0.1 * torch.randn_like(x)


for name in ("resumed", "uninterrupted"):
    torch.manual_seed(0)
    data = torch.randn(16 * STEPS_PER_EPOCH, 6), torch.arange(16 * STEPS_PER_EPOCH) % 5
    model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 5))
    options = {"epochs": 4, "batch_size": 8, "augment": add_noise, "device": "cpu"}
    train(model, data, "ib_oko_mb + crt", out=directory / name, resume=True, **options)
