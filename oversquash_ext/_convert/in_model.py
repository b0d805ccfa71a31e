"""Finds the pairs for a layer that `fully_adjacent` has changed, each time the model calls it."""

from typing import Any

import torch
from torch import Tensor

from oversquash_ext._compat.tracing import assume
from oversquash_ext._convert.arguments import (
    EDGE_ARGUMENTS,
    Call,
    as_edge_index,
    is_edge_index,
    lists_edges,
)
from oversquash_ext._convert.call import Bound
from oversquash_ext._convert.context import ForwardPass, ModelContext
from oversquash_ext._convert.on_pairs import FullyAdjacentForward
from oversquash_ext._convert.padded.in_model import find_padded_pairs
from oversquash_ext._convert.padded.runner import OnMatrix, takes_matrix
from oversquash_ext._convert.pair_arguments import Pairs
from oversquash_ext._convert.pair_values import PairValues
from oversquash_ext._convert.pass_graphs import graph_of_each_node
from oversquash_ext._layers.layer import is_reversed
from oversquash_ext._library import refuse_jit_trace
from oversquash_ext.graph import EdgesAndPairs
from oversquash_ext.graph._checks import check_dense, check_same_device


class FullyAdjacentInModel(FullyAdjacentForward):
    """Runs the model's layer `name` on all pairs of the batch that the model was given."""

    context: ModelContext

    def __init__(
        self, layer: Any, name: str, values: PairValues, *, self_pairs: bool, keep_edges: bool
    ) -> None:
        label = f"The fully-adjacent {type(layer).__name__} '{name}'"
        super().__init__(layer, values, label, self_pairs=self_pairs, keep_edges=keep_edges)
        self.name = name

    def bind(self, layer: Any, call: Call, graph: Any) -> Bound:
        refuse_jit_trace()
        edges_name = self.signature.edges_in(call)
        edges, running = call.arguments.get(edges_name), self.context.running()
        if running is None:
            pairs = self.context.replayed(self.name, edges)
        else:
            self.context.note_run(running, self.name)
            pairs = self._find_pairs(layer, call, edges_name, running)
            running.keep(self.name, edges, pairs)
        if pairs.typed is not None:
            call = call.changed({edges_name: pairs.typed})
        return super().bind(layer, call, pairs)

    def _find_pairs(self, layer: Any, call: Call, edges_name: str, running: ForwardPass) -> Pairs:
        assert running.batches is not None
        given, graphs = call.arguments, running.graphs
        edges: Any = given.get(edges_name)
        batch = running.batches.batch_for(self.name, edges, given.get("batch"))
        expected = None if batch is None else graph_of_each_node(batch).size(0)
        x, nodes = self._find_nodes(layer, given, edges_name, expected)
        if batch is not None and x is not None:
            check_same_device(x, "x", batch.device, "batch")

        real = None
        if self.keep_edges:
            if not lists_edges(edges):
                raise TypeError(
                    f"With keep_edges=True, '{self.name}' needs an integer edge_index of shape "
                    "[2, E], and no sparse matrix."
                )
            real = graphs.adjacency(edges, given.get("edge_type"), (nodes, nodes), False, id(self))
        elif (
            self.context.is_accelerated
            and not self.context.guessed
            and is_edge_index(edges)
            and edges.is_cuda
        ):
            # Later layers need the edges, whose check can then share the wait for the batch.
            sizes, reverse = (nodes, nodes), is_reversed(layer)
            graphs.adjacency(edges, given.get("edge_type"), sizes, reverse, id(self))
        if batch is not None and running.batches.rules.check_batch:
            pairs = graphs.checked_pairs(batch, edges, self.self_pairs)
        else:
            like: Any = batch if x is None else x
            pairs = graphs.pairs(nodes, like.device, batch, self.self_pairs)
        pairs._join_stream()
        graph = (
            pairs if real is None else EdgesAndPairs(real, pairs, pair_type=self.values.edge_type)
        )
        built = graphs.given.graph_of(edges)
        typed = None if built is None or built._types is None else built
        return Pairs(graph, self.values.features_in(running.model), typed=typed)

    def _find_nodes(
        self, layer: Any, given: dict[str, Any], edges_name: str, expected: int | None
    ) -> tuple[Tensor | None, int]:
        """Returns an argument with a row for each node, if there is one, and their number."""
        x, size = given.get("x", given.get(self.signature.nodes or "x")), given.get("size")
        if isinstance(x, (tuple, list)) or (isinstance(size, (tuple, list)) and size[0] != size[1]):
            raise TypeError(
                f"The fully-adjacent layer '{self.name}' needs one tensor of node features, for "
                "sources and targets alike: bipartite input has no fully-adjacent form."
            )
        options = _row_counts(layer, given, edges_name)
        if expected is not None and torch.compiler.is_compiling() and len(options) == 1:
            assume(options[0][1] == expected)
            return options[0]
        if expected is not None:
            fitting = [option for option in options if option[1] == expected]
            if options and not fitting:
                raise ValueError(
                    f"'{self.name}' got {options[0][1]} nodes, but the model's batch has "
                    f"{expected}. If the model pools or samples nodes on the way, call "
                    "oversquash_ext.nn.FullyAdjacent(conv)(x, batch) there with the current batch."
                )
            return fitting[0] if fitting else (None, expected)  # Some layers need no features.
        if any(count != options[0][1] for _, count in options):
            options = _fitting_the_edges(options, as_edge_index(given.get(edges_name)))
        if not options or any(
            own is not options[0][0] and n != options[0][1] for own, n in options
        ):
            raise ValueError(
                f"The arguments of '{self.name}' do not show how many nodes there are. Name its "
                "node features x, or pass batch=... to the model."
            )
        return options[0]


class DenseInModel(FullyAdjacentInModel, OnMatrix):
    """The same, for a layer that takes an adjacency matrix."""

    def _find_pairs(self, layer: Any, call: Call, edges_name: str, running: ForwardPass) -> Pairs:
        assert running.batches is not None
        return find_padded_pairs(self, self.name, layer, call, running.batches)


def runner_class(layer: Any) -> type[FullyAdjacentInModel]:
    return DenseInModel if takes_matrix(layer) else FullyAdjacentInModel


def _row_counts(layer: Any, given: dict[str, Any], edges_name: str) -> list[tuple[Tensor, int]]:
    """Lists each tensor that may hold the nodes, with their number: for each dimension that may."""
    x = given.get("x")
    if isinstance(x, Tensor) and x.dim() > 0:
        check_dense(x, "x")
        found = [x]
    else:
        others = [
            value for name, value in given.items() if name not in (edges_name, *EDGE_ARGUMENTS)
        ]
        found = [value for value in others if isinstance(value, Tensor) and value.dim() > 0]
    node_dim = getattr(layer, "node_dim", 0)
    is_pygs = type(layer).__module__.startswith("torch_geometric.")
    options = []
    for own in found:
        dim = node_dim % own.dim() if -own.dim() <= node_dim < own.dim() else 0
        # A user's layer may reshape its input before it propagates.
        options += [(own, own.size(dim)), *[(own, own.size(0))] * (dim != 0 and not is_pygs)]
    return options


def _fitting_the_edges(
    options: list[tuple[Tensor, int]], edge_index: Tensor | None
) -> list[tuple[Tensor, int]]:
    """Drops the counts that cannot be that of the nodes: 1, and those too small for the edges."""
    options = [option for option in options if option[1] != 1]
    if edge_index is None or edge_index.size(1) == 0 or all(n == options[0][1] for _, n in options):
        return options
    highest = int(edge_index.max())
    return [option for option in options if option[1] > highest]
