"""Recipes that change the angles and norms between the features and the classifier's weights."""

import math
from functools import partial
from typing import Unpack

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from svckit.validation import CountsLike, check_count, check_number
from svckit_train._registry import check_option_types
from svckit_train.data.batches import Batch
from svckit_train.heads import CosineHead, Head
from svckit_train.losses._functional import apply_head, gather_label_values
from svckit_train.losses.base import Loss, LossOptions
from svckit_train.recipes._objectives import ScheduledObjective
from svckit_train.recipes.checks import reject_cosine_loss
from svckit_train.recipes.registry import change_last, clear_logit_prior, register_recipe
from svckit_train.stages import Stage
from svckit_train.training import Training

_INITIAL_BLEND = 1500


@register_recipe("a_softmax")
def a_softmax(stages: list[Stage], **options: object) -> list[Stage]:
    """Multiply the label's angle by `m` (SphereFace; Liu et al. 2017). See `AngularMargin`."""

    def replace_head(training: Training) -> None:
        training.replace_classifier(UnitWeightHead(training.classifier()))

    def make_angular_loss(training: Training, **options: Unpack[LossOptions]) -> Loss:
        return AngularMargin(training.class_counts, **options)

    check_option_types(AngularMargin, options)
    checks = [partial(reject_cosine_loss, method="a_softmax")]
    fields = {"prepare": [replace_head], "loss": make_angular_loss, "checks": checks}
    return change_last(stages, loss_options=options, **fields)


@register_recipe("progressive_margin")
def progressive_margin(stages: list[Stage], **options: object) -> list[Stage]:
    """Learn margins between ordered classes (Deng et al. 2021). See `ProgressiveMargin`."""

    def make_margin_loss(training: Training, **options: Unpack[LossOptions]) -> Loss:
        n_features = training.classifier().in_features
        return ProgressiveMargin(training.class_counts, n_features=n_features, **options)

    check_option_types(ProgressiveMargin, options)
    return change_last(stages, loss=make_margin_loss, loss_options=options)


@register_recipe("wcdas")
def wcdas(stages: list[Stage], scale: float = 250.0, learn_scale: bool = False) -> list[Stage]:
    """Replace the classifier by a `WrappedCauchyHead` (Han 2023)."""

    def replace_head(training: Training) -> None:
        training.replace_classifier(WrappedCauchyHead(training.classifier(), scale, learn_scale))

    check_number("scale", scale, 1, closed="right")
    checks = [partial(reject_cosine_loss, method="wcdas")]
    return change_last(stages, prepare=[replace_head], checks=checks)


@register_recipe("fcc")
def fcc(stages: list[Stage], gamma: float = 0.5, start: float = 0.25) -> list[Stage]:
    """From the fraction `start` on, scale up the features of large classes (Li et al. 2023)."""
    check_number("gamma", gamma, 0)
    check_number("start", start, 0, 1)
    objective = partial(FCCObjective, gamma=gamma, start=start)
    return change_last(stages, objective=objective, finish=[clear_logit_prior])


