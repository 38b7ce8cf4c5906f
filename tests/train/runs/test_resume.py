import json
import random

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from svckit_train import Stage, train
from svckit_train.stages import Hook

CHECKPOINT, SETTINGS = "checkpoint-1.pt", "svckit-run.json"
OPTIONS = {"epochs": 3, "batch_size": 16, "device": "cpu"}


def interrupt_after(epoch):
    def callback(record):
        if record["epoch"] == epoch:
            raise KeyboardInterrupt

    return callback


def drop_timings(history):
    return [{**record, "seconds": None} for record in history]


class RandomDataset:
    """Draws from all three global generators, as user-defined transforms do."""

    def __init__(self, x, y):
        self.x, self.labels = torch.as_tensor(x), y

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        noise = torch.rand(6) + random.random() + np.random.rand()  # noqa: NPY002
        return self.x[row] + noise, self.labels[row]


@pytest.mark.parametrize(
    ("recipe", "stop", "options"),
    [
        ("ib_oko_mb(k=2)", 1, {}),
        ("ib_oko_mb", 2, {"precision": "float16", "accumulate": 2}),
        pytest.param("cross_entropy", 2, {"workers": 1}, marks=pytest.mark.slow),
        ("oko_aux", 2, {"optimizer": "sgd"}),
        ("seesaw + progressively_balanced + sam", 1, {}),
        ("ldam + deferred_reweighting(start=0.5) + crt(length=1)", 3, {}),
        ("ldam + crt(length=1, cache=True)", 4, {}),
        ("ib_oko + crt", 4, {}),
    ],
)
@pytest.mark.filterwarnings("ignore::svckit_train.priors.PriorCorrectionWarning")
def test_interrupted_run_resumes_exactly(make_blobs, make_net, tmp_path, recipe, stop, options):
    data, options = RandomDataset(*make_blobs()), OPTIONS | options
    uninterrupted = train(make_net(), data, recipe, **options)
    with pytest.raises(KeyboardInterrupt):
        train(make_net(), data, recipe, out=tmp_path, callback=interrupt_after(stop), **options)
    other_model = make_net()
    torch.nn.init.zeros_(other_model[0].weight)
    resumed = train(other_model, data, recipe, out=tmp_path, resume=True, **options)

    assert_close(resumed.model.state_dict(), uninterrupted.model.state_dict(), rtol=0, atol=0)
    np.testing.assert_array_equal(resumed.logit_prior, uninterrupted.logit_prior)
    logged = [json.loads(line) for line in (tmp_path / "log.jsonl").read_text().splitlines()]
    assert drop_timings(logged) == drop_timings(uninterrupted.history)
    assert_close(
        torch.load(tmp_path / "weights.pt", weights_only=True), uninterrupted.model.state_dict()
    )


def test_interrupted_save_keeps_the_previous_checkpoint(
    make_blobs, make_net, tmp_path, monkeypatch
):
    save = torch.save

    def fail_on_second(state, file):
        if state["epochs_done"] == 2:
            file.write(b"half")
            raise KeyboardInterrupt
        save(state, file)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(torch, "save", fail_on_second)
        train(make_net(), make_blobs(), out=tmp_path, **OPTIONS)
    temporary_file = tmp_path / ".0123abcd.checkpoint-1.pt"
    temporary_file.write_bytes(b"half")
    resumed = train(make_net(), make_blobs(), out=tmp_path, resume=True, **OPTIONS)
    uninterrupted = train(make_net(), make_blobs(), **OPTIONS)
    assert_close(resumed.model.state_dict(), uninterrupted.model.state_dict(), rtol=0, atol=0)
    assert not temporary_file.exists()


def test_different_run_is_not_overwritten(make_blobs, make_net, tmp_path):
    def read_files():
        return {path.name: path.read_bytes() for path in tmp_path.glob("[!.]*")}

    train(make_net(), make_blobs(), out=tmp_path, **OPTIONS)
    before = read_files()
    arguments = {"model": make_net(), "data": make_blobs(), "out": tmp_path, **OPTIONS}
    with pytest.raises(FileExistsError, match="already holds a run"):
        train(**arguments)
    changes = {
        "recipe": "focal",
        "lr": 1,
        "data": make_blobs(seed=1),
        "model": torch.nn.Linear(6, 5),
    }
    for name, value in changes.items():
        with pytest.raises(FileExistsError, match=f"another run: {name} was"):
            train(**arguments | {name: value}, resume=True)
    assert read_files() == before


