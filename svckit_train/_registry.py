"""The registry of named builders, and the checks of their options."""

import inspect
import math
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from numbers import Integral, Real
from types import NoneType, UnionType

import numpy as np

from svckit.validation import ParameterError, make_unknown_name_error

_SCALAR_TYPES: dict[object, tuple[type | UnionType, str]] = {
    float: (Real, "a number"),
    int: (Integral, "an integer"),
    bool: (bool | np.bool_, "True or False"),
    str: (str, "a string"),
    NoneType: (NoneType, "None"),
}


def check_parameter(is_valid: bool, name: str, value: object, requirement: str) -> None:
    """Raise a ParameterError that names the parameter, its requirement and its value."""
    if not is_valid:
        raise ParameterError(f"{name} must be {requirement}; got {value!r}.", parameter=name)


def get_option_types(builder: Callable[..., object]) -> dict[str, object]:
    """Return the annotation of each named parameter of a function, or of a class and its bases."""
    if isinstance(builder, partial):
        return get_option_types(builder.func)
    if isinstance(builder, type):
        initializers = (vars(base).get("__init__") for base in reversed(builder.mro()))
        tables = [get_option_types(each) for each in initializers if inspect.isfunction(each)]
        return {name: hint for table in tables for name, hint in table.items()}
    try:
        hints, parameters = typing.get_type_hints(builder), inspect.signature(builder).parameters
    except (NameError, TypeError):  # fmt: skip
        return {}  # Annotations that exist only for a type checker.
    return {
        name: hints.get(name)
        for name, parameter in parameters.items()
        if parameter.kind in (parameter.KEYWORD_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    }


def check_option_types(builder: Callable[..., object], options: Mapping[str, object]) -> None:
    """Raise a ParameterError if an option annotated as a scalar has another type."""
    hints = get_option_types(builder)
    for name, value in options.items():
        hint = hints.get(name)
        is_union = typing.get_origin(hint) in (typing.Union, UnionType)
        members = typing.get_args(hint) if is_union else (hint,)
        if not all(member in _SCALAR_TYPES for member in members):
            continue
        types, descriptions = zip(*(_SCALAR_TYPES[member] for member in members), strict=True)
        scalar = value.item() if getattr(value, "ndim", None) == 0 else value  # type: ignore[attr-defined]
        if not isinstance(scalar, types) or (isinstance(scalar, float) and math.isnan(scalar)):
            message = f"{name} must be {' or '.join(descriptions)}; got {value!r}."
            raise ParameterError(message, parameter=name)


@dataclass(frozen=True)
class Registry[Product]:
    """Builders by name. `kind` names their product in error messages."""

    kind: str
    builders: dict[str, Callable[..., Product]] = field(default_factory=dict)

    def register[Builder: Callable[..., object]](
        self, name: str, **defaults: object
    ) -> Callable[[Builder], Builder]:
        """Return a decorator that registers a builder, with `defaults` for its options."""

        def decorate(builder: Builder) -> Builder:
            self.builders[name] = partial(builder, **defaults)  # type: ignore[assignment]
            return builder

        return decorate

    def create(self, name: str, /, *args: object, **options: object) -> Product:
        """Check the types of `options`, and call the builder of that name."""
        if name not in self.builders:
            raise make_unknown_name_error(self.kind, name, self.builders)
        check_option_types(self.builders[name], options)
        return self.builders[name](*args, **options)
