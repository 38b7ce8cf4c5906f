"""Losses for long-tailed and set-valued classification, as plain ``nn.Module`` objects."""

from svckit_train.losses import (  # noqa: F401  (importing registers their losses)
    batchwise,
    conformal,
    contrastive,
    features,
    oko,
    pointwise,
    unequal,
)
from svckit_train.losses.base import Loss, PenalizedLoss, PointwiseLoss
from svckit_train.losses.registry import loss_names, make_loss, register_loss

__all__ = ["Loss", "PenalizedLoss", "PointwiseLoss", "loss_names", "make_loss", "register_loss"]
