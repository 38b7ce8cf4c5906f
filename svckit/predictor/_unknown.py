"""Calibration rows whose class has no column, and the conformal test for such rows."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from svckit._blocks.context import FitContext
from svckit._blocks.dataset import RowDataset
from svckit._blocks.identity import identify_rows
from svckit._blocks.rows import Rows
from svckit._blocks.sampling import subsample_rows
from svckit._fitting.plan import FitPlan, make_plan
from svckit._fitting.splitting import split_rows
from svckit._inputs import InputSchema
from svckit._storage import Serializable, storable
from svckit._utils.arrays import to_numpy
from svckit._utils.typing import Array
from svckit.calibration import ACI, Calibration, make_calibration
from svckit.scores import Score
from svckit.validation import InputError, ParameterError

_TEMPERATURES = (1.0, 4.0, 16.0)
# With fewer unknown rows, all of them calibrate, and the score is the largest logit.
_MIN_ROWS_TO_TRAIN = 200
_TRAINING_FRACTION = 0.3
_MAX_TRAINING_ROWS = 5000
_RIDGE = 1e-4


@storable("score.novelty")
class NoveltyScore(Score):
    """An (n, 1) nonconformity score that is low for rows of unknown classes.

    It is linear in the largest logit and in -log of the top probability at three temperatures.
    """

    def __init__(self, coefficients: tuple[float, ...] = (1.0, 0.0, 0.0, 0.0)) -> None:
        self.coefficients = coefficients

    def all_labels(self, rows: Rows) -> Array:
        terms = zip(self.coefficients, _compute_features(rows), strict=True)
        return sum(coefficient * feature for coefficient, feature in terms)  # type: ignore[return-value]

    def true_label(self, rows: Rows) -> Array:
        return self.all_labels(rows)


@storable("calibration.unknown_class", "score", "calibration", "training_row_count")
@dataclass
class UnknownClassDetector(Serializable):
    """The fitted score and calibration of ``unknown_label``.

    The guarantee is conditional on a row's class being unknown. Only such rows calibrate, so all
    the known rows are free to train the score.
    """

    score: NoveltyScore
    calibration: Calibration
    training_row_count: int

    @classmethod
    def fit(
        cls, known: RowDataset, unknown: RowDataset, context: FitContext, confidence: float | None
    ) -> Self:
        """Train the score if there are enough `unknown` rows, and calibrate it on the others."""
        labels = np.zeros(len(unknown), dtype=np.int64)
        unknown = replace(unknown, labels=labels, groups=None, weights=None)
        score, training_row_count = NoveltyScore(), 0
        identity = identify_rows(unknown)
        if identity.observation_count >= _MIN_ROWS_TO_TRAIN:
            parts = split_rows(identity, [_TRAINING_FRACTION, 1 - _TRAINING_FRACTION], context.seed)
            training, unknown = (unknown.take(np.flatnonzero(parts == part)) for part in (0, 1))
            score, training_row_count = _train_score(known, training, context.seed), len(training)
        plan = make_plan(context, score, [], make_calibration("marginal", confidence))
        return cls(score, plan.fit(unknown).calibration, training_row_count)


def separate_rows(
    dataset: RowDataset, schema: InputSchema, plan: FitPlan
) -> tuple[RowDataset, RowDataset | None, int | None]:
    """Return the rows of known classes, those of unknown ones, and the number excluded if any."""
    # A class without a column is never covered, which a mean over classes cannot absorb.
    excludes_missing = schema.class_columns is not None and plan.context.importances is not None
    if schema.unknown_label is None and (dataset.labels is None or not excludes_missing):
        return dataset, None, None
    calibration, unknown, labels = plan.calibration, None, dataset.labels
    if labels is None:
        raise InputError("unknown_label needs the labels y.", parameter="y")
    is_known = labels < len(schema.classes)
    if schema.unknown_label is not None:
        if (
            not calibration.has_alpha
            or "weights" in calibration.reads
            or isinstance(calibration, ACI)
        ):
            raise ParameterError(
                f"unknown_label cannot be combined with {calibration.name}, which does not "
                "calibrate an error rate on exchangeable rows.",
                parameter="unknown_label",
            )
        if is_known.all():
            raise InputError(
                f"unknown_label={schema.unknown_label!r} needs calibration rows whose class has no "
                "column, but every label is a known class. Add such rows, or leave it out.",
                parameter="unknown_label",
            )
        unknown = dataset.take(np.flatnonzero(~is_known))
    is_kept = (
        is_known & np.append(schema.has_column, False)[labels] if excludes_missing else is_known
    )
    if not is_kept.any():
        raise InputError(
            "No label is a class that has a column. Name the columns with classes=.",
            parameter="classes",
        )
    excluded_count = int(is_known.sum() - is_kept.sum()) if excludes_missing else None
    return dataset.take(np.flatnonzero(is_kept)), unknown, excluded_count


def _compute_features(rows: Rows) -> list[Array]:
    surprisals = [rows.at_temperature(temperature).top_surprisal for temperature in _TEMPERATURES]
    return [rows.xp.astype(rows.top, rows.xp.float32), *surprisals]


def _train_score(known: RowDataset, unknown: RowDataset, seed: int) -> NoveltyScore:
    """Return Fisher's linear discriminant between the two kinds of rows."""

    def read_features(dataset: RowDataset) -> np.ndarray:
        blocks = subsample_rows(dataset, _MAX_TRAINING_ROWS, seed).map(
            lambda rows, _: np.hstack([to_numpy(item) for item in _compute_features(rows)])
        )
        return np.concatenate(blocks, dtype=np.float64)

    first, second = read_features(known), read_features(unknown)
    covariance = np.cov(first.T, bias=True) + np.cov(second.T, bias=True)
    covariance += np.diag(_RIDGE * covariance.diagonal() + 1e-9)
    coefficients = np.linalg.solve(covariance, first.mean(axis=0) - second.mean(axis=0))
    return NoveltyScore(tuple(coefficients.tolist()))
