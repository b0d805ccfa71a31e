"""Lets a model that was written for an `edge_index` take a built `Adjacency` in its place.

The model's own code gets the tensor, and our layers find the graph again by that tensor.
"""

from typing import Any

import torch
from torch import Tensor

from oversquash_ext._compat.tensors import version
from oversquash_ext._compat.tracing import assert_on_device
from oversquash_ext._convert.arguments import Call
from oversquash_ext.graph import Adjacency
from oversquash_ext.graph._cache import built_for_training


def may_hold_graphs(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    for value in (*args, *kwargs.values()):
        if value is not None and not isinstance(value, Tensor):
            return True
    return False


class GivenGraphs:
    """The built graphs among the arguments of one forward pass."""

    def __init__(self) -> None:
        self._graphs: list[tuple[Tensor, Adjacency]] = []
        self._holders: list[tuple[Any, Tensor, Adjacency]] = []

    def is_empty(self) -> bool:
        return not self._graphs

    def unpack(self, call: Call) -> Call:
        """Replaces arguments whose names hold "edge_index", and that attribute of a `Data`."""
        unpacked = {name: self._unpacked(name, value) for name, value in call.arguments.items()}
        return Call(unpacked, call.positional) if self._graphs else call

    def _unpacked(self, name: str, value: Any) -> Any:
        if value is None or isinstance(value, Tensor):
            return value
        if hasattr(value, "edge_attrs"):
            for store in value.edge_stores if hasattr(value, "edge_items") else [value]:
                graph = getattr(store, "edge_index", None)
                if isinstance(graph, Adjacency):  # No copy, since a model may store results in it.
                    store.edge_index = self._as_tensor(graph)
                    self._holders.append((store, store.edge_index, graph))
            return value
        return self._as_tensors(value) if "edge_index" in name or "edge_indices" in name else value

    def _as_tensors(self, value: Any) -> Any:
        """Unpacks a graph, or a dict, list or tuple that holds some."""
        if isinstance(value, Adjacency):
            return self._as_tensor(value)
        if type(value) is dict and any(isinstance(own, Adjacency) for own in value.values()):
            return {key: self._as_tensors(own) for key, own in value.items()}
        if type(value) in (list, tuple) and any(isinstance(own, Adjacency) for own in value):
            return type(value)([self._as_tensors(own) for own in value])
        return value

    def _as_tensor(self, graph: Adjacency) -> Tensor:
        edge_index = built_for_training(lambda: graph.edge_index)  # So that it counts its changes.
        self._graphs.append((edge_index, graph))
        return edge_index

    def graph_of(self, edge_index: Any) -> Adjacency | None:
        """Returns the graph that the model's caller built, if `edge_index` is or stands for one."""
        if isinstance(edge_index, Adjacency):
            return edge_index
        for tensor, graph in self._graphs:
            if tensor is not edge_index:
                continue
            if not torch.compiler.is_compiling():
                return graph if version(tensor) == 0 else None
            assert_on_device(
                (tensor == graph._edge_index).all(),
                "A compiled model changed its edge_index in place. Give it the tensor, and not an "
                "Adjacency.",
            )
            return graph
        return None

    def put_back(self) -> None:
        for data, tensor, graph in self._holders:
            if data.edge_index is tensor and (torch.compiler.is_compiling() or not version(tensor)):
                data.edge_index = graph
