"""The registry of the names that ``method=`` accepts."""

__lazy_modules__ = ["svckit.scores._torchcp"]

import math
from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from functools import partial
from types import MappingProxyType

import numpy as np
from sklearn.base import clone

from svckit import rules
from svckit._blocks.context import FitContext
from svckit._blocks.dataset import RowDataset
from svckit._fitting.auto import configure_auto
from svckit._fitting.tuning import (
    MethodPreset,
    compute_set_sizes,
    compute_true_label_scores,
    compute_tuning_thresholds,
    find_typical_rank,
    select_best_score,
)
from svckit.scores import (
    APS,
    KNN,
    LAC,
    PAS,
    RAPS,
    SAPS,
    SOCOP,
    TACP,
    ClassSimilarity,
    Energy,
    Entmax,
    FunctionScore,
    Margin,
    Rank,
    Score,
    TopK,
)
from svckit.scores._torchcp import from_torchcp, is_torchcp_score
from svckit.validation import ParameterError, make_unknown_name_error


def _tune_raps(context: FitContext, dataset: RowDataset) -> Score:
    k_reg = find_typical_rank(context, dataset)
    candidates = [RAPS(penalty, k_reg) for penalty in (0.001, 0.01, 0.1, 0.2, 0.5)]
    return select_best_score(candidates, context, dataset)


def _tune_saps(context: FitContext, dataset: RowDataset) -> Score:
    candidates = [SAPS(weight) for weight in (0.005, 0.02, 0.05, 0.2, 0.5)]
    return select_best_score(candidates, context, dataset)


def _tune_tacp(context: FitContext, dataset: RowDataset, soft: bool) -> Score:
    """Select by the set size at macro coverage, which is what the penalty is meant to improve."""
    unit = context.n_classes / 10 if soft else 1.0
    rank = find_typical_rank(context, dataset)
    candidates = [
        TACP(penalty=unit * penalty, k_reg=k_reg, soft=soft)
        for k_reg in sorted({1, min(3, rank), rank})
        for penalty in (1e-4, 1e-3, 1e-2, 1e-1)
    ]
    candidates.append(TACP(penalty=0.0, soft=soft))
    if context.importances is None:
        context = replace(context, importances=np.full(context.n_classes, 1 / context.n_classes))
    return select_best_score(candidates, context, dataset)


def _tune_socop(context: FitContext, dataset: RowDataset) -> Score:
    """Select the knee of the trade-off between the mean size and the fraction of non-singletons."""
    assert dataset.labels is not None
    scores = [SOCOP(penalty) for penalty in (0.01, 0.03, 0.1, 0.3, 1.0, 10.0)]
    thresholds = compute_tuning_thresholds(
        compute_true_label_scores(scores, dataset),
        context.compute_row_weights(dataset.labels),
        np.array([context.alpha]),
    )
    sizes = compute_set_sizes(scores, thresholds, dataset)[:, :, 0]
    costs = np.array([sizes.mean(axis=0), (sizes > 1).mean(axis=0)])
    costs /= np.ptp(costs, axis=1, keepdims=True) + 1e-12
    return scores[costs.sum(axis=0).argmin()]


def _tune_similarity(context: FitContext, dataset: RowDataset) -> Score:
    candidates = [ClassSimilarity(penalty=penalty) for penalty in (0.0, 1e-4, 1e-3, 1e-2, 1e-1)]
    return select_best_score(candidates, context, dataset)


def _tune_energy(context: FitContext, dataset: RowDataset) -> Score:
    candidates = [Energy(base(), scale) for base in (APS, RAPS, LAC) for scale in (1.0, 10.0)]
    return select_best_score(candidates, context, dataset)


def _configure_top_k(context: FitContext) -> MethodPreset:
    if context.size is not None and context.size % 1 == 0:
        return MethodPreset(rules.FixedTopK(int(context.size)))
    return MethodPreset(TopK())


