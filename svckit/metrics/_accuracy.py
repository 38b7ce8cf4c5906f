"""Top-1 accuracy metrics that weight classes equally.

The predictions come first, as everywhere in svckit; scikit-learn puts the true labels first.
"""

__lazy_modules__ = ["scipy.sparse", "scipy.stats"]

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.stats import gmean, hmean

from svckit._utils.arrays import to_numpy
from svckit.files import is_table
from svckit.metrics._arrays import compute_class_means, compute_nan_mean, require_rows
from svckit.metrics._counts import SHOT_GROUPS, shot_groups
from svckit.metrics._inputs import Logits, infer_classes, read_logits, unpack_labels
from svckit.validation import (
    ClassesLike,
    CountsLike,
    LabelsLike,
    align_counts,
    check_number,
    encode_labels,
)

_MAX_DENSE_CLASSES = 16_384  # a 2 GiB matrix


class LabeledPredictions(NamedTuple):
    """Predicted and true class indices."""

    predicted: np.ndarray
    labels: np.ndarray
    classes: np.ndarray
    train_counts: np.ndarray | None

    def compute_recalls(self) -> np.ndarray:
        return compute_class_means(self.predicted == self.labels, self.labels, len(self.classes))


def class_accuracy(
    predictions: Logits, y: LabelsLike | None = None, *, classes: ClassesLike | None = None
) -> np.ndarray:
    """Compute the recall of each class.

    Parameters
    ----------
    predictions : array-like of shape (n, K) or (n,), table or LogitsData
        Logits, probabilities or predicted labels.
    y : array-like of shape (n,), optional
        The true labels. By default, those of the table or `LogitsData`.
    classes : array-like of shape (K,), optional
        The class name of each column.

    Returns
    -------
    ndarray of shape (K,)
        NaN for a class without rows.
    """
    return read_predictions(predictions, y, classes).compute_recalls()


def balanced_accuracy(
    predictions: Logits, y: LabelsLike | None = None, *, classes: ClassesLike | None = None
) -> float:
    """Compute the mean of the per-class recalls.

    Parameters
    ----------
    predictions : array-like of shape (n, K) or (n,), table or LogitsData
        Logits, probabilities or predicted labels.
    y : array-like of shape (n,), optional
        The true labels. By default, those of the table or `LogitsData`.
    classes : array-like of shape (K,), optional
        The class name of each column.

    Returns
    -------
    float

    Examples
    --------
    >>> balanced_accuracy([0, 0, 0, 0], [0, 0, 0, 1])
    0.5
    """
    return compute_nan_mean(class_accuracy(predictions, y, classes=classes))


def harmonic_mean_accuracy(
    predictions: Logits,
    y: LabelsLike | None = None,
    *,
    floor: float = 0.0,
    classes: ClassesLike | None = None,
) -> float:
    """Compute the harmonic mean of the per-class recalls.

    Parameters
    ----------
    predictions : array-like of shape (n, K) or (n,), table or LogitsData
        Logits, probabilities or predicted labels.
    y : array-like of shape (n,), optional
        The true labels. By default, those of the table or `LogitsData`.
    floor : float, default=0
        A lower bound applied to each recall. Without it, one recall of 0 makes the mean 0.
    classes : array-like of shape (K,), optional
        The class name of each column.

    Returns
    -------
    float

    References
    ----------
    Du and Wu. "No One Left Behind: Improving the Worst Categories in Long-Tailed Learning."
    CVPR 2023. https://arxiv.org/abs/2303.03630
    """
    return float(hmean(_clip_recalls(class_accuracy(predictions, y, classes=classes), floor)))


def geometric_mean_accuracy(
    predictions: Logits,
    y: LabelsLike | None = None,
    *,
    floor: float = 0.0,
    classes: ClassesLike | None = None,
) -> float:
    """Compute the geometric mean of the per-class recalls.

    Parameters
    ----------
    predictions : array-like of shape (n, K) or (n,), table or LogitsData
        Logits, probabilities or predicted labels.
    y : array-like of shape (n,), optional
        The true labels. By default, those of the table or `LogitsData`.
    floor : float, default=0
        A lower bound applied to each recall. Without it, one recall of 0 makes the mean 0.
    classes : array-like of shape (K,), optional
        The class name of each column.

    Returns
    -------
    float
    """
    return float(gmean(_clip_recalls(class_accuracy(predictions, y, classes=classes), floor)))


