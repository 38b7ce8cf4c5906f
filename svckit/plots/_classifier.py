"""Plots of a classifier's logits."""

from collections.abc import Iterable

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.ticker import PercentFormatter
from numpy.typing import ArrayLike

from svckit._utils.tables import format_cell, format_percent
from svckit.metrics import ReliabilityCurve, RocCurves, confusion_matrix, reliability_curve
from svckit.metrics._accuracy import LabeledPredictions, read_predictions
from svckit.metrics._arrays import divide_or_nan
from svckit.metrics._inputs import LabeledLogits, Logits, read_logits
from svckit.metrics._intervals import CONFIDENCE, compute_binomial_interval
from svckit.metrics._separation import compute_margins, compute_roc_curves
from svckit.plots._axes import (
    BLUE,
    GROUP_COLORS,
    MAX_NAMED_CLASSES,
    format_count_range,
    set_log_scale,
    set_name_ticks,
    set_percent_ticks,
    split_head_tail,
)
from svckit.plots.canvas import (
    COLORS,
    REFERENCE_STYLE,
    LegendEntry,
    Plot,
    add_legend,
    get_line_style,
    prepare_axes,
    truncate_name,
)
from svckit.validation import ClassesLike, CountsLike, LabelsLike

_MAX_CELLS = 100
_MAX_ANNOTATED_CLASSES = 12


def plot_reliability(
    logits: Logits,
    y: LabelsLike | None = None,
    *,
    n_bins: int = 15,
    adaptive: bool = False,
    classes: ClassesLike | None = None,
    ax: Axes | None = None,
) -> Plot:
    """Plot top-1 accuracy against confidence. Points below the diagonal are overconfident.

    Parameters
    ----------
    logits : array-like of shape (n, K), table or LogitsData
        Logits or probabilities, in any form that `SetPredictor.fit` accepts.
    y : array-like of shape (n,), optional
        The true labels. By default, those of the table or `LogitsData`.
    n_bins : int, default=15
        The number of confidence bins.
    adaptive : bool, default=False
        Use bins with equal numbers of rows instead of equal widths.
    classes : array-like of shape (K,), optional
        The class name of each column.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new pyplot figure.

    Returns
    -------
    Plot
        The data are the fields of `svckit.metrics.ReliabilityCurve`, and ``ece``.
    """
    curve = reliability_curve(logits, y, n_bins=n_bins, adaptive=adaptive, classes=classes)
    return draw_reliability(curve, ax=ax)


def draw_reliability(curve: ReliabilityCurve, ax: Axes | None) -> Plot:
    ax = prepare_axes(ax, "Probability of the top label", "Accuracy")
    confidence, accuracy, row_counts = (values[curve.rows > 0] for values in curve[:3])
    bars = ax.stairs(curve.rows / row_counts.sum(), curve.edges, fill=True, color="#d9d9d9")
    (diagonal,) = ax.plot([0, 1], [0, 1], **REFERENCE_STYLE)
    low, high = compute_binomial_interval(accuracy, row_counts)
    ax.vlines(confidence, low, high, color=BLUE, alpha=0.45, linewidth=1.5)
    (line,) = ax.plot(confidence, accuracy, "o-", color=BLUE, markersize=4.5)
    ax.set(xlim=(0, 1.01), ylim=(0, 1.02))
    label = f"ECE {curve.ece:.3f} ({CONFIDENCE:.0%} intervals)"
    add_legend(ax, [(line, label), (diagonal, "calibrated"), (bars, "fraction of rows")])
    return Plot(ax, {**curve._asdict(), "ece": curve.ece})


