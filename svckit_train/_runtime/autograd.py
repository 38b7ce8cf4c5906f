"""Second derivatives, for meta-learning, gradient penalties and Hessians."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel


@contextmanager
def enable_double_backward(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Run `model` in full precision, without the fused kernels that lack a second derivative."""
    with ExitStack() as stack:
        stack.enter_context(torch.autocast(device.type, enabled=False))
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        for layer in model.modules():
            if isinstance(layer, nn.EmbeddingBag):
                stack.enter_context(layer.register_forward_hook(_recompute_bag, with_kwargs=True))
            elif isinstance(layer, nn.RNNBase):
                stack.enter_context(torch.backends.cudnn.flags(enabled=False))
        yield


def _recompute_bag(layer: nn.EmbeddingBag, args: tuple, kwargs: dict, output: Tensor) -> Tensor:
    """Compute a sum or mean `EmbeddingBag` with `F.embedding`, which has a second derivative."""
    if len(args) != 1 or kwargs or layer.mode == "max":
        return output
    tokens = args[0]
    mask = tokens != (-1 if layer.padding_idx is None else layer.padding_idx)
    total = (F.embedding(tokens, layer.weight) * mask[..., None]).sum(1)
    return total if layer.mode == "sum" else total / mask.sum(1, keepdim=True).clamp(min=1)
