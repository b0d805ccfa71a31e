from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from oversquash_ext._layers.layer import Features, GraphLayer
from oversquash_ext._layers.messages import fused_messages
from oversquash_ext._layers.neighbours import Graph, weigh_pairs
from oversquash_ext._layers.relations import typed_ends
from oversquash_ext._layers.row_maps import Step
from oversquash_ext.graph import Adjacency, Complete, EdgesAndPairs
from oversquash_ext.graph._checks import as_count
from oversquash_ext.graph._slots import Slots
from oversquash_ext.graph._typed import TiledEdges, TypedEdges
from oversquash_ext.ops import film_sum
from oversquash_ext.ops._film_sum import ACTIVATIONS
from oversquash_ext.ops._pool import pool
from oversquash_ext.ops._tiled_linear import tiled_linear
from oversquash_ext.ops._typed_linear import typed_linear
from oversquash_ext.reference import ACTIVATIONS as FUNCTIONS

# TensorFlow's defaults, which the published figures rest on.
SLOPE, NORM_EPSILON = 0.2, 1e-12


def activate(name: str, x: Tensor) -> Tensor:
    if name == "leaky_relu":
        return functional.leaky_relu(x, SLOPE)
    return x if name == "identity" else FUNCTIONS[name](x)


def layer_norm(channels: int) -> torch.nn.LayerNorm:
    return torch.nn.LayerNorm(channels, eps=NORM_EPSILON)


def at_slots(x: Tensor, weight: Tensor, slots: Slots, *, gathers: bool = True) -> Tensor:
    """Each slot's node's row times its relation's matrix. Unless it `gathers`, a row is a slot."""
    if slots.tiles is not None:
        return tiled_linear(x, weight, slots.tiles, slots.by_node if gathers else None)
    assert slots.ptr is not None
    return typed_linear(x, weight, slots.ptr, slots.nodes if gathers else None)


def at_edges(rows: Tensor, weight: Tensor, edges: TypedEdges) -> Tensor:
    """Each edge's row times its relation's matrix."""
    if not isinstance(edges, TiledEdges):
        return typed_linear(rows, weight, edges.ptr, None)
    slots = edges.edge_slots()
    return at_slots(rows, weight, slots).index_select(0, slots.of_edges)


class RelationalLayer(GraphLayer):
    """Sums messages over the edges and over all pairs, then updates each node.

    A parameter of three dimensions holds a matrix [inputs, outputs] for each relation.
    """

    def __init__(
        self, in_channels: int, out_channels: int, num_relations: int, activation: str
    ) -> None:
        super().__init__("add")
        self.in_channels = positive(in_channels, "in_channels")
        self.out_channels = positive(out_channels, "out_channels")
        self.num_relations = positive(num_relations, "num_relations")
        if activation not in ACTIVATIONS:
            raise ValueError(
                f"activation must be one of {', '.join(ACTIVATIONS)}, not {activation!r}"
            )
        self.activation = activation

    def reset_parameters(self) -> None:
        for matrices in self.parameters(recurse=False):
            for matrix in matrices.detach():
                torch.nn.init.xavier_uniform_(matrix)
        for part in self.children():
            part.reset_parameters()  # type: ignore[operator]

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, num_relations={self.num_relations}, "
            f"activation={self.activation!r}"
        )

    def forward(
        self, x: Features, edge_index: Graph | Tensor, edge_type: Tensor | int | None = None
    ) -> Tensor:
        """Sums the messages of every relation, and updates each node.

        Args:
            x: [N, in_channels], or a pair (sources, targets).
            edge_index: [2, E], which is sorted anew on each call, or any kind of graph.
            edge_type: [E] beside a raw `edge_index`; an `Adjacency` brings its own. With a
                `Complete` it is one number, by default 0.

        Returns:
            [targets, out_channels].
        """
        return self._run(x, edge_index, edge_type)

    def _run(
        self,
        x: Features,
        edge_index: Graph | Tensor,
        edge_type: Tensor | int | None,
        pairs_weigh_mean: bool = False,
    ) -> Tensor:
        source, target, graph, relation = typed_ends(self, x, edge_index, edge_type)
        for end in (source, target):
            if end.size(1) != self.in_channels:
                raise ValueError(
                    f"x has {end.size(1)} channels, but {type(self).__name__} takes "
                    f"{self.in_channels}"
                )
        if pairs_weigh_mean:
            assert not isinstance(graph, Adjacency)
            messages = self._over_weighed(source, target, graph, relation)
        elif isinstance(graph, Complete):
            messages = self._over_pairs(source, target, graph, relation)
        elif isinstance(graph, EdgesAndPairs):
            edges = TypedEdges.of(graph.edges, self.num_relations)
            messages = self._over_both(source, target, edges, graph.pairs, relation)
        else:
            messages = self._over_edges(source, target, TypedEdges.of(graph, self.num_relations))
        return self._update(messages, target)

    def _over_edges(self, source: Tensor, target: Tensor, edges: TypedEdges) -> Tensor:
        raise NotImplementedError

    def _over_pairs(self, source: Tensor, target: Tensor, pairs: Complete, relation: int) -> Tensor:
        return self._reduce_pairs(source, target, pairs, relation, "sum")

    def _reduce_pairs(
        self, source: Tensor, target: Tensor, pairs: Complete, relation: int, reduce: str
    ) -> Tensor:
        """The sum or the mean of the pairs' messages, in a layer that sums them."""
        raise NotImplementedError

    def _over_weighed(
        self, source: Tensor, target: Tensor, graph: Complete | EdgesAndPairs, relation: int
    ) -> Tensor:
        """The messages where each pair weighs 1/n of its graph."""

        def over(part: Adjacency | Complete, reduce: str) -> Tensor:
            if isinstance(part, Complete):
                return self._reduce_pairs(source, target, part, relation, reduce)
            return self._over_edges(source, target, TypedEdges.of(part, self.num_relations))

        return weigh_pairs(over, graph, "sum")

    def _over_both(
        self, source: Tensor, target: Tensor, edges: TypedEdges, pairs: Complete, relation: int
    ) -> Tensor:
        listed = self._over_edges(source, target, edges)
        return listed + self._over_pairs(source, target, pairs, relation)

    def _update(self, messages: Tensor, target: Tensor) -> Tensor:
        return self._activate(messages)

    def _activate(self, x: Tensor) -> Tensor:
        return activate(self.activation, x)

    def _matrices(self, inputs: int, outputs: int) -> torch.nn.Parameter:
        return torch.nn.Parameter(torch.empty(self.num_relations, inputs, outputs))

    def _fused_sum(
        self,
        value: Tensor,
        gate: Tensor | None,
        shift: Tensor,
        over: TypedEdges | Complete,
        reduce: str = "sum",
    ) -> Tensor:
        """Σ σ(gate ⊙ value + shift) for each node. Over edges, the three have a row a slot.

        Over pairs, it may be their mean instead.
        """
        if reduce == "mean":
            assert isinstance(over, Complete)
            act = Step(partial(activate, self.activation), self.activation, SLOPE)
            return fused_messages(value, gate, shift, over, reduce, act)
        graph: Adjacency | Complete = over if isinstance(over, Complete) else over.slots_to_slots()
        out = film_sum(value, gate, shift, graph, self.activation, SLOPE)
        return out if isinstance(over, Complete) else pool(out, over.target_slots_by_node(), "sum")


def positive(count: int, name: str) -> int:
    if as_count(count, name) < 1:
        raise ValueError(f"{name} must be positive, not {count}")
    return int(count)
