"""Batched image augmentation on the batch's device.

Each image policy takes and returns float images of shape (B, C, H, W), usually in [0, 1]. It draws
new parameters for each image from torch's generator, and never reads from the device, so a CUDA
graph can replay it.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from svckit.validation import InputError, make_unknown_name_error

Augment = Callable[[Any], Any]  # A user-defined policy may take any batch of inputs.

_MIN_IMAGE_SIDE = 16


def crop(images: Tensor, *, flip: bool = False) -> Tensor:
    """Translate by up to an eighth of the side, filling with zeros: a pad-4 crop at 32 pixels.

    Parameters
    ----------
    images : Tensor of shape (B, C, H, W)
    flip : bool, default=False
        Also mirror each image horizontally with probability 0.5.

    Returns
    -------
    Tensor of shape (B, C, H, W)
    """
    _check_images(images)
    count, _, height, width = images.shape
    padding = max(1, min(height, width) // 8)
    top, left = torch.randint(2 * padding + 1, (2, count), device=images.device)
    windows = F.pad(images, (padding,) * 4).unfold(2, height, 1).unfold(3, width, 1)
    images = windows[torch.arange(count, device=images.device), :, top, left]
    return torch.where(_draw_mask(images, 0.5), images.flip(3), images) if flip else images


def crop_flip(images: Tensor) -> Tensor:
    """Apply :func:`crop` and a horizontal flip: the standard CIFAR policy.

    Parameters
    ----------
    images : Tensor of shape (B, C, H, W)

    Returns
    -------
    Tensor of shape (B, C, H, W)
    """
    return crop(images, flip=True)


def strong(images: Tensor) -> Tensor:
    """Apply :func:`crop_flip`, an affine transform, color jitter and Cutout.

    Parameters
    ----------
    images : Tensor of shape (B, C, H, W)

    Returns
    -------
    Tensor of shape (B, C, H, W)
    """
    images, restore_range = _to_unit_range(crop_flip(images))
    angle, shear = _draw_uniform(images, math.radians(20)), _draw_uniform(images, 0.2)
    zoom = _draw_uniform(images, 0.2).exp()
    cos, sin, zero = zoom * angle.cos(), zoom * angle.sin(), torch.zeros_like(angle)
    warped = _apply_affine(images, [cos, shear - sin, zero, sin, cos, zero])
    images = _jitter_colors(torch.where(_draw_mask(images, 0.5), warped, images), 0.4)
    images = torch.where(_draw_mask(images, 0.1) & (images > 0.5), 1 - images, images)
    return restore_range(_apply_cutout(images))


def autoaugment(images: Tensor, *, flip: bool = True) -> Tensor:
    """Apply :func:`crop`, the operations of AutoAugment's CIFAR-10 policy, and Cutout.

    The published policy draws one of 25 pairs of operations per image. This batched form draws each
    operation independently, at about its frequency and range of magnitudes in that policy.

    Parameters
    ----------
    images : Tensor of shape (B, C, H, W)
    flip : bool, default=True
        Mirror each image horizontally with probability 0.5.

    Returns
    -------
    Tensor of shape (B, C, H, W)

    References
    ----------
    Cubuk, Zoph, Mané, Vasudevan and Le (2019). AutoAugment: learning augmentation strategies from
    data. CVPR.

    DeVries and Taylor (2017). Improved regularization of convolutional neural networks with
    Cutout. arXiv:1708.04552.

    Examples
    --------
    >>> autoaugment(torch.rand(8, 3, 32, 32)).shape
    torch.Size([8, 3, 32, 32])
    """
    images, restore_range = _to_unit_range(crop(images, flip=flip))
    # The k smallest of B uniform keys select k images, and a fixed k keeps the shapes static. The
    # random offset rounds k stochastically, so that each probability holds for any batch size.
    count = len(images)
    keys = torch.rand(len(_AUTOAUGMENT_OPERATIONS), count + 1, device=images.device)
    permutations, offsets = keys[:, 1:].argsort(1), keys[:, 0]
    for (operation, probability), order, offset in zip(
        _AUTOAUGMENT_OPERATIONS, permutations, offsets, strict=True
    ):
        rows = order[: math.ceil(probability * count)]
        selected = images.index_select(0, rows)
        result = operation(selected)
        result[-1] = result[-1].where(offset >= len(rows) - probability * count, selected[-1])
        images.index_copy_(0, rows, result)
    return restore_range(_apply_cutout(images))


def autoaugment_no_flip(images: Tensor) -> Tensor:
    """Apply :func:`autoaugment` without mirroring, for digits, letters and spectrograms.

    Parameters
    ----------
    images : Tensor of shape (B, C, H, W)

    Returns
    -------
    Tensor of shape (B, C, H, W)
    """
    return autoaugment(images, flip=False)


def simclr(images: Tensor) -> Tensor:
    """Return views for contrastive learning: resized crop, flip, color jitter and grayscale.

    The crop covers 20% to 100% of the area. Jitter has probability 0.8 and strength 0.4 (0.1 for
    the hue), and grayscale has probability 0.2.

    Parameters
    ----------
    images : Tensor of shape (B, C, H, W)

    Returns
    -------
    Tensor of shape (B, C, H, W)

    References
    ----------
    Chen, Kornblith, Norouzi and Hinton (2020). A simple framework for contrastive learning of
    visual representations. ICML.
    """
    _check_images(images)
    images, restore_range = _to_unit_range(images)
    area, aspect = 0.6 + _draw_uniform(images, 0.4), _draw_uniform(images, math.log(4 / 3)).exp()
    sides = torch.cat([area * aspect, area / aspect], 1).sqrt_().clamp_(max=1)
    centers = (1 - sides) * torch.empty_like(sides).uniform_(-1, 1)
    (width, height), (x, y) = sides.split(1, 1), centers.split(1, 1)
    width, zero = width.where(_draw_mask(images, 0.5), -width), torch.zeros_like(width)
    images = _apply_affine(images, [width, zero, x, zero, height, y], "border")
    jittered = _jitter_colors(_rotate_hue(images) if images.shape[1] == 3 else images, 0.4)
    images = torch.where(_draw_mask(images, 0.8), jittered, images)
    return restore_range(torch.where(_draw_mask(images, 0.2), images.mean(1, keepdim=True), images))


def drop_tokens(tokens: Tensor, probability: float = 0.25) -> Tensor:
    """Replace random token ids by 0, the padding id of a bag of tokens.

    Parameters
    ----------
    tokens : Tensor of shape (B, L), integer
    probability : float, default=0.25
    """
    return tokens * (torch.rand(tokens.shape, device=tokens.device) >= probability)


def _check_images(images: object) -> None:
    if not isinstance(images, Tensor) or images.ndim != 4 or not images.is_floating_point():
        raise InputError(
            "Image augmentation needs float images of shape (C, H, W). For other inputs pass "
            "augment=None, or a function of a batch.",
            parameter="augment",
        )


def _to_unit_range(images: Tensor) -> tuple[Tensor, Augment]:
    """Scale each image that exceeds [0, 1] into that range, and also return the inverse."""
    minimum = images.amin((1, 2, 3), keepdim=True).clamp(max=0)
    span = images.amax((1, 2, 3), keepdim=True).clamp(min=1) - minimum
    return (images - minimum) / span, lambda scaled: scaled * span + minimum


def _draw_uniform(images: Tensor, bound: float) -> Tensor:
    return images.new_empty(len(images), 1, 1, 1).uniform_(-bound, bound)


def _draw_mask(images: Tensor, probability: float) -> Tensor:
    return torch.rand(len(images), 1, 1, 1, device=images.device) < probability


def _apply_affine(images: Tensor, entries: list[Tensor], padding_mode: str = "zeros") -> Tensor:
    """Resample with one 2 x 3 matrix per image, given as six `entries` in row-major order."""
    matrices = torch.cat(entries, dim=1).view(-1, 2, 3)
    grid = F.affine_grid(matrices, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, padding_mode=padding_mode, align_corners=False)


def _jitter_colors(images: Tensor, strength: float) -> Tensor:
    """Change the saturation, contrast and brightness, in that order."""
    gray = images.mean(1, keepdim=True)
    images = torch.lerp(images, gray, _draw_uniform(images, strength))
    images = torch.lerp(images, gray.mean((2, 3), keepdim=True), _draw_uniform(images, strength))
    return (images * (1 + _draw_uniform(images, strength))).clamp_(0, 1)


def _rotate_hue(images: Tensor) -> Tensor:
    """Rotate RGB values about the gray axis, by Rodrigues' formula."""
    angle = _draw_uniform(images, 0.1 * math.tau)
    cross_product = (images.roll(1, 1) - images.roll(-1, 1)) * (angle.sin() / math.sqrt(3))
    return torch.lerp(images.mean(1, keepdim=True), images, angle.cos()) + cross_product


