"""The files of a run directory that rebuild its model for inference, and `load_run`.

``model.json`` holds the arguments of `make_model`, the preprocessing, the class metadata, and the
structure of the modules that the recipe added. ``model.safetensors`` holds the tensors, and
``encoder/`` the configuration and tokenizer of a Hugging Face model.
"""

import hashlib
import json
import os
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from svckit.files import atomic_write
from svckit_train import _inference, experts, heads
from svckit_train._runs.directory import (
    DESCRIPTION_FILE,
    ENCODER_DIRECTORY,
    TENSORS_FILE,
    WEIGHTS_FILE,
)
from svckit_train._runtime.devices import choose_device
from svckit_train.data import hub
from svckit_train.data.collation import CollateFunction, get_preprocessing
from svckit_train.data.datasets import DatasetLike, MapDataset
from svckit_train.data.preprocessing import (
    ImagePreprocessing,
    Preprocessing,
    TextPreprocessing,
)
from svckit_train.data.unlabeled import RawRows, read_inference_rows
from svckit_train.models import backbones, builtin, make_model
from svckit_train.recipes import decoupling, geometry

FORMAT_VERSION = 1

# The stored tag of each module type that a recipe can add. A tag never changes.
_MODULE_TYPES: dict[str, type[nn.Module]] = {
    "head.adjusted": heads.AdjustedHead,
    "head.cosine": heads.CosineHead,
    "head.embedding": heads.EmbeddingHead,
    "head.experts": experts.ExpertHead,
    "head.nearest_mean": decoupling.NearestMean,
    "head.unit_weight": geometry.UnitWeightHead,
    "head.wrapped_cauchy": geometry.WrappedCauchyHead,
    "adjustment.alignment": decoupling.GatedAlignment,
    "adjustment.average": decoupling.ClassifierAverage,
    "adjustment.class_scales": decoupling.ClassScales,
    "experts": experts.Experts,
    "experts.router": experts.Router,
    "block.residual": builtin.ResidualBlock,
}
_MODULE_TAGS = {module_type: tag for tag, module_type in _MODULE_TYPES.items()}
_BASE_ATTRIBUTES = {*vars(nn.Module()), "build_arguments", "preprocessing", "_is_hf_initialized"}


