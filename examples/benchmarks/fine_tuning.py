"""Set size and balanced accuracy of the pretrained recipes, against a linear probe.

    python examples/benchmarks/fine_tuning.py DATA
    python examples/benchmarks/fine_tuning.py DATA --task job_titles --rows 0 --seeds 3

The first command is a small check for a CPU. The second uses every row, and needs a GPU.

`SetPredictor(coverage="macro")` is fitted on the calibration rows. Its threshold is then swept on
the test rows until macro and marginal coverage both reach 0.7, 0.8 and 0.9. The gain is the
geometric mean, over levels and seeds, of the frozen head's size divided by the recipe's.
"""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np
import torch
from scipy.stats import gmean
from sklearn.metrics import recall_score
from torch import nn
from torch.nn import functional as F

from svckit import CoverageWarning, SetPredictor
from svckit._utils.tables import format_markdown_table
from svckit.metrics import size_at_coverage
from svckit.validation import compute_class_prior
from svckit_train import load_dataset, make_model, split_dataset, train
from svckit_train._inference import compute_features
from svckit_train._runtime.devices import choose_device
from svckit_train.data import labels_of, load_parts, prepare_dataset, split_rows, take

LEVELS = [0.7, 0.8, 0.9]
MODELS = {
    "food_hazards": "sentence-transformers/all-MiniLM-L6-v2",
    "job_titles": "sentence-transformers/all-MiniLM-L6-v2",
    "cifar100_lt": "facebook/dinov2-small",
}


def load_task(directory, task, row_limit):
    """Return the training, calibration and test rows, and the number of classes."""
    if task == "cifar100_lt":
        held_out = load_dataset(directory / "long_tail/cifar100_test.npz")
        halves = split_dataset(held_out, validation=0, calibration=0.5, test=0.5)
        parts = [load_dataset(directory / "long_tail/cifar100_lt_train.npz"), *halves[2:]]
        class_count = 100
    else:
        by_name = load_parts(directory / f"text/{task}.csv")
        parts = [by_name[name] for name in ("train", "calibration", "test")]
        class_count = len(parts[0].class_names)
    if row_limit:
        rng = np.random.default_rng(0)
        parts = [take(part, rng.permutation(len(part))[:row_limit]) for part in parts]
    return parts, class_count


def fit_softmax_regression(x, y, class_count, penalty):
    layer = nn.Linear(x.shape[1], class_count, device=x.device)
    optimizer = torch.optim.LBFGS(layer.parameters(), max_iter=150, line_search_fn="strong_wolfe")

    def compute_loss():
        optimizer.zero_grad()
        squares = layer.weight.square().sum() + 0.1 * layer.bias.square().sum()
        loss = F.cross_entropy(layer(x), y) + penalty / len(x) / 2 * squares
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    return layer.requires_grad_(False)


def run_linear_probe(model, parts, class_count):
    """Return the held-out logits of softmax regression, with the penalty of least log loss."""
    device, labels = choose_device(), labels_of(parts[0])
    features = [compute_features(model, prepare_dataset(part, model)).to(device) for part in parts]
    center, scale = features[0].mean(0), features[0].var(0).sum().sqrt()
    x, *held_out = ((rows - center) / scale for rows in features)
    y = torch.from_numpy(labels).to(device)
    fit_rows, validation_rows, *_ = split_rows(labels, validation=0.2, calibration=0, test=0)

    def compute_validation_loss(penalty):
        probe = fit_softmax_regression(x[fit_rows], y[fit_rows], class_count, penalty)
        return F.cross_entropy(probe(x[validation_rows]), y[validation_rows]).item()

    penalty = min([0.003, 0.01, 0.03, 0.1, 0.3, 1], key=compute_validation_loss)
    probe = fit_softmax_regression(x, y, class_count, penalty)
    prior = compute_class_prior(np.bincount(labels, minlength=class_count))
    return [probe(rows).cpu().numpy() for rows in held_out], prior


