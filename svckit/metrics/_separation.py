"""Separation of each class from the others: margins and ROC curves."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from svckit._utils.threads import split_row_blocks
from svckit.metrics._arrays import compute_class_means, compute_nan_mean, get_label_index
from svckit.metrics._inputs import LabeledLogits, Logits, read_logits
from svckit.metrics._probabilities import compute_log_sum_exp
from svckit.validation import ClassesLike, LabelsLike


class ClassMargins(NamedTuple):
    """The result of `class_margins`.

    Attributes
    ----------
    margins, labels : ndarray of shape (n,)
        The margin and the class index of each row.
    mean, variance : ndarray of shape (K,)
        Statistics of each class's margins; NaN for a class without rows.
    """

    margins: np.ndarray
    labels: np.ndarray
    mean: np.ndarray
    variance: np.ndarray

    def histogram(self, bins: ArrayLike = 30) -> tuple[np.ndarray, np.ndarray]:
        """Count the margins of each class. The outer bins include the values beyond the edges.

        Parameters
        ----------
        bins : int or array-like, default=30
            The number of bins, or their edges.

        Returns
        -------
        counts : ndarray of shape (K, n_bins)
        edges : ndarray of shape (n_bins + 1,)
        """
        edges = np.histogram_bin_edges(self.margins[np.isfinite(self.margins)], bins)
        counts = np.zeros((len(self.mean), len(edges) - 1), dtype=np.int64)
        np.add.at(counts, (self.labels, np.searchsorted(edges[1:-1], self.margins, "right")), 1)
        return counts, edges


class RocCurves(NamedTuple):
    """One-vs-rest ROC curves. A class with no row, or with all rows, has an empty curve.

    Attributes
    ----------
    fpr, tpr : list of K ndarrays
        The false- and true-positive rates at the vertices of each curve.
    auc : ndarray of shape (K,)
        The area under each curve; NaN for an empty curve.
    """

    fpr: list[np.ndarray]
    tpr: list[np.ndarray]
    auc: np.ndarray

    @property
    def macro_auc(self) -> float:
        """The mean area over the classes that have a curve."""
        return compute_nan_mean(self.auc)


def class_margins(
    logits: Logits, y: LabelsLike | None = None, *, classes: ClassesLike | None = None
) -> ClassMargins:
    """Compute the true label's logit minus the largest other logit.

    A masked class or a probability of zero can make a margin, and its class's mean, infinite.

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
    ClassMargins

    Examples
    --------
    >>> class_margins([[3.0, 1.0, -1.0], [2.0, -1.0, 0.5]], [0, 2]).margins
    array([ 2. , -1.5])
    """
    return compute_margins(read_logits(logits, y, classes))


def roc_curves(
    logits: Logits, y: LabelsLike | None = None, *, classes: ClassesLike | None = None
) -> RocCurves:
    """Compute the exact one-vs-rest ROC curve of each class, ranking rows by its probability.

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
    RocCurves
    """
    return compute_roc_curves(read_logits(logits, y, classes))


def compute_margins(data: LabeledLogits) -> ClassMargins:
    def compute_block(block: np.ndarray, labels: np.ndarray) -> np.ndarray:
        true_logits = block[get_label_index(labels)].astype(np.float64)
        block[get_label_index(labels)] = -np.inf
        return true_logits - block.max(axis=1)

    margins, labels, n_classes = data.map_rows(compute_block), data.labels, len(data.classes)
    mean = compute_class_means(margins, labels, n_classes)
    with np.errstate(invalid="ignore"):
        variance = compute_class_means((margins - mean[labels]) ** 2, labels, n_classes)
    return ClassMargins(margins, labels, mean, variance)


def compute_roc_curves(data: LabeledLogits) -> RocCurves:
    labels, row_count, n_classes = data.labels, len(data.labels), len(data.classes)
    normalizers = data.map_rows(lambda block, _: compute_log_sum_exp(block))  # validates all rows
    values = data.outputs.values
    if data.outputs.class_columns is not None or data.outputs.row_total is None:
        values = np.asarray(data.outputs.read(slice(None))[0])
    is_normalized = values is data.outputs.values and data.outputs.are_probabilities
    if values.shape[1] == 1:
        values, normalizers = np.hstack([-1.0 * values, values]), np.zeros(row_count)
    else:
        normalizers += values.max(axis=1)
    if is_normalized or np.abs(normalizers).max() < 1e-4:
        normalizers[:] = 0  # already normalized, and a rounding error would break ties
    true_scores = values[get_label_index(labels)] - normalizers
    class_rows = np.bincount(labels, minlength=n_classes)
    positives = np.split(true_scores[np.lexsort((true_scores, labels))], np.cumsum(class_rows)[:-1])

    empty = [np.empty(0)] * n_classes
    curves = RocCurves(empty, empty.copy(), np.full(n_classes, np.nan))
    defined = np.flatnonzero((class_rows > 0) & (class_rows < row_count))
    for block in split_row_blocks(len(defined), row_count):
        columns = np.subtract(values[:, defined[block]].T, normalizers, order="C")
        columns.sort(axis=1)
        for index, scores in zip(defined[block], columns, strict=True):
            true_positives = _count_accepted(positives[index], positives[index])
            false_positives = _count_accepted(scores, positives[index]) - true_positives
            curves.fpr[index] = false_positives / (row_count - class_rows[index])
            curves.tpr[index] = true_positives / class_rows[index]
            curves.auc[index] = np.trapezoid(curves.tpr[index], curves.fpr[index])
    return curves


def _count_accepted(sorted_scores: np.ndarray, positives: np.ndarray) -> np.ndarray:
    """Count the scores above, and at or above, each distinct positive score."""
    thresholds = np.unique(positives)[::-1]
    rejected = [sorted_scores.searchsorted(thresholds, side) for side in ("right", "left")]
    total = len(sorted_scores)
    return total - np.concatenate([[total], np.column_stack(rejected).ravel(), [0]])
