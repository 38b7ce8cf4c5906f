"""Parallel execution over the row blocks of a matrix."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar, copy_context
from functools import cache
from numbers import Integral
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

#: The default number of values per block, chosen so that its temporaries fit in the CPU cache.
BLOCK_VALUES = 1 << 18
# More threads than this saturate the memory bandwidth, and only add to the peak memory.
_MAX_DEFAULT_THREADS = 8
_BLAS_LIMIT_LOCK = threading.Lock()
_default_n_jobs: ContextVar[int | None] = ContextVar("n_jobs", default=None)

# glibc returns freed memory to the system above twice the size of the largest freed array, so each
# block would page-fault on its temporaries. Freeing one larger array, which is never written,
# raises that threshold and makes streaming up to four times faster.
np.empty(120 * BLOCK_VALUES, dtype=np.uint8)


def split_row_blocks(n_rows: int, n_columns: int, block_values: int = BLOCK_VALUES) -> list[slice]:
    """Split the rows into slices of at most `block_values` values, or one row."""
    step = max(1, block_values // max(1, n_columns))
    return [slice(start, min(start + step, n_rows)) for start in range(0, n_rows, step)]


def count_threads(n_jobs: int | None) -> int:
    """Resolve `n_jobs`: None is up to eight cores, -1 all cores, -2 all but one, and so on."""
    if n_jobs is None and (n_jobs := _default_n_jobs.get()) is None:
        return min(os.process_cpu_count() or 1, _MAX_DEFAULT_THREADS)
    if not isinstance(n_jobs, Integral) or n_jobs == 0:
        raise ValueError(f"n_jobs must be None or an integer other than 0; got {n_jobs!r}.")
    return n_jobs if n_jobs > 0 else max(1, (os.process_cpu_count() or 1) + 1 + n_jobs)


@contextmanager
def limit_threads(n_jobs: int | None) -> Iterator[None]:
    """Make `n_jobs` the default of `map_blocks`, and keep BLAS within it. None changes nothing."""
    if n_jobs is None:
        yield
        return
    uses_all_cores = count_threads(n_jobs) >= (os.process_cpu_count() or 1)
    token = _default_n_jobs.set(n_jobs)
    try:
        with nullcontext() if uses_all_cores else limit_blas_threads():
            yield
    finally:
        _default_n_jobs.reset(token)


def map_blocks[T](
    function: Callable[[slice], T],
    n_rows: int,
    n_columns: int,
    n_jobs: int | None = None,
    block_values: int = BLOCK_VALUES,
) -> list[T]:
    """Call `function` on each row block, and return the results in row order."""
    blocks = split_row_blocks(n_rows, n_columns, block_values)
    if len(blocks) < 2:
        return [function(block) for block in blocks]
    with limit_threads(n_jobs):
        thread_count = min(count_threads(n_jobs), len(blocks))
        if thread_count == 1:
            return [function(block) for block in blocks]
        with limit_blas_threads():
            return _map_in_threads(function, blocks, thread_count)


def _map_in_threads[T](
    function: Callable[[slice], T], blocks: list[slice], thread_count: int
) -> list[T]:
    results: list[Any] = [None] * len(blocks)
    pending = deque(enumerate(blocks))

    def process_blocks() -> None:
        try:
            while True:
                try:
                    index, block = pending.popleft()
                except IndexError:
                    return
                results[index] = function(block)
        finally:
            pending.clear()  # an error stops the other threads too

    # The caller also works, and never waits for a task that has not started, so calls can nest.
    pool = _get_pool(os.getpid())
    futures = [pool.submit(copy_context().run, process_blocks) for _ in range(thread_count - 1)]
    try:
        process_blocks()
    finally:
        started = [future for future in futures if not future.cancel()]
        wait(started)
    for future in started:
        future.result()
    return results


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Run BLAS on one thread. Of overlapping calls, the first sets and restores the limit."""
    if not _BLAS_LIMIT_LOCK.acquire(blocking=False):
        yield
        return
    try:
        with _get_blas_controller().limit(limits=1):
            yield
    finally:
        _BLAS_LIMIT_LOCK.release()


@cache
def _get_blas_controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@cache
def _get_pool(process_id: int) -> ThreadPoolExecutor:
    """Return one pool per process. Reused threads keep their allocator arenas."""
    return ThreadPoolExecutor(max(32, os.cpu_count() or 1), thread_name_prefix="svckit")