def _configure_wpas(context: FitContext) -> MethodPreset:
    if context.importances is None:
        raise ParameterError(
            "wpas needs class importances. Pass coverage=Macro(importances=...), or "
            "method=PAS(importances=...) to keep marginal coverage."
        )
    return MethodPreset(PAS())


def _configure_fixed_top_k(context: FitContext) -> MethodPreset:
    return MethodPreset(rules.FixedTopK(context.size))  # type: ignore[arg-type]


def _configure_hybrid_size(context: FitContext) -> MethodPreset:
    return MethodPreset(rules.HybridSize(math.ceil(2 * (context.size or 0))))


def _configure_hybrid_error(context: FitContext) -> MethodPreset:
    return MethodPreset(rules.HybridError(min(0.5, 3 * context.alpha)))


PRESETS: Mapping[str, MethodPreset] = MappingProxyType(
    {
        "auto": MethodPreset(LAC(), configure=configure_auto),
        "lac": MethodPreset(LAC()),
        "thr": MethodPreset(LAC()),
        "avg_k": MethodPreset(LAC(), needs_size=True),
        "aps": MethodPreset(APS()),
        "raps": MethodPreset(RAPS(), _tune_raps),
        "saps": MethodPreset(SAPS(), _tune_saps),
        "top_k": MethodPreset(TopK(), configure=_configure_top_k),
        "margin": MethodPreset(Margin()),
        "rank": MethodPreset(Rank()),
        "entmax": MethodPreset(Entmax()),
        "knn": MethodPreset(KNN(), max_rows=10_000),
        "socop": MethodPreset(SOCOP(), _tune_socop),
        "pas": MethodPreset(PAS(), max_rows=5000),
        "wpas": MethodPreset(PAS(), configure=_configure_wpas),
        "tacp": MethodPreset(TACP(), partial(_tune_tacp, soft=False)),
        "stacp": MethodPreset(TACP(penalty=0.1, soft=True), partial(_tune_tacp, soft=True)),
        "class_similarity": MethodPreset(ClassSimilarity(penalty=1e-3), _tune_similarity),
        "energy": MethodPreset(Energy(RAPS(), 10.0), _tune_energy),
        "fixed_top_k": MethodPreset(TopK(), needs_size=True, configure=_configure_fixed_top_k),
        "pointwise_error": MethodPreset(rules.PointwiseError()),
        "average_size": MethodPreset(LAC(), needs_size=True),
        "average_error": MethodPreset(rules.AverageError()),
        "penalized": MethodPreset(rules.Penalized()),
        "hybrid_size": MethodPreset(LAC(), needs_size=True, configure=_configure_hybrid_size),
        "hybrid_error": MethodPreset(LAC(), configure=_configure_hybrid_error),
        "f_beta": MethodPreset(rules.FBeta()),
        "utility": MethodPreset(rules.Utility()),
    }
)


def method_names() -> list[str]:
    """List the names that ``method=`` accepts.

    Returns
    -------
    list of str
    """
    return list(PRESETS)


def as_score(method: object) -> Score | None:
    """Return an unfitted score for an object, or None for a known name."""
    if isinstance(method, str) and method in PRESETS:
        return None
    if isinstance(method, Score):
        return clone(method)
    if isinstance(method, type):
        raise ParameterError(
            f"method must be an object, not a class: pass {method.__name__}().", parameter="method"
        )
    if is_torchcp_score(method):
        return from_torchcp(method)
    if callable(method):
        return FunctionScore(method)
    raise make_unknown_name_error("method", method, PRESETS)


def get_preset(name: str, context: FitContext) -> MethodPreset:
    """Return the preset for one fit, with a default score of its own."""
    preset = PRESETS[name]
    if preset.needs_size and context.size is None:
        raise ParameterError(
            f"{name} aims at a set size: pass size=, such as size=5.", parameter="size"
        )
    if preset.configure is not None:
        return preset.configure(context)
    return preset._replace(default=copy(preset.default))