@dataclass(eq=False)
class LoadedRun:
    """A trained model with its preprocessing and class metadata, as :func:`load_run` returns it.

    Attributes
    ----------
    model : nn.Module
        In evaluation mode.
    train_counts, logit_prior : ndarray of shape (K,)
    class_names : list of str or None
    preprocessing : ImagePreprocessing, TextPreprocessing or None
        How training converted images or texts; None for other inputs.
    out : Path
        The run directory.
    """

    model: nn.Module = field(repr=False)
    train_counts: np.ndarray = field(repr=False)
    logit_prior: np.ndarray = field(repr=False)
    class_names: list[str] | None = field(repr=False)
    preprocessing: Preprocessing | None = field(repr=False)
    out: Path

    def predict(
        self,
        data: DatasetLike | RawRows,
        batch_size: int = 256,
        collate_fn: CollateFunction | None = None,
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Compute the logits on labeled or unlabeled rows.

        Parameters
        ----------
        data : Dataset, (inputs, labels), sequence, array, DataFrame or Path
            Any data that :func:`train` accepts; a list of texts, images or image paths; an array
            of inputs; or a table with a "text" column.
        batch_size : int, default=256
        collate_fn : callable, optional
            The one that training used, if any.

        Returns
        -------
        logits : ndarray of shape (n, K)
        labels : ndarray of shape (n,) or None
            Column indices, or None if the rows have no labels.
        """
        rows = read_inference_rows(data, self.preprocessing, self.class_names)
        logits, labels = _inference.predict(
            self.model,
            rows.data,
            class_names=self.class_names,
            batch_size=batch_size,
            collate_fn=collate_fn,
        )
        return logits, labels if rows.has_labels else None

    def export(self, data: DatasetLike, path: str | os.PathLike, **options: object) -> Path:
        """Write the logits on `data`, its labels and the class metadata to an ``.npz`` file.

        Parameters
        ----------
        data : Dataset or (inputs, labels)
        path : path-like
        **options
            Keyword arguments of :func:`svckit_train.export`.
        """
        names = ("train_counts", "logit_prior", "class_names")
        arguments: dict[str, Any] = {name: getattr(self, name) for name in names} | options
        return _inference.export(self.model, data, path, **arguments)


def save_model(
    directory: str | os.PathLike,
    model: nn.Module,
    *,
    initial_model: nn.Module,
    data: MapDataset,
    class_names: Sequence[str] | None,
    train_counts: np.ndarray,
    logit_prior: np.ndarray,
) -> None:
    """Write the files that :func:`load_run` reads.

    `initial_model` is the module that was passed to ``train``, and `data` the prepared data set.
    """
    directory = Path(directory)
    model, initial_model = (getattr(m, "_orig_mod", m) for m in (model, initial_model))
    added_modules = _find_added_modules(model)
    tensors = dict(model.state_dict())
    for path, module in added_modules.items():  # includes the non-persistent buffers
        tensors.update(module.named_buffers(path, remove_duplicate=False))
    copies = {
        name: value.detach().to("cpu", copy=True).contiguous()
        for name, value in tensors.items()
        if isinstance(value, Tensor)
    }
    with atomic_write(directory / TENSORS_FILE) as temporary:
        safetensors.torch.save_file(copies, temporary)
    is_new_sequence = model is not initial_model and type(model) is nn.Sequential
    # A text encoder keeps its tokenizer even if training read token ids.
    preprocessing = get_preprocessing(data) or getattr(initial_model, "preprocessing", None)
    description = {
        "version": FORMAT_VERSION,
        "model": _save_base_model(initial_model, directory / ENCODER_DIRECTORY),
        "children": list(model._modules) if is_new_sequence else None,
        "added_modules": {path: _describe_module(m) for path, m in added_modules.items()},
        "preprocessing": _save_preprocessing(preprocessing, directory / ENCODER_DIRECTORY),
        "class_names": None if class_names is None else list(class_names),
        "train_counts": np.asarray(train_counts).tolist(),
        "logit_prior": np.asarray(logit_prior).tolist(),
        "sha256": _hash_file(directory / TENSORS_FILE),
    }
    with atomic_write(directory / DESCRIPTION_FILE) as temporary:
        temporary.write_text(json.dumps(description, indent=1) + "\n", encoding="utf-8")


def load_run(
    directory: str | os.PathLike,
    model: nn.Module | None = None,
    *,
    device: str | torch.device | None = None,
) -> LoadedRun:
    """Load a finished run for inference, without its training script, its data or the network.

    Parameters
    ----------
    directory : path-like
        The `out` directory of :func:`train` or of ``svckit-train``.
    model : nn.Module, optional
        A new instance of the module that was passed to :func:`train`; it is modified in place.
        Required unless that module came from :func:`make_model` or is a transformers model.
    device : str or torch.device, optional
        By default a GPU if there is one.

    Returns
    -------
    LoadedRun

    Examples
    --------
    >>> import tempfile
    >>> from svckit_train import train
    >>> x = torch.randn(60, 4)
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     _ = train(make_model("mlp", 2, (4,)), (x, x[:, 0] > 0), epochs=1, out=directory)
    ...     load_run(directory).predict(x)[0].shape
    (60, 2)
    """
    directory = Path(directory)
    description = _read_description(directory)
    if _hash_file(directory / TENSORS_FILE) != description["sha256"]:
        raise ValueError(f"{directory / TENSORS_FILE} is corrupt. Restore it from a copy.")
    tensors = safetensors.torch.load_file(directory / TENSORS_FILE)
    if model is None:
        with torch.random.fork_rng([]):
            model = _build_base_model(description["model"], directory)
    try:
        model = _restore_model(getattr(model, "_orig_mod", model), description, tensors)
    except (AttributeError, KeyError, RuntimeError) as error:
        raise ValueError(
            f"The tensors in {directory} do not match this {type(model).__name__}. Pass a new "
            f"instance of the module that was trained as `model`. {error}"
        ) from error
    preprocessing = _load_preprocessing(description["preprocessing"], directory / ENCODER_DIRECTORY)
    if preprocessing is not None:
        vars(model)["preprocessing"] = preprocessing
    return LoadedRun(
        model.to(choose_device(device)).eval(),
        np.array(description["train_counts"]),
        np.array(description["logit_prior"]),
        description["class_names"],
        preprocessing,
        directory,
    )


def _read_description(directory: Path) -> dict[str, Any]:
    path = directory / DESCRIPTION_FILE
    if not path.is_file():
        hint = "Pass the `out` directory of a run; if it was interrupted, resume it first."
        if (directory / WEIGHTS_FILE).is_file():
            hint = "Repeat its training call with resume=True (--resume), which writes that file."
        raise FileNotFoundError(f"{directory} has no {DESCRIPTION_FILE}. {hint}")
    try:
        description = json.loads(path.read_bytes())
        version = description["version"]
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is corrupt ({error!r}). Restore it from a copy.") from error
    if version != FORMAT_VERSION:
        raise ValueError(f"{path} has format version {version}. Upgrade svckit.")
    return description


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _save_base_model(model: nn.Module, encoder_directory: Path) -> dict[str, Any] | None:
    """Return the description from which `_build_base_model` rebuilds `model`, if there is one."""
    if isinstance(model, backbones.TextClassifier | backbones.ImageClassifier):
        arguments = model.build_arguments | model.save_configuration(encoder_directory)  # type: ignore[operator]
        return {"source": "encoder", "arguments": arguments | {"name": ENCODER_DIRECTORY}}
    if (arguments := getattr(model, "build_arguments", None)) and _is_json_value(arguments):
        return {"source": "make_model", "arguments": arguments}
    if type(model).__module__.startswith("transformers.models."):
        model.config.save_pretrained(encoder_directory)  # type: ignore[operator, union-attr]
        return {"source": "transformers", "class": type(model).__name__}
    return None


def _build_base_model(description: dict[str, Any] | None, directory: Path) -> nn.Module:
    if description is None:
        raise ValueError(
            f"The run in {directory} trained a module that svckit cannot build. Pass a new "
            "instance of it: load_run(directory, model=MyModule(...))."
        )
    if description["source"] == "transformers":
        model_type = getattr(hub.import_optional("transformers"), description["class"])
        return model_type(hub.load("AutoConfig", directory / ENCODER_DIRECTORY))
    arguments = description["arguments"]
    arguments.pop("checkpoint_path", None)
    if description["source"] == "encoder":
        arguments |= {"name": directory / ENCODER_DIRECTORY, "pretrained": False}
    elif "pretrained" in arguments:
        arguments["pretrained"] = False
    return make_model(**arguments)


def _save_preprocessing(preprocessing: object, encoder_directory: Path) -> dict[str, Any] | None:
    if isinstance(preprocessing, TextPreprocessing):
        preprocessing.tokenizer.save_pretrained(encoder_directory)
        return {"input": "text", "max_length": preprocessing.max_length}
    if isinstance(preprocessing, ImagePreprocessing):
        return {"input": "image", **asdict(preprocessing)}
    return None


def _load_preprocessing(
    description: dict[str, Any] | None, encoder_directory: Path
) -> Preprocessing | None:
    if description is None:
        return None
    options = {name: _to_tuples(value) for name, value in description.items() if name != "input"}
    if description["input"] == "image":
        return ImagePreprocessing(**options)
    return TextPreprocessing(hub.load("AutoTokenizer", encoder_directory), **options)


def _find_added_modules(module: nn.Module, path: str = "") -> dict[str, nn.Module]:
    """Return the outermost heads and expert blocks, by their attribute path."""
    if isinstance(module, heads.Head | experts.Experts):
        return {path: module}
    added_modules: dict[str, nn.Module] = {}
    for name, child in module._modules.items():
        if child is not None:
            added_modules |= _find_added_modules(child, _join_path(path, name))
    return added_modules


def _describe_module(module: nn.Module) -> dict[str, Any]:
    """Return a module's type, settings, tensor names and children as JSON values."""
    attributes = {k: v for k, v in vars(module).items() if k not in _BASE_ATTRIBUTES}
    return {
        "type": _MODULE_TAGS.get(type(module), type(module).__name__),
        "attributes": attributes if _is_json_value(attributes) else None,
        "parameters": {name: value is not None for name, value in module._parameters.items()},
        "buffers": {name: value is not None for name, value in module._buffers.items()},
        "children": {k: _describe_module(v) for k, v in module._modules.items() if v is not None},
    }


def _restore_model(
    model: nn.Module, description: Mapping[str, Any], tensors: dict[str, Tensor]
) -> nn.Module:
    """Insert the modules that the recipe added into `model`, and load every tensor."""
    module_types = {type(module).__name__: type(module) for module in model.modules()}
    module_types |= _MODULE_TYPES
    if description["children"] is not None:
        children = {
            name: model._modules.get(name, nn.Identity()) for name in description["children"]
        }
        model = nn.Sequential(OrderedDict(children))
    existing = _find_added_modules(model)
    for path, entry in description["added_modules"].items():
        if path in existing and _describe_module(existing[path])["type"] not in _MODULE_TYPES:
            continue  # a user's own head, which `model` already has
        module = _build_module(entry, path, tensors, module_types)
        if path:
            model.set_submodule(path, module)
        else:
            model = module
    for path, module in model.named_modules():
        # prototype_blend adds a bias to a classifier that has none.
        if isinstance(module, nn.Linear) and (name := _join_path(path, "bias")) in tensors:
            module.bias = nn.Parameter(tensors[name])
    # Assignment keeps the stored dtypes, and separates weights that a recipe has untied.
    model.load_state_dict(tensors, assign=True)
    return model


def _build_module(
    entry: Mapping[str, Any],
    path: str,
    tensors: Mapping[str, Tensor],
    module_types: Mapping[str, type[nn.Module]],
) -> nn.Module:
    """Invert `_describe_module`. Only svckit's, torch's and the base model's types are built."""
    module_type: Any = module_types.get(entry["type"]) or getattr(nn, entry["type"], object)
    if not issubclass(module_type, nn.Module) or entry["attributes"] is None:
        raise RuntimeError(f"Its module {path!r} of type {entry['type']} cannot be rebuilt.")
    module = module_type.__new__(module_type)
    nn.Module.__init__(module)
    attributes = entry["attributes"]
    vars(module).update({k: _to_tuples(v) for k, v in attributes.items() if k not in vars(module)})
    for name, is_set in entry["parameters"].items():
        parameter = nn.Parameter(tensors[_join_path(path, name)]) if is_set else None
        module._parameters[name] = parameter
    for name, is_set in entry["buffers"].items():
        module._buffers[name] = tensors[_join_path(path, name)] if is_set else None
    for name, child in entry["children"].items():
        module.add_module(name, _build_module(child, _join_path(path, name), tensors, module_types))
    return module


def _join_path(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _is_json_value(value: object) -> bool:
    try:
        json.dumps(value)
    except TypeError:
        return False
    return True


def _to_tuples(value: object) -> Any:
    return tuple(map(_to_tuples, value)) if isinstance(value, list) else value
