"""Contrastive pre-training without labels, in forms that emphasize rare rows."""

__lazy_modules__ = ["sklearn.cluster"]

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from sklearn.cluster import MiniBatchKMeans
from torch import Tensor, nn
from torch.nn import functional as F

from svckit.validation import check_count, check_number, check_positive
from svckit_train.data.batches import Batch
from svckit_train.heads import forward_with_features
from svckit_train.losses.contrastive import compute_supcon_loss
from svckit_train.recipes._objectives import call_with_parameters
from svckit_train.recipes.registry import register_recipe
from svckit_train.stages import Objective, Stage
from svckit_train.training import Training


@register_recipe("sdclr")
def sdclr(
    stages: list[Stage], prune: float = 0.9, length: float = 1.0, temperature: float = 0.2
) -> list[Stage]:
    """Pre-train by contrasting the network with a pruned copy of itself (Jiang et al. 2021).

    The copy omits the fraction `prune` of the weights with the smallest magnitude, and has its own
    batch normalization. This stage precedes the last one, which fine-tunes with labels;
    ``"sdclr + pretrained + crt"`` is the paper's linear probe. svckit prunes each layer
    separately, since a global threshold can remove a whole layer. It needs `augment`.
    """
    objective = partial(SDCLRObjective, prune=check_number("prune", prune, 0, 1, closed="left"))
    return _insert_pretraining(stages, "sdclr", objective, length, temperature)


@register_recipe("prototype_rebalanced_ssl")
def prototype_rebalanced_ssl(
    stages: list[Stage], n_prototypes: int = 100, length: float = 1.0, temperature: float = 0.2
) -> list[Stage]:
    """Pre-train by SimCLR, with each row weighted by the inverse size of its cluster.

    Each epoch clusters the features into `n_prototypes` groups by k-means. This is svckit's
    interpretation of a method that is described without formulas. It needs `augment`.
    """
    check_count("n_prototypes", n_prototypes)
    objective = partial(ClusterBalancedObjective, n_prototypes=n_prototypes)
    return _insert_pretraining(stages, "prototype_rebalanced_ssl", objective, length, temperature)


def _insert_pretraining(
    stages: list[Stage],
    name: str,
    objective: Callable[[Training], Objective],
    length: float,
    temperature: float,
) -> list[Stage]:
    stage = Stage(
        name,
        check_positive("length", length),
        loss="supcon",
        loss_options={"temperature": temperature},
        objective=objective,
        augment="simclr",
    )
    return [*stages[:-1], stage, stages[-1]]


class SimCLRObjective(Objective):
    """Identify each row's second view among the batch, with the projection head of ``supcon``."""

    classifier: nn.Linear

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self.row_weights = torch.ones(len(training.labels), device=training.device)

    def encode_view(self, batch: Batch) -> Tensor:
        """Return the features of a new augmented view."""
        return forward_with_features(self.network, self.classifier, self.view(batch.x))[1]

    def encode_second_view(self, batch: Batch) -> Tensor:
        return self.encode_view(batch)

    def forward(self, batch: Batch) -> Tensor:
        views = torch.stack([self.encode_view(batch), self.encode_second_view(batch)]).float()
        with torch.autocast(views.device.type, enabled=False):
            embeddings, rows = self.loss.embed_views(views, batch.rows.to(views.device))
            weights = self.row_weights[rows]
            return compute_supcon_loss(embeddings, rows, self.loss.temperature, weights)


class SDCLRObjective(SimCLRObjective):
    """SimCLR whose second view passes through a pruned copy of the network."""

    def __init__(self, training: Training, prune: float) -> None:
        super().__init__(training)
        self.prune = prune
        self.masks: dict[str, Tensor] = {}
        gains = {
            name: parameter
            for prefix, layer in self.network.named_modules()
            if isinstance(layer, nn.modules.batchnorm._BatchNorm)
            for name, parameter in layer.named_parameters(prefix)
            if parameter.requires_grad
        }
        self.gain_names = list(gains)
        self.twin_gains = nn.ParameterList(gain.detach().clone() for gain in gains.values())

    def before_epoch(self, training: Training) -> None:
        for name, weight in self.network.named_parameters():
            if weight.ndim > 1 and (pruned_count := int(self.prune * weight.numel())):
                magnitudes = weight.detach().abs()
                self.masks[name] = magnitudes > magnitudes.flatten().kthvalue(pruned_count).values

    def encode_second_view(self, batch: Batch) -> Tensor:
        state = {name: self.network.get_parameter(name) * mask for name, mask in self.masks.items()}
        state |= zip(self.gain_names, self.twin_gains, strict=True)
        return call_with_parameters(self.network, state, partial(self.encode_view, batch))


class ClusterBalancedObjective(SimCLRObjective):
    """SimCLR in which every k-means cluster of the features has the same total weight."""

    def __init__(self, training: Training, n_prototypes: int) -> None:
        super().__init__(training)
        self.n_prototypes = min(n_prototypes, len(training.labels))

    def before_epoch(self, training: Training) -> None:
        k_means = MiniBatchKMeans(self.n_prototypes, random_state=training.seed)
        clusters = k_means.fit_predict(F.normalize(training.features().float()).numpy())
        self.row_weights.copy_(torch.from_numpy(1 / np.bincount(clusters)[clusters]))
