"""Groups of arguments that several commands share."""

import argparse
import re
from typing import Any


def select_given(args: argparse.Namespace, *names: str) -> dict:
    """Return the named arguments that were given, so that the others keep the library's default."""
    return {name: value for name in names if (value := getattr(args, name)) is not None}


def parse_list(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _parse_seed(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be a non-negative integer, not {text!r}")
    return int(text)


FILE_HELP = "logits or probabilities: .npz, .npy, .pt, .safetensors, .mat, .parquet, .jsonl or .csv"
LIST_OPTION: dict[str, Any] = {"type": parse_list, "action": "extend", "metavar": "A,B"}


ESTIMATOR_NAMES = ("logistic", "random_forest", "gradient_boosting", "embedding")


class _AlphaAction(argparse.Action):
    """Store a rate, or collect CLASS=RATE pairs in a dict. Class names may contain , and =."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: object,
        option_string: str | None = None,
    ) -> None:
        text = str(values)
        pattern = r"\s*(.+?)\s*=\s*([\d.eE+-]+)\s*(?:,|$)"
        try:
            if "=" not in text:
                namespace.alpha = float(text)
                return
            if re.sub(pattern, "", text):
                raise ValueError(text)
            rates = {name: float(rate) for name, rate in re.findall(pattern, text)}
        except ValueError:
            parser.error(f"--alpha must be a rate such as 0.1, or CLASS=RATE pairs; got {text!r}")
        namespace.alpha = (namespace.alpha if isinstance(namespace.alpha, dict) else {}) | rates


def add_alpha(
    group: argparse._ActionsContainer, default: str = "0.1", *, per_class: bool = False
) -> None:
    text = f"the error rate: 0.1 requests 90%% coverage (default: {default})"
    if per_class:
        text += "; or a rate for each class, as in fraud=0.05,legit=0.2"
        group.add_argument("--alpha", action=_AlphaAction, metavar="A", help=text)
    else:
        group.add_argument("--alpha", type=float, metavar="A", help=text)


def add_confidence(group: argparse._ActionsContainer) -> None:
    text = "the probability that this one calibration reaches the target"
    group.add_argument("--confidence", type=float, metavar="C", help=text)


def add_unknown_label(group: argparse._ActionsContainer) -> None:
    text = "an extra label for the classes without a column"
    group.add_argument("--unknown-label", metavar="NAME", help=text)


def add_hierarchy(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--hierarchy",
        metavar="FILE",
        help="answer with tree nodes: a table of classes and their ancestors, finest first, or a "
        "JSON object from child to parent",
    )
    group.add_argument("--max-nodes", type=int, metavar="N", help="nodes per answer (default: 5)")


def add_seed(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--seed", type=_parse_seed, default=0, metavar="N", help="the random seed (default: 0)"
    )


def add_input_type(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--input-type",
        choices=("auto", "logits", "probabilities", "percentages", "one_vs_rest"),
        default="auto",
        help="the scale of the scores (default: auto, from their range and row sums)",
    )


def add_method_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("method")
    group.add_argument(
        "--method",
        default="auto",
        metavar="NAME",
        help="lac, aps, raps, saps, pas, top_k, avg_k and more (default: auto)",
    )
    target = group.add_mutually_exclusive_group()
    add_alpha(target, per_class=True)
    target.add_argument("--size", type=float, metavar="S", help="target this mean set size instead")
    target.add_argument(
        "--precision",
        type=float,
        metavar="P",
        help="instead of sets, give one label or abstain, so that this fraction is correct",
    )
    add_confidence(group)
    group.add_argument(
        "--coverage",
        default="marginal",
        metavar="NAME",
        help="marginal: over all rows (default); macro: also in the mean over classes; "
        "class_wise: for every class; and more",
    )
    group.add_argument(
        "--no-marginal", action="store_true", help="with macro: only the mean over classes"
    )
    add_unknown_label(group)
    group.add_argument(
        "--adjust", **LIST_OPTION, help="corrections to the logits, such as temperature"
    )
    group.add_argument("--no-empty", action="store_true", help="give every row at least one label")
    group.add_argument("--no-randomize", action="store_true", help="use deterministic scores")
    add_input_type(group)
    add_seed(group)
    add_hierarchy(parser.add_argument_group("class tree"))
    group = parser.add_argument_group("raw features")
    group.add_argument(
        "--estimator",
        choices=ESTIMATOR_NAMES,
        help="FILE holds features instead of logits: train this classifier too",
    )
    group.add_argument("--cv", type=int, metavar="N", help="folds of cross-conformal prediction")


def add_data_files(parser: argparse.ArgumentParser, *, has_test: bool) -> None:
    """Add the files that accompany a file of labeled logits, and the reader's options."""
    group = parser.add_argument_group("data")
    group.add_argument("--labels", metavar="FILE", help="the labels, if FILE has none")
    if has_test:
        group.add_argument(
            "--test",
            action="append",
            metavar="FILE",
            help="test on this file and calibrate on all of FILE, instead of splitting FILE",
        )
        group.add_argument("--test-labels", metavar="FILE", help="the labels of --test")
    group.add_argument("--counts", metavar="FILE", help="training rows per class: a list or table")
    group.add_argument("--counts-column", metavar="NAME", help="the column of --counts to read")
    group.add_argument(
        "--class-names",
        metavar="FILE|A,B",
        help="the classes in column order: a file with one per line, or a list",
    )
    group.add_argument(
        "--no-check-columns",
        action="store_true",
        help="accept labels that match a permutation of the columns better than their own",
    )
    add_reader_options(parser)


def add_reader_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("ambiguous files (the error names the option that it needs)")
    group.add_argument("--label-column", metavar="NAME", help="the column or array of true classes")
    group.add_argument(
        "--id-column", metavar="NAME", help="the column or array that names the rows"
    )
    group.add_argument(
        "--class-columns", **LIST_OPTION, help="names, FIRST:LAST or a pattern: 'logit_*'"
    )
    group.add_argument("--ignore-columns", **LIST_OPTION, help="columns that are not classes")
    group.add_argument(
        "--header", action=argparse.BooleanOptionalAction, help="whether the table has a header"
    )
    group.add_argument("--encoding", metavar="NAME", help="of text files (default: utf-8)")
    group.add_argument("--key", metavar="NAME", help="the array that holds the logits")
    group.add_argument(
        "--split",
        **LIST_OPTION,
        help="keep the rows with these values in the array or column 'split'",
    )
    group.add_argument(
        "--max-gib", type=float, metavar="N", help="reject larger files (default: 64)"
    )
