"""Conversion of texts and images to tensors, as a model's publisher specifies it."""

import math
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from svckit_train.data import hub

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_MAX_TOKEN_COUNT = 512
# Lower bound on the area of a random crop, as a fraction of the image, and its aspect-ratio bound.
_MIN_CROP_AREA, _MAX_CROP_RATIO = 0.5, 4 / 3


@dataclass(frozen=True)
class ImagePreprocessing:
    """Resize, crop and normalize images.

    Parameters
    ----------
    size : (int, int), default=(224, 224)
        Output height and width.
    crop_fraction : float, default=1.0
        Side of the center crop, relative to the largest crop that fits in the image.
    keeps_aspect_ratio : bool, default=True
        If False, the image is stretched to `size` instead of cropped to its aspect ratio.
    interpolation : str, default="bicubic"
        Name of a Pillow resampling filter.
    mean, std : tuple of float, default=(0,) and (1,)
        Per-channel statistics, applied to values in [0, 1].
    channel_count : {3, 1}, default=3
    """

    size: tuple[int, int] = (224, 224)
    crop_fraction: float = 1.0
    keeps_aspect_ratio: bool = True
    interpolation: str = "bicubic"
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    channel_count: int = 3

    def __call__(self, images: Sequence[Image.Image], is_training: bool = False) -> Tensor:
        """Return a float tensor of shape (n, C, H, W); crops are random if `is_training`."""
        select_box = self._draw_crop_box if is_training else self._compute_center_box
        resample = Image.Resampling[self.interpolation.upper()]
        mode = "L" if self.channel_count == 1 else "RGB"
        crops = [
            np.atleast_3d(image.resize(self.size[::-1], resample, select_box(image)).convert(mode))
            for image in images
        ]
        pixels = torch.from_numpy(np.stack(crops)).permute(0, 3, 1, 2).contiguous().float()
        mean, std = (torch.tensor(values).view(-1, 1, 1) for values in (self.mean, self.std))
        return pixels.div_(255).sub_(mean).div_(std)

    def drop_normalization(self) -> Self:
        """Return the same geometry with values in [0, 1], for a model that normalizes itself."""
        return replace(self, mean=(0.0,), std=(1.0,))

    def _compute_largest_crop(self, image: Image.Image) -> tuple[float, float]:
        if not self.keeps_aspect_ratio:
            return image.size
        scale = min(image.height / self.size[0], image.width / self.size[1])
        return scale * self.size[1], scale * self.size[0]

    def _compute_center_box(self, image: Image.Image) -> tuple[float, float, float, float]:
        width, height = (self.crop_fraction * side for side in self._compute_largest_crop(image))
        return _position_box(image, width, height, 0.5, 0.5)

    def _draw_crop_box(self, image: Image.Image) -> tuple[float, float, float, float]:
        area, ratio, left, top = torch.rand(4).tolist()
        scale = math.sqrt(_MIN_CROP_AREA + (1 - _MIN_CROP_AREA) * area)
        stretch = _MAX_CROP_RATIO ** (ratio - 0.5)
        width, height = self._compute_largest_crop(image)
        return _position_box(image, width * scale * stretch, height * scale / stretch, left, top)


def _position_box(
    image: Image.Image, width: float, height: float, left: float, top: float
) -> tuple[float, float, float, float]:
    """Return a crop box; `left` and `top` are fractions of the margins around it."""
    x_margin, y_margin = max(image.width - width, 0), max(image.height - height, 0)
    right, bottom = image.width - (1 - left) * x_margin, image.height - (1 - top) * y_margin
    return left * x_margin, top * y_margin, right, bottom


@dataclass(frozen=True)
class TextPreprocessing:
    """Tokenize texts, truncate them, and pad each batch to its longest row.

    Parameters
    ----------
    tokenizer : transformers.PreTrainedTokenizerBase
    max_length : int, default=512
        Maximum number of tokens per text.
    """

    tokenizer: Any
    max_length: int = _MAX_TOKEN_COUNT

    def __call__(self, texts: Sequence[str], is_training: bool = False) -> dict[str, Tensor]:
        """Return the tokenizer's tensors, each of shape (n, longest row)."""
        tokens = self.tokenizer(
            list(texts), padding=True, truncation=True, max_length=self.max_length
        )
        # NumPy converts nested lists several times faster than return_tensors="pt".
        return {name: torch.from_numpy(np.array(values)) for name, values in tokens.items()}


type Preprocessing = ImagePreprocessing | TextPreprocessing


def find_preprocessing(model: nn.Module) -> Preprocessing | None:
    """Return the published preprocessing of a model or of the first backbone inside it.

    A module can declare its own in a `preprocessing` attribute. The normalization of a nested
    backbone is omitted if the enclosing module transforms the images itself.
    """
    model = getattr(model, "_orig_mod", model)  # torch.compile
    if hasattr(model, "peft_config") and hasattr(model, "get_base_model"):
        model = model.get_base_model()  # type: ignore[operator]
    for module in model.modules():
        if isinstance(
            declared := getattr(module, "preprocessing", None),
            ImagePreprocessing | TextPreprocessing,
        ):
            return declared
        published = _read_published_preprocessing(module)
        if isinstance(published, ImagePreprocessing) and module is not model:
            is_transformed = _transforms_images(model, (published.channel_count, *published.size))
            return published.drop_normalization() if is_transformed else published
        if published is not None:
            return published
    return None


