"""Scores derived from the shape of a row's sorted logits."""

from typing import Any, Self

from svckit._blocks.context import FitContext
from svckit._blocks.dataset import RowDataset
from svckit._blocks.rows import MASKED_GAP, Rows
from svckit._storage import storable
from svckit._utils.arrays import assign_column, make_indices, scatter_columns
from svckit.scores._base import Score, apply_mask
from svckit.validation import check_number, check_positive


@storable("score.entmax")
class Entmax(Score):
    """The norm of a label's distances to the logits above it. A set is the support of entmax.

    Parameters
    ----------
    gamma : float, default=2.0
        From 1 (the gap to the top logit) to 2 (sparsemax). Values in between take O(K^2) per row.

    References
    ----------
    M. Campos, J. Calém, S. Sklaviadis, M. Figueiredo and A. Martins. Sparse Activations as
    Conformal Predictors. AISTATS, 2025. https://arxiv.org/abs/2502.14773
    """

    def __init__(self, gamma: float = 2.0) -> None:
        self.gamma = gamma

    def fit(self, task: FitContext, held_out: RowDataset) -> Self:
        check_number("gamma", self.gamma, 1, 2)
        return self

    def all_labels(self, rows: Rows) -> Any:
        if self.gamma == 1:
            return rows.gaps
        xp, n_classes = rows.xp, rows.n_classes
        ranking = rows.ranking(n_classes)
        gaps = xp.astype(rows.sorted_gaps(n_classes).clip(max=MASKED_GAP), rows.wide_float)
        if self.gamma == 2:
            scores = (make_indices(n_classes, gaps) + 1) * gaps - gaps.cumsum(1)
        else:
            power, scores = 1 / (self.gamma - 1), xp.zeros_like(gaps)
            scale = 1 / gaps.clip(min=1 / MASKED_GAP)  # keeps large powers from overflowing
            for rank in range(n_classes - 1):
                later = slice(rank + 1, None)
                distances = gaps[:, later] - gaps[:, rank, None]
                scores[:, later] += (distances * scale[:, later]) ** power
            scores = gaps * scores ** (1 / power)
        return apply_mask(rows, scatter_columns(scores, ranking, n_classes))


@storable("score.socop")
class SOCOP(Score):
    """Singleton-optimized conformal prediction. The score is the logarithm of the published slope.

    Parameters
    ----------
    penalty : float, default=0.1
        The cost of a label, where a set of two or more labels costs 1. Large values give `LAC`.

    References
    ----------
    T. Wang, Y. Sun and E. Dobriban. Singleton-Optimized Conformal Prediction. 2025.
    https://arxiv.org/abs/2509.24095
    """

    def __init__(self, penalty: float = 0.1) -> None:
        self.penalty = penalty

    def fit(self, task: FitContext, held_out: RowDataset) -> Self:
        check_positive("penalty", self.penalty)
        return self

    def all_labels(self, rows: Rows) -> Any:
        # The slopes penalty / p increase with the rank, except that rank 2 also carries the cost
        # of 1. The convex hull therefore pools one run of labels from rank 2, at its lowest mean.
        xp = rows.xp
        head_mass = rows.head_mass(rows.n_classes)
        gains = xp.astype(head_mass[:, 1:] - head_mass[:, :1], rows.wide_float) / rows.total_mass
        costs = xp.astype(make_indices(rows.n_classes - 1, head_mass), rows.wide_float)
        costs += 1 + 1 / self.penalty
        pooled = -xp.log(xp.max(gains / costs, axis=1, keepdims=True) + 1 / MASKED_GAP)
        scores = xp.maximum(rows.gaps + rows.top_surprisal, xp.astype(pooled, xp.float32))
        assign_column(scores, xp.argmin(rows.gaps, axis=1, keepdims=True), rows.top_surprisal)
        return scores

    def order(self, rows: Rows) -> Any:
        return rows.gaps
