"""Plots of the decisions after a set: cut-offs, abstention, hierarchies, new classes and drift."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, NullLocator

from svckit._utils.tables import format_percent
from svckit.evaluation import Report
from svckit.metrics import ThresholdCurve
from svckit.plots._axes import BLUE, GREEN, ORANGE, set_percent_ticks
from svckit.plots.canvas import REFERENCE_STYLE, LegendEntry, Plot, add_legend, prepare_axes

# The probability axis is limited to this distance from 0 and 1, unless the cut-off is beyond it.
_MIN_PROBABILITY = 1e-4
# The precision of fewer answers is mostly noise.
_MIN_ANSWER_RATE = 0.01


class Monitor(Protocol):
    """The attributes of `svckit.monitoring.DriftMonitor` that `plot_drift` reads."""

    history_: np.ndarray
    alarm_row_: int | None


def plot_cutoffs(
    curve: ThresholdCurve, cutoff: float | None = None, *, ax: Axes | None = None
) -> Plot:
    """Plot recall, precision and alert rate against the probability cut-off of one class.

    Parameters
    ----------
    curve : ThresholdCurve
        ``threshold_curve(probabilities, y == positive_class)``.
    cutoff : float, optional
        A cut-off to mark, such as an entry of ``SetPredictor.probability_cutoffs_``.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new pyplot figure.

    Returns
    -------
    Plot
        The data are the fields of `curve`.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from svckit.metrics import threshold_curve
    >>> curve = threshold_curve([0.9, 0.8, 0.3, 0.1], [1, 0, 1, 0])
    >>> plot_cutoffs(curve, 0.25, ax=Figure().subplots()).data["recall"]
    array([0.5, 0.5, 1. , 1. ])
    """
    probabilities = curve.thresholds
    if probabilities[0] > 1 or probabilities[-1] < 0:
        raise ValueError(
            "plot_cutoffs requires a curve of probabilities, but its scores range from "
            f"{probabilities[-1]:g} to {probabilities[0]:g}."
        )
    ax = prepare_axes(ax, "Probability cut-off", "Rate")
    limit = _MIN_PROBABILITY
    marked = [cutoff] if cutoff is not None and 0 < cutoff < 1 else []
    for value in marked:
        limit = max(1e-15, min(limit, value / 10, (1 - value) / 10))
    x = probabilities.clip(limit / 2, 1 - limit / 2)
    entries: list[LegendEntry] = [
        (ax.step(x, values, where="post", color=color, linewidth=1.8)[0], name)
        for name, values, color in (
            ("recall", curve.recall, BLUE),
            ("precision", curve.precision, ORANGE),
            ("alert rate", curve.selection_rate, GREEN),
        )
    ]
    entries += [(ax.axvline(value, **REFERENCE_STYLE), f"cut-off {value:.3g}") for value in marked]
    ax.set_xscale("logit")
    low, high = max(limit, min([x[-1], 0.1, *marked])), min(1 - limit, max([x[0], 0.9, *marked]))
    exponents = np.arange(1, 16, max(1, round(-np.log10(limit) / 4)))
    ticks = np.sort([*10.0**-exponents, 0.5, *(1 - 10.0**-exponents)])
    ax.set(xticks=ticks, xlim=(low, high), ylim=(-0.02, 1.02))
    ax.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.15g}"))
    ax.xaxis.set_minor_locator(NullLocator())
    set_percent_ticks(ax.yaxis)
    add_legend(ax, entries)
    return Plot(ax, curve._asdict())


def plot_answer_precision(
    curve: ThresholdCurve,
    threshold: float | None = None,
    *,
    precision: float | None = None,
    ax: Axes | None = None,
) -> Plot:
    """Plot the precision of the answers against the fraction of rows answered.

    Parameters
    ----------
    curve : ThresholdCurve
        ``threshold_curve(selective.score_samples(logits), logits.argmax(axis=1) == y)``.
    threshold : float, optional
        A threshold to mark, such as ``SelectivePredictor.threshold_``.
    precision : float, optional
        A target to draw.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new pyplot figure.

    Returns
    -------
    Plot
        The data are the fields of `curve`. Answer rates under 1% are not drawn.
    """
    ax = prepare_axes(ax, "Rows answered", "Precision of the answers")
    is_drawn = curve.selection_rate >= _MIN_ANSWER_RATE
    (line,) = ax.plot(curve.selection_rate[is_drawn], curve.precision[is_drawn], c=BLUE, lw=1.8)
    entries: list[LegendEntry] = [(line, "any threshold")]
    if precision is not None:
        entries.append((ax.axhline(precision, **REFERENCE_STYLE), f"target {100 * precision:g}%"))
    entries += _mark_threshold(ax, curve, threshold, "selection_rate", "precision")
    ax.set_xlim(0, 1.02)
    ax.set_ylim(top=min(ax.get_ylim()[1], 1 + 0.05 * (1 - min(ax.get_ylim()[0], 0.99))))
    set_percent_ticks(ax.xaxis)
    set_percent_ticks(ax.yaxis)
    add_legend(ax, entries)
    return Plot(ax, curve._asdict())


def plot_unknown_detection(
    curve: ThresholdCurve, threshold: float | None = None, *, ax: Axes | None = None
) -> Plot:
    """Plot the recall of the unknown label against its rate on rows of known classes.

    Parameters
    ----------
    curve : ThresholdCurve
        ``threshold_curve(predictor.conformity(logits)[:, -1], is_unknown)``.
    threshold : float, optional
        A threshold on that conformity to mark: ``-predictor.threshold_[-1]``.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new pyplot figure.

    Returns
    -------
    Plot
        The data are the fields of `curve`.
    """
    ax = prepare_axes(ax, "Known-class rows with the label", "Unknown-class rows with the label")
    x, y = np.append(0, curve.false_positive_rate), np.append(0, curve.recall)
    (line,) = ax.plot(x, y, color=BLUE, linewidth=1.8)
    (diagonal,) = ax.plot([0, 1], [0, 1], **REFERENCE_STYLE)
    marker = _mark_threshold(ax, curve, threshold, "false_positive_rate", "recall")
    ax.set(xlim=(0, 1.02), ylim=(0, 1.02))
    set_percent_ticks(ax.xaxis)
    set_percent_ticks(ax.yaxis)
    add_legend(ax, [(line, "any threshold"), (diagonal, "chance"), *marker])
    return Plot(ax, curve._asdict())


def plot_hierarchy_size(
    reports: Mapping[int, Report], flat: Report | None = None, *, ax: Axes | None = None
) -> Plot:
    """Plot the mean number of leaves in an answer against ``max_nodes``. Lower is better.

    Parameters
    ----------
    reports : dict of int to Report
        The result of `HierarchicalPredictor.evaluate` for each value of ``max_nodes``.
    flat : Report, optional
        The report of plain sets at the same coverage, whose mean size is drawn for reference.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new pyplot figure.

    Returns
    -------
    Plot
        The data are ``max_nodes`` and ``leaves``.
    """
    if not reports or not all(isinstance(report, Report) for report in reports.values()):
        raise TypeError("reports must be a non-empty dict from max_nodes to Report.")
    node_counts = np.array(sorted(reports))
    leaves = np.array([reports[count].mean_size for count in node_counts.tolist()])
    ax = prepare_axes(ax, "Nodes per answer (max_nodes)", "Mean number of leaves")
    (line,) = ax.plot(node_counts, leaves, "o-", color=BLUE, linewidth=1.8, markersize=5)
    entries: list[LegendEntry] = [(line, "hierarchical answers")]
    if flat is not None:
        entries.append((ax.axhline(flat.mean_size, **REFERENCE_STYLE), "plain sets"))
    ax.set_xticks(node_counts)
    ax.set_ylim(bottom=0)
    add_legend(ax, entries)
    return Plot(ax, {"max_nodes": node_counts, "leaves": leaves})


def plot_drift(monitor: Monitor, *, ax: Axes | None = None) -> Plot:
    """Plot the evidence of drift over the rows of a stream. The alarm is raised at 1.

    Parameters
    ----------
    monitor : DriftMonitor
        A monitor that has received at least one row.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new pyplot figure.

    Returns
    -------
    Plot
        The data are ``rows`` and ``log10_evidence``.
    """
    history = getattr(monitor, "history_", ())
    if not len(history):
        raise ValueError("The monitor has no history. Call fit, and then update with some rows.")
    row_counts, log10_evidence = np.transpose(history)
    ax = prepare_axes(ax, "Rows of the stream", "Evidence / alarm threshold")
    (line,) = ax.plot(row_counts, log10_evidence, color=BLUE, linewidth=1.5)
    entries = [(line, "largest martingale"), (ax.axhline(0, **REFERENCE_STYLE), "alarm threshold")]
    if monitor.alarm_row_ is not None:
        marker = ax.axvline(monitor.alarm_row_ + 1, color=ORANGE, linewidth=1.2)
        entries.append((marker, f"alarm at row {monitor.alarm_row_:,}"))
    # Evidence can grow by thousands of decades, which would hide the rise to the threshold.
    ax.set_yscale("symlog", linthresh=5, linscale=2)
    ticks = [-100, -10, -4, -2, 0, 2, 4, 10, 100, 1000, 10_000, 100_000]
    limits = min(log10_evidence.min(), -2) - 0.5, max(1.3 * log10_evidence.max(), 0) + 1
    ax.set(yticks=ticks, ylim=limits, xlim=(0, None))
    ax.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"1e{value:.0f}" if value else "1"))
    ax.xaxis.set_major_formatter("{x:,.0f}")
    add_legend(ax, entries)
    return Plot(ax, {"rows": row_counts, "log10_evidence": log10_evidence})


def _mark_threshold(
    ax: Axes, curve: ThresholdCurve, threshold: float | None, x_name: str, y_name: str
) -> list[LegendEntry]:
    if threshold is None or threshold > curve.thresholds[0]:
        return []
    rates = curve.get_rates(threshold)
    x, y = rates[x_name], rates[y_name]
    (marker,) = ax.plot(x, y, "o", color=ORANGE, markersize=7, zorder=3)
    return [(marker, f"calibrated: {format_percent(y, 0)} at {format_percent(x, 0)}")]
