"""Call any model, and find, read or replace its final linear layer."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from svckit.heads import compute_logits
from svckit.validation import to_numpy

#: One batch of model inputs.
type Inputs = Tensor | Mapping[str, Any] | list[Any] | tuple[Any, ...]


class ClassifierNotFoundError(ValueError):
    """The model's logits do not come from one final linear layer."""


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Disable training mode and gradients, and restore each submodule's mode on exit.

    Parameters
    ----------
    model : nn.Module
    """
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes:
            module.training = mode


def logits_of(model: nn.Module, x: Inputs) -> Tensor:
    """Call a model on one batch, and return its logits.

    Parameters
    ----------
    model : nn.Module
        Returns a tensor, or an object or dict with `logits`, such as a ``ModelOutput``.
    x : Tensor, dict or list
        A dict is passed as keyword arguments if ``forward`` accepts its keys.

    Returns
    -------
    Tensor of shape (n, K)
    """
    output = _call_model(model, x)
    if not isinstance(output, Tensor):
        is_mapping = isinstance(output, Mapping)
        output = output.get("logits", output) if is_mapping else getattr(output, "logits", output)
    if not isinstance(output, Tensor) or output.ndim != 2 or output.shape[1] < 2:
        found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise ValueError(
            f"The model must return logits of shape (rows, classes), with two columns for two "
            f"classes; got {found}. For an encoder without a classifier, use make_model."
        )
    return output


def _call_model(model: nn.Module, x: Inputs) -> Any:
    if isinstance(x, Tensor):
        if x.is_floating_point() and isinstance(model, nn.Module):
            dtype = next(model.parameters(), x).dtype
            if dtype.is_floating_point and torch.float64 in (dtype, x.dtype):
                x = x.to(dtype)
        return model(x)
    if not isinstance(x, Mapping):
        return model(x)
    # Compiled and distributed wrappers hide the signature of the module that they call.
    module = model
    while hasattr(module, "_orig_mod") or isinstance(module, nn.parallel.DistributedDataParallel):
        module = next(module.children())
    names, accepts_any_name = _inspect_forward(type(module).forward)
    if names and x.keys().isdisjoint(names):
        return model(x)
    return model(**(x if accepts_any_name else {name: x[name] for name in names if name in x}))


@lru_cache(64)
def _inspect_forward(forward: Callable) -> tuple[list[str], bool]:
    """Return the parameter names of a ``forward`` method, and whether it takes ``**kwargs``."""
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    names = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return names, any(p.kind == p.VAR_KEYWORD for p in parameters)


def _disable_compilation() -> AbstractContextManager:
    """Return a context that runs compiled modules eagerly; compiled code skips new hooks."""
    if "torch._dynamo" not in sys.modules or torch.compiler.is_compiling():
        return nullcontext()
    return torch.compiler.set_stance("force_eager")


def find_classifier(model: nn.Module, x: Inputs) -> nn.Linear:
    """Return the linear layer that computes the logits: the last one that runs.

    Parameters
    ----------
    model : nn.Module
    x : Tensor, dict or list
        A batch to run the model on.

    Raises
    ------
    ClassifierNotFoundError
        If the last linear layer does not have one output per class, or is one of several heads.
    """
    calls: list[tuple[nn.Linear, torch.Size]] = []

    def record_call(layer: nn.Linear, inputs: tuple[object, ...], output: Tensor) -> None:
        if inputs and isinstance(inputs[0], Tensor):  # a keyword argument cannot be read
            calls.append((layer, output.shape))

    with ExitStack() as hooks, evaluating(model), _disable_compilation():
        for module in model.modules():
            if isinstance(module, nn.Linear):
                hooks.enter_context(module.register_forward_hook(record_call))
        shape = logits_of(model, x).shape
    if not calls or calls[-1][1] != shape:
        raise ClassifierNotFoundError(
            "This needs a model that ends in an nn.Linear layer with one output per class, and "
            f"this {type(model).__name__} does not. Add such a layer."
        )
    classifier = calls[-1][0]
    candidates = {layer for layer, size in calls if size == shape} - set(classifier.modules())
    if any(_is_parallel_head(model, classifier, layer, x) for layer in candidates):
        raise ClassifierNotFoundError(
            f"This {type(model).__name__} combines several heads, and this needs one. For a timm "
            "model, use nn.Sequential(timm.create_model(name, num_classes=0), nn.Linear(...))."
        )
    return classifier


def _is_parallel_head(model: nn.Module, classifier: nn.Linear, layer: nn.Linear, x: Inputs) -> bool:
    """Return whether the output of `layer` reaches the logits without passing `classifier`."""
    with evaluating(model), layer.register_forward_hook(lambda *call: call[2] * torch.nan):
        logits, features = forward_with_features(model, classifier, x)
    return bool(logits.isnan().any() and not features.isnan().any())


def forward_with_features(
    model: nn.Module, classifier: nn.Module, x: Inputs
) -> tuple[Tensor, Tensor]:
    """Return the logits and the input of `classifier`, both differentiable.

    Parameters
    ----------
    model : nn.Module
    classifier : nn.Module
        A submodule of `model`.
    x : Tensor, dict or list

    Returns
    -------
    logits : Tensor of shape (n, K)
    features : Tensor of shape (n, d)
    """
    features: list[Tensor] = []
    hook = classifier.register_forward_pre_hook(lambda layer, inputs: features.append(inputs[0]))
    with hook, _disable_compilation():
        logits = logits_of(model, x)
    return logits, features[-1]


def replace_module(model: nn.Module, old: nn.Module, new: nn.Module) -> nn.Module:
    """Replace every reference to a submodule, in place.

    Parameters
    ----------
    model, old, new : nn.Module

    Returns
    -------
    nn.Module
        `model`, or `new` if `model` is `old`.
    """
    if getattr(model, "_orig_mod", model) is old:
        return new
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if module is old:
            model.set_submodule(name, new)
    return model


class Head(nn.Linear):
    """Base class of the final layers that recipes install; a subclass defines `linear_form`.

    It derives from ``nn.Linear``, so later stages and ``export`` find it as the classifier.

    Parameters
    ----------
    linear : nn.Linear
        The layer that it replaces. The weight is shared and the bias is dropped.
    """

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__(linear.in_features, linear.out_features, bias=False, device="meta")
        self.weight = linear.weight

    def linear_form(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the features, weight and bias of a linear layer with the same logits."""
        return features, self.weight, self.bias

    def logits(self, features: Tensor) -> Tensor:
        """Return the logits; a head that is not linear in any features overrides this."""
        return F.linear(*self.linear_form(features))

    def forward(self, features: Tensor) -> Tensor:
        # The rounding error of bfloat16 logits exceeds the margins that some losses apply.
        with torch.autocast(features.device.type, enabled=False):
            return self.logits(features.to(self.weight.dtype))


