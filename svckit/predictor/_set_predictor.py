"""`SetPredictor`: from a model's logits to calibrated prediction sets."""

__lazy_modules__ = ["pandas", "scipy.sparse"]

import math
import warnings
from collections.abc import Callable, Hashable
from copy import copy
from dataclasses import replace
from numbers import Integral
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.sparse import csr_array
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags

from svckit._blocks.context import FitContext
from svckit._blocks.dataset import RowDataset
from svckit._blocks.rows import Rows
from svckit._fitting.plan import AdjustLike, FitPlan, make_adjusters, make_plan
from svckit._fitting.presets import as_score
from svckit._inputs import InputSchema, ModelOutputs
from svckit._storage import Field, SavableEstimator, Serializable, storable
from svckit._utils.arrays import get_namespace, is_tensor, to_numpy
from svckit._utils.threads import count_threads
from svckit._utils.typing import Array
from svckit.calibration import ACI, Calibration, Guarantee, ScoredRows, make_calibration
from svckit.evaluation import Report
from svckit.predictor._alpha import DEFAULT_ALPHA, Alpha, AlphaLike, is_per_class, parse_alpha
from svckit.predictor._cutoffs import find_probability_cutoffs
from svckit.predictor._guarantee import extend_guarantee
from svckit.predictor._outputs import (
    build_explanation,
    build_sparse_sets,
    evaluate_sets,
    list_labels,
)
from svckit.predictor._selector import SetSelector, check_row_extras, make_random_key
from svckit.predictor._unknown import UnknownClassDetector, separate_rows
from svckit.scores import Score
from svckit.validation import (
    INPUT_TYPES,
    ClassesLike,
    CountsLike,
    CoverageWarning,
    InputError,
    LabelsLike,
    ParameterError,
    RandomStateLike,
    check_count,
    check_positive,
    make_unknown_name_error,
    resolve_seed,
)


