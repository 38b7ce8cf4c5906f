"""Random selection of rows."""

import numpy as np


def rank_in_class(labels: np.ndarray, seed: int | np.random.Generator = 0) -> np.ndarray:
    """Number the rows of each class from 0, in random order.

    ``rank_in_class(labels) < limit`` selects up to `limit` random rows per class.

    Parameters
    ----------
    labels : ndarray of shape (n,)
        The class of each row.
    seed : int or numpy.random.Generator, default=0
        Seeds the order.

    Returns
    -------
    ndarray of shape (n,)
        The rank of each row among the rows of its class.
    """
    return rank_by_key(labels, np.random.default_rng(seed).random(len(labels)))


def rank_by_key(labels: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Number the rows of each class from 0, in ascending order of `keys`."""
    order = np.lexsort((keys, labels))
    sorted_labels = labels[order]
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(labels)) - np.searchsorted(sorted_labels, sorted_labels)
    return ranks
