"""Calibrations with a threshold for each group of rows or classes."""

__lazy_modules__ = ["sklearn.cluster", "svckit.metrics"]

from collections.abc import Mapping
from typing import ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.cluster import KMeans

from svckit._blocks.context import FitContext
from svckit._blocks.rows import Rows
from svckit._storage import Field, storable
from svckit._utils.typing import Array
from svckit.calibration._base import Calibration, ScoredRows
from svckit.calibration._guarantee import Caveat, Guarantee, format_confidence, format_level
from svckit.calibration._quantile import GroupedScores, count_required_rows
from svckit.metrics import shot_groups
from svckit.scores import Score
from svckit.validation import InputError, ParameterError, check_count, check_rate
from svckit.validation._counts import align_groups

_EMBEDDING_QUANTILES = np.array([0.5, 0.6, 0.7, 0.8, 0.9])
_ROWS_PER_CLUSTER = 150
_MAX_DEFAULT_CLUSTERS = 10


class CellThresholds(NamedTuple):
    """One threshold for each pair of a row group and a class group."""

    values: np.ndarray


@storable(
    "calibration.mondrian",
    "class_groups_",
    "row_groups_",
    Field("class_group_count_", stored_name="width_"),
    "table_",
)
class Mondrian(Calibration[np.ndarray | CellThresholds]):
    """Coverage within each of several groups that were fixed beforehand.

    Groups of rows are passed as `groups=` to `fit` and `predict`. With both kinds of group, each
    pair of a row group and a class group is calibrated separately. With neither, the groups are
    the many-, medium- and few-shot classes.

    Parameters
    ----------
    class_groups : array-like of shape (K,) or mapping, default=None
        The group of each class.

    Attributes
    ----------
    class_groups_ : ndarray of shape (K,)
        The group index of each class.
    row_groups_ : ndarray or None
        The distinct values of `groups` in `fit`. Rows of any other group get full sets.

    References
    ----------
    V. Vovk, A. Gammerman and G. Shafer, "Algorithmic Learning in a Random World", Springer, 2005.
    """

    name = "mondrian"
    reads: ClassVar[tuple[str, ...]] = ("groups",)
    _group_noun = "groups"

    def __init__(self, class_groups: ArrayLike | Mapping | None = None) -> None:
        self.class_groups = class_groups

    @property
    def supports_confidence(self) -> bool:
        return True

    def fit(self, task: FitContext, sample: ScoredRows, held_out: ScoredRows) -> Self:
        row_groups, class_groups = sample.rows.groups, self.class_groups
        if class_groups is None and row_groups is not None:
            class_groups = np.zeros(task.n_classes)
        elif class_groups is None and task.train_counts is not None:
            class_groups = shot_groups(task.train_counts)
        elif class_groups is None:
            raise ParameterError(
                "mondrian needs groups: pass groups= (one per row) to fit and predict, "
                f"Mondrian(class_groups=...) with one for each of the {task.n_classes} classes, or "
                "train_counts for the many-, medium- and few-shot classes."
            )
        return self._fit_cells(sample, align_groups(class_groups, task.classes), row_groups)

    def _fit_cells(
        self, sample: ScoredRows, class_groups: np.ndarray, row_groups: np.ndarray | None = None
    ) -> Self:
        self.class_groups_ = np.unique(class_groups, return_inverse=True)[1]
        self.row_groups_ = None if row_groups is None else np.unique(row_groups)
        self.class_group_count_ = cell_count = int(self.class_groups_.max()) + 1
        cells = self.class_groups_[sample.labels]
        if self.row_groups_ is not None:
            cells = cells + self._find_cell_offsets(row_groups)
            cell_count *= len(self.row_groups_) + 1  # the last cells stay empty, for new groups
        self.table_ = GroupedScores(sample.scores, cells, cell_count)
        return self

    def _find_cell_offsets(self, groups: np.ndarray | None) -> np.ndarray:
        known = self.row_groups_
        if groups is None or known is None:
            raise InputError("Pass groups= both to fit and to predict, or to neither.")
        if (groups.dtype.kind == "U") != (known.dtype.kind == "U"):
            raise InputError(f"The groups in fit were like {known[0].item()!r}; pass that type.")
        indices = np.searchsorted(known, groups).clip(max=len(known) - 1)
        return self.class_group_count_ * np.where(known[indices] == groups, indices, len(known))

    def _find_cells(self, rows: Rows) -> np.ndarray:
        if rows.groups is None and self.row_groups_ is None:
            return self.class_groups_
        offsets = self._find_cell_offsets(rows.groups)[:, None]
        return offsets if self.class_group_count_ == 1 else offsets + self.class_groups_

    def _get_cell_counts(self) -> np.ndarray:
        """Return the rows of each cell, without the cells of new groups."""
        counts = self.table_.counts
        return counts if self.row_groups_ is None else counts[: -self.class_group_count_]

    def _get_delta(self) -> float | None:
        return self.split_delta(len(self._get_cell_counts()))

    def thresholds(self, alpha: float) -> np.ndarray | CellThresholds:
        values = self.table_.compute_quantiles(alpha, self._get_delta())
        return values[self.class_groups_] if self.row_groups_ is None else CellThresholds(values)

    def select(self, score: Score, rows: Rows, thresholds: np.ndarray | CellThresholds) -> Array:
        cells = self._find_cells(rows)
        if isinstance(thresholds, CellThresholds):
            thresholds = thresholds.values[cells]
        return score.sets(rows, thresholds)

    def p_values(self, scores: np.ndarray, rows: Rows) -> np.ndarray:
        return self.table_.compute_p_values(scores, self._find_cells(rows), self._get_delta())

    def guarantee(self, alpha: float, classes: np.ndarray) -> Guarantee:
        counts, required = self._get_cell_counts(), count_required_rows(alpha, self._get_delta())
        caveat = None
        if small_count := np.count_nonzero(counts < required):
            caveat = Caveat(
                f"{small_count} of these groups admit all their labels: this level needs at least "
                f"{required} calibration rows in each.",
                required,
            )
        return Guarantee(
            f"Group-wise coverage: a set holds the true class at least {format_level(1 - alpha)} "
            f"of the time within each of {len(counts):,} {self._group_noun}, and so overall."
            f"{format_confidence(self.confidence_, ' and for every group at once')} There is no "
            "per-class guarantee within a larger group.",
            "group",
            1 - alpha,
            caveat,
            confidence=self.confidence_,
        )


