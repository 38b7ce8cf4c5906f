"""The arguments of `svckit-train` and `svckit-train predict`."""

import argparse
from pathlib import Path

import svckit

_EXAMPLES = """examples:
  svckit-train data.csv --model sentence-transformers/all-MiniLM-L6-v2 --recipe frozen --out runs/a
  svckit-train photos/ --model facebook/dinov2-small --out runs/photos
  svckit-train predict runs/a new.csv -o sets.csv
  svckit-train train.npz --held-out test.npz --recipe "ib_oko_mb(k=3)" --model resnet32
  svckit-train cifar-100-binary/ --imbalance 100 --recipe "ldam + deferred_reweighting"
  torchrun --nproc-per-node 4 -m svckit_train photos/ --model resnet50 --workers 8
"""


def build_train_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="svckit-train",
        description="Train a classifier, calibrate its prediction sets, and print a report.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add(
        "data",
        nargs="?",
        type=Path,
        help="a table of texts and labels, a directory of class directories, an .npz file, a "
        "directory of CIFAR or MNIST-format files, or a split file of 'path label' lines",
    )
    add("--recipe", default="default", help="names joined by + (default: %(default)s)")
    add("--list-recipes", action="store_true", help="print the recipe names and exit")
    add("--out", type=Path, help="the run directory (default: runs/RECIPE)")
    add("--resume", action="store_true", help="continue the run in that directory, if there is one")
    add("--quiet", action="store_true", help="print only the report")
    add("--version", action="version", version=f"%(prog)s {svckit.__version__}")

    group = parser.add_argument_group("data")
    add = group.add_argument
    _add_input_arguments(group)
    add("--label-column", default="label", metavar="NAME", help="default: %(default)s")
    add("--split-column", metavar="NAME", help="default: split, if the table has it")
    add("--classes", type=Path, metavar="FILE", help="all class names, with or without rows")
    add(
        "--held-out",
        type=Path,
        metavar="PATH",
        help="rows to split evenly into calibration and test (default: the data's own test part, "
        "or else a random 40%% of it)",
    )
    add(
        "--validation",
        type=float,
        default=0.0,
        metavar="FRACTION",
        help="the fraction of the split rows that is used for per-epoch metrics",
    )
    add("--root", type=Path, metavar="DIRECTORY", help="where a split file's paths start")
    add("--image-size", type=int, metavar="PIXELS", help="default: the model's, or else 224")
    add("--imbalance", type=float, metavar="FACTOR", help="subsample training rows to this ratio")
    add("--profile", choices=["exponential", "step", "pareto"], default="exponential")
    add(
        "--augment",
        default="auto",
        metavar="POLICY",
        help="a policy or none (default: the recipe's, or else crop_flip for color images "
        "and crop for gray ones)",
    )

    add = parser.add_argument_group("model").add_argument
    add(
        "--model",
        help="a Hugging Face repository or directory, a timm name, mlp, small_cnn, resnet32 or "
        "bag_of_tokens (default: small_cnn for images, mlp for numbers)",
    )
    add("--pretrained", action="store_true", help="download a timm model's weights")
    add("--max-length", type=int, metavar="TOKENS", help="truncate texts (default: the model's)")

    add = parser.add_argument_group("training (the recipe sets the defaults)").add_argument
    add("--epochs", type=int)
    add("--batch-size", type=int, default=128, help="per process (default: %(default)s)")
    add("--optimizer", choices=["layerwise", "adamw", "adam", "sgd"])
    add("--lr", type=float)
    add("--weight-decay", type=float)
    add("--schedule", choices=["cosine", "step", "constant"], default="cosine")
    add("--warmup", type=float, default=0.05, metavar="FRACTION", help="default: %(default)s")
    add("--accumulate", type=int, default=1, metavar="N", help="batches per optimizer step")
    add("--clip", type=float, metavar="NORM", help="the maximum gradient norm")
    add("--device", help="default: a GPU if there is one")
    add("--precision", choices=["auto", "float32", "bfloat16", "float16"], default="auto")
    add("--workers", type=int, default=0, metavar="N", help="processes that read image files")
    add("--seed", type=int, default=0)

    add = parser.add_argument_group("results").add_argument
    add("--features", action="store_true", help="also export features and classifier weights")
    add("--alpha", type=_parse_rate, default=0.1, help="the error rate (default: %(default)s)")
    add("--coverage", choices=["marginal", "macro", "class_wise"], default="marginal")
    return parser


def build_predict_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="svckit-train predict",
        description="Write the prediction set of each new row, with a run of svckit-train.",
    )
    add = parser.add_argument
    add("run", type=Path, metavar="RUN_DIRECTORY")
    add(
        "input",
        type=Path,
        metavar="INPUT",
        help="a table of texts, an image, a directory of images, or an .npz or .npy file",
    )
    add("-o", "--output", type=Path, help=".csv, .jsonl or .npz (default: print the sets)")
    add("--alpha", type=_parse_rate, help="the error rate (default: that of the run)")
    _add_input_arguments(parser)
    add("--keep", nargs="+", metavar="COLUMN", help="table columns to copy (default: id and text)")
    add("--batch-size", type=int, default=256, help="default: %(default)s")
    add("--device", help="default: a GPU if there is one")
    add("--workers", type=int, default=0, metavar="N", help="processes that read image files")
    add("--quiet", action="store_true", help="show no progress")
    return parser


def _add_input_arguments(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--text-column", default="text", metavar="NAME", help="default: text")
    parser.add_argument("--encoding", default="utf-8", help="of a table (default: %(default)s)")
    parser.add_argument("--inputs", metavar="NAME", help="the array of inputs in an .npz file")


def _parse_rate(text: str) -> float:
    if not 0 < (rate := float(text)) < 1:
        raise argparse.ArgumentTypeError(f"must be between 0 and 1; got {text}")
    return rate
