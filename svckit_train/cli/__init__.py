"""The `svckit-train` command."""

# Lazy imports keep `svckit-train --help` from loading torch.
__lazy_modules__ = ["svckit_train.cli.predict", "svckit_train.cli.run", "svckit_train.recipes"]
__all__ = ["main"]

import sys
import warnings
from collections.abc import Sequence

from svckit_train import require_extra
from svckit_train.cli.parser import build_predict_parser, build_train_parser
from svckit_train.cli.predict import write_prediction_sets
from svckit_train.cli.run import train_and_report
from svckit_train.recipes import recipe_names


def main(argv: Sequence[str] | None = None) -> int:
    """Run `svckit-train` with the given arguments, and return its exit status."""
    argv = list(sys.argv[1:] if argv is None else argv)
    is_predict = argv[:1] == ["predict"]
    parser = build_predict_parser() if is_predict else build_train_parser()
    args = parser.parse_args(argv[is_predict:])
    try:
        require_extra()
        with warnings.catch_warnings():
            warnings.showwarning = _print_warning
            if is_predict:
                write_prediction_sets(args)
            elif args.list_recipes:
                print("\n".join(recipe_names()))
            elif args.data is None:
                parser.error("the path of the data is required")
            else:
                train_and_report(args)
    except (FloatingPointError, ImportError, OSError, TypeError, ValueError) as error:
        print(f"svckit-train: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        hint = "" if is_predict else " Add --resume to the command to continue."
        print(f"svckit-train: interrupted.{hint}", file=sys.stderr)
        return 130
    return 0


def _print_warning(message: Warning | str, *details: object, **options: object) -> None:
    print(f"svckit-train: warning: {message}", file=sys.stderr)
