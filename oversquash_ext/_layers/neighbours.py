"""Reductions over each node's sources, for every kind of graph that a layer takes."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from oversquash_ext._layers.row_maps import is_linear_map
from oversquash_ext.graph import Adjacency, Complete, EdgesAndPairs
from oversquash_ext.graph._csr import Segments, group_unchecked
from oversquash_ext.ops._aggregate import aggregate
from oversquash_ext.ops._checks import check_edge_weight, parse_reduce
from oversquash_ext.ops._pool import broadcast, pool
from oversquash_ext.ops._rows import as_matrix, shaped_like_rows_of
from oversquash_ext.reference import accumulator

Graph = Adjacency | Complete | EdgesAndPairs
# The name of a reduction, or a function that reduces over a graph, or over groups of rows.
Reduce = str | Callable[[Tensor, Graph | Segments], Tensor]


class PairWeight(NamedTuple):
    """The weight of each pair, where "mean" is 1/n of its graph, and those of any listed edges."""

    value: float | Literal["mean"]
    listed: Tensor | None = None

    def by_node(self, pairs: Complete, dtype: torch.dtype, nodes: Segments | None = None) -> Tensor:
        """Returns the weight of the pairs of each target, or of each of `nodes`.

        Its type is wide enough to sum `dtype` in.
        """
        dtype, nodes = accumulator(dtype), pairs._targets if nodes is None else nodes
        if self.value == "mean":
            return graph_sizes(pairs, nodes).to(dtype).reciprocal()
        return torch.full_like(nodes.segment_of, self.value, dtype=dtype)


# One for each listed edge, one number for all pairs of a `Complete`, or weights for any pairs.
Weight = Tensor | float | PairWeight | None


class RealSteps(NamedTuple):
    """What a layer of several steps uses in those that `on_pairs` does not mark."""

    graph: Adjacency
    reduce: str
    weight: Tensor | None
    on_pairs: tuple[bool, ...]


def pairs_of(graph: Complete | EdgesAndPairs) -> Complete:
    return graph if isinstance(graph, Complete) else graph.pairs


def degrees(over: Graph | Segments) -> Tensor:
    """How many sources each target has."""
    if isinstance(over, Segments):
        return over.counts()
    if isinstance(over, Adjacency):
        return over._csr.target_ptr.diff()  # type: ignore[union-attr]
    if isinstance(over, Complete):
        sizes = over._sources.counts()[over._targets.segment_of]
        return sizes if over.self_pairs else sizes - 1
    return degrees(over.edges) + degrees(over.pairs)


def graph_sizes(pairs: Complete, nodes: Segments | None = None) -> Tensor:
    """The n of each target, or of each of `nodes`: its graph's sources, or 1 if there are none."""
    counts = pairs._sources.counts()
    counts = counts.clamp(min=1) if pairs.is_bipartite else counts
    return counts[(pairs._targets if nodes is None else nodes).segment_of]


def per_row(values: Tensor, like: Tensor) -> Tensor:
    """Shapes [N] to broadcast against `like`."""
    return values.view(values.size(0), *[1] * (like.dim() - 1))


def scaled(x: Tensor, factors: Tensor) -> Tensor:
    """Multiplies each row, and keeps the dtype. The factors may be too large for it."""
    return (x * per_row(factors, x)).to(x.dtype)


def reduce_sources(
    x: Tensor, over: Graph | Segments, reduce: Reduce, weight: Weight = None
) -> Tensor:
    if isinstance(weight, PairWeight):
        assert isinstance(over, (Complete, EdgesAndPairs))
        return _reduce_products(x, over, reduce, weight)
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


def _reduce_products(
    x: Tensor, graph: Complete | EdgesAndPairs, reduce: Reduce, weight: PairWeight
) -> Tensor:
    """Reduces weight × x, as PyG does with an `edge_weight`: a mean divides by the count."""
    pairs = graph if isinstance(graph, Complete) else graph.pairs
    if not isinstance(reduce, str):
        assert isinstance(graph, Complete)
        products = scaled(x, weight.by_node(pairs, x.dtype, pairs._sources))
        return aggregate_then(None, products, graph, reduce)
    factors = weight.by_node(pairs, x.dtype)
    if reduce in ("sum", "add"):  # In 16 bits, the plain sum may overflow, and x / n underflow.
        paired = scaled(aggregate(x, pairs, "mean"), factors * degrees(pairs))
    else:
        paired = scaled(aggregate(x, pairs, reduce), factors)
    if isinstance(graph, Complete):
        return paired
    listed = aggregate(x, graph.edges, reduce, weight.listed)
    return merge(reduce, listed, paired, degrees(graph.edges), degrees(pairs))


