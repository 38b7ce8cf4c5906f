"""Read a class hierarchy, and store each node as an interval of leaves."""

__lazy_modules__ = ["pandas"]

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import Any

import numpy as np
import pandas as pd

from svckit._storage import Serializable, storable
from svckit.validation import InputError

type HierarchyLike = pd.DataFrame | pd.Series | Mapping[Any, Any]
#: A node is its name and its table column. The column is None in a child-to-parent mapping.
type Node = tuple[Hashable, Hashable]

ROOT_NAME = "any class"
_ROOT: Node = (ROOT_NAME, "root")


@storable("hierarchy.tree", "leaf_order", "starts", "stops", "names")
@dataclass
class ClassTree(Serializable):
    """The nodes in post-order. Node i contains the classes ``leaf_order[starts[i]:stops[i]]``.

    Of nodes with the same classes, only the most specific is kept. The last node is the root.
    """

    leaf_order: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    names: list[Hashable]

    def sum_leaves(self, values: np.ndarray) -> np.ndarray:
        """Sum (K, n) values in leaf order over each node, to shape (node count, n)."""
        cumulative = np.zeros((len(values) + 1, values.shape[1]))
        np.cumsum(values, axis=0, out=cumulative[1:])
        return cumulative[self.stops] - cumulative[self.starts]

    def list_nodes(self, sets: np.ndarray, probabilities: np.ndarray) -> list[list[Hashable]]:
        """Name the fewest nodes that make up each of the (n, K) sets, the most probable first."""
        sizes = self.stops - self.starts
        is_full = self.sum_leaves(sets.T[self.leaf_order]) == sizes[:, None]
        parents = np.full(len(sizes), len(sizes) - 1)
        first_descendants = np.searchsorted(self.stops, self.starts, side="right")
        for node in np.flatnonzero(sizes > 1)[::-1]:
            parents[first_descendants[node] : node] = node
        is_full[:-1] &= ~is_full[parents[:-1]]
        rows, nodes = np.nonzero(is_full.T)
        masses = self.sum_leaves(probabilities.T[self.leaf_order])[nodes, rows]
        names: list[list[Hashable]] = [[] for _ in sets]
        for index in np.argsort(-masses, stable=True):
            names[rows[index]].append(self.names[nodes[index]])
        return names


def make_tree(hierarchy: HierarchyLike, classes: np.ndarray) -> ClassTree:
    """Check `hierarchy`, and keep the part of it above `classes`."""
    parents, leaf_column = _read_edges(hierarchy, classes)
    try:
        TopologicalSorter({child: [parent] for child, parent in parents.items()}).prepare()
    except CycleError as error:
        cycle = " -> ".join(repr(name) for name, _ in error.args[1])
        raise _make_error(f"has a cycle: {cycle}. Remove one of these links") from None
    children: dict[Node, list[Node | int]] = defaultdict(list)
    for index, node in enumerate(_find_class_nodes(parents, leaf_column, classes)):
        # The class is a leaf below its own node, which may also have subclasses.
        child: Node | int = index
        while True:
            is_known = node in children
            children[node].append(child)
            if is_known or node == _ROOT:
                break
            child, node = node, parents.get(node, _ROOT)

    leaf_order: list[int] = []
    intervals: dict[tuple[int, int], Node] = {}
    stack: list[tuple[Node | int, int | None]] = [(_ROOT, None)]
    while stack:
        item, start = stack.pop()
        if isinstance(item, int):
            intervals[len(leaf_order), len(leaf_order) + 1] = classes[item].item(), "class"
            leaf_order.append(item)
        elif start is None:
            stack += [(item, len(leaf_order)), *((child, None) for child in children[item][::-1])]
        else:
            intervals.setdefault((start, len(leaf_order)), item)
    uses = Counter(name for name, _ in intervals.values())
    names = [
        name if uses[name] == 1 or stop - start == 1 else f"{name} ({column or 'group'})"
        for (start, stop), (name, column) in intervals.items()
    ]
    starts, stops = np.array(list(intervals)).T
    return ClassTree(np.array(leaf_order), starts, stops, names)


def _read_edges(hierarchy: HierarchyLike, classes: np.ndarray) -> tuple[dict[Node, Node], Hashable]:
    """Return the parent of each node, and the column of the classes."""
    table = hierarchy.to_pandas() if hasattr(hierarchy, "to_pandas") else hierarchy
    columns: list[Hashable]
    if isinstance(table, Mapping | pd.Series):
        paths, columns = list(table.items()), [None, None]
    elif isinstance(table, pd.DataFrame) and table.shape[1] > 1:
        paths, columns = table.to_numpy(dtype=object).tolist(), list(table.columns)
        inner_names = set(table.iloc[:, 0]) - set(classes.tolist())
        is_linked = len(columns) == 2 and inner_names & set(table.iloc[:, 1].dropna())
        if is_linked and table.iloc[:, 0].ne(table.iloc[:, 1]).all():
            columns = [None, None]  # a list of (child, parent) pairs
    else:
        raise _make_error(
            "must be a DataFrame with the class in its first column and one further column per "
            f"level, or a mapping from child to parent; got {type(hierarchy).__name__}"
        )
    parents: dict[Node, Node] = {}
    for path in paths:
        if not all(np.ndim(name) == 0 and isinstance(name, Hashable) for name in path):
            raise _make_error(f"gives {path[0]!r} the parents {path[1]!r}. Give it one parent")
        nodes = [
            (name, column)
            for name, column in zip(path, columns, strict=True)
            if not pd.isna(name) and name != ""
        ]
        for child, parent in zip(nodes, [*nodes[1:], _ROOT], strict=False):
            if parent == _ROOT and len(nodes) > 1:
                continue
            if parents.setdefault(child, parent) != parent:
                raise _make_error(
                    f"gives {child[0]!r} two parents, {parents[child][0]!r} and {parent[0]!r}. "
                    "Remove one, or give the two nodes different names"
                )
    return parents, columns[0]


def _find_class_nodes(
    parents: dict[Node, Node], leaf_column: Hashable, classes: np.ndarray
) -> list[Node]:
    """Match by text, since a table read from a file may hold class indices as strings."""
    nodes = {str(node[0]): node for node in [*parents.values(), *parents] if node[1] == leaf_column}
    if missing := [name for name in classes.tolist() if str(name) not in nodes]:
        has_names = not np.array_equal(classes, np.arange(len(classes)))
        hint = "Add them" if has_names else "Add them, or name the columns with classes="
        raise _make_error(
            f"lacks {len(missing)} of the {len(classes)} classes, such as {missing[0]!r}. {hint}"
        )
    return [nodes[str(name)] for name in classes.tolist()]


def _make_error(problem: str) -> InputError:
    return InputError(f"hierarchy {problem}.", parameter="hierarchy")
