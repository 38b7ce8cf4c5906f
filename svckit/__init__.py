"""Prediction sets that cover rare classes and stay small, from any model's saved logits."""

# Names load on first use, so that the command line starts without scikit-learn.
__lazy_modules__ = [
    "svckit",
    "svckit._fitting.presets",
    "svckit.calibration",
    "svckit.classifier",
    "svckit.comparison",
    "svckit.evaluation",
    "svckit.files",
    "svckit.hierarchy",
    "svckit.predictor",
    "svckit.report",
    "svckit.selective",
    "svckit.validation",
]
__version__ = "0.2.0"

from svckit import (  # noqa: F401  (`import svckit` gives access to the public modules)
    adjust,
    calibration,
    datasets,
    diagnostics,
    files,
    heads,
    label_shift,
    metrics,
    monitoring,
    plots,
    report,
    rules,
    scores,
    selective,
    validation,
)
from svckit._fitting.presets import method_names
from svckit.calibration import coverage_names
from svckit.classifier import SetClassifier
from svckit.comparison import Comparison, compare
from svckit.evaluation import Report, evaluate
from svckit.files import load_logits, save_logits
from svckit.hierarchy import HierarchicalPredictor
from svckit.predictor import SetPredictor
from svckit.report import make_report
from svckit.selective import SelectivePredictor
from svckit.validation import CoverageWarning

__all__ = [
    "Comparison",
    "CoverageWarning",
    "HierarchicalPredictor",
    "Report",
    "SelectivePredictor",
    "SetClassifier",
    "SetPredictor",
    "compare",
    "coverage_names",
    "evaluate",
    "load_logits",
    "make_report",
    "method_names",
    "save_logits",
]
