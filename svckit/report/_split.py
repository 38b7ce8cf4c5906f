"""Divide the rows among method selection, calibration and testing."""

from typing import Any, NamedTuple

import numpy as np

from svckit._blocks.identity import RowIdentity, identify_hashes
from svckit._fitting import splitting
from svckit.comparison._data import read_model_data
from svckit.files import LogitsData
from svckit.validation import LabelsLike, RandomStateLike, factorize_labels, resolve_seed

_SELECTION_FRACTION = 0.2
# A selection on fewer rows is dominated by noise, and further rows are more useful in other parts.
_MIN_SELECTION_ROWS = 200
_MAX_SELECTION_ROWS = 10_000
# In a split by class, smaller classes give no row to the selection.
_MIN_CLASS_ROWS = 3


class RowSplit(NamedTuple):
    """The row indices of three disjoint parts.

    Attributes
    ----------
    choose : ndarray
        The rows that select the method.
    calibrate : ndarray
        The rows that the reported predictor is fitted on.
    test : ndarray
        The rows that it is evaluated on.
    """

    choose: np.ndarray
    calibrate: np.ndarray
    test: np.ndarray

    @property
    def deploy(self) -> np.ndarray:
        """The rows that may calibrate the final predictor: all but those of the selection."""
        return np.union1d(self.calibrate, self.test)


def split_rows(
    y: LogitsData | LabelsLike,
    *,
    by_class: bool = False,
    test: bool = True,
    random_state: RandomStateLike = 0,
    **input_options: Any,
) -> RowSplit:
    """Split rows into the three parts of a report.

    A fifth of the rows select the method (at most 10,000, and none if that is under 200). Half of
    the others calibrate, and half test.

    Parameters
    ----------
    y : LogitsData, or array-like of shape (n,)
        Logits with their labels give the split of `make_report`, which keeps duplicated rows
        together and does not depend on the row order. Labels alone are split by row index.
    by_class : bool, default=False
        Divide each class in these proportions, except that a class with under three rows gives
        none to the selection. This is valid for class-wise coverage only.
    test : bool, default=True
        If False, the test rows are separate, and all rows outside the selection calibrate.
    random_state : int, Generator, RandomState or None, default=0
        Seeds the split.
    **input_options
        ``classes``, ``train_counts``, ``logit_prior``, ``unknown_label``, ``input_type`` and
        ``check_columns``, as given to `make_report`.

    Returns
    -------
    RowSplit

    Examples
    --------
    >>> [len(part) for part in split_rows(range(2000))]
    [400, 800, 800]
    """
    if isinstance(y, LogitsData):
        data = read_model_data(y, None, None, None, **input_options)
        identity, labels = data.identity, data.rows.labels
    else:
        labels = factorize_labels(y)[0]
        identity = identify_hashes(np.arange(len(labels)))
    return split_observations(
        identity, labels if by_class else None, test, resolve_seed(random_state)
    )


def split_observations(
    identity: RowIdentity, stratify: np.ndarray | None, has_test_part: bool, seed: int
) -> RowSplit:
    count = identity.observation_count
    selection_count = min(int(_SELECTION_FRACTION * count), _MAX_SELECTION_ROWS)
    selection_count *= selection_count >= _MIN_SELECTION_ROWS
    test_count = (count - selection_count) / 2 if has_test_part else 0
    # The selection lies between the other two, so that a small class reaches both of those.
    proportions = [count - selection_count - test_count, selection_count, test_count]
    parts = splitting.split_rows(identity, proportions, seed, stratify)
    if stratify is not None:
        classes = np.unique(stratify, return_inverse=True)[1]
        is_small = np.bincount(classes, identity.is_distinct)[classes] < _MIN_CLASS_ROWS
        halves = splitting.split_rows(identity, [1, has_test_part], seed, stratify)
        parts = np.where(is_small, 2 * halves, parts)
    return RowSplit(*(np.flatnonzero(parts == index) for index in (1, 0, 2)))
