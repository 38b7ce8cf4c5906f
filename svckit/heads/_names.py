"""Decide which class names are informative, by comparing them with the class means."""

import numpy as np

from svckit._utils.threads import split_row_blocks
from svckit.heads._similarity import normalize_rows

# Class names are used only if they match their own classes by this many standard errors.
_MIN_Z_SCORE = 3.0
# A name is rated by the mean z-score of its most similar names: a quarter, within these limits.
_MIN_NEIGHBORS, _MAX_NEIGHBORS = 8, 16
# It is dropped below this fraction of the rating of the best names, unless that is significant.
_MIN_RATING_FRACTION = 0.35


def select_names(class_embeddings: np.ndarray | None, sums: np.ndarray) -> np.ndarray:
    """Return (K, d) centered unit names, zero if uninformative, or (0, d) if all of them are."""
    if class_embeddings is not None:
        names = np.pad(class_embeddings, [(0, 0), (0, 1)])
        is_kept = _mark_informative(_center_rows(names), sums)
        has_rows = is_kept & sums.any(axis=1)
        # Centring on the names removes the offset between the names and the rows.
        names = normalize_rows(names - names[is_kept].mean(axis=0)) * is_kept[:, None]
        if has_rows.any() and _beats_random_pairing(names[has_rows], sums[has_rows]):
            return names
    return np.zeros((0, sums.shape[1]), dtype=np.float32)


def _center_rows(rows: np.ndarray) -> np.ndarray:
    return normalize_rows(rows - rows.mean(axis=0))


def _mark_informative(names: np.ndarray, sums: np.ndarray) -> np.ndarray:
    """Mark the names whose neighbors match their own classes. Codes are neighbors of codes.

    A class's own rows do not rate its name, so held-out rows stay held out, and a class without
    rows is rated too.
    """
    classes = np.flatnonzero(sums.any(axis=1))
    if (count := min(len(classes) // 4, _MAX_NEIGHBORS)) < _MIN_NEIGHBORS:
        return np.ones(len(names), dtype=bool)
    means, seen_names = _center_rows(normalize_rows(sums[classes])), names[classes]
    variances = np.vecdot(seen_names @ (means.T @ means), seen_names) / len(means)
    z_scores = np.vecdot(seen_names, means) / np.sqrt(variances).clip(1e-6)
    ratings = np.empty(len(names))
    for block in split_row_blocks(len(names), len(classes), 1 << 21):
        distances = -names[block] @ seen_names.T
        distances[np.arange(len(names))[block, None] == classes] = np.inf
        neighbors = np.argpartition(distances, count, axis=1)[:, :count]
        ratings[block] = z_scores[neighbors].mean(axis=1)
    limit = min(_MIN_RATING_FRACTION * np.quantile(ratings, 0.9), _MIN_Z_SCORE / count**0.5)
    return ratings >= min(limit, ratings.max())


def _beats_random_pairing(names: np.ndarray, sums: np.ndarray) -> bool:
    means = normalize_rows(sums)
    means, names = means - means.mean(axis=0), names - names.mean(axis=0)
    # The variance of the summed cosines under a random pairing of names and classes.
    variance = np.sum((means.T @ means) * (names.T @ names)) / max(1, len(means) - 1)
    # A few classes cannot reach the usual z-score: its maximum is about their count minus 1.
    z_score = min(_MIN_Z_SCORE, (len(means) - 1) / 2)
    return bool(np.sum(means * names) >= z_score * np.sqrt(variance))
