"""The monitored statistics of a row, and their discretization."""

import numpy as np

from svckit._blocks.dataset import RowDataset
from svckit._blocks.rows import Rows
from svckit._utils.arrays import gather_columns, to_numpy
from svckit.monitoring._martingale import BIN_COUNT

CLASS_STATISTICS = ("predicted_class", "true_class")
LABEL_STATISTICS = ("true_class", "true_label_score")


def compute_statistics(dataset: RowDataset) -> dict[str, np.ndarray]:
    """Return each statistic's (n,) values; those of the label only if `dataset` has labels.

    Larger values are the direction in which a model usually degrades.
    """

    def compute_block(rows: Rows, _: slice) -> dict[str, np.ndarray]:
        columns = {
            "confidence": rows.top_surprisal,
            "max_logit": -rows.top,
            "predicted_class": rows.xp.argmax(rows.logits, axis=1),
        }
        if rows.labels is not None:
            columns["true_class"] = rows.labels
            # The label after the last column is the unknown class, which has no probability.
            gaps = gather_columns(rows.gaps, rows.labels % rows.n_classes) + rows.top_surprisal
            columns["true_label_score"] = rows.xp.where(rows.labels < rows.n_classes, gaps, np.inf)
        return {name: to_numpy(column).ravel() for name, column in columns.items()}

    blocks = dataset.map(compute_block)
    return {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}


def fit_bins(name: str, values: np.ndarray, n_classes: int) -> np.ndarray:
    """Return the bin of each class, or the bin edges, from rows that are not in the reference."""
    if name not in CLASS_STATISTICS:
        distinct = np.unique(np.quantile(values, np.linspace(0, 1, BIN_COUNT - 1), method="lower"))
        distinct = distinct[np.isfinite(distinct)].astype(np.float64)
        # Just above the values, so that rounding noise cannot move a repeated value across an edge.
        return distinct + 1e-5 * np.abs(distinct)
    # Common classes come first and get a bin each, and the rare ones share bins.
    shares = np.bincount(values, minlength=n_classes) + 0.5
    order = np.argsort(-shares, stable=True)
    bins = np.empty(n_classes, dtype=np.int64)
    bins[order] = (shares[order].cumsum() - shares[order]) / shares.sum() * BIN_COUNT
    return np.argsort(order) if n_classes <= BIN_COUNT else bins


def assign_bins(name: str, values: np.ndarray, bins: np.ndarray) -> np.ndarray:
    return bins[values] if name in CLASS_STATISTICS else np.searchsorted(bins, values)
