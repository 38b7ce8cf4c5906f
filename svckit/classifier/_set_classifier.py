"""`SetClassifier`: raw features in, prediction sets out."""

import warnings
from collections.abc import Callable, Hashable, Iterable
from copy import copy
from dataclasses import replace
from numbers import Real
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin, MetaEstimatorMixin, clone
from sklearn.frozen import FrozenEstimator
from sklearn.utils import Tags, get_tags, indexable
from sklearn.utils.parallel import Parallel, delayed
from sklearn.utils.validation import check_is_fitted

from svckit._blocks.context import FitContext
from svckit._blocks.identity import RowIdentity, identify_hashes
from svckit._fitting.splitting import split_rows
from svckit._storage import SavableEstimator, storable
from svckit._utils.arrays import to_numpy
from svckit._utils.sampling import rank_by_key
from svckit._utils.tables import format_percent
from svckit.calibration import Calibration, Guarantee, Macro, Marginal, make_calibration
from svckit.classifier._cross_conformal import Fold, FoldFitter, bound_miss_rate, compute_p_values
from svckit.classifier._model import ClassifierModel, fit_estimator, get_final_step
from svckit.classifier._new_classes import OpenSetMacro
from svckit.classifier._persistence import pack_estimator, unpack_estimator
from svckit.classifier._rows import compute_row_keys, select_rows
from svckit.evaluation import Report, evaluate
from svckit.heads import EmbeddingClassifier
from svckit.heads._targets import check_targets, compute_accuracy
from svckit.predictor import SetPredictor
from svckit.predictor._guarantee import extend_guarantee
from svckit.scores import Score
from svckit.validation import (
    ClassesLike,
    CountsLike,
    CoverageWarning,
    InputError,
    LabelsLike,
    ParameterError,
    RandomStateLike,
    StrPath,
    align_counts,
    check_count,
    check_rate,
    factorize_labels,
    resolve_seed,
)
from svckit.validation._columns import as_class_array
from svckit.validation._logits import LogitMatrix

# Without `train_counts`, the prior of a class that the estimator never saw, relative to the rest.
_UNSEEN_PRIOR_FRACTION = 0.01
# An input is frequent if it has this many repeats, which are also this fraction of all rows.
_MIN_REPEAT_COUNT, _MIN_REPEAT_FRACTION = 5, 0.01


class LabeledRows(NamedTuple):
    """The checked input of `fit`."""

    X: ArrayLike
    y: np.ndarray
    labels: np.ndarray
    keys: np.ndarray
    identity: RowIdentity
    #: Whether the row is the only one of a class that is known only from `y`.
    is_unique: np.ndarray


