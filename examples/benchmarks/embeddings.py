"""Set sizes of EmbeddingClassifier against linear probes with TorchCP, on frozen embeddings.

    python examples/benchmarks/embeddings.py DATA [--speed] [--large]

Sizes are at equal macro and marginal coverage, with one threshold swept on the test rows. The
probes choose the settings with the smallest sets on the calibration rows, and get
TorchCP's best score at each level.
Embeddings and probe logits are kept in --cache; the first run downloads the encoders.
"""

import argparse
import time
import tracemalloc
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import torch
from scipy.stats import gmean
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import recall_score
from torch.nn.functional import interpolate, normalize
from torchcp.classification import score as torchcp_scores
from transformers import AutoModel, AutoTokenizer

from svckit import CoverageWarning, SetPredictor
from svckit._utils.tables import format_markdown_table
from svckit.heads import EmbeddingClassifier
from svckit.metrics import size_at_coverage

LEVELS = [0.7, 0.8, 0.9]
ENCODERS = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "mpnet": "sentence-transformers/all-mpnet-base-v2",
    "resnet18": "timm/resnet18.a1_in1k",
}
IMAGENET_MEAN, IMAGENET_STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[
    ..., None, None
]
TASKS = [("job_titles", "minilm"), ("food_hazards", "minilm"), ("cifar100_lt", "resnet18")]


