"""The loss of unequal training: angular margins for head classes, dispersion for tail classes."""

import math
from typing import Unpack

import torch
import torch.nn.functional as F
from torch import Tensor

from svckit.validation import CountsLike, check_number
from svckit_train._registry import check_parameter
from svckit_train.losses._functional import gather_label_values
from svckit_train.losses.base import PenalizedLoss, PenalizedOptions
from svckit_train.losses.registry import register_loss


def find_head_classes(counts: Tensor) -> Tensor:
    """Return the mask of classes whose count is at least the median nonzero count."""
    return counts >= counts.where(counts >= 1, torch.nan).nanquantile(0.5)


def compute_dispersion_loss(features: Tensor, y: Tensor, mask: Tensor) -> Tensor:
    """Return the mean of ``(G - I) ** 2``; G holds the cosines of the masked rows' centroids."""
    same_class = y[:, None] == y
    centroids = F.normalize(same_class.to(features.dtype) @ F.normalize(features))
    # Every row represents its class centroid, so the weights of a class's rows sum to 1.
    weights = mask.to(features.dtype) / same_class.sum(1)
    squared_cosines = (centroids @ centroids.T).square().masked_fill(same_class, 0)
    return weights @ squared_cosines @ weights / weights.sum().clamp(min=1) ** 2


@register_loss("unequal_training", scale=30.0)
class UnequalLoss(PenalizedLoss):
    """Noise-resistant ArcFace, plus the dispersion of the tail centroids (Zhong et al. 2019).

    The margin is `angle` radians. For a head class, the fraction `trust` of the loss uses the
    given label and the rest the predicted one. The weight of the dispersion grows with `progress`
    from `strength` to five times that.
    """

    needs = frozenset({"features"})
    keeps_prior = False
    _uses_progress = True
    is_head: Tensor

    def __init__(
        self,
        class_counts: CountsLike,
        *,
        angle: float = 0.5,
        trust: float = 0.9,
        **options: Unpack[PenalizedOptions],
    ) -> None:
        super().__init__(class_counts, **options)
        check_parameter(0 <= angle < math.pi / 2, "angle", angle, "at least 0 and below pi / 2")
        check_number("trust", trust, 0, 1)
        self.angle, self.trust = angle, trust
        self.register_buffer("is_head", find_head_classes(self.counts), persistent=False)

    def _compute_arcface_losses(self, logits: Tensor, y: Tensor) -> Tensor:
        scale, cos, sin = self.scale or 1.0, math.cos(self.angle), math.sin(self.angle)
        cosines = gather_label_values(logits, y) / scale
        shifted = cosines * cos - (1 - cosines**2).clamp(min=1e-6).sqrt() * sin
        # Beyond pi the cosine would increase again, and reward the largest errors.
        shifted = shifted.where(cosines > -cos, cosines + cos - 1)
        return self.cross_entropy(logits.scatter(1, y[:, None], scale * shifted[:, None]), y)

    def fit(self, logits: Tensor, y: Tensor) -> Tensor:
        given, predicted = (self._compute_arcface_losses(logits, k) for k in (y, logits.argmax(1)))
        return self.average(given.lerp(predicted, 1 - self.trust).where(self.is_head[y], given), y)

    def penalty(self, logits: Tensor, y: Tensor, features: Tensor) -> Tensor:
        dispersion = compute_dispersion_loss(features, y, ~self.is_head[y])
        return (1 + 4 * self.device_progress) * dispersion
