"""Certify a confidence threshold with Learn-then-Test (Angelopoulos et al. 2021)."""

from typing import NamedTuple

import numpy as np
from scipy.special import bdtr, betaincinv, expit

_MAX_THRESHOLDS = 400
# The error budget of each start, by its answer rate relative to the most promising threshold.
_START_WEIGHTS = {0.25: 0.1, 0.5: 0.15, 1.0: 0.65, 2.0: 0.1}


class Certificate(NamedTuple):
    #: The loosest certified threshold, or inf if there is none.
    threshold: float
    #: The highest precision that one of the starts supports.
    best_precision: float


def plan_tests(
    log_odds: np.ndarray, is_correct: np.ndarray, precision: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return thresholds from strict to loose, and each one's share of the error budget.

    The arguments come from tuning rows. A start that is too strict has too few rows to pass, so
    most of the budget goes to the threshold with the largest expected z-score.
    """
    order = np.argsort(-log_odds, stable=True)
    row_counts = np.arange(1, len(order) + 1)
    # The fitted probability smooths the few errors among the most confident rows.
    errors = np.cumsum(1 - (expit(log_odds) + is_correct)[order] / 2)
    z_scores = ((1 - precision) * row_counts - errors) / np.sqrt(row_counts)
    if z_scores.max() <= 0:  # unattainable: maximize the precision instead
        z_scores = -(errors + 2 * np.sqrt(errors + 1)) / row_counts
    starts = ((z_scores.argmax() + 1) * np.array(list(_START_WEIGHTS))).astype(int)
    candidates = np.append(log_odds[order], -np.inf)
    start_thresholds = candidates[starts.clip(max=len(order))]
    spaced = candidates[:: -(-len(order) // _MAX_THRESHOLDS)]
    thresholds = np.unique(np.concatenate([spaced, start_thresholds, [-np.inf]]))
    indices = np.searchsorted(thresholds, start_thresholds)
    weights = np.bincount(indices, list(_START_WEIGHTS.values()), len(thresholds))
    return thresholds[::-1], weights[::-1]


def certify_threshold(
    log_odds: np.ndarray,
    is_correct: np.ndarray,
    thresholds: np.ndarray,
    budgets: np.ndarray,
    precision: float,
    is_repeat: np.ndarray | None = None,
) -> Certificate:
    """Test the thresholds in order on calibration rows, with the fallback procedure (Wiens 2003).

    A passed test hands its level on to the next, and a failed one loses it. The probability of
    passing any threshold whose precision is too low is at most ``budgets.sum()``, whether or not
    precision is monotone in the threshold. The rows `is_repeat` may be copies or independent
    draws, so a test must pass both without and with them.
    """

    def count_answers(mask: np.ndarray) -> np.ndarray:
        return np.count_nonzero(mask) - np.searchsorted(np.sort(log_odds[mask]), thresholds)

    samples = [np.ones_like(is_correct)]
    if is_repeat is not None and is_repeat.any():
        samples.append(~is_repeat)
    row_counts = np.array([count_answers(mask) for mask in samples])
    error_counts = np.array([count_answers(mask & ~is_correct) for mask in samples])
    p_values = bdtr(error_counts, row_counts, 1 - precision).max(axis=0)
    level, certified = 0.0, np.inf
    for threshold, p_value, budget in zip(thresholds, p_values, budgets, strict=True):
        level += budget
        if level > 0 and p_value <= level:
            certified = float(threshold)
        else:
            level = 0.0
    # Clopper-Pearson lower bounds, which are the precisions at which each start would pass.
    is_start = (budgets > 0) & (row_counts > error_counts).all(axis=0)
    bounds = betaincinv(
        (row_counts - error_counts)[:, is_start], error_counts[:, is_start] + 1, budgets[is_start]
    )
    return Certificate(certified, float(bounds.min(axis=0).max(initial=0)))
