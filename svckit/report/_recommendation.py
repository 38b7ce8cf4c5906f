"""The result of `make_report`."""

__lazy_modules__ = ["svckit.report._page"]

from dataclasses import dataclass, field
from html import escape
from textwrap import fill
from typing import Any

import numpy as np

from svckit._utils.tables import format_percent
from svckit.calibration import Guarantee
from svckit.comparison import Comparison
from svckit.evaluation import Report, to_json_value
from svckit.files import atomic_write
from svckit.predictor import SetPredictor
from svckit.report._code import DataProvenance, format_reproduction_code
from svckit.report._content import PageContent
from svckit.report._findings import find_worst_classes, summarize_frequency_groups
from svckit.report._page import render_page
from svckit.report._selection import list_alternatives
from svckit.report._split import RowSplit
from svckit.report._verdict import CoverageCheck
from svckit.validation import StrPath

_LEVEL_FIELDS = ("alpha", "coverage", "macro_coverage", "mean_size")


@dataclass(frozen=True, eq=False, repr=False)
class Recommendation:
    """The result of `svckit.make_report`. Save it as a page, or display it in a notebook.

    Attributes
    ----------
    predictor : SetPredictor
        The recommended predictor, unfitted. Fit it on ``rows.deploy``, or on new rows.
    guarantee : Guarantee
        Its guarantee when fitted on ``rows.calibrate``.
    evaluation : Report
        Its results on ``rows.test``, or on the separate test rows.
    comparison : Comparison
        The results of every method on the same rows. They have no effect on the selection.
    choosing_sizes : dict of str to float
        The set sizes on ``rows.choose`` that selected the method; empty if there are too few rows.
    rows : RowSplit
        The row indices of each part.
    checks : list of CoverageCheck
        The intervals behind `verdict`.
    """

    predictor: SetPredictor
    guarantee: Guarantee
    evaluation: Report
    comparison: Comparison
    choosing_sizes: dict[str, float]
    rows: RowSplit
    checks: list[CoverageCheck]
    _content: PageContent = field(kw_only=True)
    _provenance: DataProvenance = field(kw_only=True)

    @property
    def method(self) -> str:
        """The recommended value of ``method=``."""
        return str(self.predictor.method)

    @property
    def verdict(self) -> str:
        """Either "consistent", or "below_target" if one of `checks` is below its target."""
        return "below_target" if any(c.is_below_target for c in self.checks) else "consistent"

    @property
    def code(self) -> str:
        """The Python code that reproduces `evaluation`."""
        return format_reproduction_code(self.predictor, self._provenance, bool(len(self.rows.test)))

    def to_dict(self) -> dict[str, Any]:
        """Return the findings as strict JSON data."""
        content, report, alpha = self._content, self.evaluation, self.predictor.alpha
        alternative = list_alternatives(str(self.predictor.coverage))[0]
        row_counts = {part: len(rows) for part, rows in self.rows._asdict().items()}
        baseline, reliability = self.comparison.reports[alternative], content.reliability
        correct_count = np.nansum(np.round(reliability.accuracy * reliability.rows))
        return {
            "method": self.method,
            "coverage": self.predictor.coverage,
            "alpha": {str(k): v for k, v in alpha.items()} if isinstance(alpha, dict) else alpha,
            "confidence": self.predictor.confidence,
            "guarantee": str(self.guarantee),
            "verdict": self.verdict,
            "checks": [
                check._asdict()
                | {"label": to_json_value(check.label), "is_below_target": check.is_below_target}
                for check in self.checks
            ],
            "accuracy": float(correct_count / reliability.rows.sum()),
            "n_excluded_classes": len(self.guarantee.excluded_classes),
            "n_rows": row_counts | {"test": report.n_rows},
            "has_separate_test": not len(self.rows.test),
            "choosing_sizes": self.choosing_sizes,
            "evaluation": report.to_dict(per_class=False),
            "alternative": alternative,
            "groups": summarize_frequency_groups(report, baseline, content.class_counts),
            "worst_classes": find_worst_classes(report),
            "levels": [{k: getattr(level, k) for k in _LEVEL_FIELDS} for level in content.levels],
            "sections": {name: section.findings for name, section in content.sections.items()},
            "comparison": self.comparison.to_dict(),
            "code": self.code,
        }

    def to_html(self) -> str:
        """Return the page. It embeds its plots and styles, and has no script."""
        return render_page(
            self.to_dict(), self.comparison, self.guarantee, self._content, self._provenance
        )

    def save(self, path: StrPath) -> None:
        """Write the page atomically.

        Parameters
        ----------
        path : str or path-like
            The HTML file.
        """
        with atomic_write(path) as temporary_path:
            temporary_path.write_text(self.to_html(), encoding="utf-8")

    def __repr__(self) -> str:
        lines = [f"Use method={self.method!r} with coverage={self.predictor.coverage!r}."]
        if self.verdict == "consistent":
            lines.append("The test coverage is consistent with the target.")
        else:
            lines.append("The test coverage is below the target, by more than sampling noise.")
        if section := self._content.sections.get("cutoff"):
            lines.append(fill(_format_cutoff(section.findings), 100))
        return "\n".join([*lines, "", str(self.evaluation)])

    def _repr_html_(self) -> str:
        # The frame isolates the styles of the page from those of the notebook.
        return (
            '<iframe title="svckit report" sandbox style="width:100%;height:800px;border:0" '
            f'srcdoc="{escape(self.to_html())}"></iframe>'
        )


def _format_cutoff(findings: dict[str, Any]) -> str:
    rates = ", ".join(
        f"{name.replace('_', ' ')} {format_percent(findings[name]['value'])}"
        for name in ("recall", "precision", "alert_rate")
        if findings[name]
    )
    rule = "" if findings["cutoff"] is None else f" at probability >= {findings['cutoff']:.6g}"
    return f"Alerts for {findings['class']!r}{rule}: {rates}."
