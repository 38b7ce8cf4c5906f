"""Errors, type aliases, and the checks of parameters, logits, labels and class counts."""

from svckit._utils.arrays import to_numpy
from svckit._utils.atomic import StrPath
from svckit._utils.sampling import rank_in_class
from svckit.validation._columns import (
    check_classes,
    check_column_order,
    get_column_names,
    match_columns,
)
from svckit.validation._counts import PSEUDO_COUNT, align_counts, compute_class_prior, smooth_counts
from svckit.validation._errors import (
    ColumnMismatchError,
    CoverageWarning,
    InputError,
    ParameterError,
    UnknownClassError,
    make_unknown_name_error,
)
from svckit.validation._input_type import INPUT_TYPES, is_probability_row
from svckit.validation._labels import encode_labels, factorize_labels
from svckit.validation._logits import as_logits
from svckit.validation._parameters import (
    check_count,
    check_number,
    check_positive,
    check_rate,
    resolve_seed,
)
from svckit.validation._types import (
    ClassesLike,
    CountsLike,
    LabelsLike,
    LogitsLike,
    RandomStateLike,
)

__all__ = [
    "INPUT_TYPES",
    "PSEUDO_COUNT",
    "ClassesLike",
    "ColumnMismatchError",
    "CountsLike",
    "CoverageWarning",
    "InputError",
    "LabelsLike",
    "LogitsLike",
    "ParameterError",
    "RandomStateLike",
    "StrPath",
    "UnknownClassError",
    "align_counts",
    "as_logits",
    "check_classes",
    "check_column_order",
    "check_count",
    "check_number",
    "check_positive",
    "check_rate",
    "compute_class_prior",
    "encode_labels",
    "factorize_labels",
    "get_column_names",
    "is_probability_row",
    "make_unknown_name_error",
    "match_columns",
    "rank_in_class",
    "resolve_seed",
    "smooth_counts",
    "to_numpy",
]
