"""Execution of a function on each row chunk of a Dask array."""

import pickle
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import cloudpickle
import dask
import dask.array
import numpy as np

from svckit._utils.typing import Array

#: Maps the values of one chunk to a result. It is serialized and sent to a worker.
type ChunkTask = Callable[[np.ndarray], Any]


class RowChunk(NamedTuple):
    """A chunk of a Dask array that holds at least one selected row."""

    delayed_values: Any
    #: The index of the chunk's first row in the whole array.
    first_row: int
    #: The chunk's rows, as a range of the selected rows.
    selection: slice


def split_chunks(values: Array, index: np.ndarray | None) -> Iterator[RowChunk]:
    """Yield the row chunks that hold rows of the ascending `index`; None selects all rows."""
    rechunked = values.rechunk({1: -1})  # type: ignore[union-attr]
    first_rows = np.cumsum([0, *rechunked.chunks[0]])
    bounds = (first_rows if index is None else np.searchsorted(index, first_rows)).tolist()
    for number, delayed_values in enumerate(rechunked.to_delayed()[:, 0]):
        if bounds[number + 1] > bounds[number]:
            selection = slice(bounds[number], bounds[number + 1])
            yield RowChunk(delayed_values, int(first_rows[number]), selection)


def compute_chunks(tasks: list[tuple[RowChunk, ChunkTask]], in_process: bool) -> list:
    """Run each task on the workers, or with `in_process` on chunks fetched one at a time."""
    if in_process:
        return [task(chunk.delayed_values.compute()) for chunk, task in tasks]
    return list(dask.compute(*(dask.delayed(task)(chunk.delayed_values) for chunk, task in tasks)))


def concatenate_lazily(tasks: list[tuple[RowChunk, ChunkTask]], width: int, dtype: str) -> Any:
    """Return the tasks' (rows, width) results as one Dask array, with nothing computed yet."""
    blocks = [
        dask.array.from_delayed(
            dask.delayed(task)(chunk.delayed_values),
            (chunk.selection.stop - chunk.selection.start, width),
            dtype,
        )
        for chunk, task in tasks
    ]
    return dask.array.concatenate(blocks) if blocks else dask.array.empty((0, width), dtype=dtype)


def freeze_function[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Return a deep copy of `function`, which a later refit of the predictor cannot change."""
    return pickle.loads(cloudpickle.dumps(function))
