"""Closed-form similarities between a row and each class, the inputs of the combiner."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.linalg import cho_factor, cho_solve, cholesky, solve_triangular
from scipy.special import softmax

from svckit._utils.threads import split_row_blocks
from svckit.heads._moments import compute_class_moments, sum_by_class

#: The combiner relies on these feature indices.
BASE_SIMILARITY, INVERSE_COUNT, IS_EMPTY = range(3)

_SHRINKAGE, _MAX_SHRINKAGE = 0.3, 0.7
_PRIOR_ROWS = 200
_DENSITY_SHARPNESS = 20
_POSTERIOR_SHARPNESS = 8
_NEIGHBOR_SHARPNESS = 10
_LANDMARK_SHARPNESS = 5
_RIDGE = 0.3
_MAX_LANDMARKS = 768
# In a blended prototype, the class name has the weight of this many rows.
_NAME_WEIGHT = 2


@dataclass(frozen=True)
class TrainingSummary:
    """What the similarities need of the training rows, which are centered and of unit length."""

    #: (m, d) a bounded sample of rows, their (m,) labels, and their (m,) ranks within the class.
    exemplars: np.ndarray
    labels: np.ndarray
    ranks: np.ndarray
    #: (K, d) and (K,), over all the rows.
    sums: np.ndarray
    counts: np.ndarray
    #: (K, d) centered unit embeddings of the class names, zero where uninformative; or (0, d).
    names: np.ndarray

    def drop_exemplars(self, is_dropped: np.ndarray) -> Self:
        """Return the summary of the training rows without the marked exemplars."""
        n_classes, labels, is_kept = len(self.counts), self.labels[is_dropped], ~is_dropped
        counts = self.counts - np.bincount(labels, minlength=n_classes)
        sums = self.sums - sum_by_class(self.exemplars[is_dropped], labels, n_classes)
        kept = self.exemplars[is_kept], self.labels[is_kept], self.ranks[is_kept]
        return type(self)(*kept, sums * (counts > 0)[:, None], counts, self.names)


@dataclass(frozen=True)
class Similarities:
    """The fitted arrays behind `compute_features`. All but `raw_*` are in the whitened space."""

    whitening: np.ndarray
    #: (K, d) class means, blended with the names.
    prototypes: np.ndarray
    raw_prototypes: np.ndarray
    exemplars: np.ndarray
    exemplar_labels: np.ndarray
    landmarks: np.ndarray
    ridge_weights: np.ndarray
    #: (j, K, d) name, mean of the rows, and mean of the classes with similar names.
    name_prototypes: np.ndarray
    raw_names: np.ndarray
    #: (f, K) features that do not depend on the row, starting at `INVERSE_COUNT`.
    class_features: np.ndarray

    def compute_features(self, raw_rows: np.ndarray) -> np.ndarray:
        """Return the (F, n, K) features of each pair of a row and a class."""
        rows, n_classes = normalize_rows(raw_rows @ self.whitening), len(self.prototypes)
        is_empty = self.class_features[IS_EMPTY - INVERSE_COUNT] > 0
        cosines = rows @ self.prototypes.T

        kernel = _apply_kernel(self.exemplars @ rows.T, _DENSITY_SHARPNESS)
        exemplar_counts = np.bincount(self.exemplar_labels, minlength=n_classes)
        density = sum_by_class(kernel, self.exemplar_labels, n_classes).T
        density = np.log(density / exemplar_counts.clip(1).astype(np.float32) + 1e-30)
        density = (density / _DENSITY_SHARPNESS + 1) * ~is_empty

        ridge = _expand_rows(rows, self.landmarks) @ self.ridge_weights
        posterior = softmax(_POSTERIOR_SHARPNESS * (cosines + density - is_empty), axis=1)
        raw_cosines, propagated = (
            raw_rows @ self.raw_prototypes.T,
            _propagate(ridge, self.raw_prototypes),
        )
        features = [
            cosines + (raw_cosines + propagated) / 2,
            *self.class_features[:, None],
            density,
            density.max(axis=1, keepdims=True),
            np.arcsinh(30 * ridge),
            raw_cosines,
            _propagate(posterior, self.prototypes),
            propagated,
        ]
        if len(self.raw_names):
            features += [rows @ prototypes.T for prototypes in self.name_prototypes]
            features += [_propagate(posterior, self.raw_names), _propagate(ridge, self.raw_names)]
        return np.stack(np.broadcast_arrays(*features))


def fit_similarities(summary: TrainingSummary) -> Similarities:
    counts, labels = summary.counts, summary.labels
    whitening = _fit_whitening(summary)
    exemplars = normalize_rows(summary.exemplars @ whitening)
    raw_means = (summary.sums / counts.clip(1)[:, None]).astype(np.float32)
    means = raw_means @ whitening
    prototypes, raw_prototypes = normalize_rows(means), normalize_rows(raw_means)
    # Classes in a dense region are similar to many rows, which the combiner can discount.
    references = prototypes[counts > 0][:: -(-len(counts) // 1024)]
    class_features = [
        1 / (1 + counts),
        counts == 0,
        np.linalg.norm(raw_means, axis=1),
        _compute_hubness(prototypes, references),
    ]
    name_prototypes = np.zeros((0, *prototypes.shape), dtype=np.float32)
    if len(summary.names):
        names = normalize_rows(summary.names @ whitening)
        blends = (summary.sums + _NAME_WEIGHT * summary.names).astype(np.float32)
        neighbors = _average_neighbors(summary.names, means)
        name_prototypes = np.stack([names, prototypes, normalize_rows(neighbors)])
        class_features += [(names * prototypes).sum(axis=1), _compute_hubness(names, references)]
        if not (has_name := summary.names.any(axis=1)).all():
            class_features.append(has_name)
        prototypes, raw_prototypes = normalize_rows(blends @ whitening), normalize_rows(blends)
    landmarks = exemplars[np.argsort(summary.ranks, stable=True)[:_MAX_LANDMARKS]]
    return Similarities(
        whitening,
        prototypes,
        raw_prototypes,
        exemplars,
        labels,
        landmarks,
        _fit_ridge(_expand_rows(exemplars, landmarks), labels, len(counts)),
        name_prototypes,
        summary.names,
        np.array(class_features, dtype=np.float32),
    )


def normalize_rows(rows: np.ndarray) -> np.ndarray:
    """Scale each row to unit length; a zero row stays zero."""
    return rows / np.sqrt(np.vecdot(rows, rows)).clip(1e-12)[:, None]


def _fit_whitening(summary: TrainingSummary) -> np.ndarray:
    """Return the (d, d) matrix that makes the shrunk within-class covariance the identity."""
    counts = np.bincount(summary.labels, minlength=len(summary.counts))
    moments = compute_class_moments([(summary.exemplars, summary.labels)], counts, np.sqrt(counts))
    # With few repeated classes, the total covariance is the best estimate of the noise.
    weight = _PRIOR_ROWS / (_PRIOR_ROWS + counts.sum() - np.count_nonzero(counts))
    moments = replace(moments, within=moments.within + weight * moments.total)
    shrinkage = _SHRINKAGE + weight * (_MAX_SHRINKAGE - _SHRINKAGE)
    factor = cholesky(moments.shrink_covariance(shrinkage), check_finite=False).astype(np.float32)
    return solve_triangular(factor, np.eye(len(factor), dtype=np.float32), check_finite=False)


def _apply_kernel(cosines: np.ndarray, sharpness: float) -> np.ndarray:
    """Replace cosines by the von Mises-Fisher kernel, in place."""
    cosines -= 1
    cosines *= sharpness
    return np.exp(cosines, out=cosines)


def _expand_rows(rows: np.ndarray, landmarks: np.ndarray) -> np.ndarray:
    """Append the kernel values at the landmarks, which make the ridge regression non-linear."""
    kernel = _apply_kernel(rows @ landmarks.T, _LANDMARK_SHARPNESS)
    kernel -= kernel.mean(axis=1, keepdims=True)
    return np.hstack([rows, normalize_rows(kernel)])


def _fit_ridge(features: np.ndarray, labels: np.ndarray, n_classes: int) -> np.ndarray:
    """Regress one-hot labels on `features`, with a row weight of 1 / sqrt(class count)."""
    scales = (np.bincount(labels)[labels, None] ** -0.25).astype(np.float32)
    features *= scales
    gram = features.T @ features
    gram[np.diag_indices_from(gram)] += max(_RIDGE, 1e-5 * gram.trace())
    targets = sum_by_class(features * scales, labels, n_classes).T
    return cho_solve(cho_factor(gram, check_finite=False), targets, check_finite=False)


def _propagate(class_scores: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """Return each class's cosine to the score-weighted mean of the class `directions`.

    A class with few rows then gains evidence from the rows of similar classes.
    """
    return normalize_rows(class_scores @ directions) @ directions.T


def _compute_hubness(directions: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Return the log kernel density of the `references` at each direction, without itself."""
    kernel = _apply_kernel(directions @ references.T, _NEIGHBOR_SHARPNESS)
    return np.log(kernel.sum(axis=1, where=kernel < 0.999) + 1e-2)


def _average_neighbors(names: np.ndarray, means: np.ndarray) -> np.ndarray:
    """Predict each class mean from the means of the other classes with similar names."""
    averages = np.empty_like(means)
    for block in split_row_blocks(len(names), len(names), 1 << 22):
        kernel = _apply_kernel(names[block] @ names.T, _NEIGHBOR_SHARPNESS)
        np.fill_diagonal(kernel[:, block], 0)
        averages[block] = kernel @ means
    return averages
