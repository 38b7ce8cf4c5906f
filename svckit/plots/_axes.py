"""Axis formatting and class grouping that the plots share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axis import Axis, XAxis
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, SymmetricalLogLocator

from svckit.plots.canvas import COLORS, LITERAL_TEXT

BLUE, ORANGE, GREEN = COLORS[:3]
GROUP_COLORS = {"head": BLUE, "middle": GREEN, "tail": ORANGE}
MAX_NAMED_CLASSES = 25


def set_percent_ticks(axis: Axis) -> None:
    axis.set_major_formatter(FuncFormatter(lambda fraction, _: f"{100 * fraction:.6g}%"))


def set_name_ticks(axis: Axis, names: Sequence[str], width: int = 64) -> None:
    """Put `names` at 0, 1, 2, ...; on the x axis, rotate them if they exceed `width` characters."""
    rotation: dict[str, Any] = {}
    if isinstance(axis, XAxis) and max(map(len, names)) > 2 and not fits_width(names, width):
        angle = 30 if len(names) * 5 <= width else 60
        rotation = {"rotation": angle, "ha": "right", "rotation_mode": "anchor"}
    axis.set_ticks(range(len(names)), names, **LITERAL_TEXT, **rotation)


def fits_width(names: Sequence[str], width: int) -> bool:
    """Return whether `names` fit side by side in `width` characters."""
    longest_line = max(len(line) for name in names for line in name.split("\n"))
    return len(names) * (1 + longest_line) <= width


def set_log_scale(axis: Axis, values: np.ndarray, dense: bool = True) -> None:
    """Use a logarithmic scale if `values` span enough decades, and a symlog one if any is zero."""
    set_scale = axis.axes.set_xscale if isinstance(axis, XAxis) else axis.axes.set_yscale
    positive = values[np.isfinite(values) & (values > 0)]
    if not positive.size:
        return
    decades = np.log10(positive.max() / positive.min())
    subs = (1, 2, 5) if dense and decades < 2.5 else (1,)
    if (values == 0).any():
        linear_limit = 1 if positive.max() >= 10 else 10 ** np.floor(np.log10(positive.min()))
        set_scale("symlog", linthresh=linear_limit, linscale=0.35)
        axis.set_major_locator(SymmetricalLogLocator(subs=subs, linthresh=linear_limit, base=10))
    elif decades < 0.7:
        return
    else:
        set_scale("log")
        axis.set_major_locator(LogLocator(subs=subs))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    axis.set_minor_formatter(NullFormatter())


def split_head_tail(counts: np.ndarray, is_present: np.ndarray) -> dict[str, np.ndarray]:
    """Split the present classes into head, middle and tail thirds; omit an empty group."""
    ranked = np.flatnonzero(is_present)[np.argsort(-counts[is_present], kind="stable")]
    size = max(1, len(ranked) // 3)
    groups = {"head": ranked[:size], "middle": ranked[size:-size], "tail": ranked[size:][-size:]}
    return {name: members for name, members in groups.items() if len(members)}


def format_count(count: float) -> str:
    return f"{count:,.0f}" if count >= 100 else f"{count:.3g}"


def format_count_range(counts: np.ndarray) -> str:
    low, high = format_count(counts.min()), format_count(counts.max())
    return low if low == high else f"{low} to {high}"
