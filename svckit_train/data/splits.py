"""Random splits into training, validation, calibration and test rows."""

from typing import Any, NamedTuple, TypedDict, Unpack

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from svckit_train.data.datasets import (
    DatasetLike,
    Labels,
    as_dataset,
    encode_class_labels,
    hash_rows,
    labels_of,
    take,
)

# An input in more than this fraction of the rows is a common value of a discrete feature, not a
# duplicated record. Keeping it in one part would bias every part.
_MAX_DUPLICATE_FRACTION = 0.05
_MAX_DUPLICATE_COUNT_FLOOR = 10


class Splits(NamedTuple):
    """Disjoint parts of one data set. Only `validation` may be used to select a model."""

    train: Any
    validation: Any
    calibration: Any
    test: Any


class SplitOptions(TypedDict, total=False):
    """Keyword arguments of :func:`split_rows`."""

    validation: float
    calibration: float
    test: float
    groups: ArrayLike | None
    seed: int


def split_rows(
    labels: Labels,
    *,
    validation: float = 0.1,
    calibration: float = 0.2,
    test: float = 0.2,
    groups: ArrayLike | None = None,
    seed: int = 0,
) -> Splits:
    """Split row indices at random; the training part gets the remainder.

    Calibration and test rows are drawn independently of their labels, as the coverage guarantee
    requires. A class with one row may therefore have no training row, which every loss and
    calibration allows. The validation part never takes the last training row of a class.

    Parameters
    ----------
    labels : array-like of shape (n,)
    validation, calibration, test : float, default=0.1, 0.2 and 0.2
        Fractions of all rows, with a sum of at most 1.
    groups : array-like of shape (n,), optional
        Rows with the same value, such as a patient's id, go to the same part.
    seed : int, default=0

    Returns
    -------
    Splits
        Sorted row indices.

    Examples
    --------
    >>> [len(rows) for rows in split_rows([0] * 90 + [1] * 9 + [2])]
    [50, 10, 20, 20]
    """
    labels = encode_class_labels(labels)[0]
    fractions = np.array([test, calibration, validation], dtype=float)
    if not ((fractions >= 0).all() and fractions.sum() <= 1 + 1e-9):
        raise ValueError(
            "validation, calibration and test are fractions of the rows and must sum to at "
            f"most 1; got {validation}, {calibration} and {test}."
        )
    group_ids = np.arange(len(labels)) if groups is None else _number_groups(groups, len(labels))
    sizes = np.bincount(group_ids)
    order = np.random.default_rng(seed).permutation(len(sizes))
    row_ends = np.rint(fractions.cumsum() * len(labels))
    ends = np.searchsorted(sizes[order].cumsum() - sizes[order], row_ends)
    if row_ends[2] < len(labels):
        # Reserve each class's last group. Its first would move rare classes to the test part.
        last_positions = np.full(labels.max() + 1, -1)
        np.maximum.at(last_positions, labels, order.argsort()[group_ids])
        reserved = np.unique(last_positions[last_positions >= ends[1]])
        order = np.concatenate([np.delete(order, reserved), order[reserved]])
        ends[2] = min(ends[2], len(order) - len(reserved))
    parts = np.searchsorted(ends, order.argsort()[group_ids], side="right")
    return Splits(*(np.flatnonzero(parts == part) for part in (3, 2, 1, 0)))


def _number_groups(groups: ArrayLike, row_count: int) -> np.ndarray:
    """Number the groups by first occurrence, so that distinct rows split as without groups."""
    values = np.asarray(groups)
    if values.shape != (row_count,) or pd.isna(values).any():
        raise ValueError(f"groups must hold one value for each of the {row_count} rows.")
    return pd.factorize(values)[0]


def find_duplicate_groups(data: DatasetLike) -> np.ndarray | None:
    """Return one id per row, shared by rows with identical inputs; None if that is unknown."""
    if (digests := hash_rows(as_dataset(data))) is None:
        return None
    group_ids = pd.factorize(np.array(digests, dtype=object))[0]
    max_size = max(_MAX_DUPLICATE_FRACTION * len(digests), _MAX_DUPLICATE_COUNT_FLOOR)
    is_common = np.bincount(group_ids)[group_ids] > max_size
    return np.where(is_common, len(digests) + np.arange(len(digests)), group_ids)


def split_dataset(data: DatasetLike, **options: Unpack[SplitOptions]) -> Splits:
    """Split a data set at random, and keep rows with identical inputs in one part.

    Parameters
    ----------
    data : Dataset or (inputs, labels)
        Identical inputs are detected in arrays, texts and image files.
    **options
        The options of :func:`split_rows`. `groups` replaces the detection of identical inputs.

    Returns
    -------
    Splits
        Data sets, or None for a part without rows.

    Examples
    --------
    >>> parts = split_dataset((np.arange(50.0)[:, None], np.arange(50) % 2))
    >>> len(parts.train), len(parts.calibration)
    (25, 10)
    """
    data = as_dataset(data)
    if options.get("groups") is None:
        options["groups"] = find_duplicate_groups(data)
    parts = split_rows(labels_of(data), **options)
    return Splits(*(take(data, rows) if len(rows) else None for rows in parts))
