"""Time fit plus predict on CUDA tensors against TorchCP on the same GPU.

    python examples/benchmarks/gpu_speed.py [--shapes 25000x1000 4000x50257]

Each shape has that many calibration rows and as many test rows, already on the device. Both
libraries use the same fixed parameters; the "tuned" rows add svckit's tuning. Times are the best
after a warm-up call, which loads the kernels. Memory is the peak beyond the inputs and the result.
"""

import argparse
import warnings

import torch
from core_speed import (
    FIXED_SCORES,
    TORCHCP_SCORES,
    format_shape,
    make_svckit_job,
    make_torchcp_job,
    time_jobs,
    torchcp_scores,
)

from svckit import scores
from svckit._utils.tables import format_markdown_table

HEADER = ["input", "method", "svckit ms", "TorchCP ms", "TorchCP", "svckit MB", "TorchCP MB"]


def simulate_inputs(row_count, class_count, seed=0):
    """Return calibration logits, their labels, and test logits, as `core_speed` does."""
    options = {"generator": torch.Generator("cuda").manual_seed(seed), "device": "cuda"}
    signal = 0.3 + (2 * torch.tensor(class_count).log().item()) ** 0.5
    labels = torch.randint(class_count, (2 * row_count,), **options)
    logits = torch.randn(2 * row_count, class_count, **options)
    logits[torch.arange(2 * row_count), labels] += signal
    logits *= signal
    return logits[:row_count], labels[:row_count], logits[row_count:]


def measure_job(job):
    """Return the best time in milliseconds, and the extra peak memory in MB."""
    torch.cuda.reset_peak_memory_stats()
    baseline = torch.cuda.memory_allocated()
    result_bytes = job().nbytes
    megabytes = (torch.cuda.max_memory_allocated() - baseline - result_bytes) / 1e6
    torch.cuda.synchronize()
    return 1000 * time_jobs([lambda: (job(), torch.cuda.synchronize())], 0.1)[0], megabytes


def compare_methods(name, methods, make_score, inputs):
    """Yield a table row for each svckit method in the mapping `methods`."""
    peer, peer_megabytes = measure_job(make_torchcp_job(make_score, *inputs))
    for suffix, method in methods.items():
        milliseconds, megabytes = measure_job(make_svckit_job(method, *inputs))
        times = f"{milliseconds:.3g}", f"{peer:.3g}", f"{peer / milliseconds:.1f}x"
        memory = f"{megabytes:.0f}", f"{peer_megabytes:.0f}"
        yield [format_shape(inputs[0]), name + suffix, *times, *memory]


def generate_rows(shapes):
    for shape in shapes:
        inputs = simulate_inputs(*map(int, shape.split("x")))
        for name, make_score in TORCHCP_SCORES.items():
            is_tuned = name in FIXED_SCORES
            methods = {"": FIXED_SCORES[name], ", tuned": name} if is_tuned else {"": name}
            yield from compare_methods(name, methods, make_score, inputs)
    # TorchCP loops over the rows and classes in Python for these two, so their inputs are smaller.
    inputs = simulate_inputs(50, 100)
    yield from compare_methods("entmax", {"": "entmax"}, torchcp_scores.EntmaxScore, inputs)
    reference, labels, _ = simulate_inputs(5000, 200, seed=1)
    yield from compare_methods(
        "knn",
        {"": scores.KNN(reference, labels, n_classes=200)},
        lambda: torchcp_scores.KNN(reference, labels, 200),
        simulate_inputs(5000, 200),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=["25000x1000", "20000x8142", "4000x50257"])
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(message="No CUDA device: nothing was measured.\n")
    warnings.simplefilter("ignore")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print(format_markdown_table(list(generate_rows(arguments.shapes)), HEADER))
