"""Render plots as SVG data URLs."""

import base64
import io
import warnings
from collections.abc import Callable, Mapping

import matplotlib.style
from matplotlib.figure import Figure

from svckit.plots import Plot

# Text is not converted to paths, so that the browser's fonts draw names in any script.
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "svckit", "font.size": 11}
_NO_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))
# With more markers than this, a raster image is smaller than the vectors.
_MAX_VECTOR_MARKERS = 200

#: A plotting function that needs only ``ax=``.
type PlotFunction = Callable[..., Plot]


def render_figures(plots: Mapping[str, PlotFunction]) -> dict[str, str]:
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        # Matplotlib has no warning class for a missing glyph.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        return {name: _render_figure(plot) for name, plot in plots.items()}


def _render_figure(plot: PlotFunction) -> str:
    figure, image = Figure(figsize=(5.8, 4), layout="constrained"), io.BytesIO()
    for collection in plot(ax=figure.subplots()).ax.collections:
        collection.set_rasterized(len(collection.get_offsets()) > _MAX_VECTOR_MARKERS)  # type: ignore[arg-type]
    figure.savefig(image, format="svg", dpi=160, metadata=_NO_METADATA)
    return f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"
