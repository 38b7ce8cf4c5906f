"""Diagnostics that need the model, and the input arrays of `svckit.diagnostics`."""

__lazy_modules__ = ["svckit.plots"]

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn import functional as F

from svckit.plots import Plot, canvas
from svckit.validation import ParameterError, check_count
from svckit_train._inference import check_labels, get_device, predict_batches
from svckit_train._runtime.autograd import enable_double_backward
from svckit_train._runtime.devices import seed_generators
from svckit_train.augment import Augment, make_augment
from svckit_train.data import prepare_dataset
from svckit_train.data.batches import Batch, load_batches, load_first_batch
from svckit_train.data.datasets import DatasetLike, labels_of
from svckit_train.heads import evaluating, find_classifier, logits_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = [
    "HessianSpectrum",
    "ModelOutputs",
    "class_hessian_spectrum",
    "model_outputs",
    "plot_hessian_spectrum",
]


class ModelOutputs(NamedTuple):
    """The result of :func:`model_outputs`.

    Attributes
    ----------
    logits : ndarray of shape (n_rows, n_classes)
    features : ndarray of shape (n_rows, n_features)
        The inputs of the final linear layer.
    labels : ndarray of shape (n_rows,)
        Column indices of `logits`.
    weight : ndarray of shape (n_classes, n_features)
        The weight of the final linear layer.
    """

    logits: np.ndarray
    features: np.ndarray
    labels: np.ndarray
    weight: np.ndarray


def model_outputs(
    model: nn.Module,
    data: DatasetLike,
    *,
    augment: str | Augment | None = None,
    seed: int = 0,
    class_names: Sequence[str] | None = None,
    batch_size: int = 256,
) -> ModelOutputs:
    """Run a model in evaluation mode, and return the arrays that `svckit.diagnostics` takes.

    Parameters
    ----------
    model : nn.Module
        Must end in a linear layer.
    data : Dataset or (inputs, labels)
    augment : str or callable, optional
        As in :func:`svckit_train.train`. Two values of `seed` give the two views that
        `prediction_consistency` takes.
    seed : int, default=0
    class_names : sequence of str, optional
        The model's classes, in column order. Labels are then matched to them by name.
    batch_size : int, default=256

    Returns
    -------
    ModelOutputs

    Examples
    --------
    >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
    >>> model_outputs(model, (torch.randn(50, 4), torch.arange(50) % 3)).features.shape
    (50, 8)
    """
    check_count("batch_size", batch_size)
    data, device, view = prepare_dataset(data, model), get_device(model), make_augment(augment)
    classifier = find_classifier(model, load_first_batch(data, device).x)
    options: dict[str, Any] = {"augment": view, "class_names": class_names}
    with seed_generators(device, seed):
        batches: Any = predict_batches(model, data, batch_size, classifier=classifier, **options)
        parts = [[values.cpu() for values in (z, f.float(), y)] for z, y, f in batches]
    logits_, features_, labels = (torch.cat(part).numpy() for part in zip(*parts, strict=True))
    weight = classifier.weight.detach().float().cpu().numpy().copy()
    return ModelOutputs(logits_, features_, labels, weight)


@dataclass(frozen=True, eq=False)
class HessianSpectrum:
    """A quadrature approximation of the eigenvalue distribution of a Hessian.

    Attributes
    ----------
    nodes : ndarray of shape (n_nodes,)
        Approximate eigenvalues.
    weights : ndarray of shape (n_nodes,)
        The fraction of the eigenvalues that each node represents.
    lambda_min, lambda_max : float
        The smallest and the largest node.
    """

    nodes: np.ndarray
    weights: np.ndarray

    @property
    def lambda_max(self) -> float:
        return float(self.nodes.max())

    @property
    def lambda_min(self) -> float:
        return float(self.nodes.min())

    @property
    def ratio(self) -> float:
        """``abs(lambda_min / lambda_max)``: near 0 in a minimum, and large at a saddle."""
        return abs(self.lambda_min / self.lambda_max) if self.lambda_max else float("nan")

    def density(self, eigenvalues: ArrayLike, width: float | None = None) -> np.ndarray:
        """Evaluate a Gaussian kernel density estimate of the spectrum.

        Parameters
        ----------
        eigenvalues : array-like
            The points of evaluation.
        width : float, optional
            The kernel's standard deviation; by default ``sqrt(1e-5 * max(1, range))``.

        Returns
        -------
        ndarray of the shape of `eigenvalues`
        """
        width = width or (1e-5 * max(1.0, self.lambda_max - self.lambda_min)) ** 0.5
        distances = (np.asarray(eigenvalues, dtype=np.float64)[..., None] - self.nodes) / width
        return np.exp(-(distances**2) / 2) @ self.weights / (width * np.sqrt(2 * np.pi))


