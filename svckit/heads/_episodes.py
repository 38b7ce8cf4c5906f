"""Fit the combiner on training rows that were left out of the similarities."""

import numpy as np

from svckit._utils.threads import map_blocks
from svckit.heads._combiner import Combiner, fit_combiner
from svckit.heads._similarity import BASE_SIMILARITY, TrainingSummary, fit_similarities

_MAX_QUERY_ROWS = 4000
_MIN_EPISODES, _MAX_EPISODES = 2, 6
# Each row keeps its most similar classes as candidates, and a sample of the others.
_TOP_CANDIDATES = _SAMPLED_CANDIDATES = 20
# With classes that have no row, an episode empties at least this fraction of the other classes.
_MIN_EMPTY_FRACTION = 0.05
BLOCK_VALUES = 1 << 19


def cross_fit_combiner(summary: TrainingSummary, seed: int, n_jobs: int | None) -> Combiner | None:
    """Return the fitted combiner, or None if no episode has rows on both sides.

    Each episode holds out rows of every class, and all classes have the same total weight. So the
    combiner learns likelihood ratios, and cannot infer the true class from its reduced row count.
    """
    generator = np.random.default_rng(seed)
    counts, labels = np.bincount(summary.labels, minlength=len(summary.counts)), summary.labels
    classes = np.flatnonzero(counts)
    episode_count = int(np.clip(_MAX_QUERY_ROWS // len(classes), _MIN_EPISODES, _MAX_EPISODES))
    query_limit = _MAX_QUERY_ROWS // episode_count
    held_counts = np.clip(counts // episode_count, 1, max(1, query_limit // len(classes)))[labels]
    empty_fraction = (len(classes) < len(counts)) * _MIN_EMPTY_FRACTION
    extra_empty_count = max(0, round(empty_fraction * len(classes)) - np.sum(counts == 1))

    samples, queried = [], []
    for episode in range(episode_count):
        is_held = (summary.ranks - episode * held_counts) % counts[labels] < held_counts
        queries = generator.permutation(np.flatnonzero(is_held))[: max(query_limit, 1000)]
        # A class can be emptied only if all its rows are exemplars.
        emptied = generator.permutation(classes[(counts == summary.counts)[classes]])
        is_held |= np.isin(labels, emptied[:extra_empty_count])
        if len(classes) > 1 and not is_held.all():
            samples += _sample_pairs(summary, is_held, queries, classes, n_jobs)
            queried.append(queries)
    if not samples:
        return None
    features, offsets = (np.concatenate(parts, axis=-1) for parts in zip(*samples, strict=True))
    rows = np.concatenate(queried)
    weights = 1 / held_counts[rows]
    # Kish's effective sample size, since the rows of small classes recur in several episodes.
    effective_row_count = weights.sum() ** 2 / np.square(np.bincount(rows, weights)).sum()
    return fit_combiner(features, offsets, weights, effective_row_count, generator)


def _sample_pairs(
    summary: TrainingSummary,
    is_held: np.ndarray,
    queries: np.ndarray,
    classes: np.ndarray,
    n_jobs: int | None,
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the (F, m, n) features and (m, n) offsets of m candidate classes, block by block."""
    similarities = fit_similarities(summary.drop_exemplars(is_held))
    top_count = min(_TOP_CANDIDATES, len(classes))
    sampled_count = min(_SAMPLED_CANDIDATES, len(classes) - top_count)
    stride = (len(classes) - top_count) / max(1, sampled_count)
    offsets = np.log([1.0] * top_count + [stride] * sampled_count, dtype=np.float32)[:, None]

    def sample_block(block: slice) -> tuple[np.ndarray, np.ndarray]:
        rows = queries[block]
        features = similarities.compute_features(summary.exemplars[rows])
        row_indices = np.arange(len(rows))
        distances = -features[BASE_SIMILARITY]
        distances[row_indices, summary.labels[rows]] = -np.inf
        order = classes[np.argsort(distances[:, classes], axis=1)]
        # Systematic sampling, at a different phase for each row.
        phases = rows * 0.6180339887 % 1
        ranks = top_count + ((np.arange(sampled_count)[:, None] + phases) * stride).astype(int)
        candidates = np.vstack([order[:, :top_count].T, order[row_indices, ranks]])
        return features[:, row_indices, candidates], offsets.repeat(len(rows), axis=1)

    width = max(len(summary.counts), len(summary.labels) // 16)
    return map_blocks(sample_block, len(queries), width, n_jobs, BLOCK_VALUES)
