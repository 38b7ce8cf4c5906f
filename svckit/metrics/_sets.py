"""Coverage, size and utility of prediction sets."""

from collections.abc import Sequence

import numpy as np

from svckit.metrics._arrays import compute_nan_mean, count_group_hits, divide_or_nan
from svckit.metrics._inputs import LabelSource
from svckit.metrics._set_inputs import SetsLike, count_members, read_members, read_sets
from svckit.validation import ClassesLike, check_number, check_rate

SIZE_STRATA = (1, 3, 10, 100, 1000)


def coverage(sets: SetsLike, y: LabelSource, *, classes: ClassesLike | None = None) -> float:
    """Compute marginal coverage: the fraction of rows whose set contains the true label.

    Parameters
    ----------
    sets : array-like of shape (n, K), or n lists of labels
        The prediction sets, in any form that `svckit.evaluate` accepts.
    y : array-like of shape (n,)
        The true labels, as column indices or class names.
    classes : array-like of shape (K,), optional
        The class name of each column.

    Returns
    -------
    float

    Examples
    --------
    >>> coverage([[0, 2], [1], []], [2, 1, 0])
    0.6666666666666666
    """
    hits = read_sets(sets, y, classes).get_hits()
    return int(np.count_nonzero(hits)) / len(hits)


def class_coverage(
    sets: SetsLike, y: LabelSource, *, classes: ClassesLike | None = None
) -> np.ndarray:
    """Compute the coverage of each class.

    Parameters
    ----------
    sets : array-like of shape (n, K), or n lists of labels
        The prediction sets, in any form that `svckit.evaluate` accepts.
    y : array-like of shape (n,)
        The true labels, as column indices or class names.
    classes : array-like of shape (K,), optional
        The class name of each column.

    Returns
    -------
    ndarray of shape (K,)
        NaN for a class without rows.
    """
    data = read_sets(sets, y, classes)
    return data.average_by_class(data.get_hits())


def macro_coverage(sets: SetsLike, y: LabelSource, *, classes: ClassesLike | None = None) -> float:
    """Compute the mean of the per-class coverages.

    Parameters
    ----------
    sets : array-like of shape (n, K), or n lists of labels
        The prediction sets, in any form that `svckit.evaluate` accepts.
    y : array-like of shape (n,)
        The true labels, as column indices or class names.
    classes : array-like of shape (K,), optional
        The class name of each column.

    Returns
    -------
    float
    """
    return compute_nan_mean(class_coverage(sets, y, classes=classes))


def set_sizes(sets: SetsLike) -> np.ndarray:
    """Count the labels in each set.

    Parameters
    ----------
    sets : array-like of shape (n, K), or n lists of labels
        The prediction sets, in any form that `svckit.evaluate` accepts.

    Returns
    -------
    ndarray of shape (n,)
    """
    return count_members(read_members(sets))


def mean_size(sets: SetsLike) -> float:
    """Compute the mean number of labels per set.

    Parameters
    ----------
    sets : array-like of shape (n, K), or n lists of labels
        The prediction sets, in any form that `svckit.evaluate` accepts.

    Returns
    -------
    float
    """
    members = read_members(sets)
    total = np.count_nonzero(members) if isinstance(members, np.ndarray) else members.nnz
    return int(total) / members.shape[0]


def macro_size(sets: SetsLike, y: LabelSource, *, classes: ClassesLike | None = None) -> float:
    """Compute the mean of the per-class mean set sizes.

    Parameters
    ----------
    sets : array-like of shape (n, K), or n lists of labels
        The prediction sets, in any form that `svckit.evaluate` accepts.
    y : array-like of shape (n,)
        The true labels, as column indices or class names.
    classes : array-like of shape (K,), optional
        The class name of each column.

    Returns
    -------
    float
    """
    data = read_sets(sets, y, classes)
    return compute_nan_mean(data.average_by_class(count_members(data.members)))


def singleton_rate(sets: SetsLike) -> float:
    """Compute the fraction of sets with exactly one label, correct or not.

    Parameters
    ----------
    sets : array-like of shape (n, K), or n lists of labels
        The prediction sets, in any form that `svckit.evaluate` accepts.

    Returns
    -------
    float
    """
    return float((set_sizes(sets) == 1).mean())


