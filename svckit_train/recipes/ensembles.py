"""Recipes that train several experts on a shared trunk: BBN, RIDE and SADE."""

from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from svckit.validation import check_count, check_number, compute_class_prior
from svckit_train.data.batches import Batch
from svckit_train.experts import Router, add_experts, find_experts
from svckit_train.heads import CosineHead, Head, forward_with_features
from svckit_train.recipes._objectives import PairedSampler, ScheduledObjective
from svckit_train.recipes.decoupling import add_second_stage
from svckit_train.recipes.registry import change_last, clear_logit_prior, register_recipe
from svckit_train.stages import Objective, Stage
from svckit_train.training import Training

_COSINE_SCALE = 30.0
_ROUTER_POSITIVE_WEIGHT = 100.0


@register_recipe("bbn")
def bbn(stages: list[Stage], branch: str | int | None = None) -> list[Stage]:
    """Shift from a branch on ordinary batches to one on reversed batches (Zhou et al. 2020)."""
    objective = partial(BBNObjective, branch=branch)
    return change_last(stages, objective=objective, finish=[clear_logit_prior])


@register_recipe("ride")
def ride(
    stages: list[Stage],
    n_experts: int = 3,
    diversity: float = 0.2,
    routing: float = 0.0,
    branch: str | int | None = None,
) -> list[Stage]:
    """Train experts with a reward for their divergence (Wang et al. 2021).

    Each has the loss named before this recipe, or else LDAM with deferred reweighting. A positive
    `routing` adds a stage of that length, which learns when to skip the remaining experts.
    """
    check_count("n_experts", n_experts, 2)
    check_number("diversity", diversity, 0)
    if stages[-1].loss is None or getattr(stages[-1].loss, "is_optional", False):
        options = {"weights": "effective_number", "weights_from": 0.8, **stages[-1].loss_options}
        stages = change_last(stages, loss="ldam", loss_options=options)
    objective = partial(RIDEObjective, n_experts=n_experts, diversity=diversity, branch=branch)
    stages = change_last(stages, objective=objective, finish=[clear_logit_prior])
    if not routing:
        return stages
    stage = Stage(
        "routing", routing, [_add_routers], objective=RoutingObjective, finish=[clear_logit_prior]
    )
    return add_second_stage(stages, stage, lr=0.01)


@register_recipe("sade")
def sade(
    stages: list[Stage], reversal: float = 2.0, branch: str | int | None = None
) -> list[Stage]:
    """Train experts for the training prior, a uniform and a reversed one (Zhang et al. 2022)."""
    objective = partial(SADEObjective, reversal=reversal, branch=branch)
    return change_last(stages, objective=objective, finish=[clear_logit_prior])


class ExpertObjective(ScheduledObjective):
    """Add experts to the model, with cosine heads if the loss or `scale` requires them."""

    serves = frozenset({"cosine_head"})

    def __init__(
        self,
        training: Training,
        n_experts: int,
        branch: str | int | None,
        scale: float | None = None,
    ) -> None:
        super().__init__(training)
        if training.network is not training.model:
            raise ValueError("Experts need the whole model. Name them before the second stage.")
        classifier = training.classifier()
        if isinstance(classifier, Head) and not isinstance(classifier, CosineHead):
            raise ValueError(
                f"Experts have heads of their own, which would replace the model's "
                f"{type(classifier).__name__}. Remove the part of the recipe that adds it."
            )
        scale = getattr(self.loss, "scale", None) or scale
        model = add_experts(training.model, classifier, n_experts, scale, branch)
        self.network = training.model = model.to(training.device)
        self.experts = find_experts(model)

    def compute_features(self, batch: Batch) -> Tensor:
        """Return the concatenated features of the experts."""
        return forward_with_features(self.network, self.experts.head, self.view(batch.x))[1]

    def sum_losses(self, logits: Tensor, y: Tensor) -> Tensor:
        """Return the sum of the experts' losses, given logits of shape (N, n_experts, K)."""
        return torch.stack([self.loss(each, y) for each in logits.unbind(1)]).sum()


