"""What the layers share.

Each layer's formula is a function of a module, not a method, and reads only attributes that PyG's
layer of the same name has too. So one formula serves both.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from oversquash_ext.graph import Adjacency, Complete
from oversquash_ext.graph._checks import check_dense
from oversquash_ext.ops._aggregate import aggregate, check_features, count_targets, parse_reduce
from oversquash_ext.ops._pool import broadcast, pool

Graph = Adjacency | Complete
# Node features, or those of (sources, targets).
Features = Tensor | tuple[Tensor, Tensor | None]


class GraphLayer(torch.nn.Module):
    """Base of our layers."""

    def __init__(self, aggr: str) -> None:
        super().__init__()
        parse_reduce(aggr, "aggr")
        self.aggr = aggr


def check_matrix(x: Tensor) -> None:
    check_dense(x, "x")
    if x.dim() != 2:
        raise ValueError(
            f"x must have shape [N, d], not {list(x.shape)}. For padded [B, N, d] input, wrap the "
            "layer in oversquash_ext.nn.FullyAdjacent."
        )


def as_graph(x: Tensor, graph: Graph | Tensor) -> Graph:
    """For layers whose sources and targets are the same nodes."""
    check_matrix(x)
    graph = as_bipartite(x, graph, None)[2]
    check_features(x, graph)
    return graph


def as_bipartite(
    x: Features, graph: Graph | Tensor, size: tuple[int | None, int | None] | None
) -> tuple[Tensor, Tensor | None, Graph]:
    """Returns the sources' features, the targets', and the graph."""
    source, target = x if isinstance(x, (tuple, list)) else (x, x)
    check_matrix(source)
    if target is not None:
        check_matrix(target)
    if isinstance(graph, Tensor):
        targets = (source if target is None else target).size(0)
        counts = zip(size or (None, None), (source.size(0), targets), strict=True)
        sources, targets = (found if given is None else given for given, found in counts)
        graph = Adjacency(graph, (sources, targets))
    elif not isinstance(graph, (Adjacency, Complete)):
        raise TypeError(
            f"edge_index must be a tensor, an Adjacency or a Complete, not {type(graph).__name__}"
        )
    if target is not None:
        targets = count_targets(graph)
        if torch.compiler.is_compiling():
            torch._check(target.size(0) == targets)
        elif target.size(0) != targets:
            raise ValueError(f"x has {target.size(0)} rows, but the graph has {targets} targets")
    return source, target, graph


def aggregate_then(
    transform: Callable[[Tensor], Tensor],
    x: Tensor,
    graph: Graph,
    reduce: str,
    edge_weight: Tensor | None = None,
) -> Tensor:
    """`transform(aggregate(...))`, for a `transform` that treats each row on its own.

    Where all nodes of a graph aggregate to the same row, that row is transformed only once.
    """
    if isinstance(graph, Complete) and graph.self_pairs and edge_weight is None:
        check_features(x, graph)
        pooled = pool(x, graph._graphs, parse_reduce(reduce))
        return broadcast(transform(pooled), graph._graphs)
    return transform(aggregate(x, graph, reduce, edge_weight))


def is_linear(reduce: str) -> bool:
    """Whether a linear map gives the same result before this reduction as after it."""
    return reduce in ("sum", "add", "mean")


def reset(module: Any) -> None:
    if hasattr(module, "reset_parameters"):
        module.reset_parameters()
    elif isinstance(module, torch.nn.Module):
        for child in module.children():
            reset(child)
