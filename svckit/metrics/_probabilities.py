"""Calibration errors and proper scoring rules of predicted probabilities."""

from typing import NamedTuple

import numpy as np

from svckit._utils.threads import split_row_blocks
from svckit.metrics._arrays import compute_class_means, get_label_index
from svckit.metrics._inputs import Logits, read_logits
from svckit.validation import ClassesLike, LabelsLike, check_count

# The vote fractions of a forest equal bin edges; rounding must not move them to the lower bin.
_EDGE_TOLERANCE = 1e-6


class ReliabilityCurve(NamedTuple):
    """Top-1 accuracy against confidence.

    Attributes
    ----------
    confidence, accuracy : ndarray of shape (n_bins,)
        The means within each bin; NaN for an empty bin.
    rows : ndarray of shape (n_bins,)
        The number of rows in each bin.
    edges : ndarray of shape (n_bins + 1,)
        The bin edges.
    """

    confidence: np.ndarray
    accuracy: np.ndarray
    rows: np.ndarray
    edges: np.ndarray

    @property
    def ece(self) -> float:
        """The mean gap between accuracy and confidence, with bins weighted by their rows."""
        gaps = np.abs(self.accuracy - self.confidence)
        return float(np.nansum(gaps * self.rows) / self.rows.sum())

    @property
    def mce(self) -> float:
        """The largest gap between accuracy and confidence."""
        return float(np.nanmax(np.abs(self.accuracy - self.confidence)))


