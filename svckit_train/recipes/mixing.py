"""Recipes that mix each row with a row from a rebalanced sampler: CMO and GLMC."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from svckit.validation import check_number, smooth_counts
from svckit_train.data.batches import Batch
from svckit_train.heads import forward_with_features, logits_of
from svckit_train.losses._functional import apply_head, upcast_half
from svckit_train.recipes._objectives import PairedSampler, ScheduledObjective
from svckit_train.recipes.checks import require_pointwise_loss
from svckit_train.recipes.registry import change_last, clear_logit_prior, register_recipe
from svckit_train.stages import Stage
from svckit_train.training import Training

_PROJECTION_SIZE = 128


@register_recipe("cmo")
def cmo(
    stages: list[Stage],
    probability: float = 0.5,
    power: float = 1.0,
    start: float = 0.015,
    end: float = 0.985,
) -> list[Stage]:
    """Paste patches of rare-class rows onto the batch, as in CutMix (Park et al. 2022).

    A patch's row is drawn in proportion to ``count ** -power``. Between the fractions `start` and
    `end` of the stage, each batch is mixed with `probability`.
    """
    for name, value in {"probability": probability, "start": start, "end": end}.items():
        check_number(name, value, 0, 1)
    objective = partial(CMOObjective, probability=probability, power=power, start=start, end=end)
    return change_last(stages, objective=objective, finish=[clear_logit_prior])


@register_recipe("glmc")
def glmc(
    stages: list[Stage], strength: float = 4.0, label_power: float = 1.2, power: float = 0.0
) -> list[Stage]:
    """Train on a mixup and a CutMix view of each pair of rows, and align them (Du et al. 2023).

    The partner is drawn in proportion to ``count ** -power``, and `strength` weights the
    consistency term. The loss shifts from an auxiliary classifier to the model's own, whose labels
    are weighted by ``count ** -label_power``.
    """
    check_number("strength", strength, 0)
    objective = partial(GLMCObjective, strength=strength, label_power=label_power, power=power)
    checks = [partial(require_pointwise_loss, method="glmc")]
    return change_last(stages, objective=objective, checks=checks, finish=[clear_logit_prior])


def paste_box(background: Tensor, foreground: Tensor, fraction: Tensor) -> tuple[Tensor, Tensor]:
    """Copy one random box of `foreground` onto `background`, and return the box's true fraction.

    The box spans the dimensions after the channels, or the columns of a matrix. It covers
    `fraction` of them before it is clipped at the borders.
    """
    sizes = background.shape[2:] or background.shape[1:]
    half_side = fraction ** (1 / len(sizes)) / 2
    mask = torch.ones((), dtype=torch.bool, device=background.device)
    for size, center in zip(sizes, torch.rand(len(sizes), device=mask.device), strict=True):
        positions = (torch.arange(size, device=mask.device) + 0.5) / size
        mask = mask[..., None] & ((positions - center).abs() < half_side)
    return torch.where(mask, foreground, background), mask.float().mean()


def _require_tensor(training: Training, method: str, *, is_float: bool) -> None:
    x = next(training.load([torch.arange(1)])).x
    if not isinstance(x, Tensor) or x.ndim < 2 or (is_float and not x.is_floating_point()):
        found = (
            f"{x.dtype} of shape {tuple(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
        )
        raise ValueError(
            f"{method} mixes its inputs, so a batch must be one {'floating-point ' * is_float}"
            f"tensor of shape (N, ...); got {found}. Use a recipe such as 'balanced_softmax'."
        )


class CMOObjective(ScheduledObjective):
    """The loss on the labels of both rows, weighted by the area that each contributes."""

    serves = frozenset({"cosine_head"})

    def __init__(
        self, training: Training, probability: float, power: float, start: float, end: float
    ) -> None:
        super().__init__(training)
        _require_tensor(training, "cmo", is_float=False)
        training.sampler = PairedSampler(training, "cmo", 1 - power, training.seed + 1)
        self.probability, self.start, self.end = probability, start, end

    def forward(self, batch: Batch) -> Tensor:
        draw, fraction = torch.rand(2, device=batch.y.device)
        is_scheduled = (self.progress >= self.start) & (self.progress < self.end)
        is_mixed = is_scheduled & (draw < self.probability)
        background, foreground = self.view(batch.x).chunk(2)
        x, fraction = paste_box(background, foreground, fraction * is_mixed)
        logits, (background_y, foreground_y) = logits_of(self.network, x), batch.y.chunk(2)
        background_loss = self.loss(logits, background_y)
        return (1 - fraction) * background_loss + fraction * self.loss(logits, foreground_y)


class GLMCObjective(ScheduledObjective):
    """Two classifiers, weighted by ``progress ** 2`` and its complement, plus a SimSiam term."""

    serves = frozenset()
    label_weights: Tensor

    def __init__(
        self, training: Training, strength: float, label_power: float, power: float
    ) -> None:
        super().__init__(training)
        _require_tensor(training, "glmc", is_float=True)
        training.sampler = PairedSampler(training, "glmc", 1 - power, training.seed + 1)
        self.strength, self.head = strength, training.classifier()
        self.auxiliary_head = nn.Linear(self.head.in_features, self.head.out_features)
        self.projection = nn.Linear(self.head.in_features, _PROJECTION_SIZE)
        self.predictor = nn.Linear(_PROJECTION_SIZE, _PROJECTION_SIZE)
        weights = smooth_counts(training.class_counts) ** -label_power
        # Classes without rows would dominate the mean.
        weights = weights / weights[training.class_counts > 0].mean()
        self.register_buffer("label_weights", torch.tensor(weights).float(), persistent=False)

    def forward(self, batch: Batch) -> Tensor:
        fraction = torch.rand((), device=batch.y.device)
        first, second = self.view(batch.x).chunk(2)
        global_view = first + fraction * (second - first)
        background, foreground = self.view(batch.x).chunk(2)
        local_view, _ = paste_box(background, foreground, fraction)
        x = torch.cat([global_view, local_view])
        logits, features = forward_with_features(self.network, self.head, x)
        with torch.autocast(x.device.type, enabled=False):
            features = upcast_half(features)
            auxiliary_logits, weight = apply_head(self.auxiliary_head, features), self.progress**2
            total = self.strength * self._compute_inconsistency(features)
            for y, label_share in zip(batch.y.chunk(2), (1 - fraction, fraction), strict=True):
                y = y.repeat(2)
                rebalanced = self.label_weights[y] * self.loss.per_row(logits, y)
                values = (1 - weight) * self.loss.per_row(auxiliary_logits, y) + weight * rebalanced
                total = total + label_share * values.mean()
            # The published loss sums over the two views.
            return 2 * total

    def _compute_inconsistency(self, features: Tensor) -> Tensor:
        projections = apply_head(self.projection, features)
        targets = projections.detach().roll(len(features) // 2, 0)
        return -F.cosine_similarity(apply_head(self.predictor, projections), targets).mean()
