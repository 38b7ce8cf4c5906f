"""Softmax arithmetic in row blocks, and the optimizer that the fits share."""

__lazy_modules__ = ["scipy.optimize"]

from collections.abc import Callable

import numpy as np
from scipy.optimize import minimize

from svckit._blocks.dataset import RowDataset
from svckit._utils.threads import map_blocks, split_row_blocks
from svckit.validation._logits import LogitMatrix

# Masks are also written as -1e4, -1e9 or the dtype's minimum.
MAX_MASKED_LOGIT = -5e3
# exp() of much less than this is subnormal in float32, which is slow.
MIN_EXPONENT = -60.0
# Several temporaries of this many values fit in the CPU cache together.
SMALL_BLOCK_VALUES = 1 << 16

type Objective = Callable[[np.ndarray], tuple[float, np.ndarray]]


def to_dataset(z: np.ndarray, labels: np.ndarray | None = None) -> RowDataset:
    return RowDataset(LogitMatrix(z, are_probabilities=False), labels)


def get_true_logits(z: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return z[np.arange(len(z)), labels]


def sum_rows(values: np.ndarray) -> np.ndarray:
    """Sum each row; several times faster than ``sum(axis=1)`` when rows are short."""
    return np.einsum("ij->i", values)


def dot_rows(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", left, right)


def sum_blocks(function: Callable[[slice], np.ndarray], n_rows: int, n_columns: int) -> np.ndarray:
    """Sum the results of `function` over row blocks, holding few of them at a time."""

    def sum_group(group: slice) -> np.ndarray:
        first, *others = blocks[group]
        return sum(map(function, others), function(first))

    blocks = split_row_blocks(n_rows, n_columns, SMALL_BLOCK_VALUES)
    group_size = max(4, len(blocks) // 32)
    return np.sum(map_blocks(sum_group, len(blocks), 1, block_values=group_size), axis=0)


def exponentiate_in_place(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Overwrite `logits` with their unnormalized softmax; return its row sums and log-sum-exp."""
    tops = logits.max(axis=1)
    logits -= tops[:, None]
    np.maximum(logits, MIN_EXPONENT, out=logits)
    totals = sum_rows(np.exp(logits, out=logits))
    return totals, np.log(totals, dtype=np.float64) + tops


def compute_mean_softmax(
    z: np.ndarray, scale: float | np.ndarray = 1.0, offset: float | np.ndarray = 0.0
) -> tuple[float, np.ndarray]:
    """Return the mean log-sum-exp and the mean softmax of the rows of ``scale * z + offset``."""

    def sum_block(rows: slice) -> np.ndarray:
        with np.errstate(over="ignore"):
            mass = np.multiply(z[rows], scale, dtype=np.float64)
        mass += offset
        totals, log_totals = exponentiate_in_place(mass)
        return np.append((1 / totals) @ mass, log_totals.sum())

    means = sum_blocks(sum_block, *z.shape) / len(z)
    return float(means[-1]), means[:-1]


def minimize_scaled(
    objective: Objective, start: np.ndarray, curvature: np.ndarray, **options: float
) -> np.ndarray:
    """Run L-BFGS in units where `curvature`, an estimate of the Hessian's diagonal, is 1.

    Head and tail classes differ in curvature by orders of magnitude, so this saves most passes.
    """
    unit = 1 / np.sqrt(curvature)

    def evaluate_rescaled(step: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = objective(start + unit * step.reshape(start.shape))
        return value, (gradient * unit).ravel()

    result = minimize(
        evaluate_rescaled, np.zeros(start.size), jac=True, method="L-BFGS-B", options=options
    )
    return start + unit * result.x.reshape(start.shape)
