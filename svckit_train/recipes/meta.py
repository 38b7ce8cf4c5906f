"""Recipes that weight each row by the effect of its gradient on a small balanced meta set."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.optim.adam import adam

from svckit.validation import check_count, check_number, compute_class_prior, rank_in_class
from svckit_train._inference import get_checked_labels
from svckit_train._runtime import ranks
from svckit_train._runtime.autograd import enable_double_backward
from svckit_train.data.batches import Batch, load_batches
from svckit_train.data.datasets import DatasetLike, MapDataset, as_dataset, get_class_names, take
from svckit_train.heads import logits_of
from svckit_train.recipes._objectives import call_with_parameters
from svckit_train.recipes.checks import require_pointwise_loss
from svckit_train.recipes.registry import change_last, clear_logit_prior, register_recipe
from svckit_train.stages import Objective, Stage
from svckit_train.training import Training

_HIDDEN_UNIT_COUNT = 100


@register_recipe("learning_to_reweight")
def learning_to_reweight(
    stages: list[Stage], meta: DatasetLike | None = None, per_class: int = 10
) -> list[Stage]:
    """Weight rows by the inner product of their gradient with a meta set's (Ren et al. 2018).

    `meta` is a data set with trusted labels, disjoint from the calibration rows. By default,
    `per_class` rows of each class move from the training set to the meta set; a class with fewer
    than ten times as many keeps them in both. Steps run in full precision.
    """
    meta_set = MetaSet(meta, per_class)
    stages = meta_set.add_objective(stages, "learning_to_reweight", ReweightingObjective)
    return change_last(stages, finish=[meta_set.set_logit_prior])


@register_recipe("meta_weight_net")
def meta_weight_net(
    stages: list[Stage],
    meta: DatasetLike | None = None,
    per_class: int = 10,
    lr: float = 1e-3,
    by_rarity: bool = True,
) -> list[Stage]:
    """Learn a network from a row's loss to its weight, on a meta set (Shu et al. 2019).

    Adam trains it at the rate `lr`, and the meta set is as in `learning_to_reweight`. With
    `by_rarity`, svckit's addition, the class's rarity is a second input: the loss alone does not
    distinguish a rare row from a hard one. The published network needs an `lr` of 1e-4 or less.
    """
    objective = partial(MetaWeightNetObjective, lr=check_number("lr", lr, 0), by_rarity=by_rarity)
    stages = MetaSet(meta, per_class).add_objective(stages, "meta_weight_net", objective)
    return change_last(stages, finish=[clear_logit_prior])


class MetaSet:
    """The rows on which a virtual step is evaluated, sampled with equal class probabilities."""

    def __init__(self, data: DatasetLike | None, per_class: int) -> None:
        self.per_class = check_count("per_class", per_class)
        self.user_data = None if data is None else as_dataset(data)

    def add_objective(
        self, stages: list[Stage], name: str, objective: Callable[..., Objective]
    ) -> list[Stage]:
        return change_last(
            stages,
            prepare=[self.load_rows],
            objective=partial(objective, meta_set=self),
            checks=[partial(require_pointwise_loss, method=name)],
        )

    def load_rows(self, training: Training) -> None:
        class_count = training.config.n_classes
        if self.user_data is None:
            self.data, labels = self._split_meta_set(training)
        else:
            class_names = get_class_names(training.config.data)
            self.data = self.user_data
            labels = get_checked_labels(self.data, class_names, class_count)
        self.counts = np.bincount(labels, minlength=class_count)
        self.labels, self.row_weights = torch.tensor(labels), torch.tensor(1 / self.counts[labels])
        self.batch_size = max(2, training.config.batch_size)

    def _split_meta_set(self, training: Training) -> tuple[MapDataset, np.ndarray]:
        data, labels = training.data, training.labels
        is_meta = rank_in_class(labels, training.seed) < self.per_class
        is_small_class = training.class_counts[labels] < 10 * self.per_class
        training.keep_rows(np.flatnonzero(~is_meta | is_small_class))
        return take(data, np.flatnonzero(is_meta)), labels[is_meta]

    def sample_batch(self, device: torch.device) -> Batch:
        rows = torch.multinomial(self.row_weights, self.batch_size, replacement=True)
        batch = next(load_batches(self.data, [rows], device))
        return batch._replace(y=self.labels[rows].to(device))

    def set_logit_prior(self, training: Training) -> None:
        """Declare the class distribution of the meta batches, which the weights optimize for."""
        training.logit_prior = compute_class_prior(np.sign(self.counts))


class MetaObjective(Objective):
    """The sum of the rows' losses, with the weights from a subclass's `compute_weights`."""

    capturable = False
    #: ``compute_weights(row_losses, y)`` returns one weight per row.
    compute_weights: Callable[..., Tensor]

    def __init__(self, training: Training, meta_set: MetaSet) -> None:
        super().__init__(training)
        self.meta_set = meta_set
        self.get_lr = lambda: training.optimizer.param_groups[0]["lr"]

    def forward(self, batch: Batch) -> Tensor:
        with enable_double_backward(self.network, batch.y.device):
            losses = self.loss.per_row(logits_of(self.network, self.view(batch.x)), batch.y)
            return self.compute_weights(losses, batch.y).detach() @ losses

    def compute_alignments(self, losses: Tensor, weights: Tensor) -> Tensor:
        """Return each row's gradient times the meta gradient after a virtual step on `weights`.

        That is the negative derivative of the meta loss by the row's weight, divided by the rate.
        """
        weights = weights.detach().requires_grad_()
        trainable = {name: p for name, p in self.network.named_parameters() if p.requires_grad}
        gradients = torch.autograd.grad(
            losses, list(trainable.values()), weights, create_graph=True, allow_unused=True
        )
        steps = {name: g for name, g in zip(trainable, gradients, strict=True) if g is not None}
        virtual = {
            name: (trainable[name] - self.get_lr() * step).detach().requires_grad_()
            for name, step in steps.items()
        }
        batch = self.meta_set.sample_batch(losses.device)
        forward = partial(logits_of, self.network, self.view(batch.x))
        meta_loss = F.cross_entropy(call_with_parameters(self.network, virtual, forward), batch.y)
        targets = torch.autograd.grad(meta_loss, list(virtual.values()), materialize_grads=True)
        return torch.autograd.grad(list(steps.values()), weights, targets, retain_graph=True)[0]


class ReweightingObjective(MetaObjective):
    """Weights proportional to the positive part of the alignments."""

    def compute_weights(self, losses: Tensor, y: Tensor) -> Tensor:
        weights = self.compute_alignments(losses, torch.zeros_like(losses)).clamp(min=0)
        return weights / weights.sum().where(weights.any(), 1.0)


class MetaWeightNetObjective(MetaObjective):
    """The weight network and its Adam state are buffers, so the optimizer and SAM skip them."""

    net: Tensor
    moments: Tensor
    n_steps: Tensor

    def __init__(self, training: Training, meta_set: MetaSet, lr: float, by_rarity: bool) -> None:
        super().__init__(training, meta_set)
        self.lr, self.by_rarity = lr, by_rarity
        # The rows hold the hidden units' loss weights, rarity weights, biases and output weights.
        scales = torch.tensor([1, 0, 1, _HIDDEN_UNIT_COUNT**-0.5])[:, None]
        net = scales * torch.empty(4, _HIDDEN_UNIT_COUNT).uniform_(-1, 1)
        self.register_buffer("net", F.pad(net.flatten(), (0, 1)))
        self.register_buffer("moments", torch.zeros(2, len(self.net)))
        self.register_buffer("n_steps", torch.zeros(()))

    def apply_net(self, net: Tensor, losses: Tensor, y: Tensor) -> Tensor:
        """Apply the network with the parameters `net`, and normalize its outputs to sum to 1."""
        parts = net.to(losses.dtype).split(_HIDDEN_UNIT_COUNT)
        loss_weights, rarity_weights, biases, output_weights, output_bias = parts
        hidden = losses.detach()[:, None] * loss_weights + biases
        if self.by_rarity:
            counts = self.loss.counts
            hidden = hidden + (counts.max() / counts[y, None]).log() * rarity_weights
        return F.logsigmoid(hidden.relu() @ output_weights + output_bias).softmax(0)

    def compute_weights(self, losses: Tensor, y: Tensor) -> Tensor:
        net = self.net.clone().requires_grad_()
        weights = self.apply_net(net, losses, y)
        (gradient,) = torch.autograd.grad(weights, net, -self.compute_alignments(losses, weights))
        if ranks.get_world_size() > 1:
            gradient = ranks.sum_over_ranks(gradient)
        adam(
            [self.net],
            [gradient],
            [self.moments[0]],
            [self.moments[1]],
            [],
            [self.n_steps],
            foreach=False,
            lr=self.lr,
            beta1=0.9,
            beta2=0.999,
            eps=1e-8,
            weight_decay=0,
            amsgrad=False,
            maximize=False,
        )
        return self.apply_net(self.net, losses, y)
