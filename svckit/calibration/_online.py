"""Online calibration for a stream of labeled rows."""

from typing import Self

import numpy as np

from svckit._blocks.context import FitContext
from svckit._storage import storable
from svckit.calibration._base import ScoredRows
from svckit.calibration._guarantee import Guarantee, format_level
from svckit.calibration._pooled import Marginal
from svckit.validation import check_positive


@storable("calibration.aci", "drift_")
class ACI(Marginal):
    """Adaptive conformal inference. Pass new labeled rows to `SetPredictor.update`.

    Parameters
    ----------
    gamma : float, default=0.005
        The step size of the working error rate.

    Attributes
    ----------
    drift_ : float
        The working error rate minus the target.

    References
    ----------
    I. Gibbs and E. Candès, "Adaptive Conformal Inference Under Distribution Shift", Advances in
    Neural Information Processing Systems, 2021. https://arxiv.org/abs/2106.00170
    """

    name = "aci"
    assumes_independence = False

    def __init__(self, gamma: float = 0.005) -> None:
        self.gamma = gamma

    @property
    def supports_confidence(self) -> bool:
        return False

    def fit(self, task: FitContext, sample: ScoredRows, held_out: ScoredRows) -> Self:
        check_positive("gamma", self.gamma)
        self.drift_ = 0.0
        return super().fit(task, sample, held_out)

    def thresholds(self, alpha: float) -> float:
        working_alpha = alpha + self.drift_
        # It is never clipped: the bound needs full sets below 0 and empty sets above 1.
        if working_alpha >= 1:
            return -np.inf
        return super().thresholds(working_alpha) if working_alpha > 0 else np.inf

    def follow(self, scores: np.ndarray, alpha: float) -> np.ndarray:
        """Update on each true-label score in turn, and return the threshold before each."""
        thresholds = np.empty(len(scores))
        for index, score in enumerate(scores.tolist()):
            thresholds[index] = threshold = self.thresholds(alpha)
            self.drift_ += self.gamma * (alpha - (score > threshold))
        return thresholds

    def guarantee(self, alpha: float, classes: np.ndarray) -> Guarantee:
        slack = (max(alpha, 1 - alpha) + self.gamma) / self.gamma
        return Guarantee(
            "Long-run coverage: over any N rows passed to update(), however they drift, the "
            f"fraction of sets that hold the true class is within {slack:.4g} / N of "
            f"{format_level(1 - alpha)}. There is no per-row or per-class guarantee.",
            "long_run",
            1 - alpha,
            self._find_caveat(alpha),
        )
