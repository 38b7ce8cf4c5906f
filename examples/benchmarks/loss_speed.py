"""Time a training step with each logit-only loss, as a ratio to one with PyTorch's cross-entropy.

    python examples/benchmarks/loss_speed.py [--device cuda] [--model resnet50 --size 224]

Only the loss differs between the steps, so it is timed alone, forward and backward, and its excess
over cross-entropy is added to the time of one measured step. That resolves differences far below
the noise of a whole step. "Alone" is the ratio of the losses without the model. Times are medians.
"""

import argparse
import statistics
import time
from functools import partial

import torch
import torch.nn.functional as F

from svckit._utils.tables import format_markdown_table
from svckit_train import loss_names, make_loss, make_model


def measure_milliseconds(functions, repeats, device):
    """Return each function's median time. They alternate, so that drift affects all alike."""
    synchronize, times = torch.get_device_module(device).synchronize, [[] for _ in functions]
    for _ in range(repeats + 1):
        for function, samples in zip(functions, times, strict=True):
            synchronize()
            start = time.perf_counter()
            function()
            synchronize()
            samples.append(1000 * (time.perf_counter() - start))
    return [statistics.median(samples[1:]) for samples in times]


def compute_gradient(loss, logits, y):
    torch.autograd.grad(loss(logits, y), logits)


def measure_step(class_count, y, args):
    model = make_model(args.model, class_count, (3, args.size, args.size)).to(args.device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6, momentum=0.9, fused=True)
    x = torch.rand(len(y), 3, args.size, args.size, device=args.device)

    def run_step():
        optimizer.zero_grad()
        with torch.autocast(args.device.type, torch.bfloat16, enabled=args.device.type == "cuda"):
            loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()

    return measure_milliseconds([run_step], args.repeats, args.device)[0]


def measure_ratios(class_count, args):
    """Return the cells of each loss: the ratio of the step, and that of the loss alone."""
    counts = (5000 / torch.arange(1, class_count + 1)).ceil()
    y = counts.multinomial(args.batch_size, replacement=True).to(args.device)
    logits = torch.randn(len(y), class_count, device=args.device, requires_grad=True)
    step_time, cells = measure_step(class_count, y, args), {}
    print(f"K = {class_count:,}: a step with cross-entropy takes {step_time:.1f} ms.")
    for name in args.losses:
        loss = make_loss(name, counts)
        if loss.needs <= {"cosine_head"} and not name.startswith("oko"):
            functions = [partial(compute_gradient, f, logits, y) for f in (F.cross_entropy, loss)]
            baseline, actual = measure_milliseconds(functions, args.repeats, args.device)
            cells[name] = [
                f"{1 + (actual - baseline) / step_time:.3f}x",
                f"{actual / baseline:.1f}x",
            ]
    return cells


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--model", default="resnet32")
    parser.add_argument("--size", type=int, default=32, help="the side of the images")
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--classes", nargs="+", type=int, default=[1081, 22622])
    parser.add_argument("--losses", nargs="+", default=loss_names())
    parser.add_argument("--repeats", type=int, default=7)
    args = parser.parse_args()
    torch.manual_seed(0)
    print(
        f"{args.model}, batch {args.batch_size}, {args.device}, {torch.get_num_threads()} threads"
    )
    results = [measure_ratios(class_count, args) for class_count in args.classes]
    rows = [[name, *(cell for cells in results for cell in cells[name])] for name in results[0]]
    header = [f"{kind}, K = {count:,}" for count in args.classes for kind in ("step", "alone")]
    print("\n" + format_markdown_table(rows, ["loss", *header]))
