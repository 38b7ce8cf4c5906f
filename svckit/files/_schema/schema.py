"""The role of each column of a table, and the extraction of its arrays."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from svckit.files._data import LogitsData
from svckit.files._errors import ReadError
from svckit.files._options import ReadOptions
from svckit.files._schema import names
from svckit.files._schema.columns import Column, select_columns
from svckit.files._schema.ranked import scatter_ranked_scores


@dataclass
class Schema:
    """The roles inferred from a table. Column indices apply to every batch of that table."""

    options: ReadOptions
    score_indices: list[int]
    class_names: np.ndarray | None = None
    #: The names of the class columns, if the table has a header and one column per class.
    header: tuple[str, ...] | None = None
    #: In a ranked export, the columns that hold the class of each score, and their values.
    key_indices: tuple[int, ...] = ()
    key_values: np.ndarray | None = None
    #: How a single column is converted to the score of the second class.
    complement: float | None = None
    id_index: int | None = None
    id_name: str = "id"
    labels: np.ndarray | None = None
    #: The class columns that neither their names, their sums nor an option identify.
    unverified_columns: tuple[str, ...] = ()
    #: Whether float columns were excluded only because an option selected others.
    has_unexplained_columns: bool = False

    def extract_data(self, columns: list[Column], row_offset: int = 0) -> LogitsData:
        """Return the logits, ids and kept columns of a batch. `row_offset` is for messages."""
        scores = self._stack_scores([columns[index] for index in self.score_indices], row_offset)
        if self.key_values is not None:
            keys = stack_keys([columns[index] for index in self.key_indices], row_offset)
            if scores.shape[1] == 1 and len(self.key_values) == 2:  # top label and confidence
                other = np.where(keys == self.key_values[0], *self.key_values[::-1])
                keys, scores = np.hstack([keys, other]), np.hstack([scores, 1 - scores])
            scores = scatter_ranked_scores(scores, keys, self.key_values)
        if self.complement is not None:
            scores = self.complement - scores
        kept = [c for name in self.options.keep_columns for c in select_columns(columns, name)]
        return LogitsData(
            scores,
            class_names=self.class_names,
            ids=None if self.id_index is None else columns[self.id_index].to_array(),
            id_name="id" if names.is_index_name(self.id_name) else self.id_name,
            columns=self.header,
            kept_columns={c.name: np.fromiter(c.values.to_pylist(), object) for c in kept},
        )

    def _stack_scores(self, columns: list[Column], row_offset: int) -> np.ndarray:
        if len(columns) == 1 and columns[0].kind == "list":
            return columns[0].to_matrix(row_offset)
        arrays = []
        for column in columns:
            column.check_no_nulls(row_offset)
            if column.numbers is None:
                raise self._make_number_error(column, row_offset)
            arrays.append(column.numbers)
        is_single = all(array.type.bit_width <= 32 for array in arrays)
        dtype = pa.float32() if is_single else pa.float64()
        arrays = [array if array.type == dtype else array.cast(dtype) for array in arrays]
        table = pa.table(arrays, names=[column.name for column in columns])
        matrix = np.empty(table.shape, np.float32 if is_single else np.float64)
        start = 0
        for batch in table.to_batches(max_chunksize=max(2**20 // len(columns), 256)):
            matrix[start : start + len(batch)] = np.asarray(batch.to_tensor(row_major=False))
            start += len(batch)
        return matrix

    def _make_number_error(self, column: Column, row_offset: int) -> ReadError:
        location = ""
        for row, value in enumerate(column.values.to_pylist(), row_offset + 1):
            try:
                float(value)
            except (TypeError, ValueError):  # fmt: skip
                location = f" has {str(value)[:60]!r} in data row {row}, but"
                break
        return ReadError(
            f"column {column.name!r}{location} must hold plain numbers such as -0.25. Correct it "
            f"or, if it is not a class, {self.options.exclusion_hint}."
        )


def stack_keys(columns: list[Column], row_offset: int = 0) -> np.ndarray:
    """Return the (n, k) classes of a ranked export, as integers or text."""
    if columns[0].kind == "list":
        return columns[0].to_matrix(row_offset)
    for column in columns:
        column.check_no_nulls(row_offset)
    if all(column.kind == "integer" for column in columns):
        return np.column_stack([np.asarray(c.numbers).astype(np.int64) for c in columns])
    return np.column_stack([column.to_array().astype(str) for column in columns])
