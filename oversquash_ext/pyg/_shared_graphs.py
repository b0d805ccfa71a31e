"""Builds each `Adjacency` once for a forward pass, and never keeps one beyond it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from oversquash_ext.graph import Adjacency
from oversquash_ext.pyg._scope import Scope


class _Seen(NamedTuple):
    """Recognises a tensor again, unless it was changed in place."""

    tensor: Tensor | None
    mark: Tensor | int | None

    @staticmethod
    def of(tensor: Tensor | None) -> "_Seen":
        if tensor is None:
            return _Seen(None, None)
        # A tensor made under inference_mode does not count its changes.
        return _Seen(tensor, tensor.clone() if tensor.is_inference() else tensor._version)

    def matches(self, tensor: Tensor | None) -> bool:
        if tensor is None or tensor is not self.tensor:
            return tensor is self.tensor
        if isinstance(self.mark, Tensor):
            return torch.equal(self.mark, tensor)
        return self.mark == tensor._version


class SharedGraphs(Scope):
    def enter(self, model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.local.call = []

    def leave(self, model: torch.nn.Module, args: Any, output: Any) -> None:
        if not torch.compiler.is_compiling():
            for *_, graph in self.current() or ():
                graph._derived.clear()  # It refers back to the graph, which would delay freeing it.
        super().leave(model, args, output)

    def adjacency(
        self, edge_index: Tensor, edge_type: Tensor | None, sizes: tuple[int, int], reverse: bool
    ) -> Adjacency:
        # The compiler cannot see in-place changes here, but it merges repeated builds itself.
        built = None if torch.compiler.is_compiling() else self.current()
        for seen_edges, seen_types, how, graph in built or ():
            if (
                how == (sizes, reverse)
                and seen_edges.matches(edge_index)
                and seen_types.matches(edge_type)
            ):
                return graph
        graph = Adjacency(edge_index.flip(0) if reverse else edge_index, sizes, edge_type=edge_type)
        if built is not None:
            graph._derived = {}
            built.append((_Seen.of(edge_index), _Seen.of(edge_type), (sizes, reverse), graph))
        return graph
