"""Differentiable operations on a batch that is sharded over ``torch.distributed`` ranks."""

import torch
import torch.distributed as dist
from torch import Tensor


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def get_local_slice(row_count: int) -> slice:
    """Return the slice of this rank's rows in the result of :func:`gather_rows`."""
    return slice(dist.get_rank() * row_count, (dist.get_rank() + 1) * row_count)


def sum_over_ranks(values: Tensor) -> Tensor:
    """Return the sum of `values` over all ranks, detached."""
    total = values.detach().clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total)
    return total


class _GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, rows: Tensor) -> Tensor:
        gathered = rows.new_empty((dist.get_world_size(), *rows.shape))
        dist.all_gather(list(gathered), rows.contiguous())
        return gathered.flatten(0, 1)

    @staticmethod
    def backward(ctx: object, *gradients: Tensor) -> Tensor:
        total = sum_over_ranks(gradients[0])
        return total[get_local_slice(len(total) // dist.get_world_size())]


def gather_rows(rows: Tensor) -> Tensor:
    """Concatenate the equally sized `rows` of all ranks. Gradients are summed over the ranks."""
    return _GatherRows.apply(rows)
