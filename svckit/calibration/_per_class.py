"""Calibrations that compute a quantile of each class's own scores."""

from typing import NamedTuple, Self

import numpy as np

from svckit._blocks.context import FitContext
from svckit._blocks.rows import Rows
from svckit._storage import storable
from svckit._utils.arrays import to_numpy
from svckit._utils.typing import Array
from svckit.calibration._base import Calibration, ClassThresholds, ScoredRows
from svckit.calibration._guarantee import (
    Guarantee,
    explain_full_sets,
    format_level,
    make_class_wise_guarantee,
)
from svckit.calibration._quantile import (
    GroupedScores,
    conformal_quantile,
    count_required_class_rows,
    count_required_rows,
)
from svckit.scores import Score
from svckit.scores._ranked import PlainRank
from svckit.validation import check_number, check_rate

# Optional tuning leaves each class this multiple of the rows that a finite threshold needs.
_KEPT_ROW_MULTIPLE = 5


@storable(None, "table_")
class _ClassConditional[Thresholds](Calibration[Thresholds]):
    """Base of the calibrations that guarantee the coverage of every class."""

    balances_classes = True
    table_: GroupedScores

    @property
    def supports_confidence(self) -> bool:
        return True

    @property
    def supports_class_alphas(self) -> bool:
        return True

    def rows_to_keep(self, counts: np.ndarray, task: FitContext, fewest: bool) -> np.ndarray:
        required = count_required_rows(task.alpha, self.split_delta(len(counts)))
        return np.full(len(counts), required * (1 if fewest else _KEPT_ROW_MULTIPLE))

    def _compute_quantiles(self, alpha: float | np.ndarray) -> np.ndarray:
        return self.table_.compute_quantiles(alpha, self.split_delta(len(self.table_.counts)))

    def guarantee(self, alpha: float | np.ndarray, classes: np.ndarray) -> Guarantee:
        required = count_required_class_rows(alpha, self.split_delta(len(classes)))
        counts, thresholds = self.table_.counts, self._compute_quantiles(alpha)
        return make_class_wise_guarantee(
            alpha, classes, counts, required, thresholds, self.confidence_
        )


@storable("calibration.class_wise")
class ClassWise(_ClassConditional[np.ndarray]):
    """Class-conditional coverage: each class is calibrated on its own rows.

    A class with fewer than 1 / alpha - 1 calibration rows is in every set. `alpha` may differ by
    class.

    Attributes
    ----------
    table_ : GroupedScores
        The sorted true-label scores; ``table_.counts`` has the (K,) rows of each class.

    References
    ----------
    V. Vovk, "Conditional Validity of Inductive Conformal Predictors", Asian Conference on Machine
    Learning, 2012. https://arxiv.org/abs/1209.2673
    """

    name = "class_wise"

    def fit(self, task: FitContext, sample: ScoredRows, held_out: ScoredRows) -> Self:
        self.table_ = GroupedScores(sample.scores, sample.labels, task.n_classes)
        return self

    def thresholds(self, alpha: float | np.ndarray) -> np.ndarray:
        return self._compute_quantiles(alpha)

    def p_values(self, scores: np.ndarray, rows: Rows) -> np.ndarray:
        class_count = scores.shape[1]
        delta = self.split_delta(class_count)
        return self.table_.compute_p_values(scores, np.arange(class_count), delta)


class RankCappedThresholds(NamedTuple):
    """The largest score and the largest rank at which each class is in a set."""

    scores: np.ndarray
    ranks: np.ndarray


