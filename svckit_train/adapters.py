"""Low-rank adapters (LoRA) on the weights of any model.

They are ``torch.nn.utils.parametrize`` parametrizations, so they also apply where a model reads
a weight without calling its layer, as ``nn.MultiheadAttention`` and Swin's attention do.

References
----------
E. J. Hu, Y. Shen, P. Wallis, Z. Allen-Zhu, Y. Li, S. Wang, L. Wang and W. Chen. LoRA: Low-Rank
Adaptation of Large Language Models. ICLR 2022.
"""

from collections import Counter
from collections.abc import Collection, Iterator

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

__all__ = [
    "LowRankUpdate",
    "add_adapters",
    "find_adapters",
    "has_trained_weights",
    "merge_adapters",
]

_WEIGHT_NAMES = ("weight", "in_proj_weight")
_INITIAL_STD = 0.1
_MAX_TESTED_MATRICES, _POWER_ITERATIONS = 24, 15


class LowRankUpdate(nn.Module):
    """Add ``strength * scale * up @ down`` to a weight. It starts at zero.

    Parameters
    ----------
    weight : Tensor of shape (outputs, ...)
        `scale` is proportional to its root mean square, so one learning rate suits every layer.
    rank : int

    Attributes
    ----------
    strength : float
        Interpolates between the pretrained weight (0) and the adapted one (1).
    """

    scale: Tensor

    def __init__(self, weight: Tensor, rank: int) -> None:
        super().__init__()
        output_count, input_count = weight.flatten(1).shape
        rank = min(rank, output_count, input_count)
        self.down = nn.Parameter(_INITIAL_STD * torch.randn(rank, input_count).to(weight.device))
        self.up = nn.Parameter(torch.zeros(output_count, rank, device=weight.device))
        root_mean_square = weight.detach().float().square().mean().sqrt()
        self.register_buffer("scale", root_mean_square / (_INITIAL_STD * rank**0.5))
        self.strength = 1.0

    def forward(self, weight: Tensor) -> Tensor:
        update = (self.up * (self.strength * self.scale)) @ self.down
        return weight + update.view(weight.shape).to(weight.dtype)


def has_trained_weights(model: nn.Module) -> bool:
    """Return whether the layers before a model's last one have been trained.

    The spectral norm of an m x n matrix of independent values with standard deviation s is close
    to ``s * (sqrt(m) + sqrt(n))``. Training correlates the values and raises that norm. The model
    counts as trained if a third of its matrices exceed the bound, or if transformers loaded it
    from a checkpoint.

    Parameters
    ----------
    model : nn.Module

    Examples
    --------
    >>> has_trained_weights(nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 10)))
    False
    """
    weights = [weight for _, _, weight in _iterate_weight_matrices(model)][:-1]
    weights = weights[:: len(weights) // _MAX_TESTED_MATRICES + 1]
    trained_count = sum(
        getattr(weight, "_is_hf_initialized", False) or _exceeds_random_norm(weight)
        for weight in weights
    )
    return 3 * trained_count >= max(len(weights), 1)


def _exceeds_random_norm(weight: Tensor) -> bool:
    matrix = weight.detach().flatten(1).float()
    matrix = matrix - matrix.mean()
    vector = matrix[matrix.square().sum(1).argmax()]
    for _ in range(_POWER_ITERATIONS):
        vector = nn.functional.normalize(matrix @ vector @ matrix, dim=0, eps=1e-30)
    # The margin covers the fluctuation of small matrices.
    bound = 1.1 * (len(matrix) ** 0.5 + len(vector) ** 0.5) + 1
    return bool((matrix @ vector).norm() > bound * matrix.square().mean().sqrt())


def add_adapters(
    model: nn.Module, rank: int, exclude: Collection[nn.Module] = ()
) -> list[LowRankUpdate]:
    """Add a :class:`LowRankUpdate` to each linear, attention and convolution weight, in place.

    Parameters
    ----------
    model : nn.Module
    rank : int
    exclude : collection of nn.Module, optional
        Layers that get no adapter. Embeddings and tied weights never get one.

    Returns
    -------
    list of LowRankUpdate

    Examples
    --------
    >>> model = nn.Linear(8, 4)
    >>> len(add_adapters(model, rank=2))
    1
    >>> merge_adapters(model)
    >>> sorted(model.state_dict())
    ['bias', 'weight']
    """
    owner_counts = Counter(p for layer in model.modules() for p in layer.parameters(recurse=False))
    for layer, name, weight in list(_iterate_weight_matrices(model)):
        if layer not in exclude and owner_counts[weight] == 1:
            parametrize.register_parametrization(layer, name, LowRankUpdate(weight, rank))
    return find_adapters(model)


def _iterate_weight_matrices(model: nn.Module) -> Iterator[tuple[nn.Module, str, nn.Parameter]]:
    """Yield the layer, name and value of each linear, attention or convolution weight."""
    for layer in model.modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag | nn.LayerNorm):
            continue
        for name, weight in layer.named_parameters(recurse=False):
            is_initialized = not nn.parameter.is_lazy(weight) and weight.is_floating_point()
            if name in _WEIGHT_NAMES and is_initialized and weight.ndim > 1:
                yield layer, name, weight


def find_frozen_layers(model: nn.Module, head: nn.Module) -> list[nn.Module]:
    """Return the frozen layers of a partly frozen backbone; none if all of it is frozen."""
    weights = [(layer, w) for layer, _, w in _iterate_weight_matrices(model) if layer is not head]
    frozen = [layer for layer, weight in weights if not weight.requires_grad]
    return frozen if len(frozen) < len(weights) else []


def find_adapters(model: nn.Module) -> list[LowRankUpdate]:
    """Return the adapters of a model.

    Parameters
    ----------
    model : nn.Module
    """
    return [module for module in model.modules() if isinstance(module, LowRankUpdate)]


def merge_adapters(model: nn.Module) -> None:
    """Add each adapter to its weight and remove it, so that inference has no extra cost.

    Parameters
    ----------
    model : nn.Module
    """
    for layer in list(filter(parametrize.is_parametrized, model.modules())):
        parametrizations: nn.ModuleDict = layer.parametrizations  # type: ignore[assignment]
        names = [name for name, chain in parametrizations.items() if find_adapters(chain)]
        if names:
            # Deep copies share the generated class, from which the removal deletes a property.
            generated = type(layer)
            layer.__class__ = type(generated.__name__, generated.__bases__, dict(vars(generated)))
        for name in names:
            parametrize.remove_parametrizations(layer, name)
