"""Offsets fitted to a batch of unlabeled rows and then fixed: Sinkhorn and EM."""

__lazy_modules__ = ["scipy.special"]

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import gammaln, logsumexp, softmax
from sklearn.exceptions import ConvergenceWarning

from svckit._blocks.context import LearnsFrom
from svckit._storage import storable
from svckit._utils.typing import Array
from svckit.adjust._base import AffineAdjuster
from svckit.adjust._likelihood import Likelihood, Penalty
from svckit.adjust._numerics import MAX_MASKED_LOGIT, compute_mean_softmax, minimize_scaled
from svckit.adjust._scaling import MAX_MATRIX_CLASSES, apply_matrix, fit_matrix, fit_per_class
from svckit.validation import (
    ClassesLike,
    CountsLike,
    LogitsLike,
    ParameterError,
    check_positive,
    compute_class_prior,
)

# The classical fixed-point updates only initialize L-BFGS, which needs far fewer passes.
_FIXED_POINT_STEPS = 5


class _UnlabeledAdjuster(AffineAdjuster):
    unlabeled: LogitsLike | None
    fit_only = ("unlabeled",)

    @property
    def learns_from(self) -> LearnsFrom:
        return "logits" if self.unlabeled is None else "nothing"

    def _get_unlabeled_logits(self, z: np.ndarray) -> np.ndarray:
        return z if self.unlabeled is None else self._read_logits("unlabeled")


@storable(None, "target_prior_")
class _TransportAdjuster(_UnlabeledAdjuster):
    target_prior: CountsLike | None

    _missing_labels_hint = "Pass the labels, or the rows' class distribution as target_prior=."

    def _set_target_prior(self, labels: np.ndarray, predict_mean: Callable[[], np.ndarray]) -> None:
        """Read `target_prior`, or estimate it from `labels` and the model's mean prediction."""
        if self.target_prior is not None:
            self.target_prior_ = self._read_prior("target_prior")
        elif self.unlabeled is None:
            counts = np.bincount(labels, minlength=self.n_classes_)
            self.target_prior_ = _shrink_frequencies(counts, predict_mean())
        else:
            raise ParameterError(
                f"{type(self).__name__} needs the class distribution of the unlabeled rows. Pass "
                "it as target_prior= (np.ones(K) for balanced rows), or use 'em_prior', which "
                "estimates it.",
                parameter="target_prior",
            )

    def output_prior(self, prior: np.ndarray | None) -> np.ndarray | None:
        return self.target_prior_


@storable("adjuster.sinkhorn")
class SinkhornAdjustment(_TransportAdjuster):
    """Shift the logits until the mean prediction equals a target prior.

    This solves entropic optimal transport from rows to classes. The offsets are then fixed, so
    later rows are adjusted independently.

    Parameters
    ----------
    target_prior : array-like of shape (K,) or mapping, optional
        The class distribution of the rows, as counts or probabilities. Required for rows without
        labels. By default the label frequencies, shrunk toward the model's mean prediction.
    epsilon : float, default=1.0
        The weight of the entropy, which acts as a temperature.
    unlabeled : array-like of shape (n, K), optional
        Logits to balance instead of those given to `fit`.
    tol : float, default=1e-6
        The largest error allowed in a class's mean probability.
    max_iter : int, default=1000
        The maximum number of L-BFGS iterations.
    classes : array-like of shape (K,), optional
        The class names.

    Attributes
    ----------
    offset_, target_prior_ : ndarray of shape (K,)
        The offsets, and the mean prediction that they produce.

    References
    ----------
    H. Peng, M. Sun and P. Li. Optimal Transport for Long-Tailed Recognition with Learnable Cost
    Matrix. ICLR, 2022. https://openreview.net/forum?id=t98k9ePQQpn
    """

    def __init__(
        self,
        target_prior: CountsLike | None = None,
        *,
        epsilon: float = 1.0,
        unlabeled: LogitsLike | None = None,
        tol: float = 1e-6,
        max_iter: int = 1000,
        classes: ClassesLike | None = None,
    ) -> None:
        self.target_prior = target_prior
        self.epsilon = epsilon
        self.unlabeled = unlabeled
        self.tol = tol
        self.max_iter = max_iter
        self.classes = classes

    @property
    def learns_from(self) -> LearnsFrom:
        needs_labels = self.target_prior is None and self.unlabeled is None
        return "labels" if needs_labels else super().learns_from

    def _fit(self, z: np.ndarray, labels: np.ndarray) -> None:
        batch = self._get_unlabeled_logits(z)
        self.scale_ = 1 / check_positive("epsilon", self.epsilon)
        self._set_target_prior(labels, lambda: compute_mean_softmax(z, self.scale_)[1])
        target = self.target_prior_
        self.offset_ = _solve_transport(batch, self.scale_, target, self.tol, self.max_iter)


