"""Two processes with half a batch each must behave as one process with all of it."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from svckit_train.losses import make_loss

COUNTS = [40, 7, 0, 300, 1, 12]
# No class has three rows, so the hardest sets are not random; rank 0 single could form none.
BATCHES = torch.tensor([[0, 1, 4, 5, 3, 3, 0, 2], [4, 0, 3, 1, 5, 5, 3, 0]])
PADDED_LABELS = torch.tensor([0, -100, 4, 5, 4, 3, 0, -100])
LOSSES = [
    ("ib_oko", {"odd": "hardest", "k": 2, "weights": "inverse_frequency"}),
    ("ib_oko_mb", {"odd": "hardest"}),
    ("seesaw", {}),
    ("online_prior", {}),
    ("ghm", {"momentum": 0.5}),
]


def compare_with_one_process(rank):
    local_rows = slice(4 * rank, 4 * rank + 4)
    for name, options in LOSSES:
        torch.manual_seed(0)
        model = torch.nn.Linear(3, 6)
        parallel = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(model))
        single = make_loss(name, COUNTS, across_ranks=False, **options)
        shared = make_loss(name, COUNTS, **options)
        for x, y in zip(torch.randn(2, 8, 3), BATCHES, strict=True):
            single(model(x), y).backward()
            shared(parallel(x[local_rows]), y[local_rows]).backward()
            assert_close(parallel.module.weight.grad, model.weight.grad)
            assert_close(shared.state_dict(), single.state_dict())
        if rank == 0:  # Validation on one rank must not wait for the other.
            with torch.no_grad():
                assert shared.eval()(model(x), y).isfinite()
    single, shared = (
        make_loss("ib_oko", COUNTS, odd="hardest", across_ranks=x) for x in (False, True)
    )
    logits = torch.randn(8, 6)
    value = shared(logits[local_rows], PADDED_LABELS[local_rows])
    dist.all_reduce(value)
    assert_close(value / 2, single(logits, PADDED_LABELS))
    single, shared = (
        make_loss("proco", COUNTS, n_features=6, batch_norm=False, across_ranks=x)
        for x in (False, True)
    )
    shared.load_state_dict(single.state_dict())
    single(logits, BATCHES[0], views=logits[None])
    shared(logits[local_rows], BATCHES[0, local_rows], views=logits[None, local_rows])
    assert_close(shared.means, single.means)
    loss, states = make_loss("cact", COUNTS), [torch.empty(6), torch.empty(6)]
    loss(torch.zeros(4, 6), BATCHES[0, local_rows])
    dist.all_gather(states, loss.multipliers)
    assert_close(*states)
    assert states[0].any()


@pytest.mark.slow
def test_two_processes_match_one(tmp_path):
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[3]), "OMP_NUM_THREADS": "1"}
    env["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    command = [sys.executable, __file__, (tmp_path / "store").as_uri()]
    processes = [subprocess.Popen([*command, rank], env=env) for rank in "01"]
    try:
        assert [process.wait(timeout=120) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()


if __name__ == "__main__":
    dist.init_process_group("gloo", sys.argv[1], rank=int(sys.argv[2]), world_size=2)
    compare_with_one_process(dist.get_rank())
    dist.destroy_process_group()
