"""Layers whose message is a network of both ends. Its first linear map splits into aᵢ + uⱼ."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from oversquash_ext._convert.adapters.aggregations import (
    BASIC,
    ON_ANY_GRAPH,
    as_reduce,
    basic_reduce,
    kind_of,
    no_fast_aggregation,
    reach,
    reduce_in_tiles,
    scale_by_degree,
)
from oversquash_ext._convert.adapters.common import OWN_MESSAGES, QUADRATIC, register_adapter
from oversquash_ext._convert.plans import Adapter, CallSpec, Plan, Unsupported
from oversquash_ext._layers.differences import centres, keeps_digits
from oversquash_ext._layers.layer import Features, both_ends, keep_in_backward
from oversquash_ext._layers.messages import fused_messages, gated_messages, reduce_messages
from oversquash_ext._layers.neighbours import (
    Graph,
    Reduce,
    degrees,
    pairs_of,
    per_row,
    reduce_sources,
    scaled,
)
from oversquash_ext._layers.row_maps import (
    Step,
    is_linear_map,
    linear_then_steps,
    run_steps,
    sole_activation,
    steps_of,
    weight_of,
)
from oversquash_ext.graph import Adjacency

SPLIT = "the message splits into aᵢ + uⱼ; pool uⱼ"
FUSED = "`film_sum` over all pairs"
IN_TILES = "messages in checkpointed tiles"
MIXES_ROWS = Unsupported("its message has a hook, or may mix rows as BatchNorm does in training")
_OR_BY_EDGE = ", or a whole message for each edge where differences could lose digits"
_PER_EDGE = "the first linear map once for each node, the rest for each edge"


def _split_reduce(own: Tensor, other: Tensor, graph: Graph, reduce: str, act: Step) -> Tensor:
    """Reduces act(ownᵢ + otherⱼ), for an `act` that may be applied after the reduction."""
    degree = degrees(graph)
    pooled = reduce_sources(other, graph, reduce)
    if reduce == "sum":
        return scaled(own, degree) + pooled
    return act.apply(own + pooled).where(per_row(degree > 0, own), 0)


def _edge_conv(layer: Any, spec: CallSpec) -> Plan | Unsupported:
    found = linear_then_steps(layer.nn)
    if found is None:
        return MIXES_ROWS
    steps = found[1]
    basic, act = basic_reduce(layer), sole_activation(steps)
    reduce = basic if spec.edges and spec.pairs else reduce_in_tiles(layer.aggr_module)
    if reduce is None:
        return no_fast_aggregation(layer)

    def planned(
        finish: Callable[..., Tensor] | None, method: str, cost: str, on_edges: str
    ) -> Plan:
        run = partial(_edge_conv_formula, finish=finish, reduce=reduce, max_pairs=spec.max_pairs)
        on_edges += _OR_BY_EDGE * (not spec.pairs)
        return Plan(run, method, cost, on_edges, takes_bipartite=True, saves_input=True)

    if basic is not None and act is not None:
        if len(steps) == 0 or (basic in ("max", "min") and act.is_monotonic):
            return planned(_split_reduce, SPLIT, "n d", "fused aggregation")
        if basic in ("sum", "mean"):
            return planned(fused_messages, FUSED, QUADRATIC, "fused messages")
    return planned(None, IN_TILES, QUADRATIC, _PER_EDGE)._replace(only_if_small=basic is not None)


def _edge_conv_formula(
    layer: Any,
    x: Features,
    graph: Graph,
    finish: Callable[..., Tensor] | None,
    reduce: Reduce,
    max_pairs: int,
) -> Tensor:
    """Computes EdgeConv from a term for each end: by `finish`, or else message by message."""
    source, target, graph = both_ends(layer, x, graph)
    first, steps = linear_then_steps(layer.nn)  # type: ignore[misc]
    is_accurate = keeps_digits(source, target, graph)
    if isinstance(graph, Adjacency) and not is_accurate:
        return reduce_messages(partial(_whole_message, layer.nn), target, source, graph, reduce, 0)
    for_own, for_difference = weight_of(first, source, 2 * source.size(1)).chunk(2, 1)
    if is_accurate:
        other = functional.linear(source, for_difference)
        own = functional.linear(target, for_own - for_difference, first.bias)
    else:
        assert not isinstance(graph, Adjacency)
        at_sources, at_targets = centres(source, pairs_of(graph))
        other = shift = functional.linear(source - at_sources, for_difference)
        if target is not source or at_targets is not at_sources:
            shift = functional.linear(target - at_targets, for_difference)
        own = functional.linear(target, for_own, first.bias) - shift
    if finish is None:
        return reduce_messages(partial(_network, steps), own, other, graph, reduce, max_pairs)
    ends = (other, None, own) if finish is fused_messages else (own, other)
    return finish(*ends, graph, reduce, sole_activation(steps))


def _whole_message(network: Any, own: Tensor, other: Tensor) -> Tensor:
    return network(torch.cat([own, other - own], 1))


def _network(steps: Sequence[Step], own: Tensor, other: Tensor) -> Tensor:
    return run_steps(steps, own + other)


def _pna(layer: Any, spec: CallSpec) -> Plan | Unsupported:
    if spec.has_edge_attr:
        return OWN_MESSAGES
    networks = [linear_then_steps(network) for network in layer.pre_nns]
    if any(network is None for network in networks):
        return MIXES_ROWS
    scaler = layer.aggr_module
    if kind_of(scaler) != "DegreeScaler":
        return no_fast_aggregation(layer)
    inner = scaler.aggr
    parts = list(inner.aggrs) if kind_of(inner) == "Multi" else [inner]
    splits = reach(inner) == ON_ANY_GRAPH and all(
        own is not None and not own[1] for own in networks
    )
    splits = splits and all(kind_of(part) in (*BASIC, "Var", "Std") for part in parts)
    in_tiles = None if spec.edges and spec.pairs else reduce_in_tiles(inner)
    if not splits and in_tiles is None:
        return no_fast_aggregation(layer)
    reductions = [as_reduce(part) for part in parts]
    is_shifted = any(isinstance(reduce, str) for reduce in reductions)

    def run(layer: Any, x: Tensor, graph: Graph, pair_attr: Tensor | None) -> Tensor:
        towers: list[Any] = [linear_then_steps(network) for network in layer.pre_nns]
        inputs = x.chunk(layer.towers, 1) if layer.divide_input else [x] * layer.towers
        features = None if pair_attr is None else layer.edge_encoder(pair_attr)
        # The towers lie side by side, since each aggregation treats each channel on its own.
        own, other = _pna_ends([first for first, _ in towers], x, layer.divide_input, features)
        degree = degrees(graph)
        if splits:
            # A node without sources gets zeros from each reduction, and must not add to them.
            shift, results = own.where(per_row(degree > 0, own), 0), []
            for reduce in reductions:
                pooled = reduce_sources(other, graph, reduce)
                if isinstance(reduce, str):  # A shift leaves the variance as it is.
                    pooled = pooled + (scaled(own, degree) if reduce == "sum" else shift)
                results.append(pooled)
            out = torch.cat(results, 1)
            out = out if is_shifted else keep_in_backward(out, [own[:0]])
        else:
            assert in_tiles is not None
            message = partial(_tower_networks, [steps for _, steps in towers])
            out = reduce_messages(message, own, other, graph, in_tiles, spec.max_pairs)
        out = scale_by_degree(scaler, out, degree)
        by_tower: Sequence[Tensor] = [out]
        if layer.towers > 1:
            apart = out.unflatten(1, (-1, layer.towers, layer.F_in)).unbind(2)
            by_tower = [heard.flatten(1) for heard in apart]
        outs = [
            network(torch.cat([own, heard], 1))
            for network, own, heard in zip(layer.post_nns, inputs, by_tower, strict=True)
        ]
        return layer.lin(_joined(outs, 1))

    plan = Plan(run, SPLIT) if splits else Plan(run, IN_TILES, QUADRATIC, _PER_EDGE)
    return plan._replace(arguments=("pair_attr",))


def _joined(parts: Sequence[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)


def _tower_networks(towers: Sequence[Sequence[Step]], own: Tensor, other: Tensor) -> Tensor:
    if len(towers) == 1:
        return run_steps(towers[0], own + other)
    return _joined(list(map(run_steps, towers, (own + other).chunk(len(towers), 1))), 1)


def _pna_ends(
    firsts: Sequence[Any], x: Tensor, divides: bool, features: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Returns the targets' and the sources' terms of each tower's first linear map."""
    towers = len(firsts) if divides else 1
    width, parts = x.size(1) // towers, 2 if features is None else 3
    weight = _joined([weight_of(first, x, width * parts) for first in firsts], 0)
    if weight.size(1) != width * parts or x.size(1) % towers:
        raise ValueError("x or edge_attr does not fit this PNAConv's in_channels and edge_dim")
    for_own, for_other, *for_features = weight.split(width, 1)
    biases = [first.bias for first in firsts]
    bias = None if biases[0] is None else _joined(biases, 0)
    if towers == 1:
        own, other = functional.linear(x, for_own, bias), functional.linear(x, for_other)
    else:
        rows = x.unflatten(1, (towers, width))
        own, other = (
            torch.einsum("nti,toi->nto", rows, half.unflatten(0, (towers, -1))).flatten(1)
            for half in (for_own, for_other)
        )
        own = own if bias is None else own + bias.to(own.dtype)
    return own if features is None else own + functional.linear(features, *for_features), other


