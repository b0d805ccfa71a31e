"""Runs a layer on all pairs: by its fast form, or by its own `forward` on lazy edges."""

import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor

from oversquash_ext._compat.tracing import may_break_graph
from oversquash_ext._convert.adapters.aggregations import refuse_unweighable
from oversquash_ext._convert.adapters.common import REVERSED, shares_one_row
from oversquash_ext._convert.arguments import Call
from oversquash_ext._convert.call import (
    NOT_FLOATS,
    OTHER_ARGUMENTS,
    Bound,
    LayerRunner,
    is_features,
)
from oversquash_ext._convert.inspection.watch import watched
from oversquash_ext._convert.lazy_call import (
    TRACED,
    also,
    can_be_lazy,
    route_of,
    run_lazily,
    run_on_real_edges,
)
from oversquash_ext._convert.lazy_edges.forms import leaves_of
from oversquash_ext._convert.lazy_edges.scope import Scope
from oversquash_ext._convert.pair_arguments import PairArguments, Pairs
from oversquash_ext._convert.pair_values import PairValues
from oversquash_ext._convert.planner import static_plans
from oversquash_ext._convert.plans import CallSpec, Plan, Route, Unsupported
from oversquash_ext._convert.state.memory import Forward, GraphMemory
from oversquash_ext._convert.two_sets import names_of_ends
from oversquash_ext._layers.layer import is_reversed, keep_in_backward
from oversquash_ext._layers.relations import pair_relation
from oversquash_ext._layers.row_maps import qualified_name
from oversquash_ext.graph import Complete, EdgesAndPairs
from oversquash_ext.graph._checks import holds_for_certain


def _obstacle_between_ends(layer: Any, bound: Bound, plan: Plan) -> Unsupported | None:
    """Says why a fast form cannot take the sources apart from the targets."""
    if not plan.takes_bipartite and isinstance(bound.x, tuple):
        raise TypeError(f"{type(layer).__name__} takes one set of nodes, and no tuple x")
    if not plan.takes_bipartite:
        return Unsupported("it got bipartite input")
    if is_reversed(layer):
        return REVERSED
    x, pairs, size = bound.x, bound.source.complete, bound.call.arguments.get("size")
    source, target = x if isinstance(x, tuple) and len(x) == 2 else (x, x)
    ends = [source] if target is None else [source, target]
    if not all(is_features(end) and (end is x or end.dim() == 2) for end in ends):
        return NOT_FLOATS
    if torch.compiler.is_compiling():  # It may not know the sizes, which the formula checks.
        return None
    sources, stated = source.size(-2), size or (None, None)
    # As in PyG, a number of targets that nothing shows is that of the sources.
    targets = target.size(-2) if target is not None else sources if stated[1] is None else stated[1]
    counts = zip((sources, targets), stated, (pairs.num_sources, pairs.num_targets), strict=True)
    fits = all(found == count and given in (None, count) for found, given, count in counts)
    return None if fits else OTHER_ARGUMENTS


