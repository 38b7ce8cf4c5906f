"""An optimizer whose single learning rate suits embeddings, dense layers and convolutions."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.nn import functional as F
from torch.optim.optimizer import ParamsT

# The change of a dense layer's output grows with its fan-in, so wider layers get a lower rate.
_MAX_FULL_RATE_FAN_IN = 64
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_NEWTON_SCHULZ_ITERATIONS = 5
# The root mean square of a typical AdamW update, to which Muon's updates are scaled.
_UPDATE_RMS = 0.2
# Up to this many elements, padding costs a GPU less than the kernel launches that it saves.
_MAX_PADDED_SIZE = 2**22


def make_layer_groups(
    module: nn.Module, weights: Sequence[Tensor], lr: float
) -> list[dict[str, Any]]:
    """Divide the `weights` of `module` into parameter groups for :class:`Layerwise`."""

    def get_parameters(*layer_types: type) -> set[Tensor]:
        layers = (layer for layer in module.modules() if isinstance(layer, layer_types))
        return {parameter for layer in layers for parameter in layer.parameters()}

    kernels = get_parameters(nn.Conv1d, nn.Conv2d, nn.Conv3d)
    full_rate = kernels | get_parameters(nn.Embedding, nn.EmbeddingBag)
    groups: dict[tuple[bool, float], list[Tensor]] = defaultdict(list)
    for weight in weights:
        factor = 1.0 if weight in full_rate else min(1.0, _MAX_FULL_RATE_FAN_IN / weight.shape[-1])
        groups[weight in kernels, factor].append(weight)
    return [
        {"params": parameters, "lr": lr * factor, "orthogonal": is_kernel}
        for (is_kernel, factor), parameters in groups.items()
    ]


class Layerwise(optim.AdamW):
    """Muon (Jordan 2024) for the parameter groups marked `orthogonal`, and AdamW for the others.

    `torch.optim.Muon` accepts only matrices, and computes in bfloat16, which is slow on most CPUs.
    """

    def __init__(
        self, params: ParamsT, lr: float, weight_decay: float, fused: bool = False
    ) -> None:
        super().__init__(params, lr, weight_decay=weight_decay, fused=fused)
        # Makes `GradScaler` unscale the gradients, and skip a step in which one is not finite.
        self._step_supports_amp_scaling = False

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        groups = self.param_groups
        for group in groups:
            if group.get("orthogonal"):
                self._apply_muon(group)
        self.param_groups = [group for group in groups if not group.get("orthogonal")]
        try:
            super().step()
        finally:
            self.param_groups = groups

    def _apply_muon(self, group: dict) -> None:
        by_layout: dict[tuple, list[Tensor]] = defaultdict(list)
        for kernel in group["params"]:
            if kernel.grad is not None:
                by_layout[kernel.shape, kernel.stride(), kernel.dtype].append(kernel)
        if not by_layout:
            return
        kernels = [kernel for bucket in by_layout.values() for kernel in bucket]
        directions = iter(self._advance_momentum(kernels, group["betas"][0]))
        # Orthogonalization commutes with a column permutation, so each kernel is flattened in its
        # memory order, without a copy.
        channel_dims = [1 if bucket[0].is_contiguous() else -1 for bucket in by_layout.values()]
        stacks = [
            torch.stack([next(directions).movedim(1, dim) for _ in bucket])
            for bucket, dim in zip(by_layout.values(), channel_dims, strict=True)
        ]
        matrices = [stack.flatten(2) for stack in stacks]
        results = orthogonalize_stacks(matrices, pad=kernels[0].is_cuda)
        updates: list[Tensor] = []
        for stack, result, dim in zip(stacks, results, channel_dims, strict=True):
            scaled = result * (_UPDATE_RMS * max(result.shape[1:]) ** 0.5)
            updates += scaled.reshape(stack.shape).movedim(2 if dim == 1 else -1, 2).unbind()
        torch._foreach_mul_(kernels, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_add_(kernels, updates, alpha=-group["lr"])

    def _advance_momentum(self, kernels: list[Tensor], momentum: float) -> Sequence[Tensor]:
        """Update the moving averages of the gradients, and return the Nesterov directions."""
        for kernel in kernels:
            if not (state := self.state[kernel]):
                state.update(step=torch.zeros(()), exp_avg=torch.zeros_like(kernel))
        averages = [self.state[kernel]["exp_avg"] for kernel in kernels]
        gradients = [kernel.grad for kernel in kernels if kernel.grad is not None]
        torch._foreach_lerp_(averages, gradients, 1 - momentum)
        return torch._foreach_lerp(gradients, averages, momentum)


def orthogonalize_stacks(stacks: Sequence[Tensor], pad: bool) -> list[Tensor]:
    """Orthogonalize stacks of matrices; with `pad`, in one zero-padded batch if that is small."""
    sizes = [len(stack) for stack in stacks]
    height, width = (max(stack.shape[dim] for stack in stacks) for dim in (1, 2))
    if not pad or sum(sizes) * height * width > _MAX_PADDED_SIZE:
        return [orthogonalize(stack) for stack in stacks]
    padded = [
        F.pad(stack, (0, width - stack.shape[2], 0, height - stack.shape[1])) for stack in stacks
    ]
    results = orthogonalize(torch.cat(padded)).split(sizes)
    return [
        result[:, : stack.shape[1], : stack.shape[2]]
        for stack, result in zip(stacks, results, strict=True)
    ]


def orthogonalize(matrices: Tensor) -> Tensor:
    """Map the nonzero singular values of matrices of shape (..., m, n) to approximately 1."""
    if matrices.shape[-2] > matrices.shape[-1]:
        return orthogonalize(matrices.mT).mT
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    x = matrices.float().reshape(-1, *matrices.shape[-2:])
    x = x / (torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(_NEWTON_SCHULZ_ITERATIONS):
        gram = torch.bmm(x, x.mT)
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.reshape(matrices.shape)
