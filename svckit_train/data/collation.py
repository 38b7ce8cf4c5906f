"""Bind a data set to the function that turns its rows into one model's input batches."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import ConcatDataset, Subset, default_collate

from svckit_train.data.datasets import (
    LABEL_KEYS,
    DatasetLike,
    LabeledDataset,
    MapDataset,
    RecordDataset,
    as_dataset,
    get_class_names,
    is_builtin_dataset,
    labels_of,
    read_rows,
    unwrap_subsets,
)
from svckit_train.data.images import ImageFiles, convert_to_rgb
from svckit_train.data.preprocessing import (
    ImagePreprocessing,
    Preprocessing,
    TextPreprocessing,
    find_preprocessing,
)

#: Maps a list of rows to ``(inputs, labels)``, or to a dict of inputs with a "labels" entry.
type CollateFunction = Callable[[list[Any]], Any]

_TOKENIZED_KEYS = {"input_ids", "pixel_values"}


class PreparedDataset(LabeledDataset):
    """A data set whose batches come from `preprocessing`, `collate_fn`, or padding its tokens."""

    def __init__(
        self,
        source: MapDataset,
        preprocessing: Preprocessing | None = None,
        collate_fn: CollateFunction | None = None,
        padding_id: int = 0,
    ) -> None:
        super().__init__(len(source), labels_of(source), None)
        self.class_names = get_class_names(source)
        self.source, self.preprocessing = source, preprocessing
        self.collate_fn, self.padding_id = collate_fn, padding_id
        self._base, self._base_rows = unwrap_subsets(source)

    def __getitem__(self, row: int) -> tuple[Any, int]:
        return self.source[row]

    def get_row_key(self, row: int) -> bytes | None:
        if not is_builtin_dataset(self._base):
            return None
        return self._base.get_row_key(row if self._base_rows is None else int(self._base_rows[row]))

    def load_batch(self, rows: Sequence[int], is_training: bool = False) -> tuple[Any, Tensor]:
        """Return the model's inputs and the labels for the given row indices."""
        labels = torch.from_numpy(self.labels[rows])
        if self.collate_fn is not None:
            return self._apply_collate_fn(self.collate_fn, read_rows(self.source, rows), labels)
        if self.preprocessing is None:
            records = [inputs for inputs, _ in read_rows(self.source, rows)]
            return _collate_records(records, self.padding_id), labels
        inputs: list[Any] = [_read_raw_input(self.source, row) for row in rows]
        for row, value in zip(rows, inputs, strict=True):
            if value is None or (isinstance(value, str) and not value.strip()):
                raise ValueError(f"Row {row} has no text or image. Fill in or drop the row.")
        return self.preprocessing(inputs, is_training), labels

    def _apply_collate_fn(
        self, collate_fn: CollateFunction, rows: list[Any], labels: Tensor
    ) -> tuple[Any, Tensor]:
        if isinstance(self._base, RecordDataset):
            # Hugging Face collators reject the raw text that remains beside the tokens.
            is_tokenized = not _TOKENIZED_KEYS.isdisjoint(rows[0][0])
            rows = [
                (_select_numeric(inputs) if is_tokenized else inputs)
                | {self._base.label_key: label}
                for inputs, label in rows
            ]
        batch = collate_fn(rows)
        if isinstance(batch, Mapping):
            labels = next((batch[key] for key in LABEL_KEYS if key in batch), labels)
            batch = {key: batch[key] for key in batch if key not in LABEL_KEYS}, labels
        if not isinstance(batch, tuple | list) or len(batch) != 2:
            raise TypeError(
                f"collate_fn must return (inputs, labels) or a dict; got a {type(batch).__name__}."
            )
        return batch[0], torch.as_tensor(batch[1])


