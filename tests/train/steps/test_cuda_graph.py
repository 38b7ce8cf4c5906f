import copy
import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import Subset, TensorDataset

from svckit_train import ArrayDataset, Stage, make_model, recipe_names, train
from svckit_train._steps.cuda_graph import (
    GraphedStep,
    has_python_callbacks,
    is_capturable,
    snapshot_host_state,
)
from svckit_train.augment import autoaugment
from svckit_train.stages import Objective
from tests.train.steps.emulation import emulate_cuda_graphs

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
GLOBAL_GENERATOR = np.random.default_rng(0)


class Scale(nn.Module):
    """Multiply the inputs by `get_factor(self)`."""

    def __init__(self, get_factor):
        super().__init__()
        self.get_factor, self.call_count, self.log, self.factor = get_factor, 0, [], 1.0
        self.generator, self.host_counter = np.random.default_rng(0), torch.zeros(())
        self.register_buffer("average", torch.ones(()))

    def forward(self, x):
        return x * self.get_factor(self)


def count_calls(module):
    module.call_count += 1
    return 1 + 1 / module.call_count


def rebind_buffer(module):
    module.average = module.average * 0.99
    return module.average


HOST_EFFECTS = {
    "counter": count_calls,
    "rebound buffer": rebind_buffer,
    "list": lambda module: module.log.append(0) or 1 + len(module.log) % 2,
    "host tensor": lambda module: 1 + module.host_counter.add_(0.01),
    "Python generator": lambda module: random.random(),
    "NumPy generator": lambda module: np.random.rand(),  # noqa: NPY002
    "torch generator": lambda module: torch.rand(()),
    "own generator": lambda module: module.generator.random(),
}


@pytest.mark.parametrize(
    "get_factor",
    [*HOST_EFFECTS.values(), lambda module: GLOBAL_GENERATOR.random()],
    ids=[*HOST_EFFECTS, "module-level generator"],
)
def test_snapshot_detects_host_effects(get_factor):
    model = nn.Sequential(Scale(get_factor))
    before = snapshot_host_state(model)
    model(torch.ones(2))
    assert snapshot_host_state(model) != before


def test_snapshot_is_unchanged_by_a_pure_forward_and_backward_pass():
    model = nn.Sequential(make_model("small_cnn", 5, width=2), Scale(lambda module: 2.0))
    model.eval()  # In training mode, the running statistics of a CPU model are host state.
    before = snapshot_host_state(model)
    model(torch.ones(4, 3, 8, 8)).sum().backward()
    assert snapshot_host_state(model) == before


def test_third_party_components_must_opt_in():
    class Inherits(Objective):
        pass

    class Declares(Objective):
        capturable = True

    def jitter(x):
        return x

    assert not is_capturable(Inherits.__new__(Inherits))
    assert is_capturable(Declares.__new__(Declares))
    assert is_capturable(autoaugment)
    assert is_capturable(nn.CrossEntropyLoss())
    assert not is_capturable(jitter)
    jitter.capturable = True
    assert is_capturable(jitter)


def test_hooks_and_compilation_prevent_capture():
    model = nn.Sequential(nn.Linear(2, 2))
    assert not has_python_callbacks(model)
    assert has_python_callbacks(torch.compile(model, backend="eager"))
    for register in (model[0].register_forward_hook, model[0].weight.register_hook):
        with register(print):
            assert has_python_callbacks(model)


@pytest.fixture
def replays(monkeypatch):
    """Return a list that gets one entry per replayed step. Without a GPU, graphs are emulated."""
    if not torch.cuda.is_available():
        emulate_cuda_graphs(monkeypatch)
    calls, replay = [], GraphedStep._replay
    monkeypatch.setattr(GraphedStep, "_replay", lambda *args: calls.append(0) or replay(*args))
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    return calls


def make_images():
    labels = np.repeat(np.arange(5), [30, 100, 0, 36, 1])
    noise = np.random.default_rng(0).integers(0, 90, (len(labels), 16, 16, 3))
    return ArrayDataset((noise + 40 * labels[:, None, None, None]).astype("uint8"), labels)


