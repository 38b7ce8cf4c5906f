"""Train ResNet-32 on CIFAR-100-LT with each method's published settings, and with the default.

    python examples/benchmarks/published.py DATA --full --jobs 4
    python examples/benchmarks/published.py DATA --full --methods default --seeds 0 1 2

Without --full, it checks one method for one epoch on a ninth of the rows. A full run takes
minutes on a GPU and hours on a CPU core. Each run writes a JSON file to --out and is skipped
afterwards; with --checkpoints an interrupted run also resumes. The table shows all runs in --out.

Of the 10,000 test images, 2,500 are validation rows, 2,500 calibrate and 5,000 are scored.
"Adjusted" is the top-1 accuracy after dividing by the run's logit prior. Sizes are mean set sizes
at a macro coverage of 0.9, for LAC and for SetPredictor(coverage="macro").
"""

import argparse
import copy
import json
import math
import multiprocessing
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch.nn import functional as F

from svckit import SetPredictor
from svckit._utils.tables import format_markdown_table
from svckit.metrics import balanced_accuracy, size_at_coverage
from svckit_train import load_dataset, make_model, train
from svckit_train.augment import crop_flip
from svckit_train.data import take

VALIDATION, CALIBRATION, TEST = np.s_[0::4, 2::4, 1::2]
COVERAGES = [0.7, 0.8, 0.9]


class ReferenceSGD(torch.optim.SGD):
    """SGD that also decays biases and BatchNorm gains, as the authors' code does."""

    capturable = True
    nesterov = False

    def __init__(self, groups, **options):
        parameters = [parameter for group in groups for parameter in group["params"]]
        super().__init__(parameters, momentum=0.9, nesterov=self.nesterov, fused=True, **options)


class NesterovSGD(ReferenceSGD):
    capturable = True
    nesterov = True


def decay_tenfold(progress):
    return 0.1 ** ((progress >= 0.8) + (progress >= 0.9))


def crop_flip_rotate(images):
    """The policy of RIDE and SADE: crop, flip, and rotate by up to 15 degrees."""
    angles = images.new_empty(len(images)).uniform_(-math.pi / 12, math.pi / 12)
    cos, sin, zero = angles.cos(), angles.sin(), torch.zeros_like(angles)
    matrices = torch.stack([cos, -sin, zero, sin, cos, zero], 1).view(-1, 2, 3)
    grid = F.affine_grid(matrices, images.shape, align_corners=False)
    return F.grid_sample(crop_flip(images), grid, "nearest", align_corners=False)


crop_flip_rotate.capturable = True

LDAM = {
    "optimizer": ReferenceSGD,
    "lr": 0.1,
    "weight_decay": 2e-4,
    "schedule": "step",
    "warmup": 5 / 200,
    "augment": "crop_flip",
}
EXPERTS = LDAM | {
    "optimizer": NesterovSGD,
    "weight_decay": 5e-4,
    "augment": crop_flip_rotate,
    "width": (16, 24, 48),
}
CONTRASTIVE = LDAM | {"schedule": decay_tenfold, "augment": "autoaugment", "batch_size": 256}
GLMC = LDAM | {"lr": 0.01, "weight_decay": 5e-3, "schedule": "cosine", "batch_size": 64}
SECOND_STAGES = {"crt": "crt(length=0.05)", "lws": "lws(length=0.05)"}

# Each method's recipe, settings and published top-1 accuracy.
METHODS = {
    "cross_entropy": ("cross_entropy", LDAM, 38.3),
    "cross_entropy_autoaugment": ("cross_entropy", LDAM | {"augment": "autoaugment"}, None),
    "ib_oko_mb": ("ib_oko_mb", LDAM, None),
    "ldam_drw": ("ldam + deferred_reweighting", LDAM, 42.0),
    "ldam_drw_sam": ("ldam + deferred_reweighting + sam(rho=0.8)", LDAM, 45.4),
    "cmo": ("cmo", LDAM, 43.9),
    "ride": ("ride(branch=5)", EXPERTS, 48.6),
    "sade": ("sade(branch=5)", EXPERTS | {"schedule": decay_tenfold}, 49.8),
    "bcl": (
        "balanced_contrastive(fit_weight=2, strength=0.6, temperature=0.1)",
        CONTRASTIVE | {"lr": 0.15, "weight_decay": 5e-4},
        51.9,
    ),
    "proco": ("proco", CONTRASTIVE | {"lr": 0.3}, 52.8),
    "glmc": ("glmc", GLMC, None),  # The published 55.9 is for a network four times as wide.
    "default": ("default", {}, None),
    "default_oko": ("default + ib_oko_mb", {}, None),
}
PUBLISHED = {name: top1 for name, (*_, top1) in METHODS.items()} | {"crt": 43.0, "lws": 43.0}


