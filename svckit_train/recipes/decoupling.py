"""Second stages, which freeze the backbone and refit the classifier."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from numbers import Real

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from svckit.validation import check_positive, compute_class_prior
from svckit_train._registry import check_parameter
from svckit_train.data.datasets import ArrayDataset
from svckit_train.heads import AdjustedHead, Head
from svckit_train.losses import make_loss
from svckit_train.recipes.checks import reject_cosine_loss, reject_view_loss
from svckit_train.recipes.registry import change_last, register_recipe
from svckit_train.stages import Hook, Stage
from svckit_train.training import Training

# The first stage of weight balancing: 25 times the usual decay, as published for SGD.
_STRONG_WEIGHT_DECAY = {"sgd": 5e-3, "adam": 5e-3, "adamw": 0.5, "layerwise": 0.5}
# Kang et al. (2020) use 0.2 with batches of 512; this is scaled to batches of 128.
_DECOUPLING_LR = 0.05
# The second-stage weight decay of Kang et al. (2020). Other optimizers keep their default.
_SECOND_STAGE_WEIGHT_DECAY = {"sgd": 5e-4}


def add_second_stage(
    stages: list[Stage], stage: Stage, lr: float, cache: bool = False, optimizer: str = "adamw"
) -> list[Stage]:
    """Append `stage` with its own optimizer and a cosine schedule without warm-up.

    The run's learning rate suits a backbone, and may be far too low for a head with few steps.
    With `cache`, the features are computed once, without augmentation.
    """
    check_positive("length", stage.length)
    check_positive("lr", lr)
    weight_decay = _SECOND_STAGE_WEIGHT_DECAY.get(optimizer)
    settings = {"optimizer": optimizer, "lr": lr, "weight_decay": weight_decay}
    settings |= {"schedule": "cosine", "warmup": 0.0, **stage.optimization}
    is_first_trained = not any(earlier.length for earlier in stages)
    stages = [*_require_classifier(stages, stage.name), replace(stage, optimization=settings)]
    if cache:
        check = partial(reject_view_loss, method=stage.name)
        stages = change_last(stages, prepare=[cache_features], checks=[check])
    return change_last(stages, prepare=[_use_run_optimizer]) if is_first_trained else stages


@register_recipe("crt")
def crt(
    stages: list[Stage],
    length: float = 0.1,
    lr: float = _DECOUPLING_LR,
    cache: bool = False,
    optimizer: str = "sgd",
) -> list[Stage]:
    """Add a stage that trains a new classifier on class-balanced batches (Kang et al. 2020)."""
    prepare = [freeze_backbone, reset_classifier]
    stage = Stage("crt", length, prepare, sampler="class_balanced", rebalances=True)
    return add_second_stage(stages, stage, lr, cache, optimizer)


@register_recipe("lws")
def lws(
    stages: list[Stage],
    length: float = 0.1,
    lr: float = _DECOUPLING_LR,
    cache: bool = False,
    optimizer: str = "sgd",
) -> list[Stage]:
    """Add a stage that learns one factor per logit on class-balanced batches (Kang et al. 2020)."""
    prepare = [partial(_attach_adjustment, make_adjustment=ClassScales)]
    checks = [partial(reject_cosine_loss, method="lws")]
    stage = Stage("lws", length, prepare, sampler="class_balanced", checks=checks, rebalances=True)
    return add_second_stage(stages, stage, lr, cache, optimizer)


@register_recipe("disalign")
def disalign(
    stages: list[Stage],
    rho: float = 1.2,
    length: float = 0.1,
    lr: float = 0.02,
    cache: bool = False,
    optimizer: str = "adamw",
) -> list[Stage]:
    """Add a stage that learns a gated factor and offset per logit (Zhang et al. 2021).

    Its cross-entropy weights each class by ``prior ** -rho``.
    """

    def make_weighted_loss(training: Training, **options: object) -> nn.Module:
        weights = compute_class_prior(training.class_counts) ** -rho
        return make_loss("cross_entropy", training.class_counts, **{"weights": weights} | options)

    prepare = [partial(_attach_adjustment, make_adjustment=GatedAlignment)]
    stage = Stage("disalign", length, prepare, make_weighted_loss, rebalances=True)
    return add_second_stage(stages, stage, lr, cache, optimizer)


@register_recipe("gml")
def gml(
    stages: list[Stage],
    length: float = 0.1,
    lr: float = 0.02,
    cache: bool = False,
    ensemble: Sequence[float] | None = None,
    optimizer: str = "adamw",
) -> list[Stage]:
    """Add a stage that trains a new classifier on the geometric mean loss (Du and Wu 2023).

    With two temperatures as `ensemble`, the model averages the new and the old classifier.
    """

    def attach_old_classifier(training: Training) -> None:
        if ensemble is not None:
            classifier = training.classifier()
            average = ClassifierAverage(copy.deepcopy(classifier), *ensemble)
            training.replace_classifier(AdjustedHead(classifier, average))

    is_valid = ensemble is None or (
        isinstance(ensemble, tuple | list)
        and [isinstance(value, Real) and float(value) > 0 for value in ensemble] == [True, True]
    )
    requirement = "two positive temperatures, for the new and the old classifier"
    check_parameter(is_valid, "ensemble", ensemble, requirement)
    prepare = [attach_old_classifier, freeze_backbone, reset_classifier]
    stage = Stage("gml", length, prepare, "gml", rebalances=True)
    return add_second_stage(stages, stage, lr, cache, optimizer)


@register_recipe("weight_balancing")
def weight_balancing(
    stages: list[Stage],
    length: float = 0.1,
    lr: float = 0.02,
    cache: bool = False,
    weight_decay: float = 0.1,
    radius: float | None = None,
    optimizer: str = "adamw",
) -> list[Stage]:
    """Train with strong weight decay, then tune the classifier under a norm constraint.

    Alshammari et al. (2022). The run's `weight_decay`, if it is set, applies to the first stage,
    and this `weight_decay` to the second.
    """
    check_parameter(radius is None or radius > 0, "radius", radius, "positive")
    stage = Stage(
        "weight_balancing",
        length,
        [freeze_backbone],
        "effective_number",
        hooks=[partial(MaxNorm, radius=radius)],
        optimization={"weight_decay": weight_decay},
        rebalances=True,
        equalizes_norms=True,
    )
    stages = change_last(stages, prepare=[_increase_weight_decay])
    return add_second_stage(stages, stage, lr, cache, optimizer)


@register_recipe("ncm")
def ncm(stages: list[Stage], scale: float = 8.0, cosine: bool = False) -> list[Stage]:
    """Replace the classifier by the nearest class mean, without training (Kang et al. 2020).

    The logits are `scale` times the negative squared distance, or times the cosine.
    """

    def fit_means(training: Training) -> None:
        classifier, labels = training.classifier(), torch.from_numpy(training.labels)
        head = NearestMean(classifier, training.features(), labels, scale, cosine)
        training.replace_classifier(head)

    check_positive("scale", scale)
    # No batch is drawn. The sampler declares that the logit prior is uniform.
    stage = Stage("ncm", 0, [fit_means], sampler="class_balanced")
    return [*_require_classifier(stages, "ncm"), stage]


class ClassScales(nn.Module):
    """Multiply each class's logit by a factor that starts at 1."""

    def __init__(self, classifier: nn.Linear) -> None:
        super().__init__()
        self.class_scales = nn.Parameter(torch.ones(classifier.out_features))

    def forward(self, logits: Tensor, features: Tensor) -> Tensor:
        return logits * self.class_scales


