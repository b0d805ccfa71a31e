"""Layers whose message depends on the source alone: over all pairs, a pooling of each graph."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from oversquash_ext._convert.adapters.aggregations import (
    no_fast_aggregation,
    reduce_for,
    weighed_reduce_for,
)
from oversquash_ext._convert.adapters.common import (
    OWN_MESSAGES,
    POOL,
    REVERSED,
    register_adapter,
    shares_one_row,
    with_pair_weight,
)
from oversquash_ext._convert.plans import Adapter, CallSpec, Plan, Unsupported
from oversquash_ext._layers.gated_graph import GatedGraphConv, gated_graph
from oversquash_ext._layers.gin import GINConv, gin_sum
from oversquash_ext._layers.layer import Features, as_bipartite, is_reversed
from oversquash_ext._layers.neighbours import Graph, Reduce, Weight, aggregate_then
from oversquash_ext._layers.sage import SAGEConv, sage
from oversquash_ext._layers.small_graphs import map_sum_and_own


def _pooled(
    formula: Callable[..., Tensor], layer: Any, spec: CallSpec, **traits: Any
) -> Plan | Unsupported:
    takes_weight = "edge_weight" in traits.get("arguments", ())
    reduce = reduce_for(layer, spec) if takes_weight else weighed_reduce_for(layer, spec)
    if reduce is None:
        return no_fast_aggregation(layer)
    plan = Plan(partial(formula, reduce=reduce), POOL, weighs_pairs=True, **traits)
    return with_pair_weight(plan, spec) if takes_weight else plan


def _sage(layer: Any, spec: CallSpec) -> Plan | Unsupported:
    if layer.project and is_reversed(layer):
        return REVERSED
    is_equal = shares_one_row(spec) and not layer.root_weight
    return _pooled(sage, layer, spec, takes_bipartite=True, makes_nodes_equal=is_equal)


def _graph_conv(
    layer: Any, x: Features, graph: Graph, reduce: Reduce, edge_weight: Weight
) -> Tensor:
    source, target, graph = as_bipartite(x, graph, None)
    if edge_weight is None:
        whole = map_sum_and_own(layer, "lin_rel", "lin_root", x, graph, reduce)
        if whole is not None:
            return whole
    messages = aggregate_then(layer.lin_rel, source, graph, reduce, edge_weight)
    return messages if target is None else messages + layer.lin_root(target)


def _gine(layer: Any, spec: CallSpec) -> Plan | Unsupported:
    if spec.edges:
        return OWN_MESSAGES
    return _pooled(
        _gine_sum, layer, spec, arguments=("pair_attr",), then="nn", takes_bipartite=True
    )


def _gine_sum(layer: Any, x: Features, graph: Graph, reduce: Reduce, pair_attr: Tensor) -> Tensor:
    source, target, graph = as_bipartite(x, graph, None)
    features = pair_attr if layer.lin is None else layer.lin(pair_attr)
    return gin_sum(layer, (_add_features(source, features).relu(), target), graph, reduce)


def _add_features(x: Tensor, features: Any) -> Tensor:
    if features.size(1) != x.size(1):
        raise ValueError(
            f"edge features of width {features.size(1)} cannot be added to node features of width "
            f"{x.size(1)}: build the layer with edge_dim"
        )
    return x + features


def _gen(layer: Any, spec: CallSpec) -> Plan | Unsupported:
    if spec.has_edge_attr:
        return OWN_MESSAGES
    if hasattr(layer, "lin_src") and is_reversed(layer):
        return REVERSED
    return _pooled(_gen_formula, layer, spec, arguments=("pair_attr",), takes_bipartite=True)


def _gen_formula(
    layer: Any, x: Features, graph: Graph, reduce: Reduce, pair_attr: Tensor | None
) -> Tensor:
    def optional(name: str, x: Tensor) -> Tensor:
        return getattr(layer, name)(x) if hasattr(layer, name) else x

    source, target, graph = as_bipartite(x, graph, None)
    message = optional("lin_src", source)
    if pair_attr is not None:
        message = _add_features(message, optional("lin_edge", pair_attr))
    message = torch.relu(message) + layer.eps
    out = aggregate_then(getattr(layer, "lin_aggr_out", None), message, graph, reduce)
    if hasattr(layer, "msg_norm"):
        out = layer.msg_norm(source if target is None else target, out)
    return layer.mlp(out if target is None else out + optional("lin_dst", target))


def _gated_steps(layer: Any) -> int:
    return layer.num_layers


def _gine_width(layer: Any, node_width: int) -> int:
    return node_width if layer.lin is None else layer.lin.in_channels


def _gen_width(layer: Any, node_width: int) -> int:
    return layer.lin_edge.in_channels if hasattr(layer, "lin_edge") else layer.out_channels


_WEIGHTED = ("edge_weight",)
_GRAPH_CONV = partial(_pooled, _graph_conv, arguments=_WEIGHTED, takes_bipartite=True)
_GIN = partial(_pooled, gin_sum, then="nn", takes_bipartite=True)
_GATED = partial(_pooled, gated_graph, arguments=_WEIGHTED)
_GEN_PARTS = ("lin_src", "lin_dst", "lin_aggr_out", "msg_norm", "mlp")
ADAPTERS = {
    **register_adapter("sage_conv.SAGEConv", Adapter(_sage, ("lin", "lin_l", "lin_r")), SAGEConv),
    **register_adapter("graph_conv.GraphConv", Adapter(_GRAPH_CONV, ("lin_rel", "lin_root"))),
    **register_adapter("gin_conv.GINConv", Adapter(_GIN, ("nn",)), GINConv),
    **register_adapter("gin_conv.GINEConv", Adapter(_gine, ("nn",), edge_width=_gine_width)),
    **register_adapter(
        "gated_graph_conv.GatedGraphConv",
        Adapter(_GATED, ("rnn",), steps=_gated_steps, takes_real_steps=True),
        GatedGraphConv,
    ),
    **register_adapter(
        "gen_conv.GENConv",
        Adapter(_gen, _GEN_PARTS, edge_width=_gen_width, edge_attr_is_optional=True),
    ),
}
