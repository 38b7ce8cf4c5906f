"""Train every recipe on a small long-tailed Fashion-MNIST, and tabulate accuracy and set size.

    python examples/benchmarks/recipes.py /usr/share/datasets/fashion-mnist --full

The directory holds the four IDX files, as in Debian's dataset-fashion-mnist. Images are pooled to
14 x 14, and the classes keep from 1,000 training rows down to 10. Each finished run is appended to
--out and is skipped afterwards. Without --full, four recipes train with one seed. To develop a
method, pass --validation: it scores on unused training images instead of the test images.

Sizes are mean set sizes with the threshold swept to a macro coverage of 0.9 on half of the scored
rows: LAC on the raw logits, and SetPredictor(coverage="macro"), fitted on the other half.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.nn import functional as F

from svckit import SetPredictor
from svckit._utils.tables import format_markdown_table
from svckit.metrics import size_at_coverage
from svckit_train import ArrayDataset, load_dataset, recipe_names, train
from svckit_train.data import exponential_profile
from svckit_train.recipes.pretrained import PRETRAINED_RECIPES

COUNTS = exponential_profile(10, n_max=1000, imbalance=100)
EXCLUDED = {"pretrained", "from_run", "from_scratch", *PRETRAINED_RECIPES}
COMBINATIONS = ["ldam + deferred_reweighting", "deferred_reweighting + sam", "ride(routing=0.1)"]
QUICK_RECIPES = ["cross_entropy", "balanced_softmax", "crt", "default"]
# The recipes whose results at the scale of their papers are in docs/benchmarks.md.
PUBLISHED_SCALE = {"cross_entropy", "ib_oko_mb"}


def read_images(directory, part):
    data = load_dataset(directory, part=part)
    chunks = [data.batch(rows)[0] for rows in torch.arange(len(data)).split(5000)]
    return ArrayDataset(torch.cat([F.avg_pool2d(x, 2).flatten(1) for x in chunks]), data.labels)


def sample_rows(pool, seed):
    """Return long-tailed training rows, and 400 other rows of each class for validation."""
    rng = np.random.default_rng(seed)
    by_class = [rng.permutation(np.flatnonzero(pool.labels == k)) for k in range(len(COUNTS))]
    training = np.concatenate([rows[:count] for rows, count in zip(by_class, COUNTS, strict=True)])
    validation = np.concatenate([rows[-400:] for rows in by_class])
    return pool.take(torch.from_numpy(training)), pool.take(torch.from_numpy(validation))


def make_network(seed):
    torch.manual_seed(seed)
    blocks = [nn.Sequential(nn.Linear(n, 96), nn.BatchNorm1d(96), nn.ReLU()) for n in (196, 96)]
    return nn.Sequential(*blocks, nn.Linear(96, len(COUNTS)))


def drop_pixels(x):
    """The augmentation of all recipes, since some need views."""
    return F.dropout(x, 0.1)


def measure_recipe(recipe, train_set, test_set, seed, epochs):
    options = {"epochs": epochs, "seed": seed, "augment": drop_pixels, "device": "cpu"}
    run = train(make_network(seed), train_set, recipe, progress=False, **options)
    logits, y = run.predict(test_set, batch_size=2048)
    recalls = np.bincount(y, logits.argmax(1) == y) / np.bincount(y)
    result = {"balanced": 100 * recalls.mean(), "few_shot": 100 * recalls[COUNTS < 20].mean()}
    calibration, test = np.array_split(np.random.default_rng(seed).permutation(len(y)), 2)
    priors = {"train_counts": run.train_counts, "logit_prior": run.logit_prior}
    predictors = {"lac": SetPredictor("lac"), "macro": SetPredictor(coverage="macro", **priors)}
    for name, predictor in predictors.items():
        conformity = predictor.fit(logits[calibration], y[calibration]).conformity(logits[test])
        result[name] = float(size_at_coverage(conformity, y[test], [0.9])[0])
    return result


def format_results(table):
    rows = []
    for name, runs in sorted(table.groupby("recipe"), key=lambda item: -item[1].balanced.mean()):
        accuracy = f"{runs.balanced.mean():.1f} ± {runs.balanced.std(ddof=0):.1f}"
        sizes = [f"{runs[column].mean():.2f}" for column in ("lac", "macro")]
        is_checked = "yes" if name in PUBLISHED_SCALE else ""
        rows.append([f"`{name}`", accuracy, f"{runs.few_shot.mean():.1f}", *sizes, is_checked])
    header = ["recipe", "balanced accuracy", "few-shot", "size, LAC", "size, macro"]
    return format_markdown_table(rows, [*header, "at published scale"])


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, help="the directory of Fashion-MNIST")
    parser.add_argument("--full", action="store_true", help="all recipes, with three seeds")
    parser.add_argument("--recipes", nargs="+")
    parser.add_argument("--seeds", type=int)
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--validation", action="store_true", help="do not score on test rows")
    parser.add_argument("--out", type=Path, default=Path("runs/recipes.jsonl"))
    args = parser.parse_args()

    all_names = [*sorted(set(recipe_names()) - EXCLUDED), *COMBINATIONS]
    names = args.recipes or (all_names if args.full else QUICK_RECIPES)
    seed_count = args.seeds or (3 if args.full else 1)
    setting = {"epochs": args.epochs, "rows": "validation" if args.validation else "test"}
    args.out.parent.mkdir(parents=True, exist_ok=True)
    lines = args.out.read_text().splitlines() if args.out.exists() else []
    records = [record for record in map(json.loads, lines) if setting.items() <= record.items()]
    finished = {(record["recipe"], record["seed"]) for record in records}
    pool = read_images(args.data, "train")
    test_set = None if args.validation else read_images(args.data, "test")
    for seed in range(seed_count):
        train_set, validation_set = sample_rows(pool, seed)
        for name in (name for name in names if (name, seed) not in finished):
            result = measure_recipe(name, train_set, test_set or validation_set, seed, args.epochs)
            records.append({"recipe": name, "seed": seed, **setting, **result})
            with args.out.open("a") as file:
                print(json.dumps(records[-1]), file=file)
    table = pd.DataFrame(records)
    print(f"Means of {seed_count} seeds, {args.epochs} epochs, on {setting['rows']} rows\n")
    print(format_results(table[table.recipe.isin(names) & (table.seed < seed_count)]))


if __name__ == "__main__":
    main()
