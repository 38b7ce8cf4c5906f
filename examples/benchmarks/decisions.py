"""SelectivePredictor, HierarchicalPredictor, SetClassifier and DriftMonitor against their peers.

    python examples/benchmarks/decisions.py DATA [selective hierarchy classifier drift speed]

The text sets use the embeddings that embeddings.py keeps in --cache.
"""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from crepes import martingales
from embeddings import LEVELS, load_task
from mapie.classification import CrossConformalClassifier
from scipy.special import rel_entr, softmax
from scipy.stats import binom, gmean
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold

from svckit import (
    HierarchicalPredictor,
    SelectivePredictor,
    SetClassifier,
    SetPredictor,
    load_logits,
)
from svckit._utils.tables import format_markdown_table
from svckit.heads import EmbeddingClassifier
from svckit.metrics import size_at_coverage
from svckit.monitoring import DriftMonitor
from svckit.validation import as_logits

TEXT_SETS = ("job_titles", "food_hazards")
SELECTIVE_TARGETS = {
    "20news_cleanlab": (0.97, 0.99),
    "cifar100_lt_small_cnn": (0.6, 0.8),
    "cifar100_resnet20": (0.9, 0.95),
    "cifar10_resnet20": (0.95, 0.99),
    "mnist_random_forest": (0.97, 0.99),
    "pathmnist_resnet50": (0.95, 0.99),
}


def load_shuffled(data, name, seed):
    rows = load_logits(data / f"logits/{name}.npz")
    order = np.random.default_rng(seed).permutation(len(rows.labels))
    return as_logits(rows.logits)[order], np.asarray(rows.labels)[order]


def fit_bonferroni_threshold(confidences, is_correct, precision, delta=0.1):
    """Learn-then-Test on 100 thresholds, with Hoeffding-Bentkus p-values."""
    thresholds = np.quantile(confidences, np.linspace(0, 0.99, 100))
    passes = confidences >= thresholds[:, None]
    counts, errors, risk = passes.sum(axis=1), (passes & ~is_correct).sum(axis=1), 1 - precision
    rates = np.minimum(errors / counts, risk)
    hoeffding = np.exp(-counts * (rel_entr(rates, risk) + rel_entr(1 - rates, 1 - risk)))
    p_values = np.minimum(hoeffding, np.e * binom.cdf(errors, counts, risk))
    return thresholds[p_values <= delta / len(thresholds)].min(initial=np.inf)


def compare_selective(data, cache):
    rows, gains = [], []
    for name, precisions in SELECTIVE_TARGETS.items():
        for precision in precisions:
            results = []
            for seed in range(10):
                logits, labels = load_shuffled(data, name, seed)
                half, confidences = (
                    len(labels) // 2,
                    softmax(logits.astype(float), axis=1).max(axis=1),
                )
                is_correct = logits.argmax(axis=1) == labels
                threshold = fit_bonferroni_threshold(
                    confidences[:half], is_correct[:half], precision
                )
                selective = SelectivePredictor(precision).fit(logits[:half], labels[:half])
                report = selective.evaluate(logits[half:], labels[half:])
                results.append(
                    [np.mean(confidences[half:] >= threshold), report.answer_rate, report.precision]
                )
            baseline, candidate, reached = np.nanmean(results, axis=0)
            # A ratio to almost nothing would dominate the mean.
            gains.append(candidate / baseline if baseline > 0.05 else np.nan)
            rows.append([name, precision, baseline, candidate, reached, gains[-1]])
    rows.append(["geometric mean", *[None] * 4, gmean(gains, nan_policy="omit")])
    return rows, [
        "logits",
        "target",
        "answered, Bonferroni",
        "answered, svckit",
        "precision",
        "ratio",
    ]


