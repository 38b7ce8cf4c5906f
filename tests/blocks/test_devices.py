"""Device tensors give the sets of NumPy arrays, with few host reads and without float64.

A bfloat16 tensor stays a tensor on the CPU, so it runs the device code path without a GPU.
"""

import weakref

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from svckit import SetPredictor, rules
from svckit._blocks import dataset, devices
from svckit._blocks.rows import Rows
from svckit.scores import APS, KNN, RAPS, SAPS, SOCOP, TACP, ClassSimilarity, Energy, Entmax
from tests.simulated import draw, long_tail

CLASS_COUNT = 60
PRIOR = long_tail(CLASS_COUNT, 5)
DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA")),
    pytest.param("mps", marks=pytest.mark.skipif(not torch.mps.is_available(), reason="no MPS")),
]
OPTIONS = {
    **{name: {"method": name} for name in ("lac", "aps", "top_k", "rank", "margin", "pas")},
    "raps": {"method": RAPS()},
    "saps": {"method": SAPS()},
    "entmax": {"method": Entmax()},
    "socop": {"method": SOCOP()},
    "energy": {"method": Energy()},
    "knn": {"method": KNN()},
    "knn_cosine": {"method": KNN(n_neighbors=2, metric="cosine")},
    "tacp": {"method": TACP(APS(), prior=PRIOR)},
    "similarity": {"method": ClassSimilarity(class_groups=np.arange(CLASS_COUNT) % 7)},
    "utility": {"method": rules.Utility()},
    "hybrid_error": {"method": rules.HybridError()},
    "class_wise": {"method": "aps", "coverage": "class_wise", "alpha": 0.5},
    "adjusted": {"method": "lac", "adjust": "logit_adjustment", "train_counts": PRIOR * 1e4},
}
each_option = pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)


def make_inputs(device, seed=0):
    """Return bfloat16 logits with ties, masks and saturated rows, their NumPy copy, and labels."""
    logits, labels = draw(1200, CLASS_COUNT, seed, prior=PRIOR)
    logits[::50] *= 30
    logits[::7, -1] = -np.inf
    tensor = torch.tensor(logits).bfloat16()
    return tensor.to(device), tensor.float().numpy(), labels


class HostReadCounter(TorchFunctionMode):
    """Counts the calls that copy values to the host, and the largest number of values copied."""

    count = largest = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in ("numpy", "tolist", "__array__"):
            self.count, self.largest = self.count + 1, max(self.largest, args[0].numel())
        return function(*args, **(kwargs or {}))


class SynchronizationCounter(TorchDispatchMode):
    """Counts the operators whose result or result shape the host must wait for."""

    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        if name.startswith("index") and isinstance(args[1], list | tuple):
            self.count += any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            self.count += name in ("_local_scalar_dense", "nonzero", "masked_select", "equal")
        return operator(*args, **(kwargs or {}))


class ForbidFloat64(TorchDispatchMode):
    """Raises as MPS does on any float64 tensor."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if any(getattr(v, "dtype", None) == torch.float64 for v in tree_leaves((args, result))):
            raise TypeError(f"{operator} uses float64")
        return result


class MemoryTracker(TorchDispatchMode):
    """Records the peak size of the storages that operators allocate."""

    peak = 0

    def __init__(self):
        super().__init__()
        self.sizes = weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        for value in tree_leaves(result):
            if isinstance(value, torch.Tensor):
                self.sizes[value.untyped_storage()] = value.untyped_storage().nbytes()
        self.peak = max(self.peak, sum(self.sizes.values()))
        return result


def assert_same_sets(sets, expected):
    """Libraries round `exp` differently, which can move a label that is at the threshold."""
    assert sets.dtype == torch.bool
    assert (sets.cpu().numpy() != expected).any(axis=1).mean() < 0.01


@each_option
@pytest.mark.parametrize("device", DEVICES)
def test_tensors_give_the_sets_of_arrays(device, options):
    tensor, array, labels = make_inputs(device)
    new_tensor, new_array, _ = make_inputs(device, seed=1)
    sets = SetPredictor(**options).fit(tensor, labels).predict(new_tensor)
    assert sets.device == tensor.device
    assert_same_sets(sets, SetPredictor(**options).fit(array, labels).predict(new_array))


@pytest.mark.parametrize(
    "options",
    [*OPTIONS.values(), {}, {"method": "raps"}, {"method": "lac", "adjust": "matrix"}],
    ids=[*OPTIONS, "auto", "tuned", "matrix"],
)
def test_float64_is_not_required(options):
    calibration, _, labels = make_inputs("cpu")
    tensor, array, _ = make_inputs("cpu", seed=1)
    with ForbidFloat64():
        predictor = SetPredictor(**options).fit(calibration, labels)
        sets = predictor.predict(tensor)
        assert predictor.conformity(tensor[:3]).dtype == torch.float32
    assert_same_sets(sets, predictor.predict(array))


@each_option
@pytest.mark.parametrize("device", DEVICES[:2])
def test_host_reads_do_not_grow_with_the_block_count(device, options, monkeypatch):
    tensor, _, labels = make_inputs(device)
    counts = []
    for block_rows in (1200, 300):
        monkeypatch.setattr(dataset, "get_block_values", lambda *_, n=block_rows: n * CLASS_COUNT)
        with HostReadCounter() as reads, SynchronizationCounter() as synchronizations:
            SetPredictor(**options).fit(tensor, labels).predict(tensor)
        counts.append(reads.count + synchronizations.count)
        assert reads.largest < tensor.numel() / 3
    assert 0 < counts[0] == counts[1]


@each_option
def test_temporaries_fit_the_assumed_workspace(options):
    tensor, _, labels = make_inputs("cpu")
    with MemoryTracker() as tracker:
        SetPredictor(**options).fit(tensor, labels).predict(tensor)
    is_knn = isinstance(options["method"], KNN)  # its distances have a fixed budget of their own
    assert 4 < tracker.peak / tensor.numel() < devices.DEFAULT_WORKSPACE * (3 if is_knn else 1)


@pytest.mark.slow
def test_unusable_kernels_fall_back_to_eager_torch():
    assert devices._load_fused_rows("meta") is Rows


@pytest.mark.parametrize("method", ["lac", "aps", "margin", lambda logits: -logits])
@pytest.mark.parametrize("device", DEVICES)
def test_invalid_row_is_reported_after_the_last_block(device, method):
    tensor, _, labels = make_inputs(device)
    predictor = SetPredictor(method).fit(tensor, labels)
    tensor[777, 3] = torch.nan
    with pytest.raises(ValueError, match="Row 777 "):
        predictor.predict(tensor)
