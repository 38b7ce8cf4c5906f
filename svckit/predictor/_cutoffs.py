"""Express the sets of a binary predictor as probability cut-offs."""

__lazy_modules__ = ["scipy.special"]

import numpy as np
from scipy.special import expit

from svckit._blocks.dataset import RowDataset
from svckit.predictor._selector import SetSelector
from svckit.validation._logits import LogitMatrix

_MAX_LOG_ODDS = 750.0  # the probability is 0 or 1 in float64 from here on
_GRID_SIZE = 2001
_REFINEMENT_COUNT = 3


def find_probability_cutoffs(selector: SetSelector) -> np.ndarray | None:
    """Return, for both classes, the lowest model probability at which the class is in the set.

    Return None if the sets are not a monotone function of that probability. A class that is in
    no set has the cut-off infinity.
    """
    schema = selector.schema
    is_binary = len(schema.output_classes) == 2 and schema.width <= 2
    if not is_binary or selector.threshold is None or schema.requested_type == "raw":
        return None
    cutoffs = []
    for column in (0, 1):
        log_odds = np.sinh(np.linspace(-1, 1, _GRID_SIZE) * np.arcsinh(_MAX_LOG_ODDS))
        is_member = _test_membership(selector, column, log_odds)
        if (is_member[:-1] > is_member[1:]).any():
            return None
        # An adjuster with a scale per class also depends on the sum of two free logits.
        if schema.width == 2 and (not schema.are_probabilities or schema.row_total is None):
            shifted = _test_membership(selector, column, log_odds, shift=-3.0)
            if np.count_nonzero(shifted != is_member) > 0:
                return None
        if is_member.all() or not is_member.any():
            cutoffs.append(0.0 if is_member[0] else np.inf)
            continue
        for _ in range(_REFINEMENT_COUNT):
            index = is_member.argmax()
            log_odds = np.linspace(log_odds[index - 1], log_odds[index], _GRID_SIZE // 20)
            is_member = _test_membership(selector, column, log_odds)
        # The lower end of the bracket, so that rounding can only add coverage.
        cutoffs.append(expit(log_odds[is_member.argmax() - 1]))
    return np.array(cutoffs)


def _test_membership(
    selector: SetSelector, column: int, log_odds: np.ndarray, shift: float = 0.0
) -> np.ndarray:
    """Return whether `column` is in the set where it has these log-odds."""
    margins = log_odds if column else -log_odds
    logits = np.column_stack([np.zeros_like(margins), margins]) + shift
    if selector.schema.are_probabilities:
        logits -= np.logaddexp(0, margins)[:, None]
    dataset = selector.attach_parts(RowDataset(LogitMatrix(logits, are_probabilities=False)))
    return dataset.compute_matrix(selector.select, 2, "bool")[:, column]
