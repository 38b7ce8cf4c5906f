"""One row with scalar statistics, for prediction at low latency."""

import numpy as np

from svckit._blocks.rows import MIN_UNITS_PER_CLASS, RandomKey, get_mass_unit


class SingleRow:
    """The members of `Rows` that the built-in scores read, for one NumPy row of shape (K,).

    An operation on a NumPy scalar is ten times faster than on a (1, 1) array, and gives the same
    bits. `is_regular` is False for a row that needs `Rows`: a non-finite or saturated one.
    """

    __slots__ = (
        "all_units",
        "gaps",
        "is_regular",
        "odds_against_top",
        "per_unit",
        "total_mass",
        "u",
        "unit",
    )

    def __init__(self, logits: np.ndarray) -> None:
        top = logits[logits.argmax()]
        # Below this bound, subtracting a finite mask from the maximum cannot overflow.
        self.is_regular = -1e30 < top < 1e30
        if not self.is_regular:
            return
        gaps = top - logits
        if gaps.itemsize > 4:
            with np.errstate(over="ignore"):
                gaps = gaps.astype(np.float32)
        self.gaps = gaps
        self.unit = unit = get_mass_unit(len(gaps))
        self.all_units = self.units_of(gaps)
        self.total_mass = np.add.reduce(self.all_units.astype(np.int64))
        other_mass = float(int(self.total_mass) - int(unit))
        self.per_unit = np.float64(1 / float(self.total_mass))
        self.odds_against_top = np.float64(other_mass / unit)
        self.is_regular = other_mass >= MIN_UNITS_PER_CLASS * len(gaps)

    def units_of(self, gaps: np.ndarray) -> np.ndarray:
        return np.exp(-gaps) * self.unit

    def draw_uniform(self, random_key: RandomKey | None) -> None:
        """Set `u`, which only the rank-based scores read."""
        self.u = random_key.draw_uniform(np.log(self.odds_against_top)) if random_key else 0.0
