"""What the three attention layers share."""

import warnings
from typing import Any

import torch
from torch import Tensor

from oversquash_ext._layers.layer import GraphLayer, reset
from oversquash_ext._layers.neighbours import Graph, degrees, reduce_sources, scaled
from oversquash_ext.graph import Adjacency, Complete, EdgesAndPairs
from oversquash_ext.graph._checks import check_dense, check_same_device
from oversquash_ext.graph._csr import Segments, group_unchecked
from oversquash_ext.graph._pairs import DEFAULT_MAX_PAIRS
from oversquash_ext.graph._transfers import upload
from oversquash_ext.ops import aggregate
from oversquash_ext.ops._checks import check_dropout
from oversquash_ext.ops._scatter import scatter_unchecked


class AttentionLayer(GraphLayer):
    def __init__(
        self,
        in_channels: int | tuple[int, int],
        out_channels: int,
        heads: int,
        concat: bool,
        dropout: float,
        edge_dim: int | None,
    ) -> None:
        super().__init__("add")
        if heads < 1 or out_channels < 1:
            raise ValueError(
                f"heads and out_channels must be positive, not {heads}, {out_channels}"
            )
        check_dropout(dropout)
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.heads = heads
        self.concat = concat
        self.dropout = dropout
        self.edge_dim = edge_dim

    def reset_parameters(self) -> None:
        for child in self.children():
            reset(child)


def glorot(*parameters: Tensor | None) -> None:
    """Initialises attention vectors. As in PyG, the fans are the last two dimensions."""
    for parameter in parameters:
        if parameter is not None:
            torch.nn.init.xavier_uniform_(parameter[0].detach())


def one_kind(layer: Any, graph: Graph, edge_attr: Tensor | None) -> Adjacency | Complete:
    """Joins the parts of an `EdgesAndPairs` into one list, since one softmax spans them both."""
    if not isinstance(graph, EdgesAndPairs):
        return graph
    user = f"On an EdgesAndPairs, {type(layer).__name__}"
    if edge_attr is not None:
        raise ValueError(f"{user} takes no edge_attr: the pairs would have none")
    if not torch.compiler.is_compiling():
        warnings.warn(
            f"{user} lists every pair, in quadratic memory, up to {DEFAULT_MAX_PAIRS:,} of them.",
            stacklevel=1,
        )
    pairs, nodes = graph.pairs._all_pairs(DEFAULT_MAX_PAIRS, user), graph.pairs.num_nodes
    return Adjacency._unchecked(torch.cat([graph.edges.edge_index, pairs], 1), nodes, nodes)


def averaged(out: Tensor, graph: Graph) -> Tensor:
    """Divides by the degree after the softmax, as PyG's aggr="mean" does."""
    dtype = torch.promote_types(out.dtype, torch.float32)
    return scaled(out, degrees(graph).clamp(min=1).to(dtype).reciprocal())


def split_heads(layer: Any, x: Tensor) -> Tensor:
    return x.unflatten(1, (layer.heads, layer.out_channels))


def join_heads(layer: Any, out: Tensor) -> Tensor:
    return out.flatten(1) if layer.concat or layer.heads == 1 else out.mean(1)


def finish_gat(layer: Any, out: Tensor, target: Tensor | None, att: Tensor) -> Tensor:
    """Joins the heads, and adds the residual and the bias, for GAT and GATv2."""
    # Under autocast, PyG's attention vectors bring back their own precision.
    out = join_heads(layer, out.to(torch.promote_types(out.dtype, att.dtype)))
    if layer.res is not None and target is not None:
        out = out + layer.res(target)
    return out if layer.bias is None else out + layer.bias


def dropout_now(layer: Any) -> float:
    rate = layer.dropout if layer.training else 0.0
    check_dropout(rate)
    return rate


def with_loops(layer: Any, graph: Adjacency | Complete) -> tuple[Adjacency | Complete, int]:
    """The graph, and how many nodes of an `Adjacency` get a loop in place of their listed ones."""
    if not layer.add_self_loops:
        return graph, 0
    if isinstance(graph, Complete):
        return graph._with_self_pairs(True), 0
    return graph, min(graph.num_sources, graph.num_targets)


def edge_features(
    layer: Any, edge_attr: Tensor, graph: Adjacency | Complete, loops: int
) -> tuple[Tensor, Adjacency]:
    """`lin_edge` of each edge and then of each loop, as [E + loops, H, C]."""
    if isinstance(graph, Complete):
        raise ValueError("edge_attr cannot be used with a Complete, which lists no edges")
    if layer.lin_edge is None:
        raise ValueError(f"edge_attr needs a {type(layer).__name__} that was built with edge_dim")
    check_dense(edge_attr, "edge_attr")
    check_same_device(edge_attr, "edge_attr", graph.device, "the graph")
    if edge_attr.dim() not in (1, 2) or edge_attr.size(0) != graph.num_edges:
        raise ValueError(
            f"edge_attr must have shape [{graph.num_edges}, edge_dim], not {list(edge_attr.shape)}"
        )
    rows = edge_attr.unsqueeze(1) if edge_attr.dim() == 1 else edge_attr
    if loops > 0:
        rows = torch.cat([rows, _loop_features(rows, graph, loops, layer.fill_value)])
    return split_heads(layer, layer.lin_edge(rows)), graph


def _loop_features(rows: Tensor, graph: Adjacency, loops: int, fill: Any) -> Tensor:
    if isinstance(fill, str):
        segments = graph._derive(("loop features", loops), lambda: _by_loop(graph, loops))
        if fill == "mul":
            return scatter_unchecked(rows, segments.segment_of, loops + 1, fill)[:loops]
        return reduce_sources(rows, segments, fill)[:loops]
    if isinstance(fill, Tensor):
        return upload(fill, rows.device).to(rows.dtype).expand(loops, rows.size(1))
    return rows.new_full((loops, rows.size(1)), 1 if fill is None else fill)


def _by_loop(graph: Adjacency, loops: int) -> Segments:
    """Groups the edges by their target. Listed loops go to one more segment, which is dropped."""
    source, target = graph._edge_index.unbind()
    return group_unchecked(target.masked_fill(source == target, loops).clamp_(max=loops), loops + 1)


def through_edges(graph: Adjacency, loops: int, *sources: Tensor) -> tuple[Adjacency, list[Tensor]]:
    """Returns a graph whose sources are the edges and loops of `graph`, for features in a score.

    Also returns each of `sources` with a row for each of those.
    """

    def make() -> tuple[Adjacency, Adjacency]:
        nodes = torch.arange(loops, dtype=torch.int32, device=graph.device)
        source, target = torch.cat([graph._edge_index, nodes.expand(2, loops)], 1).unbind()
        count = source.size(0)
        edge = torch.arange(count, dtype=torch.int32, device=graph.device)
        return (
            Adjacency._unchecked(torch.stack([source, edge]), graph.num_sources, count),
            Adjacency._unchecked(torch.stack([edge, target]), count, graph.num_targets),
        )

    # Unlike indexing, `aggregate` has a bitwise repeatable gradient.
    gather, by_edge = graph._derive(("through edges", loops), make)
    return by_edge, [aggregate(rows, gather) for rows in sources]