class GatedAlignment(nn.Module):
    """``(1 + g * gains) * z + g * offsets``, with a gate g of the features; initially ``z``."""

    def __init__(self, classifier: nn.Linear) -> None:
        super().__init__()
        self.gains = nn.Parameter(torch.zeros(classifier.out_features))
        self.offsets = nn.Parameter(torch.zeros(classifier.out_features))
        self.gate = nn.Parameter(torch.zeros(classifier.in_features))
        self.gate_bias = nn.Parameter(torch.zeros(()))

    def forward(self, logits: Tensor, features: Tensor) -> Tensor:
        # Without the square root, a few Adam steps on many features would saturate the gate.
        gate_logits = features @ self.gate / math.sqrt(len(self.gate)) + self.gate_bias
        return logits + gate_logits.sigmoid()[:, None] * (self.gains * logits + self.offsets)


class ClassifierAverage(nn.Module):
    """In evaluation mode, return the log of the mean probabilities of two classifiers."""

    def __init__(self, old: nn.Linear, new_temperature: float, old_temperature: float) -> None:
        super().__init__()
        self.old, self.temperatures = old, (new_temperature, old_temperature)

    def forward(self, logits: Tensor, features: Tensor) -> Tensor:
        if self.training:
            return logits
        new_log_p = (logits / self.temperatures[0]).log_softmax(1)
        old_log_p = (self.old(features) / self.temperatures[1]).log_softmax(1)
        return torch.logaddexp(new_log_p, old_log_p) - math.log(2)


