"""Evaluate prediction sets, overall and by class."""

__lazy_modules__ = ["pandas"]

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from svckit._utils.arrays import to_numpy
from svckit._utils.tables import format_cell, format_html_table, format_text_table
from svckit._utils.typing import ArrayLike
from svckit.metrics._arrays import compute_nan_mean, count_group_hits, divide_or_nan, require_rows
from svckit.metrics._counts import SHOT_GROUPS, are_frequencies, shot_groups
from svckit.metrics._inputs import LabelSource
from svckit.metrics._intervals import (
    CONFIDENCE,
    compute_binomial_interval,
    compute_macro_interval,
    count_effective_rows,
)
from svckit.metrics._set_inputs import SetsLike, count_members, read_sets
from svckit.metrics._sets import compute_fraction_below_half, compute_sscv
from svckit.validation import (
    ClassesLike,
    CountsLike,
    LabelsLike,
    ParameterError,
    align_counts,
    check_classes,
    check_rate,
    encode_labels,
)

__all__ = ["Report", "evaluate"]

#: One error rate, or one per class: in column order, or keyed by class.
type AlphaLike = float | np.ndarray | Mapping[Any, float]
type Columns = dict[str, Any]

_SHOT_HEADER = ("shot", "classes", "rows", "coverage", "macro coverage", "mean size")
_CLASS_HEADER = ("class", "rows", "coverage", "mean size")
_MAX_LISTED_CLASSES = 10


