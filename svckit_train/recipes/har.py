"""Heteroskedastic adaptive regularization (HAR; Cao et al. 2021)."""

import copy
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from svckit.validation import check_number, check_positive, rank_in_class
from svckit_train._inference import predict_batches
from svckit_train._runtime.autograd import enable_double_backward
from svckit_train.data.batches import Batch
from svckit_train.data.datasets import take
from svckit_train.recipes.checks import require_second_derivative
from svckit_train.recipes.registry import change_last, clear_logit_prior, register_recipe
from svckit_train.stages import Hook, Objective, Stage
from svckit_train.training import Training

_NORMALIZATION_LAYERS = (nn.modules.batchnorm._NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)
_HOLDOUT_FRACTION = 0.2


@register_recipe("har")
def har(stages: list[Stage], strength: float = 0.3, pilot: float = 0.5) -> list[Stage]:
    """Penalise the loss's gradient norm most for rare classes with high error (Cao et al. 2021).

    A pilot stage, `pilot` times as long, estimates each class's error on a fifth of the training
    rows. Training then restarts from the initial weights, in full precision. The penalty uses the
    gradient of each row's own loss, so the published strength is ``0.1 / batch_size``. A model
    without normalization layers is penalized at every layer's output, which is svckit's choice.
    """
    check_number("strength", strength, 0)
    estimator = StrengthEstimator()
    pilot_stage = Stage(
        "pilot",
        check_positive("pilot", pilot) * stages[-1].length,
        prepare=[estimator.hold_out_rows],
        hooks=[InitialWeights],
        finish=[estimator.estimate_strengths],
    )
    *earlier, last = change_last(
        stages,
        objective=lambda training: HARObjective(training, strength * estimator.strengths),
        checks=[partial(require_second_derivative, method="har")],
        finish=[clear_logit_prior],
    )
    return [*earlier, pilot_stage, last]


def compute_class_strengths(errors: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return ``errors ** 0.6 / counts ** 0.4`` scaled to a maximum of 1; 0 for empty classes."""
    strengths = errors**0.6 / np.maximum(counts, 1) ** 0.4 * (counts > 0)
    return strengths / strengths.max()


class InitialWeights(Hook):
    """Keep the untrained model in the checkpoint, so that a resumed run can restore it."""

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self.model = copy.deepcopy(training.model)


class StrengthEstimator:
    """Estimate each class's regularization strength in a pilot stage, then restore the weights."""

    def hold_out_rows(self, training: Training) -> None:
        labels, self.counts = training.labels, training.class_counts
        quotas = np.minimum(np.ceil(_HOLDOUT_FRACTION * self.counts), self.counts - 1)
        is_held_out = rank_in_class(labels, training.seed) < quotas[labels]
        self.holdout = take(training.data, np.flatnonzero(is_held_out))
        training.keep_rows(np.flatnonzero(~is_held_out))

    def estimate_strengths(self, training: Training) -> None:
        # One pseudo-error per class: a class without a held-out row has an error rate of 1.
        error_counts, row_counts = np.ones((2, len(self.counts)))
        if len(self.holdout):
            for logits, y, _ in predict_batches(training.model, self.holdout):
                np.add.at(row_counts, y.tolist(), 1)
                np.add.at(error_counts, y[logits.argmax(1).cpu() != y].tolist(), 1)
        self.strengths = compute_class_strengths(error_counts / row_counts, self.counts)
        training.model.load_state_dict(training.hooks[0].model.state_dict())


class HARObjective(Objective):
    """Add the norms of each row's gradients at the hidden layers, times its class's strength."""

    capturable = False
    strengths: Tensor

    def __init__(self, training: Training, strengths: np.ndarray) -> None:
        super().__init__(training)
        self.register_buffer("strengths", torch.tensor(strengths, dtype=torch.float32))
        layers = list(self.network.modules())
        self.layers: list[nn.Module] = [
            layer for layer in layers if isinstance(layer, _NORMALIZATION_LAYERS)
        ] or [layer for layer in layers if list(layer.parameters(recurse=False))]

    def forward(self, batch: Batch) -> Tensor:
        outputs: list[Tensor] = []

        def record_output(layer: nn.Module, inputs: object, output: object) -> object:
            if isinstance(output, Tensor) and output.requires_grad and len(output) == len(batch.y):
                outputs.append(output)
                return output.clone()  # The next layer may work in place.
            return output

        with enable_double_backward(self.network, batch.y.device), ExitStack() as hooks:
            for layer in self.layers:
                hooks.enter_context(layer.register_forward_hook(record_output))
            loss = super().forward(batch)
            if not outputs:
                return loss
            gradients = torch.autograd.grad(loss, outputs, create_graph=True, allow_unused=True)
            norms = sum(each.flatten(1).norm(dim=1) for each in gradients if each is not None)
            # The loss is a mean, so this sum is the mean of the per-row penalties.
            return loss + (self.strengths[batch.y] * norms).sum()
