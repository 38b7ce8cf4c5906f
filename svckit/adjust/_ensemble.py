"""Weighted sums of several models' logits, given side by side."""

__lazy_modules__ = ["scipy.optimize", "scipy.special"]

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.optimize import LinearConstraint, minimize
from scipy.special import softmax

from svckit._blocks.context import LearnsFrom
from svckit._blocks.sampling import subsample_rows
from svckit._storage import Field, storable
from svckit._utils.arrays import get_namespace, to_numpy
from svckit._utils.typing import Array, ArrayLike
from svckit.adjust._base import Adjuster, cast_like
from svckit.adjust._likelihood import Likelihood, Penalty
from svckit.adjust._numerics import MAX_MASKED_LOGIT, sum_blocks, to_dataset
from svckit.adjust._scaling import fit_per_class
from svckit.validation import (
    ClassesLike,
    CountsLike,
    InputError,
    LogitsLike,
    ParameterError,
    check_number,
    is_probability_row,
)

# The number of rows from which `fit` infers whether a model's outputs are probabilities.
_DETECTION_ROWS = 64


@storable(None, "weights_", Field("is_probability_", v1_value=None))
class _WeightedSum(Adjuster):
    weights_: np.ndarray
    offset_: float | np.ndarray = 0.0
    #: Whether each model outputs probabilities. None, from format version 1, decides per row.
    is_probability_: np.ndarray | None

    def adjust_block(self, z: Array) -> Any:
        xp, pairs = get_namespace(z), zip(self.weights_, self._split_members(z), strict=True)
        members = [(float(weight), member) for weight, member in pairs if weight]
        with np.errstate(over="ignore"):
            total = xp.sum(xp.stack([weight * member for weight, member in members]), axis=0)
        # Where the models' masks together exclude every class, keep what any of them allows.
        is_fully_masked = xp.max(total, axis=1, keepdims=True) == -np.inf
        maxima = xp.max(xp.stack([member for _, member in members]), axis=0)
        return xp.where(is_fully_masked, maxima, total) + cast_like(self.offset_, z)

    def _fit(self, z: np.ndarray, labels: np.ndarray) -> None:
        # Side by side, probabilities do not sum to 1, so the input check may read them as logits.
        sample = subsample_rows(to_dataset(z), _DETECTION_ROWS, 0).read_logits()
        members = np.hsplit(sample, self.n_models)
        self.is_probability_ = np.array([is_probability_row(m).mean() > 0.5 for m in members])
        self._fit_weights(z, labels)

    @abstractmethod
    def _fit_weights(self, z: np.ndarray, labels: np.ndarray) -> None: ...

    def _split_members(self, z: Array) -> list[Any]:
        """Return each model's logits."""
        xp, width, members = get_namespace(z), self.n_classes_, []
        for index in range(self.n_models):
            member = z[:, index * width : (index + 1) * width]
            if self.is_probability_ is None or self.is_probability_[index]:
                with np.errstate(all="ignore"):
                    needs_log = xp.min(member, axis=1, keepdims=True) >= 0
                    if self.is_probability_ is None:
                        needs_log &= abs(member.sum(axis=1, keepdims=True) - 1) < 1e-2
                    member = xp.where(needs_log, xp.log(member), member)
            members.append(member)
        return members


@storable("adjuster.ensemble")
class Ensemble(_WeightedSum):
    """Average the logits of several models, such as a fine-tuned and a zero-shot one.

    Parameters
    ----------
    weights : array-like of shape (n_models,), optional
        The weight of each model; equal by default.
    n_models : int, default=2
        The number of models.
    classes : array-like of shape (K,), optional
        The class names.

    Attributes
    ----------
    weights_ : ndarray of shape (n_models,)
        The weights, normalized to a sum of 1.

    Examples
    --------
    >>> fine_tuned, zero_shot = [[4.0, -2.0]], [[0.0, 6.0]]
    >>> Ensemble(weights=(0.75, 0.25)).fit_transform(np.hstack([fine_tuned, zero_shot]))
    array([[3., 0.]])
    """

    def __init__(
        self,
        weights: ArrayLike | None = None,
        *,
        n_models: int = 2,
        classes: ClassesLike | None = None,
    ) -> None:
        self.weights = weights
        self.n_models = n_models
        self.classes = classes

    @property
    def learns_from(self) -> LearnsFrom:
        return "nothing"

    def _fit_weights(self, z: np.ndarray, labels: np.ndarray) -> None:
        weights = np.ones(self.n_models) if self.weights is None else to_numpy(self.weights)
        if weights.shape != (self.n_models,):
            raise ParameterError(
                f"weights needs one number for each of the n_models={self.n_models} models; "
                f"got {self.weights!r}.",
                parameter="weights",
            )
        if not (weights.min() >= 0 and 0 < weights.sum() < np.inf):
            raise ParameterError(
                f"weights must be finite, at least 0 and not all 0; got {weights}.",
                parameter="weights",
            )
        self.weights_ = weights / weights.sum()


