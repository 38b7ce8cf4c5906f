"""Calibrations that reweight the calibration rows for a distribution shift."""

__lazy_modules__ = ["svckit.label_shift"]

from typing import NamedTuple, Self

import numpy as np

from svckit._blocks.context import FitContext
from svckit._blocks.rows import Rows
from svckit._storage import storable
from svckit._utils.typing import Array
from svckit.calibration._base import Calibration, ClassThresholds, ScoredRows
from svckit.calibration._guarantee import (
    Guarantee,
    explain_full_sets,
    format_confidence,
    format_level,
)
from svckit.calibration._macro import ClassAverage
from svckit.calibration._quantile import WeightedScores, count_required_rows
from svckit.label_shift import bbse_prior, em_prior
from svckit.scores import Score
from svckit.validation import (
    CountsLike,
    InputError,
    LogitsLike,
    ParameterError,
    align_counts,
    make_unknown_name_error,
)

_ESTIMATORS = ("em", "bbse")
_ESTIMATION_SHARE = 0.3


@storable("calibration.label_weighted", "target_prior_", "weights_")
class LabelWeighted(ClassAverage):
    """Marginal coverage on a population with another mix of classes.

    Give exactly one of `weights`, `target_prior` and `unlabeled`.

    Parameters
    ----------
    weights : array-like of shape (K,) or mapping, default=None
        Each class's frequency in the new population, divided by that among the calibration rows.
    target_prior : array-like of shape (K,) or mapping, default=None
        The counts or frequencies in the new population. Coverage is then macro coverage with these
        importances, which is exact and needs no estimate of the old frequencies.
    unlabeled : array-like of shape (n, K), default=None
        Logits from the new population, from which `target_prior` is estimated.
    estimator : {"em", "bbse"}, default="em"
        The method of that estimate; see `svckit.label_shift`.
    unseen : {"ignore", "include", "charge"}, default="ignore"
        As for `Macro`. It has no effect with `weights`.

    Attributes
    ----------
    target_prior_ : ndarray of shape (K,)
        The given or estimated prior. Not set with `weights`.

    References
    ----------
    A. Podkopaev and A. Ramdas, "Distribution-free uncertainty quantification for classification
    under label shift", Uncertainty in Artificial Intelligence, 2021.
    https://arxiv.org/abs/2103.03323
    """

    name = "label_weighted"
    fit_only = ("unlabeled",)
    _unseen_hint = "unseen='include'"

    def __init__(
        self,
        weights: CountsLike | None = None,
        target_prior: CountsLike | None = None,
        unlabeled: LogitsLike | None = None,
        estimator: str = "em",
        unseen: str = "ignore",
    ) -> None:
        self.weights = weights
        self.target_prior = target_prior
        self.unlabeled = unlabeled
        self.estimator = estimator
        self.unseen = unseen

    @property
    def supports_confidence(self) -> bool:
        return self.target_prior is not None

    @property
    def held_out_share(self) -> float:
        return 0.0 if self.unlabeled is None else _ESTIMATION_SHARE

    def check_target(self) -> None:
        """Raise unless the new mix of classes is given in exactly one way."""
        if sum(x is not None for x in (self.weights, self.target_prior, self.unlabeled)) != 1:
            raise ParameterError(
                "label_weighted needs the new mix of classes. Pass coverage=LabelWeighted(...) "
                "with exactly one of weights, target_prior and unlabeled.",
                parameter="coverage",
            )

    def class_importances(self, classes: np.ndarray) -> np.ndarray | None:
        self.check_target()
        if self.target_prior is None:
            return None
        values = align_counts(self.target_prior, len(classes), classes, "target_prior")
        return values / values.sum(dtype=np.float64)

    def fit(self, task: FitContext, sample: ScoredRows, held_out: ScoredRows) -> Self:
        if self.weights is None:
            prior = task.importances
            self.target_prior_ = self._estimate_prior(task, held_out) if prior is None else prior
            self._fit_table(sample, self.target_prior_)
            return self
        self.weights_ = align_counts(self.weights, task.n_classes, task.classes, "weights") + 1e-300
        self.table_ = WeightedScores(sample.scores, self.weights_[sample.labels])
        return self

    def _estimate_prior(self, context: FitContext, held_out: ScoredRows) -> np.ndarray:
        if self.estimator not in _ESTIMATORS:
            raise make_unknown_name_error("estimator", self.estimator, _ESTIMATORS)
        assert self.unlabeled is not None
        logits = held_out.rows.read_extra_logits(self.unlabeled, "unlabeled", context.classes)
        if self.estimator == "bbse":
            return bbse_prior(held_out.rows.read_logits(), held_out.labels, logits)
        counts = np.bincount(held_out.labels, minlength=context.n_classes)
        return em_prior(logits, counts if context.prior is None else context.prior)

    def thresholds(self, alpha: float) -> ClassThresholds:
        if self.weights is None:
            return super().thresholds(alpha)
        return self.table_.compute_quantile(alpha, self.weights_)

    def p_values(self, scores: np.ndarray, rows: Rows) -> np.ndarray:
        if self.weights is None:
            return super().p_values(scores, rows)
        return self.table_.compute_p_values(scores, self.weights_)

    def guarantee(self, alpha: float, classes: np.ndarray) -> Guarantee:
        if self.weights is None:
            excluded = self._get_unseen_classes(classes, "ignore")
            caveat = self._find_caveat(alpha, classes)
        else:
            excluded, lowest = classes[:0], float(np.min(self.thresholds(alpha)))
            caveat = explain_full_sets(lowest, len(self.table_.scores), count_required_rows(alpha))
        statement = (
            "Coverage under label shift: a set holds the true class at least "
            f"{format_level(1 - alpha)} of the time in the new population, provided that only the "
            "mix of classes changed"
        )
        if self.unlabeled is not None:
            statement += ". That mix is estimated, so this is approximate, not guaranteed."
            return Guarantee(statement, "none", None, caveat, excluded)
        statement += f" and the given mix is right.{format_confidence(self.confidence_)}"
        return Guarantee(
            statement, "shifted", 1 - alpha, caveat, excluded, confidence=self.confidence_
        )


