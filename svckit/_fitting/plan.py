"""The steps of fitting: split the rows, then fit the adjusters, the score and the calibration."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from sklearn.base import clone

from svckit._blocks.context import FitContext, LearnsFrom
from svckit._blocks.dataset import RowDataset
from svckit._blocks.identity import has_duplicates, identify_rows
from svckit._blocks.sampling import subsample_rows
from svckit._fitting.holdout import (
    Holdout,
    draw_holdout,
    keep_all_rows,
    take_in_order,
)
from svckit._fitting.presets import get_preset
from svckit._fitting.tuning import MethodPreset, cache_if_small
from svckit._utils.threads import limit_threads
from svckit.adjust import Adjuster, make_adjuster
from svckit.calibration import Calibration, Macro, Marginal, ScoredRows
from svckit.calibration._duplicates import DuplicateUnion
from svckit.calibration._size import MeanSize
from svckit.rules import FixedTopK, Rule
from svckit.scores import Score
from svckit.validation import InputError, ParameterError
from svckit.validation._logits import LogitMatrix

type AdjustLike = str | Adjuster | Sequence[str | Adjuster] | None

# Adjusters hold their rows in memory: at most this many values (32 MiB), within the row limits.
_MAX_ADJUSTER_VALUES = 1 << 23
_MIN_ADJUSTER_ROWS = 1000
_MAX_ADJUSTER_ROWS = 20_000
_MAX_SCORE_OBJECT_ROWS = 5000
_FORMAT_ROW_COUNT = 64
_NO_ROWS = np.arange(0)


class FitResult(NamedTuple):
    """The fitted parts of a predictor, and how the rows were used."""

    score: Score
    adjusters: list[Adjuster]
    calibration: Calibration
    calibration_row_count: int
    tuning_row_count: int
    #: Rows that are identical to another one, and are in neither of the other counts.
    duplicate_row_count: int


@dataclass
class FitPlan:
    """The unfitted parts of a predictor. `fit` consumes them, so a plan serves one fit."""

    context: FitContext
    adjusters: list[Adjuster]
    method: MethodPreset
    calibration: Calibration

    def fit(self, dataset: RowDataset) -> FitResult:
        """Fit every part, and check every row."""
        with limit_threads(dataset.n_jobs):
            if dataset.labels is None:
                return self._fit_unlabeled(dataset)
            return self._fit_labeled(dataset)

    def _fit_labeled(self, dataset: RowDataset) -> FitResult:
        holdout = self._draw_holdout(dataset)
        tuning = take_in_order(dataset, _NO_ROWS if holdout is None else holdout.tuning)
        score = self._fit_score(tuning, dataset)
        sample = ScoredRows(_with_adjusters(dataset, self.adjusters), score)
        held_out = ScoredRows(_with_adjusters(tuning, self.adjusters), score)
        if holdout is None:
            # Duplicates have equal scores, which is far cheaper to rule out than equal rows.
            calibration = self.calibration.fit(self.context, sample, held_out)
            if not calibration.assumes_independence or not has_duplicates(dataset, sample.scores):
                return FitResult(score, self.adjusters, calibration, len(dataset), 0, 0)
            holdout = keep_all_rows(identify_rows(dataset))
        calibration = self._calibrate(holdout, sample, held_out)
        counts = int(np.count_nonzero(holdout.is_calibration)), len(tuning)
        return FitResult(score, self.adjusters, calibration, *counts, len(dataset) - sum(counts))

    def _collect_needs(self) -> set[LearnsFrom]:
        needs = {adjuster.learns_from for adjuster in self.adjusters}
        return {*needs, self.method.default.learns_from(self.context)} - {"nothing"}

    def _fit_unlabeled(self, dataset: RowDataset) -> FitResult:
        """Fit every part on all the rows, since there is no guarantee to keep."""
        if self.calibration.needs_labels or "labels" in self._collect_needs():
            raise InputError(
                "SetPredictor requires y to be passed, but the target y is None. Give the true "
                "labels. Only a size= target can do without them, with adjusters that need none "
                "(Sinkhorn then needs target_prior=)."
            )
        score = self._fit_score(dataset, dataset)
        sample = ScoredRows(_with_adjusters(dataset, self.adjusters), score)
        calibration = self.calibration.fit(self.context, sample, sample)
        return FitResult(score, self.adjusters, calibration, len(dataset), 0, 0)

    def _draw_holdout(self, dataset: RowDataset) -> Holdout | None:
        """Split the rows, or return None without reading them if nothing would be held out."""
        assert dataset.labels is not None
        min_count = None
        if not self._collect_needs() and not self.calibration.held_out_share:
            min_count = self.method.count_min_rows(self.context)
            if self.method.tune is None or self.method.fraction * len(dataset) < min_count:
                return None
        max_count = self.method.max_rows
        if any(adjuster.learns_from != "nothing" for adjuster in self.adjusters):
            max_count = max(max_count, _count_adjuster_rows(dataset))
        identity = identify_rows(dataset)
        holdout = draw_holdout(
            identity,
            dataset.labels,
            self.calibration,
            self.context,
            self.method.fraction,
            max_count,
            min_count,
        )
        if not holdout.is_calibration.any():
            raise InputError(
                "This method learns from rows that cannot also calibrate, but got 1 sample. Pass "
                "more distinct rows, or a method with nothing to learn, such as 'lac'."
            )
        if holdout.label_counts is not None:
            self.context = replace(self.context, label_counts=holdout.label_counts)
        return holdout

    def _fit_score(self, tuning: RowDataset, dataset: RowDataset) -> Score:
        for index, adjuster in enumerate(self.adjusters):
            rows = tuning
            if adjuster.learns_from == "nothing":  # it reads only the format of the rows
                indices = np.arange(min(_FORMAT_ROW_COUNT, len(dataset)))
                rows = RowDataset(dataset.outputs.take(indices))
            self._fit_adjuster(adjuster, _with_adjusters(rows, self.adjusters[:index]))
        tuning, method = _with_adjusters(tuning, self.adjusters), self.method
        is_tunable = tuning.labels is not None and len(tuning) >= method.count_min_rows(
            self.context
        )
        if method.tune is not None and is_tunable:
            return method.tune(self.context, cache_if_small(tuning))
        return method.default.fit(self.context, tuning)

    def _fit_adjuster(self, adjuster: Adjuster, rows: RowDataset) -> None:
        context, parameters = self.context, adjuster.get_params()
        for name in ("prior", "train_counts", "classes", "alpha"):
            if name in parameters and parameters[name] is None:
                adjuster.set_params(**{name: getattr(context, name)})
        for name in adjuster.fit_only:
            if parameters[name] is not None:
                adjuster.set_params(
                    **{name: rows.read_extra_logits(parameters[name], name, context.classes)}
                )
        rows = subsample_rows(rows, _count_adjuster_rows(rows), context.seed)
        labels = rows.labels
        if labels is not None and "classes" in parameters:
            labels = context.classes[labels]
        adjuster.fit(LogitMatrix(rows.read_logits(), are_probabilities=False), labels)
        self.context = replace(context, prior=adjuster.output_prior(context.prior))

    def _calibrate(self, holdout: Holdout, sample: ScoredRows, held_out: ScoredRows) -> Calibration:
        sample.is_exchangeable = holdout.is_exchangeable
        indices = np.flatnonzero(holdout.is_calibration | holdout.is_repeat)
        sample = sample.take(indices)
        if not self.calibration.assumes_independence or not holdout.is_repeat.any():
            return self.calibration.fit(self.context, sample, held_out)
        repeated = copy(self.calibration).fit(self.context, sample, held_out)
        sample = sample.take(np.flatnonzero(holdout.is_calibration[indices]))
        return DuplicateUnion(self.calibration.fit(self.context, sample, held_out), repeated)


def make_plan(
    context: FitContext, method: str | Score, adjusters: list[Adjuster], calibration: Calibration
) -> FitPlan:
    """Combine a method name or an unfitted score with the adjusters and the requested coverage."""
    if context.size is not None and context.size < 1 and not context.allow_empty:
        raise ParameterError(
            f"size={context.size:g} is unreachable with allow_empty=False, which puts a label in "
            "every set. Pass a size of at least 1, or allow_empty=True.",
            parameter="size",
        )
    if (importances := calibration.class_importances(context.classes)) is not None:
        is_joint = calibration.needs_exchangeable_rows and context.size is None
        context = replace(context, importances=importances, is_joint=is_joint)
    if isinstance(method, Score):
        preset = MethodPreset(method, max_rows=_MAX_SCORE_OBJECT_ROWS)
    else:
        preset = get_preset(method, context)
    return FitPlan(
        context, adjusters, preset, resolve_calibration(calibration, preset.default, context)
    )


def make_adjusters(adjust: AdjustLike) -> list[Adjuster]:
    """Return unfitted adjusters for None, a name, an object or a list of them."""
    if adjust is None:
        return []
    adjusters = [
        clone(item) if isinstance(item, Adjuster) else make_adjuster(item)  # type: ignore[arg-type]
        for item in (adjust if isinstance(adjust, list | tuple) else [adjust])
    ]
    if any(adjuster.n_models > 1 for adjuster in adjusters[1:]):
        raise ParameterError(
            "An adjuster that combines several models must come first in adjust=.",
            parameter="adjust",
        )
    return adjusters


def resolve_calibration(requested: Calibration, score: Score, context: FitContext) -> Calibration:
    """Return the calibration that sets the threshold: a rule's own, the size's, or `requested`."""
    if not isinstance(score, Rule) and context.size is None:
        return requested
    if requested.confidence_ is not None:
        raise ParameterError(
            "confidence= applies to a calibrated error rate, so it cannot go with size= or with a "
            "rule that sets its own threshold. Leave it out, or pass alpha= and method='lac'.",
            parameter="confidence",
        )
    supports_size = type(requested) in (Marginal, Macro)
    if isinstance(score, Rule):
        is_top_k = isinstance(score, FixedTopK) and supports_size and context.size == score.k
        if not is_top_k and (type(requested) is not Marginal or context.size is not None):
            conflict = "size=" if type(requested) is Marginal else f"coverage={requested.name!r}"
            raise ParameterError(
                f"{type(score).__name__} sets its own threshold, so it cannot go with {conflict}. "
                "Leave that out, or use method='lac'."
            )
        return score.calibration()
    if not supports_size:
        raise ParameterError(
            f"coverage={requested.name!r} calibrates an error rate, so it cannot go with size=. "
            "Pass alpha=, or coverage='macro' for the best macro coverage at that size."
        )
    assert context.size is not None
    return MeanSize(context.size)


def _with_adjusters(dataset: RowDataset, adjusters: list[Adjuster]) -> RowDataset:
    return replace(dataset, adjusters=adjusters) if adjusters else dataset


def _count_adjuster_rows(dataset: RowDataset) -> int:
    row_limit = _MAX_ADJUSTER_VALUES // dataset.outputs.n_columns
    return min(max(row_limit, _MIN_ADJUSTER_ROWS), _MAX_ADJUSTER_ROWS)
