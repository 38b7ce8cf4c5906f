"""Small models for training from scratch. Each ends in a linear layer."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def mlp(
    n_classes: int,
    input_shape: Sequence[int],
    hidden: Sequence[int] = (256, 256),
    dropout: float = 0.0,
) -> nn.Module:
    """Build a multilayer perceptron on the flattened input.

    Parameters
    ----------
    n_classes : int
    input_shape : sequence of int
    hidden : sequence of int, default=(256, 256)
        Width of each ReLU layer.
    dropout : float, default=0
    """
    layers: list[nn.Module] = [_FlattenToFloat()]
    widths = [math.prod(input_shape), *hidden]
    for input_width, output_width in pairwise(widths):
        layers += [nn.Linear(input_width, output_width), nn.ReLU(), nn.Dropout(dropout)]
    return nn.Sequential(*layers, nn.Linear(widths[-1], n_classes))


def small_cnn(n_classes: int, input_shape: Sequence[int], width: int = 32) -> nn.Module:
    """Build four convolutions with batch normalization.

    Parameters
    ----------
    n_classes : int
    input_shape : (C, H, W)
        At least 4 x 4 pixels.
    width : int, default=32
        Channels of the first convolution.
    """
    channel_count = get_channel_count(input_shape)
    if min(input_shape[1:]) < 4:
        raise ValueError(f"small_cnn needs 4 x 4 pixels or more; got {tuple(input_shape[1:])}.")
    return build_image_model(
        *_build_convolution(channel_count, width),
        nn.MaxPool2d(2),
        *_build_convolution(width, 2 * width),
        nn.MaxPool2d(2),
        *_build_convolution(2 * width, 4 * width),
        *_build_convolution(4 * width, 4 * width),
        *_build_pooled_classifier(4 * width, n_classes),
    )


def resnet32(
    n_classes: int, input_shape: Sequence[int], width: int | Sequence[int] = 16
) -> nn.Module:
    """Build the 32-layer CIFAR ResNet, with parameter-free shortcuts.

    Parameters
    ----------
    n_classes : int
    input_shape : (C, H, W)
    width : int or three ints, default=16
        Channels of each group of blocks. One number is the first group's, and then doubles.

    References
    ----------
    K. He, X. Zhang, S. Ren and J. Sun. Deep Residual Learning for Image Recognition. CVPR 2016.
    """
    widths = list(width) if isinstance(width, Sequence) else [width, 2 * width, 4 * width]
    if len(widths) != 3 or widths != sorted(widths):
        raise ValueError(f"width must be one number or three in ascending order; got {width}.")
    stem = _build_convolution(get_channel_count(input_shape), widths[0])
    groups = [
        nn.Sequential(
            ResidualBlock(input_width, output_width, stride),
            *(ResidualBlock(output_width, output_width, 1) for _ in range(4)),
        )
        for input_width, output_width, stride in zip(
            [widths[0], *widths[:2]], widths, (1, 2, 2), strict=True
        )
    ]
    return build_image_model(*stem, *groups, *_build_pooled_classifier(widths[2], n_classes))


def bag_of_tokens(
    n_classes: int,
    input_shape: Sequence[int],
    n_tokens: int,
    width: int = 96,
    dropout: float = 0.3,
) -> nn.Module:
    """Build a classifier on the sum of a row's token embeddings.

    Parameters
    ----------
    n_classes : int
    input_shape : sequence of int
        Unused: rows may have any length.
    n_tokens : int
        Vocabulary size. Token 0 is padding.
    width : int, default=96
    dropout : float, default=0.3
    """
    embedding = nn.EmbeddingBag(n_tokens, width, mode="sum", padding_idx=0)
    nn.init.normal_(embedding.weight[1:], std=0.1)
    return nn.Sequential(embedding, nn.Tanh(), nn.Dropout(dropout), nn.Linear(width, n_classes))


class _FlattenToFloat(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        x = x.reshape(len(x), -1)
        return x if x.is_floating_point() else x.float()


class ImageInput(nn.Module):
    """Normalize images in [0, 1], resize them if `size` is given, and store them channels-last."""

    mean: Tensor
    std: Tensor

    def __init__(
        self, mean: Sequence[float], std: Sequence[float], size: Sequence[int] | None = None
    ) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1), persistent=False)
        self.size = None if size is None else tuple(size)

    def forward(self, images: Tensor) -> Tensor:
        images = (images - self.mean) / self.std
        if self.size not in (None, images.shape[2:]):
            is_reduction = images.shape[2] > self.size[0]
            images = F.interpolate(images, self.size, mode="bicubic", antialias=is_reduction)
        return images.contiguous(memory_format=torch.channels_last)


class ResidualBlock(nn.Module):
    """Two convolutions, and a shortcut that subsamples and pads its input."""

    def __init__(self, input_width: int, output_width: int, stride: int) -> None:
        super().__init__()
        self.stride, self.added_width = stride, output_width - input_width
        self.branch = nn.Sequential(
            *_build_convolution(input_width, output_width, stride),
            *_build_convolution(output_width, output_width)[:-1],
        )

    def forward(self, x: Tensor) -> Tensor:
        shortcut = x
        if self.stride > 1:
            # A strided slice would lose the channels-last layout in the backward pass.
            padding = 0, 0, 0, 0, self.added_width // 2, (self.added_width + 1) // 2
            shortcut = F.pad(F.avg_pool2d(x, 1, self.stride), padding)
        return F.relu(self.branch(x) + shortcut, inplace=True)


def _build_convolution(input_width: int, output_width: int, stride: int = 1) -> list[nn.Module]:
    convolution = nn.Conv2d(input_width, output_width, 3, stride, padding=1, bias=False)
    nn.init.kaiming_normal_(convolution.weight)
    return [convolution, nn.BatchNorm2d(output_width), nn.ReLU(inplace=True)]


def _build_pooled_classifier(width: int, n_classes: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, n_classes)]


def build_image_model(*layers: nn.Module, image_input: ImageInput | None = None) -> nn.Module:
    """Return `layers` after an :class:`ImageInput`, in the channels-last layout."""
    model = nn.Sequential(image_input or ImageInput([0.5], [0.25]), *layers)
    return model.to(memory_format=torch.channels_last)


def get_channel_count(input_shape: Sequence[int]) -> int:
    """Return C of an image shape (C, H, W), and reject other shapes."""
    if len(input_shape) != 3:
        raise ValueError(
            f"This model takes images of shape (C, H, W); got rows of shape {tuple(input_shape)}. "
            "Use 'mlp' for tables and features."
        )
    if input_shape[0] > 4 >= input_shape[2]:
        raise ValueError(
            f"This model takes images of shape (C, H, W), and {tuple(input_shape)} looks like "
            "(H, W, C). Store them as uint8, or reorder them with images.transpose(0, 3, 1, 2)."
        )
    return input_shape[0]
