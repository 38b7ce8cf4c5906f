"""Losses with a term on the distances between the classifier's input features."""

import math
from collections.abc import Callable
from typing import Unpack

import torch
import torch.nn.functional as F
from torch import Tensor

from svckit.validation import CountsLike, make_unknown_name_error
from svckit_train.losses._functional import (
    compute_occurrence_probability,
    find_positive_pairs,
    gather_label_values,
)
from svckit_train.losses.base import PenalizedLoss, PenalizedOptions
from svckit_train.losses.registry import register_loss

_CURRICULA: dict[str, Callable[[Tensor], Tensor]] = {
    "convex": lambda progress: (progress * math.pi / 2).cos(),
    "linear": lambda progress: 1 - progress,
    "concave": lambda progress: (progress * math.log(0.01)).exp(),
    "composite": lambda progress: (1 + (progress * math.pi).cos()) / 2,
}


def _compute_squared_distances(features: Tensor) -> Tensor:
    centered = features - features.mean(0)
    squared_norms = centered.square().sum(1)
    return (squared_norms[:, None] + squared_norms - 2 * centered @ centered.T).clamp(min=0)


@register_loss("elm", tau=1.0, strength=0.01)
class EmbeddingMargins(PenalizedLoss):
    """Logit adjustment, plus a penalty on distant pairs of one class (Jitkrittum et al. 2022).

    The penalty applies beyond the squared distance ``radius * prior ** power``.
    """

    needs = frozenset({"features"})

    def __init__(
        self,
        class_counts: CountsLike,
        *,
        radius: float = 1.0,
        power: float = 1.0,
        **options: Unpack[PenalizedOptions],
    ) -> None:
        super().__init__(class_counts, **options)
        self.radius, self.power = radius, power

    def penalty(self, logits: Tensor, y: Tensor, features: Tensor) -> Tensor:
        radii = self.radius * self.prior[y, None] ** self.power
        excess = (_compute_squared_distances(features) - radii).where(
            find_positive_pairs(y), -math.inf
        )
        return F.pad(excess, (1, 0)).logsumexp(1).mean()


@register_loss("dynamic_curriculum")
class DynamicCurriculum(PenalizedLoss):
    """Increasingly rebalanced batches, and an early triplet term (Wang et al. 2019).

    Both follow `progress`. Each class that is smaller than the mean class contributes up to
    `n_mined` anchors, positives and negatives.
    """

    needs = frozenset({"features"})
    keeps_prior = False
    _uses_progress = True

    def __init__(
        self,
        class_counts: CountsLike,
        *,
        curriculum: str = "convex",
        triplet_margin: float = 0.2,
        n_mined: int = 25,
        **options: Unpack[PenalizedOptions],
    ) -> None:
        super().__init__(class_counts, **options)
        if curriculum not in _CURRICULA:
            raise make_unknown_name_error("curriculum", curriculum, _CURRICULA)
        self.curriculum, self.triplet_margin, self.n_mined = curriculum, triplet_margin, n_mined

    def fit(self, logits: Tensor, y: Tensor) -> Tensor:
        same_class = y[:, None] == y
        batch_counts = same_class.sum(1)
        # A class is weighted only in batches that contain it. Without this division, rare classes
        # would be undersampled a second time whenever K exceeds the batch size.
        occurrence = compute_occurrence_probability(self.prior[y], len(y))
        ratios = self.counts[y] ** _CURRICULA[self.curriculum](self.device_progress) / occurrence
        target_counts = len(y) * ratios / (ratios / batch_counts).sum()
        # An overrepresented class keeps its first rows, with stochastic rounding.
        is_kept = same_class.tril(-1).sum(1) + torch.rand_like(target_counts) < target_counts
        weights = torch.where(target_counts >= batch_counts, target_counts / batch_counts, is_kept)
        return self.average(weights * self.cross_entropy(logits, y), y)

    def penalty(self, logits: Tensor, y: Tensor, features: Tensor) -> Tensor:
        mined_count, is_positive = min(self.n_mined, len(y)), find_positive_pairs(y)
        log_p = logits.detach().log_softmax(1)
        label_log_p, anchor_class_log_p = gather_label_values(log_p, y), log_p[:, y].T
        is_correct = log_p.argmax(1) == y
        confidence_ranks = (is_positive & is_correct & (label_log_p > label_log_p[:, None])).sum(1)
        is_rare = self.prior[y] < 1 / self.n_classes
        is_anchor = is_correct & (confidence_ranks < mined_count) & is_rare
        positives = (-anchor_class_log_p).where(is_positive, -math.inf).topk(mined_count)
        negatives = anchor_class_log_p.where(y[:, None] != y, -math.inf).topk(mined_count)
        distances = _compute_squared_distances(features).clamp(min=1e-12).sqrt()
        to_positives, to_negatives = (
            distances.gather(1, k.indices) for k in (positives, negatives)
        )
        hinges = F.relu(self.triplet_margin + to_positives[:, :, None] - to_negatives[:, None])
        is_pair = (positives.values > -math.inf) & is_anchor[:, None]
        is_triplet = is_pair[:, :, None] & (negatives.values > -math.inf)[:, None]
        progress = self.device_progress
        weight = 0.01 + _CURRICULA["composite"](progress) * (progress < 0.3)
        return weight * (hinges * is_triplet).sum() / is_triplet.sum().clamp(min=1)
