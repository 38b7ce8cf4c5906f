"""Compare marginal and macro coverage on a bundled long-tailed example."""

__lazy_modules__ = [
    "numpy",
    "svckit._utils.tables",
    "svckit.cli._inputs",
    "svckit.cli._printing",
    "svckit.datasets",
    "svckit.evaluation",
    "svckit.files",
    "svckit.predictor",
]

import argparse

import numpy as np

from svckit._utils.tables import format_text_table
from svckit.cli import _arguments
from svckit.cli._inputs import validate_data
from svckit.cli._printing import print_json, wrap_text
from svckit.datasets import load_long_tailed_digits
from svckit.evaluation import evaluate
from svckit.files import save_logits
from svckit.predictor import SetPredictor

_SPLIT_COUNT = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _arguments.add_alpha(parser)
    _arguments.add_seed(parser)
    parser.add_argument("--save", metavar="NPZ", help="save the logits, to try the other commands")


def run(args: argparse.Namespace) -> None:
    data = load_long_tailed_digits()
    alpha = 0.1 if args.alpha is None else args.alpha
    # One split leaves a rare class about ten test rows, so pool several.
    inputs = validate_data(data)
    splits = [inputs.split_in_half(args.seed * _SPLIT_COUNT + i) for i in range(_SPLIT_COUNT)]
    labels = np.concatenate([test[1] for _, test in splits])
    reports = {}
    for coverage in ("marginal", "macro"):
        predictor = SetPredictor(alpha=alpha, coverage=coverage, **inputs.class_metadata)
        sets = [predictor.fit(*calibration).predict(test[0]) for calibration, test in splits]
        reports[coverage] = evaluate(np.concatenate(sets), labels, classes=data.class_names)
    if args.save:
        save_logits(args.save, **data.arrays())

    marginal, macro = reports.values()
    counts = np.asarray(data.train_counts).tolist()
    if args.json:
        keys = ("coverage", "macro_coverage", "mean_size", "class_coverage")
        results = {
            name: {key: np.asarray(getattr(report, key)).tolist() for key in keys}
            for name, report in reports.items()
        }
        print_json({"classes": macro.classes, "train_counts": counts, **results})
        return
    rows = [
        *zip(macro.classes, counts, marginal.class_coverage, macro.class_coverage, strict=True),
        ("", "", "", ""),
        ("over all rows", "", marginal.coverage, macro.coverage),
        ("mean over classes", "", marginal.macro_coverage, macro.macro_coverage),
        ("labels per set", "", marginal.mean_size, macro.mean_size),
    ]
    print(
        wrap_text(
            f"A classifier was trained on {counts[0]} zeros down to {counts[-1]} nines. Its "
            f"sets should contain the true digit with probability {1 - alpha:.1%}. Measured "
            f"coverage over {_SPLIT_COUNT} random splits of {len(data.logits)} held-out images:"
        ),
        format_text_table(rows, ("digit", "training rows", "marginal", "macro")),
        wrap_text(
            "Marginal coverage meets the target over all rows, so common classes dominate. "
            "Macro coverage also meets it in the mean over classes, which weights them equally."
        ),
        f"Next: svckit report {args.save or 'YOUR_LOGITS.npz'}",
        sep="\n\n",
    )
