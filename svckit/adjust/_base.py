"""The base classes of the adjusters: input validation, the block loop and the affine transform."""

from abc import ABCMeta, abstractmethod
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from svckit._blocks.context import LearnsFrom
from svckit._inputs import InputSchema
from svckit._storage import Field, Serializable, storable
from svckit._utils.arrays import is_tensor, to_numpy, to_same_device
from svckit._utils.threads import map_blocks
from svckit._utils.typing import Array, ArrayLike
from svckit.validation import (
    ClassesLike,
    ColumnMismatchError,
    InputError,
    LabelsLike,
    LogitsLike,
    ParameterError,
    align_counts,
    check_classes,
    compute_class_prior,
    get_column_names,
)
from svckit.validation._logits import LogitMatrix


@storable(
    None,
    *("is_fitted_", "n_features_in_", "saw_probabilities_", "n_classes_", "columns_", "classes_"),
    Field("row_total_", v1_value=1.0),
    Field("class_columns_", v1_value=None),
)
class Adjuster(TransformerMixin, BaseEstimator, Serializable, metaclass=ABCMeta):
    """Abstract base of the post-hoc corrections: a scikit-learn transformer from logits to logits.

    A subclass sets its fitted attributes in ``_fit(z, labels)``, applies them in
    ``adjust_block(z)``, and overrides `learns_from` unless it needs labels.

    Attributes
    ----------
    n_models : int
        The number of models whose logits the input holds side by side.
    n_classes_ : int
        The number of output columns, K.
    classes_ : ndarray of shape (K,)
        The class names, from the ``classes`` parameter or the columns of a table; else the indices.
    """

    n_models: int = 1
    classes: ClassesLike | None = None
    _missing_labels_hint = "Call fit(logits, y) with held-out rows."

    @property
    def learns_from(self) -> LearnsFrom:
        """What `fit` reads: "nothing", "logits" or "labels". Rows it reads must not calibrate."""
        return "labels"

    def fit(self, logits: LogitsLike | LogitMatrix, y: LabelsLike | None = None) -> Self:
        """Learn the correction.

        Parameters
        ----------
        logits : array-like of shape (n, n_models * K)
            Logits or probabilities, in any container that `SetPredictor` takes. ``-inf`` masks a
            class.
        y : array-like of shape (n,), optional
            Column indices or class names. Required if `learns_from` is "labels".

        Returns
        -------
        self
        """
        self.is_fitted_ = False
        classes, columns = self.classes, None
        # The columns of several models repeat the class names, so they are read by position.
        if self.n_models > 1 and (columns := get_column_names(logits)) is not None:
            logits = to_numpy(logits)
            classes = columns[: self._count_classes(len(columns))] if classes is None else classes
        schema, dataset = InputSchema.infer(
            _to_host(logits),
            y if self.learns_from == "labels" else None,
            classes=classes,
            check_columns=False,
            count_classes=self._count_classes,
        )
        if dataset.labels is None and self.learns_from == "labels":
            raise InputError(
                f"{type(self).__name__} requires y to be passed, but the target y is None. "
                f"{self._missing_labels_hint}",
                parameter="y",
            )
        self.classes_, self.n_classes_ = schema.classes, len(schema.classes)
        self.n_features_in_, self.class_columns_ = schema.width, schema.class_columns
        self.saw_probabilities_, self.row_total_ = schema.are_probabilities, schema.row_total
        self.columns_ = columns if schema.columns is None else np.array(schema.columns)
        labels = np.empty(0, dtype=np.int64) if dataset.labels is None else dataset.labels
        self._fit(dataset.read().logits, labels)
        self.is_fitted_ = True
        return self

    def transform(self, logits: LogitsLike) -> np.ndarray:
        """Apply the correction.

        Parameters
        ----------
        logits : array-like of shape (n, n_models * K)
            Outputs of the same model, of the same type as in `fit`.

        Returns
        -------
        ndarray of shape (n, K)
            The adjusted logits.
        """
        check_is_fitted(self)
        outputs = self._read_outputs(logits, "X")
        dtype = outputs.read(slice(0))[0].dtype
        adjusted = np.empty((len(outputs), self.n_classes_), dtype=dtype)

        def fill_block(rows: slice) -> None:
            adjusted[rows] = self.adjust_block(outputs.read(rows)[0])

        map_blocks(fill_block, len(outputs), outputs.n_columns)
        return adjusted

    @abstractmethod
    def adjust_block(self, z: Array) -> Any:
        """Transform one validated block on its device. Each row's result depends only on that row.

        Parameters
        ----------
        z : ndarray or Tensor of shape (n, n_models * K)
            Logits, which must not be modified.

        Returns
        -------
        ndarray or Tensor of shape (n, K)
        """

    def output_prior(self, prior: np.ndarray | None) -> np.ndarray | None:
        """Return the class prior that the adjusted logits reflect.

        Parameters
        ----------
        prior : ndarray of shape (K,) or None
            The prior that the input reflects; None if it is unknown.

        Returns
        -------
        ndarray of shape (K,) or None
            None if it is unknown.
        """
        return None

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> np.ndarray:
        """Return the class names as the names of the output columns, for ``set_output``."""
        check_is_fitted(self)
        return check_classes(self.classes_, self.n_classes_).astype(str).astype(object)

    @abstractmethod
    def _fit(self, z: np.ndarray, labels: np.ndarray) -> None:
        """Set the fitted attributes from logits `z`, (n, n_models * K), and (n,) `labels`."""

    def _count_classes(self, column_count: int) -> int:
        if self.n_models < 1 or column_count % self.n_models:
            raise InputError(
                f"{type(self).__name__} takes the logits of {self.n_models} models side by side, "
                f"but got {column_count} columns. Pass np.hstack([logits_1, logits_2, ...])."
            )
        return column_count // self.n_models

    def _read_outputs(self, logits: LogitsLike, name: str) -> LogitMatrix:
        """Check further logits, of the parameter `name`, against those given to `fit`."""
        columns = None if self.columns_ is None else tuple(map(str, self.columns_))
        if self.n_models > 1 and (names := get_column_names(logits)) is not None:
            if columns is not None and tuple(map(str, names)) != columns:
                raise ColumnMismatchError(
                    f"The columns of {name} are not those given to fit, which start with "
                    f"{columns[:3]}. Pass the same columns in the same order."
                )
            logits = to_numpy(logits)
        width, logits = self.n_features_in_, _to_host(logits)
        shape: tuple[int, ...] = logits.shape if isinstance(logits, np.ndarray) else ()
        if len(shape) == 2 and max(2, shape[1]) != max(2, width):
            raise ColumnMismatchError(
                f"{name} has {shape[1]} features, but {type(self).__name__} is expecting {width} "
                "features as input. Pass logits of the same model."
            )
        schema = InputSchema(
            check_classes(self.classes_, self.n_classes_),
            width,
            self.saw_probabilities_,
            self.row_total_,
            class_columns=self.class_columns_,
            columns=columns,
        )
        return schema.read_outputs(logits)[0]

    def _read_logits(self, parameter: str) -> np.ndarray:
        """Read a parameter that holds logits."""
        outputs = self._read_outputs(getattr(self, parameter), parameter)
        if not len(outputs):
            raise InputError(
                f"{parameter} has no rows; it needs at least one.", parameter=parameter
            )
        return to_numpy(outputs.read(slice(None))[0])

    def _read_prior(self, parameter: str) -> np.ndarray:
        """Read a required parameter with one count or probability per class, as a distribution."""
        counts = getattr(self, parameter)
        if counts is None:
            raise ParameterError(
                f"{type(self).__name__} needs the class frequencies of the training set. Pass "
                f"{parameter}=counts, or train_counts=counts to SetPredictor. After an adjuster "
                f"that leaves the prior unknown, such as an ensemble, {parameter}= is required.",
                parameter=parameter,
            )
        return compute_class_prior(align_counts(counts, self.n_classes_, self.classes_, parameter))

    def _read_prior_or_uniform(self, parameter: str) -> np.ndarray:
        if getattr(self, parameter) is None:
            return self._make_uniform_prior()
        return self._read_prior(parameter)

    def _make_uniform_prior(self) -> np.ndarray:
        return np.full(self.n_classes_, 1 / self.n_classes_)

    def __sklearn_is_fitted__(self) -> bool:
        return getattr(self, "is_fitted_", False)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = self.learns_from == "labels"
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


@storable(None, "scale_", "offset_")
class AffineAdjuster(Adjuster):
    """An adjuster of the form ``scale_ * z + offset_``.

    Each term is a float or has one value per class. Scales are positive, which preserves masks.
    """

    scale_: float | np.ndarray
    offset_: float | np.ndarray

    def adjust_block(self, z: Array) -> Any:
        return apply_affine(z, self.scale_, self.offset_)


def apply_affine(z: Array, scale: float | np.ndarray, offset: float | np.ndarray) -> Any:
    """Return ``scale * z + offset`` in the dtype of `z`."""
    with np.errstate(over="ignore"):  # a mask at the dtype's minimum may become -inf
        adjusted = z * cast_like(scale, z)
    adjusted += cast_like(offset, z)
    return adjusted


def cast_like(values: float | np.ndarray, z: Array) -> Any:
    """Return `values` in the array library, dtype and device of `z`."""
    return to_same_device(values, z, z.dtype)


def _to_host(logits: LogitsLike | LogitMatrix) -> Any:
    return to_numpy(logits) if is_tensor(logits) else logits
