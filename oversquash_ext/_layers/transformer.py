from typing import Any

import torch
from torch import Tensor

from oversquash_ext._layers import attention_layer as shared
from oversquash_ext._layers.layer import Features, both_ends, widths
from oversquash_ext._layers.linear import linear
from oversquash_ext._layers.neighbours import Graph
from oversquash_ext.graph import Adjacency
from oversquash_ext.ops import dot_attention


class TransformerConv(shared.AttentionLayer):
    """The graph transformer layer of Shi et al., with the arguments of PyG's `TransformerConv`."""

    def __init__(
        self,
        in_channels: int | tuple[int, int],
        out_channels: int,
        heads: int = 1,
        concat: bool = True,
        beta: bool = False,
        dropout: float = 0.0,
        edge_dim: int | None = None,
        bias: bool = True,
        root_weight: bool = True,
    ) -> None:
        super().__init__(in_channels, out_channels, heads, concat, dropout, edge_dim)
        self.beta = beta and root_weight
        self.root_weight = root_weight

        source, target = widths(in_channels)
        wide, total = heads * out_channels, out_channels * (heads if concat else 1)
        self.lin_key = linear(source, wide, bias=bias)
        self.lin_query = linear(target, wide, bias=bias)
        self.lin_value = linear(source, wide, bias=bias)
        self.lin_edge = None if edge_dim is None else linear(edge_dim, wide, bias=False)
        self.lin_skip = linear(target, total, bias=bias)  # PyG keeps it even without root_weight.
        self.lin_beta = linear(3 * total, 1, bias=False) if self.beta else None

    def forward(
        self, x: Features, edge_index: Graph | Tensor, edge_attr: Tensor | None = None
    ) -> Tensor:
        return transformer(self, x, edge_index, edge_attr)


def transformer(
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
    query = shared.split_heads(layer, layer.lin_query(target))
    key = shared.split_heads(layer, layer.lin_key(source))
    value = shared.split_heads(layer, layer.lin_value(source))
    if edge_attr is not None:
        features, graph = shared.edge_features(layer, edge_attr, graph, 0)
        graph, (key, value) = shared.through_edges(graph, 0, key, value)
        key, value = key + features, value + features
    elif pair_attr is not None:
        features = shared.split_heads(layer, layer.lin_edge(pair_attr))
        key, value = key + features, value + features
    elif layer.lin_edge is not None and isinstance(graph, Adjacency):
        raise ValueError("this TransformerConv was built with edge_dim, so it needs edge_attr")

    out = dot_attention(query, key, value, graph, dropout=shared.dropout_now(layer))
    if out.is_cuda and torch.is_autocast_enabled("cuda"):  # There, PyG's softmax is float32.
        out = out.to(torch.promote_types(out.dtype, torch.float32))
    out = shared.join_heads(layer, shared.averaged(out, graph) if mean else out)
    if not layer.root_weight:
        return out
    root = layer.lin_skip(target)
    if layer.lin_beta is None:
        return out + root
    beta = layer.lin_beta(torch.cat([out, root, out - root], 1)).sigmoid()
    return beta * root + (1 - beta) * out
