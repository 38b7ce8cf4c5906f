"""Batches that are gathered on the GPU, from a copy of an in-memory data set."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from svckit_train.data.batches import is_in_memory
from svckit_train.data.datasets import MapDataset, unwrap_subsets

_MAX_FREE_MEMORY_FRACTION = 0.25


def fits_on_device(data: MapDataset, device: torch.device) -> bool:
    """Return whether `data` is in memory, and small against the free memory of a CUDA `device`."""
    if not is_in_memory(data):
        return False
    source = unwrap_subsets(data)[0]
    tensors = source.tensors if isinstance(source, TensorDataset) else [source.inputs]
    free_bytes = torch.cuda.mem_get_info(device)[0]
    return sum(tensor.nbytes for tensor in tensors) <= _MAX_FREE_MEMORY_FRACTION * free_bytes


def copy_to_device(data: MapDataset, device: torch.device) -> MapDataset:
    """Return a copy of an in-memory data set that takes row indices on `device`."""
    source, rows = unwrap_subsets(data)
    if isinstance(source, TensorDataset):
        result = TensorDataset(*(tensor.to(device) for tensor in source.tensors))
    else:
        result = copy.copy(source)
        result.inputs, result.labels = source.inputs.to(device), source.labels.to(device)
    return result if rows is None else Subset(result, rows)  # type: ignore[arg-type]


def move_indices(batch_rows: Sequence[Tensor], device: torch.device) -> Sequence[Tensor]:
    """Move the row indices of all batches in one transfer."""
    return torch.cat(list(batch_rows)).to(device).split([len(rows) for rows in batch_rows])
