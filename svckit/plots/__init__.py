"""Matplotlib plots that stay legible from ten classes to thousands.

Each draws on `ax`, or on a new pyplot figure, and returns a `Plot` with the plotted values.
"""

from svckit.plots._classes import plot_class_frequencies, plot_per_class
from svckit.plots._classifier import plot_confusion_matrix, plot_margins, plot_reliability, plot_roc
from svckit.plots._decisions import (
    plot_answer_precision,
    plot_cutoffs,
    plot_drift,
    plot_hierarchy_size,
    plot_unknown_detection,
)
from svckit.plots._diagnostics import (
    plot_balancedness,
    plot_feature_compactness,
    plot_feature_deviation,
    plot_feature_variance,
    plot_head_tail_embedding,
    plot_prediction_consistency,
    plot_weight_norms,
)
from svckit.plots._sets import (
    plot_class_coverage,
    plot_class_size,
    plot_coverage_by_alpha,
    plot_coverage_size,
    plot_set_sizes,
)
from svckit.plots.canvas import Plot

__all__ = [
    "Plot",
    "plot_answer_precision",
    "plot_balancedness",
    "plot_class_coverage",
    "plot_class_frequencies",
    "plot_class_size",
    "plot_confusion_matrix",
    "plot_coverage_by_alpha",
    "plot_coverage_size",
    "plot_cutoffs",
    "plot_drift",
    "plot_feature_compactness",
    "plot_feature_deviation",
    "plot_feature_variance",
    "plot_head_tail_embedding",
    "plot_hierarchy_size",
    "plot_margins",
    "plot_per_class",
    "plot_prediction_consistency",
    "plot_reliability",
    "plot_roc",
    "plot_set_sizes",
    "plot_unknown_detection",
    "plot_weight_norms",
]
