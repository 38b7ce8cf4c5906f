import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from svckit_train import Stage, train
from svckit_train._optim.optimization import Optimization
from svckit_train.stages import Hook


def test_schedules():
    cosine = [Optimization(warmup=0.1).compute_lr_factor(step, 100) for step in range(100)]
    assert cosine[0] == pytest.approx(0.1)
    assert np.argmax(cosine) == 9
    assert cosine[50] == pytest.approx(0.5)
    assert 0 < cosine[-1] < 1e-3
    steps = [Optimization(schedule="step").compute_lr_factor(step, 200) for step in (159, 160, 180)]
    assert steps == pytest.approx([1, 1e-2, 1e-4])


def test_optimizer_and_schedule_may_be_callables(make_blobs):
    options = {"optimizer": torch.optim.RMSprop, "schedule": lambda progress: 0.5, "lr": 0.02}
    assert train(nn.Linear(6, 5), make_blobs(), epochs=1, **options).history[0]["lr"] == 0.01


def test_sparse_embeddings_train_with_sgd():
    model = nn.Sequential(nn.EmbeddingBag(2, 4, sparse=True), nn.Linear(4, 2))
    history = train(model, ([[0], [1]], [0, 1]), optimizer="sgd", weight_decay=0).history
    assert history[-1]["loss"] < history[0]["loss"]


def make_unfused_sgd(groups, **options):
    return torch.optim.SGD(groups, momentum=0.9, foreach=False, **options)


def assert_sgd_equals_unfused(make_model, data, stage, **options):
    options |= {"epochs": 3, "batch_size": 16, "lr": 0.001, "weight_decay": 0.01}
    fused, expected = (
        train(make_model(), data, stage, optimizer=optimizer, **options).model.state_dict()
        for optimizer in ("sgd", make_unfused_sgd)
    )
    assert_close(fused, expected, atol=1e-3, rtol=1e-3)


def test_float16_sgd_skips_an_overflowing_first_step(make_blobs):
    def make_model():
        torch.manual_seed(0)
        return nn.Linear(6, 5)

    class RecordScale(Hook):
        def after_step(self, training):
            scales.append(training.scaler.get_scale())

    (x, y), scales = make_blobs(), []
    assert_sgd_equals_unfused(
        make_model, (20 * x, y), Stage(hooks=[RecordScale]), precision="float16"
    )
    assert scales[0] < 2**16


def test_sgd_trains_a_parameter_whose_first_gradient_comes_late(make_blobs):
    class LateBranch(nn.Linear):
        def __init__(self):
            torch.manual_seed(0)
            super().__init__(6, 5)
            self.branch, self.step_count = nn.Linear(6, 5), 0

        def forward(self, x):
            self.step_count += self.training
            return super().forward(x) + (self.branch(x) if self.step_count > 3 else 0)

    assert_sgd_equals_unfused(LateBranch, make_blobs(), Stage())
