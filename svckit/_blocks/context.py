"""Class metadata and targets that scores and calibrations receive in `fit`."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

#: What fitting reads of the held-out rows.
LearnsFrom = Literal["nothing", "logits", "labels"]


@dataclass(frozen=True)
class FitContext:
    """Class metadata, `alpha` and `size` for `fit`. No field depends on a calibration score.

    Attributes
    ----------
    classes : ndarray of shape (K,)
        The class names.
    alpha : float, default=0.1
        The error rate. With one per class, the smallest of them.
    size : float or None, default=None
        The target mean set size, which overrides `alpha`.
    prior : ndarray of shape (K,) or None, default=None
        The class prior that the logits reflect, if known.
    train_counts : ndarray of shape (K,) or None, default=None
        The training rows of each class, if known.
    importances : ndarray of shape (K,) or None, default=None
        The weight of each class if coverage is a mean over classes, and None if it is a mean over
        rows.
    label_counts : ndarray of shape (K,) or None, default=None
        The rows of each class among those that the tuning rows were drawn from. It is set only
        where the guarantee holds conditionally on these counts, so that using them is valid.
    allow_empty : bool, default=True
        Whether a set may be empty.
    seed : int, default=0
        The seed of every random choice.
    is_joint : bool, default=False
        Whether the mean over rows must reach the level too, besides the mean over classes.
    """

    classes: np.ndarray
    alpha: float = 0.1
    size: float | None = None
    prior: np.ndarray | None = None
    train_counts: np.ndarray | None = None
    importances: np.ndarray | None = None
    label_counts: np.ndarray | None = None
    allow_empty: bool = True
    seed: int = 0
    is_joint: bool = False

    @property
    def n_classes(self) -> int:
        """The number of classes, K."""
        return len(self.classes)

    def compute_row_weights(self, labels: np.ndarray) -> np.ndarray:
        """Return (n,) weights that sum to 1, under which the mean hit is the target coverage."""
        weights = np.ones(len(labels))
        if self.importances is not None:
            # The floor avoids a zero sum if no tuning row has a class of positive importance.
            weights = self.importances[labels] / np.bincount(labels)[labels] + 1e-300
        return weights / weights.sum()
