"""`SelectivePredictor`: one label where the model is reliable enough, and no answer elsewhere."""

import math
import warnings
from collections.abc import Hashable
from copy import copy
from dataclasses import asdict, dataclass, replace
from typing import Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from svckit._blocks.dataset import RowDataset
from svckit._blocks.identity import identify_rows
from svckit._fitting.splitting import split_rows
from svckit._inputs import InputSchema
from svckit._inputs.containers import ModelOutputs
from svckit._storage import SavableEstimator, storable
from svckit._utils.tables import format_text_table
from svckit.calibration import Guarantee
from svckit.calibration._guarantee import format_level
from svckit.selective._confidence import ConfidenceModel
from svckit.selective._testing import certify_threshold, plan_tests
from svckit.validation import (
    ClassesLike,
    CountsLike,
    CoverageWarning,
    InputError,
    LabelsLike,
    RandomStateLike,
    check_rate,
    resolve_seed,
)

_TUNING_FRACTION = 0.25
_MAX_TUNING_ROWS = 10_000


@dataclass(frozen=True)
class SelectiveReport:
    """The result of `SelectivePredictor.evaluate`.

    Attributes
    ----------
    n_rows, n_answered : int
    answer_rate : float
        The fraction of rows that got a label.
    precision : float
        The fraction of those labels that are correct; NaN if there is none.
    accuracy : float
        The precision of answering every row.
    """

    n_rows: int
    n_answered: int
    answer_rate: float
    precision: float
    accuracy: float

    def to_dict(self) -> dict[str, float]:
        """Return the attributes by name."""
        return asdict(self)

    def __str__(self) -> str:
        return format_text_table([(k.replace("_", " "), v) for k, v in self.to_dict().items()])