def plot_margins(
    logits: Logits,
    y: LabelsLike | None = None,
    train_counts: CountsLike | None = None,
    *,
    bins: ArrayLike = 30,
    classes: ClassesLike | None = None,
    ax: Axes | None = None,
) -> Plot:
    """Plot histograms of `svckit.metrics.class_margins` for the head and the tail.

    These are the most and the least frequent third of the classes in `y`. A negative margin is a
    top-1 error.

    Parameters
    ----------
    logits : array-like of shape (n, K), table or LogitsData
        Logits or probabilities, in any form that `SetPredictor.fit` accepts.
    y : array-like of shape (n,), optional
        The true labels. By default, those of the table or `LogitsData`.
    train_counts : array-like of shape (K,) or mapping, optional
        The training rows of each class. By default those of a `LogitsData`, or else the test rows.
    bins : int or array-like, default=30
        The number of bins, or their edges.
    classes : array-like of shape (K,), optional
        The class name of each column.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new pyplot figure.

    Returns
    -------
    Plot
        The data are ``edges``, and ``shares``: each group's fraction of rows per bin.
    """
    data = read_logits(logits, y, classes, train_counts)
    margins = compute_margins(data)
    histograms, edges = margins.histogram(bins)
    counts, count_name = _get_class_counts(data)
    xlabel = "Margin: true-label logit minus the largest other logit"
    if np.isinf(margins.margins).any():
        xlabel += "\n(the outer bins include infinite margins)"
    ax = prepare_axes(ax, xlabel, "Fraction of rows")
    groups = split_head_tail(counts, histograms.any(axis=1))
    groups.pop("middle", None)
    fractions = {}
    entries: list[LegendEntry] = []
    for name, members in groups.items():
        fractions[name] = histograms[members].sum(axis=0) / histograms[members].sum()
        area = ax.stairs(fractions[name], edges, fill=True, color=GROUP_COLORS[name], alpha=0.3)
        outline = ax.stairs(fractions[name], edges, color=GROUP_COLORS[name], linewidth=1.5)
        accuracy = format_percent((margins.margins[np.isin(data.labels, members)] > 0).mean(), 0)
        label = f"{name} ({format_count_range(counts[members])} {count_name}): {accuracy} correct"
        entries.append(((area, outline), label))
    ax.axvline(0, **REFERENCE_STYLE)
    set_percent_ticks(ax.yaxis)
    add_legend(ax, entries)
    return Plot(ax, {"edges": edges, "shares": fractions})


def plot_confusion_matrix(
    predictions: Logits,
    y: LabelsLike | None = None,
    train_counts: CountsLike | None = None,
    *,
    classes: ClassesLike | None = None,
    ax: Axes | None = None,
) -> Plot:
    """Plot the row-normalized confusion matrix, with the classes in descending order of count.

    Cells left of the diagonal are rare classes predicted as frequent ones. More than 100 classes
    are pooled into 50 groups, whose diagonal includes the errors within a group.

    Parameters
    ----------
    predictions : array-like of shape (n, K) or (n,), table or LogitsData
        Logits, probabilities or predicted labels.
    y : array-like of shape (n,), optional
        The true labels. By default, those of the table or `LogitsData`.
    train_counts : array-like of shape (K,) or mapping, optional
        The training rows of each class. By default those of a `LogitsData`, or else the test rows.
    classes : array-like of shape (K,), optional
        The class name of each column.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new pyplot figure.

    Returns
    -------
    Plot
        The data are the matrix ``shares``, the ``order`` of the classes, and the ``cell`` of each.
    """
    data = read_predictions(predictions, y, classes, train_counts)
    n_classes = len(data.classes)
    order = np.argsort(-_get_class_counts(data)[0], kind="stable")
    cell_count = n_classes if n_classes <= _MAX_CELLS else _MAX_CELLS // 2
    cells = np.argsort(order) * cell_count // n_classes
    matrix = confusion_matrix(cells[data.predicted], cells[data.labels], classes=range(cell_count))
    fractions = divide_or_nan(matrix, matrix.sum(axis=1, keepdims=True))

    suffix = "" if n_classes <= MAX_NAMED_CLASSES else ", most frequent first"
    ax = prepare_axes(ax, f"Predicted class{suffix}", f"True class{suffix}")
    ax.grid(visible=False)
    ax.spines[:].set(visible=True, color="#cccccc")
    extent = (-0.5, n_classes - 0.5, n_classes - 0.5, -0.5)
    # A square-root color scale keeps small off-diagonal values visible.
    image = ax.imshow(
        fractions, cmap="Blues", norm=PowerNorm(0.5, 0, 1), extent=extent, interpolation="nearest"
    )
    unit = "class" if cell_count == n_classes else f"group ({cell_count} pooled groups)"
    ax.figure.colorbar(
        image,
        cax=ax.inset_axes((1.04, 0, 0.04, 1)),
        ticks=[0, 0.01, 0.1, 0.25, 0.5, 1],
        format=PercentFormatter(1, decimals=0),
        label=f"Fraction of the true {unit}",
    ).ax.tick_params(labelsize="small")
    if n_classes <= MAX_NAMED_CLASSES:
        names = [truncate_name(name) for name in data.classes[order]]
        set_name_ticks(ax.xaxis, names, width=36)
        set_name_ticks(ax.yaxis, names)
    if n_classes <= _MAX_ANNOTATED_CLASSES:
        for row, column in np.argwhere(fractions >= 0.005).tolist():
            text = format_percent(fractions[row, column], 0).removesuffix("%")
            color = "white" if fractions[row, column] > 0.35 else "#222222"
            ax.text(column, row, text, ha="center", va="center", size=8, color=color)
    return Plot(ax, {"shares": fractions, "order": order, "cell": cells})


