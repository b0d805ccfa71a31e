"""Gives one layer instance a fully-adjacent `forward`, by swapping its class for a subclass.

Its parameters, keys and hooks stay as they are, and so do the original class and its other
instances.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oversquash_ext.nn._adapters import Formula
from oversquash_ext.pyg._boundary import Boundary


class _Change(NamedTuple):
    name: str
    formula: Formula
    boundary: Boundary


def is_changed(layer: torch.nn.Module) -> bool:
    return "_fully_adjacent" in vars(layer)


def change(layer: torch.nn.Module, name: str, formula: Formula, boundary: Boundary) -> None:
    vars(layer)["_fully_adjacent"] = _Change(name, formula, boundary)
    original: type = type(layer)
    layer.__class__ = _subclass(original)


def _forward(self: Any, x: Tensor, *edge_args: Any, **edge_kwargs: Any) -> Tensor:
    # The real edges play no part: every pair has weight 1, and edge features of zero.
    name, formula, boundary = self._fully_adjacent
    # Of the supported layers' arguments, only `return_attention_weights` is a bool.
    flags = [value for value in (*edge_args, *edge_kwargs.values()) if isinstance(value, bool)]
    # PyG's TransformerConv returns the weights for False too.
    if True in flags or (flags and type(self).__name__ == "TransformerConv"):
        raise ValueError(
            f"The fully-adjacent layer '{name}' cannot return_attention_weights: it never holds "
            "all n² of them. To see them, run the unchanged layer on explicit edges."
        )
    return formula(self, x, boundary.graph_for(name, x))


def _repr(self: Any) -> str:
    return f"FullyAdjacent({type(self).__base__.__repr__(self)})"  # type: ignore[call-arg]


def _reduce_ex(self: Any, protocol: int) -> tuple[Any, ...]:
    return _blank_instance, (type(self).__base__,), self.__getstate__()


def _blank_instance(original: type) -> Any:
    return object.__new__(_subclass(original))


@cache
def _subclass(original: type) -> type:
    # PyG finds its generated `propagate` by module and class name, and would generate it anew.
    members = {"__module__": original.__module__, "forward": _forward}
    return type(
        original.__name__, (original,), {**members, "__repr__": _repr, "__reduce_ex__": _reduce_ex}
    )
