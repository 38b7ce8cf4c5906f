"""Embed rows in the leading whitened directions of the logits.

A whole row of logits often identifies a rare class better than that class's own logit does.
"""

from dataclasses import replace

import numpy as np

from svckit.scores._prototypes import MAX_EMBEDDED_GAP, Prototypes

_DIMENSION_COUNT = 48
_OVERSAMPLING = 10
# Added to each variance, as a fraction of their mean, so that whitening does not amplify noise.
_DAMPING = 0.1
# Class means are shrunk towards zero, as if each class had this many more rows at the origin.
_SHRINKAGE = 1.0
# The floor of a row's norm, as a fraction of the typical norm. It bounds the derivatives.
_MIN_NORM_FRACTION = 0.4


class Embedding:
    """The whitening of a sample of (n, K) gaps, and the class statistics in that space."""

    def __init__(self, gaps: np.ndarray, seed: int) -> None:
        gaps = np.minimum(gaps, MAX_EMBEDDED_GAP)
        gaps -= gaps.mean(axis=1, keepdims=True)
        self.mean_gaps = gaps.mean(axis=0)
        gaps -= self.mean_gaps
        self.log_spreads = np.log(np.einsum("ij,ij->j", gaps, gaps) / len(gaps) + 1e-3) / 2
        vectors, variances = _find_principal_components(gaps, seed)
        vectors -= vectors.mean(axis=0)  # ignores a shift of the whole row
        scales = (variances + _DAMPING * variances.mean() + 1e-6) ** -0.5
        basis = vectors * scales
        min_norm = _MIN_NORM_FRACTION * np.sqrt(variances @ scales**2) + 1e-6
        self.projection = Prototypes(
            basis, self.mean_gaps @ basis, np.zeros_like(basis), float(min_norm)
        )

    def fit_means(self, points: np.ndarray, labels: np.ndarray) -> None:
        """Sum the embedded tuning rows of each class."""
        self.sums = np.zeros_like(self.projection.basis)
        np.add.at(self.sums, labels, points)
        self.counts = np.bincount(labels, minlength=len(self.sums)) + _SHRINKAGE

    def compute_similarities(
        self, points: np.ndarray, labels: np.ndarray, columns: np.ndarray
    ) -> np.ndarray:
        """Return the (n, m) products of the points with the leave-one-out means of `columns`."""
        is_own = columns == labels[:, None]
        products = np.matvec(self.sums[columns], points)
        products -= is_own * np.vecdot(points, points)[:, None]
        return products / (self.counts[columns] - is_own)

    def make_prototypes(self, mean_weight: float, norm_weight: float) -> Prototypes:
        means = self.sums * (mean_weight / self.counts[:, None])
        return replace(self.projection, means=means, norm_weight=float(norm_weight))


def _find_principal_components(values: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the leading (K, d) directions of centered rows and their variances, by random probes.

    The probes run over the rows, so the order of the classes does not matter. This avoids the
    import time of scikit-learn's `randomized_svd`.
    """
    count = min(_DIMENSION_COUNT, min(values.shape) - 1)
    probe_count = min(count + _OVERSAMPLING, *values.shape)
    probes = np.random.default_rng(seed).standard_normal((len(values), probe_count), np.float32)
    for _ in range(2):
        span = np.linalg.qr((values.T @ np.linalg.qr(probes).Q).astype(np.float64)).Q
        probes = values @ span.astype(np.float32)
    variances, rotation = np.linalg.eigh(probes.T.astype(np.float64) @ probes / len(values))
    return span @ rotation[:, -count:], variances[-count:].clip(0)
