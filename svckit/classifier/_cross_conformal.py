"""Cross-conformal p-values (Vovk 2015): every row calibrates the model of the other folds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator

from svckit._blocks.context import FitContext
from svckit._blocks.dataset import RowDataset
from svckit._blocks.identity import RowIdentity
from svckit._fitting.presets import as_score, get_preset
from svckit._fitting.tuning import MethodPreset
from svckit._storage import Serializable, storable
from svckit._utils.sampling import rank_by_key
from svckit._utils.threads import map_blocks
from svckit.calibration._quantile import WeightedScores
from svckit.classifier._model import ClassifierModel, fit_estimator
from svckit.classifier._rows import select_rows
from svckit.predictor._selector import make_random_key
from svckit.scores import Score
from svckit.validation._logits import LogitMatrix

# A fold's score is tuned on this fraction of its training rows, sparing the first of each class.
_TUNING_FRACTION = 0.12
_RESERVED_ROWS = 4


@storable("classifier.fold", "model", "score", "seed", "tables")
@dataclass
class Fold(Serializable):
    """A model and a score that never saw the fold's rows, and the scores of those rows."""

    model: ClassifierModel
    score: Score
    seed: int
    #: One table for each coverage target, with the same scores and its own row weights.
    tables: list[WeightedScores]

    def read_rows(self, X: ArrayLike, labels: np.ndarray | None, n_jobs: int | None) -> RowDataset:
        matrix = LogitMatrix(self.model.compute_logits(X), are_probabilities=False)
        return RowDataset(matrix, labels, random_key=make_random_key(self.seed), n_jobs=n_jobs)


@dataclass(frozen=True)
class FoldFitter:
    """The inputs that all folds share."""

    estimator: BaseEstimator
    X: ArrayLike
    y: np.ndarray
    labels: np.ndarray
    identity: RowIdentity
    method: str | Score
    context: FitContext
    #: (targets, n) the weight of each row in each coverage target.
    row_weights: np.ndarray

    def fit_fold(self, is_held: np.ndarray) -> Fold:
        """Train and tune on the other rows, then score the rows `is_held`."""
        context, order = self.context, self.identity.order
        score = as_score(self.method)
        counts = np.bincount(self.labels[~is_held], minlength=context.n_classes)
        context = replace(context, train_counts=counts, prior=np.ones(len(counts)) / len(counts))
        preset = MethodPreset(score) if score else get_preset(str(self.method), context)
        is_tuning = self._select_tuning_rows(~is_held, preset, context)

        train = order[(~is_held & ~is_tuning)[order]]
        estimator = fit_estimator(self.estimator, self.X, self.y, train)
        train_counts = np.bincount(self.labels[train], minlength=context.n_classes)
        model = ClassifierModel.wrap(estimator, context.classes, train_counts)
        label_counts = None if context.importances is None else counts
        context = replace(context, prior=model.prior / model.prior.sum(), label_counts=label_counts)
        fold = Fold(model, preset.default, context.seed, [])
        tuning, held = (
            order[(mask & self.identity.is_distinct)[order]] for mask in (is_tuning, is_held)
        )
        if len(tuning):
            rows = fold.read_rows(select_rows(self.X, tuning), self.labels[tuning], None)
            fold.score = (
                preset.tune(context, rows) if preset.tune else fold.score.fit(context, rows)
            )
        else:
            fold.score = fold.score.fit(
                context, RowDataset(LogitMatrix(np.zeros((0, len(counts))), False))
            )
        rows = fold.read_rows(select_rows(self.X, held), self.labels[held], None)
        scores = rows.compute_column(fold.score.true_label)
        fold.tables = [WeightedScores(scores, weights[held]) for weights in self.row_weights]
        return fold

    def _select_tuning_rows(
        self, is_available: np.ndarray, preset: MethodPreset, context: FitContext
    ) -> np.ndarray:
        identity = self.identity
        is_required = preset.default.learns_from(context) != "nothing"
        candidates = np.flatnonzero(is_available & identity.is_distinct)
        keys = identity.make_generator(context.seed + 1).random(identity.observation_count)
        keys = keys[identity.ids[candidates]]
        is_surplus = rank_by_key(self.labels[candidates], keys) >= (
            1 if is_required else _RESERVED_ROWS
        )
        count = min(int(_TUNING_FRACTION * len(candidates)) + is_required, preset.max_rows)
        # The surplus rows have the largest keys of their class, so a new order is drawn among them.
        selected = candidates[is_surplus][np.argsort(keys[is_surplus] * 1e6 % 1)[:count]]
        is_useful = preset.tune is not None and len(selected) >= preset.count_min_rows(context)
        return np.isin(identity.ids, identity.ids[selected]) & (is_required or is_useful)


def compute_p_values(
    folds: Sequence[Fold], reserves: np.ndarray, X: ArrayLike, n_jobs: int | None
) -> np.ndarray:
    """Return the (n, K) p-values: the largest over the coverage targets.

    A target's p-value is its reserve, plus the weight of the rows whose score is at least the
    label's under the same fold's model.
    """
    scores = [
        fold.read_rows(X, None, n_jobs).compute_matrix(
            fold.score.all_labels, len(fold.model.prior), None
        )
        for fold in folds
    ]
    result = np.empty(scores[0].shape)

    def fill_block(block: slice) -> None:
        totals = [np.full(result[block].shape, reserve) for reserve in reserves]
        for fold, fold_scores in zip(folds, scores, strict=True):
            sorted_scores = fold.tables[0].scores
            counts = len(sorted_scores) - np.searchsorted(sorted_scores, fold_scores[block])
            for total, table in zip(totals, fold.tables, strict=True):
                total += table.tail[counts]
        result[block] = np.max(totals, axis=0).clip(max=1).round(12)

    map_blocks(fill_block, len(result), result.shape[1], n_jobs)
    return result


def bound_miss_rate(alpha: float, row_count: int, fold_count: int) -> float:
    """Return the proved bound on the marginal miss rate, which is slightly above 2 * alpha.

    The p-value is a linear function of a weighted mean of valid p-values, one per fold, and twice
    such a mean is valid (Vovk and Wang 2020).
    """
    return min(1.0, 2 * (alpha * (row_count + 1) + fold_count - 1) / (row_count + fold_count))
