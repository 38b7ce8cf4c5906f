"""Order rows by their content, and tell duplicated rows from outputs that repeat naturally."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from svckit._blocks.dataset import RowDataset
from svckit._blocks.rows import Rows
from svckit._utils.arrays import (
    compute_row_min,
    get_namespace,
    select_smallest_columns,
    to_same_device,
)
from svckit._utils.typing import Array

# Discrete outputs count as duplicated only with this many repeated misclassified rows, which must
# also be this fraction of the misclassified rows.
_MIN_REPEATED_ERRORS = 5
_MIN_REPEATED_ERROR_FRACTION = 0.2
_MASKED_GAP = 2.0**100
_LOW_BITS = 1 << 20
_LABEL_MULTIPLIER = np.uint32(0x9E3779B1)
# Outputs that are never wrong count as discrete if they typically repeat this often.
_MIN_DISCRETE_REPEATS = 25
# Rounding noise between copies: in float32 steps of the range and of the score, which a randomized
# score amplifies, and as a fraction of the range.
_RANGE_NOISE_SCALES = (16, 128)
_SCORE_NOISE_SCALES = (128, 8192)
_NOISE_TOLERANCE = 2e-5
_MIN_NEAR_TIE_COUNT = 5


@dataclass(frozen=True)
class RowIdentity:
    """The observation that each row belongs to. No field depends on the order of the rows.

    Attributes
    ----------
    ids : ndarray of shape (n,)
        Observation indices, in the order of the rows' content. Duplicates share one.
    order : ndarray of shape (n,)
        The row indices in that order.
    is_distinct : ndarray of shape (n,)
        True for one row of each observation, or one per value of `groups=` within it.
    is_ambiguous : ndarray of shape (n,)
        True for the other rows that may also be independent draws of an identical input.
    salt : int
        A digest of the data. Without it, a fixed seed would select the same ranks of every data
        set, which biases the coverage.
    """

    ids: np.ndarray
    order: np.ndarray
    is_distinct: np.ndarray
    is_ambiguous: np.ndarray
    salt: int

    @property
    def observation_count(self) -> int:
        return int(self.ids.max(initial=-1)) + 1

    def make_generator(self, seed: int) -> np.random.Generator:
        return np.random.default_rng([seed, self.salt])


def identify_rows(dataset: RowDataset) -> RowIdentity:
    """Identify rows of model outputs, in one pass plus a second over rows with tied ranges.

    The sort key is the range of a row's logits. It is cheap, and does not change with the column
    order, the dtype, or the choice between logits and probabilities. If the outputs carry
    `row_keys`, those identify the rows instead.
    """
    if (row_keys := _get_row_keys(dataset)) is not None:
        dataset.check()
        return identify_hashes(row_keys, dataset.labels)
    ranges = _compute_ranges(dataset)
    order = select_smallest_columns(ranges[None], len(ranges))[0]  # a faster argsort
    sorted_ranges = ranges.take(order)
    hashes = np.zeros(len(dataset), dtype=np.int64)
    if has_near_ties := _has_near_ties(sorted_ranges.view(np.uint32), _RANGE_NOISE_SCALES):
        ranges, hashes = _merge_near_copies(dataset, ranges)
        order, sorted_ranges = np.argsort(ranges), np.sort(ranges)
    is_new_output = _mark_changes(sorted_ranges)
    if not is_new_output.all():
        is_tied = _mark_ties(sorted_ranges)
        tied = np.sort(order[is_tied])
        if not has_near_ties:
            hashes[tied] = dataset.take(tied).compute_column(_hash_rows)
        columns = dataset.weights, dataset.groups, dataset.labels, hashes, ranges
        order[is_tied] = tied[np.lexsort([c[tied] for c in columns if c is not None])]
        is_new_output[is_tied] |= _mark_changes(hashes[order[is_tied]])
    return _assign_ids(order, is_new_output, dataset.labels, ranges, dataset)


def identify_hashes(hashes: np.ndarray, labels: np.ndarray | None = None) -> RowIdentity:
    """Identify rows of raw features, given a 64-bit hash of each and optional labels."""
    order = np.argsort(hashes) if labels is None else np.lexsort([labels, hashes])
    return _assign_ids(order, _mark_changes(hashes[order]), labels, hashes % 1021)


def has_duplicates(dataset: RowDataset, scores: np.ndarray) -> bool:
    """Return whether rows may be identical, reading only those with tied labels and `scores`."""
    assert dataset.labels is not None
    if (row_keys := _get_row_keys(dataset)) is not None:
        return bool(_mark_ties(np.sort(row_keys)).any())
    with np.errstate(over="ignore"):
        bits = scores.astype(np.float32, copy=False).view(np.uint32)
    keys = dataset.labels.astype(np.uint32)
    keys *= _LABEL_MULTIPLIER
    keys += bits
    sorted_keys = np.sort(keys)
    if _has_near_ties(sorted_keys, _SCORE_NOISE_SCALES):
        return True
    tied_keys = sorted_keys[1:][sorted_keys[1:] == sorted_keys[:-1]]
    if not len(tied_keys):
        return False
    # A lookup table on the low bits is a much faster filter than `np.isin`.
    table = np.zeros(1 << min(22, len(tied_keys).bit_length() + 11), dtype=bool)
    table[tied_keys & (len(table) - 1)] = True
    tied = np.flatnonzero(table.take(keys & (len(table) - 1)))
    return bool(
        _mark_ties(np.sort(dataset.take(tied).compute_column(_hash_rows) ^ keys[tied])).any()
    )


def _has_near_ties(sorted_bits: np.ndarray, scales: tuple[int, ...]) -> bool:
    """Detect copies that differ by rounding noise, as after inference in different batches.

    Chance spacings become more frequent with their size up to their mode. Copies instead give many
    below some scale, few in the next two octaves, and more again beyond.
    """
    spacings = sorted_bits[1:] - sorted_bits[:-1]
    tie_count = len(spacings) - np.count_nonzero(spacings)
    for scale in scales:
        near_count = np.count_nonzero(spacings <= scale) - tie_count
        if near_count >= _MIN_NEAR_TIE_COUNT:
            far_count = np.count_nonzero(spacings > 4 * scale)
            middle_count = len(spacings) - tie_count - near_count - far_count
            if near_count > 3 * middle_count and far_count > middle_count:
                return True
    return False


def _merge_near_copies(dataset: RowDataset, ranges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return ranges and hashes that are equal for the rows that agree up to rounding noise."""
    column_count = dataset.outputs.n_columns
    directions = _make_multipliers(3 * column_count).reshape(-1, 3) / 2.0**63 / column_count**0.5

    def project_gaps(rows: Rows) -> Array:
        gaps = rows.xp.where(rows.gaps < _MASKED_GAP, rows.gaps, -1.0)
        return gaps @ to_same_device(directions, gaps, gaps.dtype)

    # Refine the clusters by one coordinate at a time, cutting wherever neighbors are apart.
    clusters = np.zeros(len(ranges), dtype=np.int64)
    for values in (ranges, *dataset.collect(project_gaps).T):
        order = np.lexsort([values, clusters])
        is_start = _mark_changes(clusters[order])
        is_start[1:] |= np.diff(values[order]) > _NOISE_TOLERANCE * ranges[order[1:]]
        clusters[order] = is_start.cumsum() - 1
    hashes = dataset.compute_column(_hash_rows)
    order = np.lexsort([hashes, ranges, clusters])
    representatives = order[_mark_changes(clusters[order])][clusters]
    return ranges[representatives], hashes[representatives]


