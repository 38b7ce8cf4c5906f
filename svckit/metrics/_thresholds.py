"""The rates of a binary decision ``score >= threshold``, at every threshold."""

from typing import NamedTuple

import numpy as np

from svckit._utils.arrays import to_numpy
from svckit._utils.typing import ArrayLike
from svckit.metrics._arrays import divide_or_nan
from svckit.validation import InputError


class ThresholdCurve(NamedTuple):
    """The result of `threshold_curve`. A rate whose denominator is zero is NaN.

    Attributes
    ----------
    thresholds : ndarray of shape (m,)
        The distinct scores, in descending order.
    selection_rate : ndarray of shape (m,)
        The fraction of all rows at or above each threshold: the alert rate, or the answer rate.
    precision : ndarray of shape (m,)
        The fraction of those rows that are positive.
    recall, false_positive_rate : ndarray of shape (m,)
        The fractions of the positive and of the negative rows at or above each threshold.
    """

    thresholds: np.ndarray
    selection_rate: np.ndarray
    precision: np.ndarray
    recall: np.ndarray
    false_positive_rate: np.ndarray

    def get_rates(self, threshold: float) -> dict[str, float]:
        """Return the four rates at one threshold, by name.

        Parameters
        ----------
        threshold : float
            Rows with a score of at least this are selected.
        """
        index = np.count_nonzero(self.thresholds >= threshold) - 1
        if index < 0:
            return dict.fromkeys(self._fields[1:], 0.0) | {"precision": float("nan")}
        return {name: float(getattr(self, name)[index]) for name in self._fields[1:]}


def threshold_curve(scores: ArrayLike, is_positive: ArrayLike) -> ThresholdCurve:
    """Compute the selection rate, precision, recall and false-positive rate at every threshold.

    Parameters
    ----------
    scores : array-like of shape (n,)
        Higher is more likely positive: a class probability, or a confidence score.
    is_positive : array-like of shape (n,)
        Bool or 0/1: whether each row belongs to the class, or its top label is correct.

    Returns
    -------
    ThresholdCurve

    Examples
    --------
    >>> curve = threshold_curve([0.9, 0.8, 0.3, 0.1], [True, False, True, False])
    >>> curve.get_rates(0.2)["recall"], curve.get_rates(0.2)["selection_rate"]
    (1.0, 0.75)
    """
    values, flags = to_numpy(scores).astype(np.float64), to_numpy(is_positive)
    if values.ndim != 1 or values.shape != flags.shape or not values.size:
        raise InputError(
            "scores and is_positive must be non-empty vectors of equal length; got shapes "
            f"{values.shape} and {flags.shape}."
        )
    if np.isnan(values).any():
        raise InputError("scores has NaN in row {row}.", row_index=np.isnan(values).argmax())
    if flags.dtype.kind not in "biuf" or not np.isin(flags, (0, 1)).all():
        raise InputError("is_positive must be bool or 0/1, as in y == 'fraud'.")
    negated, steps = np.unique(-values, return_inverse=True)
    selected, positives = np.bincount(steps).cumsum(), np.bincount(steps, flags).cumsum()
    negatives = selected - positives
    return ThresholdCurve(
        thresholds=-negated,
        selection_rate=selected / len(values),
        precision=positives / selected,
        recall=divide_or_nan(positives, positives[-1]),
        false_positive_rate=divide_or_nan(negatives, negatives[-1]),
    )
