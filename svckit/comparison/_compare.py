"""`compare`: read the inputs, and run each method on each split."""

__lazy_modules__ = ["tqdm"]

import math
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from sklearn.base import clone
from tqdm import tqdm

from svckit._blocks.dataset import RowDataset
from svckit._fitting.presets import method_names
from svckit._inputs import InputSchema
from svckit.calibration import coverage_names
from svckit.comparison._data import ModelData, generate_splits, read_model_data
from svckit.comparison._table import Comparison
from svckit.comparison._trials import CURVE_LEVELS, Trial, run_trials
from svckit.files import LogitsData, is_table
from svckit.predictor import SetPredictor
from svckit.scores import Score
from svckit.validation import (
    ClassesLike,
    CountsLike,
    CoverageWarning,
    LabelsLike,
    LogitsLike,
    ParameterError,
    RandomStateLike,
    check_count,
    check_rate,
    make_unknown_name_error,
    resolve_seed,
    to_numpy,
)

DEFAULT_METHODS = (
    *("lac", "aps", "raps", "saps", "top_k", "pas", "auto"),
    *("lac/interp_q", "lac/clustered", "lac/class_wise", "pas/macro", "auto/macro"),
)
# The default number of splits is the smallest that tests this many rows in total.
_TOTAL_TEST_ROWS = 25_000
_MAX_DEFAULT_SPLITS = 5

type MethodLike = str | Score | SetPredictor | Callable
#: The outputs of one model, or those of several by name.
type ModelsLike = LogitsLike | LogitsData | Mapping[Hashable, LogitsLike | LogitsData]


def compare(
    cal_logits: ModelsLike,
    y_cal: LabelsLike | LogitsData | None = None,
    test_logits: ModelsLike | None = None,
    y_test: LabelsLike | None = None,
    *,
    methods: MethodLike | Sequence[MethodLike] | Mapping[str, MethodLike] | None = None,
    alpha: float = 0.1,
    n_splits: int | None = None,
    train_counts: CountsLike | None = None,
    logit_prior: CountsLike | Mapping[Hashable, CountsLike | None] | None = None,
    classes: ClassesLike | None = None,
    unknown_label: Hashable = None,
    input_type: str = "auto",
    check_columns: bool = True,
    random_state: RandomStateLike = 0,
    progress: bool = False,
) -> Comparison:
    """Calibrate and test several methods on the same splits.

    A split keeps duplicated rows together, and does not depend on the order of the rows.

    Parameters
    ----------
    cal_logits : array-like of shape (n, K), table or LogitsData, or a dict of them
        Model outputs, as for `SetPredictor.fit`. A dict compares models by name, on the same rows.
    y_cal : array-like of shape (n,), optional
        The true labels. By default, those within `cal_logits`. A `LogitsData` in this position is
        read as `test_logits`.
    test_logits, y_test : optional
        The test rows. Without them, each split tests on a random half of the rows above.
    methods : list or dict, optional
        Names such as "raps", "macro" or "pas/macro" (method, then coverage), score objects, or
        unfitted `SetPredictor` objects. The keys of a dict name the rows of the table. The default
        is ``svckit.comparison.DEFAULT_METHODS``.
    alpha : float, default=0.1
        The error rate of the methods that do not set their own target.
    n_splits : int, optional
        By default, enough to test 25,000 rows in total and at most 5; or 1 if test rows are given.
        Further splits then exchange rows of the same class between the two parts.
    train_counts, logit_prior, classes, unknown_label, input_type, check_columns : optional
        As for `SetPredictor`. With several models, `logit_prior` may be a dict by model name.
    random_state : int, Generator, RandomState or None, default=0
        Seeds the splits and the predictors.
    progress : bool, default=False
        Show a progress bar.

    Returns
    -------
    Comparison

    Examples
    --------
    >>> from svckit.datasets import load_long_tailed_digits
    >>> comparison = compare(load_long_tailed_digits(), methods=["lac", "macro"])
    >>> comparison.table["guarantee"].tolist()
    ['marginal', 'macro']
    """
    alpha, seed = check_rate("alpha", alpha), resolve_seed(random_state)
    if n_splits is not None:
        n_splits = check_count("n_splits", n_splits)
    templates = make_predictors(DEFAULT_METHODS if methods is None else methods)
    models, tests = _index_by_model(cal_logits, y_cal), _index_by_model(test_logits, y_test)
    if test_logits is not None and tests.keys() != models.keys():
        raise ParameterError("cal_logits and test_logits must name the same models.")
    priors: Mapping[Any, Any] = dict.fromkeys(models, logit_prior)
    if isinstance(logit_prior, Mapping) and logit_prior.keys() == models.keys():
        priors = logit_prior
    data_by_model = {
        name: read_model_data(
            logits,
            y_cal,
            tests.get(name),
            y_test,
            classes=classes,
            train_counts=train_counts,
            logit_prior=priors[name],
            unknown_label=unknown_label,
            input_type=input_type,
            check_columns=check_columns,
        )
        for name, logits in models.items()
    }
    return compare_models(data_by_model, templates, alpha, n_splits, seed, progress)


