"""Per-class thresholds from kernel-weighted rows of all classes."""

from collections.abc import Iterator
from typing import Self

import numpy as np

from svckit._blocks.context import FitContext
from svckit._storage import Field, storable
from svckit._utils.threads import split_row_blocks
from svckit.calibration._base import Calibration, ScoredRows
from svckit.calibration._guarantee import Guarantee, explain_full_sets, format_level
from svckit.calibration._quantile import ROUNDING_TOLERANCE, conformal_quantile, count_required_rows
from svckit.validation import check_positive


@storable(
    "calibration.fuzzy",
    "scores_",
    "labels_",
    Field("positions_", stored_name="places_"),
    "variances_",
    "levels_",
)
class Fuzzy(Calibration[np.ndarray]):
    """Fuzzy class-wise calibration: each class also uses the rows of similarly frequent classes.

    Its time is proportional to the rows times the classes.

    Parameters
    ----------
    sigma : float, default=0.01
        The kernel's variance, before it is divided by one more than the class's row count. Large
        values give marginal thresholds, and small ones class-wise thresholds.
    reconformalize : bool, default=True
        Fit the kernel quantiles on half of the rows and calibrate their level on the other half,
        which gives marginal coverage. If False, there is no guarantee.

    Attributes
    ----------
    positions_, variances_ : ndarray of shape (K,)
        The center and the variance of each class's kernel.
    levels_ : ndarray of shape (n,)
        With `reconformalize`, the kernel p-value of each calibration row.

    References
    ----------
    T. Ding, J.-B. Fermanian and J. Salmon, "Conformal Prediction for Long-Tailed Classification",
    2025. https://arxiv.org/abs/2507.06867
    """

    name = "fuzzy"

    def __init__(self, sigma: float = 0.01, reconformalize: bool = True) -> None:
        self.sigma = sigma
        self.reconformalize = reconformalize

    @property
    def held_out_share(self) -> float:
        return 0.5 if self.reconformalize else 0.0

    def fit(self, task: FitContext, sample: ScoredRows, held_out: ScoredRows) -> Self:
        check_positive("sigma", self.sigma)
        reference = held_out if self.reconformalize else sample
        order = np.lexsort([reference.labels, reference.scores])
        self.scores_, self.labels_ = reference.scores[order], reference.labels[order]
        counts = np.bincount(self.labels_, minlength=task.n_classes)
        frequencies = counts if task.train_counts is None else task.train_counts
        jitter = np.random.default_rng(task.seed).uniform(-0.01, 0.01, task.n_classes)
        self.positions_ = frequencies / frequencies.max() + jitter
        self.variances_ = self.sigma / (counts + 1)
        if self.reconformalize:
            self.levels_ = np.empty(len(sample.rows))
            tail_counts = len(self.scores_) - np.searchsorted(self.scores_, sample.scores)
            for classes, table in self._iterate_p_value_tables():
                mask = (sample.labels >= classes.start) & (sample.labels < classes.stop)
                self.levels_[mask] = table[sample.labels[mask] - classes.start, tail_counts[mask]]
        return self

    def _iterate_p_value_tables(self) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield, per block of classes, the p-value of a score with j rows at or above it."""
        row_positions = self.positions_[self.labels_[::-1]]
        for classes in split_row_blocks(len(self.positions_), len(row_positions)):
            distances = row_positions - self.positions_[classes, None]
            weights = np.ones((len(distances), len(row_positions) + 1))
            exponents = distances**2 / (-2 * self.variances_[classes, None])
            weights[:, 1:] = np.exp(exponents.clip(min=-700))
            tails = weights.cumsum(axis=1)
            yield classes, tails / tails[:, -1:]

    def thresholds(self, alpha: float) -> np.ndarray:
        level = alpha * (1 + ROUNDING_TOLERANCE)
        if self.reconformalize:
            level = -conformal_quantile(-self.levels_, alpha) * (1 - ROUNDING_TOLERANCE)
        tables = self._iterate_p_value_tables()
        miss_counts = np.concatenate([(table <= level).sum(axis=1) for _, table in tables])
        candidates = np.concatenate([[np.inf], self.scores_[::-1]], dtype=np.float64)
        return candidates.take(miss_counts, mode="clip")

    def guarantee(self, alpha: float, classes: np.ndarray) -> Guarantee:
        if not self.reconformalize:
            return Guarantee("No guarantee: raw fuzzy thresholds only approximate the level.")
        threshold = conformal_quantile(self.levels_, alpha)
        return Guarantee(
            f"Marginal coverage: a set holds the true class at least {format_level(1 - alpha)} of "
            "the time. Coverage is more even over classes, but there is no per-class guarantee.",
            "marginal",
            1 - alpha,
            explain_full_sets(threshold, len(self.levels_), count_required_rows(alpha)),
        )
