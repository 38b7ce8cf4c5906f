"""Checks of per-row inputs: labels, groups and weights."""

from collections import Counter
from collections.abc import Hashable
from difflib import get_close_matches

import numpy as np
from numpy.typing import ArrayLike

from svckit._utils.arrays import to_numpy
from svckit.validation._columns import as_class_array, check_classes, get_column_names, infer_dtype
from svckit.validation._errors import InputError, UnknownClassError
from svckit.validation._types import ClassesLike, LabelsLike


def encode_labels(
    y: LabelsLike,
    n_classes: int,
    classes: ClassesLike | None = None,
    n_rows: int | None = None,
    *,
    unknown_label: Hashable = None,
) -> np.ndarray:
    """Return the column index of each label.

    Parameters
    ----------
    y : array-like of shape (n,) or (n, n_classes)
        Class names, column indices or one-hot rows. A Series is read by position, and a one-hot
        table by its column names. A text label without an exact match is compared ignoring case
        and surrounding spaces, and must then match exactly one class.
    n_classes : int
        The number of classes.
    classes : array-like of shape (n_classes,) or mapping, optional
        The class names in column order.
    n_rows : int, optional
        The required number of labels.
    unknown_label : str or int, optional
        If given, this label and every label that is not a class get the index `n_classes`.

    Returns
    -------
    ndarray of shape (n,), int64

    Examples
    --------
    >>> encode_labels(["dog", "cat", "DOG"], 2, classes=["cat", "dog"]).tolist()
    [1, 0, 1]
    """
    values = _as_label_vector(y, n_classes, classes)
    is_index_vector = classes is None and values.dtype == np.int64 and len(values) == n_rows
    # Negative values are large as unsigned integers, so one reduction checks both bounds.
    if (
        is_index_vector
        and n_rows
        and unknown_label is None
        and values.view(np.uint64).max() < n_classes
    ):
        return values
    if n_rows is not None and len(values) != n_rows:
        raise InputError(
            f"Found {n_rows} rows but {len(values)} labels. Give exactly one label for each row.",
            parameter="y",
        )
    if unknown_label is not None:
        indices = np.full(len(values), n_classes)
        is_known = values.astype(object) != unknown_label
        labels = _check_label_values(values, is_known)
        indices[is_known] = _find_indices(labels, n_classes, classes, allow_unknown=True)
        indices[(indices < 0) | (indices > n_classes)] = n_classes
        return indices
    labels = _check_label_values(values)
    indices = _find_indices(labels, n_classes, classes)
    if len(indices) and (indices.min() < 0 or indices.max() >= n_classes):
        is_unknown = (indices < 0) | (indices >= n_classes)
        if labels.dtype.kind != "U" and np.array_equal(indices, labels):
            raise _make_range_error(indices, is_unknown, n_classes)
        raise _make_name_error(labels, is_unknown, check_classes(classes, n_classes))
    return indices


def factorize_labels(
    y: LabelsLike, classes: ClassesLike | None = None
) -> tuple[np.ndarray, np.ndarray | None]:
    """Encode training labels, where no matrix of logits defines the number of classes.

    Parameters
    ----------
    y : array-like of shape (n,) or (n, K)
        Class names, class indices or one-hot rows.
    classes : array-like of shape (K,) or mapping, optional
        The class names. By default the sorted distinct text labels, or the column names of a
        one-hot table.

    Returns
    -------
    indices : ndarray of shape (n,), int64
    classes : ndarray of shape (K,) or None
        None for integer labels without `classes`, which are returned unchanged.
    """
    if classes is None and (names := get_column_names(y)) is not None and len(names) > 1:
        classes = names
    if classes is None:
        y = labels = _check_label_values(_as_label_vector(y, None, None))
        if labels.dtype.kind != "U":
            return encode_labels(labels, int(labels.max(initial=0)) + 1), None
        classes = np.unique(labels)
    names = as_class_array(classes)
    return encode_labels(y, len(names), names), check_classes(names, len(names))