def evaluate_logits(logits, logit_prior, parts, seed):
    """Return the swept set sizes and the balanced accuracy on the test rows."""
    train_labels, cal_labels, test_labels = map(labels_of, parts)
    counts = np.bincount(train_labels, minlength=len(logit_prior))
    predictor = SetPredictor(
        coverage="macro", train_counts=counts, logit_prior=logit_prior, random_state=seed
    ).fit(logits[0], cal_labels)
    sizes = size_at_coverage(predictor.conformity(logits[1]), test_labels, LEVELS, macro="joint")
    predicted = (logits[1] - np.log(logit_prior)).argmax(1)
    accuracy = recall_score(test_labels, predicted, labels=np.unique(test_labels), average="macro")
    return sizes, accuracy


def run_recipe(args, recipe, parts, class_count, seed):
    """Return the sizes, the balanced accuracy and the training time of one run."""
    torch.manual_seed(seed)
    name = args.model or MODELS[args.task]
    options = {"pretrained": True} | ({"image_size": args.image_size} if args.image_size else {})
    model = make_model(name, class_count, **options).to(choose_device())
    start = time.perf_counter()
    if recipe == "probe":
        logits, logit_prior = run_linear_probe(model, parts, class_count)
        seconds = time.perf_counter() - start
    else:
        epochs = args.epochs or (2 if args.rows else None)
        run = train(model, parts[0], recipe, epochs=epochs, seed=seed, progress=False)
        seconds = time.perf_counter() - start
        logits, logit_prior = [run.predict(part)[0] for part in parts[1:]], run.logit_prior
    return *evaluate_logits(logits, logit_prior, parts, seed), seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="the directory with text/ and long_tail/")
    parser.add_argument("--task", choices=MODELS, default="food_hazards")
    parser.add_argument("--model", help="default: MiniLM for text, DINOv2-small for images")
    parser.add_argument("--image-size", type=int, help="default: the model's")
    parser.add_argument("--recipes", nargs="+", default=["probe", "frozen", "default"])
    parser.add_argument("--rows", type=int, default=250, help="per part; 0 for all")
    parser.add_argument("--epochs", type=int, help="default: the recipe's, or 2 with --rows")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--first-seed", type=int, default=0)
    args = parser.parse_args()
    warnings.simplefilter("ignore", CoverageWarning)
    parts, class_count = load_task(args.data, args.task, args.rows)

    results = {}
    for recipe in args.recipes:
        # The probe and the frozen head do not depend on the seed.
        seed_count = 1 if recipe in ("probe", "frozen") else args.seeds
        results[recipe] = []
        for seed in range(args.first_seed, args.first_seed + seed_count):
            results[recipe].append(run_recipe(args, recipe, parts, class_count, seed))
            sizes, accuracy, seconds = results[recipe][-1]
            print(
                f"{recipe}, seed {seed}: {sizes.round(3)} {accuracy:.4f} {seconds:.0f} s",
                flush=True,
            )
    reference = results.get("frozen", results[args.recipes[0]])[0][0]
    rows = []
    for recipe, runs in results.items():
        sizes, accuracies, seconds = map(np.array, zip(*runs, strict=True))
        gains = gmean(reference / sizes, axis=1)
        rows.append(
            [
                recipe,
                " / ".join(f"{size:.3g}" for size in gmean(sizes)),
                f"{gmean(gains):.2f}x ({gains.min():.2f} to {gains.max():.2f})",
                f"{accuracies.mean():.3f}",
                f"{seconds.mean():.0f}",
            ]
        )
    header = ["recipe", "size at 0.7 / 0.8 / 0.9", "gain (range)", "balanced accuracy", "seconds"]
    print(
        f"\n{args.task}, {len(parts[0]):,} training rows\n\n{format_markdown_table(rows, header)}"
    )


if __name__ == "__main__":
    main()
