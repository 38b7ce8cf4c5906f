"""CUDA graphs on the CPU: a capture records the tensor operations, and a replay runs only those."""

from contextlib import nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from svckit_train import training
from svckit_train._steps import cuda_graph

READ_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def is_host_read(operation, args):
    """Return whether the operation's Python result or output shape depends on tensor values."""
    if operation is torch.ops.aten.index.Tensor:  # Only a mask gives it a dynamic shape.
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return bool(READ_TAGS & set(operation.tags))


def get_tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def make_aliases(tree):
    return tree_map_only(torch.Tensor, torch.Tensor.detach, tree)


class EmulatedGraph(TorchDispatchMode):
    """As on CUDA, a capture changes neither memory nor the generator, and allows no host read."""

    def pool(self):
        return None

    def capture_begin(self, **options):
        self.calls, self.backups, self.generator_state = [], {}, torch.get_rng_state()
        self.__enter__()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if is_host_read(operation, args):
            raise RuntimeError(f"{operation} synchronizes")
        for storage in map(torch.Tensor.untyped_storage, get_tensors((args, kwargs))):
            self.backups.setdefault(storage.data_ptr(), (storage, storage.clone()))
        result = operation(*args, **kwargs or {})
        if not operation.is_view and torch.Tag.inplace_view not in operation.tags:
            self.calls.append((operation, *make_aliases((args, kwargs or {}, result))))
        return result

    def capture_end(self):
        self.__exit__(None, None, None)
        for storage, backup in self.backups.values():
            storage.copy_(backup)
        torch.set_rng_state(self.generator_state)

    def replay(self):
        for operation, args, kwargs, outputs in self.calls:
            results = get_tensors(operation(*args, **kwargs))
            for output, result in zip(get_tensors(outputs), results, strict=True):
                if output.data_ptr() != result.data_ptr():
                    output.copy_(result)


def emulate_cuda_graphs(monkeypatch):
    """Make `train` use `EmulatedGraph`, with CPU tensors and their generator as device state."""
    snapshot_value = cuda_graph._snapshot_value

    def snapshot_host_value(value, depth=2):
        is_device_state = value is torch.default_generator or isinstance(value, torch.Tensor)
        return (id(value), value) if is_device_state else snapshot_value(value, depth)

    monkeypatch.setattr(training, "supports_graphs", lambda device: True)
    monkeypatch.setattr(cuda_graph, "_snapshot_value", snapshot_host_value)
    monkeypatch.setattr(cuda_graph, "_run_on_stream", nullcontext)
    monkeypatch.setattr(cuda_graph.GraphedStep, "_has_memory_for_graph", lambda self: True)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", EmulatedGraph)
    for name in ("Stream", "get_sync_debug_mode", "set_sync_debug_mode"):
        monkeypatch.setattr(torch.cuda, name, lambda *args: None)
