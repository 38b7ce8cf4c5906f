"""Convert objects to JSON values and named arrays, and back."""

__lazy_modules__ = ["pandas"]

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from svckit._storage import version_1
from svckit._storage.registry import (
    UNSET,
    Field,
    Omitted,
    Serializable,
    get_classes_by_tag,
    get_fields,
    get_parameter_names,
    get_tag,
    has_tag,
    is_builtin,
)
from svckit._utils.arrays import to_numpy


class UnknownTagError(Exception):
    """A file names a class that has not been imported or defined."""


class Encoder:
    """Converts values to JSON, and collects their arrays in `arrays`."""

    def __init__(self) -> None:
        self.arrays: dict[str, Any] = {}

    def encode(self, value: object) -> object:
        if isinstance(value, np.generic):
            return value.item()
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, list | tuple | range):
            items = [self.encode(item) for item in value]
            return {"tuple": items} if isinstance(value, tuple) else items
        if isinstance(value, Serializable):
            return self._encode_object(value)
        if hasattr(value, "columns") and hasattr(value, "__getitem__"):
            names = getattr(value, "column_names", value.columns)
            return {"table": self.encode([[name, to_numpy(value[name])] for name in names])}
        if hasattr(value, "items"):
            return {"dict": self.encode([list(pair) for pair in value.items()])}
        if not hasattr(value, "__array__"):
            raise TypeError(
                f"Cannot save {value!r}: a saved predictor holds data, never code. Write a score "
                "as a subclass of svckit.scores.Score, or store this predictor with pickle."
            )
        array = to_numpy(value)
        if array.dtype.kind in "OT":  # NumPy would pickle these
            return {"objects": self.encode(array.tolist())}
        name = f"array_{len(self.arrays)}"
        self.arrays[name] = array
        return {"array": name}

    def _encode_object(self, instance: Serializable) -> dict[str, object]:
        cls = type(instance)
        state = dict(vars(instance))
        state |= {name: Omitted(name) for name in cls.fit_only if state.get(name) is not None}
        values = {name: state.pop(item.attribute, UNSET) for name, item in get_fields(cls).items()}
        undeclared = {
            name: value
            for name, value in state.items()
            if name[0] != "_" and not isinstance(getattr(cls, name, None), cached_property)
        }
        values |= undeclared
        fields = {name: self.encode(value) for name, value in values.items() if value is not UNSET}
        if is_builtin(cls) and (undeclared or not has_tag(cls)):
            problem = f"the attributes {sorted(undeclared)}" if undeclared else "a type tag"
            raise TypeError(f"Cannot save {cls.__name__}: it does not declare {problem}.")
        unset = [name for name in values if name not in fields]
        return {"type": get_tag(cls), "fields": fields, "unset": unset}


class Decoder:
    """Rebuilds values from JSON and the arrays of a file, in any supported format version."""

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.arrays = arrays
        self.classes = get_classes_by_tag()

    def decode(self, node: object, is_fitted: bool = True) -> Any:
        """Decode `node`. `is_fitted` is False below a constructor parameter."""
        match node:
            case list():
                return [self.decode(item, is_fitted) for item in node]
            case {"tuple": items}:
                return tuple(self.decode(items, is_fitted))
            case {"dict": pairs}:
                return dict(self.decode(pairs, is_fitted))
            case {"table": pairs}:
                return pd.DataFrame(dict(self.decode(pairs)))
            case {"objects": items}:
                return np.array(self.decode(items), dtype=object)
            case {"array": name}:
                return self.arrays[name]
            case {"type": tag, "fields": dict(fields), "unset": unset}:
                values = {name: self.decode(item) for name, item in fields.items()}
                return _build_object(self.get_class(tag), dict.fromkeys(unset, UNSET) | values)
            case {"class": class_name, "state": dict(state)}:
                cls = self.get_class(version_1.get_tag(class_name))
                values = {name: self.decode(item, name[-1] == "_") for name, item in state.items()}
                return _build_object(cls, version_1.migrate_fields(cls, values, is_fitted))
            case dict():
                raise ValueError(f"unknown entry with the keys {sorted(node)}")
        return node

    def get_class(self, tag: str) -> type[Serializable]:
        if tag not in self.classes:
            raise UnknownTagError(tag)
        return self.classes[tag]


def _build_object(cls: type[Serializable], values: dict[str, object]) -> Serializable:
    fields = get_fields(cls)
    if missing := fields.keys() - values.keys():
        raise ValueError(f"{get_tag(cls)} is missing the fields {sorted(missing)}")
    if is_builtin(cls) and (unknown := values.keys() - fields.keys()):
        raise ValueError(f"{get_tag(cls)} has the unknown fields {sorted(unknown)}")
    state = {
        fields.get(name, Field(name)).attribute: value
        for name, value in values.items()
        if value is not UNSET
    }
    if hasattr(cls, "get_params"):  # a user's constructor may also set private attributes
        instance = cls(**{name: state[name] for name in get_parameter_names(cls) if name in state})
    else:
        instance = object.__new__(cls)
    vars(instance).update(state)
    return instance