def empty_rate(sets: SetsLike) -> float:
    """Compute the fraction of sets with no label.

    Parameters
    ----------
    sets : array-like of shape (n, K), or n lists of labels
        The prediction sets, in any form that `svckit.evaluate` accepts.

    Returns
    -------
    float
    """
    return float((set_sizes(sets) == 0).mean())


def class_coverage_gap(
    sets: SetsLike, y: LabelSource, alpha: float, *, classes: ClassesLike | None = None
) -> float:
    """Compute the mean absolute difference between per-class coverage and ``1 - alpha``.

    The result is a fraction. It includes the sampling noise of classes with few test rows.

    Parameters
    ----------
    sets : array-like of shape (n, K), or n lists of labels
        The prediction sets, in any form that `svckit.evaluate` accepts.
    y : array-like of shape (n,)
        The true labels, as column indices or class names.
    alpha : float
        The target error rate.
    classes : array-like of shape (K,), optional
        The class name of each column.

    Returns
    -------
    float

    References
    ----------
    Ding, Angelopoulos, Bates, Jordan and Tibshirani. "Class-Conditional Conformal Prediction with
    Many Classes." NeurIPS 2023. https://arxiv.org/abs/2306.09335
    """
    coverages = class_coverage(sets, y, classes=classes)
    return compute_nan_mean(np.abs(compute_deficit(coverages, alpha)))


def under_coverage_gap(
    sets: SetsLike, y: LabelSource, alpha: float, *, classes: ClassesLike | None = None
) -> float:
    """Compute the mean over classes of ``max(0, 1 - alpha - coverage)``.

    Parameters
    ----------
    sets : array-like of shape (n, K), or n lists of labels
        The prediction sets, in any form that `svckit.evaluate` accepts.
    y : array-like of shape (n,)
        The true labels, as column indices or class names.
    alpha : float
        The target error rate.
    classes : array-like of shape (K,), optional
        The class name of each column.

    Returns
    -------
    float
    """
    coverages = class_coverage(sets, y, classes=classes)
    return compute_nan_mean(compute_deficit(coverages, alpha).clip(min=0))


def fraction_below_half(
    sets: SetsLike, y: LabelSource, *, classes: ClassesLike | None = None
) -> float:
    """Compute the fraction of classes whose coverage is strictly below 0.5.

    Parameters
    ----------
    sets : array-like of shape (n, K), or n lists of labels
        The prediction sets, in any form that `svckit.evaluate` accepts.
    y : array-like of shape (n,)
        The true labels, as column indices or class names.
    classes : array-like of shape (K,), optional
        The class name of each column.

    Returns
    -------
    float
    """
    return compute_fraction_below_half(class_coverage(sets, y, classes=classes))


def sscv(
    sets: SetsLike,
    y: LabelSource,
    alpha: float,
    *,
    strata: Sequence[int] = SIZE_STRATA,
    classes: ClassesLike | None = None,
) -> float:
    """Compute the size-stratified coverage violation.

    This is the largest absolute difference between ``1 - alpha`` and the coverage in a size bin.

    Parameters
    ----------
    sets : array-like of shape (n, K), or n lists of labels
        The prediction sets, in any form that `svckit.evaluate` accepts.
    y : array-like of shape (n,)
        The true labels, as column indices or class names.
    alpha : float
        The target error rate.
    strata : sequence of int, default=(1, 3, 10, 100, 1000)
        The largest size of each bin. One further bin contains all larger sets.
    classes : array-like of shape (K,), optional
        The class name of each column.

    Returns
    -------
    float

    References
    ----------
    Angelopoulos, Bates, Malik and Jordan. "Uncertainty Sets for Image Classifiers using Conformal
    Prediction." ICLR 2021. https://arxiv.org/abs/2009.14193
    """
    if np.ndim(strata) != 1 or (np.diff(strata) <= 0).any():
        raise ValueError(f"strata must be increasing sizes, such as (1, 3, 10); got {strata}.")
    data = read_sets(sets, y, classes)
    hits, row_counts = count_group_hits(
        data.get_hits(), count_members(data.members), data.members.shape[1] + 1
    )
    return compute_sscv(hits, row_counts, alpha, strata)


