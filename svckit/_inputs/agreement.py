"""Detect labels that contradict the columns, without rejecting a weak or untrained model."""

__lazy_modules__ = ["scipy.sparse", "scipy.special", "svckit.files._schema.ranked"]

import math
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array
from scipy.special import bdtrc, entr, log_softmax

from svckit._utils.arrays import to_numpy
from svckit.files._schema.ranked import are_sorted_by_rank
from svckit.validation import ColumnMismatchError
from svckit.validation._logits import LogitMatrix

_SCREENING_ROW_COUNTS = (64, 512)
_MAX_SAMPLE_VALUES = 1 << 22
# Copying a wider row takes longer than a Python call for it.
_MAX_COPIED_WIDTH = 4096
_MIN_ROW_COUNT = 30
_MAX_CANDIDATE_COUNT = 10_000
# Upper bound on -log p, in nats, so that a few confident errors do not dominate a mean.
_MAX_SURPRISAL = 5.0
_OVERRIDE_HINT = "If the columns are right and the model is this weak, pass check_columns=False."


def check_label_agreement(
    outputs: LogitMatrix, labels: np.ndarray, classes: np.ndarray, is_loader: bool = False
) -> None:
    """Raise if the labels match their own columns at about chance level, and others far better.

    A model that is clearly better than chance passes after an ``argmax`` over a few rows.
    """
    if len(labels) < _MIN_ROW_COUNT:
        return
    _check_label_column(outputs, labels)
    for row_count in _SCREENING_ROW_COUNTS:
        if _passes_screening(outputs, labels, row_count):
            problem = _find_skipped_classes(outputs, labels, min_class_count=2)
            break
    else:
        sample = _Sample.draw(outputs, labels)
        problem = (
            _find_ranks(sample)
            or _find_negation(sample)
            or _find_permutation(sample, classes)
            or _find_features(sample, labels, is_loader)
            # An untrained network may shift a few classes alike by chance.
            or _find_skipped_classes(outputs, labels, min_class_count=6)
        )
    if problem:
        raise ColumnMismatchError(f"{problem} {_OVERRIDE_HINT}", parameter="check_columns")


def is_last_column_confirmed(outputs: LogitMatrix, labels: np.ndarray, class_count: int) -> bool:
    """Return whether the labels show that the last column is not that of a later class."""
    last = outputs.n_columns - 1
    if not (labels == last).any():
        return False
    sample = _Sample.draw(outputs, labels, required=labels >= last)
    present, counts, means = sample.compute_class_means()
    index = np.searchsorted(present, last)
    if index == len(present) or present[index] != last:
        return False
    column = means[index : np.searchsorted(present, class_count), last]
    return bool(column.argmax() == 0 and column[0] * np.sqrt(counts[index]) > 3)


def _check_label_column(outputs: LogitMatrix, labels: np.ndarray) -> None:
    """Reject an array whose first or last column is a copy of the labels."""
    values = outputs.values
    if not isinstance(values, np.ndarray) or outputs.index is not None or values.shape[1] < 3:
        return
    for column in (0, values.shape[1] - 1):
        is_copy = values.item(0, column) == labels.item(0) and (values[:, column] == labels).all()
        if is_copy and labels.any():
            raise ColumnMismatchError(
                f"Column {column} of X equals the labels, so it is not a class. Drop it from X."
            )


def _find_top_columns(outputs: LogitMatrix, rows: np.ndarray) -> np.ndarray:
    """Return the ``argmax`` of these rows, without converting or checking them if possible."""
    values = outputs.values
    is_plain = outputs.class_columns is None and outputs.index is None and values.shape[1] > 1
    if not (is_plain and isinstance(values, np.ndarray)):
        return to_numpy(outputs.take(rows).read(slice(None))[0].argmax(1))
    if values.shape[1] > _MAX_COPIED_WIDTH:
        return np.array([values[row].argmax() for row in rows])
    return values[rows].argmax(1)


