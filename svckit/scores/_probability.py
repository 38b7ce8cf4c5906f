"""Scores that are functions of the labels' probabilities."""

import math
from functools import partial
from typing import Any, Self

import numpy as np

from svckit._blocks.context import FitContext, LearnsFrom
from svckit._blocks.dataset import RowDataset
from svckit._blocks.rows import RandomKey, Rows
from svckit._blocks.single_row import SingleRow
from svckit._storage import Field, storable
from svckit._utils.arrays import (
    assign_column,
    compute_row_max,
    count_true,
    gather_columns,
    get_namespace,
    get_widest_float,
    to_same_device,
)
from svckit._utils.typing import Array
from svckit.scores._base import Score, Threshold, apply_mask
from svckit.validation import (
    CountsLike,
    align_counts,
    check_number,
    check_positive,
    compute_class_prior,
)

# Below this threshold, rounding errors would leave too many top labels undecided by screening.
_MIN_SCREENED_THRESHOLD = 2e-3


@storable("score.lac")
class LAC(Score):
    """Least ambiguous set-valued classifier: the score 1 - p.

    It is computed as -log p, which gives the same sets and does not round rare classes to 1.
    `threshold_` and `conformity` are on that scale.

    References
    ----------
    M. Sadinle, J. Lei and L. Wasserman. Least Ambiguous Set-Valued Classifiers with Bounded Error
    Levels. JASA, 2019. https://arxiv.org/abs/1609.00451

    Examples
    --------
    >>> from svckit import SetPredictor
    >>> probabilities = [[0.6, 0.3, 0.1], [0.2, 0.7, 0.1], [0.1, 0.5, 0.4]]
    >>> SetPredictor(LAC(), alpha=0.25).fit(probabilities, [0, 1, 2]).predict([[0.5, 0.45, 0.05]])
    array([[ True,  True, False]])
    """

    def all_labels(self, rows: Rows) -> Any:
        return rows.gaps + rows.top_surprisal

    def true_label(self, rows: Rows) -> Any:
        return rows.label_gap + rows.top_surprisal

    def sets(self, rows: Rows, threshold: Threshold) -> Any:
        if not (self._is_plain() and isinstance(threshold, float)):
            return super().sets(rows, threshold)
        limit = float(threshold)
        if not _MIN_SCREENED_THRESHOLD < limit < math.inf:
            return rows.select_by_surprisal(limit)

        def compute_cutoffs(weights: Array, totals: Array, error: float) -> tuple[Any, Any]:
            return totals * math.exp(-limit - error), totals * math.exp(error - limit)

        return rows.screen_sets(compute_cutoffs, lambda rows: rows.select_by_surprisal(limit))

    def select_single_row(
        self, logits: np.ndarray, threshold: float, random_key: RandomKey | None
    ) -> np.ndarray | None:
        if not (self._is_plain() and (row := SingleRow(logits[0])).is_regular):
            return None
        scores = row.gaps
        scores += np.float32(np.log1p(row.odds_against_top))
        return (scores <= float(threshold))[None]

    def order(self, rows: Rows) -> Any:
        return rows.gaps

    def to_published(self, scores: Array) -> Any:
        xp = get_namespace(scores)
        return -xp.exp(-xp.astype(scores, get_widest_float(scores)))

    def from_published(self, values: np.ndarray) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return -np.log(np.abs(np.minimum(values, 0)))

    def upper_bound(self, n_classes: int) -> float:
        return 0.0

    def estimate_workspace(self, n_classes: int, threshold: object = None) -> int:
        if not self._is_plain():
            return super().estimate_workspace(n_classes, threshold)
        return 6 if threshold is None or isinstance(threshold, float) else 24

    def _is_plain(self) -> bool:
        """Return whether the score is -log p, and not a subclass's variation of it."""
        return type(self).all_labels is LAC.all_labels


