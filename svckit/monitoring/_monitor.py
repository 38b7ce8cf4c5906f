"""`DriftMonitor`: a sequential test that a stream still resembles the calibration rows."""

__lazy_modules__ = ["pandas"]

import math
from copy import copy
from dataclasses import replace
from typing import Self

import numpy as np
import pandas as pd
from scipy.special import betaincinv
from sklearn.utils.validation import check_is_fitted

from svckit._blocks.dataset import RowDataset
from svckit._blocks.identity import identify_rows
from svckit._inputs import InputSchema
from svckit._inputs.containers import ModelOutputs
from svckit._storage import SavableEstimator, storable
from svckit._utils.arrays import gather_columns
from svckit.monitoring._martingale import BIN_COUNT, ExchangeabilityTest, MissRateTest
from svckit.monitoring._statistics import (
    CLASS_STATISTICS,
    LABEL_STATISTICS,
    assign_bins,
    compute_statistics,
    fit_bins,
)
from svckit.predictor import SetPredictor
from svckit.validation import (
    ClassesLike,
    InputError,
    LabelsLike,
    ParameterError,
    RandomStateLike,
    check_rate,
    resolve_seed,
)

# The relative shares of the false-alarm rate.
_RATE_WEIGHTS = {
    "confidence": 3,
    "max_logit": 1.5,
    "predicted_class": 2,
    "true_class": 1,
    "true_label_score": 6,
}
_COVERAGE_WEIGHT = 0.5
_MIN_ROWS = 20
_BINNING_FRACTION, _MAX_BINNING_ROWS = 0.15, 2000
_BATCH_ROWS = 1 << 12
_RECENT_ROWS = 10_000
_HISTORY_LENGTH = 2048
_MAX_LOG_EVIDENCE = 700.0


