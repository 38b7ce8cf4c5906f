"""Corrections of the training imbalance with one strength parameter, fixed or searched."""

__lazy_modules__ = ["scipy.special"]

from collections.abc import Callable
from typing import Literal

import numpy as np
from scipy.special import softmax
from sklearn.utils import check_array

from svckit._blocks.context import LearnsFrom
from svckit._blocks.rows import Rows
from svckit._storage import storable
from svckit._utils.arrays import to_numpy
from svckit._utils.threads import map_blocks
from svckit._utils.typing import ArrayLike
from svckit.adjust._base import AffineAdjuster, apply_affine
from svckit.adjust._numerics import get_true_logits
from svckit.validation import (
    ClassesLike,
    CountsLike,
    ParameterError,
    check_positive,
)

type Strength = float | Literal["auto"]
type Terms = tuple[float | np.ndarray, float | np.ndarray]

_COVERAGE_LEVELS = (0.7, 0.8, 0.9, 0.95)


class _SingleParameterAdjuster(AffineAdjuster):
    _parameter = "tau"
    _candidates = np.arange(21) / 10

    @property
    def learns_from(self) -> LearnsFrom:
        return "labels" if getattr(self, self._parameter) == "auto" else "nothing"

    def _fit_strength(
        self,
        get_terms: Callable[[float], Terms],
        z: np.ndarray,
        labels: np.ndarray,
        importances: np.ndarray | None = None,
    ) -> float:
        """Set the scale and the offset to ``get_terms(strength)``, and return the strength."""
        strength = getattr(self, self._parameter)
        if strength == "auto":
            weights = 1 / np.bincount(labels)[labels]
            if importances is not None:
                weights *= importances[labels]
            candidates = [get_terms(value) for value in self._candidates]
            strength = self._candidates[_select_candidate(candidates, z, labels, weights)]
        strength = check_positive(self._parameter, strength, or_zero=True)
        self.scale_, self.offset_ = get_terms(strength)
        return strength


@storable("adjuster.logit_adjustment", "prior_", "tau_")
class LogitAdjustment(_SingleParameterAdjuster):
    """Replace the prior in the logits: ``z - tau log(prior) + log(target_prior)``.

    Parameters
    ----------
    prior : array-like of shape (K,) or mapping
        The class prior that the logits reflect, as counts or probabilities.
    target_prior : array-like of shape (K,) or mapping, optional
        The prior to move to; uniform by default.
    tau : float or "auto", default=1.0
        1 is Bayes' rule for calibrated logits. "auto" searches 0, 0.1, ..., 2 for the best
        accuracy under the target prior, among the values that do not enlarge the sets.
    classes : array-like of shape (K,), optional
        The class names.

    Attributes
    ----------
    tau_ : float
        The strength used.

    References
    ----------
    A. Menon, S. Jayasumana, A. Rawat, H. Jain, A. Veit and S. Kumar. Long-Tail Learning via Logit
    Adjustment. ICLR, 2021. https://arxiv.org/abs/2007.07314

    Examples
    --------
    >>> from scipy.special import softmax
    >>> adjusted = LogitAdjustment(prior=[900, 100]).fit_transform([[0.75, 0.25]])
    >>> softmax(adjusted, axis=1).round(2)
    array([[0.25, 0.75]])
    """

    def __init__(
        self,
        prior: CountsLike | None = None,
        *,
        target_prior: CountsLike | None = None,
        tau: Strength = 1.0,
        classes: ClassesLike | None = None,
    ) -> None:
        self.prior = prior
        self.target_prior = target_prior
        self.tau = tau
        self.classes = classes

    def _fit(self, z: np.ndarray, labels: np.ndarray) -> None:
        self.prior_ = self._read_prior("prior")
        target = self._read_prior_or_uniform("target_prior")
        log_prior, log_target = np.log(self.prior_), np.log(target)
        self.tau_ = self._fit_strength(
            lambda tau: (1.0, log_target - tau * log_prior), z, labels, target
        )

    def output_prior(self, prior: np.ndarray | None) -> np.ndarray | None:
        if self.tau == "auto":  # the search found how much of the prior the logits held
            return self._read_prior_or_uniform("target_prior")
        return softmax(np.log(self.prior_ if prior is None else prior) + self.offset_)