def class_hessian_spectrum(
    model: nn.Module,
    data: DatasetLike,
    labels: Sequence[int] | None = None,
    *,
    n_steps: int = 100,
    n_probes: int = 1,
    max_rows: int = 1000,
    batch_size: int = 256,
    seed: int = 0,
) -> dict[int, HessianSpectrum]:
    """Estimate the Hessian spectrum of each class's mean cross-entropy, by Lanczos quadrature.

    Strongly negative eigenvalues mean that training left the class at a saddle point. The Hessian
    is taken over all trainable parameters, in evaluation mode, and needs `n_steps` copies of them.

    Parameters
    ----------
    model : nn.Module
    data : Dataset or (inputs, labels)
        Usually the training rows. Each is read once, which fixes any random augmentation.
    labels : sequence of int, optional
        Class indices; by default the most and the least frequent in `data`.
    n_steps : int, default=100
        Lanczos steps, each of which passes over the class's rows.
    n_probes : int, default=1
        The number of random start vectors to average over.
    max_rows : int, default=1000
        Larger classes are subsampled.
    batch_size : int, default=256
    seed : int, default=0

    Returns
    -------
    dict from class index to HessianSpectrum

    References
    ----------
    Rangwani, Aithal, Mishra and Babu (2022). Escaping saddle points for effective generalization
    on class-imbalanced data. NeurIPS.

    Examples
    --------
    >>> data = torch.randn(30, 2), torch.arange(30) // 25
    >>> spectra = class_hessian_spectrum(nn.Linear(2, 2), data)
    >>> list(spectra), spectra[1].lambda_min > -1e-5
    ([0, 1], True)
    """
    sizes = {"n_steps": n_steps, "n_probes": n_probes, "max_rows": max_rows}
    for name, value in (sizes | {"batch_size": batch_size}).items():
        check_count(name, value)
    data, device = prepare_dataset(data, model), get_device(model)
    y = labels_of(data)
    present, counts = np.unique(y, return_counts=True)
    selected = np.ravel(present[[counts.argmax(), counts.argmin()]] if labels is None else labels)
    if absent := [label for label in selected.tolist() if label not in present.tolist()]:
        message = f"labels must be indices of classes that have rows; got {absent[0]!r}."
        raise ParameterError(message, parameter="labels")
    parameters = [p for p in model.parameters() if p.requires_grad]
    if not parameters:
        raise ValueError("The model has no parameter that requires a gradient.")
    spectra = {}
    with evaluating(model), torch.enable_grad(), enable_double_backward(model, device):
        check_labels(selected, logits_of(model, load_first_batch(data, device).x).shape[1])
        for label in dict.fromkeys(map(int, selected)):
            with seed_generators(device, seed):
                rows = torch.from_numpy(np.flatnonzero(y == label))
                rows = rows[torch.randperm(len(rows))[:max_rows]]
                batches = list(load_batches(data, rows.split(batch_size), device))
                product = _make_hessian_product(model, parameters, batches)
                flat = torch.cat([p.detach().flatten() for p in parameters])
                probes = [
                    _run_lanczos(product, torch.randn_like(flat), n_steps) for _ in range(n_probes)
                ]
            nodes, weights = np.concatenate(probes, axis=1)
            spectra[label] = HessianSpectrum(nodes, weights / n_probes)
    return spectra


