"""Time the metrics that svckit and TorchCP share, on the same sets and in one process.

    python examples/benchmarks/metric_speed.py [--scale 0.01]

Each library gets its own array type. A cell is TorchCP's time divided by svckit's, each the best of
several calls. The values must agree, except for worst-slab coverage, which is randomized.
"""

import argparse
import timeit
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torchcp.classification.utils import metrics as torchcp

from svckit import evaluate, metrics
from svckit._utils.tables import format_markdown_table

SHAPES = [(500, 10), (5_000, 100), (1_000_000, 10), (25_000, 1_000), (20_000, 8_142)]
ALPHA = 0.1

type Metric = Callable[[], float]


def measure_speedup(svckit_metric: Metric, peer: Metric, repeat_count: int) -> str:
    our_time, peer_time = (
        min(timeit.repeat(metric, number=1, repeat=repeat_count))
        for metric in (svckit_metric, peer)
    )
    return f"{peer_time / our_time:.1f}x"


def make_sets(row_count: int, n_classes: int) -> tuple[np.ndarray, np.ndarray]:
    """Return sets of varied size with 90% coverage. Every class has a row, as TorchCP requires."""
    rng = np.random.default_rng(0)
    labels = np.append(range(n_classes), rng.zipf(1.3, row_count))[:row_count] % n_classes
    y = rng.permutation(labels)
    density = rng.integers(0, max(4, 1000 // n_classes), (row_count, 1), dtype=np.uint8)
    sets = rng.integers(0, 256, (row_count, n_classes), dtype=np.uint8) < density
    sets[np.arange(row_count), y] = rng.random(row_count) > ALPHA
    return sets, y


def measure_set_metrics(sets: np.ndarray, y: np.ndarray) -> dict[str, str]:
    tensors, n_classes = (torch.from_numpy(sets), torch.from_numpy(y)), sets.shape[1]
    pairs: dict[str, tuple[Metric, Metric]] = {
        "coverage": (partial(metrics.coverage, sets, y), partial(torchcp.coverage_rate, *tensors)),
        "macro_coverage": (
            partial(metrics.macro_coverage, sets, y),
            partial(torchcp.coverage_rate, *tensors, "macro", n_classes),
        ),
        "class_coverage_gap": (
            partial(metrics.class_coverage_gap, sets, y, ALPHA),
            lambda: torchcp.CovGap(*tensors, ALPHA, n_classes) / 100,
        ),
        "mean_size": (partial(metrics.mean_size, sets), partial(torchcp.average_size, *tensors)),
        "sscv": (partial(metrics.sscv, sets, y, ALPHA), partial(torchcp.SSCV, *tensors, ALPHA)),
    }
    speedups = {}
    for name, (svckit_metric, peer) in pairs.items():
        np.testing.assert_allclose(svckit_metric(), peer(), atol=1e-4, rtol=1e-4, err_msg=name)
        reads_all_entries = name in ("mean_size", "sscv") and sets.size > 10**6
        speedups[name] = measure_speedup(svckit_metric, peer, 3 if reads_all_entries else 30)
    speedups["evaluate, against all five"] = measure_speedup(
        lambda: evaluate(sets, y, alpha=ALPHA).coverage,
        lambda: sum(peer() for _, peer in pairs.values()),
        3 if sets.size > 10**6 else 30,
    )
    return speedups


def measure_worst_slab(row_count: int, n_directions: int) -> str:
    sets, y = make_sets(row_count, 10)
    features = np.random.default_rng(1).standard_normal((row_count, 64), dtype=np.float32)
    return measure_speedup(
        partial(metrics.worst_slab_coverage, features, sets, y, n_directions=n_directions),
        partial(torchcp.WSC, *map(torch.from_numpy, (features, sets, y)), M=n_directions),
        repeat_count=1,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the numbers of rows")
    scale = parser.parse_args().scale
    columns = {}
    for row_count, n_classes in SHAPES:
        row_count = max(200, int(row_count * scale))
        sets, y = make_sets(row_count, min(n_classes, row_count))
        columns[f"{row_count:,} x {sets.shape[1]:,}"] = measure_set_metrics(sets, y)
    names = next(iter(columns.values()))
    rows = [(name, *(column[name] for column in columns.values())) for name in names]
    print(format_markdown_table(rows, ["against TorchCP", *columns]))
    row_count = max(200, int(10_000 * scale))
    speedup = measure_worst_slab(row_count, n_directions=100)
    print(f"\nworst_slab_coverage, {row_count:,} x 64 features, 100 directions: {speedup}")


if __name__ == "__main__":
    main()
