"""Replay the forward and backward passes of a step as a CUDA graph.

A replay runs no Python code, so it is correct only for a step that neither changes host state nor
reads from the device. Five conditions guard against a stale value:

1. The objective, update, hooks, loss, augmentation and optimizer are `capturable`.
2. A graph is valid for one epoch, since hooks and callbacks may change anything between epochs.
3. An eager step precedes each capture, and must leave the host state unchanged.
4. A synchronization during the capture raises an error, after which the stage runs eagerly.
5. The stage's first replay must reproduce the loss and gradients of an eager step on a new batch.
"""

import inspect
import logging
import math
import random
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import get_total_norm

from svckit_train._runtime.devices import fork_torch_generators
from svckit_train.data.batches import Batch

logger = logging.getLogger(__name__)

# A capture takes about as long as two eager steps.
MIN_STEPS_PER_EPOCH = 8
# The first step may initialize attributes, so one more is checked.
_MAX_TRIALS_PER_EPOCH = 2
# Relative. Half-precision kernels that use atomic operations are not deterministic.
_REPLAY_TOLERANCE = 0.02
_TRUSTED_PACKAGES = ("torch", "svckit_train")
_HOOK_REGISTRIES = (
    "_forward_hooks",
    "_forward_pre_hooks",
    "_backward_hooks",
    "_backward_pre_hooks",
)


def supports_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def is_capturable(component: object) -> bool:
    """Return a component's `capturable` flag, which third-party code must set, not inherit."""
    definition = component if inspect.isfunction(component) else type(component)
    if _get_package(definition) in _TRUSTED_PACKAGES:
        return getattr(component, "capturable", True)
    return "capturable" in vars(definition) and component.capturable  # type: ignore[attr-defined]


def _get_package(definition: object) -> str:
    return (definition.__module__ or "").partition(".")[0]


def has_python_callbacks(root: nn.Module) -> bool:
    """Return whether a submodule is compiled or has hooks, which a replay would skip."""
    return any(
        hasattr(module, "_orig_mod")
        or module._compiled_call_impl is not None
        or any(getattr(module, registry) for registry in _HOOK_REGISTRIES)
        or any(p._backward_hooks or p._post_accumulate_grad_hooks for p in module.parameters(False))
        for module in root.modules()
    )


def snapshot_host_state(root: nn.Module) -> list[object]:
    """Return a comparable record of the host state that a forward pass of `root` can change.

    It covers the global generators, the attributes and buffers of every submodule, and the global
    variables of the third-party files that define them.
    """
    values: list[object] = [torch.default_generator, np.random.mtrand._rand, random.getstate()]
    file_names: dict[str, None] = {}
    for module in root.modules():
        values += module._buffers.values()
        if _get_package(type(module)) != "torch":
            values += vars(module).values()
        if _get_package(type(module)) not in _TRUSTED_PACKAGES:
            file_names[type(module).__module__] = None
    for name in file_names:
        values += getattr(sys.modules.get(name), "__dict__", {}).values()
    return [_snapshot_value(value) for value in values]


def _snapshot_value(value: object, depth: int = 2) -> object:
    match value:
        case int() | float() | str() | None:
            return value
        case Tensor():
            # The reference prevents the reuse of the id.
            return id(value), value, value.is_cpu and not value.is_inference() and value._version
        case torch.Generator():
            return value.get_state().numpy().tobytes()
        case np.random.Generator():
            return _snapshot_value(value.bit_generator.state, 3)
        case np.random.RandomState():
            return _snapshot_value(value.get_state(legacy=False), 3)
        case random.Random() if not isinstance(value, random.SystemRandom):
            return value.getstate()
        case np.ndarray() if value.size <= 1024:
            return value.tobytes()
        case dict() | list() | tuple() | set():
            items: Iterable = value.values() if isinstance(value, dict) else value
            is_small = depth > 0 and len(value) <= 1024
            return [_snapshot_value(item, depth - 1) for item in items] if is_small else len(value)
    return id(value), value


