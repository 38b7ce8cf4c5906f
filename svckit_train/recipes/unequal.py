"""Unequal training: learn the head classes, then disperse the tail (Zhong et al. 2019)."""

__lazy_modules__ = ["scipy.cluster.hierarchy"]

import numpy as np
import torch
from scipy.cluster.hierarchy import leaves_list, linkage
from torch import Tensor
from torch.nn import functional as F

from svckit.validation import check_positive, compute_class_prior, rank_in_class
from svckit_train._inference import predict_batches
from svckit_train.data.datasets import take
from svckit_train.losses.unequal import find_head_classes
from svckit_train.recipes.noise import compute_prototypes
from svckit_train.recipes.registry import change_last, register_recipe
from svckit_train.samplers import EpochSampler
from svckit_train.stages import Hook, Stage
from svckit_train.training import Training

# A tail class contributes this many rows to a batch, from which the loss estimates its centroid.
_ROWS_PER_GROUP = 3
_MAX_STANDARD_DEVIATIONS = 3


@register_recipe("unequal_training")
def unequal_training(
    stages: list[Stage], length: float = 0.3, hard_classes: bool = True, **options: object
) -> list[Stage]:
    """Train on the larger half of the classes, then on all with a dispersed tail.

    Zhong et al. (2019). The first stage takes `length` times the epochs, and its outliers are
    removed. With `hard_classes`, the tail rows of a batch come from classes with similar
    centroids. The `options` are those of the loss. The paper only learns features; to obtain a
    classifier, svckit also classifies the tail rows, with inverse-frequency weights, and ends
    with the cosines to the class centroids as logits.
    """
    head_stage = Stage(
        "head_classes",
        check_positive("length", length),
        prepare=[_keep_head_classes],
        loss="unequal_training",
        loss_options=options | {"trust": 1.0, "strength": 0.0},
    )
    *earlier, last = change_last(
        stages,
        prepare=[_remove_outliers],
        loss="unequal_training",
        loss_options={"weights": "inverse_frequency"} | options,
        hooks=[HardClassMining] if hard_classes else [],
        finish=[_use_centroid_classifier],
    )
    return [*earlier, head_stage, last]


class HardClassSampler:
    """Reorder the tail rows of another sampler, so that a batch holds similar tail classes.

    Head rows keep their positions, and the class distribution is unchanged. `class_positions`
    gives each tail class its position in an order of similarity, and each head class -1.
    """

    def __init__(self, sampler: EpochSampler, labels: np.ndarray, n_classes: int) -> None:
        self.sampler, self.labels, self.class_positions = sampler, labels, np.full(n_classes, -1)

    def set_epoch(self, epoch: int, n_epochs: int) -> None:
        self.epoch = epoch
        self.sampler.set_epoch(epoch, n_epochs)

    @property
    def class_probabilities(self) -> np.ndarray:
        return self.sampler.class_probabilities

    def batches(self) -> list[Tensor]:
        batches = self.sampler.batches()
        rows = torch.cat(batches).numpy()
        slots = np.flatnonzero(self.class_positions[self.labels[rows]] >= 0)
        positions = self.class_positions[self.labels[rows[slots]]]
        groups = rank_in_class(positions, self.epoch) // _ROWS_PER_GROUP
        rows[slots] = rows[slots][np.lexsort((positions, groups))]
        return list(torch.from_numpy(rows).split([len(batch) for batch in batches]))

    def __len__(self) -> int:
        return len(self.sampler)


class HardClassMining(Hook):
    """Before each epoch, order the tail classes so that neighbors have similar centroids."""

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self.tail_rows = np.flatnonzero(~_find_head_rows(training))
        self.sampler = HardClassSampler(
            training.sampler, training.labels, training.config.n_classes
        )
        training.sampler = self.sampler

    def before_epoch(self, training: Training) -> None:
        classes, y = np.unique(training.labels[self.tail_rows], return_inverse=True)
        if len(classes) < 2:
            return
        data, workers = take(training.data, self.tail_rows), training.config.workers
        batches = predict_batches(
            training.network, data, classifier=training.classifier(), workers=workers
        )
        features = torch.cat([batch.features for batch in batches if batch.features is not None])
        unit_features = F.normalize(features.cpu().float())
        centroids = compute_prototypes(unit_features, torch.from_numpy(y), len(classes))
        order = leaves_list(linkage(centroids.numpy(), "average"))
        self.sampler.class_positions[classes[order]] = np.arange(len(classes))


def _find_head_rows(training: Training) -> np.ndarray:
    return find_head_classes(torch.tensor(training.class_counts).float()).numpy()[training.labels]


def _keep_head_classes(training: Training) -> None:
    training.keep_rows(np.flatnonzero(_find_head_rows(training)))


def _remove_outliers(training: Training) -> None:
    """Remove head rows whose largest logit is far below the mean of that value in their class."""
    batches = predict_batches(training.network, training.data, workers=training.config.workers)
    max_logits = torch.cat([batch.logits.amax(1).cpu() for batch in batches]).double().numpy()
    y, counts = training.labels, training.class_counts[training.labels]
    deficits = np.bincount(y, max_logits)[y] / counts - max_logits
    is_inlier = deficits <= _MAX_STANDARD_DEVIATIONS * np.sqrt(
        np.bincount(y, deficits**2)[y] / counts
    )
    training.keep_rows(np.flatnonzero(is_inlier | ~_find_head_rows(training)))


def _use_centroid_classifier(training: Training) -> None:
    counts, weight = training.class_counts, training.classifier().weight
    unit_features = F.normalize(training.features().float())
    weight.data.copy_(compute_prototypes(unit_features, torch.tensor(training.labels), len(counts)))
    training.logit_prior = compute_class_prior(np.sign(counts))
