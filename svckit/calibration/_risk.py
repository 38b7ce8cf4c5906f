"""A bound on the expected loss of a set."""

from collections.abc import Callable
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from svckit._blocks.context import FitContext
from svckit._blocks.rows import Rows
from svckit._blocks.sampling import subsample_rows
from svckit._storage import storable
from svckit._utils.arrays import to_numpy
from svckit.calibration._base import Calibration, ScoredRows
from svckit.calibration._guarantee import Guarantee, explain_full_sets, format_confidence
from svckit.calibration._quantile import WeightedScores, bound_sum_below, count_required_rows
from svckit.validation import CountsLike, ParameterError, align_counts, check_positive

_GRID_SIZE = 128
_GRID_ROW_COUNT = 100


@storable("calibration.risk_control", "n_rows_", "bound_", "table_")
class RiskControl(Calibration[float]):
    """Conformal risk control: bound the expected loss of a set by alpha.

    Parameters
    ----------
    costs : array-like of shape (K,) or mapping, default=None
        The loss of missing each class. None is 1 for all, which gives marginal coverage.
    loss : callable, default=None
        Instead of `costs`, any ``loss(sets, y)`` that returns one number per row, is at most
        `bound`, and never increases when labels are added. It receives NumPy arrays, with `y` as
        column indices. With `confidence`, it must also be non-negative.
    bound : float, default=1
        The largest value of `loss`.

    Attributes
    ----------
    n_rows_ : int
        The number of calibration rows.
    bound_ : float
        The largest loss of one row, plus the total loss of full sets on the calibration rows.

    References
    ----------
    A. N. Angelopoulos, S. Bates, A. Fisch, L. Lei and T. Schuster, "Conformal Risk Control",
    International Conference on Learning Representations, 2024. https://arxiv.org/abs/2208.02814
    """

    name = "risk_control"

    def __init__(
        self,
        costs: CountsLike | None = None,
        loss: Callable[[np.ndarray, np.ndarray], ArrayLike] | None = None,
        bound: float = 1.0,
    ) -> None:
        self.costs = costs
        self.loss = loss
        self.bound = bound

    @property
    def supports_confidence(self) -> bool:
        return True

    def fit(self, task: FitContext, sample: ScoredRows, held_out: ScoredRows) -> Self:
        self.n_rows_ = len(sample.rows)
        if self.loss is None:
            costs = np.ones(task.n_classes)
            if self.costs is not None:
                costs = align_counts(self.costs, len(costs), task.classes, "costs").astype(float)
            self.bound_ = float(costs.max())
            self.table_ = WeightedScores(sample.scores, costs[sample.labels])
        elif self.costs is not None:
            raise ParameterError("Give RiskControl either costs or loss, not both.")
        else:
            self.bound_ = check_positive("bound", self.bound)
            self.table_ = self._tabulate_loss(sample, task.seed)
        return self

    def _tabulate_loss(self, sample: ScoredRows, seed: int) -> WeightedScores:
        """Measure the loss on a grid. Rounding a threshold up to the grid only lowers the risk."""
        blocks = subsample_rows(sample.rows, _GRID_ROW_COUNT, seed).map(
            lambda rows, _: to_numpy(sample.score.all_labels(rows)).ravel()
        )
        levels = np.linspace(0, 1, _GRID_SIZE)
        points = [
            np.quantile(scores, levels, method="higher")
            for scores in (sample.scores, sample.apply_floor(np.concatenate(blocks)))
        ]
        grid = np.unique(np.concatenate([*points, [np.inf]]))
        minimum = -np.inf if self.confidence_ is None else 0.0

        def sum_losses(rows: Rows, block: slice) -> np.ndarray:
            assert self.loss is not None
            scores = to_numpy(sample.score.all_labels(rows))
            losses = np.array([self.loss(scores <= t, sample.labels[block]) for t in grid], float)
            if (
                losses.shape != (len(grid), rows.n_rows)
                or not minimum <= losses.min() <= losses.max() <= self.bound_
                or np.diff(losses, axis=0).max(initial=0) > 1e-9
            ):
                raise ParameterError(
                    f"loss must return one number per row, between {minimum} and bound="
                    f"{self.bound_}, that never rises when a set grows. The guarantee needs that.",
                    parameter="loss",
                )
            return losses.sum(axis=1)

        totals = np.sum(sample.rows.map(sum_losses), axis=0)
        # The loss of full sets is subtracted from the budget, together with the bound.
        self.bound_ += max(0.0, totals[-1])
        return WeightedScores(grid, -np.diff(totals, prepend=totals[0]))

    def thresholds(self, alpha: float) -> float:
        budget = alpha * (self.n_rows_ + 1) - self.bound_
        if (delta := self.split_delta()) is not None:
            unit = self.bound_ if self.loss is None else self.bound
            full_set_loss = self.bound_ - unit
            budget = unit * bound_sum_below(alpha * self.n_rows_ / unit, delta) - full_set_loss
        return float(self.table_.find_threshold(budget))

    def guarantee(self, alpha: float, classes: np.ndarray) -> Guarantee:
        required = count_required_rows(alpha / self.bound_)
        if (delta := self.split_delta()) is not None:
            required = int(-np.log(delta) * self.bound_ / alpha) + 1
        return Guarantee(
            f"Risk control: the expected loss of a set is at most {alpha:g}, for new rows drawn "
            "like the calibration rows, provided that a full set loses no more than that."
            + format_confidence(self.confidence_),
            "risk",
            caveat=explain_full_sets(self.thresholds(alpha), self.n_rows_, required),
            confidence=self.confidence_,
        )
