"""Recommend a method, and explain it on one HTML page.

Separate rows select the method, calibrate it and test it.

  svckit report logits.npz -o report.html
  svckit report logits.npz --alpha 0.05 --save predictor.npz
"""

__lazy_modules__ = [
    "svckit.cli._inputs",
    "svckit.cli._printing",
    "svckit.files",
    "svckit.report",
]

import argparse
import shlex
import sys
from pathlib import Path

from svckit.cli import _arguments
from svckit.cli._inputs import (
    Inputs,
    check_output_path,
    get_reader_options,
    is_name_list,
    load_hierarchy,
    load_inputs,
    load_test_inputs,
)
from svckit.cli._printing import describe_data, print_json, wrap_text
from svckit.files import load_logits
from svckit.report import DataProvenance, make_report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help=_arguments.FILE_HELP)
    parser.add_argument(
        "-o", "--output", default="report.html", metavar="HTML", help="default: report.html"
    )
    parser.add_argument("--save", metavar="NPZ", help="also save the predictor, ready to deploy")
    group = parser.add_argument_group("target")
    _arguments.add_alpha(group, per_class=True)
    _arguments.add_confidence(group)
    group.add_argument(
        "--coverage",
        choices=("macro", "marginal", "class_wise"),
        default="macro",
        help="the means over classes and over rows (default), over rows, or every class",
    )
    _arguments.add_unknown_label(group)
    _arguments.add_input_type(group)
    _arguments.add_seed(group)
    group = parser.add_argument_group("further sections")
    group.add_argument("--precision", type=float, metavar="P", help="on abstaining to reach it")
    _arguments.add_hierarchy(group)
    group.add_argument("--stream", metavar="FILE", help="on drift in these later logits")
    _arguments.add_data_files(parser, has_test=True)


def run(args: argparse.Namespace) -> None:
    check_output_path(args, args.output)
    check_output_path(args, args.save)
    if args.save and Path(args.save).resolve() == Path(args.output).resolve():
        raise ValueError("--save and --output name the same file. Give each its own.")
    inputs = load_inputs(args, args.file, args.labels)
    data, tests = inputs.data, load_test_inputs(args, [args.file], inputs)
    stream = None
    if args.stream is not None:
        stream = load_logits(args.stream, class_names=data.class_names, **get_reader_options(args))
    names = ("alpha", "confidence", "precision", "max_nodes", "unknown_label")
    report = make_report(
        data,
        test_logits=tests[0].data if tests else None,
        coverage=args.coverage,
        hierarchy=None if args.hierarchy is None else load_hierarchy(args),
        stream=stream,
        input_type=args.input_type,
        check_columns=not args.no_check_columns,
        random_state=args.seed,
        progress=sys.stderr.isatty(),
        provenance=_make_provenance(args, inputs),
        **_arguments.select_given(args, *names),
        **inputs.class_metadata,
    )
    report.save(args.output)
    if args.save:
        report.predictor.fit(data.take(report.rows.deploy)).save(args.save)
    if args.json:
        print_json({"output": args.output, **report.to_dict()})
        return
    summary = f"Wrote {args.output}" + (f" and {args.save}." if args.save else ".")
    print(describe_data(args.file, data), report, wrap_text(report.guarantee), summary, sep="\n\n")


def _make_provenance(args: argparse.Namespace, inputs: Inputs) -> DataProvenance:
    """Return the Python code that reads the files in the same way."""

    def format_call(function: str, path: str, **options: object) -> str:
        keywords = (f"{name}={value!r}" for name, value in options.items() if value is not None)
        return f"svckit.{function}({', '.join([repr(path), *keywords])})"

    options, metadata = get_reader_options(args), {}
    load = format_call("load_logits", args.file, labels=args.labels, **options)
    if args.class_names is not None:
        names = repr(_arguments.parse_list(args.class_names))
        if not is_name_list(args.class_names):
            names = format_call("files.load_class_names", args.class_names, encoding=args.encoding)
        if inputs.schema.class_columns is None:
            load = f"{load[:-1]}, class_names={names})"
        else:
            metadata["classes"] = names
    if args.counts is not None:
        metadata["train_counts"] = format_call(
            "files.load_counts", args.counts, column=args.counts_column, encoding=args.encoding
        )
    lines = [f"data = {load}"]
    if args.test:
        load = format_call("load_logits", args.test[0], labels=args.test_labels, **options)
        lines.append(f"test_logits, y_test = {load[:-1]}, class_names=data.class_names), None")
    return DataProvenance(lines, metadata, Path(args.file).name, _format_command(args))


def _format_command(args: argparse.Namespace) -> str:
    """Return this command line, with the options that differ from their defaults."""
    parser = argparse.ArgumentParser()
    add_arguments(parser)
    tokens = ["svckit", "report", args.file]
    for name, default in vars(parser.parse_args(["FILE"])).items():
        value, flag = getattr(args, name), name.replace("_", "-")
        if name in ("file", "save") or value == default:
            continue
        if isinstance(value, bool):
            tokens.append(f"--{flag}" if value else f"--no-{flag}")
        elif isinstance(value, dict):
            tokens += [f"--{flag}", ",".join(f"{key}={rate}" for key, rate in value.items())]
        else:
            tokens += [f"--{flag}", ",".join(value) if isinstance(value, list) else str(value)]
    return shlex.join(tokens)
