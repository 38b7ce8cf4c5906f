"""Simulated classifiers whose truth is known."""

import numpy as np


def draw(n_rows, n_classes, seed=0, signal=2.5, prior=None, labels=None):
    """Return float32 logits that are the exact log-posterior under `prior`, and the labels."""
    rng = np.random.default_rng(seed)
    if labels is None:
        labels = rng.choice(n_classes, n_rows, p=prior)
    features = rng.standard_normal((len(labels), n_classes), dtype=np.float32)
    features[np.arange(len(labels)), labels] += signal
    return signal * features + (0 if prior is None else np.log(prior, dtype=np.float32)), labels


def long_tail(n_classes, imbalance=100):
    prior = np.geomspace(imbalance, 1, n_classes)
    return prior / prior.sum()


def class_coverage(sets, labels):
    """Return each class's coverage; NaN where it has no row."""
    hits = np.bincount(labels, sets[np.arange(len(labels)), labels], sets.shape[1])
    counts = np.bincount(labels, minlength=sets.shape[1])
    return np.where(counts > 0, hits / counts.clip(1), np.nan)


def coverage(sets, labels):
    return sets[np.arange(len(labels)), labels].mean()


def reaches(values, level):
    """Whether the mean of independent trials is at least `level`, within three standard errors."""
    return np.mean(values) + 3 * np.std(values) / np.sqrt(len(values)) >= level
