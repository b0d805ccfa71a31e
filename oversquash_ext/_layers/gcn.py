from typing import Any

import torch
from torch import Tensor

from oversquash_ext._layers.layer import GraphLayer, as_graph
from oversquash_ext._layers.linear import linear
from oversquash_ext._layers.neighbours import (
    Graph,
    PairWeight,
    Reduce,
    Weight,
    aggregate_then,
    is_linear,
)
from oversquash_ext._layers.normalised import (
    loops_weigh_as_pairs,
    normalised_hop,
    uniform_propagate,
)
from oversquash_ext._layers.row_maps import commutes_with_sums
from oversquash_ext.graph import Complete, EdgesAndPairs
from oversquash_ext.ops._checks import check_edge_weight
from oversquash_ext.ops._rows import as_dtype


class GCNConv(GraphLayer):
    """The graph convolution of Kipf & Welling: D^-1/2 (A + I) D^-1/2 x W + b.

    Args:
        in_channels: the input's width. -1 finds it when first run.
        out_channels: the output's width.
        improved: gives added loops the weight 2. As in PyG 2.8, it acts only with edge weights.
        cached: has no effect. To sort the edges only once, pass an `Adjacency`.
        add_self_loops: by default `normalize`. It overrides a `Complete` without self pairs.
        normalize: whether to scale by the degrees D.
        bias: whether to add b.

    Examples:
        >>> ox.nn.GCNConv(8, 16)(torch.randn(5, 8), ox.Complete.from_sizes([3, 2])).shape
        torch.Size([5, 16])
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
        """Convolves `x` over the graph.

        Args:
            x: [N, in_channels].
            edge_index: [2, E], or any kind of graph.
            edge_weight: [E], for listed edges.

        Returns:
            [N, out_channels].
        """
        return gcn(self, x, edge_index, "sum", edge_weight)


def gcn(
    layer: Any, x: Tensor, graph: Graph | Tensor, reduce: Reduce, edge_weight: Weight
) -> Tensor:
    graph = as_graph(x, graph)
    is_of_pairs = isinstance(edge_weight, float) and isinstance(graph, Complete)
    given = edge_weight.listed if isinstance(edge_weight, PairWeight) else edge_weight
    if given is not None and not is_of_pairs:
        listed = graph.edges if isinstance(graph, EdgesAndPairs) else graph
        check_edge_weight(given, listed)  # type: ignore[arg-type]
    lin, loops = layer.lin, loop_weight(layer)
    is_uniform = isinstance(graph, Complete) and loops_weigh_as_pairs(
        graph.self_pairs, edge_weight, loops
    )
    pools_first = is_uniform and is_linear(reduce) and commutes_with_sums(lin)

    def finish(out: Tensor) -> Tensor:
        out = lin(out) if pools_first else out
        # Under autocast, PyG's edge weights bring back the input's precision.
        if layer.normalize or edge_weight is not None:
            out = as_dtype(out, torch.promote_types(out.dtype, x.dtype))
        return out if (bias := layer.bias) is None else out + bias

    source = x if pools_first else lin(x)
    if not layer.normalize:
        return aggregate_then(finish, source, graph, reduce, edge_weight)
    if is_uniform:
        assert isinstance(graph, Complete)
        return uniform_propagate(graph, reduce, loops is not None, finish)(source)
    return finish(normalised_hop(graph, edge_weight, loops, reduce, source.dtype)(source))


def loop_weight(layer: Any) -> float | None:
    """Returns the weight of the loops that the layer adds, or None if it adds none."""
    if not (getattr(layer, "add_self_loops", False) and getattr(layer, "normalize", True)):
        return None
    return 2.0 if getattr(layer, "improved", False) else 1.0
