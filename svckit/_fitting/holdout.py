"""Divide the rows given to `fit` into tuning rows and calibration rows."""

from dataclasses import dataclass, replace

import numpy as np

from svckit._blocks.context import FitContext
from svckit._blocks.dataset import RowDataset
from svckit._blocks.identity import RowIdentity
from svckit._fitting.splitting import draw_class_quantiles
from svckit._utils.arrays import is_dask
from svckit.calibration import Calibration
from svckit.calibration._quantile import count_required_rows

# Under joint coverage, the tuning rows are this fraction of the pool whose labels the split reads.
_POOL_TUNING_FRACTION = 2 / 3


@dataclass(frozen=True)
class Holdout:
    """The role of each row.

    Attributes
    ----------
    tuning : ndarray
        The indices of the tuning rows, in a random order that depends only on their content.
    is_calibration : ndarray of shape (n,)
        The rows that calibrate, one per observation.
    is_repeat : ndarray of shape (n,)
        The rows that would also calibrate if identical rows were independent draws.
    is_exchangeable : ndarray of shape (n,) or None
        The rows whose labels the split did not read; None for all.
    label_counts : ndarray of shape (K,) or None
        The class counts that the split did read.
    """

    tuning: np.ndarray
    is_calibration: np.ndarray
    is_repeat: np.ndarray
    is_exchangeable: np.ndarray | None = None
    label_counts: np.ndarray | None = None


def keep_all_rows(identity: RowIdentity) -> Holdout:
    """Return the split without tuning rows."""
    return Holdout(np.arange(0), identity.is_distinct, identity.is_ambiguous)


def draw_holdout(
    identity: RowIdentity,
    labels: np.ndarray,
    calibration: Calibration,
    context: FitContext,
    fraction: float,
    max_count: int,
    min_count: int | None,
) -> Holdout:
    """Draw `fraction` of the rows, up to `max_count`, or the share that the calibration needs.

    With fewer than `min_count`, none is held out. None means that some part must have rows.

    Where the guarantee holds conditionally on the class counts, rare classes keep their rows. Such
    a split reads labels, so if marginal coverage is promised too, it is confined to a random pool
    and the marginal threshold uses only the rows outside that pool.
    """
    total = identity.observation_count
    count = min(int(fraction * total), max_count)
    count = max(1, count, int(calibration.held_out_share * total))
    # If most classes cannot have a row, those with one stand for the rest and must be tuned on too.
    is_by_class = context.importances is not None and context.n_classes < 2 * total
    pool_size = total if is_by_class else count
    if is_by_class and calibration.needs_exchangeable_rows:
        surplus_count = total - 2 * count_required_rows(context.alpha, calibration.split_delta(2))
        if min_count is not None and surplus_count < count:
            return keep_all_rows(identity)
        pool_size = max(count, min(int(count / _POOL_TUNING_FRACTION), surplus_count))
    if min_count is not None and count < min_count:
        return keep_all_rows(identity)

    generator = identity.make_generator(context.seed)
    shuffled = generator.permutation(total)
    pool, tuning = shuffled[:pool_size], shuffled[:count]
    representatives = identity.order
    if total < len(labels):
        representatives = np.empty(total, dtype=np.int64)
        distinct = identity.order[identity.is_distinct[identity.order]]
        representatives[identity.ids[distinct]] = distinct
    label_counts, rates = None, np.full(context.n_classes, count / pool_size)
    if context.importances is not None:
        pool_labels = labels[representatives[pool]]
        label_counts = np.bincount(pool_labels, minlength=context.n_classes)
        kept_counts = calibration.rows_to_keep(label_counts, context, fewest=min_count is None)
        if is_by_class and kept_counts is not None:
            quantiles = draw_class_quantiles(pool_labels, np.arange(pool_size), generator)
            kept_counts = np.ceil(kept_counts * (pool_size / total))
            is_tuning = _select_by_class(quantiles, pool_labels, rates, label_counts, kept_counts)
            if min_count is None and not is_tuning.any():
                is_tuning = _select_fallback(quantiles, pool_labels, rates, label_counts)
            tuning = pool[is_tuning][:0] if is_tuning.sum() < (min_count or 0) else pool[is_tuning]
            tuning_counts = np.bincount(
                labels[representatives[tuning]], minlength=context.n_classes
            )
            rates = tuning_counts / label_counts.clip(1)

    is_calibration = identity.is_distinct & ~_to_mask(tuning, total)[identity.ids]
    is_exchangeable = ~_to_mask(pool, total)[identity.ids]
    # As independent draws, the repeats are removed at the same rates as the other rows.
    is_repeat = identity.is_ambiguous.copy()
    repeats = identity.order[is_repeat[identity.order]]
    draws = generator.random(len(repeats)) * (total / pool_size)
    is_repeat[repeats], is_exchangeable[repeats] = draws >= rates[labels[repeats]], draws >= 1
    return Holdout(
        representatives[tuning],
        is_calibration,
        is_repeat,
        is_exchangeable if calibration.needs_exchangeable_rows else None,
        label_counts,
    )


def take_in_order(dataset: RowDataset, indices: np.ndarray) -> RowDataset:
    """Select rows in the order of `indices`, which need not be ascending."""
    subset = dataset.take(indices)
    outputs = subset.outputs
    if not len(indices) or not is_dask(outputs.values):
        return subset
    # Dask chunks are read by ascending index, so the array itself is reordered, lazily.
    outputs = replace(outputs, values=outputs.values[outputs.index], index=None)
    return replace(subset, outputs=outputs)


def _select_by_class(
    quantiles: np.ndarray,
    labels: np.ndarray,
    rates: np.ndarray,
    counts: np.ndarray,
    kept_counts: np.ndarray | int,
) -> np.ndarray:
    """Mark the same fraction of each class, but never its last `kept_counts` rows."""
    return quantiles < np.minimum(rates, 1 - kept_counts / counts.clip(1))[labels]


def _select_fallback(
    quantiles: np.ndarray, labels: np.ndarray, rates: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    """Mark at least one row although no class has a surplus, leaving each class one if possible."""
    is_selected = _select_by_class(quantiles, labels, rates, counts, int(counts.max() > 1))
    if not is_selected.any():
        is_selected[counts[labels].argmax()] = True
    return is_selected


def _to_mask(indices: np.ndarray, length: int) -> np.ndarray:
    mask = np.zeros(length, dtype=bool)
    mask[indices] = True
    return mask
