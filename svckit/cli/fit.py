"""Calibrate on every row of a file, and save the predictor.

The model must not have been trained on these rows, unless --estimator trains it here.

  svckit fit calibration.npz --coverage macro -o predictor.npz
  svckit fit calibration.csv --alpha fraud=0.05,legit=0.2 -o predictor.npz
  svckit fit calibration.npz --hierarchy classes.csv --max-nodes 3 -o predictor.npz
"""

__lazy_modules__ = [
    "svckit.cli._estimators",
    "svckit.cli._features",
    "svckit.cli._inputs",
    "svckit.cli._printing",
]

import argparse

from svckit.cli import _arguments
from svckit.cli._estimators import check_mode_options, make_predictor
from svckit.cli._features import load_features, make_classifier
from svckit.cli._inputs import check_output_path, load_inputs
from svckit.cli._printing import (
    describe_data,
    describe_features,
    print_json,
    summarize_fit,
    wrap_text,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help=_arguments.FILE_HELP)
    parser.add_argument("-o", "--output", required=True, metavar="NPZ", help="the file to write")
    _arguments.add_method_options(parser)
    _arguments.add_data_files(parser, has_test=False)


def run(args: argparse.Namespace) -> None:
    check_mode_options(args)
    check_output_path(args, args.output)
    if args.estimator is None:
        inputs = load_inputs(args, args.file, args.labels, needs_labels=args.size is None)
        estimator = make_predictor(args, inputs.class_metadata).fit(inputs.data)
        row_count, description = len(inputs.dataset), describe_data(args.file, inputs.data)
    else:
        table = load_features(args, args.file)
        estimator = make_classifier(args, table.features).fit(table.features, table.labels)
        row_count = len(table.features)
        description = describe_features(args.file, table.features, len(estimator.classes_))
    estimator.save(args.output)
    if args.json:
        shape = {"n_rows": row_count, "n_classes": len(estimator.classes_)}
        print_json({"output": args.output} | shape | summarize_fit(estimator))
    else:
        print(description, wrap_text(estimator.guarantee_), f"Saved {args.output}.", sep="\n")
