"""Layers that spread features by a normalised adjacency matrix: over all pairs, a mean."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from oversquash_ext._compat.pyg import cached_graph
from oversquash_ext._convert.adapters.aggregations import (
    basic_reduce,
    no_fast_aggregation,
    reduce_for,
)
from oversquash_ext._convert.adapters.common import (
    pair_weight,
    register_adapter,
    shares_one_row,
    with_pair_weight,
)
from oversquash_ext._convert.plans import Adapter, CallSpec, Plan, Unsupported
from oversquash_ext._layers.gcn import GCNConv, gcn, loop_weight
from oversquash_ext._layers.layer import is_reversed
from oversquash_ext._layers.neighbours import (
    Graph,
    PairWeight,
    RealSteps,
    Reduce,
    Weight,
    aggregate_then,
    degrees,
    scaled,
)
from oversquash_ext._layers.normalised import Hop, loops_weigh_as_pairs, normalised_hop
from oversquash_ext.graph import Adjacency, Complete
from oversquash_ext.ops import aggregate
from oversquash_ext.reference import accumulator

_REPEATED = "each graph's mean, once for each hop"


def _with_loops(layer: Any, spec: CallSpec) -> CallSpec:
    loops = loop_weight(layer)
    if loops is None or spec.edges:
        return spec
    weight = pair_weight(spec) if spec.pairs_weigh_mean else spec.pair_weight
    is_even = loops_weigh_as_pairs(spec.self_pairs, weight, loops)
    return spec._replace(self_pairs=True) if is_even else spec


def _reduce(layer: Any, spec: CallSpec) -> Reduce | None:
    """Returns the reduction, if it is fast. Weights that differ by pair can only be summed."""
    spec = _with_loops(layer, spec)
    is_uneven = spec.edges or (loop_weight(layer) is not None and not spec.self_pairs)
    if getattr(layer, "normalize", True) and is_uneven:
        return "sum" if basic_reduce(layer) == "sum" else None
    return reduce_for(layer, spec)


def _gcn(layer: Any, spec: CallSpec) -> Plan | Unsupported:
    reduce = _reduce(layer, spec)
    if reduce is None:
        return no_fast_aggregation(layer)
    if hasattr(layer, "propagate") and layer.cached and layer.normalize and not spec.pairs:
        on_edges = "fused aggregation over its cached graph"
        return Plan(_cached_gcn, "", on_edges=on_edges, on_cached_graph=True)
    plan = Plan(
        partial(gcn, reduce=reduce),
        "each graph's mean, transformed once",
        arguments=("edge_weight",),
        makes_nodes_equal=shares_one_row(_with_loops(layer, spec)),
    )
    return with_pair_weight(plan, spec)


def _cached_gcn(layer: Any, x: Tensor, graph: Adjacency) -> Tensor:
    """Runs PyG's layer on the first graph that it saw, which it has kept with its weights."""
    _, weight = cached_graph(layer)  # type: ignore[misc]
    out = aggregate(layer.lin(x), graph, "sum", weight)
    out = out.to(torch.promote_types(out.dtype, weight.dtype))
    return out if layer.bias is None else out + layer.bias


def _in_hops(formula: Callable[..., Tensor], layer: Any, spec: CallSpec) -> Plan | Unsupported:
    reduce = _reduce(layer, spec)
    if reduce is None:
        return no_fast_aggregation(layer)
    if getattr(layer, "cached", False) and not spec.pairs:
        return Unsupported("with cached=True it keeps what it made of the first graph that it saw")
    run = partial(formula, reduce=reduce)
    return with_pair_weight(Plan(run, _REPEATED, "K n d", arguments=("edge_weight",)), spec)


def _each_hop(
    layer: Any,
    x: Tensor,
    graph: Graph,
    reduce: Reduce,
    edge_weight: Weight,
    real: RealSteps | None = None,
) -> list[Hop]:
    hop = _hop(layer, x, graph, reduce, edge_weight)
    if real is None:
        return [hop] * layer.K
    real_hop = _hop(layer, x, *real[:3])
    return [hop if on_pairs else real_hop for on_pairs in real.on_pairs]


def _hop(layer: Any, x: Tensor, graph: Graph, reduce: Reduce, weight: Weight) -> Hop:
    if not getattr(layer, "normalize", True):
        return partial(aggregate_then, None, graph=graph, reduce=reduce, weight=weight)
    return normalised_hop(graph, weight, loop_weight(layer), reduce, x.dtype)


def _sg_formula(layer: Any, x: Tensor, graph: Graph, **options: Any) -> Tensor:
    for hop in _each_hop(layer, x, graph, **options):
        x = hop(x)
    return layer.lin(x)


def _sg(layer: Any, spec: CallSpec) -> Plan | Unsupported:
    plan = _in_hops(_sg_formula, layer, spec)
    is_equal = layer.K > 0 and shares_one_row(_with_loops(layer, spec))
    return plan if isinstance(plan, Unsupported) else plan._replace(makes_nodes_equal=is_equal)


def _appnp_formula(layer: Any, x: Tensor, graph: Graph, **options: Any) -> Tensor:
    out = x
    for hop in _each_hop(layer, x, graph, **options):
        out = torch.add(layer.alpha * x, hop(out), alpha=1 - layer.alpha)
    return out


