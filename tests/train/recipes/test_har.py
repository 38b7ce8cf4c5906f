from functools import partial

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from svckit_train import Stage, train
from svckit_train.recipes import (
    har,
)
from tests.train.recipes.helpers import build_stage, compute_flat_gradient, make_smooth_net


def test_zero_strength_is_cross_entropy_from_the_initial_weights(make_blobs):
    runs = [
        train(make_smooth_net(), make_blobs(), r, epochs=3)
        for r in ("har(strength=0)", "cross_entropy")
    ]
    assert_close(*(run.model.state_dict() for run in runs))


def test_har_matches_its_formula(make_blobs):
    expected = np.array([0.1**0.6 / 50**0.4, 0.5**0.6 / 2**0.4, 0])
    actual = har.compute_class_strengths(np.array([0.1, 0.5, 1]), np.array([50, 2, 0]))
    np.testing.assert_allclose(actual, expected / expected.max())
    model = nn.Sequential(nn.Linear(6, 8), nn.LayerNorm(8), nn.ReLU(inplace=True), nn.Linear(8, 5))
    stage = Stage(objective=partial(har.HARObjective, strengths=np.arange(5.0)))
    training, batch = build_stage(model, make_blobs(), stage)
    hidden = model[:2](batch.x)
    values = F.cross_entropy(model[3](hidden.relu()), batch.y, reduction="none")
    (gradients,) = torch.autograd.grad(values.sum(), hidden, create_graph=True)
    expected = (values + batch.y * gradients.norm(dim=1)).mean()
    assert_close(
        compute_flat_gradient(training.objective(batch), model),
        compute_flat_gradient(expected, model),
    )
