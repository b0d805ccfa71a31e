"""One hop with the weights D^-1/2 A D^-1/2, which GCN and its relatives share."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from oversquash_ext._layers.neighbours import (
    Graph,
    PairWeight,
    Reduce,
    Weight,
    aggregate_then,
    degrees,
    scaled,
)
from oversquash_ext.graph import Adjacency, Complete, EdgesAndPairs
from oversquash_ext.ops import aggregate
from oversquash_ext.ops._pool import broadcast
from oversquash_ext.reference import accumulator

Hop = Callable[[Tensor], Tensor]


def loops_weigh_as_pairs(self_pairs: bool, weight: Weight, loop_weight: float | None) -> bool:
    """Whether the added loops have the pairs' weight.

    As in PyG 2.8, `loop_weight` counts only for missing loops, and only beside other weights.
    """
    if loop_weight is None or self_pairs or weight is None:
        return True
    return not isinstance(weight, PairWeight) and bool(weight == loop_weight)


def uniform_propagate(
    graph: Complete, reduce: Reduce, adds_loops: bool, transform: Hop | None = None
) -> Hop:
    """Returns a hop over pairs of one weight, followed by a `transform` of each row."""
    if adds_loops and not graph.self_pairs:
        graph = graph._with_self_pairs(True)
    # All nodes of a graph have one degree, so normalising divides by it: a sum becomes a mean.
    if isinstance(reduce, str) and reduce == "sum":
        return partial(aggregate_then, transform, graph=graph, reduce="mean")

    def hop(x: Tensor) -> Tensor:
        shares = degrees(graph).clamp(min=1).to(accumulator(x.dtype)).reciprocal()
        return aggregate_then(transform, scaled(x, shares), graph, reduce)

    return hop


def normalised_hop(
    graph: Graph, weight: Weight, loop_weight: float | None, reduce: Reduce, dtype: torch.dtype
) -> Hop:
    """Returns one hop. `loop_weight` is None to add no loops.

    Unless all weights are equal, `reduce` must be a sum.
    """
    if not isinstance(graph, Complete):
        assert not isinstance(weight, float)
        if isinstance(graph, Adjacency) and weight is None:
            return _unweighted_hop(graph, loop_weight is not None, accumulator(dtype))
        return _weighted_hop(graph, weight, loop_weight, accumulator(dtype))
    if loops_weigh_as_pairs(graph.self_pairs, weight, loop_weight):
        return uniform_propagate(graph, reduce, loop_weight is not None)
    assert weight is not None
    assert loop_weight is not None
    if isinstance(weight, PairWeight):  # In 16 bits, the plain sum of the pairs may overflow.
        of_pairs = degrees(graph) * weight.by_node(graph, dtype)
        heard, own = of_pairs / (of_pairs + loop_weight), loop_weight / (of_pairs + loop_weight)
        return lambda h: scaled(aggregate(h, graph, "mean"), heard) + scaled(h, own)
    total = degrees(graph).to(accumulator(dtype)) * weight + loop_weight
    return lambda h: scaled(aggregate(h, graph), weight / total) + scaled(h, loop_weight / total)


def _unweighted_hop(edges: Adjacency, adds_loops: bool, dtype: torch.dtype) -> Hop:
    """Returns the commonest case of `_weighted_hop`, in far fewer steps."""

    def weights() -> Tensor:
        source, target = edges._edge_index.unbind()
        scale = degrees(edges).to(dtype).rsqrt().nan_to_num(posinf=0)
        return scale.index_select(0, source) * scale.index_select(0, target)

    if adds_loops:
        looped, weight, _ = edges._with_loops(dtype)
        return partial(aggregate, graph=looped, edge_weight=weight)
    return partial(aggregate, graph=edges, edge_weight=edges._derive(("gcn", dtype), weights))


def _weighted_hop(
    graph: Adjacency | EdgesAndPairs,
    weights: Tensor | PairWeight | None,
    loop_weight: float | None,
    dtype: torch.dtype,
) -> Hop:
    edges, pairs = (graph, None) if isinstance(graph, Adjacency) else (graph.edges, graph.pairs)
    given = weights.listed if isinstance(weights, PairWeight) else weights
    ones = torch.ones(edges.num_targets, dtype=dtype, device=edges.device)
    weight = ones.new_ones(edges.num_edges) if given is None else given.to(dtype)
    if loop_weight is not None:  # Each node gets exactly one loop, in place of any that it has.
        listed = edges.num_edges
        edges, _, places = edges._with_loops(dtype)
        has_self_pairs = pairs is not None and pairs.self_pairs
        if weights is None or has_self_pairs:  # A self pair comes last, so it is the one loop.
            loop_weight = 0.0 if has_self_pairs else 1.0
            places = torch.nn.functional.pad(places[:listed], (0, ones.size(0)))
        constants = ones.new_full((1,), loop_weight), ones.new_zeros(1)
        weight = torch.cat([*constants, weight]).index_select(0, places)

    degree = aggregate(ones, edges, "sum", weight)
    if pairs is not None:
        of_pairs = degrees(pairs)
        if isinstance(weights, PairWeight):
            of_pairs = of_pairs * weights.by_node(pairs, dtype)
        degree = degree + of_pairs
    is_alone = degree == 0
    scale = degree.masked_fill(is_alone, 1).rsqrt().masked_fill(is_alone, 0)
    of_source, of_target = (broadcast(scale[:, None], edges._edges_by(end))[:, 0] for end in (0, 1))
    weight = of_source * weight * of_target

    def hop(h: Tensor) -> Tensor:
        out = aggregate(h, edges, "sum", weight)
        if pairs is None:
            return out
        return out + scaled(aggregate(scaled(h, scale), pairs, "mean"), scale * of_pairs)

    return hop
