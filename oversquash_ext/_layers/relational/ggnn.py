import torch
from torch import Tensor

from oversquash_ext._layers.neighbours import aggregate_then
from oversquash_ext._layers.relational.base import RelationalLayer, activate, at_slots
from oversquash_ext.graph import Complete
from oversquash_ext.graph._typed import TypedEdges
from oversquash_ext.ops import aggregate


class GGNNLayer(RelationalLayer):
    """One step of a gated graph network: cell(Σ xⱼ Wᵣ, xᵢ).

    `weight` is W. Over all pairs it takes n d time.

    Args:
        channels: the width of input and output.
        num_relations: the number of edge types.
        activation: σ, in the cell.
        cell: "gru", as Keras 2.2 defines it, with hard-sigmoid gates and a reset before its matrix.
            Or "rnn", which is σ(m A + xᵢ B + b) for the sum m.

    Examples:
        >>> edges = ox.Adjacency(torch.tensor([[0, 1], [1, 2]]), 5)
        >>> both = ox.EdgesAndPairs(edges, ox.Complete.from_sizes([3, 2]))  # relations 0 and 1
        >>> ox.nn.GGNNLayer(8, num_relations=2)(torch.randn(5, 8), both).shape
        torch.Size([5, 8])
    """

    def __init__(
        self, channels: int, num_relations: int = 1, *, activation: str = "tanh", cell: str = "gru"
    ) -> None:
        super().__init__(channels, channels, num_relations, activation)
        if cell not in ("gru", "rnn"):
            raise ValueError(f"cell must be 'gru' or 'rnn', not {cell!r}")
        self.weight = self._matrices(channels, channels)
        self.cell = _Cell(channels, activation, is_gated=cell == "gru")
        self.reset_parameters()

    def _over_edges(self, source: Tensor, target: Tensor, edges: TypedEdges) -> Tensor:
        messages = at_slots(source, self.weight, edges.source_slots())
        return aggregate(messages, edges.slots_to_nodes())

    def _reduce_pairs(
        self, source: Tensor, target: Tensor, pairs: Complete, relation: int, reduce: str
    ) -> Tensor:
        return aggregate_then(lambda total: total @ self.weight[relation], source, pairs, reduce)

    def _update(self, messages: Tensor, target: Tensor) -> Tensor:
        return self.cell(messages, target)


class _Cell(torch.nn.Module):
    """Unlike torch's GRU, this one has hard-sigmoid gates, and resets before the matrix."""

    def __init__(self, channels: int, activation: str, is_gated: bool) -> None:
        super().__init__()
        self.activation, self.is_gated = activation, is_gated
        width = 3 * channels if is_gated else channels  # Update gate, reset gate, candidate.
        self.input_weight = torch.nn.Parameter(torch.empty(channels, width))
        self.state_weight = torch.nn.Parameter(torch.empty(channels, width))
        self.bias = torch.nn.Parameter(torch.empty(width))

    def reset_parameters(self) -> None:
        torch.nn.init.xavier_uniform_(self.input_weight)
        wide = torch.empty_like(self.state_weight, dtype=torch.float32)  # QR takes no 16 bits.
        self.state_weight.detach().copy_(torch.nn.init.orthogonal_(wide))
        torch.nn.init.zeros_(self.bias)

    def forward(self, message: Tensor, state: Tensor) -> Tensor:
        driven = torch.addmm(self.bias, message, self.input_weight)
        if not self.is_gated:
            return activate(self.activation, torch.addmm(driven, state, self.state_weight))
        split = 2 * state.size(1)
        gates, candidate = driven.split(split, 1)
        of_gates, of_candidate = self.state_weight.split(split, 1)
        gates = torch.addmm(gates, state, of_gates, alpha=0.2, beta=0.2) + 0.5
        update, reset = gates.clamp(0, 1).chunk(2, 1)
        candidate = activate(self.activation, torch.addmm(candidate, reset * state, of_candidate))
        return candidate + update * (state - candidate)
