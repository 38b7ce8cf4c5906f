"""Reduce the tuning rows to a small weighted sample of (row, label) pairs."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from svckit._blocks.context import FitContext
from svckit._blocks.dataset import RowDataset
from svckit._blocks.rows import Rows
from svckit._fitting.auto.features import MAX_GAP, Feature, FeatureMap
from svckit._utils.arrays import gather_columns, select_smallest_columns, to_numpy

_STRATUM_COUNT = 20
_OTHER_PAIR_COUNT = 20_000
# Rows are sorted to draw their other pairs; this bounds the sorted values on wide inputs.
_MAX_SORTED_VALUES = 1 << 24
# Each row is weighted by its class's row count to minus this power. Full balancing, at 1, would
# let the classes with one row dominate the noise.
_BALANCING_EXPONENT = 0.35


@dataclass
class PairSample:
    """The features, labels and weights of the true pairs and of the other pairs.

    The true weights sum to 1 and measure the coverage. The other weights measure the mean size.
    """

    true_features: np.ndarray
    true_labels: np.ndarray
    true_weights: np.ndarray
    other_features: np.ndarray
    other_weights: np.ndarray


def sample_pairs(feature_map: FeatureMap, context: FitContext, dataset: RowDataset) -> PairSample:
    """Take each row's true label, and from the first rows one label per stratum of ranks."""
    labels, embedding = dataset.labels, feature_map.embedding
    assert labels is not None
    # The strata of the starting score's ranking grow geometrically.
    edges = np.geomspace(1, context.n_classes + 1, _STRATUM_COUNT + 1).round().astype(int)
    edges = np.unique(edges) - 1
    widths = np.diff(edges)
    row_limit = min(
        _OTHER_PAIR_COUNT // len(widths), max(100, _MAX_SORTED_VALUES // context.n_classes)
    )
    sorted_count = min(len(dataset), row_limit)
    generator = np.random.default_rng(context.seed)
    ranks = edges[:-1] + generator.integers(widths, size=(sorted_count, len(widths)))
    offsets = np.zeros(context.n_classes)
    if context.importances is not None:
        floor = feature_map.prior_floor * feature_map.is_sparse
        offsets = feature_map.exponent * np.log(feature_map.prior + floor) - feature_map.log_gains
    offsets = (offsets - offsets.min()).astype(np.float32)

    def compute_block(rows: Rows, block: slice | None) -> list[np.ndarray]:
        labels = to_numpy(rows.labels)
        rows = rows if rows.xp is np else Rows(to_numpy(rows.logits))
        rows, columns = rows.at_temperature(feature_map.temperature), labels
        if block is not None:
            ranking = select_smallest_columns(rows.gaps + offsets, context.n_classes)
            columns = np.hstack([labels, gather_columns(ranking, ranks[block])])
        features = feature_map.compute_features(rows, columns)
        points: Any = np.zeros((rows.n_rows, 0))
        if embedding is not None:
            points, features[..., Feature.NORM] = embedding.projection.embed(rows)
        return [features, columns, points]

    indices = np.arange(len(dataset))
    blocks = dataset.take(indices[:sorted_count]).map(compute_block)
    parts = [[np.concatenate(arrays) for arrays in zip(*blocks, strict=True)]]
    if sorted_count < len(dataset):
        blocks = dataset.take(indices[sorted_count:]).map(lambda rows, _: compute_block(rows, None))
        parts.append([np.concatenate(arrays) for arrays in zip(*blocks, strict=True)])
    if embedding is not None:
        embedding.fit_means(np.concatenate([points for _, _, points in parts]), labels)
        for features, columns, points in parts:
            products = embedding.compute_similarities(points, columns[:, 0], columns)
            # The top label receives the most favorable value of the prototype term.
            features[..., Feature.PROTOTYPE] = np.where(features[..., 0] <= 0, 0.5, products)

    other_features, other_labels = parts[0][0][:, 1:], parts[0][1][:, 1:]
    true_weights, other_weights = _compute_pair_weights(context, labels, other_labels)
    other_weights *= widths / sorted_count
    is_counted = (other_weights > 0) & (other_features[..., Feature.GAP] < MAX_GAP)
    return PairSample(
        np.concatenate([features[:, 0] for features, _, _ in parts]),
        labels,
        true_weights / true_weights.sum(),
        other_features[is_counted],
        other_weights[is_counted].astype(np.float32),
    )


def _compute_pair_weights(
    context: FitContext, labels: np.ndarray, other_labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    if context.importances is None or context.label_counts is None:
        return context.compute_row_weights(labels), np.ones(other_labels.shape)
    if context.label_counts.sum() == len(labels):  # the split ignored the labels
        return context.compute_row_weights(labels), np.ones(other_labels.shape)
    # A class's size must count as much as its coverage does. Otherwise the fit would trade rare
    # classes for frequent ones, and exclude those that have no tuning row.
    counts = np.bincount(labels, minlength=context.n_classes)
    class_weights = counts ** (1 - _BALANCING_EXPONENT)
    true_weights = context.importances[labels] * class_weights[labels] / counts[labels] + 1e-300
    return true_weights, class_weights[other_labels] / class_weights.mean()
