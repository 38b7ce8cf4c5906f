"""Train classifiers on long-tailed data, and export the logits that svckit calibrates."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

# Lazy imports keep `svckit-train --help` from loading torch.
__lazy_modules__ = [
    "svckit_train._api",
    "svckit_train._inference",
    "svckit_train._saved_model",
    "svckit_train.data",
    "svckit_train.experts",
    "svckit_train.losses",
    "svckit_train.models",
    "svckit_train.recipes",
    "svckit_train.samplers",
    "svckit_train.stages",
]
__all__ = [
    "ArrayDataset",
    "LoadedRun",
    "Recipe",
    "Run",
    "Stage",
    "TextDataset",
    "expert_logits",
    "export",
    "load_dataset",
    "load_features",
    "load_run",
    "loss_names",
    "make_loss",
    "make_model",
    "make_recipe",
    "make_sampler",
    "recipe_names",
    "split_dataset",
    "train",
]


def _find_missing_packages() -> list[str]:
    packages = {"torch": "PyTorch", "PIL": "Pillow"}
    return [package for module, package in packages.items() if find_spec(module) is None]


def require_extra() -> None:
    """Raise an ImportError with the install command if the `train` extra is missing."""
    if missing := _find_missing_packages():
        raise ImportError(
            f"Training needs {missing[0]}, which comes with svckit's `train` extra. "
            'In a clone of svckit, run: pip install ".[train]"'
        )


if TYPE_CHECKING or not _find_missing_packages():
    from svckit_train._api import Run, train
    from svckit_train._inference import export, load_features
    from svckit_train._saved_model import LoadedRun, load_run
    from svckit_train.data import ArrayDataset, TextDataset, load_dataset, split_dataset
    from svckit_train.experts import expert_logits
    from svckit_train.losses import loss_names, make_loss
    from svckit_train.models import make_model
    from svckit_train.recipes import Recipe, make_recipe, recipe_names
    from svckit_train.samplers import make_sampler
    from svckit_train.stages import Stage
else:

    def __getattr__(name: str) -> object:
        if name in __all__:
            require_extra()
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
