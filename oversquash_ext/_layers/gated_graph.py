from functools import partial
from typing import Any

import torch
from torch import Tensor

from oversquash_ext._layers.layer import GraphLayer, as_graph
from oversquash_ext._layers.neighbours import (
    Graph,
    RealSteps,
    Reduce,
    Weight,
    aggregate_then,
    is_linear,
)
from oversquash_ext._layers.row_maps import has_hooks
from oversquash_ext._layers.small_graphs import gru_of_sum


class GatedGraphConv(GraphLayer):
    """The gated layer of Li et al.: `num_layers` steps of hᵢ ← GRU(Σⱼ hⱼ W, hᵢ).

    Args:
        out_channels: the width of the state h.
        num_layers: the number of steps, each with its own W.
        aggr: "sum" (or "add"), "mean", "max" or "min".
        bias: whether the GRU has biases.

    Examples:
        >>> layer = ox.nn.GatedGraphConv(16, num_layers=3)
        >>> layer(torch.randn(5, 8), torch.tensor([[0, 1], [1, 2]])).shape
        torch.Size([5, 16])
    """

    def __init__(
        self, out_channels: int, num_layers: int, aggr: str = "add", bias: bool = True
    ) -> None:
        super().__init__(aggr)
        self.out_channels = out_channels
        self.num_layers = num_layers
        self.weight = torch.nn.Parameter(torch.empty(num_layers, out_channels, out_channels))
        self.rnn = torch.nn.GRUCell(out_channels, out_channels, bias=bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.out_channels**-0.5
        torch.nn.init.uniform_(self.weight, -bound, bound)
        self.rnn.reset_parameters()

    def forward(
        self, x: Tensor, edge_index: Graph | Tensor, edge_weight: Tensor | None = None
    ) -> Tensor:
        """Runs all steps.

        Args:
            x: [N, at most out_channels], the first state. Narrower input is padded with zeros.
            edge_index: [2, E], or any kind of graph.
            edge_weight: [E], for listed edges.

        Returns:
            [N, out_channels].
        """
        return gated_graph(self, x, edge_index, self.aggr, edge_weight)


def gated_graph(
    layer: Any,
    x: Tensor,
    graph: Graph | Tensor,
    reduce: Reduce,
    edge_weight: Weight,
    real: RealSteps | None = None,
) -> Tensor:
    usual = as_graph(x, graph), reduce, edge_weight
    missing = layer.out_channels - x.size(1)
    if missing < 0:
        raise ValueError(f"x has {x.size(1)} channels, more than out_channels={layer.out_channels}")
    if missing > 0:
        x = torch.nn.functional.pad(x, (0, missing))
    for step in range(layer.num_layers):
        weight, over = (
            layer.weight[step],
            usual if real is None or real.on_pairs[step] else real[:3],
        )
        if (state := gru_of_sum(layer.rnn, weight, x, *over)) is not None:
            x = state
            continue
        transform = partial(torch.matmul, other=weight)
        if is_linear(over[1]):
            message = aggregate_then(transform, x, *over)
        else:
            message = aggregate_then(None, transform(x), *over)
        x = _gru(layer.rnn, message, x)
    return x


def _gru(cell: Any, message: Tensor, state: Tensor) -> Tensor:
    """Runs a `GRUCell`, by its formula where torch.compile cannot trace its CUDA kernel."""
    is_traced = state.is_cuda and torch.compiler.is_compiling()
    if not (is_traced and type(cell) is torch.nn.GRUCell and not has_hooks(cell)):
        return cell(message, state)
    driven = torch.nn.functional.linear(message, cell.weight_ih, cell.bias_ih).chunk(3, 1)
    held = torch.nn.functional.linear(state, cell.weight_hh, cell.bias_hh).chunk(3, 1)
    reset, update = ((driven[gate] + held[gate]).sigmoid() for gate in (0, 1))
    candidate = (driven[2] + reset * held[2]).tanh()
    return candidate + update * (state.to(candidate.dtype) - candidate)
