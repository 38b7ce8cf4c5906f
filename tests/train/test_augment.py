import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.testing import assert_close

from svckit_train import augment
from svckit_train.augment import AUGMENTS, crop_flip, select_image_augment


@pytest.mark.parametrize("name", AUGMENTS)
@settings(max_examples=12, deadline=None, derandomize=True)
@given(
    shape=st.tuples(st.integers(1, 20), st.sampled_from([1, 3, 4]), *[st.integers(4, 20)] * 2),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    is_constant=st.booleans(),
)
def test_policy_keeps_shape_dtype_range_and_input(name, shape, dtype, is_constant):
    torch.manual_seed(0)
    images = torch.ones(shape, dtype=dtype) if is_constant else torch.rand(shape, dtype=dtype)
    original, result = images.clone(), AUGMENTS[name](images)
    assert torch.equal(images, original)
    assert (result.shape, result.dtype) == (images.shape, dtype)
    assert result.is_contiguous()
    assert -1e-6 <= result.min() <= result.max() <= 1 + 1e-6


@pytest.mark.parametrize("name", AUGMENTS)
def test_policy_draws_parameters_per_image(name):
    torch.manual_seed(0)
    result = AUGMENTS[name](torch.rand(1, 3, 32, 32).repeat(16, 1, 1, 1))
    assert len(result.unique(dim=0)) > 12


def test_crop_flip_returns_windows_of_the_padded_image():
    torch.manual_seed(0)
    image = torch.rand(1, 3, 16, 16)
    padded = F.pad(image[0], (2,) * 4)
    windows = [padded[:, i : i + 16, j : j + 16] for i in range(5) for j in range(5)]
    expected = torch.stack([*windows, *(window.flip(2) for window in windows)])
    assert torch.equal(crop_flip(image.repeat(800, 1, 1, 1)).unique(dim=0), expected.unique(dim=0))


@pytest.mark.parametrize("name", ["strong", "autoaugment", "simclr"])
def test_policy_does_not_clip_images_on_another_scale(name):
    torch.manual_seed(0)
    images, results = torch.rand(8, 3, 12, 12).round(), []
    for scale in (1, 255):
        torch.manual_seed(0)
        results.append(AUGMENTS[name](scale * images) / scale)
    assert_close(*results)
    assert AUGMENTS[name](4 * images - 2).min() < -1


@pytest.mark.parametrize("batch_size", [1, 7])
def test_autoaugment_applies_an_operation_at_its_probability(monkeypatch, batch_size):
    monkeypatch.setattr(augment, "_AUTOAUGMENT_OPERATIONS", [(torch.ones_like, 0.2)])
    torch.manual_seed(0)
    results = [augment.autoaugment(torch.zeros(batch_size, 1, 8, 8)) for _ in range(600)]
    rates = (torch.stack(results).amax((2, 3, 4)) == 1).float().mean(0)
    assert_close(rates, torch.full_like(rates, 0.2), atol=0.05, rtol=0)


def test_equalize_gives_a_uniform_histogram():
    torch.manual_seed(0)
    values = augment._equalize(0.2 + 0.7 * torch.rand(1, 1, 64, 64) ** 1.5).flatten().sort().values
    assert_close(values, torch.linspace(0, 1, len(values)), atol=0.04, rtol=0)


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        (torch.rand(2, 3, 32, 32), "autoaugment"),
        (4 * torch.rand(2, 3, 32, 32) - 2, "autoaugment"),
        (torch.rand(2, 1, 28, 28), "autoaugment_no_flip"),
        (-80 * torch.rand(2, 1, 64, 64), None),
        (torch.rand(2, 12, 32, 32), None),
        (torch.rand(2, 3, 1, 500), None),
        (torch.rand(2, 64), None),
        ({"input_ids": torch.ones(2, 8)}, None),
    ],
)
def test_default_policy_applies_only_to_images(x, expected):
    assert select_image_augment("autoaugment", x) == expected
