import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from svckit.files import load_logits
from svckit_train import train

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def directory(make_blobs, run_two_ranks, tmp_path_factory):
    directory = tmp_path_factory.mktemp("ranks")
    torch.save([torch.as_tensor(array) for array in make_blobs()], directory / "data.pt")
    np.savez(directory / "data.npz", x=make_blobs()[0], y=make_blobs()[1])
    run_two_ranks(Path(__file__).with_name("two_ranks.py"), directory)
    return directory


@pytest.fixture(scope="module")
def results(directory):
    return [torch.load(directory / f"rank{rank}.pt", weights_only=True) for rank in range(2)]


def train_one_process(data, recipe, **options):
    torch.manual_seed(0)
    model = torch.nn.Linear(6, 5)
    return train(model, data, recipe, optimizer="sgd", device="cpu", **options).model.state_dict()


def test_two_ranks_equal_one_process_with_twice_the_batch_size(results, make_blobs):
    assert_close(
        results[0]["plain"],
        train_one_process(make_blobs(), "cross_entropy", epochs=3, batch_size=32),
    )


def test_sets_span_the_ranks(results, make_blobs):
    pairs = make_blobs()[0][:4], [0, 0, 1, 1]
    assert_close(
        results[0]["sets"],
        train_one_process(pairs, "ib_oko(odd='hardest')", epochs=8, batch_size=4),
    )


def test_the_bank_holds_the_rows_of_both_ranks(directory):
    checkpoint = torch.load(directory / "bank" / "checkpoint-1.pt", weights_only=True)
    assert checkpoint["objective"]["loss.seen"].tolist() == [True] * 4 + [False]


@pytest.mark.parametrize("index", [0, 1])
def test_ranks_agree_and_resume_exactly(results, index):
    for rank_results in results:
        assert rank_results["error"] == "No space left"
        for name in ("uninterrupted", "resumed"):
            assert_close(
                rank_results[f"{name}{index}"], results[0][f"uninterrupted{index}"], rtol=0, atol=0
            )
    first, second = ({**rank_results[f"log{index}"][-1], "seconds": 0} for rank_results in results)
    assert first == second


def test_exported_rows_are_neither_repeated_nor_reordered(directory, results, make_blobs):
    data = load_logits(directory / "logits.npz")
    np.testing.assert_array_equal(data.labels, make_blobs()[1][:-1])
    np.testing.assert_allclose(data.logits, results[1]["logits"], atol=1e-5)


def test_sam_restores_the_bank_rows_that_the_other_rank_wrote(results):
    assert_close(results[0]["ib_oko_mb + sam(rho=0)"], results[0]["ib_oko_mb"], rtol=0, atol=0)


def test_the_command_runs_on_both_ranks(directory, results):
    assert [rank_results["status"] for rank_results in results] == [0, 0]
    assert len(load_logits(directory / "command" / "cal.npz").labels) == 19


def test_torchrun_resumes_after_a_rank_is_killed(make_loopback_environment, tmp_path):
    def launch(mode):
        environment = make_loopback_environment()
        address = ["--master-addr", "127.0.0.1", "--master-port", environment["MASTER_PORT"]]
        script = [Path(__file__).with_name("killed_rank.py"), tmp_path, mode]
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
        with subprocess.Popen([*command, *address, *script], env=environment) as launcher:
            try:
                return launcher.wait(timeout=300)
            finally:
                launcher.terminate()  # torchrun forwards SIGTERM to its ranks.

    def read_losses(name):
        lines = (tmp_path / name / "log.jsonl").read_text().splitlines()
        return [json.loads(line)["loss"] for line in lines]

    assert launch("kill") != 0
    assert len(read_losses("resumed")) == 2
    assert launch("resume") == 0
    assert read_losses("resumed") == read_losses("uninterrupted")
    resumed, expected = (
        torch.load(tmp_path / name / "weights.pt") for name in ("resumed", "uninterrupted")
    )
    assert_close(resumed, expected, rtol=0, atol=0)
