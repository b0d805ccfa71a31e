from typing import Any

import torch
from torch import Tensor

from oversquash_ext._layers.layer import Features, GraphLayer, as_bipartite, reset, widths
from oversquash_ext._layers.linear import linear
from oversquash_ext._layers.neighbours import Graph, Reduce, aggregate_then
from oversquash_ext._layers.small_graphs import map_sum_and_own


class SAGEConv(GraphLayer):
    """The GraphSAGE layer of Hamilton et al.: lin_l(meanⱼ xⱼ) + lin_r(xᵢ).

    Args:
        in_channels: the input's width, or those of (sources, targets). -1 finds it when first run.
        out_channels: the output's width.
        aggr: "sum" (or "add"), "mean", "max" or "min".
        normalize: whether to scale each output row to length 1.
        root_weight: whether to add lin_r(xᵢ).
        project: whether the sources first pass a linear map and a ReLU.
        bias: whether lin_l has a bias.

    Examples:
        >>> sources, targets = torch.randn(3, 8), torch.randn(2, 4)
        >>> ox.nn.SAGEConv((8, 4), 16)((sources, targets), torch.tensor([[0, 2], [1, 1]])).shape
        torch.Size([2, 16])
    """

    def __init__(
        self,
        in_channels: int | tuple[int, int],
        out_channels: int,
        aggr: str = "mean",
        normalize: bool = False,
        root_weight: bool = True,
        project: bool = False,
        bias: bool = True,
    ) -> None:
        super().__init__(aggr)
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.normalize = normalize
        self.root_weight = root_weight
        self.project = project
        source, target = widths(in_channels)
        if project:
            if source == -1:
                raise ValueError("project=True needs in_channels, which cannot be -1")
            self.lin = linear(source, source, bias=True)
        self.lin_l = linear(source, out_channels, bias=bias)
        if root_weight:
            self.lin_r = linear(target, out_channels, bias=False)

    def reset_parameters(self) -> None:
        for child in self.children():
            reset(child)

    def forward(
        self, x: Features, edge_index: Graph | Tensor, size: tuple[int, int] | None = None
    ) -> Tensor:
        """Combines each node with its reduced sources.

        Args:
            x: [N, in_channels], or a pair (sources, targets), whose targets may be None.
            edge_index: [2, E], or any kind of graph.
            size: the numbers of (sources, targets) of a raw `edge_index`; by default from `x`.

        Returns:
            [targets, out_channels].
        """
        return sage(self, x, edge_index, self.aggr, size)


def sage(
    layer: Any,
    x: Features,
    graph: Graph | Tensor,
    reduce: Reduce,
    size: tuple[int, int] | None = None,
) -> Tensor:
    source, target, graph = as_bipartite(x, graph, size)
    is_plain = layer.root_weight and not layer.project
    out = map_sum_and_own(layer, "lin_l", "lin_r", x, graph, reduce) if is_plain else None
    if out is None:
        source = layer.lin(source).relu() if layer.project else source
        out = aggregate_then(layer.lin_l, source, graph, reduce)
        if layer.root_weight and target is not None:
            out = out + layer.lin_r(target)
    return torch.nn.functional.normalize(out, dim=-1) if layer.normalize else out
