"""Type aliases of the inputs that public functions accept."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from svckit._utils.typing import ArrayLike

#: Model outputs of shape (n, K): an array, a tensor, a table, or an iterable of batches.
type LogitsLike = ArrayLike | Iterable[object]
#: One label per row: class names, column indices or one-hot rows.
type LabelsLike = ArrayLike
#: Class names in column order, or a mapping from column index to name, such as ``id2label``.
type ClassesLike = ArrayLike | Mapping[Any, Any]
#: One number per class: in column order, keyed by class, or the result of ``value_counts()``.
type CountsLike = ArrayLike | Mapping[Any, float]
#: A seed, a generator to draw one from, or None for a random one.
type RandomStateLike = int | np.random.Generator | np.random.RandomState | None