def _res_gated(layer: Any, spec: CallSpec) -> Plan | Unsupported:
    if not spec.pairs:
        return OWN_MESSAGES
    steps = steps_of(layer.act)
    # With edge features, PyG runs these three for each edge.
    maps = [layer.lin_key, layer.lin_query, layer.lin_value] if layer.edge_dim is not None else []
    if steps is None or not all(map(is_linear_map, maps)):
        return MIXES_ROWS
    reduce = basic_reduce(layer) if spec.edges else reduce_in_tiles(layer.aggr_module)
    if reduce is None:
        return no_fast_aggregation(layer)

    def message(steps: list[Step], key: Tensor, query_and_value: Tensor) -> Tensor:
        query, value = query_and_value.chunk(2, 1)
        return run_steps(steps, key + query) * value

    basic, act = basic_reduce(layer), sole_activation(steps)
    is_gate = act is not None and act.activation == "sigmoid"
    fused = basic if is_gate and basic in ("sum", "mean") and not spec.edges else None

    def run(layer: Any, x: Features, graph: Any, pair_attr: Tensor | None) -> Tensor:
        def with_features(x: Tensor) -> Tensor:
            return x if pair_attr is None else torch.cat([x, pair_attr.expand(x.size(0), -1)], 1)

        source, target, graph = both_ends(layer, x, graph)
        h = with_features(source)
        key = layer.lin_key(h if target is source else with_features(target))
        query, value = layer.lin_query(h), layer.lin_value(h)
        if fused is not None:
            out = gated_messages(key, query, value, graph, fused)
        else:
            at_sources = torch.cat([query, value], 1)
            gated = partial(message, steps_of(layer.act) or [])
            out = reduce_messages(gated, key, at_sources, graph, reduce, spec.max_pairs)
        out = out + layer.lin_skip(target) if layer.root_weight else out
        return out if layer.bias is None else out + layer.bias

    method = IN_TILES if fused is None else "fused gates over all pairs"
    return Plan(
        run, method, QUADRATIC, "a message for each edge", ("pair_attr",), takes_bipartite=True
    )


_GATES = ("act", "lin_key", "lin_query", "lin_value")
ADAPTERS = {
    **register_adapter("edge_conv.EdgeConv", Adapter(_edge_conv, inspects=("nn",))),
    **register_adapter("pna_conv.PNAConv", Adapter(_pna, ("post_nns", "lin"), ("pre_nns",))),
    **register_adapter(
        "res_gated_graph_conv.ResGatedGraphConv", Adapter(_res_gated, ("lin_skip",), _GATES)
    ),
}