def reliability_curve(
    logits: Logits,
    y: LabelsLike | None = None,
    *,
    n_bins: int = 15,
    adaptive: bool = False,
    classes: ClassesLike | None = None,
) -> ReliabilityCurve:
    """Compute top-1 accuracy in bins of confidence.

    A bin includes its lower edge, the last bin includes 1, and equal confidences share a bin.

    Parameters
    ----------
    logits : array-like of shape (n, K), table or LogitsData
        Logits or probabilities, in any form that `SetPredictor.fit` accepts.
    y : array-like of shape (n,), optional
        The true labels. By default, those of the table or `LogitsData`.
    n_bins : int, default=15
        The number of confidence bins.
    adaptive : bool, default=False
        Use bins with equal numbers of rows instead of equal widths.
    classes : array-like of shape (K,), optional
        The class name of each column.

    Returns
    -------
    ReliabilityCurve
    """
    check_count("n_bins", n_bins)
    confidence, is_correct = read_logits(logits, y, classes).map_rows(
        lambda block, labels: np.stack(
            [1 / _sum_rows(np.exp(block)), block.argmax(axis=1) == labels]
        )
    )
    if adaptive:
        inner_edges = np.sort(confidence)[np.arange(1, n_bins) * len(confidence) // n_bins]
        edges, bins = np.concatenate([[0], inner_edges, [1]]), np.digitize(confidence, inner_edges)
    else:
        edges, bins = np.linspace(0, 1, n_bins + 1), _assign_bins(confidence, n_bins)
    return ReliabilityCurve(
        confidence=compute_class_means(confidence, bins, n_bins),
        accuracy=compute_class_means(is_correct, bins, n_bins),
        rows=np.bincount(bins, minlength=n_bins),
        edges=edges,
    )


def ece(
    logits: Logits,
    y: LabelsLike | None = None,
    *,
    n_bins: int = 15,
    classes: ClassesLike | None = None,
) -> float:
    """Compute the expected calibration error of the top label, in bins of equal width.

    The estimator has an upward bias that grows with `n_bins` and shrinks with the number of rows.

    Parameters
    ----------
    logits : array-like of shape (n, K), table or LogitsData
        Logits or probabilities, in any form that `SetPredictor.fit` accepts.
    y : array-like of shape (n,), optional
        The true labels. By default, those of the table or `LogitsData`.
    n_bins : int, default=15
        The number of confidence bins.
    classes : array-like of shape (K,), optional
        The class name of each column.

    Returns
    -------
    float

    References
    ----------
    Guo, Pleiss, Sun and Weinberger. "On Calibration of Modern Neural Networks." ICML 2017.
    https://arxiv.org/abs/1706.04599

    Examples
    --------
    >>> round(ece([[0.9, 0.1], [0.9, 0.1]], [0, 1]), 6)
    0.4
    """
    return reliability_curve(logits, y, n_bins=n_bins, classes=classes).ece


def adaptive_ece(
    logits: Logits,
    y: LabelsLike | None = None,
    *,
    n_bins: int = 15,
    classes: ClassesLike | None = None,
) -> float:
    """Compute `ece` in bins with equal numbers of rows.

    Parameters
    ----------
    logits : array-like of shape (n, K), table or LogitsData
        Logits or probabilities, in any form that `SetPredictor.fit` accepts.
    y : array-like of shape (n,), optional
        The true labels. By default, those of the table or `LogitsData`.
    n_bins : int, default=15
        The number of confidence bins.
    classes : array-like of shape (K,), optional
        The class name of each column.

    Returns
    -------
    float
    """
    return reliability_curve(logits, y, n_bins=n_bins, adaptive=True, classes=classes).ece


def mce(
    logits: Logits,
    y: LabelsLike | None = None,
    *,
    n_bins: int = 15,
    classes: ClassesLike | None = None,
) -> float:
    """Compute the maximum calibration error: the largest gap among the bins of `ece`.

    Parameters
    ----------
    logits : array-like of shape (n, K), table or LogitsData
        Logits or probabilities, in any form that `SetPredictor.fit` accepts.
    y : array-like of shape (n,), optional
        The true labels. By default, those of the table or `LogitsData`.
    n_bins : int, default=15
        The number of confidence bins.
    classes : array-like of shape (K,), optional
        The class name of each column.

    Returns
    -------
    float
    """
    return reliability_curve(logits, y, n_bins=n_bins, classes=classes).mce


def classwise_ece(
    logits: Logits,
    y: LabelsLike | None = None,
    *,
    n_bins: int = 15,
    classes: ClassesLike | None = None,
) -> float:
    """Compute the one-vs-rest calibration error, averaged over the classes in `y`.

    It decreases as the number of classes grows, so it is comparable only at equal K.

    Parameters
    ----------
    logits : array-like of shape (n, K), table or LogitsData
        Logits or probabilities, in any form that `SetPredictor.fit` accepts.
    y : array-like of shape (n,), optional
        The true labels. By default, those of the table or `LogitsData`.
    n_bins : int, default=15
        The number of confidence bins.
    classes : array-like of shape (K,), optional
        The class name of each column.

    Returns
    -------
    float

    References
    ----------
    Kull, Perello-Nieto, Kängsepp, Silva Filho, Song and Flach. "Beyond Temperature Scaling:
    Obtaining Well-Calibrated Multiclass Probabilities with Dirichlet Calibration." NeurIPS 2019.
    https://arxiv.org/abs/1910.12656
    """
    check_count("n_bins", n_bins)
    data = read_logits(logits, y, classes)
    excess = np.zeros((n_bins, len(data.classes)))  # predicted minus observed rows
    for block in split_row_blocks(len(data.labels), len(data.classes)):
        probabilities, labels = np.exp(data.read_block(block)), data.labels[block]
        probabilities /= _sum_rows(probabilities)[:, None]
        true_bins = _assign_bins(probabilities[get_label_index(labels)], n_bins)
        np.subtract.at(excess, (true_bins, labels), 1)
        # Almost all probabilities are in the first bin, so only the others are binned one by one.
        rows, columns = np.nonzero(probabilities >= 1 / n_bins - 2 * _EDGE_TOLERANCE)
        large = probabilities[rows, columns]
        np.add.at(excess, (_assign_bins(large, n_bins), columns), large)
        probabilities[rows, columns] = 0
        excess[0] += probabilities.sum(axis=0, dtype=np.float64)
    return float(np.abs(excess[:, np.unique(data.labels)]).sum(axis=0).mean() / len(data.labels))


def nll(
    logits: Logits, y: LabelsLike | None = None, *, classes: ClassesLike | None = None
) -> float:
    """Compute the mean negative log-likelihood in nats; inf if a true label has probability 0.

    Parameters
    ----------
    logits : array-like of shape (n, K), table or LogitsData
        Logits or probabilities, in any form that `SetPredictor.fit` accepts.
    y : array-like of shape (n,), optional
        The true labels. By default, those of the table or `LogitsData`.
    classes : array-like of shape (K,), optional
        The class name of each column.

    Returns
    -------
    float
    """

    def compute_losses(block: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return compute_log_sum_exp(block) - block[get_label_index(labels)]

    return float(read_logits(logits, y, classes).map_rows(compute_losses).mean())


def brier(
    logits: Logits, y: LabelsLike | None = None, *, classes: ClassesLike | None = None
) -> float:
    """Compute the mean squared distance of the probabilities from the one-hot label, in [0, 2].

    Parameters
    ----------
    logits : array-like of shape (n, K), table or LogitsData
        Logits or probabilities, in any form that `SetPredictor.fit` accepts.
    y : array-like of shape (n,), optional
        The true labels. By default, those of the table or `LogitsData`.
    classes : array-like of shape (K,), optional
        The class name of each column.

    Returns
    -------
    float

    References
    ----------
    Brier. "Verification of Forecasts Expressed in Terms of Probability." Monthly Weather Review
    78(1), 1950.
    """

    def compute_losses(block: np.ndarray, labels: np.ndarray) -> np.ndarray:
        weights = np.exp(block)
        total = _sum_rows(weights)
        weights[get_label_index(labels)] -= total
        return _sum_rows(np.square(weights)) / total**2

    return float(read_logits(logits, y, classes).map_rows(compute_losses).mean())


def relative_cross_entropy(
    logits: Logits, y: LabelsLike | None = None, *, classes: ClassesLike | None = None
) -> float:
    """Compute mean cross-entropy minus entropy: 0 if calibrated, positive if overconfident.

    Parameters
    ----------
    logits : array-like of shape (n, K), table or LogitsData
        Logits or probabilities, in any form that `SetPredictor.fit` accepts.
    y : array-like of shape (n,), optional
        The true labels. By default, those of the table or `LogitsData`.
    classes : array-like of shape (K,), optional
        The class name of each column.

    Returns
    -------
    float

    References
    ----------
    Muttenthaler, Vandermeulen, Zhang, Unterthiner and Müller. "Set Learning for Accurate and
    Calibrated Models." ICLR 2024. https://arxiv.org/abs/2307.02245
    """

    def compute_losses(block: np.ndarray, labels: np.ndarray) -> np.ndarray:
        # The normalizer cancels, which leaves the expected logit minus the true label's logit.
        weights = np.exp(block)
        total = _sum_rows(weights)
        np.multiply(weights, block, out=weights, where=weights > 0)
        return _sum_rows(weights) / total - block[get_label_index(labels)]

    return float(read_logits(logits, y, classes).map_rows(compute_losses).mean())


def compute_log_sum_exp(shifted_logits: np.ndarray) -> np.ndarray:
    """Compute the log-sum-exp of rows whose maximum is 0."""
    return np.log(_sum_rows(np.exp(shifted_logits)))


def _sum_rows(values: np.ndarray) -> np.ndarray:
    return values.sum(axis=1, dtype=np.float64)


def _assign_bins(probabilities: np.ndarray, n_bins: int) -> np.ndarray:
    return np.minimum(((probabilities + _EDGE_TOLERANCE) * n_bins).astype(np.int64), n_bins - 1)
