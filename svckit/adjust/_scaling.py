"""Corrections with parameters for every class, fitted to labeled rows."""

__lazy_modules__ = ["scipy.special"]

from typing import Any, Literal

import numpy as np
from scipy.special import softmax

from svckit._storage import storable
from svckit._utils.arrays import get_namespace
from svckit._utils.typing import Array
from svckit.adjust._base import Adjuster, AffineAdjuster, cast_like
from svckit.adjust._likelihood import Likelihood, MatrixCorrection, Penalty, PerClassCorrection
from svckit.adjust._numerics import MAX_MASKED_LOGIT, sum_blocks
from svckit.validation import (
    ClassesLike,
    ParameterError,
)

# Matrix scaling takes K^2 memory and K^2 time per row and pass.
MAX_MATRIX_CLASSES = 300


@storable("adjuster.vector_scaling", "penalty_", "class_mix_")
class VectorScaling(AffineAdjuster):
    """Fit a positive scale and an offset per class by held-out likelihood.

    The output reflects the class distribution of the rows given to `fit`. A class with few rows or
    none is corrected like the classes of similar frequency.

    Parameters
    ----------
    penalty : float or "auto", default="auto"
        The L2 penalty, against the summed loss, on each class's deviation from those classes.
        "auto" chooses it on a held-out third of the rows; 0 is plain vector scaling.
    class_weight : "balanced", optional
        Weight all classes equally, so that the output reflects a uniform prior.
    classes : array-like of shape (K,), optional
        The class names.

    Attributes
    ----------
    scale_, offset_ : ndarray of shape (K,)
        The fitted coefficients.
    penalty_ : float
        The penalty used.

    References
    ----------
    C. Guo, G. Pleiss, Y. Sun and K. Weinberger. On Calibration of Modern Neural Networks. ICML,
    2017. https://arxiv.org/abs/1706.04599
    """

    def __init__(
        self,
        penalty: Penalty = "auto",
        *,
        class_weight: Literal["balanced"] | None = None,
        classes: ClassesLike | None = None,
    ) -> None:
        self.penalty = penalty
        self.class_weight = class_weight
        self.classes = classes

    def _fit(self, z: np.ndarray, labels: np.ndarray) -> None:
        likelihood = Likelihood(z, labels, balanced=_is_balanced(self.class_weight))
        self.scale_, self.offset_, self.penalty_ = fit_per_class(likelihood, self.penalty)
        self.class_mix_ = _estimate_output_prior(self, z)

    def output_prior(self, prior: np.ndarray | None) -> np.ndarray | None:
        return self._make_uniform_prior() if self.class_weight else self.class_mix_


@storable("adjuster.lws", "penalty_")
class LWS(AffineAdjuster):
    """Learnable weight scaling: fit a scale per class, with all classes weighted equally.

    This equals rescaling the rows of the classifier's weight matrix, so it needs raw logits.

    Parameters
    ----------
    penalty : float or "auto", default="auto"
        As in `VectorScaling`.
    classes : array-like of shape (K,), optional
        The class names.

    Attributes
    ----------
    scale_ : ndarray of shape (K,)
        The fitted coefficients.
    penalty_ : float
        The penalty used.

    References
    ----------
    B. Kang, S. Xie, M. Rohrbach, Z. Yan, A. Gordo, J. Feng and Y. Kalantidis. Decoupling
    Representation and Classifier for Long-Tailed Recognition. ICLR, 2020.
    https://arxiv.org/abs/1910.09217
    """

    def __init__(self, penalty: Penalty = "auto", *, classes: ClassesLike | None = None) -> None:
        self.penalty = penalty
        self.classes = classes

    def _fit(self, z: np.ndarray, labels: np.ndarray) -> None:
        likelihood = Likelihood(z, labels, balanced=True)
        self.scale_, self.offset_, self.penalty_ = fit_per_class(
            likelihood, self.penalty, offsets=False
        )


