"""`make_report`: select, calibrate and test a method, each on separate rows."""

__lazy_modules__ = ["svckit.hierarchy._tree", "tqdm"]

import warnings
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace

import numpy as np
from sklearn.base import clone
from tqdm import tqdm

from svckit.comparison import Comparison
from svckit.comparison._compare import (
    compare_models,
    complete_predictor,
    fit_predictor,
    make_predictors,
)
from svckit.comparison._data import ModelData, read_model_data
from svckit.comparison._trials import CURVE_LEVELS, run_trials
from svckit.evaluation import Report
from svckit.files import LogitsData
from svckit.hierarchy._tree import HierarchyLike
from svckit.metrics import reliability_curve
from svckit.predictor import SetPredictor
from svckit.predictor._alpha import AlphaLike, parse_alpha
from svckit.report._code import DataProvenance, describe_arguments
from svckit.report._content import PageContent
from svckit.report._decisions import SectionBuilder, take_known_rows
from svckit.report._findings import sample_example_sets
from svckit.report._recommendation import Recommendation
from svckit.report._selection import (
    COVERAGE_SCOPES,
    list_alternatives,
    list_candidates,
    select_method,
)
from svckit.report._split import split_observations
from svckit.report._verdict import CoverageCheck, check_coverage
from svckit.validation import (
    ClassesLike,
    CountsLike,
    CoverageWarning,
    InputError,
    LabelsLike,
    LogitsLike,
    RandomStateLike,
    check_count,
    check_rate,
    make_unknown_name_error,
    resolve_seed,
)

_MIN_ROWS = 10
# Larger selection sets have less noise per split, so they need fewer splits.
_LARGE_SELECTION_ROWS = 5000
_LISTED_ALPHAS = (0.3, 0.2, 0.1, 0.05, 0.01)


