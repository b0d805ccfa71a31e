from torch import Tensor

from oversquash_ext import _native, reference
from oversquash_ext.graph import Adjacency, Complete
from oversquash_ext.graph._host import HostAdjacency
from oversquash_ext.ops._aggregate_complete import aggregate_complete
from oversquash_ext.ops._aggregate_csr import aggregate_csr
from oversquash_ext.ops._checks import check_edge_weight, check_features, parse_reduce
from oversquash_ext.ops._host_sums import host_sum, suits_host_sum
from oversquash_ext.ops._pool import broadcast, pool
from oversquash_ext.ops._rows import as_dtype, as_matrix, shaped_like_rows_of


def aggregate(
    x: Tensor, graph: Adjacency | Complete, reduce: str = "sum", edge_weight: Tensor | None = None
) -> Tensor:
    """Reduces `x` over each node's sources.

    A node without sources gets zeros. Tied maxima or minima share the gradient equally, and average
    their tangents. A NaN wins a maximum or minimum, which then passes no gradient back.

    Args:
        x: [sources, ...] in float32, float64, float16 or bfloat16.
        graph: the connectivity. No self loops are added.
        reduce: "sum" (or "add"), "mean", "max" or "min". A mean divides by the number of edges,
            with weights too.
        edge_weight: [E], in the order of `edge_index`, multiplying each message. It gets a
            gradient. Only for an `Adjacency`.

    Returns:
        [targets, ...] in the dtype of `x`.

    Examples:
        >>> x = torch.tensor([1.0, 2.0, 4.0])
        >>> ox.ops.aggregate(x, ox.Adjacency(torch.tensor([[0, 1], [2, 2]]), 3), "mean")
        tensor([0.0000, 0.0000, 1.5000])
        >>> ox.ops.aggregate(x, ox.Complete(torch.tensor([0, 0, 1])), "max")
        tensor([2., 2., 4.])
    """
    reduce = parse_reduce(reduce)
    check_features(x, graph)
    rows = as_matrix(x)
    if edge_weight is not None:
        check_edge_weight(edge_weight, graph)
        edge_weight = as_dtype(edge_weight, reference.accumulator(x.dtype))

    if type(graph) is HostAdjacency and suits_host_sum(rows, edge_weight, reduce):
        out = host_sum(rows, edge_weight, graph, reduce, 0.0)
    elif _native.needs_reference(x.device):
        out = reference.aggregate(rows, graph, reduce, edge_weight)
    elif isinstance(graph, Adjacency):
        out = aggregate_csr(rows, edge_weight, reduce, False, graph._csr, None)
    elif graph.is_bipartite:
        out = broadcast(pool(rows, graph._sources, reduce), graph._targets)
    else:
        out = aggregate_complete(rows, reduce, graph.self_pairs, graph._graphs)
    return shaped_like_rows_of(out, x)
