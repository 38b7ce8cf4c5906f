"""The features of a (row, label) pair, and the class statistics that they need."""

from dataclasses import dataclass
from enum import IntEnum, auto
from typing import Self

import numpy as np

from svckit._blocks.context import FitContext
from svckit._blocks.dataset import RowDataset
from svckit._blocks.rows import Rows
from svckit._fitting.auto.embedding import Embedding
from svckit._utils.arrays import gather_columns
from svckit.adjust import TemperatureScaling
from svckit.scores._auto import compute_confidence_term, compute_tilted_log_sum
from svckit.scores._probability import compute_log_importances, estimate_implied_prior
from svckit.validation import PSEUDO_COUNT

#: Upper bound on the gap of a pair, in nats.
MAX_GAP = 60.0
# The rows held in memory for the temperature and the embedding.
_SAMPLE_VALUE_COUNT = 1 << 20
_MIN_SAMPLE_ROWS = 200
_MIN_EMBEDDING_ROWS = 500
_MIN_EMBEDDING_CLASSES = 16
# Below this slope of the median logit in the log prior, the logits count as corrected for it.
_CORRECTED_SLOPE = 0.3
# Softened predictions estimate a rare class's prior from many rows, not only from its own.
_SOFTENING = 1.5
_MIN_TILT = 1e-6
# The approximate fraction of all rows that tune.
_TYPICAL_FRACTION = 0.4


class Feature(IntEnum):
    """The columns of the feature matrix."""

    GAP = 0
    # Row terms: log-sums of the probabilities.
    SOFTMAX = auto()
    INVERSE_PRIOR_TILT = auto()
    FREQUENCY_TILT = auto()
    # Class terms.
    PRIOR = auto()
    FLOORED_PRIOR = auto()
    GAIN = auto()
    # From here on, the extended features, which are zero without an embedding.
    IMPLIED_PRIOR = auto()
    LOGIT_MEAN = auto()
    LOGIT_SPREAD = auto()
    # Terms of both the row and the class.
    SLOPE = auto()
    PROTOTYPE = auto()
    NORM = auto()