def u65(sets: SetsLike, y: LabelSource, *, classes: ClassesLike | None = None) -> float:
    """Compute utility-discounted accuracy: a correct singleton scores 1, a correct pair 0.65.

    Parameters
    ----------
    sets : array-like of shape (n, K), or n lists of labels
        The prediction sets, in any form that `svckit.evaluate` accepts.
    y : array-like of shape (n,)
        The true labels, as column indices or class names.
    classes : array-like of shape (K,), optional
        The class name of each column.

    Returns
    -------
    float

    References
    ----------
    Zaffalon, Corani and Mauá. "Evaluating Credal Classifiers by Utility-Discounted Predictive
    Accuracy." International Journal of Approximate Reasoning 53(8), 2012.
    """
    return _compute_discounted_accuracy(sets, y, classes, curvature=0.6)


def u80(sets: SetsLike, y: LabelSource, *, classes: ClassesLike | None = None) -> float:
    """Compute the variant of `u65` in which a correct pair scores 0.80.

    Parameters
    ----------
    sets : array-like of shape (n, K), or n lists of labels
        The prediction sets, in any form that `svckit.evaluate` accepts.
    y : array-like of shape (n,)
        The true labels, as column indices or class names.
    classes : array-like of shape (K,), optional
        The class name of each column.

    Returns
    -------
    float
    """
    return _compute_discounted_accuracy(sets, y, classes, curvature=1.2)


def decision_accuracy(
    sets: SetsLike, y: LabelSource, expert_share: float = 0.5, *, classes: ClassesLike | None = None
) -> np.ndarray:
    """Compute the per-class accuracy of a decision maker who selects one label from the set.

    Parameters
    ----------
    sets : array-like of shape (n, K), or n lists of labels
        The prediction sets, in any form that `svckit.evaluate` accepts.
    y : array-like of shape (n,)
        The true labels, as column indices or class names.
    expert_share : float, default=0.5
        The probability of an expert, who selects the true label whenever the set contains it.
        Otherwise the selection is uniform. With 1, the result is `class_coverage`.
    classes : array-like of shape (K,), optional
        The class name of each column.

    Returns
    -------
    ndarray of shape (K,)
        NaN for a class without rows.

    References
    ----------
    Ding, Fermanian and Salmon. "Conformal Prediction for Long-Tailed Classification." 2025.
    https://arxiv.org/abs/2507.06867
    """
    expert_share = check_number("expert_share", expert_share, 0, 1)
    data = read_sets(sets, y, classes)
    probability = expert_share + (1 - expert_share) / count_members(data.members).clip(min=1)
    return data.average_by_class(data.get_hits() * probability)


def compute_deficit(coverages: np.ndarray, alpha: float) -> np.ndarray:
    return 1 - check_rate("alpha", alpha) - coverages


def compute_fraction_below_half(coverages: np.ndarray) -> float:
    return float((coverages[~np.isnan(coverages)] < 0.5).mean())


def compute_sscv(
    hits: np.ndarray, row_counts: np.ndarray, alpha: float, strata: Sequence[int] = SIZE_STRATA
) -> float:
    """Compute `sscv` from the numbers of hits and of rows among the sets of size 0, 1, 2, ..."""
    sizes = np.flatnonzero(row_counts)
    bins = np.searchsorted(strata, sizes)
    coverages = divide_or_nan(np.bincount(bins, hits[sizes]), np.bincount(bins, row_counts[sizes]))
    return float(np.nanmax(np.abs(compute_deficit(coverages, alpha))))


def _compute_discounted_accuracy(
    sets: SetsLike, y: LabelSource, classes: ClassesLike | None, curvature: float
) -> float:
    data = read_sets(sets, y, classes)
    precision = data.get_hits() / count_members(data.members).clip(min=1)
    return float(((1 + curvature) * precision - curvature * precision**2).mean())