@storable(
    "estimator.set_predictor",
    *("schema_", "score_", "calibration_", "adjusters_", "alpha_", "seed_", "randomized_"),
    *("n_calibration_rows_", "n_tuning_rows_"),
    Field("confidence", v1_value=None),
    Field("unknown_label", v1_value=None),
    Field("check_columns", v1_value=True),
    Field("unknown_detector_", v1_value=None),
    Field("n_duplicate_rows_", v1_value=0),
    Field("n_excluded_rows_", v1_value=None),
)
class SetPredictor(SavableEstimator):
    """Calibrate prediction sets on a classifier's saved outputs.

    Parameters
    ----------
    method : str, Score, callable or TorchCP score, default="auto"
        The nonconformity score. A name (see `svckit.method_names`) tunes its free parameters on
        rows that are then excluded from calibration; an object from `svckit.scores` or
        `svckit.rules` is used as given. "auto" minimizes the set size at the chosen coverage.
    alpha : float or mapping, optional
        The error rate; 0.1 unless `size` is given. A mapping from every class, by name or column
        index, to its own error rate selects class-wise coverage.
    size : float, optional
        A mean set size to target instead. It needs no labels and guarantees no coverage.
    coverage : str or Calibration, default="marginal"
        The guarantee: "marginal" (the mean over rows), "macro" (also the mean over classes),
        "class_wise" (every class), or another name or object from `svckit.calibration`.
    confidence : float, optional
        The probability, over the calibration rows, that this fit reaches the level. By default
        the level holds on average over calibration sets.
    adjust : str, Adjuster or list of them, optional
        Corrections from `svckit.adjust`, applied to the logits first. Those that learn are fitted
        on rows excluded from calibration.
    train_counts : array-like of shape (K,) or mapping, optional
        The training rows of each class. By default those of a `LogitsData` input.
    logit_prior : array-like of shape (K,) or mapping, optional
        The class prior that the logits reflect, if it is not `train_counts`: uniform after
        balanced training, for example. By default that of a `LogitsData` input.
    classes : array-like of shape (K,) or mapping, optional
        The class names in column order, or ``id2label``. By default the names in a table or
        `LogitsData`, or else the column indices. Named columns are matched by name. It may name
        classes that the model has no column for.
    unknown_label : str or int, optional
        An extra, last label that stands for every class without a column. `fit` then needs rows
        of such classes, and the label is in their sets at the rate 1 - alpha.
    randomized : bool, default=True
        Randomise the last label of rank-based scores, which makes the coverage exact. The random
        number is a function of the row, so a row always gets the same set.
    allow_empty : bool, default=True
        If False, an empty set gets the label with the lowest score, which only adds coverage.
    input_type : {"auto", "logits", "probabilities", "percentages", "one_vs_rest"}, default="auto"
        The scale of `X`. "auto" detects it in `fit`, and later input must be on the same scale.
        Log-probabilities are logits.
    check_columns : bool, default=True
        Raise an error in `fit` if the labels match a shift or permutation of the columns far
        better than their own columns, or if `X` looks like a model's inputs.
    random_state : int, Generator, RandomState or None, default=0
        Seeds the tuning split and the randomization. No global state is read or changed.
    n_jobs : int, optional
        The number of threads. None uses up to eight cores, and -1 all.

    Attributes
    ----------
    classes_ : ndarray of shape (K,)
        The label of each output column; K + 1 of them with `unknown_label`.
    guarantee_ : Guarantee
        The guarantee as text, with its terms as attributes.
    threshold_ : float, ndarray of shape (K,) or None
        The largest score in a set, for all classes or for each. None if it depends on the row's
        group or weight, or if ranks are capped too.
    probability_cutoffs_ : dict or None
        For two classes, the lowest model probability at which each class is in the set. None if
        the sets are not a monotone function of that probability.
    score_ : Score
    calibration_ : Calibration
    adjusters_ : list of Adjuster
        The fitted parts, with the parameters that tuning chose.
    alpha_ : float or ndarray of shape (K,)
        The error rate, or that of each class.
    input_type_ : str
        The scale of the input.
    train_counts_ : ndarray of shape (K,) or None
        The training rows of each class.
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The number of columns read, and their names if they had any.
    n_calibration_rows_, n_tuning_rows_, n_duplicate_rows_ : int
        How the rows of known classes given to `fit` were used.

    References
    ----------
    V. Vovk, A. Gammerman and G. Shafer, "Algorithmic Learning in a Random World", Springer, 2005.

    Examples
    --------
    >>> from svckit.datasets import load_long_tailed_digits
    >>> data = load_long_tailed_digits()
    >>> predictor = SetPredictor(coverage="macro", classes=data.class_names)
    >>> sets = predictor.fit(data.logits[:400], data.labels[:400]).predict(data.logits[400:])
    >>> sets.dtype, sets.shape[1]
    (dtype('bool'), 10)
    """

    def __init__(
        self,
        method: str | Score | Callable[..., Array] = "auto",
        *,
        alpha: AlphaLike | None = None,
        size: float | None = None,
        coverage: str | Calibration = "marginal",
        confidence: float | None = None,
        adjust: AdjustLike = None,
        train_counts: CountsLike | None = None,
        logit_prior: CountsLike | None = None,
        classes: ClassesLike | None = None,
        unknown_label: Hashable = None,
        randomized: bool = True,
        allow_empty: bool = True,
        input_type: str = "auto",
        check_columns: bool = True,
        random_state: RandomStateLike = 0,
        n_jobs: int | None = None,
    ) -> None:
        self.method = method
        self.alpha = alpha
        self.size = size
        self.coverage = coverage
        self.confidence = confidence
        self.adjust = adjust
        self.train_counts = train_counts
        self.logit_prior = logit_prior
        self.classes = classes
        self.unknown_label = unknown_label
        self.randomized = randomized
        self.allow_empty = allow_empty
        self.input_type = input_type
        self.check_columns = check_columns
        self.random_state = random_state
        self.n_jobs = n_jobs

    def fit(
        self,
        X: ModelOutputs,
        y: LabelsLike | None = None,
        *,
        groups: ArrayLike | None = None,
        weights: ArrayLike | None = None,
    ) -> Self:
        """Calibrate on rows that the model was neither trained nor selected on.

        Parameters
        ----------
        X : array-like of shape (n, K), table, LogitsData or iterable of batches
            Logits, log-probabilities or probabilities; -inf masks a class. A binary model may give
            one column, that of class 1. Batches may be (logits, labels) pairs.
        y : array-like of shape (n,), optional
            Column indices, class names or one-hot rows. By default the labels within `X`. Not
            needed with `size`.
        groups, weights : array-like of shape (n,), optional
            Each row's group for "mondrian", or its density ratio for "covariate_weighted".

        Returns
        -------
        self
            If `fit` raises an error, the previous fit is unchanged.
        """
        plan, schema, dataset, alpha = self._prepare_fit(X, y, groups, weights)
        known, unknown, excluded_count = separate_rows(dataset, schema, plan)
        result = plan.fit(known)
        detector = None
        if unknown is not None:
            known.adjusters = unknown.adjusters = result.adjusters
            detector = UnknownClassDetector.fit(known, unknown, plan.context, self.confidence)

        self.schema_, self.alpha_, self.seed_ = schema, alpha, plan.context.seed
        self.score_, self.adjusters_ = result.score, result.adjusters
        self.calibration_, self.unknown_detector_ = result.calibration, detector
        self.randomized_ = dataset.random_key is not None
        self.n_calibration_rows_ = result.calibration_row_count
        self.n_tuning_rows_ = result.tuning_row_count
        self.n_duplicate_rows_ = result.duplicate_row_count
        self.n_excluded_rows_ = excluded_count
        self._finish_load()
        self._warn_of_caveat(self._fitted_selector.guarantee, stacklevel=3)
        return self

    def predict(
        self,
        X: ModelOutputs,
        alpha: AlphaLike | None = None,
        *,
        groups: ArrayLike | None = None,
        weights: ArrayLike | None = None,
    ) -> Array:
        """Return the prediction sets.

        Parameters
        ----------
        X : array-like of shape (n, K) or (K,), table, LogitsData or iterable of batches
            Outputs of the same model, on the same scale as in `fit`.
        alpha : float or mapping, optional
            Another error rate. It needs no refit, and the sets are nested in `alpha`.
        groups, weights : array-like of shape (n,), optional
            As in `fit`.

        Returns
        -------
        bool array of shape (n, K)
            One column for each of `classes_`. A tensor on the same device for a tensor, and a lazy
            Dask array for a Dask array.
        """
        selector = self._get_selector(alpha)
        if groups is None and weights is None:
            if type(X) is np.ndarray and (sets := selector.predict_single_row(X)) is not None:
                return sets
            is_cpu_row = is_tensor(X) and X.is_cpu and X.numel() == selector.schema.width  # type: ignore[union-attr]
            if is_cpu_row and (sets := selector.predict_single_row(to_numpy(X))) is not None:
                return _match_container(sets, X)
        return _match_container(selector.predict(selector.read(X, None, groups, weights)), X)

    def predict_labels(
        self,
        X: ModelOutputs,
        alpha: AlphaLike | None = None,
        *,
        groups: ArrayLike | None = None,
        weights: ArrayLike | None = None,
    ) -> list[list]:
        """Return each set as a list of class names, in descending order of probability.

        Parameters
        ----------
        X, alpha, groups, weights
            As in `predict`.

        Returns
        -------
        list of n lists
            The probability is the model's, after `adjust`. `unknown_label` comes last.
        """
        selector = self._get_selector(alpha)
        return list_labels(selector, selector.read(X, None, groups, weights))

    def predict_sparse(
        self,
        X: ModelOutputs,
        alpha: AlphaLike | None = None,
        *,
        ranked: bool = False,
        groups: ArrayLike | None = None,
        weights: ArrayLike | None = None,
    ) -> csr_array:
        """Return the sets as a sparse array, without allocating the dense one.

        Parameters
        ----------
        X, alpha, groups, weights
            As in `predict`.
        ranked : bool, default=False
            Store each row's ``indices`` in the order of `predict_labels` instead of ascending.

        Returns
        -------
        scipy.sparse.csr_array of shape (n, K)
        """
        selector = self._get_selector(alpha)
        return build_sparse_sets(selector, selector.read(X, None, groups, weights), ranked)

    def predict_p(
        self,
        X: ModelOutputs,
        *,
        smoothed: bool = False,
        groups: ArrayLike | None = None,
        weights: ArrayLike | None = None,
    ) -> Array:
        """Return the conformal p-values. A set holds the labels whose p-value exceeds alpha.

        Parameters
        ----------
        X, groups, weights
            As in `predict`.
        smoothed : bool, default=False
            Break ties at random, which makes the true label's p-value uniform.

        Returns
        -------
        float64 array of shape (n, K)
        """
        selector = self.selector_
        dataset = selector.read(X, None, groups, weights)
        key = make_random_key(self.seed_)

        def compute_block(rows: Rows) -> Array:
            if not smoothed:
                return selector.compute_p_values(rows)
            # The low digits of the row's random number are independent of the high ones.
            uniforms = (rows if self.randomized_ else Rows(rows.logits, rows.top, None, key)).u
            return selector.compute_p_values(rows, to_numpy(uniforms) * 1021 % 1)

        return _match_container(
            dataset.compute_matrix(compute_block, len(self.classes_), "float64"), X
        )

    def conformity(self, X: ModelOutputs) -> Array:
        """Return the negated nonconformity scores, so that a higher value is more plausible.

        Parameters
        ----------
        X
            As in `predict`.

        Returns
        -------
        float array of shape (n, K)
            Unless `threshold_` is None, the sets are ``conformity >= -threshold_``.
        """
        selector, width = self.selector_, len(self.classes_)
        values = selector.read(X).compute_matrix(
            lambda rows: -selector.compute_scores(rows), width, None
        )
        return _match_container(values, X)

    def explain(
        self,
        X: ModelOutputs,
        alpha: AlphaLike | None = None,
        *,
        max_excluded: int | None = None,
        groups: ArrayLike | None = None,
        weights: ArrayLike | None = None,
    ) -> pd.DataFrame:
        """Tabulate each row's labels with their probability, p-value and set membership.

        Parameters
        ----------
        X, alpha, groups, weights
            As in `predict`.
        max_excluded : int, optional
            List only this many labels outside each set, the most probable ones. By default all
            are listed, which gives n * K lines.

        Returns
        -------
        DataFrame
            The columns are ``row`` (the position in `X`), ``label``, ``probability`` (the model's,
            after `adjust`), ``p_value`` and ``in_set``. Each row's labels are in descending order
            of probability. A value that is not defined, such as the p-value of a coverage that
            has none, is NaN.

        Examples
        --------
        >>> logits = np.linspace(-4, 4, 99)
        >>> predictor = SetPredictor("lac", classes=["no", "yes"]).fit(logits, logits > 0)
        >>> predictor.explain([2.0]).round(2)
           row label  probability  p_value  in_set
        0    0   yes         0.88     0.50    True
        1    0    no         0.12     0.01   False
        """
        limit = None if max_excluded is None else check_count("max_excluded", max_excluded, 0)
        selector = self._get_selector(alpha)
        return build_explanation(selector, selector.read(X, None, groups, weights), limit)

    def evaluate(
        self,
        X: ModelOutputs,
        y: LabelsLike | None = None,
        alpha: AlphaLike | None = None,
        *,
        groups: ArrayLike | None = None,
        weights: ArrayLike | None = None,
    ) -> Report:
        """Measure the sets of labeled rows that `fit` has not seen, without storing the sets.

        Parameters
        ----------
        X, alpha, groups, weights
            As in `predict`.
        y : array-like of shape (n,), optional
            As in `fit`.

        Returns
        -------
        Report
        """
        selector = self._get_selector(alpha)
        dataset = selector.read(X, y, groups, weights, read_labels=True)
        if dataset.labels is None or not len(dataset):
            raise InputError("evaluate needs at least one row, and its true label.", parameter="y")
        return evaluate_sets(selector, dataset)

    def update(self, X: ModelOutputs, y: LabelsLike | None = None) -> Array:
        """With ``coverage="aci"``, predict each row in turn and then learn from its label.

        Parameters
        ----------
        X, y
            As in `evaluate`.

        Returns
        -------
        bool array of shape (n, K)
            The sets, each computed before its own label was read.
        """
        selector = self.selector_
        dataset = selector.read(X, y, read_labels=True)
        if not isinstance(self.calibration_, ACI) or dataset.labels is None:
            raise InputError("update needs labels, and a predictor fitted with coverage='aci'.")
        scores = ScoredRows(dataset, self.score_).scores
        thresholds = self.calibration_.follow(scores, float(self.alpha_))
        self._finish_load()

        def select(rows: Rows) -> Array:
            assert rows.weights is not None
            return selector.fill_empty_sets(rows, selector.score.sets(rows, rows.weights[:, None]))

        # The weights field carries each row's threshold to its block.
        sets = replace(dataset, weights=thresholds).compute_matrix(
            select, len(self.classes_), "bool"
        )
        return _match_container(sets, X)

    @property
    def selector_(self) -> SetSelector:
        """The fitted map from blocks of rows to sets, which `svckit.compare` evaluates directly."""
        try:
            selector = self._fitted_selector
        except AttributeError:
            message = "This SetPredictor is not fitted yet. Call fit(logits, y) first."
            raise NotFittedError(message) from None
        if selector.allow_empty == self.allow_empty and selector.n_jobs == self.n_jobs:
            return selector
        return replace(selector, allow_empty=self.allow_empty, n_jobs=self.n_jobs)

    @property
    def classes_(self) -> np.ndarray:
        return self.selector_.schema.output_classes

    @property
    def guarantee_(self) -> Guarantee:
        guarantee = self.selector_.guarantee
        if guarantee.class_levels is None or (cutoffs := self.probability_cutoffs_) is None:
            return guarantee
        rules = (f"{name} if P({name}) >= {cutoff:.6g}" for name, cutoff in cutoffs.items())
        return extend_guarantee(guarantee, f"A set holds {', and '.join(rules)}.")

    @property
    def threshold_(self) -> float | np.ndarray | None:
        return self.selector_.threshold

    @property
    def probability_cutoffs_(self) -> dict[Any, float] | None:
        cutoffs = find_probability_cutoffs(self.selector_)
        if cutoffs is None:
            return None
        return dict(zip(self.classes_.tolist(), cutoffs.tolist(), strict=True))

    @property
    def input_type_(self) -> str:
        return self.selector_.schema.input_type

    @property
    def train_counts_(self) -> np.ndarray | None:
        return self.selector_.schema.train_counts

    @property
    def n_features_in_(self) -> int:
        return self.selector_.schema.width

    @property
    def feature_names_in_(self) -> np.ndarray:
        if (columns := self.selector_.schema.columns) is None:
            raise AttributeError("The columns seen in fit had no names.")
        return np.array(columns, dtype=object)

    def _prepare_fit(
        self,
        X: ModelOutputs,
        y: LabelsLike | None,
        groups: ArrayLike | None,
        weights: ArrayLike | None,
    ) -> tuple[FitPlan, InputSchema, RowDataset, Alpha]:
        """Check the parameters and the input."""
        if self.alpha is not None and self.size is not None:
            message = "Give alpha (an error rate) or size (a mean set size), not both."
            raise ParameterError(message, parameter="size")
        if self.input_type not in INPUT_TYPES:
            raise make_unknown_name_error("input_type", self.input_type, INPUT_TYPES)
        size = None if self.size is None else check_positive("size", self.size)
        if self.n_jobs is not None:
            count_threads(self.n_jobs)
        score, adjusters = as_score(self.method), make_adjusters(self.adjust)
        calibration = make_calibration(self.coverage, self.confidence, is_per_class(self.alpha))
        seed = resolve_seed(self.random_state)

        def count_classes(column_count: int) -> int:
            class_count = column_count // math.prod(adjuster.n_models for adjuster in adjusters)
            return score.count_classes(class_count) if score else class_count

        schema, dataset = InputSchema.infer(
            X,
            y,
            classes=self.classes,
            input_type="raw" if score and score.takes_raw_input else self.input_type,
            train_counts=self.train_counts,
            logit_prior=self.logit_prior,
            unknown_label=self.unknown_label,
            check_columns=self.check_columns,
            count_classes=count_classes,
        )
        if size is not None and size > len(schema.classes):
            message = f"size={size:g} is more than the {len(schema.classes)} classes. Lower it."
            raise ParameterError(message, parameter="size")
        alpha = DEFAULT_ALPHA if self.alpha is None else parse_alpha(self.alpha, schema)
        context = FitContext(
            schema.classes,
            alpha if isinstance(alpha, float) else float(alpha.min()),
            size,
            prior=schema.prior,
            train_counts=schema.train_counts,
            allow_empty=bool(self.allow_empty),
            seed=seed,
        )
        plan = make_plan(context, score or str(self.method), adjusters, calibration)
        if schema.are_probabilities and plan.method.default.needs_logits:
            raise InputError(
                f"{type(plan.method.default).__name__} needs raw logits, and got probabilities. "
                "Pass logits, or choose another method."
            )
        is_randomized = self.randomized and getattr(self.method, "randomized", True)
        dataset = RowDataset(
            dataset.outputs,
            dataset.labels,
            *check_row_extras(calibration, len(dataset), groups, weights),
            random_key=make_random_key(seed) if is_randomized else None,
            n_jobs=self.n_jobs,
        )
        return plan, schema, dataset, alpha

    def _get_selector(self, alpha: AlphaLike | None) -> SetSelector:
        fitted = self.selector_
        if alpha is None:
            return fitted
        selector = fitted.with_alpha(parse_alpha(alpha, fitted.schema))
        if selector.guarantee.caveat != fitted.guarantee.caveat:
            self._warn_of_caveat(selector.guarantee, stacklevel=4)
        return selector

    def _warn_of_caveat(self, guarantee: Guarantee, stacklevel: int) -> None:
        if message := guarantee.caveat:
            if self.n_tuning_rows_ and guarantee.required_row_count:
                message += f" Another {self.n_tuning_rows_} rows were held out for tuning."
            warnings.warn(message, CoverageWarning, stacklevel=stacklevel)

    def _finish_load(self) -> None:
        self._fitted_selector = SetSelector(
            self.schema_,
            self.adjusters_,
            self.score_,
            self.calibration_,
            self.alpha_,
            self.allow_empty,
            make_random_key(self.seed_) if self.randomized_ else None,
            self.n_jobs,
            self.unknown_detector_,
            excludes_missing_classes=self.n_excluded_rows_ is not None,
        )

    def _prepare_save(self) -> Self:
        stored = copy(self)
        if not isinstance(self.random_state, Integral | None):
            stored.random_state = self.seed_
        if self.classes is not None:
            stored.classes = self.schema_.classes  # a Series would be loaded as a dict
        if not isinstance(self.method, str | Serializable):
            stored.method, stored.randomized = self.score_, self.randomized_
        return stored

    @classmethod
    def _migrate_v1(cls, fields: dict[str, Any]) -> dict[str, Any]:
        columns = fields.pop("columns_")
        input_type = fields.pop("input_type_")
        fields["schema_"] = InputSchema(
            fields.pop("classes_"),
            fields.pop("n_features_in_"),
            fields.pop("saw_probabilities_"),
            columns=None if columns is None else tuple(map(str, np.asarray(columns).tolist())),
            requested_type="raw" if fields["score_"].takes_raw_input else input_type,
            train_counts=fields.pop("train_counts_"),
        )
        return fields

    def __sklearn_is_fitted__(self) -> bool:
        return "_fitted_selector" in vars(self)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = self.size is None
        return tags


def _match_container(result: Array, X: object) -> Array:
    """Return a tensor if `X` is one. CPU tensors are processed as NumPy arrays."""
    if isinstance(X, np.ndarray) or not is_tensor(X):
        return result
    return get_namespace(X).asarray(result)  # type: ignore[arg-type]