def check_groups(groups: ArrayLike, n_rows: int) -> np.ndarray:
    """Return one group, a number or a name, per row."""
    values = to_numpy(groups).reshape(-1)
    if len(values) != n_rows:
        raise InputError(
            f"Found {n_rows} rows but {len(values)} groups. Give one for each row.",
            parameter="groups",
        )
    if (is_missing := _find_missing(values)).any():
        raise InputError(
            "The group in row {row} is missing. Assign such rows to a separate group.",
            row_index=is_missing.argmax(),
            parameter="groups",
        )
    return infer_dtype(values)


def check_weights(weights: ArrayLike, n_rows: int) -> np.ndarray:
    """Return one finite, non-negative weight per row."""
    values = to_numpy(weights).astype(np.float64).reshape(-1)
    if len(values) != n_rows:
        raise InputError(
            f"Found {n_rows} rows but {len(values)} weights. Give one for each row.",
            parameter="weights",
        )
    if (is_invalid := ~((values >= 0) & (values < np.inf))).any():
        raise InputError(
            f"The weight in row {{row}} is {values[is_invalid][0]}; weights must be finite and not "
            "negative.",
            row_index=is_invalid.argmax(),
            parameter="weights",
        )
    return values


def _as_label_vector(
    y: LabelsLike, n_classes: int | None, classes: ClassesLike | None
) -> np.ndarray:
    """Return one label per row, decoding one-hot rows."""
    values = to_numpy(y)
    if isinstance(y, list | tuple) and values.dtype.kind == "U":
        values = np.array(y, dtype=object)  # keeps NaN and integers distinct from text
    if values.ndim < 2 or values.shape[1:] == (1,):
        return values.reshape(-1)
    # `get_dummies` sorts the classes and omits absent ones, so its names take precedence.
    names = get_column_names(y, None if classes is None else as_class_array(classes))
    if names is not None and names.dtype.kind == "U" and not _has_names(classes):
        names = None
    width = values.shape[1] if n_classes is None or names is not None else n_classes
    values = infer_dtype(values)
    if values.shape[1:] != (width,) or values.dtype.kind not in "biuf":
        raise InputError(
            f"The labels have shape {values.shape}. Give one label per row, or one-hot rows of "
            f"{width} columns.",
            parameter="y",
        )
    if (is_invalid := (np.count_nonzero(values, axis=1) != 1) | (values.max(axis=1) != 1)).any():
        raise InputError(
            "The labels have a column per class, but row {row} is not one-hot. Give each row one "
            "true class; soft and multi-label targets are not supported.",
            row_index=is_invalid.argmax(),
            parameter="y",
        )
    return values.argmax(axis=1) if names is None else names[values.argmax(axis=1)]


def _has_names(classes: ClassesLike | None) -> bool:
    if classes is None:
        return False
    names = as_class_array(classes)
    return names.dtype.kind not in "biuf" or not (names == np.arange(len(names))).all()


