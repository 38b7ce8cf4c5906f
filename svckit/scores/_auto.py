"""The score that ``method="auto"`` fits."""

from functools import cached_property
from typing import Any, Self

import numpy as np

from svckit._blocks.context import FitContext
from svckit._blocks.dataset import RowDataset
from svckit._blocks.rows import Rows
from svckit._storage import storable
from svckit._utils.arrays import assign_column, gather_columns, to_same_device
from svckit._utils.typing import Array
from svckit.scores._base import Score
from svckit.scores._probability import LAC, PAS
from svckit.scores._prototypes import Prototypes

# A label with (1 - p) / p at most this, so p >= 0.999 up to rounding, is in every set.
_CERTAIN_ODDS = 1.01e-3


@storable("score.auto")
class AutoScore(Score):
    """A generalization of PAS that never increases with the label's own logit.

    With g the gaps to the top logit at `temperature`, the score of class k is::

        slopes[k] * (g[k] + sum_j tilt_weights[j] * log(sum_i tilts[j, i] * exp(-g[i])))
        + offsets[k] + prototypes[k]

    The weights are non-negative and sum to at most 1, which makes the first term monotone, and the
    derivative of the prototype term is limited to the slope that remains. The top label differs in
    three ways, each of which only lowers its score: it takes the lower bound of the prototype term;
    from p = 1/2 it follows the log-odds, so that offsets cannot outweigh a confident prediction;
    and from p = 0.999 it scores at most `min_threshold`.

    Parameters
    ----------
    temperature : float, default=1
    offsets : ndarray of shape (K,), default=None
        None takes those of PAS for a mean over classes, and zeros for a mean over rows.
    softmax_weight : float, default=1
        The weight of the tilt that is 1 for every class.
    tilts : ndarray of shape (m, K), default=None
        Factors in (0, 1], such as the inverse prior.
    tilt_weights : ndarray of shape (m,), default=None
    slopes : ndarray of shape (K,), default=None
        Positive factors; None is 1.
    prototypes : Prototypes, default=None
    uses_log_odds : bool, default=False
        Whether the top label follows the log-odds. With all defaults, the score is PAS or LAC.
    """

    to_published = LAC.to_published
    from_published = LAC.from_published
    upper_bound = LAC.upper_bound

    def __init__(
        self,
        temperature: float = 1.0,
        offsets: np.ndarray | None = None,
        softmax_weight: float = 1.0,
        tilts: np.ndarray | None = None,
        tilt_weights: np.ndarray | None = None,
        slopes: np.ndarray | None = None,
        prototypes: Prototypes | None = None,
        uses_log_odds: bool = False,
    ) -> None:
        self.temperature = temperature
        self.offsets = offsets
        self.softmax_weight = softmax_weight
        self.tilts = tilts
        self.tilt_weights = tilt_weights
        self.slopes = slopes
        self.prototypes = prototypes
        self.uses_log_odds = uses_log_odds

    def __repr__(self, N_CHAR_MAX: int = 700) -> str:
        return f"AutoScore(temperature={self.temperature:.3g}, ...)"

    def fit(self, task: FitContext, held_out: RowDataset) -> Self:
        if self.offsets is not None:
            return self
        if task.importances is None:
            return type(self)(offsets=np.zeros(task.n_classes, dtype=np.float32))
        # Without a prior or rows to estimate it from, only the importances remain.
        prior = np.ones(task.n_classes) if task.prior is None and not len(held_out) else None
        return type(self)(offsets=PAS(prior).fit(task, held_out).offsets_)

    @cached_property
    def min_threshold(self) -> float:  # type: ignore[override]
        """The lowest score that any class can have just below p = 0.999, at temperature 1."""
        scores: Any = np.log(2 * _CERTAIN_ODDS) if self.uses_log_odds else 0.0
        if self.tilts is not None:
            scores = scores + self.tilt_weights @ np.log(self.tilts)
        scores = scores * (1 if self.slopes is None else self.slopes) + self._get_offsets()
        if self.prototypes is not None:
            scores = scores + self.prototypes.lower_bounds
        return float(np.float32(scores.min()))

    def all_labels(self, rows: Rows) -> Any:
        scaled = rows.at_temperature(self.temperature)
        row_terms = self._compute_row_terms(scaled)
        scores = scaled.gaps + row_terms
        if self.slopes is not None:
            scores *= to_same_device(self.slopes, scores)
        scores += to_same_device(self._get_offsets(), scores)
        if self.prototypes is not None:
            scores += self.prototypes.all_labels(scaled)
        columns = rows.xp.argmin(rows.gaps, axis=1, keepdims=True)
        assign_column(scores, columns, self._score_top_label(rows, row_terms, columns))
        return scores

    def true_label(self, rows: Rows) -> Any:
        scaled = rows.at_temperature(self.temperature)
        row_terms = self._compute_row_terms(scaled)
        scores = self._apply_class_terms(
            gather_columns(scaled.gaps, rows.labels) + row_terms, rows.labels
        )
        if self.prototypes is not None:
            scores += self.prototypes.true_label(scaled)
        columns = rows.xp.argmin(rows.gaps, axis=1, keepdims=True)
        top_scores = self._score_top_label(rows, row_terms, columns)
        return rows.xp.where(rows.labels == columns, top_scores, scores)

    def _get_offsets(self) -> np.ndarray:
        assert self.offsets is not None
        return self.offsets

    def _compute_row_terms(self, scaled: Rows) -> Any:
        terms = self.softmax_weight * scaled.top_surprisal
        if self.tilts is not None and self.tilt_weights is not None:
            for weight, tilt in zip(self.tilt_weights.tolist(), self.tilts, strict=True):
                terms += weight * compute_tilted_log_sum(scaled, tilt)
        return terms

    def _apply_class_terms(self, scores: Any, columns: Array) -> Any:
        if self.slopes is not None:
            scores *= to_same_device(self.slopes, scores)[columns]
        return scores + to_same_device(self._get_offsets(), scores)[columns]

    def _score_top_label(self, rows: Rows, row_terms: Array, columns: Array) -> Any:
        xp, scaled = rows.xp, rows.at_temperature(self.temperature)
        scores = row_terms + (compute_confidence_term(scaled) if self.uses_log_odds else 0.0)
        scores = self._apply_class_terms(scores, columns)
        if self.prototypes is not None:
            scores += to_same_device(self.prototypes.lower_bounds, scores)[columns]
        excess = xp.astype(xp.log(self._bound_raw_odds(rows) / _CERTAIN_ODDS), xp.float32)
        return xp.where(excess <= 0, xp.minimum(scores, excess + self.min_threshold), scores)

    def _bound_raw_odds(self, rows: Rows) -> Any:
        """Return the top label's (1 - p) / p at temperature 1; a lower bound where it is large."""
        if rows.xp is not np or self.temperature == 1:
            return rows.odds_against_top
        # By the power mean inequality. It saves a second exponential of most rows.
        scaled_odds = rows.at_temperature(self.temperature).odds_against_top
        log_odds = self.temperature * np.log(scaled_odds)
        log_odds -= max(0, self.temperature - 1) * np.log(rows.n_classes) + 0.1
        odds = np.exp(log_odds)
        # Tempered odds below 1e-25 have underflowed, and bound nothing.
        if len(candidates := np.flatnonzero((odds <= _CERTAIN_ODDS) | (scaled_odds < 1e-25))):
            odds[candidates] = rows.take(candidates).odds_against_top
        return odds


def compute_tilted_log_sum(rows: Rows, tilt: np.ndarray) -> Any:
    """Return ``log(sum(tilt * exp(-gaps)))`` as (n, 1) float32, from an exact integer sum."""
    xp, units = rows.xp, rows.all_units
    mass = (units * to_same_device(tilt, units)).sum(axis=1, keepdims=True, dtype=xp.int64)
    return xp.astype(xp.log(xp.astype(mass, rows.wide_float) / rows.unit), xp.float32)


def compute_confidence_term(rows: Rows) -> Any:
    """Return ``min(0, log(2 (1 - p)))`` of the top label, as (n, 1) float32."""
    odds = rows.odds_against_top
    return rows.xp.astype(rows.xp.log(2 * odds / (1 + odds)).clip(max=0), rows.xp.float32)
