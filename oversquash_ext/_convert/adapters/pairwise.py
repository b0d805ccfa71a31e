"""Layers whose message is a network of both ends. Its first linear map splits into aᵢ + uⱼ."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from oversquash_ext._convert.adapters.registry import OWN_MESSAGES, serve
from oversquash_ext._convert.aggregations import (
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
from oversquash_ext._convert.plans import Case, Plan
from oversquash_ext._layers.layer import Features, both_ends, keep_in_backward
from oversquash_ext._layers.messages import fused_messages, gated_messages, reduce_messages
from oversquash_ext._layers.neighbours import Graph, degrees, per_row, reduce_sources, scaled
from oversquash_ext._layers.row_maps import (
    IDENTITY,
    Step,
    linear_then_steps,
    run_steps,
    sole_activation,
    steps_of,
    weight_of,
)

QUADRATIC = "n² d time, n d memory"
SPLIT = "the message splits into aᵢ + uⱼ; pool uⱼ"
FUSED = "`film_sum` over all pairs"
IN_TILES = "messages in checkpointed tiles"
MIXES_ROWS = "its message may mix rows, as BatchNorm does in training"
_PER_EDGE = "the first linear map once for each node, the rest for each edge"


def _split_reduce(own: Tensor, other: Tensor, graph: Graph, reduce: str, act: Step) -> Tensor:
    """Reduces act(ownᵢ + otherⱼ), for an `act` that may be applied after the reduction."""
    degree = degrees(graph)
    pooled = reduce_sources(other, graph, reduce)
    if reduce == "sum":
        return scaled(own, degree) + pooled
    return act.apply(own + pooled).where(per_row(degree > 0, own), 0)


def _edge_conv(layer: Any, case: Case) -> Plan | str:
    found = linear_then_steps(layer.nn)
    if found is None:
        return MIXES_ROWS
    first, steps = found
    basic, act = basic_reduce(layer), sole_activation(steps)
    reduce = basic if case.edges and case.pairs else reduce_in_tiles(layer.aggr_module)
    if reduce is None:
        return no_fast_aggregation(layer)

    def planned(finish: Callable[[Tensor, Tensor, Graph], Tensor], *description: Any) -> Plan:
        def run(x: Features, graph: Graph) -> Tensor:
            source, target, graph = both_ends(layer, x, graph)
            of_own, of_difference = weight_of(first, source, 2 * source.size(1)).chunk(2, 1)
            own = functional.linear(target, of_own - of_difference, first.bias)
            return finish(own, functional.linear(source, of_difference), graph)

        return Plan(run, *description)._replace(takes_bipartite=True, keeps_input=True)

    if basic == "sum" and len(steps) == 0 and not case.pairs:
        return Plan(partial(_linear_edge_sum, layer, first), SPLIT, takes_bipartite=True)
    if basic is not None and act is not None:
        if len(steps) == 0 or (basic in ("max", "min") and act.is_monotonic):
            return planned(partial(_split_reduce, reduce=basic, act=act), SPLIT)
        if basic in ("sum", "mean"):
            return planned(
                partial(_fused, reduce=basic, act=act), FUSED, QUADRATIC, "fused messages"
            )
    message = partial(_network, steps)
    in_tiles = partial(reduce_messages, message, reduce=reduce, max_pairs=case.max_pairs)
    return planned(in_tiles, IN_TILES, QUADRATIC, _PER_EDGE)


def _linear_edge_sum(layer: Any, linear: Any, x: Features, graph: Graph) -> Tensor:
    """Sums [xᵢ, xⱼ − xᵢ] and maps the sum, which takes fewer kernels than to split the map."""
    source, target, graph = both_ends(layer, x, graph)
    degree = per_row(degrees(graph), target)
    own = target * degree
    sums = torch.cat([own, reduce_sources(source, graph, "sum") - own], 1)
    out = functional.linear(sums, weight_of(linear, source, sums.size(1)))
    return out if linear.bias is None else torch.addcmul(out, degree, linear.bias.to(out.dtype))


def _fused(own: Tensor, other: Tensor, graph: Graph, reduce: str, act: Step) -> Tensor:
    return fused_messages(other, None, own, graph, reduce, act)


def _network(steps: Sequence[Step], own: Tensor, other: Tensor) -> Tensor:
    return run_steps(steps, own + other)


def _pna(layer: Any, case: Case) -> Plan | str:
    if case.edge_attr is not None:
        return OWN_MESSAGES
    networks = [linear_then_steps(network) for network in layer.pre_nns]
    towers = [tower for tower in networks if tower is not None]
    if len(towers) < len(networks):
        return MIXES_ROWS
    scaler = layer.aggr_module
    if kind_of(scaler) != "DegreeScaler":
        return no_fast_aggregation(layer)
    inner = scaler.aggr
    parts = list(inner.aggrs) if kind_of(inner) == "Multi" else [inner]
    splits = reach(inner) == ON_ANY_GRAPH and all(len(steps) == 0 for _, steps in towers)
    splits = splits and all(kind_of(part) in (*BASIC, "Var", "Std") for part in parts)
    in_tiles = None if case.edges and case.pairs else reduce_in_tiles(inner)
    if not splits and in_tiles is None:
        return no_fast_aggregation(layer)

    def run(x: Tensor, graph: Graph) -> Tensor:
        inputs = x.chunk(layer.towers, 1) if layer.divide_input else [x] * layer.towers
        features = None if case.pair_attr is None else layer.edge_encoder(case.pair_attr)
        # The towers lie side by side, since each aggregation treats each channel on its own.
        own, other = _pna_ends([first for first, _ in towers], x, layer.divide_input, features)
        if splits:
            out = torch.cat([_pna_part(part, own, other, graph) for part in parts], 1)
        else:
            assert in_tiles is not None
            message = partial(_tower_networks, [steps for _, steps in towers])
            out = reduce_messages(message, own, other, graph, in_tiles, case.max_pairs)
        out = scale_by_degree(scaler, out, degrees(graph))
        by_tower = out.unflatten(1, (-1, layer.towers, layer.F_in)).unbind(2)
        outs = [
            network(torch.cat([own.unsqueeze(1), heard], 1).flatten(1))
            for network, own, heard in zip(layer.post_nns, inputs, by_tower, strict=True)
        ]
        return layer.lin(_joined(outs, 1))

    return Plan(run, SPLIT) if splits else Plan(run, IN_TILES, QUADRATIC, _PER_EDGE)


def _joined(parts: Sequence[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)


def _tower_networks(towers: Sequence[Sequence[Step]], own: Tensor, other: Tensor) -> Tensor:
    if len(towers) == 1:
        return _network(towers[0], own, other)
    return _joined(list(map(run_steps, towers, (own + other).chunk(len(towers), 1))), 1)


def _pna_ends(
    firsts: Sequence[Any], x: Tensor, divides: bool, features: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The targets' and the sources' terms of each tower's first linear map."""
    towers = len(firsts) if divides else 1
    width, parts = x.size(1) // towers, 2 if features is None else 3
    weight = _joined([weight_of(first, x, width * parts) for first in firsts], 0)
    if weight.size(1) != width * parts or x.size(1) % towers:
        raise ValueError("x or edge_attr does not fit this PNAConv's in_channels and edge_dim")
    of_own, of_other, *of_features = weight.split(width, 1)
    biases = [first.bias for first in firsts]
    bias = None if biases[0] is None else _joined(biases, 0)
    if towers == 1:
        own, other = functional.linear(x, of_own, bias), functional.linear(x, of_other)
    else:
        rows = x.unflatten(1, (towers, width))
        own, other = (
            torch.einsum("nti,toi->nto", rows, half.unflatten(0, (towers, -1))).flatten(1)
            for half in (of_own, of_other)
        )
        own = own if bias is None else own + bias.to(own.dtype)
    return own if features is None else own + functional.linear(features, *of_features), other


