"""BCL and ProCo with their published augmentation of images."""

import torch
from torch import Tensor

from svckit_train import augment
from svckit_train.data.batches import Batch
from svckit_train.heads import forward_with_features
from svckit_train.recipes.registry import change_last, register_recipe
from svckit_train.stages import Objective, Stage


@register_recipe("balanced_contrastive")
def balanced_contrastive(stages: list[Stage], **options: object) -> list[Stage]:
    """Train with the loss ``balanced_contrastive`` and its `options` (Zhu et al. 2022)."""
    return _add_contrastive_loss(stages, "balanced_contrastive", options)


@register_recipe("proco")
def proco(stages: list[Stage], **options: object) -> list[Stage]:
    """Train with the loss ``proco`` and its `options` (Du et al. 2024)."""
    return _add_contrastive_loss(stages, "proco", options)


def _add_contrastive_loss(stages: list[Stage], name: str, options: dict) -> list[Stage]:
    fields = {"objective": SimCLRViewObjective, "augment": "autoaugment"}
    return change_last(stages, loss=name, loss_options=options, **fields)


class SimCLRViewObjective(Objective):
    """With ``augment="autoaugment"``, draw the contrasted views from SimCLR's policy.

    All views then share one forward pass. Any other augmentation applies to all views alike.
    """

    is_optional = True

    def forward(self, batch: Batch) -> Tensor:
        if self.augment is not augment.autoaugment or "views" not in self.needs:
            return super().forward(batch)
        assert self.classifier is not None
        with torch.autocast(batch.y.device.type, enabled=False):
            contrasted = augment.simclr(torch.cat([batch.x] * (self.loss.n_views - 1)))
        x = torch.cat([self.view(batch.x), contrasted])
        logits, features = forward_with_features(self.network, self.classifier, x)
        views = features.unflatten(0, (-1, len(batch.y)))
        weight = self.classifier.weight
        return self.loss(logits[: len(batch.y)], batch.y, views=views, classifier_weight=weight)