def prepare_dataset(
    data: DatasetLike, model: nn.Module, collate_fn: CollateFunction | None = None
) -> MapDataset:
    """Return `data` as a data set whose batches are inputs of `model`.

    Texts and images get the model's published preprocessing, and token lists are padded. Rows
    that are already tensors are not changed.

    Parameters
    ----------
    data : Dataset or (inputs, labels)
    model : nn.Module
    collate_fn : callable, optional
        Maps a list of rows to ``(inputs, labels)`` or to a dict, and replaces the preprocessing.
    """
    if isinstance(unwrap_subsets(data)[0], PreparedDataset):
        return data
    data = as_dataset(data)
    if collate_fn is not None:
        return PreparedDataset(data, collate_fn=collate_fn)
    inputs = _read_raw_input(data, 0)
    if inputs is None:
        raise ValueError("Row 0 has no text or image. Fill in or drop the row.")
    if isinstance(inputs, str):
        preprocessing = find_preprocessing(model)
        if not isinstance(preprocessing, TextPreprocessing):
            raise ValueError(
                f"The rows are texts, but this {type(model).__name__} has no tokenizer. Use a "
                "Hugging Face text model that was saved with its tokenizer, or pass collate_fn."
            )
        return PreparedDataset(data, preprocessing)
    if isinstance(inputs, Image.Image):
        preprocessing = find_preprocessing(model)
        if not isinstance(preprocessing, ImagePreprocessing):
            preprocessing = ImagePreprocessing()
        if isinstance(files := _locate_row(data, 0)[0], ImageFiles) and files.size:
            preprocessing = replace(preprocessing, size=(files.size, files.size))
        return PreparedDataset(data, preprocessing)
    if isinstance(inputs, Mapping):
        configs = (getattr(module, "config", None) for module in model.modules())
        padding_ids = (getattr(config, "pad_token_id", None) for config in configs)
        return PreparedDataset(data, padding_id=next(filter(None, padding_ids), 0))
    return data


def get_preprocessing(data: MapDataset) -> Preprocessing | None:
    """Return the preprocessing that :func:`prepare_dataset` attached to `data`, if any."""
    source = unwrap_subsets(data)[0]
    return source.preprocessing if isinstance(source, PreparedDataset) else None


def _locate_row(data: Any, row: int) -> tuple[MapDataset, int]:
    """Return the data set below any ``Subset`` and ``ConcatDataset``, and the row's index in it."""
    if type(data) is Subset:
        return _locate_row(data.dataset, int(data.indices[row]))
    if type(data) is ConcatDataset:
        part = int(np.searchsorted(data.cumulative_sizes, row, side="right"))
        return _locate_row(data.datasets[part], row - [0, *data.cumulative_sizes][part])
    return data, row


def _read_raw_input(data: MapDataset, row: int) -> object:
    """Return a row's text or decoded image if it has one, and otherwise its input unchanged."""
    data, row = _locate_row(data, row)
    if type(data) is ImageFiles and data.transform is None:
        return data.read_image(row)
    inputs = data[row][0]
    if isinstance(inputs, Mapping) and _TOKENIZED_KEYS.isdisjoint(inputs):
        images = [value for value in inputs.values() if isinstance(value, Image.Image)]
        texts = [key for key, value in inputs.items() if isinstance(value, str)]
        if len(images) == 1:
            inputs = images[0]
        elif "text" in inputs or (len(texts) == 1 and isinstance(data, RecordDataset)):
            has_tensors = any(isinstance(value, Tensor) and value.ndim for value in inputs.values())
            inputs = inputs if has_tensors else inputs["text" if "text" in inputs else texts[0]]
    return convert_to_rgb(inputs) if isinstance(inputs, Image.Image) else inputs


def _select_numeric(record: Mapping[str, object]) -> dict[str, object]:
    return {
        key: value
        for key, value in record.items()
        if not (value is None or isinstance(value, str | Image.Image))
    }


def _collate_records(records: list[Mapping[str, Any]], padding_id: int) -> dict[str, Any]:
    """Stack each key's values; token sequences of different lengths are padded on the right."""
    is_tokenized = "input_ids" in records[0]
    batch = {}
    for key, first in (_select_numeric(records[0]) if is_tokenized else records[0]).items():
        values = [record[key] for record in records]
        if isinstance(first, list | np.ndarray) and np.asarray(first).dtype.kind in "biuf":
            values = [torch.as_tensor(value) for value in values]
        if is_tokenized and getattr(values[0], "ndim", 0) == 1:
            padding = padding_id if key == "input_ids" else 0
            batch[key] = pad_sequence(values, batch_first=True, padding_value=padding)
        else:
            batch[key] = default_collate(values)
    if is_tokenized and "attention_mask" not in batch:
        lengths = torch.tensor([len(record["input_ids"]) for record in records])
        if lengths.min() < lengths.max():
            batch["attention_mask"] = (torch.arange(int(lengths.max())) < lengths[:, None]).long()
    return batch
