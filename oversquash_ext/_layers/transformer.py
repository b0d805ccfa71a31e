from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.parametrize import is_parametrized

from oversquash_ext._compat.modules import has_pre_hooks
from oversquash_ext._layers import attention_layer as shared
from oversquash_ext._layers.attention_parts import attend_parts, parts_of
from oversquash_ext._layers.layer import Features, both_ends, widths
from oversquash_ext._layers.linear import linear
from oversquash_ext._layers.neighbours import Graph
from oversquash_ext._layers.row_maps import is_linear_map
from oversquash_ext.ops._rows import promoted


class TransformerConv(shared.AttentionLayer):
    """The graph transformer layer of Shi et al.: dot-product attention, and a skip connection.

    Args:
        in_channels: the input's width, or those of (sources, targets). -1 finds it when first run.
        out_channels: the width of one head.
        heads: the number of heads.
        concat: whether to join the heads side by side, or else average them.
        beta: whether a learned gate mixes attention and skip, which are otherwise added.
        dropout: the share of attention weights to drop in training.
        edge_dim: the width of `edge_attr`, whose linear map is added to keys and values.
        bias: whether the maps of nodes have biases.
        root_weight: whether there is a skip connection.

    Examples:
        >>> layer = ox.nn.TransformerConv(8, 16, heads=2, edge_dim=3)
        >>> layer(torch.randn(5, 8), torch.tensor([[0, 1], [1, 2]]), torch.randn(2, 3)).shape
        torch.Size([5, 32])
    """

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
        """Lets each node attend to its sources.

        Args:
            x: [N, in_channels], or a pair (sources, targets).
            edge_index: [2, E], or any kind of graph.
            edge_attr: [E, edge_dim], for listed edges.

        Returns:
            [targets, heads × out_channels], or without `concat` [targets, out_channels].
        """
        return transformer(self, x, edge_index, edge_attr)


def transformer(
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
    if layer.lin_edge is not None and parts.edges is not None and edge_attr is None:
        raise ValueError("this TransformerConv was built with edge_dim, so it needs edge_attr")
    projected = _projected(layer, source, target)
    query, key, value = (shared.split_heads(layer, rows) for rows in promoted(*projected[:3]))
    heads = of_pairs = query, key, value
    if pair_attr is not None:
        vector = shared.split_heads(layer, layer.lin_edge(pair_attr)).to(value.dtype)
        of_pairs = query, key + vector, value + vector
    out = attend_parts(
        "dot",
        parts,
        heads,
        of_pairs,
        shared.edge_vectors(layer, parts.features),
        scale=layer.out_channels**-0.5,
        dropout=shared.dropout_now(layer),
    )
    if out.is_cuda and torch.is_autocast_enabled("cuda"):  # There, PyG's softmax is float32.
        out = out.to(torch.promote_types(out.dtype, torch.float32))
    out = shared.join_heads(layer, shared.averaged(out, parts.pairs) if mean else out)
    if not layer.root_weight:
        return out
    root = projected[3]
    if layer.lin_beta is None:
        return out + root
    beta = layer.lin_beta(torch.cat([out, root, out - root], 1)).sigmoid()
    return beta * root + (1 - beta) * out


def _projected(layer: Any, source: Tensor, target: Tensor) -> Sequence[Tensor]:
    """The queries, keys, values and any root term. Where it can, it takes one matrix product."""
    maps = [layer.lin_query, layer.lin_key, layer.lin_value, *[layer.lin_skip] * layer.root_weight]
    if target is not source or not all(map(_is_stored_affine_map, maps)):
        return [part(x) for part, x in zip(maps, (target, source, source, target), strict=False)]
    weights, biases = [part.weight for part in maps], [part.bias for part in maps]
    joined = torch.nn.functional.linear(source, torch.cat(weights), torch.cat(biases))
    return joined.split([weight.size(0) for weight in weights], 1)


def _is_stored_affine_map(part: Any) -> bool:
    """Whether `part` is x Wᵀ + b for two plain parameters, which it does not compute first."""
    if not is_linear_map(part) or has_pre_hooks(part) or is_parametrized(part):
        return False
    return type(part.weight) is torch.nn.Parameter and type(part.bias) is torch.nn.Parameter
