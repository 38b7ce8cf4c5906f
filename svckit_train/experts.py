"""Add several experts on a shared trunk to any model, and read the logits of each."""

import copy
from collections import OrderedDict

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from svckit.validation import make_unknown_name_error
from svckit_train._inference import get_device
from svckit_train._runtime import devices
from svckit_train.augment import Augment, make_augment
from svckit_train.data import prepare_dataset
from svckit_train.data.batches import load_batches
from svckit_train.data.datasets import DatasetLike
from svckit_train.heads import Head, evaluating, forward_with_features, replace_module


class ExpertHead(Head):
    """The mean logits of several experts, as one linear layer on their concatenated features.

    Parameters
    ----------
    n_features : int
        The number of features of one expert.
    n_classes : int
    n_experts : int
    scale : float or None
        The scale of each expert's cosine head. With None, the heads are linear and share a bias.
    """

    def __init__(self, n_features: int, n_classes: int, n_experts: int, scale: float | None):
        linear = nn.Linear(n_experts * n_features, n_classes)
        super().__init__(linear)
        self.n_experts, self.scale = n_experts, scale
        if scale is None:
            self.bias = linear.bias

    def by_expert(self, values: Tensor) -> Tensor:
        """Reshape concatenated columns to (n, n_experts, n_features); unit for cosine heads."""
        parts = values.unflatten(1, (-1, self.in_features // self.n_experts))
        return parts if self.scale is None else F.normalize(parts, dim=2)

    def linear_form(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        weight = self.by_expert(self.weight).flatten(1) * ((self.scale or 1) / self.n_experts)
        return self.by_expert(features).flatten(1), weight, self.bias

    def each(self, features: Tensor, experts: slice = slice(None)) -> Tensor:
        """Return logits of shape (n, n_experts, n_classes), given the features of `experts`."""
        with torch.autocast(features.device.type, enabled=False):
            weight = self.by_expert(self.weight)[:, experts] * (self.scale or 1)
            logits = torch.einsum("ned,ked->nek", self.by_expert(features.to(weight)), weight)
            return logits if self.bias is None else logits + self.bias


class Router(nn.Module):
    """The log odds that a row needs another expert, from its features and its 30 largest logits.

    Parameters
    ----------
    n_features : int
        The number of features of one expert.
    n_classes : int
    """

    def __init__(self, n_features: int, n_classes: int) -> None:
        super().__init__()
        self.n_top = min(30, n_classes)
        self.summary, self.decision = nn.Linear(n_features, 16), nn.Linear(16 + self.n_top, 1)

    def forward(self, features: Tensor, logits: Tensor) -> Tensor:
        summary = self.summary(F.normalize(features)).relu()
        return self.decision(torch.cat([summary, logits.topk(self.n_top).values], 1))[:, 0]


class Experts(nn.Module):
    """The last part of a model: one branch per expert, and their head.

    Parameters
    ----------
    branches : list of nn.Module
        Each maps the trunk's output to features of shape (n, n_features).
    head : ExpertHead

    Attributes
    ----------
    routers : nn.ModuleList
        Empty, or one :class:`Router` after each expert but the last. In evaluation mode, a row
        then passes through only as many experts as the routers request.
    deals_rows : bool
        If True, the batch is split between the branches, and each gives zeros for the other rows.
    """

    def __init__(self, branches: list[nn.Module], head: ExpertHead) -> None:
        super().__init__()
        self.branches, self.head, self.routers = nn.ModuleList(branches), head, nn.ModuleList()
        self.deals_rows = False

    def forward(self, shared: Tensor) -> Tensor:
        if self.routers and not self.routers.training:
            return self._route_rows(shared)
        if self.deals_rows:
            chunks = zip(self.branches, shared.chunk(len(self.branches)), strict=True)
            return self.head(torch.block_diag(*(branch(rows) for branch, rows in chunks)))
        return self.head(torch.cat([branch(shared) for branch in self.branches], 1))

    def _route_rows(self, shared: Tensor) -> Tensor:
        rows = torch.arange(len(shared), device=shared.device)
        means = self.head.weight.new_zeros(len(shared), self.head.out_features)
        for index, branch in enumerate(self.branches):
            features = branch(shared[rows])
            logits = self.head.each(features, slice(index, index + 1))[:, 0]
            means[rows] = means[rows].lerp(logits, 1 / (index + 1))
            if index < len(self.routers):
                rows = rows[self.routers[index](features, means[rows]) > 0]
            if not len(rows):
                break
        return means


def add_experts(
    model: nn.Module,
    classifier: nn.Linear,
    n_experts: int,
    scale: float | None,
    branch: str | int | None = None,
) -> nn.Module:
    """Return a model that shares the layers of `model` before `branch`, and ends in `Experts`.

    Parameters
    ----------
    model : nn.Module
    classifier : nn.Linear
        The final linear layer of `model`.
    n_experts : int
    scale : float or None
        As in :class:`ExpertHead`.
    branch : str or int, default=None
        The first child of an ``nn.Sequential`` that each expert copies. By default the last child
        with a weight matrix, if another precedes it. Otherwise the whole model is shared, and each
        expert gets a new hidden layer.

    Returns
    -------
    nn.Module
    """
    width, uncompiled = classifier.in_features, getattr(model, "_orig_mod", model)
    head = ExpertHead(width, classifier.out_features, n_experts, scale)
    is_sequential = type(uncompiled) is nn.Sequential and uncompiled[-1] is classifier
    children = list(uncompiled._modules.items())[:-1] if is_sequential else []
    layers = [(name, layer) for name, layer in children if layer is not None]
    if branch is None:
        blocks = [name for name, layer in layers if any(p.ndim > 1 for p in layer.parameters())]
        if len(blocks) < 2:
            hidden = [nn.Sequential(nn.Linear(width, width), nn.ReLU()) for _ in range(n_experts)]
            return replace_module(model, classifier, Experts([*hidden], head))
        branch = blocks[-1]
    if not is_sequential:
        raise ValueError(
            "`branch` names a child of an nn.Sequential whose last child is the classifier. Put "
            "the model's blocks in one, or omit `branch`."
        )
    names = [name for name, _ in layers]
    if str(branch) not in names:
        raise make_unknown_name_error("branch", str(branch), names)
    start = names.index(str(branch))
    template = nn.Sequential(*(layer for _, layer in layers[start:]))
    experts = Experts([copy.deepcopy(template) for _ in range(n_experts)], head)
    return nn.Sequential(OrderedDict([*layers[:start], ("experts", experts)]))


def find_experts(model: nn.Module) -> Experts:
    """Return the `Experts` module of a model, or raise a ValueError.

    Parameters
    ----------
    model : nn.Module
    """
    for module in model.modules():
        if isinstance(module, Experts) and isinstance(module.head, ExpertHead):
            return module
    raise ValueError(
        "This model does not end in experts. Use `run.model` of a recipe that ends with 'sade', "
        "'ride' or 'bbn'."
    )


def expert_logits(
    model: nn.Module,
    data: DatasetLike,
    *,
    augment: str | Augment | None = None,
    seed: int = 0,
    batch_size: int = 256,
    workers: int = 0,
) -> np.ndarray:
    """Return the experts' concatenated logits, the input of :class:`svckit.adjust.SADEAggregate`.

    Parameters
    ----------
    model : nn.Module
        The ``run.model`` of ``sade``, ``ride`` or ``bbn``.
    data : Dataset or (inputs, labels)
        The labels are not used.
    augment : str or callable, default=None
        As in :func:`train`. Two calls with different `seed` give two views of the rows.
    seed : int, default=0
    batch_size : int, default=256
    workers : int, default=0
        DataLoader processes.

    Returns
    -------
    ndarray of shape (n_rows, n_experts * n_classes)

    Examples
    --------
    >>> from svckit_train import train
    >>> data = torch.randn(40, 4), torch.arange(40) % 5
    >>> expert_logits(train(nn.Linear(4, 5), data, "sade", epochs=1).model, data).shape
    (40, 15)
    """
    experts, policy = find_experts(model), make_augment(augment)
    data, parts = prepare_dataset(data, model), []
    batch_rows, device = torch.arange(len(data)).split(batch_size), get_device(model)
    with devices.seed_generators(device, seed), evaluating(model):
        experts.routers.train()  # Every row then passes through every expert.
        for x, _, _ in load_batches(data, batch_rows, device, workers):
            _, features = forward_with_features(model, experts.head, policy(x) if policy else x)
            parts.append(experts.head.each(features).flatten(1).cpu())
    return torch.cat(parts).numpy()
