"""The weights of an attention that runs in our kernels."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oversquash_ext._convert.inspection.rows import Rows, as_mask, computed, joined
from oversquash_ext._layers.attention_parts import Heads, Parts
from oversquash_ext._layers.neighbours import graph_sizes
from oversquash_ext.graph import Adjacency
from oversquash_ext.ops._attend import attend_with_lse

_WITH_A_ROW_FOR_EACH_EDGE = ("bias", "edge_attr")


class KernelCall(NamedTuple):
    """The arguments of `attend_parts`."""

    score: str
    parts: Parts
    heads: Heads
    of_pairs: Heads
    of_edges: dict[str, Any]
    options: dict[str, Any]


def kernel_weights(targets: Tensor, label: str, call: KernelCall) -> Rows:
    """`label` names the layer in messages."""
    score, parts, heads, of_pairs, of_edges, options = call
    chosen = as_mask(targets, heads[0].size(0), heads[0].device, label)
    options, found = {**options, "dropout": 0.0}, []
    if parts.edges is not None:
        for edge_index, places in _listed_into(chosen, parts.edges.edge_index, parts.loops):
            own = {
                name: value[places] if name in _WITH_A_ROW_FOR_EACH_EDGE else value
                for name, value in of_edges.items()
                if value is not None
            }
            found.append(_scores(score, heads, edge_index, {**own, **options}))
    if parts.pairs is not None:
        pairs = parts.pairs.into(chosen).edge_index
        rows = _scores(score, of_pairs, pairs[:, _is_kept(pairs, parts.loops)], options)
        if parts.weighs_pairs:
            sizes = graph_sizes(parts.pairs)[rows.edge_index[1], None]
            rows.values.sub_(sizes.to(rows.values.dtype).log())
        found.append(rows)
    return joined(found).softmax()


def _is_kept(edge_index: Tensor, loops: int) -> Tensor:
    """An added loop takes the place of any other between the same two nodes."""
    source, target = edge_index
    return (source != target) | (target >= loops)


def _listed_into(chosen: Tensor, edge_index: Tensor, loops: int) -> Iterator[tuple[Tensor, Tensor]]:
    """The real edges and then the added loops, each with their places among the edge features."""
    (places,) = (chosen[edge_index[1]] & _is_kept(edge_index, loops)).nonzero(as_tuple=True)
    yield edge_index[:, places], places
    (nodes,) = chosen[:loops].nonzero(as_tuple=True)
    yield nodes.expand(2, -1), edge_index.size(1) + nodes


def _scores(score: str, heads: Heads, edge_index: Tensor, options: dict[str, Any]) -> Rows:
    """Gives each edge a target of its own, whose log normaliser is then that edge's score."""
    query, key, value = heads

    def of_some(some: slice) -> Tensor:
        source, target = edge_index[:, some]
        own = torch.arange(len(source), device=source.device)
        graph = Adjacency(own.expand(2, -1), len(own))
        given = {name: options[name][some] for name in _WITH_A_ROW_FOR_EACH_EDGE if name in options}
        ends = query[target], key[source], value[source]
        return attend_with_lse(score, *ends, graph, **{**options, **given})[1]

    return computed(edge_index, of_some)
