"""Statistics of class counts, and groups of classes by count."""

from typing import NamedTuple

import numpy as np

from svckit.validation import CountsLike, align_counts
from svckit.validation._counts import get_keys_and_values

SHOT_GROUPS = ("many", "medium", "few")


class CountSummary(NamedTuple):
    """The result of `count_summary`.

    Attributes
    ----------
    n_classes, n_empty_classes : int
        The number of classes, and of those with a count of zero.
    mean, std, imbalance_factor, gini : float
        Statistics of the counts.
    """

    n_classes: int
    n_empty_classes: int
    mean: float
    std: float
    imbalance_factor: float
    gini: float


def imbalance_factor(counts: CountsLike) -> float:
    """Divide the largest class count by the smallest that is not zero.

    Parameters
    ----------
    counts : array-like of shape (K,) or mapping
        The number of rows of each class.

    Returns
    -------
    float

    Examples
    --------
    >>> imbalance_factor([500, 50, 5, 0])
    100.0
    """
    values = check_counts(counts)
    return float(values.max() / values[values > 0].min())


def gini(counts: CountsLike) -> float:
    """Compute the Gini coefficient of class counts: 0 when balanced, and at most (K - 1) / K.

    Parameters
    ----------
    counts : array-like of shape (K,) or mapping
        The number of rows of each class.

    Returns
    -------
    float
    """
    values = np.sort(check_counts(counts))
    n_classes = len(values)
    weights = 2 * np.arange(1, n_classes + 1) - n_classes - 1
    return float(weights @ values / (n_classes * values.sum()))


def count_summary(counts: CountsLike) -> CountSummary:
    """Summarize class counts.

    Parameters
    ----------
    counts : array-like of shape (K,) or mapping
        The number of rows of each class.

    Returns
    -------
    CountSummary
    """
    values = check_counts(counts)
    return CountSummary(
        n_classes=len(values),
        n_empty_classes=int((values == 0).sum()),
        mean=float(values.mean()),
        std=float(values.std()),
        imbalance_factor=imbalance_factor(values),
        gini=gini(values),
    )


def shot_groups(train_counts: CountsLike, *, many: float = 100, few: float = 20) -> np.ndarray:
    """Assign each class to the "many", "medium" or "few" shot group.

    Parameters
    ----------
    train_counts : array-like of shape (K,) or mapping
        The number of training rows of each class.
    many : float, default=100
        A class with more training rows than this is many-shot.
    few : float, default=20
        A class with fewer training rows than this is few-shot.

    Returns
    -------
    ndarray of shape (K,)

    References
    ----------
    Liu, Miao, Zhan, Wang, Gong and Yu. "Large-Scale Long-Tailed Recognition in an Open World."
    CVPR 2019. https://arxiv.org/abs/1904.05160

    Examples
    --------
    >>> shot_groups([101, 100, 20, 19]).tolist()
    ['many', 'medium', 'medium', 'few']
    """
    if few > many:
        raise ValueError(f"few must not exceed many; got few={few} and many={many}.")
    counts = _check_row_counts(train_counts)
    return np.select([counts > many, counts < few], ["many", "few"], "medium")


def lvis_frequency_groups(image_counts: CountsLike) -> np.ndarray:
    """Assign each class to "rare" (up to 10 images), "common" (up to 100) or "frequent".

    Parameters
    ----------
    image_counts : array-like of shape (K,) or mapping
        The number of training images that contain each class.

    Returns
    -------
    ndarray of shape (K,)

    References
    ----------
    Gupta, Dollár and Girshick. "LVIS: A Dataset for Large Vocabulary Instance Segmentation."
    CVPR 2019. https://arxiv.org/abs/1908.03195
    """
    counts = _check_row_counts(image_counts)
    return np.select([counts > 100, counts > 10], ["frequent", "common"], "rare")


def read_counts(counts: CountsLike) -> tuple[np.ndarray, list]:
    """Return float64 counts and their classes. Keys keep their order unless they are indices."""
    keys, keyed_values = get_keys_and_values(counts) or ([], [])
    if set(keys) != set(range(len(keys))):
        return align_counts(keyed_values, name="counts").astype(np.float64), keys
    values = align_counts(counts, name="counts").astype(np.float64)
    return values, list(range(len(values)))


def check_counts(counts: CountsLike) -> np.ndarray:
    return read_counts(counts)[0]


def are_frequencies(counts: np.ndarray) -> bool:
    """Return whether `counts` are relative frequencies instead of numbers of rows."""
    return bool(counts.max() < 1)


def is_balanced(counts: np.ndarray) -> bool:
    return bool(counts.max() < 2 * counts.min())


def _check_row_counts(counts: CountsLike) -> np.ndarray:
    values = check_counts(counts)
    if are_frequencies(values):
        raise ValueError(
            "Groups are defined by numbers of training rows, but all counts are below 1. "
            "Multiply class frequencies by the size of the training set."
        )
    return values
