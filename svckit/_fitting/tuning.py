"""Choose among scores on the tuning rows."""

from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import cached_property
from typing import NamedTuple

import numpy as np

from svckit._blocks.context import FitContext
from svckit._blocks.dataset import RowDataset
from svckit._blocks.rows import Rows
from svckit._utils.threads import BLOCK_VALUES
from svckit.calibration import ScoredRows
from svckit.calibration._quantile import ROUNDING_TOLERANCE, WeightedScores
from svckit.calibration._size import find_size_threshold
from svckit.scores import Score
from svckit.scores._ranked_base import count_set_sizes, score_true_labels

# Scores are compared at these powers of the target coverage, since one level alone is noisy.
_COVERAGE_EXPONENTS = np.array([0.75, 1.0, 1.4])
# The candidates' sizes are paired, so this many rows rank them as well as all rows do.
_MAX_SIZE_ROWS = 300


class MethodPreset(NamedTuple):
    """A default score, and how to tune it if there are enough rows."""

    default: Score
    tune: Callable[[FitContext, RowDataset], Score] | None = None
    #: The fraction of the rows that is held out.
    fraction: float = 0.3
    #: Further tuning rows do not help, and calibrate instead.
    max_rows: int = 1000
    #: With fewer tuning rows, the default is used. None requires 100 rows and 5 expected misses.
    min_rows: int | None = None
    needs_size: bool = False
    #: Returns the preset for one fit, if that depends on the target.
    configure: Callable[[FitContext], MethodPreset] | None = None

    def count_min_rows(self, context: FitContext) -> int:
        return self.min_rows or max(100, round(5 / context.alpha))


class _SingleBlockDataset(RowDataset):
    """A small dataset that is read once, so that its passes share the block's cached arrays."""

    @cached_property
    def _block(self) -> Rows:
        return self.read()

    def map[T](self, function: Callable[[Rows, slice], T], in_process: bool = False) -> list[T]:
        with np.errstate(over="ignore", under="ignore"):
            return [function(self._block, slice(0, len(self)))]


def cache_if_small(dataset: RowDataset) -> RowDataset:
    """Return a dataset that is faster to pass over several times, if it fits in one block."""
    is_small = len(dataset) * dataset.outputs.n_columns <= BLOCK_VALUES
    if is_small and isinstance(dataset.outputs.values, np.ndarray):
        return _SingleBlockDataset(**{f.name: getattr(dataset, f.name) for f in fields(dataset)})
    return dataset


def compute_true_label_scores(scores: Sequence[Score], dataset: RowDataset) -> np.ndarray:
    """Return the (n, m) true-label scores of m scores, which share the work on each block."""
    return dataset.collect(lambda rows: rows.xp.concat(score_true_labels(scores, rows), axis=1))


def compute_set_sizes(
    scores: Sequence[Score], thresholds: np.ndarray, dataset: RowDataset
) -> np.ndarray:
    """Return the (n, m, t) set sizes of m scores, each at its own t thresholds."""
    sizes = dataset.collect(
        lambda rows: rows.xp.concat(count_set_sizes(scores, rows, thresholds), axis=1)
    )
    return sizes.reshape(-1, *thresholds.shape)


def compute_tuning_thresholds(
    true_scores: np.ndarray, weights: np.ndarray, alphas: np.ndarray
) -> np.ndarray:
    """Return each column's weighted quantiles. Tuning needs no finite-sample correction."""
    if weights.min() < weights.max():
        return np.array([WeightedScores(s, weights).find_threshold(alphas) for s in true_scores.T])
    ranks = -1 - (alphas * len(weights) * (1 + ROUNDING_TOLERANCE)).astype(int)
    return np.sort(true_scores.T).take(ranks.clip(-len(weights)), axis=1).astype(np.float64)


def select_best_score(
    candidates: Sequence[Score], context: FitContext, dataset: RowDataset
) -> Score:
    """Return the score with the smallest sets at `alpha`, or the best coverage at `size`."""
    assert dataset.labels is not None
    scores = [candidate.fit(context, dataset) for candidate in candidates]
    weights = context.compute_row_weights(dataset.labels)
    true_scores = compute_true_label_scores(scores, dataset)
    if context.size is not None:
        limits = [
            find_size_threshold(ScoredRows(dataset, s), context.size, context) for s in scores
        ]
        return scores[np.argmax(weights @ (true_scores <= limits))]
    alphas = 1 - (1 - context.alpha) ** _COVERAGE_EXPONENTS
    thresholds = compute_tuning_thresholds(true_scores, weights, alphas)
    if len(dataset) > _MAX_SIZE_ROWS:
        dataset = dataset.take(np.arange(_MAX_SIZE_ROWS))  # the rows are in random order
    sizes = compute_set_sizes(scores, thresholds, dataset)
    sizes = sizes if context.allow_empty else np.maximum(sizes, 1)
    return scores[sizes.sum(axis=0, dtype=np.float64).prod(axis=1).argmin()]


def find_typical_rank(context: FitContext, dataset: RowDataset) -> int:
    """Return the 1 - alpha quantile of the true label's rank, or the target size."""
    if context.size is not None:
        return max(1, round(context.size))
    assert dataset.labels is not None
    ranks, weights = (
        dataset.collect(lambda rows: rows.label_rank),
        context.compute_row_weights(dataset.labels),
    )
    return int(compute_tuning_thresholds(ranks, weights, np.array([context.alpha])).item())