@storable("adjuster.learned_cost_sinkhorn", "floor_")
class LearnedCostSinkhorn(_TransportAdjuster):
    """Learn the transport cost ``-log softmax(A z)`` on labeled rows, then balance.

    At convergence, Sinkhorn's offsets for the labeled rows' class distribution are the offsets of
    greatest likelihood. So ``A`` is that of vector or matrix scaling, and nothing is unrolled.

    Parameters
    ----------
    target_prior : array-like of shape (K,) or mapping, optional
        The class distribution of the rows to balance, with the default of `SinkhornAdjustment`.
    diagonal : bool, default=True
        Learn a diagonal ``A``. A full one is limited to `max_classes` classes.
    penalty : float or "auto", default="auto"
        As in `VectorScaling`.
    unlabeled : array-like of shape (n, K), optional
        Logits to balance instead of those given to `fit`, which then only fit the cost.
    tol : float, default=1e-6
        As in `SinkhornAdjustment`.
    max_iter : int, default=1000
        As in `SinkhornAdjustment`.
    max_classes : int, default=300
        As in `MatrixScaling`.
    classes : array-like of shape (K,), optional
        The class names.

    Attributes
    ----------
    scale_ : ndarray of shape (K,) or (K, K)
        ``A``, or its diagonal.
    offset_, target_prior_ : ndarray of shape (K,)
        As in `SinkhornAdjustment`.

    References
    ----------
    H. Peng, M. Sun and P. Li. Optimal Transport for Long-Tailed Recognition with Learnable Cost
    Matrix. ICLR, 2022. https://openreview.net/forum?id=t98k9ePQQpn
    """

    def __init__(
        self,
        target_prior: CountsLike | None = None,
        *,
        diagonal: bool = True,
        penalty: Penalty = "auto",
        unlabeled: LogitsLike | None = None,
        tol: float = 1e-6,
        max_iter: int = 1000,
        max_classes: int = MAX_MATRIX_CLASSES,
        classes: ClassesLike | None = None,
    ) -> None:
        self.target_prior = target_prior
        self.diagonal = diagonal
        self.penalty = penalty
        self.unlabeled = unlabeled
        self.tol = tol
        self.max_iter = max_iter
        self.max_classes = max_classes
        self.classes = classes

    @property
    def learns_from(self) -> LearnsFrom:
        return "labels"

    def _fit(self, z: np.ndarray, labels: np.ndarray) -> None:
        batch, likelihood = self._get_unlabeled_logits(z), Likelihood(z, labels)
        if self.diagonal:
            self.scale_, self.offset_, _ = fit_per_class(likelihood, self.penalty)
        else:
            self.scale_, self.offset_, self.floor_ = fit_matrix(
                likelihood, self.penalty, self.max_classes, hint="Pass diagonal=True"
            )
        batch = self.adjust_block(batch)
        self._set_target_prior(labels, lambda: compute_mean_softmax(batch)[1])
        self.offset_ += _solve_transport(batch, 1.0, self.target_prior_, self.tol, self.max_iter)

    def adjust_block(self, z: Array) -> Any:
        if self.diagonal:
            return super().adjust_block(z)
        return apply_matrix(z, np.asarray(self.scale_), np.asarray(self.offset_), self.floor_)


