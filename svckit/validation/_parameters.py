"""Checks of scalar parameters."""

__lazy_modules__ = ["sklearn.utils"]

import math
from numbers import Integral, Real
from typing import Literal, cast

import numpy as np
from sklearn.utils import check_scalar

from svckit.validation._errors import ParameterError
from svckit.validation._types import RandomStateLike

type Closed = Literal["both", "left", "right", "neither"]


def check_number(
    name: str,
    value: object,
    minimum: float = -math.inf,
    maximum: float = math.inf,
    *,
    closed: Closed = "both",
) -> float:
    """Return `value` as a float if it is finite and within an interval.

    Parameters
    ----------
    name : str
        The parameter's name, for the error.
    value : object
        The value to check.
    minimum, maximum : float, default=-inf and inf
        The bounds of the interval.
    closed : {"both", "left", "right", "neither"}, default="both"
        The bounds that are valid values.

    Returns
    -------
    float

    Raises
    ------
    ParameterError
        If `value` is not such a number.
    """
    if _is_valid(value, Real, minimum, maximum, closed):
        return float(cast("float", value))
    left = "[" if closed in ("both", "left") and minimum > -math.inf else "("
    right = "]" if closed in ("both", "right") and maximum < math.inf else ")"
    raise _make_error(name, value, f"a finite number in {left}{minimum:g}, {maximum:g}{right}")


def check_rate(name: str, value: object) -> float:
    """Return `value` as a float if it is strictly between 0 and 1.

    Parameters
    ----------
    name : str
        The parameter's name, for the `ParameterError`.
    value : object
        The value to check.

    Returns
    -------
    float
    """
    if _is_valid(value, Real, 0, 1, "neither"):
        return float(cast("float", value))
    raise _make_error(name, value, "a number strictly between 0 and 1, such as 0.1 for 10%")


def check_positive(name: str, value: object, *, or_zero: bool = False) -> float:
    """Return `value` as a float if it is finite and positive.

    Parameters
    ----------
    name : str
        The parameter's name, for the `ParameterError`.
    value : object
        The value to check.
    or_zero : bool, default=False
        Accept 0 too.

    Returns
    -------
    float
    """
    if _is_valid(value, Real, 0, math.inf, "left" if or_zero else "neither"):
        return float(cast("float", value))
    raise _make_error(
        name, value, f"a finite number, {'zero or more' if or_zero else 'above zero'}"
    )


def check_count(name: str, value: object, minimum: int = 1) -> int:
    """Return `value` as an int if it is an integer of at least `minimum`.

    Parameters
    ----------
    name : str
        The parameter's name, for the `ParameterError`.
    value : object
        The value to check.
    minimum : int, default=1
        The smallest valid value.

    Returns
    -------
    int
    """
    if _is_valid(value, Integral, minimum, math.inf, "left"):
        return int(cast("int", value))
    raise _make_error(name, value, f"an integer, at least {minimum}")


def resolve_seed(random_state: RandomStateLike) -> int:
    """Return an integer seed, without reading or changing any global random state.

    Parameters
    ----------
    random_state : int, Generator, RandomState or None
        A non-negative seed, a generator to draw one from, or None for a random seed.

    Returns
    -------
    int
    """
    if isinstance(random_state, int | np.integer) and random_state >= 0:
        return int(random_state)
    if isinstance(random_state, np.random.RandomState):
        return int(random_state.randint(2**31))
    if random_state is None or isinstance(random_state, np.random.Generator):
        return int(np.random.default_rng(random_state).integers(2**31))
    expected = "a non-negative integer, a NumPy generator or None"
    raise _make_error("random_state", random_state, expected)


def _is_valid(value: object, kind: type, minimum: float, maximum: float, closed: Closed) -> bool:
    try:
        check_scalar(value, "", kind, min_val=minimum, max_val=maximum, include_boundaries=closed)
    except (TypeError, ValueError):  # fmt: skip
        return False
    return math.isfinite(cast("float", value))  # check_scalar accepts NaN


def _make_error(name: str, value: object, expected: str) -> ParameterError:
    return ParameterError(f"{name} must be {expected}; got {value!r}.", parameter=name)