def _passes_screening(outputs: LogitMatrix, labels: np.ndarray, row_count: int) -> bool:
    row_count = min(row_count, _MAX_SAMPLE_VALUES // outputs.n_columns + 1)
    rows = np.arange(0, len(labels), -(-len(labels) // row_count))
    labels = labels[rows]
    hits = labels[_find_top_columns(outputs, rows) == labels].tolist()
    chance = len(labels) / outputs.n_columns
    if len(hits) < chance + 3.5 * math.sqrt(chance * (1 - 1 / outputs.n_columns)):
        return False
    # One frequent class in the right column is no evidence for the others.
    class_count = len(set(hits))
    if class_count >= 6 + 3 * chance:
        return True
    # In a large sample, every class has some hits by chance.
    return len(labels) <= _SCREENING_ROW_COUNTS[0] and 2 * class_count >= len(set(labels.tolist()))


@dataclass
class _Sample:
    """Sampled rows. `values` has standardized columns, without the bias to frequent classes."""

    gaps: np.ndarray
    values: np.ndarray
    labels: np.ndarray

    @classmethod
    def draw(
        cls, outputs: LogitMatrix, labels: np.ndarray, required: np.ndarray | None = None
    ) -> _Sample:
        limit = min(max(2000, 8 * outputs.n_columns), _MAX_SAMPLE_VALUES // outputs.n_columns + 1)
        indices = np.random.default_rng(0).permutation(len(labels))[:limit]
        if required is not None:
            indices = np.union1d(indices, np.flatnonzero(required)[:limit])
        indices = np.sort(indices)
        logits, row_max = map(to_numpy, outputs.take(indices).read(slice(None)))
        with np.errstate(over="ignore"):
            gaps = (row_max - logits).astype(np.float32)
        max_gap = gaps.max(where=gaps < 1e30, initial=1e-30)
        values = np.minimum(gaps, max_gap) / -max_gap
        values -= values.mean(axis=1, keepdims=True)
        values -= values.mean(axis=0)
        values /= values.std(axis=0) + 1e-6
        return cls(gaps, values, labels[indices])

    def compute_class_means(
        self, rows: slice = slice(None)
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the classes that have rows, their row counts, and their mean rows."""
        present, indices, counts = np.unique(
            self.labels[rows], return_inverse=True, return_counts=True
        )
        weights = (1 / counts[indices]).astype(np.float32), (indices, np.arange(len(indices)))
        return present, counts, csr_array(weights) @ self.values[rows]

    def find_best_columns(self, rows: slice = slice(None)) -> np.ndarray:
        """Return the column with the highest mean for each class; -1 if the class has no row."""
        present, _, means = self.compute_class_means(rows)
        best_columns = np.full(self.values.shape[1], -1)
        best_columns[present] = means.argmax(axis=1)
        return best_columns


def _find_skipped_classes(
    outputs: LogitMatrix, labels: np.ndarray, min_class_count: int
) -> str | None:
    """Recognise labels numbered without the absent classes, which shifts only the highest ones."""
    max_shift = outputs.n_columns - 1 - int(labels.max())
    if not max_shift:
        return None
    candidates = np.arange(0, len(labels), len(labels) // _MAX_CANDIDATE_COUNT + 1)
    candidates = candidates[np.argsort(-labels[candidates], stable=True)]
    # Keep at most 20 rows of each of the highest labels.
    is_kept = np.append(np.ones(20, bool), labels[candidates[20:]] != labels[candidates[:-20]])
    rows = np.sort(candidates[is_kept][: min(256, _MAX_SAMPLE_VALUES // outputs.n_columns + 1)])
    predicted = _find_top_columns(outputs, rows)
    order = np.argsort(-labels[rows], stable=True)
    labels, shifts = labels[rows][order], (predicted - labels[rows])[order]
    shift = np.bincount(shifts[(shifts > 0) & (shifts <= max_shift)], minlength=1).argmax()
    is_shifted, is_own = (shifts == shift) & (shift > 0), shifts == 0
    # The highest labels, down to where their own columns start to match.
    end = (is_shifted.astype(int) - is_own).cumsum().argmax() + 1
    shifted_labels = labels[:end][is_shifted[:end]]
    min_count = max(10, end / 5, 10 * np.count_nonzero(is_own[:end]))
    class_count = len(np.unique(shifted_labels))
    min_class_count = max(min_class_count, len(np.unique(labels[:end])) // 3)
    if len(shifted_labels) < min_count or class_count < min_class_count:
        return None
    # One class that the model confuses with a neighbor is no evidence of a shift.
    if np.bincount(shifted_labels).max() > 0.75 * len(shifted_labels):
        return None
    return (
        f"No label exceeds {labels[0]}, and the highest labels agree with the columns shifted by "
        f"{shift:+d} instead of their own. They seem to be numbered without the classes that have "
        "no row, as LabelEncoder and ImageFolder do. Encode them with the model's classes."
    )


def _find_ranks(sample: _Sample) -> str | None:
    if not are_sorted_by_rank(-sample.gaps):
        return None
    return (
        "Every row of X is sorted, so its columns are ranks, as from topk, instead of classes. "
        "Pass one column per class."
    )


def _find_negation(sample: _Sample) -> str | None:
    """Recognise losses and distances, which are lowest for the true class."""
    class_count = sample.values.shape[1]
    present, _, means = sample.compute_class_means()
    lowest_count = np.count_nonzero(means.argmin(axis=1) == present)
    if class_count == 2 or 2 * lowest_count <= len(present):  # for two classes, it is a swap
        return None
    negated = _Sample(-np.minimum(sample.gaps, 1e30), -sample.values, sample.labels)
    is_systematic = bdtrc(lowest_count - 1, len(present), 1 / class_count) < 1e-5
    if not (is_systematic or _has_better_likelihood(negated, sample.labels, sample)):
        return None
    return (
        "The true class tends to have the lowest value of its row, as with losses or distances, "
        "but logits are highest for it. Pass -X."
    )


def _find_permutation(sample: _Sample, classes: np.ndarray) -> str | None:
    class_count = len(classes)
    best_columns = sample.find_best_columns()
    present = np.flatnonzero(best_columns >= 0)
    moved = present[best_columns[present] != present]
    if len(moved) < max(2, len(present) / 2):
        return None
    shifts = np.bincount((best_columns[moved] - moved) % class_count)
    shift = int(shifts.argmax())
    text_order = np.argsort(classes.astype(str), stable=True)
    sorted_count = np.count_nonzero(text_order[best_columns[moved]] == moved)

    # An untrained network also maps each class to some column, but independently of the others.
    pattern_count = max(shifts[shift], sorted_count)
    distinct_count = len(np.unique(best_columns[present]))
    is_systematic = (
        bdtrc(pattern_count - 1, len(present), 1 / class_count) * class_count < 1e-4
        or _compute_occupancy_z(distinct_count, len(present), class_count) >= 4
    )
    # Each row is scored with the matching that was estimated on the other half of the rows.
    matched = np.empty_like(sample.labels)
    for half in (0, 1):
        estimate = sample.find_best_columns(slice(1 - half, None, 2))
        matched[half::2] = estimate[sample.labels[half::2]]
    if not (
        (is_systematic and _has_better_accuracy(sample, matched, moved))
        or (
            distinct_count >= 0.9 * len(present) and _has_better_likelihood(sample, matched, sample)
        )
    ):
        return None

    finding = "The labels agree with their own columns at chance level or less, and far better with"
    is_text_order = 2 * sorted_count > len(moved) > 3 and sorted_count >= shifts[shift]
    if 2 * shifts[shift] > len(present) and class_count > 2 and not is_text_order:
        if shift == class_count - 1 and sample.labels.min() >= 1:
            return (
                f"{finding} the preceding ones: they look 1-based. Subtract 1, or pass "
                f"classes=range(1, {class_count + 1})."
            )
        offset = shift - class_count if 2 * shift > class_count else shift
        return f"{finding} the columns shifted by {offset:+d}. Correct the labels or the columns."
    hint = "Put the columns in the order of the classes, or name them in their order with classes=."
    if is_text_order:
        hint = f"The columns seem to be sorted by name as text, where 10 precedes 2. {hint}"
    pairs = zip(classes[moved[:3]].tolist(), best_columns[moved[:3]], strict=True)
    examples = ", ".join(f"class {name!r} with column {column}" for name, column in pairs)
    return f"{finding} a permutation of the columns: {examples}. {hint}"


def _has_better_accuracy(sample: _Sample, matched: np.ndarray, moved: np.ndarray) -> bool:
    """Return whether the rows of the `moved` classes peak in the `matched` columns instead."""
    is_tested = np.isin(sample.labels, moved) & (matched >= 0)
    if not is_tested.any():
        return False
    predicted = sample.values.argmax(axis=1)
    frequencies = np.bincount(predicted, minlength=sample.values.shape[1]) / len(predicted)
    own_kappa, _ = _compute_kappa(sample.labels[is_tested], predicted[is_tested], frequencies)
    kappa, p_value = _compute_kappa(matched[is_tested], predicted[is_tested], frequencies)
    return p_value < 1e-6 and own_kappa < kappa / 3


def _has_better_likelihood(sample: _Sample, matched: np.ndarray, original: _Sample) -> bool:
    """Return whether the `matched` columns are a calibrated classifier, and `original` is not.

    With few classes, random weights often rank the columns consistently, but they do not also get
    the scale and the bias right.
    """
    rows = np.flatnonzero(matched >= 0)
    labels = sample.labels[rows]
    losses, own_losses = (
        np.minimum(-log_softmax(-source.gaps, axis=1)[rows, columns], _MAX_SURPRISAL)
        for source, columns in ((sample, matched[rows]), (original, labels))
    )
    counts = np.bincount(labels)
    # The model may have been trained for the mix of these rows, or for balanced classes.
    for weights in (np.ones(len(rows)), 1 / counts[labels]):
        weights = weights / weights.sum()
        entropy = entr(np.bincount(labels, weights)).sum()
        loss, own_loss = weights @ losses, weights @ own_losses
        upper_bound = loss + 2 * np.linalg.norm(weights * (losses - loss))
        if upper_bound < 0.7 * entropy and own_loss > entropy:
            return True
        # A rare class makes the bound wide, but a swap then also contradicts the class frequencies.
        if loss < 0.85 * entropy and own_loss > 8 * entropy:
            return True
    return False


def _compute_kappa(
    expected: np.ndarray, predicted: np.ndarray, frequencies: np.ndarray
) -> tuple[float, float]:
    """Return the chance-corrected agreement, and the p-value of at least that many matches."""
    hit_count, chance = np.count_nonzero(expected == predicted), frequencies[expected].mean()
    kappa = (hit_count / len(expected) - chance) / max(1 - chance, 1e-9)
    return kappa, bdtrc(hit_count - 1, len(expected), min(chance, 1.0))


def _compute_occupancy_z(distinct_count: int, draw_count: int, bin_count: int) -> float:
    """Return the z-score of the number of distinct bins among uniform, independent draws."""
    one_empty, two_empty = (1 - 1 / bin_count) ** draw_count, (1 - 2 / bin_count) ** draw_count
    empty_mean = bin_count * one_empty
    variance = bin_count * (bin_count - 1) * two_empty + empty_mean - empty_mean**2
    return (distinct_count - (bin_count - empty_mean)) / math.sqrt(max(variance, 0.25))


def _find_features(sample: _Sample, labels: np.ndarray, is_loader: bool) -> str | None:
    """Recognise a model's inputs: many more columns than classes, unrelated to the label index."""
    counts, width = np.bincount(labels), sample.values.shape[1]
    class_count = len(counts)
    is_wide = width > class_count if is_loader else width >= max(16, 2 * class_count)
    if not is_wide or class_count < 2 or counts[1:].min() < (1 if width >= 2 * class_count else 5):
        return None
    present, sample_counts, means = sample.compute_class_means()
    if (means.argmax(axis=1) == present).mean() >= 0.5:
        return None
    # Logits that carry no information are those of an untrained model.
    is_informative = (np.abs(means) * np.sqrt(sample_counts)[:, None]).max() > 6
    if not (is_informative or (is_loader and width >= 2 * class_count)):
        return None
    return (
        f"X has {width} columns, but the labels name only the first {class_count} and agree with "
        "them at about chance level. X looks like a model's inputs or features: pass its logits, "
        "one column per class, as in ((model(x), y) for x, y in loader)."
    )
