"""The nearest-neighbor score."""

from typing import Any, Self

import numpy as np

from svckit._blocks.context import FitContext, LearnsFrom
from svckit._blocks.dataset import RowDataset
from svckit._blocks.rows import Rows
from svckit._blocks.sampling import subsample_rows
from svckit._storage import Field, storable
from svckit._utils.arrays import (
    assign_column,
    compute_segment_min,
    gather_columns,
    get_namespace,
    select_smallest,
    to_numpy,
    to_same_device,
)
from svckit._utils.threads import split_row_blocks
from svckit._utils.typing import Array, ArrayLike
from svckit.adjust._temperature import fit_inverse_temperature
from svckit.scores._base import Score, apply_mask
from svckit.validation import (
    InputError,
    LabelsLike,
    ParameterError,
    check_count,
    encode_labels,
    make_unknown_name_error,
)

_METRICS = ("euclidean", "cosine")
_EPSILON = 1 / 1e30
_TEMPERATURE_VALUES = 1 << 20
# The number of distances computed at once.
_HOST_DISTANCES = 1 << 20
_DEVICE_DISTANCES = 1 << 22


@storable(
    "score.knn",
    "points_",
    "counts_",
    Field("applies_mask_", v1_value=False),
    Field("temperature_", v1_value=1.0),
)
class KNN(Score):
    """The distance to a class's nearest reference rows, divided by that to all other classes' rows.

    Parameters
    ----------
    reference : array-like of shape (n_reference, D), optional
        Features of rows that do not calibrate, such as training rows. The predictor then takes
        such features instead of logits. By default, the temperature-scaled probabilities of
        held-out rows.
    labels : array-like of shape (n_reference,), optional
        The class index of each reference row.
    n_neighbors : int, default=1
        The number of distances summed. A class with fewer reference rows has an infinite score.
    metric : {"euclidean", "cosine"}, default="euclidean"
        The distance.
    n_classes : int, optional
        Required if the last classes have no reference row.

    Attributes
    ----------
    points_ : ndarray of shape (n_reference, D)
        The reference rows, sorted by class.
    counts_ : ndarray of shape (K,)
        The number of reference rows in each class.
    applies_mask_ : bool
        Whether the input is model outputs, whose masked classes have an infinite score.
    temperature_ : float
        Calibrates the probabilities, which would be one-hot for very sharp logits.

    References
    ----------
    V. Vovk, A. Gammerman and G. Shafer. Algorithmic Learning in a Random World, section 3.1.
    Springer, 2005.
    """

    fit_only = ("reference",)

    def __init__(
        self,
        reference: ArrayLike | None = None,
        labels: LabelsLike | None = None,
        n_neighbors: int = 1,
        metric: str = "euclidean",
        n_classes: int | None = None,
    ) -> None:
        self.reference = reference
        self.labels = labels
        self.n_neighbors = n_neighbors
        self.metric = metric
        self.n_classes = n_classes

    @property
    def takes_raw_input(self) -> bool:  # type: ignore[override]
        return self.reference is not None

    def learns_from(self, task: FitContext) -> LearnsFrom:
        return "labels" if self.reference is None else "nothing"

    def count_classes(self, n_columns: int) -> int:
        if self.reference is None:
            return n_columns
        if self.labels is None or np.shape(self.reference)[1:] != (n_columns,):
            raise ParameterError(
                f"KNN needs labels, and a reference with the input's {n_columns} columns; it has "
                f"shape {tuple(np.shape(self.reference))}.",
                parameter="reference",
            )
        return self.n_classes or int(to_numpy(self.labels).max()) + 1

    def fit(self, task: FitContext, held_out: RowDataset) -> Self:
        if self.metric not in _METRICS:
            raise make_unknown_name_error("metric", self.metric, _METRICS)
        check_count("n_neighbors", self.n_neighbors)
        self.applies_mask_, self.temperature_ = self.reference is None, 1.0
        if self.reference is None:
            sample = subsample_rows(
                held_out, max(100, _TEMPERATURE_VALUES // task.n_classes), task.seed
            )
            assert sample.labels is not None
            self.temperature_ = 1 / fit_inverse_temperature(sample.read_logits(), sample.labels)
            points = held_out.collect(self._get_points)
        else:
            points = to_numpy(self.reference)
            _check_features(points)
        labels = held_out.labels if self.reference is None else self.labels
        assert labels is not None
        indices = encode_labels(labels, task.n_classes, n_rows=len(points))
        order = np.argsort(indices, stable=True)
        self.points_ = self._normalize(np.array(points[order], dtype=np.float64, order="C"))
        self.counts_ = np.bincount(indices, minlength=task.n_classes)
        return self

    def all_labels(self, rows: Rows) -> Any:
        xp = rows.xp
        points = xp.astype(self._get_points(rows), rows.wide_float)
        if xp is np:
            points = np.ascontiguousarray(points)
        if self.reference is not None:
            _check_features(points)
        points = self._normalize(points)
        references = to_same_device(self.points_, points)
        reference_norms = xp.vecdot(references, references)
        shape = rows.n_rows, len(self.counts_)
        scores = xp.full(shape, np.inf, dtype=xp.float32, device=points.device)
        classes = to_same_device(np.flatnonzero(self.counts_), points)
        block_values = _HOST_DISTANCES if xp is np else _DEVICE_DISTANCES
        for block in split_row_blocks(len(points), len(references), block_values):
            squares = points[block] @ references.T
            squares *= -2
            squares += reference_norms
            nearest = self._select_nearest(squares)
            nearest = (nearest + xp.vecdot(points[block], points[block])[:, None, None]).clip(min=0)
            ratios = _compute_ratios(nearest / 2 if self.metric == "cosine" else xp.sqrt(nearest))
            scores[block, classes] = xp.astype(ratios, xp.float32)
        return apply_mask(rows, scores) if self.applies_mask_ else scores

    def _get_points(self, rows: Rows) -> Any:
        if self.reference is None:
            return rows.at_temperature(self.temperature_).probabilities
        return rows.logits

    def _normalize(self, points: Array) -> Any:
        if self.metric == "euclidean":
            return points
        norms = get_namespace(points).linalg.vector_norm(points, axis=1, keepdims=True)
        return points / (norms + _EPSILON)

    def _select_nearest(self, distances: Array) -> Any:
        """Return the (n, C, m) smallest distances to each of the C classes with reference rows."""
        counts, xp = self.counts_[self.counts_ > 0], get_namespace(distances)
        if self.n_neighbors == 1:
            return compute_segment_min(distances, counts)[:, :, None]
        shape = len(distances), len(counts), self.n_neighbors
        nearest = xp.full(shape, np.inf, dtype=distances.dtype, device=distances.device)
        for index, (stop, count) in enumerate(zip(counts.cumsum(), counts, strict=True)):
            depth = min(int(count), self.n_neighbors)
            nearest[:, index, :depth] = select_smallest(distances[:, stop - count : stop], depth)
        return nearest


def _compute_ratios(nearest: Array) -> Any:
    """Divide each class's summed distances by the sum of the m smallest of the other classes."""
    xp, (n_rows, class_count, m) = get_namespace(nearest), nearest.shape
    # A class has at most m of the 2m nearest, so those include the m nearest of the other classes.
    flat = nearest.reshape(n_rows, -1)
    depth = min(2 * m, flat.shape[1])
    if isinstance(flat, np.ndarray):
        columns = np.argpartition(flat, np.arange(depth), axis=1)[:, :depth]
    else:
        columns = flat.topk(depth, dim=1, largest=False).indices
    distances, classes = gather_columns(flat, columns), columns // m
    other_sums = xp.tile(distances[:, :m].sum(axis=1, keepdims=True), (1, class_count))
    for rank in range(m):
        is_other = classes != classes[:, rank, None]
        summands = xp.where(is_other & (is_other.cumsum(1) <= m), distances, 0.0)
        assign_column(other_sums, classes[:, rank, None], summands.sum(axis=1, keepdims=True))
    return nearest.sum(axis=2) / other_sums.clip(_EPSILON, 1 / _EPSILON)


def _check_features(features: Array) -> None:
    if not get_namespace(features).isfinite(features).all():
        raise InputError("KNN needs finite features. Drop or impute the rows with NaN or inf.")
