"""Run a model over a data set, and export what svckit calibrates."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from tqdm.auto import tqdm

from svckit.files import LogitsWriter, atomic_write, load_logits
from svckit.validation import check_count
from svckit_train._runtime.devices import choose_device
from svckit_train._runtime.ranks import get_world_size
from svckit_train.augment import Augment
from svckit_train.data.batches import load_batches, load_first_batch
from svckit_train.data.collation import CollateFunction, prepare_dataset
from svckit_train.data.datasets import (
    ArrayDataset,
    DatasetLike,
    MapDataset,
    as_columns,
    digest_inputs,
    get_class_names,
    labels_of,
)
from svckit_train.heads import (
    Inputs,
    evaluating,
    find_classifier,
    forward_with_features,
    linear_form,
    logits_of,
)

#: The subdirectory of a run that holds the features of its frozen backbone.
EMBEDDING_CACHE = "embeddings"


class BatchOutputs(NamedTuple):
    """Logits and features on the model's device, and labels as column indices on the CPU."""

    logits: Tensor
    labels: Tensor
    features: Tensor | None


def get_device(model: nn.Module) -> torch.device:
    return next(chain(model.parameters(), model.buffers()), torch.empty(0)).device


def predict_batches(
    model: nn.Module,
    data: MapDataset,
    batch_size: int = 256,
    *,
    classifier: nn.Module | None = None,
    class_names: Sequence[str] | None = None,
    augment: Augment | None = None,
    workers: int = 0,
    progress_label: str | None = None,
) -> Iterator[BatchOutputs]:
    """Yield the outputs on every row once and in order, in evaluation mode and full precision.

    Features are the inputs of `classifier`, if one is given. Where both the data set and
    `class_names` name the classes, labels are matched by name. `progress_label` enables a progress
    bar on a terminal.
    """
    data_names = get_class_names(data)
    batch_rows = torch.arange(len(data)).split(batch_size)
    batches = load_batches(data, batch_rows, get_device(model), workers)
    if progress_label is not None:
        batches = tqdm(batches, progress_label, len(batch_rows), False, unit="batch", disable=None)
    for x, y, _ in batches:
        with evaluating(model):
            x = augment(x) if augment else x
            if classifier is None:
                logits, features = logits_of(model, x), None
            else:
                logits, features = forward_with_features(model, classifier, x)
        labels = as_columns(y.cpu().numpy(), data_names, class_names)
        check_labels(labels, logits.shape[1])
        yield BatchOutputs(logits.float(), torch.from_numpy(labels), features)