class FullyAdjacentForward(LayerRunner):
    """Runs a layer on the `Pairs` that it is given. `label` names the layer in messages."""

    title = "FullyAdjacent"
    is_dense = False  # whether the layer takes an adjacency matrix

    def __init__(
        self,
        layer: torch.nn.Module,
        values: PairValues,
        label: str,
        *,
        self_pairs: bool,
        keep_edges: bool = False,
    ) -> None:
        super().__init__(layer)
        if self.signature.nodes is None or self.signature.edges is None:
            raise TypeError(
                f"{qualified_name(type(layer))} has no fully-adjacent form: it takes no edge_index."
            )
        self.values, self.label, self.ends = values, label, names_of_ends(self.signature)
        self.self_pairs, self.keep_edges = self_pairs, keep_edges
        self.arguments = PairArguments(self.signature, values, label)
        self.memory = GraphMemory(layer, label)
        self.has_warned = False
        if "edge_type" in self.signature.names:
            pair_relation(layer, values.edge_type, beside_edges=False)
        if values.is_mean and "edge_weight" not in self.signature.names:
            refuse_unweighable(layer)
        self.static_plans(layer)  # It raises any other refusal.

    def static_plans(self, layer: Any) -> list[Plan | Unsupported]:
        spec = self._spec(layer, {}, self.self_pairs, self.keep_edges)
        obstacle = self._obstacle_beside_edges(layer, spec)
        return [
            obstacle or plan if isinstance(plan, Plan) else plan
            for plan in static_plans(layer, spec)
        ]

    def warn_if_explicit(self, plan: Plan | Unsupported) -> None:
        if isinstance(plan, Unsupported) and not (torch.compiler.is_compiling() or self.has_warned):
            self.has_warned = True
            warnings.warn(
                f"{self.label} gets every pair as an explicit edge, which takes quadratic memory, "
                f"up to max_pairs={self.values.max_pairs:,}: {plan.reason}.",
                stacklevel=3,
            )

    def bind(self, layer: Any, call: Call, graph: Pairs) -> Bound:
        if getattr(layer, "explain", None) is True:
            raise RuntimeError(f"PyG's explainers mask edges, and {self.label} lists none.")
        given, pairs = call.arguments, graph
        x: Any = given.get(self.signature.nodes or "x")
        keep_edges = isinstance(pairs.graph, EdgesAndPairs)
        spec = self._spec(layer, given, pairs.complete.self_pairs, keep_edges, x)
        if pairs.complete.is_bipartite:
            spec = spec._replace(two_sets=True)
        inputs = dict(given)
        if not keep_edges:
            inputs.update(edge_weight=spec.pair_weight, edge_attr=None)
        if spec.has_pair_attr:
            inputs["pair_attr"] = self.arguments.attr_row(layer, given, pairs).reshape(1, -1)
        return Bound(call, spec, x, inputs, pairs)

    def plan(self, layer: Any, bound: Bound) -> Plan | Unsupported:
        plan = self.plans.get(layer, bound.spec)
        if isinstance(plan, Unsupported):
            return plan
        if bound.spec.two_sets or isinstance(bound.x, tuple):
            has_no_root = isinstance(bound.x, tuple) and bound.x[-1] is None
            if has_no_root and shares_one_row(bound.spec) and not bound.spec.pairs_weigh_mean:
                plan = plan._replace(makes_nodes_equal=True)
            return _obstacle_between_ends(layer, bound, plan) or plan
        if not is_features(bound.x):
            return NOT_FLOATS
        return self._obstacle_beside_edges(layer, bound.spec) or plan

    def graph(self, layer: Any, bound: Bound, plan: Plan) -> Complete | EdgesAndPairs:
        return bound.source.graph

    def finish(self, layer: Any, bound: Bound, plan: Plan, out: Tensor) -> Tensor:
        return keep_in_backward(super().finish(layer, bound, plan, out), self._dropped(bound))

    def _dropped(self, bound: Bound) -> list[Tensor]:
        """Lists the arguments of the real edges that the pairs replace."""
        names: Any = () if bound.spec.edges else (self.signature.edges, "edge_weight", "edge_attr")
        return [own for name in names for own in leaves_of(bound.call.arguments.get(name))]

    def _spec(
        self, layer: Any, given: dict[str, Any], self_pairs: bool, keep_edges: bool, x: Any = None
    ) -> CallSpec:
        # Beside the real edges, only a weight that the user chose sets the pairs apart.
        has_weight = self.arguments.takes("edge_weight", {} if keep_edges else given)
        return CallSpec(
            edges=keep_edges,
            pairs=True,
            self_pairs=self_pairs,
            has_edge_weight=keep_edges and given.get("edge_weight") is not None,
            has_edge_attr=keep_edges and given.get("edge_attr") is not None,
            pair_weight=(self.values.edge_weight or 1.0) if has_weight else None,
            pairs_weigh_mean=self.values.is_mean,
            has_pair_attr=self.arguments.gets_attr(layer, given),
            pair_attr_is_zero=self.values.attr_is_zero,
            relation=None if keep_edges else self.values.edge_type,
            max_pairs=self.values.max_pairs,
            has_samples=isinstance(x, Tensor) and x.dim() > 2,
            return_attention_weights=given.get("return_attention_weights"),
            add_loop=bool(given.get("add_loop", True)),
        )

    def _obstacle_beside_edges(self, layer: Any, spec: CallSpec) -> Unsupported | None:
        if not spec.edges:
            return None
        return Unsupported("it reads the real edges in reverse") if is_reversed(layer) else None

    def run_own_forward(self, layer: Any, bound: Bound, why: Unsupported) -> tuple[Any, Route]:
        if self._prefers_graph_break(bound):
            return torch.compiler.disable(self.run_own_forward)(layer, bound, why)
        call, scope = self.with_pairs(layer, bound, can_be_lazy())
        return self.run_listed(layer, call, scope, bound.source, why, Call.run)

    def with_pairs(self, layer: Any, bound: Bound, is_lazy: bool) -> tuple[Call, Scope | None]:
        """Returns the call that the layer's own code gets, and the scope of its lazy tensors."""
        return self.arguments.with_pairs(layer, bound, is_lazy)

    def _prefers_graph_break(self, bound: Bound) -> bool:
        """Compiled code lists the pairs. Where that may not do, the layer runs outside it."""
        if not torch.compiler.is_dynamo_compiling() or not may_break_graph():
            return False
        pairs, given = bound.source.complete, bound.call.arguments
        return self.arguments.weighs_sums(given) or not holds_for_certain(
            pairs.num_sources * pairs.num_targets <= self.values.max_pairs
        )

    def run_listed(
        self,
        layer: Any,
        call: Call,
        scope: Scope | None,
        pairs: Pairs,
        why: Unsupported,
        forward: Forward,
    ) -> tuple[Any, Route]:
        """Runs `forward` on a call with edges, and hides what the layer remembers of any graph."""
        run: Forward = partial(
            run_on_real_edges if scope is None else partial(run_lazily, scope), forward
        )
        run = watched(self, layer, run, is_own_code=True)
        nodes = min(pairs.complete.num_sources, pairs.complete.num_targets)
        out = self.memory.run(layer, call, self.signature.edges_in(call), nodes, run)
        route = also(why, TRACED) if scope is None else route_of(scope, why)
        if scope is not None:
            self.warn_if_explicit(route)
        return out, route
