"""Watch files of logits for drift, or for a fall in coverage.

The first call takes --reference. With --state, later calls continue the same stream. The exit
code is 3 once the alarm is raised.

  svckit monitor --reference calibration.npz --state monitor.npz
  svckit monitor monday.csv tuesday.csv --state monitor.npz
"""

__lazy_modules__ = [
    "svckit._utils.tables",
    "svckit.cli._inputs",
    "svckit.cli._printing",
    "svckit.files",
    "svckit.monitoring",
    "svckit.predictor",
]

import argparse
from pathlib import Path

from svckit._utils.tables import format_text_table
from svckit.cli import _arguments
from svckit.cli._inputs import (
    add_path_to_errors,
    check_output_path,
    get_reader_options,
    load_classes,
)
from svckit.cli._printing import print_json
from svckit.files import load_logits
from svckit.monitoring import DriftMonitor
from svckit.predictor import SetPredictor

_ALARM_EXIT_CODE = 3
_LISTED_CLASS_COUNT = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="*", metavar="FILE", help="the next rows, in time order")
    parser.add_argument("--state", metavar="NPZ", help="the file to resume from and to save to")
    parser.add_argument("--labels", metavar="FILE", help="the labels, if a single FILE has none")
    parser.add_argument(
        "--late-labels",
        action="store_true",
        help="the rows of FILE were already counted without labels: add only their labels",
    )
    group = parser.add_argument_group("first call")
    group.add_argument("--reference", metavar="FILE", help=_arguments.FILE_HELP)
    group.add_argument("--reference-labels", metavar="FILE", help="the labels of --reference")
    group.add_argument("--predictor", metavar="NPZ", help="the predictor whose coverage to watch")
    group.add_argument(
        "--false-alarm-rate", type=float, metavar="R", help="over the whole stream (default: 0.05)"
    )
    group.add_argument("--class-names", metavar="FILE|A,B", help="the classes in column order")
    _arguments.add_input_type(group)
    _arguments.add_seed(group)
    _arguments.add_reader_options(parser)


def run(args: argparse.Namespace) -> int:
    check_output_path(args, args.state)
    if args.labels and len(args.files) != 1:
        raise ValueError(f"--labels needs exactly one FILE; got {len(args.files)}.")
    monitor = _open_monitor(args)
    update = monitor.update_labels if args.late_labels else monitor.update
    for path in args.files:
        classes = monitor.schema_.column_classes
        with add_path_to_errors(path):
            update(load_logits(path, args.labels, class_names=classes, **get_reader_options(args)))
    if args.state and (args.files or args.reference):
        monitor.save(args.state)
    _print_status(monitor, args.json)
    return _ALARM_EXIT_CODE if monitor.alarm_ else 0


def _open_monitor(args: argparse.Namespace) -> DriftMonitor:
    if args.state and Path(args.state).exists():
        for name in (
            "reference",
            "reference_labels",
            "predictor",
            "false_alarm_rate",
            "class_names",
        ):
            if getattr(args, name) is not None:
                raise ValueError(
                    f"{args.state} exists, so --{name.replace('_', '-')} has no effect. Omit it to "
                    "resume, or choose another --state to start again."
                )
        return DriftMonitor.load(args.state)
    if args.reference is None:
        raise ValueError(
            "Pass --reference to start a stream, or an existing --state to resume one."
        )
    if not (args.files or args.state):
        raise ValueError("Pass a FILE to check, or --state to save the monitor.")
    predictor = args.predictor and SetPredictor.load(args.predictor)
    classes = predictor.schema_.column_classes if predictor else load_classes(args)
    options = get_reader_options(args)
    reference = load_logits(args.reference, args.reference_labels, class_names=classes, **options)
    monitor = DriftMonitor(predictor=predictor, input_type=args.input_type, random_state=args.seed)
    if args.false_alarm_rate is not None:
        monitor.set_params(false_alarm_rate=args.false_alarm_rate)
    with add_path_to_errors(args.reference):
        return monitor.fit(reference)


def _print_status(monitor: DriftMonitor, as_json: bool) -> None:
    changes = monitor.get_class_changes().head(_LISTED_CLASS_COUNT) if monitor.n_rows_ else None
    if as_json:
        names = ("alarm", "alarm_row", "alarm_reason", "n_rows", "n_labels", "coverage", "evidence")
        status = {name: getattr(monitor, f"{name}_") for name in names}
        print_json(
            status | {"class_changes": [] if changes is None else changes.to_dict("records")}
        )
        return
    if monitor.alarm_:
        print(
            f"Alarm at row {monitor.alarm_row_:,} of {monitor.n_rows_:,}: {monitor.alarm_reason_}."
        )
    else:
        print(f"No alarm after {monitor.n_rows_:,} rows.")
    if monitor.n_labels_:
        print(f"Coverage on {monitor.n_labels_:,} labeled rows: {monitor.coverage_:.3f}.")
    if changes is not None and monitor.alarm_:
        header = ("predicted class", "reference share", "recent share", "z-score")
        print("", format_text_table(list(changes.itertuples(index=False)), header), sep="\n")
