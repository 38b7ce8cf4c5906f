"""Tensor operations that several losses share. None reads a value back from the device."""

import torch
from torch import Tensor, nn


def upcast_half(values: Tensor) -> Tensor:
    """Return float64 values unchanged, and all others as float32."""
    return values if values.dtype == torch.float64 else values.float()


def gather_label_values(values: Tensor, y: Tensor) -> Tensor:
    """Return each row's entry in the column of its label."""
    return values.gather(1, y[:, None])[:, 0]


def mask_label_values(values: Tensor, y: Tensor) -> Tensor:
    """Return `values` with each row's entry for its label set to the minimum of the dtype."""
    return values.scatter(1, y[:, None], torch.finfo(values.dtype).min)


def compute_occurrence_probability(prior: Tensor, draw_count: Tensor | int) -> Tensor:
    """Return the probability that each class occurs among `draw_count` independent draws."""
    return -torch.expm1(draw_count * torch.log1p(-prior))


def make_linear_head(n_features: int | None, n_outputs: int) -> nn.Linear:
    """Return a linear layer; without `n_features` it infers its input size from the first batch."""
    return nn.Linear(n_features, n_outputs) if n_features else nn.LazyLinear(n_outputs)


def apply_head(head: nn.Module, features: Tensor) -> Tensor:
    """Apply `head` in the dtype of its parameters, and return the dtype of `features`."""
    return head(features.to(next(head.parameters()).dtype)).to(features.dtype)


def find_positive_pairs(y: Tensor) -> Tensor:
    """Return the (N, N) mask of pairs of distinct rows with the same label."""
    return (y[:, None] == y).fill_diagonal_(False)
