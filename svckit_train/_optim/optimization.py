"""Optimizers and learning-rate schedules."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn, optim

from svckit.validation import check_count, check_number, check_positive, make_unknown_name_error
from svckit_train._optim.layerwise import Layerwise, make_layer_groups

# The constructor, default learning rate and default weight decay of each optimizer.
OPTIMIZERS: dict[str, tuple[Callable[..., optim.Optimizer], float, float]] = {
    "adamw": (optim.AdamW, 3e-3, 0.02),
    "layerwise": (Layerwise, 0.02, 0.3),
    "adam": (optim.Adam, 3e-3, 0.0),
    "sgd": (partial(optim.SGD, momentum=0.9), 0.1, 2e-4),
}
SCHEDULES: dict[str, Callable[[float], float]] = {
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "step": lambda progress: 0.01 ** ((progress >= 0.8) + (progress >= 0.9)),
    "constant": lambda progress: 1.0,
}


@dataclass(frozen=True)
class Optimization:
    """The optimizer settings of a stage. :func:`svckit_train.train` documents the fields."""

    optimizer: str | Callable[..., optim.Optimizer] = "adamw"
    lr: float | None = None
    weight_decay: float | None = None
    schedule: str | Callable[[float], float] = "cosine"
    warmup: float = 0.05
    accumulate: int = 1
    clip: float | None = None

    def __post_init__(self) -> None:
        if isinstance(self.optimizer, optim.Optimizer):
            raise TypeError(
                "optimizer must be a name or a class, since each stage builds its own instance; "
                f"got an instance of {type(self.optimizer).__name__}."
            )
        if not callable(self.optimizer) and self.optimizer not in OPTIMIZERS:
            raise make_unknown_name_error("optimizer", self.optimizer, OPTIMIZERS)
        if not callable(self.schedule) and self.schedule not in SCHEDULES:
            raise make_unknown_name_error("schedule", self.schedule, SCHEDULES)
        for name in ("lr", "weight_decay", "clip"):
            if (value := getattr(self, name)) is not None:
                check_positive(name, value, or_zero=name == "weight_decay")
        check_number("warmup", self.warmup, 0, 1, closed="left")
        check_count("accumulate", self.accumulate)

    def build(self, module: nn.Module) -> optim.Optimizer:
        """Return an optimizer of the trainable parameters, without decay on biases and gains."""
        parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
        if not parameters:
            raise ValueError("The model has no parameter that requires a gradient.")
        options: dict[str, Any] = {}
        constructor = self.optimizer
        if isinstance(constructor, str):
            constructor, options["lr"], options["weight_decay"] = OPTIMIZERS[constructor]
            is_sparse = any(getattr(layer, "sparse", False) is True for layer in module.modules())
            options["fused"] = parameters[0].device.type in ("cpu", "cuda") and not is_sparse
        overrides = {"lr": self.lr, "weight_decay": self.weight_decay}
        options |= {name: value for name, value in overrides.items() if value is not None}
        weights = [parameter for parameter in parameters if parameter.ndim > 1]
        biases = [parameter for parameter in parameters if parameter.ndim <= 1]
        groups: list[dict[str, Any]] = [{"params": weights}]
        if constructor is Layerwise:
            groups = make_layer_groups(module, weights, options["lr"])
        groups.append({"params": biases, "weight_decay": 0.0})
        optimizer = constructor([group for group in groups if group["params"]], **options)
        for group in optimizer.param_groups:
            group["initial_lr"] = group["lr"]
        initialize_momentum(optimizer)
        return optimizer

    def compute_lr_factor(self, step: int, step_count: int) -> float:
        """Return the multiplier of the learning rate at the zero-based `step`."""
        schedule = self.schedule if callable(self.schedule) else SCHEDULES[self.schedule]
        return schedule(step / step_count) * min(1.0, (step + 1) / max(self.warmup * step_count, 1))


def initialize_momentum(optimizer: optim.Optimizer) -> None:
    """Give fused SGD a zero momentum buffer for each parameter that has none.

    It would allocate all buffers in its first step: uninitialized if `GradScaler` skips that step,
    and never for a parameter whose first gradient comes later.
    """
    if isinstance(optimizer, optim.SGD):
        for group in optimizer.param_groups:
            for parameter in group["params"] if group["fused"] and group["momentum"] else ():
                if optimizer.state[parameter].get("momentum_buffer") is None:
                    optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
