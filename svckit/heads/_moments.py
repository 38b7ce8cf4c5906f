"""Class means and covariances, from which every class-mean classifier is built."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array


@dataclass(frozen=True)
class ClassMoments:
    """The first and second moments of labeled features, from `compute_class_moments`.

    Attributes
    ----------
    center : ndarray of shape (d,)
        The weighted mean of the class means.
    means : ndarray of shape (K, d)
        The class means minus `center`; zero for a class without rows.
    within, total : ndarray of shape (d, d)
        The within-class and the total covariance.
    """

    center: np.ndarray
    means: np.ndarray
    within: np.ndarray
    total: np.ndarray

    def shrink_covariance(self, shrinkage: float) -> np.ndarray:
        """Return the (d, d) within-class covariance, mixed with a multiple of the identity."""
        # The second term keeps the result invertible when every class has one row.
        ridge = shrinkage * self.within.trace() + 1e-3 * self.total.trace()
        identity = np.eye(len(self.within)) * (max(ridge, 0) / len(self.within) or 1.0)
        return (1 - shrinkage) * self.within + identity

    def solve_discriminant(self, shrinkage: float) -> np.ndarray:
        """Return the (K, d) weights of linear discriminant analysis on centered features."""
        return np.linalg.solve(self.shrink_covariance(shrinkage), self.means.T).T


def compute_class_moments(
    batches: Iterable[tuple[np.ndarray, np.ndarray]],
    counts: np.ndarray,
    class_weights: np.ndarray | None = None,
) -> ClassMoments:
    """Accumulate class means and covariances in one pass.

    Parameters
    ----------
    batches : iterable of (features, labels)
        Arrays of shape (n_batch, d) and (n_batch,). Labels are class indices.
    counts : ndarray of shape (K,)
        The number of rows of each class in all the batches.
    class_weights : ndarray of shape (K,), optional
        The relative weight of each class. The default, `counts`, weighs all rows equally.

    Returns
    -------
    ClassMoments
    """
    weights = np.where(counts > 0, counts if class_weights is None else class_weights, 0)
    weights = weights / weights.sum()
    row_scales = np.sqrt(weights / counts.clip(1))
    origin = sums = second = None
    for features, labels in batches:
        dtype = np.result_type(features.dtype, np.float32)
        if origin is None:
            # Shifting by an approximate mean avoids cancellation in the covariance.
            origin = features.mean(axis=0, dtype=dtype)
            sums, second = np.zeros((len(counts), len(origin))), np.zeros((len(origin),) * 2)
        rows = features - origin
        sums += sum_by_class(rows, labels, len(counts))
        rows *= row_scales[labels, None].astype(dtype)
        second += rows.T @ rows
    if origin is None or sums is None or second is None:
        raise ValueError("batches must contain at least one row.")
    means = sums / counts.clip(1)[:, None]
    center = weights @ means
    within, total = second - means.T * weights @ means, second - np.outer(center, center)
    return ClassMoments(origin + center, (means - center) * (counts > 0)[:, None], within, total)


def sum_by_class(rows: np.ndarray, labels: np.ndarray, n_classes: int) -> np.ndarray:
    """Return the (n_classes, d) sums of the rows of each class."""
    ones, indices = np.ones(len(labels), dtype=rows.dtype), np.arange(len(labels))
    return csr_array((ones, (labels, indices)), shape=(n_classes, len(labels))) @ rows
