"""Render the page from the findings."""

from functools import partial
from typing import Any

import jinja2

from svckit import __version__, plots
from svckit._utils.tables import format_cell, format_percent
from svckit.calibration import Guarantee
from svckit.calibration._guarantee import format_level
from svckit.comparison import Comparison
from svckit.metrics._counts import are_frequencies, is_balanced
from svckit.plots._axes import format_count
from svckit.plots._classifier import draw_reliability
from svckit.report import _selection
from svckit.report._code import DEPLOYMENT_CODE, DataProvenance
from svckit.report._content import PageContent
from svckit.report._figures import PlotFunction, render_figures

_FILTERS = {
    "count": format_count,
    "integer": "{:,}".format,
    "level": format_level,
    "name": lambda name: format_cell(str(name)),
    "percent": format_percent,
    "size": lambda size: f"{size:,.{2 if size < 10 else 1}f}",
}


def render_page(
    findings: dict[str, Any],
    comparison: Comparison,
    guarantee: Guarantee,
    content: PageContent,
    provenance: DataProvenance,
) -> str:
    """Return the HTML of a report, given the result of `Recommendation.to_dict`."""
    coverage, counts = findings["coverage"], content.class_counts
    report = comparison.reports[f"{findings['method']}/{coverage}"]
    baseline = comparison.reports[findings["alternative"]]
    baseline_name = "macro guarantee" if coverage == "marginal" else "standard method"
    count_name = "rows in this data"
    if report.train_counts is not None:
        count_name = "fraction of training rows" if are_frequencies(counts) else "training rows"
    pair = {"recommended": report, baseline_name: baseline}
    functions: dict[str, PlotFunction] = {
        "reliability": partial(draw_reliability, content.reliability),
        **{
            name: partial(getattr(plots, section.plot_name), **section.plot_arguments)
            for name, section in content.sections.items()
        },
    }
    if "cutoff" not in content.sections:  # for two classes, the tables have all these values
        curves = {
            name.partition("/")[0]: curve
            for name, curve in comparison.joint_curves.items()
            if name.endswith(f"/{coverage}")
        }
        functions |= {
            "class_size": partial(plots.plot_class_size, pair),
            "set_sizes": partial(plots.plot_set_sizes, report),
            "trade_off": partial(plots.plot_coverage_size, curves),
            "frequencies": partial(
                plots.plot_class_frequencies, counts, classes=report.classes[: len(counts)]
            ),
        }
    if "cutoff" not in content.sections or report.class_alpha is not None:
        functions["class_coverage"] = partial(plots.plot_class_coverage, pair, alpha=report.alpha)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("svckit.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= _FILTERS
    return environment.get_template("page.html").render(
        findings,
        baseline=baseline,
        baseline_name=baseline_name,
        count_name=count_name,
        deployment_code=DEPLOYMENT_CODE,
        examples=content.examples,
        figures=render_figures(functions),
        guarantee=guarantee,
        has_counts=report.train_counts is not None,
        is_balanced=is_balanced(counts),
        provenance=provenance,
        selection=_selection,
        version=__version__,
    )