def compute_climbing_scores(logits, table):
    """Score each label by the mass of its lowest common ancestor with the top label, randomized."""
    probabilities, scores = softmax(logits.astype(float), axis=1), np.zeros(logits.shape)
    uniforms = np.random.default_rng(0).random((len(logits), 1))
    is_inside, mass = np.zeros(logits.shape, dtype=bool), 0
    for groups in [*(pd.factorize(table[level])[0] for level in table), np.zeros(len(table))]:
        is_new = (groups == groups[logits.argmax(axis=1), None]) & ~is_inside
        added = (probabilities * is_new).sum(axis=1, keepdims=True)
        scores += is_new * (mass + uniforms * added)
        is_inside, mass = is_inside | is_new, mass + added
    return scores


def compare_hierarchy(data, cache):
    rows, gains = [], []
    for name in TEXT_SETS:
        train, (X, y), (X_test, y_test), names = load_task(data, cache, name, "minilm")
        table = pd.read_csv(data / f"text/{name}_classes.csv")
        head = EmbeddingClassifier(range(len(names)), names).fit(*train)
        logits, test_logits = head.decision_function(X), head.decision_function(X_test)
        climbing = -compute_climbing_scores(test_logits, table)
        for coverage, averaging in (("marginal", False), ("macro", "joint")):
            for alpha in (0.2, 0.1):
                options = {"alpha": alpha, "coverage": coverage, "logit_prior": head.logit_prior_}
                tree = HierarchicalPredictor(table, classes=table.label, **options).fit(logits, y)
                report = tree.evaluate(test_logits, y_test)
                reached = min(report.coverage, report.macro_coverage if averaging else 1)
                baseline = size_at_coverage(climbing, y_test, reached, averaging)
                gains.append(baseline / report.mean_size)
                rows.append(
                    [
                        name,
                        f"{coverage} {1 - alpha}",
                        reached,
                        baseline,
                        report.mean_size,
                        gains[-1],
                    ]
                )
    rows.append(["geometric mean", *[None] * 4, gmean(gains)])
    return rows, ["data", "target", "coverage", "leaves, climbing", "leaves, 5 nodes", "ratio"]


def time_call(function, *arguments, **options):
    start = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - start


def compare_classifier(data, cache):
    rows = []
    for name in TEXT_SETS:
        (X, y), _, (X_test, y_test), _ = load_task(data, cache, name, "minilm")
        # MAPIE holds (test rows x training rows) values per level, which bounds the sizes here.
        X, y = X[:4000], y[:4000]
        indices = np.flatnonzero(np.isin(y_test, y))[:1500]
        X_test, y, y_test = (
            X_test[indices],
            *(np.searchsorted(np.unique(y), v) for v in (y, y_test[indices])),
        )
        estimator = LogisticRegression(alpha=0.1, max_iter=200)
        candidate = SetClassifier(estimator, coverage="macro", cv=5).fit(X, y)
        candidate_sizes = size_at_coverage(candidate.conformity(X_test), y_test, LEVELS, "joint")
        folds = KFold(5, shuffle=True, random_state=0)
        baseline = CrossConformalClassifier(estimator, cv=folds).fit_conformalize(X, y)
        # With agg_scores="mean", its sets are a threshold on the folds' mean probability.
        mean_probabilities = baseline._mapie_classifier.estimator_.predict_agg_proba(X_test, "mean")
        baseline_sizes = size_at_coverage(mean_probabilities, y_test, LEVELS, "joint")
        seconds = time_call(candidate.predict_set, X_test)[1]
        speeds = [
            time_call(baseline.predict_set, X_test[:count], agg_scores=mode)[1]
            * len(X_test)
            / count
            / seconds
            for mode, count in (("crossval", 50), ("mean", len(X_test)))
        ]
        cells = (
            " / ".join(f"{size:.1f}" for size in sizes)
            for sizes in (baseline_sizes, candidate_sizes)
        )
        rows.append([name, *cells, gmean(baseline_sizes / candidate_sizes), *speeds])
    return rows, ["data", "MAPIE", "svckit", "times smaller", "speed, crossval", "speed, mean"]