def _apply_cutout(images: Tensor) -> Tensor:
    """Fill a square of half the side, centered at a uniform position, with gray."""

    def draw_interval(length: int) -> Tensor:
        positions = torch.linspace(-1, 1, length, device=images.device)
        return (positions - _draw_uniform(images, 1)).abs() < 0.5

    height, width = images.shape[2:]
    return images.masked_fill(draw_interval(height).mT & draw_interval(width), 0.5)


def _translate(images: Tensor) -> Tensor:
    """Translate by up to 45% of the side, vertically in four cases of five."""
    distance = _draw_uniform(images, 0.9)
    y = distance * _draw_mask(images, 0.8)
    one, zero = torch.ones_like(y), torch.zeros_like(y)
    return _apply_affine(images - 0.5, [one, zero, distance - y, zero, one, y]) + 0.5


def _rotate_and_shear(images: Tensor) -> Tensor:
    angle, shear = _draw_uniform(images, math.radians(7)), _draw_uniform(images, 0.27)
    cos, sin, zero = angle.cos(), angle.sin(), torch.zeros_like(angle)
    return _apply_affine(images - 0.5, [cos, -sin, zero, sin + shear, cos, zero]) + 0.5


def _blend(images: Tensor, make_target: Augment) -> Tensor:
    """Interpolate towards `make_target(images)` or extrapolate away, as Pillow's enhancers do."""
    return torch.lerp(images, make_target(images), _draw_uniform(images, 0.9)).clamp_(0, 1)


