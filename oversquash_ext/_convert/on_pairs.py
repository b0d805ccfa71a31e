"""Runs a layer on all pairs: by its fast form, or by its own `forward` on lazy edges."""

import warnings
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oversquash_ext._compat.tensors import tree_map_only
from oversquash_ext._convert.adapters import adapter_of
from oversquash_ext._convert.arguments import EDGE_ARGUMENTS, Call, is_edge_index, lists_edges
from oversquash_ext._convert.call import NOT_FLOATS, Bound, LayerRunner, is_features
from oversquash_ext._convert.lazy_edges.pairs import LazyEdges
from oversquash_ext._convert.lazy_edges.tensor import lazy_tensor
from oversquash_ext._convert.padding import Padding
from oversquash_ext._convert.pair_values import PairValues
from oversquash_ext._convert.planner import static_plans
from oversquash_ext._convert.plans import NO_ADAPTER, CallSpec, Plan, Unsupported
from oversquash_ext._convert.rules import RULES
from oversquash_ext._convert.state.memory import Forward, GraphMemory
from oversquash_ext._layers.layer import is_reversed, keep_in_backward
from oversquash_ext._layers.relations import pair_relation
from oversquash_ext._layers.row_maps import qualified_name
from oversquash_ext.graph import Adjacency, Complete, EdgesAndPairs


class Pairs(NamedTuple):
    """What one call runs on."""

    graph: Complete | EdgesAndPairs
    edge_attr: float | Tensor | None  # as the user chose it
    padding: Padding | None = None  # of a dense layer's input
    typed: Adjacency | None = None  # the caller's own graph, if the layer must see its edge types

    @property
    def complete(self) -> Complete:
        return self.graph if isinstance(self.graph, Complete) else self.graph.pairs

    def is_like(self, other: "Pairs") -> bool:
        """Whether two calls of one layer in a pass ran on the same graph."""
        mine, theirs = self.complete._host_ptr, other.complete._host_ptr
        is_same_batch = mine is theirs or (
            mine.equal(theirs) and self.complete.batch.equal(other.complete.batch)
        )
        edges = [getattr(pairs.graph, "edges", None) for pairs in (self, other)]
        return is_same_batch and edges[0] is edges[1]


