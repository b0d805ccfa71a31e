"""What the layers with a weight for each relation share."""

from typing import Any

import torch
from torch import Tensor

from oversquash_ext._layers.layer import Features, both_ends
from oversquash_ext._layers.neighbours import Graph
from oversquash_ext.graph import Adjacency, Complete, EdgesAndPairs
from oversquash_ext.graph._checks import as_count
from oversquash_ext.graph._host import own_graph
from oversquash_ext.graph._slots import edges_of_type


def typed_ends(
    layer: Any, x: Features, graph: Graph | Tensor, edge_type: Tensor | int | None
) -> tuple[Tensor, Tensor, Graph, int]:
    """Returns the sources' features, the targets', the graph, and the relation of any pairs."""
    if isinstance(graph, Complete):
        if isinstance(edge_type, Tensor):
            raise ValueError("with a Complete, edge_type is one number: the relation of all pairs")
        return *both_ends(layer, x, graph), pair_relation(layer, edge_type, beside_edges=False)
    if edge_type is not None and not isinstance(graph, Tensor):
        raise ValueError("give edge_type to the Adjacency, not to the layer")
    source, target, graph = both_ends(layer, x, graph, edge_type)  # type: ignore[arg-type]
    if isinstance(graph, EdgesAndPairs):
        return source, target, graph, pair_relation(layer, graph.pair_type, beside_edges=True)
    if isinstance(graph, Adjacency) and graph._types is None and layer.num_relations > 1:
        raise ValueError(
            f"this {type(layer).__name__} has several relations, so it needs edge_type"
        )
    return source, target, graph, 0


def pair_relation(layer: Any, chosen: int | None, *, beside_edges: bool) -> int:
    count = getattr(layer, "num_relations", None)
    if chosen is None:
        return count - 1 if beside_edges and count is not None else 0
    chosen = as_count(chosen, "edge_type")
    if chosen < 0 or (count is not None and chosen >= count):
        raise ValueError(
            f"the pairs cannot be relation {chosen}: {type(layer).__name__} has "
            f"num_relations={count}"
        )
    return chosen


def by_relation(graph: Graph, count: int, relation: int) -> dict[int, Graph]:
    """Returns the graph of each relation that may have edges. All pairs, if any, are `relation`."""
    if isinstance(graph, Complete):
        return {relation: graph}
    edges = graph.edges if isinstance(graph, EdgesAndPairs) else graph
    split = edges._derive(("relations", count), lambda: _split(edges, count))
    graphs: dict[int, Graph] = dict(enumerate(split))
    if isinstance(graph, EdgesAndPairs):
        graphs[relation] = EdgesAndPairs(split[relation], graph.pairs)
    return graphs


def _split(edges: Adjacency, count: int) -> list[Adjacency]:
    types = edges._types_under(count)
    if count == 1:
        return [edges._copy()]  # The graph itself would make a cycle, and be freed late.
    relations, sizes = edges._types, edges._host_type_sizes()
    if relations is None or sizes is None:
        parts = [edges_of_type(edges._edge_index, types, kind) for kind in range(count)]
    else:
        in_order = edges._edge_index.index_select(1, relations.perm)
        parts = list(in_order.split((sizes + [0] * count)[:count], 1))
    return [own_graph(part, edges.num_sources, edges.num_targets) for part in parts]


def into_relations(edges: Adjacency, count: int) -> Adjacency:
    """Returns the same edges, each ending in the row target * `count` + its relation."""

    def make() -> Adjacency:
        source, target = edges._edge_index.unbind()
        ends = torch.stack([source, edges._types_under(count).add(target, alpha=count)])
        return own_graph(ends, edges.num_sources, edges.num_targets * count)

    return edges._derive(("rows", count), make)