def _blur(images: Tensor) -> Tensor:
    return F.avg_pool2d(images, 3, 1, 1, count_include_pad=False)


def _stretch_contrast(images: Tensor) -> Tensor:
    minimum = images.amin((2, 3), keepdim=True)
    span = images.amax((2, 3), keepdim=True) - minimum
    return ((images - minimum) / span).where(span > 0, images)


def _equalize(images: Tensor) -> Tensor:
    """Map each channel through its cumulative histogram of 256 levels."""
    levels = (images.flatten(2) * 255).round_().long().clamp_(0, 255)
    ones = torch.ones(levels.shape, device=images.device)
    cumulative = ones.new_zeros(*levels.shape[:2], 256).scatter_add_(2, levels, ones).cumsum(2)
    return _stretch_contrast(
        (cumulative.gather(2, levels) / levels.shape[2]).view(images.shape).to(images)
    )


def _solarize(images: Tensor) -> Tensor:
    return images.where(images < 0.45 + _draw_uniform(images, 0.45), 1 - images)


# Each operation, with its approximate probability per image in the CIFAR-10 policy. Solarization
# at a threshold near 0 stands for inversion. Posterization, at 1%, is omitted.
_AUTOAUGMENT_OPERATIONS: tuple[tuple[Augment, float], ...] = (
    (_rotate_and_shear, 0.06),
    (_translate, 0.15),
    (partial(_blend, make_target=_blur), 0.08),
    (partial(_blend, make_target=lambda x: x.mean(1, keepdim=True)), 0.12),
    (partial(_blend, make_target=lambda x: x.mean((1, 2, 3), keepdim=True)), 0.03),
    (partial(_blend, make_target=torch.zeros_like), 0.09),
    (_stretch_contrast, 0.2),
    (_equalize, 0.17),
    (_solarize, 0.08),
)

AUGMENTS: dict[str, Augment] = {
    policy.__name__: policy
    for policy in (crop, crop_flip, strong, autoaugment, autoaugment_no_flip, simclr)
}


def make_augment(augment: str | Augment | None) -> Augment | None:
    """Return the policy with the name `augment`. A callable or None is returned unchanged.

    Parameters
    ----------
    augment : str, callable or None
        The name of a policy in this module, or a function of a batch.
    """
    if not isinstance(augment, str):
        return augment
    if augment not in AUGMENTS:
        raise make_unknown_name_error("augmentation", augment, AUGMENTS)
    return AUGMENTS[augment]


def select_image_augment(name: str | None, x: object) -> str | None:
    """Adapt a recipe's default policy to the inputs, as ``train(augment="auto")`` does.

    Parameters
    ----------
    name : str or None
        The policy for color images.
    x : object
        A batch of inputs.

    Returns
    -------
    str or None
        `name` for float images of three channels and at least 16 x 16 pixels. For such images of
        one channel in [0, 1], a policy that does not mirror them. None for any other input.
    """
    if not (name and isinstance(x, Tensor) and x.ndim == 4 and x.is_floating_point()):
        return None
    if min(x.shape[2:]) < _MIN_IMAGE_SIDE:
        return None
    if x.shape[1] == 1 and 0 <= x.min() <= x.max() <= 1:
        return "crop" if name in ("crop", "crop_flip") else "autoaugment_no_flip"
    return name if x.shape[1] == 3 else None
