"""The optimizer, gradient scaler and process group of one stage."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn

from svckit_train._optim.optimization import Optimization, initialize_momentum
from svckit_train._runtime import devices
from svckit_train.data.batches import Batch


class StepRunner:
    """Compute the gradients of `objective` in `precision`, and apply them."""

    def __init__(
        self,
        objective: nn.Module,
        optimization: Optimization,
        device: torch.device,
        precision: torch.dtype,
    ) -> None:
        self.device, self.precision = device, precision
        self.optimizer = optimization.build(objective)
        self.scaler = torch.amp.GradScaler(device.type, enabled=precision == torch.float16)
        self.objective = devices.distribute(objective)

    @property
    def parameters(self) -> list[Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def clear_gradients(self) -> None:
        # Several times faster than `zero_grad`, which matters for small models.
        for parameter in self.parameters:
            parameter.grad = None

    def set_lr_factor(self, factor: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = group["initial_lr"] * factor

    def backward(self, batches: Sequence[Batch]) -> Tensor:
        """Accumulate the gradient of the mean loss over all rows of `batches`."""
        if len(batches) == 1:
            return self._backward(batches[0])
        row_count = sum(len(batch.y) for batch in batches)
        with getattr(self.objective, "no_sync", nullcontext)():
            total = sum(self._backward(batch, len(batch.y) / row_count) for batch in batches[:-1])
        return total + self._backward(batches[-1], len(batches[-1].y) / row_count)

    def _backward(self, batch: Batch, weight: float = 1.0) -> Tensor:
        with make_autocast(self.device, self.precision):
            loss = self.objective(batch)
        if weight != 1:
            loss = loss * weight
        self.scaler.scale(loss).backward()
        return loss.detach()

    def apply_gradients(self, max_norm: float | None) -> None:
        if max_norm is not None:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.parameters, max_norm)
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def state_dict(self) -> dict[str, dict]:
        return {"optimizer": self.optimizer.state_dict(), "scaler": self.scaler.state_dict()}

    def load_state_dict(self, state: dict[str, dict]) -> None:
        self.optimizer.load_state_dict(state["optimizer"])
        self.scaler.load_state_dict(state["scaler"])
        initialize_momentum(self.optimizer)


def make_autocast(device: torch.device, precision: torch.dtype) -> AbstractContextManager:
    return nullcontext() if precision == torch.float32 else torch.autocast(device.type, precision)
