"""Conformal training: penalties on soft prediction sets. Calibrate afterwards on held-out rows."""

import math
from typing import Unpack

import torch
import torch.nn.functional as F
from torch import Tensor

from svckit.validation import CountsLike, check_number, check_positive
from svckit_train._registry import check_parameter
from svckit_train._runtime import ranks
from svckit_train.losses._functional import gather_label_values
from svckit_train.losses.base import PenalizedLoss, PenalizedOptions
from svckit_train.losses.registry import register_loss


class ConformalOptions(PenalizedOptions, total=False):
    """The keyword parameters of :class:`ConformalLoss`."""

    alpha: float
    softness: float


class ConfTrOptions(ConformalOptions, total=False):
    """The keyword parameters of :class:`ConfTr`."""

    size: float
    miss_weight: float


def compute_soft_membership(scores: Tensor, threshold: Tensor | float, softness: float) -> Tensor:
    """Return a sigmoid relaxation of ``scores <= threshold``."""
    return ((threshold - scores) / softness).sigmoid()


def compute_soft_quantile(scores: Tensor, alpha: float) -> Tensor:
    """Return the conformal quantile, smoothed over its sampling error to spread its gradient."""
    row_count = len(scores)
    rank = min((row_count + 1) * (1 - alpha), row_count)
    distances = torch.arange(1, row_count + 1, device=scores.device, dtype=scores.dtype) - rank
    weights = (-(distances**2) / (2 * row_count * alpha * (1 - alpha))).softmax(0)
    return scores.sort().values @ weights


class ConformalLoss(PenalizedLoss):
    """Cross-entropy plus a penalty on sets whose boundary is a sigmoid of width `softness`.

    The cross-entropy is needed because the penalties have almost no gradient at initialization.
    """

    def __init__(
        self,
        class_counts: CountsLike,
        *,
        alpha: float = 0.1,
        softness: float = 1.0,
        **options: Unpack[PenalizedOptions],
    ) -> None:
        super().__init__(class_counts, **options)
        check_parameter(0 < alpha < 1, "alpha", alpha, "strictly between 0 and 1")
        check_positive("softness", softness)
        self.alpha, self.softness = alpha, softness

    def compute_scores(self, logits: Tensor, y: Tensor) -> Tensor:
        """Return the nonconformity score -log p, which ranks as LAC but does not saturate."""
        return -self.adjust(logits, y).log_softmax(1)


