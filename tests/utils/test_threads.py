"""Parallel execution over row blocks."""

import os
import platform
import subprocess
import sys
import threading

import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from svckit._utils.threads import count_threads, limit_threads, map_blocks


@pytest.fixture(autouse=True)
def mock_cpu_count(monkeypatch):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 12)


def test_n_jobs_is_resolved():
    assert [count_threads(n_jobs) for n_jobs in (None, 3, -1, -2, -99)] == [8, 3, 12, 11, 1]
    for n_jobs in (0, 1.5):
        with pytest.raises(ValueError, match="n_jobs"):
            count_threads(n_jobs)


def test_nested_calls_keep_the_row_order_and_inherit_n_jobs():
    def map_inner(block):
        return map_blocks(lambda _: (block.start, count_threads(None)), 2, 1, block_values=1)

    results = map_blocks(map_inner, 50, 1, n_jobs=3, block_values=1)
    assert results == [[(index, 3)] * 2 for index in range(50)]


def test_error_in_a_block_is_raised():
    with pytest.raises(ZeroDivisionError):
        map_blocks(lambda block: 1 / (block.start - 30), 50, 1, n_jobs=3, block_values=1)


def test_one_job_uses_one_thread_also_in_blas():
    def count_blas_threads():
        return min(pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas")

    with threadpool_limits(2):
        with limit_threads(1):
            threads = map_blocks(lambda _: threading.get_ident(), 50, 1, block_values=1)
            assert count_blas_threads() == 1
        assert count_blas_threads() == 2
    assert set(threads) == {threading.get_ident()}
    assert count_threads(None) == 8


COUNT_PAGE_FAULTS = """
import resource, numpy as np, svckit
z = np.random.default_rng(0).standard_normal((10_000, 1000), dtype=np.float32)
y = z.argmax(axis=1)
predictor = svckit.SetPredictor("aps", n_jobs=1).fit(z, y)
before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
predictor.evaluate(z, y)
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="specific to glibc's allocator")
def test_blocks_reuse_their_memory_in_a_fresh_process(monkeypatch):
    # A Dask cluster in an earlier test sets this, which disables glibc's dynamic threshold.
    monkeypatch.delenv("MALLOC_TRIM_THRESHOLD_", raising=False)
    faults = int(subprocess.check_output([sys.executable, "-c", COUNT_PAGE_FAULTS]))
    assert faults < 10_000  # the pages of the input