@storable(
    "estimator.set_classifier",
    *("classes_", "train_counts_", "seed_", "models_", "predictor_", "folds_", "reserves_"),
    "new_class_rate_",
)
class SetClassifier(ClassifierMixin, MetaEstimatorMixin, SavableEstimator):
    """Train any scikit-learn classifier or pipeline, and calibrate its prediction sets.

    The rows are split inside `fit`, so no step of a pipeline sees the rows that calibrate it.

    Parameters
    ----------
    estimator : classifier
        It needs `predict_proba` or `decision_function`. It is cloned and trained; wrap a fitted
        model in `sklearn.frozen.FrozenEstimator`, and all rows then calibrate.
    method : str or Score, default="auto"
    alpha : float or mapping, default=0.1
    coverage : str or Calibration, default="marginal"
        As in `SetPredictor`. With `cv`, `alpha` is a float and `coverage` is marginal or macro.
    cv : int, optional
        The number of folds of cross-conformal prediction, in which every row both trains and
        calibrates. The proved coverage is then about ``1 - 2 * alpha``; see `guarantee_`.
    calibration_size : float, default=0.3
        Without `cv`, the fraction of the rows that calibrate.
    classes : array-like of shape (K,), optional
        Every possible class, in column order. By default the sorted classes of `y` and of the
        estimator; marginal coverage then allows for new rows of other classes.
    train_counts : array-like of shape (K,) or mapping, optional
        For a `FrozenEstimator`, its training rows of each class.
    confidence, allow_empty, random_state
        As in `SetPredictor`. `confidence` is not available with `cv`.
    n_jobs : int, optional
        The number of folds trained at once, and of threads for the sets.

    Attributes
    ----------
    classes_, train_counts_ : ndarray of shape (K,)
    guarantee_ : Guarantee
    new_class_rate_ : float
        The estimated fraction of new rows whose class is not in `classes_`; 0 with `classes`.
    estimators_ : list
        The fitted estimator, or one per fold.
    predictor_ : SetPredictor or None
        The calibrated predictor of the estimator's logits; None with `cv`.

    References
    ----------
    Vovk (2015). Cross-conformal predictors. Annals of Mathematics and Artificial Intelligence 74.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklearn.naive_bayes import GaussianNB
    >>> X, y = load_iris(return_X_y=True)
    >>> SetClassifier(GaussianNB(), cv=5).fit(X, y).predict_labels(X[:2])
    [[0], [0]]
    """

    classes_: np.ndarray
    new_class_rate_: float
    seed_: int
    predictor_: SetPredictor | None

    def __init__(
        self,
        estimator: BaseEstimator,
        method: str | Score = "auto",
        *,
        alpha: float | dict[Hashable, float] = 0.1,
        coverage: str | Calibration = "marginal",
        cv: int | None = None,
        calibration_size: float = 0.3,
        classes: ClassesLike | None = None,
        train_counts: CountsLike | None = None,
        confidence: float | None = None,
        allow_empty: bool = True,
        random_state: RandomStateLike = 0,
        n_jobs: int | None = None,
    ) -> None:
        self.estimator = estimator
        self.method = method
        self.alpha = alpha
        self.coverage = coverage
        self.cv = cv
        self.calibration_size = calibration_size
        self.classes = classes
        self.train_counts = train_counts
        self.confidence = confidence
        self.allow_empty = allow_empty
        self.random_state = random_state
        self.n_jobs = n_jobs

    def fit(self, X: ArrayLike, y: LabelsLike) -> Self:
        """Train and calibrate.

        Parameters
        ----------
        X : array-like of shape (n, ...)
            Whatever `estimator` takes: an array, a sparse matrix, a table or a list of texts.
        y : array-like of shape (n,)
            Class names or integers.

        Returns
        -------
        self
            If `fit` raises an error, the previous fit is unchanged.
        """
        self._check_parameters()
        fitted = copy(self)
        targets = check_targets(y)
        X = indexable(
            X if hasattr(X, "__len__") or hasattr(X, "shape") else np.asarray(X), targets
        )[0]
        if len(targets) < (minimum := self.cv or 2):
            raise InputError(
                f"fit needs at least {minimum} rows, but got {len(targets)} sample(s)."
            )
        estimator, classes, known = self._resolve_classes(targets)
        labels, names = factorize_labels(targets, classes)
        assert names is not None
        fitted.classes_ = np.asarray(classes) if self.classes is None else names
        if len(names) < 2:
            raise InputError("y has 1 class, but prediction sets need at least 2.", parameter="y")
        row_keys = compute_row_keys(X, labels)
        identity = identify_hashes(row_keys, labels)
        if identity.observation_count < minimum:
            raise InputError(
                f"fit needs at least {minimum} distinct rows, but got {identity.observation_count}."
            )
        # Without `classes`, a new row is missed if its class is in no other row. So these count
        # as misses in marginal calibration.
        is_unique = (np.bincount(labels[identity.is_distinct])[labels] == 1) & (
            self.classes is None
        )
        is_unique &= ~np.isin(names, known)[labels]
        fitted.new_class_rate_ = float(is_unique[identity.is_distinct].mean())
        fitted.seed_ = resolve_seed(self.random_state)
        fitted.predictor_, fitted.folds_, fitted.reserves_ = None, [], np.zeros(0)
        rows = LabeledRows(X, targets, labels, row_keys, identity, is_unique)
        if self.cv is None:
            fitted._fit_split(estimator, rows)
        else:
            fitted._fit_folds(estimator, rows)
        if caveat := fitted.guarantee_.caveat:
            warnings.warn(caveat, CoverageWarning, stacklevel=2)
        self.__dict__.update(vars(fitted))
        return self

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Return the probabilities of the estimator, averaged over the folds.

        Parameters
        ----------
        X : array-like of shape (n, ...)
            Features, as in `fit`.

        Returns
        -------
        ndarray of shape (n, K)
            Columns are in the order of `classes_`.
        """
        check_is_fitted(self, "models_")
        total = sum(softmax(model.compute_logits(X), axis=1) for model in self.models_)
        return np.asarray(total) / len(self.models_)

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Return the most probable class of each row.

        Parameters
        ----------
        X : array-like of shape (n, ...)
            Features, as in `fit`.

        Returns
        -------
        ndarray of shape (n,)
        """
        indices = self.predict_proba(X).argmax(axis=1)
        return self.classes_[indices]

    def score(self, X: ArrayLike, y: LabelsLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the accuracy of `predict`.

        Parameters
        ----------
        X : array-like of shape (n, ...)
            Features, as in `fit`.
        y : array-like of shape (n,)
            Class names, or indices into them.
        sample_weight : array-like of shape (n,), optional

        Returns
        -------
        float
        """
        return compute_accuracy(self.predict_proba(X), y, self.classes_, sample_weight)

    def predict_set(self, X: ArrayLike, alpha: float | None = None) -> np.ndarray:
        """Return the prediction sets.

        Parameters
        ----------
        X : array-like of shape (n, ...)
            Features, as in `fit`.
        alpha : float, optional
            Another error rate, which needs no refit.

        Returns
        -------
        bool ndarray of shape (n, K)
            Columns are in the order of `classes_`.
        """
        check_is_fitted(self, "models_")
        if self.predictor_ is not None:
            return np.asarray(self.predictor_.predict(self.models_[0].compute_logits(X), alpha))
        p_values = self.predict_p(X)
        sets = p_values > check_rate("alpha", self.alpha if alpha is None else alpha)
        if not self.allow_empty:
            sets[np.arange(len(sets)), p_values.argmax(axis=1)] = True
        return sets

    def predict_labels(self, X: ArrayLike, alpha: float | None = None) -> list[list[Hashable]]:
        """Return each set as a list of classes, the most probable first.

        Parameters
        ----------
        X : array-like of shape (n, ...)
            Features, as in `fit`.
        alpha : float, optional
            Another error rate, which needs no refit.

        Returns
        -------
        list of n lists
        """
        sets, orders = self.predict_set(X, alpha), np.argsort(-self.predict_proba(X), axis=1)
        return [self.classes_[o[row[o]]].tolist() for row, o in zip(sets, orders, strict=True)]

    def predict_p(self, X: ArrayLike) -> np.ndarray:
        """Return the conformal p-values. A set holds the labels above alpha.

        Parameters
        ----------
        X : array-like of shape (n, ...)
            Features, as in `fit`.

        Returns
        -------
        ndarray of shape (n, K)
        """
        check_is_fitted(self, "models_")
        if self.predictor_ is not None:
            return np.asarray(self.predictor_.predict_p(self.models_[0].compute_logits(X)))
        return compute_p_values(self.folds_, self.reserves_, X, self.n_jobs)

    def conformity(self, X: ArrayLike) -> np.ndarray:
        """Return values that are higher for more plausible labels; with `cv`, the p-values.

        Parameters
        ----------
        X : array-like of shape (n, ...)
            Features, as in `fit`.

        Returns
        -------
        ndarray of shape (n, K)
        """
        check_is_fitted(self, "models_")
        if self.predictor_ is None:
            return self.predict_p(X)
        return np.asarray(self.predictor_.conformity(self.models_[0].compute_logits(X)))

    def evaluate(self, X: ArrayLike, y: LabelsLike) -> Report:
        """Measure the sets of labeled rows that `fit` has not seen.

        Parameters
        ----------
        X : array-like of shape (n, ...)
            Features, as in `fit`.
        y : array-like of shape (n,)

        Returns
        -------
        Report
        """
        sets = self.predict_set(X)
        alpha = self.alpha if self.predictor_ is None else self.predictor_.alpha_
        return evaluate(
            sets, y, alpha=alpha, train_counts=self.train_counts_, classes=self.classes_
        )

    @classmethod
    def load(cls, path: StrPath, trusted: Iterable[str] = ()) -> Self:
        """Read a file that `save` wrote, with the same scikit-learn version.

        Parameters
        ----------
        path : str or path-like
        trusted : iterable of str, default=()
            Types that skops does not load by default, such as decision trees and your own
            classes. The error names them.

        Returns
        -------
        SetClassifier
        """
        return super().load(path)._map_estimators(lambda packed: unpack_estimator(packed, trusted))

    @property
    def estimators_(self) -> list[BaseEstimator]:
        return [model.estimator for model in self.models_]

    @property
    def n_features_in_(self) -> int:
        return self.models_[0].estimator.n_features_in_

    @property
    def feature_names_in_(self) -> np.ndarray:
        return self.models_[0].estimator.feature_names_in_

    @property
    def guarantee_(self) -> Guarantee:
        check_is_fitted(self, "models_")
        if self.predictor_ is not None:
            guarantee = self.predictor_.guarantee_
            if self.new_class_rate_ <= np.min(self.predictor_.alpha_):
                return guarantee
            return extend_guarantee(
                guarantee,
                caveat=f"{format_percent(self.new_class_rate_)} of the rows are the only one of "
                "their class, so about as many new rows have a class that no set can hold, and "
                "marginal coverage is out of reach. Raise alpha, or pass classes= to list all.",
            )
        alpha, row_count = (
            check_rate("alpha", self.alpha),
            sum(len(f.tables[0].scores) for f in self.folds_),
        )
        is_macro = isinstance(make_calibration(self.coverage), Macro)
        level = 1 - bound_miss_rate(alpha, row_count, len(self.folds_))
        statement = (
            f"Cross-conformal sets from {row_count:,} rows in {len(self.folds_)} folds aim at "
            f"{'macro and ' * is_macro}marginal coverage of {format_percent(1 - alpha)}. What is "
            f"proved is marginal coverage of at least {format_percent(level)}"
            f"{', and nothing for macro coverage' * is_macro}. cv=None proves the full level."
        )
        caveat = None
        if self.reserves_.max() > alpha:
            caveat = (
                f"Every set holds all classes: the rows support no alpha below "
                f"{self.reserves_.max():.3g}. Add rows, raise alpha, or pass classes=."
            )
        return Guarantee(statement, "marginal", level, caveat)

    @property
    def _is_frozen(self) -> bool:
        return isinstance(self.estimator, FrozenEstimator)

    def _check_parameters(self) -> None:
        problem = None
        if not any(hasattr(self.estimator, m) for m in ("predict_proba", "decision_function")):
            problem = "estimator must be a classifier with predict_proba or decision_function"
        elif get_tags(self.estimator).input_tags.pairwise and not self._is_frozen:
            problem = "A precomputed kernel cannot be split. Fit first, and pass a FrozenEstimator"
        elif self.train_counts is not None and not self._is_frozen:
            problem = "train_counts describes a FrozenEstimator. Leave it out"
        elif self.cv is not None:
            check_count("cv", self.cv, minimum=2)
            check_rate("alpha", self.alpha)
            calibration = make_calibration(self.coverage)
            is_plain = getattr(calibration, "unseen", "ignore") == "ignore"
            if self._is_frozen or self.confidence is not None:
                problem = "cv cannot be combined with a FrozenEstimator or confidence. Pass cv=None"
            elif type(calibration) not in (Marginal, Macro) or not is_plain:
                problem = (
                    "cv supports coverage='marginal' and 'macro'. Pass one of them, or cv=None"
                )
        if problem:
            raise ParameterError(f"{problem}.")

    def _resolve_classes(self, y: np.ndarray) -> tuple[BaseEstimator, ClassesLike, np.ndarray]:
        """Return the estimator to train, all classes, and those that the estimator declares."""
        estimator, head, declared = self.estimator, get_final_step(self.estimator), None
        if self._is_frozen:
            check_is_fitted(estimator)
            declared = estimator.classes_
        elif isinstance(head, EmbeddingClassifier):
            declared = head.classes
            if declared is None and head.class_embeddings is not None:
                # The training rows may lack a class, which would misalign its embeddings.
                declared = self.classes
                if declared is None:
                    declared = head._resolve_classes(y, to_numpy(head.class_embeddings))
                estimator = clone(estimator)
                get_final_step(estimator).set_params(classes=declared)
        known = y[:0] if declared is None else as_class_array(declared)
        if self.classes is not None:
            return estimator, self.classes, known
        if (known.dtype.kind in "OU") != (y.dtype.kind in "OU"):
            if y.dtype.kind in "iu":  # indices into the estimator's class names
                return estimator, known, known
            raise InputError(
                f"y has labels such as {y[0]!r}, but the estimator's classes are {known[:3]}.... "
                "Pass classes= with their names, in the estimator's order.",
                parameter="classes",
            )
        return estimator, np.unique(np.concatenate([y, known])), known

    def _fit_split(self, estimator: BaseEstimator, rows: LabeledRows) -> None:
        X, y, labels, row_keys, identity, is_unique = rows
        classes, held, counts = self.classes_, np.arange(len(labels)), None
        repeats = held[:0]
        if not self._is_frozen:
            count = identity.observation_count
            fraction = check_rate("calibration_size", self.calibration_size)
            held_count = np.clip(round(fraction * count), 1, count - 1)
            parts = split_rows(identity, [count - held_count, held_count], self.seed_)
            train, held = (identity.order[parts[identity.order] == part] for part in (0, 1))
            estimator = fit_estimator(estimator, X, y, train)
            counts = np.bincount(labels[train], minlength=len(classes))
            repeats = _sample_frequent_repeats(identity, train, fraction)
        elif self.train_counts is not None:
            counts = align_counts(self.train_counts, len(classes), classes)
        else:
            counts = getattr(estimator, "train_counts_", None)
            counts = counts if np.array_equal(estimator.classes_, classes) else None
        if counts is None:
            is_seen = np.isin(classes, estimator.classes_)
            model = ClassifierModel.wrap(estimator, classes, is_seen / _UNSEEN_PRIOR_FRACTION)
        else:
            model = ClassifierModel.wrap(estimator, classes, counts)
        if len(repeats):
            # New rows will repeat these training errors, which the calibration rows would lack.
            predicted = model.compute_logits(select_rows(X, repeats)).argmax(axis=1)
            held = np.concatenate([held, repeats[predicted != labels[repeats]]])
        logits = model.compute_logits(select_rows(X, held))
        calibration = make_calibration(self.coverage)
        missed_columns = labels[held][is_unique[held]]
        if type(calibration) is Macro and len(missed_columns):
            calibration = OpenSetMacro(np.unique(missed_columns), **calibration.get_params())
        elif calibration.class_importances(classes) is None and isinstance(self.alpha, Real):
            logits[is_unique[held], missed_columns] = -np.inf
        predictor = SetPredictor(
            self.method,
            alpha=self.alpha,
            coverage=calibration,
            confidence=self.confidence,
            train_counts=counts,
            logit_prior=None if counts is None else model.prior,
            classes=classes,
            allow_empty=self.allow_empty,
            input_type="logits",
            check_columns=False,
            random_state=self.seed_,
            n_jobs=self.n_jobs,
        )
        # Different inputs with equal logits are independent rows, not copies.
        matrix = LogitMatrix(logits, are_probabilities=False, row_keys=row_keys[held])
        with warnings.catch_warnings(action="ignore", category=CoverageWarning):  # `fit` warns
            self.predictor_ = predictor.fit(matrix, classes[labels[held]])
        self.models_, self.train_counts_ = [model], counts

    def _fit_folds(self, estimator: BaseEstimator, rows: LabeledRows) -> None:
        assert self.cv is not None
        X, y, labels, _, identity, is_unique = rows
        calibration = make_calibration(self.coverage)
        importances = calibration.class_importances(self.classes_)
        counts = np.bincount(labels[identity.is_distinct], minlength=len(self.classes_))
        # The marginal target is kept even for Macro(marginal=False), since the proof is for it.
        row_weights = [~is_unique / (counts.sum() + 1)]
        reserves = [(1 + is_unique[identity.is_distinct].sum()) / (counts.sum() + 1)]
        if identity.is_ambiguous.any():  # a second target, for repeats that are independent draws
            sizes = np.bincount(identity.ids, identity.is_distinct | identity.is_ambiguous)
            row_weights.append(sizes[identity.ids] / (sizes.sum() + 1))
            reserves.append(1 / (sizes.sum() + 1))
        if importances is not None:
            row_weights.append(
                (importances / counts.clip(1))[labels] / importances[counts > 0].sum()
            )
            reserves.append(row_weights[-1].max())
        context = FitContext(
            self.classes_,
            check_rate("alpha", self.alpha),
            importances=importances,
            allow_empty=self.allow_empty,
            seed=self.seed_,
            is_joint=importances is not None,
        )
        fitter = FoldFitter(
            estimator, X, y, labels, identity, self.method, context, np.array(row_weights)
        )
        parts = split_rows(identity, [1] * self.cv, self.seed_)
        folds: list[Fold] = Parallel(self.n_jobs)(
            delayed(fitter.fit_fold)(parts == part) for part in range(self.cv)
        )
        self.folds_, self.models_ = folds, [fold.model for fold in folds]
        self.reserves_ = np.array(reserves)
        self.train_counts_ = np.bincount(labels, minlength=len(self.classes_))

    def _map_estimators(self, convert: Callable[[BaseEstimator], BaseEstimator]) -> Self:
        """Return a copy in which each scikit-learn estimator is converted."""
        result = copy(self)
        result.estimator = convert(self.estimator)
        result.models_ = [replace(m, estimator=convert(m.estimator)) for m in self.models_]
        result.folds_ = [
            replace(f, model=m) for f, m in zip(self.folds_, result.models_, strict=False)
        ]
        return result

    def _prepare_save(self) -> Self:
        stored = self._map_estimators(pack_estimator)
        stored.folds_ = [replace(fold, model=None) for fold in self.folds_]  # type: ignore[arg-type]
        stored.random_state = self.seed_
        stored.classes = None if self.classes is None else self.classes_
        if self.predictor_ is not None:
            stored.predictor_ = self.predictor_._prepare_save()
        return stored

    def _finish_load(self) -> None:
        if self.predictor_ is not None:
            self.predictor_._finish_load()

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags = get_tags(self.estimator).input_tags
        return tags


def _sample_frequent_repeats(
    identity: RowIdentity, rows: np.ndarray, fraction: float
) -> np.ndarray:
    """Return `fraction` of the repeats among `rows` of each frequent input."""
    repeats = rows[identity.is_ambiguous[rows]]
    ids = identity.ids[repeats]
    counts = np.bincount(ids)[ids]
    is_frequent = counts >= max(_MIN_REPEAT_COUNT, _MIN_REPEAT_FRACTION * len(identity.ids))
    return repeats[is_frequent & (rank_by_key(ids, repeats) < fraction * counts)]
