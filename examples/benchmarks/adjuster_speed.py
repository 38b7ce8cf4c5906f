"""Time temperature scaling and ConfTS against TorchCP's trainers, on simulated logits.

    python examples/benchmarks/adjuster_speed.py --rows 25000 --classes 1000

Both libraries get float32 logits on the CPU. TorchCP's temperature scaling runs with its default
steps, and again with the learning rate of 1 at which L-BFGS converges fastest. Its ConfTS runs
for --epochs, by default a tenth of its own default of 100. `--all` adds svckit's other adjusters.
"""

import argparse
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from core_speed import time_jobs
from torch.utils.data import DataLoader, TensorDataset
from torchcp.classification.trainer import ConfTSTrainer, TSTrainer

from svckit._utils.tables import format_markdown_table
from svckit.adjust import make_adjuster

TRUE_TEMPERATURE = 1.5


def simulate_inputs(n_rows: int, n_classes: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return over-confident logits of Gaussian classes, their Zipf labels, and the prior."""
    rng = np.random.default_rng(0)
    prior = 1 / np.arange(1, n_classes + 1)
    prior /= prior.sum()
    labels = rng.choice(n_classes, size=n_rows, p=prior)
    features = rng.standard_normal((n_rows, n_classes), dtype=np.float32)
    features[np.arange(n_rows), labels] += 3
    return TRUE_TEMPERATURE * (3 * features + np.log(prior, dtype=np.float32)), labels, prior


def time_fit(fit: Callable[[], object]) -> tuple[float, object]:
    """Return the best time of `fit`, and its result."""
    results = []
    return time_jobs([lambda: results.append(fit())], budget=1)[0], results[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--classes", type=int, default=1000)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--all", action="store_true")
    args = parser.parse_args()

    logits, labels, prior = simulate_inputs(args.rows, args.classes)
    # The batches are collated in advance, so that TorchCP is not timed on that.
    dataset = TensorDataset(torch.from_numpy(logits), torch.from_numpy(labels))
    batches = list(DataLoader(dataset, batch_size=-(-args.rows // max(1, args.rows // 512))))
    model = torch.nn.Identity()
    model.unused = torch.nn.Parameter(torch.zeros(1))  # TorchCP finds the device from a parameter
    torch.optim.SGD(model.parameters()).step()  # the first optimizer imports torch._dynamo
    options = {"init_temperature": 1.0, "device": torch.device("cpu"), "verbose": False}

    def fit_svckit(name: str) -> float:
        return make_adjuster(name).fit(logits, labels).temperature_

    def fit_torchcp_temperature(**steps: float) -> float:
        return TSTrainer(model, **options).train(batches, **steps).temperature.item()

    def fit_torchcp_confts() -> float:
        trainer = ConfTSTrainer(model, alpha=0.1, **options)
        return trainer.train(batches, num_epochs=args.epochs).temperature.item()

    rows = []
    for title, name, peer in [
        ("temperature, TorchCP's defaults", "temperature", fit_torchcp_temperature),
        ("temperature, TorchCP at lr=1", "temperature", partial(fit_torchcp_temperature, lr=1)),
        (f"confts, TorchCP for {args.epochs} epochs", "confts", fit_torchcp_confts),
    ]:
        seconds, temperature = time_fit(partial(fit_svckit, name))
        peer_seconds, peer_temperature = time_fit(peer)
        ratio = f"{peer_seconds / seconds:.1f}x"
        rows.append([title, seconds, peer_seconds, ratio, temperature, peer_temperature])
    if args.all:
        for name, parameters in {
            "vector_scaling": {},
            "lws": {},
            "rescale_weights": {"train_counts": prior},
            "sinkhorn_adjustment": {"target_prior": prior},
            "learned_cost_sinkhorn": {"target_prior": prior},
            "em_prior": {"prior": prior},
        }.items():
            seconds, _ = time_fit(partial(make_adjuster(name, **parameters).fit, logits, labels))
            rows.append([name, seconds, "", "", "", ""])
    print(f"{args.rows:,} x {args.classes:,}; the true temperature is {TRUE_TEMPERATURE}\n")
    header = ["fit", "svckit s", "TorchCP s", "TorchCP", "svckit T", "TorchCP T"]
    print(format_markdown_table(rows, header))


if __name__ == "__main__":
    main()