def compare_models(
    data_by_model: Mapping[Any, ModelData],
    templates: Mapping[str, SetPredictor],
    alpha: float,
    n_splits: int | None,
    seed: int,
    progress: bool = False,
) -> Comparison:
    """Run `compare` on validated input. The splits of the first model apply to all of them."""
    first = next(iter(data_by_model.values()))
    if any(not data.has_same_rows(first) for data in data_by_model.values()):
        raise ParameterError(
            "The models have different labels. Compare models on the same rows, in the same order."
        )
    if n_splits is None:
        needed = math.ceil(2 * _TOTAL_TEST_ROWS / first.identity.observation_count)
        n_splits = min(needed, _MAX_DEFAULT_SPLITS) if first.test is None else 1
    predictors: dict[str, SetPredictor] = {}
    trials: dict[str, list[Trial]] = {}
    splits: Iterable = enumerate(generate_splits(list(data_by_model.values()), n_splits, seed))
    if progress:
        splits = tqdm(splits, total=n_splits, unit="split", leave=False)
    for split_index, parts in splits:
        for (model, data), (calibration, test) in zip(data_by_model.items(), parts, strict=True):
            unfitted = {
                name if model is None else f"{model}: {name}": complete_predictor(
                    template, data.schema, alpha
                )
                for name, template in templates.items()
            }
            predictors |= unfitted
            selectors = [
                fit_predictor(predictor, data.schema, calibration, seed + split_index).selector_
                for predictor in unfitted.values()
            ]
            # Only the first split's curves are returned.
            curve_levels = CURVE_LEVELS if split_index == 0 else ()
            results, _ = run_trials(selectors, test, 1 - alpha, curve_levels)
            for name, trial in zip(unfitted, results, strict=True):
                trials.setdefault(name, []).append(trial)
    return Comparison(
        trials, predictors, 1 - alpha, first.count_duplicate_rows(), first.count_shared_rows()
    )


def make_predictors(
    methods: MethodLike | Sequence[MethodLike] | Mapping[str, MethodLike],
) -> dict[str, SetPredictor]:
    """Convert the ``methods`` parameter to unfitted predictors by name."""
    if not isinstance(methods, Mapping):
        items = methods if isinstance(methods, list | tuple) else [methods]
        methods = {" ".join(str(method).split()): method for method in items}  # type: ignore[misc]
    if not methods:
        raise ParameterError("methods is empty. Omit it for the defaults.", parameter="methods")
    return {str(name): _make_predictor(method) for name, method in methods.items()}


def complete_predictor(template: SetPredictor, schema: InputSchema, alpha: float) -> SetPredictor:
    """Return a clone with its unset parameters taken from `schema` and `alpha`."""
    names = ("classes", "train_counts", "logit_prior", "unknown_label")
    defaults = {name: getattr(schema, name) for name in names}
    if template.size is None:
        defaults["alpha"] = alpha
    unset = {name: value for name, value in defaults.items() if getattr(template, name) is None}
    if template.input_type == "auto":
        unset["input_type"] = schema.requested_type
    return clone(template).set_params(**unset)


def fit_predictor(
    predictor: SetPredictor, schema: InputSchema, dataset: RowDataset, seed: int
) -> SetPredictor:
    """Fit a clone on validated rows."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", CoverageWarning)  # the caller reports each caveat once
        labels = schema.output_classes[dataset.labels]
        return clone(predictor).set_params(random_state=seed).fit(dataset.outputs, labels)


def _index_by_model(logits: ModelsLike | None, y: object) -> dict[Hashable, Any]:
    """Distinguish a mapping of models from a mapping of the columns of one table."""
    if isinstance(logits, Mapping) and logits:
        arrays = [value for value in logits.values() if not is_table(value)]
        ranks = {getattr(array, "ndim", None) or to_numpy(array).ndim for array in arrays}
        if not arrays or (y is not None and len(ranks) == 1):
            return dict(logits)
    return {None: logits}


def _make_predictor(method: MethodLike) -> SetPredictor:
    if isinstance(method, SetPredictor):
        return method
    if not isinstance(method, str):
        return SetPredictor(method)
    score, _, coverage = method.partition("/")
    if not coverage and score in coverage_names():
        return SetPredictor(coverage=score)
    if score not in method_names():
        raise make_unknown_name_error("method", score, [*method_names(), *coverage_names()])
    return SetPredictor(score, coverage=coverage or "marginal")
