"""Blend the classifier with a linear discriminant of the class means."""

from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from svckit.heads import ClassMoments, compute_class_moments
from svckit.validation import check_number, compute_class_prior
from svckit_train._inference import get_linear_parameters, predict_batches
from svckit_train.data.batches import load_first_batch
from svckit_train.data.datasets import take
from svckit_train.heads import ClassifierNotFoundError, Head
from svckit_train.recipes.registry import change_last, register_recipe
from svckit_train.stages import Stage
from svckit_train.training import Training

DEFAULT_SHARE = 0.6
# A class with this many rows is blended half as much as the rarest.
_HALF_SHARE_ROWS = 50
# The standard deviation of the discriminant's logits, relative to that of the trained logits.
_RELATIVE_SCALE = 1.5
_MAX_ROWS_PER_CLASS = 200
_SHRINKAGE = 0.3
_MAX_FEATURES = 4096


@register_recipe("prototype_blend")
def prototype_blend(stages: list[Stage], share: float = DEFAULT_SHARE) -> list[Stage]:
    """Move each rare class's weights towards its whitened feature mean, without training.

    From few rows, a mean has a much lower variance than a discriminatively trained weight.
    """
    blend = partial(_blend_classifier, share=check_number("share", share, 0, 1))
    return change_last(stages, checks=[_get_linear_classifier], finish=[blend])


def blend_if_supported(training: Training, share: float = DEFAULT_SHARE) -> None:
    """Apply `prototype_blend`, unless the model does not end in a plain linear layer."""
    try:
        _get_linear_classifier(training)
    except ClassifierNotFoundError:
        return
    _blend_classifier(training, share)


def _get_linear_classifier(training: Training) -> nn.Linear:
    layer, x = training.classifier(), load_first_batch(training.data, training.device).x
    is_plain = not isinstance(layer, Head) and isinstance(layer.weight, nn.Parameter)
    is_trainable = is_plain and layer.weight.requires_grad
    if not (is_trainable and get_linear_parameters(training.network, layer, x)):
        raise ClassifierNotFoundError(
            "prototype_blend needs logits straight from a trainable nn.Linear layer."
        )
    if layer.in_features > _MAX_FEATURES:
        raise ClassifierNotFoundError(
            f"prototype_blend takes at most {_MAX_FEATURES} features; got {layer.in_features}. "
            "Use ncm."
        )
    return layer


@torch.no_grad()
def _blend_classifier(training: Training, share: float) -> None:
    layer, counts = _get_linear_classifier(training), training.class_counts
    weight = layer.weight.cpu().double()
    bias = weight.new_zeros(len(weight)) if layer.bias is None else layer.bias.cpu().double()
    moments = _compute_moments(training, layer)
    center, means, total = map(torch.from_numpy, (moments.center, moments.means, moments.total))
    if not total.trace() > 1e-12 * center.square().sum():
        return  # The features are constant.
    directions = torch.from_numpy(moments.solve_discriminant(_SHRINKAGE))
    directions /= (directions * means).sum(1, keepdim=True).clamp(min=1e-30).sqrt()

    def compute_logit_scale(rows: Tensor) -> Tensor:
        rows = rows - rows.mean(0)
        return (rows @ total * rows).sum().clamp(min=1e-30).sqrt()

    directions *= _RELATIVE_SCALE * compute_logit_scale(weight) / compute_logit_scale(directions)
    prior = compute_class_prior(counts) if training.logit_prior is None else training.logit_prior
    offsets = torch.from_numpy(np.log(prior + 1 / counts.sum())) - directions @ center
    # A shift of all logits does not change the softmax, but would after blending by class.
    directions, offsets = (
        new + (old - new).mean(0) for old, new in ((weight, directions), (bias, offsets))
    )
    shares = torch.from_numpy(2 * share / (1 + np.sqrt(1 + 8 * counts / _HALF_SHARE_ROWS)))
    # New parameters, so that an embedding that is tied to the old weight keeps it.
    layer.weight, layer.bias = (
        nn.Parameter(values.to(layer.weight))
        for values in (weight.lerp(directions, shares[:, None]), bias.lerp(offsets, shares))
    )


def _compute_moments(training: Training, layer: nn.Linear) -> ClassMoments:
    """Weight each class by the square root of its count, so that neither end dominates."""
    counts, labels, config = training.class_counts, training.labels, training.config
    shuffled = np.random.default_rng(0).permutation(len(labels))
    by_class = shuffled[labels[shuffled].argsort(stable=True)]
    ranks = np.arange(len(labels)) - (counts.cumsum() - counts)[labels[by_class]]
    data = take(training.data, np.sort(by_class[ranks < _MAX_ROWS_PER_CLASS]))
    outputs = predict_batches(
        training.network, data, config.batch_size, classifier=layer, workers=config.workers
    )
    batches = (
        (features.cpu().double().numpy(), y.numpy())
        for _, y, features in outputs
        if features is not None
    )
    return compute_class_moments(batches, counts.clip(max=_MAX_ROWS_PER_CLASS), np.sqrt(counts))
