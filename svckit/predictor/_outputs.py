"""Convert the sets of a dataset to lists, sparse arrays, tables and reports, block by block."""

__lazy_modules__ = ["pandas", "scipy.sparse"]

from itertools import pairwise

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from svckit._blocks.dataset import RowDataset
from svckit._blocks.identity import identify_rows
from svckit._blocks.rows import Rows
from svckit._utils.arrays import count_true, gather_columns, to_numpy
from svckit._utils.typing import Array
from svckit.calibration import Calibration
from svckit.evaluation import Report
from svckit.predictor._selector import SetSelector


def list_labels(selector: SetSelector, dataset: RowDataset) -> list[list]:
    """Return the class names in each set, in descending order of probability."""
    columns, starts = _collect_members(selector, dataset, is_ranked=True)
    names = selector.schema.output_classes[columns].tolist()
    return [names[start:end] for start, end in pairwise(starts.tolist())]


def build_sparse_sets(selector: SetSelector, dataset: RowDataset, is_ranked: bool) -> csr_array:
    """Return the sets as a CSR array, holding only one dense block per thread."""
    columns, starts = _collect_members(selector, dataset, is_ranked)
    shape = len(dataset), len(selector.schema.output_classes)
    return csr_array((np.ones(len(columns), dtype=bool), columns, starts), shape=shape)


def _collect_members(
    selector: SetSelector, dataset: RowDataset, is_ranked: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the columns in all the sets, and the n + 1 offsets that delimit the rows."""
    width = len(selector.schema.output_classes)
    column_bits = width.bit_length()

    def collect_block(rows: Rows, _: slice) -> tuple[np.ndarray, np.ndarray]:
        row_indices, columns = np.divmod(np.flatnonzero(to_numpy(selector.select(rows))), width)
        if is_ranked:
            # Non-negative floats order as their bits do, so one integer sort replaces a lexsort.
            keys = selector.compute_order(rows)[row_indices, columns].view(np.int32) & 0x7FFFFFFF
            columns |= (row_indices << 31 | keys) << column_bits
            columns.sort()
            columns &= (1 << column_bits) - 1
        return columns, np.bincount(row_indices, minlength=rows.n_rows)

    initial = np.zeros(0, dtype=np.int64), np.zeros(1, dtype=np.int64)
    columns, sizes = map(np.concatenate, zip(initial, *dataset.map(collect_block), strict=True))
    return columns, sizes.cumsum()


def build_explanation(
    selector: SetSelector, dataset: RowDataset, max_excluded: int | None
) -> pd.DataFrame:
    """Return the table of `SetPredictor.explain`."""
    classes = selector.schema.output_classes
    is_raw = selector.schema.requested_type == "raw"

    def explain_block(rows: Rows, block: slice) -> tuple[np.ndarray, ...]:
        sets = to_numpy(selector.select(rows))
        order = np.argsort(selector.compute_order(rows), axis=1, stable=True)
        is_member = np.take_along_axis(sets, order, axis=1)
        limit = len(classes) if max_excluded is None else max_excluded
        row_indices, ranks = np.nonzero(is_member | ((~is_member).cumsum(axis=1) <= limit))
        cells = row_indices, order[row_indices, ranks]
        probabilities = np.full(sets.shape, np.nan)
        if not is_raw:
            logits = to_numpy(rows.logits).astype(np.float64)
            weights = np.exp(logits - to_numpy(rows.top))
            probabilities[:, : rows.n_classes] = weights / weights.sum(axis=1, keepdims=True)
        p_values = np.full(len(ranks), np.nan)
        if has_p_values:
            p_values = to_numpy(selector.compute_p_values(rows))[cells]
        return row_indices + block.start, cells[1], probabilities[cells], p_values, sets[cells]

    calibration = getattr(selector.calibration, "distinct", selector.calibration)
    has_p_values = type(calibration).p_values is not Calibration.p_values
    empty = tuple(np.zeros(0, dtype) for dtype in (int, int, float, float, bool))
    arrays = map(np.concatenate, zip(empty, *dataset.map(explain_block), strict=True))
    columns = dict(zip(("row", "label", "probability", "p_value", "in_set"), arrays, strict=True))
    return pd.DataFrame(columns | {"label": pd.Index(classes).take(columns["label"])})


def evaluate_sets(selector: SetSelector, dataset: RowDataset) -> Report:
    """Return the report of a labeled dataset, holding two numbers per row."""
    assert dataset.labels is not None

    def measure_block(rows: Rows) -> Array:
        sets = selector.select(rows)
        sizes = count_true(sets)
        hits = rows.xp.astype(gather_columns(sets, rows.labels), sizes.dtype)
        return rows.xp.concat([hits, sizes], axis=1)

    hits, sizes = dataset.collect(measure_block).T
    return selector.make_report(hits, sizes, dataset.labels, identify_rows(dataset).ids)
