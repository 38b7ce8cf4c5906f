"""The settings that identify a run, as JSON values that do not depend on internal names."""

import hashlib
import math
import re
from dataclasses import fields
from numbers import Integral, Real

import torch
from torch import nn

from svckit_train._runtime.ranks import get_world_size
from svckit_train.augment import AUGMENTS
from svckit_train.data.batches import is_in_memory, load_batches
from svckit_train.data.datasets import digest_inputs
from svckit_train.training import RunConfig

type Setting = str | int | float | None

_SAMPLE_ROW_COUNT = 64


def describe_run(config: RunConfig, recipe: object, model: nn.Module) -> dict[str, Setting]:
    """Return the settings that must be equal for a run to resume another.

    With `recipe` None, the recipe is not compared.
    """
    augment_names = (name for name, policy in AUGMENTS.items() if policy is config.augment)
    optimization = config.optimization
    settings = {
        "recipe": recipe,
        "processes": get_world_size(),
        "epochs": config.epochs,
        "batch_size": config.batch_size,
        "seed": config.seed,
        "augment": next(augment_names, config.augment),
        "precision": str(config.precision).removeprefix("torch."),
        **{field.name: getattr(optimization, field.name) for field in fields(optimization)},
        "data": digest_rows(config),
        "inputs": digest_inputs(config.data),
        "model": _describe_model(model),
    }
    if recipe is None:
        del settings["recipe"]
    return {name: _to_setting(value) for name, value in settings.items()}


def digest_rows(config: RunConfig) -> str:
    """Return a digest of the training labels and, for in-memory data, of a sample of the inputs."""
    digest, row_count = hashlib.sha256(config.labels.tobytes()), len(config.data)
    if is_in_memory(config.data):
        rows = torch.arange(0, row_count, math.ceil(row_count / _SAMPLE_ROW_COUNT))
        digest.update(
            next(load_batches(config.data, [rows], torch.device("cpu"))).x.float().numpy()
        )
    return f"{row_count} rows ({digest.hexdigest()[:12]})"


def _describe_model(model: nn.Module) -> str:
    tensors = [
        f"{name} {() if nn.parameter.is_lazy(value) else tuple(value.shape)}"
        for name, value in model.state_dict().items()
        if isinstance(value, torch.Tensor)
    ]
    digest = hashlib.sha256("\n".join(tensors).encode()).hexdigest()[:12]
    return f"{len(tensors)} tensors ({digest})"


def _to_setting(value: object) -> Setting:
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(str(value))
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))
