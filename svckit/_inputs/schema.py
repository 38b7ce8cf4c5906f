"""`InputSchema`: what `fit` learns about its input, and the reading of later input against it."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from svckit._blocks.dataset import RowDataset
from svckit._inputs.agreement import check_label_agreement, is_last_column_confirmed
from svckit._inputs.containers import (
    ModelOutputs,
    as_table_row,
    is_batch_stream,
    read_container,
    read_first_table,
    read_further_table,
)
from svckit._storage import Serializable, storable
from svckit.files import LogitsData
from svckit.validation import (
    ClassesLike,
    ColumnMismatchError,
    CountsLike,
    InputError,
    LabelsLike,
    ParameterError,
    UnknownClassError,
    align_counts,
    check_classes,
    compute_class_prior,
    encode_labels,
)
from svckit.validation._columns import as_class_array
from svckit.validation._input_type import InputFormat, get_input_type
from svckit.validation._logits import LogitMatrix, make_logit_matrix

_NO_TABLE = LogitsData(np.empty(0))


@storable(
    "input.schema",
    *("classes", "width", "are_probabilities", "row_total", "rejected_totals", "class_columns"),
    *("columns", "requested_type", "unknown_label", "train_counts", "logit_prior"),
)
@dataclass(eq=False)
class InputSchema(Serializable):
    """The classes, columns and format of the rows given to `fit`.

    Attributes
    ----------
    classes : ndarray of shape (K,)
        The class names, without `unknown_label`.
    width, are_probabilities, row_total, rejected_totals, class_columns
        The fields of `InputFormat`.
    columns : tuple of str or None
        The names of the table columns that were read.
    requested_type : str
        The ``input_type`` parameter, or "raw" for features that a score reads unchanged.
    unknown_label : str, int or None
        If not None, labels that are not classes are encoded as K.
    train_counts, logit_prior : ndarray of shape (K,) or None
        From the parameters of the same names, or else from the `LogitsData`.
    """

    classes: np.ndarray
    width: int
    are_probabilities: bool
    row_total: float | None = 1.0
    rejected_totals: tuple[float, ...] = (1.0,)
    class_columns: np.ndarray | None = None
    columns: tuple[str, ...] | None = None
    requested_type: str = "auto"
    unknown_label: Hashable = None
    train_counts: np.ndarray | None = None
    logit_prior: np.ndarray | None = None

    @classmethod
    def infer(
        cls,
        X: ModelOutputs,
        y: LabelsLike | None = None,
        *,
        classes: ClassesLike | None = None,
        input_type: str = "auto",
        train_counts: CountsLike | None = None,
        logit_prior: CountsLike | None = None,
        unknown_label: Hashable = None,
        check_columns: bool = True,
        count_classes: Callable[[int], int] | None = None,
    ) -> tuple[Self, RowDataset]:
        """Check the input of `fit`, and return its schema and its rows.

        `count_classes` maps the number of columns to the number of classes, where they differ. A
        `LogitMatrix` is taken to be checked already. The other parameters are `SetPredictor`'s.
        """
        is_raw = input_type == "raw"
        names = None if classes is None else as_class_array(classes)
        tables: list[LogitsData] = []

        def read_table(table: ModelOutputs, labels: LabelsLike | None) -> LogitsData:
            if not tables:
                tables.append(read_first_table(table, labels, names, is_raw))
                return tables[0]
            layout = tables[0].class_names, tables[0].columns
            return read_further_table(table, labels, *layout, is_raw=is_raw, read_labels=y is None)

        values, labels = read_container(X, y, read_table)
        outputs = make_logit_matrix(values, "logits" if is_raw else input_type)
        if not len(outputs):
            raise InputError("fit got no rows. Pass the logits of at least one calibration row.")
        table = tables[0] if tables else _NO_TABLE
        class_count = count_classes(outputs.n_columns) if count_classes else outputs.n_columns
        has_column_per_class = class_count == outputs.n_columns and not is_raw
        table_names = table.class_names
        if table_names is not None and len(table_names) != class_count:
            table_names = None
        if names is None:
            names = table_names
        elif unknown_label is not None and len(names) > class_count:
            names = names[names.astype(object) != unknown_label]
        has_extra_classes = has_column_per_class and names is not None and len(names) > class_count
        names = check_classes(names, len(names) if has_extra_classes else class_count)  # type: ignore[arg-type]

        schema = cls(names, *outputs.format, table.columns, input_type, unknown_label)
        schema._check_unknown_label()
        indices = schema._encode_labels(labels, len(outputs))
        if train_counts is not None:
            schema.train_counts = align_counts(train_counts, len(names), names)
        if logit_prior is not None:
            schema.logit_prior = align_counts(logit_prior, len(names), names, "logit_prior")
        if has_extra_classes:
            columns = schema._locate_columns(outputs, table_names, indices)
            schema.class_columns = outputs.class_columns = columns
        schema._add_class_metadata(table)

        is_checked = not check_columns or isinstance(X, LogitMatrix)
        if indices is not None and has_column_per_class and not is_checked:
            schema._check_agreement(outputs, indices, is_loader=not tables and is_batch_stream(X))
        return schema, RowDataset(outputs, indices)

    def read(
        self,
        X: ModelOutputs,
        y: LabelsLike | None = None,
        *,
        read_labels: bool = False,
    ) -> RowDataset:
        """Check further rows. With `read_labels`, the labels within `X` replace a missing `y`."""
        return RowDataset(*self.read_outputs(X, y, read_labels=read_labels))

    def read_outputs(
        self,
        X: ModelOutputs,
        y: LabelsLike | None = None,
        *,
        read_labels: bool = False,
    ) -> tuple[LogitMatrix, np.ndarray | None]:
        """Return the matrix and the label indices of the dataset that `read` returns."""
        is_raw = self.requested_type == "raw"
        read_labels = read_labels or y is not None

        def read_table(table: ModelOutputs, labels: LabelsLike | None) -> LogitsData:
            layout = self.column_classes, self.columns
            return read_further_table(
                table, labels, *layout, is_raw=is_raw, read_labels=read_labels
            )

        values, labels = read_container(as_table_row(X) if self.width > 1 else X, y, read_table)
        y = labels if read_labels else None
        outputs = make_logit_matrix(
            values, "logits" if is_raw else self.requested_type, self.format
        )
        if max(2, outputs.values.shape[1]) != max(2, self.width):
            raise ColumnMismatchError(
                f"X has {outputs.values.shape[1]} features, but svckit is expecting "
                f"{self.width} features as input: one column per class, from the model that it "
                "was fitted on."
            )
        return outputs, None if y is None else self._encode_labels(y, len(outputs))

    @cached_property
    def format(self) -> InputFormat:
        scale = self.are_probabilities, self.row_total, self.rejected_totals
        return InputFormat(self.width, *scale, self.class_columns)

    @cached_property
    def output_classes(self) -> np.ndarray:
        """The classes, followed by `unknown_label` if there is one."""
        if self.unknown_label is None:
            return self.classes
        is_mixed = isinstance(self.unknown_label, str) != (self.classes.dtype.kind == "U")
        return np.array([*self.classes.tolist(), self.unknown_label], object if is_mixed else None)

    @property
    def has_column(self) -> np.ndarray:
        """Whether the model has an output for each class, as a (K,) mask."""
        if self.class_columns is None:
            return np.ones(len(self.classes), dtype=bool)
        return self.class_columns >= 0

    @property
    def column_classes(self) -> np.ndarray:
        """The classes that have a column, in column order."""
        if self.class_columns is None:
            return self.classes
        return self.classes[self.has_column][np.argsort(self.class_columns[self.has_column])]

    @property
    def input_type(self) -> str:
        """The resolved type: a value of ``input_type=`` other than "auto", or "counts"."""
        return get_input_type(self.are_probabilities, self.row_total)

    @property
    def prior(self) -> np.ndarray | None:
        """The class prior that the logits reflect, or None if it is unknown."""
        counts = self.train_counts if self.logit_prior is None else self.logit_prior
        return None if counts is None else compute_class_prior(counts)

    def _encode_labels(self, y: LabelsLike | None, row_count: int) -> np.ndarray | None:
        if y is None:
            return None
        count, classes = len(self.classes), self.classes
        is_unnamed = classes.dtype == np.int64 and classes.tobytes() == np.arange(count).tobytes()
        try:
            return encode_labels(
                y,
                count,
                None if is_unnamed else classes,
                row_count,
                unknown_label=self.unknown_label,
            )
        except UnknownClassError as error:
            error.args = (
                f"{error.args[0]} If the model does not know their classes, add those to classes=, "
                "or pass unknown_label='other' to SetPredictor.",
            )
            raise

    def _check_unknown_label(self) -> None:
        label = self.unknown_label
        if label is None:
            return
        if not isinstance(label, str | int | np.integer) or label in self.classes.tolist():
            raise ParameterError(
                "unknown_label must be a string or an integer that is not the name of a column; "
                f"got {label!r}. Choose a label that none of the model's classes has.",
                parameter="unknown_label",
            )

    def _locate_columns(
        self, outputs: LogitMatrix, column_names: np.ndarray | None, labels: np.ndarray | None
    ) -> np.ndarray:
        """Return the column of each class, or -1, where there are more classes than columns."""
        class_count, column_count = len(self.classes), outputs.n_columns
        if column_names is not None and column_names.dtype.kind == self.classes.dtype.kind:
            try:
                indices = encode_labels(column_names, class_count, self.classes)
            except UnknownClassError as error:
                raise ColumnMismatchError(
                    f"The column {str(column_names[error.row_index])!r} is not in classes.",
                    parameter="classes",
                ) from None
        elif self.train_counts is not None and np.count_nonzero(self.train_counts) == column_count:
            indices = np.flatnonzero(self.train_counts)
        elif labels is not None and is_last_column_confirmed(outputs, labels, class_count):
            indices = np.arange(column_count)
        else:
            raise ColumnMismatchError(
                f"classes has {class_count} names for {column_count} columns, and it is not clear "
                "which have no column. Pass a DataFrame whose columns are named, as with "
                "columns=model.classes_, or train_counts with 0 for exactly those classes.",
                parameter="classes",
            )
        class_columns = np.full(class_count, -1)
        class_columns[indices] = np.arange(column_count)
        return class_columns

    def _add_class_metadata(self, table: LogitsData) -> None:
        for name in ("train_counts", "logit_prior"):
            if getattr(self, name) is None and (values := getattr(table, name)) is not None:
                if self.class_columns is not None:
                    values = np.where(self.has_column, values[self.class_columns], 0)
                if len(values) == len(self.classes):
                    setattr(self, name, align_counts(values, name=name))

    def _check_agreement(self, outputs: LogitMatrix, labels: np.ndarray, is_loader: bool) -> None:
        if self.unknown_label is not None or self.class_columns is not None:
            rows = np.flatnonzero(np.append(self.has_column, False)[labels])
            outputs, labels = outputs.take(rows), labels[rows]
        check_label_agreement(outputs, labels, self.classes, is_loader)
