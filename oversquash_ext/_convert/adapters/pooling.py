"""Layers whose message depends on the source alone: over all pairs, a pooling of each graph."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from oversquash_ext._convert.adapters.registry import (
    OWN_MESSAGES,
    POOL,
    REVERSED,
    serve,
    shares_one_row,
)
from oversquash_ext._convert.aggregations import no_fast_aggregation, reduce_for
from oversquash_ext._convert.plans import Case, Plan
from oversquash_ext._layers.gated_graph import GatedGraphConv, gated_graph
from oversquash_ext._layers.gin import GINConv, gin
from oversquash_ext._layers.layer import Features, both_ends, is_reversed
from oversquash_ext._layers.neighbours import Graph, Reduce, aggregate_then
from oversquash_ext._layers.sage import SAGEConv, sage


def _pooled(formula: Callable[..., Tensor], layer: Any, case: Case, **traits: Any) -> Plan | str:
    reduce = reduce_for(layer, case)
    if reduce is None:
        return no_fast_aggregation(layer)
    return Plan(lambda x, graph: formula(layer, x, graph, reduce), POOL, **traits)


def _sage(layer: Any, case: Case) -> Plan | str:
    if layer.project and is_reversed(layer):
        return REVERSED
    is_equal = shares_one_row(case) and not layer.root_weight
    return _pooled(sage, layer, case, takes_bipartite=True, makes_nodes_equal=is_equal)


def _graph_conv(layer: Any, case: Case) -> Plan | str:
    def formula(layer: Any, x: Features, graph: Graph, reduce: Reduce) -> Tensor:
        source, target, graph = both_ends(layer, x, graph)
        messages = aggregate_then(layer.lin_rel, source, graph, reduce, case.weight)
        return messages + layer.lin_root(target)

    return _pooled(formula, layer, case, takes_bipartite=True)


def _gated_graph(layer: Any, case: Case) -> Plan | str:
    return _pooled(partial(gated_graph, edge_weight=case.weight), layer, case)


def _gine(layer: Any, case: Case) -> Plan | str:
    if case.edges:
        return OWN_MESSAGES

    def formula(layer: Any, x: Tensor, graph: Graph, reduce: Reduce) -> Tensor:
        features = case.pair_attr if layer.lin is None else layer.lin(case.pair_attr)
        return gin(layer, (_add_features(x, features).relu(), x), graph, reduce)

    return _pooled(formula, layer, case)


def _add_features(x: Tensor, features: Any) -> Tensor:
    if features.size(1) != x.size(1):
        raise ValueError(
            f"edge features of width {features.size(1)} cannot be added to node features of width "
            f"{x.size(1)}: build the layer with edge_dim"
        )
    return x + features


def _gen(layer: Any, case: Case) -> Plan | str:
    if case.edge_attr is not None:
        return OWN_MESSAGES
    if hasattr(layer, "lin_src") and is_reversed(layer):
        return REVERSED

    def optional(name: str, x: Tensor) -> Tensor:
        return getattr(layer, name)(x) if hasattr(layer, name) else x

    def formula(layer: Any, x: Tensor, graph: Graph, reduce: Reduce) -> Tensor:
        message = optional("lin_src", x)
        if case.pair_attr is not None:
            message = _add_features(message, optional("lin_edge", case.pair_attr))
        message = torch.relu(message) + layer.eps
        out = aggregate_then(partial(optional, "lin_aggr_out"), message, graph, reduce)
        out = layer.msg_norm(x, out) if hasattr(layer, "msg_norm") else out
        return layer.mlp(out + optional("lin_dst", x))

    return _pooled(formula, layer, case)


def _gine_width(layer: Any, node_width: int) -> int:
    return node_width if layer.lin is None else layer.lin.in_channels


def _gen_width(layer: Any, node_width: int) -> int:
    return layer.lin_edge.in_channels if hasattr(layer, "lin_edge") else layer.out_channels


ADAPTERS = {
    **serve("sage_conv.SAGEConv", _sage, SAGEConv),
    **serve("graph_conv.GraphConv", _graph_conv),
    **serve("gin_conv.GINConv", partial(_pooled, gin, takes_bipartite=True), GINConv),
    **serve("gin_conv.GINEConv", _gine, edge_width=_gine_width),
    **serve("gated_graph_conv.GatedGraphConv", _gated_graph, GatedGraphConv),
    **serve("gen_conv.GENConv", _gen, edge_width=_gen_width, edge_attr_is_optional=True),
}
