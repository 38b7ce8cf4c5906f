"""Find the label column of a table, and match its values to the class names."""

import numpy as np
import pyarrow as pa

from svckit.files._errors import ReadError, format_names, format_option
from svckit.files._options import ReadOptions
from svckit.files._schema import names
from svckit.files._schema.columns import (
    Column,
    convert_to_numpy,
    exclude_columns,
    get_columns,
    get_index_name,
    select_columns,
)


def find_label_column(columns: list[Column], requested: str | None) -> Column | None:
    if requested is not None:
        found = select_columns(columns, requested)
    else:
        found = [c for c in columns if names.is_label_name(c.name) and _can_be_labels(c)]
        found = _drop_redundant_labels(found, columns)
    if len(found) > 1:
        raise _make_choice_error(found)
    return found[0] if found else None


def _drop_redundant_labels(found: list[Column], columns: list[Column]) -> list[Column]:
    """Of an index column and a name column of the same labels, keep the one the header fits."""
    if sorted(column.kind for column in found) != ["integer", "text"]:
        return found
    indices, text = sorted(found, key=lambda column: column.kind)
    pairs = set(zip(indices.values.to_pylist(), text.values.to_pylist(), strict=True))
    if not len(pairs) == len(indices.values.unique()) == len(text.values.unique()):
        return found
    template = names.find_template([c.name for c in columns], [str(name) for _, name in pairs])
    return [indices if template is None else text]


def _can_be_labels(column: Column) -> bool:
    if column.kind == "list":
        first = column.values[0].as_py() or []
        return set(first) <= {0, 1} and sum(first) == 1 and (len(first) != 2 or _is_label(column))
    return column.is_discrete


def _is_label(column: Column) -> bool:
    """Tell two one-hot values from the ranked indices of two classes, which are named 'labels'."""
    return names.normalize_name(column.name) != "labels"


def _make_choice_error(columns: list[Column]) -> ReadError:
    return ReadError(
        f"any of {format_names(c.name for c in columns)} could be the labels. Choose with "
        f"{format_option('label_column')}."
    )


def read_labels(column: Column) -> np.ndarray:
    column.check_no_nulls()
    if column.kind == "list":
        return column.to_matrix()
    return (
        convert_to_numpy(column.values)
        if pa.types.is_floating(column.values.type)
        else column.to_array()
    )


def read_one_hot_labels(columns: list[Column], class_names: np.ndarray | None) -> np.ndarray | None:
    """Return the labels that one-hot columns encode, or None if there are no such columns."""
    columns = [column for column in columns if column.is_discrete]
    expected = [] if class_names is None else [str(name) for name in class_names]
    header = [column.name for column in columns]
    template = names.find_template(header, expected) or names.Template()
    indices = names.match_names(map(template.strip, header), expected)
    if (indices >= 0).sum() > 1:
        columns = [column for column, index in zip(columns, indices, strict=True) if index >= 0]
    if len(columns) < 2 or any(len(column.values.unique()) > 2 for column in columns):
        return None
    matrix = np.array([names.match_labels(column.to_array(), None) for column in columns])
    if matrix.dtype.kind not in "biu" or not ((matrix == 0) | (matrix == 1)).all():
        return None
    if (invalid := np.flatnonzero(matrix.sum(axis=0) != 1)).size:
        raise ReadError(f"data row {invalid[0] + 1} is not one-hot. Give each row one true class.")
    if class_names is not None and len(columns) == (indices >= 0).sum():
        return class_names[indices[indices >= 0][matrix.argmax(axis=0)]]
    header = [column.name for column in columns]
    numbers = names.parse_numbering(header)
    if numbers is None and class_names is not None and class_names.dtype.kind == "U":
        return np.array(header)[matrix.argmax(axis=0)]
    return matrix[slice(None) if numbers is None else np.argsort(numbers)].T


def read_label_table(
    table: pa.Table, class_names: np.ndarray | None, options: ReadOptions
) -> tuple[np.ndarray, Column | None]:
    """Return the labels of a table that holds no logits, and its id column if it has one."""
    columns = [column for column in get_columns(table) if column.kind != "empty"]
    columns = [c for c in columns if c.name not in options.key_columns]
    label = find_label_column(columns, options.label_column)
    id_name = options.id_column or get_index_name(table)
    ids = [c for c in columns if c.name == id_name or (c.is_unique and names.is_id_name(c.name))]
    ids.sort(key=lambda column: (column.name != id_name, names.is_index_name(column.name)))
    if not ids and len(columns) > 1 and columns[0].is_unique:
        ids = columns[:1] if len(columns) == 2 or columns[0].kind == "text" else []
    ids = exclude_columns(ids, [label])
    others = exclude_columns(columns, ids)
    if label is None and (labels := read_one_hot_labels(others, class_names)) is not None:
        return labels, next(iter(ids), None)
    if label is None and not others:
        raise ReadError(
            f"only its column {format_names(c.name for c in ids)} has values. Fill in the labels."
        )
    if label is None and len(others) > 1:
        raise _make_choice_error(others)
    if not ids and len(columns) == 2 and label is not None:
        ids = [column for column in exclude_columns(columns, [label]) if column.is_unique]
    return read_labels(label or others[0]), next(iter(ids), None)
