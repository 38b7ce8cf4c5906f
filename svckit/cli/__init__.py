"""The ``svckit`` command.

A command is a module in `COMMANDS`, with ``add_arguments(parser)`` and ``run(args)``. Its
docstring is its help text. It imports the library lazily, so that ``--help`` is fast.
"""

__lazy_modules__ = ["svckit.validation"]

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence

from svckit import __version__
from svckit.cli import compare, demo, evaluate, fit, monitor, predict, report
from svckit.cli._startup import reduce_startup_time
from svckit.validation import InputError

COMMANDS = (demo, report, evaluate, compare, fit, predict, monitor)

#: The argument for each library parameter that has a different name.
_ARGUMENT_NAMES = {
    "check_columns": "no_check_columns",
    "classes": "class_names",
    "random_state": "seed",
    "train_counts": "counts",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command in the current process.

    Parameters
    ----------
    argv : sequence of str, optional
        The arguments after ``svckit``; by default those of the process.

    Returns
    -------
    int
        0 on success, 1 for an invalid file or value, 3 for an alarm of ``monitor``, 130 after an
        interrupt, and 141 if standard output was closed.

    Raises
    ------
    SystemExit
        With code 2 for invalid usage, and 0 after ``--help`` or ``--version``.
    """
    args = _make_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for class names on a non-UTF-8 console
    if argv is not None:
        return _run_command(args)
    with reduce_startup_time():
        return _run_command(args)


def _run_command(args: argparse.Namespace) -> int:
    shown: set[str] = set()

    def show_warning(message: Warning | str, *_: object, **__: object) -> None:
        if str(message) not in shown:
            shown.add(str(message))
            _print_message("warning", str(message))

    with warnings.catch_warnings():
        warnings.simplefilter("always", UserWarning)
        warnings.showwarning = show_warning
        try:
            exit_code = args.run(args) or 0
            sys.stdout.flush()
        except BrokenPipeError:  # a reader such as `head` has exited
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        except KeyboardInterrupt:
            return 130
        except (ValueError, TypeError, OSError, MemoryError) as error:
            if args.traceback:
                raise
            _print_message("error", _format_error(error, args))
            return 1
    return exit_code


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="svckit",
        description="Turn saved logits into sets of labels with a coverage guarantee.",
        epilog="To start, run `svckit demo`, then `svckit report FILE` on your own logits.",
    )
    parser.add_argument("--version", action="version", version=f"svckit {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in COMMANDS:
        description = module.__doc__ or ""
        command = commands.add_parser(
            module.__name__.rpartition(".")[2],
            help=description.partition("\n")[0],
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.add_argument("--json", action="store_true", help="print JSON")
        command.add_argument("--traceback", action="store_true", help="print an error's traceback")
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def _format_error(error: Exception, args: argparse.Namespace) -> str:
    """Return the unchanged message, with its file and the flag of the parameter that it names."""
    message = str(error)
    if isinstance(error, MemoryError):
        message = f"Out of memory. {error}"
    elif isinstance(error, OSError) and error.filename:
        message = f"{error.filename}: {error.strerror}."
    elif isinstance(error, InputError) and error.parameter:
        name = _ARGUMENT_NAMES.get(error.parameter, error.parameter)
        message += f" (See --{name.replace('_', '-')}.)" if name in args else ""
    return ": ".join([*getattr(error, "__notes__", ()), message])


def _print_message(severity: str, message: str) -> None:
    print(f"svckit: {severity}: {' '.join(message.split())}", file=sys.stderr)
