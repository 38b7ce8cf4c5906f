"""The script of each rank of test_distributed. Its argument is the working directory."""

import os
import sys
from pathlib import Path

import torch
from torch import nn

from svckit_train import train
from svckit_train.cli import main

directory, rank = Path(sys.argv[1]), int(os.environ["RANK"])
data = tuple(torch.load(directory / "data.pt", weights_only=True))
results = {}


def make_net(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 5))


def make_linear(n_classes=5):
    torch.manual_seed(0)
    return nn.Linear(6, n_classes)


def fit(model, recipe, rows=data, **options):
    return train(model, rows, recipe, **{"epochs": 3, "batch_size": 8, "device": "cpu"} | options)


results["plain"] = fit(
    make_linear(), "cross_entropy", accumulate=2, optimizer="sgd"
).model.state_dict()

# With one row of the pair on each rank, a set exists only if the ranks share their rows.
pairs = data[0][:4], torch.tensor([0, 0, 1, 1])
hardest = "ib_oko(odd='hardest')"
results["sets"] = fit(
    make_linear(), hardest, pairs, batch_size=2, epochs=8, optimizer="sgd"
).model.state_dict()

singletons = data[0][:4], torch.arange(4)
fit(make_linear(), "ib_oko_mb", singletons, batch_size=2, epochs=1, out=directory / "bank")

for name in ("ib_oko_mb", "ib_oko_mb + sam(rho=0)"):
    results[name] = fit(
        make_linear(), name, batch_size=3, epochs=1, accumulate=2
    ).model.state_dict()

for index, recipe in enumerate(["ib_oko_mb(k=2) + sam + crt(length=0.5)", "oko_aux"]):
    uninterrupted = fit(
        make_net(seed=rank), recipe, validation=data, out=directory / f"uninterrupted{index}"
    )
    results[f"uninterrupted{index}"], results[f"log{index}"] = (
        uninterrupted.model.state_dict(),
        uninterrupted.history,
    )
    save, out = torch.save, directory / f"stopped{index}"

    def save_until_disk_is_full(state, file, save=save):
        if state["epochs_done"] == 2:
            raise OSError("No space left")
        save(state, file)

    torch.save = save_until_disk_is_full
    try:
        fit(make_net(), recipe, out=out)
    except OSError as error:
        results["error"] = str(error)
    torch.save = save
    results[f"resumed{index}"] = fit(make_net(), recipe, out=out, resume=True).model.state_dict()

odd_length_data = data[0][:-1], data[1][:-1]
uninterrupted.export(odd_length_data, directory / "logits.npz", batch_size=7)
results["logits"] = torch.from_numpy(uninterrupted.predict(odd_length_data)[0])
results["status"] = main(
    [f"{directory}/data.npz", "--out", f"{directory}/command", "--epochs", "1"]
)
torch.save(results, directory / f"rank{rank}.pt")
