import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from oversquash_ext.graph import Complete, EdgesAndPairs
from oversquash_ext.graph._pairs import DEFAULT_MAX_PAIRS
from oversquash_ext.nn._layer import Features, GraphLayer, keep_in_backward, reset, widths
from oversquash_ext.nn._linear import linear
from oversquash_ext.nn._messages import fused_messages, reduce_messages
from oversquash_ext.nn._neighbours import Graph, Reduce, is_linear
from oversquash_ext.nn._relations import by_relation, typed_ends, with_pairs
from oversquash_ext.nn._row_maps import is_linear_map, run_steps, sole_activation, steps_of

_RELU = torch.nn.ReLU()


class FiLMConv(GraphLayer):
    """Brockschmidt's GNN-FiLM layer: Σᵣ meanⱼ act(gateᵣ(xᵢ) ⊙ xⱼ Wᵣ + shiftᵣ(xᵢ)), and a skip.

    The arguments are those of PyG's `FiLMConv`. With a `Complete`, `edge_type` is one number, by
    default 0.
    """

    def __init__(
        self,
        in_channels: int | tuple[int, int],
        out_channels: int,
        num_relations: int = 1,
        nn: torch.nn.Module | None = None,
        act: Callable[[Tensor], Tensor] | None = _RELU,
        aggr: str = "mean",
    ) -> None:
        super().__init__(aggr)
        if num_relations < 1:
            raise ValueError(f"num_relations must be positive, not {num_relations}")
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.num_relations = num_relations
        self.act = torch.nn.ReLU() if act is _RELU else act
        source, target = widths(in_channels)

        def modulation(bias: bool) -> torch.nn.Module:
            return linear(target, 2 * out_channels, bias=bias) if nn is None else copy.deepcopy(nn)

        relations = range(num_relations)
        self.lins = torch.nn.ModuleList(linear(source, out_channels, bias=False) for _ in relations)
        self.films = torch.nn.ModuleList(modulation(True) for _ in relations)
        self.lin_skip = linear(target, out_channels, bias=False)
        self.film_skip = modulation(False)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for part in (self.lins, self.films, self.lin_skip, self.film_skip):
            reset(part)

    def forward(
        self, x: Features, edge_index: Graph | Tensor, edge_type: Tensor | int | None = None
    ) -> Tensor:
        return film(self, x, edge_index, self.aggr, edge_type)


def film(
    layer: Any,
    x: Features,
    graph: Graph | Tensor,
    reduce: Reduce,
    edge_type: Tensor | int | None,
    max_pairs: int = DEFAULT_MAX_PAIRS,
) -> Tensor:
    source, target, graph, relation = typed_ends(layer, x, graph, edge_type)
    out = _modulate(layer.film_skip(target), layer.lin_skip(target))
    out = out if layer.act is None else layer.act(out)

    def messages(modulation: Tensor, value: Tensor, over: Graph) -> Tensor:
        return _messages(layer.act, modulation, value, over, reduce, max_pairs)

    if isinstance(graph, Complete) or layer.num_relations == 1:
        out = out + messages(layer.films[relation](target), layer.lins[relation](source), graph)
        return keep_in_backward(out, _other_relations(layer, relation, source, target))

    modulation = torch.stack([part(target) for part in layer.films], 1)
    value = torch.stack([part(source) for part in layer.lins], 1)
    split = by_relation(graph, layer.num_relations, at_sources=True)
    each = messages(modulation.flatten(0, 1), value.flatten(0, 1), split)
    each = each.unflatten(0, modulation.shape[:2])
    if isinstance(graph, EdgesAndPairs):
        paired = messages(modulation[:, relation], value[:, relation], graph.pairs)
        each = with_pairs(each, split, paired, graph.pairs, relation, reduce)
    return out + each.sum(1, dtype=each.dtype)


def _modulate(modulation: Tensor, value: Tensor) -> Tensor:
    shift, gate = modulation.chunk(2, 1)
    return gate * value + shift


def _messages(
    act: Any, modulation: Tensor, value: Tensor, graph: Graph, reduce: Reduce, max_pairs: int
) -> Tensor:
    steps = steps_of(act)
    fused = sole_activation(steps)
    if fused is not None and isinstance(reduce, str) and is_linear(reduce):
        shift, gate = modulation.chunk(2, 1)
        return fused_messages(value, gate, shift, graph, reduce, fused)

    def message(at_target: Tensor, at_source: Tensor) -> Tensor:
        modulated = _modulate(at_target, at_source)
        return act(modulated) if steps is None else run_steps(steps, modulated)

    return reduce_messages(message, modulation, value, graph, reduce, max_pairs, steps is not None)


def _other_relations(layer: Any, relation: int, source: Tensor, target: Tensor) -> list[Tensor]:
    """Runs their maps, on no rows where that is the same, so that lazy ones find their sizes."""
    return [
        part(rows[:0] if is_linear_map(part) else rows)
        for parts, rows in ((layer.lins, source), (layer.films, target))
        for place, part in enumerate(parts)
        if place != relation
    ]