@register_loss("conftr", strength=0.1)
class ConfTr(ConformalLoss):
    """Calibrate on half the batch; on the rest, penalize miscoverage and labels beyond `size`.

    The penalty is ``log(1 + mean(excess + miss_weight * miscoverage))`` (Stutz et al. 2022).
    """

    def __init__(
        self,
        class_counts: CountsLike,
        *,
        size: float = 1.0,
        miss_weight: float = 1.0,
        **options: Unpack[ConformalOptions],
    ) -> None:
        super().__init__(class_counts, **options)
        check_number("size", size, 0)
        self.size, self.miss_weight = size, miss_weight

    def compute_soft_sets(self, logits: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the soft size, soft miscoverage and label of each row in the second half."""
        split = len(y) // 2
        calibration = slice(max(split, 1))
        label_scores = self.cross_entropy(logits[calibration], y[calibration])
        threshold = compute_soft_quantile(label_scores, self.alpha)
        scores = self.compute_scores(logits[split:], y[split:])
        members = compute_soft_membership(scores, threshold, self.softness)
        return members.sum(1), 1 - gather_label_values(members, y[split:]), y[split:]

    def penalty(self, logits: Tensor, y: Tensor) -> Tensor:
        sizes, miscoverage, y = self.compute_soft_sets(logits, y)
        return self.average(F.relu(sizes - self.size) + self.miss_weight * miscoverage, y).log1p()


@register_loss("cact", strength=0.1)
class ClassAdaptiveConfTr(ConfTr):
    """``conftr`` with one Lagrange multiplier per class that constrains its mean size to `size`.

    The augmented Lagrangian has curvature `rho`. After each step, the multiplier of each class in
    the batch changes by `rate` times its violation, within 0 and `max_multiplier`.
    """

    multipliers: Tensor

    def __init__(
        self,
        class_counts: CountsLike,
        *,
        rho: float = 0.1,
        rate: float = 0.01,
        max_multiplier: float = 2.0,
        **options: Unpack[ConfTrOptions],
    ) -> None:
        super().__init__(class_counts, **options)
        check_positive("rho", rho)
        self.rho, self.rate, self.max_multiplier = rho, rate, max_multiplier
        self.register_buffer("multipliers", torch.zeros(self.n_classes))

    def penalty(self, logits: Tensor, y: Tensor) -> Tensor:
        sizes, miscoverage, y = self.compute_soft_sets(logits, y)
        same_class = (y[:, None] == y).to(sizes.dtype)
        row_factors = 1 / same_class.sum(1)
        # On a log scale, because an untrained model exceeds `size` by a factor of K.
        violations = (same_class @ sizes * row_factors).log1p() - math.log1p(self.size)
        current = self.multipliers[y]
        lagrangian = (F.relu(current + self.rho * violations) ** 2 - current**2) / (2 * self.rho)
        if self.training:
            updates = (violations.detach() * row_factors).nan_to_num(0.0, 0.0, 0.0).float()
            updates = torch.zeros_like(self.multipliers).index_add_(0, y, updates)
            if self.shared:
                updates = ranks.sum_over_ranks(updates) / ranks.get_world_size()
            self.multipliers.add_(updates, alpha=self.rate).clamp_(0, self.max_multiplier)
        return self.average(lagrangian + self.miss_weight * miscoverage, y, row_factors)


@register_loss("scpo", strength=0.02, softness=0.2)
class SCPO(ConformalLoss):
    """``log(size + coverage_weight * coverage_gap**2)`` of the positive logits (Bellotti 2021)."""

    def __init__(
        self,
        class_counts: CountsLike,
        *,
        coverage_weight: float = 500.0,
        **options: Unpack[ConformalOptions],
    ) -> None:
        super().__init__(class_counts, **options)
        self.coverage_weight = coverage_weight

    def penalty(self, logits: Tensor, y: Tensor) -> Tensor:
        members = (self.adjust(logits, y) / self.softness).sigmoid()
        coverage_gap = self.average(gather_label_values(members, y), y) - (1 - self.alpha)
        return (self.average(members.sum(1), y) + self.coverage_weight * coverage_gap**2).log()


@register_loss("cd")
class ConformalDiscrimination(ConformalLoss):
    """The probability that a wrong label scores lower than a true label (Liu et al. 2024).

    Each row's wrong labels are compared with the true label of the previous row. This samples
    from all pairs of rows, which would take N x N x K values.
    """

    def penalty(self, logits: Tensor, y: Tensor) -> Tensor:
        scores = self.compute_scores(logits, y)
        thresholds = gather_label_values(scores, y).roll(1)[:, None]
        members = compute_soft_membership(scores, thresholds, self.softness)
        wrong_counts = members.sum(1) - gather_label_values(members, y)
        return self.average(wrong_counts / max(self.n_classes - 1, 1), y.roll(1))


@register_loss("uncertainty_aware", strength=0.05, softness=0.1)
class UncertaintyAware(ConformalLoss):
    """Make the APS scores of rows without cross-entropy uniform (Einbinder et al. 2022).

    One row in `every` is held out. The ``"held_out"`` sampler holds out the same rows in every
    epoch; on ordinary batches they change, and the model can memorise them.
    """

    def __init__(
        self, class_counts: CountsLike, *, every: int = 5, **options: Unpack[ConformalOptions]
    ) -> None:
        super().__init__(class_counts, **options)
        check_number("every", every, 2)
        self.every = every
        self.sampler = ("held_out", {"every": every})

    def fit(self, logits: Tensor, y: Tensor) -> Tensor:
        is_fitted = torch.arange(1, len(y) + 1, device=y.device) % self.every > 0
        return self.average(self.cross_entropy(logits, y), y, is_fitted)

    def penalty(self, logits: Tensor, y: Tensor) -> Tensor:
        logits, y = logits[self.every - 1 :: self.every], y[self.every - 1 :: self.every]
        if not len(y):
            return logits.sum()
        scores = self.compute_scores(logits, y)
        label_scores = gather_label_values(scores, y)
        precedes = compute_soft_membership(scores, label_scores[:, None], self.softness)
        # `precedes` is 0.5 for the label itself, where APS has a uniform random number.
        randomization = (torch.rand_like(label_scores) - 0.5) * (-label_scores).exp()
        aps_scores = (precedes * (-scores).exp()).sum(1) + randomization
        uniform_quantiles = (torch.arange(len(y), device=y.device) + 0.5) / len(y)
        return (aps_scores.sort().values - uniform_quantiles).abs().max() + 0.5 / len(y)
