"""Scores that increase along a row's ranking."""

import math
from typing import Any, Self

import numpy as np

from svckit._blocks.context import FitContext
from svckit._blocks.dataset import RowDataset
from svckit._storage import storable
from svckit._utils.typing import Array
from svckit.scores._ranked_base import Place, RankedScore
from svckit.validation import check_positive


@storable("score.raps")
class RAPS(RankedScore):
    """Regularized adaptive prediction sets.

    The score is the probability mass down to the label, minus ``u * p``, plus
    ``penalty * max(rank - k_reg, 0)``. It is computed from the remaining mass, so it is 1 below the
    published score and does not round to a constant in the tail.

    Parameters
    ----------
    penalty : float, default=0.01
        The cost of each rank after `k_reg`.
    k_reg : int, default=5
        The number of ranks without a penalty.

    References
    ----------
    A. Angelopoulos, S. Bates, J. Malik and M. Jordan. Uncertainty Sets for Image Classifiers using
    Conformal Prediction. ICLR, 2021. https://arxiv.org/abs/2009.14193

    Examples
    --------
    >>> from svckit import SetPredictor
    >>> from svckit.datasets import load_long_tailed_digits
    >>> data = load_long_tailed_digits()
    >>> SetPredictor(RAPS(penalty=0.1, k_reg=2)).fit(data.logits, data.labels).score_
    RAPS(k_reg=2, penalty=0.1)
    """

    def __init__(self, penalty: float = 0.01, k_reg: int = 5) -> None:
        self.penalty = penalty
        self.k_reg = k_reg

    def fit(self, task: FitContext, held_out: RowDataset) -> Self:
        check_positive("penalty", self.penalty, or_zero=True)
        check_positive("k_reg", self.k_reg, or_zero=True)
        return self

    def at(self, place: Place) -> Any:
        p_after = place.p_after
        scores = place.p * -place.rows.u
        scores -= p_after
        if self.penalty:
            scores += self.penalty * compute_excess_rank(place.rank, self.k_reg)
        return scores

    def deepest_rank(self, threshold: float) -> float:
        return self.k_reg + max(0.0, threshold + 1) / self.penalty if self.penalty else math.inf

    def to_published(self, scores: Array) -> Any:
        return scores + 1

    def from_published(self, values: np.ndarray) -> np.ndarray:
        return values - 1

    def upper_bound(self, n_classes: int) -> float:
        return 1 + self.penalty * max(0, n_classes - self.k_reg)


@storable("score.aps", "penalty", "k_reg")
class APS(RAPS):
    """Adaptive prediction sets: `RAPS` without a penalty.

    References
    ----------
    Y. Romano, M. Sesia and E. Candès. Classification with Valid and Adaptive Coverage. NeurIPS,
    2020. https://arxiv.org/abs/2006.02544
    """

    def __init__(self) -> None:
        super().__init__(penalty=0.0, k_reg=0)


@storable("score.saps")
class SAPS(RankedScore):
    """Sorted adaptive prediction sets: the top probability, plus `weight` per further rank.

    Parameters
    ----------
    weight : float, default=0.2
        The cost of each rank after the first.

    References
    ----------
    J. Huang, H. Xi, L. Zhang, H. Yao, Y. Qiu and H. Wei. Conformal Prediction for Deep Classifier
    via Label Ranking. ICML, 2024. https://arxiv.org/abs/2310.06430
    """

    def __init__(self, weight: float = 0.2) -> None:
        self.weight = weight

    def fit(self, task: FitContext, held_out: RowDataset) -> Self:
        check_positive("weight", self.weight)
        return self

    def at(self, place: Place) -> Any:
        top_probability, u = 1 / (1 + place.rows.odds_against_top), place.rows.u
        lower_scores = top_probability + self.weight * (place.rank - 1 - u)
        return place.xp.where(place.rank == 1, top_probability * (1 - u), lower_scores)

    def deepest_rank(self, threshold: float) -> float:
        return 2 + threshold / self.weight

    def upper_bound(self, n_classes: int) -> float:
        return 1 + self.weight * (n_classes - 1)


@storable("score.top_k")
class TopK(RankedScore):
    """The rank, minus the row's random number ``u``.

    References
    ----------
    A. Angelopoulos, S. Bates, J. Malik and M. Jordan. Uncertainty Sets for Image Classifiers using
    Conformal Prediction. ICLR, 2021. https://arxiv.org/abs/2009.14193
    """

    def at(self, place: Place) -> Any:
        return place.rank - place.rows.u

    def deepest_rank(self, threshold: float) -> float:
        return threshold + 1

    def upper_bound(self, n_classes: int) -> float:
        return float(n_classes)


@storable("score.rank")
class Rank(TopK):
    """The rank, minus the label's probability. Set sizes differ by at most one.

    References
    ----------
    R. Luo and Z. Zhou. Trustworthy Classification through Rank-Based Conformal Prediction Sets.
    2024. https://arxiv.org/abs/2407.04407
    """

    def at(self, place: Place) -> Any:
        return place.rank - place.p


@storable("score.plain_rank")
class PlainRank(TopK):
    """The rank alone, also of masked classes, so that a set can have exactly k labels."""

    def _compute_scores(self, place: Place) -> Any:
        return place.rank + 0 * (place.gap > 0)  # broadcasts the ranks over the rows


def compute_excess_rank(ranks: Array, k_reg: int) -> Any:
    """Return ``max(ranks - k_reg, 0)``, for arrays, tensors and scalars."""
    excess = ranks - k_reg
    return excess * (excess > 0)
