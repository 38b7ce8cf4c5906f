"""Select and identify the rows of any input that a scikit-learn classifier takes."""

__lazy_modules__ = ["pandas"]

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.sparse import issparse
from sklearn.utils import _safe_indexing

from svckit._utils.arrays import is_tensor, to_numpy
from svckit._utils.sampling import rank_by_key
from svckit.validation import InputError

# A column is categorical with at most this many values, or half as many as there are distinct rows.
_MAX_CATEGORIES = 20
# Categorical rows that recur this often on average are independent draws, however many columns.
_MIN_MEAN_REPEATS = 25


def select_rows(X: ArrayLike, indices: np.ndarray) -> ArrayLike:
    return _safe_indexing(X, indices)


def compute_row_keys(X: ArrayLike, labels: np.ndarray) -> np.ndarray:
    """Return 64-bit keys that are equal for copies of a row.

    Rows of a few categorical columns repeat by chance, so those get different keys.
    """
    table = _to_table(X)
    if not table.size:
        raise InputError(
            f"X has 0 feature(s) (shape={table.shape}) while a minimum of 1 is required."
        )
    try:
        keys = pd.util.hash_pandas_object(table, index=False).to_numpy()
    except TypeError:  # cells that are lists or dicts
        table = table.map(repr)
        keys = pd.util.hash_pandas_object(table, index=False).to_numpy()
    labelled_keys = keys + labels.astype(np.uint64)
    _, runs, counts = np.unique(labelled_keys, return_inverse=True, return_counts=True)
    copy_count = int(np.gcd.reduce(counts))
    if counts.max() == copy_count or not _repeats_by_chance(table, keys, len(keys) // copy_count):
        return keys
    occurrences = rank_by_key(runs, np.arange(len(runs))) // copy_count
    return pd.util.hash_array(pd.util.hash_array(labelled_keys) + occurrences.astype(np.uint64))


def _to_table(X: Any) -> pd.DataFrame:
    """Convert a table, an array, a tensor, a sparse matrix or a list of texts."""
    if issparse(X):
        X = X @ np.random.default_rng(0).random((X.shape[1], 1))
    elif is_tensor(X):
        X = to_numpy(X)
    elif hasattr(X, "to_pandas"):
        X = X.to_pandas()
    elif isinstance(X, list | tuple) and not np.ndim(X[0]):
        X = pd.Series(X)
    if isinstance(X, pd.DataFrame | pd.Series):
        return pd.DataFrame(X)
    values = np.asarray(X, dtype=object if isinstance(X, list | tuple) else None)
    return pd.DataFrame(values.reshape(len(values), -1), copy=False)


def _repeats_by_chance(table: pd.DataFrame, keys: np.ndarray, row_count: int) -> bool:
    """Return whether the columns allow so few different rows that `row_count` draws must repeat."""
    distinct_count, combination_count = len(np.unique(keys)), 1
    for _, column in table.items():
        value_count = column.nunique(dropna=False)
        if value_count > max(_MAX_CATEGORIES, distinct_count / 2):
            return False
        combination_count *= value_count
    return min(combination_count, _MIN_MEAN_REPEATS * distinct_count) <= row_count
