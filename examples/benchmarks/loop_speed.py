"""Time `train` against a plain eager PyTorch loop with a DataLoader.

    python examples/benchmarks/loop_speed.py
    python examples/benchmarks/loop_speed.py --device cuda --cifar cifar100_lt_train.npz --epochs 10

Both loops get the same model, rows, batch size, loss and precision, with AdamW on a cosine schedule
and no checkpoints. They alternate, and the fastest of --repeats runs counts, set-up included.

By default the rows are random and not augmented. In the last row both loops read a Dataset row by
row. With --cifar, ResNet-32 trains on that file's `images` and `labels` with a random crop and
flip, which the plain loop's DataLoader applies per image in --workers persistent processes.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, TensorDataset

from svckit._utils.tables import format_markdown_table
from svckit_train import ArrayDataset, make_loss, make_model, train

CLASS_COUNT = 100
# The model's name and options, the shape of a row, and a row count that takes about a second.
SYNTHETIC_CASES = {
    "linear": ("mlp", {"hidden": ()}, (96,), 50_000),
    "mlp": ("mlp", {"hidden": (128,)}, (96,), 50_000),
    "small_cnn": ("small_cnn", {}, (3, 32, 32), 640),
    "resnet32": ("resnet32", {}, (3, 32, 32), 384),
}


@dataclass
class Case:
    name: str
    make_model: Callable[[], nn.Module]
    data: Dataset
    plain_data: Dataset
    loss: str = "cross_entropy"
    augment: str | None = None
    loader_options: dict = field(default_factory=dict)


class RowDataset(TensorDataset):
    """The same tensors, in a type that `train` cannot index by batch."""

    def __init__(self, x: Tensor, y: Tensor) -> None:
        super().__init__(x, y)
        self.labels = y


class CroppedImages(RowDataset):
    """uint8 images with a pad-4 random crop and a horizontal flip."""

    def __getitem__(self, row: int) -> tuple[Tensor, Tensor]:
        top, left, flip = torch.randint(18, (3,)).tolist()
        image = F.pad(self.tensors[0][row], (4,) * 4).narrow(1, top % 9, 32).narrow(2, left % 9, 32)
        return (image.flip(2) if flip % 2 else image) / 255, self.labels[row]


def run_plain_loop(model: nn.Module, case: Case, args: argparse.Namespace) -> None:
    device = torch.device(args.device)
    model.to(device)
    loss_function: Callable[[Tensor, Tensor], Tensor] = F.cross_entropy
    if case.loss != "cross_entropy":
        loss_function = make_loss(case.loss, case.plain_data.labels.bincount()).to(device)
    loader = DataLoader(case.plain_data, args.batch_size, shuffle=True, **case.loader_options)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs * len(loader))
    for _ in range(args.epochs):
        for batch in loader:
            x, y = (tensor.to(device, non_blocking=device.type == "cuda") for tensor in batch)
            optimizer.zero_grad()
            with torch.autocast(device.type, torch.bfloat16, enabled=args.precision == "bfloat16"):
                loss = loss_function(model(x), y)
            loss.backward()
            optimizer.step()
            schedule.step()
    loss.item()  # Wait for the device.


def run_svckit_loop(model: nn.Module, case: Case, args: argparse.Namespace) -> None:
    options = {
        name: getattr(args, name) for name in ("epochs", "batch_size", "device", "precision")
    }
    train(model, case.data, case.loss, augment=case.augment, progress=False, **options)


def make_synthetic_cases(args: argparse.Namespace) -> Iterator[Case]:
    for name, dataset_type in [
        *((n, TensorDataset) for n in args.models),
        (args.models[0], RowDataset),
    ]:
        model_name, options, shape, row_count = SYNTHETIC_CASES[name]
        row_count = args.rows or row_count
        data = dataset_type(torch.rand(row_count, *shape), torch.randint(CLASS_COUNT, (row_count,)))
        builder = partial(make_model, model_name, CLASS_COUNT, shape, **options)
        yield Case(f"{name}, {dataset_type.__name__}", builder, data, data)


def make_cifar_cases(args: argparse.Namespace) -> Iterator[Case]:
    with np.load(args.cifar) as arrays:
        data = ArrayDataset(arrays["images"][: args.rows], arrays["labels"][: args.rows])
    plain_data = CroppedImages(data.inputs, data.labels)
    builder = partial(make_model, "resnet32", int(data.labels.max()) + 1)
    options = {"num_workers": args.workers, "persistent_workers": args.workers > 0}
    options["pin_memory"] = args.device.startswith("cuda")
    for loss in ("cross_entropy", "ib_oko_mb"):
        yield Case(f"resnet32, {loss}", builder, data, plain_data, loss, "crop_flip", options)


def measure_case(case: Case, args: argparse.Namespace) -> list[str]:
    def time_loop(run_loop: Callable[..., None]) -> float:
        model = case.make_model()
        start_time = time.perf_counter()
        run_loop(model, case, args)
        return time.perf_counter() - start_time

    timings = [(time_loop(run_plain_loop), time_loop(run_svckit_loop)) for _ in range(args.repeats)]
    plain, svckit = (
        args.epochs * len(case.data) / min(times) for times in zip(*timings, strict=True)
    )
    return [
        case.name,
        f"{len(case.data):,}",
        f"{plain:,.0f}",
        f"{svckit:,.0f}",
        f"{svckit / plain:.2f}x",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=SYNTHETIC_CASES, default=[*SYNTHETIC_CASES])
    parser.add_argument("--cifar", help="an .npz file of 32 x 32 images, in place of random rows")
    parser.add_argument("--rows", type=int, help="the number of rows of every case")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32")
    args = parser.parse_args()

    torch.optim.AdamW(nn.Linear(1, 1).parameters())  # The first optimizer triggers a slow import.
    thread_count = torch.get_num_threads()
    print(f"torch {torch.__version__}, {args.device}, {args.precision}, {thread_count} threads\n")
    cases = make_cifar_cases(args) if args.cifar else make_synthetic_cases(args)
    header = ["case", "rows", "plain loop (rows/s)", "train (rows/s)", "speed-up"]
    print(format_markdown_table([measure_case(case, args) for case in cases], header))


if __name__ == "__main__":
    main()
