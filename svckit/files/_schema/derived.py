"""Detect statistics, and the scores of other models, among columns named like classes."""

import numpy as np

from svckit.files._options import ReadOptions
from svckit.files._schema import names
from svckit.files._schema.columns import Column, convert_to_numpy, exclude_columns
from svckit.files._schema.probabilities import are_probabilities, find_probability_columns

_MIN_ROW_COUNT = 10
_SAMPLE_ROW_COUNT = 2000


def drop_derived_columns(
    columns: list[Column], label_names: list[str], options: ReadOptions
) -> list[Column]:
    """Return the classes among columns with a shared affix, without those such as 'prob_true'."""
    if len(columns) < 3:
        return columns
    template = names.find_template([column.name for column in columns], label_names)
    class_names = [(template or names.get_template(c.name)).strip(c.name) for c in columns]
    is_labeled = names.match_names(class_names, label_names) >= 0
    candidates = [
        column
        for column, name, has_rows in zip(columns, class_names, is_labeled, strict=True)
        if not has_rows and not name.isdecimal()
    ]
    if not candidates or are_probabilities(columns):
        return columns
    probabilities = find_probability_columns(columns)
    if probabilities and set(exclude_columns(columns, probabilities)) <= set(candidates):
        return probabilities
    columns = exclude_columns(columns, _find_copied_columns(candidates, columns))
    unnumbered = [c for c in columns if not any(map(str.isdecimal, c.name))]
    numbered = [c.name for c in exclude_columns(columns, unnumbered)]
    outliers = sorted(column.name for column in set(unnumbered) & set(candidates))
    if outliers and len(numbered) > len(outliers) and names.parse_numbering(numbered) is not None:
        raise options.make_ambiguity_error(outliers, "the other columns are numbered")
    return columns


def _find_copied_columns(candidates: list[Column], columns: list[Column]) -> list[Column]:
    """Return the columns that repeat, in each row, the value of a varying other column."""
    sample = np.array([column.sample for column in columns])
    ordered = np.sort(sample, axis=0)
    is_tied = ordered[1:] == ordered[:-1]
    tie_counts = is_tied.sum(axis=0)
    # Many ties come from rounding, as in the half-precision logits of a large vocabulary.
    if len(tie_counts) < _MIN_ROW_COUNT or not 1 <= tie_counts.min() <= tie_counts.mean() <= 4:
        return []
    first_ties = set(ordered[1:, 0][is_tied[:, 0]])
    return [
        column
        for column in candidates
        if column.sample[0] in first_ties
        and len(np.unique(column.sample)) > 0.9 * len(tie_counts)
        and ((is_equal := sample == column.sample).sum(axis=0) > 1).all()
        and is_equal.all(axis=1).sum() == 1
    ]


def check_not_repeated_scores(
    columns: list[Column], labels: np.ndarray | None, options: ReadOptions
) -> None:
    """Reject the columns of several binary models, such as 'prob_xgboost' and 'prob_forest'."""
    if labels is None or labels.shape != (len(columns[0].values),) or len(columns) < 2:
        return
    label_names = [name.casefold() for name in names.list_distinct_labels(labels)]
    if label_names not in (["0", "1"], ["false", "true"]):
        return
    is_numbered = names.parse_numbering([column.name for column in columns]) is not None
    if is_numbered or any(column.numbers is None for column in columns):
        return
    rows = slice(None, None, len(labels) // _SAMPLE_ROW_COUNT + 1)
    is_positive = names.match_labels(labels[rows], None) == 1
    scores = [convert_to_numpy(column.numbers)[rows] for column in columns]
    with np.errstate(all="ignore"):
        correlations = np.corrcoef([is_positive, *scores])
    # The scores of two classes move in opposite directions; those of two models move together.
    are_informative = correlations[0, 1:].min() > max(0.2, 4 / np.sqrt(len(is_positive)))
    if are_informative and correlations[1:, 1:].min() > 0.5:
        reason = "each rises with the positive label, as the scores of several models do"
        raise options.make_ambiguity_error((column.name for column in columns), reason)