@storable("adjuster.matrix_scaling", "matrix_", "offset_", "floor_", "class_mix_")
class MatrixScaling(Adjuster):
    """Fit ``A z + d`` by held-out likelihood, shrunk toward vector scaling.

    Parameters
    ----------
    penalty : float or "auto", default="auto"
        The L2 penalty, as in `VectorScaling`; 0 is plain matrix scaling.
    class_weight : "balanced", optional
        Weight all classes equally, so that the output reflects a uniform prior.
    max_classes : int, default=300
        More classes raise an error, because time and memory are quadratic in K.
    classes : array-like of shape (K,), optional
        The class names.

    Attributes
    ----------
    matrix_ : ndarray of shape (K, K)
        ``A``.
    offset_ : ndarray of shape (K,)
        ``d``.
    floor_ : float
        The value that replaces a masked logit in the other classes' sums.

    References
    ----------
    C. Guo, G. Pleiss, Y. Sun and K. Weinberger. On Calibration of Modern Neural Networks. ICML,
    2017. https://arxiv.org/abs/1706.04599
    """

    def __init__(
        self,
        penalty: Penalty = "auto",
        *,
        class_weight: Literal["balanced"] | None = None,
        max_classes: int = MAX_MATRIX_CLASSES,
        classes: ClassesLike | None = None,
    ) -> None:
        self.penalty = penalty
        self.class_weight = class_weight
        self.max_classes = max_classes
        self.classes = classes

    def _fit(self, z: np.ndarray, labels: np.ndarray) -> None:
        likelihood = Likelihood(z, labels, balanced=_is_balanced(self.class_weight))
        self.matrix_, self.offset_, self.floor_ = fit_matrix(
            likelihood, self.penalty, self.max_classes, hint="Use vector_scaling"
        )
        self.class_mix_ = _estimate_output_prior(self, z)

    def adjust_block(self, z: Array) -> Any:
        return apply_matrix(z, self.matrix_, self.offset_, self.floor_)

    def output_prior(self, prior: np.ndarray | None) -> np.ndarray | None:
        return self._make_uniform_prior() if self.class_weight else self.class_mix_


def fit_per_class(
    likelihood: Likelihood, penalty: Penalty, *, scales: bool = True, offsets: bool = True
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return each class's scale and offset, and the penalty used."""
    correction = PerClassCorrection(likelihood, scales=scales, offsets=offsets)
    theta, penalty = likelihood.maximize(correction, penalty)
    return *correction.compute_terms(theta), penalty


def fit_matrix(
    likelihood: Likelihood, penalty: Penalty, max_classes: int, *, hint: str
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the arguments of `apply_matrix`."""
    n_classes = likelihood.z.shape[1]
    if n_classes > max_classes:
        raise ParameterError(
            f"A full matrix for {n_classes:,} classes has {n_classes**2:,} parameters, and the "
            f"limit is {max_classes:,} classes. {hint}, or raise max_classes.",
            parameter="max_classes",
        )
    scale, offset, _ = fit_per_class(likelihood, penalty)
    correction = MatrixCorrection(likelihood, scale, offset)
    return *correction.compute_terms(likelihood.maximize(correction, penalty)[0]), correction.floor


def apply_matrix(z: Array, matrix: np.ndarray, offset: np.ndarray, floor: float) -> Any:
    """Return ``A z + d``, with masked logits left as they are."""
    xp = get_namespace(z)
    is_masked = z <= MAX_MASKED_LOGIT
    mixed = xp.where(is_masked, cast_like(floor, z), z) @ cast_like(matrix, z).T + cast_like(
        offset, z
    )
    return xp.where(is_masked, z, mixed)


def _estimate_output_prior(adjuster: Adjuster, z: np.ndarray) -> np.ndarray:
    """Return the mean adjusted prediction: the rows' class distribution, but with no class at 0."""
    expected = sum_blocks(
        lambda rows: softmax(adjuster.adjust_block(z[rows]), axis=1).sum(axis=0, dtype=float),
        *z.shape,
    )
    return (expected + 0.01) / (expected + 0.01).sum()


def _is_balanced(class_weight: str | None) -> bool:
    if class_weight not in (None, "balanced"):
        raise ParameterError(
            f'class_weight must be None or "balanced"; got {class_weight!r}.',
            parameter="class_weight",
        )
    return class_weight == "balanced"