def _pna_part(aggregation: Any, own: Tensor, other: Tensor, graph: Graph) -> Tensor:
    reduce = as_reduce(aggregation)
    if isinstance(reduce, str):
        return _split_reduce(own, other, graph, reduce, IDENTITY)
    # A shift by ownᵢ leaves the variance as it is.
    return keep_in_backward(reduce_sources(other, graph, reduce), [own[:0]])


def _res_gated(layer: Any, case: Case) -> Plan | str:
    if not case.pairs:
        return OWN_MESSAGES
    steps = steps_of(layer.act)
    if steps is None:
        return MIXES_ROWS
    reduce = basic_reduce(layer) if case.edges else reduce_in_tiles(layer.aggr_module)
    if reduce is None:
        return no_fast_aggregation(layer)

    def message(key: Tensor, query_and_value: Tensor) -> Tensor:
        query, value = query_and_value.chunk(2, 1)
        return run_steps(steps, key + query) * value

    basic, act = basic_reduce(layer), sole_activation(steps)
    is_gate = act is not None and act.activation == "sigmoid"
    fused = basic if is_gate and basic in ("sum", "mean") and not case.edges else None

    def run(x: Tensor, graph: Any) -> Tensor:
        h = x if case.pair_attr is None else torch.cat([x, case.pair_attr.expand(x.size(0), -1)], 1)
        key, query, value = layer.lin_key(h), layer.lin_query(h), layer.lin_value(h)
        if fused is not None:
            out = gated_messages(key, query, value, graph, fused)
        else:
            at_sources = torch.cat([query, value], 1)
            out = reduce_messages(message, key, at_sources, graph, reduce, case.max_pairs)
        out = out + layer.lin_skip(x) if layer.root_weight else out
        return out if layer.bias is None else out + layer.bias

    method = IN_TILES if fused is None else "fused gates over all pairs"
    return Plan(run, method, QUADRATIC, "a message for each edge")


ADAPTERS = {
    **serve("edge_conv.EdgeConv", _edge_conv),
    **serve("pna_conv.PNAConv", _pna),
    **serve("res_gated_graph_conv.ResGatedGraphConv", _res_gated),
}