def _find_missing(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind not in "OT":
        return values != values
    # Comparing pandas.NA gives NA, which is not a bool.
    return np.array([item is None or str(item == item) != "True" for item in values.tolist()], bool)


def _check_label_values(values: np.ndarray, selected: np.ndarray | None = None) -> np.ndarray:
    """Reject missing labels, and convert the selected ones to text or numbers."""
    if values.dtype.kind in "fOT" and (is_missing := _find_missing(values)).any():
        raise InputError(
            f"The label in row {{row}} is {values[is_missing][0]}, a missing value. Drop the rows "
            "that have no label.",
            row_index=is_missing.argmax(),
            parameter="y",
        )
    labels = infer_dtype(values if selected is None else values[selected])
    return labels if labels.dtype.kind in "biuf" else labels.astype(str, copy=False)


def _find_indices(
    labels: np.ndarray, n_classes: int, classes: ClassesLike | None, allow_unknown: bool = False
) -> np.ndarray:
    """Return column indices; those of unknown labels are out of range."""
    if not len(labels):
        return np.zeros(0, dtype=np.int64)
    if labels.dtype.kind == "U":
        return _search_text(labels, check_classes(classes, n_classes).astype(str, copy=False))
    if classes is None:
        return _as_integers(labels)
    names = check_classes(classes, n_classes)
    if names.dtype.kind in "biuf":
        return _search(labels, names) if _has_names(names) else _as_integers(labels)
    if labels.dtype.kind == "b" and (by_name := _search_text(labels.astype(str), names)).min() >= 0:
        return by_name
    integers = _as_integers(labels)
    if names.dtype.kind != "U" or not np.char.isdecimal(names).all():
        return integers
    # With names such as "7", a number may be a name or an index.
    by_name = _search(integers, names.astype(np.float64))
    are_valid_indices = integers.min() >= 0 and integers.max() < n_classes
    if by_name.min() < 0:
        return by_name if allow_unknown and not are_valid_indices else integers
    if are_valid_indices and (by_name != integers).any():
        raise InputError(
            "The class names are digits, so these labels could be names or column positions. "
            "Pass y.astype(str) if they are names, or classes[y] if they are positions.",
            parameter="y",
        )
    return by_name


def _as_integers(labels: np.ndarray) -> np.ndarray:
    if (
        labels.dtype.kind == "f"
        and (is_invalid := np.isinf(labels) | (labels != labels.round())).any()
    ):
        raise InputError(
            f"The label in row {{row}} is {labels[is_invalid][0]}, which is continuous. Labels "
            "must be integers or class names.",
            row_index=is_invalid.argmax(),
            parameter="y",
        )
    return labels.astype(np.int64, copy=False)


def _search(labels: np.ndarray, names: np.ndarray) -> np.ndarray:
    """Return the index of each label in `names`, or -1."""
    order = np.argsort(names)
    indices = order[np.searchsorted(names[order], labels).clip(max=len(names) - 1)]
    return np.where(names[indices] == labels, indices, -1)


def _search_text(labels: np.ndarray, names: np.ndarray) -> np.ndarray:
    indices = _search(labels, names)
    if (is_unmatched := indices < 0).any():
        keys = [str(name).strip().casefold() for name in names.tolist()]
        key_counts = Counter(keys)
        index_by_key = {key: index for index, key in enumerate(keys) if key_counts[key] == 1}
        indices[is_unmatched] = [
            index_by_key.get(label.strip().casefold(), -1)
            for label in labels[is_unmatched].tolist()
        ]
    return indices


def _make_range_error(labels: np.ndarray, is_unknown: np.ndarray, n_classes: int) -> InputError:
    label = labels[is_unknown][0]
    if label < 0:
        problem = (
            f"negative ({label}). If it marks a row to ignore, drop those rows (keep = y >= 0)"
        )
    else:
        problem = f"{label}, out of range for {n_classes} classes (0 to {n_classes - 1}). "
        if labels.min() >= 1 and labels.max() == n_classes:
            problem += "The labels look 1-based: subtract 1"
        else:
            problem += "If the labels are ids, list them in column order with classes="
    return UnknownClassError(
        f"The label in row {{row}} is {problem}. {_format_unknown_count(labels, is_unknown)}",
        row_index=is_unknown.argmax(),
        parameter="y",
    )


def _make_name_error(labels: np.ndarray, is_unknown: np.ndarray, names: np.ndarray) -> InputError:
    label = labels[is_unknown][0].item()
    if not _has_names(names):
        hint = "Name the columns, in their order, with classes=."
    elif closest := get_close_matches(str(label), names.astype(str).tolist(), n=1):
        hint = f"Did you mean {closest[0]!r}?"
    else:
        examples = ", ".join(map(repr, names[:5].tolist())) + (", ..." if len(names) > 5 else "")
        hint = f"The classes are {examples}."
    return UnknownClassError(
        f"The label in row {{row}} is {label!r}, an unknown class. {hint} "
        f"{_format_unknown_count(labels, is_unknown)}",
        row_index=is_unknown.argmax(),
        parameter="y",
    )


def _format_unknown_count(labels: np.ndarray, is_unknown: np.ndarray) -> str:
    return (
        f"{np.count_nonzero(is_unknown):,} of {len(labels):,} labels, with "
        f"{len(np.unique(labels[is_unknown])):,} distinct values, have no column."
    )
