"""Names and changes the attributes of a layer, and of the objects within it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from oversquash_ext._compat.modules import attribute_names, child_table, holds
from oversquash_ext._compat.pyg import is_generated_module

_LIBRARIES = ("torch", "torch_geometric", "oversquash_ext", "numpy")


class Absent(Enum):
    """Stands for an attribute that the instance does not have."""

    ABSENT = 0


ABSENT = Absent.ABSENT


class Attribute(NamedTuple):
    """An attribute of the object that `path` leads to from the layer."""

    path: tuple[str, ...]
    name: str

    def owner(self, layer: nn.Module) -> Any:
        return reduce(getattr, self.path, layer)

    def read(self, layer: nn.Module) -> Any:
        owner = self.owner(layer)
        return getattr(owner, self.name) if holds(owner, self.name) else ABSENT

    def write(self, layer: nn.Module, value: Any) -> None:
        owner = self.owner(layer)
        if value is not ABSENT:
            setattr(owner, self.name, value)
        elif holds(owner, self.name):
            delattr(owner, self.name)

    def __str__(self) -> str:
        return ".".join((*self.path, self.name))


def is_users_code(module_name: str | None) -> bool:
    if is_generated_module(module_name or ""):
        return False
    package = (module_name or "").partition(".")[0]
    return package not in _LIBRARIES and package not in sys.stdlib_module_names


def owners(
    layer: Any, path: tuple[str, ...] = (), seen: set[int] | None = None
) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yields the layer, its modules, and the objects of the user's own classes that they hold."""
    seen = set() if seen is None else seen
    seen.add(id(layer))
    yield path, layer
    held = {name: getattr(layer, name, None) for name in attribute_names(layer)}
    held = {name: value for name, value in held.items() if _is_helper(value)}
    for name, part in {
        **held,
        **(child_table(layer) if isinstance(layer, nn.Module) else {}),
    }.items():
        if part is not None and id(part) not in seen:
            yield from owners(part, (*path, name), seen)


@contextmanager
def preserved(layer: nn.Module) -> Iterator[None]:
    """Puts back the attributes and buffers of a layer, which a copy's closures may still reach."""
    names = [Attribute(path, name) for path, own in owners(layer) for name in attribute_names(own)]
    held = {attribute: attribute.read(layer) for attribute in names}
    buffers = [(buffer, buffer.clone()) for buffer in layer.buffers() if not is_lazy(buffer)]
    try:
        yield
    finally:
        for attribute, value in held.items():
            if attribute.read(layer) is not value:
                attribute.write(layer, value)
        for buffer, before in buffers:
            if buffer.layout == torch.strided and not buffer.equal(before):
                buffer.data.copy_(before)  # A backward pass to come must not see a change.


def _is_helper(value: Any) -> bool:
    is_object = hasattr(value, "__dict__") and not isinstance(value, (type, Tensor, Enum))
    return is_object and is_users_code(type(value).__module__)
