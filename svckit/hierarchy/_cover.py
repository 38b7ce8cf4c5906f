"""Nested sequences of label sets, each the union of a few tree nodes.

Arrays here have shape (K, n) in the tree's leaf order, so that every operation is vectorized over
the rows.
"""

import numpy as np

from svckit._utils.threads import split_row_blocks
from svckit.hierarchy._tree import ClassTree

_MAX_TABLE_VALUES = 1 << 21
# Step 0 uses the anchor price. The steps are fine near it, where the threshold is expected.
_LOG_PRICE_OFFSETS = 0.12 * np.arange(1, 9) ** 1.7
#: Step -LAST_STEP is the empty set, and step LAST_STEP the root.
LAST_STEP = len(_LOG_PRICE_OFFSETS) + 1


def select_best_cover(tree: ClassTree, gains: np.ndarray, max_nodes: int) -> np.ndarray:
    """Return the leaves of at most `max_nodes` disjoint nodes with the largest sum of `gains`.

    Nodes are intervals in post-order, so this is weighted interval scheduling.
    """
    max_nodes = min(max_nodes, len(gains))
    blocks = split_row_blocks(gains.shape[1], max_nodes * len(tree.starts), _MAX_TABLE_VALUES)
    covers = [_schedule_intervals(tree, gains[:, block], max_nodes) for block in blocks]
    return np.hstack(covers) if covers else np.zeros(gains.shape, dtype=bool)


def _schedule_intervals(tree: ClassTree, gains: np.ndarray, max_nodes: int) -> np.ndarray:
    node_gains, row_indices = tree.sum_leaves(gains), np.arange(gains.shape[1])
    predecessor_counts = np.searchsorted(tree.stops, tree.starts, side="right")
    # Entry i of table k is the best sum of at most k + 1 of the first i nodes.
    tables = np.zeros((max_nodes, len(node_gains) + 1, len(row_indices)))
    for count, table in enumerate(tables):
        table[1:] = node_gains + tables[count - 1][predecessor_counts] if count else node_gains
        np.maximum.accumulate(table, axis=0, out=table)

    boundaries = np.zeros((len(gains) + 1, len(row_indices)), dtype=np.int8)
    limits = np.full(len(row_indices), len(node_gains))
    for table in tables[::-1]:
        nodes = (table >= table[limits, row_indices]).argmax(axis=0) - 1
        is_used = nodes >= 0
        boundaries[tree.starts[nodes], row_indices] += is_used
        boundaries[tree.stops[nodes], row_indices] -= is_used
        limits = predecessor_counts[nodes] * is_used
    return boundaries[:-1].cumsum(axis=0, dtype=np.int8).view(bool)


def count_entry_steps(
    tree: ClassTree,
    values: np.ndarray,
    price: float,
    max_nodes: int,
    step_range: tuple[int, int] = (-LAST_STEP, LAST_STEP),
    leaves: np.ndarray | None = None,
) -> np.ndarray:
    """Return the first step whose set contains each leaf.

    The set of a step maximizes the sum of `values` minus a price per leaf, subject to containing
    the sets of all lower steps. `step_range` and `leaves` (one per row) skip work: the result is
    then exact only for comparisons with the steps in that range, and for those leaves.
    """
    anchor = select_best_cover(tree, values - price, max_nodes)
    steps = np.where(anchor, 0, 1).astype(np.int8)
    for direction, count in ((-1, -step_range[0]), (1, step_range[1])):
        cover, active = anchor, np.arange(values.shape[1])
        for offset in _LOG_PRICE_OFFSETS[: max(0, count)]:
            # Going down, only the leaves in the cover can change; going up, only those outside.
            is_open = cover if direction < 0 else ~cover
            is_active = (
                is_open.any(axis=0)
                if leaves is None
                else is_open[leaves[active], np.arange(len(active))]
            )
            active, is_open = active[is_active], is_open[:, is_active]
            step_price = price * np.exp(-direction * offset)
            # This exceeds every attainable sum, so it fixes the other leaves.
            fixed_gain = direction * (2 + step_price * len(values))
            gains = np.where(is_open, values[:, active] - step_price, fixed_gain)
            cover = select_best_cover(tree, gains, max_nodes)
            steps[:, active] += direction * (cover if direction < 0 else ~cover).view(np.int8)
    return steps
