"""`SetSelector`: the fitted map from rows to prediction sets."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from svckit._blocks.dataset import RowDataset
from svckit._blocks.rows import RandomKey, Rows
from svckit._inputs import InputSchema, ModelOutputs
from svckit._utils.arrays import assign_column, gather_columns, to_numpy, to_same_device
from svckit._utils.typing import Array
from svckit.adjust import Adjuster
from svckit.calibration import Calibration, Guarantee
from svckit.evaluation import Report
from svckit.predictor._alpha import Alpha
from svckit.predictor._guarantee import add_missing_columns, add_unknown_label
from svckit.predictor._unknown import UnknownClassDetector
from svckit.scores import Score
from svckit.validation import InputError, LabelsLike, ParameterError
from svckit.validation._input_type import check_same_format
from svckit.validation._labels import check_groups, check_weights


@dataclass(eq=False)
class SetSelector:
    """The fitted parts of a predictor, at one error rate.

    Methods that take `rows` work on one block of the dataset that `read` returns. Their results
    have a column for each of ``schema.output_classes``.
    """

    schema: InputSchema
    adjusters: Sequence[Adjuster]
    score: Score
    calibration: Calibration
    alpha: Alpha
    allow_empty: bool = True
    random_key: RandomKey | None = None
    n_jobs: int | None = None
    detector: UnknownClassDetector | None = None
    #: Whether the rows of classes without a column were left out of calibration.
    excludes_missing_classes: bool = False

    def with_alpha(self, alpha: Alpha) -> Self:
        """Return the selector for another error rate."""
        if not self.calibration.has_alpha:
            raise ParameterError(
                "This predictor was not fitted for an error rate, so alpha cannot change its sets. "
                "Fit one with alpha= instead.",
                parameter="alpha",
            )
        calibration = getattr(self.calibration, "distinct", self.calibration)
        if isinstance(alpha, np.ndarray) and not calibration.supports_class_alphas:
            raise ParameterError(
                f"An alpha per class needs a threshold per class, but this predictor has "
                f"coverage={calibration.name!r}. Fit one with that alpha instead.",
                parameter="alpha",
            )
        return self if np.array_equal(alpha, self.alpha) else replace(self, alpha=alpha)

    def read(
        self,
        X: ModelOutputs,
        y: LabelsLike | None = None,
        groups: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        *,
        read_labels: bool = False,
    ) -> RowDataset:
        """Check new rows against the schema, and return them as an adjusted dataset."""
        outputs, labels = self.schema.read_outputs(X, y, read_labels=read_labels)
        extras = check_row_extras(self.calibration, len(outputs), groups, weights)
        return RowDataset(outputs, labels, *extras, self.adjusters, self.random_key, self.n_jobs)

    def predict(self, dataset: RowDataset) -> Array:
        """Return the sets of a whole dataset, in the array library of its values."""
        if self._is_single_threshold and not isinstance(dataset.outputs.values, np.ndarray):
            dataset.workspace = self.score.estimate_workspace(
                len(self.schema.classes), self.thresholds
            )
        return dataset.compute_matrix(self.select, len(self.schema.output_classes), "bool")

    def predict_single_row(self, values: np.ndarray) -> np.ndarray | None:
        """Return the set of one unchecked row, or None if `predict` must handle the input."""
        if values.shape not in self._single_row_shapes or values.dtype.char not in "fd":
            return None
        row = values if values.ndim == 2 else values[None]
        if self.schema.are_probabilities:
            if not (row.min() > 0 and abs(row.sum() - 1) < 1e-3):
                return None
            row = np.log(row)
        elif row.item(0) >= 0 and row.item(-1) >= 0 and self.schema.requested_type == "auto":
            check_same_format(row, self.schema.format)
        sets = self.score.select_single_row(row, self.thresholds, self.random_key)  # type: ignore[arg-type]
        return sets if sets is None or self.allow_empty or sets.any() else None

    def attach_parts(self, dataset: RowDataset) -> RowDataset:
        """Return `dataset` with this selector's adjusters, random key and thread count."""
        return replace(
            dataset, adjusters=self.adjusters, random_key=self.random_key, n_jobs=self.n_jobs
        )

    @cached_property
    def thresholds(self) -> object:
        """The calibration's own form of the thresholds of the known classes."""
        return self.calibration.thresholds(self._split_alpha()[0])  # type: ignore[arg-type]

    @cached_property
    def threshold(self) -> float | np.ndarray | None:
        """The largest score in a set, for all labels or for each; None if there is none."""
        threshold = self.calibration.get_threshold(self.thresholds)
        if threshold is None or self.detector is None:
            return threshold
        known = np.broadcast_to(threshold, len(self.schema.classes))
        return np.concatenate([known, [self._unknown_threshold]])

    @cached_property
    def guarantee(self) -> Guarantee:
        schema, (alpha, unknown_alpha) = self.schema, self._split_alpha()
        guarantee = self.calibration.guarantee(alpha, schema.classes)  # type: ignore[arg-type]
        if schema.class_columns is not None and guarantee.level is not None:
            missing = schema.classes[~schema.has_column]
            guarantee = add_missing_columns(guarantee, missing, self.excludes_missing_classes)
        if self.detector is not None:
            extra = self.detector.calibration.guarantee(unknown_alpha, schema.classes)
            guarantee = add_unknown_label(guarantee, extra, schema.unknown_label)
        return guarantee

    def select(self, rows: Rows) -> Array:
        """Return the sets of a block."""
        sets = self.fill_empty_sets(
            rows, self.calibration.select(self.score, rows, self.thresholds)
        )
        if self.detector is None:
            return sets
        return rows.xp.concat(
            [sets, self.detector.score.sets(rows, self._unknown_threshold)], axis=1
        )

    def fill_empty_sets(self, rows: Rows, sets: Array) -> Array:
        """Add the label with the lowest score to each empty set, unless `allow_empty`."""
        if self.allow_empty:
            return sets
        is_empty = ~sets.any(axis=1, keepdims=True)
        if rows.xp is not np or is_empty.any():  # on a device, the test would synchronize
            best = rows.xp.argmin(self.score.order(rows), axis=1, keepdims=True)
            assign_column(sets, best, gather_columns(sets, best) | is_empty)
        return sets

    def compute_scores(self, rows: Rows) -> Array:
        """Return the nonconformity scores of a block."""
        scores = self.score.all_labels(rows)
        if self.detector is None:
            return scores
        unknown_scores = rows.xp.astype(self.detector.score.all_labels(rows), scores.dtype)
        return rows.xp.concat([scores, unknown_scores], axis=1)

    def compute_p_values(self, rows: Rows, tie_breakers: np.ndarray | None = None) -> Array:
        """Return the p-values of a block, smoothed by (n, 1) `tie_breakers` in [0, 1) if given."""
        parts = [(self.score, self.calibration)]
        if self.detector is not None:
            parts.append((self.detector.score, self.detector.calibration))
        blocks = []
        for score, calibration in parts:
            scores = to_numpy(score.all_labels(rows))
            values = calibration.p_values(scores, rows)
            if tie_breakers is not None:
                # NaN sorts last, so its p-value is the weight of the new row alone.
                own_weights = calibration.p_values(np.full_like(scores, np.nan), rows)
                strict = calibration.p_values(np.nextafter(scores, np.inf), rows) - own_weights
                strict = np.where(scores < np.inf, strict, 0)
                values = tie_breakers * values + (1 - tie_breakers) * strict
            blocks.append(values)
        return to_same_device(blocks[0] if len(blocks) == 1 else np.hstack(blocks), rows.logits)

    def compute_order(self, rows: Rows) -> np.ndarray:
        """Return non-negative float32 keys: the most probable label first, the unknown one last."""
        if self.schema.requested_type == "raw":
            order = np.argsort(to_numpy(self.score.order(rows)), axis=1, stable=True)
            keys = np.argsort(order, axis=1).astype(np.float32)
        else:
            keys = to_numpy(rows.gaps)
        return (
            keys
            if self.detector is None
            else np.pad(keys, [(0, 0), (0, 1)], constant_values=np.inf)
        )

    def make_report(
        self,
        hits: np.ndarray,
        sizes: np.ndarray,
        labels: np.ndarray,
        observation_ids: np.ndarray | None = None,
    ) -> Report:
        """Build the report from each row's hit, set size and label index."""
        classes, train_counts = self.schema.output_classes, self.schema.train_counts
        if train_counts is not None and self.detector is not None:
            train_counts = np.pad(train_counts, (0, 1))
        return Report.from_rows(
            hits,
            sizes,
            classes[labels],
            len(classes),
            train_counts=train_counts,
            classes=classes,
            alpha=self.alpha if self.calibration.has_alpha else None,
            observation_ids=observation_ids,
        )

    def _split_alpha(self) -> tuple[Alpha, float]:
        """Return the error rates of the known classes and of the unknown label."""
        if not isinstance(self.alpha, np.ndarray):
            return self.alpha, self.alpha
        return self.alpha[: len(self.schema.classes)], float(self.alpha[-1])

    @cached_property
    def _is_single_threshold(self) -> bool:
        """Whether the sets are ``score.sets(rows, threshold)``, up to `allow_empty`."""
        return self.detector is None and self.threshold is self.thresholds

    @cached_property
    def _single_row_shapes(self) -> tuple[tuple[int, ...], ...]:
        """The input shapes that `predict_single_row` supports."""
        schema = self.schema
        is_plain = (
            schema.width == len(schema.classes) and schema.row_total == 1 and not self.adjusters
        )
        has_default_select = type(self.calibration).select is Calibration.select
        if is_plain and has_default_select and isinstance(self.threshold, float):
            return (1, schema.width), (schema.width,)
        return ()

    @cached_property
    def _unknown_threshold(self) -> float:
        assert self.detector is not None
        return self.detector.calibration.thresholds(self._split_alpha()[1])


def check_row_extras(
    calibration: Calibration, row_count: int, groups: ArrayLike | None, weights: ArrayLike | None
) -> tuple[np.ndarray | None, np.ndarray | None]:
    """Check `groups` and `weights`, which `calibration` must read if they are given."""
    if groups is None and weights is None:
        return None, None
    for name, value, coverage in (
        ("groups", groups, "mondrian"),
        ("weights", weights, "covariate_weighted"),
    ):
        if value is not None and name not in calibration.reads:
            raise InputError(
                f"{name}= is read only with coverage={coverage!r}. Leave it out.", parameter=name
            )
    return (
        None if groups is None else check_groups(groups, row_count),
        None if weights is None else check_weights(weights, row_count),
    )


def make_random_key(seed: int) -> RandomKey:
    """Map a seed to a key by two irrational rotations, which no library upgrade can change."""
    step = seed % 2**32 + 1
    return RandomKey(48 + 32 * (step * 0.7548776662466927 % 1), step * 0.5698402909980532 % 1)
