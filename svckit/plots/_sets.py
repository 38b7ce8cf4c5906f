"""Plots of prediction sets."""

__lazy_modules__ = ["scipy.stats", "svckit.calibration"]

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np
from matplotlib.axes import Axes
from scipy.stats import betabinom

from svckit._utils.arrays import to_numpy
from svckit._utils.typing import ArrayLike
from svckit.calibration import conformal_quantile
from svckit.evaluation import Report
from svckit.metrics import set_sizes
from svckit.metrics._intervals import CONFIDENCE
from svckit.metrics._set_inputs import SetsLike
from svckit.plots._axes import (
    BLUE,
    MAX_NAMED_CLASSES,
    set_log_scale,
    set_name_ticks,
    set_percent_ticks,
)
from svckit.plots._classes import draw_per_class
from svckit.plots.canvas import (
    REFERENCE_STYLE,
    LegendEntry,
    Plot,
    add_legend,
    get_color,
    get_line_style,
    prepare_axes,
    to_named_series,
)
from svckit.validation import check_rate

#: A `CoverageSizeCurve`, or a pair of sizes and macro coverages.
type Curve = Sequence

_COVERAGE_LABELS = {True: "Macro coverage", False: "Marginal coverage", "joint": "Joint coverage"}
_MAX_SINGLE_SIZE_BARS = 20


def plot_class_coverage(
    reports: Report | Mapping[str, Report], *, alpha: float | None = None, ax: Axes | None = None
) -> Plot:
    """Plot the coverage of each class against its training count, as `plot_per_class` does.

    Parameters
    ----------
    reports : Report, or a dict of them by name
        Results of `svckit.evaluate`. Without training counts, the test rows order the classes.
    alpha : float, optional
        Draw the target ``1 - alpha``. By default the targets of the reports, which may differ by
        class.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new pyplot figure.

    Returns
    -------
    Plot
        The data are ``counts`` and ``values`` (a dict if one was given).

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from svckit import evaluate
    >>> report = evaluate([[0], [0], [0, 2]], [0, 1, 2], train_counts=[900, 4, 50])
    >>> plot_class_coverage(report, ax=Figure().subplots()).data["values"]
    array([1., 0., 1.])
    """
    plot, entries = _draw_reports(reports, "class_coverage", "Coverage", ax)
    series, counts = to_named_series(reports).values(), plot.data["counts"]
    alphas = {report.alpha for report in series} if alpha is None else {alpha}
    by_class = [report.class_alpha for report in series if report.class_alpha is not None]
    if alpha is None and by_class and len(counts) <= MAX_NAMED_CLASSES:
        x, targets = np.arange(len(counts)), 1 - by_class[0][np.argsort(counts, kind="stable")]
        lines = plot.ax.hlines(targets, x - 0.4, x + 0.4, **REFERENCE_STYLE)
        entries.append((lines, "target of the class"))
        alphas = set()
    elif alpha is None and by_class:
        alphas = set(by_class[0].tolist())
    for value in sorted(value for value in alphas if value is not None):
        target = 1 - check_rate("alpha", value)
        entries.append((plot.ax.axhline(target, **REFERENCE_STYLE), f"target {target:.10g}"))
    plot.ax.set_ylim(-0.03, 1.03)
    add_legend(plot.ax, entries)
    return plot


def plot_class_size(reports: Report | Mapping[str, Report], *, ax: Axes | None = None) -> Plot:
    """Plot the mean set size of each class against its training count, as `plot_per_class` does.

    Parameters
    ----------
    reports : Report, or a dict of them by name
        Results of `svckit.evaluate`.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new pyplot figure.

    Returns
    -------
    Plot
        The data are ``counts`` and ``values`` (a dict if one was given).
    """
    plot, entries = _draw_reports(reports, "class_size", "Mean set size", ax)
    sizes = np.concatenate([report.class_size for report in to_named_series(reports).values()])
    if np.nanmax(sizes) > 30 * max(1, np.nanpercentile(sizes, 10)):
        set_log_scale(plot.ax.yaxis, sizes)
    if plot.ax.get_yscale() != "log":
        plot.ax.set_ylim(0, 1.1 * max(1, np.nanmax(sizes)))
    add_legend(plot.ax, entries)
    return plot