@storable("adjuster.em_prior", "estimated_prior_")
class EMPrior(_UnlabeledAdjuster):
    """Estimate the class prior of unlabeled rows, and move the logits to it.

    The logits should be calibrated first.

    Parameters
    ----------
    prior : array-like of shape (K,) or mapping
        The class prior that the logits reflect, as counts or probabilities.
    unlabeled : array-like of shape (n, K), optional
        Logits of the new population, instead of those given to `fit`.
    smoothing : float, default=1.0
        A pseudo-count added to the estimated and the expected count of each class, so that a few
        rows neither exclude nor inflate a rare class. 0 gives plain maximum likelihood.
    max_iter : int, default=1000
        The maximum number of L-BFGS iterations.
    classes : array-like of shape (K,), optional
        The class names.

    Attributes
    ----------
    estimated_prior_ : ndarray of shape (K,)
        The class distribution of the unlabeled rows.

    References
    ----------
    M. Saerens, P. Latinne and C. Decaestecker. Adjusting the Outputs of a Classifier to New a
    Priori Probabilities: A Simple Procedure. Neural Computation 14(1), 2002.
    """

    def __init__(
        self,
        prior: CountsLike | None = None,
        *,
        unlabeled: LogitsLike | None = None,
        smoothing: float = 1.0,
        max_iter: int = 1000,
        classes: ClassesLike | None = None,
    ) -> None:
        self.prior = prior
        self.unlabeled = unlabeled
        self.smoothing = smoothing
        self.max_iter = max_iter
        self.classes = classes

    def _fit(self, z: np.ndarray, labels: np.ndarray) -> None:
        prior, batch = self._read_prior("prior"), self._get_unlabeled_logits(z)
        pseudo_count = check_positive("smoothing", self.smoothing, or_zero=True) / len(batch)

        log_expected, total = np.log(prior + pseudo_count), 1 + pseudo_count * len(prior)

        # The offsets are log-ratios of new to old prior; smoothing is a gamma prior on each ratio.
        def compute_loss(offset: np.ndarray) -> tuple[float, np.ndarray]:
            log_total, mean = compute_mean_softmax(batch, offset=offset)
            value = (
                total * logsumexp(log_expected + offset) - log_total - pseudo_count * offset.sum()
            )
            return value, total * softmax(log_expected + offset) - mean - pseudo_count

        offset = np.zeros(len(prior))
        for _ in range(min(_FIXED_POINT_STEPS, self.max_iter)):
            offset = (
                np.log(compute_mean_softmax(batch, offset=offset)[1] + pseudo_count) - log_expected
            )
        if self.max_iter > _FIXED_POINT_STEPS:
            steps = self.max_iter - _FIXED_POINT_STEPS
            curvature = np.exp(log_expected + offset) + 1e-9
            offset = minimize_scaled(compute_loss, offset, curvature, maxiter=steps, gtol=1e-6)
        self.scale_, self.offset_ = 1.0, offset - logsumexp(offset, b=prior)
        self.estimated_prior_ = prior * np.exp(self.offset_)

    def output_prior(self, prior: np.ndarray | None) -> np.ndarray | None:
        return self.estimated_prior_


def _solve_transport(
    z: np.ndarray, scale: float | np.ndarray, target: np.ndarray, tol: float, max_iter: int
) -> np.ndarray:
    """Return the offsets at which the mean of ``softmax(scale * z + offset)`` is `target`."""
    tol = check_positive("tol", tol, or_zero=True)
    is_unmasked = z.max(axis=0) > MAX_MASKED_LOGIT  # no offset affects a fully masked class
    target = target * is_unmasked / target[is_unmasked].sum()
    curvature = np.where(is_unmasked, target, 1)

    def compute_dual(offset: np.ndarray, ridge: float = 0.0) -> tuple[float, np.ndarray]:
        log_total, mean = compute_mean_softmax(z, scale, offset)
        value = log_total - target @ offset + ridge * offset @ offset / 2
        return value, mean - target + ridge * offset

    start = np.zeros(len(target))
    for _ in range(_FIXED_POINT_STEPS):
        start[is_unmasked] += np.log(
            target[is_unmasked] / compute_mean_softmax(z, scale, start)[1][is_unmasked]
        )
    gtol = tol / np.sqrt(target.max())
    offset = minimize_scaled(
        compute_dual, start, curvature, maxiter=max_iter, maxfun=2 * max_iter, gtol=gtol, ftol=0
    )
    error = np.abs(compute_dual(offset)[1]).max()
    if error > 10 * tol:
        # The offsets diverge for an unreachable target; a ridge weighing one row bounds them.
        ridge = 1 / len(z)
        offset = minimize_scaled(
            lambda v: compute_dual(v, ridge), np.zeros_like(start), curvature + ridge
        )
        warnings.warn(
            f"Sinkhorn missed target_prior by {error:.2g}, and used regularized offsets instead. "
            "Masked classes or zero probabilities can put the target out of reach; otherwise pass "
            "more rows or raise max_iter.",
            ConvergenceWarning,
            stacklevel=4,
        )
    return np.where(is_unmasked, offset, offset[is_unmasked].mean())


def _shrink_frequencies(counts: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """Return the posterior mean class distribution under a Dirichlet prior with this mean.

    The concentration maximizes the marginal likelihood of `counts`. With a few rows per class, the
    raw frequencies are mostly noise, which Sinkhorn would add to the logits.
    """
    total, concentrations = counts.sum(), np.geomspace(1, 1e8, 33)
    pseudo_counts = concentrations[:, None] * np.maximum(mean, 1e-12)
    log_likelihoods = (gammaln(pseudo_counts + counts) - gammaln(pseudo_counts)).sum(axis=1)
    log_likelihoods += gammaln(concentrations) - gammaln(concentrations + total)
    return compute_class_prior(counts + pseudo_counts[log_likelihoods.argmax()])
