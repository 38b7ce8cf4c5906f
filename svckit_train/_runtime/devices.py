"""Device and precision selection, seeding, and collective operations under torchrun."""

import atexit
import os
import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from svckit.validation import make_unknown_name_error
from svckit_train._runtime.ranks import get_world_size

PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def choose_device(device: str | torch.device | None = None) -> torch.device:
    """Resolve `device`. The default is this process's CUDA device, else MPS, else the CPU."""
    is_available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    if device is None:
        device = next((name for name in is_available if is_available[name]), "cpu")
    try:
        device = torch.device(device)
    except RuntimeError as error:
        raise make_unknown_name_error("device", str(device), ["cpu", *is_available]) from error
    if not is_available.get(device.type, True):
        raise ValueError(f"device is {str(device)!r}, but PyTorch finds no {device.type} device.")
    if device.type == "cuda":
        if device.index is None:
            device = torch.device("cuda", int(os.getenv("LOCAL_RANK", torch.cuda.current_device())))
        torch.cuda.set_device(device)
    return device


def choose_precision(precision: str, device: torch.device) -> torch.dtype:
    """Return the autocast type. "auto" is half precision on CUDA, and float32 elsewhere."""
    if precision == "auto":
        if device.type != "cuda":
            return torch.float32
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if has_bfloat16 else torch.float16
    if precision not in PRECISIONS:
        raise make_unknown_name_error("precision", precision, ["auto", *PRECISIONS])
    return PRECISIONS[precision]


def fork_torch_generators(device: torch.device) -> AbstractContextManager:
    """Return a context manager that restores torch's CPU and `device` generators on exit."""
    if device.type == "cpu":
        return torch.random.fork_rng([])
    return torch.random.fork_rng([device], device_type=device.type)


@contextmanager
def seed_generators(device: torch.device, *key: int) -> Iterator[None]:
    """Seed the global generators of torch, NumPy and Python from `key`, and restore them on exit.

    With one key per epoch, the random state depends only on the position in the run, so a
    checkpoint need not store it.
    """
    torch_seed, numpy_seed, python_seed = np.random.SeedSequence(key).generate_state(3).tolist()
    # User-defined data sets commonly draw from NumPy's legacy global generator.
    numpy_state, python_state = np.random.get_state(), random.getstate()  # noqa: NPY002
    with fork_torch_generators(device):
        torch.default_generator.manual_seed(torch_seed)
        if device.type != "cpu":
            torch.get_device_module(device).manual_seed(torch_seed)
        np.random.seed(numpy_seed)  # noqa: NPY002
        random.seed(python_seed)
        try:
            yield
        finally:
            np.random.set_state(numpy_state)  # noqa: NPY002
            random.setstate(python_state)


def join_processes(device: torch.device) -> None:
    """Initialize the process group from torchrun's environment variables, if they are set."""
    if int(os.getenv("WORLD_SIZE", "1")) > 1 and not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)


def get_rank() -> int:
    return dist.get_rank() if get_world_size() > 1 else 0


def run_on_rank_zero[T](function: Callable[[], T]) -> T:
    """Call `function` on rank 0, and return its result or raise its exception on every rank."""
    if get_world_size() == 1:
        return function()
    outcome: list[Any] = [None, None]
    if get_rank() == 0:
        try:
            outcome[0] = function()
        except Exception as error:
            outcome[1] = error
    dist.broadcast_object_list(outcome)
    result, exception = outcome
    if exception is not None:
        raise exception
    return result


def gather_objects[T](value: T) -> list[T]:
    """Return the `value` of every rank, in rank order."""
    values = [value] * get_world_size()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def broadcast_buffers(module: nn.Module) -> None:
    """Copy the buffers of rank 0, which the checkpoint stores, to all ranks."""
    if get_world_size() > 1:
        for buffer in module.buffers():
            dist.broadcast(buffer, 0)


def distribute(module: nn.Module) -> nn.Module:
    """Wrap `module` so that its gradients are averaged over the ranks."""
    if get_world_size() == 1:
        return module
    # Buffers are broadcast per epoch, not per step, since a memory bank can take gigabytes.
    # `find_unused_parameters` also fixes the order of the reductions, which exact resuming needs.
    return DistributedDataParallel(module, find_unused_parameters=True, forward_sync_buffers=False)
