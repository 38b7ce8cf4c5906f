"""The official CIFAR and MNIST-format files. A reader returns {} for other directories."""

import gzip
import pickletools
from pathlib import Path
from typing import Any

import numpy as np

from svckit_train.data.datasets import ArrayDataset

_CIFAR_IMAGE_BYTES = 3 * 32 * 32
_CIFAR_10_BATCHES = [f"data_batch_{number}" for number in range(1, 6)]
# The training files, the test file and the class names of each official archive.
_CIFAR_LAYOUTS = [
    ([f"{name}.bin" for name in _CIFAR_10_BATCHES], "test_batch.bin", "batches.meta.txt"),
    (["train.bin"], "test.bin", "fine_label_names.txt"),
    (_CIFAR_10_BATCHES, "test_batch", "batches.meta"),
    (["train"], "test", "meta"),
]


def read_cifar(directory: Path) -> dict[str, ArrayDataset]:
    """Read an unpacked CIFAR-10 or CIFAR-100 archive, binary or Python version."""
    for train, test, meta in _CIFAR_LAYOUTS:
        if (directory / train[0]).is_file() and (directory / test).is_file():
            names = _read_cifar_names(directory / meta) if (directory / meta).is_file() else None
            return {
                part: _join_cifar_batches([directory / file for file in files], names)
                for part, files in (("train", train), ("test", [test]))
            }
    return {}


def _join_cifar_batches(paths: list[Path], names: list[str] | None) -> ArrayDataset:
    pixels, labels = zip(*map(_read_cifar_batch, paths), strict=True)
    images = np.concatenate(pixels).reshape(-1, 3, 32, 32)
    return ArrayDataset(images, np.concatenate(labels), names or None)


def _read_cifar_batch(path: Path) -> tuple[np.ndarray, np.ndarray]:
    try:
        if path.suffix == ".bin":
            label_bytes = 1 if "batch" in path.name else 2  # CIFAR-100: coarse, then fine
            records = np.fromfile(path, np.uint8).reshape(-1, label_bytes + _CIFAR_IMAGE_BYTES)
            return records[:, label_bytes:], records[:, label_bytes - 1]
        literals = _list_pickled_literals(path)
        labels = np.array(_find_list(literals, ("labels", "fine_labels"), int))
        pixels = max((value for value in literals if isinstance(value, str)), key=len)
        return np.frombuffer(pixels.encode("latin-1"), np.uint8).reshape(len(labels), -1), labels
    except ValueError as error:
        raise ValueError(f"{path} is truncated or not a CIFAR file. Unpack it again.") from error


def _read_cifar_names(path: Path) -> list[str]:
    if path.suffix == ".txt":
        return path.read_text(encoding="utf-8-sig").split()
    return _find_list(_list_pickled_literals(path), ("label_names", "fine_label_names"), str)


def _list_pickled_literals(path: Path) -> list[Any]:
    """List a pickle's numbers and strings without running it. None marks the end of a list."""
    literals: list[Any] = []
    for opcode, value, _ in pickletools.genops(path.read_bytes()):
        if opcode.name.startswith("APPEND"):
            literals.append(None)
        elif value is not None and opcode.stack_after and "GET" not in opcode.name:
            literals.append(
                value.decode("latin-1") if isinstance(value, bytes | bytearray) else value
            )
    return literals


def _find_list(literals: list[object], keys: tuple[str, ...], item_type: type) -> list[Any]:
    """Return the items of the list that is stored under one of `keys`."""
    start = next((index for index, value in enumerate(literals) if value in keys), len(literals))
    items = []
    for value in literals[start + 1 :]:
        if isinstance(value, item_type):
            items.append(value)
        elif value is not None or item_type is str:  # pickle appends 1,000 items at a time
            break
    return items


def read_mnist(directory: Path) -> dict[str, ArrayDataset]:
    """Read the IDX files of MNIST, Fashion-MNIST or KMNIST, compressed or not."""

    def find_file(prefix: str, kind: str) -> Path | None:
        paths = sorted(directory.glob(f"{prefix}-{kind}[-.]idx?-ubyte*"))
        return next(filter(Path.is_file, paths), None)

    parts = {}
    for part, prefix in (("train", "train"), ("test", "t10k")):
        images, labels = find_file(prefix, "images"), find_file(prefix, "labels")
        if images and labels:
            parts[part] = ArrayDataset(_read_idx(images), _read_idx(labels))
        elif images or labels:
            raise FileNotFoundError(f"{directory} needs both {prefix}-images and {prefix}-labels.")
    return parts


def _read_idx(path: Path) -> np.ndarray:
    try:
        raw = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        shape = np.frombuffer(raw, ">u4", count=raw[3], offset=4)
        return np.frombuffer(raw, np.uint8, offset=4 + shape.nbytes).reshape(shape.tolist())
    except (EOFError, IndexError, ValueError, gzip.BadGzipFile) as error:
        raise ValueError(f"{path} is truncated or not an IDX file. Download it again.") from error