def _make_hessian_product(
    model: nn.Module, parameters: list[nn.Parameter], batches: list[Batch]
) -> Callable[[Tensor], Tensor]:
    def compute_gradient(value: Tensor, create_graph: bool = False) -> Tensor:
        parts = torch.autograd.grad(
            value, parameters, create_graph=create_graph, materialize_grads=True
        )
        return torch.cat([part.flatten() for part in parts])

    def product(vector: Tensor) -> Tensor:
        total = torch.zeros_like(vector)
        for x, y, _ in batches:
            loss = F.cross_entropy(logits_of(model, x), y, reduction="sum")
            total += compute_gradient(compute_gradient(loss, create_graph=True) @ vector)
        return total / sum(len(batch.y) for batch in batches)

    return product


def _run_lanczos(product: Callable[[Tensor], Tensor], start: Tensor, n_steps: int) -> np.ndarray:
    """Return the nodes and weights of the Gauss quadrature of a symmetric operator's spectrum."""
    basis = start.new_empty(min(n_steps, len(start)), len(start))
    diagonal, off_diagonal, vector = [], [], start / start.norm()
    for step in range(len(basis)):
        basis[step], residual = vector, product(vector)
        diagonal.append(float(residual @ vector))
        if not np.isfinite(diagonal[-1]):
            raise ValueError("The Hessian is NaN or infinite. Check the model and the inputs.")
        for _ in range(2):  # One orthogonalization pass lets rounding errors accumulate.
            residual = residual - (basis[: step + 1] @ residual) @ basis[: step + 1]
        off_diagonal.append(float(residual.norm()))
        if (
            off_diagonal[-1]
            <= 10 * torch.finfo(start.dtype).eps * np.abs(diagonal + off_diagonal).max()
        ):
            break
        vector = residual / off_diagonal[-1]
    nodes, vectors = np.linalg.eigh(np.diag(diagonal) + np.diag(off_diagonal[:-1], -1))
    return np.stack([nodes, vectors[0] ** 2])


def plot_hessian_spectrum(
    spectra: HessianSpectrum | Mapping[Hashable, HessianSpectrum], *, ax: Axes | None = None
) -> Plot:
    """Plot eigenvalue densities on a logarithmic axis.

    Parameters
    ----------
    spectra : HessianSpectrum or mapping from name to HessianSpectrum
        All are smoothed with one kernel, whose width is 1/250 of their joint range.
    ax : matplotlib.axes.Axes, optional
        By default a new figure.

    Returns
    -------
    Plot
        Its data are ``eigenvalues`` and the ``density`` at them, a dict if `spectra` is a mapping.
    """
    series = canvas.to_named_series(spectra)
    nodes = np.concatenate([[0.0], *(spectrum.nodes for spectrum in series.values())])
    width = (np.ptp(nodes) or 1.0) / 250
    grid = np.linspace(nodes.min() - 8 * width, nodes.max() + 8 * width, 1500)
    densities = {name: spectrum.density(grid, width) for name, spectrum in series.items()}
    # The lower axis limit must show the extreme eigenvalues, which have the smallest weights.
    peaks = [s.density([s.lambda_min, s.lambda_max], width).min() for s in series.values()]
    max_density = max(density.max() for density in densities.values())
    min_density = max(min(peaks) / 30, max_density * 1e-14)
    ax = canvas.prepare_axes(ax, "Eigenvalue of the Hessian", "Density")
    ax.axvline(0, **canvas.REFERENCE_STYLE)
    entries = []
    for index, (name, spectrum) in enumerate(series.items()):
        curve = densities[name].clip(min=min_density / 2)
        (line,) = ax.plot(grid, curve, linewidth=1.2, **canvas.get_line_style(index))
        ax.fill_between(
            grid, min_density, curve, color=canvas.get_color(index), alpha=0.12, linewidth=0
        )
        title = f"class {name}" if isinstance(name, int) else canvas.truncate_name(name)
        span = f"{spectrum.lambda_min:.3g} to {spectrum.lambda_max:.3g}"
        entries.append((line, span if name is None else f"{title}: {span}"))
    ax.set(yscale="log", ylim=(min_density, 3 * max_density))
    canvas.add_legend(ax, entries)
    return Plot(ax, {"eigenvalues": grid, "density": densities.get(None, densities)})
