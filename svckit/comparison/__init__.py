"""Compare methods, and models, on the same splits."""

from svckit.comparison._compare import DEFAULT_METHODS, compare
from svckit.comparison._table import Comparison

__all__ = ["DEFAULT_METHODS", "Comparison", "compare"]
