"""In-memory data sets, and the labels, class names and subsets of any data set."""

import copy
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset, TensorDataset

from svckit.validation import encode_labels, factorize_labels, to_numpy

LABEL_KEYS = ("label", "labels")
_CHANNEL_COUNTS = (1, 3, 4)


class MapDataset(Protocol):
    """A map-style data set."""

    def __len__(self) -> int: ...

    def __getitem__(self, row: int, /) -> Any: ...


#: A map-style data set, or a tuple of inputs and labels.
type DatasetLike = MapDataset | tuple[object, object]
type Labels = ArrayLike | Tensor


class LabeledDataset(Dataset):
    """Base class of the data sets that hold one class index per row in `labels`."""

    labels: Any

    def __init__(self, row_count: int, labels: Labels, class_names: Sequence[str] | None) -> None:
        self.labels, self.class_names = encode_class_labels(labels, class_names)
        if row_count != len(self.labels):
            raise ValueError(
                f"There are {row_count} rows of inputs but {len(self.labels)} labels. "
                "Give one label per row."
            )

    def __len__(self) -> int:
        return len(self.labels)

    def get_row_key(self, row: int) -> bytes | None:
        """Return bytes that are equal for rows with identical inputs, or None if unknown."""
        return None


class ArrayDataset(LabeledDataset):
    """Rows held in memory, which training reads one batch at a time.

    Parameters
    ----------
    inputs : array-like or tensor of shape (n, ...)
        ``uint8`` arrays of shape (n, H, W), (n, H, W, C) or (n, C, H, W) are images: they stay
        ``uint8`` in memory and are returned as float (C, H, W) in [0, 1]. Other integers are
        returned as int64, for embedding layers, and all other values as float32.
    labels : array-like of shape (n,)
        Class indices from 0, or class names.
    class_names : sequence of str, optional
        The classes in order. If the labels are names, the default is their sorted list.

    Examples
    --------
    >>> data = ArrayDataset([[0.0], [1.0], [2.0]], ["owl", "elk", "owl"])
    >>> data.class_names, data.labels.tolist()
    (['elk', 'owl'], [1, 0, 1])
    """

    def __init__(
        self, inputs: ArrayLike | Tensor, labels: Labels, class_names: Sequence[str] | None = None
    ) -> None:
        self.inputs = _convert_inputs(inputs)
        super().__init__(len(self.inputs), labels, class_names)
        self.labels = torch.from_numpy(np.require(self.labels, requirements=["C", "W"]))

    def __getitem__(self, row: int) -> tuple[Tensor, int]:
        return scale_pixels(self.inputs[row]), int(self.labels[row])

    def batch(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the inputs and labels of the rows with the given indices."""
        return scale_pixels(self.inputs.index_select(0, rows)), self.labels.index_select(0, rows)

    def take(self, rows: Tensor) -> Self:
        """Return a data set with a copy of the rows with the given indices."""
        subset = copy.copy(self)
        subset.inputs, subset.labels = self.inputs[rows], self.labels[rows]
        return subset

    def get_row_key(self, row: int) -> bytes:
        return self.inputs[row].numpy().tobytes()


def scale_pixels(inputs: Tensor) -> Tensor:
    """Return ``uint8`` values as float in [0, 1], and other values unchanged."""
    return inputs.float().div_(255) if inputs.dtype == torch.uint8 else inputs


def _convert_inputs(inputs: ArrayLike | Tensor) -> Tensor:
    if not isinstance(inputs, Tensor):
        array = np.asarray(inputs)
        if array.dtype.kind not in "biuf":
            raise TypeError(
                f"inputs must be a dense array of numbers; got dtype {array.dtype}. "
                "For texts, use TextDataset."
            )
        inputs = torch.from_numpy(np.require(array, requirements=["C", "W"]))
    inputs = inputs.detach().cpu()
    if inputs.dtype == torch.uint8 and inputs.ndim in (3, 4):
        images = inputs[:, None] if inputs.ndim == 3 else inputs
        if images.shape[1] not in _CHANNEL_COUNTS or images.shape[3] in _CHANNEL_COUNTS:
            images = images.permute(0, 3, 1, 2)
        return images.contiguous()
    if not inputs.is_floating_point() and inputs.dtype != torch.bool:
        return inputs.long()
    inputs = inputs.float()
    if not inputs.sum(dtype=torch.float64).isfinite():
        row = int((~inputs.isfinite()).nonzero()[0, 0])
        raise ValueError(f"Row {row} of the inputs contains NaN or infinity. Impute or drop it.")
    return inputs


class TextDataset(LabeledDataset):
    """Texts held in memory. The model's tokenizer is applied to each batch.

    Parameters
    ----------
    texts : sequence of str of length n
    labels : array-like of shape (n,)
        Class indices from 0, or class names.
    class_names : sequence of str, optional
        The classes in order, including those without a row. The pretrained recipes encode these
        names and use them as evidence for rare classes.

    Examples
    --------
    >>> TextDataset(["night nurse", "line cook"], ["nurse", "cook"])[0]
    ('night nurse', 1)
    """

    def __init__(
        self, texts: Iterable[str], labels: Labels, class_names: Sequence[str] | None = None
    ) -> None:
        self.texts = list(texts)
        for row, text in enumerate(self.texts):
            if not isinstance(text, str) or not text.strip():
                raise ValueError(f"Row {row} has no text; got {text!r}. Fill in or drop the row.")
        super().__init__(len(self.texts), labels, class_names)

    def __getitem__(self, row: int) -> tuple[str, int]:
        return self.texts[row], int(self.labels[row])

    def get_row_key(self, row: int) -> bytes:
        # Uncased tokenizers map texts that differ in case or spacing to the same input.
        return " ".join(self.texts[row].casefold().split()).encode()


class RecordDataset(LabeledDataset):
    """A data set whose rows are dicts with a label, such as a Hugging Face ``Dataset``."""

    def __init__(self, records: MapDataset) -> None:
        self.records = records
        self.label_key = next((key for key in LABEL_KEYS if key in records[0]), None)
        if self.label_key is None:
            raise ValueError(
                f"Each row needs a 'label' or 'labels' key; got the keys {list(records[0])}. "
                "Rename the label column."
            )
        if hasattr(records, "select_columns"):  # reads the labels without decoding any image
            labels = records.with_format(None)[self.label_key][:]  # type: ignore[attr-defined]
            names = getattr(records.features[self.label_key], "names", None)  # type: ignore[attr-defined]
        else:
            labels = [_to_python(records[row][self.label_key]) for row in range(len(records))]
            names = get_class_names(records)
        super().__init__(len(records), labels, names)

    def __getitem__(self, row: int) -> tuple[dict[str, Any], int]:
        return self.__getitems__([row])[0]

    def __getitems__(self, rows: Sequence[int]) -> list[tuple[dict[str, Any], int]]:
        return [
            ({key: record[key] for key in record if key != self.label_key}, int(self.labels[row]))
            for row, record in zip(rows, read_rows(self.records, rows), strict=True)
        ]

    def get_row_key(self, row: int) -> bytes | None:
        record = self.records[row]
        key = "text" if "text" in record else "input_ids"
        return repr(_to_python(record[key])).encode() if key in record else None


def read_rows(data: MapDataset, rows: Sequence[int]) -> list[Any]:
    """Return the rows with the given indices, in one call if the data set supports it."""
    if read_batch := getattr(data, "__getitems__", None):
        return read_batch(list(rows))
    return [data[row] for row in rows]


def encode_class_labels(
    labels: Labels, class_names: Sequence[str] | None = None
) -> tuple[np.ndarray, list[str] | None]:
    """Return labels as int64 class indices, and the class names if there are any.

    Integer labels are always indices, even if the class names are digits.
    """
    names = None if class_names is None else np.asarray(class_names).astype(str).tolist()
    if names is not None and to_numpy(labels).dtype.kind in "biuf":
        return encode_labels(labels, len(names)), names
    indices, classes = factorize_labels(labels, names)
    return indices, None if classes is None else classes.astype(str).tolist()


def as_dataset(data: DatasetLike) -> MapDataset:
    """Return `data` as a map-style data set of ``(input, label)`` rows.

    Parameters
    ----------
    data : Dataset or (inputs, labels)
        A data set of pairs is returned unchanged. Rows may also be dicts with a "label" key, as
        in a Hugging Face ``Dataset``. `inputs` is an array, a sequence of texts, or a dict of
        arrays such as a tokenizer's output.
    """
    if isinstance(data, tuple) and len(data) == 2:
        data = _wrap_inputs(*data)
    is_indexable = hasattr(data, "__getitem__") and hasattr(data, "__len__")
    if (
        not is_indexable
        or isinstance(data, IterableDataset | str | Mapping)
        or hasattr(data, "iloc")
    ):
        raise TypeError(
            "data must be a map-style Dataset or a tuple (inputs, labels); got a "
            f"{type(data).__name__}. For a DataLoader pass its `.dataset`; for a DatasetDict, one "
            "split; for a DataFrame, two of its columns; for a path, `load_dataset(path)`."
        )
    if len(data) == 0:
        raise ValueError("The data set has no rows.")
    if isinstance(data, LabeledDataset):
        return data
    if isinstance(row := data[0], Mapping):
        return RecordDataset(data)
    if not isinstance(row, tuple | list) or len(row) != 2:
        raise TypeError("Each row of the data set must be a pair (input, label) or a dict.")
    return data


def _wrap_inputs(inputs: Any, labels: Any) -> MapDataset:
    if isinstance(inputs, Mapping):
        columns = {**inputs, LABEL_KEYS[0]: list(labels)}
        if len({len(column) for column in columns.values()}) > 1:
            raise ValueError("Each entry of the inputs must have one row per label.")
        rows = zip(*columns.values(), strict=True)
        return [dict(zip(columns, row, strict=True)) for row in rows]
    is_text = getattr(inputs, "ndim", 1) == 1 and any(isinstance(value, str) for value in inputs)
    return (TextDataset if is_text else ArrayDataset)(inputs, labels)


def labels_of(data: MapDataset) -> np.ndarray:
    """Return the class index of every row, without loading the inputs if possible.

    Parameters
    ----------
    data : Dataset
        Its `labels` or `targets` attribute is used if it agrees with a sample of the rows.

    Returns
    -------
    ndarray of shape (n,)
    """
    if type(data) is Subset:
        return labels_of(data.dataset)[np.asarray(data.indices)]  # type: ignore[arg-type]
    if type(data) is ConcatDataset:
        return np.concatenate([labels_of(part) for part in data.datasets])  # type: ignore[arg-type]
    labels = data.tensors[1] if type(data) is TensorDataset else _get_label_attribute(data)
    if labels is None:
        labels = [_to_python(data[row][1]) for row in range(len(data))]
    indices, names = encode_class_labels(labels)
    if names is not None:
        raise TypeError(
            "The data set returns class names as labels. Return class indices and list the names "
            "in its `class_names` attribute, or use ArrayDataset or TextDataset."
        )
    return indices


def _to_python(value: object) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _get_label_attribute(data: MapDataset) -> Labels | None:
    """Return the `labels` or `targets` attribute, if it agrees with a sample of the rows."""
    if is_builtin_dataset(data):
        return data.labels  # type: ignore[attr-defined]
    if getattr(data, "target_transform", None) is not None:
        return None
    sample_rows = np.linspace(0, len(data) - 1, min(len(data), 8), dtype=int).tolist()
    for attribute in ("labels", "targets"):
        labels = _to_python(getattr(data, attribute, None))
        if not isinstance(labels, list | tuple) or len(labels) != len(data):
            continue
        if all(_to_python(labels[row]) == _to_python(data[row][1]) for row in sample_rows):
            return labels
    return None


def is_builtin_dataset(data: object) -> bool:
    """Return whether `data` is one of this package's data sets, and not a user's subclass."""
    return isinstance(data, LabeledDataset) and type(data).__module__.startswith(__package__)


def get_class_names(data: MapDataset) -> list[str] | None:
    """Return the data set's `class_names`, or its `classes` as torchvision names them."""
    data = unwrap_subsets(data)[0]
    if getattr(data, "target_transform", None) is not None:
        return None
    if isinstance(names := _to_python(getattr(data, "class_names", None)), list | tuple | range):
        return np.asarray(names).astype(str).tolist()
    # `classes` may also be a count, or the labels that occur, which omit the absent classes.
    names = _to_python(getattr(data, "classes", None))
    is_text = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
    return list(map(str, names)) if is_text else None


def as_columns(
    labels: np.ndarray, data_names: Sequence[str] | None, class_names: Sequence[str] | None
) -> np.ndarray:
    """Map indices into `data_names` to indices into `class_names`, if both are given.

    A held-out data set that lacks a rare class numbers the following classes differently.
    """
    if not data_names or class_names is None or list(data_names) == list(class_names):
        return labels
    names = np.array(data_names)[encode_labels(labels, len(data_names))]
    return encode_class_labels(names, class_names)[0]


def take(data: MapDataset, rows: ArrayLike | Tensor) -> MapDataset:
    """Return a subset of a data set.

    Parameters
    ----------
    data : Dataset
    rows : array-like of int
        Row indices, in the order of the result.
    """
    rows = torch.as_tensor(rows, dtype=torch.int64)
    return data.take(rows) if type(data) is ArrayDataset else Subset(data, rows.tolist())  # type: ignore[arg-type, return-value]


def unwrap_subsets(data: Any) -> tuple[Any, Tensor | None]:
    """Return the data set below any ``Subset`` wrappers, and the selected row indices or None."""
    rows = None
    while type(data) is Subset:
        indices = torch.as_tensor(data.indices, dtype=torch.int64)
        data, rows = data.dataset, indices if rows is None else indices[rows]
    return data, rows


def hash_rows(data: MapDataset) -> list[bytes] | None:
    """Return a digest of each row's input, or None if the data set cannot identify its inputs."""
    source, rows = unwrap_subsets(data)
    if not is_builtin_dataset(source) or source.get_row_key(0) is None:
        return None
    indices = range(len(source)) if rows is None else rows.tolist()
    return [hashlib.sha256(source.get_row_key(row)).digest()[:16] for row in indices]


def digest_inputs(data: MapDataset) -> str | None:
    """Return one digest of all inputs, or None if the data set cannot identify its inputs."""
    digests = hash_rows(data)
    return None if digests is None else hashlib.sha256(b"".join(digests)).hexdigest()[:12]
