from typing import Any

import torch
from torch import Tensor

from oversquash_ext._layers import attention_layer as shared
from oversquash_ext._layers.attention_parts import attend_parts, parts_of
from oversquash_ext._layers.layer import Features, both_ends, widths
from oversquash_ext._layers.linear import linear
from oversquash_ext._layers.neighbours import Graph
from oversquash_ext.ops._checks import check_finite
from oversquash_ext.ops._rows import promoted


class GATv2Conv(shared.AttentionLayer):
    """The attention layer of Brody et al., whose score is att · LeakyReLU(lin_l(xⱼ) + lin_r(xᵢ)).

    Args:
        in_channels: the input's width, or those of (sources, targets). -1 finds it when first run.
        out_channels: the width of one head.
        heads: the number of heads.
        concat: whether to join the heads side by side, or else average them.
        negative_slope: that of the LeakyReLU.
        dropout: the share of attention weights to drop in training.
        add_self_loops: gives each node one loop. It overrides a `Complete` without self pairs.
        edge_dim: the width of `edge_attr`, if there is any.
        fill_value: the features of added loops, or the reduction of a node's edges that gives them.
        bias: whether lin_l, lin_r and the output have biases.
        share_weights: whether lin_r is lin_l.
        residual: whether to add a linear map of the node's own input.

    Examples:
        >>> layer = ox.nn.GATv2Conv(8, 16, heads=4, concat=False)
        >>> layer(torch.randn(5, 8), ox.Complete.from_sizes([3, 2])).shape
        torch.Size([5, 16])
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
        """Lets each node attend to its sources.

        Args:
            x: [N, in_channels], or a pair (sources, targets).
            edge_index: [2, E], or any kind of graph.
            edge_attr: [E, edge_dim], for listed edges.

        Returns:
            [targets, heads × out_channels], or without `concat` [targets, out_channels].
        """
        return gatv2(self, x, edge_index, edge_attr)


def gatv2(
    layer: Any,
    x: Features,
    graph: Graph | Tensor,
    edge_attr: Tensor | None = None,
    *,
    pair_attr: Tensor | None = None,
    mean: bool = False,
    weighs_pairs: bool = False,
) -> Tensor:
    """`pair_attr` is one row of features for all pairs. See `Parts` for `weighs_pairs`."""
    source, target, graph = both_ends(layer, x, graph)
    parts = parts_of(layer, graph, edge_attr, pair_attr, weighs_pairs)
    query = value = shared.split_heads(layer, layer.lin_l(source))
    if not (layer.share_weights and target is source):
        query = shared.split_heads(layer, layer.lin_r(target))
    of_pairs = query
    if pair_attr is not None:
        of_pairs = query + shared.split_heads(layer, layer.lin_edge(pair_attr))
    query, of_pairs, value = promoted(query, of_pairs, value)
    out = attend_parts(
        "gatv2",
        parts,
        (query, value, value),
        (of_pairs, value, value),
        shared.edge_vectors(layer, parts.features),
        weight=layer.att[0],
        slope=layer.negative_slope,
        dropout=shared.dropout_now(layer),
    )
    out = shared.averaged(out, parts.pairs) if mean else out
    return shared.finish_gat(layer, out, target, layer.att)