def draw_drift(kind, logits, labels, generator):
    """Change the rows in one way."""
    logits, labels, weights = logits.copy(), labels.copy(), np.ones(len(labels))
    if kind == "noisy logits":
        logits += generator.normal(size=logits.shape) * 0.5 * logits.std()
    elif kind == "lower confidence":
        logits /= 1.25
    elif kind == "harder rows":
        weights[logits.argmax(axis=1) != labels] = 3
    elif kind == "class surge":
        weights[labels == labels[0]] = 0.25 * len(labels) / np.sum(labels == labels[0])
    elif kind == "label noise":
        labels = np.where(
            generator.random(len(labels)) < 0.15, generator.permutation(labels), labels
        )
    indices = generator.choice(
        len(labels), 1500, replace=weights.max() > 1, p=weights / weights.sum()
    )
    return logits[indices], labels[indices]


def compare_drift(data, cache):
    peers = [martingales.SimpleJumper(), martingales.SleeperStayer(), martingales.SleeperDrifter()]
    kinds = ("lower confidence", "noisy logits", "class surge", "harder rows", "label noise")
    rows, ratios = [], []
    for kind in kinds:
        has_labels, delays = kind in kinds[3:], []
        for seed in range(100, 130):
            logits, labels = load_shuffled(
                data, ("cifar100_resnet20", "cifar10_resnet20")[seed % 2], seed
            )
            changed = draw_drift(kind, logits[3000:], labels[3000:], np.random.default_rng(seed))
            logits, labels = (
                np.concatenate([old[:3000], new])
                for old, new in zip((logits, labels), changed, strict=True)
            )
            monitor = DriftMonitor().fit(logits[:2000], labels[:2000] if has_labels else None)
            monitor.update(logits[2000:], labels[2000:] if has_labels else None)
            columns = labels if has_labels else logits.argmax(axis=1)
            scores = 1 - softmax(logits.astype(float), axis=1)[np.arange(len(labels)), columns]
            p_values = martingales.semi_online_p_values(scores, seed=seed)[2000:]
            alarms = [np.append(peer.apply(p_values) >= 20, True).argmax() for peer in peers]
            delays.append([monitor.alarm_row_ if monitor.alarm_ else len(p_values), *alarms])
        delays = np.array(delays) - 999.0
        medians = np.nanmedian(np.where(delays > 0, delays, np.nan), axis=0)
        ratios.append(medians[1:] / medians[0])
        rows.append(
            [
                kind + " (labels)" * has_labels,
                *(f"{m:.0f}" if m <= 1500 else "none" for m in medians),
            ]
        )
    rows.append(["times svckit's delay", "1", *(f"{ratio:.2f}" for ratio in gmean(ratios))])
    return rows, ["change", "svckit", *(type(peer).__name__ for peer in peers)]


def measure_speed(data, cache):
    rows, generator = [], np.random.default_rng(0)
    for row_count, class_count in ((1000, 10), (1_000_000, 10), (50_000, 1000)):
        labels = generator.integers(class_count, size=row_count)
        logits = generator.standard_normal((row_count, class_count), dtype=np.float32)
        logits[np.arange(row_count), labels] += 3
        tree = {leaf: f"group {leaf // 5}" for leaf in range(class_count)}
        estimators = SetPredictor(), SelectivePredictor(0.8), HierarchicalPredictor(tree)
        seconds = [
            time_call(lambda e=e, X=logits, y=labels: e.fit(X, y).predict(X))[1] for e in estimators
        ]
        monitor = DriftMonitor().fit(logits[:1000], labels[:1000])
        rows.append(
            [
                f"{row_count:,} x {class_count:,}",
                *seconds,
                time_call(monitor.update, logits, labels)[1],
            ]
        )
    return rows, [
        "seconds",
        "SetPredictor",
        "SelectivePredictor",
        "HierarchicalPredictor",
        "DriftMonitor.update",
    ]


BENCHMARKS = {
    "selective": compare_selective,
    "hierarchy": compare_hierarchy,
    "classifier": compare_classifier,
    "drift": compare_drift,
    "speed": measure_speed,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="*", choices=BENCHMARKS)
    parser.add_argument("--cache", type=Path, default=Path("runs/embeddings"))
    args = parser.parse_args()
    args.cache.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    for name in args.names or BENCHMARKS:
        print(format_markdown_table(*BENCHMARKS[name](args.data, args.cache)), end="\n\n")