def _get_row_keys(dataset: RowDataset) -> np.ndarray | None:
    keys, index = dataset.outputs.row_keys, dataset.outputs.index
    return keys if keys is None or index is None else keys[index]


def _compute_ranges(dataset: RowDataset) -> np.ndarray:
    """Return the range of each row's unmasked logits, in float32."""
    ranges = dataset.compute_column(lambda rows: rows.top - compute_row_min(rows.logits))
    if len(masked := np.flatnonzero(ranges >= _MASKED_GAP)):
        ranges[masked] = dataset.take(masked).compute_column(
            lambda rows: rows.xp.max(
                rows.xp.where(rows.gaps < _MASKED_GAP, rows.gaps, 0.0), axis=1, keepdims=True
            )
        )
    return ranges.astype(np.float32)


def _assign_ids(
    order: np.ndarray,
    is_new_output: np.ndarray,
    labels: np.ndarray | None,
    digests: np.ndarray,
    dataset: RowDataset | None = None,
) -> RowIdentity:
    """Number the observations. `is_new_output` and the local masks follow `order`."""
    is_first = is_new_output
    if labels is not None and not is_first.all():
        is_first = is_new_output | _mark_changes(labels[order])
    is_run_start = is_first
    is_distinct, is_ambiguous = is_first, np.zeros(len(order), dtype=bool)
    if not is_first.all():
        # A run is the rows that share an output and a label.
        starts = np.flatnonzero(is_first)
        counts = np.diff(starts, append=len(order))
        is_natural = _mark_ties(is_new_output.cumsum()[starts])  # one output with several labels
        copy_count = int(np.gcd.reduce(counts))
        if dataset is not None and _is_discrete(dataset, order[starts], counts, is_natural):
            is_error = _mark_errors(dataset, order[starts])
            if is_error.sum() < _MIN_REPEATED_ERRORS:
                copy_count = 1
            repeats = counts[is_error & ~is_natural] > copy_count
            limit = max(_MIN_REPEATED_ERRORS, _MIN_REPEATED_ERROR_FRACTION * len(repeats))
            is_natural |= repeats.sum() < limit
        is_original = (np.arange(len(order)) - np.repeat(starts, counts)) % copy_count == 0
        is_distinct = is_first = is_first | (is_original & np.repeat(is_natural, counts))
        if dataset is not None and dataset.groups is not None:
            is_distinct = is_first | _mark_changes(dataset.groups[order])
        is_ambiguous = is_original & ~is_distinct
    ids = is_first.cumsum() - 1
    # The last bits of the sum are dropped, so that rounding noise in the logits keeps the salt.
    total = np.float32(digests[order[is_first]].sum(dtype=np.float64))
    salt = (int(total.view(np.uint32)) >> 10) + int(ids[is_run_start].sum())
    if not is_distinct.all():  # otherwise both masks are constant
        is_distinct, is_ambiguous = _unsort(is_distinct, order), _unsort(is_ambiguous, order)
    return RowIdentity(_unsort(ids, order), order, is_distinct, is_ambiguous, salt)