@storable("score.pas", "offsets_")
class PAS(LAC):
    """Prevalence-adjusted softmax: the score ``-importance * p / prior``, computed in logs.

    Parameters
    ----------
    prior : array-like of shape (K,) or mapping, optional
        The class counts or frequencies that the logits reflect. By default the predictor's
        `logit_prior` or `train_counts`, or else the model's mean prediction on held-out rows.
    importances : array-like of shape (K,) or mapping, optional
        The weight of each class, which makes this WPAS. By default those of the coverage.
    exponent : float, default=1.0
        The power of the prior; 0 gives `LAC`.
    temperature : float, default=1.0
        Divides the logits.

    Attributes
    ----------
    offsets_ : ndarray of shape (K,)
        Added to each class's -log p.

    References
    ----------
    T. Ding, J.-B. Fermanian and J. Salmon. Conformal Prediction for Long-Tailed Classification.
    2025. https://arxiv.org/abs/2507.06867
    """

    def __init__(
        self,
        prior: CountsLike | None = None,
        importances: CountsLike | None = None,
        exponent: float = 1.0,
        temperature: float = 1.0,
    ) -> None:
        self.prior = prior
        self.importances = importances
        self.exponent = exponent
        self.temperature = temperature

    def learns_from(self, task: FitContext) -> LearnsFrom:
        return "logits" if self.prior is None and task.prior is None else "nothing"

    def fit(self, task: FitContext, held_out: RowDataset) -> Self:
        check_positive("temperature", self.temperature)
        exponent = check_number("exponent", self.exponent)
        offsets = exponent * np.log(resolve_prior(self.prior, task, held_out))
        importances = task.importances
        if self.importances is not None:
            importances = align_counts(
                self.importances, task.n_classes, task.classes, "importances"
            )
        if importances is not None:
            offsets -= compute_log_importances(importances)
        self.offsets_ = (offsets - offsets.min()).astype(np.float32)
        return self

    def all_labels(self, rows: Rows) -> Any:
        scores = super().all_labels(rows.at_temperature(self.temperature))
        scores += to_same_device(self.offsets_, scores)
        return scores

    def true_label(self, rows: Rows) -> Any:
        scores = super().true_label(rows.at_temperature(self.temperature))
        return scores + to_same_device(self.offsets_, scores)[rows.labels]

    def order(self, rows: Rows) -> Any:
        return self.all_labels(rows)


