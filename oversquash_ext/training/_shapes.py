"""What a stored record must hold for its readers to work, since people edit JSON files.

A shape is a type that msgspec knows, `[item]` for a list, a dict of the fields that an object
needs, or one of the classes below. They spare us msgspec until something is read: the GPU check
imports every experiment, on a machine that may lack it.
"""

from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, NotRequired, TypeAlias, TypedDict

from oversquash_ext._common.errors import UserError

Shape: TypeAlias = Any
_MISSING = "Object missing required field"


class Between(NamedTuple):
    least: float
    most: float
    kind: type = float


class OrNull(NamedTuple):
    shape: Shape


class IfPresent(OrNull):
    """A field that may be null, and that the records of an earlier release lack."""


class ByName(NamedTuple):
    """An object with any keys."""

    shape: Shape


COUNT, AMOUNT, FRACTION = Between(0, 2**63 - 1, int), Between(0, 1e100), Between(0, 1)


def one_of(choices: Collection[object]) -> Shape:
    return Literal[tuple(choices)]


def check_shape(path: Path, value: Any, shape: Shape, name: str = "") -> None:
    try:
        checked(value, shape, name)
    except UserError as error:
        raise UserError(f"{path}: {error}") from error


def checked(value: Any, shape: Shape, name: str) -> Any:
    """Returns the part of `value` that the shape describes."""
    import msgspec

    def type_of(shape: Shape) -> Any:
        match shape:
            case Between(least, most, kind):
                return Annotated[kind, msgspec.Meta(ge=least, le=most)]
            case IfPresent(inner):
                return NotRequired[type_of(inner) | None]
            case OrNull(inner):
                return type_of(inner) | None
            case ByName(inner):
                return dict[str, type_of(inner)]  # type: ignore[misc]
            case list([item]):
                return list[type_of(item)]  # type: ignore[misc]
            case dict():
                fields = {key: type_of(own) for key, own in shape.items()}
                return TypedDict("Object", fields)  # type: ignore[operator]
        return shape

    try:
        return msgspec.convert(value, type_of(shape))
    except ValueError as error:
        cause, _, place = str(error).replace(_MISSING, "It lacks").partition(" - at `$")
        field = f"{name}{place.removesuffix('`')}".lstrip(".")
        raise UserError(f"{field} is not valid. {cause:.100}" if field else cause) from error
