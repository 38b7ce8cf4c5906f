"""Test the measured coverage against its target, allowing for calibration and test noise."""

from typing import NamedTuple

import numpy as np

from svckit.evaluation import Report
from svckit.metrics._intervals import (
    CONFIDENCE,
    compute_binomial_interval,
    count_effective_macro_rows,
    estimate_macro_sample_size,
)


class CoverageCheck(NamedTuple):
    """One guaranteed coverage, as measured on the test rows.

    Attributes
    ----------
    kind : {"marginal", "macro", "class"}
        The average over rows, the average over classes, or the coverage of one class.
    label : object
        That class; None for an average.
    target, coverage : float
        The guaranteed and the measured value.
    low, high : float
        The bounds of an interval for the expected coverage, which includes the noise of both the
        calibration and the test rows. The intervals of one report hold together with probability
        about 95%.
    """

    kind: str
    label: object
    target: float
    coverage: float
    low: float
    high: float

    @property
    def is_below_target(self) -> bool:
        """Whether the whole interval is below `target`."""
        return self.high < self.target


def check_coverage(
    report: Report,
    coverage: str,
    calibration_counts: np.ndarray,
    is_averaged: np.ndarray,
    has_unknown_label: bool = False,
) -> list[CoverageCheck]:
    """Check each coverage that the guarantee states.

    `calibration_counts` are the independent calibration rows of each class. `is_averaged` marks
    the classes of the main guarantee; the unknown label, which is last, has a separate one.
    """
    rates, test_counts = report.class_coverage, report.class_effective_rows
    alphas = report.class_alpha if report.alpha is None else np.full(len(rates), report.alpha)
    assert alphas is not None
    is_tested = is_averaged & (test_counts > 0)
    is_calibrated = is_averaged & (calibration_counts > 0)
    # Each entry is a kind, a class index, a rate, and its test and calibration sample sizes.
    entries: list[tuple[str, int, float, float, float]] = []
    if coverage == "macro" and is_tested.any():
        size = estimate_macro_sample_size(rates[is_tested], test_counts[is_tested])
        # The design effect that the test rows show is assumed for the calibration rows too.
        ratio = count_effective_macro_rows(calibration_counts[is_calibrated])
        ratio /= count_effective_macro_rows(test_counts[is_tested])
        entries.append(("macro", 0, rates[is_tested].mean(), size, size * ratio))
    if coverage != "class_wise" and is_tested.any():
        row_counts = report.class_rows[is_tested]
        rate = np.round(rates[is_tested] * row_counts).sum() / row_counts.sum()
        size = row_counts.sum() ** 2 / (row_counts**2 / test_counts[is_tested]).sum()
        entries.append(("marginal", 0, rate, size, calibration_counts[is_calibrated].sum()))
    has_class_check = is_tested & (coverage == "class_wise")
    has_class_check[-1] |= has_unknown_label and test_counts[-1] > 0
    entries += [
        ("class", index, rates[index], test_counts[index], max(1, calibration_counts[index]))
        for index in np.flatnonzero(has_class_check).tolist()
    ]
    confidence = 1 - (1 - CONFIDENCE) / max(1, len(entries))  # Bonferroni
    checks = []
    for kind, index, rate, test_size, calibration_size in entries:
        # The variances of the two samples add, and each is inversely proportional to its size.
        size = 1 / (1 / test_size + 1 / calibration_size)
        low, high = compute_binomial_interval(rate, size, confidence)
        label = report.classes[index] if kind == "class" else None
        checks.append(CoverageCheck(kind, label, *map(float, (1 - alphas[index], rate, low, high))))
    return checks
