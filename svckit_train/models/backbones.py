"""Classifiers on timm and Hugging Face backbones."""

import json
import os
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import parametrize

from svckit_train.data import hub
from svckit_train.data.preprocessing import (
    convert_timm_config,
    load_image_preprocessing,
    load_text_preprocessing,
)
from svckit_train.models.builtin import ImageInput, build_image_model, get_channel_count

# On the CPU, the fixed cost of one encoder call is about that of this many tokens.
_CALL_COST_IN_TOKENS = 64
_POOLING_MODES = {"pooling_mode_cls_token": "first", "pooling_mode_lasttoken": "last"}


def build_timm_model(
    name: str,
    n_classes: int,
    input_shape: Sequence[int],
    image_size: int | None = None,
    **options: object,
) -> nn.Module:
    """Return a timm model that takes images in [0, 1] and resizes them if it has to."""
    timm = hub.import_optional("timm")
    channel_count = get_channel_count(input_shape)
    if image_size and getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False):
        options = {"img_size": image_size} | options
    backbone = timm.create_model(name, num_classes=n_classes, in_chans=channel_count, **options)
    published = convert_timm_config(backbone.pretrained_cfg)
    mean, std = published.mean, published.std
    if len(mean) != channel_count:
        mean, std = (fmean(mean),), (fmean(std),)
    size: Any = options.get("img_size", image_size)
    if size is None and backbone.pretrained_cfg.get("fixed_input_size"):
        size = published.size
    size = (size, size) if isinstance(size, int) else size
    model = build_image_model(backbone, image_input=ImageInput(mean, std, size))
    model.preprocessing = replace(  # type: ignore[assignment]
        published.drop_normalization(),
        size=(size[0], size[1]) if size else published.size,
        channel_count=1 if channel_count == 1 else 3,
    )
    return model


class TextClassifier(nn.Module):
    """A Hugging Face text encoder, pooling over its tokens, and a linear layer."""

    def __init__(self, encoder: nn.Module, n_classes: int, pooling: str, normalize: bool) -> None:
        super().__init__()
        self.encoder, self.pooling, self.normalize = encoder, pooling, normalize
        self.classifier = nn.Linear(encoder.config.hidden_size, n_classes)  # type: ignore[arg-type, union-attr]

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
    ) -> Tensor:
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        tokens = {"input_ids": input_ids, "attention_mask": mask}
        if token_type_ids is not None:
            tokens["token_type_ids"] = token_type_ids
        is_cpu = input_ids.device.type == "cpu"
        features = self._encode_by_length(tokens) if is_cpu else self._encode(tokens)
        return self.classifier(F.normalize(features) if self.normalize else features)

    def save_configuration(self, directory: Path) -> dict[str, object]:
        """Write the files, and return the options, that rebuild this model without weights."""
        self.encoder.config.save_pretrained(directory)  # type: ignore[operator, union-attr]
        return {"pooling": self.pooling, "normalize": self.normalize}

    def _encode_by_length(self, tokens: dict[str, Tensor]) -> Tensor:
        """Encode rows of similar length together, because CPU time is linear in the padding."""
        ends, order = _find_row_ends(tokens["attention_mask"]).sort(stable=True)
        call_cost = _CALL_COST_IN_TOKENS * (2 if torch.is_grad_enabled() else 1)
        with parametrize.cached():
            features = [
                self._encode({name: ids[order[a:b], : ends[b - 1]] for name, ids in tokens.items()})
                for a, b in pairwise(_partition_by_length(ends.numpy(), call_cost))
            ]
        return torch.cat(features)[order.argsort()]

    def _encode(self, tokens: dict[str, Tensor]) -> Tensor:
        encoder: Any = self.encoder
        if encoder.config.is_encoder_decoder:
            encoder = encoder.get_encoder()
        states, mask = encoder(**tokens).last_hidden_state, tokens["attention_mask"]
        if self.pooling == "first":
            return states[:, 0]
        if self.pooling == "last":
            return states[torch.arange(len(states)), _find_row_ends(mask) - 1]
        return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)


def _partition_by_length(lengths: np.ndarray, call_cost: int) -> list[int]:
    """Return the bounds of the groups of sorted `lengths` with the least padded size and calls."""
    bounds = np.flatnonzero(np.diff(lengths, prepend=-1, append=-1))
    costs, previous = np.zeros(len(bounds)), np.zeros(len(bounds), dtype=int)
    for index, end in enumerate(bounds[1:], start=1):
        totals = costs[:index] + (end - bounds[:index]) * lengths[end - 1] + call_cost
        costs[index], previous[index] = totals.min(), totals.argmin()
    path = [len(bounds) - 1]
    while path[-1]:
        path.append(previous[path[-1]])
    return bounds[path[::-1]].tolist()


