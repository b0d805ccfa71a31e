"""Reads what PyG's layers keep private. Nothing here imports PyG."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from torch import Tensor

# What a layer with cached=True keeps of the first graph that it sees.
CACHE_ATTRIBUTES = ("_cached_edge_index", "_cached_adj_t", "_cached_x", "_cached_h")
# How those two spell an edge type: what joins, opens and closes it, and what they replace by what.
_TYPE_KEYS = (("__", "", "", " -:", "_"), ("___", "<", ">", ".", "#"))
_STEPS = ("propagate", "message", "aggregate", "message_and_aggregate", "edge_update")


def step_hook_tables(layer: Any) -> list[tuple[str, dict[int, Any]]]:
    """The live tables of the hooks on each step of message passing, with the step's name."""
    if not hasattr(layer, "propagate"):
        return []
    return [
        (step, getattr(layer, f"_{step}_forward_{kind}"))
        for step in _STEPS
        for kind in ("pre_hooks", "hooks")
    ]


def cached_graph(layer: Any) -> tuple[Tensor, Tensor] | None:
    """The edges and normalised weights that a GCNConv with cached=True has kept, if any."""
    return layer._cached_edge_index


def is_stock_propagate(layer: Any, method: Any) -> bool:
    """Whether `method` is one of the two forms of `propagate` between which PyG itself switches."""
    forms = [getattr(type(layer), name, None) for name in ("_orig_propagate", "_jinja_propagate")]
    return getattr(method, "__func__", method) in forms


def is_generated_module(name: str) -> bool:
    """Whether PyG wrote this module from a template, to hold a layer's `propagate` or the like."""
    return name.endswith(("_propagate", "_edge_updater"))


def is_softmax(frame: FrameType) -> bool:
    """Whether this frame runs `torch_geometric.utils.softmax`."""
    is_pygs = frame.f_globals.get("__name__") == "torch_geometric.utils._softmax"
    return is_pygs and frame.f_code.co_name == "softmax"


def is_generated_member(name: str, member: Any) -> bool:
    """Whether PyG put this on a layer or its class, to speed up `propagate` or the like."""
    if name == "inspector" or name.startswith(("_orig_", "_jinja_")):
        return True
    return callable(member) and is_generated_module(getattr(member, "__module__", None) or "")


@contextmanager
def forgetting_sequentials() -> Iterator[None]:
    """Lets a block build PyG's `Sequential` from a seed that other blocks use too.

    PyG keeps each one's `forward` in a module whose name it draws from `random`. A later one that
    drew the same name would silently run the earlier one's layers.
    """
    before = set(sys.modules)
    try:
        yield
    finally:
        for name in set(sys.modules) - before:
            if re.search(r"_[0-9a-f]{6}$", name) and hasattr(sys.modules[name], "forward"):
                del sys.modules[name]


def is_named_for(layer_name: str, edge_type: tuple[Any, ...]) -> bool:
    """Whether `to_hetero` or `HeteroConv` keeps a layer under this type. None is any relation."""
    for separator, start, end, unsafe, safe in _TYPE_KEYS:
        source, relation, target = (
            None if own is None else "".join([safe if one in unsafe else one for one in own])
            for own in edge_type
        )
        head, tail = f"{start}{source}{separator}", f"{separator}{target}{end}"
        for key in layer_name.split("."):
            is_any = relation is None and key.startswith(head) and key.endswith(tail)
            if is_any or key == f"{head}{relation}{tail}":
                return True
    return False
