"""Measure one method's coverage and set size on a file of logits.

A random half of the rows calibrates and the other half tests, unless --test is given.

  svckit evaluate logits.npz --method raps
  svckit evaluate scores.npy --labels labels.npy --counts counts.json --coverage macro
  svckit evaluate logits.npz --precision 0.95
  svckit evaluate features.csv --estimator logistic
"""

__lazy_modules__ = [
    "svckit.cli._estimators",
    "svckit.cli._features",
    "svckit.cli._inputs",
    "svckit.cli._printing",
    "svckit.files._output",
]

import argparse

from svckit.cli import _arguments
from svckit.cli._estimators import check_mode_options, make_predictor
from svckit.cli._features import load_features, make_classifier
from svckit.cli._inputs import (
    check_output_path,
    check_test_paths,
    load_inputs,
    load_test_inputs,
    split_in_half,
)
from svckit.cli._printing import (
    describe_data,
    describe_features,
    print_json,
    summarize_fit,
    wrap_text,
)
from svckit.files._output import open_table_writer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help=_arguments.FILE_HELP)
    parser.add_argument("--per-class", metavar="CSV", help="also write a row per class")
    _arguments.add_method_options(parser)
    _arguments.add_data_files(parser, has_test=True)


def run(args: argparse.Namespace) -> None:
    check_mode_options(args)
    check_output_path(args, args.per_class)
    fit_estimator = _fit_on_logits if args.estimator is None else _fit_on_features
    description, estimator, row_count, test_rows = fit_estimator(args)
    report = estimator.evaluate(*test_rows)
    if args.per_class:
        records = report.to_dict()["per_class"]
        with open_table_writer(args.per_class) as write:
            write({name: [record[name] for record in records] for name in records[0]})
    if args.json:
        print_json(report.to_dict() | {"method": args.method} | summarize_fit(estimator))
        return
    is_set_predictor = args.precision is None and args.hierarchy is None
    method = f"Method {args.method}" if is_set_predictor else type(estimator).__name__
    print(description, f"{method}, fitted on {row_count:,} rows and tested on others.", sep="\n")
    print(wrap_text(estimator.guarantee_), report, sep="\n\n")


def _fit_on_logits(args: argparse.Namespace) -> tuple:
    """Return a summary of the file, the fitted estimator, its row count and the test rows."""
    inputs = load_inputs(args, args.file, args.labels)
    calibration: tuple
    test: tuple
    if tests := load_test_inputs(args, [args.file], inputs):
        calibration, test = [(part.data, part.data.labels) for part in (inputs, *tests)]
    else:
        calibration, test = inputs.split_in_half(args.seed)
    predictor = make_predictor(args, inputs.class_metadata).fit(*calibration)
    return describe_data(args.file, inputs.data), predictor, len(calibration[1]), test


def _fit_on_features(args: argparse.Namespace) -> tuple:
    table = train = load_features(args, args.file)
    if not (test_paths := check_test_paths(args, [args.file])):
        train, test = map(table.take, split_in_half(table.identify_rows(), args.seed))
    classifier = make_classifier(args, train.features)
    if classifier.classes is None and not test_paths:  # a rare class may be in the test half only
        classifier.set_params(classes=sorted(set(table.labels.tolist())))
    classifier.fit(train.features, train.labels)
    if test_paths:
        test = load_features(args, test_paths[0], classifier)
    description = describe_features(args.file, table.features, len(classifier.classes_))
    return description, classifier, len(train.features), (test.features, test.labels)