def evaluate(
    sets: SetsLike,
    y: LabelSource,
    *,
    train_counts: CountsLike | None = None,
    classes: ClassesLike | None = None,
    alpha: AlphaLike | None = None,
) -> Report:
    """Measure the coverage and size of prediction sets, overall and by class.

    Parameters
    ----------
    sets : array-like of shape (n, K), or n lists of labels
        The prediction sets, from svckit or another library. A matrix is a bool or 0/1 array,
        tensor, table or sparse matrix. The columns of a table are matched to `classes` by name.
    y : array-like of shape (n,), or LogitsData
        The true labels, as column indices or class names. A `LogitsData` also supplies `classes`
        and `train_counts`.
    train_counts : array-like of shape (K,) or mapping, optional
        The training rows of each class. They add the many-, medium- and few-shot groups.
    classes : array-like of shape (K,), optional
        The class name of each column. By default a table's column names, or the listed labels.
    alpha : float, array of shape (K,) or mapping, optional
        The target error rate, or that of each class. It adds the gaps to the target.

    Returns
    -------
    Report

    Examples
    --------
    >>> report = evaluate([["cat"], ["cat"], ["cat", "dog"], ["cat"]], ["cat"] * 3 + ["lynx"])
    >>> report.coverage, report.macro_coverage, report.mean_size
    (0.75, 0.5, 1.25)
    """
    data = read_sets(sets, y, classes, train_counts)
    names = check_classes(data.classes, data.members.shape[1])
    sizes = count_members(data.members)
    return build_report(data.get_hits(), sizes, data.labels, names, data.train_counts, alpha)


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    """The result of `evaluate`. Print it, display it in a notebook, or read its attributes.

    Means over classes omit the classes that have no test row.

    Attributes
    ----------
    n_rows, n_classes, n_absent_classes : int
        The numbers of test rows, of classes, and of classes without a test row.
    n_effective_rows : float
        The sample size of the intervals. It is below `n_rows` if rows are known to be duplicates.
    coverage, macro_coverage : float
        The fraction of sets that contain the true label, over rows and as a mean over classes.
    coverage_interval, macro_coverage_interval : tuple of float
        95% confidence intervals for the coverage of this fitted predictor on new rows. The first
        is Clopper-Pearson; the second is Clopper-Pearson at an effective sample size.
    mean_size, macro_size : float
        Labels per set, over rows and as a mean over classes.
    empty_rate, singleton_rate : float
        The fractions of sets with no label and with one.
    fraction_below_half : float
        The fraction of classes whose coverage is below 0.5.
    alpha, sscv : float or None
        The target error rate, if it is one number, and `svckit.metrics.sscv`.
    class_alpha : ndarray of shape (K,) or None
        The target error rates, if they are given by class.
    class_coverage_gap, under_coverage_gap : float or None
        The gaps to the target, as in `svckit.metrics`; None without a target.
    class_rows, class_effective_rows, class_coverage, class_size : ndarray of shape (K,)
        Each class's test rows and effective sample size, and its coverage and mean set size (NaN
        without rows).
    size_counts : ndarray
        The numbers of sets with 0, 1, 2, ... labels.
    classes : list
        The class names, or the column indices.
    train_counts : ndarray of shape (K,) or None
        The training rows of each class.
    """

    n_rows: int
    n_effective_rows: float
    n_classes: int
    n_absent_classes: int
    coverage: float
    coverage_interval: tuple[float, float]
    macro_coverage: float
    macro_coverage_interval: tuple[float, float]
    mean_size: float
    macro_size: float
    empty_rate: float
    singleton_rate: float
    fraction_below_half: float
    alpha: float | None
    class_coverage_gap: float | None
    under_coverage_gap: float | None
    sscv: float | None
    class_alpha: np.ndarray | None = field(repr=False)
    class_rows: np.ndarray = field(repr=False)
    class_effective_rows: np.ndarray = field(repr=False)
    class_coverage: np.ndarray = field(repr=False)
    class_size: np.ndarray = field(repr=False)
    size_counts: np.ndarray = field(repr=False)
    classes: list[Any] = field(repr=False)
    train_counts: np.ndarray | None = field(repr=False)

    @classmethod
    def from_rows(
        cls,
        hits: ArrayLike,
        sizes: ArrayLike,
        labels: LabelsLike,
        n_classes: int,
        *,
        train_counts: CountsLike | None = None,
        classes: ClassesLike | None = None,
        alpha: AlphaLike | None = None,
        observation_ids: ArrayLike | None = None,
    ) -> Report:
        """Build a report from three values per row, for sets that do not fit in memory.

        Parameters
        ----------
        hits : array-like of shape (n,)
            Whether each set contains its true label.
        sizes : array-like of shape (n,)
            The number of labels in each set.
        labels : array-like of shape (n,)
            The true labels. If `classes` are numbers, these are those numbers and not indices.
        n_classes : int
            The number of classes.
        train_counts, classes, alpha : optional
            As in `evaluate`.
        observation_ids : array-like of shape (n,), optional
            Rows with equal ids are duplicates, which the intervals count as one observation.
        """
        is_hit, set_sizes = to_numpy(hits).astype(bool), to_numpy(sizes).astype(np.int64)
        ids = None if observation_ids is None else to_numpy(observation_ids)
        shapes = [array.shape for array in (is_hit, set_sizes, ids) if array is not None]
        if is_hit.ndim != 1 or len(set(shapes)) > 1:
            raise ValueError(
                f"hits, sizes and observation_ids must have one entry per row; got shapes {shapes}."
            )
        require_rows(len(is_hit))
        if (set_sizes < is_hit).any() or set_sizes.max() > n_classes:
            raise ValueError(f"sizes must be between 0 and {n_classes}, and at least 1 for a hit.")
        indices = encode_labels(labels, n_classes, classes, len(is_hit))
        names = check_classes(classes, n_classes)
        return build_report(is_hit, set_sizes, indices, names, train_counts, alpha, ids)

    @cached_property
    def per_class(self) -> pd.DataFrame:
        """The ``n_rows``, ``coverage`` with its 95% bounds, and ``mean_size`` of each class.

        Training counts add ``train_count`` and ``shot``, and per-class targets add ``alpha``.
        """
        return pd.DataFrame(self._get_class_columns()).set_index("class")

    @cached_property
    def by_shot(self) -> pd.DataFrame | None:
        """The metrics of many- (over 100 training rows), medium- and few-shot (under 20) classes.

        A group without test rows has NaN. The table is None without training counts.
        """
        columns = self._get_shot_columns()
        return pd.DataFrame(columns).set_index("shot") if columns else None

    def to_dict(self, *, per_class: bool = True) -> dict[str, Any]:
        """Return the attributes as strict JSON data: tables as lists of records, and NaN as None.

        Parameters
        ----------
        per_class : bool, default=True
            Include the `per_class` table.
        """
        names = [item.name for item in fields(self) if item.repr]
        summary = {name: to_json_value(getattr(self, name)) for name in names}
        summary["by_shot"] = _to_records(self._get_shot_columns()) or None
        if per_class:
            summary["per_class"] = _to_records(self._get_class_columns())
        return summary

    def __repr__(self) -> str:
        parts = [self._format_title(), format_text_table(self._get_summary_rows(), align="<><")]
        if rows := self._get_shot_rows():
            parts.append(format_text_table(rows, _SHOT_HEADER))
        if self.class_alpha is not None:
            parts.append(format_text_table(*self._get_least_covered_table()))
        return "\n\n".join(parts)

    def _repr_html_(self) -> str:
        parts = [
            f"<p><b>{self._format_title()}</b></p>",
            format_html_table(self._get_summary_rows(), align="<><"),
        ]
        if rows := self._get_shot_rows():
            parts.append(format_html_table(rows, _SHOT_HEADER))
        parts += [
            "<p>Least covered classes</p>",
            format_html_table(*self._get_least_covered_table()),
        ]
        return f"<div>{''.join(parts)}</div>"

    def _format_title(self) -> str:
        target = "" if self.alpha is None else f", target coverage {1 - self.alpha:.10g}"
        return f"Prediction sets: {self.n_rows:,} rows, {self.n_classes:,} classes{target}"

    def _get_summary_rows(self) -> list[tuple[str, float, str]]:
        def format_interval(bounds: tuple[float, float]) -> str:
            return f"{CONFIDENCE:.0%} interval {' to '.join(map(format_cell, bounds))}"

        rows = [
            ("coverage", self.coverage, format_interval(self.coverage_interval)),
            ("macro coverage", self.macro_coverage, format_interval(self.macro_coverage_interval)),
            ("mean size", self.mean_size, "labels per set"),
            ("macro size", self.macro_size, "labels per set, as a mean over classes"),
            ("empty rate", self.empty_rate, "sets with no label"),
            ("singleton rate", self.singleton_rate, "sets with one label"),
            ("fraction below half", self.fraction_below_half, "classes with coverage under 0.5"),
        ]
        if self.n_absent_classes:
            rows.append(("absent classes", self.n_absent_classes, "no test row; not in the means"))
        if (effective_rows := round(self.n_effective_rows)) < 0.99 * self.n_rows:
            rows.append(("effective rows", effective_rows, "the intervals count duplicates once"))
        return rows

    def _get_shot_rows(self) -> list[tuple[object, ...]]:
        keys = ("shot", "n_classes", "n_rows", "coverage", "macro_coverage", "mean_size")
        return [tuple(row[key] for key in keys) for row in _to_records(self._get_shot_columns())]

    def _get_least_covered_table(self) -> tuple[list[tuple[object, ...]], tuple[str, ...]]:
        # Sort by upper bound, so that one miss in one row ranks after fifty misses in sixty.
        present = np.flatnonzero(self.class_rows)
        upper = compute_binomial_interval(self.class_coverage, self.class_effective_rows)[1]
        columns: list[Any] = [
            list(map(str, self.classes)),
            self.class_rows,
            self.class_coverage,
            self.class_size,
        ]
        header: tuple[str, ...] = _CLASS_HEADER
        if self.class_alpha is not None:
            upper, header = upper + self.class_alpha, (*header, "target")
            columns.append(1 - self.class_alpha)
        order = np.lexsort((upper[present], self.class_coverage[present] == 1))
        listed = present[order[:_MAX_LISTED_CLASSES]]
        return [tuple(column[index] for column in columns) for index in listed], header

    def _get_shot_groups(self) -> np.ndarray | None:
        if self.train_counts is None or are_frequencies(self.train_counts):
            return None
        return shot_groups(self.train_counts)

    def _get_class_columns(self) -> Columns:
        low, high = compute_binomial_interval(self.class_coverage, self.class_effective_rows)
        columns = {
            "class": self.classes,
            "train_count": self.train_counts,
            "shot": self._get_shot_groups(),
            "alpha": self.class_alpha,
            "n_rows": self.class_rows,
            "coverage": self.class_coverage,
            "coverage_low": low,
            "coverage_high": high,
            "mean_size": self.class_size,
        }
        return {name: values for name, values in columns.items() if values is not None}

    def _get_shot_columns(self) -> Columns:
        groups = self._get_shot_groups()
        if groups is None:
            return {}
        is_member = groups == np.array(SHOT_GROUPS)[:, None]
        class_weights, row_weights = is_member & (self.class_rows > 0), is_member * self.class_rows

        def average(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
            return divide_or_nan((weights * np.nan_to_num(values)).sum(axis=1), weights.sum(axis=1))

        return {
            "shot": SHOT_GROUPS,
            "n_classes": is_member.sum(axis=1),
            "n_absent_classes": (is_member & ~class_weights).sum(axis=1),
            "n_rows": row_weights.sum(axis=1),
            "coverage": average(self.class_coverage, row_weights),
            "macro_coverage": average(self.class_coverage, class_weights),
            "mean_size": average(self.class_size, row_weights),
            "macro_size": average(self.class_size, class_weights),
        }


def build_report(
    hits: np.ndarray,
    sizes: np.ndarray,
    labels: np.ndarray,
    classes: np.ndarray,
    train_counts: CountsLike | None = None,
    alpha: AlphaLike | None = None,
    observation_ids: np.ndarray | None = None,
) -> Report:
    """Build a report from validated bool `hits`, int64 `sizes` and label indices."""
    row_count, n_classes = len(hits), len(classes)
    counts = None
    if train_counts is not None:
        counts = align_counts(train_counts, n_classes, classes)
        counts = counts.astype(np.int64 if (counts % 1 == 0).all() else counts.dtype)
    class_alpha = _align_class_alpha(alpha, classes)
    common_alpha = check_rate("alpha", alpha) if alpha is not None and class_alpha is None else None

    class_hits, class_rows = count_group_hits(hits, labels, n_classes)
    coverage, class_coverage = class_hits.sum() / row_count, divide_or_nan(class_hits, class_rows)
    class_size = divide_or_nan(np.bincount(labels, sizes, n_classes), class_rows)
    size_hits, size_counts = count_group_hits(hits, sizes, 2 + sizes.max())
    effective_rows, class_effective_rows = count_effective_rows(labels, class_rows, observation_ids)
    low, high = compute_binomial_interval(coverage, effective_rows)
    is_present = class_rows > 0
    target_alpha = common_alpha if class_alpha is None else class_alpha
    deficits = None if target_alpha is None else 1 - target_alpha - class_coverage
    return Report(
        n_rows=row_count,
        n_effective_rows=effective_rows,
        n_classes=n_classes,
        n_absent_classes=int((~is_present).sum()),
        coverage=float(coverage),
        coverage_interval=(float(low), float(high)),
        macro_coverage=compute_nan_mean(class_coverage),
        macro_coverage_interval=compute_macro_interval(
            class_coverage[is_present], class_effective_rows[is_present]
        ),
        mean_size=float(sizes.sum() / row_count),
        macro_size=compute_nan_mean(class_size),
        empty_rate=float(size_counts[0] / row_count),
        singleton_rate=float(size_counts[1] / row_count),
        fraction_below_half=compute_fraction_below_half(class_coverage),
        alpha=common_alpha,
        class_coverage_gap=None if deficits is None else compute_nan_mean(np.abs(deficits)),
        under_coverage_gap=None if deficits is None else compute_nan_mean(deficits.clip(min=0)),
        sscv=None if common_alpha is None else compute_sscv(size_hits, size_counts, common_alpha),
        class_alpha=class_alpha,
        class_rows=class_rows,
        class_effective_rows=class_effective_rows,
        class_coverage=class_coverage,
        class_size=class_size,
        size_counts=np.trim_zeros(size_counts, "b"),
        classes=classes.tolist(),
        train_counts=counts,
    )


def to_json_value(value: object) -> Any:
    """Convert a scalar or a tuple to strict JSON data, with None for NaN and infinity."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, tuple):
        return [to_json_value(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, int | str) else str(value)


def _align_class_alpha(alpha: AlphaLike | None, classes: np.ndarray) -> np.ndarray | None:
    if alpha is None or not (hasattr(alpha, "items") or to_numpy(alpha).ndim):
        return None
    values = align_counts(alpha, len(classes), classes, "alpha")
    if (is_invalid := (values <= 0) | (values >= 1)).any():
        raise ParameterError(
            "alpha must be strictly between 0 and 1 for every class, but is missing or invalid "
            f"for {classes[is_invalid][:5].tolist()}.",
            parameter="alpha",
        )
    return values


def _to_records(columns: Columns) -> list[dict[str, Any]]:
    rows = zip(*columns.values(), strict=True)
    return [dict(zip(columns, map(to_json_value, row), strict=True)) for row in rows]