@storable("calibration.rc3p", "ranks_", "capped_")
class RC3P(_ClassConditional[RankCappedThresholds]):
    """Class-conditional coverage with a cap on each class's rank.

    The paper estimates the cap's error on the calibration rows, which under-covers small classes.
    Here the cap and the threshold are both conformal quantiles, at a fixed split of alpha.

    Parameters
    ----------
    rank_share : float, default=0.25
        The fraction of alpha allotted to the cap. A class with too few rows for a cap uses all of
        alpha for its threshold.

    Attributes
    ----------
    capped_ : ndarray of shape (K,)
        True for the classes with a rank cap.

    References
    ----------
    Y. Shi, S. Ghosh, T. Belkhouja, J. R. Doppa and Y. Yan, "Conformal Prediction for Class-wise
    Coverage via Augmented Label Rank Calibration", Advances in Neural Information Processing
    Systems, 2024. https://arxiv.org/abs/2406.06818
    """

    name = "rc3p"

    def __init__(self, rank_share: float = 0.25) -> None:
        self.rank_share = rank_share

    def fit(self, task: FitContext, sample: ScoredRows, held_out: ScoredRows) -> Self:
        check_rate("rank_share", self.rank_share)
        blocks = sample.rows.map(lambda rows, _: (sample.score.true_label(rows), rows.label_rank))
        scores, ranks = (
            np.concatenate([to_numpy(block) for block in part])[:, 0]
            for part in zip(*blocks, strict=True)
        )
        sample.scores = scores = sample.apply_floor(scores)  # reused to find duplicates
        self.table_ = GroupedScores(scores, sample.labels, task.n_classes)
        self.ranks_ = GroupedScores(ranks, sample.labels, task.n_classes)
        # Decided once and by the counts alone, so that the sets are valid and nested in alpha.
        min_alpha = task.alpha * min(self.rank_share, 1 - self.rank_share)
        required = count_required_rows(min_alpha, self.split_delta(2 * task.n_classes))
        self.capped_ = self.table_.counts >= required
        return self

    def thresholds(self, alpha: float | np.ndarray) -> RankCappedThresholds:
        delta = self.split_delta(2 * len(self.capped_))
        scores = self.table_.compute_quantiles(alpha * (1 - self.rank_share), delta)
        ranks = self.ranks_.compute_quantiles(alpha * self.rank_share, delta)
        return RankCappedThresholds(
            np.where(self.capped_, scores, self._compute_quantiles(alpha)),
            np.where(self.capped_, ranks, np.inf),
        )

    def select(self, score: Score, rows: Rows, thresholds: RankCappedThresholds) -> Array:
        sets = score.sets(rows, thresholds.scores)
        return sets & PlainRank().sets(rows, thresholds.ranks) if self.capped_.any() else sets


@storable("calibration.interp_q", "table_", "score_", "bound_")
class InterpQ(Calibration[ClassThresholds]):
    """Thresholds interpolated between the marginal one and each class's own.

    Marginal coverage is at least 1 - 2 alpha, and usually close to 1 - alpha.

    Parameters
    ----------
    tau : float, default=0.99
        0 is marginal and 1 is class-wise. Values from 0.9 to 0.999 are useful with LAC.

    Attributes
    ----------
    table_ : GroupedScores
        The sorted true-label scores of each class.

    References
    ----------
    T. Ding, J.-B. Fermanian and J. Salmon, "Conformal Prediction for Long-Tailed Classification",
    2025. https://arxiv.org/abs/2507.06867
    """

    name = "interp_q"

    def __init__(self, tau: float = 0.99) -> None:
        self.tau = tau

    def fit(self, task: FitContext, sample: ScoredRows, held_out: ScoredRows) -> Self:
        check_number("tau", self.tau, 0, 1)
        self.score_, self.bound_ = sample.score, sample.score.upper_bound(task.n_classes)
        self.table_ = GroupedScores(sample.scores, sample.labels, task.n_classes)
        return self

    def thresholds(self, alpha: float) -> ClassThresholds:
        scores, per_class = self.table_.scores, self.table_.compute_quantiles(alpha)
        pooled = conformal_quantile(scores, alpha)
        if self.tau == 1:
            return per_class
        if self.tau == 0 or pooled == np.inf:
            return pooled
        to_published, bound = self.score_.to_published, self.bound_
        if bound is None:
            bound = to_published(scores[scores < np.inf]).max()
        capped = np.where(per_class < np.inf, to_published(per_class), bound)
        mixed = self.tau * capped + (1 - self.tau) * to_published(np.array([pooled]))
        # Rounding in the two conversions must not take the result below both inputs.
        return np.maximum(self.score_.from_published(mixed), np.minimum(per_class, pooled))

    def guarantee(self, alpha: float, classes: np.ndarray) -> Guarantee:
        level, scores = max(0.0, 1 - 2 * alpha), self.table_.scores
        threshold = conformal_quantile(scores, alpha)
        return Guarantee(
            "A weaker marginal coverage: a set holds the true class at least "
            f"{format_level(level)} of the time (1 - 2 alpha), though usually close to "
            f"{format_level(1 - alpha)}. There is no per-class guarantee.",
            "marginal",
            level,
            explain_full_sets(threshold, len(scores), count_required_rows(alpha)),
        )
