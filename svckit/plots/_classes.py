"""Plots of one value per class, against the class counts."""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.lines import Line2D

from svckit._utils.arrays import to_numpy
from svckit._utils.typing import ArrayLike
from svckit.metrics import count_summary, shot_groups
from svckit.metrics._arrays import compute_class_means
from svckit.metrics._counts import SHOT_GROUPS, are_frequencies, is_balanced, read_counts
from svckit.metrics._inputs import infer_classes
from svckit.plots._axes import (
    GROUP_COLORS,
    MAX_NAMED_CLASSES,
    fits_width,
    format_count,
    format_count_range,
    set_log_scale,
    set_name_ticks,
)
from svckit.plots.canvas import (
    LegendEntry,
    Plot,
    add_legend,
    get_color,
    get_line_style,
    prepare_axes,
    to_named_series,
    truncate_name,
)
from svckit.validation import ClassesLike, CountsLike, align_counts

_TREND_BIN_COUNT = 12
_MIN_CLASSES_PER_BIN = 5
_TICK_WIDTH = 84  # characters


def plot_per_class(
    values: ArrayLike | Mapping[str, ArrayLike],
    train_counts: CountsLike,
    *,
    ylabel: str = "Value",
    classes: ClassesLike | None = None,
    ax: Axes | None = None,
) -> Plot:
    """Plot any per-class value against the training count of the class.

    Up to 25 classes are named on the x axis. More classes are a scatter plot on a logarithmic
    axis, with a line through the binned means; balanced classes are sorted by value instead.

    Parameters
    ----------
    values : array-like of shape (K,), or a dict of them by name
        NaN and infinite values are omitted.
    train_counts : array-like of shape (K,) or mapping
        The number of training rows of each class.
    ylabel : str, default="Value"
        The label of the y axis.
    classes : array-like of shape (K,), optional
        The class name of each column.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new pyplot figure.

    Returns
    -------
    Plot
        The data are ``counts`` and ``values`` (a dict if one was given).
    """
    series = {
        name: to_numpy(array).astype(np.float64) for name, array in to_named_series(values).items()
    }
    counts, names = _read_named_counts(train_counts, classes)
    ax = prepare_axes(ax, "", ylabel)
    add_legend(ax, draw_per_class(ax, series, counts, names))
    return Plot(ax, {"counts": counts, "values": series.get(None, series)})


def plot_class_frequencies(
    counts: CountsLike, *, classes: ClassesLike | None = None, ax: Axes | None = None
) -> Plot:
    """Plot the class counts in descending order, colored by shot group.

    Parameters
    ----------
    counts : array-like of shape (K,) or mapping
        The number of rows of each class.
    classes : array-like of shape (K,), optional
        The class name of each column.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new pyplot figure.

    Returns
    -------
    Plot
        The data are the sorted ``counts`` and the ``order`` of the classes.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> plot = plot_class_frequencies({"lynx": 4, "cat": 900}, ax=Figure().subplots())
    >>> plot.data["counts"]
    array([900.,   4.])
    """
    values, names = _read_named_counts(counts, classes)
    summary, order = count_summary(values), np.argsort(-values, kind="stable")
    ranked, n_classes = values[order], len(values)
    is_named, is_relative = n_classes <= MAX_NAMED_CLASSES, are_frequencies(values)
    xlabel = "Class" if is_named else "Classes, most frequent first"
    ax = prepare_axes(ax, xlabel, "Fraction of rows" if is_relative else "Rows")
    groups = np.full(n_classes, "many") if is_relative else shot_groups(ranked)
    entries: list[LegendEntry] = []
    for group, color in zip(SHOT_GROUPS, GROUP_COLORS.values(), strict=True):
        ranks = np.flatnonzero(groups == group)
        if not len(ranks):
            continue
        artist = (
            ax.bar(ranks, ranked[ranks], color=color, width=0.75)
            if is_named
            else ax.stairs(ranked[ranks], [*ranks, ranks[-1] + 1], fill=True, color=color, lw=1)
        )
        entries.append((artist, None if is_relative else f"{group}-shot: {len(ranks):,}"))
    if is_named:
        set_name_ticks(ax.xaxis, [truncate_name(names[index]) for index in order])
    else:
        ax.set_xlim(-0.015 * n_classes, n_classes)
        ax.xaxis.set_major_formatter("{x:,.0f}")
    set_log_scale(ax.yaxis, ranked[ranked > 0])
    if ax.get_yscale() == "log":
        ax.set_ylim(ranked[ranked > 0][-1] / 2, 2 * ranked[0])
    else:
        ax.set_ylim(top=1.15 * ranked[0])
    note = f"imbalance factor {summary.imbalance_factor:,.0f}, Gini {summary.gini:.2f}"
    if summary.n_empty_classes:
        note += f"\n{summary.n_empty_classes:,} of {n_classes:,} classes have no row"
    ax.text(0.99, 0.99, note, transform=ax.transAxes, ha="right", va="top", fontsize="small")
    add_legend(ax, entries)
    return Plot(ax, {"counts": ranked, "order": order})


