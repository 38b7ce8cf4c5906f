"""Time and heap on memory-mapped logits of 1,000 classes, through Python and the commands.

    python examples/benchmarks/large_files.py --gigabytes 1 8

Each step is a fresh process, whose imports count. Heap is the peak of its anonymous memory, read
from Linux's /proc every 10 ms; pages of the mapped file are not counted. TMPDIR must be on
a disk with room for the file.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from svckit._utils.tables import format_markdown_table

N_CLASSES, BLOCK_ROWS = 1000, 10_000
LOAD = "import numpy as np, svckit; z, y = np.load('z.npy', mmap_mode='r'), np.load('y.npy'); "
FITTED = LOAD + "p = svckit.SetPredictor.load('p.npz'); "
STEPS = {
    "fit, raps": ["-c", LOAD + "svckit.SetPredictor('raps').fit(z, y)"],
    "fit, macro": ["-c", LOAD + "svckit.SetPredictor(coverage='macro').fit(z, y).save('p.npz')"],
    "predict_sparse": ["-c", FITTED + "p.predict_sparse(z)"],
    "evaluate": ["-c", FITTED + "p.evaluate(z, y)"],
    "svckit evaluate": [
        "-m",
        "svckit",
        "evaluate",
        "z.npy",
        "--labels",
        "y.npy",
        "--method",
        "raps",
    ],
    "svckit predict": ["-m", "svckit", "predict", "p.npz", "z.npy", "-o", "sets.csv"],
}


def write_logits(directory, n_rows):
    rng = np.random.default_rng(0)
    labels = rng.integers(N_CLASSES, size=n_rows)
    logits = np.lib.format.open_memmap(directory / "z.npy", "w+", np.float32, (n_rows, N_CLASSES))
    for start in range(0, n_rows, BLOCK_ROWS):
        block = rng.standard_normal(dtype=np.float32, out=logits[start : start + BLOCK_ROWS])
        block[np.arange(len(block)), labels[start : start + BLOCK_ROWS]] += 4
        block *= 4
    logits.flush()
    np.save(directory / "y.npy", labels)


def measure_step(arguments, directory):
    start, peak = time.perf_counter(), 0
    process = subprocess.Popen(
        [sys.executable, *arguments], cwd=directory, stdout=subprocess.DEVNULL
    )
    while process.poll() is None:
        matches = re.findall(r"RssAnon:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
        peak = max([peak, *map(int, matches)])
        time.sleep(0.01)
    if process.returncode:
        sys.exit(f"{arguments} failed.")
    return f"{time.perf_counter() - start:.1f} s, {peak * 1024 / 1e6:.0f} MB"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, nargs="+", default=[0.5, 2])
    args = parser.parse_args()
    columns = []
    for gigabytes in args.gigabytes:
        with tempfile.TemporaryDirectory() as name:
            write_logits(Path(name), int(gigabytes * 1e9 / 4 / N_CLASSES))
            columns.append([measure_step(arguments, name) for arguments in STEPS.values()])
    header = ["step", *(f"{gigabytes:g} GB" for gigabytes in args.gigabytes)]
    print(format_markdown_table(list(zip(STEPS, *columns, strict=True)), header))
