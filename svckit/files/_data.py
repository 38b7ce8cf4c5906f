"""The contents of a file or table of logits."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

FORMAT_VERSION = 1
VERSION_KEY = "svckit_logits_version"
ROW_FIELDS = ("logits", "labels", "ids", "features")
CLASS_FIELDS = ("class_names", "train_counts", "logit_prior", "weight", "bias")


@dataclass(eq=False, repr=False)
class LogitsData:
    """A model's outputs on n rows and K classes. Every array but `logits` may be None.

    Attributes
    ----------
    logits : ndarray of shape (n, K)
        Logits, log-probabilities or probabilities, as stored. May be a memory map.
    labels : ndarray of shape (n,)
        The true classes, as column indices or class names.
    class_names : ndarray of shape (K,)
        The name of each column.
    train_counts : ndarray of shape (K,)
        Training rows per class.
    logit_prior : ndarray of shape (K,)
        The class prior that the logits reflect, if it is not that of `train_counts`.
    ids : ndarray of shape (n,)
        An identifier for each row.
    features : ndarray of shape (n, d)
        The inputs of the model's last linear layer.
    weight, bias : ndarray of shape (K, d) and (K,)
        That layer's parameters.
    id_name : str
        The name of the table's id column.
    columns : tuple of str or None
        The names of the table's class columns, in the order of `logits`.
    kept_columns : mapping of str to ndarray of shape (n,)
        The input columns selected by ``keep_columns``.
    """

    logits: np.ndarray
    labels: np.ndarray | None = None
    class_names: np.ndarray | None = None
    train_counts: np.ndarray | None = None
    logit_prior: np.ndarray | None = None
    ids: np.ndarray | None = None
    features: np.ndarray | None = None
    weight: np.ndarray | None = None
    bias: np.ndarray | None = None
    id_name: str = "id"
    columns: tuple[str, ...] | None = None
    kept_columns: Mapping[str, np.ndarray] = field(default_factory=dict)

    @property
    def n_classes(self) -> int:
        """The number of classes: two for the single column of a binary model."""
        return max((*self.logits.shape[1:], 2))

    def arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays that are present, by field name."""
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}

    def take(self, rows: np.ndarray | slice) -> Self:
        """Select rows.

        Parameters
        ----------
        rows : ndarray or slice
            Row indices or a boolean mask.

        Returns
        -------
        LogitsData
            Those rows, with the same classes.
        """
        selected: dict = {name: a[rows] for name, a in self.arrays().items() if name in ROW_FIELDS}
        kept_columns = {name: values[rows] for name, values in self.kept_columns.items()}
        return replace(self, **selected, kept_columns=kept_columns)

    def __repr__(self) -> str:
        shapes = ", ".join(f"{name}={array.shape}" for name, array in self.arrays().items())
        return f"LogitsData({shapes})"


def check_shapes(data: LogitsData) -> None:
    """Raise a ValueError unless the fields agree on the numbers of rows and classes."""
    shape = data.logits.shape
    if data.logits.dtype.kind not in "fiu":
        raise ValueError(f"the logits must be real numbers, not {data.logits.dtype}.")
    if len(shape) not in (1, 2):
        raise ValueError(
            f"the logits have shape {shape}, but must be rows x classes. Select or average "
            "over any other axis (models, prompts, time steps) and save the result."
        )
    column_count = shape[1] if len(shape) == 2 else 1
    for name, array in (data.arrays() | dict(data.kept_columns)).items():
        length = len(array) if array.ndim else 0
        if name not in CLASS_FIELDS and length != shape[0]:
            raise ValueError(f"there are {shape[0]} rows of logits but {length} {name}.")
        expected = column_count if name in ("weight", "bias") else data.n_classes
        if name in CLASS_FIELDS and name not in data.kept_columns and length != expected:
            raise ValueError(f"the logits have {data.n_classes} classes but {name} has {length}.")
