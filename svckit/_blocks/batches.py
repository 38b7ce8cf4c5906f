"""Concatenation of batches from a generator or a data loader."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from svckit._utils.arrays import to_numpy
from svckit._utils.spool import RowSpool
from svckit.validation import InputError, LabelsLike


def join_batches(batches: Iterable[object], y: LabelsLike | None = None) -> tuple[np.ndarray, Any]:
    """Concatenate batches of logits, or of (logits, labels); return the logits and the labels.

    Fitting reads the rows more than once, so they are written to a memory-mapped temporary file.
    """
    labels = []
    with RowSpool("logits") as spool:
        for index, fields in enumerate(batches):
            batch, batch_labels = _unpack_batch(fields, index)
            logits = to_numpy(batch)
            if logits.ndim != 2 or logits.dtype.kind != "f":
                raise InputError(
                    f"Batch {index} is {logits.dtype} of shape {logits.shape}. Every batch must "
                    "hold the model's outputs, as a float (rows, classes) array."
                )
            spool.append(logits)
            if batch_labels is not None:
                if y is not None:
                    raise InputError(
                        "y must be None when the batches of X contain labels.", parameter="y"
                    )
                labels.append(np.array(to_numpy(batch_labels)))  # the loader may reuse its buffer
        if not spool.row_count:
            raise InputError("The batches hold no rows. A generator can be read only once.")
        return spool.to_array(), np.concatenate(labels) if labels else y


def _unpack_batch(batch: object, index: int) -> tuple[Any, Any]:
    """Return the logits and labels of a batch. A loader without labels yields a one-item list."""
    if not isinstance(batch, tuple | list) or not batch or np.ndim(batch[0]) < 2:
        return batch, None
    if len(batch) > 2:
        raise InputError(
            f"Batch {index} has {len(batch)} fields. Give only logits, or (logits, labels)."
        )
    return batch[0], batch[1] if len(batch) == 2 else None
