"""Train with odd-k-out losses in a plain PyTorch loop, then calibrate prediction sets.

Run: python examples/oko_in_your_own_loop.py
"""

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from svckit import SetPredictor
from svckit_train import make_loss, make_sampler

COUNTS = [80, 53, 35, 23, 15, 10, 7, 4, 3, 1]
EPOCHS = 40


def train_model(loss_name: str, x: Tensor, y: Tensor) -> tuple[nn.Module, Tensor | None]:
    """Return a trained model, and the class prior that its logits reflect."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, len(COUNTS)))
    loss = make_loss(loss_name, COUNTS)
    # `oko_hard` names the sampler that builds its sets; `ib_oko_mb` takes any batches.
    sampler_name, options = loss.sampler or ("instance_balanced", {})
    sampler = make_sampler(sampler_name, y, batch_size=32, **options)
    loader = DataLoader(TensorDataset(x, y), batch_sampler=sampler)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for epoch in range(EPOCHS):
        sampler.set_epoch(epoch, EPOCHS)
        for inputs, labels in loader:
            optimizer.zero_grad()
            loss(model(inputs), labels).backward()
            optimizer.step()
    return model.eval(), loss.logit_prior


def main() -> None:
    images, digits = load_digits(return_X_y=True)
    order = torch.randperm(len(digits), generator=torch.Generator().manual_seed(0))
    x, y = torch.tensor(images / 16).float()[order], torch.tensor(digits)[order]
    train = torch.cat([(y[:1000] == k).nonzero()[:n, 0] for k, n in enumerate(COUNTS)])
    cal, test = slice(1000, 1400), slice(1400, None)
    for name in ("cross_entropy", "ib_oko_mb", "oko_hard"):
        model, logit_prior = train_model(name, x[train], y[train])
        logits = model(x).detach()
        predictor = SetPredictor(coverage="macro", train_counts=COUNTS, logit_prior=logit_prior)
        report = predictor.fit(logits[cal], y[cal]).evaluate(logits[test], y[test])
        print(f"{name:14} macro coverage {report.macro_coverage:.2f}, size {report.mean_size:.2f}")


if __name__ == "__main__":
    main()
