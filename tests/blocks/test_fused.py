"""The Triton kernels give the results of eager torch, within the device memory budget."""

import numpy as np
import pytest
import torch

from svckit import SetPredictor
from svckit._blocks.devices import get_rows_class
from svckit._blocks.rows import RandomKey, Rows
from svckit.scores import APS, LAC, RAPS, SAPS, TopK
from tests.simulated import draw

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA")


def test_large_blocks_use_the_kernels():
    fused = pytest.importorskip("svckit._blocks.fused")
    assert fused.verify_kernels("cuda")
    assert get_rows_class(torch.zeros(2000, 1000, device="cuda")) is fused.FusedRows
    assert get_rows_class(torch.zeros(20, 1000, device="cuda")) is Rows


@pytest.mark.parametrize("temperature", [1, 0.7])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("class_count", [70, 2501])
def test_kernels_have_the_bits_of_eager_torch(class_count, dtype, temperature):
    fused = pytest.importorskip("svckit._blocks.fused")
    logits, labels = draw(24, class_count)
    logits[::2] = logits[::2].round()
    logits[::3] *= 40
    logits[::5, 1::3] = -np.inf
    logits[7, 1:] = -np.inf
    tensor = torch.tensor(logits, dtype=dtype, device="cuda")
    actual, expected = (
        rows_class(tensor, None, labels, RandomKey(50, 0.3)).at_temperature(temperature)
        for rows_class in (fused.FusedRows, Rows)
    )
    for name in ("total_mass", "odds_against_top", "label_gap", "label_rank", "label_head_mass"):
        assert torch.equal(getattr(actual, name), getattr(expected, name)), name
    for score in (LAC(), APS(), RAPS(), SAPS(), TopK()):
        scores = score.all_labels(expected)
        for threshold in (*score.true_label(actual)[:6, 0].tolist(), np.inf, -np.inf):
            assert torch.equal(score.sets(actual, threshold), scores <= threshold)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(2_000_000, 10), (100_000, 1000), (2000, 50_257)])
@pytest.mark.parametrize(
    "options",
    [
        *({"method": name} for name in ("lac", "aps", "raps", "top_k", "margin", "entmax", "auto")),
        {"method": "aps", "coverage": "class_wise"},
    ],
    ids=lambda options: "-".join(options.values()),
)
@pytest.mark.filterwarnings("ignore::svckit.CoverageWarning")
def test_device_memory_is_bounded(options, shape, dtype):
    generator = torch.Generator("cuda").manual_seed(0)
    logits = 4 * torch.randn(shape, generator=generator, dtype=dtype, device="cuda")
    labels = torch.multinomial(logits.float().softmax(1), 1, generator=generator)[:, 0]
    torch.cuda.reset_peak_memory_stats()
    baseline = torch.cuda.memory_allocated()
    sets = SetPredictor(**options).fit(logits, labels).predict(logits)
    assert torch.cuda.max_memory_allocated() - baseline - sets.numel() < 1e9
    assert sets.gather(1, labels[:, None]).float().mean() > 0.87
