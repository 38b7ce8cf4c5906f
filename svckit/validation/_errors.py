"""Error and warning classes. Callers recognize them by class and fields, never by text."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import SupportsInt


class InputError(ValueError):
    """An input is invalid.

    Parameters
    ----------
    message : str
        The cause and the fix. ``{row}`` stands for `row_index`.
    row_index : int, optional
        The first invalid row. A caller that passes batches can add its offset to this attribute,
        which updates the message.
    parameter : str, optional
        The parameter to correct, or to set in order to resolve the error.
    """

    def __init__(
        self, message: str, *, row_index: SupportsInt | None = None, parameter: str | None = None
    ) -> None:
        super().__init__(message)
        self.row_index = None if row_index is None else int(row_index)
        self.parameter = parameter

    def __str__(self) -> str:
        message = super().__str__()
        if self.row_index is None:
            return message
        return message.replace("{row}", str(self.row_index), 1)


class ParameterError(InputError, TypeError):
    """A parameter has an invalid value or type. `parameter` is its name."""


class UnknownClassError(InputError):
    """A label is neither a class name nor a column index."""


class ColumnMismatchError(InputError):
    """The columns do not correspond to the classes, to the labels, or to those seen in `fit`."""


class CoverageWarning(UserWarning):
    """The calibration rows cannot support the requested guarantee with informative sets."""


def make_unknown_name_error(kind: str, name: object, known: Iterable[str]) -> ParameterError:
    """Build the error for an unknown option name, with the closest valid name as a suggestion.

    Parameters
    ----------
    kind : str
        What the name selects, such as ``"method"``. It becomes the error's `parameter`.
    name : object
        The invalid value.
    known : iterable of str
        The valid names.

    Returns
    -------
    ParameterError
    """
    names = sorted(known)
    closest = get_close_matches(str(name).lower(), names, n=1)
    hint = f" Did you mean {closest[0]!r}?" if closest else ""
    return ParameterError(
        f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(names)}.", parameter=kind
    )