class BBNObjective(ExpertObjective):
    """Interpolate the features and the losses of two branches by ``1 - progress ** 2``."""

    def __init__(self, training: Training, branch: str | int | None) -> None:
        training.sampler = PairedSampler(training, "bbn", power=-1.0, seed=training.seed)
        super().__init__(training, 2, branch)
        if self.experts.head.scale is not None:
            raise ValueError("A cosine head cancels bbn's mixing. Use a loss without `scale`.")

    def forward(self, batch: Batch) -> Tensor:
        self.experts.deals_rows = True
        try:
            features, reversed_features = self.compute_features(batch).chunk(2)
        finally:
            self.experts.deals_rows = False
        weight, (y, reversed_y) = 1 - self.progress**2, batch.y.chunk(2)
        logits = self.experts.head(2 * weight * features + 2 * (1 - weight) * reversed_features)
        return weight * self.loss(logits, y) + (1 - weight) * self.loss(logits, reversed_y)


def compute_divergence(logits: Tensor, temperatures: Tensor) -> Tensor:
    """Return the summed Kullback-Leibler divergence of the experts from their detached mean."""
    log_p = (logits / temperatures).log_softmax(2)
    mean_log_p = (logits.detach().mean(1, keepdim=True) / temperatures).log_softmax(2)
    return temperatures.mean() ** 2 * (mean_log_p.exp() * (mean_log_p - log_p)).sum() / len(logits)


class RIDEObjective(ExpertObjective):
    """The sum of the experts' losses, minus `diversity` times their divergence.

    Rare classes get lower temperatures once the loss's class weights apply.
    """

    temperatures: Tensor

    def __init__(
        self, training: Training, n_experts: int, diversity: float, branch: str | int | None
    ) -> None:
        super().__init__(training, n_experts, branch, _COSINE_SCALE)
        prior = torch.from_numpy(compute_class_prior(training.class_counts)).float()
        temperatures = 0.95 + 0.05 * len(prior) * prior
        self.register_buffer("temperatures", temperatures / temperatures.max(), persistent=False)
        self.diversity = diversity

    def forward(self, batch: Batch) -> Tensor:
        logits = self.experts.head.each(self.compute_features(batch))
        is_reweighted = self.progress >= getattr(self.loss, "weights_from", 0.0)
        divergence = compute_divergence(logits, self.temperatures.where(is_reweighted, 1.0))
        return self.sum_losses(logits, batch.y) - self.diversity * divergence


def _add_routers(training: Training) -> None:
    experts = find_experts(training.model)
    head = experts.head
    sizes = head.in_features // head.n_experts, head.out_features
    experts.routers.extend(Router(*sizes) for _ in range(head.n_experts - 1))
    training.train_only(experts.routers)


class RoutingObjective(Objective):
    """Train each router to continue if the running mean is wrong and a later one is correct."""

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self.experts = find_experts(training.model)

    def forward(self, batch: Batch) -> Tensor:
        head, losses = self.experts.head, []
        _, features = forward_with_features(self.network, head, self.view(batch.x))
        expert_counts = torch.arange(1, head.n_experts + 1, device=features.device)
        means = head.each(features).cumsum(1) / expert_counts[:, None]
        is_correct = means.argmax(2) == batch.y[:, None]
        for index, router in enumerate(self.experts.routers):
            log_odds = router(features.chunk(head.n_experts, 1)[index], means[:, index]).float()
            targets = (~is_correct[:, index] & is_correct[:, index + 1 :].any(1)).float()
            weight = log_odds.new_full((), _ROUTER_POSITIVE_WEIGHT)
            losses.append(F.binary_cross_entropy_with_logits(log_odds, targets, pos_weight=weight))
        return torch.stack(losses).mean()


def compute_expert_offsets(counts: np.ndarray, reversal: float) -> np.ndarray:
    """Return the (3, K) offsets that SADE's experts add to their logits in training."""
    log_prior = np.log(compute_class_prior(counts))
    # Classes without rows keep their prior: as the rarest, they would otherwise get the largest.
    order = np.argsort(counts, kind="stable")[np.sum(counts == 0) :]
    log_reversed = log_prior.copy()
    log_reversed[order] = log_prior[order[::-1]]
    return np.stack([np.zeros_like(log_prior), log_prior, log_prior - reversal * log_reversed])


class SADEObjective(ExpertObjective):
    """The sum of three experts' losses, each with its own logit offsets."""

    offsets: Tensor

    def __init__(self, training: Training, reversal: float, branch: str | int | None) -> None:
        super().__init__(training, 3, branch, _COSINE_SCALE)
        offsets = torch.from_numpy(compute_expert_offsets(training.class_counts, reversal))
        self.register_buffer("offsets", offsets.float(), persistent=False)

    def forward(self, batch: Batch) -> Tensor:
        logits = self.experts.head.each(self.compute_features(batch))
        return self.sum_losses(logits + self.offsets, batch.y)