@torch.inference_mode()
def encode(inputs, encoder):
    """Return unit-length embeddings: a text's mean token, or an image's pooled features."""
    model, batches = AutoModel.from_pretrained(ENCODERS[encoder]), []
    tokenizer = (
        AutoTokenizer.from_pretrained(ENCODERS[encoder]) if isinstance(inputs, list) else None
    )
    for start in range(0, len(inputs), 64):
        rows = inputs[start : start + 64]
        if tokenizer is None:
            images = interpolate(torch.tensor(rows).permute(0, 3, 1, 2) / 255, 128, mode="bicubic")
            pooled = model((images - IMAGENET_MEAN) / IMAGENET_STD).pooler_output
        else:
            batch = tokenizer(
                rows, padding=True, truncation=True, max_length=64, return_tensors="pt"
            )
            pooled = (model(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1)
        batches.append(normalize(pooled))
    return torch.cat(batches).numpy()


def load_task(data, cache, name, encoder):
    """Return the (embeddings, labels) of each split, and the name embeddings or None."""
    path = cache / f"{name}_{encoder}.npz"
    if not path.exists():
        if name == "cifar100_lt":
            train, test = (
                np.load(data / f"long_tail/{n}.npz") for n in ("cifar100_lt_train", "cifar100_test")
            )
            inputs, labels = (
                np.concatenate([train[key], test[key]]) for key in ("images", "labels")
            )
            split = ["train"] * len(train["labels"]) + ["calibration", "test"] * 5000
            extra = {}
        else:
            table = pd.read_csv(data / f"text/{name}.csv", keep_default_na=False)
            classes = pd.read_csv(data / f"text/{name}_classes.csv").label.tolist()
            inputs, split = table.text.tolist(), table.split.tolist()
            labels = pd.Index(classes).get_indexer(table.label)
            extra = {"class_embeddings": encode(classes, encoder)}
        np.savez(path, embeddings=encode(inputs, encoder), labels=labels, split=split, **extra)
    arrays = dict(np.load(path))
    masks = [arrays["split"] == split for split in ("train", "calibration", "test")]
    return *((arrays["embeddings"][m], arrays["labels"][m]) for m in masks), arrays.get(
        "class_embeddings"
    )


def fit_probes(train, calibration, test, names, class_count):
    """Return the test logits of the usual probe, and of the one with names if there are any."""
    (X, y), counts = train, np.bincount(train[1], minlength=class_count)

    # Centring and scaling change no optimum, but make the solver converge to it in fewer steps.
    center, scale = X.mean(axis=0), 10
    probe = LogisticRegression(max_iter=300, tol=3e-5, warm_start=True)

    def fit_logits(extra_rows, extra_labels, weight, alpha):
        weights = np.r_[np.ones(len(y)), np.full(len(extra_labels), weight)].astype(np.float32)
        probe.set_params(alpha=alpha * scale**2)
        probe.fit(scale * (np.r_[X, extra_rows] - center), np.r_[y, extra_labels], weights)
        return [probe.decision_function(scale * (rows - center)) for rows, _ in (calibration, test)]

    # Half a row at the mean gives each class without rows a finite logit.
    empty, best_size = np.flatnonzero(counts == 0), np.inf
    for alpha in (0.1, 0.03, 0.01, 0.003, 0.001):
        logits = fit_logits(np.tile(center, (len(empty), 1)), empty, 0.5, alpha)
        size = gmean(measure_torchcp(logits[0], calibration[1]))
        if size > best_size:
            break
        best_size, best_alpha, probes = size, alpha, {"probe": logits[1]}
    if names is not None:
        candidates = []
        for weight in (1, 5):
            logits = fit_logits(names, np.arange(class_count), weight, best_alpha)
            candidates += [logits, [values - np.log(counts + weight) for values in logits]]
        best = min(candidates, key=lambda c: gmean(measure_torchcp(c[0], calibration[1])))
        probes["probe with names"] = best[1]
    return probes


def measure_torchcp(logits, labels):
    torch.manual_seed(0)
    tensor, raps = (
        torch.tensor(logits, dtype=torch.float32),
        torchcp_scores.RAPS(penalty=0.01, kreg=5),
    )
    scores = torchcp_scores.LAC(), torchcp_scores.APS(), raps, torchcp_scores.SAPS()
    return np.min([size_at_coverage(-s(tensor), labels, LEVELS, "joint") for s in scores], axis=0)


def measure_balanced_accuracy(logits, labels):
    return recall_score(labels, logits.argmax(axis=1), labels=np.unique(labels), average="macro")


def measure_head(train, calibration, test, names, class_count):
    """Return the swept sizes, the balanced accuracy, and the report at alpha=0.1."""
    head = EmbeddingClassifier(range(class_count), names).fit(*train)
    predictor = SetPredictor(
        coverage="macro", train_counts=head.train_counts_, logit_prior=head.logit_prior_
    )
    predictor.fit(head.decision_function(calibration[0]), calibration[1])
    logits, labels = head.decision_function(test[0]), test[1]
    sizes = size_at_coverage(predictor.conformity(logits), labels, LEVELS, "joint")
    accuracy = measure_balanced_accuracy(logits - np.log(head.logit_prior_), labels)
    report = predictor.evaluate(logits, labels)
    median = np.median(predictor.predict(logits).sum(axis=1))
    return sizes, accuracy, f"{report.macro_coverage:.3f}, {report.mean_size:.1f}, {median:.0f}"


def print_sizes(data, cache):
    rows, sizes = [], {}
    for name, encoder in [*TASKS, ("job_titles", "mpnet"), ("food_hazards", "mpnet")]:
        *splits, names = load_task(data, cache, name, encoder)
        class_count, labels = 100 if names is None else len(names), splits[2][1]
        results = {}
        if (name, encoder) in TASKS:
            if not (path := cache / f"{name}_{encoder}_probes.npz").exists():
                np.savez(path, **fit_probes(*splits, names, class_count))
            log_counts = np.log(np.bincount(splits[0][1], minlength=class_count) + 0.5)
            for model, logits in np.load(path).items():
                accuracy = max(
                    measure_balanced_accuracy(logits - c, labels) for c in (0, log_counts)
                )
                results[model] = measure_torchcp(logits, labels), accuracy, None
            results["head"] = measure_head(*splits, None, class_count)
        if names is not None:
            results["head with names"] = measure_head(*splits, names, class_count)
        for model, (swept, accuracy, summary) in results.items():
            sizes[name, encoder, model] = swept
            rows.append(
                [
                    f"{name}, {encoder}",
                    model,
                    " / ".join(f"{s:.1f}" for s in swept),
                    accuracy,
                    summary,
                ]
            )
    header = [
        "data",
        "model",
        "size",
        "balanced accuracy",
        "alpha=0.1: macro coverage, mean, median",
    ]
    print(format_markdown_table(rows, header), end="\n\n")
    rows = []
    for candidate, baseline in [
        ("head", "probe"),
        ("head with names", "probe"),
        ("head with names", "probe with names"),
    ]:
        gains = [
            gmean(sizes[*task, baseline] / sizes[*task, candidate])
            if (*task, candidate) in sizes
            else np.nan
            for task in TASKS
        ]
        rows.append([f"{candidate} against {baseline}", *gains, gmean(gains, nan_policy="omit")])
    print(
        format_markdown_table(
            rows, ["times smaller", *(name for name, _ in TASKS), "geometric mean"]
        )
    )


def time_fit(estimator, X, y):
    start = time.perf_counter()
    estimator.fit(X, y)
    return time.perf_counter() - start


def print_speed(data, cache):
    train, *_, names = load_task(data, cache, *TASKS[0])
    seconds = time_fit(EmbeddingClassifier(range(len(names)), names), *train)
    print(f"EmbeddingClassifier.fit on {train[0].shape}: {seconds:.1f} s")
    ratio = time_fit(LogisticRegression(alpha=1.0, max_iter=300), *train) / seconds
    print(f"{ratio:.1f}x the speed of one LogisticRegression fit with the default penalty")


def print_scaling():
    generator = np.random.default_rng(0)
    means = generator.standard_normal((10_000, 768), dtype=np.float32) / 4
    labels = (10_000 * generator.random(1_000_000) ** 3).astype(int)
    with TemporaryDirectory() as directory:
        X = np.lib.format.open_memmap(
            Path(directory, "x.npy"), "w+", np.float32, (len(labels), 768)
        )
        for rows in np.array_split(np.arange(len(labels)), 100):
            X[rows] = means[labels[rows]] + generator.standard_normal(
                (len(rows), 768), dtype=np.float32
            )
        for row_count in (250_000, 1_000_000):
            tracemalloc.start()
            seconds = time_fit(EmbeddingClassifier(), X[:row_count], labels[:row_count])
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            print(f"{row_count:,} x 768, 10,000 classes: {seconds:.0f} s, {peak / 1e6:,.0f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--cache", type=Path, default=Path("runs/embeddings"))
    parser.add_argument("--speed", action="store_true", help="time the fit instead")
    parser.add_argument("--large", action="store_true", help="fit on a 3 GB memory map instead")
    args = parser.parse_args()
    args.cache.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore", CoverageWarning)
    if args.large:
        print_scaling()
    else:
        (print_speed if args.speed else print_sizes)(args.data, args.cache)
