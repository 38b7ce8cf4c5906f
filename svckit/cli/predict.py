"""Write the set of labels for each row of a file, with a saved predictor.

Rows are streamed and keep their ids. Named class columns may come in any order.

  svckit predict predictor.npz new.csv -o sets.csv
  svckit predict predictor.npz new.csv --explain --keep-columns text
"""

__lazy_modules__ = [
    "svckit.cli._estimators",
    "svckit.cli._features",
    "svckit.cli._inputs",
    "svckit.cli._printing",
    "svckit.files",
]

import argparse

from svckit.cli import _arguments
from svckit.cli._estimators import load_predictor
from svckit.cli._features import load_features
from svckit.cli._inputs import add_path_to_errors, check_output_path, get_reader_options
from svckit.cli._printing import print_json, show_progress
from svckit.files import stream_logits, write_sets


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("predictor", metavar="PREDICTOR", help="a file saved by `svckit fit`")
    parser.add_argument("file", metavar="FILE", help=_arguments.FILE_HELP)
    parser.add_argument(
        "-o", "--output", metavar="FILE", help=".csv, .jsonl or .npz (default: print the sets)"
    )
    parser.add_argument(
        "--keep-columns", **_arguments.LIST_OPTION, help="input columns to copy to the output"
    )
    parser.add_argument(
        "--explain",
        nargs="?",
        const=0,
        type=int,
        metavar="N",
        help="write a line per label with its probability and p-value: the labels in the set, and "
        "the N most probable others (default: 0)",
    )
    _arguments.add_alpha(parser, default="as fitted", per_class=True)
    parser.add_argument(
        "--trusted",
        **_arguments.LIST_OPTION,
        help="types that skops may load for --estimator files",
    )
    _arguments.add_reader_options(parser)


def run(args: argparse.Namespace) -> None:
    check_output_path(args, args.output)
    predictor = load_predictor(args.predictor, args.trusted or [])
    if args.alpha is not None and hasattr(predictor, "precision"):
        raise ValueError("--alpha does not apply to a predictor fitted with --precision.")
    if schema := getattr(predictor, "schema_", None):
        options = get_reader_options(args)
        batches = stream_logits(args.file, class_names=schema.column_classes, **options)
    else:
        table = load_features(args, args.file, predictor, needs_labels=False)
        batches = table.iterate_batches(len(predictor.classes_))
    with add_path_to_errors(args.file):
        row_count = write_sets(
            args.output,
            predictor,
            show_progress(batches) if args.output else batches,
            alpha=args.alpha,
            explain=args.explain is not None,
            max_excluded=args.explain or 0,
            as_json=args.json,
        )
    if args.output and args.json:
        print_json({"output": args.output, "n_rows": row_count})
    elif args.output:
        print(f"Wrote the sets of {row_count:,} rows to {args.output}.")