@storable(
    "estimator.drift_monitor",
    *("schema_", "seed_", "bins_", "tests_", "predictor_", "log_shares_", "log_evidence_"),
    *("n_rows_", "n_labels_", "n_covered_", "alarm_row_", "alarm_reason_"),
    *("reference_counts_", "recent_classes_", "history_", "history_step_"),
)
class DriftMonitor(SavableEstimator):
    """Raise an alarm when a stream stops resembling the calibration rows, or coverage falls.

    Conformal test martingales watch the confidence, the largest logit and the predicted class.
    Labels add the true class, its nonconformity score and the coverage. Memory is constant, and
    the result does not depend on the batch size.

    Parameters
    ----------
    false_alarm_rate : float, default=0.05
        An upper bound on the probability of ever raising an alarm while the rows are drawn like
        the calibration rows, however long the stream is.
    predictor : SetPredictor, optional
        The fitted predictor whose coverage is watched. By default, marginal LAC sets at an error
        rate of 0.1, calibrated in `fit`.
    classes, input_type, random_state, n_jobs
        As in `SetPredictor`. With `predictor`, its classes and input type apply.

    Attributes
    ----------
    alarm_ : bool
        It stays true once raised.
    alarm_row_ : int or None
        The index in the stream of the row that raised the alarm.
    alarm_reason_ : str or None
        The first test to reject: a key of `evidence_`.
    evidence_ : dict of float
        Each test's martingale divided by its threshold. The alarm is raised at 1.
    coverage_ : float
        The coverage of the labeled rows so far; NaN without any.
    history_ : ndarray of shape (m, 2)
        The row count and the log10 of the largest evidence, at up to 2,048 evenly spaced rows.
    n_rows_, n_labels_ : int
        The numbers of rows and labels seen since `fit`.
    classes_ : ndarray of shape (K,)

    References
    ----------
    Vovk, Petej, Nouretdinov, Ahlberg, Carlsson and Gammerman (2021). Retrain or not retrain:
    conformal test martingales for change-point detection. COPA, PMLR 152.

    Examples
    --------
    >>> from svckit.datasets import load_long_tailed_digits
    >>> data = load_long_tailed_digits()
    >>> monitor = DriftMonitor().fit(data.logits[:500], data.labels[:500])
    >>> monitor.update(data.logits[500:]).alarm_
    False
    >>> monitor.update(data.logits[500:] / 3).alarm_
    True
    """

    fit_only = ("predictor",)

    def __init__(
        self,
        false_alarm_rate: float = 0.05,
        *,
        predictor: SetPredictor | None = None,
        classes: ClassesLike | None = None,
        input_type: str = "auto",
        random_state: RandomStateLike = 0,
        n_jobs: int | None = None,
    ) -> None:
        self.false_alarm_rate = false_alarm_rate
        self.predictor = predictor
        self.classes = classes
        self.input_type = input_type
        self.random_state = random_state
        self.n_jobs = n_jobs

    def fit(self, X: ModelOutputs, y: LabelsLike | None = None) -> Self:
        """Take the reference rows, and reset the stream.

        Parameters
        ----------
        X : array-like of shape (n, K), table or LogitsData
            The model's outputs on rows that it was not trained on, in any order.
        y : array-like of shape (n,), optional
            Their labels, by default those within `X`. Labels in `update` need them.

        Returns
        -------
        self
        """
        rate = check_rate("false_alarm_rate", self.false_alarm_rate)
        seed, predictor = resolve_seed(self.random_state), self._check_predictor()
        if predictor is None:
            schema, dataset = InputSchema.infer(
                X, y, classes=self.classes, input_type=self.input_type
            )
        else:
            schema, dataset = predictor.schema_, predictor.schema_.read(X, y, read_labels=True)
        dataset = replace(dataset, n_jobs=self.n_jobs)
        identity = identify_rows(dataset)
        # Identical outputs that may be independent draws also recur in the stream, so they stay,
        # and are split row by row.
        is_used = identity.is_distinct | identity.is_ambiguous
        used = identity.make_generator(seed).permutation(identity.order[is_used[identity.order]])
        if len(used) < _MIN_ROWS:
            raise InputError(f"fit needs at least {_MIN_ROWS} distinct rows, but got {len(used)}.")
        binning_count = min(math.ceil(_BINNING_FRACTION * len(used)), _MAX_BINNING_ROWS)
        statistics, n_classes = compute_statistics(dataset), len(schema.output_classes)

        all_bins = {}
        tests: dict[str, ExchangeabilityTest | MissRateTest] = {}
        for index, (name, values) in enumerate(statistics.items()):
            all_bins[name] = bins = fit_bins(name, values[used[:binning_count]], n_classes)
            reference = assign_bins(name, values[used[binning_count:]], bins)
            counts = np.bincount(reference, minlength=BIN_COUNT)
            tests[name] = ExchangeabilityTest(
                counts, [seed, identity.salt, index], name in CLASS_STATISTICS
            )
        # The tests have different filtrations, so they share the rate by a union bound.
        shares = {name: _RATE_WEIGHTS[name] for name in tests}
        if dataset.labels is not None:
            shares |= {"coverage": _COVERAGE_WEIGHT, "tolerance": _COVERAGE_WEIGHT}
        shares = {name: rate * weight / sum(shares.values()) for name, weight in shares.items()}
        if dataset.labels is not None:
            if predictor is None:
                predictor = SetPredictor("lac", check_columns=False, n_jobs=self.n_jobs)
                predictor.fit(dataset.outputs, dataset.labels)
            tolerance = _bound_miss_rate(
                predictor, dataset.take(np.sort(used)), shares["tolerance"]
            )
            tests["coverage"] = MissRateTest(tolerance)

        self.schema_, self.seed_, self.predictor_ = schema, seed, predictor
        self.bins_, self.tests_ = all_bins, tests
        self.log_shares_ = {name: math.log(shares[name]) for name in tests}
        self.log_evidence_ = dict(self.log_shares_)
        names = [name for name in CLASS_STATISTICS if name in statistics]
        self.reference_counts_ = {
            name: np.bincount(statistics[name][is_used], minlength=n_classes) for name in names
        }
        self.recent_classes_ = {name: np.zeros(0, dtype=np.int64) for name in names}
        self.n_rows_ = self.n_labels_ = self.n_covered_ = 0
        self.alarm_row_: int | None = None
        self.alarm_reason_: str | None = None
        self.history_, self.history_step_ = np.zeros((0, 2)), 1
        return self

    def update(self, X: ModelOutputs, y: LabelsLike | None = None) -> Self:
        """Add the next rows of the stream. Bad input leaves the monitor unchanged.

        Parameters
        ----------
        X : array-like of shape (n, K) or (K,), table or LogitsData
            The rows, in the order in which they arrived.
        y : array-like of shape (n,), optional
            Their labels. Whether a row is labeled must not depend on the row.

        Returns
        -------
        self
        """
        return self._add_rows(X, y, are_new=True)

    def update_labels(self, X: ModelOutputs, y: LabelsLike | None = None) -> Self:
        """Add the labels of rows that `update` has already seen without them.

        Parameters
        ----------
        X : array-like of shape (n, K) or (K,), table or LogitsData
            The outputs that `update` received.
        y : array-like of shape (n,), optional
            Their labels, by default those within `X`.

        Returns
        -------
        self
        """
        return self._add_rows(X, y, are_new=False)

    def get_class_changes(self, *, use_labels: bool = False) -> pd.DataFrame:
        """Rank the classes by the change in their frequency.

        The recent rows are those since the estimated change if there is an alarm, and at most
        the last 10,000.

        Parameters
        ----------
        use_labels : bool, default=False
            Count the true classes instead of the predicted ones.

        Returns
        -------
        DataFrame
            Columns ``label``, ``reference_share``, ``recent_share`` and ``z_score``, the largest
            absolute z-score first.
        """
        check_is_fitted(self, "tests_")
        name = CLASS_STATISTICS[use_labels]
        recent = self.recent_classes_.get(name, np.zeros(0, dtype=np.int64))
        if not len(recent):
            raise InputError(f"update has seen no {'labels' if use_labels else 'rows'} yet.")
        if self.alarm_:
            strongest_test = max(self.log_evidence_, key=self.log_evidence_.__getitem__)
            recent = recent[-max(1, self.tests_[strongest_test].mixture.count_changed_rows()) :]
        reference = self.reference_counts_[name]
        before = reference / reference.sum()
        after = np.bincount(recent, minlength=len(reference)) / len(recent)
        # The arcsine transform has the same variance for rare and common classes.
        differences = 2 * (np.arcsin(np.sqrt(after)) - np.arcsin(np.sqrt(before)))
        z_scores = differences / math.sqrt(1 / len(recent) + 1 / reference.sum())
        columns = {"reference_share": before, "recent_share": after, "z_score": z_scores}
        table = pd.DataFrame({"label": self.classes_, **columns})
        return table.sort_values("z_score", key=abs, ascending=False, ignore_index=True)

    @property
    def alarm_(self) -> bool:
        check_is_fitted(self, "tests_")
        return self.alarm_reason_ is not None

    @property
    def evidence_(self) -> dict[str, float]:
        return {k: math.exp(min(v, _MAX_LOG_EVIDENCE)) for k, v in self.log_evidence_.items()}

    @property
    def coverage_(self) -> float:
        return self.n_covered_ / self.n_labels_ if self.n_labels_ else math.nan

    @property
    def classes_(self) -> np.ndarray:
        return self.schema_.output_classes

    def _check_predictor(self) -> SetPredictor | None:
        if (predictor := self.predictor) is None:
            return None
        if not isinstance(predictor, SetPredictor) or not predictor.__sklearn_is_fitted__():
            raise ParameterError("predictor must be a fitted SetPredictor.", parameter="predictor")
        if predictor.guarantee_.level is None or predictor.calibration_.reads:
            raise ParameterError(
                "predictor must guarantee a coverage level without groups= or weights=. Leave it "
                "out to watch the logits alone.",
                parameter="predictor",
            )
        return copy(predictor)  # a later refit of the original must not change the tested sets

    def _add_rows(self, X: ModelOutputs, y: LabelsLike | None, are_new: bool) -> Self:
        check_is_fitted(self, "tests_")
        has_label_tests = "coverage" in self.tests_
        dataset = replace(self.schema_.read(X, y, read_labels=has_label_tests), n_jobs=self.n_jobs)
        if dataset.labels is not None and not has_label_tests:
            raise InputError("y needs labelled reference rows. Pass y to fit too.", parameter="y")
        if dataset.labels is None and not are_new:
            raise InputError("update_labels requires y to be passed.", parameter="y")
        if not len(dataset):
            return self
        values = compute_statistics(dataset)
        if not are_new:
            values = {name: values[name] for name in LABEL_STATISTICS}
        inputs = {name: assign_bins(name, v, self.bins_[name]) for name, v in values.items()}
        if dataset.labels is not None:
            assert self.predictor_ is not None
            inputs["coverage"] = misses = _find_misses(self.predictor_, dataset)
            self.n_labels_ += len(misses)
            self.n_covered_ += len(misses) - int(misses.sum())
        for name in self.recent_classes_.keys() & values.keys():
            classes = np.concatenate([self.recent_classes_[name], values[name][-_RECENT_ROWS:]])
            self.recent_classes_[name] = classes[-_RECENT_ROWS:]
        for start in range(0, len(dataset), _BATCH_ROWS):
            self._run_tests({k: v[start : start + _BATCH_ROWS] for k, v in inputs.items()}, are_new)
        return self

    def _run_tests(self, inputs: dict[str, np.ndarray], are_new: bool) -> None:
        paths = np.array([self.tests_[name].update(values) for name, values in inputs.items()])
        paths += [[self.log_shares_[name]] for name in inputs]
        unchanged_evidence = [
            value for name, value in self.log_evidence_.items() if name not in inputs
        ]
        self.log_evidence_.update(zip(inputs, paths[:, -1].tolist(), strict=True))
        largest = paths.max(axis=0)
        row_counts = self.n_rows_ + are_new * np.arange(1, len(largest) + 1)
        if not self.alarm_ and largest.max() >= 0:
            index = int(np.argmax(largest >= 0))
            self.alarm_row_ = int(row_counts[index]) - 1
            self.alarm_reason_ = list(inputs)[paths[:, index].argmax()]
        if are_new:
            self.n_rows_ = int(row_counts[-1])
            while self.n_rows_ // self.history_step_ > _HISTORY_LENGTH:
                self.history_step_ *= 2
            log10_evidence = largest.clip(max(unchanged_evidence, default=-np.inf)) / math.log(10)
            history = np.vstack([self.history_, np.column_stack([row_counts, log10_evidence])])
            self.history_ = history[history[:, 0].astype(np.int64) % self.history_step_ == 0]

    def _prepare_save(self) -> Self:
        stored = copy(self)
        stored.random_state = self.seed_
        stored.classes = None if self.classes is None else self.classes_
        stored.predictor_ = None if self.predictor_ is None else self.predictor_._prepare_save()
        return stored

    def _finish_load(self) -> None:
        if self.predictor_ is not None:
            self.predictor_._finish_load()
        self.predictor = None if self.predictor is None else self.predictor_


def _find_misses(predictor: SetPredictor, dataset: RowDataset) -> np.ndarray:
    selector = predictor.selector_
    dataset = selector.attach_parts(dataset)
    return ~dataset.compute_column(lambda rows: gather_columns(selector.select(rows), rows.labels))


def _bound_miss_rate(predictor: SetPredictor, reference: RowDataset, probability: float) -> float:
    """Return a marginal miss rate that the predictor exceeds with at most `probability`."""
    marginal = getattr(predictor.calibration_, "marginal_", None)
    row_count = predictor.n_calibration_rows_ if marginal is None else len(marginal.scores_)
    samples = [(float(np.max(predictor.alpha_)) * (row_count + 1), row_count)]
    if predictor.guarantee_.kind != "marginal":
        # Other guarantees need not bound the marginal miss rate, so it is also measured.
        samples.append((1.0 + _find_misses(predictor, reference).sum(), len(reference)))
    miss_counts, row_counts = np.array(samples).T
    miss_counts = miss_counts.clip(1, row_counts)
    return float(betaincinv(miss_counts, row_counts + 1 - miss_counts, 1 - probability).max())
