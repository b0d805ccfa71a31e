from torch import Tensor

from oversquash_ext import _native, reference
from oversquash_ext.graph import Adjacency, Complete
from oversquash_ext.ops._aggregate_complete import aggregate_complete
from oversquash_ext.ops._aggregate_csr import aggregate_csr
from oversquash_ext.ops._checks import check_edge_weight, check_features, parse_reduce
from oversquash_ext.ops._pool import broadcast, pool
from oversquash_ext.ops._rows import as_dtype, as_matrix, shaped_like_rows_of


def aggregate(
    x: Tensor, graph: Adjacency | Complete, reduce: str = "sum", edge_weight: Tensor | None = None
) -> Tensor:
    """Reduces `x` over each node's sources.

    No self loops are added. A node without sources gets zeros, and tied maxima or minima share the
    gradient equally.

    Args:
        x: [sources, ...] in float32, float64, float16 or bfloat16.
        graph: the connectivity.
        reduce: "sum" (or "add"), "mean", "max" or "min". A mean divides by the number of edges.
        edge_weight: [E], in the order of `edge_index`, multiplying each message. Only for an
            `Adjacency`.

    Returns:
        [targets, ...] in the dtype of `x`.
    """
    reduce = parse_reduce(reduce)
    check_features(x, graph)
    rows = as_matrix(x)
    if edge_weight is not None:
        check_edge_weight(edge_weight, graph)
        edge_weight = as_dtype(edge_weight, reference.accumulator(x.dtype))

    if _native.needs_reference(x.device):
        out = reference.aggregate(rows, graph, reduce, edge_weight)
    elif isinstance(graph, Adjacency):
        out = aggregate_csr(rows, edge_weight, reduce, False, graph._csr, None)
    elif graph.is_bipartite:
        out = broadcast(pool(rows, graph._sources, reduce), graph._targets)
    else:
        out = aggregate_complete(rows, reduce, graph.self_pairs, graph._graphs)
    return shaped_like_rows_of(out, x)
