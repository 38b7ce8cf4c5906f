"""Type tags and field declarations of the classes that a file may contain."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn

#: The value of a field whose attribute does not exist, such as a fitted attribute before `fit`.
UNSET = object()


@dataclass(frozen=True)
class Field:
    """One stored attribute.

    Parameters
    ----------
    attribute : str
        The name of the attribute or constructor parameter.
    stored_name : str, optional
        The name in files, if it differs from `attribute`.
    v1_value : object, optional
        For a field added after format version 1, the value that a version 1 file implies.
    """

    attribute: str
    stored_name: str | None = None
    v1_value: object = UNSET


class Serializable:
    """Base of the classes that a file may name. Loading imports and calls no other class."""

    #: Parameters that hold input rows. Only `fit` reads them, so they are not stored.
    fit_only: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def _migrate_v1(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Convert the decoded fields of a version 1 file, by stored name, to the current ones."""
        return fields


_TAGS: dict[type, str] = {}
_FIELDS: dict[type, list[Field]] = {}


def storable[T: Serializable](
    tag: str | None, *fields: str | Field
) -> Callable[[type[T]], type[T]]:
    """Declare the type tag and the stored attributes of a built-in class.

    Parameters
    ----------
    tag : str or None
        The permanent name of the class in files, such as ``"score.raps"``. None for an abstract
        base class.
    *fields : str or Field
        The stored attributes. Subclasses inherit them. The constructor parameters of a
        scikit-learn estimator are always stored, and need a `Field` only to set its options.
    """

    def register(cls: type[T]) -> type[T]:
        if tag is not None:
            _TAGS[cls] = tag
        _FIELDS[cls] = [Field(field) if isinstance(field, str) else field for field in fields]
        return cls

    return register


def is_builtin(cls: type) -> bool:
    return cls.__module__.partition(".")[0] == "svckit"


def has_tag(cls: type) -> bool:
    return cls in _TAGS


def get_tag(cls: type) -> str:
    """Return the declared tag, or the qualified name of a user's class."""
    return _TAGS.get(cls) or f"{cls.__module__}.{cls.__qualname__}"


def get_classes_by_tag() -> dict[str, type[Serializable]]:
    """Return every imported class that a file may name."""
    classes = [Serializable]
    for cls in classes:
        classes.extend(cls.__subclasses__())
    return {get_tag(cls): cls for cls in classes if has_tag(cls) or not is_builtin(cls)}


def get_parameter_names(cls: type) -> list[str]:
    """Return the constructor parameters of a scikit-learn estimator; none for other classes."""
    return cls._get_param_names() if hasattr(cls, "_get_param_names") else []


def get_fields(cls: type) -> dict[str, Field]:
    """Return the parameters and the declared and inherited fields, by stored name."""
    fields = {name: Field(name) for name in get_parameter_names(cls)}
    for base in reversed(cls.__mro__):
        fields |= {field.attribute: field for field in _FIELDS.get(base, ())}
    return {field.stored_name or field.attribute: field for field in fields.values()}


@storable("omitted", "name")
class Omitted(Serializable):
    """Placeholder for a `fit_only` parameter after loading, where None would mean "not given"."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return "<not saved>"

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise RuntimeError(
            f"A saved predictor does not keep the rows of {self.name}=. Pass them again to refit."
        )
