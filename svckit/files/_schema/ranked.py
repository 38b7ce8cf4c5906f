"""Exports whose columns are ranks instead of classes, such as the output of ``topk``."""

import re
from collections import defaultdict

import numpy as np

from svckit.files._errors import ReadError, format_names
from svckit.files._options import ReadOptions
from svckit.files._schema import names

_EXPORT_HINT = "Export the score of every class (top_k=None in a Hugging Face pipeline)."
_MIN_INVERSION_COUNT = 30


def are_sorted_by_rank(scores: np.ndarray) -> bool:
    """Return whether each row is sorted although the ranges of the columns overlap."""
    if scores.ndim != 2 or scores.shape[1] < 3:
        return False
    sample = np.asarray(scores[:: len(scores) // 200 + 1, :50])
    for ordered in (sample, sample[:, ::-1]):
        if (ordered[:, :-1] >= ordered[:, 1:]).all():
            # Values of different rows show how often unsorted columns would be inverted.
            inversions = ordered[1:, :-1] < ordered[:-1, 1:]
            return int(inversions.sum()) >= _MIN_INVERSION_COUNT
    return False


def check_not_ranked(scores: np.ndarray) -> None:
    if are_sorted_by_rank(scores):
        raise make_rank_error()


def make_rank_error() -> ReadError:
    return ReadError(
        "its columns are ranks (a sorted top-k export) instead of classes. Export one column per "
        "class, or add the class of each rank."
    )


def group_numbered_names(header: list[str]) -> list[list[int]]:
    """Return the indices of each series of names such as 'top1_prob', 'top2_prob', in order."""
    series = defaultdict(list)
    for index, name in enumerate(header):
        series[re.sub(r"\d+", "#", name)].append(index)
    return [
        [indices[position] for position in np.argsort(numbers)]
        for indices in series.values()
        if len(indices) > 1
        and (numbers := names.parse_numbering([header[index] for index in indices])) is not None
    ]


def find_ranked_classes(keys: np.ndarray, options: ReadOptions) -> np.ndarray:
    """Return the classes of an (n, k) array that holds the class of each score."""
    class_names = sorted(map(str, _convert_keys(keys[0])))
    expected = options.expected_names
    matches = names.match_names(class_names, expected)
    if (matches >= 0).all():
        if len(class_names) < len(expected):
            raise _make_truncation_error(keys)
        return np.array(class_names)[np.argsort(matches)]
    numbers = names.parse_numbering(class_names)
    return np.array(class_names)[slice(None) if numbers is None else np.argsort(numbers)]


def scatter_ranked_scores(scores: np.ndarray, keys: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Move each score to the column of its class. Every row must list every class once."""
    if keys.shape != scores.shape:
        raise ReadError(f"it has {keys.shape[1]} ranked classes for {scores.shape[1]} scores.")
    keys = _convert_keys(keys)
    classes = classes.astype(str if keys.dtype.kind == "U" else np.int64)
    order = np.argsort(keys, axis=1)
    is_complete = 1 < keys.shape[1] == len(np.unique(classes))
    if not is_complete or (np.take_along_axis(keys, order, axis=1) != np.sort(classes)).any():
        raise _make_truncation_error(keys)
    return np.take_along_axis(scores, order[:, np.argsort(np.argsort(classes))], axis=1)


def _convert_keys(keys: np.ndarray) -> np.ndarray:
    return keys if keys.dtype.kind == "U" else keys.astype(np.int64)


def _make_truncation_error(keys: np.ndarray) -> ReadError:
    return ReadError(
        f"each row has only its top {keys.shape[1]} classes (the first has "
        f"{format_names(_convert_keys(keys[0]), 5)}), so the other scores are unknown. "
        + _EXPORT_HINT
    )


def make_top_one_error(name: str) -> ReadError:
    return ReadError(
        f"column {name!r} is the confidence of the top label, not the probability of one class. "
        + _EXPORT_HINT
    )
