"""Layers that spread features by a normalised adjacency matrix: over all pairs, a mean."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from oversquash_ext._convert.adapters.registry import serve, shares_one_row
from oversquash_ext._convert.aggregations import basic_reduce, no_fast_aggregation, reduce_for
from oversquash_ext._convert.arguments import is_edge_index
from oversquash_ext._convert.plans import Case, Plan
from oversquash_ext._layers.gcn import GCNConv, gcn, loop_weight
from oversquash_ext._layers.neighbours import Graph, Reduce, aggregated, degrees, scaled
from oversquash_ext._layers.normalised import Hop, loops_weigh_as_pairs, normalised_hop
from oversquash_ext.graph import Adjacency, Complete
from oversquash_ext.ops import aggregate
from oversquash_ext.reference import accumulator

_REPEATED = "each graph's mean, once for each hop"


def _with_loops(layer: Any, case: Case) -> Case:
    loops = loop_weight(layer)
    if loops is None or case.edges:
        return case
    is_even = loops_weigh_as_pairs(case.self_pairs, case.weight, loops)
    return case._replace(self_pairs=True) if is_even else case


def _reduce(layer: Any, case: Case) -> Reduce | None:
    """Normalised weights that differ from pair to pair can only be summed."""
    case = _with_loops(layer, case)
    is_uneven = case.edges or (loop_weight(layer) is not None and not case.self_pairs)
    if getattr(layer, "normalize", True) and is_uneven:
        return "sum" if basic_reduce(layer) == "sum" else None
    return reduce_for(layer, case)


def _gcn(layer: Any, case: Case) -> Plan | str:
    reduce = _reduce(layer, case)
    if reduce is None:
        return no_fast_aggregation(layer)
    if hasattr(layer, "propagate") and layer.cached and layer.normalize and not case.pairs:
        return _cached_gcn(layer, case)
    return Plan(
        lambda x, graph: gcn(layer, x, graph, reduce, case.weight),
        "each graph's mean, transformed once",
        makes_nodes_equal=shares_one_row(_with_loops(layer, case)),
    )


def _cached_gcn(layer: Any, case: Case) -> Plan | str:
    """PyG's layer normalises the first graph that it sees, and from then on runs on that one."""
    cache: Any = layer._cached_edge_index or (None, None)
    edge_index, weight = cache
    if "edge_index" in case.options and not is_edge_index(edge_index):
        return "its first call fills its cache"

    def run(x: Tensor, graph: Adjacency) -> Tensor:
        out = aggregate(layer.lin(x), graph, "sum", weight)
        out = out.to(torch.promote_types(out.dtype, weight.dtype))
        return out if layer.bias is None else out + layer.bias

    return Plan(run, "", on_edges="fused aggregation over its cached graph", edge_index=edge_index)


def _in_hops(formula: Callable[[Any, Tensor, Hop], Tensor], layer: Any, case: Case) -> Plan | str:
    reduce = _reduce(layer, case)
    if reduce is None:
        return no_fast_aggregation(layer)
    if getattr(layer, "cached", False) and not case.pairs:
        return "with cached=True it keeps what it made of the first graph that it saw"

    def run(x: Tensor, graph: Graph) -> Tensor:
        if not getattr(layer, "normalize", True):
            return formula(layer, x, lambda h: aggregated(h, graph, reduce, case.weight))
        hop = normalised_hop(graph, case.weight, loop_weight(layer), reduce, x.dtype)
        return formula(layer, x, hop)

    return Plan(run, _REPEATED, "K n d")


def _sg_formula(layer: Any, x: Tensor, hop: Hop) -> Tensor:
    for _ in range(layer.K):
        x = hop(x)
    return layer.lin(x)


def _sg(layer: Any, case: Case) -> Plan | str:
    plan = _in_hops(_sg_formula, layer, case)
    is_equal = layer.K > 0 and shares_one_row(_with_loops(layer, case))
    return plan if isinstance(plan, str) else plan._replace(makes_nodes_equal=is_equal)


def _appnp_formula(layer: Any, x: Tensor, hop: Hop) -> Tensor:
    out = x
    for _ in range(layer.K):
        out = torch.add(layer.alpha * x, hop(out), alpha=1 - layer.alpha)
    return out


def _appnp(layer: Any, case: Case) -> Plan | str:
    if layer.training and layer.dropout > 0:
        return "in training it drops single edges"
    plan = _in_hops(_appnp_formula, layer, case)
    is_equal = layer.K > 0 and layer.alpha == 0 and shares_one_row(_with_loops(layer, case))
    return plan if isinstance(plan, str) else plan._replace(makes_nodes_equal=is_equal)


def _tag_formula(layer: Any, x: Tensor, hop: Hop) -> Tensor:
    first, *others = layer.lins
    out = first(x)
    for linear in others:
        x = hop(x)
        out = out + linear(x)
    return out if layer.bias is None else out + layer.bias


def _scaled_laplacian(layer: Any, case: Case, graph: Complete, dtype: torch.dtype) -> Hop:
    """2 L / λ − 1. Over all pairs, L h is its diagonal times h less the mean of the other nodes."""
    others = graph._with_self_pairs(False)
    diagonal = degrees(others).to(dtype)
    if layer.normalization is None:
        diagonal = diagonal * (1.0 if case.weight is None else case.weight)
    else:
        diagonal = torch.ones_like(diagonal)
    largest = case.options.get("lambda_max")
    if largest is None:  # PyG's default: twice the largest entry of L in the whole batch.
        largest = 2 * torch.nn.functional.pad(diagonal, (0, 1)).max().clamp(min=1e-30)
    elif isinstance(largest, Tensor) and largest.numel() > 1:
        batch = case.options.get("batch")
        largest = largest[graph.batch if batch is None else batch]
    factor = 2 * diagonal / largest
    return lambda h: scaled(h - aggregate(h, others, "mean"), factor) - h


def _cheb(layer: Any, case: Case) -> Plan | str:
    if case.edges:
        return "its Laplacian has no fused form over listed edges"
    if basic_reduce(layer) != "sum":
        return no_fast_aggregation(layer)

    def run(x: Tensor, graph: Complete) -> Tensor:
        laplacian = _scaled_laplacian(layer, case, graph, accumulator(x.dtype))
        first, *others = layer.lins
        out, before, now = first(x), None, x
        for linear in others:
            before, now = now, laplacian(now) if before is None else 2 * laplacian(now) - before
            out = out + linear(now)
        return out if layer.bias is None else out + layer.bias

    return Plan(run, "its recurrence, on the mean of the other nodes", "K n d")


ADAPTERS = {
    **serve("gcn_conv.GCNConv", _gcn, GCNConv),
    **serve("sg_conv.SGConv", _sg),
    **serve("appnp.APPNP", _appnp),
    **serve("tag_conv.TAGConv", partial(_in_hops, _tag_formula)),
    **serve("cheb_conv.ChebConv", _cheb),
}
