"""Calibration on rows that may be either duplicates or independent repeats."""

from typing import Any, NamedTuple

import numpy as np

from svckit._blocks.rows import Rows
from svckit._storage import storable
from svckit._utils.typing import Array
from svckit.calibration._base import Calibration, ClassThresholds
from svckit.calibration._guarantee import Guarantee
from svckit.scores import Score


class ThresholdPair(NamedTuple):
    """The thresholds of both calibrations, where they cannot be merged into one."""

    distinct: object
    repeated: object


@storable("calibration.duplicate_union")
class DuplicateUnion(Calibration[ClassThresholds | ThresholdPair]):
    """The union of the sets of one calibration, fitted without and with the repeated rows.

    The first fit is valid if the repeats are copies, and the second if they are independent draws
    of an identical input. Adding labels keeps either guarantee. Fitted attributes are those of
    `distinct`.
    """

    def __init__(self, distinct: Calibration, repeated: Calibration) -> None:
        self.distinct = distinct
        self.repeated = repeated

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("distinct", "repeated"):
            raise AttributeError(name)
        return getattr(self.distinct, name)

    @property
    def reads(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.distinct.reads

    def thresholds(self, alpha: float) -> ClassThresholds | ThresholdPair:
        first, second = self.distinct.thresholds(alpha), self.repeated.thresholds(alpha)
        if self.distinct.get_threshold(first) is not first:
            return ThresholdPair(first, second)
        merged = np.maximum(first, second)
        return merged if merged.ndim else float(merged)

    def select(
        self, score: Score, rows: Rows, thresholds: ClassThresholds | ThresholdPair
    ) -> Array:
        if not isinstance(thresholds, ThresholdPair):
            return self.distinct.select(score, rows, thresholds)
        first = self.distinct.select(score, rows, thresholds.distinct)
        return first | self.repeated.select(score, rows, thresholds.repeated)

    def p_values(self, scores: np.ndarray, rows: Rows) -> np.ndarray:
        return np.maximum(
            self.distinct.p_values(scores, rows), self.repeated.p_values(scores, rows)
        )

    def guarantee(self, alpha: float, classes: np.ndarray) -> Guarantee:
        guarantee = self.distinct.guarantee(alpha, classes)
        if guarantee.caveat is None and (other := self.repeated.guarantee(alpha, classes)).caveat:
            return other
        return guarantee
