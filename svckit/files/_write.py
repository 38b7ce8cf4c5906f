"""Write svckit's own logits file: a versioned, uncompressed .npz."""

from collections.abc import Callable
from pathlib import Path
from types import TracebackType
from typing import Self

import numpy as np

from svckit._utils.arrays import to_numpy
from svckit._utils.atomic import StrPath, atomic_write
from svckit._utils.typing import ArrayLike
from svckit.files._data import FORMAT_VERSION, VERSION_KEY, LogitsData, check_shapes
from svckit.files._npz_stream import stream_npz, write_npz

_VERSION = {VERSION_KEY: np.array(FORMAT_VERSION)}


def to_array(values: ArrayLike) -> np.ndarray:
    """Convert a tensor, Series or list to an array that can be stored without pickle."""
    array = to_numpy(values)
    if array.dtype.kind in "OT":
        array = np.array(array.tolist())
    return array.astype(str) if array.dtype.kind in "OS" else array


def _collect_arrays(**values: ArrayLike | None) -> dict:
    return {name: to_array(value) for name, value in values.items() if value is not None}


def _check_suffix(path: StrPath) -> None:
    if Path(path).suffix.lower() != ".npz":
        raise ValueError(f"Logits are saved as .npz: {path} must have that suffix.")


def save_logits(
    path: StrPath,
    logits: ArrayLike,
    labels: ArrayLike | None = None,
    *,
    class_names: ArrayLike | None = None,
    train_counts: ArrayLike | None = None,
    logit_prior: ArrayLike | None = None,
    ids: ArrayLike | None = None,
    features: ArrayLike | None = None,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
) -> None:
    """Save a model's outputs, atomically, as the .npz that every command reads.

    Parameters
    ----------
    path : str or path-like
        The file to write. It must end in ``.npz``.
    logits : array-like or tensor of shape (n, K)
        Logits, log-probabilities or probabilities.
    labels, ids : array-like of shape (n,), optional
        The true class and the identifier of each row.
    class_names, train_counts, logit_prior : array-like of shape (K,), optional
        The per-class fields of :class:`LogitsData`.
    features, weight, bias : array-like of shape (n, d), (K, d) and (K,), optional
        The inputs and parameters of the model's last linear layer.
    """
    _check_suffix(path)
    arrays = _collect_arrays(logits=logits, labels=labels, ids=ids, features=features)
    arrays |= _collect_arrays(
        class_names=class_names, train_counts=train_counts, logit_prior=logit_prior
    )
    arrays |= _collect_arrays(weight=weight, bias=bias)
    check_shapes(LogitsData(**arrays))
    with atomic_write(path) as temporary:
        write_npz(temporary, arrays | _VERSION)


class LogitsWriter:
    """Save a model's outputs batch by batch, in bounded memory.

    The file appears when the ``with`` block ends without an error. Until then the
    batches are stored in temporary files beside it, so writing takes twice its size on disk.

    Parameters
    ----------
    path : str or path-like
        The file to write. It must end in ``.npz``.
    class_names, train_counts, logit_prior, weight, bias : array-like, optional
        The per-class fields of :class:`LogitsData`.
    """

    def __init__(
        self,
        path: StrPath,
        *,
        class_names: ArrayLike | None = None,
        train_counts: ArrayLike | None = None,
        logit_prior: ArrayLike | None = None,
        weight: ArrayLike | None = None,
        bias: ArrayLike | None = None,
    ) -> None:
        _check_suffix(path)
        self._path = path
        self._per_class = _collect_arrays(class_names=class_names, train_counts=train_counts)
        self._per_class |= _collect_arrays(logit_prior=logit_prior, weight=weight, bias=bias)
        self._append: Callable[[dict[str, np.ndarray]], None] | None = None

    def __enter__(self) -> Self:
        self._stream = stream_npz(self._path, self._per_class | _VERSION)
        self._append = self._stream.__enter__()
        return self

    def write(
        self,
        logits: ArrayLike,
        labels: ArrayLike | None = None,
        features: ArrayLike | None = None,
        *,
        ids: ArrayLike | None = None,
    ) -> None:
        """Append a batch of rows. Every batch must have the same fields.

        Parameters
        ----------
        logits : array-like or tensor of shape (n, K)
        labels : array-like of shape (n,), optional
        features : array-like of shape (n, d), optional
        ids : array-like of shape (n,), optional
        """
        if self._append is None:
            raise RuntimeError("Write inside the block of `with LogitsWriter(path) as writer:`.")
        batch = _collect_arrays(logits=logits, labels=labels, features=features, ids=ids)
        check_shapes(LogitsData(**batch, **self._per_class))
        self._append(batch)

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._append = None
        self._stream.__exit__(error_type, error, traceback)
