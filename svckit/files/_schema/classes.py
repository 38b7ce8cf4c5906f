"""Select and name the class columns of a table with one column per class."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from svckit.files._errors import ClassMismatchError, ReadError, format_names, format_option
from svckit.files._options import ReadOptions
from svckit.files._schema import names
from svckit.files._schema.columns import Column, exclude_columns, select_columns
from svckit.files._schema.derived import drop_derived_columns
from svckit.files._schema.names import Template
from svckit.files._schema.probabilities import are_probabilities, find_probability_columns

_OUTER_COLUMN_COUNT = 20


def select_class_columns(columns: list[Column], patterns: Sequence[str]) -> list[Column]:
    """Return the columns that `class_columns` selects. Wildcards skip evident metadata."""
    found = dict.fromkeys(c for pattern in patterns for c in select_columns(columns, pattern))
    has_wildcard = any("*" in pattern for pattern in patterns)
    return [column for column in found if not (has_wildcard and _is_metadata(column))]


def match_class_columns(columns: list[Column], options: ReadOptions) -> list[Column]:
    """Return the columns named after the expected classes; an empty list if any is missing."""
    numeric = [column for column in columns if column.is_numeric or column.kind == "empty"]
    header = [column.name for column in numeric]
    for expected in (list(options.fitted_columns), options.expected_names):
        if (template := names.find_template(header, expected)) is None:
            continue
        if template.priority == 2 and template != Template() and "".join(expected).isdecimal():
            continue  # any numbered series, such as 'feature_0', matches class indices
        candidates = [column for column in numeric if template.matches(column.name)]
        indices = names.match_names((template.strip(c.name) for c in candidates), expected)
        matched = [column for column, index in zip(candidates, indices, strict=True) if index >= 0]
        # Affixed integer columns such as 'is_cat' are one-hot labels.
        are_scores = template == Template() or any(column.kind == "float" for column in matched)
        if len(matched) == len(expected) and are_scores:
            _check_unmatched(matched, exclude_columns(numeric, matched), options)
            return matched
    return []


def _check_unmatched(matched: list[Column], others: list[Column], options: ReadOptions) -> None:
    """Reject further columns that may be classes of a different model."""
    others = [c for c in others if c.kind == "float" and not names.is_metadata_name(c.name)]
    others = [column for column in others if column.name not in options.keep_columns]
    others = [c for c in others if not names.is_label_score_name(c.name)]
    if not others:
        return
    stems = {_get_stem(column.name) for column in matched}
    if (len(stems) == 1 and len(matched) > 1) or names.get_template(matched[0].name) != Template():
        others = [column for column in others if _get_stem(column.name) in stems]
    elif are_probabilities(matched):
        return
    elif options.is_in_memory and not options.fitted_columns:  # classes= is the selection
        others = others if are_probabilities(matched + others) else []
    if others:
        raise ClassMismatchError(
            f"column {format_names(c.name for c in others)} is not one of the {len(matched)} "
            f"expected classes. If it is metadata, {options.exclusion_hint}."
        )


def infer_class_columns(
    columns: list[Column], label_names: list[str], has_header: bool, options: ReadOptions
) -> tuple[list[Column], bool]:
    """Return the class columns, and whether their names or sums identify them.

    `label_names` are the distinct labels. A column that one of them names is a class.
    """
    numeric = [column for column in columns if column.is_numeric]
    indices = names.match_names(label_names if has_header else [], [c.name for c in numeric])
    labeled = {numeric[index] for index in indices[indices >= 0]}
    columns = [c for c in columns if c in labeled or not _is_metadata(c)]
    columns = [c for c in columns if has_header or c.kind != "empty"]
    filled = [column for column in columns if column.kind != "empty"]
    if len(filled) < 2 and not any(c.kind == "float" or _is_typed_float(c) for c in filled):
        raise ReadError(
            "it has no columns of logits or probabilities. Pass a file of labels as "
            f"{format_option('labels')}, and one of class counts to load_counts (--counts)."
        )
    if (
        has_header
        and not labeled
        and (group := _find_template_group(columns, label_names, options))
    ):
        return drop_derived_columns(group, label_names, options), True
    probabilities = find_probability_columns(filled)
    if probabilities and labeled <= set(probabilities) and (has_header or probabilities == filled):
        return probabilities, True
    for candidates in (filled, [c for c in filled if c.name not in options.keep_columns]):
        if options.class_names is not None and len(candidates) == len(options.class_names) > 2:
            return candidates, True
    if len(columns) > 2 and sorted(label_names) == sorted(map(str, range(len(columns)))):
        return columns, True
    if len(columns) > 1:
        excluded = exclude_columns(filled, probabilities) if probabilities else []
        _reject_ambiguous_columns(columns, labeled, excluded, has_header, options)
    return columns, has_header and len({_get_stem(column.name) for column in columns}) == 1


def _is_typed_float(column: Column) -> bool:
    return pa.types.is_floating(column.values.type)


def _is_metadata(column: Column) -> bool:
    name = column.name
    if column.kind == "empty":
        return names.is_index_name(name) or names.is_label_name(name)
    if column.kind == "integer":
        return names.is_id_name(name) or names.is_metadata_name(name) or names.is_label_name(name)
    return column.kind != "float"


def _get_stem(name: str) -> Template | str:
    template = names.get_template(name)
    return re.sub(r"\d+", "#", name) if template == Template() else template


def _find_template_group(
    columns: list[Column], label_names: list[str], options: ReadOptions
) -> list[Column]:
    """Return the columns that share an affix such as 'logit_', if they must be the classes."""
    columns = [column for column in columns if not names.is_metadata_name(column.name)]
    floats = [column.name for column in columns if column.kind == "float"]
    are_named = len(label_names) > 1 and not all(name.isdecimal() for name in label_names)
    if are_named and (template := names.find_template(floats, label_names)):
        return [column for column in columns if template.matches(column.name)]
    groups = defaultdict(list)
    for column in columns:
        groups[names.get_template(column.name)].append(column)
    groups.pop(Template(), None)
    templates = [t for t, group in groups.items() if any(c.kind == "float" for c in group)]
    if not templates:
        return []
    best = min(templates, key=lambda t: (-len(groups[t]), t.priority))
    group = groups[best]
    class_names = {best.strip(column.name) for column in group}
    # 'logit_cat' and 'prob_cat' are one class. Other groups with explicit affixes are not metadata.
    for template in templates:
        own_names = {template.strip(column.name) for column in groups[template]}
        if template.priority <= best.priority < 2 and not own_names <= class_names:
            raise options.make_ambiguity_error(
                (c.name for c in groups[template]), f"its affix differs from {group[0].name!r}"
            )
    is_explicit = best.priority < 2 and " " not in "".join(best)  # unlike 'Probability theory'
    if len(group) == 1:
        is_binary = len(label_names) <= 2 and (is_explicit or class_names <= {*label_names})
        return group if is_binary or len(floats) == 1 else []
    other_count = sum(names.get_template(name) == Template() for name in floats)
    return group if is_explicit or len(group) > other_count or are_probabilities(group) else []


def _reject_ambiguous_columns(
    columns: list[Column],
    labeled: set[Column],
    excluded_by_sum: list[Column],
    has_header: bool,
    options: ReadOptions,
) -> None:
    has_floats = any(column.kind == "float" for column in columns)
    # A float matrix in memory, or a float in a few rows, may be integer-valued by chance.
    is_matrix = options.is_in_memory and all(map(_is_typed_float, columns))
    has_few_rows = has_header and len(columns[0].values) < 5
    integers = [
        column
        for column in columns
        if column.kind == "integer"
        and (has_floats or not (has_header or options.is_in_memory))
        and not (is_matrix or (has_few_rows and not pa.types.is_integer(column.values.type)))
    ]
    stems = [_get_stem(column.name) for column in columns]
    common_stem, count = Counter(stems).most_common(1)[0]
    outliers = [c for c, stem in zip(columns, stems, strict=True) if stem != common_stem]
    has_pattern = has_header and count > max(1, len(columns) / 2)
    affixed = [c for c in columns if len(columns) == 2 and isinstance(_get_stem(c.name), Template)]
    # Metadata is added at either end. Within a large vocabulary, 'weight' is a class.
    outer_columns = dict.fromkeys(columns[:_OUTER_COLUMN_COUNT] + columns[-_OUTER_COLUMN_COUNT:])
    for candidates, reason in (
        ([column for column in columns if column.kind == "empty"], "it is empty"),
        (integers, "it holds only integers"),
        (excluded_by_sum, "the other columns sum to one"),
        (
            [c for c in outer_columns if names.is_metadata_name(c.name)],
            "its name is usual for metadata",
        ),
        (outliers if has_pattern or len(affixed) == 1 else [], "it is named unlike the others"),
    ):
        if unlabeled := exclude_columns(candidates, labeled):
            raise options.make_ambiguity_error((column.name for column in unlabeled), reason)


def name_class_columns(
    columns: list[Column], known_names: list[str], options: ReadOptions
) -> tuple[list[Column], np.ndarray]:
    """Return the columns in class order, and the class names without their shared affixes.

    `known_names` are the expected classes or the labels, which show the affixes to remove.
    """
    header = [column.name for column in columns]
    repeated = [name for name, count in Counter(header).items() if count > 1]
    if repeated and not options.is_in_memory:
        raise ReadError(f"more than one column is named {format_names(repeated)}. Rename them.")
    template = None
    if not all(name.isdecimal() for name in known_names):
        template = names.find_template(header, known_names)
    if template is None or not all(map(template.matches, header)):
        templates = set(map(names.get_template, header))
        template = templates.pop() if len(templates) == 1 else Template()
    class_names = [template.strip(name) for name in header]
    numbers = names.parse_numbering(class_names)  # these often arrive sorted as text: 1, 10, 2
    order = range(len(columns)) if numbers is None else np.argsort(numbers)
    return [columns[i] for i in order], names.parse_class_names([class_names[i] for i in order])
