import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True, scope="module")
def use_one_thread():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)  # for module-scoped fixtures, which run before `seed_torch`
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture(scope="session")
def make_blobs():
    """Return a factory of separable data. By default class 2 has no row, and class 4 has one."""

    def make(counts=(12, 60, 0, 23, 1), seed=0):
        labels = np.repeat(np.arange(len(counts)), counts)
        noise = np.random.default_rng(seed).normal(size=(len(labels), 6))
        return (4 * np.eye(6)[labels] + noise).astype(np.float32), labels

    return make


@pytest.fixture(scope="session")
def make_net():
    """Return a factory of one seeded network, with batch normalization and dropout."""

    def make():
        torch.manual_seed(0)
        nn = torch.nn
        layers = nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 5)
        return nn.Sequential(*layers)

    return make


@pytest.fixture(scope="session")
def make_loopback_environment():
    """Return a factory of environment variables for a process group on a free loopback port."""

    def make():
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        return os.environ | {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(port),
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
            "CUDA_VISIBLE_DEVICES": "",
            "OMP_NUM_THREADS": "1",
            "PYTHONPATH": str(Path(__file__).parents[2]),
        }

    return make


@pytest.fixture(scope="session")
def run_two_ranks(make_loopback_environment):
    """Return a function that runs a script as two ranks, without the start-up time of torchrun."""

    def run(script, directory):
        environment = make_loopback_environment() | {"WORLD_SIZE": "2"}
        command = [sys.executable, script, directory]
        ranks = [subprocess.Popen(command, env=environment | {"RANK": rank}) for rank in "01"]
        try:
            assert [rank.wait(timeout=300) for rank in ranks] == [0, 0]
        finally:
            for rank in ranks:
                rank.kill()

    return run
