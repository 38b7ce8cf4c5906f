import numpy as np
import pytest

from svckit.evaluation import Report
from svckit.report._verdict import check_coverage


def simulate_failure_rate(coverage, class_rows, test_ratio, shift=0.0):
    """Calibrate on uniform scores at alpha 0.1, and return how often a check fails."""
    rng, n_classes, failures = np.random.default_rng(0), len(class_rows), []
    labels = np.repeat(range(n_classes), class_rows)
    test_labels, weights = np.repeat(labels, test_ratio), 1 / class_rows[labels] / n_classes

    def find_threshold(scores, weights):
        order = np.argsort(scores)
        index = np.searchsorted(weights[order].cumsum(), 0.9 + weights.max() - 1e-9)
        return np.append(scores[order], 1)[min(index, len(scores))]

    for _ in range(300):
        scores = rng.random(len(labels))
        if coverage == "class_wise":
            masks = labels == np.arange(n_classes)[:, None]
            thresholds = np.array(
                [find_threshold(scores[m], weights[m] * n_classes) for m in masks]
            )
            threshold = thresholds[test_labels]
        else:
            threshold = find_threshold(scores, np.full(len(labels), 1 / len(labels)))
            if coverage == "macro":
                threshold = max(threshold, find_threshold(scores, weights))
        hits = rng.random(len(test_labels)) + shift <= threshold
        report = Report.from_rows(hits, hits, test_labels, n_classes, alpha=0.1)
        checks = check_coverage(report, coverage, class_rows, np.ones(n_classes, bool))
        failures.append(any(check.is_below_target for check in checks))
    return np.mean(failures)


@pytest.mark.parametrize("test_ratio", [1, 10])
@pytest.mark.parametrize("coverage", ["marginal", "macro", "class_wise"])
def test_valid_calibrations_are_rarely_below_target(coverage, test_ratio):
    assert simulate_failure_rate(coverage, np.array([500, 200, 100, 60, 40]), test_ratio) <= 0.04


@pytest.mark.parametrize("coverage", ["marginal", "macro", "class_wise"])
def test_lost_coverage_is_detected(coverage):
    assert simulate_failure_rate(coverage, np.array([1000, 500, 300]), 1, shift=0.08) >= 0.95