@storable("calibration.clustered")
class Clustered(Mondrian):
    """Coverage within clusters of classes whose score distributions are similar.

    Classes are clustered on held-out rows. Those with too few rows form a cluster of their own,
    which keeps the guarantee that the paper's marginal fallback loses.

    Parameters
    ----------
    n_clusters : int, default=None
        None takes as many as leave about 150 calibration rows in each, and at most 10.
    share : float, default=0.4
        The fraction of the rows that is held out for clustering.

    Attributes
    ----------
    class_groups_ : ndarray of shape (K,)
        The cluster index of each class.

    References
    ----------
    T. Ding, A. N. Angelopoulos, S. Bates, M. I. Jordan and R. J. Tibshirani, "Class-Conditional
    Conformal Prediction with Many Classes", Advances in Neural Information Processing Systems,
    2023. https://arxiv.org/abs/2306.09335
    """

    name = "clustered"
    reads = ()
    _group_noun = "clusters of classes"

    def __init__(self, n_clusters: int | None = None, share: float = 0.4) -> None:
        self.n_clusters = n_clusters
        self.share = share

    @property
    def held_out_share(self) -> float:
        return check_rate("share", self.share)

    def fit(self, task: FitContext, sample: ScoredRows, held_out: ScoredRows) -> Self:
        return self._fit_cells(sample, self._cluster_classes(task, held_out, len(sample.rows)))

    def _cluster_classes(
        self, context: FitContext, held_out: ScoredRows, calibration_row_count: int
    ) -> np.ndarray:
        clusters = np.full(context.n_classes, -1)
        # Ranks among all scores, since the scale of a score is arbitrary and may be infinite.
        ranks = np.searchsorted(np.sort(held_out.scores), held_out.scores)
        table = GroupedScores(ranks, held_out.labels, context.n_classes)
        counts, required = table.counts, count_required_rows(context.alpha)
        is_embedded = counts >= min(required, 2 * len(_EMBEDDING_QUANTILES))
        if not is_embedded.any():
            return clusters
        quantile_ranks = np.ceil(counts * (1 - _EMBEDDING_QUANTILES[:, None])).astype(int)
        embeddings = table.get_largest(quantile_ranks).T[is_embedded]
        expected_counts = counts * (calibration_row_count / counts.sum())
        if self.n_clusters is None:
            cluster_limit = int(expected_counts[is_embedded].sum() / _ROWS_PER_CLUSTER)
            cluster_count = min(_MAX_DEFAULT_CLUSTERS, max(1, cluster_limit))
        else:
            cluster_count = check_count("n_clusters", self.n_clusters)
        model = KMeans(
            min(cluster_count, len(np.unique(embeddings, axis=0))),
            n_init=1,
            random_state=context.seed % 2**32,
        )
        weights = np.sqrt(counts[is_embedded])
        clusters[is_embedded] = model.fit_predict(embeddings, sample_weight=weights)
        if expected_counts[~is_embedded].sum() < 3 * required:
            # With too few rows for a threshold, the rare classes join the highest-scoring cluster.
            clusters[~is_embedded] = model.cluster_centers_[:, -1].argmax()
        return clusters