class GraphedStep:
    """Call `compute_gradients`, and replay it for later batches of the same shapes.

    Parameters
    ----------
    compute_gradients : callable
        Clears the gradients, computes them on a list of batches, and returns the detached loss.
    root : nn.Module
        Holds every module that `compute_gradients` runs.
    device : torch.device
    """

    def __init__(
        self,
        compute_gradients: Callable[[Sequence[Batch]], Tensor],
        root: nn.Module,
        device: torch.device,
    ) -> None:
        self.compute_gradients, self.root, self.device = compute_gradients, root, device
        self._stream = torch.cuda.Stream(device)
        self._graph: torch.cuda.CUDAGraph | None = None
        self._has_failed = self._is_verified = False
        self._remaining_trials = 0
        self._signature: list | None = None
        self._inputs: list[Tensor] = []
        self._gradients: list[tuple[Tensor, Tensor | None]] = []

    def start_epoch(self, step_count: int) -> None:
        """Invalidate the graph. The next one reuses its memory pool."""
        is_eligible = step_count >= MIN_STEPS_PER_EPOCH and not has_python_callbacks(self.root)
        self._remaining_trials = _MAX_TRIALS_PER_EPOCH * (is_eligible and not self._has_failed)
        self._signature, self._inputs, self._gradients = None, [], []

    def __call__(self, batches: Sequence[Batch]) -> Tensor:
        inputs = [value for batch in batches for value in batch]
        signature = None
        if all(isinstance(value, Tensor) for value in inputs):
            signature = [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in inputs]
        is_captured = signature is not None and signature == self._signature
        if is_captured and self._is_verified:
            return self._replay(inputs)
        # Eager steps use the capture stream too, so that they share its caches and workspaces.
        with _run_on_stream(self._stream):
            if is_captured:
                return self._verify_replay(batches, inputs)
            if signature is None or not self._remaining_trials:
                return self.compute_gradients(batches)
            self._remaining_trials -= 1
            host_state = snapshot_host_state(self.root)
            loss = self.compute_gradients(batches)
            if snapshot_host_state(self.root) != host_state:
                logger.debug("The step changed host state, so it was not captured.")
            elif self._has_memory_for_graph() and self._try_capture(batches):
                self._signature, self._remaining_trials = signature, 0
            return loss

    def _has_memory_for_graph(self) -> bool:
        """The graph keeps a second copy of the activations."""
        free_bytes = torch.cuda.mem_get_info(self.device)[0]
        return self._graph is not None or free_bytes > torch.cuda.memory_reserved(self.device)

    def _try_capture(self, batches: Sequence[Batch]) -> bool:
        eager_gradients = self._get_gradients()
        static_batches = [Batch(*(tensor.clone() for tensor in batch)) for batch in batches]
        graph = torch.cuda.CUDAGraph()
        try:
            with _capture(graph, self._graph):
                self._loss = self.compute_gradients(static_batches)
            self._graph, self._gradients = graph, self._get_gradients()
            self._inputs = [tensor for batch in static_batches for tensor in batch]
        except Exception:
            # The same call just succeeded eagerly, so the capture is the cause.
            logger.debug("The capture failed, so the stage runs eagerly.", exc_info=True)
            self._has_failed, self._remaining_trials = True, 0
        _set_gradients(eager_gradients)
        return not self._has_failed

    def _verify_replay(self, batches: Sequence[Batch], inputs: Sequence[Tensor]) -> Tensor:
        """Replay the step, undo its effects, and return the loss of the same step run eagerly."""
        attributes = (value for module in self.root.modules() for value in vars(module).values())
        state = [*self.root.buffers(), *(v for v in attributes if isinstance(v, Tensor))]
        backups = [tensor.detach().to("cpu", copy=True) for tensor in state]
        with fork_torch_generators(self.device):
            replayed_loss = self._replay(inputs)
        for tensor, backup in zip(state, backups, strict=True):
            if not backup.equal(tensor.cpu()):  # A constant may be a read-only view.
                tensor.detach().copy_(backup)
        loss = self.compute_gradients(batches)

        pairs = [(gradient, parameter.grad) for parameter, gradient in self._gradients]
        if any((replayed is None) != (eager is None) for replayed, eager in pairs):
            error = math.inf
        else:
            dense = [
                (a.to_dense(), b.to_dense()) for a, b in pairs if a is not None and b is not None
            ]
            if not (norm := get_total_norm([eager for _, eager in dense])).isfinite():
                return loss  # A float16 overflow allows no comparison, so the next step is used.
            gradient_error = get_total_norm([a - b for a, b in dense]) / (norm + 1e-30)
            error = float(gradient_error + (replayed_loss - loss).abs() / (loss.abs() + 1e-30))
        self._is_verified = error <= _REPLAY_TOLERANCE
        if not self._is_verified:
            logger.debug("The replay differs by %.2g, so the stage runs eagerly.", error)
            self._has_failed, self._signature = True, None
        return loss

    def _get_gradients(self) -> list[tuple[Tensor, Tensor | None]]:
        return [(parameter, parameter.grad) for parameter in self.root.parameters()]

    def _replay(self, inputs: Sequence[Tensor]) -> Tensor:
        assert self._graph is not None
        for static_input, tensor in zip(self._inputs, inputs, strict=True):
            static_input.copy_(tensor)
        self._graph.replay()
        _set_gradients(self._gradients)
        return self._loss.clone()


def _set_gradients(gradients: Iterable[tuple[Tensor, Tensor | None]]) -> None:
    for parameter, gradient in gradients:
        parameter.grad = gradient


@contextmanager
def _run_on_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    caller_stream = torch.cuda.current_stream(stream.device)
    stream.wait_stream(caller_stream)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        caller_stream.wait_stream(stream)


@contextmanager
def _capture(graph: torch.cuda.CUDAGraph, previous: torch.cuda.CUDAGraph | None) -> Iterator[None]:
    """Like `torch.cuda.graph`, without its device synchronization and cache flush."""
    pool = None if previous is None else previous.pool()
    sync_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The eager step has issued the same warnings.
        # The thread-local mode lets a DataLoader's thread pin memory meanwhile.
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            # PyTorch then raises before the synchronization, which would corrupt the capture.
            torch.cuda.set_sync_debug_mode("error")
            yield
        finally:
            torch.cuda.set_sync_debug_mode(sync_mode)
            try:
                graph.capture_end()
            except RuntimeError:
                # Only a completed capture takes the CUDA generator out of capture mode.
                empty_graph = torch.cuda.CUDAGraph()
                empty_graph.capture_begin(capture_error_mode="thread_local")
                empty_graph.capture_end()
                raise