def plot_coverage_size(
    curves: Curve | Mapping[str, Curve], *, min_coverage: float = 0.5, ax: Axes | None = None
) -> Plot:
    """Plot mean set size against coverage, for several methods or models. Lower is better.

    Parameters
    ----------
    curves : CoverageSizeCurve, or a dict of them by name
        Results of `svckit.metrics.coverage_size_curve`, or pairs of sizes and macro coverages.
    min_coverage : float, default=0.5
        Points of lower coverage are omitted. So is coverage 1, on a curve of over 20 points.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new pyplot figure.

    Returns
    -------
    Plot
        The data are ``curves``: the sizes and coverages drawn (a dict if one was given).
    """
    series = to_named_series(curves)
    averagings = {getattr(curve, "macro", True) for curve in series.values()}
    if len(averagings) > 1:
        raise ValueError(f"The curves have different values of macro: {averagings}. Plot one kind.")
    points = {}
    for name, curve in series.items():
        sizes, coverages = _check_vector_pair(curve[0], curve[1], "sizes and coverages")
        order = np.lexsort((sizes, coverages))
        order = order[coverages[order] >= min_coverage]
        if (coverages[order] < 1).sum() > 20:
            order = order[coverages[order] < 1]  # the size at coverage 1 would dominate the scale
        points[name] = sizes[order], coverages[order]
    all_sizes = np.concatenate([sizes for sizes, _ in points.values()])
    if not all_sizes.size:
        raise ValueError(f"No curve reaches a coverage of {min_coverage}. Lower min_coverage.")
    ax = prepare_axes(ax, _COVERAGE_LABELS[averagings.pop()], "Mean set size")
    entries: list[LegendEntry] = []
    for index, (name, (sizes, coverages)) in enumerate(points.items()):
        marker = "o" if len(sizes) <= 12 else ""
        (line,) = ax.plot(coverages, sizes, marker=marker, ms=4, lw=1.8, **get_line_style(index))
        entries.append((line, name))
    set_log_scale(ax.yaxis, all_sizes)
    add_legend(ax, entries, "upper left" if len(entries) <= 6 else "beside")
    return Plot(ax, {"curves": points.get(None, points)})


def plot_set_sizes(
    sets: Report | SetsLike | Mapping[str, Report | SetsLike], *, ax: Axes | None = None
) -> Plot:
    """Plot a histogram of set sizes: one bar per size, or per range if they span more than 20.

    Parameters
    ----------
    sets : Report or prediction sets, or a dict of either by name
        The sets, in any form that `svckit.evaluate` accepts, or its result.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new pyplot figure.

    Returns
    -------
    Plot
        The data are ``edges`` (the smallest size of each bar, then the largest size plus 1) and
        ``shares`` (the fraction of sets in each bar).
    """
    size_counts = {
        name: value.size_counts if isinstance(value, Report) else np.bincount(set_sizes(value))
        for name, value in to_named_series(sets).items()
    }
    all_sizes = np.concatenate([np.flatnonzero(counts) for counts in size_counts.values()])
    edges = _make_size_edges(int(all_sizes.min()), int(all_sizes.max()))
    ax = prepare_axes(ax, "Set size", "Fraction of sets")
    fractions, width = {}, 0.8 / len(size_counts)
    entries: list[LegendEntry] = []
    for index, (name, counts) in enumerate(size_counts.items()):
        sizes, weights = np.arange(len(counts)), counts / counts.sum()
        fractions[name] = np.histogram(sizes, edges, weights=weights)[0]
        x = np.arange(len(edges) - 1) + (index - (len(size_counts) - 1) / 2) * width
        bars = ax.bar(x, fractions[name], width, color=get_color(index))
        mean = f"mean {sizes @ weights:,.1f}"
        entries.append((bars, mean if name is None else f"{name} ({mean})"))
    ticks = [f"{a:,}" if b == a + 1 else f"{a:,}-{b - 1:,}" for a, b in pairwise(edges)]
    set_name_ticks(ax.xaxis, ticks)
    set_percent_ticks(ax.yaxis)
    add_legend(ax, entries)
    return Plot(ax, {"edges": edges, "shares": fractions.get(None, fractions)})


