"""Helpers for drawing a plot of your own in the style of `svckit.plots`.

Names given by the user are drawn literally, never as mathtext, and no global matplotlib setting
is changed.
"""

__lazy_modules__ = ["matplotlib.pyplot"]

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.container import Container
from matplotlib.figure import Figure
from matplotlib.transforms import ScaledTranslation, blended_transform_factory

from svckit._utils.tables import format_cell

__all__ = [
    "COLORS",
    "REFERENCE_STYLE",
    "add_legend",
    "get_color",
    "get_line_style",
    "prepare_axes",
    "to_named_series",
    "truncate_name",
]

#: The Okabe-Ito palette, which color-blind readers can distinguish, and four more colors.
COLORS = (
    *("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00"),
    *("#56B4E9", "#332288", "#882255", "#999933", "#555555"),
)
#: Line properties of a reference line, such as a target level.
REFERENCE_STYLE: dict[str, Any] = {"color": "#444444", "linestyle": (0, (4, 3)), "linewidth": 1}
LITERAL_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
_LEGEND_WIDTH = 72  # characters

#: A legend handle and its label. An entry whose label is None is omitted.
type LegendEntry = tuple[Artist | Container | tuple[Artist, ...], Hashable]


@dataclass(frozen=True, eq=False)
class Plot:
    """A finished plot.

    Attributes
    ----------
    ax : matplotlib.axes.Axes
        The axes that were drawn on.
    data : dict
        The plotted values. Each plotting function lists its keys.
    """

    ax: Axes
    data: dict[str, Any] = field(repr=False)

    @property
    def figure(self) -> Figure:
        """The figure that contains `ax`."""
        return self.ax.figure.figure


def prepare_axes(ax: Axes | None, xlabel: str, ylabel: str) -> Axes:
    """Label and style axes.

    Parameters
    ----------
    ax : matplotlib.axes.Axes or None
        None creates a pyplot figure. Otherwise pyplot is not imported.
    xlabel, ylabel : str
        The axis labels.

    Returns
    -------
    matplotlib.axes.Axes
    """
    if ax is None:
        _, ax = plt.subplots(figsize=(6.4, 4.2), layout="constrained")
    ax.set_xlabel(xlabel, **LITERAL_TEXT)
    ax.set_ylabel(ylabel, **LITERAL_TEXT)
    ax.spines[["top", "right"]].set_visible(False)
    ax.spines[["left", "bottom"]].set_color("#888888")
    ax.tick_params(which="both", color="#888888", labelsize="small")
    ax.grid(axis="y", color="#888888", alpha=0.2, linewidth=0.8)
    ax.set_axisbelow(True)
    return ax


def get_color(index: int) -> str:
    """Return the color of a series.

    Parameters
    ----------
    index : int
        The index of the series. `COLORS` repeats.
    """
    return COLORS[index % len(COLORS)]


def get_line_style(index: int) -> dict[str, Any]:
    """Return the ``color`` and ``linestyle`` of a series.

    Parameters
    ----------
    index : int
        The index of the series. The dash pattern changes each time that `COLORS` repeats.
    """
    linestyle = ("-", "--", ":", "-.")[index // len(COLORS) % 4]
    return {"color": get_color(index), "linestyle": linestyle}


def to_named_series[T](values: T | Mapping[Any, T]) -> dict[Any, T]:
    """Return a dict from name to series.

    Parameters
    ----------
    values : object or mapping
        A non-empty mapping is copied. Any other value is stored under the key None.
    """
    if not isinstance(values, Mapping):
        return {None: values}
    if not values:
        raise ValueError("There is nothing to plot: the dict is empty.")
    return dict(values)


def truncate_name(name: object, max_length: int = 18) -> str:
    """Format a name on one line, with control characters escaped.

    Parameters
    ----------
    name : object
        A class or series name.
    max_length : int, default=18
        Longer names are truncated and end with an ellipsis.
    """
    text = format_cell(str(name))
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


def add_legend(
    ax: Axes, entries: Sequence[LegendEntry], location: str = "above", title: str | None = None
) -> None:
    """Add a legend.

    Parameters
    ----------
    ax : matplotlib.axes.Axes
        The axes to add it to.
    entries : sequence of (artist, label)
        Entries whose label is None are omitted.
    location : str, default="above"
        A matplotlib legend location, or "above" or "beside" the axes.
    title : str, optional
        The title of the legend.
    """
    labeled = [(artist, truncate_name(name, 72)) for artist, name in entries if name is not None]
    if not labeled:
        return
    widths = [len(label) + 7 for _, label in labeled]  # including the handle and the spacing
    fits_one_row = sum(widths) < _LEGEND_WIDTH
    column_count = len(labeled) if fits_one_row else max(1, _LEGEND_WIDTH // max(widths))
    options: dict[str, dict[str, Any]] = {
        "above": {"loc": "lower left", "bbox_to_anchor": (0, 1), "ncols": column_count},
        "beside": {"loc": "center left", "bbox_to_anchor": (1.01, 0.5)},
    }
    if location == "above":
        _reserve_top_margin(ax, inches=0.1 + 0.18 * math.ceil(len(labeled) / column_count))
    # The labels are set afterwards, because matplotlib omits those that start with an underscore.
    legend = ax.legend(
        [artist for artist, _ in labeled],
        ["."] * len(labeled),
        title=title,
        title_fontsize="small",
        frameon=False,
        fontsize="small",
        borderaxespad=0.3,
        columnspacing=1.4,
        handlelength=1.6,
        **options.get(location, {"loc": location}),
    )
    for text, (_, label) in zip(legend.get_texts(), labeled, strict=True):
        text.set(text=label, **LITERAL_TEXT)


def _reserve_top_margin(ax: Axes, inches: float) -> None:
    """Keep a title above the legend: matplotlib moves titles for inset axes, not for legends."""
    from_top = ax.figure.dpi_scale_trans + ScaledTranslation(0, 1, ax.transAxes)  # type: ignore[arg-type]
    margin = ax.inset_axes(
        (0, 0, 1, inches), transform=blended_transform_factory(ax.transAxes, from_top)
    )
    margin.set_axis_off()
    margin.set_navigate(False)
