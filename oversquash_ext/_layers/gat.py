import warnings
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import leaky_relu, pad

from oversquash_ext._layers import attention_layer as shared
from oversquash_ext._layers.attention_parts import Heads, Parts, attend_parts, parts_of
from oversquash_ext._layers.gat_scores import scores, value_and_scores
from oversquash_ext._layers.layer import Features, as_bipartite, widths
from oversquash_ext._layers.linear import linear
from oversquash_ext._layers.listening import announce
from oversquash_ext._layers.neighbours import Graph, graph_sizes
from oversquash_ext.graph import Complete, EdgesAndPairs
from oversquash_ext.ops._attend import attend_with_lse, merge_attention
from oversquash_ext.ops._checks import check_finite


class GATConv(shared.AttentionLayer):
    """The graph attention layer of Veličković et al., in O(n log n) time over all pairs.

    Args:
        in_channels: the input's width, or those of (sources, targets). -1 finds it when first run.
        out_channels: the width of one head.
        heads: the number of heads.
        concat: whether to join the heads side by side, or else average them.
        negative_slope: that of the LeakyReLU in the score.
        dropout: the share of attention weights to drop in training. Over all pairs, it makes
            training take quadratic time.
        add_self_loops: gives each node one loop. It overrides a `Complete` without self pairs.
        edge_dim: the width of `edge_attr`, if there is any.
        fill_value: the features of added loops, or the reduction of a node's edges that gives them.
        bias: whether to add a bias to the output.
        residual: whether to add a linear map of the node's own input.

    Examples:
        >>> ox.nn.GATConv(8, 16, heads=4)(torch.randn(5, 8), ox.Complete.from_sizes([3, 2])).shape
        torch.Size([5, 64])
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
        residual: bool = False,
    ) -> None:
        super().__init__(in_channels, out_channels, heads, concat, dropout, edge_dim)
        check_finite(negative_slope, "negative_slope")
        self.negative_slope = negative_slope
        self.add_self_loops = add_self_loops
        self.fill_value = fill_value
        self.residual = residual

        def project(width: int, to: int = heads * out_channels) -> torch.nn.Linear:
            return linear(width, to, bias=False, glorot=True)

        def vectors() -> torch.nn.Parameter:
            return torch.nn.Parameter(torch.empty(1, heads, out_channels))

        source, target = widths(in_channels)
        is_shared, total = isinstance(in_channels, int), out_channels * (heads if concat else 1)
        self.lin = project(source) if is_shared else None
        self.lin_src = None if is_shared else project(source)
        self.lin_dst = None if is_shared else project(target)
        self.att_src = vectors()
        self.att_dst = vectors()
        self.lin_edge = None if edge_dim is None else project(edge_dim)
        self.att_edge = None if edge_dim is None else vectors()
        self.res = project(target, total) if residual else None
        self.bias = torch.nn.Parameter(torch.empty(total)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        shared.glorot(self.att_src, self.att_dst, self.att_edge)
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)

    def forward(
        self,
        x: Features,
        edge_index: Graph | Tensor,
        edge_attr: Tensor | None = None,
        size: tuple[int, int] | None = None,
    ) -> Tensor:
        """Lets each node attend to its sources.

        Args:
            x: [N, in_channels], or a pair (sources, targets), whose targets may be None.
            edge_index: [2, E], or any kind of graph.
            edge_attr: [E, edge_dim], for listed edges.
            size: the numbers of (sources, targets) of a raw `edge_index`; by default from `x`.

        Returns:
            [targets, heads × out_channels], or without `concat` [targets, out_channels].
        """
        return gat(self, x, edge_index, edge_attr, size)


def gat(
    layer: Any,
    x: Features,
    graph: Graph | Tensor,
    edge_attr: Tensor | None = None,
    size: tuple[int, int] | None = None,
    *,
    pair_attr: Tensor | None = None,
    mean: bool = False,
    weighs_pairs: bool = False,
) -> Tensor:
    """`pair_attr` is one row of features for all pairs. See `Parts` for `weighs_pairs`."""
    source, target, graph = as_bipartite(x, graph, size)
    if layer.lin_edge is None and not isinstance(graph, Complete):
        edge_attr = None  # PyG ignores it.
    parts = parts_of(layer, graph, edge_attr, pair_attr, weighs_pairs)
    lin_src, lin_dst = (layer.lin_src, layer.lin_dst) if layer.lin is None else (layer.lin,) * 2
    value = lin_src(source)
    if target is source and lin_dst is lin_src:
        value, src_score, dst_score = value_and_scores(value, layer.att_src, layer.att_dst)
    else:
        value, src_score = value_and_scores(value, layer.att_src)
        if target is None:
            dst_score = src_score.new_zeros(
                (graph.pairs if isinstance(graph, EdgesAndPairs) else graph).num_targets,
                layer.heads,
            )
        else:
            (dst_score,) = scores(lin_dst(target), layer.att_dst)

    heads = of_pairs = dst_score, src_score, shared.split_heads(layer, value)
    if pair_attr is not None:
        of_pairs = dst_score + scores(layer.lin_edge(pair_attr), layer.att_edge)[0], *heads[1:]
    slope, dropout = layer.negative_slope, shared.dropout_now(layer)
    if dropout > 0 and parts.pairs is not None and not torch.compiler.is_compiling():
        _warn_of_quadratic_training()
    if parts.pairs is not None and parts.loops > 0 and dropout == 0 and parts.features is None:
        out = _with_loops_as_pairs(parts, heads, slope)
    else:
        of_edges = {"bias": _edge_scores(layer, parts.features)}
        out = attend_parts("gat", parts, heads, of_pairs, of_edges, slope=slope, dropout=dropout)
    out = shared.averaged(out, parts.pairs) if mean else out
    return shared.finish_gat(layer, out, target, layer.att_src)


def _edge_scores(layer: Any, features: Tensor | None) -> Tensor | None:
    if features is None:
        return None
    if (matrix := shared.edge_matrix(layer, features)) is None:
        return scores(layer.lin_edge(features), layer.att_edge)[0]
    (by_feature,) = scores(matrix, layer.att_edge)
    with torch.autocast(features.device.type, enabled=False):
        return features.to(by_feature.dtype) @ by_feature


def _with_loops_as_pairs(parts: Parts, heads: Heads, slope: float) -> Tensor:
    """Lets the self pairs stand for the loops, since only pairs that include them can be sorted."""
    assert parts.edges is not None
    assert parts.pairs is not None
    announce("gat", parts, heads, heads, {}, slope=slope)
    dst_score, src_score, value = heads
    is_loop = torch.eq(*parts.edges._edge_index).unsqueeze(1)
    mask = dst_score.new_zeros(is_loop.size(0), value.size(1)).masked_fill(is_loop, -torch.inf)
    listed = attend_with_lse("gat", *heads, parts.edges, bias=mask, slope=slope)
    out, lse = attend_with_lse("gat", *heads, parts.pairs._with_self_pairs(True), slope=slope)
    if not parts.weighs_pairs:
        return merge_attention([listed, (out, lse)])
    # A loop weighs 1, of which its self pair brings 1/n.
    sizes = graph_sizes(parts.pairs).unsqueeze(1).to(lse.dtype)
    looped, others = slice(parts.loops), parts.pairs.num_targets - parts.loops
    rest = leaky_relu(dst_score[looped] + src_score[looped], slope) + (-1 / sizes[looped]).log1p()
    if parts.pairs.is_bipartite:  # Only the first targets have a source of their own number.
        value = pad(value[looped], (0, 0, 0, 0, 0, others))
        rest = pad(rest, (0, 0, 0, others), value=-torch.inf)
    return merge_attention([listed, (out, lse - sizes.log()), (value, rest)])


@cache
def _warn_of_quadratic_training() -> None:
    warnings.warn(
        "A fully-adjacent GATConv with attention dropout takes time quadratic in a graph's nodes "
        "while training. Set that layer's `dropout` to 0 for O(n log n).",
        stacklevel=2,
    )