@pytest.mark.parametrize("name", ["model.safetensors", "model.json", "weights.pt"])
def test_foreign_file_is_not_overwritten(make_blobs, make_net, tmp_path, name):
    (tmp_path / name).write_text("downloaded")
    with pytest.raises(FileExistsError, match=f"would overwrite .*{name}"):
        train(make_net(), make_blobs(), out=tmp_path, resume=True, **OPTIONS)
    assert (tmp_path / name).read_text() == "downloaded"


def test_locked_directory_raises(make_blobs, make_net, tmp_path):
    def start_second_run(record):
        train(make_net(), make_blobs(), out=tmp_path, resume=True, **OPTIONS)

    with pytest.raises(FileExistsError, match="Another process"):
        train(make_net(), make_blobs(), out=tmp_path, callback=start_second_run, **OPTIONS)


def test_directory_of_a_failed_start_can_be_reused(make_blobs, make_net, tmp_path):
    with pytest.raises(ValueError, match="Unknown loss option"):
        train(make_net(), make_blobs(), "focal(gama=1)", out=tmp_path, **OPTIONS)
    assert (
        len(train(make_net(), make_blobs(), "focal(gamma=1)", out=tmp_path, **OPTIONS).history) == 3
    )


@pytest.mark.parametrize(("last_step_only", "cause"), [(False, "loss"), (True, "weights")])
def test_divergence_keeps_the_last_finite_checkpoint(
    make_blobs, make_net, tmp_path, last_step_only, cause
):
    class InjectNaN(Hook):
        def after_step(self, training):
            if training.epoch == 2 and (training.progress > 0.94 or not last_step_only):
                training.model[-1].weight.data.fill_(torch.nan)

    with pytest.raises(FloatingPointError, match=f"{cause} became NaN.*epoch 3.*epoch 2 is in"):
        train(make_net(), make_blobs(), Stage(hooks=[InjectNaN]), out=tmp_path, **OPTIONS)
    checkpoint = torch.load(tmp_path / "checkpoint-1.pt", weights_only=True)
    assert (checkpoint["version"], checkpoint["epochs_done"]) == (2, 2)
    assert all(values.isfinite().all() for values in checkpoint["model"].values())


def zero_weights(path):
    """Zero the bytes of one tensor, which leaves the archive's structure valid."""
    weight = torch.load(path, weights_only=True)["model"]["0.weight"].numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(weight, bytes(len(weight))))


def delete_seed(path):
    content = json.loads(path.read_text())
    del content["settings"]["seed"]
    path.write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("name", "corrupt", "message"),
    [
        (CHECKPOINT, lambda path: path.write_bytes(path.read_bytes()[:2000]), "corrupt"),
        (CHECKPOINT, zero_weights, "corrupt"),
        (CHECKPOINT, lambda path: torch.save({"x": random.Random()}, path), "other than tensors"),
        (CHECKPOINT, lambda path: torch.save({"version": 3}, path), "upgrade svckit"),
        (SETTINGS, lambda path: path.write_text("{"), "corrupt"),
        (SETTINGS, lambda path: path.write_text('{"version": 2}'), "corrupt"),
        (SETTINGS, lambda path: path.write_text('{"version": 3}'), "upgrade svckit"),
        (SETTINGS, delete_seed, "lacks .*seed"),
    ],
)
def test_corrupt_file_raises(make_blobs, make_net, tmp_path, name, corrupt, message):
    train(make_net(), make_blobs(), out=tmp_path, **OPTIONS)
    corrupt(tmp_path / name)
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        train(make_net(), make_blobs(), out=tmp_path, resume=True, **OPTIONS)


def test_renamed_model_class_resumes(make_blobs, tmp_path):
    first = train(type("Old", (torch.nn.Linear,), {})(6, 5), make_blobs(), out=tmp_path, **OPTIONS)
    renamed = type("New", (torch.nn.Linear,), {})(6, 5)
    train(renamed, make_blobs(), out=tmp_path, resume=True, **OPTIONS)
    assert_close(renamed.state_dict(), first.model.state_dict())