class RowThresholds(NamedTuple):
    """The error rate at which each row's threshold is computed from its weight."""

    alpha: float


@storable("calibration.covariate_weighted", "table_", "effective_size_")
class CovariateWeighted(Calibration[RowThresholds]):
    """Marginal coverage on a population with another distribution of inputs.

    Pass each row's density ratio, new over old, as `weights=` to `fit` and `predict`.

    Attributes
    ----------
    effective_size_ : float
        The effective sample size of the weighted calibration rows.

    References
    ----------
    R. J. Tibshirani, R. F. Barber, E. J. Candès and A. Ramdas, "Conformal Prediction Under
    Covariate Shift", Advances in Neural Information Processing Systems, 2019.
    https://arxiv.org/abs/1904.06019
    """

    name = "covariate_weighted"
    reads = ("weights",)

    def fit(self, task: FitContext, sample: ScoredRows, held_out: ScoredRows) -> Self:
        weights = _require_weights(sample.rows.weights)
        if not weights.any():
            raise InputError("The weights are all zero; at least one must be positive.")
        self.table_ = WeightedScores(sample.scores, weights)
        self.effective_size_ = float(weights.sum() ** 2 / (weights @ weights))
        return self

    def thresholds(self, alpha: float) -> RowThresholds:
        return RowThresholds(alpha)

    def select(self, score: Score, rows: Rows, thresholds: RowThresholds) -> Array:
        weights = _require_weights(rows.weights)[:, None]
        return score.sets(rows, self.table_.compute_quantile(thresholds.alpha, weights))

    def p_values(self, scores: np.ndarray, rows: Rows) -> np.ndarray:
        return self.table_.compute_p_values(scores, _require_weights(rows.weights)[:, None])

    def guarantee(self, alpha: float, classes: np.ndarray) -> Guarantee:
        row_count = len(self.table_.scores)
        typical = float(self.table_.compute_quantile(alpha, self.table_.total_weight / row_count))
        return Guarantee(
            "Coverage under covariate shift: a set holds the true class at least "
            f"{format_level(1 - alpha)} of the time in the new population, provided that the "
            "weights are the true density ratio; with estimated ones it is approximate. The "
            f"calibration rows have an effective size of {self.effective_size_:,.0f}.",
            "shifted",
            1 - alpha,
            explain_full_sets(typical, row_count, count_required_rows(alpha)),
        )


def _require_weights(weights: np.ndarray | None) -> np.ndarray:
    if weights is None:
        raise InputError(
            "covariate_weighted needs each row's density ratio: pass weights= to fit and predict."
        )
    return weights
