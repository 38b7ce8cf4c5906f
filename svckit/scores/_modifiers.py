"""Scores that modify a base score."""

from typing import Any, Self

import numpy as np
from sklearn.base import clone

from svckit._blocks.context import FitContext, LearnsFrom
from svckit._blocks.dataset import RowDataset
from svckit._blocks.rows import Rows
from svckit._blocks.sampling import subsample_rows
from svckit._storage import Field, storable
from svckit._utils.arrays import to_numpy, to_same_device
from svckit._utils.typing import Array, ArrayLike
from svckit.scores._base import GAP_WEIGHT, Score, apply_mask
from svckit.scores._probability import LAC, resolve_prior
from svckit.scores._ranked import APS, compute_excess_rank
from svckit.validation import ClassesLike, CountsLike, ParameterError, check_positive
from svckit.validation._counts import align_groups

# Without class means, a class is described by its gaps, clipped, on this many held-out rows.
_PROFILE_ROWS = 128
_MAX_PROFILE_GAP = 80


@storable(None, "base_", Field("gap_weight_", v1_value=0.0))
class _Modifier(Score):
    base: Score | None
    _default_base: type[Score] = LAC

    def learns_from(self, task: FitContext) -> LearnsFrom:
        base_needs = self._resolve_base().learns_from(task)
        return "logits" if base_needs == "nothing" and self._needs_rows(task) else base_needs

    def fit(self, task: FitContext, held_out: RowDataset) -> Self:
        self.gap_weight_ = GAP_WEIGHT
        self.base_ = clone(self._resolve_base()).fit(task, held_out)
        return self

    def _resolve_base(self) -> Score:
        if self.base is not None and not isinstance(self.base, Score):
            raise ParameterError(
                f"base must be a score object, such as APS(); got {self.base!r}.", parameter="base"
            )
        return self._default_base() if self.base is None else self.base

    def _to_published(self, scores: Array, gaps: Array) -> Any:
        """Map base scores to their published scale, keeping the order where p underflows."""
        scores = self.base_.to_published(scores)
        return scores + self.gap_weight_ * gaps if self.gap_weight_ else scores

    def _needs_rows(self, context: FitContext) -> bool:
        """Return whether the modifier itself learns from held-out logits."""
        return False


@storable("score.tacp", "costs_")
class TACP(_Modifier):
    """Tail-aware conformal prediction: a base score plus a rank penalty on the common classes.

    Parameters
    ----------
    base : Score, default=LAC()
        The score to modify.
    penalty : float, default=0.01
        The cost of each rank after `k_reg`.
    k_reg : int, default=2
        The number of ranks without a penalty.
    soft : bool, default=False
        Scale the penalty by the class's prior (sTACP), instead of applying it to head classes only.
    head_mass : float, default=0.5
        The head classes are the most common ones that sum to this prior probability.
    prior : array-like of shape (K,) or mapping, optional
        As in `PAS`.

    Attributes
    ----------
    base_ : Score
        The fitted base score.
    costs_ : ndarray of shape (K,)
        The penalty per rank of each class.

    References
    ----------
    S. Liu, J. Huang and L. Ong. Conformal Prediction Meets Long-tail Classification. 2025.
    https://arxiv.org/abs/2508.11345
    """

    def __init__(
        self,
        base: Score | None = None,
        penalty: float = 0.01,
        k_reg: int = 2,
        soft: bool = False,
        head_mass: float = 0.5,
        prior: CountsLike | None = None,
    ) -> None:
        self.base = base
        self.penalty = penalty
        self.k_reg = k_reg
        self.soft = soft
        self.head_mass = head_mass
        self.prior = prior

    def fit(self, task: FitContext, held_out: RowDataset) -> Self:
        for name in ("penalty", "k_reg", "head_mass"):
            check_positive(name, getattr(self, name), or_zero=True)
        prior = resolve_prior(self.prior, task, held_out)
        order = np.argsort(-prior, stable=True)
        is_head = np.zeros(task.n_classes)
        is_head[order] = prior[order].cumsum() - prior[order] < self.head_mass
        self.costs_ = self.penalty * (prior if self.soft else is_head)
        return super().fit(task, held_out)

    def all_labels(self, rows: Rows) -> Any:
        costs = to_same_device(self.costs_, rows.logits)
        scores = self._to_published(self.base_.all_labels(rows), rows.gaps)
        return apply_mask(rows, scores + costs * compute_excess_rank(rows.ranks, self.k_reg))

    def true_label(self, rows: Rows) -> Any:
        costs = to_same_device(self.costs_, rows.logits)[rows.labels]
        scores = self._to_published(self.base_.true_label(rows), rows.label_gap)
        scores = scores + costs * compute_excess_rank(rows.label_rank, self.k_reg)
        return rows.xp.where(rows.label_gap < np.inf, scores, np.inf)

    def _needs_rows(self, context: FitContext) -> bool:
        return self.prior is None and context.prior is None


