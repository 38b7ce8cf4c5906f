"""The optional sections: a binary cut-off, abstention, a hierarchy, unknown classes and drift."""

__lazy_modules__ = [
    "svckit.hierarchy",
    "svckit.hierarchy._tree",
    "svckit.monitoring",
    "svckit.selective",
]

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit

from svckit._blocks.dataset import RowDataset
from svckit._blocks.identity import identify_rows
from svckit._fitting.holdout import take_in_order
from svckit._utils.arrays import to_numpy
from svckit.evaluation import Report, to_json_value
from svckit.files import LogitsData
from svckit.hierarchy import HierarchicalPredictor
from svckit.hierarchy._tree import HierarchyLike
from svckit.metrics import threshold_curve
from svckit.metrics._intervals import compute_binomial_interval, count_effective_rows
from svckit.monitoring import DriftMonitor
from svckit.predictor import SetPredictor
from svckit.selective import SelectivePredictor
from svckit.validation import InputError, LogitsLike
from svckit.validation._logits import LogitMatrix

_NODE_COUNTS = (1, 2, 3, 5, 8)
_CHANGED_CLASS_COUNT = 5
# Among many classes, smaller changes in frequency occur by chance.
_MIN_Z_SCORE = 4.0


class Section(NamedTuple):
    """The findings of a section as JSON data, and the arguments of its plot in `svckit.plots`."""

    findings: dict[str, Any]
    plot_name: str
    plot_arguments: dict[str, Any]