class CosineHead(Head):
    """Logits that are `scale` times the cosine between the features and each class's weights.

    Parameters
    ----------
    linear : nn.Linear
    scale : float
    center : Tensor of shape (d,), optional
        Subtracted from the features first; by default the center of `linear`, if it has one.
    """

    scale: Tensor
    center: Tensor | None

    def __init__(self, linear: nn.Linear, scale: float, center: Tensor | None = None) -> None:
        super().__init__(linear)
        self.register_buffer("scale", linear.weight.new_tensor(scale))
        if center is None and isinstance(linear, CosineHead):
            center = linear.center
        self.register_buffer("center", center)

    def linear_form(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        features = features if self.center is None else features - self.center
        return F.normalize(features, dim=-1), self.scale * F.normalize(self.weight, dim=1), None


class EmbeddingHead(Head):
    """A fitted :class:`svckit.heads.EmbeddingClassifier` as a model's last layer.

    It is evaluated on the CPU, and is not differentiable.

    Parameters
    ----------
    linear : nn.Linear
        Its linear approximation, which becomes `weight` and `bias` for code that reads them.
    arrays : mapping of ndarray
        The classifier's `arrays_`.
    """

    log_prior: Tensor

    def __init__(self, linear: nn.Linear, arrays: Mapping[str, np.ndarray]) -> None:
        super().__init__(linear)
        self.bias = linear.bias
        for name, values in arrays.items():
            self.register_buffer(name, torch.tensor(values).contiguous())

    def logits(self, features: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._compute_on_host)(features)
        return self._compute_on_host(features)

    def _compute_on_host(self, features: Tensor) -> Tensor:
        arrays = {name: to_numpy(values) for name, values in self.named_buffers()}
        return torch.from_numpy(compute_logits(features, arrays)).to(features.device)


def linearize_embedding_heads(model: nn.Module) -> nn.Module:
    """Replace each :class:`EmbeddingHead` by its linear approximation, which can be trained.

    Parameters
    ----------
    model : nn.Module
        Modified in place, and returned.
    """
    for head in [module for module in model.modules() if isinstance(module, EmbeddingHead)]:
        linear = nn.Linear(head.in_features, head.out_features, device="meta")
        linear.weight, linear.bias = head.weight, head.bias
        model = replace_module(model, head, linear)
    return model


class AdjustedHead(Head):
    """A classifier followed by an adjustment of its logits.

    Parameters
    ----------
    classifier : nn.Linear
    adjustment : nn.Module
        Called as ``adjustment(logits, features)``.
    """

    def __init__(self, classifier: nn.Linear, adjustment: nn.Module) -> None:
        super().__init__(classifier)
        self.bias, self.classifier, self.adjustment = classifier.bias, classifier, adjustment

    def linear_form(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        features, weight, bias = linear_form(self.classifier, features)
        if (scales := getattr(self.adjustment, "class_scales", None)) is None:
            return features, weight, bias
        return features, scales[:, None] * weight, scales * bias

    def logits(self, features: Tensor) -> Tensor:
        return self.adjustment(self.classifier(features), features)


def linear_form(classifier: nn.Linear, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return features, weight and bias such that logits = features @ weight.T + bias.

    Parameters
    ----------
    classifier : nn.Linear
        Its `linear_form` method is used if it has one.
    features : Tensor of shape (n, d)
    """
    method = getattr(classifier, "linear_form", None)
    features = features.to(classifier.weight.dtype)
    features, weight, bias = (
        method(features) if method else (features, classifier.weight, classifier.bias)
    )
    return features, weight, weight.new_zeros(len(weight)) if bias is None else bias