@storable("adjuster.tau_normalize", "tau_")
class TauNormalize(_SingleParameterAdjuster):
    """Divide each class's weights by their norm to the power `tau`, and drop the bias.

    It needs raw logits, and helps only where the norms grow with the class counts.

    Parameters
    ----------
    weight : array-like of shape (K, D) or (K,)
        The last layer's weight matrix, or the norms of its rows.
    bias : array-like of shape (K,), optional
        The last layer's bias, if it has one.
    tau : float or "auto", default="auto"
        "auto" searches 0, 0.1, ..., 2 for the best balanced accuracy, among the values that
        do not enlarge the sets at macro coverage.
    classes : array-like of shape (K,), optional
        The class names.

    Attributes
    ----------
    tau_ : float
        The strength used.

    References
    ----------
    B. Kang, S. Xie, M. Rohrbach, Z. Yan, A. Gordo, J. Feng and Y. Kalantidis. Decoupling
    Representation and Classifier for Long-Tailed Recognition. ICLR, 2020.
    https://arxiv.org/abs/1910.09217
    """

    def __init__(
        self,
        weight: ArrayLike | None = None,
        bias: ArrayLike | None = None,
        *,
        tau: Strength = "auto",
        classes: ClassesLike | None = None,
    ) -> None:
        self.weight = weight
        self.bias = bias
        self.tau = tau
        self.classes = classes

    def _fit(self, z: np.ndarray, labels: np.ndarray) -> None:
        if self.weight is None:
            raise ParameterError(
                "TauNormalize needs the last layer of the model. Pass "
                'make_adjuster("tau_normalize", weight=layer.weight, bias=layer.bias).',
                parameter="weight",
            )
        weight = self._read_layer_array("weight")
        norms = weight if weight.ndim == 1 else np.linalg.norm(weight, axis=1)
        if norms.min() < 0:
            raise ParameterError(
                "A one-dimensional weight holds norms, which cannot be negative.",
                parameter="weight",
            )
        norms = np.where(norms > 0, norms, 1)  # no scale changes a row of zeros
        bias = 0.0 if self.bias is None else self._read_layer_array("bias").reshape(len(norms))
        self.tau_ = self._fit_strength(lambda tau: (norms**-tau, -bias * norms**-tau), z, labels)

    def _read_layer_array(self, name: str) -> np.ndarray:
        values = to_numpy(getattr(self, name))
        values = check_array(values, dtype=float, ensure_2d=False, input_name=name)
        if len(values) != self.n_classes_:
            raise ParameterError(
                f"{name} has shape {values.shape}, but needs a row for each of the "
                f"{self.n_classes_} classes. Transpose a Keras or Flax kernel.",
                parameter=name,
            )
        return values


@storable("adjuster.rescale_weights", "gamma_")
class RescaleWeights(_SingleParameterAdjuster):
    """Multiply each class's logit by ``(n_max / n_k) ** gamma``.

    It needs the raw logits of a last layer without a bias.

    Parameters
    ----------
    train_counts : array-like of shape (K,) or mapping
        The number of training rows in each class.
    gamma : float or "auto", default="auto"
        "auto" searches 0, 0.025, ..., 0.5 for the best balanced accuracy, among the values that
        do not enlarge the sets at macro coverage.
    classes : array-like of shape (K,), optional
        The class names.

    Attributes
    ----------
    gamma_ : float
        The strength used.

    References
    ----------
    B. Kim and J. Kim. Adjusting Decision Boundary for Class Imbalanced Learning. IEEE Access 8,
    2020. https://arxiv.org/abs/1912.01857
    """

    _parameter = "gamma"
    _candidates = np.arange(21) / 40

    def __init__(
        self,
        train_counts: CountsLike | None = None,
        *,
        gamma: Strength = "auto",
        classes: ClassesLike | None = None,
    ) -> None:
        self.train_counts = train_counts
        self.gamma = gamma
        self.classes = classes

    def _fit(self, z: np.ndarray, labels: np.ndarray) -> None:
        prior = self._read_prior("train_counts")
        ratios = prior.max() / prior
        self.gamma_ = self._fit_strength(lambda gamma: (ratios**gamma, 0.0), z, labels)


def _select_candidate(
    candidates: list[Terms], z: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> int:
    """Return the index of the most accurate candidate whose sets are no larger than the first's."""

    def predict_block(rows: slice) -> list[np.ndarray]:
        return [apply_affine(z[rows], *terms).argmax(axis=1) for terms in candidates]

    is_correct = np.hstack(map_blocks(predict_block, *z.shape)) == labels
    # Rounding makes ties exact in any row order, and a tie goes to the smaller strength.
    accuracies = (is_correct @ weights / weights.sum()).round(10)
    ranking = np.argsort(-accuracies, stable=True).tolist()
    max_size = _estimate_set_size(candidates[0], z, labels, weights)
    return next(
        index
        for index in ranking
        if index == 0 or _estimate_set_size(candidates[index], z, labels, weights) <= max_size
    )


def _estimate_set_size(
    terms: Terms, z: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> float:
    """Return the mean log size of LAC sets over several levels of weighted coverage."""

    def score_block(rows: slice) -> np.ndarray:
        block = Rows(apply_affine(z[rows], *terms))
        return block.gaps + block.top_surprisal

    with np.errstate(over="ignore"):
        scores = np.concatenate(map_blocks(score_block, *z.shape))
    true_scores = get_true_logits(scores, labels)
    thresholds = np.quantile(true_scores, _COVERAGE_LEVELS, weights=weights, method="inverted_cdf")
    return float(np.log([np.count_nonzero(scores <= value) for value in thresholds]).mean())
