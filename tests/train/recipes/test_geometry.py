import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from svckit_train.recipes import geometry

COUNTS = [12, 60, 0, 23, 1]


@pytest.mark.parametrize("m", [1, 2, 3, 4])
def test_multiplied_angle_is_continuous_and_decreasing(m):
    angles = torch.linspace(0, math.pi, 2001, dtype=torch.float64)
    cosines = angles.cos().requires_grad_()
    psi = geometry.multiply_angle(cosines, m)
    assert -0.01 < psi.diff().min() <= psi.diff().max() < 0
    assert_close(psi[:400], (m * angles[:400]).cos())
    assert torch.autograd.grad(psi.sum(), cosines)[0].isfinite().all()


def test_losses_without_their_margins_are_cross_entropy(batch):
    x, y = batch
    logits = geometry.UnitWeightHead(nn.Linear(6, 5))(x)
    plain = F.cross_entropy(logits, y)
    for loss, has_margin in [
        (geometry.AngularMargin(COUNTS, m=1), False),
        (geometry.AngularMargin(COUNTS), True),
        (geometry.ProgressiveMargin(COUNTS, n_features=6, ordinal=0, variational=0), False),
        (geometry.ProgressiveMargin(COUNTS, n_features=6), True),
    ]:
        loss.progress = 1.0
        excess = (loss(logits, y, features=x) - plain).item()
        assert excess > 0.01 if has_margin else abs(excess) < 1e-5


def test_wrapped_cauchy_logits_increase_with_the_cosine_and_are_uniform_at_zero_rho(batch):
    (x, y), head = batch, geometry.WrappedCauchyHead(nn.Linear(6, 5), 250.0, False)
    cosines = F.normalize(x) @ F.normalize(head.weight).T
    assert torch.equal(head(x).argsort(0), cosines.argsort(0))
    head.sharpness.data.fill_(-30)
    assert F.cross_entropy(head(x), y).item() == pytest.approx(math.log(5), abs=1e-4)


def test_fcc_scales_large_classes_in_training_only(train_tiny, make_blobs):
    assert_close(
        train_tiny("fcc(gamma=0)").model.state_dict(),
        train_tiny("cross_entropy").model.state_dict(),
    )
    x, y = map(torch.as_tensor, make_blobs())
    model = nn.Linear(6, 5)
    expected = F.cross_entropy(model(x * torch.tensor([1.6, 2, 1.2, 1.8, 1.4])[y, None]), y)
    run = train_tiny("fcc(gamma=1, start=0)", model, epochs=1, batch_size=96)
    assert run.history[0]["loss"] == pytest.approx(expected.item())
    assert_close(run.model(x), F.linear(x, model.weight, model.bias))
