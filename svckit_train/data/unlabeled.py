"""Rows for inference, which may have no labels."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from PIL import Image
from torch import Tensor

from svckit_train.data.datasets import (
    LABEL_KEYS,
    ArrayDataset,
    DatasetLike,
    MapDataset,
    TextDataset,
    as_dataset,
)
from svckit_train.data.images import ImageFiles, list_images
from svckit_train.data.preprocessing import ImagePreprocessing, Preprocessing, TextPreprocessing
from svckit_train.data.readers import INPUT_KEYS, open_npz
from svckit_train.data.tables import TextTable, is_table

#: Inputs without labels, or a table or path that holds them.
type RawRows = Sequence[object] | np.ndarray | Tensor | pd.DataFrame | str | os.PathLike


class InferenceRows(NamedTuple):
    """A data set whose labels are zeros unless `has_labels`."""

    data: MapDataset
    has_labels: bool = False


def read_inference_rows(
    data: DatasetLike | RawRows,
    preprocessing: Preprocessing | None,
    class_names: Sequence[str] | None,
) -> InferenceRows:
    """Return labeled or unlabeled rows as a data set. A table's "label" column is used."""
    is_text_model = isinstance(preprocessing, TextPreprocessing)
    if isinstance(data, str) and is_text_model and not is_table(Path(data)):
        raise TypeError(f"data is the single string {data[:60]!r}. Pass a list of texts.")
    is_path = isinstance(data, str | os.PathLike)
    if isinstance(data, pd.DataFrame) or (is_path and is_table(Path(data))):  # type: ignore[arg-type]
        table = TextTable(data)
        texts = table.get_column("text", "text_column")
        if not table.has_column("label"):
            return InferenceRows(_attach_zero_labels(texts, preprocessing))
        labels = table.get_labels("label", class_names)
        return InferenceRows(TextDataset(texts, labels, class_names), has_labels=True)
    if is_path:
        return InferenceRows(read_unlabeled_path(Path(data), preprocessing)[0])  # type: ignore[arg-type]
    if _has_labels(data):
        return InferenceRows(as_dataset(data), has_labels=True)  # type: ignore[arg-type]
    return InferenceRows(_attach_zero_labels(data, preprocessing))


def read_unlabeled_path(
    path: Path,
    preprocessing: Preprocessing | None,
    text_column: str = "text",
    inputs: str | None = None,
    kept_names: Sequence[str] | None = None,
    encoding: str = "utf-8",
) -> tuple[MapDataset, dict[str, np.ndarray]]:
    """Return the inputs in a table, array file, image or directory, and columns that name them."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    if is_table(path):
        table = TextTable(path, encoding)
        texts = table.get_column(text_column, "text_column")
        kept_names = kept_names or [n for n in ("id", text_column) if table.has_column(n)]
        columns = {name: table.get_column(name, "keep", allow_empty=True) for name in kept_names}
        return _attach_zero_labels(texts, preprocessing), columns
    if path.suffix.lower() == ".npy":
        return _attach_zero_labels(np.load(path, allow_pickle=False), preprocessing), {}
    if path.suffix.lower() == ".npz":
        with open_npz(path) as arrays:
            keys = [key for key in ([inputs] if inputs else INPUT_KEYS) if key in arrays]
            if len(keys) != 1:
                raise ValueError(f"{path} contains {', '.join(arrays)}. Name one with --inputs.")
            return _attach_zero_labels(arrays[keys[0]], preprocessing), {}
    if not isinstance(preprocessing, ImagePreprocessing):
        expected = "a .csv, .tsv, .jsonl or .parquet table" if preprocessing else "an .npz file"
        raise ValueError(f"This run's model does not read image files. Pass {expected}.")
    paths = list_images(path) if path.is_dir() else [path]
    if not paths:
        raise ValueError(f"Found no images in {path}.")
    return _attach_zero_labels(paths, preprocessing), {"path": np.array(paths, dtype=str)}


def _has_labels(data: Any) -> bool:
    if isinstance(data, tuple) and len(data) == 2:
        return not isinstance(data[0], str | os.PathLike | Image.Image)
    if isinstance(data, Mapping | np.ndarray | Tensor | pd.Series) or not len(data):
        return False
    if isinstance(row := data[0], Mapping):
        return any(key in row for key in LABEL_KEYS)
    return isinstance(row, tuple) and len(row) == 2 and not isinstance(row[0], int | float)


def _attach_zero_labels(inputs: Any, preprocessing: Preprocessing | None) -> MapDataset:
    if isinstance(inputs, Mapping):
        return as_dataset((inputs, np.zeros(len(next(iter(inputs.values()))), dtype=int)))
    if not len(inputs):
        raise ValueError("The data has no rows.")
    first, labels = next(iter(inputs)), np.zeros(len(inputs), dtype=int)
    if isinstance(first, Mapping | Image.Image):
        return [(row, 0) for row in inputs]
    if isinstance(first, str | os.PathLike) and isinstance(preprocessing, ImagePreprocessing):
        return ImageFiles(inputs, labels)
    is_text = isinstance(first, str) or isinstance(preprocessing, TextPreprocessing)
    return (TextDataset if is_text else ArrayDataset)(inputs, labels)
