"""Logit losses that aggregate the rows of each class in a batch."""

import math
from typing import Unpack

import torch
from torch import Tensor

from svckit.validation import CountsLike
from svckit_train.losses._functional import gather_label_values
from svckit_train.losses.base import Loss, PenalizedLoss, PenalizedOptions
from svckit_train.losses.registry import register_loss


@register_loss("lade", tau=1.0, strength=0.1)
class LADE(PenalizedLoss):
    """Balanced softmax, plus a term that makes logits log likelihood ratios (Hong et al. 2021)."""

    def __init__(
        self,
        class_counts: CountsLike,
        *,
        square_weight: float = 0.01,
        **options: Unpack[PenalizedOptions],
    ) -> None:
        super().__init__(class_counts, **options)
        self.square_weight = square_weight

    def penalty(self, logits: Tensor, y: Tensor) -> Tensor:
        prior, batch_counts = self.prior, (y[:, None] == y).sum(1)
        label_term = (prior[y] * gather_label_values(logits, y) / batch_counts).sum()
        log_ratios = logits.logsumexp(0) - (len(y) * self.n_classes * prior).log()
        return (prior * (log_ratios + self.square_weight * log_ratios**2)).sum() - label_term


@register_loss("gml", tau=1.0)
class GeometricMean(Loss):
    """The negative log of the geometric mean of the classes' soft recalls (Du and Wu 2023)."""

    keeps_prior = False

    def compute(self, logits: Tensor, y: Tensor) -> Tensor:
        same_class = y[:, None] == y
        batch_counts = same_class.sum(1, dtype=logits.dtype)
        log_p = torch.where(same_class, -self.cross_entropy(logits, y), -math.inf)
        return self.average(batch_counts.log() - log_p.logsumexp(1), y, 1 / batch_counts)
