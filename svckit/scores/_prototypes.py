"""A score term that is bilinear in an embedding of the row and a vector of the class."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from svckit._blocks.rows import Rows
from svckit._storage import Field, Serializable, storable
from svckit._utils.arrays import to_same_device
from svckit._utils.typing import Array

#: Gaps are clipped to this many nats before they are embedded.
MAX_EMBEDDED_GAP = 50.0
#: The norm term saturates at this multiple of `min_norm`.
_MAX_NORM_RATIO = 8.0


@storable(
    "score.prototypes",
    "basis",
    "centre",
    "means",
    Field("min_norm", v1_value=1e-6),
    Field("norm_weight", v1_value=0.0),
)
@dataclass(eq=False, repr=False)
class Prototypes(Serializable):
    """The term ``means[k] @ v / r + norm_weight * log(r / min_norm)`` of class k.

    v is the row in the leading whitened directions of the logits, and r is
    ``sqrt(|v|^2 + min_norm^2)``. Products are taken in float64 and rounded to float32, which hides
    the last bits that vary with the batch.

    Attributes
    ----------
    basis, means : ndarray of shape (K, d)
    centre : ndarray of shape (d,)
    min_norm, norm_weight : float
    """

    basis: np.ndarray
    centre: np.ndarray
    means: np.ndarray
    min_norm: float
    norm_weight: float = 0.0

    def embed(self, rows: Rows) -> tuple[Array, Array]:
        """Return v / r with shape (n, d), and log(r / min_norm) with shape (n, 1)."""
        xp, dtype = rows.xp, rows.wide_float
        gaps = xp.astype(rows.gaps.clip(max=MAX_EMBEDDED_GAP), dtype)
        points = gaps @ to_same_device(self.basis, gaps, dtype)
        points -= to_same_device(self.centre, gaps, dtype)
        norms = xp.sqrt(xp.vecdot(points, points)[:, None] + self.min_norm**2)
        return points / norms, xp.log((norms / self.min_norm).clip(max=_MAX_NORM_RATIO))

    def all_labels(self, rows: Rows) -> Array:
        points, log_norms = self.embed(rows)
        products = points @ to_same_device(self.means, points, points.dtype).T
        terms = rows.xp.astype(products, rows.xp.float32)
        terms += rows.xp.astype(self.norm_weight * log_norms, rows.xp.float32)
        return terms

    def true_label(self, rows: Rows) -> Array:
        xp, (points, log_norms) = rows.xp, self.embed(rows)
        means = to_same_device(self.means, points, points.dtype)[rows.labels[:, 0]]
        products = xp.astype(xp.vecdot(points, means)[:, None], xp.float32)
        return products + xp.astype(self.norm_weight * log_norms, xp.float32)

    @cached_property
    def lower_bounds(self) -> np.ndarray:
        """The (K,) values below which the term of each class never falls."""
        norm_term = min(0.0, self.norm_weight * np.log(_MAX_NORM_RATIO))
        return (norm_term - np.linalg.norm(self.means, axis=1)).astype(np.float32)

    def limit_derivatives(self, limits: np.ndarray) -> None:
        """Shrink the term until its derivative in class k's logit is at most ``limits[k]``.

        The bound holds while k is not the top label. Then dv/dz is ``-basis[k]``, and with
        t = |v| / r it follows from ``t sqrt(1 - t^2) <= 1/2`` and ``t^2 sqrt(1 - t^2) < 0.385``.
        """
        steps = np.linalg.norm(self.basis, axis=1) / self.min_norm + 1e-30
        max_weight = float((limits / steps).min())  # takes at most half of any limit
        self.norm_weight = float(np.clip(self.norm_weight, -max_weight, max_weight))
        direct = -np.vecdot(self.means, self.basis) / self.min_norm
        indirect = 0.385 / 2 * (np.linalg.norm(self.means, axis=1) * steps - direct)
        remaining = limits - abs(self.norm_weight) * steps / 2
        self.means *= (remaining / np.maximum(remaining, direct.clip(0) + indirect))[:, None]
