"""Set-valued decision rules that are not conformal. Pass one as ``method=``.

They are optimal if the model's probabilities are the true posterior. Except for `HybridError`, they
have no coverage guarantee.

References
----------
E. Chzhen, C. Denis, M. Hebiri and T. Lorieul. Set-valued classification: overview via a unified
framework. 2021. https://arxiv.org/abs/2102.12318

T. Mortier, M. Wydmuch, K. Dembczyński, E. Hüllermeier and W. Waegeman. Efficient set-valued
prediction in multi-class classification. Data Mining and Knowledge Discovery 35, 2021.
https://arxiv.org/abs/1906.08129
"""

import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from svckit._blocks.context import FitContext
from svckit._blocks.dataset import RowDataset
from svckit._blocks.rows import Rows
from svckit._blocks.sampling import subsample_rows
from svckit._storage import storable
from svckit._utils.arrays import to_numpy, to_same_device
from svckit._utils.typing import ArrayLike
from svckit.calibration import Calibration, Guarantee, Marginal, ScoredRows
from svckit.calibration._guarantee import format_level
from svckit.calibration._size import FixedThreshold
from svckit.scores import LAC, Place, RankedScore, Score
from svckit.scores._base import Threshold
from svckit.scores._ranked import PlainRank
from svckit.validation import ParameterError, check_positive, check_rate, make_unknown_name_error

__all__ = [
    "AverageError",
    "FBeta",
    "FixedTopK",
    "HybridError",
    "HybridSize",
    "Penalized",
    "PointwiseError",
    "Utility",
]

_GAINS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "precision": lambda size: 1 / size,
    "f1": lambda size: 2 / (1 + size),
    "u65": lambda size: 1.6 / size - 0.6 / size**2,
    "u80": lambda size: 2.2 / size - 1.2 / size**2,
}
# The F-beta threshold is a smooth mean over rows, so a sample of this many probabilities suffices.
_F_BETA_VALUES = 4_000_000


class Rule(Score):
    """Abstract base of the scores that define their own threshold."""

    @abstractmethod
    def calibration(self) -> Calibration:
        """Return the unfitted calibration that sets the threshold."""


@storable("rule.fixed_top_k")
class FixedTopK(PlainRank, Rule):
    """Exactly the `k` most probable labels.

    Parameters
    ----------
    k : int, default=5
        The set size.
    """

    def __init__(self, k: int = 5) -> None:
        self.k = k

    def calibration(self) -> Calibration:
        if check_positive("k", self.k) % 1:
            raise ParameterError(f"k must be an integer; got {self.k!r}.", parameter="k")
        return FixedThreshold(self.k, f"every set holds the {self.k:g} most probable labels")


@storable("rule.pointwise_error")
class PointwiseError(RankedScore, Rule):
    """The fewest labels whose probabilities sum to at least 1 - alpha. Sets are never empty."""

    def at(self, place: Place) -> Any:
        return -(place.p_after + place.p)

    def calibration(self) -> Calibration:
        return _PointwiseCalibration()


@storable("calibration.pointwise")
class _PointwiseCalibration(Calibration[float]):
    name = "pointwise_error"
    needs_labels = False
    assumes_independence = False

    def fit(self, task: FitContext, sample: ScoredRows, held_out: ScoredRows) -> Self:
        sample.rows.check()
        return self

    def thresholds(self, alpha: float) -> float:
        return _compute_pointwise_threshold(alpha)

    def guarantee(self, alpha: float, classes: np.ndarray) -> Guarantee:
        return Guarantee(
            f"No coverage guarantee: each set holds {format_level(1 - alpha)} of the model's own "
            "probability, which is its coverage only if the model is calibrated."
        )


def _compute_pointwise_threshold(error: float) -> float:
    # The margin keeps a prefix whose mass is exactly 1 - error from growing through rounding.
    return -error * (1 + 1e-6)


@storable("rule.average_error")
class AverageError(LAC, Rule):
    """`LAC` at the empirical quantile, without the finite-sample correction."""

    def calibration(self) -> Calibration:
        return _EmpiricalQuantile()


@storable("calibration.empirical_quantile")
class _EmpiricalQuantile(Marginal):
    name = "average_error"
    p_values = Calibration.p_values

    def thresholds(self, alpha: float) -> float:
        n_rows = len(self.scores_)
        return float(self.scores_[max(0, n_rows - 1 - int(alpha * n_rows + 1e-9))])

    def guarantee(self, alpha: float, classes: np.ndarray) -> Guarantee:
        return Guarantee(
            f"No coverage guarantee: the sets cover {format_level(1 - alpha)} of the rows given "
            "to fit, and slightly fewer new ones."
        )


