"""Plots of `svckit.diagnostics`."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from svckit import diagnostics
from svckit._utils.typing import ArrayLike
from svckit.metrics._inputs import infer_classes
from svckit.plots._axes import format_count
from svckit.plots._classes import plot_per_class
from svckit.plots.canvas import LegendEntry, Plot, add_legend, prepare_axes, truncate_name
from svckit.validation import ClassesLike, CountsLike, LabelsLike, align_counts

_HEAD_COLORS = ("#0072B2", "#56B4E9", "#009E73", "#332288", "#7F8C9A")
_TAIL_COLORS = ("#D55E00", "#E69F00", "#CC79A7", "#882255", "#8C510A")
_HEAD_STYLE: dict[str, Any] = {"marker": "o", "s": 14, "alpha": 0.55, "linewidths": 0}
_TAIL_STYLE: dict[str, Any] = {"marker": "^", "s": 36, "edgecolors": "white", "linewidths": 0.4}


def plot_feature_variance(
    features: ArrayLike,
    y: LabelsLike,
    train_counts: CountsLike,
    *,
    classes: ClassesLike | None = None,
    ax: Axes | None = None,
) -> Plot:
    """Plot `per_class_feature_variance`, with ``ddof=1``, as `plot_per_class` does.

    Parameters
    ----------
    features : array-like of shape (n, d)
        The features of each row.
    y : array-like of shape (n,)
        The true labels, as column indices or class names.
    train_counts : array-like of shape (K,) or mapping
        The number of training rows of each class.
    classes : array-like of shape (K,), optional
        The classes, in result order. By default the label indices, or the sorted names.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new pyplot figure.

    Returns
    -------
    Plot
    """
    names = infer_classes([y], classes, train_counts)
    values = diagnostics.per_class_feature_variance(features, y, ddof=1, classes=names)
    return plot_per_class(values, train_counts, ylabel="Feature variance", classes=names, ax=ax)


def plot_prediction_consistency(
    view_a: ArrayLike,
    view_b: ArrayLike,
    y: LabelsLike,
    train_counts: CountsLike,
    *,
    classes: ClassesLike | None = None,
    ax: Axes | None = None,
) -> Plot:
    """Plot `prediction_consistency`, as `plot_per_class` does.

    Parameters
    ----------
    view_a, view_b : array-like of shape (n, d)
        The embeddings or probabilities of two augmented views of each row.
    y : array-like of shape (n,)
        The true labels, as column indices or class names.
    train_counts : array-like of shape (K,) or mapping
        The number of training rows of each class.
    classes : array-like of shape (K,), optional
        The classes, in result order. By default the label indices, or the sorted names.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new pyplot figure.

    Returns
    -------
    Plot
    """
    names, ylabel = infer_classes([y], classes, train_counts), "Cosine between two views"
    values = diagnostics.prediction_consistency(view_a, view_b, y, classes=names)
    return plot_per_class(values, train_counts, ylabel=ylabel, classes=names, ax=ax)


def plot_feature_compactness(
    features: ArrayLike,
    y: LabelsLike,
    train_counts: CountsLike,
    *,
    classes: ClassesLike | None = None,
    ax: Axes | None = None,
) -> Plot:
    """Plot `feature_compactness`, with ``ddof=1``, as `plot_per_class` does.

    Parameters
    ----------
    features : array-like of shape (n, d)
        The features of each row.
    y : array-like of shape (n,)
        The true labels, as column indices or class names.
    train_counts : array-like of shape (K,) or mapping
        The number of training rows of each class.
    classes : array-like of shape (K,), optional
        The classes, in result order. By default the label indices, or the sorted names.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new pyplot figure.

    Returns
    -------
    Plot
    """
    names, ylabel = infer_classes([y], classes, train_counts), "Radius / distance to nearest class"
    values = diagnostics.feature_compactness(features, y, ddof=1, classes=names)
    return plot_per_class(values, train_counts, ylabel=ylabel, classes=names, ax=ax)


def plot_feature_deviation(
    train_features: ArrayLike,
    train_y: LabelsLike,
    test_features: ArrayLike,
    test_y: LabelsLike,
    train_counts: CountsLike,
    *,
    classes: ClassesLike | None = None,
    ax: Axes | None = None,
    **options: Any,
) -> Plot:
    """Plot `feature_deviation`, as `plot_per_class` does.

    Without ``subsample``, `chance_feature_deviation` is drawn too, and the ``values`` of the data
    are a dict of both. Only the excess over chance is due to the model.

    Parameters
    ----------
    train_features, test_features : array-like of shape (n, d) and (m, d)
        Features from the same layer.
    train_y, test_y : array-like of shape (n,) and (m,)
        Their labels.
    train_counts : array-like of shape (K,) or mapping
        The number of training rows of each class.
    classes : array-like of shape (K,), optional
        The classes, in result order. By default the label indices, or the sorted names.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new pyplot figure.
    **options
        ``subsample``, ``n_repeats`` and ``random_state`` of `feature_deviation`.

    Returns
    -------
    Plot
    """
    names = infer_classes([train_y, test_y], classes, train_counts)
    arrays, ylabel = (train_features, train_y, test_features, test_y), "Train-test mean distance"
    deviation = diagnostics.feature_deviation(*arrays, classes=names, **options)
    if options.get("subsample"):
        return plot_per_class(deviation, train_counts, ylabel=ylabel, classes=names, ax=ax)
    chance = diagnostics.chance_feature_deviation(*arrays, classes=names)
    series = {"measured": deviation, "by chance": chance}
    return plot_per_class(series, train_counts, ylabel=ylabel, classes=names, ax=ax)


def plot_balancedness(
    accuracies: ArrayLike,
    train_counts: CountsLike,
    *,
    sigma: float,
    classes: ClassesLike | None = None,
    ax: Axes | None = None,
) -> Plot:
    """Plot per-class accuracy as `plot_per_class` does; the title and data add `balancedness`.

    Parameters
    ----------
    accuracies : array-like of shape (K,)
        The accuracy of each class.
    train_counts : array-like of shape (K,) or mapping
        The number of training rows of each class.
    sigma : float
        The kernel width of `balancedness`.
    classes : array-like of shape (K,), optional
        The class name of each column.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new pyplot figure.

    Returns
    -------
    Plot
    """
    value = diagnostics.balancedness(accuracies, sigma)
    plot = plot_per_class(accuracies, train_counts, ylabel="Accuracy", classes=classes, ax=ax)
    plot.ax.set_title(f"balancedness {value:.3f} (sigma {sigma:g})", loc="right", fontsize="small")
    return Plot(plot.ax, {**plot.data, "balancedness": value})


def plot_weight_norms(
    weight: object,
    train_counts: CountsLike,
    *,
    classes: ClassesLike | None = None,
    ax: Axes | None = None,
) -> Plot:
    """Plot `classifier_weight_norms`, as `plot_per_class` does.

    Parameters
    ----------
    weight : array-like of shape (K, d), linear layer or scikit-learn linear model
        The weight of the classifier.
    train_counts : array-like of shape (K,) or mapping
        The number of training rows of each class.
    classes : array-like of shape (K,), optional
        The class name of each column.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new pyplot figure.

    Returns
    -------
    Plot
    """
    norms = diagnostics.classifier_weight_norms(weight)
    return plot_per_class(norms, train_counts, ylabel="Weight norm", classes=classes, ax=ax)


def plot_head_tail_embedding(
    features: ArrayLike,
    y: LabelsLike,
    train_counts: CountsLike,
    *,
    classes: ClassesLike | None = None,
    ax: Axes | None = None,
    **options: Any,
) -> Plot:
    """Plot `head_tail_embedding`, with head classes as circles and tail classes as triangles.

    Parameters
    ----------
    features : array-like of shape (n, d)
        The features of each row.
    y : array-like of shape (n,)
        The true labels, as column indices or class names.
    train_counts : array-like of shape (K,) or mapping
        The number of training rows of each class.
    classes : array-like of shape (K,), optional
        The classes, in result order. By default the label indices, or the sorted names.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new pyplot figure.
    **options
        The keyword arguments of `head_tail_embedding`.

    Returns
    -------
    Plot
        The data are the fields of `svckit.diagnostics.Embedding`.
    """
    names = infer_classes([y], classes, train_counts)
    counts = align_counts(train_counts, len(names), names).astype(np.float64)
    embedding = diagnostics.head_tail_embedding(features, y, counts, classes=names, **options)
    method = "t-SNE" if options.get("method") == "tsne" else "Principal component"
    ax = prepare_axes(ax, f"{method} 1", f"{method} 2")
    ax.grid(visible=False)
    ax.set(xticks=[], yticks=[])
    ax.set_aspect("equal", adjustable="datalim")
    entries: list[LegendEntry] = []
    for is_tail, colors, style in (
        (False, _HEAD_COLORS, _HEAD_STYLE),
        (True, _TAIL_COLORS, _TAIL_STYLE),
    ):
        members = np.unique(embedding.labels[embedding.is_tail == is_tail])
        for rank, index in enumerate(members[np.argsort(-counts[members], kind="stable")]):
            first, second = embedding.points[embedding.labels == index].T
            markers = ax.scatter(first, second, color=colors[rank % len(colors)], **style)
            label = f"{truncate_name(names[index])} ({format_count(counts[index])})"
            entries.append((markers, label))
    add_legend(ax, entries, "beside", title="Class (training rows)")
    return Plot(ax, embedding._asdict())
