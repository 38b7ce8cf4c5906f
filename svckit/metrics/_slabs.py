"""Worst-slab coverage: a search for the region of feature space with the lowest coverage."""

import math

import numpy as np

from svckit._utils.threads import split_row_blocks
from svckit._utils.typing import ArrayLike
from svckit.metrics._arrays import check_matrix, compute_nan_mean, draw_row_keys
from svckit.metrics._inputs import LabelSource
from svckit.metrics._set_inputs import SetsLike, read_sets
from svckit.validation import ClassesLike, RandomStateLike, check_count, check_rate, resolve_seed


def worst_slab_coverage(
    features: ArrayLike,
    sets: SetsLike,
    y: LabelSource,
    *,
    min_share: float = 0.1,
    n_directions: int = 1000,
    search_share: float = 0.25,
    random_state: RandomStateLike = 0,
    classes: ClassesLike | None = None,
) -> float:
    """Compute the coverage in the least covered slab ``a <= v . x <= b``.

    The minimum itself is biased downward, so the slab is found on one part of the rows and
    evaluated on the other. Rows with identical features are in the same part.

    Parameters
    ----------
    features : array-like of shape (n, d)
        The coordinates of each row: inputs, embeddings or logits.
    sets : array-like of shape (n, K), or n lists of labels
        The prediction sets, in any form that `svckit.evaluate` accepts.
    y : array-like of shape (n,)
        The true labels, as column indices or class names.
    min_share : float, default=0.1
        The minimum fraction of the searched rows in a slab.
    n_directions : int, default=1000
        The number of random directions ``v``.
    search_share : float, default=0.25
        The fraction of rows to search on.
    random_state : int, Generator, RandomState or None, default=0
        Seeds the split and the directions.
    classes : array-like of shape (K,), optional
        The class name of each column.

    Returns
    -------
    float
        NaN if no evaluation row is in the slab.

    References
    ----------
    Cauchois, Gupta and Duchi. "Knowing What You Know: Valid and Validated Confidence Sets in
    Multiclass and Multilabel Prediction." JMLR 22(81), 2021. https://arxiv.org/abs/2004.10181
    """
    points, hits = check_matrix(features), read_sets(sets, y, classes).get_hits()
    if len(points) != len(hits):
        raise ValueError(f"There are {len(points)} rows of features but {len(hits)} sets.")
    n_directions = check_count("n_directions", n_directions)
    generator = np.random.default_rng(resolve_seed(random_state))
    keys = draw_row_keys(points, generator)
    order = np.lexsort((hits, keys))
    cut_key = keys[order[int(check_rate("search_share", search_share) * len(hits))]]
    search_rows, test_rows = np.split(order, [np.count_nonzero(keys < cut_key)])
    min_length = math.ceil(check_rate("min_share", min_share) * len(search_rows) - 1e-9)
    if min_length < 1:
        raise ValueError(
            f"features has too few distinct rows ({len(np.unique(keys))}) to split with "
            f"search_share={search_share}."
        )

    dtype = np.result_type(points.dtype, np.float32)
    directions = generator.standard_normal((n_directions, points.shape[1])).astype(dtype)
    search_points, search_hits = points[search_rows].astype(dtype, copy=False), hits[search_rows]
    lowest_mean, direction, end_rows = math.inf, directions[0], search_rows[:2]
    for block in split_row_blocks(n_directions, len(search_rows)):
        rankings = np.argsort(directions[block] @ search_points.T, axis=1)
        if window := find_lowest_window(search_hits[rankings], min_length, lowest_mean):
            lowest_mean, index, start, stop = window
            direction = directions[block][index]
            end_rows = search_rows[rankings[index, [start, stop - 1]]]
    blocks = split_row_blocks(*points.shape)
    projections = np.concatenate([points[block] @ direction for block in blocks])
    low, high = np.sort(projections[end_rows])
    is_inside = (projections[test_rows] >= low) & (projections[test_rows] <= high)
    return compute_nan_mean(hits[test_rows[is_inside]])


def find_lowest_window(
    hits: np.ndarray, min_length: int, upper_bound: float
) -> tuple[float, int, int, int] | None:
    """Find the window of at least `min_length` columns, in any row, with the lowest mean.

    Return (mean, row, start, stop), or None if no mean is below `upper_bound`. A mean is below m
    if the sum of ``hit - m`` is negative, which prefix sums decide in linear time. Each iteration
    lowers m to the mean of the best window so far (Dinkelbach's method).
    """
    totals = np.zeros((len(hits), hits.shape[1] + 1))
    np.cumsum(hits, axis=1, out=totals[:, 1:])
    best, mean = None, min(upper_bound, 2.0)
    while True:
        excess = totals - mean * np.arange(totals.shape[1])
        sums = excess[:, min_length:] - np.maximum.accumulate(excess[:, :-min_length], axis=1)
        row, last_start = divmod(int(sums.argmin()), sums.shape[1])
        start, stop = int(excess[row, : last_start + 1].argmax()), last_start + min_length
        window_mean = float(totals[row, stop] - totals[row, start]) / (stop - start)
        if window_mean >= mean:
            return best
        best, mean = (window_mean, row, start, stop), window_mean
