"""Built-in, timm and Hugging Face classifiers by name. Each ends in a linear layer."""

import importlib.util
import os
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from svckit.validation import make_unknown_name_error
from svckit_train.data import hub
from svckit_train.models import backbones
from svckit_train.models.builtin import bag_of_tokens, mlp, resnet32, small_cnn

__all__ = ["bag_of_tokens", "make_model", "mlp", "resnet32", "small_cnn"]

MODELS: dict[str, Callable[..., nn.Module]] = {
    builder.__name__: builder for builder in (mlp, small_cnn, resnet32, bag_of_tokens)
}


def make_model(
    name: str | os.PathLike,
    n_classes: int,
    input_shape: Sequence[int] = (3, 32, 32),
    **options: Any,
) -> nn.Module:
    """Build a classifier by name.

    Parameters
    ----------
    name : str or path-like
        "mlp", "small_cnn", "resnet32", "bag_of_tokens", a timm model's name, or a Hugging Face
        repository or directory. Image models take values in [0, 1] and normalize them. A Hugging
        Face model is loaded with its weights and preprocessing, and never runs remote code.
    n_classes : int
    input_shape : sequence of int, default=(3, 32, 32)
        The shape of one row: (C, H, W) for images. Hugging Face models ignore it.
    **options
        For a built-in model, the parameters of its function. For timm, the arguments of
        ``timm.create_model``, such as ``pretrained=True``. For Hugging Face text models,
        `max_length`, `pooling` ("mean", "first" or "last") and `normalize`. For timm and Hugging
        Face image models, `image_size`: the side to which the model resizes its inputs.

    Returns
    -------
    nn.Module

    Examples
    --------
    >>> import torch
    >>> make_model("resnet32", 100)(torch.rand(2, 3, 32, 32)).shape
    torch.Size([2, 100])
    """
    name = os.fspath(name)
    if name.startswith("timm/"):  # timm's own repositories on the hub
        name, options = name.removeprefix("timm/"), {"pretrained": True} | options
    if name in MODELS:
        model = MODELS[name](n_classes, input_shape, **options)
    elif backbones.is_hugging_face_name(name):
        model = backbones.build_hugging_face_model(name, n_classes, **options)
    else:
        _check_timm_name(name)
        model = backbones.build_timm_model(name, n_classes, input_shape, **options)
    # load_run rebuilds the model from these arguments.
    model.build_arguments = {  # type: ignore[assignment]
        "name": name,
        "n_classes": int(n_classes),
        "input_shape": [int(length) for length in input_shape],
        **options,
    }
    return model


def _check_timm_name(name: str) -> None:
    if importlib.util.find_spec("timm") is None:
        error = make_unknown_name_error("model", name, MODELS)
        raise ValueError(f"{error} timm's models need svckit's `pretrained` extra.")
    timm = hub.import_optional("timm")
    if ":" not in name and not timm.is_model(name):  # "hf-hub:..." names a repository
        raise make_unknown_name_error("model", name, [*MODELS, *timm.list_models()])
