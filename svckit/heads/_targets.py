"""Check the labels of a scikit-learn classifier."""

__lazy_modules__ = ["sklearn.metrics"]

import numpy as np
from sklearn.metrics import accuracy_score
from sklearn.utils import assert_all_finite
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d

from svckit._utils.arrays import is_tensor, to_numpy
from svckit._utils.typing import ArrayLike
from svckit.validation import LabelsLike, encode_labels, factorize_labels


def check_targets(y: LabelsLike) -> np.ndarray:
    """Return the labels as a vector, with scikit-learn's errors for other targets."""
    labels = column_or_1d(to_numpy(y) if is_tensor(y) or hasattr(y, "to_numpy") else y, warn=True)
    if labels.dtype == object and any(isinstance(label, str) for label in labels[:100]):
        factorize_labels(labels)  # names the row of a missing label
    assert_all_finite(labels, input_name="y")
    check_classification_targets(labels[:20])  # on more rows, it warns of rare classes
    return labels


def compute_accuracy(
    scores: np.ndarray, y: LabelsLike, classes: np.ndarray, sample_weight: ArrayLike | None
) -> float:
    """Return the accuracy of (n, K) `scores`. A label that is not a class counts as an error."""
    labels = check_targets(y)
    if labels.dtype.kind in "iu" and classes.dtype.kind in "OU":  # indices into class names
        labels = classes[encode_labels(labels, len(classes), classes)]
    return float(
        accuracy_score(labels, classes[scores.argmax(axis=1)], sample_weight=sample_weight)
    )
