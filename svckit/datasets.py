"""A small long-tailed example that needs no download."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

from svckit.files import LogitsData

_NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


def load_long_tailed_digits(random_state: int = 0) -> LogitsData:
    """Train on a long-tailed part of scikit-learn's digits, and return logits for held-out rows.

    A logistic regression sees 100 images of "zero", falling exponentially to 2 of "nine". The
    returned rows have a long tail too, from about 120 rows of a class to 20.

    Parameters
    ----------
    random_state : int, default=0
        Seeds the choice of training and returned rows.

    Returns
    -------
    LogitsData
        With logits, labels, class names and training counts.

    Examples
    --------
    >>> data = load_long_tailed_digits()
    >>> data.train_counts.tolist()
    [100, 65, 42, 27, 18, 11, 7, 5, 3, 2]
    """
    images, digits = load_digits(return_X_y=True)
    rng = np.random.default_rng(random_state)
    train_counts = np.geomspace(100, 2, 10).round().astype(np.int64)
    test_counts = np.geomspace(160, 20, 10).round().astype(np.int64)
    train_rows: list[int] = []
    test_rows: list[int] = []
    for digit, (train_count, test_count) in enumerate(zip(train_counts, test_counts, strict=True)):
        rows = rng.permutation(np.flatnonzero(digits == digit))
        train_rows.extend(rows[:train_count])
        test_rows.extend(rows[train_count : train_count + test_count])
    rows = rng.permutation(test_rows)
    model = LogisticRegression(alpha=1 / 0.3).fit(images[train_rows] / 16, digits[train_rows])
    return LogitsData(
        logits=model.decision_function(images[rows] / 16),
        labels=digits[rows],
        class_names=np.array(_NAMES),
        train_counts=train_counts,
    )
