"""Finds what a dense layer remembers of one matrix, by the trials that serve lists of edges."""

from typing import Any

import torch
from torch import Tensor, nn

from oversquash_ext._compat.tracing import is_traced
from oversquash_ext._convert.arguments import Call
from oversquash_ext._convert.state.memory import GraphMemory
from oversquash_ext.graph._pairs import check_pair_count

_EDGES, _MATRIX = "the trial's edges", "the trial's matrix"
_MOST_ENTRIES = 2**28


class MatrixMemory(GraphMemory):
    layout = torch.strided  # of the matrix that the model hands over

    def _learn(self, layer: nn.Module, call: Call, edges_name: str, nodes: int) -> None:
        if is_traced():
            raise ValueError(
                f"{self.label} keeps '{self.suspects[0]}' from call to call. To tell whether that "
                "belongs to one graph, call the model once before a tracer or a transform does."
            )
        adj = call.arguments[edges_name]
        check_pair_count(adj.numel(), _MOST_ENTRIES, f"The trial of what {self.label} remembers")
        trial = {
            edges_name: None,
            _EDGES: torch.empty(2, 0, device=adj.device),
            _MATRIX: (edges_name, tuple(adj.shape), adj.dtype, self.layout),
        }
        trial_call = _OnMatrix(call.arguments | trial, call.positional, call.packing)
        self.run_trials(layer, trial_call, _EDGES, nodes)


class _OnMatrix(Call):
    """A call that makes its matrix from a list of edges."""

    def run(self, layer: nn.Module) -> Any:
        given = dict(self.arguments)
        edges: Tensor = given.pop(_EDGES)
        name, shape, dtype, layout = given.pop(_MATRIX)
        adj = edges.new_zeros(shape, dtype=dtype)
        adj[..., edges[1], edges[0]] = 1
        given[name] = adj if layout == torch.strided else adj.to_sparse(layout=layout)
        return Call(given, self.positional, self.packing).run(layer)
