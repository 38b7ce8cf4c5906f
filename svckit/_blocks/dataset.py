"""A selection of rows, read block by block through the adjusters."""

__lazy_modules__ = ["svckit._blocks.dask_chunks"]

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from svckit._blocks.dask_chunks import (
    ChunkTask,
    RowChunk,
    compute_chunks,
    concatenate_lazily,
    freeze_function,
    split_chunks,
)
from svckit._blocks.deferred import DeferredRows
from svckit._blocks.devices import DEFAULT_WORKSPACE, get_block_values, get_rows_class
from svckit._blocks.rows import RandomKey, Rows
from svckit._utils.arrays import compute_row_max, get_namespace, get_widest_float, is_dask, to_numpy
from svckit._utils.threads import map_blocks, split_row_blocks
from svckit._utils.typing import Array
from svckit.validation import InputError, LogitsLike, check_column_order, get_column_names
from svckit.validation._logits import LogitMatrix, make_logit_matrix

# From this row length, NumPy broadcasts faster row by row than through its 8,192-value buffer.
_MIN_UNBUFFERED_WIDTH = 512


class BlockTransform(Protocol):
    """A fitted map from logits to logits, such as an adjuster."""

    def adjust_block(self, z: Array) -> Array: ...


@dataclass
class RowDataset:
    """Rows of a model's outputs and their metadata, as `Score.fit` receives them.

    The rows may be in memory, memory-mapped, on a device or in a Dask array. The methods read them
    in blocks of bounded size. ``len(dataset)`` is the number of rows, n.

    Attributes
    ----------
    outputs : LogitMatrix
        The unread outputs.
    labels, groups, weights : ndarray of shape (n,) or None
        The column index of each true label, and the arguments of the same names.
    adjusters : sequence of Adjuster
        Applied to each block as it is read.
    random_key : RandomKey or None
        Seeds `Rows.u`.
    n_jobs : int or None
        The number of threads.
    workspace : int
        The device memory that block functions allocate, in bytes per logit; see
        `Score.estimate_workspace`.
    """

    outputs: LogitMatrix
    labels: np.ndarray | None = None
    groups: np.ndarray | None = None
    weights: np.ndarray | None = None
    adjusters: Sequence[BlockTransform] = ()
    random_key: RandomKey | None = None
    n_jobs: int | None = None
    workspace: int = DEFAULT_WORKSPACE

    def __len__(self) -> int:
        return len(self.outputs)

    def take(self, rows: np.ndarray) -> RowDataset:
        """Select rows by index, without reading them. A Dask array needs ascending indices."""
        labels, groups, weights = self._get_metadata(rows)
        options = self.adjusters, self.random_key, self.n_jobs, self.workspace
        return type(self)(self.outputs.take(rows), labels, groups, weights, *options)

    def read(self, row_slice: slice = slice(None)) -> Rows:
        """Read, validate and adjust a slice of the rows, as one block."""
        return self._make_rows(*self.outputs.read(row_slice), row_slice)

    def _make_rows(self, logits: Array, top: Array | None, row_slice: slice) -> Rows:
        for adjuster in self.adjusters:
            logits, top = adjuster.adjust_block(logits), None
        labels, groups, weights = self._get_metadata(row_slice)
        rows = get_rows_class(logits)(logits, top, labels, self.random_key)
        rows.groups, rows.weights = groups, weights
        return rows

    def _get_metadata(self, rows: slice | np.ndarray) -> list[np.ndarray | None]:
        columns = self.labels, self.groups, self.weights
        return [None if column is None else column[rows] for column in columns]

    def map[T](self, function: Callable[[Rows, slice], T], in_process: bool = False) -> list[T]:
        """Call ``function(rows, row_slice)`` on each block, and return the results in order.

        The calls may run on several threads, or on Dask workers. `in_process` keeps them in this
        process, for a function with side effects.
        """
        values, width = self.outputs.values, self.outputs.n_columns
        if is_dask(values):
            return self._map_chunks(function, in_process)
        workspace = DEFAULT_WORKSPACE if self.adjusters else self.workspace
        block_values = get_block_values(self.outputs, workspace)
        if not isinstance(values, np.ndarray):
            return self._map_on_device(function, split_row_blocks(len(self), width, block_values))

        def process_block(row_slice: slice) -> T:
            # A mask at the dtype's minimum overflows to the infinity that it represents.
            with np.errstate(over="ignore", under="ignore"):
                if _MIN_UNBUFFERED_WIDTH <= width < 8192:
                    np.setbufsize(width + -width % 16)  # errstate restores it
                if not is_deferred:
                    return function(self.read(row_slice), row_slice)
                labels, *extras = self._get_metadata(row_slice)
                rows = DeferredRows(self.outputs, row_slice, labels, self.random_key)
                rows.groups, rows.weights = extras
                result = function(rows, row_slice)
                rows.check()
                return result

        is_deferred = not self.adjusters and DeferredRows.supports(self.outputs)
        return map_blocks(process_block, len(self), width, self.n_jobs, block_values)

    def _map_on_device[T](
        self, function: Callable[[Rows, slice], T], blocks: list[slice]
    ) -> list[T]:
        """Queue all blocks on the current stream, and validate them with one read at the end."""
        tops = []

        def process_block(row_slice: slice) -> T:
            logits = self.outputs.read_unchecked(row_slice)
            tops.append(compute_row_max(logits))
            return function(self._make_rows(logits, tops[-1], row_slice), row_slice)

        try:
            return [process_block(row_slice) for row_slice in blocks]
        finally:  # an invalid row is also the cause of any error that `function` raised
            if tops and not np.isfinite(to_numpy(_concatenate(tops))).all():
                raise self.outputs.make_row_error()

    def _map_chunks[T](self, function: Callable[[Rows, slice], T], in_process: bool) -> list[T]:
        def map_chunk(chunk: RowDataset, offset: int) -> list[T]:
            return chunk.map(
                lambda rows, row_slice: function(
                    rows, slice(row_slice.start + offset, row_slice.stop + offset)
                )
            )

        results = compute_chunks(self._make_chunk_tasks(map_chunk), in_process)
        return [result for chunk_results in results for result in chunk_results]

    def _make_chunk_tasks(
        self, function: Callable[[RowDataset, int], object]
    ) -> list[tuple[RowChunk, ChunkTask]]:
        """Bind `function` to the rows of each Dask chunk and to the index of the first of them."""

        def make_task(chunk: RowChunk) -> ChunkTask:
            offset = chunk.selection.start
            subset = self.take(np.arange(offset, chunk.selection.stop))
            assert subset.outputs.index is not None
            index = subset.outputs.index - chunk.first_row
            # The task must not reference the Dask array; the values arrive as its argument.
            outputs = replace(
                subset.outputs, values=np.empty(0), index=index, first_row=chunk.first_row
            )
            subset = replace(subset, outputs=outputs, n_jobs=1)  # Dask parallelizes over chunks
            return lambda values: function(
                replace(subset, outputs=replace(outputs, values=values)), offset
            )

        chunks = split_chunks(self.outputs.values, self.outputs.index)
        return [(chunk, make_task(chunk)) for chunk in chunks]

    def check(self) -> None:
        """Raise `InputError` on the first invalid row."""
        self.map(lambda rows, _: None)

    def collect(self, function: Callable[[Rows], Array]) -> np.ndarray:
        """Concatenate the small (rows, ...) results of `function`, and copy them to the host."""
        blocks = self.map(lambda rows, _: function(rows))
        if not blocks:
            return np.zeros((0, 1))
        return to_numpy(_concatenate(blocks))

    def compute_column(self, function: Callable[[Rows], Array]) -> np.ndarray:
        """Return the (rows, 1) results of `function` as one ndarray of shape (n,)."""
        return self.collect(function)[:, 0]

    def compute_matrix(
        self, function: Callable[[Rows], Array], width: int, dtype: str | None
    ) -> Any:
        """Return the (rows, width) results of `function` as one array of the outputs' kind.

        `dtype` is the name of the result's dtype; None takes that of the blocks.
        """
        values = self.outputs.values
        if dtype is None:
            first_row = self.take(np.arange(min(1, len(self))))
            dtypes = first_row.map(lambda rows, _: to_numpy(function(rows)).dtype.name)
            dtype = dtypes[0] if dtypes else "float32"
        if is_dask(values):
            frozen = freeze_function(function)
            tasks = self._make_chunk_tasks(
                lambda chunk, _: chunk.compute_matrix(frozen, width, dtype)
            )
            return concatenate_lazily(tasks, width, dtype)
        xp = get_namespace(values)
        result_dtype = get_widest_float(values) if dtype == "float64" else getattr(xp, dtype)
        result = xp.empty((len(self), width), dtype=result_dtype, device=values.device)

        def fill_block(rows: Rows, row_slice: slice) -> None:
            result[row_slice] = function(rows)

        self.map(fill_block)
        return result

    def read_logits(self) -> np.ndarray:
        """Return all the adjusted logits in host memory, as an ndarray of shape (n, K)."""
        return np.ascontiguousarray(to_numpy(self.read().logits))

    def read_extra_logits(self, X: LogitsLike, name: str, classes: np.ndarray) -> np.ndarray:
        """Return the adjusted logits of `X`, further outputs of the model in parameter `name`."""
        check_column_order(get_column_names(X), classes)
        outputs = make_logit_matrix(X, fitted=self.outputs.format)
        if outputs.n_columns != self.outputs.n_columns or not len(outputs):
            raise InputError(
                f"{name} has shape {tuple(outputs.values.shape)}, but needs at least one row of "
                f"{self.outputs.values.shape[1]} columns. Pass outputs of the same model as those "
                "given to fit.",
                parameter=name,
            )
        return RowDataset(outputs, adjusters=self.adjusters).read_logits()


def _concatenate(blocks: list[Array]) -> Array:
    return blocks[0] if len(blocks) == 1 else get_namespace(blocks[0]).concat(blocks)