@storable("rule.penalized")
class Penalized(LAC, Rule):
    """Every label with a probability of at least `penalty`, so at most 1 / `penalty` labels.

    Parameters
    ----------
    penalty : float, default=0.05
        The cost of a label, where an error costs 1.
    """

    def __init__(self, penalty: float = 0.05) -> None:
        self.penalty = penalty

    def calibration(self) -> Calibration:
        threshold = -math.log(check_rate("penalty", self.penalty)) + 1e-6
        return FixedThreshold(
            threshold, f"sets hold the labels of probability {self.penalty:g} or more"
        )


@storable("rule.f_beta")
class FBeta(LAC, Rule):
    """The sets that maximize the expected F-beta score of coverage and size. It needs no labels.

    Parameters
    ----------
    beta : float, default=1.0
        The weight of recall relative to precision. Larger values give larger sets.
    """

    def __init__(self, beta: float = 1.0) -> None:
        self.beta = beta

    def calibration(self) -> Calibration:
        return _FBetaThreshold(check_positive("beta", self.beta))


@storable("calibration.f_beta", "rule")
class _FBetaThreshold(FixedThreshold):
    def __init__(self, beta: float = 1.0) -> None:
        self.beta = beta

    def fit(self, task: FitContext, sample: ScoredRows, held_out: ScoredRows) -> Self:
        dataset = subsample_rows(sample.rows, max(100, _F_BETA_VALUES // task.n_classes), task.seed)
        p = dataset.collect(lambda rows: rows.probabilities).ravel()
        # Newton's method on beta^2 t = mean sum (p - t)+. The right side is convex and piecewise
        # linear, so the iterates increase and reach the root exactly.
        while True:
            level = p.sum(dtype=np.float64) / (self.beta**2 * len(dataset) + len(p))
            if (p >= level).all():
                break
            p = p[p >= level]
        self.threshold_ = -math.log(level)
        self.rule = f"sets maximise the F-{self.beta:g} score that the model expects"
        return self


@storable("rule.utility", "gains_")
class Utility(Rule):
    """The set that maximizes its probability times a gain that decreases with its size.

    Parameters
    ----------
    gain : {"u65", "u80", "f1", "precision"} or array-like, default="u65"
        A name, or the gains of sizes 1, 2, ..., which excludes larger sets.

    Attributes
    ----------
    gains_ : ndarray of shape (max_size,)
        The gain of each set size, from 1.
    """

    def __init__(self, gain: str | ArrayLike = "u65") -> None:
        self.gain = gain

    def fit(self, task: FitContext, held_out: RowDataset) -> Self:
        if not isinstance(self.gain, str):
            self.gains_ = np.ravel(to_numpy(self.gain)).astype(np.float64)[: task.n_classes]
            if not (len(self.gains_) and np.isfinite(self.gains_).all()):
                raise ParameterError(
                    f"gain must be a name, or one finite number per set size; got {self.gain!r}.",
                    parameter="gain",
                )
        elif self.gain in _GAINS:
            self.gains_ = _GAINS[self.gain](np.arange(1.0, task.n_classes + 1))
        else:
            raise make_unknown_name_error("gain", self.gain, _GAINS)
        return self

    def calibration(self) -> Calibration:
        return FixedThreshold(0.0, "each set maximises the utility that the model expects")

    def sets(self, rows: Rows, threshold: Threshold) -> Any:
        mass = rows.head_mass(len(self.gains_))
        sizes = rows.xp.argmax(mass * to_same_device(self.gains_, mass), axis=1, keepdims=True) + 1
        return rows.prefix(sizes, len(self.gains_))

    def all_labels(self, rows: Rows) -> Any:
        return rows.xp.where(self.sets(rows, 0.0), 0.0, rows.gaps + 1)

    def order(self, rows: Rows) -> Any:
        return rows.gaps


@storable("rule.hybrid_size")
class HybridSize(Score):
    """`LAC` among each row's `max_size` most probable labels. Use it with ``size=``.

    Parameters
    ----------
    max_size : int, default=10
        The largest set size.
    """

    def __init__(self, max_size: int = 10) -> None:
        self.max_size = max_size

    def all_labels(self, rows: Rows) -> Any:
        is_allowed = PlainRank().sets(rows, check_positive("max_size", self.max_size))
        return rows.xp.where(is_allowed, LAC().all_labels(rows), np.inf)

    def order(self, rows: Rows) -> Any:
        return rows.gaps


@storable("rule.hybrid_error")
class HybridError(Score):
    """The union of the `PointwiseError` set and the `LAC` set.

    The threshold of the union is calibrated like that of any score, so it has a coverage guarantee.

    Parameters
    ----------
    pointwise_error : float, default=0.3
        The model probability that a set may exclude.
    """

    def __init__(self, pointwise_error: float = 0.3) -> None:
        self.pointwise_error = pointwise_error

    def all_labels(self, rows: Rows) -> Any:
        threshold = _compute_pointwise_threshold(
            check_rate("pointwise_error", self.pointwise_error)
        )
        return rows.xp.where(PointwiseError().sets(rows, threshold), 0.0, LAC().all_labels(rows))

    def order(self, rows: Rows) -> Any:
        return rows.gaps
