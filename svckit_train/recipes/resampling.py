"""Recipes that rebalance the classes by a late switch, or by synthetic rows."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from svckit.validation import check_count, check_number, make_unknown_name_error
from svckit_train import samplers
from svckit_train.data.datasets import ArrayDataset
from svckit_train.recipes.checks import require_plain_batches
from svckit_train.recipes.decoupling import add_second_stage, freeze_backbone, reset_classifier
from svckit_train.recipes.registry import change_last, register_recipe
from svckit_train.stages import Hook, Stage
from svckit_train.training import Training


@register_recipe("batch_balancing")
def batch_balancing(stages: list[Stage]) -> list[Stage]:
    """Draw all classes equally often: the name of ``class_balanced`` in the OKO papers."""
    return change_last(stages, sampler="class_balanced")


@register_recipe("deferred_reweighting")
def deferred_reweighting(
    stages: list[Stage],
    start: float = 0.8,
    weights: object = "effective_number",
    beta: float = 0.9999,
) -> list[Stage]:
    """Apply class weights after the fraction `start` of the stage (Cao et al. 2019)."""
    check_number("start", start, 0, 1)
    options = {"weights": weights, "beta": beta, "weights_from": start}
    return change_last(stages, loss_options=options)


@register_recipe("deferred_resampling")
def deferred_resampling(
    stages: list[Stage], start: float = 0.8, sampler: str = "class_balanced"
) -> list[Stage]:
    """Switch to `sampler` in the epoch that contains the fraction `start` (Cao et al. 2019)."""
    check_number("start", start, 0, 1)
    if sampler not in samplers.sampler_names():
        raise make_unknown_name_error("sampler", sampler, samplers.sampler_names())
    hook = partial(_install_switching_sampler, start=start, sampler=sampler)
    return change_last(stages, hooks=[hook], final_sampler=sampler)


@register_recipe("smote")
def smote(
    stages: list[Stage],
    n_neighbors: int = 5,
    n_per_class: int | None = None,
    inputs: bool = False,
    length: float = 0.1,
    lr: float = 0.02,
) -> list[Stage]:
    """Add a stage that trains a new classifier on SMOTE-oversampled features (Chawla et al. 2002).

    With `inputs`, oversample the tabular inputs of the current stage instead.
    """

    def oversample(training: Training) -> None:
        batches = [batch.x for batch in training.load(torch.arange(len(training.data)).split(1024))]
        if not (isinstance(x := batches[0], Tensor) and x.ndim == 2 and x.is_floating_point()):
            raise ValueError(
                "smote(inputs=True) needs floating-point inputs of shape (n_rows, n_features). "
                "Omit `inputs` to oversample the model's features."
            )
        rows, training.labels = samplers.smote(
            torch.cat([x.cpu() for x in batches]),
            training.labels,
            n_neighbors=n_neighbors,
            n_per_class=n_per_class,
            seed=training.seed,
        )
        training.data = ArrayDataset(rows, training.labels)

    check_count("n_neighbors", n_neighbors)
    if inputs:
        return change_last(stages, prepare=[oversample])
    stage = Stage("smote", length, [freeze_backbone, reset_classifier], rebalances=True)
    return change_last(add_second_stage(stages, stage, lr, cache=True), prepare=[oversample])


def _install_switching_sampler(training: Training, start: float, sampler: str) -> Hook:
    """Wrap the stage's sampler. This is a hook builder, since those run after the sampler's."""
    require_plain_batches(training, "deferred_resampling")
    training.sampler = SwitchingSampler(training.sampler, training.make_sampler(sampler), start)
    return Hook(training)


class SwitchingSampler:
    """Delegate to `initial` before the fraction `start` of the epochs, and to `final` after it."""

    def __init__(
        self, initial: samplers.EpochSampler, final: samplers.EpochSampler, start: float
    ) -> None:
        self.initial, self.final, self.start, self.current = initial, final, start, initial

    def set_epoch(self, epoch: int, n_epochs: int) -> None:
        self.current = self.final if (epoch + 1) / n_epochs > self.start else self.initial
        self.current.set_epoch(epoch, n_epochs)

    @property
    def class_probabilities(self) -> np.ndarray:
        return self.current.class_probabilities

    def batches(self) -> list[Tensor]:
        return self.current.batches()

    def __len__(self) -> int:
        return len(self.current)