def _transforms_images(model: nn.Module, shape: tuple[int, ...]) -> bool:
    """Return False only if the model's first convolution receives the model's input itself."""
    images = next(model.parameters(), torch.empty(0)).new_full((1, *shape), 0.75)

    def stop_at_convolution(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        raise StopIteration(not inputs[0].is_set_to(images) or bool((images != 0.75).any()))

    # A compiled backbone would skip the hooks.
    with ExitStack() as stack, torch.no_grad(), torch.compiler.set_stance("force_eager"):
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
            module.training = False
            if isinstance(module, nn.Conv2d):
                stack.enter_context(module.register_forward_pre_hook(stop_at_convolution))
        try:
            model(images)
        except StopIteration as stop:
            return stop.value
        except (RuntimeError, TypeError):  # fmt: skip  # the model takes other inputs
            pass
    return True


def _read_published_preprocessing(module: nn.Module) -> Preprocessing | None:
    if isinstance(config := getattr(module, "pretrained_cfg", None), Mapping):
        return convert_timm_config(config)
    if isinstance(name := getattr(module, "name_or_path", None), str) and name:
        if module.main_input_name == "pixel_values":
            return load_image_preprocessing(name)
        return load_text_preprocessing(name)
    if type(module).__module__.startswith("torchvision.models."):
        # A torchvision model does not record its weights. These are its ImageNet defaults.
        side = getattr(module, "image_size", 224)
        return ImagePreprocessing(
            (side, side), 0.875, True, "bilinear", IMAGENET_MEAN, IMAGENET_STD
        )
    return None


def convert_timm_config(config: Mapping[str, Any]) -> ImagePreprocessing:
    """Return the preprocessing that a timm `pretrained_cfg` describes."""
    channel_count, height, width = config.get("input_size", (3, 224, 224))
    return ImagePreprocessing(
        (height, width),
        min(config.get("crop_pct") or 0.875, 1.0),
        config.get("crop_mode") != "squash",
        config.get("interpolation", "bicubic"),
        tuple(config.get("mean", IMAGENET_MEAN)),
        tuple(config.get("std", IMAGENET_STD)),
        channel_count,
    )


def load_image_preprocessing(name: str | os.PathLike) -> ImagePreprocessing | None:
    """Return the image preprocessing of a Hugging Face model, or None if it publishes none."""
    config = hub.read_json(name, "preprocessor_config.json")
    if config is None:
        return None
    size = config.get("size", 224)
    keeps_aspect_ratio = isinstance(size, Mapping) and "shortest_edge" in size
    resized = cropped = _parse_size(size)
    crop_fraction = 1.0
    if config.get("do_center_crop") and config.get("crop_size"):
        cropped = _parse_size(config["crop_size"])
        crop_fraction = min(cropped[0] / resized[0], 1.0)
        keeps_aspect_ratio |= isinstance(size, int)
    elif config.get("crop_pct") and resized[0] < 384:  # ConvNeXt and ResNet processors
        crop_fraction, keeps_aspect_ratio = config["crop_pct"], True
    preprocessing = ImagePreprocessing(
        cropped,
        crop_fraction,
        keeps_aspect_ratio,
        Image.Resampling(config.get("resample", Image.Resampling.BILINEAR)).name.lower(),
        tuple(np.atleast_1d(config.get("image_mean", 0.5)).tolist()),
        tuple(np.atleast_1d(config.get("image_std", 0.5)).tolist()),
    )
    return preprocessing if config.get("do_normalize", True) else preprocessing.drop_normalization()


def _parse_size(size: int | Mapping[str, int]) -> tuple[int, int]:
    if isinstance(size, int):
        return size, size
    side = size.get("shortest_edge")
    return (side, side) if side else (size["height"], size["width"])


def load_text_preprocessing(name: str | os.PathLike) -> TextPreprocessing | None:
    """Return the tokenizer of a Hugging Face model, or None if it publishes none."""
    # A local directory can change between calls, so only hub repositories are cached.
    return (_load_tokenizer if Path(name).is_dir() else _load_cached_tokenizer)(str(name))


def _load_tokenizer(name: str) -> TextPreprocessing | None:
    if not any(hub.find_file(name, file) for file in ("tokenizer_config.json", "tokenizer.json")):
        return None
    tokenizer = hub.load("AutoTokenizer", name, padding_side="right")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    limits = (
        tokenizer.model_max_length,
        (hub.read_json(name, "sentence_bert_config.json") or {}).get("max_seq_length"),
        (hub.read_json(name, "config.json") or {}).get("max_position_embeddings"),
    )
    return TextPreprocessing(tokenizer, min(_MAX_TOKEN_COUNT, *filter(None, limits)))


_load_cached_tokenizer = cache(_load_tokenizer)
