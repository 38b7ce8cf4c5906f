"""Class counts of the standard long-tail benchmarks, and subsampling to match them."""

import numpy as np
from numpy.typing import ArrayLike

from svckit.validation import rank_in_class
from svckit_train.data.datasets import DatasetLike, MapDataset, as_dataset, labels_of, take


def exponential_profile(n_classes: int, n_max: int, imbalance: float) -> np.ndarray:
    """Return counts that fall geometrically from `n_max` to ``n_max / imbalance``.

    Parameters
    ----------
    n_classes : int
    n_max : int
        The count of class 0, the largest.
    imbalance : float
        The largest count over the smallest; at least 1.

    Examples
    --------
    >>> int(exponential_profile(100, 500, 100).sum())  # CIFAR-100-LT
    10847
    """
    return _compute_decaying_counts(n_max, imbalance, np.linspace(0, 1, n_classes))


def step_profile(
    n_classes: int, n_max: int, imbalance: float, minority_fraction: float = 0.5
) -> np.ndarray:
    """Return `n_max` for the first classes and ``n_max / imbalance`` for the others.

    Parameters
    ----------
    n_classes, n_max, imbalance
        As in :func:`exponential_profile`.
    minority_fraction : float, default=0.5
        The fraction of the classes that get the lower count.
    """
    if not 0 <= minority_fraction < 1:
        raise ValueError(f"minority_fraction must be in [0, 1), not {minority_fraction}.")
    n_majority = n_classes - int(minority_fraction * n_classes + 1e-9)
    return _compute_decaying_counts(
        n_max, imbalance, (np.arange(n_classes) >= n_majority).astype(float)
    )


def pareto_profile(n_classes: int, n_max: int, imbalance: float) -> np.ndarray:
    """Return counts that fall as a power of the rank, from `n_max` to ``n_max / imbalance``.

    ImageNet-LT is defined by its split files, and this does not reproduce it.

    Parameters
    ----------
    n_classes, n_max, imbalance
        As in :func:`exponential_profile`.
    """
    return _compute_decaying_counts(
        n_max, imbalance, np.log1p(np.arange(n_classes)) / np.log(max(n_classes, 2))
    )


def _compute_decaying_counts(n_max: int, imbalance: float, exponents: np.ndarray) -> np.ndarray:
    if not imbalance >= 1:
        raise ValueError(
            "imbalance is the largest count over the smallest, so it is at least 1, not "
            f"{imbalance}. Where other code takes 0.01, pass 100."
        )
    if n_max < imbalance:
        raise ValueError(
            f"An imbalance of {imbalance:g} would leave classes empty, as the largest has "
            f"{n_max} rows. Use at most {n_max}."
        )
    # The epsilon prevents rounding error from lowering an integer count by one.
    return np.floor(n_max * float(imbalance) ** -exponents + 1e-9).astype(np.int64)


def heavy_tailed_profile(
    n_classes: int,
    n_rows: int,
    *,
    head_mass: float = 0.9,
    n_head: int = 3,
    n_min: int = 5,
    seed: int = 0,
) -> np.ndarray:
    """Return counts in which a few random classes have equal parts of most of the rows.

    Parameters
    ----------
    n_classes, n_rows : int
        The counts sum to `n_rows`.
    head_mass : float, default=0.9
        The head classes' fraction, lowered if the others would have fewer than `n_min` rows.
    n_head : int, default=3
        The number of head classes, drawn with `seed`.
    n_min : int, default=5
        The minimum count of any class.
    seed : int, default=0

    References
    ----------
    L. Muttenthaler, R. A. Vandermeulen, Q. Zhang, T. Unterthiner and K.-R. Müller. Set Learning
    for Accurate and Calibrated Models. ICLR 2024.
    """
    if not (0 < n_head < n_classes and 0 < head_mass < 1 and n_rows >= n_min * n_classes):
        raise ValueError(
            "The heavy-tailed profile needs 0 < n_head < n_classes, 0 < head_mass < 1 and "
            f"at least n_min = {n_min} rows per class."
        )
    n_tail = n_classes - n_head
    tail_rows = int(
        np.clip(round((1 - head_mass) * n_rows), n_min * n_tail, n_rows - n_min * n_head)
    )
    counts = np.concatenate(
        [_divide_evenly(n_rows - tail_rows, n_head), _divide_evenly(tail_rows, n_tail)]
    )
    return np.random.default_rng(seed).permutation(counts)


def _divide_evenly(total: int, part_count: int) -> np.ndarray:
    return total // part_count + (np.arange(part_count) < total % part_count)


def make_long_tailed(data: DatasetLike, counts: ArrayLike, *, seed: int = 0) -> MapDataset:
    """Return a random ``counts[k]`` rows of each class k, in their original order.

    Parameters
    ----------
    data : Dataset or (inputs, labels)
    counts : array-like of int
        Usually from a profile such as :func:`exponential_profile`.
    seed : int, default=0
    """
    data = as_dataset(data)
    labels, counts = labels_of(data), np.asarray(counts)
    available = np.bincount(labels, minlength=len(counts))
    if len(available) != len(counts):
        raise ValueError(f"The data has {len(available)} classes, but counts has {len(counts)}.")
    if (counts > available).any():
        label = int((counts > available).argmax())
        raise ValueError(
            f"Class {label} has {available[label]} rows, but counts requests {counts[label]}. "
            "Lower the largest count."
        )
    return take(data, np.flatnonzero(rank_in_class(labels, seed) < counts[labels]))
