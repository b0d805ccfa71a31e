import copy
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from oversquash_ext._compat.dispatch import is_unobserved
from oversquash_ext._layers.layer import Features, GraphLayer, keep_in_backward, reset, widths
from oversquash_ext._layers.linear import linear
from oversquash_ext._layers.messages import fused_messages, reduce_messages
from oversquash_ext._layers.neighbours import Graph, Reduce, is_linear, weigh_pairs
from oversquash_ext._layers.relations import by_relation, typed_ends
from oversquash_ext._layers.row_maps import is_linear_map, run_steps, sole_activation, steps_of
from oversquash_ext.graph._host import HostAdjacency, HostSlots
from oversquash_ext.graph._pairs import DEFAULT_MAX_PAIRS
from oversquash_ext.ops import aggregate

_RELU = torch.nn.ReLU()


class FiLMConv(GraphLayer):
    """Brockschmidt's GNN-FiLM layer: Σᵣ meanⱼ act(gateᵣ(xᵢ) ⊙ xⱼ Wᵣ + shiftᵣ(xᵢ)), and a skip.

    Args:
        in_channels: the input's width, or those of (sources, targets). -1 finds it when first run.
        out_channels: the output's width.
        num_relations: the number of edge types.
        nn: maps a target to its shift and gate, [2 × out_channels]; by default a linear map. Each
            relation gets a copy.
        act: the activation, or None.
        aggr: "sum" (or "add"), "mean", "max" or "min".

    Examples:
        >>> layer = ox.nn.FiLMConv(8, 16, num_relations=3)
        >>> layer(torch.randn(5, 8), ox.Complete.from_sizes([3, 2]), edge_type=2).shape
        torch.Size([5, 16])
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
        """Passes messages over each relation.

        Args:
            x: [N, in_channels], or a pair (sources, targets).
            edge_index: [2, E], or any kind of graph.
            edge_type: [E] beside a raw `edge_index`; an `Adjacency` brings its own. With a
                `Complete` it is one number, by default 0.

        Returns:
            [targets, out_channels].
        """
        return film(self, x, edge_index, self.aggr, edge_type)


def film(
    layer: Any,
    x: Features,
    graph: Graph | Tensor,
    reduce: Reduce,
    edge_type: Tensor | int | None,
    max_pairs: int = DEFAULT_MAX_PAIRS,
    pairs_weigh_mean: bool = False,
) -> Tensor:
    source, target, graph, relation = typed_ends(layer, x, graph, edge_type)
    out = _modulate(layer.film_skip(target), layer.lin_skip(target))
    out = out if layer.act is None else layer.act(out)
    if type(graph) is HostAdjacency and _may_skip_nodes(layer, source):
        slots = HostSlots.of(graph, layer.num_relations)
        modulations = _at_slots(layer.films, target, slots.from_targets, slots.target_sizes)
        values = _at_slots(layer.lins, source, slots.from_sources, slots.source_sizes)
        heard = _messages(layer.act, modulations, values, max_pairs, slots.between, reduce)
        return out + aggregate(heard, slots.to_targets)
    # With one relation, PyG's layer does not read the edge types.
    graphs = (
        by_relation(graph, layer.num_relations, relation) if layer.num_relations > 1 else {0: graph}
    )
    unused = []
    for kind in range(layer.num_relations):
        modulation, lin = layer.films[kind], layer.lins[kind]
        if kind in graphs:
            over = partial(_messages, layer.act, modulation(target), lin(source), max_pairs)
            if pairs_weigh_mean:
                assert isinstance(reduce, str)
                out = out + weigh_pairs(over, graphs[kind], reduce)
            else:
                out = out + over(graphs[kind], reduce)
        else:  # They run, on no rows where that is the same, so that lazy ones find their sizes.
            unused += [
                modulation(target[:0] if is_linear_map(modulation) else target),
                lin(source[:0] if is_linear_map(lin) else source),
            ]
    return keep_in_backward(out, unused)


def _may_skip_nodes(layer: Any, x: Tensor) -> bool:
    """Whether each relation's maps may run on only the nodes that have its edges."""
    if layer.num_relations == 1 or not is_unobserved(x):
        return False
    return all(map(is_linear_map, (*layer.films, *layer.lins)))


def _at_slots(maps: Iterable[Any], x: Tensor, to_slots: HostAdjacency, sizes: list[int]) -> Tensor:
    parts = aggregate(x, to_slots).split_with_sizes(sizes)
    return torch.cat([own(rows) for own, rows in zip(maps, parts, strict=False)])


def _modulate(modulation: Tensor, value: Tensor) -> Tensor:
    shift, gate = modulation.chunk(2, 1)
    return torch.addcmul(shift, gate, value)


def _messages(
    act: Any, modulation: Tensor, value: Tensor, max_pairs: int, graph: Graph, reduce: Reduce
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
