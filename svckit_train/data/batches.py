"""Load batches of given row indices onto a device."""

import multiprocessing
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, TensorDataset, default_collate

from svckit_train.data.collation import PreparedDataset
from svckit_train.data.datasets import ArrayDataset, MapDataset, read_rows, unwrap_subsets


class Batch(NamedTuple):
    """Inputs and labels on the model's device, and their row indices in the data set."""

    x: Any
    y: Tensor
    rows: Tensor


def load_batches(
    data: MapDataset,
    batch_rows: Sequence[Tensor],
    device: torch.device,
    workers: int = 0,
    *,
    is_training: bool = False,
) -> Iterator[Batch]:
    """Yield one batch per tensor of row indices. Images get random crops if `is_training`."""
    source, subset_rows = unwrap_subsets(data)
    source_rows = batch_rows
    if subset_rows is not None and len(batch_rows):
        subset_rows = subset_rows.to(batch_rows[0].device)
        source_rows = [subset_rows[rows] for rows in batch_rows]
    reader = _BatchReader(source, is_training)
    pairs: Iterable[tuple[Any, Tensor]] = map(reader.__getitem__, source_rows)
    if workers and not is_in_memory(source):
        if "forkserver" in multiprocessing.get_all_start_methods():
            # Otherwise each worker of each epoch imports torch again, which takes seconds.
            multiprocessing.set_forkserver_preload(["__main__", __name__])
        pairs = DataLoader(
            reader,
            batch_size=None,
            sampler=[rows.tolist() for rows in source_rows],
            num_workers=workers,
            pin_memory=device.type == "cuda",
            # Derives the workers' seeds from the epoch's, without using the global generator.
            generator=torch.Generator().manual_seed(torch.initial_seed()),
        )
    for (x, y), rows in zip(pairs, batch_rows, strict=True):
        yield Batch(_move_to_device(x, device), _move_to_device(y.long().flatten(), device), rows)


def load_first_batch(data: MapDataset, device: torch.device) -> Batch:
    """Return the first two rows, as example inputs of a model."""
    return next(load_batches(data, [torch.arange(2) % len(data)], device))


def is_in_memory(data: MapDataset) -> bool:
    """Return whether the rows are tensors that are the same at every read."""
    # Exact types, because a subclass may transform each row in its own __getitem__.
    return type(unwrap_subsets(data)[0]) in (ArrayDataset, TensorDataset)


@dataclass
class _BatchReader(Dataset):
    """Maps row indices to a collated batch, with one indexing operation for data in memory."""

    data: Any
    is_training: bool

    def __getitem__(self, rows: Tensor | list[int]) -> tuple[Any, Tensor]:
        if type(self.data) is ArrayDataset:
            return self.data.batch(torch.as_tensor(rows))
        if type(self.data) is TensorDataset:
            x, y = self.data.tensors  # index_select is several times faster than x[rows]
            return x.index_select(0, torch.as_tensor(rows, device=x.device)), y[rows]
        indices = rows.tolist() if isinstance(rows, Tensor) else rows
        if isinstance(self.data, PreparedDataset):
            return self.data.load_batch(indices, self.is_training)
        return default_collate(read_rows(self.data, indices))


def _move_to_device(value: object, device: torch.device) -> Any:
    if isinstance(value, Tensor):
        return value.to(device, non_blocking=device.type == "cuda")
    if isinstance(value, Mapping):
        return {key: _move_to_device(item, device) for key, item in value.items()}
    if type(value) in (list, tuple):
        return [_move_to_device(item, device) for item in value]  # type: ignore[attr-defined]
    return value