@storable("score.margin", Field("max_gap", v1_value=None))
class Margin(Score):
    """The largest probability of any other class, minus the label's own probability.

    A label whose probability is negligible no longer affects that difference, so on very sharp
    logits all such labels would tie and the sets would be full. A label more than `max_gap` below
    the top logit is therefore scored ``2 - max_gap / gap``, which exceeds every margin.

    Parameters
    ----------
    max_gap : float or None, default=25.0
        In nats; the default is a probability ratio of 1.4e-11. None gives the plain margin.

    References
    ----------
    T. Löfström, H. Boström, H. Linusson and U. Johansson. Bias Reduction through Conditional
    Conformal Prediction. Intelligent Data Analysis 19(6), 2015.
    """

    def __init__(self, max_gap: float | None = 25.0) -> None:
        self.max_gap = max_gap

    def fit(self, task: FitContext, held_out: RowDataset) -> Self:
        if self.max_gap is not None:
            check_positive("max_gap", self.max_gap)
        return self

    def all_labels(self, rows: Rows) -> Any:
        scores = self._compute_margins(rows, rows.all_units)
        top_column, top_score = self._score_top_label(rows)
        assign_column(scores, top_column, top_score)
        return apply_mask(rows, self._score_distant_labels(rows, rows.gaps, scores))

    def true_label(self, rows: Rows) -> Any:
        if type(self).all_labels is not Margin.all_labels:
            return super().true_label(rows)
        xp, gap = rows.xp, rows.label_gap
        # One of the two gaps is 0: that of the top label.
        scores = self._compute_margins(rows, rows.units_of(gap + rows.other_label_gap))
        scores = xp.where(gap > 0, scores, -scores)
        return xp.where(gap < np.inf, self._score_distant_labels(rows, gap, scores), np.inf)

    def sets(self, rows: Rows, threshold: Threshold) -> Any:
        if not self._is_moderate(threshold):
            return super().sets(rows, threshold)
        limit = float(threshold)
        compute_cutoffs = partial(self._compute_cutoffs, limit)
        return rows.screen_sets(compute_cutoffs, lambda rows: self._select_labels(rows, limit))

    def select_single_row(
        self, logits: np.ndarray, threshold: float, random_key: RandomKey | None
    ) -> np.ndarray | None:
        is_supported = self._is_moderate(threshold) and threshold >= 0
        if not (is_supported and (row := SingleRow(logits[0])).is_regular):
            return None
        margins = (row.unit - row.all_units) * np.float32(row.per_unit)
        return ((margins <= float(threshold)) & (row.gaps <= self.max_gap))[None]

    def _is_moderate(self, threshold: Threshold) -> bool:
        """Return whether `threshold` is a scalar that admits no distant label."""
        is_plain = type(self) is Margin and self.max_gap is not None
        return is_plain and isinstance(threshold, float) and threshold < 0.9999

    def _select_labels(self, rows: Rows, threshold: float) -> Any:
        if threshold < 0:
            return super().sets(rows, threshold)
        sets = rows.gaps <= self.max_gap
        sets &= self._compute_margins(rows, rows.all_units) <= threshold
        return sets

    def _compute_cutoffs(
        self, threshold: float, weights: np.ndarray, totals: np.ndarray, error: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """The `CutoffFunction` of a moderate threshold."""
        top = competitor = compute_row_max(weights)
        errors = 2 * error * top
        if threshold < 0:  # only a top label can pass, by its lead over the runner-up
            is_lower = weights < top
            is_tied = count_true(is_lower) < weights.shape[1] - 1
            competitor = np.where(is_tied, top, compute_row_max(weights * is_lower))
        cutoffs = competitor - threshold * totals
        floors = top * math.exp(-self.max_gap)  # type: ignore[operator]
        lower = np.maximum(cutoffs - errors, floors * (1 - error))
        return lower, np.maximum(cutoffs + errors, floors * (1 + error))

    def upper_bound(self, n_classes: int) -> float:
        return 1.0 if self.max_gap is None else 2.0

    def _compute_margins(self, rows: Rows, units: Array) -> Any:
        """Return the top probability minus the probability of these units of mass."""
        margins = rows.unit - units
        margins *= rows.xp.astype(rows.per_unit, rows.xp.float32)
        return margins

    def _score_top_label(self, rows: Rows) -> tuple[Any, Any]:
        """Return the top label's column and its score, which is minus that of the runner-up."""
        xp, gaps = rows.xp, rows.xp.asarray(rows.gaps, copy=True)
        top_column = xp.argmin(gaps, axis=1, keepdims=True)
        assign_column(gaps, top_column, np.inf)
        runner_up_gap = gather_columns(gaps, xp.argmin(gaps, axis=1, keepdims=True))
        return top_column, -self._compute_margins(rows, rows.units_of(runner_up_gap))

    def _score_distant_labels(self, rows: Rows, gaps: Array, margins: Array) -> Any:
        if self.max_gap is None:
            return margins
        max_gap = float(self.max_gap)
        return rows.xp.where(gaps > max_gap, 2 - max_gap / gaps.clip(min=max_gap), margins)


def resolve_prior(prior: CountsLike | None, context: FitContext, dataset: RowDataset) -> np.ndarray:
    """Return `prior` if given, else the context's, else the model's mean prediction."""
    if prior is not None:
        return compute_class_prior(align_counts(prior, context.n_classes, context.classes, "prior"))
    return estimate_implied_prior(dataset) if context.prior is None else context.prior


def estimate_implied_prior(dataset: RowDataset, temperature: float = 1.0) -> np.ndarray:
    """Return the model's mean prediction, smoothed for classes that it never predicts."""

    def sum_probabilities(rows: Rows) -> Any:
        probabilities = rows.at_temperature(temperature).probabilities
        return probabilities.sum(axis=0, keepdims=True, dtype=rows.wide_float)

    totals = dataset.collect(sum_probabilities).sum(axis=0, dtype=np.float64)
    totals += 0.01 * min(1.0, len(dataset) / len(totals))
    return totals / totals.sum()


def compute_log_importances(importances: np.ndarray) -> np.ndarray:
    """Return the logarithms of the relative importances, with a finite floor for zeros."""
    return np.log(np.maximum(importances / importances.max(), 1e-30))