def plot_coverage_by_alpha(
    alphas: ArrayLike,
    coverages: ArrayLike | Mapping[str, ArrayLike],
    *,
    n_calibration: int,
    n_test: int,
    ax: Axes | None = None,
) -> Plot:
    """Plot measured coverage against alpha, with the 95% band of a valid predictor.

    The band is the beta-binomial distribution of marginal split-conformal sets without ties, so it
    includes the noise of both calibration and test rows. Coverage that stays below it indicates a
    distribution shift.

    Parameters
    ----------
    alphas : array-like of shape (m,)
        The target error rates.
    coverages : array-like of shape (m,), or a dict of them by name
        The test coverage at each alpha.
    n_calibration, n_test : int
        The numbers of calibration and test rows.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new pyplot figure.

    Returns
    -------
    Plot
        The data are ``alphas`` (sorted), ``coverages``, and the band's ``low`` and ``high``.
    """
    if n_calibration < 1 or n_test < 1:
        raise ValueError(
            f"n_calibration and n_test must be positive; got {n_calibration} and {n_test}."
        )
    order = np.argsort(to_numpy(alphas))
    series = {
        name: _check_vector_pair(alphas, to_numpy(values), "alphas and coverages")[1][order]
        for name, values in to_named_series(coverages).items()
    }
    x = np.array([check_rate("alpha", float(alpha)) for alpha in to_numpy(alphas)[order]])
    low, high = np.transpose([_compute_band(alpha, n_calibration, n_test) for alpha in x])
    ax = prepare_axes(ax, "Target error rate (alpha)", "Coverage")
    band = ax.fill_between(x, low, high, color=BLUE, alpha=0.16, linewidth=0)
    (target,) = ax.plot(x, 1 - x, **REFERENCE_STYLE)
    entries: list[LegendEntry] = [
        (ax.plot(x, values, marker="o", ms=3, **get_line_style(index))[0], name or "measured")
        for index, (name, values) in enumerate(series.items())
    ]
    add_legend(ax, [*entries, (target, "1 - alpha"), (band, f"expected ({CONFIDENCE:.0%})")])
    return Plot(ax, {"alphas": x, "coverages": series.get(None, series), "low": low, "high": high})


def _check_vector_pair(
    first: ArrayLike, second: ArrayLike, names: str
) -> tuple[np.ndarray, np.ndarray]:
    x, y = to_numpy(first).astype(np.float64), to_numpy(second).astype(np.float64)
    if x.ndim != 1 or x.shape != y.shape or not x.size:
        raise ValueError(
            f"{names} must be non-empty vectors of equal length; got {x.shape} and {y.shape}."
        )
    return x, y


def _draw_reports(
    reports: Report | Mapping[str, Report], attribute: str, ylabel: str, ax: Axes | None
) -> tuple[Plot, list[LegendEntry]]:
    by_name = to_named_series(reports)
    if not all(isinstance(report, Report) for report in by_name.values()):
        raise TypeError("reports must be a Report, as evaluate returns, or a dict of them.")
    first = next(iter(by_name.values()))
    if any(report.classes != first.classes for report in by_name.values()):
        raise ValueError("The reports have different classes. Evaluate all with the same classes=.")
    counts, count_name = first.class_rows, "test rows"
    for report in reversed(by_name.values()):
        if report.train_counts is not None:
            counts, count_name = report.train_counts, "training rows"
    series = {name: getattr(report, attribute) for name, report in by_name.items()}
    ax = prepare_axes(ax, "", ylabel)
    entries = draw_per_class(ax, series, counts, first.classes, count_name)
    return Plot(ax, {"counts": counts, "values": series.get(None, series)}), entries


def _make_size_edges(smallest: int, largest: int) -> np.ndarray:
    if largest <= _MAX_SINGLE_SIZE_BARS:
        return np.arange(max(largest, 4) + 2)
    if largest - smallest <= _MAX_SINGLE_SIZE_BARS:
        return np.arange(smallest, largest + 2)
    if largest < 8 * smallest:  # powers of two would give fewer than four bars
        return np.unique(np.linspace(smallest, largest + 1, 13).astype(np.int64))
    edges = np.array([0, 1, *(2 ** np.arange(int(largest).bit_length()) + 1)])
    edges = edges[np.searchsorted(edges, smallest, side="right") - 1 :]
    return np.append(edges[edges <= largest], largest + 1)


def _compute_band(alpha: float, n_calibration: int, n_test: int) -> np.ndarray:
    rank = conformal_quantile(np.arange(1.0, n_calibration + 1), alpha)
    if rank > n_calibration:
        return np.ones(2)
    cdf = betabinom.pmf(np.arange(n_test + 1), n_test, rank, n_calibration + 1 - rank).cumsum()
    return np.searchsorted(cdf, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2]) / n_test