def _unsort(sorted_values: np.ndarray, order: np.ndarray) -> np.ndarray:
    values = np.empty_like(sorted_values)
    values[order] = sorted_values
    return values


def _is_discrete(
    dataset: RowDataset, run_rows: np.ndarray, counts: np.ndarray, has_other_label: np.ndarray
) -> bool:
    """Return whether most repeated runs share their top probability with a different run.

    That happens for trees, forests and rounded outputs, and never for continuous outputs.
    """
    if np.median(counts) >= _MIN_DISCRETE_REPEATS and not _mark_errors(dataset, run_rows).any():
        return True
    is_repeated = counts > 1
    repeated = run_rows[is_repeated]
    by_row = np.argsort(repeated)
    surprisals = dataset.take(repeated[by_row]).compute_column(lambda rows: rows.top_surprisal)
    # The last bits of equal probabilities differ after the softmax.
    values = surprisals.view(np.int32) >> 2
    by_value = np.argsort(values)
    is_shared = _mark_ties(values[by_value]) | has_other_label[is_repeated][by_row][by_value]
    return bool(is_shared.mean() >= 0.5)


def _mark_errors(dataset: RowDataset, indices: np.ndarray) -> np.ndarray:
    """Return whether each of these rows is misclassified."""
    if dataset.labels is None:
        return np.zeros(len(indices), dtype=bool)
    predicted = dataset.compute_column(lambda rows: rows.xp.argmax(rows.logits, axis=1)[:, None])
    return (predicted != dataset.labels)[indices]


def _hash_rows(rows: Rows) -> Array:
    """Return a 64-bit hash of each row, computed on its device.

    The high bits depend only on the float32 gaps, so that they sort alike for every dtype.
    """
    hashes = _hash_float32(rows.gaps) & -_LOW_BITS
    if rows.logits.itemsize == 8:
        # Rows of two classes collide in float32. This adds digits, but not the noisy last ones.
        logits = rows.logits[:, :2].clip(-1e6, 1e6)
        residuals = (logits - rows.xp.astype(logits, rows.xp.float32)) * 2.0**36
        hashes += rows.xp.astype(residuals.sum(axis=1, keepdims=True), rows.xp.int64) % _LOW_BITS
    return hashes


def _hash_float32(values: Any) -> Any:
    bits = values.view(get_namespace(values).int32)
    multipliers = to_same_device(_make_multipliers(bits.shape[1]), bits)
    if isinstance(bits, np.ndarray):
        return np.einsum("ij,j->i", bits, multipliers)[:, None]
    return (bits * multipliers).sum(axis=1, keepdims=True)


@lru_cache(maxsize=4)
def _make_multipliers(column_count: int) -> np.ndarray:
    return np.random.PCG64(0).random_raw(column_count).view(np.int64) | 1


def _mark_changes(values: np.ndarray) -> np.ndarray:
    """Mark the first value, and each that differs from the previous one."""
    is_change = np.ones(len(values), dtype=bool)
    is_change[1:] = values[1:] != values[:-1]
    return is_change


def _mark_ties(sorted_values: np.ndarray) -> np.ndarray:
    """Mark the values that equal a neighbor."""
    is_tied = ~_mark_changes(sorted_values)
    is_tied[:-1] |= is_tied[1:]
    return is_tied
