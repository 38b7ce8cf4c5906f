"""Confidence intervals for coverage."""

__lazy_modules__ = ["scipy.special"]

import numpy as np
from scipy.special import betaincinv

CONFIDENCE = 0.95


def compute_binomial_interval(
    rate: np.ndarray | float, sample_size: np.ndarray | float, confidence: float = CONFIDENCE
) -> tuple[np.ndarray, np.ndarray]:
    """Compute element-wise Clopper-Pearson bounds; `sample_size` need not be an integer.

    The bounds are NaN where `rate` is NaN.
    """
    hits = np.multiply(rate, sample_size)
    misses = np.subtract(sample_size, hits)
    tail = (1 - confidence) / 2
    low = np.where(hits <= 0, 0.0, betaincinv(hits, misses + 1, tail))
    high = np.where(misses <= 0, 1.0, betaincinv(hits + 1, misses, 1 - tail))
    return low, high


def count_effective_macro_rows(row_counts: np.ndarray) -> float:
    """Compute Kish's effective sample size of a mean over classes with these positive counts."""
    return float(len(row_counts) ** 2 / (1 / row_counts).sum())


def estimate_macro_sample_size(rates: np.ndarray, row_counts: np.ndarray) -> float:
    """Estimate the effective sample size of the mean of per-class `rates`.

    This is the smaller of the sizes implied by the class weights and by the measured variance
    (Korn and Graubard 1998). The first alone is too large when rare classes have lower coverage,
    and the second when there are few misses. `row_counts` must be at least 1.
    """
    mean = rates.mean()
    # A class with one row has no sample variance, so these classes share a conservative estimate.
    is_single = row_counts < 1.5
    pooled_rate = (rates[is_single].sum() + 0.5) / (is_single.sum() + 1)
    variances = np.where(is_single, pooled_rate * (1 - pooled_rate), rates * (1 - rates))
    variance = (variances / np.where(is_single, 1, row_counts - 1)).sum() / len(rates) ** 2
    sample_size = count_effective_macro_rows(row_counts)
    if variance > 0 and 0 < mean < 1:
        return float(min(sample_size, mean * (1 - mean) / variance))
    return sample_size


def compute_macro_interval(rates: np.ndarray, row_counts: np.ndarray) -> tuple[float, float]:
    """Compute Clopper-Pearson bounds on the mean of `rates`, at its effective sample size."""
    sample_size = estimate_macro_sample_size(rates, row_counts)
    low, high = compute_binomial_interval(rates.mean(), sample_size)
    return float(low), float(high)


def count_effective_rows(
    labels: np.ndarray, class_rows: np.ndarray, observation_ids: np.ndarray | None
) -> tuple[float, np.ndarray]:
    """Compute Kish's effective sample size, overall and by class; equal ids are duplicates."""
    if observation_ids is None:
        return float(len(labels)), class_rows.astype(np.float64)
    _, inverse, copy_counts = np.unique(observation_ids, return_inverse=True, return_counts=True)
    squared_copies = np.bincount(labels, copy_counts[inverse], len(class_rows))
    overall = len(labels) ** 2 / squared_copies.sum()
    return float(overall), class_rows**2 / squared_copies.clip(min=1)
