"""The interface of a calibration."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self, cast

import numpy as np
from sklearn.base import BaseEstimator

from svckit._blocks.context import FitContext
from svckit._blocks.dataset import RowDataset
from svckit._blocks.rows import Rows
from svckit._storage import Field, Serializable, storable
from svckit._utils.typing import Array
from svckit.calibration._guarantee import Guarantee
from svckit.scores import Score
from svckit.validation import ParameterError, check_rate

#: One threshold for all classes, or one per class with shape (K,).
type ClassThresholds = float | np.ndarray


@dataclass
class ScoredRows:
    """Rows, with the fitted score that rates them. `Calibration.fit` receives two of these.

    Parameters
    ----------
    rows : RowDataset
        The model outputs, labels, groups and weights.
    score : Score
        The fitted nonconformity score.
    is_exchangeable : ndarray of shape (n,), optional
        After a split by class, marks the rows whose labels did not influence it. Only those are
        exchangeable with a new row. None if all are.
    """

    rows: RowDataset
    score: Score
    is_exchangeable: np.ndarray | None = None

    @cached_property
    def scores(self) -> np.ndarray:
        """The score of each row's true label, with shape (n,)."""
        workspace = self.score.estimate_workspace(self.rows.outputs.n_columns)
        scores = replace(self.rows, workspace=workspace).compute_column(self.score.true_label)
        return self.apply_floor(scores)

    def apply_floor(self, scores: np.ndarray) -> np.ndarray:
        """Raise scores to the score's `min_threshold`, so that no threshold is below it."""
        floor = self.score.min_threshold
        return scores if floor == -np.inf else np.maximum(scores, floor)

    @property
    def labels(self) -> np.ndarray:
        """The column index of each row's true label, with shape (n,)."""
        assert self.rows.labels is not None
        return self.rows.labels

    def take(self, indices: np.ndarray) -> ScoredRows:
        """Select the rows at these ascending indices, and reuse their scores if computed."""
        mask = None if self.is_exchangeable is None else self.is_exchangeable[indices]
        subset = ScoredRows(self.rows.take(indices), self.score, mask)
        if "scores" in vars(self):
            subset.scores = self.scores[indices]
        return subset


@storable(None, Field("confidence_", v1_value=None))
class Calibration[Thresholds](BaseEstimator, Serializable):
    """Base class of the methods that turn true-label scores into thresholds.

    A subclass sets `name`, and implements `fit`, `thresholds` and `guarantee`. If its thresholds
    are neither a float nor one float per class, it also implements `select`. The type parameter is
    the type of those thresholds.

    Attributes
    ----------
    confidence_ : float or None
        The predictor's `confidence`, where `supports_confidence` is true.
    """

    #: The name in messages, as `coverage=` takes it.
    name: ClassVar[str]
    #: Whether `fit` needs the true labels.
    needs_labels: ClassVar[bool] = True
    #: Whether the sets depend on `alpha`.
    has_alpha: ClassVar[bool] = True
    #: Which of `groups` and `weights` it reads of each row.
    reads: ClassVar[tuple[str, ...]] = ()
    #: Whether coverage is a mean over classes, so that tuning weights the classes equally too.
    balances_classes: ClassVar[bool] = False
    #: Whether the guarantee assumes independent rows, so that duplicates must be removed.
    assumes_independence: ClassVar[bool] = True

    confidence_: float | None = None

    @property
    def supports_confidence(self) -> bool:
        """Whether `thresholds` and `guarantee` take `confidence_` into account."""
        return False

    @property
    def supports_class_alphas(self) -> bool:
        """Whether `thresholds` and `guarantee` accept an `alpha` of shape (K,)."""
        return False

    @property
    def needs_exchangeable_rows(self) -> bool:
        """Whether a split by class must leave a random subset of the rows untouched."""
        return False

    @property
    def held_out_share(self) -> float:
        """The fraction of the rows that `fit` needs apart from the calibration rows."""
        return 0.0

    def set_confidence(self, confidence: float) -> None:
        """Make the level hold with this probability over the calibration rows."""
        if not self.supports_confidence:
            raise ParameterError(
                f"No bound for one calibration set is known for coverage={self.name!r}, so it "
                "cannot be combined with confidence=. Use 'marginal', 'macro', 'class_wise', "
                "'mondrian', 'clustered', 'rc3p' or 'risk_control'.",
                parameter="confidence",
            )
        self.confidence_ = check_rate("confidence", confidence)

    def split_delta(self, test_count: int = 1) -> float | None:
        """Return the failure probability allowed to each of `test_count` simultaneous bounds."""
        return None if self.confidence_ is None else (1 - self.confidence_) / test_count

    def class_importances(self, classes: np.ndarray) -> np.ndarray | None:
        """Return each class's weight in the coverage, or None if it is a mean over rows."""
        return np.full(len(classes), 1 / len(classes)) if self.balances_classes else None

    def rows_to_keep(self, counts: np.ndarray, task: FitContext, fewest: bool) -> np.ndarray | None:
        """Return the number of rows of each class that the tuning split must leave.

        Parameters
        ----------
        counts : ndarray of shape (K,)
            The rows of each class.
        task : FitContext
        fewest : bool
            True if an adjuster or the score cannot be fitted without held-out rows. These should
            then come from as many classes as possible.

        Returns
        -------
        ndarray of shape (K,) or None
            None requests a split that ignores the labels. Any guarantee that does not hold
            conditionally on the class counts needs that.
        """
        return None

    def fit(self, task: FitContext, sample: ScoredRows, held_out: ScoredRows) -> Self:
        """Calibrate.

        Parameters
        ----------
        task : FitContext
        sample : ScoredRows
            The calibration rows.
        held_out : ScoredRows
            The rows from which anything other than thresholds must be learned.

        Returns
        -------
        self
        """
        raise NotImplementedError

    def thresholds(self, alpha: float) -> Thresholds:
        """Return what `select` needs at an error rate.

        Parameters
        ----------
        alpha : float
            The error rate.

        Returns
        -------
        Thresholds
            Usually a float, or an ndarray of shape (K,).
        """
        raise NotImplementedError

    def get_threshold(self, thresholds: Thresholds) -> ClassThresholds | None:
        """Return the value of ``threshold_``: None if the sets depend on more than the score."""
        return thresholds if isinstance(thresholds, float | np.ndarray) else None

    def select(self, score: Score, rows: Rows, thresholds: Thresholds) -> Array:
        """Return the sets of one block of rows.

        Parameters
        ----------
        score : Score
            The fitted score.
        rows : Rows
            One block of model outputs.
        thresholds : Thresholds
            The result of `thresholds`.

        Returns
        -------
        bool array of shape (n, K)
        """
        return score.sets(rows, cast("ClassThresholds", thresholds))

    def p_values(self, scores: np.ndarray, rows: Rows) -> np.ndarray:
        """Return the p-values of one block's scores.

        Parameters
        ----------
        scores : ndarray of shape (n, K)
        rows : Rows
            One block of model outputs.

        Returns
        -------
        ndarray of shape (n, K)
        """
        raise ValueError(
            f"{self.name} has no p-values. Use conformity() to rank labels, or a coverage such as "
            "'marginal', 'macro' or 'class_wise'."
        )

    def guarantee(self, alpha: float, classes: np.ndarray) -> Guarantee:
        """State what holds at an error rate.

        Parameters
        ----------
        alpha : float
            The error rate.
        classes : ndarray of shape (K,)
            The class names.

        Returns
        -------
        Guarantee
        """
        raise NotImplementedError
