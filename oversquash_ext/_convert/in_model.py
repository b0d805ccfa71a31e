"""Finds the pairs for a layer that `fully_adjacent` has changed, each time the model calls it."""

from typing import Any

from torch import Tensor

from oversquash_ext._compat.tracing import record
from oversquash_ext._convert import two_batches
from oversquash_ext._convert.arguments import (
    EDGE_ARGUMENTS,
    Call,
    is_edge_index,
    lists_edges,
)
from oversquash_ext._convert.batches import NEEDS_BATCH
from oversquash_ext._convert.call import Bound
from oversquash_ext._convert.context import ModelContext
from oversquash_ext._convert.dry_run import dry_run_of
from oversquash_ext._convert.node_count import find_nodes
from oversquash_ext._convert.on_pairs import FullyAdjacentForward
from oversquash_ext._convert.padded.in_model import find_padded_pairs
from oversquash_ext._convert.padded.runner import OnMatrix, takes_matrix
from oversquash_ext._convert.pair_arguments import Pairs
from oversquash_ext._convert.pair_values import PairValues
from oversquash_ext._convert.pass_graphs import graph_of_each_node
from oversquash_ext._convert.passes import ForwardPass
from oversquash_ext._convert.plans import CallSpec, Plan, Route, Unsupported
from oversquash_ext._convert.replays import Replay
from oversquash_ext._convert.steps.choice import PlacementError
from oversquash_ext._convert.steps.runner import StepRunner
from oversquash_ext._layers.layer import is_reversed
from oversquash_ext._library import refuse_jit_trace
from oversquash_ext.graph import Complete, EdgesAndPairs
from oversquash_ext.graph._checks import check_same_device

_ON_EDGES = CallSpec(edges=True)
_NO_STEP_ON_PAIRS = Unsupported("none of this call's steps is fully adjacent")


