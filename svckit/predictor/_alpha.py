"""Parse the ``alpha`` parameter."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from svckit._inputs import InputSchema
from svckit.validation import InputError, ParameterError, check_rate, encode_labels

#: One error rate, or one per class, keyed by name or column index.
type AlphaLike = float | Mapping[Any, float]
#: One error rate, or one per output column.
type Alpha = float | np.ndarray

DEFAULT_ALPHA = 0.1


def is_per_class(alpha: object) -> bool:
    """Return whether `alpha` is a mapping or a pandas Series."""
    return hasattr(alpha, "items")


def parse_alpha(alpha: AlphaLike, schema: InputSchema) -> Alpha:
    """Return a float, or an array in the order of ``schema.output_classes``."""
    if not hasattr(alpha, "items"):
        return check_rate("alpha", alpha)
    classes = schema.output_classes
    rates = {key: check_rate(f"alpha[{key!r}]", value) for key, value in alpha.items()}
    values, key_count = np.full(len(classes), np.nan), len(rates)
    if schema.unknown_label in rates:
        values[-1] = rates.pop(schema.unknown_label)
    for is_text in (True, False):
        keys = [key for key in rates if isinstance(key, str) == is_text]
        try:
            indices = encode_labels(keys, len(schema.classes), schema.classes)
        except InputError as error:
            message = f"The keys of alpha must be classes. {error}"
            raise ParameterError(message, parameter="alpha") from None
        values[indices] = [rates[key] for key in keys]
    if len(missing := classes[np.isnan(values)]) or key_count != len(classes):
        problem = f"has none for {missing[:5].tolist()}" if len(missing) else "repeats a class"
        raise ParameterError(
            f"alpha needs one error rate for each of the {len(classes)} classes, but {problem}.",
            parameter="alpha",
        )
    return values
