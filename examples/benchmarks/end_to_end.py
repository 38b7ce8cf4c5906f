"""Mean set size at equal macro coverage, from training to sets, against tuned cross-entropy.

    python examples/benchmarks/end_to_end.py DATA --full --jobs 8

The baseline gets the best optimizer settings of a grid, selected with one seed on the calibration
rows, and then TorchCP's best score at each coverage. `ib_oko_mb` gets the same settings, and the
default recipe none. On images all runs crop and flip; on tokens, a second baseline has the default
recipe's token dropout. Each run writes a JSON file to --out and is skipped afterwards.
Without --full, only `job_titles` trains, with one seed and one grid point.
"""

import argparse
import json
import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
from scipy.stats import gmean
from torchcp.classification.score import APS, LAC, RAPS, SAPS

from svckit import CoverageWarning, SetPredictor
from svckit._utils.tables import format_markdown_table
from svckit.metrics import size_at_coverage
from svckit_train import load_dataset, make_model, train
from svckit_train.augment import drop_tokens
from svckit_train.data import load_parts, take

COVERAGES = [0.7, 0.8, 0.9]
TEXT_GRID = [{"lr": lr, "weight_decay": wd} for lr in (3e-3, 1e-2, 3e-2) for wd in (0.02, 0.1, 0.3)]
TEXT_GRID.append({"lr": 1.5e-3, "weight_decay": 0.02})
IMAGE_GRID = [
    *({"lr": lr, "weight_decay": wd} for lr, wd in [(0.01, 0.3), (0.03, 0.1), (0.03, 0.3)]),
    *({"lr": lr, "weight_decay": wd} for lr, wd in [(0.06, 0.05), (0.12, 0.025)]),
    {"optimizer": "sgd", "lr": 0.2, "weight_decay": 2e-3},
]
GRIDS = {"job_titles": TEXT_GRID, "packages": TEXT_GRID, "cifar100_lt": IMAGE_GRID}


def load_task(name, directory):
    """Return the training, calibration and test sets, the model, and the options of `train`."""
    if name == "cifar100_lt":
        test_set = load_dataset(directory / "cifar100_test.npz")
        halves = [take(test_set, np.arange(start, len(test_set), 2)) for start in (0, 1)]
        parts = [load_dataset(directory / "cifar100_lt_train.npz"), *halves]
        return parts, make_model("small_cnn", 100, width=16), {"epochs": 20}
    splits = load_parts(directory / f"{name}.npz", inputs="tokens")
    parts = [splits[key] for key in ("train", "calibration", "test")]
    class_count = 1 + max(int(part.labels.max()) for part in parts)
    token_count = 1 + max(int(part.inputs.max()) for part in parts)
    model = make_model("bag_of_tokens", class_count, n_tokens=token_count)
    return parts, model, {"epochs": 15, "device": "cpu"}


def compute_torchcp_sizes(logits, y):
    """Return the smallest size of TorchCP's scores at each coverage."""
    torch.manual_seed(0)
    scores = LAC(), APS(), RAPS(penalty=0.01, kreg=5), SAPS()
    sizes = [size_at_coverage(-score(torch.tensor(logits)), y, COVERAGES) for score in scores]
    return np.min(sizes, axis=0).tolist()


def measure_run(args, name, recipe, seed, settings):
    """Train once, and return the set sizes and the top-1 accuracy."""
    values = [getattr(value, "__name__", value) for value in settings.values()]
    path = args.out / f"{'-'.join(map(str, [name, recipe, seed, *values]))}.json"
    if path.exists():
        return json.loads(path.read_text())
    warnings.simplefilter("ignore", CoverageWarning)
    torch.manual_seed(seed)
    parts, model, options = load_task(name, args.data / "long_tail")
    run = train(model, parts[0], recipe, seed=seed, progress=False, **options, **settings)
    calibration, (logits, y) = (run.predict(part, batch_size=1000) for part in parts[1:])
    priors = {"train_counts": run.train_counts, "logit_prior": run.logit_prior}
    conformity = SetPredictor(coverage="macro", **priors).fit(*calibration).conformity(logits)
    result = {"svckit": size_at_coverage(conformity, y, COVERAGES).tolist()}
    result["top1"] = np.mean(logits.argmax(1) == y)
    if recipe == "cross_entropy":
        result["selection"] = gmean(compute_torchcp_sizes(*calibration))
        result["torchcp"] = compute_torchcp_sizes(logits, y)
    path.write_text(json.dumps(result))
    return result


def measure_task(name, args, pool):
    """Return the results of each training method, by seed."""
    submit, is_image = partial(pool.submit, measure_run, args, name), name == "cifar100_lt"
    seeds = range(args.seeds)
    futures = {"default": [submit("default", seed, {}) for seed in seeds]}
    baselines = {
        "cross_entropy": {"augment": "crop_flip"} if is_image else {},
        "cross_entropy, same augmentation": {"augment": "crop_flip" if is_image else drop_tokens},
    }
    for label, policy in baselines.items():
        grid = [settings | policy for settings in GRIDS[name][: None if args.full else 1]]
        trials = [submit("cross_entropy", 0, settings) for settings in grid]
        best = grid[np.argmin([trial.result()["selection"] for trial in trials])]
        print(f"{name}, {label}: {best}", flush=True)
        futures[label] = [submit("cross_entropy", seed, best) for seed in seeds]
        if label == "cross_entropy":
            futures["ib_oko_mb"] = [submit("ib_oko_mb", seed, best) for seed in seeds]
        # On images, the second baseline reads the files of the first.
        for future in futures[label]:
            future.result()
    return {label: [future.result() for future in each] for label, each in futures.items()}


def format_results(results):
    def collect(label, key):
        return np.array([[run[key] for run in task[label]] for task in results.values()])

    rows = []
    for label, sets in [
        ("cross_entropy", "torchcp"),
        ("cross_entropy, same augmentation", "torchcp"),
        ("cross_entropy", "svckit"),
        ("cross_entropy, same augmentation", "svckit"),
        ("ib_oko_mb", "svckit"),
        ("default", "svckit"),
    ]:
        gains = gmean(collect("cross_entropy", "torchcp") / collect(label, sets), axis=(0, 2))
        sizes = [" / ".join(f"{x:.1f}" for x in row) for row in gmean(collect(label, sets), axis=1)]
        gain = f"{gmean(gains):.2f} ({gains.min():.2f} to {gains.max():.2f})"
        top1 = " / ".join(f"{value:.3f}" for value in collect(label, "top1").mean(1))
        rows.append([label, sets, *sizes, gain, top1])
    return format_markdown_table(rows, ["training", "sets", *results, "times smaller", "top-1"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--full", action="store_true", help="all data sets, grids and seeds")
    parser.add_argument("--tasks", nargs="+", choices=GRIDS)
    parser.add_argument("--seeds", type=int)
    parser.add_argument("--jobs", type=int, default=1, help="concurrent processes")
    parser.add_argument("--out", type=Path, default=Path("runs/end_to_end"))
    args = parser.parse_args()
    args.seeds = args.seeds or (3 if args.full else 1)
    args.out.mkdir(parents=True, exist_ok=True)
    names = args.tasks or (GRIDS if args.full else ["job_titles"])
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
        print(format_results({name: measure_task(name, args, pool) for name in names}))