def _appnp(layer: Any, spec: CallSpec) -> Plan | Unsupported:
    if layer.training and layer.dropout > 0:
        return Unsupported("in training it drops single edges")
    plan = _in_hops(_appnp_formula, layer, spec)
    is_equal = layer.K > 0 and layer.alpha == 0 and shares_one_row(_with_loops(layer, spec))
    return plan if isinstance(plan, Unsupported) else plan._replace(makes_nodes_equal=is_equal)


def _tag_formula(layer: Any, x: Tensor, graph: Graph, **options: Any) -> Tensor:
    first, *others = layer.lins
    out = first(x)
    for linear, hop in zip(others, _each_hop(layer, x, graph, **options), strict=True):
        x = hop(x)
        out = out + linear.forward(x)  # As in PyG, its hooks do not run.
    return out if layer.bias is None else out + layer.bias


def _laplacian_factor(
    layer: Any,
    others: Complete,
    dtype: torch.dtype,
    weight: float | PairWeight | None,
    largest: Any,
    batch: Tensor | None,
) -> Tensor:
    """Returns the diagonal of 2 L / λ."""
    diagonal = degrees(others).to(dtype)
    if layer.normalization is None:
        each = weight.by_node(others, dtype) if isinstance(weight, PairWeight) else weight or 1.0
        diagonal = diagonal * each
    else:
        diagonal = torch.ones_like(diagonal)
    if largest is None:  # PyG's default: twice the largest entry of L in the whole batch.
        largest = 2 * torch.nn.functional.pad(diagonal, (0, 1)).max().clamp(min=1e-30)
    elif isinstance(largest, Tensor) and largest.numel() > 1:
        largest = largest[others.batch if batch is None else batch]
    return 2 * diagonal / largest


def _cheb(layer: Any, spec: CallSpec) -> Plan | Unsupported:
    is_usual = layer.normalization == "sym" and not is_reversed(layer)
    if spec.is_small and is_usual and basic_reduce(layer) == "sum":
        return Plan(_cheb_on_edges, "")
    if spec.edges:
        return Unsupported("its Laplacian has no fused form over listed edges")
    if basic_reduce(layer) != "sum":
        return no_fast_aggregation(layer)
    method = "its recurrence, on the mean of the other nodes"
    plan = Plan(_cheb_formula, method, "K n d", arguments=("edge_weight", "lambda_max", "batch"))
    return with_pair_weight(plan, spec)


def _cheb_formula(
    layer: Any,
    x: Tensor,
    graph: Complete,
    edge_weight: float | PairWeight | None,
    lambda_max: Any,
    batch: Tensor | None,
) -> Tensor:
    others = graph._with_self_pairs(False)
    factor = _laplacian_factor(layer, others, accumulator(x.dtype), edge_weight, lambda_max, batch)
    # Over all pairs, L h is its diagonal times h less the mean of the other nodes.
    return _chebyshev(layer, x, lambda h: scaled(h - aggregate(h, others, "mean"), factor) - h)


def _cheb_on_edges(layer: Any, x: Tensor, graph: Adjacency) -> Tensor:
    """PyG's default λ is 2 here, so 2 L / λ − I is −D^-1/2 A D^-1/2, without self loops."""
    dtype = accumulator(x.dtype)

    def weights() -> Tensor:
        source, target = graph._edge_index.unbind()
        counts = (source != target).to(dtype)
        degree = counts.new_zeros(graph.num_sources).index_add_(0, source, counts)
        scale = degree.rsqrt_().nan_to_num_(posinf=0)
        return counts.neg_().mul_(scale.index_select(0, source)).mul_(scale.index_select(0, target))

    weight = graph._derive(("chebyshev", dtype), weights)
    return _chebyshev(layer, x, partial(aggregate, graph=graph, edge_weight=weight))


def _chebyshev(layer: Any, x: Tensor, hop: Hop) -> Tensor:
    first, *rest = layer.lins
    out, before, now = first(x), None, x
    for linear in rest:
        step = hop(now)
        if before is None:
            before, now = now, step
            out = out + linear(now)
        else:
            before, now = now, 2 * step - before
            out = out + linear.forward(now)  # As in PyG, its hooks do not run.
    return out if layer.bias is None else out + layer.bias


def _hops(layer: Any) -> int:
    return layer.K


def _cheb_hops(layer: Any) -> int:
    return len(layer.lins) - 1


_IN_HOPS = partial(Adapter, steps=_hops, takes_real_steps=True)
ADAPTERS = {
    **register_adapter("gcn_conv.GCNConv", Adapter(_gcn, ("lin",)), GCNConv),
    **register_adapter("sg_conv.SGConv", _IN_HOPS(_sg, ("lin",))),
    **register_adapter("appnp.APPNP", _IN_HOPS(_appnp)),
    **register_adapter("tag_conv.TAGConv", _IN_HOPS(partial(_in_hops, _tag_formula), ("lins",))),
    **register_adapter(
        "cheb_conv.ChebConv", Adapter(_cheb, ("lins",), steps=_cheb_hops, has_small_form=True)
    ),
}