class FullyAdjacentInModel(FullyAdjacentForward):
    """Runs the model's layer on all pairs of the batch that the model was given, at its `steps`."""

    context: ModelContext

    def __init__(
        self,
        layer: Any,
        steps: StepRunner,
        values: PairValues,
        *,
        self_pairs: bool,
        keep_edges: bool,
    ) -> None:
        label = f"The fully-adjacent {type(layer).__name__} '{steps.name}'"
        super().__init__(layer, values, label, self_pairs=self_pairs, keep_edges=keep_edges)
        self.name, self.steps = steps.name, steps

    def bind(self, layer: Any, call: Call, graph: Any) -> Bound:
        """Finds the pairs, unless `graph` gives them."""
        if graph is not None:
            return super().bind(layer, call, graph)
        refuse_jit_trace()
        edges_name = self.signature.edges_in(call)
        if (dry_run := dry_run_of(layer)) is not None:
            if self.steps.chosen is not None:
                dry_run.add_steps(layer, self.steps.count(self, layer, call))
            return Bound(call, _ON_EDGES, None, {}, None, (False,))
        _, _, _, pairs, on_pairs = self._place(layer, call, edges_name)
        if pairs is None:
            return Bound(call, _ON_EDGES, None, {}, None, (False,))
        if pairs.typed is not None:
            call = call.changed({edges_name: pairs.typed})
        bound = super().bind(layer, call, pairs)
        return bound if all(on_pairs) else Bound(*bound[:-1], on_pairs)

    def plan(self, layer: Any, bound: Bound) -> Plan | Unsupported:
        if not any(bound.on_pairs):
            return _NO_STEP_ON_PAIRS
        plan = super().plan(layer, bound)
        return plan if all(bound.on_pairs) else self.steps.plan_on_both(layer, bound, plan)

    def run_own_forward(self, layer: Any, bound: Bound, why: Unsupported) -> tuple[Any, Route]:
        if all(bound.on_pairs):
            return super().run_own_forward(layer, bound, why)
        if any(bound.on_pairs):
            return self.steps.run_on_both(self, layer, bound)
        if dry_run_of(layer) is not None:
            return self.memory.run_emptied(layer, bound.call, Call.run), why
        return self.steps.run_on_edges(layer, bound.call), why

    def noted(self, layer: Any, plan: Plan | Unsupported, out: Any) -> Any:
        is_on_edges = isinstance(plan, Unsupported) and plan.reason == _NO_STEP_ON_PAIRS.reason
        return out if is_on_edges else super().noted(layer, plan, out)

    def _place(self, layer: Any, call: Call, edges_name: str) -> Replay:
        """Finds which steps of this call are fully adjacent, and the pairs if any is."""
        given, context = call.arguments, self.context
        edges = given.get(edges_name)
        nodes = [own for name, own in given.items() if name not in (edges_name, *EDGE_ARGUMENTS)]
        if (running := context.pass_of(layer, self.name)) is None:
            return context.replayed(self.name, edges, nodes)
        if context.last_layer is not None:
            context.last_layer.before_changed(running, self.name, layer, list(given.values()))
        is_chosen = self.steps.choose(self, layer, call, running)
        record(running.runs, (self.name, is_chosen))
        pairs = self._find_pairs(layer, call, edges_name, running) if any(is_chosen) else None
        if not running.graphs.is_running:
            context.finish_checks(running.graphs)
        replay = Replay(self.name, 0, None, pairs, is_chosen)
        context.keep(running, replay, edges, nodes)
        return replay

    def _find_pairs(self, layer: Any, call: Call, edges_name: str, running: ForwardPass) -> Pairs:
        given, batches = call.arguments, self.context.batches_of(running)
        edges: Any = given.get(edges_name)
        if self.keep_edges and not lists_edges(edges):
            raise TypeError(
                f"With keep_edges=True, '{self.name}' needs an integer edge_index of shape "
                "[2, E], and no sparse matrix."
            )
        ends = two_batches.stated_batches(batches, self.name, edges)
        counts = two_batches.two_counts(layer, given, edges_name, self.ends)
        if isinstance(ends, (tuple, list)) and ends[0] is ends[1]:
            graph = self._within_one_set(layer, given, edges_name, running, ends[0])
        elif ends is not None or counts is not None:
            graph = self._between(layer, given, edges_name, running, ends, counts or (None, None))
        else:
            batch = batches.batch_for(self.name, edges, given.get("batch"))
            if batch is None and (batches.rules.needs_batch or batches.has_any):
                raise PlacementError(NEEDS_BATCH if running.graphs.is_running else self._outside())
            graph = self._within_one_set(layer, given, edges_name, running, batch)
        built = running.graphs.given.graph_of(edges)
        typed = None if built is None or built._types is None else built
        if running.model is None and self.values.attr_path is not None:
            raise PlacementError(
                f"'{self.name}' takes its pairs' features from the model, so it must run within "
                "model(...) or an uncompiled method of the model."
            )
        return Pairs(graph, self.values.features_in(running.model or layer), typed=typed)

    def _outside(self) -> str:
        return (
            f"The fully-adjacent layer '{self.name}' ran outside model(...), so it has no batch. "
            "Put `with oversquash_ext.graphs(batch):` round that code, or call "
            "oversquash_ext.nn.FullyAdjacent(conv)(x, batch) there. If the input is always one "
            "whole graph, and no sample of one, pass single_graph=True to fully_adjacent."
        )

    def _between(
        self,
        layer: Any,
        given: dict[str, Any],
        edges_name: str,
        running: ForwardPass,
        ends: Any,
        counts: two_batches.Counts,
    ) -> Complete | EdgesAndPairs:
        batches, edges = self.context.batches_of(running), given[edges_name]
        reverse = is_reversed(layer)
        if not (self.self_pairs or batches.by_type is not None or batches.typed_edges):
            raise ValueError(
                f"'{self.name}' joins two sets of nodes, so self_pairs=False has no meaning. If "
                "they are the same nodes, pass batch=(batch, batch)."
            )
        if ends is None and (batches.rules.needs_batch or batches.has_any):
            ends = two_batches.fitting_batches(batches, self.name, counts)
        elif ends is batches.of_two_sets and isinstance(ends, (tuple, list)):
            ends = two_batches.in_fitting_order(batches, self.name, ends, counts, edges)
        device = edges.device() if callable(edges.device) else edges.device  # torch_sparse
        pairs = two_batches.pairs_between(self.name, ends, counts, device, reverse)
        pairs._join_stream()
        if ends is not None and batches.rules.check_batch:
            two_batches.check_no_crossing(pairs, edges, reverse)
        if not self.keep_edges:
            return pairs
        sizes = pairs.num_sources, pairs.num_targets
        real = running.graphs.adjacency(edges, given.get("edge_type"), sizes, reverse, id(self))
        return EdgesAndPairs(real, pairs, pair_type=self.values.edge_type)

    def _within_one_set(
        self,
        layer: Any,
        given: dict[str, Any],
        edges_name: str,
        running: ForwardPass,
        batch: Tensor | Complete | None,
    ) -> Complete | EdgesAndPairs:
        graphs = running.graphs
        edges: Any = given.get(edges_name)
        expected = None if batch is None else graph_of_each_node(batch).size(0)
        x, nodes = find_nodes(layer, self.name, given, edges_name, expected)
        if batch is not None and x is not None:
            check_same_device(x, "x", batch.device, "batch")

        real = None
        if self.keep_edges:
            real = graphs.adjacency(edges, given.get("edge_type"), (nodes, nodes), False, id(self))
        elif (
            self.context.is_accelerated
            and self.context.last_layer is None
            and is_edge_index(edges)
            and edges.is_cuda
        ):
            # Later layers need the edges, whose check can then share the wait for the batch.
            sizes, reverse = (nodes, nodes), is_reversed(layer)
            graphs.adjacency(edges, given.get("edge_type"), sizes, reverse, id(self))
        if batch is not None and self.context.batches_of(running).rules.check_batch:
            pairs = graphs.checked_pairs(batch, edges, self.self_pairs)
        else:
            like: Any = batch if x is None else x
            pairs = graphs.pairs(nodes, like.device, batch, self.self_pairs)
        pairs._join_stream()
        if real is None:
            return pairs
        return EdgesAndPairs(real, pairs, pair_type=self.values.edge_type)


class DenseInModel(FullyAdjacentInModel, OnMatrix):
    """The same, for a layer that takes an adjacency matrix."""

    def _find_pairs(self, layer: Any, call: Call, edges_name: str, running: ForwardPass) -> Pairs:
        return find_padded_pairs(self, self.name, layer, call, self.context.batches_of(running))


def runner_class(layer: Any) -> type[FullyAdjacentInModel]:
    return DenseInModel if takes_matrix(layer) else FullyAdjacentInModel
