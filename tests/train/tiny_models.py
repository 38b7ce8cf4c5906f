"""Small pretrained models and data sets that need no download."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

WORDS = {
    "bird": ["owl", "hen", "jay"],
    "fish": ["cod", "koi", "eel"],
    "insect": ["ant", "bee", "fly"],
}
FILLERS = ["the", "a", "small", "wild"]


def make_texts(row_count=90, seed=0):
    """Return texts of different lengths that contain one word of their class, and the labels."""
    rng = np.random.default_rng(seed)
    labels = rng.choice(list(WORDS), row_count).tolist()
    texts = [
        " ".join([*rng.choice(FILLERS, rng.integers(1, 6)), *rng.choice(WORDS[label], 2)])
        for label in labels
    ]
    return texts, labels


def save_text_encoder(directory):
    transformers = pytest.importorskip("transformers")
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *FILLERS, *WORDS]
    tokens += [word for words in WORDS.values() for word in words]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    config = transformers.BertConfig(
        vocab_size=len(tokens),
        hidden_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=32,
        max_position_embeddings=16,
    )
    torch.manual_seed(0)
    transformers.BertModel(config).save_pretrained(directory)
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(directory)
    return directory


def save_image_encoder(directory):
    transformers = pytest.importorskip("transformers")
    config = transformers.Dinov2Config(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=16, patch_size=8
    )
    torch.manual_seed(0)
    transformers.Dinov2Model(config).save_pretrained(directory)
    transformers.BitImageProcessor(
        size={"shortest_edge": 20},
        crop_size={"height": 16, "width": 16},
        image_mean=[0.4, 0.5, 0.6],
        image_std=[0.2, 0.3, 0.4],
    ).save_pretrained(directory)
    return directory


def write_images(directory, row_count=60):
    """Write noisy red and blue images into one subdirectory per class."""
    rng = np.random.default_rng(0)
    for row in range(row_count):
        name, color = [("red", (150, 0, 0)), ("blue", (0, 0, 150))][row % 2]
        (directory / name).mkdir(parents=True, exist_ok=True)
        pixels = (rng.integers(100, size=(20, 24, 3)) + color).astype(np.uint8)
        Image.fromarray(pixels).save(directory / name / f"{row}.png")
    return directory


class UserModel(nn.Module):
    """A user's module around a backbone whose weights are correlated, as after training."""

    def __init__(self, class_count=5, input_width=6):
        super().__init__()
        torch.manual_seed(0)
        self.backbone = nn.Sequential(
            nn.Linear(input_width, 48), nn.BatchNorm1d(48), nn.GELU(), nn.Linear(48, 48), nn.GELU()
        )
        with torch.no_grad():
            self.backbone[3].weight += 0.05 * torch.randn(48, 4) @ torch.randn(4, 48)
        self.output = nn.Linear(48, class_count)

    def forward(self, x):
        return self.output(self.backbone(x))
