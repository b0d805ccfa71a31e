"""What a stored record must hold for its readers to work, since people edit JSON files."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from oversquash_ext._common.errors import UserError, brief


@dataclass(frozen=True)
class Kind:
    description: str
    fits: Callable[[Any], bool]


@dataclass(frozen=True)
class OrNull:
    shape: "Shape"


@dataclass(frozen=True)
class IfPresent:
    """A field that may be null, and that the records of an earlier release lack."""

    shape: "Shape"


@dataclass(frozen=True)
class Each:
    """A list, or an object with any keys."""

    container: Kind
    item: "Shape"


# A dict has the fields that an object needs. It may have more.
Shape: TypeAlias = Kind | OrNull | IfPresent | Each | dict[str, Any]


def between(least: float, most: float) -> Kind:
    return Kind(
        f"a number from {least:g} to {most:g}",
        lambda value: type(value) in (int, float) and least <= value <= most,
    )


def one_of(choices: Collection[object]) -> Kind:
    return Kind(f"one of {', '.join(map(str, choices))}", lambda value: value in tuple(choices))


OBJECT = Kind("an object", lambda value: type(value) is dict)
LIST = Kind("a list", lambda value: type(value) is list)
TEXT = Kind("text", lambda value: type(value) is str)
FLAG = Kind("true or false", lambda value: type(value) is bool)
INTEGER = Kind("an integer", lambda value: type(value) is int)
COUNT = Kind("a count", lambda value: type(value) is int and 0 <= value < 2**63)
AMOUNT, FRACTION = between(0, 1e100), between(0, 1)
TEXTS = Each(LIST, TEXT)


def check_shape(path: Path, value: Any, shape: Shape, name: str = "") -> None:
    match shape:
        case Kind(description, fits) if not fits(value):
            raise UserError(f"{path}: {name} must be {description}, not {brief(value)}")
        case OrNull(inner) | IfPresent(inner) if value is not None:
            check_shape(path, value, inner, name)
        case Each(container, item):
            check_shape(path, value, container, name)
            for key, own in value.items() if container is OBJECT else enumerate(value):
                check_shape(path, own, item, f"{name}[{brief(key)}]")
        case dict():
            check_shape(path, value, OBJECT, name)
            for key, inner in shape.items():
                field = f"{name}.{key}" if name else key
                if key not in value and not isinstance(inner, IfPresent):
                    raise UserError(f"{path} lacks {field}")
                check_shape(path, value.get(key), inner, field)
