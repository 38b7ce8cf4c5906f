"""The block size and the kernels for each kind of device."""

from contextlib import suppress
from functools import cache
from importlib import import_module

import numpy as np

from svckit._blocks.rows import Rows
from svckit._utils.arrays import get_namespace
from svckit._utils.threads import BLOCK_VALUES
from svckit._utils.typing import Array
from svckit.validation._logits import LogitMatrix

#: An upper bound on the temporaries of any built-in score, in bytes per logit.
DEFAULT_WORKSPACE = 104
#: The device memory available to the temporaries of one block, in bytes.
DEVICE_MEMORY_BUDGET = 850_000_000
# Per logit: the copies made by selecting rows, converting the dtype and taking logarithms.
_CONVERSION_BYTES = 24
# Per row: the (n, 1) temporaries, which dominate when there are few classes.
_ROW_BYTES = 160
# Below these sizes, the kernels do not repay the time to load them, or leave most threads idle.
_MIN_FUSED_VALUES = 1 << 20
_MIN_FUSED_CLASSES = 64
# Larger blocks amortize the Python calls, as long as there are enough blocks for all threads.
_MIN_HOST_BLOCKS = 8
_MAX_HOST_BLOCK_VALUES = 3 * BLOCK_VALUES
_MAX_HOST_BLOCK_ROWS = 4096


def get_block_values(outputs: LogitMatrix, workspace: int) -> int:
    """Return the number of logits per block: cache-sized on a CPU, memory-bounded on a device."""
    values, width = outputs.values, outputs.n_columns
    if isinstance(values, np.ndarray) or values.device.type == "cpu":
        limit = min(_MAX_HOST_BLOCK_VALUES, _MAX_HOST_BLOCK_ROWS * width)
        return max(BLOCK_VALUES, min(limit, len(outputs) * width // _MIN_HOST_BLOCKS))
    if get_rows_class(values) is Rows:
        workspace = DEFAULT_WORKSPACE
    is_float32 = values.dtype == get_namespace(values).float32
    is_selection = outputs.index is not None or outputs.class_columns is not None
    if is_selection or outputs.are_probabilities or not is_float32:
        workspace += _CONVERSION_BYTES
    return int(DEVICE_MEMORY_BUDGET / (workspace + _ROW_BYTES / width))


def get_rows_class(logits: Array) -> type[Rows]:
    """Return `FusedRows` for a large row-major CUDA block if its kernels work, else `Rows`."""
    if isinstance(logits, np.ndarray) or not logits.is_cuda or logits.stride(1) != 1:
        return Rows
    is_large = logits.numel() >= _MIN_FUSED_VALUES and logits.shape[1] >= _MIN_FUSED_CLASSES
    return _load_fused_rows(str(logits.device)) if is_large else Rows


@cache
def _load_fused_rows(device: str) -> type[Rows]:
    # Triton needs its package, a C compiler and a supported GPU, and has no common error class.
    with suppress(Exception):
        fused = import_module("svckit._blocks.fused")
        if fused.verify_kernels(device):
            return fused.FusedRows
    return Rows
