"""Match the classes of a file or table to the expected ones."""

from dataclasses import replace

import numpy as np

from svckit.files._data import CLASS_FIELDS, LogitsData
from svckit.files._errors import ClassMismatchError, format_names
from svckit.files._options import ReadOptions
from svckit.files._schema.names import find_template, match_labels, match_names, parse_numbering
from svckit.validation import check_classes

_AGREEMENT_ROW_COUNT = 5000


def order_classes(data: LogitsData, options: ReadOptions) -> LogitsData:
    """Reorder the classes of `data` as `options.class_names`, or name them if they have no name."""
    expected = options.class_names
    if data.columns and sorted(data.columns) == sorted(options.fitted_columns):
        order = match_names(options.fitted_columns, data.columns)
        if data.columns != tuple(options.fitted_columns):
            data = _reorder_classes(data, order)
        has_same_count = expected is not None and len(expected) == data.n_classes
        return replace(data, class_names=expected if has_same_count else None)
    if expected is None:
        return data
    own_names = [] if data.class_names is None else [str(name) for name in data.class_names]
    expected_names = options.expected_names
    # A predictor appends the column index to repeated names, such as ImageNet's two cranes.
    if own_names and expected_names in (
        own_names,
        check_classes(own_names, len(own_names)).tolist(),
    ):
        return replace(data, class_names=expected)
    template = find_template(own_names, expected_names)
    order = match_names(
        expected_names, [template.strip(n) for n in own_names] if template else own_names
    )
    if len(own_names) == len(expected) and (np.sort(order) == np.arange(len(order))).all():
        _check_label_indices(data, order)
        return replace(_reorder_classes(data, order), class_names=expected)
    are_indices = expected_names == [str(index) for index in range(len(expected))]
    is_numbered = parse_numbering(own_names) is not None
    is_unmatched = (order < 0).all() and not options.fitted_columns
    if (
        not own_names
        or (is_numbered and (order < 0).all())
        or (is_unmatched and options.is_in_memory)
        or (are_indices and not options.fitted_columns)
    ):
        if len(expected) == data.n_classes:
            return replace(_rename_labels(data, expected), class_names=expected)
        if options.is_in_memory:  # an ensemble has several columns per class
            return replace(data, class_names=None)
        raise ClassMismatchError(
            f"it has {data.n_classes} classes, but {len(expected)} are expected."
        )
    missing = [name for name, index in zip(expected_names, order, strict=True) if index < 0]
    unexpected = np.delete(own_names, order[order >= 0])
    raise ClassMismatchError(
        f"its classes are not the expected ones (missing: {format_names(missing) or 'none'}; "
        f"unexpected: {format_names(unexpected) or 'none'}). Name each class once. If a column "
        f"is not a class, {options.exclusion_hint}."
    )


def _rename_labels(data: LogitsData, expected: np.ndarray) -> LogitsData:
    """Translate labels that use the names being replaced, such as 'LABEL_0' or numbers from 1."""
    if data.labels is None or data.class_names is None or data.labels.ndim != 1:
        return data
    if not np.isin(data.labels, data.class_names).all():
        return data
    sorter = np.argsort(data.class_names)
    indices = sorter[np.searchsorted(data.class_names, data.labels, sorter=sorter)]
    return data if (indices == data.labels).all() else replace(data, labels=expected[indices])


def _has_label_indices(data: LogitsData) -> bool:
    if data.labels is None or data.class_names is None or data.labels.ndim != 1:
        return False
    return data.labels.dtype.kind in "biuf" and data.class_names.dtype.kind == "U"


def _check_label_indices(data: LogitsData, order: np.ndarray) -> None:
    """Index labels refer to their own table's columns. Reject those that follow another order."""
    if not _has_label_indices(data) or data.logits.shape[1:] != order.shape:
        return
    labels = np.asarray(data.labels).astype(np.int64)
    if has_better_agreement(data, order.take(labels, mode="clip"), labels):
        raise ClassMismatchError(
            "its labels are indices that follow the order of the expected classes instead of that "
            "of its own columns. Use class names as labels, or reorder the columns."
        )


def has_better_agreement(data: LogitsData, labels: np.ndarray, baseline: np.ndarray) -> bool:
    """Return whether the top labels match `labels` significantly more often than `baseline`.

    This is McNemar's test at five standard deviations. Labels without a column never match.
    """
    rows = slice(None, None, len(data.logits) // _AGREEMENT_ROW_COUNT + 1)
    logits = np.asarray(data.logits[rows])
    labels, baseline = (_encode_known_labels(y[rows], data) for y in (labels, baseline))
    if data.n_classes == 2:  # by rank, as a rare class may never be the top label
        columns = logits.reshape(len(logits), -1)
        scores = columns[:, 0] if columns.shape[1] == 1 else columns[:, 1] - columns[:, 0]
        predicted = scores.argsort().argsort() >= np.count_nonzero(labels != 1)
    else:
        predicted = logits.argmax(axis=1)
    gains = (predicted == labels).astype(int) - (predicted == baseline)
    return bool(gains.sum() > 5 * np.sqrt(np.count_nonzero(gains)))


def _encode_known_labels(labels: np.ndarray, data: LogitsData) -> np.ndarray:
    labels = match_labels(
        labels.astype(str) if labels.dtype == object else labels, data.class_names
    )
    if labels.ndim == 2:
        return labels.argmax(axis=1)
    if data.class_names is not None and np.isin(labels, data.class_names).any():
        return match_names(labels.astype(str), data.class_names.astype(str).tolist())
    return np.full(len(labels), -1) if labels.dtype.kind == "U" else labels


def _reorder_classes(data: LogitsData, order: np.ndarray) -> LogitsData:
    assert data.class_names is not None
    if (order == np.arange(len(order))).all():
        return data
    if data.logits.shape[1:] != order.shape:
        first, second = map(str, data.class_names)
        raise ClassMismatchError(
            f"its single column is for class {second!r}, but {first!r} is expected."
        )
    changes: dict = {name: a[order] for name, a in data.arrays().items() if name in CLASS_FIELDS}
    if data.labels is not None and data.labels.shape == data.logits.shape:
        changes["labels"] = data.labels[:, order]
    elif data.labels is not None and _has_label_indices(data):
        if not np.isin(data.labels, np.arange(len(order))).all():
            raise ClassMismatchError(
                f"its labels must be column indices from 0 to {len(order) - 1}."
            )
        changes["labels"] = data.class_names[data.labels.astype(np.int64)]
    columns = data.columns and tuple(data.columns[index] for index in order)
    return replace(data, **changes, logits=data.logits[:, order], columns=columns)