class FullyAdjacentForward(LayerRunner):
    """Runs a layer on the `Pairs` that it is given. `label` names the layer in messages."""

    title = "FullyAdjacent"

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
        self.values, self.label = values, label
        self.self_pairs, self.keep_edges = self_pairs, keep_edges
        self.is_dense = adapter_of(layer).is_dense
        self.memory = GraphMemory(layer, label)
        self.has_warned = False
        if "edge_type" in self.signature.names:
            pair_relation(layer, values.edge_type, beside_edges=False)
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
        if pairs.padding is not None:
            x = pairs.padding.pack(x)
        keep_edges = isinstance(pairs.graph, EdgesAndPairs)
        spec = self._spec(layer, given, pairs.complete.self_pairs, keep_edges, x)
        inputs = {**given, "edge_attr": None}
        if not keep_edges:
            inputs["edge_weight"] = spec.pair_weight
        if spec.has_pair_attr:
            inputs["pair_attr"] = self._attr_row(layer, given, pairs).reshape(1, -1)
        return Bound(call, spec, x, inputs, pairs)

    def plan(self, layer: Any, bound: Bound) -> Plan | Unsupported:
        plan = self.plans.get(layer, bound.spec)
        if isinstance(plan, Unsupported):
            return plan
        if not is_features(bound.x):
            return NOT_FLOATS
        return self._obstacle_beside_edges(layer, bound.spec) or plan

    def graph(self, layer: Any, bound: Bound, plan: Plan) -> Complete | EdgesAndPairs:
        return bound.source.graph

    def finish(self, layer: Any, bound: Bound, plan: Plan, out: Tensor) -> Tensor:
        padding, given = bound.source.padding, bound.call.arguments
        if padding is not None:
            out = padding.unpack(out)
            out = out if plan.then is None else padding.zeroed(getattr(layer, plan.then)(out))
        elif plan.then is not None:
            network = getattr(layer, plan.then)  # A dense layer's is written for three dimensions.
            out = network(out.unsqueeze(0)).squeeze(0) if self.is_dense else network(out)
        if padding is not None and given.get("mask") is not None:
            # Under autocast, PyG's product with the mask brings back the input's precision.
            out = out.to(torch.promote_types(out.dtype, bound.x.dtype))
        return keep_in_backward(out, self._dropped(bound))

    def _dropped(self, bound: Bound) -> list[Tensor]:
        """Lists the arguments of the real edges that the pairs replace."""
        names = () if bound.spec.edges else (self.signature.edges, "edge_weight", "edge_attr")
        return [own for own in map(bound.call.arguments.get, names) if isinstance(own, Tensor)]  # type: ignore[arg-type]

    def _takes(self, name: str, given: dict[str, Any]) -> bool:
        """Whether the model hands this argument over, or the user chose it for the pairs."""
        chosen = getattr(self.values, name) is not None and name in self.signature.names
        return chosen or given.get(name) is not None

    def _gets_attr(self, layer: Any, given: dict[str, Any]) -> bool:
        if self._takes("edge_attr", given):
            return True
        if "edge_attr" not in self.signature.names:
            return False
        adapter = adapter_of(layer)
        # A model that calls a layer of its own without edge features knows that it needs none.
        if adapter.edge_attr_is_optional or (
            adapter is NO_ADAPTER and self.signature.edges in given
        ):
            return False
        return "edge_attr" in self.signature.required or adapter.edge_width(layer, 1) is not None

    def _spec(
        self, layer: Any, given: dict[str, Any], self_pairs: bool, keep_edges: bool, x: Any = None
    ) -> CallSpec:
        has_weight = not keep_edges and self._takes("edge_weight", given)
        return CallSpec(
            edges=keep_edges,
            pairs=True,
            self_pairs=self_pairs,
            has_edge_weight=keep_edges and given.get("edge_weight") is not None,
            pair_weight=(self.values.edge_weight or 1.0) if has_weight else None,
            has_pair_attr=self._gets_attr(layer, given),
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
        if spec.has_pair_attr or self._takes("edge_weight", {}):
            return Unsupported(
                "the pairs have a weight or features of their own beside the real edges"
            )
        return Unsupported("it reads the real edges in reverse") if is_reversed(layer) else None

    def _floats(self, given: dict[str, Any], pairs: Pairs) -> Tensor:
        """Returns a tensor with the dtype and device in which the layer computes."""
        for value in (given.get(self.signature.nodes or "x"), *given.values()):
            if isinstance(value, Tensor) and value.is_floating_point() and value.dim() > 0:
                return value
        return torch.zeros(1, device=pairs.graph.device)

    def _attr_row(self, layer: Any, given: dict[str, Any], pairs: Pairs) -> Tensor:
        like = self._floats(given, pairs)
        return self.values.attr_row(layer, pairs.edge_attr, given.get("edge_attr"), like)

    def run_own_forward(self, layer: Any, bound: Bound, why: Unsupported) -> Any:
        out = self.run_listed(layer, self.on_lazy_edges(layer, bound), bound.source, why, Call.run)
        if bound.source.padding is not None:
            out = bound.source.padding.zeroed(out)
        if not any(own.requires_grad for own in self._dropped(bound)):
            return out
        keep = partial(keep_in_backward, unused=self._dropped(bound))
        return tree_map_only(Tensor, lambda own: keep(own) if own.is_floating_point() else own, out)

    def run_listed(
        self, layer: Any, call: Call, pairs: Pairs, why: Unsupported, forward: Forward
    ) -> Any:
        """Runs `forward` on a call with edges, and hides what the layer remembers of any graph."""
        self.warn_if_explicit(why)
        if self.is_dense:
            return (
                forward(call, layer).squeeze(0) if pairs.padding is None else forward(call, layer)
            )
        edges_name = self.signature.edges_in(call)
        return self.memory.run(layer, call, edges_name, pairs.complete.num_nodes, forward)

    def on_lazy_edges(self, layer: Any, bound: Bound) -> Call:
        """Returns the call with all pairs for its edges, and their values for the edges' own."""
        if self.is_dense:
            return self._on_matrix(bound)
        given, graph = bound.call.arguments, bound.source.graph
        edges_name = self.signature.edges_in(bound.call)
        self._check_arguments(given, edges_name, bound.source.complete.num_nodes)
        edges = LazyEdges(layer, graph, self.values.max_pairs, self.label, RULES)
        changes = {edges_name: edges.edge_index()}
        for name, row in self._rows(layer, bound, edges_name).items():
            real = given.get(name) if bound.spec.edges else None
            if real is None and bound.spec.edges:
                real = self._of_real_edges(name, row, graph)
            changes[name] = edges.per_edge(row, real)
        return bound.call.changed(changes)

    def _rows(self, layer: Any, bound: Bound, edges_name: str) -> dict[str, Tensor]:
        """Returns the one row that all pairs get, for each per-edge argument."""
        given, pairs, rows = bound.call.arguments, bound.source, {}
        if bound.spec.has_pair_attr:
            rows["edge_attr"] = self._attr_row(layer, given, pairs)
        if self._takes("edge_weight", given) or "edge_weight" in self.signature.required:
            like = self._floats(given, pairs)
            rows["edge_weight"] = self.values.weight_row(given.get("edge_weight"), like)
        # Without an edge_index in the call, nothing shows that the layer can do without types.
        has_tensor = isinstance(given.get(edges_name), Tensor)
        if self._takes("edge_type", given) or (
            "edge_type" in self.signature.names and not has_tensor
        ):
            chosen = pairs.graph.pair_type if bound.spec.edges else self.values.edge_type
            relation = pair_relation(layer, chosen, beside_edges=bound.spec.edges)
            rows["edge_type"] = torch.full((1,), relation, device=pairs.graph.device)
        return rows

    def _of_real_edges(self, name: str, row: Tensor, graph: EdgesAndPairs) -> Tensor:
        if name == "edge_attr":
            raise ValueError(
                f"{self.label} needs edge_attr for the real edges too. Hand it to the layer in a "
                "model, and use fully_adjacent(model, keep_edges=True)."
            )
        if name == "edge_type" and (edge_type := graph.edges.edge_type) is not None:
            return edge_type
        return row.new_full((graph.edges.num_edges,), int(name == "edge_weight"))

    def _check_arguments(self, given: dict[str, Any], edges_name: str, nodes: int) -> None:
        real = given.get(edges_name)
        if not (real is None or lists_edges(real) or isinstance(real, (Complete, EdgesAndPairs))):
            raise TypeError(
                f"{self.label} runs on explicit pairs, so its argument '{edges_name}' must be an "
                "integer edge_index of shape [2, E], and no sparse matrix."
            )
        if not isinstance(real, Tensor) or torch.compiler.is_compiling():  # It may not know sizes.
            return
        for name, value in given.items():
            if (
                name in (*EDGE_ARGUMENTS, "x")
                or not isinstance(value, Tensor)
                or is_edge_index(value)
            ):
                continue
            if value.shape[:1] == real.shape[1:] and real.size(1) not in (1, nodes):
                raise ValueError(
                    f"{self.label} takes '{name}' with a row for each edge, and its value for the "
                    "new pairs is unknown. Name that argument edge_weight, edge_attr or edge_type."
                )

    def _on_matrix(self, bound: Bound) -> Call:
        """Returns a dense layer's call with a matrix of ones among each graph's nodes."""
        x, pairs = bound.x, bound.source
        padding = pairs.padding or Padding(x.unsqueeze(0), None)
        adj = lazy_tensor(
            lambda: padding.matrix(pairs.complete, self.values.max_pairs, self.label).to(x.dtype),
            lambda: (padding.graphs, padding.length, padding.length),
            [x.detach()],
            RULES,
        )
        return bound.call.changed(
            {"x": x if pairs.padding is None else padding.unpack(x), "adj": adj}
        )