def plot_roc(
    logits: Logits,
    y: LabelsLike | None = None,
    train_counts: CountsLike | None = None,
    *,
    classes: ClassesLike | None = None,
    ax: Axes | None = None,
) -> Plot:
    """Plot one-vs-rest ROC curves, with a logarithmic false-positive axis.

    Up to ten classes have one curve each. More classes are averaged over the head, middle and tail
    thirds.

    Parameters
    ----------
    logits : array-like of shape (n, K), table or LogitsData
        Logits or probabilities, in any form that `SetPredictor.fit` accepts.
    y : array-like of shape (n,), optional
        The true labels. By default, those of the table or `LogitsData`.
    train_counts : array-like of shape (K,) or mapping, optional
        The training rows of each class. By default those of a `LogitsData`, or else the test rows.
    classes : array-like of shape (K,), optional
        The class name of each column.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new pyplot figure.

    Returns
    -------
    Plot
        The data are ``fpr``, ``tpr`` and ``auc`` of every class.
    """
    data = read_logits(logits, y, classes, train_counts)
    curves = compute_roc_curves(data)
    counts, count_name = _get_class_counts(data)
    has_curve = ~np.isnan(curves.auc)
    if not has_curve.any():
        raise ValueError("ROC curves require rows of at least two classes in y.")
    ax = prepare_axes(ax, "False-positive rate", "True-positive rate")
    grid = np.geomspace(min(0.01, max(2 / len(data.labels), 1e-5)), 1, 400)
    groups, is_per_class = split_head_tail(counts, has_curve), has_curve.sum() <= len(COLORS)
    entries: list[LegendEntry] = []
    if is_per_class:
        for rank, index in enumerate(np.concatenate(list(groups.values()))):
            (line,) = ax.plot(grid, _average_tpr(curves, [index], grid), **get_line_style(rank))
            name = truncate_name(data.classes[index])
            entries.append((line, f"{name}: AUC {format_cell(curves.auc[index])}"))
    else:
        for name, members in groups.items():
            (line,) = ax.plot(grid, _average_tpr(curves, members, grid), c=GROUP_COLORS[name], lw=2)
            label = f"{name} ({format_count_range(counts[members])} {count_name})"
            entries.append((line, f"{label}: AUC {format_cell(curves.auc[members].mean())}"))
    ax.plot(grid, grid, **REFERENCE_STYLE)
    ax.annotate("chance", (0.2, 0.2), (6, -6), textcoords="offset points", size="small")
    set_log_scale(ax.xaxis, grid, dense=False)
    ax.set(xlim=(grid[0], 1), ylim=(0, 1.02))
    add_legend(ax, entries, "beside" if is_per_class else "above")
    return Plot(ax, curves._asdict())


def _average_tpr(curves: RocCurves, members: Iterable[int], grid: np.ndarray) -> np.ndarray:
    return np.mean([np.interp(grid, curves.fpr[k], curves.tpr[k]) for k in members], axis=0)


def _get_class_counts(data: LabeledLogits | LabeledPredictions) -> tuple[np.ndarray, str]:
    """Return the counts that order the classes, and their name."""
    if data.train_counts is None:
        return np.bincount(data.labels, minlength=len(data.classes)), "test rows"
    return data.train_counts.astype(np.float64), "training rows"