class UnitWeightHead(Head):
    """Logits that are the norm of the features times their cosine with each class's weights."""

    def linear_form(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        return features, F.normalize(self.weight, dim=1), None


def multiply_angle(cosines: Tensor, m: int) -> Tensor:
    """Return ``cos(m * angle)``, continued so that it decreases on all of [0, pi]."""
    # Chebyshev's recurrence, since acos has an infinite slope at -1 and 1.
    previous, current = torch.ones_like(cosines), cosines
    for _ in range(m - 1):
        previous, current = current, 2 * cosines * current - previous
    intervals = (m * cosines.detach().acos() / math.pi).floor().clamp(max=m - 1)
    return (1 - 2 * (intervals % 2)) * current - 2 * intervals


class AngularMargin(Loss):
    """A-Softmax, on the logits of a `UnitWeightHead`.

    The label's logit is the mean of the multiplied angle's, with weight 1, and the plain one's,
    with a weight that falls from 1500 to `blend` over the fraction `anneal` of the run. The
    published ``blend=5, anneal=0.1`` needs balanced batches, or rare classes are never learned.
    """

    needs = frozenset({"features"})
    keeps_prior = False
    _uses_progress = True

    def __init__(
        self,
        class_counts: CountsLike,
        *,
        m: int = 4,
        blend: float = 20.0,
        anneal: float = 1.0,
        **options: Unpack[LossOptions],
    ) -> None:
        super().__init__(class_counts, **options)
        self.m = check_count("m", m)
        self.blend = check_number("blend", blend, 0, _INITIAL_BLEND, closed="right")
        self.anneal = check_number("anneal", anneal, 0, 1, closed="right")

    def compute(self, logits: Tensor, y: Tensor, features: Tensor) -> Tensor:
        fraction = (self.device_progress / self.anneal).clamp(max=1)
        blend = 1 / ((1 - fraction) / _INITIAL_BLEND + fraction / self.blend)
        norms = features.norm(dim=1).clamp(min=1e-6)
        cosines = (gather_label_values(logits, y) / norms).clamp(-1, 1)
        shifts = norms * (multiply_angle(cosines, self.m) - cosines) / (1 + blend)
        logits = logits.scatter_add(1, y[:, None], shifts[:, None])
        return self.average(self.cross_entropy(logits, y), y)


class ProgressiveMargin(Loss):
    """Margins that two small networks predict from running class statistics, on a cosine head.

    A class's statistics are the centroid of its unit features, that centroid's squared distance
    from the mean centroid, and the variance around it. From them, one network gives the height and
    width of a Gaussian over the distance between class indices. From their latest change, the
    other gives a margin against all classes. The two margins are at most `ordinal` and
    `variational`, and at least half of that, since cross-entropy alone would drive them to zero.
    """

    needs = frozenset({"features"})
    keeps_prior = False
    centres: Tensor
    spreads: Tensor

    def __init__(
        self,
        class_counts: CountsLike,
        *,
        n_features: int,
        ordinal: float = 0.2,
        variational: float = 0.1,
        momentum: float = 0.9,
        **options: Unpack[LossOptions],
    ) -> None:
        options.setdefault("scale", 30.0)
        super().__init__(class_counts, **options)
        self.ordinal = check_number("ordinal", ordinal, 0)
        self.variational = check_number("variational", variational, 0)
        self.momentum = check_number("momentum", momentum, 0, 1, closed="left")
        self.register_buffer("centres", torch.zeros(self.n_classes, n_features))
        self.register_buffer("spreads", torch.zeros(self.n_classes, 1))
        self.ordinal_net, self.variational_net = (
            nn.Sequential(nn.Linear(n_features + 2, 32), nn.ReLU(), nn.Linear(32, n), nn.Sigmoid())
            for n in (2, 1)
        )

    def _get_statistics(self, y: Tensor) -> Tensor:
        distances = (self.centres[y] - self.centres.mean(0)).square().sum(1, keepdim=True)
        return torch.cat([self.centres[y], distances, self.spreads[y]], 1)

    def _update_statistics(self, unit_features: Tensor, y: Tensor) -> None:
        rates = (1 - self.momentum) / (y[:, None] == y).sum(1, keepdim=True)
        residuals = unit_features - self.centres[y]
        self.spreads.index_add_(0, y, rates * (residuals.square().sum(1, True) - self.spreads[y]))
        self.centres.index_add_(0, y, rates * residuals)

    def compute(self, logits: Tensor, y: Tensor, features: Tensor) -> Tensor:
        previous = self._get_statistics(y)
        if self.training:
            self._update_statistics(F.normalize(features.detach()).float(), y)
        current = self._get_statistics(y)
        height, width = ((1 + apply_head(self.ordinal_net, current)) / 2).split(1, dim=1)
        variational = (1 + apply_head(self.variational_net, current - previous)) / 2
        distances = torch.arange(self.n_classes, device=y.device) - y[:, None]
        ordinal = height * torch.exp(-0.5 * (distances / (2 * width)).square())
        margins = (self.ordinal * ordinal + self.variational * variational) * (distances != 0)
        return self.average(self.cross_entropy(logits + (self.scale or 1.0) * margins, y), y)


class WrappedCauchyHead(Head):
    """Logits that are a wrapped Cauchy density of the angle, with a learned concentration."""

    def __init__(self, linear: nn.Linear, scale: float, learn_scale: bool) -> None:
        super().__init__(linear)
        self.sharpness = nn.Parameter(torch.full((self.out_features,), -1.0))
        inverse_softplus = scale - 1 + math.log(-math.expm1(1 - scale))
        self.raw_scale = nn.Parameter(torch.tensor(inverse_softplus), requires_grad=learn_scale)

    def logits(self, features: Tensor) -> Tensor:
        cosines = F.linear(F.normalize(features), F.normalize(self.weight))
        rho = self.sharpness.sigmoid().clamp(max=0.99)
        density = (1 - rho**2) / (2 * math.pi * (1 + rho**2 - 2 * rho * cosines))
        return (1 + F.softplus(self.raw_scale)) * density


class FCCObjective(ScheduledObjective):
    """Multiply the classifier's input by ``1 + gamma * (1 - rank / K)``; rank 0 is the largest.

    The factor depends on the label, so it is never part of the model.
    """

    factors: Tensor

    def __init__(self, training: Training, gamma: float, start: float) -> None:
        super().__init__(training)
        self.head, self.start = training.classifier(), start
        if isinstance(self.head, CosineHead | WrappedCauchyHead):
            raise ValueError("A cosine head cancels fcc's factors. Remove fcc, or change the loss.")
        ranks = np.argsort(-training.class_counts, kind="stable").argsort()
        factors = torch.from_numpy(1 + gamma * (1 - ranks / len(ranks))).float()
        self.register_buffer("factors", factors, persistent=False)

    def forward(self, batch: Batch) -> Tensor:
        factors = self.factors[batch.y, None].where(self.progress >= self.start, 1.0)
        with self.head.register_forward_pre_hook(lambda layer, inputs: inputs[0] * factors):
            return super().forward(batch)
