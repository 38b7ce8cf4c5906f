"""The result of `compare`."""

__lazy_modules__ = ["pandas", "scipy.special"]

from functools import cached_property
from html import escape
from textwrap import fill
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from svckit._utils.tables import format_cell, format_html_table, format_text_table
from svckit.comparison._trials import Trial
from svckit.predictor import SetPredictor

_PRINTED_COLUMNS = ("coverage", "macro_coverage", "mean_size", "size_at_joint")
_PLAIN_COLUMNS = ("macro_size", "fraction_below_half", "singleton_rate", "empty_rate")

#: A value, and the bounds of its 95% interval.
type Estimate = tuple[float, float, float]


class Comparison:
    """The result of `compare`. Print it, display it in a notebook, or read `table`.

    Only `compare` constructs it.

    Attributes
    ----------
    level : float
        The coverage of the columns ``size_at_joint`` and ``size_at_macro``.
    n_splits : int
        The number of splits.
    predictors : dict of str to SetPredictor
        The unfitted predictor of each method.
    reports : dict of str to Report
        The report of each method on the first split.
    curves, joint_curves : dict of str to CoverageSizeCurve
        Each method's size against macro and against joint coverage, on the first split.
    notes : dict of str to str
        The caveat of each method whose guarantee has one.
    n_duplicate_rows : int
        The rows of ``cal_logits`` that are copies of another one.
    n_shared_rows : int
        The rows of ``test_logits`` that are copies of a row of ``cal_logits``.
    """

    def __init__(
        self,
        trials: dict[str, list[Trial]],
        predictors: dict[str, SetPredictor],
        level: float,
        n_duplicate_rows: int = 0,
        n_shared_rows: int = 0,
    ) -> None:
        first = {name: results[0] for name, results in trials.items()}
        self.level, self.predictors = level, predictors
        self.n_splits = len(next(iter(trials.values())))
        self.n_duplicate_rows, self.n_shared_rows = n_duplicate_rows, n_shared_rows
        self.reports = {name: trial.report for name, trial in first.items()}
        self.curves = {name: trial.macro_curve for name, trial in first.items()}
        self.joint_curves = {name: trial.joint_curve for name, trial in first.items()}
        caveats = {name: trial.guarantee.caveat for name, trial in first.items()}
        self.notes = {name: caveat for name, caveat in caveats.items() if caveat}
        self._rows = {name: _summarize_trials(results, level) for name, results in trials.items()}

    @cached_property
    def table(self) -> pd.DataFrame:
        """One row per method, with means over the splits.

        ``size_at_joint`` is the mean set size when the threshold is swept, on the test rows, until
        both macro and marginal coverage reach `level`. Rank methods by it. ``size_at_macro``
        requires macro coverage only. ``*_low`` and ``*_high`` are 95% intervals: for the mean over
        splits of these rows, or with one split, for the sampling noise of its test rows.
        """
        return pd.DataFrame.from_dict(self._rows, orient="index").rename_axis("method")

    @property
    def best(self) -> str:
        """The method with the smallest sets at equal joint coverage."""
        return min(self._rows, key=lambda name: self._rows[name]["size_at_joint"])

    def to_dict(self) -> dict[str, Any]:
        """Return the table and the notes as JSON data."""
        return {
            "level": self.level,
            "n_splits": self.n_splits,
            "n_duplicate_rows": self.n_duplicate_rows,
            "n_shared_rows": self.n_shared_rows,
            "methods": [{"method": name, **row} for name, row in self._rows.items()],
            "notes": self.notes,
        }

    def __repr__(self) -> str:
        notes = [fill(note, 100, subsequent_indent="  ") for note in self._format_notes()]
        return "\n".join([format_text_table(*self._format_cells(), align="<<"), "", *notes])

    def _repr_html_(self) -> str:
        notes = "".join(f"<p>{escape(note)}</p>" for note in self._format_notes())
        return format_html_table(*self._format_cells(), align="<<") + notes

    def _format_cells(self) -> tuple[list[list[str]], list[str]]:
        def format_estimate(row: dict[str, Any], column: str) -> str:
            margin = (row[f"{column}_high"] - row[f"{column}_low"]) / 2
            value = format_cell(row[column])
            return f"{value} ± {margin:,.{len(value.partition('.')[2])}f}"

        header = ["method", "guarantee", "coverage", "macro coverage", "mean size"]
        rows = [
            [name, row["guarantee"], *(format_estimate(row, column) for column in _PRINTED_COLUMNS)]
            for name, row in self._rows.items()
        ]
        return rows, [*header, f"size at joint {self.level:g}"]

    def _format_notes(self) -> list[str]:
        scope = f"the mean of {self.n_splits} splits" if self.n_splits > 1 else "the test rows"
        notes = [
            f"± is a 95% interval for {scope}. Rank by the last column: the mean size when each "
            f"threshold is swept until both coverages reach {self.level:g}."
        ]
        if self.n_duplicate_rows:
            notes.append(
                f"{self.n_duplicate_rows:,} rows are duplicates. Each stays with its original in "
                "every split, and counts as no further observation."
            )
        if self.n_shared_rows:
            notes.append(f"{self.n_shared_rows:,} test rows are duplicates of calibration rows.")
        names_by_note: dict[str, list[str]] = {}
        for name, note in self.notes.items():
            names_by_note.setdefault(note, []).append(name)
        return notes + [f"{', '.join(names)}: {note}" for note, names in names_by_note.items()]


def _summarize_trials(trials: list[Trial], level: float) -> dict[str, Any]:
    row: dict[str, Any] = {"guarantee": trials[0].guarantee.kind}
    estimates, count = [_compute_estimates(trial, level) for trial in trials], len(trials)
    for column, (mean, low, high) in estimates[0].items():
        if count > 1:
            values = np.array([estimate[column][0] for estimate in estimates])
            margin = stdtrit(count - 1, 0.975) * values.std(ddof=1) / np.sqrt(count)
            mean, low, high = values.mean(), values.mean() - margin, values.mean() + margin
        row |= {column: float(mean), f"{column}_low": float(low), f"{column}_high": float(high)}
    for column in _PLAIN_COLUMNS:
        row[column] = float(np.mean([getattr(trial.report, column) for trial in trials]))
    return row


def _compute_estimates(trial: Trial, level: float) -> dict[str, Estimate]:
    """Return the metrics of one split, with intervals for the sampling noise of its test rows."""
    report = trial.report
    deviations = np.arange(len(report.size_counts)) - report.mean_size
    size_variance = report.size_counts @ deviations**2 / report.n_rows
    size_margin = 1.96 * np.sqrt(size_variance / report.n_effective_rows)
    low, high = report.macro_coverage_interval
    # Rescale the margin of macro coverage to `level`, as the variance of a binomial would change.
    variance = max(report.macro_coverage * (1 - report.macro_coverage), level * (1 - level))
    margin = (high - low) / 2 * np.sqrt(level * (1 - level) / variance)

    def estimate_size(is_joint: bool) -> Estimate:
        size, size_low, size_high = (
            trial.interpolate_size(level + offset, is_joint) for offset in (0, -margin, margin)
        )
        return size, size_low, size_high

    mean_size = report.mean_size
    return {
        "coverage": (report.coverage, *report.coverage_interval),
        "macro_coverage": (report.macro_coverage, low, high),
        "mean_size": (mean_size, mean_size - size_margin, mean_size + size_margin),
        "size_at_macro": estimate_size(is_joint=False),
        "size_at_joint": estimate_size(is_joint=True),
    }
