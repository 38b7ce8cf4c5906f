"""Random splits that keep duplicated rows together and do not depend on the row order."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from svckit._blocks.dataset import RowDataset
from svckit._blocks.identity import RowIdentity, identify_rows
from svckit.validation._logits import LogitMatrix, make_logit_matrix


def identify_logits(
    logits: ArrayLike | LogitMatrix, labels: np.ndarray | None = None, n_jobs: int | None = None
) -> RowIdentity:
    """Identify the rows of any supported logits or probabilities; `labels` are column indices."""
    return identify_rows(RowDataset(make_logit_matrix(logits), labels=labels, n_jobs=n_jobs))


def split_rows(
    identity: RowIdentity,
    proportions: Sequence[float],
    seed: int,
    stratify: np.ndarray | None = None,
) -> np.ndarray:
    """Assign each row to one of several random parts.

    Parameters
    ----------
    identity : RowIdentity
        From `identify_logits`, `identify_rows` or `identify_hashes`.
    proportions : sequence of float
        The relative number of observations in each part; ``[1] * k`` gives k folds.
    seed : int
    stratify : ndarray of shape (n,), optional
        Labels, to divide each class in these proportions. That is valid for macro and class-wise
        coverage, but not for marginal coverage.

    Returns
    -------
    ndarray of shape (n,)
        The index of each row's part.
    """
    generator = identity.make_generator(seed)
    count = identity.observation_count
    ranks = generator.permutation(count)
    quantiles = (ranks + 0.5) / count
    if stratify is not None:
        classes = np.empty(count, dtype=np.int64)
        classes[identity.ids] = np.unique(stratify, return_inverse=True)[1]
        quantiles = draw_class_quantiles(classes, ranks, generator)
    bounds = np.cumsum(proportions)[:-1] / np.sum(proportions)
    return np.searchsorted(bounds, quantiles, side="right")[identity.ids]


def draw_class_quantiles(
    labels: np.ndarray, ranks: np.ndarray, generator: np.random.Generator
) -> np.ndarray:
    """Space each class's rows evenly over [0, 1) in the order of `ranks`, at a random offset."""
    order = np.argsort(labels * (ranks.max(initial=0) + 1) + ranks)
    counts = np.bincount(labels)
    starts = (counts.cumsum() - counts)[labels[order]]
    # The offset belongs to a row, not to a class index, so renumbering the classes keeps it.
    offsets = generator.random(len(labels))[order[starts]]
    quantiles = np.empty(len(labels))
    quantiles[order] = (np.arange(len(labels)) - starts + offsets) / counts[labels[order]]
    return quantiles
