"""Coverage on average over classes."""

import math
from typing import Self

import numpy as np

from svckit._blocks.context import FitContext
from svckit._blocks.rows import Rows
from svckit._storage import Field, storable
from svckit.calibration._base import Calibration, ClassThresholds, ScoredRows
from svckit.calibration._guarantee import (
    Caveat,
    Guarantee,
    explain_full_sets,
    format_classes,
    format_confidence,
    format_level,
)
from svckit.calibration._pooled import Marginal
from svckit.calibration._quantile import (
    ROUNDING_TOLERANCE,
    WeightedScores,
    bound_mean_above,
    bound_sum_below,
    count_required_rows,
)
from svckit.validation import CountsLike, InputError, align_counts, make_unknown_name_error

_UNSEEN_RULES = ("ignore", "include", "charge")
# The largest weight of one calibration row after the tuning split, as a fraction of alpha.
_PREFERRED_WEIGHT_FRACTION = 0.05
_MAX_WEIGHT_FRACTION = 0.25


@storable(None, "unseen_", "table_", "reserve_")
class ClassAverage(Calibration[ClassThresholds]):
    """Base of the calibrations that guarantee a weighted mean of the per-class coverages."""

    balances_classes = True
    unseen: str
    #: How to extend the guarantee to classes without a calibration row, for messages.
    _unseen_hint: str

    def rows_to_keep(self, counts: np.ndarray, task: FitContext, fewest: bool) -> np.ndarray | None:
        assert task.importances is not None
        importances = task.importances * (counts > 0)
        max_weight = (importances / counts.clip(1)).max()

        def count_needed_rows(alpha_fraction: float) -> np.ndarray:
            allowed = max(max_weight, alpha_fraction * task.alpha * importances.sum(), 1e-300)
            return np.ceil(importances / allowed - 1e-9).clip(1)

        preferred = count_needed_rows(_PREFERRED_WEIGHT_FRACTION)
        minimum = count_needed_rows(_MAX_WEIGHT_FRACTION)
        # A score tuned on one or two dominant classes alone gives large sets for the others.
        is_imbalanced = 0 < 2 * np.sum(counts > preferred) < np.sum(counts > minimum)
        return minimum if fewest or is_imbalanced else preferred

    def _fit_table(self, sample: ScoredRows, importances: np.ndarray) -> None:
        if self.unseen not in _UNSEEN_RULES:
            raise make_unknown_name_error("rule for unseen classes", self.unseen, _UNSEEN_RULES)
        counts = np.bincount(sample.labels, minlength=len(importances))
        self.unseen_ = (counts == 0) & (importances > 0)
        if not importances[counts > 0].any():
            raise InputError(
                "No class with a positive importance has a calibration row. Add such rows."
            )
        total = 1.0 if self.unseen == "charge" else importances[counts > 0].sum()
        weights = (importances / counts.clip(1) / total)[sample.labels]
        self.table_ = WeightedScores(sample.scores, weights)
        # The finite-sample correction: the weight of one row, plus that of the unseen classes.
        self.reserve_ = float(weights.max())
        if self.unseen == "charge":
            self.reserve_ += float(importances[self.unseen_].sum())

    def _get_delta(self) -> float | None:
        return self.split_delta()

    def _split_reserve(self) -> tuple[float, float]:
        """Return the largest weight of a row, and the weight of the unseen classes."""
        unseen_weight = 1 - self.table_.total_weight if self.unseen == "charge" else 0.0
        return self.reserve_ - unseen_weight, unseen_weight

    def _compute_threshold(self, alpha: float) -> float:
        if (delta := self._get_delta()) is None:
            return float(self.table_.find_threshold(alpha - self.reserve_))
        unit, unseen_weight = self._split_reserve()
        budget = unit * bound_sum_below((alpha - unseen_weight) / unit, delta)
        return float(self.table_.find_threshold(budget))

    def thresholds(self, alpha: float) -> ClassThresholds:
        if self.unseen == "include" and self.unseen_.any():
            return np.where(self.unseen_, np.inf, self._compute_threshold(alpha))
        return self._compute_threshold(alpha)

    def p_values(self, scores: np.ndarray, rows: Rows) -> np.ndarray:
        tail_weights = self.table_.get_tail_weights(scores)
        if (delta := self._get_delta()) is None:
            p_values = tail_weights + self.reserve_
        else:
            unit, unseen_weight = self._split_reserve()
            p_values = unit * bound_mean_above(tail_weights / unit, delta) + unseen_weight
        p_values = np.minimum(p_values, 1.0).round(12)
        return np.where(self.unseen_, 1.0, p_values) if self.unseen == "include" else p_values

    def _get_unseen_classes(self, classes: np.ndarray, rule: str) -> np.ndarray:
        return classes[self.unseen_] if self.unseen == rule else classes[:0]

    def _explain_full_sets(self, alpha: float, class_count: int) -> Caveat | None:
        unit, unseen_weight = self._split_reserve()
        factor = 1.0 if (delta := self._get_delta()) is None else -math.log(delta)
        min_alpha = factor * unit + unseen_weight
        if min_alpha <= alpha * (1 + ROUNDING_TOLERANCE):
            return explain_full_sets(ClassAverage._compute_threshold(self, alpha), 1, 1)
        required = math.ceil(factor / (alpha * class_count))
        return Caveat(
            "Every set holds all classes: the rarest classes have too few calibration rows for "
            f"any alpha below {min_alpha:.3g}. Add rows until each class has at least {required} "
            "(more if its importance is higher), or raise alpha.",
            required,
        )

    def _find_caveat(self, alpha: float, classes: np.ndarray) -> Caveat | None:
        caveat = self._explain_full_sets(alpha, len(classes))
        if not len(excluded := self._get_unseen_classes(classes, "ignore")):
            return caveat
        message = (
            f"{len(excluded):,} of {len(classes):,} classes have no calibration row and are "
            f"outside the average over classes ({format_classes(excluded)}); {self._unseen_hint} "
            "extends it to them by putting them in every set."
        )
        if caveat is None:
            return Caveat(message)
        return caveat._replace(message=f"{message} {caveat.message}")