@dataclass
class FeatureMap:
    """The statistics of the tuning rows from which the features are computed.

    Attributes
    ----------
    temperature : float
        The maximum-likelihood temperature.
    row_count : int
        The number of tuning rows.
    known_prior, implied_prior : ndarray of shape (K,) or None
        The prior that was given, and the model's mean softened prediction. At least one is set.
    exponent : float
        The power of the prior that is expected to undo it.
    log_gains : ndarray of shape (K,)
        The value of covering each class: its importance, or for marginal coverage its frequency.
    frequencies : ndarray of shape (K,)
        The relative frequency of each class among the rows, as far as it is known.
    embedding : Embedding or None
        Set if there are enough rows and classes.
    is_sparse : bool
        Whether most classes cannot have a row.
    is_corrected : bool
        Whether the median logit hardly rises with the prior, as after balanced training.
    slope_pivot : float
        A typical -log p near the threshold, at which the slopes leave the score unchanged.
    """

    temperature: float
    row_count: int
    known_prior: np.ndarray | None
    implied_prior: np.ndarray | None
    exponent: float
    log_gains: np.ndarray
    frequencies: np.ndarray
    embedding: Embedding | None
    is_sparse: bool
    is_corrected: bool = False
    slope_pivot: float = 0.0

    @classmethod
    def fit(cls, task: FitContext, dataset: RowDataset) -> Self:
        row_count, class_count = len(dataset), task.n_classes
        sample_size = min(row_count, max(_MIN_SAMPLE_ROWS, _SAMPLE_VALUE_COUNT // class_count))
        # Sampled rows embed differently from others. Spacing them evenly gives every prefix of the
        # dataset, from which the set sizes are estimated, the same share of them as the whole.
        sample = dataset.take(np.arange(sample_size) * row_count // sample_size)
        # The gaps are the same for logits and for probabilities.
        logits = sample.collect(lambda rows: -rows.gaps)
        temperature = float(TemperatureScaling().fit(logits, sample.labels).temperature_)
        gaps = logits.clip(min=-MAX_GAP * temperature, out=logits)
        gaps *= -1 / temperature
        embedding = None
        if row_count >= _MIN_EMBEDDING_ROWS and class_count >= _MIN_EMBEDDING_CLASSES:
            embedding = Embedding(gaps, task.seed)

        frequencies, smoothing = np.ones(class_count), 0.0
        if (counts := task.train_counts) is not None:
            # One more row per class: the rarest are learned too poorly to be corrected in full.
            smoothing = min(1, counts[counts > 0].min()) / counts.sum()
            frequencies = counts / counts.sum() + smoothing
        gains = frequencies if task.importances is None else task.importances
        feature_map = cls(
            temperature,
            row_count,
            known_prior=None if task.prior is None else task.prior + smoothing,
            implied_prior=estimate_implied_prior(dataset, temperature * _SOFTENING)
            if task.prior is None or embedding is not None
            else None,
            exponent=1.0 if task.prior is None else min(1.0, temperature**-0.5),
            log_gains=compute_log_importances(gains),
            frequencies=frequencies
            if task.label_counts is None
            else task.label_counts + PSEUDO_COUNT,
            embedding=embedding,
            is_sparse=class_count * _TYPICAL_FRACTION > row_count,
        )
        log_prior = np.log(feature_map.prior) - np.log(feature_map.prior).mean()
        slope = -np.median(gaps[:_MIN_SAMPLE_ROWS], axis=0) @ log_prior
        feature_map.is_corrected = bool(slope < _CORRECTED_SLOPE * (log_prior @ log_prior))
        feature_map.slope_pivot = float(np.log(class_count))
        return feature_map

    @property
    def prior(self) -> np.ndarray:
        prior = self.implied_prior if self.known_prior is None else self.known_prior
        assert prior is not None
        return prior

    @property
    def prior_floor(self) -> float:
        """The frequency of a class with one expected row."""
        return _TYPICAL_FRACTION / self.row_count

    @property
    def tilts(self) -> np.ndarray:
        """The (2, K) factors that remove the prior from p, and that apply the rows' frequencies."""
        tilts = np.stack([1 / (self.prior + self.prior_floor), self.frequencies])
        return (tilts / tilts.max(axis=1, keepdims=True)).clip(_MIN_TILT).astype(np.float32)

    @property
    def slope_covariate(self) -> np.ndarray:
        log_prior = np.log(self.prior + self.prior_floor)
        return log_prior - np.average(log_prior, weights=np.sqrt(self.prior))

    def compute_class_features(
        self, columns: np.ndarray | slice = slice(None), excluded: np.ndarray | float = 0.0
    ) -> np.ndarray:
        """Return the class terms on a new last axis. `excluded` is taken off the implied prior."""
        zeros = implied = np.zeros_like(self.log_gains[columns])
        if self.implied_prior is not None:
            implied = self.implied_prior[columns]
            implied = np.maximum(implied - excluded, 1e-3 * implied)
        prior = implied if self.known_prior is None else self.known_prior[columns]
        terms = [np.log(prior), np.log(prior + self.prior_floor), self.log_gains[columns]]
        if self.embedding is None:
            return np.stack([*terms, zeros, zeros, zeros], axis=-1)
        terms.append(zeros if self.known_prior is None else np.log(implied))
        terms += [self.embedding.mean_gaps[columns], self.embedding.log_spreads[columns]]
        return np.stack(terms, axis=-1)

    def compute_features(self, rows: Rows, columns: np.ndarray) -> np.ndarray:
        """Return the (n, m, features) values of m labels per row, without the embedding's terms."""
        features = np.zeros((*columns.shape, len(Feature)), dtype=np.float32)
        gaps = np.minimum(gather_columns(rows.gaps, columns), MAX_GAP)
        features[..., Feature.GAP] = gaps + (gaps == 0) * compute_confidence_term(rows).clip(-10)
        features[..., Feature.SOFTMAX] = rows.top_surprisal
        for index, tilt in enumerate(self.tilts, Feature.INVERSE_PRIOR_TILT):
            features[..., index] = compute_tilted_log_sum(rows, tilt)
        excluded = 0.0
        if self.implied_prior is not None:
            # New rows have not contributed to the implied prior, so these must not either.
            log_sums = rows.at_temperature(_SOFTENING).top_surprisal
            excluded = np.exp(-gaps / _SOFTENING - log_sums) / self.row_count
        features[..., Feature.PRIOR : Feature.SLOPE] = self.compute_class_features(
            columns, excluded
        )
        if self.embedding is not None:
            surprisals = gaps + rows.top_surprisal - self.slope_pivot
            features[..., Feature.SLOPE] = surprisals.clip(max=10) * self.slope_covariate[columns]
        return features
