"""Read embeddings block by block, and reduce them to a summary of bounded size."""

from dataclasses import dataclass

import numpy as np

from svckit._utils.sampling import rank_by_key
from svckit._utils.threads import map_blocks, split_row_blocks
from svckit.heads._moments import sum_by_class
from svckit.heads._names import select_names
from svckit.heads._similarity import TrainingSummary, normalize_rows
from svckit.validation import InputError

_MAX_EXEMPLARS = 8192
_MIN_EXEMPLARS_PER_CLASS = 3
_SUM_BLOCK_VALUES = 1 << 23
# A column's within-class deviation is limited to this multiple of the median one.
_MAX_DEVIATION_RATIO = 1.5
# The total variance counts as this many rows in the estimate of the within-class variance.
_PRIOR_ROWS = 10


@dataclass(frozen=True)
class Normalizer:
    """Centres rows and projects them onto the unit sphere."""

    center: np.ndarray
    #: (d,) divisors. A coordinate of 1 is appended, which preserves the norm of short vectors.
    height: np.ndarray

    def normalize(self, rows: np.ndarray) -> np.ndarray:
        extended = np.ones((len(rows), len(self.center) + 1), dtype=rows.dtype)
        extended[:, :-1] = (rows - self.center) / self.height
        return normalize_rows(extended)


def summarize_rows(
    X: np.ndarray,
    labels: np.ndarray,
    n_classes: int,
    class_embeddings: np.ndarray | None,
    seed: int,
    n_jobs: int | None,
) -> tuple[Normalizer, TrainingSummary]:
    """Summarize the distinct rows of `X` in two passes. The result ignores the row order."""
    row_count, width = X.shape
    multipliers = np.asarray(np.random.PCG64(seed).random_raw(width)).view(np.int64) | 1
    keys = np.concatenate(
        map_blocks(
            lambda block: read_block(X, block).view(np.int32) @ multipliers,
            row_count,
            width,
            n_jobs,
        )
    )
    # A copy of a held-out row would make the nearest exemplar look more reliable than it is.
    distinct = np.unique(keys + labels, return_index=True)[1]
    counts = np.bincount(labels[distinct], minlength=n_classes)
    ranks = rank_by_key(labels[distinct], keys[distinct])
    limit = np.searchsorted(np.bincount(ranks).cumsum(), _MAX_EXEMPLARS, side="right")
    is_exemplar = ranks < max(limit, _MIN_EXEMPLARS_PER_CLASS)
    indices = distinct[is_exemplar]

    exemplars = np.asarray(X[indices], dtype=np.float32)
    row_weights = np.bincount(labels[indices])[labels[indices]] ** -0.5
    center = np.average(exemplars, axis=0, weights=row_weights).astype(np.float32)
    scales = _fit_column_scales(exemplars, labels[indices], n_classes)
    height = 2 * np.sqrt(np.mean(exemplars.var(axis=0, dtype=np.float64) / scales**2)) or 1.0
    normalizer = Normalizer(center, (height * scales).astype(np.float32))

    sums, distinct = np.zeros((n_classes, X.shape[1] + 1)), np.sort(distinct)
    for block in split_row_blocks(len(distinct), X.shape[1], _SUM_BLOCK_VALUES):
        rows = normalizer.normalize(X[distinct[block]].astype(np.float32)).astype(np.float64)
        sums += sum_by_class(rows, labels[distinct[block]], n_classes)
    names = select_names(None if class_embeddings is None else class_embeddings / scales, sums)
    exemplars = normalizer.normalize(exemplars)
    summary = TrainingSummary(exemplars, labels[indices], ranks[is_exemplar], sums, counts, names)
    return normalizer, summary


def read_block(
    X: np.ndarray, block: slice, name: str = "X", dtype: type = np.float32
) -> np.ndarray:
    """Return the rows `block`, which must be finite."""
    with np.errstate(over="ignore"):
        rows = np.ascontiguousarray(X[block], dtype=dtype)
    if not (is_finite := np.isfinite(rows).all(axis=1)).all():
        raise InputError(
            f"Row {{row}} of {name} contains NaN or infinity. Drop the row, or encode it again.",
            row_index=(block.start or 0) + int(is_finite.argmin()),
            parameter=name,
        )
    return rows


def _fit_column_scales(rows: np.ndarray, labels: np.ndarray, n_classes: int) -> np.ndarray:
    """Return (d,) divisors that keep any column's noise from dominating the row norms.

    Small columns are not enlarged, since they are often inactive units or rounding noise.
    """
    counts = np.bincount(labels, minlength=n_classes)
    means = sum_by_class(rows, labels, n_classes) / counts.clip(1)[:, None].astype(np.float32)
    residuals = rows - means[labels]
    squares = np.einsum("ij,ij->j", residuals, residuals, dtype=np.float64)
    deviations = np.sqrt(squares + _PRIOR_ROWS * rows.var(axis=0, dtype=np.float64))
    if not deviations.any():
        return np.ones(len(deviations), dtype=np.float32)
    median = np.quantile(deviations[deviations > 1e-6 * deviations.max()], 0.5, method="lower")
    return (deviations / (_MAX_DEVIATION_RATIO * median)).clip(1).astype(np.float32)
