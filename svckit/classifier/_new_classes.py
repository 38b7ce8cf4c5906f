"""Marginal coverage when a new row may belong to a class that `fit` has not seen.

Such a row is always missed. Among the given rows, those of one-row classes are exchangeable with
it, so they count as misses.
"""

from copy import copy

import numpy as np

from svckit._blocks.context import FitContext
from svckit._storage import storable
from svckit.calibration import Macro, Marginal, ScoredRows
from svckit.validation import CountsLike


@storable("calibration.open_set_macro")
class OpenSetMacro(Macro):
    """`Macro`, whose marginal threshold counts the rows of `missed_columns` as misses."""

    def __init__(
        self,
        missed_columns: np.ndarray,
        importances: CountsLike | None = None,
        unseen: str = "ignore",
        marginal: bool = True,
    ) -> None:
        super().__init__(importances, unseen, marginal)
        self.missed_columns = missed_columns

    def _fit_marginal(
        self, context: FitContext, sample: ScoredRows, held_out: ScoredRows
    ) -> Marginal:
        charged = copy(sample)
        charged.scores = np.where(
            np.isin(sample.labels, self.missed_columns), np.inf, sample.scores
        )
        return super()._fit_marginal(context, charged, held_out)