def weigh_pairs(
    over: Callable[[Adjacency | Complete, str], Tensor], graph: Graph, reduce: str
) -> Tensor:
    """Reduces messages where a listed edge weighs 1, and a pair 1/n of its graph.

    A sum scales each message, a mean divides by the total weight, and an extreme ignores it.
    `over(part, reduce)` gives a plain reduction over the listed edges, or over the pairs.
    """
    if isinstance(graph, Adjacency):
        return over(graph, reduce)
    pairs = graph if isinstance(graph, Complete) else graph.pairs
    paired = over(pairs, "mean" if is_linear(reduce) else reduce)
    total = total_pair_weight(pairs, paired.dtype)
    if reduce in ("sum", "add") and not pairs.self_pairs:
        paired = scaled(paired, total)
    if isinstance(graph, Complete):
        return paired
    return merge(reduce, over(graph.edges, reduce), paired, degrees(graph.edges), total)


def total_pair_weight(pairs: Complete, dtype: torch.dtype) -> Tensor:
    """Returns what each node's pairs weigh together, at 1/n each."""
    return degrees(pairs).to(accumulator(dtype)) / graph_sizes(pairs)


def merge(reduce: str, a: Tensor, b: Tensor, count_a: Tensor, count_b: Tensor) -> Tensor:
    """Joins the reductions over two sets of sources, given each target's counts of them.

    A count may be a total weight, which is 0 or at least a half.
    """
    if reduce in ("sum", "add"):
        return a + b
    if reduce == "mean":
        dtype = torch.promote_types(a.dtype, torch.float32)
        total = (count_a + count_b).to(dtype).clamp(min=0.5)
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
    if isinstance(weight, PairWeight):
        is_shared = isinstance(graph, Complete) and graph.self_pairs
        if is_shared and weight.value == "mean" and is_linear(reduce) and reduce != "mean":
            return aggregate_then(transform, x, graph, "mean")
        out = reduce_sources(x, graph, reduce, weight)
        return out if transform is None else transform(out)
    if not isinstance(graph, Complete) or not graph.self_pairs or is_one_kernel:
        if isinstance(graph, EdgesAndPairs) or isinstance(weight, float) or callable(reduce):
            out = reduce_sources(x, graph, reduce, weight)
        else:
            out = aggregate(x, graph, reduce, weight)
        return out if transform is None else transform(out)
    if isinstance(weight, Tensor):
        check_edge_weight(weight, graph)
    rows, graphs = _sources_read(x if weight is None or weight == 1 else x * weight, graph, reduce)
    rows = reduce(rows, graphs) if callable(reduce) else pool(rows, graphs, parse_reduce(reduce))
    if transform is None:
        return broadcast(rows, graph._targets)
    if isinstance(transform, torch.nn.Module) and not is_linear_map(transform):
        return transform(broadcast(rows, graph._targets))
    return broadcast(transform(rows), graph._targets)


def _sources_read(x: Tensor, pairs: Complete, reduce: Reduce) -> tuple[Tensor, Segments]:
    """Returns the rows to pool, and their graphs. Those of a graph without targets do nothing."""
    sources = pairs._sources
    if pairs.is_bipartite and (torch.compiler.is_compiling() or _has_unread_sources(pairs)):
        is_read = (pairs._targets.counts() > 0)[sources.segment_of]
        if callable(reduce) and not torch.compiler.is_compiling():
            # An LSTM takes as many steps as the largest group has rows.
            x, sources = x[is_read], group_unchecked(sources.segment_of[is_read], sources.size)
        else:
            x = x.where(per_row(is_read, x), 0)
    return x, sources


def _has_unread_sources(pairs: Complete) -> bool:
    return bool(pairs._host_source_sizes()[pairs._host_target_sizes() == 0].any())


def is_linear(reduce: Reduce) -> bool:
    """Whether a linear map gives the same result before this reduction as after it."""
    return isinstance(reduce, str) and reduce in ("sum", "add", "mean")
