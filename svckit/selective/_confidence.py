"""A learned estimate of whether a row's top label is correct."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import expit

from svckit._blocks.dataset import RowDataset
from svckit._blocks.rows import Rows
from svckit._storage import Serializable, storable
from svckit._utils.arrays import select_smallest, to_numpy

# Upper bound on a logit gap, in nats. It makes masked classes and zero probabilities finite.
_MAX_GAP = 30.0
_TOP_COUNT = 10
# L2 penalties: slight on the log-odds and the intercept, stronger on the other features.
_BASE_PENALTY, _FEATURE_PENALTY, _CLASS_PENALTY = 0.1, 3.0, 4.0
_NEWTON_STEPS = 12


@storable("selective.confidence_model", "weights", "class_offsets")
@dataclass
class ConfidenceModel(Serializable):
    """A logistic regression on the shape of the logits, with an offset per predicted class."""

    weights: np.ndarray
    class_offsets: np.ndarray

    @classmethod
    def fit(cls, dataset: RowDataset, n_classes: int, train_counts: np.ndarray | None) -> Self:
        """Fit on labeled tuning rows."""
        blocks = dataset.map(lambda rows, _: compute_row_features(rows))
        features, predicted = (np.concatenate(parts) for parts in zip(*blocks, strict=True))
        counts = np.bincount(predicted, minlength=n_classes)
        log_counts = np.zeros(n_classes) if train_counts is None else np.log1p(train_counts)
        features = np.column_stack([features, log_counts[predicted]])
        means, deviations = features.mean(axis=0), features.std(axis=0)
        scales = (deviations > 1e-4) / deviations.clip(1e-4)
        design = np.column_stack([np.ones(len(features)), (features - means) * scales])
        penalties = np.r_[[_BASE_PENALTY] * 2, [_FEATURE_PENALTY] * (design.shape[1] - 2)]
        # With no evidence, the score stays the log-odds of the top label.
        prior = np.eye(design.shape[1])[1]
        weights, offsets, is_correct = (
            prior.copy(),
            np.zeros(n_classes),
            predicted == dataset.labels,
        )
        for _ in range(_NEWTON_STEPS):
            probabilities = expit(design @ weights + offsets[predicted])
            variances = (probabilities * (1 - probabilities)).clip(0.02)
            gradient = design.T @ (probabilities - is_correct) + penalties * (weights - prior)
            weights -= np.linalg.solve(design.T * variances @ design + np.diag(penalties), gradient)
            residuals = expit(design @ weights + offsets[predicted]) - is_correct
            gradient = np.bincount(predicted, residuals, len(counts)) + _CLASS_PENALTY * offsets
            offsets -= gradient / (np.bincount(predicted, variances, len(counts)) + _CLASS_PENALTY)
        slopes = weights[1:] * scales
        return cls(slopes[:-1], offsets + slopes[-1] * log_counts + weights[0] - slopes @ means)

    def score_rows(self, dataset: RowDataset) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's top label, and the estimated log-odds that it is correct."""

        def score_block(rows: Rows, _: slice) -> tuple[np.ndarray, np.ndarray]:
            features, predicted = compute_row_features(rows)
            # Rounding keeps rows with equal probabilities tied, whatever their column order.
            log_odds = (features * self.weights).sum(axis=1) + self.class_offsets[predicted]
            return predicted, log_odds.round(5)

        blocks = [(np.zeros(0, dtype=np.int64), np.zeros(0)), *dataset.map(score_block)]
        predicted, log_odds = (np.concatenate(parts) for parts in zip(*blocks, strict=True))
        return predicted, log_odds


def compute_row_features(rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """Return (n, F) features, of which the first is the top label's log-odds, and that label."""
    xp = rows.xp
    gaps = xp.clip(rows.gaps, max=_MAX_GAP)
    top_gaps = to_numpy(select_smallest(gaps, min(_TOP_COUNT, rows.n_classes)))[:, 1:]
    top_gaps = top_gaps.astype(np.float64)
    mean, mean_square = (to_numpy(values.mean(axis=1)) for values in (gaps, gaps * gaps))
    deviation = np.sqrt((mean_square - mean**2).clip(1e-6))
    log_odds = -np.log(to_numpy(rows.odds_against_top)[:, 0].clip(np.exp(-_MAX_GAP)))
    margin = top_gaps[:, 0]
    features = [
        log_odds,
        np.arcsinh(log_odds),
        margin,
        margin / deviation,
        mean / deviation,
        np.log(deviation),
        -np.log(np.exp(-top_gaps / 3).sum(axis=1)),
    ]
    return np.column_stack(features), to_numpy(xp.argmax(rows.logits, axis=1))