@storable("calibration.macro", Field("marginal", v1_value=False), Field("marginal_", v1_value=None))
class Macro(ClassAverage):
    """Coverage on average over classes, and by default also on average over rows.

    Parameters
    ----------
    importances : array-like of shape (K,) or mapping, default=None
        The weight of each class in the average over classes. None weights them equally.
    unseen : {"ignore", "include", "charge"}, default="ignore"
        How to treat classes with no calibration row. "ignore" leaves them out of the average. The
        others extend it to them: "include" puts them in every set, and "charge" counts them as
        always missed, which gives full sets once their total importance nears alpha.
    marginal : bool, default=True
        Also guarantee marginal coverage, by using the larger of the two thresholds. If False, the
        most frequent classes may be covered far less than the level, but the guarantee then holds
        for any mix of classes among the calibration rows.

    Attributes
    ----------
    unseen_ : ndarray of shape (K,)
        True for the classes with a positive importance and no calibration row.
    marginal_ : Marginal or None
        The fitted marginal calibration.

    References
    ----------
    A. Bhattacharyya, T. Ding and R. F. Barber, "Conformal Prediction with Macro-Coverage
    Guarantees", 2026. https://arxiv.org/abs/2606.28598

    Examples
    --------
    >>> from svckit import SetPredictor
    >>> from svckit.datasets import load_long_tailed_digits
    >>> data = load_long_tailed_digits()
    >>> predictor = SetPredictor(coverage=Macro(marginal=False), classes=data.class_names)
    >>> predictor.fit(data.logits, data.labels).guarantee_.kind
    'macro'
    """

    name = "macro"
    _unseen_hint = "coverage 'macro_all', or Macro(unseen='include'),"

    def __init__(
        self, importances: CountsLike | None = None, unseen: str = "ignore", marginal: bool = True
    ) -> None:
        self.importances = importances
        self.unseen = unseen
        self.marginal = marginal

    @property
    def supports_confidence(self) -> bool:
        return True

    @property
    def needs_exchangeable_rows(self) -> bool:
        return bool(self.marginal)

    def class_importances(self, classes: np.ndarray) -> np.ndarray | None:
        if self.importances is None:
            return super().class_importances(classes)
        values = align_counts(self.importances, len(classes), classes, "importances")
        return values / values.sum(dtype=np.float64)

    def fit(self, task: FitContext, sample: ScoredRows, held_out: ScoredRows) -> Self:
        assert task.importances is not None
        self._fit_table(sample, task.importances)
        self.marginal_ = self._fit_marginal(task, sample, held_out) if self.marginal else None
        if self.marginal_ is not None and (delta := self._get_delta()) is not None:
            self.marginal_.set_confidence(1 - delta)
        return self

    def _fit_marginal(
        self, context: FitContext, sample: ScoredRows, held_out: ScoredRows
    ) -> Marginal:
        return Marginal().fit(context, sample, held_out)

    def _get_delta(self) -> float | None:
        return self.split_delta(2 if self.marginal else 1)

    def _compute_threshold(self, alpha: float) -> float:
        threshold = super()._compute_threshold(alpha)
        return max(threshold, self.marginal_.thresholds(alpha)) if self.marginal_ else threshold

    def p_values(self, scores: np.ndarray, rows: Rows) -> np.ndarray:
        p_values = super().p_values(scores, rows)
        if self.marginal_ is None:
            return p_values
        return np.maximum(p_values, self.marginal_.p_values(scores, rows))

    def _explain_full_sets(self, alpha: float, class_count: int) -> Caveat | None:
        caveat = super()._explain_full_sets(alpha, class_count)
        if caveat is not None or self.marginal_ is None:
            return caveat
        required = count_required_rows(alpha, self._get_delta())
        threshold = self.marginal_.thresholds(alpha)
        return explain_full_sets(threshold, len(self.marginal_.scores_), required)

    def guarantee(self, alpha: float, classes: np.ndarray) -> Guarantee:
        excluded, level = self._get_unseen_classes(classes, "ignore"), format_level(1 - alpha)
        scope = f"all {len(classes):,} classes"
        if len(excluded):
            scope = f"the {len(classes) - len(excluded):,} classes that have calibration rows"
        mean = "mean" if self.importances is None else "importance-weighted mean"
        statement = (
            f"Macro coverage: the {mean} per-class coverage is at least {level}, over {scope}."
        )
        if self.marginal_ is not None:
            statement += f" Marginal coverage, the mean over rows, is also at least {level}."
        return Guarantee(
            f"{statement}{format_confidence(self.confidence_)} There is no per-class guarantee.",
            "macro",
            1 - alpha,
            self._find_caveat(alpha, classes),
            excluded,
            confidence=self.confidence_,
            always_included_classes=self._get_unseen_classes(classes, "include"),
        )