class NearestMean(Head):
    """Compare centered unit features with their mean in each class."""

    centre: Tensor

    def __init__(
        self, linear: nn.Linear, features: Tensor, labels: Tensor, scale: float, cosine: bool
    ) -> None:
        super().__init__(linear)
        self.register_buffer("centre", features.mean(0))
        counts = labels.bincount(minlength=self.out_features)
        sums = features.new_zeros(self.weight.shape).index_add(0, labels, self._normalize(features))
        means = sums / counts.clamp(min=1)[:, None]
        weight = F.normalize(means) if cosine else 2 * means
        bias = torch.zeros(len(means)) if cosine else -1 - means.square().sum(1)
        # A class without rows gets the lowest possible logit.
        bias[counts == 0] = -1 if cosine else -4
        self.weight, self.bias = nn.Parameter(scale * weight), nn.Parameter(scale * bias)

    def _normalize(self, features: Tensor) -> Tensor:
        return F.normalize(features - self.centre)

    def linear_form(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        return self._normalize(features), self.weight, self.bias


class MaxNorm(Hook):
    """After each step, project the classifier's rows onto the ball of `radius`.

    By default that is ``min + 0.1 * (max - min)`` of the initial row norms.
    """

    def __init__(self, training: Training, radius: float | None) -> None:
        super().__init__(training)
        self.classifier = training.classifier()
        norms = self.classifier.weight.detach().norm(dim=1)
        self.radius = radius or float(torch.lerp(norms.min(), norms.max(), 0.1))

    def after_step(self, training: Training) -> None:
        weight = self.classifier.weight.detach()
        weight.mul_((self.radius / weight.norm(dim=1, keepdim=True)).clamp(max=1))


def freeze_backbone(training: Training) -> None:
    """Train only the final linear layer."""
    training.train_only(training.classifier())


def reset_classifier(training: Training) -> None:
    """Reinitialize the final linear layer."""
    training.classifier().reset_parameters()


def cache_features(training: Training) -> None:
    """Run the backbone over the data once, and train the classifier on its features."""
    classifier, features = training.classifier(), training.features()
    training.data = ArrayDataset(features, training.labels)
    training.network, training.augment = classifier, None


def _require_classifier(stages: list[Stage], name: str) -> list[Stage]:
    """Check for the linear layer that the stage `name` needs, before the first stage trains."""
    if stages[-1].name == "routing":
        raise ValueError(f"Routing must be the last stage. Remove {name}, or ride's `routing`.")
    return change_last(stages, checks=[Training.classifier])


def _attach_adjustment(
    training: Training, make_adjustment: Callable[[nn.Linear], nn.Module]
) -> None:
    classifier = training.classifier()
    adjustment = make_adjustment(classifier)
    training.replace_classifier(AdjustedHead(classifier, adjustment))
    training.train_only(adjustment)


def _use_run_optimizer(training: Training) -> None:
    """If no earlier stage trains, a learning rate given to the run applies to this stage."""
    if (settings := training.config.optimization).lr is not None:
        training.optimization = replace(
            training.optimization, optimizer=settings.optimizer, lr=settings.lr
        )


def _increase_weight_decay(training: Training) -> None:
    settings = training.optimization
    if settings.weight_decay is None and isinstance(settings.optimizer, str):
        weight_decay = _STRONG_WEIGHT_DECAY[settings.optimizer]
        training.optimization = replace(settings, weight_decay=weight_decay)
