"""Results by class frequency, and example sets, as plain records."""

from typing import Any

import numpy as np

from svckit._blocks.dataset import RowDataset
from svckit._blocks.identity import identify_rows
from svckit.evaluation import Report
from svckit.metrics._counts import is_balanced
from svckit.metrics._intervals import compute_macro_interval
from svckit.predictor import SetPredictor

type Record = dict[str, Any]

_EXAMPLE_COUNT = 5
_EXAMPLE_POOL_SIZE = 200
_WORST_CLASS_COUNT = 10


def summarize_frequency_groups(
    report: Report, baseline: Report, counts: np.ndarray
) -> list[Record]:
    """Summarize the tested classes in approximate thirds by count. Equal counts share a group."""
    tested = np.flatnonzero(report.class_rows[: len(counts)])
    counts = counts[tested]
    if not counts.any() or is_balanced(counts):
        return []
    low, high = np.quantile(counts, [1 / 3, 2 / 3])
    is_rare = (counts <= low) & (counts < counts.max())
    is_common = ~is_rare & ((counts > high) | (counts == counts.max()))
    groups = {"rare": is_rare, "medium": ~is_rare & ~is_common, "common": is_common}
    return [
        {
            "group": name,
            "n_classes": len(members),
            "count_range": [counts[mask].min().item(), counts[mask].max().item()],
            "n_rows": int(report.class_rows[members].sum()),
            "coverage": float(report.class_coverage[members].mean()),
            "coverage_interval": list(
                compute_macro_interval(
                    report.class_coverage[members], report.class_effective_rows[members]
                )
            ),
            "alternative_coverage": float(baseline.class_coverage[members].mean()),
            "mean_size": float(
                np.average(report.class_size[members], weights=report.class_rows[members])
            ),
        }
        for name, mask in groups.items()
        if len(members := tested[mask])
    ]


def find_worst_classes(report: Report) -> list[Record]:
    """List the classes below their target, by upper bound, so that a single miss ranks last."""
    records = [{"alpha": report.alpha} | record for record in report.to_dict()["per_class"]]
    below = [r for r in records if r["n_rows"] and r["coverage"] + r["alpha"] < 1 - 1e-9]
    return sorted(below, key=lambda r: r["coverage_high"] + r["alpha"])[:_WORST_CLASS_COUNT]


def sample_example_sets(predictor: SetPredictor, test: RowDataset, seed: int) -> list[Record]:
    """Return the sets of random rows of distinct classes, whether or not they are covered."""
    assert test.labels is not None
    identity = identify_rows(test)
    pool = identity.make_generator(seed).permutation(identity.order)[:_EXAMPLE_POOL_SIZE]
    first_of_class = np.sort(np.unique(test.labels[pool], return_index=True)[1])
    return [
        {
            "truth": predictor.classes_.tolist()[test.labels[row]],
            "labels": predictor.predict_labels(test.outputs.take(np.array([row])))[0],
        }
        for row in pool[first_of_class[:_EXAMPLE_COUNT]]
    ]
