"""Time the commands against their baselines, and the CSV reader against pyarrow and pandas.

    python examples/benchmarks/command_speed.py [--rows 50000] [--classes 1000] [--only predict]

Every figure is a ratio of the best wall-clock times within this run. Commands run in a new
process, so their imports count. The TorchCP baseline runs in this process, without its imports.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import timeit
from contextlib import redirect_stdout
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv, parquet

from svckit import SetPredictor
from svckit._utils.tables import format_markdown_table
from svckit.cli import main as run_command
from svckit.files import load_logits, save_logits

PREDICT_SPARSE = (
    "import sys, svckit; "
    "svckit.SetPredictor.load(sys.argv[1]).predict_sparse(svckit.load_logits(sys.argv[2]).logits)"
)


def simulate_logits(row_count, class_count):
    """Return the logits, labels and training counts of a long-tailed model."""
    rng = np.random.default_rng(0)
    counts = np.geomspace(1280, 5, class_count).round()
    labels = rng.choice(class_count, row_count, p=counts / counts.sum())
    logits = rng.standard_normal((row_count, class_count), dtype=np.float32)
    logits[np.arange(row_count), labels] += 3
    return 3 * logits + np.log(counts, dtype=np.float32), labels, counts


def make_wide_table(logits):
    return pa.table({f"logit_{j}": column for j, column in enumerate(logits.T.copy())})


def make_process_job(*arguments):
    # Installed packages have cached bytecode.
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    command = [sys.executable, *map(str, arguments)]
    return partial(subprocess.run, command, check=True, stdout=subprocess.DEVNULL, env=environment)


def make_command_job(*arguments):
    return make_process_job("-m", "svckit", *arguments)


def list_evaluate_cases(directory, *_):
    logits, labels, counts = simulate_logits(10_000, 100)
    save_logits(directory / "small.npz", logits, labels, train_counts=counts)
    csv.write_csv(make_wide_table(logits).append_column("label", [labels]), directory / "small.csv")
    baseline = "import sklearn.base", make_process_job("-c", "import sklearn.base")
    for name, method in (("small.npz", "raps"), ("small.npz", "auto"), ("small.csv", "raps")):
        job = make_command_job("evaluate", directory / name, "--method", method)
        yield f"evaluate, {method}, 10,000 x 100 {Path(name).suffix}", job, *baseline, 1.1


def list_comparison_cases(directory, logits, labels):
    import torch
    from torchcp.classification.predictor import SplitPredictor
    from torchcp.classification.score import RAPS

    calibration, test = torch.from_numpy(logits).chunk(2)

    def run_torchcp():
        predictor = SplitPredictor(RAPS(penalty=0.01, kreg=5))
        predictor.calculate_threshold(calibration, torch.from_numpy(labels).chunk(2)[0], 0.1)
        predictor.predict_with_logits(test)

    baseline = "TorchCP RAPS fit and predict", run_torchcp
    path = directory / "large.npz"
    yield "compare", make_command_job("compare", path), *baseline, 1.5
    yield "report", make_command_job("report", path, "-o", directory / "r.html"), *baseline, 1.0


def list_predict_cases(directory, logits, labels):
    saved, output = directory / "predictor.npz", directory / "sets.csv"
    SetPredictor("raps").fit(logits[:10_000], labels[:10_000]).save(saved)
    lists = pa.FixedSizeListArray.from_arrays(logits.ravel(), logits.shape[1])
    parquet.write_table(pa.table({"logits": lists}), directory / "lists.parquet")
    parquet.write_table(make_wide_table(logits), directory / "wide.parquet")
    for name in ("large.npz", "lists.parquet", "wide.parquet"):
        job = make_command_job("predict", saved, directory / name, "-o", output)
        baseline = make_process_job("-c", PREDICT_SPARSE, saved, directory / name)
        yield f"predict, {name}", job, "a script that loads and calls predict_sparse", baseline, 1.2

    def predict_in_process():
        with open(os.devnull, "w") as sink, redirect_stdout(sink):  # noqa: PTH123
            run_command(["predict", str(saved), str(directory / "large.npz"), "-o", str(output)])

    def predict_sparse():
        SetPredictor.load(saved).predict_sparse(load_logits(directory / "large.npz").logits)

    yield (
        "predict, large.npz, imports excluded",
        predict_in_process,
        "the same",
        predict_sparse,
        1.2,
    )


def list_reader_cases(directory, logits, labels):
    path, rows = directory / "large.csv", slice(len(labels) // 5)
    csv.write_csv(make_wide_table(logits[rows]).append_column("label", [labels[rows]]), path)
    name, job = f"load_logits, {rows.stop:,} rows of CSV", partial(load_logits, path)
    yield name, job, "pyarrow read_csv", partial(csv.read_csv, path), 1.5
    yield name, job, "pandas read_csv", partial(pd.read_csv, path), 1.5


CASES = {
    "evaluate": list_evaluate_cases,
    "compare": list_comparison_cases,
    "predict": list_predict_cases,
    "read": list_reader_cases,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rows", type=int, default=50_000)
    parser.add_argument("--classes", type=int, default=1_000)
    parser.add_argument("--repeats", type=int, default=3, help="jobs over 3 s run once")
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    args = parser.parse_args()

    @cache
    def time_job(job):
        first = timeit.timeit(job, number=1)
        return min([first, *timeit.repeat(job, number=1, repeat=(args.repeats - 1) * (first < 3))])

    logits, labels, counts = simulate_logits(args.rows, args.classes)
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        save_logits(Path(directory, "large.npz"), logits, labels, train_counts=counts)
        for group in args.only:
            cases = CASES[group](Path(directory), logits, labels)
            for name, job, baseline_name, baseline_job, target in cases:
                seconds, baseline_seconds = time_job(job), time_job(baseline_job)
                times = f"{seconds:.2f}", baseline_name, f"{baseline_seconds:.2f}"
                rows.append([name, *times, f"{seconds / baseline_seconds:.2f}x", f"{target:g}x"])
    print(f"The large file has {args.rows:,} x {args.classes:,} logits. Lower ratios are better.\n")
    print(format_markdown_table(rows, ["work", "s", "baseline", "baseline s", "ratio", "target"]))


if __name__ == "__main__":
    main()
