"""Checks of per-class inputs: counts, priors and groups."""

from collections.abc import Sized

import numpy as np

from svckit._utils.arrays import to_numpy
from svckit.validation._errors import InputError
from svckit.validation._labels import check_groups, encode_labels
from svckit.validation._types import ClassesLike, CountsLike

#: Replaces a count of zero. A tiny epsilon would make an unseen class rank first in every row.
PSEUDO_COUNT = 0.5
_COUNT_COLUMNS = ("count", "counts", "len", "proportion")


def smooth_counts(counts: CountsLike) -> np.ndarray:
    """Return the counts as floats, with zeros replaced by `PSEUDO_COUNT` rows.

    Parameters
    ----------
    counts : array-like of shape (K,) or mapping
        Counts or frequencies. The smallest positive frequency is taken to be one row.

    Returns
    -------
    ndarray of shape (K,)
    """
    values = align_counts(counts).astype(np.float64)
    row_weight = min(1.0, values[values > 0].min())
    return np.where(values > 0, values, PSEUDO_COUNT * row_weight)


def compute_class_prior(counts: CountsLike) -> np.ndarray:
    """Return positive class frequencies that sum to 1.

    Parameters
    ----------
    counts : array-like of shape (K,) or mapping
        Counts or frequencies. Zeros are smoothed as in `smooth_counts`.

    Returns
    -------
    ndarray of shape (K,)
    """
    smoothed = smooth_counts(counts)
    return smoothed / smoothed.sum()


def align_counts(
    counts: CountsLike,
    n_classes: int | None = None,
    classes: ClassesLike | None = None,
    name: str = "train_counts",
) -> np.ndarray:
    """Return one non-negative number per class, in column order.

    Parameters
    ----------
    counts : array-like of shape (K,), mapping, Series or table
        A mapping, a pandas Series, or the ``value_counts()`` of polars or Arrow is matched by
        class name or index, and the classes that it omits get 0.
    n_classes : int, optional
        The required length.
    classes : array-like of shape (K,) or mapping, optional
        The class names in column order.
    name : str, default="train_counts"
        The parameter's name, for errors.

    Returns
    -------
    ndarray of shape (K,)

    Examples
    --------
    >>> align_counts({"dog": 7}, classes=["cat", "dog"]).tolist()
    [0, 7]
    """
    values = to_numpy(_align_by_key(counts, n_classes, classes, name))
    if values.ndim != 1 or values.dtype.kind not in "biuf":
        problem = "must hold one number per class, as a list or keyed by class"
    elif n_classes is not None and len(values) != n_classes:
        problem = (
            f"has {len(values)} entries for {n_classes} classes. Give one per class, zeros "
            f"included: np.bincount(labels, minlength={n_classes})"
        )
    elif not (is_valid := np.isfinite(values) & (values >= 0)).all():
        index = is_valid.argmin()
        problem = f"must be finite and not negative, but entry {index} is {values[index]}"
    elif not values.any():
        problem = "is zero for every class; at least one must be positive"
    else:
        return values
    raise InputError(f"{name} {problem}.", parameter=name)


def align_groups(groups: ClassesLike, classes: np.ndarray) -> np.ndarray:
    """Return the group index of each class, in column order. A mapping is matched by class."""
    if not isinstance(groups, Sized) or len(groups) != len(classes):
        raise InputError(
            f"class_groups needs one group for each of the {len(classes)} classes, as a list or "
            "keyed by class.",
            parameter="class_groups",
        )
    values = to_numpy(_align_by_key(groups, len(classes), classes, "class_groups"))
    return np.unique(check_groups(values, len(classes)), return_inverse=True)[1]


def get_keys_and_values(table: object) -> tuple[list, list] | None:
    """Split a mapping, a pandas Series or a table of counts. Return None for a plain sequence."""
    if hasattr(table, "field") and hasattr(table, "to_pylist"):  # an Arrow table or struct array
        pairs = [tuple(row.values()) for row in table.to_pylist()]
    elif hasattr(table, "columns") and hasattr(table, "__getitem__"):
        names = sorted(table.columns, key=lambda name: name in _COUNT_COLUMNS)
        if len(names) != 2:
            return get_keys_and_values(table[names[0]]) if len(names) == 1 else None
        pairs = list(zip(table[names[0]], table[names[1]], strict=True))
    elif hasattr(table, "items"):
        pairs = list(table.items())
    else:
        return None
    # DataFrame.value_counts() has tuples as keys.
    keys = [key[0] if isinstance(key, tuple) and len(key) == 1 else key for key, _ in pairs]
    return keys, [value for _, value in pairs]


def _align_by_key(
    table: object, n_classes: int | None, classes: ClassesLike | None, name: str
) -> object:
    if isinstance(table, np.ndarray) or (pairs := get_keys_and_values(table)) is None:
        return table
    keys, values = pairs[0], np.asarray(pairs[1])
    if n_classes is None:
        n_classes = len(classes if isinstance(classes, Sized) else keys)
    try:
        indices = encode_labels(keys, n_classes, classes)
    except InputError as error:
        raise InputError(f"The keys of {name} must be classes. {error}", parameter=name) from None
    if (is_repeated := np.bincount(indices)[indices] > 1).any():
        repeated = [key for key, flag in zip(keys, is_repeated, strict=True) if flag]
        raise InputError(
            f"{name} has several entries for one class: {repeated[:5]}. Merge them.", parameter=name
        )
    aligned = np.zeros(n_classes, dtype=values.dtype)
    aligned[indices] = values
    return aligned