def relative_accuracy(long_tailed: float, balanced_vanilla: float, balanced_method: float) -> float:
    """Divide a method's long-tailed accuracy by the best accuracy on balanced training data.

    Parameters
    ----------
    long_tailed : float
        The method's accuracy when trained on long-tailed data.
    balanced_vanilla, balanced_method : float
        The accuracies of cross-entropy and of the method, trained on as much balanced data.

    Returns
    -------
    float

    References
    ----------
    Zhang, Kang, Hooi, Yan and Feng. "Deep Long-Tailed Learning: A Survey." IEEE TPAMI 2023.
    https://arxiv.org/abs/2110.04596
    """
    accuracies = (long_tailed, balanced_vanilla, balanced_method)
    reference = max(balanced_vanilla, balanced_method)
    if not (reference > 0 and all(accuracy >= 0 for accuracy in accuracies)):
        raise ValueError(
            f"Accuracies must be at least 0, and a balanced one above 0; got {accuracies}."
        )
    return float(long_tailed / reference)


def shot_accuracy(
    predictions: Logits,
    y: LabelsLike | None = None,
    train_counts: CountsLike | None = None,
    *,
    many: float = 100,
    few: float = 20,
    classes: ClassesLike | None = None,
) -> dict[str, float]:
    """Compute the mean recall of the many-, medium- and few-shot classes.

    Parameters
    ----------
    predictions : array-like of shape (n, K) or (n,), table or LogitsData
        Logits, probabilities or predicted labels.
    y : array-like of shape (n,), optional
        The true labels. By default, those of the table or `LogitsData`.
    train_counts : array-like of shape (K,) or mapping, optional
        The number of training rows of each class. Required unless a `LogitsData` has them.
    many, few : float, default=100 and 20
        The group boundaries of `shot_groups`.
    classes : array-like of shape (K,), optional
        The class name of each column.

    Returns
    -------
    dict
        The keys are "many", "medium" and "few". A group without rows has NaN.
    """
    data = read_predictions(predictions, y, classes, train_counts)
    if data.train_counts is None:
        raise ValueError("shot_accuracy requires train_counts, the training rows of each class.")
    groups, recalls = shot_groups(data.train_counts, many=many, few=few), data.compute_recalls()
    return {group: compute_nan_mean(recalls[groups == group]) for group in SHOT_GROUPS}


def confusion_matrix(
    predictions: Logits,
    y: LabelsLike | None = None,
    *,
    sparse: bool = False,
    classes: ClassesLike | None = None,
) -> np.ndarray | csr_array:
    """Count the rows by true class (first axis) and predicted class (second axis).

    Parameters
    ----------
    predictions : array-like of shape (n, K) or (n,), table or LogitsData
        Logits, probabilities or predicted labels.
    y : array-like of shape (n,), optional
        The true labels. By default, those of the table or `LogitsData`.
    sparse : bool, default=False
        Return a SciPy CSR array, whose memory grows with n instead of K x K.
    classes : array-like of shape (K,), optional
        The class name of each column.

    Returns
    -------
    ndarray or scipy.sparse.csr_array of shape (K, K)
    """
    data = read_predictions(predictions, y, classes)
    n_classes = len(data.classes)
    if not sparse and n_classes > _MAX_DENSE_CLASSES:
        raise ValueError(
            f"A dense confusion matrix of {n_classes:,} classes exceeds 2 GiB. Pass sparse=True."
        )
    ones = np.ones(len(data.labels), dtype=np.int64)
    counts = csr_array((ones, (data.labels, data.predicted)), (n_classes, n_classes))
    return counts if sparse else counts.toarray()


def read_predictions(
    predictions: Logits,
    y: LabelsLike | None,
    classes: ClassesLike | None = None,
    train_counts: CountsLike | None = None,
) -> LabeledPredictions:
    if y is None or not _are_labels(predictions):
        data = read_logits(predictions, y, classes, train_counts)
        predicted = data.map_rows(lambda logits, _: logits.argmax(axis=1))
        return LabeledPredictions(predicted, data.labels, data.classes, data.train_counts)
    y, classes, train_counts = unpack_labels(y, classes, train_counts)
    column = to_numpy(predictions)
    require_rows(len(column))
    names = infer_classes([column, y], classes, train_counts)
    predicted = encode_labels(column, len(names), names)
    labels = encode_labels(y, len(names), names, len(predicted))
    counts = None if train_counts is None else align_counts(train_counts, len(names), names)
    return LabeledPredictions(predicted, labels, names, counts)


def _are_labels(predictions: Logits) -> bool:
    """Distinguish a column of labels from logits; non-integers are a binary model's output."""
    if isinstance(predictions, list | tuple):
        shape = () if is_table(predictions) else np.shape(predictions)
    else:
        shape = getattr(predictions, "shape", (0,) if isinstance(predictions, range) else ())
    if not shape or shape[1:] not in ((), (1,)) or (len(shape) == 1 and is_table(predictions)):
        return False
    column = to_numpy(predictions)
    return column.dtype.kind != "f" or bool((column == np.round(column)).all())


def _clip_recalls(recalls: np.ndarray, floor: float) -> np.ndarray:
    return recalls[~np.isnan(recalls)].clip(min=check_number("floor", floor, 0, 1))
