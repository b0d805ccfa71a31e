import torch
from torch import Tensor

from oversquash_ext import _native, reference
from oversquash_ext.graph import Adjacency, Complete
from oversquash_ext.graph._checks import check_dense, check_same_device
from oversquash_ext.ops._aggregate_complete import aggregate_complete
from oversquash_ext.ops._aggregate_links import aggregate_links
from oversquash_ext.ops._rows import FLOAT_TYPES, as_matrix, shaped_like_rows_of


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
        edge_weight = edge_weight.to(reference.accumulator(x.dtype))

    if _native.needs_reference(x.device):
        out = reference.aggregate(rows, graph, reduce, edge_weight)
    elif isinstance(graph, Adjacency):
        out = aggregate_links(rows, graph._links, reduce, edge_weight)
    else:
        out = aggregate_complete(rows, graph._graphs, reduce, graph.self_pairs)
    return shaped_like_rows_of(out, x)


def parse_reduce(reduce: str, name: str = "reduce") -> str:
    if reduce not in ("sum", "add", "mean", "max", "min"):
        raise ValueError(f"{name} must be 'sum', 'add', 'mean', 'max' or 'min', not {reduce!r}")
    return "sum" if reduce == "add" else reduce


def check_floats(x: Tensor, name: str) -> None:
    check_dense(x, name)
    if x.dtype not in FLOAT_TYPES:
        raise TypeError(f"{name} must be float32, float64, float16 or bfloat16, not {x.dtype}")


def count_targets(graph: Adjacency | Complete) -> int:
    return graph.num_targets if isinstance(graph, Adjacency) else graph.num_nodes


def check_features(x: Tensor, graph: Adjacency | Complete, name: str = "x") -> None:
    if not isinstance(graph, (Adjacency, Complete)):
        raise TypeError(
            f"graph must be an Adjacency or a Complete, not {type(graph).__name__}. "
            "Build one with Adjacency(edge_index, num_nodes) or Complete(batch)."
        )
    check_floats(x, name)
    if x.dim() == 0:
        raise ValueError(f"{name} must have a row for each node, but is a scalar")
    check_same_device(x, name, graph.device, "the graph")
    sources = graph.num_sources if isinstance(graph, Adjacency) else graph.num_nodes
    if torch.compiler.is_compiling():  # Either count may be unknown until run time.
        torch._check(x.size(0) == sources)
    elif x.size(0) != sources:
        raise ValueError(f"{name} has {x.size(0)} rows, but the graph has {sources} source nodes")


def check_edge_weight(edge_weight: Tensor, graph: Adjacency | Complete) -> None:
    if isinstance(graph, Complete):
        raise ValueError("edge_weight cannot be used with a Complete, which lists no edges")
    check_dense(edge_weight, "edge_weight")
    if edge_weight.is_complex():
        raise TypeError(f"edge_weight must be real, not {edge_weight.dtype}")
    check_same_device(edge_weight, "edge_weight", graph.device, "the graph")
    if edge_weight.shape != (graph.num_edges,):
        raise ValueError(
            f"edge_weight must have shape [{graph.num_edges}], one entry for each edge, "
            f"not {list(edge_weight.shape)}"
        )
