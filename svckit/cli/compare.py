"""Compare methods, and models, in one table.

Several files are several models' logits for the same rows.

  svckit compare logits.npz
  svckit compare cross_entropy.npz oko.npz --methods lac,pas --alpha 0.05
"""

__lazy_modules__ = [
    "numpy",
    "svckit.cli._inputs",
    "svckit.cli._printing",
    "svckit.comparison",
]

import argparse
import sys
from pathlib import Path

import numpy as np

from svckit.cli import _arguments
from svckit.cli._inputs import Inputs, load_inputs, load_test_inputs
from svckit.cli._printing import describe_data, print_json
from svckit.comparison import compare


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help=_arguments.FILE_HELP)
    group = parser.add_argument_group("comparison")
    group.add_argument(
        "--methods",
        **_arguments.LIST_OPTION,
        help="such as raps or pas/macro (default: a standard selection)",
    )
    _arguments.add_alpha(group)
    group.add_argument("--splits", type=int, metavar="N", help="random splits to average over")
    _arguments.add_unknown_label(group)
    _arguments.add_input_type(group)
    _arguments.add_seed(group)
    _arguments.add_data_files(parser, has_test=True)


def run(args: argparse.Namespace) -> None:
    first = load_inputs(args, args.files[0], args.labels)
    models = [
        first,
        *(load_inputs(args, path, args.labels, reference=first) for path in args.files[1:]),
    ]
    arrays = _collect_models(args, args.files, models)
    if tests := load_test_inputs(args, args.files, first):
        arrays += _collect_models(args, args.test, tests)
    metadata = first.class_metadata
    if len(models) > 1:  # a balanced model must not be corrected with another's prior
        metadata["logit_prior"] = dict(
            zip(arrays[0], (m.schema.logit_prior for m in models), strict=True)
        )
    options = metadata | _arguments.select_given(args, "methods", "alpha", "unknown_label")
    options |= {"n_splits": args.splits, "random_state": args.seed, "progress": sys.stderr.isatty()}
    comparison = compare(*arrays, **options)
    if args.json:
        print_json(comparison.to_dict())
    else:
        print(describe_data(args.files[0], first.data), comparison, sep="\n\n")


def _collect_models(args: argparse.Namespace, paths: list[str], models: list[Inputs]) -> list:
    """Return the logits, by model name if there are several, and their common labels."""
    names = args.files
    for path, model in zip(paths, models, strict=True):
        if not np.array_equal(np.asarray(model.data.labels), np.asarray(models[0].data.labels)):
            raise ValueError(
                f"{path} and {paths[0]} have different labels. Models are compared on the same "
                "rows, in the same order."
            )
    if len(set(names)) < len(names):
        raise ValueError("A file is given twice. Give each model once.")
    stems = [Path(name).stem for name in names]
    keys = stems if len(set(stems)) == len(stems) else names
    logits = [model.dataset.outputs for model in models]
    return [
        dict(zip(keys, logits, strict=True)) if logits[1:] else logits[0],
        models[0].data.labels,
    ]
