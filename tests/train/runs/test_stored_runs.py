"""Runs that earlier versions stored resume, and reach the results that they would have reached."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from svckit_train import Stage, make_model, train
from svckit_train._runs.migrations import migrate_v1_settings
from tests.train.runs.write_fixtures import DATA, train_case

V1_DIRECTORY = Path(__file__).parents[2] / "stored" / "v1"
CASES = [
    pytest.param(archive, case.name, id=f"{archive.stem}-{case.name}")
    for archive in sorted(Path(__file__).parent.glob("v*.zip"))
    for case in zipfile.Path(archive).iterdir()
]


def extract_case(archive, recipe, directory):
    with zipfile.ZipFile(archive) as file:
        file.extractall(directory, [n for n in file.namelist() if n.startswith(f"{recipe}/")])
    return directory / recipe


def read_log(out):
    return [json.loads(line) for line in (out / "log.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(("archive", "recipe"), CASES)
def test_stored_run_resumes(archive, recipe, tmp_path):
    out = extract_case(archive, recipe, tmp_path)
    log, expected = read_log(out), np.load(out / "expected.npz")
    for _ in range(2):  # The second call reads the checkpoint that the first one wrote.
        run = train_case(recipe, out=out, resume=True)
        assert run.history[:-1] == log
        assert_allclose(run.predict(DATA)[0], expected["logits"], atol=5e-3)
        assert_allclose(run.logit_prior, expected["prior"], atol=5e-3)


def test_version_1_run_with_explicit_settings_resumes(tmp_path):
    expected = np.load(V1_DIRECTORY / "run.expected.npz")
    out, records = shutil.copytree(V1_DIRECTORY / "run", tmp_path / "run"), []
    data, log = (expected["inputs"], expected["labels"]), read_log(out)
    options = {"lr": 0.1, "weight_decay": 0.01, "warmup": 0.0, "epochs": 4, "batch_size": 64}
    options |= {"device": "cpu", "out": out, "resume": True, "callback": records.append}
    run = train(torch.nn.Linear(4, 4), data, "balanced_softmax", **options)
    assert [record["epoch"] for record in records] == [3, 4]
    assert run.history[:2] == log
    assert_allclose(run.predict(data)[0], expected["logits"], atol=1e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": make_model("small_cnn", 5, width=3)}, "does not match this model"),
        ({"recipe": "focal"}, "recipe was default"),
        ({"recipe": Stage(loss="ib_oko_mb")}, "does not match this model and recipe"),
        ({"augment": "crop"}, "augment was None"),
        ({"epochs": 4}, "epochs was 3"),
    ],
)
def test_version_1_run_rejects_other_settings(change, message, tmp_path):
    out = extract_case(Path(__file__).with_name("v1.zip"), "default", tmp_path)
    checkpoint = (out / "checkpoint-1.pt").read_bytes()
    arguments = {"model": make_model("small_cnn", 5, width=2), "data": DATA, "batch_size": 24}
    with pytest.raises(FileExistsError, match=message):
        train(**arguments | change, out=out, resume=True, device="cpu")
    assert (out / "checkpoint-1.pt").read_bytes() == checkpoint


def test_version_1_reprs_become_json_values():
    settings = {"recipe": "sam(rho=0.5)", "precision": "torch.bfloat16", "lr": "np.float64(0.1)"}
    settings |= {"augment": "<function crop>", "schedule": "<function <lambda>>", "model": "Linear"}
    assert migrate_v1_settings(settings) == {
        "recipe": "sam(rho=0.5)",
        "precision": "bfloat16",
        "lr": 0.1,
        "augment": "crop",
        "schedule": "<function <lambda>>",
    }
