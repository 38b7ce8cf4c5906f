"""The nonconformity score whose sets are unions of a few tree nodes."""

import math
from typing import Self

import numpy as np

from svckit._blocks.context import FitContext, LearnsFrom
from svckit._blocks.dataset import RowDataset
from svckit._blocks.rows import Rows
from svckit._blocks.sampling import subsample_rows
from svckit._storage import storable
from svckit._utils.arrays import to_numpy, to_same_device
from svckit._utils.typing import Array
from svckit.hierarchy._cover import LAST_STEP, count_entry_steps, select_best_cover
from svckit.hierarchy._tree import HierarchyLike, make_tree
from svckit.scores import Score
from svckit.scores._base import Threshold
from svckit.scores._probability import estimate_implied_prior

_MAX_ANCHOR_VALUES = 1 << 19
_BISECTION_STEPS = 9


@storable("score.tree", "tree_", "gains_", "price_")
class TreeScore(Score):
    """The step at which a label enters a nested sequence of covers, minus a uniform number.

    The sequence is built outwards from the price at which the model expects the target coverage,
    so the cover near the calibrated threshold is close to the best one.
    """

    fit_only = ("hierarchy",)

    def __init__(self, hierarchy: HierarchyLike, max_nodes: int) -> None:
        self.hierarchy = hierarchy
        self.max_nodes = max_nodes

    def learns_from(self, task: FitContext) -> LearnsFrom:
        return "logits"

    def fit(self, task: FitContext, held_out: RowDataset) -> Self:
        self.tree_ = make_tree(self.hierarchy, task.classes)
        self.gains_ = np.ones(task.n_classes)
        if task.importances is not None:
            prior = estimate_implied_prior(held_out) if task.prior is None else task.prior
            self.gains_ = task.importances / prior
            if task.is_joint:
                self.gains_ += 0.1
            self.gains_ /= self.gains_.max()
        row_count = max(100, _MAX_ANCHOR_VALUES // task.n_classes)
        values = self._compute_values(subsample_rows(held_out, row_count, task.seed).read())
        probabilities = values / self.gains_[self.tree_.leaf_order, None].clip(1e-300)
        targets = [values, probabilities] if task.is_joint else [values]
        low, high = math.log(1e-4 * values.mean() + 1e-300), 0.0
        for _ in range(_BISECTION_STEPS):
            middle = (low + high) / 2
            cover = select_best_cover(self.tree_, values - math.exp(middle), self.max_nodes)
            reaches_target = all(
                mass[cover].sum() >= (1 - task.alpha) * mass.sum() for mass in targets
            )
            low, high = (middle, high) if reaches_target else (low, middle)
        self.price_ = math.exp(low)
        return self

    def all_labels(self, rows: Rows) -> Array:
        return self._compute_scores(rows, (-LAST_STEP, LAST_STEP))

    def true_label(self, rows: Rows) -> Array:
        leaves = np.argsort(self.tree_.leaf_order)[to_numpy(rows.labels)[:, 0]]
        values = self._compute_values(rows)
        steps = count_entry_steps(self.tree_, values, self.price_, self.max_nodes, leaves=leaves)
        label_steps = steps[leaves, np.arange(len(leaves)), None]
        return to_same_device(_subtract_uniforms(label_steps, rows), rows.logits)

    def sets(self, rows: Rows, threshold: Threshold) -> Array:
        limits = np.clip(threshold, -LAST_STEP, LAST_STEP)
        scores = self._compute_scores(rows, (math.floor(limits.min()), math.ceil(limits.max())))
        return scores <= to_same_device(threshold, scores, scores.dtype)

    def order(self, rows: Rows) -> Array:
        return rows.gaps

    def _compute_values(self, rows: Rows) -> np.ndarray:
        """Return the (K, n) expected gain in coverage from each leaf."""
        order = self.tree_.leaf_order
        return to_numpy(rows.probabilities).T[order] * self.gains_[order, None]

    def _compute_scores(self, rows: Rows, step_range: tuple[int, int]) -> Array:
        values = self._compute_values(rows)
        steps = count_entry_steps(self.tree_, values, self.price_, self.max_nodes, step_range)
        by_class = steps[np.argsort(self.tree_.leaf_order)].T
        return to_same_device(_subtract_uniforms(by_class, rows), rows.logits)


def _subtract_uniforms(steps: np.ndarray, rows: Rows) -> np.ndarray:
    # The scale keeps the scores of adjacent steps apart after rounding to float32.
    return steps.astype(np.float32) - np.float32(0.999) * to_numpy(rows.u).astype(np.float32)
