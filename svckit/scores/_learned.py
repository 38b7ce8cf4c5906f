"""The score that ``method="auto"`` fitted in files of format version 1."""

import numpy as np

from svckit._blocks.rows import Rows
from svckit._storage import storable
from svckit._utils.arrays import to_same_device
from svckit._utils.typing import Array
from svckit.scores._base import Score
from svckit.scores._probability import PAS
from svckit.scores._prototypes import Prototypes


@storable("score.learned")
class LearnedScore(PAS):
    """PAS with fitted offsets, row terms and prototypes. It is loaded, but never fitted.

    The row terms are the log-sums of p / p_top, of its square and fifth roots, and of p times each
    ``exp(tilt)``.
    """

    def __init__(
        self,
        temperature: float,
        offsets: np.ndarray,
        tilts: np.ndarray,
        row_weights: np.ndarray,
        prototypes: Prototypes | None = None,
    ) -> None:
        self.temperature = temperature
        self.offsets = self.offsets_ = offsets
        self.tilts = tilts
        self.row_weights = row_weights
        self.prototypes = prototypes

    def __repr__(self, N_CHAR_MAX: int = 700) -> str:
        return f"LearnedScore(temperature={self.temperature:.3g}, ...)"

    def all_labels(self, rows: Rows) -> Array:
        scores = super().all_labels(rows)
        rows = rows.at_temperature(self.temperature)
        terms = [rows.at_temperature(root).top_surprisal for root in (1.0, 2.0, 5.0)]
        for tilt in to_same_device(self.tilts, rows.gaps):
            tilted = Rows(tilt - rows.gaps)
            terms.append(tilted.top + tilted.top_surprisal - rows.top_surprisal)
        scores += sum(w * term for w, term in zip(self.row_weights.tolist(), terms, strict=True))
        if self.prototypes is not None:
            scores += self.prototypes.all_labels(rows)
        return scores

    true_label = Score.true_label
    learns_from = Score.learns_from
    fit = Score.fit
