from typing import Any

import torch
from torch import Tensor

from oversquash_ext._layers import attention_layer as shared
from oversquash_ext._layers.layer import Features, both_ends, widths
from oversquash_ext._layers.linear import linear
from oversquash_ext._layers.neighbours import Graph
from oversquash_ext.graph import Adjacency
from oversquash_ext.ops._attend import attend
from oversquash_ext.ops._checks import check_finite
from oversquash_ext.ops._rows import promoted


class GATv2Conv(shared.AttentionLayer):
    """The attention layer of Brody et al., with the arguments of PyG's `GATv2Conv`.

    `add_self_loops` overrides a `Complete` without self pairs.
    """

    def __init__(
        self,
        in_channels: int | tuple[int, int],
        out_channels: int,
        heads: int = 1,
        concat: bool = True,
        negative_slope: float = 0.2,
        dropout: float = 0.0,
        add_self_loops: bool = True,
        edge_dim: int | None = None,
        fill_value: float | Tensor | str = "mean",
        bias: bool = True,
        share_weights: bool = False,
        residual: bool = False,
    ) -> None:
        super().__init__(in_channels, out_channels, heads, concat, dropout, edge_dim)
        check_finite(negative_slope, "negative_slope")
        self.negative_slope = negative_slope
        self.add_self_loops = add_self_loops
        self.fill_value = fill_value
        self.share_weights = share_weights
        self.residual = residual

        source, target = widths(in_channels)
        wide, total = heads * out_channels, out_channels * (heads if concat else 1)
        self.lin_l = linear(source, wide, bias=bias, glorot=True)
        self.lin_r = self.lin_l if share_weights else linear(target, wide, bias=bias, glorot=True)
        self.att = torch.nn.Parameter(torch.empty(1, heads, out_channels))
        self.lin_edge = (
            None if edge_dim is None else linear(edge_dim, wide, bias=False, glorot=True)
        )
        self.res = linear(target, total, bias=False, glorot=True) if residual else None
        self.bias = torch.nn.Parameter(torch.empty(total)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        shared.glorot(self.att)
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)

    def forward(
        self, x: Features, edge_index: Graph | Tensor, edge_attr: Tensor | None = None
    ) -> Tensor:
        return gatv2(self, x, edge_index, edge_attr)


def gatv2(
    layer: Any,
    x: Features,
    graph: Graph | Tensor,
    edge_attr: Tensor | None = None,
    *,
    pair_attr: Tensor | None = None,
    mean: bool = False,
) -> Tensor:
    """`pair_attr` is one row of features for all pairs of a `Complete`."""
    source, target, graph = both_ends(layer, x, graph)
    graph = shared.one_kind(layer, graph, edge_attr)
    graph, loops = shared.with_loops(layer, graph)
    query = key = value = shared.split_heads(layer, layer.lin_l(source))
    if not (layer.share_weights and target is source):
        query = shared.split_heads(layer, layer.lin_r(target))
    if pair_attr is not None:
        query = query + shared.split_heads(layer, layer.lin_edge(pair_attr))

    bias = None
    if edge_attr is not None:
        features, graph = shared.edge_features(layer, edge_attr, graph, loops)
        bias = _mask_listed_loops(graph, loops, layer.heads) if loops > 0 else None
        graph, (value,) = shared.through_edges(graph, loops, value)
        key, loops = value + features, 0
    query, key, value = promoted(query, key, value)
    out = attend(
        "gatv2",
        query,
        key,
        value,
        graph,
        weight=layer.att[0],
        bias=bias,
        slope=layer.negative_slope,
        dropout=shared.dropout_now(layer),
        loops=loops,
    )
    out = shared.averaged(out, graph) if mean else out
    return shared.finish_gat(layer, out, target, layer.att)


def _mask_listed_loops(graph: Adjacency, loops: int, heads: int) -> Tensor:
    source, target = graph._edge_index.unbind()
    is_listed_loop = torch.nn.functional.pad(source == target, (0, loops))
    return torch.where(is_listed_loop, -torch.inf, 0.0).unsqueeze(1).expand(-1, heads)
