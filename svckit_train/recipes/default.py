"""The default recipe, which adapts to the type of the inputs and to the number of epochs."""

from dataclasses import replace

from torch import Tensor, nn

from svckit_train.augment import Augment, drop_tokens, select_image_augment
from svckit_train.data.batches import load_first_batch
from svckit_train.heads import ClassifierNotFoundError, Inputs
from svckit_train.losses import Loss, make_loss
from svckit_train.recipes.contrastive import SimCLRViewObjective
from svckit_train.recipes.prototypes import DEFAULT_SHARE, blend_if_supported
from svckit_train.recipes.registry import change_last, register_recipe
from svckit_train.stages import Stage
from svckit_train.training import Training

# Shorter runs underfit with AutoAugment.
_MIN_LONG_RUN_EPOCHS = 60
# Beyond this many epochs, the product of weight decay and epochs is constant.
_MAX_FULL_DECAY_EPOCHS = 30
_WEIGHT_DECAY = 0.3
_IMAGE_BLEND_SHARE = 0.3


@register_recipe("default")
def default(stages: list[Stage], adaptive: bool = True) -> list[Stage]:
    """Train with the "layerwise" optimizer, then apply `prototype_blend` if the model allows it.

    With `adaptive`, images get augmentation and logit adjustment, and in long runs ProCo. A bag of
    tokens gets token dropout.
    """
    if not adaptive:
        return change_last(stages, optimizer="layerwise", finish=[blend_if_supported])
    return change_last(
        stages,
        optimizer="layerwise",
        augment=_select_augment,
        prepare=[_scale_weight_decay],
        loss=_make_default_loss,
        objective=SimCLRViewObjective,
        finish=[_blend_classifier],
    )


def _select_augment(model: nn.Module, x: Inputs, epochs: int) -> str | Augment | None:
    layer = next(model.children(), None) if isinstance(model, nn.Sequential) else model
    if isinstance(layer, nn.EmbeddingBag) and layer.padding_idx == 0 and isinstance(x, Tensor):
        return drop_tokens
    return select_image_augment("autoaugment" if epochs >= _MIN_LONG_RUN_EPOCHS else "crop_flip", x)


def _has_images(training: Training) -> bool:
    x = load_first_batch(training.data, training.device).x
    return select_image_augment("crop", x) is not None


def _scale_weight_decay(training: Training) -> None:
    settings = training.optimization
    is_default = settings.optimizer == "layerwise" and settings.weight_decay is None
    if is_default and training.n_epochs > _MAX_FULL_DECAY_EPOCHS and _has_images(training):
        weight_decay = _WEIGHT_DECAY * _MAX_FULL_DECAY_EPOCHS / training.n_epochs
        training.optimization = replace(settings, weight_decay=weight_decay)


def _make_default_loss(training: Training, **options: object) -> Loss:
    stage, counts = training.stage, training.class_counts
    assert isinstance(stage, Stage)
    # Another part of the recipe may correct the prior, and it must not be corrected twice.
    is_customized = options or stage.sampler or stage.final_sampler or not training.is_last_stage
    if is_customized or stage.objective is not SimCLRViewObjective or not _has_images(training):
        return make_loss("cross_entropy", counts, **options)
    if training.n_epochs >= _MIN_LONG_RUN_EPOCHS and training.augment is not None:
        try:
            return make_loss("proco", counts, n_features=training.classifier().in_features)
        except ClassifierNotFoundError:
            pass
    return make_loss("balanced_softmax", counts)


_make_default_loss.is_optional = True  # type: ignore[attr-defined]


def _blend_classifier(training: Training) -> None:
    blend_if_supported(training, _IMAGE_BLEND_SHARE if _has_images(training) else DEFAULT_SHARE)