def _find_row_ends(mask: Tensor) -> Tensor:
    """Return, for each row, the index after its last unmasked token."""
    return mask.cumsum(1).argmax(1) + 1


class ImageClassifier(nn.Module):
    """A Hugging Face image encoder for inputs in [0, 1], and a linear layer."""

    def __init__(self, encoder: nn.Module, n_classes: int, image_input: ImageInput) -> None:
        super().__init__()
        self.image_input, self.encoder = image_input, encoder
        with torch.no_grad():
            feature_count = self._encode(torch.zeros(1, 3, 8, 8)).shape[1]
        self.classifier = nn.Linear(feature_count, n_classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.classifier(self._encode(images))

    def save_configuration(self, directory: Path) -> dict[str, object]:
        """Write the files, and return the options, that rebuild this model without weights."""
        self.encoder.config.save_pretrained(directory)  # type: ignore[operator, union-attr]
        processor = {
            "size": dict(zip(("height", "width"), self.image_input.size or (), strict=True)),
            "image_mean": self.image_input.mean.flatten().tolist(),
            "image_std": self.image_input.std.flatten().tolist(),
        }
        (directory / "preprocessor_config.json").write_text(json.dumps(processor), "utf-8")
        return {}

    def _encode(self, images: Tensor) -> Tensor:
        encoder = getattr(self.encoder, "vision_model", self.encoder)  # CLIP and SigLIP
        output = encoder(pixel_values=self.image_input(images))
        # The dense pooler of a ViT is absent from classification checkpoints, so it is random.
        is_dense_pooler = hasattr(getattr(encoder, "pooler", None), "dense")
        if is_dense_pooler or output.get("pooler_output") is None:
            states = output.last_hidden_state
            return states[:, 0] if states.ndim == 3 else states.mean((2, 3))
        return output.pooler_output.flatten(1)


def is_hugging_face_name(name: str) -> bool:
    """Return whether `name` is a hub repository or a directory, and not a timm name."""
    is_timm_repository = name.startswith("timm/") or ":" in name
    return Path(name, "config.json").is_file() or ("/" in name and not is_timm_repository)


def build_hugging_face_model(
    name: str | os.PathLike,
    n_classes: int,
    pretrained: bool = True,
    image_size: int | None = None,
    max_length: int | None = None,
    pooling: str | None = None,
    normalize: bool | None = None,
) -> nn.Module:
    """Return a text or image classifier on the named encoder, with its `preprocessing`."""
    if hub.find_file(name, "config.json") is None:
        raise FileNotFoundError(
            f"Cannot find the model {str(name)!r}: it is not a directory with a config.json, and "
            "the Hugging Face Hub is unreachable or has no such repository. Check the name."
        )
    encoder = _load_encoder(name, pretrained)
    model: Any
    if image_preprocessing := load_image_preprocessing(name):
        if image_size:
            image_preprocessing = replace(image_preprocessing, size=(image_size, image_size))
        mean, std = image_preprocessing.mean, image_preprocessing.std
        model = ImageClassifier(encoder, n_classes, ImageInput(mean, std, image_preprocessing.size))
        model.preprocessing = image_preprocessing.drop_normalization()
    elif text_preprocessing := load_text_preprocessing(name):
        if pooling not in (None, "mean", *_POOLING_MODES.values()):
            raise ValueError(f"pooling must be 'mean', 'first' or 'last'; got {pooling!r}.")
        # sentence-transformers publishes its pooling and normalization in these files.
        modules = hub.read_json(name, "modules.json") or []
        modes = (hub.read_json(name, "1_Pooling/config.json") if modules else None) or {}
        pooling = pooling or next((v for k, v in _POOLING_MODES.items() if modes.get(k)), "mean")
        if normalize is None:
            normalize = any(module["type"].endswith("Normalize") for module in modules)
        model = TextClassifier(encoder, n_classes, pooling, normalize)
        model.preprocessing = replace(
            text_preprocessing, max_length=max_length or text_preprocessing.max_length
        )
    else:
        raise ValueError(
            f"The model {str(name)!r} has neither a tokenizer nor a preprocessor_config.json. "
            "Save its tokenizer or image processor into the same directory."
        )
    return model


def _load_encoder(name: str | os.PathLike, pretrained: bool) -> nn.Module:
    if pretrained:
        return hub.load("AutoModel", name, dtype=torch.float32)
    config = hub.load("AutoConfig", name)
    loader = hub.import_optional("transformers").AutoModel
    return loader.from_config(config, dtype=torch.float32, trust_remote_code=False).eval()
