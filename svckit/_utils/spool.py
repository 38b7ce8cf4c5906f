"""An array that grows by batches of rows in a temporary file."""

import tempfile
from typing import Self

import numpy as np

from svckit._utils.atomic import StrPath


class RowSpool:
    """Concatenates batches of rows on disk, in an unnamed file. Use it as a context manager.

    Parameters
    ----------
    name : str
        The name of the array in error messages.
    directory : str or path-like, optional
        Where the file is created; by default the system's temporary directory.
    """

    def __init__(self, name: str, directory: StrPath | None = None) -> None:
        self.name = name
        self.file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
        self.row_count = self.batch_count = 0
        self._empty_batch: np.ndarray | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.file.close()

    def check_batch(self, batch: np.ndarray) -> None:
        """Raise unless `batch` has the first batch's row shape and casts safely to its dtype."""
        first = self._empty_batch
        if first is None:
            return
        if batch.shape[1:] != first.shape[1:] or not np.can_cast(batch.dtype, first.dtype):
            raise ValueError(
                f"Batch {self.batch_count} of {self.name} is {batch.dtype} of shape {batch.shape}, "
                f"but the first had {first.dtype} rows of shape {first.shape[1:]}. Give every "
                "batch the same dtype and row shape."
            )

    def append(self, batch: np.ndarray) -> None:
        """Check `batch` and write it to the file."""
        self.check_batch(batch)
        if self._empty_batch is None:
            self._empty_batch = np.empty_like(batch[:0])
        self.file.write(np.ascontiguousarray(batch, self._empty_batch.dtype).data)
        self.row_count += len(batch)
        self.batch_count += 1

    def to_array(self) -> np.ndarray:
        """Return the rows as a read-only memory map, which stays valid after the spool closes."""
        first = self._empty_batch
        if first is None or not self.row_count:
            return np.empty(0) if first is None else first
        self.file.flush()
        return np.memmap(self.file, first.dtype, "r", shape=(self.row_count, *first.shape[1:]))