def evaluate_run(run, test_set):
    logits, y = run.predict(test_set, batch_size=1000)
    adjusted = logits - np.log(run.logit_prior)
    result = {
        "validation": balanced_accuracy(logits[VALIDATION], y[VALIDATION]),
        "top1": balanced_accuracy(logits[TEST], y[TEST]),
        "adjusted": balanced_accuracy(adjusted[TEST], y[TEST]),
        "seconds": [round(record["seconds"], 3) for record in run.history[-3:]],
    }
    priors = {"train_counts": run.train_counts, "logit_prior": run.logit_prior}
    predictors = {"lac": SetPredictor("lac"), "macro": SetPredictor(coverage="macro", **priors)}
    for name, predictor in predictors.items():
        conformity = predictor.fit(logits[CALIBRATION], y[CALIBRATION]).conformity(logits[TEST])
        result[name] = size_at_coverage(conformity, y[TEST], COVERAGES).tolist()
    return result


def run_method(name, seed, args):
    """Train one method with one seed, and write its results and those of its second stages."""
    path = args.out / f"{name}-{seed}.json"
    if path.exists():
        return
    torch.backends.cudnn.benchmark = True
    torch.manual_seed(seed)
    train_set, test_set = (
        load_dataset(args.data / "long_tail" / f"cifar100_{part}.npz")
        for part in ("lt_train", "test")
    )
    if not args.full:
        train_set, test_set = (take(d, np.arange(0, len(d), 9)) for d in (train_set, test_set))
    recipe, settings, _ = METHODS[name]
    settings = {"epochs": args.epochs, "seed": seed, "progress": False, **settings}
    model, start = make_model("resnet32", 100, width=settings.pop("width", 16)), time.time()
    checkpoints = {"out": path.with_suffix(""), "resume": True} if args.checkpoints else {}
    run = train(model, train_set, recipe, **settings, **checkpoints)
    results = {name: evaluate_run(run, test_set) | {"total_seconds": time.time() - start}}
    for label, stage in SECOND_STAGES.items() if name == "cross_entropy" else ():
        options = {key: settings[key] for key in ("epochs", "seed", "augment", "progress")}
        second = train(copy.deepcopy(run.model), train_set, f"pretrained + {stage}", **options)
        results[label] = evaluate_run(second, test_set)
    common = {"seed": seed, "epochs": args.epochs}
    print(f"{name}, seed {seed}: top-1 {results[name]['top1']:.3f}", flush=True)
    path.write_text(json.dumps([{"method": key} | common | results[key] for key in results]))


def format_results(directory):
    records = [row for path in directory.glob("*.json") for row in json.loads(path.read_text())]
    rows = []
    for (method, epochs), runs in pd.DataFrame(records).groupby(["method", "epochs"]):
        top1 = " / ".join(f"{value:.1f}" for value in 100 * runs.sort_values("seed").top1)
        sizes = (f"{np.mean(runs[name].tolist(), 0)[-1]:.1f}" for name in ("lac", "macro"))
        adjusted = f"{100 * runs.adjusted.mean():.1f}"
        rows.append([method, epochs, PUBLISHED.get(method) or "", top1, adjusted, *sizes])
    header = ["method", "epochs", "published", "top-1 by seed", "adjusted", "LAC", "macro"]
    return format_markdown_table(rows, header)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--full", action="store_true", help="all rows, methods and epochs")
    parser.add_argument("--methods", nargs="+", choices=METHODS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--jobs", type=int, default=1, help="concurrent processes")
    parser.add_argument("--checkpoints", action="store_true", help="save every epoch")
    parser.add_argument("--out", type=Path)
    args = parser.parse_args()
    args.epochs = args.epochs or (200 if args.full else 1)
    args.out = args.out or Path("runs") / ("published" if args.full else "published-check")
    args.out.mkdir(parents=True, exist_ok=True)
    names = args.methods or (METHODS if args.full else ["cross_entropy"])
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
        futures = [pool.submit(run_method, name, s, args) for name in names for s in args.seeds]
    for error in filter(None, (future.exception() for future in futures)):
        traceback.print_exception(error)
    print(format_results(args.out))
