"""Build and load the estimator that the arguments select."""

__lazy_modules__ = [
    "svckit.classifier",
    "svckit.hierarchy",
    "svckit.selective",
]

import argparse
from contextlib import suppress

from svckit._storage import load_estimator
from svckit.calibration import Calibration, Macro, make_calibration
from svckit.classifier import SetClassifier
from svckit.cli._arguments import select_given
from svckit.cli._inputs import load_hierarchy
from svckit.hierarchy import HierarchicalPredictor
from svckit.predictor import SetPredictor
from svckit.selective import SelectivePredictor

type Predictor = SetPredictor | SelectivePredictor | HierarchicalPredictor

_OPTION_DEFAULTS = {"method": "auto", "coverage": "marginal", "input_type": "auto"}
#: The options that each mode, named by its own option, does not support.
_UNSUPPORTED_OPTIONS = {
    "precision": "method coverage no_marginal unknown_label adjust no_empty no_randomize "
    "hierarchy estimator per_class",
    "hierarchy": "method size unknown_label adjust no_randomize estimator",
    "estimator": "size unknown_label adjust no_randomize input_type counts labels test_labels",
}
_REQUIRED_OPTIONS = {"max_nodes": "hierarchy", "cv": "estimator"}


def check_mode_options(args: argparse.Namespace) -> None:
    """Reject the options that the selected estimator would ignore."""

    def is_given(name: str) -> bool:
        value = getattr(args, name, None)
        return value is not False and value != _OPTION_DEFAULTS.get(name)

    for mode in filter(is_given, _UNSUPPORTED_OPTIONS):
        for name in filter(is_given, _UNSUPPORTED_OPTIONS[mode].split()):
            raise ValueError(f"--{name.replace('_', '-')} cannot be combined with --{mode}.")
    for name, mode in _REQUIRED_OPTIONS.items():
        if is_given(name) and not is_given(mode):
            raise ValueError(f"--{name.replace('_', '-')} needs --{mode}.")


def make_coverage(args: argparse.Namespace) -> str | Calibration:
    if not args.no_marginal:
        return args.coverage
    if not isinstance(calibration := make_calibration(args.coverage), Macro):
        raise ValueError("--no-marginal needs --coverage macro.")
    return calibration.set_params(marginal=False)


def make_predictor(args: argparse.Namespace, class_metadata: dict) -> Predictor:
    options = class_metadata | select_given(args, "alpha", "confidence", "input_type")
    options["random_state"] = args.seed
    if args.precision is not None:
        del options["logit_prior"]
        return SelectivePredictor(args.precision, **options)
    options |= {"coverage": make_coverage(args), "allow_empty": not args.no_empty}
    options["check_columns"] = not args.no_check_columns
    if args.hierarchy is not None:
        hierarchy = load_hierarchy(args)
        return HierarchicalPredictor(hierarchy, **select_given(args, "max_nodes"), **options)
    return SetPredictor(
        args.method,
        size=args.size,
        adjust=args.adjust,
        unknown_label=args.unknown_label,
        randomized=not args.no_randomize,
        **options,
    )


def load_predictor(path: str, trusted: list[str]) -> Predictor | SetClassifier:
    with suppress(ValueError):  # the common case, without importing the other estimators
        return SetPredictor.load(path)
    estimator = load_estimator(
        path, SetPredictor, SelectivePredictor, HierarchicalPredictor, SetClassifier
    )
    if isinstance(estimator, SetClassifier):
        return SetClassifier.load(path, ["numpy.dtype", *trusted])  # an imputer stores a dtype
    return estimator
