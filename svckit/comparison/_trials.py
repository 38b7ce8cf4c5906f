"""Evaluate many fitted predictors in two passes, sharing each block's softmax and sort."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from svckit._blocks.dataset import RowDataset
from svckit._blocks.identity import identify_rows
from svckit._blocks.rows import Rows
from svckit._utils.arrays import count_true, gather_columns, to_numpy
from svckit._utils.typing import Array
from svckit.calibration import Guarantee
from svckit.evaluation import Report
from svckit.metrics import CoverageSizeCurve
from svckit.metrics._curves import find_thresholds
from svckit.predictor._selector import SetSelector
from svckit.scores import LAC, Score

CURVE_LEVELS = (0.5, 0.7, 0.8, 0.9, 0.95, 0.98)
# Per-class thresholds cannot be swept as one, so alpha is swept instead.
_SWEPT_ALPHAS = (0.6, 0.45, 0.3, 0.2, 0.14, 0.1, 0.07, 0.05, 0.03, 0.02, 0.01, 0.005, 0.002)

#: Maps a block of rows to a host array with one row each.
type BlockFunction = Callable[[Rows], np.ndarray]


@dataclass(frozen=True)
class Trial:
    """The result of one method on one split."""

    report: Report
    guarantee: Guarantee
    macro_curve: CoverageSizeCurve
    joint_curve: CoverageSizeCurve

    def interpolate_size(self, level: float, is_joint: bool) -> float:
        """Return the mean size at a coverage. The curve is extended to full sets at coverage 1."""
        curve = self.joint_curve if is_joint else self.macro_curve
        coverages = np.append(curve.coverages, 1 + 1e-9)
        sizes = np.append(curve.sizes, self.report.n_classes).clip(min=1e-9)
        return float(np.exp(np.interp(level, coverages, np.log(sizes))))


def run_trials(
    selectors: Sequence[SetSelector],
    test: RowDataset,
    level: float,
    curve_levels: Sequence[float],
    unswept_selectors: Sequence[SetSelector] = (),
) -> tuple[list[Trial], list[Report]]:
    """Return a trial for each of `selectors`, and a report for each of `unswept_selectors`."""
    assert test.labels is not None
    # No threshold covers a row whose class has no column, so the sweeps omit those rows.
    is_swept = np.append(selectors[0].schema.has_column, False)[test.labels]
    if not is_swept.any():
        raise ValueError("No test row has a label that the model has a column for.")
    swept_rows = test.take(np.flatnonzero(is_swept))
    evaluated = _memoize_scores([*selectors, *unswept_selectors])
    sweeps = _plan_sweeps(evaluated[: len(selectors)], swept_rows, level, curve_levels)
    tasks = [(selector, partial(_count_hits_and_sizes, selector)) for selector in evaluated]
    results = _map_shared_blocks(test, [*((s.selector, s.measure_block) for s in sweeps), *tasks])
    ids = identify_rows(test).ids
    reports = [
        selector.make_report(result[:, 0], result[:, 1], test.labels, ids)
        for selector, result in zip(evaluated, results[len(sweeps) :], strict=True)
    ]
    trials = [
        Trial(report, sweep.selector.guarantee, *sweep.make_curves(result[is_swept]))
        for sweep, report, result in zip(sweeps, reports, results, strict=False)
    ]
    return trials, reports[len(sweeps) :]


class _MemoizedScore(Score):
    """Computes the scores of a block once, for all the thresholds that are applied to it."""

    def __init__(self, score: Score) -> None:
        self.score = score

    def all_labels(self, rows: Rows) -> Array:
        # One entry per block bounds the memory, since the tasks of a score run consecutively.
        if vars(rows).get("_memoized_score") is not self:
            vars(rows).update(_memoized_scores=self.score.all_labels(rows), _memoized_score=self)
        return vars(rows)["_memoized_scores"]

    def true_label(self, rows: Rows) -> Array:
        return self.score.true_label(rows)

    def order(self, rows: Rows) -> Array:
        return self.score.order(rows)


class _ThresholdSweep:
    """Set sizes at the thresholds that reach each level on the test rows."""

    def __init__(
        self,
        selector: SetSelector,
        true_scores: np.ndarray,
        labels: np.ndarray,
        level: float,
        curve_levels: Sequence[float],
    ) -> None:
        self.selector, self.true_scores, self.labels = selector, true_scores, labels
        joint, _ = find_thresholds(-true_scores, labels, np.array([level, *curve_levels]), "joint")
        macro, _ = find_thresholds(-true_scores, labels, np.array([level]), macro=True)
        self.thresholds = np.unique(-np.concatenate([joint, macro])).astype(np.float64)

    def measure_block(self, rows: Rows) -> np.ndarray:
        return to_numpy(self.selector.score.sizes(rows, self.thresholds)).astype(np.int32)

    def make_curves(self, sizes: np.ndarray) -> tuple[CoverageSizeCurve, CoverageSizeCurve]:
        sizes = sizes.clip(min=0 if self.selector.allow_empty else 1)
        hits = self.true_scores[:, None] <= self.thresholds
        return _make_curves(hits, sizes, self.labels, -self.thresholds)


class _AlphaSweep:
    """Hits and set sizes at a grid of error rates."""

    def __init__(self, selector: SetSelector, labels: np.ndarray) -> None:
        self.selector, self.labels = selector, labels
        self.variants = [selector.with_alpha(alpha) for alpha in _SWEPT_ALPHAS]
        for variant in self.variants:
            _ = variant.thresholds  # cached before the threads start

    def measure_block(self, rows: Rows) -> np.ndarray:
        # The largest sets first, so that their ranking is deep enough for the others.
        results = [_count_hits_and_sizes(variant, rows) for variant in reversed(self.variants)]
        return np.stack(results[::-1], axis=2)

    def make_curves(self, results: np.ndarray) -> tuple[CoverageSizeCurve, CoverageSizeCurve]:
        return _make_curves(results[:, 0], results[:, 1], self.labels, np.array(_SWEPT_ALPHAS))


def _memoize_scores(selectors: Sequence[SetSelector]) -> list[SetSelector]:
    """Wrap the scores that compute all labels for each threshold. Ranked scores do not."""
    wrappers = {
        id(score): _MemoizedScore(score)
        for score in (selector.score for selector in selectors)
        if isinstance(score, LAC) or type(score).sets is Score.sets
    }
    return [replace(s, score=wrappers.get(id(s.score), s.score)) for s in selectors]


def _plan_sweeps(
    selectors: Sequence[SetSelector], rows: RowDataset, level: float, curve_levels: Sequence[float]
) -> list[_ThresholdSweep | _AlphaSweep]:
    assert rows.labels is not None
    pooled = [s for s in selectors if isinstance(s.calibration.get_threshold(s.thresholds), float)]
    tasks = [(selector, partial(_compute_true_scores, selector)) for selector in pooled]
    true_scores = dict(zip(pooled, _map_shared_blocks(rows, tasks), strict=True))
    return [
        _ThresholdSweep(selector, true_scores[selector][:, 0], rows.labels, level, curve_levels)
        if selector in true_scores
        else _AlphaSweep(selector, rows.labels)
        for selector in selectors
    ]


def _make_curves(
    hits: np.ndarray, sizes: np.ndarray, labels: np.ndarray, thresholds: np.ndarray
) -> tuple[CoverageSizeCurve, CoverageSizeCurve]:
    """Return the macro and the joint curve, from (n, m) hits and sizes."""
    class_rows = np.bincount(labels)
    # Counting per class first makes the sums independent of the row order.
    class_hits = np.array([np.bincount(labels, column) for column in hits.T])
    macro = (class_hits / class_rows.clip(min=1)).sum(axis=1) / np.count_nonzero(class_rows)
    joint, mean_sizes = np.minimum(macro, hits.mean(axis=0)), sizes.mean(axis=0)
    return (
        CoverageSizeCurve(mean_sizes, macro, thresholds),
        CoverageSizeCurve(mean_sizes, joint, thresholds, "joint"),
    )


def _compute_true_scores(selector: SetSelector, rows: Rows) -> np.ndarray:
    return to_numpy(selector.score.true_label(rows))


def _count_hits_and_sizes(selector: SetSelector, rows: Rows) -> np.ndarray:
    sets = selector.select(rows)
    columns = gather_columns(sets, rows.labels), count_true(sets)
    return np.concatenate([to_numpy(column) for column in columns], axis=1, dtype=np.int32)


def _map_shared_blocks(
    dataset: RowDataset, tasks: Sequence[tuple[SetSelector, BlockFunction]]
) -> list[np.ndarray]:
    """Apply each function to all blocks. Selectors with the same adjusters share each block."""
    groups: dict[Hashable, list[int]] = {}
    first_uses: dict[int, int] = {}
    for index, (selector, _) in enumerate(tasks):
        first_uses.setdefault(id(selector.score), index)
        key = (*map(id, selector.adjusters), selector.random_key)
        groups.setdefault(key, []).append(index)
    results: dict[int, np.ndarray] = {}
    for indices in groups.values():
        indices.sort(key=lambda index: first_uses[id(tasks[index][0].score)])
        functions = [tasks[index][1] for index in indices]
        blocks = tasks[indices[0]][0].attach_parts(dataset).map(partial(_apply_all, functions))
        results |= zip(indices, map(np.concatenate, zip(*blocks, strict=True)), strict=True)
    return [results[index] for index in range(len(tasks))]


def _apply_all(functions: Sequence[BlockFunction], rows: Rows, _: slice) -> list[np.ndarray]:
    return [function(rows) for function in functions]
