"""Marginal coverage, on average over calibration sets or for most of them."""

from typing import Self

import numpy as np

from svckit._blocks.context import FitContext
from svckit._blocks.rows import Rows
from svckit._storage import storable
from svckit.calibration._base import Calibration, ClassThresholds, ScoredRows
from svckit.calibration._guarantee import (
    Caveat,
    Guarantee,
    explain_full_sets,
    format_confidence,
    format_level,
    make_class_wise_guarantee,
)
from svckit.calibration._quantile import (
    GroupedScores,
    compute_p_values,
    count_allowed_misses,
    count_required_class_rows,
    count_required_rows,
)
from svckit.validation import check_rate

_FLOAT32_NOISE_FACTOR = 1 + 5e-7


@storable("calibration.marginal", "scores_")
class Marginal(Calibration[float]):
    """Split conformal prediction: coverage on average over rows.

    Attributes
    ----------
    scores_ : ndarray of shape (n,)
        The sorted true-label scores of the calibration rows.

    References
    ----------
    V. Vovk, A. Gammerman and G. Shafer, "Algorithmic Learning in a Random World", Springer, 2005.
    """

    name = "marginal"

    @property
    def supports_confidence(self) -> bool:
        return True

    def fit(self, task: FitContext, sample: ScoredRows, held_out: ScoredRows) -> Self:
        scores = sample.scores
        if sample.is_exchangeable is not None:
            scores = scores[sample.is_exchangeable]
        self.scores_ = scores = np.sort(scores)
        if sample.rows.outputs.are_probabilities and scores.dtype == np.float32 and len(scores):
            # Equal probabilities, such as a forest's, differ in their last bits after the softmax.
            # Raise tied scores above that noise, so that a threshold admits all of them.
            raised = np.where(scores > 0, scores * _FLOAT32_NOISE_FACTOR, scores)
            is_close = np.concatenate([[False], scores[1:] <= raised[:-1], [False]])
            self.scores_ = np.sort(np.where(is_close[1:] | is_close[:-1], raised, scores))
        return self

    def thresholds(self, alpha: float) -> float:
        misses = int(count_allowed_misses(len(self.scores_), alpha, self.split_delta()))
        return float(self.scores_[-misses]) if misses else np.inf

    def p_values(self, scores: np.ndarray, rows: Rows) -> np.ndarray:
        tail_counts = len(self.scores_) - np.searchsorted(self.scores_, scores)
        return compute_p_values(tail_counts, len(self.scores_), self.split_delta())

    def guarantee(self, alpha: float, classes: np.ndarray) -> Guarantee:
        return Guarantee(
            f"Marginal coverage: a set holds the true class at least {format_level(1 - alpha)} of "
            f"the time, on average over new rows drawn like the {len(self.scores_):,} that "
            f"calibrated it.{format_confidence(self.confidence_)} There is no per-class "
            "guarantee, and rare classes may get far less.",
            "marginal",
            1 - alpha,
            self._find_caveat(alpha),
            confidence=self.confidence_,
        )

    def _find_caveat(self, alpha: float) -> Caveat | None:
        if Marginal.thresholds(self, alpha) < np.inf:
            return None
        required = count_required_rows(alpha, self.split_delta())
        return explain_full_sets(np.inf, len(self.scores_), required)


@storable("calibration.pac", "table_")
class PAC(Calibration[ClassThresholds]):
    """Coverage that holds for most calibration sets, not only on average.

    It gives the thresholds of "marginal" or "class_wise" with ``confidence=1 - delta``.

    Parameters
    ----------
    delta : float, default=0.1
        The probability, over the calibration rows, that the coverage is below the level. The
        predictor's `confidence` overrides it.
    class_wise : bool, default=False
        Guarantee the level for all classes at once, each calibrated separately at `delta` / K.

    Attributes
    ----------
    table_ : GroupedScores
        The sorted true-label scores, in one group or one per class.

    References
    ----------
    V. Vovk, "Conditional Validity of Inductive Conformal Predictors", Asian Conference on Machine
    Learning, 2012. https://arxiv.org/abs/1209.2673
    """

    name = "pac"

    def __init__(self, delta: float = 0.1, class_wise: bool = False) -> None:
        self.delta = delta
        self.class_wise = class_wise

    @property
    def supports_confidence(self) -> bool:
        return True

    @property
    def supports_class_alphas(self) -> bool:
        return self.class_wise

    def split_delta(self, test_count: int = 1) -> float:
        return super().split_delta(test_count) or self.delta / test_count

    def fit(self, task: FitContext, sample: ScoredRows, held_out: ScoredRows) -> Self:
        check_rate("delta", self.delta)
        group_count = task.n_classes if self.class_wise else 1
        self.table_ = GroupedScores(sample.scores, sample.labels % group_count, group_count)
        return self

    def thresholds(self, alpha: float | np.ndarray) -> ClassThresholds:
        thresholds = self.table_.compute_quantiles(alpha, self.split_delta(len(self.table_.counts)))
        return thresholds if self.class_wise else float(thresholds[0])

    def p_values(self, scores: np.ndarray, rows: Rows) -> np.ndarray:
        group_count = len(self.table_.counts)
        groups = np.arange(scores.shape[1]) % group_count
        return self.table_.compute_p_values(scores, groups, self.split_delta(group_count))

    def guarantee(self, alpha: float | np.ndarray, classes: np.ndarray) -> Guarantee:
        counts, confidence = self.table_.counts, 1 - self.split_delta()
        required = count_required_class_rows(alpha, self.split_delta(len(counts)))
        thresholds = np.asarray(self.thresholds(alpha))
        if self.class_wise:
            return make_class_wise_guarantee(
                alpha, classes, counts, required, thresholds, confidence, "pac"
            )
        level = 1 - float(alpha)
        return Guarantee(
            f"PAC coverage: a set holds the true class at least {format_level(level)} of the time."
            + format_confidence(confidence),
            "pac",
            level,
            explain_full_sets(float(thresholds), int(counts[0]), int(required)),
            confidence=confidence,
        )
