"""Class names, and the correspondence between named columns and classes."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from svckit._utils.arrays import to_numpy
from svckit.validation._errors import ColumnMismatchError, InputError
from svckit.validation._types import ClassesLike


def check_classes(classes: ClassesLike | None, n_classes: int) -> np.ndarray:
    """Return one distinct name per column.

    Parameters
    ----------
    classes : array-like of shape (n_classes,), mapping or None
        The names in column order, or an ``id2label`` or ``label2id`` mapping. A repeated text name
        gets its column index appended, as in ``"crane [134]"``.
    n_classes : int
        The number of classes.

    Returns
    -------
    ndarray of shape (n_classes,)
        The names; the column indices if `classes` is None.
    """
    if classes is None:
        return np.arange(n_classes)
    names = as_class_array(classes)
    if names.shape != (n_classes,):
        raise InputError(
            f"classes has {names.size} names for {n_classes} classes. Give a list that names every "
            "column in order, including the classes that have no label.",
            parameter="classes",
        )
    name_list = names.tolist()
    if len(set(name_list)) == n_classes:
        return names
    counts = Counter(name_list)
    if names.dtype.kind != "U":
        name, count = counts.most_common(1)[0]
        raise InputError(
            f"The class {name!r} is listed {count} times. Give each column a distinct name.",
            parameter="classes",
        )
    # ImageNet has two classes called "crane".
    return np.array(
        [f"{name} [{index}]" if counts[name] > 1 else name for index, name in enumerate(name_list)]
    )


def as_class_array(classes: ClassesLike) -> np.ndarray:
    """Convert names or an ``id2label`` or ``label2id`` mapping to an array in column order."""
    if isinstance(classes, Mapping):
        indices = [str(index) for index in range(len(classes))]  # JSON keys are text
        for keys, values in ((classes, classes.values()), (classes.values(), classes)):
            names_by_index = dict(zip(map(str, keys), values, strict=True))
            if names_by_index.keys() == set(indices):
                return np.array([names_by_index[index] for index in indices])
    elif (names := infer_dtype(to_numpy(classes))).ndim:
        return names
    raise InputError(
        "classes must be a list of names in column order, or a mapping from the column indices "
        f"0, 1, ... to names; got a {type(classes).__name__} that is neither.",
        parameter="classes",
    )


def infer_dtype(values: np.ndarray) -> np.ndarray:
    """Convert an object or string array to the fixed-width type of its elements."""
    if values.dtype.kind in "OT":
        values = np.array(values.tolist())
    return np.char.decode(values) if values.dtype.kind == "S" else values


def get_column_names(X: object, fitted: np.ndarray | None = None) -> np.ndarray | None:
    """Return the column names of a table.

    Parameters
    ----------
    X : object
        A pandas, polars or Arrow table, or any other input.
    fitted : ndarray, optional
        The column names seen in `fit`. If they are a permutation of 0, 1, ..., the default names
        0, 1, ... of `X` count as names too.

    Returns
    -------
    ndarray or None
        None if `X` is not a table or has only default names.
    """
    if isinstance(X, np.ndarray) or not hasattr(X, "columns"):
        return None
    names = list(getattr(X, "column_names", X.columns))
    if names == list(range(len(names))) and (fitted is None or set(fitted) != set(names)):
        return None
    return np.array(names)


def match_columns(names: np.ndarray, expected: np.ndarray) -> np.ndarray | None:
    """Match column names to expected names, compared as text.

    Parameters
    ----------
    names, expected : ndarray of shape (K,)
        The names of the columns, and the names in the required order.

    Returns
    -------
    ndarray of shape (K,) or None
        The indices that put the columns in the expected order; None if the names differ.
    """
    actual, expected = np.asarray(names).astype(str), np.asarray(expected).astype(str)
    actual_order, expected_order = (
        np.argsort(actual, stable=True),
        np.argsort(expected, stable=True),
    )
    if not np.array_equal(actual[actual_order], expected[expected_order]):
        return None
    return actual_order[np.argsort(expected_order)]


def check_column_order(
    names: np.ndarray | None, classes: np.ndarray, fitted: np.ndarray | None = None
) -> None:
    """Reject columns that are the classes in another order, or differ from those seen in `fit`.

    Parameters
    ----------
    names : ndarray or None
        The result of `get_column_names`.
    classes : ndarray of shape (K,)
        The class names.
    fitted : ndarray, optional
        The column names seen in `fit`.

    Raises
    ------
    ColumnMismatchError
    """
    if names is None:
        return
    expected = np.asarray(classes if fitted is None else fitted).astype(str)
    order = match_columns(names, expected)
    if order is None and fitted is not None:
        actual = names.astype(str)
        raise ColumnMismatchError(
            "The columns are not those seen in fit. "
            f"Missing: {np.setdiff1d(expected, actual)[:5].tolist()}; "
            f"new: {np.setdiff1d(actual, expected)[:5].tolist()}. Pass the same columns."
        )
    if order is not None and (is_moved := order != np.arange(len(order))).any():
        index = is_moved.argmax()
        raise ColumnMismatchError(
            f"The columns are in another order than the classes: column {index} is "
            f"{str(names[index])!r}, where {str(expected[index])!r} is expected. Reorder them by "
            "name, as with X[classes]."
        )