@storable("score.class_similarity", "classes_")
class ClassSimilarity(_Modifier):
    """A base score plus a penalty on labels that are dissimilar to the top label.

    Without `class_means` and `class_groups`, the similarity of two classes is the correlation of
    their logits on held-out rows.

    Parameters
    ----------
    base : Score, default=LAC()
        The score to modify.
    penalty : float, default=0.01
        The weight of ``1 - similarity``.
    class_means : array-like of shape (K, D), optional
        The mean features of each class. The similarity is their cosine after centering.
    class_groups : array-like of shape (K,) or mapping, optional
        The group of each class. The similarity is 1 within a group and 0 between groups.

    Attributes
    ----------
    base_ : Score
        The fitted base score.
    classes_ : ndarray of shape (K,) or (K, D)
        The group index or the unit vector of each class.

    References
    ----------
    A. Fargion, L. Dabah and T. Tirer. Enhancing Conformal Prediction via Class Similarity. 2025.
    https://arxiv.org/abs/2511.19359
    """

    def __init__(
        self,
        base: Score | None = None,
        penalty: float = 0.01,
        class_means: ArrayLike | None = None,
        class_groups: ClassesLike | None = None,
    ) -> None:
        self.base = base
        self.penalty = penalty
        self.class_means = class_means
        self.class_groups = class_groups

    def fit(self, task: FitContext, held_out: RowDataset) -> Self:
        check_positive("penalty", self.penalty, or_zero=True)
        if self.class_groups is not None:
            self.classes_ = align_groups(self.class_groups, task.classes)
        else:
            if self.class_means is not None:
                vectors = to_numpy(self.class_means).astype(np.float64)
            else:
                sample = subsample_rows(held_out, _PROFILE_ROWS, task.seed)
                gaps = sample.collect(lambda rows: rows.gaps).clip(max=_MAX_PROFILE_GAP)
                vectors = (gaps - gaps.mean(axis=0, dtype=np.float64)).T
            vectors = vectors - vectors.mean(axis=0)
            self.classes_ = vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + 1e-300)
        if len(self.classes_) != task.n_classes or not np.isfinite(self.classes_).all():
            raise ParameterError(
                f"class_means must have a finite row for each of the {task.n_classes} classes.",
                parameter="class_means",
            )
        return super().fit(task, held_out)

    def all_labels(self, rows: Rows) -> Any:
        xp = rows.xp
        classes = to_same_device(self.classes_, rows.logits)
        top = classes[xp.argmin(rows.gaps, axis=1)]
        similarities = top[:, None] == classes if classes.ndim == 1 else top @ classes.T
        # Rounding to float32 drops the last bits of the product, which vary with the batch.
        dissimilarities = (1 - xp.astype(similarities, xp.float32)) * (rows.gaps > 0)
        scores = self._to_published(self.base_.all_labels(rows), rows.gaps)
        return apply_mask(rows, scores + self.penalty * dissimilarities)

    def _needs_rows(self, context: FitContext) -> bool:
        return self.class_means is None and self.class_groups is None


@storable("score.energy")
class Energy(_Modifier):
    """A base score scaled by the softplus of the row's negative free energy. It needs raw logits.

    Parameters
    ----------
    base : Score, default=APS()
        The score to modify.
    temperature : float, default=1.0
        Divides the logits in the energy only.

    Attributes
    ----------
    base_ : Score
        The fitted base score.

    References
    ----------
    N. Akhavan Attar, H. Asadollahzadeh, L. Luo and U. Aickelin. Softmax is not Enough (for Adaptive
    Conformal Classification). ICLR, 2026. https://arxiv.org/abs/2602.19498
    """

    needs_logits = True
    _default_base = APS

    def __init__(self, base: Score | None = None, temperature: float = 1.0) -> None:
        self.base = base
        self.temperature = temperature

    def fit(self, task: FitContext, held_out: RowDataset) -> Self:
        check_positive("temperature", self.temperature)
        return super().fit(task, held_out)

    def all_labels(self, rows: Rows) -> Any:
        return self._scale_scores(rows, self.base_.all_labels(rows))

    def true_label(self, rows: Rows) -> Any:
        return self._scale_scores(rows, self.base_.true_label(rows))

    def order(self, rows: Rows) -> Any:
        return self.base_.order(rows)

    def _scale_scores(self, rows: Rows, scores: Array) -> Any:
        xp = rows.xp
        log_sum = xp.astype(rows.top, rows.wide_float) / self.temperature
        log_sum += rows.at_temperature(self.temperature).top_surprisal
        energy = xp.logaddexp(log_sum, xp.zeros_like(log_sum))
        energy += 1e-300 if energy.itemsize == 8 else 1e-37
        if isinstance(self.base_, LAC):
            return scores + xp.log(energy)  # -p / energy, in logs
        return self.base_.to_published(scores) * energy