def draw_per_class(
    ax: Axes,
    series: Mapping[Hashable, np.ndarray],
    counts: np.ndarray,
    classes: Sequence[object],
    count_name: str = "training rows",
) -> list[LegendEntry]:
    """Draw each series of per-class values, and return the legend entries."""
    for values in series.values():
        if values.shape != counts.shape:
            raise ValueError(
                f"There are counts for {len(counts)} classes, but values of shape {values.shape}. "
                "If the last classes have no row, compute the values with classes=range(K)."
            )
    if len(counts) <= MAX_NAMED_CLASSES:
        ax.set_xlabel(f"Class ({count_name})")
        return _draw_named_classes(ax, series, counts, classes)
    if is_balanced(counts):
        ax.set_xlabel(f"Classes, lowest first (each has {format_count_range(counts)} {count_name})")
        return [
            (ax.plot(np.sort(values[np.isfinite(values)]), lw=2, **get_line_style(index))[0], name)
            for index, (name, values) in enumerate(series.items())
        ]
    ax.set_xlabel(f"{count_name.capitalize()} of the class")
    set_log_scale(ax.xaxis, counts)
    return _draw_scatter(ax, series, counts)


def _read_named_counts(counts: CountsLike, classes: ClassesLike | None) -> tuple[np.ndarray, list]:
    if classes is None:
        return read_counts(counts)
    names = infer_classes([], classes)
    return align_counts(counts, len(names), names).astype(np.float64), names.tolist()


def _draw_named_classes(
    ax: Axes, series: Mapping[Hashable, np.ndarray], counts: np.ndarray, classes: Sequence[object]
) -> list[LegendEntry]:
    order = np.argsort(counts, kind="stable")
    ticks = [f"{truncate_name(classes[index])}\n({format_count(counts[index])})" for index in order]
    if not fits_width(ticks, _TICK_WIDTH):
        ticks = [tick.replace("\n", " ") for tick in ticks]
    set_name_ticks(ax.xaxis, ticks, _TICK_WIDTH)
    ax.set_xlim(-0.6, len(counts) - 0.4)
    ax.grid(axis="x", color="#888888", alpha=0.12, linewidth=0.8)
    entries: list[LegendEntry] = []
    for index, (name, values) in enumerate(series.items()):
        offset = (index - (len(series) - 1) / 2) * min(0.18, 0.6 / len(series))
        x, marker = np.arange(len(counts)) + offset, "osD^v"[index % 5]
        (markers,) = ax.plot(x, values[order], marker, color=get_color(index), ms=6.5, zorder=3)
        entries.append((markers, name))
    return entries


def _draw_scatter(
    ax: Axes, series: Mapping[Hashable, np.ndarray], counts: np.ndarray
) -> list[LegendEntry]:
    entries: list[LegendEntry] = []
    for index, (name, values) in enumerate(series.items()):
        is_finite = np.isfinite(values)
        if not is_finite.any():
            continue
        x, y, color = counts[is_finite], values[is_finite], get_color(index)
        bins = _assign_count_bins(x)
        # Markers shrink and fade with density, so that a single head class remains visible.
        density = np.maximum(1, np.bincount(bins)[bins] * len(series) / 15)
        size, opacity = np.maximum(6, 20 / density**0.3), np.maximum(0.1, 0.55 / density**0.35)
        ax.scatter(x, y, size, to_rgba_array(color, opacity), lw=0, rasterized=len(x) > 1000)
        trend = [
            compute_class_means(coordinate, bins, _TREND_BIN_COUNT + 1)[np.unique(bins)]
            for coordinate in (x, y)
        ]
        ax.plot(*trend, color="white", linewidth=4, zorder=3)
        (line,) = ax.plot(*trend, marker="o", ms=4, lw=2, zorder=4, **get_line_style(index))
        if name is None:
            marker = Line2D([], [], color=color, marker="o", markersize=4, alpha=0.4, linestyle="")
            entries += [(marker, "one class"), (line, "mean at similar counts")]
        else:
            entries.append((line, name))
    return entries


def _assign_count_bins(counts: np.ndarray) -> np.ndarray:
    """Bin the log counts, merging each small bin into the next lower one. Bin 0 is for zeros."""
    if not counts.any():
        return np.zeros(len(counts), dtype=np.int64)
    edges = np.geomspace(counts[counts > 0].min(), counts.max(), _TREND_BIN_COUNT + 1)[:-1]
    bins = np.searchsorted(edges, counts, side="right")
    for index in range(_TREND_BIN_COUNT, 1, -1):
        if (bins == index).sum() < _MIN_CLASSES_PER_BIN:
            bins[bins == index] = index - 1
    return bins
