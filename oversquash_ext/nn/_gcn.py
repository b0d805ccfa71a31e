from typing import Any

import torch
from torch import Tensor

from oversquash_ext.graph import Adjacency, Complete
from oversquash_ext.nn._layer import Graph, GraphLayer, aggregate_then, as_graph, is_linear
from oversquash_ext.nn._linear import linear
from oversquash_ext.ops._aggregate import aggregate, check_edge_weight
from oversquash_ext.reference import accumulator


class GCNConv(GraphLayer):
    """The graph convolution of Kipf & Welling: D^-1/2 (A + I) D^-1/2 x W + b.

    The arguments are those of PyG's `GCNConv`. `cached` has no effect: to sort the edges only
    once, pass an `Adjacency`. `add_self_loops` overrides a `Complete` without self pairs.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        improved: bool = False,
        cached: bool = False,
        add_self_loops: bool | None = None,
        normalize: bool = True,
        bias: bool = True,
    ) -> None:
        super().__init__("add")
        if add_self_loops and not normalize:
            raise ValueError("add_self_loops=True needs normalize=True")
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.improved = improved
        self.cached = cached
        self.add_self_loops = normalize if add_self_loops is None else add_self_loops
        self.normalize = normalize
        self.lin = linear(in_channels, out_channels, bias=False, glorot=True)
        self.bias = torch.nn.Parameter(torch.zeros(out_channels)) if bias else None

    def reset_parameters(self) -> None:
        self.lin.reset_parameters()
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)

    def forward(
        self, x: Tensor, edge_index: Graph | Tensor, edge_weight: Tensor | None = None
    ) -> Tensor:
        graph = as_graph(x, edge_index)
        if edge_weight is not None:
            check_edge_weight(edge_weight, graph)
        if isinstance(graph, Complete):
            return gcn_over_all_pairs(self, x, graph, "sum")
        if self.normalize:
            return _finish(self, x, _normalised_sum(self, self.lin(x), graph, edge_weight))
        return _finish(self, x, aggregate(self.lin(x), graph, "sum", edge_weight))


def gcn_over_all_pairs(layer: Any, x: Tensor, graph: Complete, reduce: str) -> Tensor:
    if layer.add_self_loops:
        graph = graph._with_self_pairs(True)
    # All nodes of a graph have one degree, so normalising divides by it: a sum becomes a mean.
    if layer.normalize and reduce == "sum":
        reduce, source = "mean", x
    else:
        source = x / _degrees(graph).unsqueeze(1) if layer.normalize else x
    if is_linear(reduce):
        return aggregate_then(lambda row: _finish(layer, x, layer.lin(row)), source, graph, reduce)
    return aggregate_then(lambda row: _finish(layer, x, row), layer.lin(source), graph, reduce)


def _finish(layer: Any, x: Tensor, out: Tensor) -> Tensor:
    if layer.normalize:  # Under autocast, PyG's normalisation brings back the input's precision.
        out = out.to(torch.promote_types(out.dtype, x.dtype))
    return out if layer.bias is None else out + layer.bias


def _degrees(graph: Complete) -> Tensor:
    sizes = graph._graphs.counts()[graph._graphs.group_of]
    return sizes if graph.self_pairs else (sizes - 1).clamp(min=1)


def _normalised_sum(layer: GCNConv, h: Tensor, graph: Adjacency, given: Tensor | None) -> Tensor:
    dtype = accumulator(h.dtype)
    source, target = graph._edge_index.unbind()
    ones = h.new_ones(h.size(0), dtype=dtype)
    weight = h.new_ones(graph.num_edges, dtype=dtype) if given is None else given.to(dtype)
    loop_weight = ones
    if layer.add_self_loops:  # Each node gets exactly one loop, in place of any that it has.
        is_loop = source == target
        # As in PyG 2.8, `improved` takes effect only when edge weights are given.
        if given is not None:
            loop_weight = _loop_weights(weight, is_loop, target, ones * (1 + layer.improved))
        weight = weight.masked_fill(is_loop, 0)

    degree = aggregate(ones, graph, "sum", weight)
    degree = degree + loop_weight if layer.add_self_loops else degree
    scale = degree.masked_fill(degree == 0, 1).rsqrt().masked_fill(degree == 0, 0)
    out = aggregate(h, graph, "sum", scale[source] * weight * scale[target])
    if layer.add_self_loops:
        out = torch.addcmul(out, h, (loop_weight * scale * scale).unsqueeze(1)).to(h.dtype)
    return out


def _loop_weights(weight: Tensor, is_loop: Tensor, target: Tensor, default: Tensor) -> Tensor:
    """The weight of each node's last loop, or `default` where it has none."""
    numbers = torch.arange(1, weight.size(0) + 1, device=weight.device) * is_loop
    last = numbers.new_zeros(default.shape).scatter_reduce(0, target.long(), numbers, "amax")
    return torch.where(last > 0, torch.nn.functional.pad(weight, (1, 0))[last], default)