def make_report(
    logits: LogitsLike | LogitsData,
    y: LabelsLike | LogitsData | None = None,
    test_logits: LogitsLike | LogitsData | None = None,
    y_test: LabelsLike | None = None,
    *,
    alpha: AlphaLike = 0.1,
    coverage: str = "macro",
    confidence: float | None = None,
    precision: float | None = None,
    hierarchy: HierarchyLike | None = None,
    max_nodes: int = 5,
    stream: LogitsLike | LogitsData | None = None,
    train_counts: CountsLike | None = None,
    logit_prior: CountsLike | None = None,
    classes: ClassesLike | None = None,
    unknown_label: Hashable = None,
    input_type: str = "auto",
    check_columns: bool = True,
    random_state: RandomStateLike = 0,
    progress: bool = False,
    provenance: DataProvenance | None = None,
) -> Recommendation:
    """Recommend a method for a model, and explain it on one page.

    One part of the rows selects the method, a second calibrates it and a third tests it (see
    `svckit.report.split_rows`), so the selection biases neither the guarantee nor the results.

    Parameters
    ----------
    logits : array-like of shape (n, K), table or LogitsData
        The model's outputs on rows that it was not trained on, as for `SetPredictor.fit`.
    y : array-like of shape (n,), optional
        The true labels. By default, those within `logits`. A `LogitsData` in this position is read
        as `test_logits`.
    test_logits, y_test : optional
        Separate test rows. The rows above then only select and calibrate.
    alpha : float or mapping, default=0.1
        The error rate. A mapping gives one per class, and implies ``coverage="class_wise"``.
    coverage : {"macro", "marginal", "class_wise"}, default="macro"
        The guarantee. "macro" is macro and marginal coverage together.
    confidence : float, optional
        The probability with which the level holds for this one calibration.
    precision : float, optional
        Add a section on answering or abstaining at this precision (`SelectivePredictor`).
    hierarchy : DataFrame or mapping, optional
        Add a section on answers from this class tree (`HierarchicalPredictor`).
    max_nodes : int, default=5
        The number of nodes per answer that this section highlights.
    stream : array-like of shape (m, K), table or LogitsData, optional
        Later outputs of the model, in order of arrival. Adds a section on drift (`DriftMonitor`).
    train_counts, logit_prior, classes, unknown_label, input_type, check_columns : optional
        As for `SetPredictor`. `unknown_label` adds a section on unknown classes.
    random_state : int, Generator, RandomState or None, default=0
        Seeds the splits and the predictors.
    progress : bool, default=False
        Show progress bars.
    provenance : DataProvenance, optional
        How the rows were loaded, for the code on the page. By default, it names the arguments.

    Returns
    -------
    Recommendation

    Examples
    --------
    >>> from svckit.datasets import load_long_tailed_digits
    >>> report = make_report(load_long_tailed_digits())
    >>> report.method, report.guarantee.kind, report.verdict
    ('auto', 'macro', 'consistent')
    """
    seed, max_nodes = resolve_seed(random_state), check_count("max_nodes", max_nodes)
    precision = None if precision is None else check_rate("precision", precision)
    if not isinstance(coverage, str) or coverage not in COVERAGE_SCOPES:
        raise make_unknown_name_error("coverage for a report", coverage, COVERAGE_SCOPES)
    metadata = {"classes": classes, "train_counts": train_counts, "logit_prior": logit_prior}
    inputs = {"logits": logits, "y": y, "test_logits": test_logits, "y_test": y_test}
    options = {"input_type": input_type, "check_columns": check_columns}
    data = read_model_data(
        logits, y, test_logits, y_test, unknown_label=unknown_label, **metadata, **options
    )
    schema, identity, labels = data.schema, data.identity, data.rows.labels
    assert labels is not None
    if identity.observation_count < _MIN_ROWS:
        raise InputError(
            f"A report requires at least {_MIN_ROWS} rows, not counting duplicates; got "
            f"{identity.observation_count}. A useful report needs a few hundred."
        )
    alphas = parse_alpha(alpha, schema)
    if isinstance(alphas, np.ndarray):
        alpha, coverage = (
            dict(zip(schema.output_classes.tolist(), alphas.tolist(), strict=True)),
            "class_wise",
        )
    else:
        alpha = alphas
    min_alpha = float(np.min(alphas))
    candidates = {
        name: predictor.set_params(
            alpha=alpha, confidence=confidence, check_columns=check_columns, random_state=seed
        )
        for name, predictor in make_predictors(
            list_candidates(coverage, len(schema.classes))
        ).items()
    }
    stratify = labels if coverage == "class_wise" else None
    rows = split_observations(identity, stratify, data.test is None, seed)
    calibration = data.rows.take(rows.calibrate)
    test = data.rows.take(rows.test) if data.test is None else data.test
    selected, sizes = _select_candidate(data, rows.choose, candidates, min_alpha, progress)

    templates = (
        {selected: candidates[selected]} | candidates | make_predictors(list_alternatives(coverage))
    )
    predictors = {name: complete_predictor(p, schema, min_alpha) for name, p in templates.items()}
    unfitted: Iterable[SetPredictor] = predictors.values()
    if progress:
        unfitted = tqdm(unfitted, unit="method", leave=False)
    fitted = [fit_predictor(predictor, schema, calibration, seed) for predictor in unfitted]
    listed_alphas = [] if isinstance(alpha, dict) else sorted({min_alpha, *_LISTED_ALPHAS})[::-1]
    trials, levels = run_trials(
        [predictor.selector_ for predictor in fitted],
        test,
        1 - min_alpha,
        CURVE_LEVELS,
        [fitted[0].selector_.with_alpha(value) for value in listed_alphas],
    )
    comparison = Comparison(
        {name: [trial] for name, trial in zip(predictors, trials, strict=True)},
        predictors,
        1 - min_alpha,
        data.count_duplicate_rows(),
        data.count_shared_rows(),
    )
    predictor, evaluation = fitted[0], trials[0].report
    distinct_labels = labels[rows.calibrate][identity.is_distinct[rows.calibrate]]
    checks = _check_guarantee(predictor, evaluation, distinct_labels)

    class_count, class_counts = len(schema.classes), evaluation.train_counts
    if class_counts is None:
        class_counts = np.bincount(labels, minlength=class_count)
    builder, sections = SectionBuilder(predictor, evaluation, calibration, test), {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", CoverageWarning)  # the page explains each caveat
        if evaluation.n_classes == 2:
            sections["cutoff"] = builder.build_cutoff(class_counts)
        if unknown_label is not None:
            sections["unknown"] = builder.build_unknown()
        if precision is not None:
            sections["abstention"] = builder.build_abstention(precision, confidence)
        if hierarchy is not None:
            sections["hierarchy"] = builder.build_hierarchy(hierarchy, max_nodes)
        may_have_drifted = data.test is not None and any(check.is_below_target for check in checks)
        if stream is not None or (may_have_drifted and len(distinct_labels) >= 2 * _MIN_ROWS):
            sections["drift"] = builder.build_drift(stream)
    known = take_known_rows(test, class_count)
    content = PageContent(
        levels,
        sample_example_sets(predictor, test, seed),
        reliability_curve(known.outputs, known.labels),
        class_counts[:class_count],
        sections,
    )
    return Recommendation(
        complete_predictor(candidates[selected], schema, min_alpha),
        predictor.guarantee_,
        evaluation,
        comparison,
        sizes,
        rows,
        checks,
        _content=content,
        _provenance=provenance
        or describe_arguments(inputs, metadata, schema.class_columns is None),
    )


def _select_candidate(
    data: ModelData,
    indices: np.ndarray,
    candidates: Mapping[str, SetPredictor],
    alpha: float,
    progress: bool,
) -> tuple[str, dict[str, float]]:
    """Return the name of the best candidate on the selection rows, and each candidate's size."""
    default_name, default = next(iter(candidates.items()))
    # The unknown label has a separate score, which is the same for all candidates.
    schema, class_count = replace(data.schema, unknown_label=None), len(data.schema.classes)
    rows = take_known_rows(data.rows.take(indices), class_count)
    if len(rows) < _MIN_ROWS:
        return default_name, {}
    lacks_classes = len(np.unique(rows.labels)) < schema.has_column.sum()  # type: ignore[arg-type]
    known_alpha = default.alpha
    if isinstance(known_alpha, dict):
        known_alpha = {name: known_alpha[name] for name in schema.classes.tolist()}
    templates = {
        name: clone(candidates[name]).set_params(alpha=known_alpha)
        for name in list_candidates(str(default.coverage), class_count, lacks_classes)
    }
    models = {None: ModelData(schema, rows)}
    seed = resolve_seed(default.random_state)
    n_splits = 3 if len(rows) > _LARGE_SELECTION_ROWS else 5
    comparison = compare_models(models, templates, alpha, n_splits, seed, progress)
    return select_method(comparison.to_dict()["methods"], str(default.coverage))


def _check_guarantee(
    predictor: SetPredictor, evaluation: Report, distinct_labels: np.ndarray
) -> list[CoverageCheck]:
    schema, coverage = predictor.schema_, str(predictor.coverage)
    class_count = len(schema.classes)
    counts = np.bincount(distinct_labels, minlength=evaluation.n_classes).astype(np.float64)
    is_averaged = np.arange(evaluation.n_classes) < class_count
    if coverage != "marginal":
        is_averaged[:class_count] = schema.has_column
    # Some of these rows were held out for tuning.
    counts[is_averaged] *= min(1, predictor.n_calibration_rows_ / counts[is_averaged].sum())
    return check_coverage(
        evaluation, coverage, counts, is_averaged, schema.unknown_label is not None
    )