def assert_graph_equals_eager(model, data, recipe, **options):
    options = {"epochs": 3, "batch_size": 16, "precision": "float32"} | options
    graphed, eager = (
        train(copy.deepcopy(model), data, recipe, cuda_graph=flag, **options)
        for flag in (True, False)
    )
    assert_close(graphed.model.state_dict(), eager.model.state_dict(), atol=2e-3, rtol=2e-3)
    losses, expected = ([record["loss"] for record in run.history] for run in (graphed, eager))
    assert losses == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        ("cross_entropy", {"optimizer": "layerwise", "augment": "autoaugment"}),
        ("cross_entropy", {"precision": "float16", "optimizer": "sgd", "clip": 1}),
        ("cross_entropy", {"precision": "bfloat16", "batch_size": 8, "accumulate": 2}),
        ("ib_oko_mb", {"augment": "crop_flip", "optimizer": "sgd"}),
        ("am_softmax + deferred_reweighting(start=0.5) + crt(length=1)", {"augment": "simclr"}),
    ],
)
def test_replay_equals_eager(replays, recipe, options):
    torch.manual_seed(0)
    assert_graph_equals_eager(make_model("small_cnn", 5, width=2), make_images(), recipe, **options)
    assert len(replays) >= 24


@pytest.mark.parametrize(
    "get_factor",
    [
        *(pytest.param(HOST_EFFECTS[name], id=name) for name in ("counter", "own generator")),
        pytest.param(lambda module: module.average.item(), id="host read"),
        pytest.param(HOST_EFFECTS["torch generator"], id="torch generator", marks=requires_cuda),
        pytest.param(lambda module: torch.ones(1).cuda(), id="copy to device", marks=requires_cuda),
    ],
)
def test_host_effects_fall_back_to_eager(replays, make_blobs, get_factor):
    model = nn.Sequential(nn.Linear(6, 5), nn.Dropout(0.1), Scale(get_factor))
    assert_graph_equals_eager(model, make_blobs(), Stage(), batch_size=8)
    assert not replays


def test_replay_that_differs_from_eager_is_discarded(replays, make_blobs):
    factors = itertools.cycle([1.0, 2.0, 3.0])  # No snapshot reaches the state of a closure.
    model = nn.Sequential(nn.Linear(6, 5), Scale(lambda module: next(factors)))
    train(model, make_blobs(), Stage(), epochs=2, batch_size=8)
    assert len(replays) == 1


@pytest.mark.slow
@pytest.mark.parametrize("recipe", sorted(set(recipe_names()) - {"from_run"}))
def test_no_recipe_captures_a_stale_value(replays, make_blobs, make_net, recipe):
    def add_noise(x):
        return x + 0.1 * torch.randn_like(x)

    add_noise.capturable = True
    data = make_blobs()
    if recipe in ("cmo", "glmc"):
        model, data, augment = make_model("small_cnn", 5, width=2), make_images(), "crop"
    else:
        model, augment = make_net(), add_noise
    assert_graph_equals_eager(model, data, recipe, epochs=2, batch_size=12, augment=augment)


def test_attribute_changed_between_epochs_takes_effect(replays, make_blobs):
    def fit(cuda_graph):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 5), Scale(lambda module: module.factor))
        options = {"callback": lambda record: setattr(model[1], "factor", 3.0 * record["epoch"])}
        train(
            model, make_blobs(), Stage(), epochs=3, batch_size=8, cuda_graph=cuda_graph, **options
        )
        return model.state_dict()

    assert_close(fit(True), fit(False))
    assert replays


@requires_cuda
def test_device_resident_data_equals_host_data(make_blobs, make_net):
    x, y = map(torch.as_tensor, make_blobs())
    reversed_twice = Subset(ArrayDataset(x.flip(0), y.flip(0)), range(len(y))[::-1])
    datasets = list(zip(x, y, strict=True)), TensorDataset(x, y), reversed_twice
    expected, *others = (
        train(make_net(), data, Stage(), epochs=2, batch_size=8).model for data in datasets
    )
    for model in others:
        assert_close(model.state_dict(), expected.state_dict())


@requires_cuda
def test_graph_memory_does_not_grow_with_epochs(replays):
    reserved = []
    options = {"callback": lambda record: reserved.append(torch.cuda.memory_reserved())}
    train(make_model("small_cnn", 5), make_images(), Stage(), epochs=12, batch_size=16, **options)
    assert replays
    assert reserved[-1] <= reserved[3]