@dataclass
class SectionBuilder:
    """Fits on the calibration rows, and measures on the test rows."""

    predictor: SetPredictor
    evaluation: Report
    calibration: RowDataset
    test: RowDataset

    def build_cutoff(self, class_counts: np.ndarray) -> Section:
        """Treat the class with the stricter target, or else the rarer one, as the alert."""
        assert self.test.labels is not None
        alphas = np.broadcast_to(self.predictor.alpha_, 2)
        positive = min((1, 0), key=lambda index: (alphas[index], class_counts[index]))
        name = self.predictor.classes_.tolist()[positive]
        sets, is_positive = (
            to_numpy(self.predictor.predict(self.test.outputs)),
            self.test.labels == positive,
        )
        is_alert, ids = sets[:, positive], identify_rows(self.test).ids
        cutoff = (self.predictor.probability_cutoffs_ or {}).get(name)
        logits = self.test.read_logits().astype(np.float64)
        probabilities = expit(logits[:, positive] - logits[:, 1 - positive])
        findings = {
            "class": to_json_value(name),
            "cutoff": to_json_value(cutoff),
            "recall": _estimate_rate(is_alert[is_positive], ids[is_positive]),
            "precision": _estimate_rate(is_positive[is_alert], ids[is_alert]),
            "alert_rate": _estimate_rate(is_alert, ids),
            "both_rate": float(sets.all(axis=1).mean()),
        }
        curve = threshold_curve(probabilities, is_positive)
        return Section(findings, "plot_cutoffs", {"curve": curve, "cutoff": cutoff})

    def build_abstention(self, precision: float, confidence: float | None) -> Section:
        schema, test = self.predictor.schema_, self._take_known(self.test)
        selective = SelectivePredictor(
            precision,
            classes=schema.classes,
            train_counts=schema.train_counts,
            random_state=self.predictor.seed_,
        )
        if confidence is not None:
            selective.set_params(confidence=confidence)
        selective.fit(*self._get_inputs(self._take_known(self.calibration)))
        scores, ids = selective.score_samples(test.outputs), identify_rows(test).ids
        predicted = test.compute_column(
            lambda rows: rows.xp.argmax(rows.logits, axis=1, keepdims=True)
        )
        is_correct, is_answered = predicted == test.labels, scores >= selective.threshold_
        findings = {
            "target_precision": precision,
            "confidence": selective.confidence,
            "is_reachable": bool(selective.threshold_ < np.inf),
            "best_precision": selective.best_precision_,
            "answer_rate": _estimate_rate(is_answered, ids),
            "precision": _estimate_rate(is_correct[is_answered], ids[is_answered]),
        }
        curve = threshold_curve(scores, is_correct)
        arguments = {"curve": curve, "threshold": selective.threshold_, "precision": precision}
        return Section(findings, "plot_answer_precision", arguments)

    def build_hierarchy(self, hierarchy: HierarchyLike, max_nodes: int) -> Section:
        schema, test = self.predictor.schema_, self._take_known(self.test)
        options: dict[str, Any] = {
            "alpha": float(np.min(self.predictor.alpha_)),
            "coverage": "marginal" if self.predictor.coverage == "marginal" else "macro",
            "confidence": self.predictor.confidence,
        }
        trees = {
            count: HierarchicalPredictor(
                hierarchy,
                count,
                classes=schema.classes,
                train_counts=schema.train_counts,
                logit_prior=schema.logit_prior,
                random_state=self.predictor.seed_,
                **options,
            ).fit(*self._get_inputs(self._take_known(self.calibration)))
            for count in dict.fromkeys([max_nodes, *_NODE_COUNTS])
        }
        reports = {count: trees[count].evaluate(*self._get_inputs(test)) for count in sorted(trees)}
        names = ("coverage", "macro_coverage", "mean_size")
        rows = [
            {"max_nodes": count, **{name: getattr(report, name) for name in names}}
            for count, report in reports.items()
        ]
        is_comparable = schema.unknown_label is None and self.predictor.coverage != "class_wise"
        flat = self.evaluation if is_comparable else None
        findings = {"max_nodes": max_nodes, "rows": rows, "flat_size": flat and flat.mean_size}
        return Section(
            findings | options, "plot_hierarchy_size", {"reports": reports, "flat": flat}
        )

    def build_unknown(self) -> Section:
        selector = self.predictor.selector_
        assert selector.detector is not None
        assert self.test.labels is not None
        scores = selector.attach_parts(self.test).compute_column(selector.detector.score.all_labels)
        threshold = np.asarray(selector.threshold)[-1]
        has_label, is_unknown = (
            scores <= threshold,
            self.test.labels == len(selector.schema.classes),
        )
        ids = identify_rows(self.test).ids
        findings = {
            "label": to_json_value(selector.schema.unknown_label),
            "n_rows": int(is_unknown.sum()),
            "recall": _estimate_rate(has_label[is_unknown], ids[is_unknown]),
            "known_rate": _estimate_rate(has_label[~is_unknown], ids[~is_unknown]),
        }
        arguments = {"curve": threshold_curve(-scores, is_unknown), "threshold": -threshold}
        return Section(findings, "plot_unknown_detection", arguments)

    def build_drift(self, stream: LogitsLike | LogitsData | None) -> Section:
        """Monitor `stream`, or if it is None, the distinct test rows in random order."""
        seed = self.predictor.seed_
        monitor = DriftMonitor(predictor=self.predictor, random_state=seed)
        monitor.fit(*self._get_inputs(self.calibration))
        if stream is None:
            identity = identify_rows(self.test)
            distinct = identity.order[identity.is_distinct[identity.order]]
            shuffled = identity.make_generator(seed).permutation(distinct)
            monitor.update(*self._get_inputs(take_in_order(self.test, shuffled)))
        else:
            monitor.update(stream)
        if not monitor.n_rows_:
            raise InputError(
                "stream has no rows. Pass at least one, or omit it.", parameter="stream"
            )
        records = monitor.get_class_changes().head(_CHANGED_CLASS_COUNT).to_dict("records")
        changes = [record for record in records if abs(record["z_score"]) >= _MIN_Z_SCORE]
        findings = {
            "is_test_rows": stream is None,
            "n_rows": monitor.n_rows_,
            "false_alarm_rate": monitor.false_alarm_rate,
            "alarm_row": monitor.alarm_row_,
            "alarm_reason": monitor.alarm_reason_,
            "coverage": to_json_value(monitor.coverage_),
            "class_changes": [{k: to_json_value(v) for k, v in row.items()} for row in changes],
        }
        return Section(findings, "plot_drift", {"monitor": monitor})

    def _take_known(self, dataset: RowDataset) -> RowDataset:
        return take_known_rows(dataset, len(self.predictor.schema_.classes))

    def _get_inputs(self, dataset: RowDataset) -> tuple[LogitMatrix, np.ndarray]:
        return dataset.outputs, self.predictor.classes_[dataset.labels]


def take_known_rows(dataset: RowDataset, n_classes: int) -> RowDataset:
    """Drop the rows that have the unknown label."""
    assert dataset.labels is not None
    return dataset.take(np.flatnonzero(dataset.labels < n_classes))


def _estimate_rate(flags: np.ndarray, observation_ids: np.ndarray) -> dict[str, float] | None:
    """Return the mean of `flags` with its 95% interval, or None if there is no row."""
    if not len(flags):
        return None
    labels, row_counts = np.zeros(len(flags), dtype=np.int64), np.array([len(flags)])
    sample_size, _ = count_effective_rows(labels, row_counts, observation_ids)
    low, high = compute_binomial_interval(flags.mean(), sample_size)
    return {"value": float(flags.mean()), "low": float(low), "high": float(high)}
