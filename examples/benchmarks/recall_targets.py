"""Compare recall targets with MAPIE, and `unknown_label` with a maximum-probability threshold.

    python examples/benchmarks/recall_targets.py [--trials 30]

The data are simulated. Both recall methods aim at 95% recall with 90% confidence; svckit's bound
holds for both classes at once. A lower alert rate at a valid recall is better.
"""

import argparse
import time
import warnings

import numpy as np
from mapie.risk_control import BinaryClassificationController
from scipy.special import expit, softmax
from scipy.stats import norm

from svckit import SetPredictor
from svckit._utils.tables import format_markdown_table
from svckit.calibration import conformal_quantile

POSITIVE_RATE = 0.02
RECALL = 0.95
CONFIDENCE = 0.9
PRIOR_LOG_ODDS = np.log(POSITIVE_RATE / (1 - POSITIVE_RATE))


def simulate_binary(row_count, seed):
    """Return exact posteriors, whose log-likelihood ratio is N(-4.5, 9) or N(4.5, 9)."""
    rng = np.random.default_rng(seed)
    labels = (rng.random(row_count) < POSITIVE_RATE).astype(int)
    positive = expit(9 * labels - 4.5 + 3 * rng.standard_normal(row_count) + PRIOR_LOG_ODDS)
    return np.column_stack([1 - positive, positive]), labels


def find_svckit_cutoff(probabilities, labels):
    predictor = SetPredictor("lac", alpha={0: 0.2, 1: 1 - RECALL}, confidence=CONFIDENCE)
    return predictor.fit(probabilities, labels).probability_cutoffs_[1]


def find_mapie_cutoff(probabilities, labels):
    grid = expit(np.linspace(-10, 0, 100))  # the default grid has no cut-off between 0 and 0.01
    controller = BinaryClassificationController(
        np.asarray, "recall", RECALL, CONFIDENCE, list_predict_params=grid
    )
    return controller.calibrate(probabilities, labels).best_predict_param or 0.0


def make_recall_rows(trial_count):
    for row_count in (5_000, 50_000, 1_000_000):
        seeds = range(max(1, min(trial_count, 500_000 // row_count)))
        for name, find_cutoff in (("svckit", find_svckit_cutoff), ("MAPIE", find_mapie_cutoff)):
            cutoffs, durations = [], []
            for seed in seeds:
                inputs, start = simulate_binary(row_count, seed), time.perf_counter()
                cutoffs.append(find_cutoff(*inputs))
                durations.append(time.perf_counter() - start)
            cutoff = np.clip(cutoffs, 1e-300, None)
            limits = np.log(cutoff / (1 - cutoff)) - PRIOR_LOG_ODDS
            recalls, false_alerts = norm.sf(limits, 4.5, 3), norm.sf(limits, -4.5, 3)
            alerts = POSITIVE_RATE * recalls + (1 - POSITIVE_RATE) * false_alerts
            yield [
                f"{row_count:,}",
                name,
                f"{recalls.mean():.3f}",
                f"{(recalls >= RECALL).sum()} of {len(seeds)}",
                f"{alerts.mean():.3f}",
                f"{1000 * min(durations):.1f}",
            ]


def make_unknown_rows():
    for row_count, class_count in ((1_000, 10), (20_000, 500)):
        rng = np.random.default_rng(0)
        labels = rng.integers(class_count + class_count // 5, size=2 * row_count)
        logits = 3 * rng.standard_normal((2 * row_count, class_count), dtype=np.float32)
        is_unknown = labels >= class_count
        logits[np.flatnonzero(~is_unknown), labels[~is_unknown]] += 12
        predictor = SetPredictor("lac", unknown_label=-1).fit(logits[::2], labels[::2])
        top = softmax(logits, axis=1).max(axis=1)
        threshold = conformal_quantile(top[::2][is_unknown[::2]], 0.1)
        flags = predictor.predict(logits[1::2])[:, -1], top[1::2] <= threshold
        for name, is_flagged in zip(("svckit", "maximum probability"), flags, strict=True):
            rates = (is_flagged[mask].mean() for mask in (is_unknown[1::2], ~is_unknown[1::2]))
            yield [f"{row_count:,} x {class_count}", name, *(f"{rate:.3f}" for rate in rates)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--trials", type=int, default=30, help="calibration sets per size")
    args = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)  # MAPIE warns when no threshold is valid
    header = ["rows", "method", "recall", "fits at the target", "alert rate", "ms"]
    print(format_markdown_table(list(make_recall_rows(args.trials)), header), end="\n\n")
    header = ["input", "method", "unknown rows flagged", "known rows flagged"]
    print(format_markdown_table(list(make_unknown_rows()), header))


if __name__ == "__main__":
    main()