@storable("adjuster.generalized_logit_adjustment", "pretraining_prior_", "offset_")
class GeneralizedLogitAdjustment(_WeightedSum):
    """Add a fine-tuned and a zero-shot model's logits, after removing the prior of each.

    The input is ``np.hstack([fine_tuned, zero_shot])``, and the output reflects a uniform prior.

    Parameters
    ----------
    prior : array-like of shape (K,) or mapping, optional
        The class prior that the fine-tuned logits reflect; uniform by default.
    pretraining_prior : array-like of shape (K,) or mapping, optional
        That of the zero-shot logits. By default it is estimated from labeled rows, weighted to be
        balanced, together with a temperature for the zero-shot model.
    penalty : float or "auto", default="auto"
        For that estimate, as in `VectorScaling`.
    classes : array-like of shape (K,), optional
        The class names.

    Attributes
    ----------
    pretraining_prior_ : ndarray of shape (K,)
        The class prior that the zero-shot logits reflect.
    weights_ : ndarray of shape (2,)
        1, and the zero-shot model's inverse temperature.

    References
    ----------
    B. Zhu, K. Tang, Q. Sun and H. Zhang. Generalized Logit Adjustment: Calibrating Fine-tuned
    Models by Removing Label Bias in Foundation Models. NeurIPS, 2023.
    https://arxiv.org/abs/2310.08106
    """

    n_models = 2

    def __init__(
        self,
        prior: CountsLike | None = None,
        *,
        pretraining_prior: CountsLike | None = None,
        penalty: Penalty = "auto",
        classes: ClassesLike | None = None,
    ) -> None:
        self.prior = prior
        self.pretraining_prior = pretraining_prior
        self.penalty = penalty
        self.classes = classes

    @property
    def learns_from(self) -> LearnsFrom:
        return "labels" if self.pretraining_prior is None else "nothing"

    def _fit_weights(self, z: np.ndarray, labels: np.ndarray) -> None:
        prior = self._read_prior_or_uniform("prior")
        if self.pretraining_prior is None:
            likelihood = Likelihood(self._split_members(z)[1], labels, balanced=True)
            scale, offset, _ = fit_per_class(likelihood, self.penalty, scales=False)
            self.weights_, self.pretraining_prior_ = np.array([1, scale[0]]), softmax(-offset)
        else:
            self.weights_, self.pretraining_prior_ = (
                np.ones(2),
                self._read_prior_or_uniform("pretraining_prior"),
            )
        self.offset_ = -np.log(prior * self.pretraining_prior_ * self.n_classes_**2)

    def output_prior(self, prior: np.ndarray | None) -> np.ndarray | None:
        return self._make_uniform_prior()


@storable("adjuster.sade_aggregate")
class SADEAggregate(_WeightedSum):
    """Weight experts so that their joint prediction is stable under augmentation.

    The weights sum to 1 and maximize the mean cosine between the predictions for two views of
    unlabeled test rows. That favors the expert whose prior is nearest to theirs.

    Parameters
    ----------
    view_1, view_2 : array-like of shape (n, n_models * K)
        The experts' logits, side by side, for two augmentations of the same unlabeled rows.
    n_models : int, default=3
        The number of experts.
    min_weight : float, default=0.05
        The lower bound of each weight. It replaces the paper's early stopping at that value.
    classes : array-like of shape (K,), optional
        The class names.

    Attributes
    ----------
    weights_ : ndarray of shape (n_models,)
        The weight of each expert.

    References
    ----------
    Y. Zhang, B. Hooi, L. Hong and J. Feng. Self-Supervised Aggregation of Diverse Experts for
    Test-Agnostic Long-Tailed Recognition. NeurIPS, 2022. https://arxiv.org/abs/2107.09249
    """

    fit_only = ("view_1", "view_2")

    def __init__(
        self,
        view_1: LogitsLike | None = None,
        view_2: LogitsLike | None = None,
        *,
        n_models: int = 3,
        min_weight: float = 0.05,
        classes: ClassesLike | None = None,
    ) -> None:
        self.view_1 = view_1
        self.view_2 = view_2
        self.n_models = n_models
        self.min_weight = min_weight
        self.classes = classes

    @property
    def learns_from(self) -> LearnsFrom:
        return "nothing"

    def _fit_weights(self, z: np.ndarray, labels: np.ndarray) -> None:
        if self.view_1 is None or self.view_2 is None:
            raise ParameterError(
                "SADE needs the experts' logits for two augmentations of unlabeled rows. Pass "
                'make_adjuster("sade_aggregate", view_1=..., view_2=...).',
                parameter="view_1",
            )
        check_number("min_weight", self.min_weight, 0, 1 / self.n_models)
        views = self._read_logits("view_1"), self._read_logits("view_2")
        if len(views[0]) != len(views[1]):
            raise InputError(
                f"view_1 has {len(views[0])} rows and view_2 has {len(views[1])}. "
                "They must hold the same rows, in the same order."
            )
        result = minimize(
            _compute_consistency_loss,
            np.full(self.n_models, 1 / self.n_models),
            args=(views, self._split_members),
            jac=True,
            method="SLSQP",
            bounds=[(self.min_weight, 1)] * self.n_models,
            constraints=LinearConstraint(np.ones(self.n_models), 1, 1),
            tol=1e-9,
        )
        self.weights_ = np.maximum(result.x, self.min_weight)


def _compute_consistency_loss(
    weights: np.ndarray, views: tuple[np.ndarray, ...], split_members: Callable[[np.ndarray], list]
) -> tuple[float, np.ndarray]:
    """Return minus the mean cosine between the two views' predictions, and its gradient."""

    def sum_block(rows: slice) -> np.ndarray:
        experts = [np.array(split_members(view[rows]), dtype=float) for view in views]
        experts = [np.maximum(logits, MAX_MASKED_LOGIT) for logits in experts]
        first, second = (softmax(np.tensordot(weights, logits, 1), axis=1) for logits in experts)
        first, second = (p / np.linalg.norm(p, axis=1, keepdims=True) for p in (first, second))
        overlap = first * second
        cosine = overlap.sum(axis=1, keepdims=True)
        gradient = sum(
            np.tensordot(logits, overlap - cosine * unit**2, 2)
            for logits, unit in zip(experts, (first, second), strict=True)
        )
        return np.append(gradient, cosine.sum())

    means = -sum_blocks(sum_block, *views[0].shape) / len(views[0])
    return float(means[-1]), means[:-1]
