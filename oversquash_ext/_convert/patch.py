"""Gives one layer instance another `forward`, by swapping its class for a subclass.

Its parameters, keys and hooks stay as they are, and so do the original class and its other
instances.
"""

import inspect
from functools import cache
from typing import Any, Protocol

import torch

from oversquash_ext._convert.arguments import unchanged_type

_ATTRIBUTE = "_oversquash_change"


class Change(Protocol):
    title: str
    scope: Any

    def run(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...


def change_of(layer: torch.nn.Module) -> Change | None:
    return vars(layer).get(_ATTRIBUTE)


def has_own_forward(layer: torch.nn.Module) -> bool:
    """A `forward` that was set on the instance would hide that of the subclass."""
    return "forward" in vars(layer)


def apply(layer: torch.nn.Module, change: Change) -> None:
    vars(layer)[_ATTRIBUTE] = change
    layer.__class__ = _subclass(unchanged_type(layer))


def undo(layer: torch.nn.Module) -> None:
    layer.__class__ = unchanged_type(layer)
    del vars(layer)[_ATTRIBUTE]


def _repr(self: Any) -> str:
    return f"{self._oversquash_change.title}({self._unchanged_type.__repr__(self)})"


def _reduce_ex(self: Any, protocol: int) -> tuple[Any, ...]:
    return _blank_instance, (self._unchanged_type,), self.__getstate__()


def _blank_instance(original: type) -> Any:
    return object.__new__(_subclass(original))


@cache
def _subclass(original: Any) -> type:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self._oversquash_change.run(self, args, kwargs)

    # Some models read the signature to decide what to hand a layer.
    vars(forward)["__signature__"] = inspect.signature(original.forward)
    # PyG finds its generated `propagate` by module and class name, and would generate it anew.
    names = {"__module__": original.__module__, "__qualname__": original.__qualname__}
    members = {"forward": forward, "__repr__": _repr, "__reduce_ex__": _reduce_ex}
    return type(original.__name__, (original,), {**names, **members, "_unchanged_type": original})
