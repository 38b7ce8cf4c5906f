"""Infer the schema of a table: labels, ids, and the layout of the scores."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from svckit.files._errors import ReadError, format_names, format_option
from svckit.files._options import ReadOptions
from svckit.files._schema import classes, names, ranked
from svckit.files._schema.columns import Column, convert_to_numpy, exclude_columns, select_columns
from svckit.files._schema.derived import check_not_repeated_scores
from svckit.files._schema.labels import (
    find_label_column,
    read_labels,
    read_one_hot_labels,
)
from svckit.files._schema.probabilities import are_probabilities
from svckit.files._schema.schema import Schema, stack_keys

_KEY_NAME = re.compile(
    r"(.+ )?(labels?|class(es)?|names?|ind(ex|ices|exes)|idxs?|preds?|predictions?|top ?k?)"
    r"|(top ?k?|class|label) ids?"
)
#: Labels that show which class is positive, in sorted order.
_BINARY_NAMES = (("no", "yes"), ("n", "y"), ("neg", "pos"), ("negative", "positive"))


def infer_schema(
    all_columns: list[Column],
    has_header: bool,
    options: ReadOptions,
    labels: np.ndarray | None = None,
) -> Schema:
    """Assign a role to each column, or raise an error that names the ambiguous ones.

    `labels` are those given separately from the table, in any order.
    """
    ignored = [
        c for pattern in options.ignore_columns for c in select_columns(all_columns, pattern)
    ]
    columns = exclude_columns(all_columns, ignored)
    label = None
    if options.read_labels or options.label_column is not None:
        label = find_label_column(columns, options.label_column)
    id_ = None if options.id_column is None else select_columns(columns, options.id_column)[0]
    key_columns = [column for column in columns if column.name in options.key_columns]
    columns = exclude_columns(columns, [label, id_, *key_columns])
    scores = classes.select_class_columns(columns, options.class_columns)
    keys: list[Column] = []
    if has_header and not scores:
        scores, keys = _find_ranked_columns(columns)
    if has_header and not scores:
        scores = classes.match_class_columns(columns, options)
    unselected = exclude_columns(columns, scores + keys)
    has_unexplained_columns = bool(scores) and any(c.kind == "float" for c in unselected)
    if not has_header:
        label, id_ = _find_unnamed_roles(unselected, label, id_, bool(scores))
    elif id_ is None:
        id_ = _find_id_column(sorted(unselected + key_columns, key=lambda column: column.index))
    schema = Schema(options, [], has_unexplained_columns=has_unexplained_columns)
    if id_ is not None:
        schema.id_index, schema.id_name = id_.index, id_.name if has_header else "id"
    if label is not None and options.read_labels:
        labels = schema.labels = read_labels(label)
    others = exclude_columns(columns, [label, id_])
    _assign_scores(schema, scores, keys, others, labels, has_header)
    if label is None and options.read_labels and schema.class_names is not None:
        unused = [column for column in others if column.index not in schema.score_indices]
        header = [column.name for column in unused]
        if names.find_template(header, [str(name) for name in schema.class_names]) is not None:
            schema.labels = read_one_hot_labels(unused, schema.class_names)
    return schema


def _assign_scores(
    schema: Schema,
    scores: list[Column],
    keys: list[Column],
    columns: list[Column],
    labels: np.ndarray | None,
    has_header: bool,
) -> None:
    options, label_names = schema.options, names.list_distinct_labels(labels)
    if not scores:
        scores, keys = _find_list_columns(columns, options)
    elif scores[0].kind == "list":
        keys = _find_list_keys(scores[0], columns)
    if not scores:
        unassigned = [column for column in columns if not _equals_labels(column, labels)]
        scores, is_verified = classes.infer_class_columns(
            unassigned, label_names, has_header, options
        )
        if has_header and options.class_names is None:
            check_not_repeated_scores(scores, labels, options)
        if not is_verified and options.class_names is None:
            schema.unverified_columns = tuple(column.name for column in scores)
    known_names = options.expected_names or label_names
    if keys:
        _assign_ranked_keys(schema, keys, labels)
    elif has_header and len(scores) > 1:
        scores, schema.class_names = classes.name_class_columns(scores, known_names, options)
        schema.header = tuple(column.name for column in scores)
    elif has_header and scores[0].kind != "list":
        _assign_binary_column(schema, scores[0], columns, known_names)
    schema.score_indices = [column.index for column in scores]


def _equals_labels(column: Column, labels: np.ndarray | None) -> bool:
    if labels is None or column.kind != "integer":
        return False
    return np.array_equal(convert_to_numpy(column.numbers), labels)


def _find_id_column(columns: list[Column]) -> Column | None:
    discrete = [column for column in columns if column.is_discrete]
    named = [column for column in discrete if names.is_id_name(column.name)]
    named.sort(key=lambda c: (names.is_index_name(c.name), names.normalize_name(c.name) != "id"))
    for column in discrete[:1]:
        has_role = names.is_label_name(column.name) or names.is_metadata_name(column.name)
        if column.kind == "text" and column.index == 0 and not has_role and column.is_unique:
            # Long text is content, and an array of it would be as wide as the longest value.
            lengths = pc.utf8_length(column.values.cast(pa.string()))
            named += [column] if pc.max(lengths).as_py() <= 255 else []
    return next(iter(named), None)


def _find_unnamed_roles(
    columns: list[Column], label: Column | None, id_: Column | None, has_selection: bool
) -> tuple[Column | None, Column | None]:
    """Without a header, a first column of unique values is the id, and one other the label."""
    discrete = [column for column in columns if column.is_discrete]
    floats = [column for column in columns if column.kind in ("float", "list")]
    if not floats and not has_selection:
        return label, id_
    if id_ is None and discrete and discrete[0].index == 0 and discrete[0].is_unique:
        has_few_rows = len(discrete[0].values) <= len(floats)  # labels need not repeat yet
        if label is not None or len(discrete) > 1 or not has_few_rows or discrete[0].kind == "text":
            id_ = discrete.pop(0)
    if are_probabilities(floats):  # a column of zeros is then a class that is never predicted
        discrete = [c for c in discrete if c.numbers is None or pc.max(c.numbers).as_py() != 0]
    return discrete[0] if label is None and len(discrete) == 1 else label, id_


def _find_list_columns(
    columns: list[Column], options: ReadOptions
) -> tuple[list[Column], list[Column]]:
    """Return the column of score lists, if any, and that of their classes if they are ranked."""
    lists = [
        c for c in columns if c.kind == "list" and pa.types.is_floating(c.values.type.value_type)
    ]
    named = [c for c in lists if names.is_output_name(c.name.rpartition(".")[2])]
    if named:
        priorities = [names.Template(column.name.casefold()).priority for column in named]
        named = [
            c for c, priority in zip(named, priorities, strict=True) if priority == min(priorities)
        ]
    elif sum(column.kind == "float" for column in columns) > 1:
        return [], []  # the lists are embeddings or boxes beside the class columns
    else:
        named = [c for c in lists if re.search(r"logit|prob|score|^1$|^values$", c.name.casefold())]
    if lists and len(named) != 1:
        raise options.make_ambiguity_error((c.name for c in named or lists), "it holds lists")
    for column in [] if named else columns:
        is_text = column.values.type == pa.string() and names.is_output_name(column.name)
        if is_text and re.match(r"(tensor\(|array\()?\[", column.values[0].as_py() or ""):
            raise ReadError(
                f"column {column.name!r} must hold complete lists of numbers such as [0.2, 0.8]. "
                "NumPy and PyTorch abbreviate printed arrays: call .tolist() before exporting."
            )
    return named, _find_list_keys(named[0], columns) if named else []


def _find_list_keys(scores: Column, columns: list[Column]) -> list[Column]:
    length = len(scores.values[0].as_py() or ())
    for column in columns:
        is_key_name = _KEY_NAME.fullmatch(names.normalize_name(column.name))
        if column is not scores and column.kind == "list" and is_key_name:
            first = column.values[0].as_py() or ()
            is_discrete = all(isinstance(key, str) or (key or 0) % 1 == 0 for key in first)
            is_sorted = (np.diff(Column(0, "", scores.values[:200]).to_matrix()) <= 0).all()
            # Two distinct values may be a one-hot label instead.
            is_one_hot = sorted(first) == [0, 1] and not is_sorted
            if len(first) == len(set(first)) == length and is_discrete and not is_one_hot:
                return [column]
    return []


def _find_ranked_columns(columns: list[Column]) -> tuple[list[Column], list[Column]]:
    """Return two series such as prob_1, prob_2 and class_1, class_2, if each row is sorted."""
    series = ranked.group_numbered_names([column.name for column in columns])
    groups = [[columns[index] for index in indices] for indices in series]
    for keys in (group for group in groups if all(column.is_discrete for column in group)):
        for scores in groups:
            if len(scores) == len(keys) and any(column.kind == "float" for column in scores):
                sample = np.array([column.sample for column in scores])
                first_keys = {column.values[0].as_py() for column in keys}
                is_sorted = (sample[:-1] >= sample[1:]).all() or (sample[:-1] <= sample[1:]).all()
                if is_sorted and len(first_keys) == len(keys):
                    return scores, keys
    for scores in groups:
        is_ranked = re.match(r"(top|rank) ?\d", names.normalize_name(scores[0].name))
        if is_ranked and all(column.kind == "float" for column in scores):
            raise ranked.make_rank_error()
    return [], []


def _assign_ranked_keys(schema: Schema, keys: list[Column], labels: np.ndarray | None) -> None:
    schema.key_indices = tuple(column.index for column in keys)
    first_row = stack_keys([Column(c.index, c.name, c.values[:1]) for c in keys])
    schema.key_values = ranked.find_ranked_classes(first_row, schema.options)
    class_names = schema.key_values.tolist()
    schema.class_names = names.parse_class_names(class_names)
    has_order = schema.options.class_names is not None or schema.class_names.dtype.kind != "U"
    if has_order or names.parse_numbering(class_names) is not None or labels is None:
        return
    if len(class_names) > 1 and names.match_labels(labels, schema.class_names).dtype.kind in "iufb":
        option = "classes=" if schema.options.is_in_memory else format_option("class_names")
        raise ReadError(
            f"the labels are indices, but its classes ({format_names(class_names, 3)}) are listed "
            f"by rank and have no order. Pass {option}, such as the model's id2label."
        )


def _assign_binary_column(
    schema: Schema, scores: Column, columns: list[Column], known_names: list[str]
) -> None:
    """Determine which class the single score column refers to."""
    values, options = scores.sample, schema.options
    is_probability = ((values >= 0) & (values <= 1)).all() and "logit" not in scores.name.casefold()
    predicted = [c for c in columns if c.is_discrete and names.is_predicted_label_name(c.name)]
    class_name = names.get_template(scores.name).strip(scores.name)
    index = names.match_names([class_name], known_names)[0]
    if known_names == ["0", "1"] and class_name.casefold() in ("neg", "negative", "false", "no"):
        index = 0
    is_top_score = is_probability and values.min() >= 0.5 and index < 0
    if predicted and is_top_score:
        # The score of one class cannot be at least 0.5 for both predictions.
        keys = stack_keys(predicted[:1])
        distinct = sorted({*map(str, np.unique(keys)), *known_names})
        if len(np.unique(keys)) > 1 or names.is_confidence_name(scores.name):
            if len(distinct) != 2:
                raise ranked.make_top_one_error(scores.name)
            schema.key_indices = (predicted[0].index,)
            schema.class_names = names.parse_class_names(distinct)
            schema.key_values = schema.class_names if keys.dtype.kind != "U" else np.array(distinct)
            return
    is_ambiguous = is_top_score and len(values) >= 20 and names.is_metadata_name(scores.name)
    is_ambiguous |= names.is_confidence_name(scores.name) and (is_top_score or bool(predicted))
    if is_ambiguous and not options.class_columns:
        raise ranked.make_top_one_error(scores.name)
    if len(known_names) > 2:
        raise ReadError(
            f"its only column of scores is {scores.name!r}, but there are {len(known_names)} "
            "classes. Export one column per class."
        )
    if index >= 0 and len(known_names) == 2:
        is_ordered = options.class_names is not None or known_names == ["0", "1"]
        if is_ordered and index == 0:
            schema.complement = 1.0 if is_probability else 0.0
        ordered = known_names if is_ordered or index == 1 else known_names[::-1]
        schema.class_names = names.parse_class_names(ordered)
    elif options.class_names is None and tuple(map(str.casefold, known_names)) in _BINARY_NAMES:
        schema.class_names = np.array(known_names)
