"""Thresholds that are fixed, or that target a mean set size instead of a coverage."""

import threading
from typing import Self

import numpy as np

from svckit._blocks.context import FitContext
from svckit._blocks.rows import Rows
from svckit._blocks.sampling import subsample_rows
from svckit._storage import storable
from svckit._utils.arrays import to_numpy
from svckit.calibration._base import Calibration, ScoredRows
from svckit.calibration._guarantee import Guarantee

# The most scores held in memory. Rows beyond that are subsampled, which leaves the mean size
# accurate to a fraction of a percent.
_MAX_SCORE_COUNT = 1_000_000


@storable("calibration.fixed_threshold", "threshold_")
class FixedThreshold(Calibration[float]):
    """One threshold that does not depend on an error rate. `rule` describes the sets."""

    name = "a rule without an error rate"
    needs_labels = False
    has_alpha = False
    assumes_independence = False

    def __init__(self, threshold: float = 0.0, rule: str = "") -> None:
        self.threshold = threshold
        self.rule = rule

    def fit(self, task: FitContext, sample: ScoredRows, held_out: ScoredRows) -> Self:
        self.threshold_ = float(self.threshold)
        sample.rows.check()
        return self

    def thresholds(self, alpha: float) -> float:
        return self.threshold_

    def guarantee(self, alpha: float, classes: np.ndarray) -> Guarantee:
        return Guarantee(f"No coverage guarantee: {self.rule}.")


@storable("calibration.mean_size")
class MeanSize(FixedThreshold):
    """The largest threshold at which the fitted rows' mean set size is at most `size`."""

    name = "size="

    def __init__(self, size: float = 1.0) -> None:
        self.size = size

    def fit(self, task: FitContext, sample: ScoredRows, held_out: ScoredRows) -> Self:
        if len(sample.rows) * self.size > _MAX_SCORE_COUNT:
            sample.rows.check()
        self.threshold_ = find_size_threshold(sample, self.size, task)
        return self

    def guarantee(self, alpha: float, classes: np.ndarray) -> Guarantee:
        return Guarantee(
            f"No coverage guarantee: sets hold {self.size:g} labels on average (fewer where scores "
            "tie), on rows like those given to fit.",
            "size",
        )


def find_size_threshold(sample: ScoredRows, size: float, context: FitContext) -> float:
    """Select the (n * size)-th smallest of all scores, in one pass and bounded memory."""
    dataset = subsample_rows(sample.rows, max(100, int(_MAX_SCORE_COUNT / size)), context.seed)
    rank = max(1, round(len(dataset) * size))
    candidates: list[np.ndarray] = []
    candidate_count, bound, lock = 0, np.inf, threading.Lock()

    def select_smallest() -> np.ndarray:
        values = np.concatenate(candidates)
        return np.partition(values, rank)[: rank + 1] if len(values) > rank else values

    def collect_candidates(rows: Rows, _: slice) -> None:
        nonlocal candidate_count, bound
        scores = to_numpy(sample.score.lowest(rows, bound))
        if not context.allow_empty:
            scores = scores.copy()
            scores[np.arange(len(scores)), scores.argmin(axis=1)] = -np.inf
        scores = scores[scores < bound]
        with lock:
            candidates.append(scores)
            candidate_count += len(scores)
            if candidate_count > 2 * rank:
                candidates[:] = [select_smallest()]
                candidate_count, bound = rank + 1, float(candidates[0][-1])

    dataset.map(collect_candidates, in_process=True)
    values = select_smallest()
    if len(values) > rank:
        values = values[values < values[-1]]  # excludes all ties with the first surplus label
    return float(values.max(initial=-np.inf))