def predict(
    model: nn.Module,
    data: DatasetLike,
    *,
    class_names: Sequence[str] | None = None,
    batch_size: int = 256,
    collate_fn: CollateFunction | None = None,
    workers: int = 0,
    progress_label: str | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the logits of shape (n, K) on `data`, and its labels as column indices."""
    check_count("batch_size", batch_size)
    batches = predict_batches(
        model,
        prepare_dataset(data, model, collate_fn),
        batch_size,
        class_names=class_names,
        workers=workers,
        progress_label=progress_label,
    )
    logits, labels = zip(*((batch.logits.cpu(), batch.labels) for batch in batches), strict=True)
    return torch.cat(logits).numpy(), torch.cat(labels).numpy()


def compute_features(
    model: nn.Module,
    data: MapDataset,
    batch_size: int = 256,
    *,
    workers: int = 0,
    cache_directory: Path | None = None,
    progress_label: str | None = None,
) -> Tensor:
    """Return the inputs of the model's classifier, of shape (n, d), as float32 on the CPU.

    A cached file is used if it was written for the same inputs, and the model still reproduces
    its first rows.
    """
    x = load_first_batch(data, get_device(model)).x
    classifier, cache_path = find_classifier(model, x), None
    if cache_directory and get_world_size() == 1 and (digest := digest_inputs(data)):
        cache_path = cache_directory / f"{digest}.npy"
    if cache_path and cache_path.is_file():
        with evaluating(model):
            expected = forward_with_features(model, classifier, x)[1][: len(data)].float().cpu()
        with suppress(EOFError, ValueError):
            cached = torch.from_numpy(np.load(cache_path, allow_pickle=False))
            has_shape = cached.shape == (len(data), expected.shape[1])
            if has_shape and (cached[:2] - expected).norm() <= 1e-3 * expected.norm():
                return cached
    features = torch.empty(len(data), classifier.in_features)
    batches = predict_batches(
        model,
        data,
        batch_size,
        classifier=classifier,
        workers=workers,
        progress_label=progress_label,
    )
    for block, batch in zip(features.split(batch_size), batches, strict=True):
        block.copy_(batch.features)
    if cache_path:
        cache_path.parent.mkdir(exist_ok=True)
        with atomic_write(cache_path) as temporary, temporary.open("wb") as file:
            np.save(file, features.numpy())
    return features


def get_checked_labels(
    data: MapDataset, class_names: Sequence[str] | None, n_outputs: int
) -> np.ndarray:
    """Return every row's label as a column index of the model."""
    labels = as_columns(labels_of(data), get_class_names(data), class_names)
    check_labels(labels, n_outputs)
    return labels


def check_labels(labels: np.ndarray, n_outputs: int) -> None:
    """Reject labels for which the model has no output."""
    if len(invalid := labels[(labels < 0) | (labels >= n_outputs)]):
        raise ValueError(
            f"The data has the label {invalid.max()}, but the model has {n_outputs} outputs. "
            "Number the classes from 0, and give the model one output for each."
        )


def export(
    model: nn.Module,
    data: DatasetLike,
    path: str | os.PathLike,
    *,
    train_counts: ArrayLike | None = None,
    logit_prior: ArrayLike | None = None,
    class_names: Sequence[str] | None = None,
    features: bool = False,
    weights: bool | None = None,
    batch_size: int = 256,
    device: str | torch.device | None = None,
    workers: int = 0,
    collate_fn: CollateFunction | None = None,
    progress: bool = False,
) -> Path:
    """Stream any model's logits on a data set to the ``.npz`` file that svckit reads.

    Parameters
    ----------
    model : nn.Module
        Trained here or elsewhere. It runs in evaluation mode, and its mode is restored.
    data : Dataset or (inputs, labels)
        Any form that :func:`train` accepts. The rows are written once each, in order.
    path : path-like
        Written atomically.
    train_counts : array-like of shape (K,), optional
        Training rows per class.
    logit_prior : array-like of shape (K,), optional
        The class prior that the logits reflect, if it is not that of `train_counts`: uniform
        after balanced softmax or class-balanced sampling, for example.
    class_names : sequence of str, optional
        The model's classes in order; by default the data set's.
    features : bool, default=False
        Also write the inputs of the final linear layer.
    weights : bool, optional
        Also write that layer's weight and bias; by default, if `features` is set and they
        reproduce the logits.
    batch_size : int, default=256
    device : str or torch.device, optional
        Move the model there first.
    workers : int, default=0
        DataLoader processes.
    collate_fn : callable, optional
        Maps a list of rows to ``(inputs, labels)`` or to a dict.
    progress : bool, default=False
        Show a progress bar on a terminal.

    Returns
    -------
    Path

    Examples
    --------
    >>> import tempfile, svckit
    >>> data = (torch.randn(50, 4), torch.arange(50) % 3)
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = export(nn.Linear(4, 3), data, f"{directory}/cal.npz", train_counts=[90, 9, 1])
    ...     svckit.load_logits(path).logits.shape
    (50, 3)
    """
    data = prepare_dataset(data, model, collate_fn)
    check_count("batch_size", batch_size)
    if device is not None:
        model.to(choose_device(device))
    x = load_first_batch(data, get_device(model)).x
    classifier = find_classifier(model, x) if features or weights else None
    layer = {}
    if classifier is not None and weights is not False:
        layer = get_linear_parameters(model, classifier, x)
    if weights and not layer:
        raise ValueError(
            "The model changes the output of its last linear layer, so that layer's weights do "
            "not give the logits. Pass weights=False, or remove what follows the layer."
        )
    if class_names is None:
        with evaluating(model):
            class_names = get_output_names(data, logits_of(model, x).shape[1])
    batches = predict_batches(
        model,
        data,
        batch_size,
        classifier=classifier,
        class_names=class_names,
        workers=workers,
        progress_label=Path(path).name if progress else None,
    )
    # Beside class names such as "0", "1", "10", "2", a column index would be read as a name.
    names = np.array([] if class_names is None else class_names)
    writes_names = len(names) > 0 and np.char.isdecimal(names.astype(str)).all()
    per_class = {"train_counts": train_counts, "logit_prior": logit_prior, **layer}
    with LogitsWriter(path, class_names=class_names, **per_class) as writer:
        for logits, labels, inputs in batches:
            if logits.isnan().any() or logits.isposinf().any():
                raise ValueError("The model gives NaN or infinite logits. Check it and the inputs.")
            row_features = None
            if features and classifier is not None and inputs is not None:
                row_features = linear_form(classifier, inputs)[0]
            writer.write(logits, names[labels.numpy()] if writes_names else labels, row_features)
    return Path(path)


def load_features(path: str | os.PathLike) -> tuple[nn.Linear, ArrayDataset]:
    """Return the classifier and the rows that ``export(..., features=True)`` wrote.

    Train them with ``"pretrained + crt"``, or another second stage, without the backbone.

    Parameters
    ----------
    path : path-like

    Returns
    -------
    classifier : nn.Linear
    data : ArrayDataset
        Features of shape (n, d), and their labels.
    """
    saved = load_logits(path)
    if saved.features is None or saved.weight is None or saved.labels is None:
        raise ValueError(
            f"{path} lacks features, labels or the classifier's weight. Write it with "
            "export(..., features=True)."
        )
    n_classes, n_features = saved.weight.shape
    classifier = nn.Linear(n_features, n_classes, device="meta")
    bias = np.zeros(n_classes) if saved.bias is None else saved.bias
    classifier.weight = nn.Parameter(torch.tensor(saved.weight, dtype=torch.float32))
    classifier.bias = nn.Parameter(torch.tensor(bias, dtype=torch.float32))
    names = None if saved.class_names is None else list(saved.class_names)
    return classifier, ArrayDataset(saved.features, saved.labels, names)


def get_output_names(data: MapDataset, n_outputs: int) -> list[str] | None:
    """Return the data set's class names, if it has one for each of a model's outputs."""
    names = get_class_names(data)
    return names[:n_outputs] if names and len(names) >= n_outputs else None


def get_linear_parameters(model: nn.Module, classifier: nn.Linear, x: Inputs) -> dict[str, Tensor]:
    """Return the classifier's weight and bias, or an empty dict if they do not give the logits."""
    with evaluating(model):
        logits, features = forward_with_features(model, classifier, x)
        features, weight, bias = linear_form(classifier, features)
        linear_logits = features @ weight.T + bias
    is_linear = torch.allclose(linear_logits, logits.to(weight), rtol=1e-2, atol=1e-2)
    return {"weight": weight, "bias": bias} if is_linear else {}