@storable(
    "estimator.selective_predictor",
    *("schema_", "model_", "threshold_", "best_precision_", "seed_"),
    *("precision_", "confidence_", "n_calibration_rows_", "n_tuning_rows_"),
)
class SelectivePredictor(SavableEstimator):
    """Answer with the model's top label or abstain, so that the answers reach a precision.

    A quarter of the rows fit a confidence score and choose the thresholds to test. The others
    certify the loosest threshold that they can, by exact binomial tests.

    Parameters
    ----------
    precision : float, default=0.95
        The smallest acceptable fraction of correct answers.
    confidence : float, default=0.9
        The probability, over the rows given to `fit`, that `precision` holds on new rows.
    classes, train_counts, input_type, random_state, n_jobs
        As in `SetPredictor`.

    Attributes
    ----------
    classes_ : ndarray of shape (K,)
    guarantee_ : Guarantee
    threshold_ : float
        A row is answered if its `score_samples` is at least this. It is inf if `precision` is out
        of reach; `fit` then warns.
    precision_, confidence_ : float
        The parameters' values at the time of `fit`.
    best_precision_ : float
        The highest precision that the calibration rows support at this `confidence`.
    n_calibration_rows_, n_tuning_rows_ : int

    References
    ----------
    Angelopoulos, Bates, Candès, Jordan and Lei (2021). Learn then Test: calibrating predictive
    algorithms to achieve risk control. arXiv:2110.01052.

    Examples
    --------
    >>> from svckit.datasets import load_long_tailed_digits
    >>> data = load_long_tailed_digits()
    >>> selective = SelectivePredictor(precision=0.9).fit(data.logits[:600], data.labels[:600])
    >>> selective.evaluate(data.logits[600:], data.labels[600:]).precision > 0.9
    True
    """

    def __init__(
        self,
        precision: float = 0.95,
        confidence: float = 0.9,
        *,
        classes: ClassesLike | None = None,
        train_counts: CountsLike | None = None,
        input_type: str = "auto",
        random_state: RandomStateLike = 0,
        n_jobs: int | None = None,
    ) -> None:
        self.precision = precision
        self.confidence = confidence
        self.classes = classes
        self.train_counts = train_counts
        self.input_type = input_type
        self.random_state = random_state
        self.n_jobs = n_jobs

    def fit(self, X: ModelOutputs, y: LabelsLike | None = None) -> Self:
        """Calibrate on rows that the model was neither trained nor selected on.

        Parameters
        ----------
        X : array-like of shape (n, K), table or LogitsData
            Logits or probabilities, in any form that `SetPredictor` takes.
        y : array-like of shape (n,), optional
            The true classes. By default the labels within `X`.

        Returns
        -------
        self
        """
        precision = check_rate("precision", self.precision)
        confidence = check_rate("confidence", self.confidence)
        seed = resolve_seed(self.random_state)
        schema, dataset = InputSchema.infer(
            X, y, classes=self.classes, input_type=self.input_type, train_counts=self.train_counts
        )
        dataset = replace(dataset, n_jobs=self.n_jobs)
        labels, identity = _require_labels(dataset, "fit"), identify_rows(dataset)
        if (count := identity.observation_count) < 2:
            raise InputError("fit needs at least 2 distinct rows, but got 1 sample.")
        tuning_count = min(math.ceil(_TUNING_FRACTION * count), _MAX_TUNING_ROWS)
        parts = split_rows(identity, [tuning_count, count - tuning_count], seed)
        tuning, calibration = (np.flatnonzero(identity.is_distinct & (parts == i)) for i in (0, 1))
        # As independent draws, repeats of one input would calibrate at the rate of the other rows.
        repeats = identity.order[identity.is_ambiguous[identity.order]]
        draws = identity.make_generator(seed + 1).random(len(repeats))
        tested = np.concatenate([calibration, repeats[draws >= tuning_count / count]])

        model = ConfidenceModel.fit(dataset.take(tuning), len(schema.classes), schema.train_counts)
        predicted, log_odds = model.score_rows(dataset)
        is_correct = predicted == labels
        thresholds, weights = plan_tests(log_odds[tuning], is_correct[tuning], precision)
        self.threshold_, self.best_precision_ = certify_threshold(
            log_odds[tested],
            is_correct[tested],
            thresholds,
            (1 - confidence) * weights,
            precision,
            identity.is_ambiguous[tested],
        )
        self.precision_, self.confidence_ = precision, confidence
        self.schema_, self.model_, self.seed_ = schema, model, seed
        self.n_calibration_rows_, self.n_tuning_rows_ = len(calibration), len(tuning)
        if caveat := self.guarantee_.caveat:
            warnings.warn(caveat, CoverageWarning, stacklevel=2)
        return self

    def predict(self, X: ModelOutputs) -> np.ndarray:
        """Answer or abstain.

        Parameters
        ----------
        X : array-like of shape (n, K), table or LogitsData
            Model outputs, as in `fit`.

        Returns
        -------
        int ndarray of shape (n,)
            Each row's column index, or -1 to abstain.
        """
        predicted, log_odds = self._score_rows(X)
        return np.where(log_odds >= self.threshold_, predicted, -1)

    def predict_labels(self, X: ModelOutputs) -> list[Hashable | None]:
        """Answer by name, or abstain.

        Parameters
        ----------
        X : array-like of shape (n, K), table or LogitsData
            Model outputs, as in `fit`.

        Returns
        -------
        list of length n
            Each row's class name, or None to abstain.
        """
        indices = self.predict(X)
        return np.array([*self.classes_.tolist(), None], dtype=object)[indices].tolist()

    def score_samples(self, X: ModelOutputs) -> np.ndarray:
        """Return the estimated log-odds that each row's top label is correct.

        Parameters
        ----------
        X : array-like of shape (n, K), table or LogitsData
            Model outputs, as in `fit`.

        Returns
        -------
        ndarray of shape (n,)
        """
        return self._score_rows(X)[1]

    def evaluate(self, X: ModelOutputs, y: LabelsLike | None = None) -> SelectiveReport:
        """Measure the answers on labeled rows that `fit` has not seen.

        Parameters
        ----------
        X : array-like of shape (n, K), table or LogitsData
            Model outputs, as in `fit`.
        y : array-like of shape (n,), optional
            The true classes. By default the labels within `X`.

        Returns
        -------
        SelectiveReport
        """
        check_is_fitted(self, "model_")
        dataset = replace(self.schema_.read(X, y, read_labels=True), n_jobs=self.n_jobs)
        predicted, log_odds = self.model_.score_rows(dataset)
        is_correct = predicted == _require_labels(dataset, "evaluate")
        answers = is_correct[log_odds >= self.threshold_]
        precision = float(answers.mean()) if len(answers) else math.nan
        row_count, accuracy = len(dataset), float(is_correct.mean())
        return SelectiveReport(
            row_count, len(answers), len(answers) / row_count, precision, accuracy
        )

    @property
    def classes_(self) -> np.ndarray:
        return self.schema_.classes

    @property
    def guarantee_(self) -> Guarantee:
        check_is_fitted(self, "model_")
        precision, confidence = format_level(self.precision_), format_level(self.confidence_)
        statement = (
            f"Precision: with probability {confidence} over the {self.n_calibration_rows_:,} "
            f"calibration rows, at least {precision} of the answers on new rows like them are "
            "correct. There is no per-class guarantee."
        )
        caveat = None
        if self.threshold_ == np.inf:
            best = math.floor(1000 * self.best_precision_) / 1000
            caveat = (
                f"precision={self.precision_:g} is out of reach, so every row is abstained on. The "
                f"best precision that these rows support is {best:g}. "
                "Lower precision or confidence, or add calibration rows."
            )
        return Guarantee(
            statement, "precision", self.precision_, caveat, confidence=self.confidence_
        )

    def _score_rows(self, X: ModelOutputs) -> tuple[np.ndarray, np.ndarray]:
        check_is_fitted(self, "model_")
        return self.model_.score_rows(replace(self.schema_.read(X), n_jobs=self.n_jobs))

    def _prepare_save(self) -> Self:
        stored = copy(self)
        stored.random_state = self.seed_
        stored.classes = None if self.classes is None else self.classes_
        return stored


def _require_labels(dataset: RowDataset, method: str) -> np.ndarray:
    if dataset.labels is None or not len(dataset):
        raise InputError(f"{method} requires y to be passed, with at least one row.", parameter="y")
    return dataset.labels
