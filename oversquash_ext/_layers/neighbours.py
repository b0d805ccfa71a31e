"""Reductions over each node's sources, for every kind of graph that a layer takes."""

from collections.abc import Callable

import torch
from torch import Tensor

from oversquash_ext._layers.row_maps import is_linear_map
from oversquash_ext.graph import Adjacency, Complete, EdgesAndPairs
from oversquash_ext.graph._csr import Segments
from oversquash_ext.ops._aggregate import aggregate
from oversquash_ext.ops._checks import check_edge_weight, parse_reduce
from oversquash_ext.ops._pool import broadcast, pool
from oversquash_ext.ops._rows import as_matrix, shaped_like_rows_of

Graph = Adjacency | Complete | EdgesAndPairs
# The name of a reduction, or a function that reduces over a graph, or over groups of rows.
Reduce = str | Callable[[Tensor, Graph | Segments], Tensor]
# One for each listed edge, or one number for all pairs of a `Complete`.
Weight = Tensor | float | None


def degrees(over: Graph | Segments) -> Tensor:
    """How many sources each target has."""
    if isinstance(over, Segments):
        return over.counts()
    if isinstance(over, Adjacency):
        return over._csr.target_ptr.diff()  # type: ignore[union-attr]
    if isinstance(over, Complete):
        sizes = over._graphs.counts()[over._graphs.segment_of]
        return sizes if over.self_pairs else sizes - 1
    return degrees(over.edges) + degrees(over.pairs)


def per_row(values: Tensor, like: Tensor) -> Tensor:
    """Shapes [N] to broadcast against `like`."""
    return values.view(values.size(0), *[1] * (like.dim() - 1))


def scaled(x: Tensor, factors: Tensor) -> Tensor:
    """Multiplies each row, and keeps the dtype. The factors may be too large for it."""
    return (x * per_row(factors, x)).to(x.dtype)


def reduce_sources(
    x: Tensor, over: Graph | Segments, reduce: Reduce, weight: Weight = None
) -> Tensor:
    if isinstance(weight, float):
        x, weight = x if weight == 1 else x * weight, None
    if not isinstance(reduce, str):
        return reduce(x, over)
    if isinstance(over, Segments):
        return shaped_like_rows_of(pool(as_matrix(x), over, parse_reduce(reduce)), x)
    if isinstance(over, EdgesAndPairs):
        listed, paired = aggregate(x, over.edges, reduce, weight), aggregate(x, over.pairs, reduce)
        return merge(reduce, listed, paired, degrees(over.edges), degrees(over.pairs))
    return aggregate(x, over, reduce, weight)


def merge(reduce: str, a: Tensor, b: Tensor, count_a: Tensor, count_b: Tensor) -> Tensor:
    """Joins the reductions over two sets of sources, given each target's counts of them."""
    if reduce in ("sum", "add"):
        return a + b
    if reduce == "mean":
        dtype = torch.promote_types(a.dtype, torch.float32)
        total = (count_a + count_b).clamp(min=1).to(dtype)
        return scaled(a, count_a / total) + scaled(b, count_b / total)
    extreme = torch.maximum(a, b) if reduce == "max" else torch.minimum(a, b)
    return torch.where(per_row(count_a == 0, a), b, extreme.where(per_row(count_b > 0, a), a))


def aggregate_then(
    transform: Callable[[Tensor], Tensor] | None,
    x: Tensor,
    graph: Graph,
    reduce: Reduce,
    weight: Weight = None,
) -> Tensor:
    """Reduces `x` over each node's sources, and applies `transform`, if any, to the result.

    Where all nodes of a graph aggregate to the same row, that row is transformed only once. So a
    function must treat each row on its own. A module that might not is given every node's row.
    """
    is_one_kernel = transform is None and isinstance(reduce, str)
    if not isinstance(graph, Complete) or not graph.self_pairs or is_one_kernel:
        if isinstance(graph, EdgesAndPairs) or isinstance(weight, float) or callable(reduce):
            out = reduce_sources(x, graph, reduce, weight)
        else:
            out = aggregate(x, graph, reduce, weight)
        return out if transform is None else transform(out)
    if isinstance(weight, Tensor):
        check_edge_weight(weight, graph)
    rows, graphs = x if weight is None or weight == 1 else x * weight, graph._graphs
    rows = reduce(rows, graphs) if callable(reduce) else pool(rows, graphs, parse_reduce(reduce))
    if transform is None:
        return broadcast(rows, graphs)
    if isinstance(transform, torch.nn.Module) and not is_linear_map(transform):
        return transform(broadcast(rows, graphs))
    return broadcast(transform(rows), graphs)


def is_linear(reduce: Reduce) -> bool:
    """Whether a linear map gives the same result before this reduction as after it."""
    return isinstance(reduce, str) and reduce in ("sum", "add", "mean")
