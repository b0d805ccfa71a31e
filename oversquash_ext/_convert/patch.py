"""Gives one layer instance another `forward`, by swapping its class for a subclass.

Its parameters, keys and hooks stay as they are, and so do the original class and its other
instances.
"""

import inspect
from functools import cache
from typing import Any, Protocol

import torch

from oversquash_ext._layers.layer import refuse_script

_ATTRIBUTE = "_oversquash_runner"


class Runner(Protocol):
    """Stands in for a changed layer's `forward`."""

    title: str
    context: Any

    def run(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...


def unchanged_type(layer: torch.nn.Module) -> Any:
    """Returns the layer's class as it was before any change."""
    return getattr(type(layer), "_unchanged_type", type(layer))


def runner_of(layer: torch.nn.Module) -> Runner | None:
    return vars(layer).get(_ATTRIBUTE)


def has_own_forward(layer: torch.nn.Module) -> bool:
    """Whether a `forward` was set on the instance, which hides that of any class."""
    return "forward" in vars(layer)


def apply(layer: torch.nn.Module, runner: Runner) -> None:
    vars(layer)[_ATTRIBUTE] = runner
    layer.__class__ = _subclass(unchanged_type(layer))


def undo(layer: torch.nn.Module) -> None:
    layer.__class__ = unchanged_type(layer)
    del vars(layer)[_ATTRIBUTE]


def _repr(self: Any) -> str:
    return f"{self._oversquash_runner.title}({self._unchanged_type.__repr__(self)})"


def _reduce_ex(self: Any, protocol: int) -> tuple[Any, ...]:
    return _blank_instance, (self._unchanged_type,), self.__getstate__()


def _blank_instance(original: type) -> Any:
    return object.__new__(_subclass(original))


@cache
def _subclass(original: Any) -> type:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self._oversquash_runner.run(self, args, kwargs)

    # Some models read the signature to decide what to hand a layer.
    vars(forward)["__signature__"] = inspect.signature(original.forward)
    members = {
        "forward": forward,
        "_unchanged_type": original,
        "__repr__": _repr,
        "__reduce_ex__": _reduce_ex,
        "__prepare_scriptable__": refuse_script,
        # PyG finds its generated `propagate` by these names, and would generate it anew.
        "__module__": original.__module__,
        "__qualname__": original.__qualname__,
    }
    return type(original.__name__, (original,), members)
