"""One hop with the weights D^-1/2 A D^-1/2, which GCN and its relatives share."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from oversquash_ext.graph import Adjacency, Complete, EdgesAndPairs
from oversquash_ext.nn._neighbours import (
    Graph,
    Reduce,
    Weight,
    aggregate_then,
    degrees,
    scaled,
)
from oversquash_ext.ops import aggregate
from oversquash_ext.reference import accumulator

Hop = Callable[[Tensor], Tensor]


def loops_weigh_as_pairs(self_pairs: bool, weight: Weight, loop_weight: float | None) -> bool:
    """As in PyG 2.8, `loop_weight` counts only for missing loops, and only beside other weights."""
    return loop_weight is None or self_pairs or weight is None or bool(weight == loop_weight)


def even_hop(
    transform: Hop, x: Tensor, graph: Complete, reduce: Reduce, adds_loops: bool
) -> Tensor:
    """A hop over pairs of one weight, and then a `transform` of each row."""
    if adds_loops:
        graph = graph._with_self_pairs(True)
    # All nodes of a graph have one degree, so normalising divides by it: a sum becomes a mean.
    if isinstance(reduce, str) and reduce == "sum":
        return aggregate_then(transform, x, graph, "mean")
    shares = degrees(graph).clamp(min=1).to(accumulator(x.dtype)).reciprocal()
    return aggregate_then(transform, scaled(x, shares), graph, reduce)


def normalised_hop(
    graph: Graph, weight: Weight, loop_weight: float | None, reduce: Reduce, dtype: torch.dtype
) -> Hop:
    """`loop_weight` is None to add no loops. Unless all weights are equal, `reduce` is a sum."""
    if not isinstance(graph, Complete):
        assert not isinstance(weight, float)
        if isinstance(graph, Adjacency) and weight is None:
            how = loop_weight is not None, accumulator(dtype)
            return graph._derive(("hop", *how), partial(_unweighted_hop, graph, *how))
        return _weighted_hop(graph, weight, loop_weight, accumulator(dtype))
    if loops_weigh_as_pairs(graph.self_pairs, weight, loop_weight):
        return lambda h: even_hop(lambda row: row, h, graph, reduce, loop_weight is not None)
    assert weight is not None
    assert loop_weight is not None
    total = degrees(graph).to(accumulator(dtype)) * weight + loop_weight
    return lambda h: scaled(aggregate(h, graph), weight / total) + scaled(h, loop_weight / total)


def _unweighted_hop(edges: Adjacency, adds_loops: bool, dtype: torch.dtype) -> Hop:
    """The commonest case of `_weighted_hop`, in far fewer steps."""
    source, target = edges._edge_index.unbind()
    if adds_loops:
        counted = (source != target).int()  # The new loops replace any that are listed.
        degree = counted.new_ones(edges.num_targets).index_add_(0, target, counted).to(dtype)
        scale = degree.rsqrt()
    else:
        scale = degrees(edges).to(dtype).rsqrt().nan_to_num(posinf=0)
    weight = scale.index_select(0, source) * scale.index_select(0, target)
    if adds_loops:
        weight = torch.cat([weight * counted, degree.reciprocal()])
        edges = edges._derive("loops", edges._with_loops)
    return lambda h: aggregate(h, edges, "sum", weight)


def _weighted_hop(
    graph: Adjacency | EdgesAndPairs,
    given: Tensor | None,
    loop_weight: float | None,
    dtype: torch.dtype,
) -> Hop:
    edges, pairs = (graph, None) if isinstance(graph, Adjacency) else (graph.edges, graph.pairs)
    source, target = edges._edge_index.unbind()
    ones = torch.ones(edges.num_targets, dtype=dtype, device=edges.device)
    weight = ones.new_ones(edges.num_edges) if given is None else given.to(dtype)
    loops = None
    if loop_weight is not None:  # Each node gets exactly one loop, in place of any that it has.
        is_loop, loops = source == target, ones
        if given is not None and not (pairs is not None and pairs.self_pairs):
            loops = _loop_weights(weight, is_loop, target, ones * loop_weight)
        weight = weight.masked_fill(is_loop, 0)
        pairs = None if pairs is None else pairs._with_self_pairs(False)

    degree = aggregate(ones, edges, "sum", weight)
    degree = degree if loops is None else degree + loops
    degree = degree if pairs is None else degree + degrees(pairs)
    scale = degree.masked_fill(degree == 0, 1).rsqrt().masked_fill(degree == 0, 0)
    weight = scale[source] * weight * scale[target]
    if loops is not None:  # As edges, they cost no pass of their own over the features.
        edges = edges._derive("loops", edges._with_loops)
        weight = torch.cat([weight, loops * scale * scale])

    def hop(h: Tensor) -> Tensor:
        out = aggregate(h, edges, "sum", weight)
        return out if pairs is None else out + scaled(aggregate(scaled(h, scale), pairs), scale)

    return hop


def _loop_weights(weight: Tensor, is_loop: Tensor, target: Tensor, default: Tensor) -> Tensor:
    """The weight of each node's last loop, or `default` where it has none."""
    numbers = torch.arange(1, weight.size(0) + 1, device=weight.device) * is_loop
    last = numbers.new_zeros(default.shape).scatter_reduce(0, target.long(), numbers, "amax")
    return torch.where(last > 0, torch.nn.functional.pad(weight, (1, 0))[last], default)
