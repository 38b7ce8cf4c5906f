"""The options that the readers share."""

import codecs
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from svckit.files._errors import AmbiguousColumnError, ReadError, format_names, format_option

MAX_GIB = 64.0
#: Values per streamed batch.
BATCH_SIZE = 2**22


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The keyword arguments of `load_logits` and `as_logits_data`, which document them."""

    class_names: np.ndarray | None = None
    label_column: str | None = None
    id_column: str | None = None
    class_columns: Sequence[str] = ()
    ignore_columns: Sequence[str] = ()
    keep_columns: Sequence[str] = ()
    header: bool | None = None
    encoding: str = "utf-8"
    key: str | None = None
    split: Sequence[str] = ()
    max_gib: float = MAX_GIB
    read_labels: bool = True
    fitted_columns: Sequence[str] = ()
    #: The columns on which a second file of labels was joined. They are not classes.
    key_columns: Sequence[str] = ()
    is_in_memory: bool = False

    def __post_init__(self) -> None:
        if not self.max_gib > 0:
            raise ValueError(f"{format_option('max_gib')} must be above 0; got {self.max_gib}.")
        try:
            codecs.lookup(self.encoding)
        except LookupError:
            raise ValueError(f"Unknown encoding {self.encoding!r}. Try cp1252 or utf-16.") from None

    def check_size(self, byte_count: int) -> None:
        """Reject a declared size above `max_gib`, before any allocation."""
        if byte_count > self.max_gib * 2**30:
            raise ReadError(
                f"it declares {byte_count / 2**30:.3g} GiB, above the limit of {self.max_gib:g} "
                f"GiB. If that size is correct, raise the limit with {format_option('max_gib')}."
            )

    @property
    def expected_names(self) -> list[str]:
        """`class_names` as text; empty if it is None."""
        return [] if self.class_names is None else list(map(str, self.class_names.tolist()))

    @property
    def exclusion_hint(self) -> str:
        """How the caller excludes a column."""
        if self.is_in_memory:
            return "drop it from the table"
        return f"list it in {format_option('ignore_columns')}"

    def make_ambiguity_error(self, names: Iterable[str], reason: str) -> AmbiguousColumnError:
        """Return the error for columns that could be classes or metadata."""
        names = tuple(map(str, names))
        selection = f"{format_option('class_columns')}, where '*' selects all"
        error = AmbiguousColumnError(
            f"column {format_names(names)} may or may not be a class ({reason}). If it is "
            f"metadata, {self.exclusion_hint}; otherwise list the classes in "
            f"{'classes=' if self.is_in_memory else selection}."
        )
        error.columns = names
        return error
