"""Runs one layer over all pairs: by its fast form where it has one, or else on explicit edges."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from oversquash_ext._convert.arguments import Call, Signature
from oversquash_ext._convert.explicit import explicit_arguments
from oversquash_ext._convert.pair_values import PairValues
from oversquash_ext._convert.plans import UNKNOWN, Case, Plan, adapter_of, run_plan
from oversquash_ext._convert.state import find_state, run_without_state
from oversquash_ext._layers.layer import is_reversed, keep_in_backward, qualified_name
from oversquash_ext._layers.relations import pair_relation
from oversquash_ext.graph import Complete, EdgesAndPairs


class Runner:
    """Holds no layer itself, so it survives copying and pickling. `label` is for messages."""

    def __init__(self, layer: torch.nn.Module, values: PairValues, label: str) -> None:
        self.signature = Signature(layer)
        if self.signature.nodes is None or self.signature.edges is None:
            raise TypeError(
                f"{qualified_name(type(layer))} has no fully-adjacent form: it takes no edge_index."
            )
        self.nodes, self.edges = self.signature.nodes, self.signature.edges
        self.values, self.label = values, label
        self.state = find_state(layer)
        self.has_warned = False
        if "edge_type" in self.signature.names:
            pair_relation(layer, values.edge_type, beside_edges=False)
        self.forecast(layer, self_pairs=True, keep_edges=False)  # It raises any other refusal.

    def forecast(self, layer: Any, *, self_pairs: bool, keep_edges: bool) -> list[Plan | str]:
        """The plans for training and for evaluation, as far as they are known before a call."""
        row = torch.zeros(1, 1) if self._gets_attr(layer, {}) else None
        case = self._case(layer, {}, row, self_pairs, keep_edges)
        return in_both_modes(layer, lambda: self._plan(layer, case))

    def warn_if_explicit(self, plan: Plan | str) -> None:
        if isinstance(plan, str) and not torch.compiler.is_compiling() and not self.has_warned:
            self.has_warned = True
            warnings.warn(
                f"{self.label} gets every pair as an explicit edge, which takes quadratic memory, "
                f"up to max_pairs={self.values.max_pairs:,}: {plan}.",
                stacklevel=4,
            )

    def run(self, layer: Any, call: Call, graph: Complete | EdgesAndPairs) -> Any:
        if getattr(layer, "explain", None) is True:
            raise RuntimeError(f"PyG's explainers mask edges, and {self.label} lists none.")
        given, x = call.arguments, call.arguments[self.nodes]
        keep_edges = isinstance(graph, EdgesAndPairs)
        pairs = graph.pairs if isinstance(graph, EdgesAndPairs) else graph
        has_floats = isinstance(x, Tensor) and x.is_floating_point()
        like = x if has_floats else torch.zeros(1, device=graph.device)
        row = None
        if self._gets_attr(layer, given):
            row = self.values.attr_row(layer, given.get("edge_attr"), like)

        case = self._case(layer, given, row, pairs.self_pairs, keep_edges)
        plan = self._plan(layer, case)
        if isinstance(plan, Plan):
            if has_floats and x.dim() == 2:
                dropped = [given.get(name) for name in (self.edges, "edge_weight", "edge_attr")]
                tensors = [v for v in dropped if isinstance(v, Tensor) and not keep_edges]
                return keep_in_backward(run_plan(layer, case, plan, x, graph), tensors)
            plan = "x is not a floating-point matrix"
        self.warn_if_explicit(plan)
        rows = self._rows(layer, given, row, like, graph)
        changes = explicit_arguments(
            layer, call, self.edges, graph, rows, self.values.max_pairs, self.label
        )
        return run_without_state(layer, self.state, lambda: call.run(layer, changes))

    def _takes(self, name: str, given: dict[str, Any]) -> bool:
        """Whether the model hands this argument over, or the user chose it for the pairs."""
        chosen = name in self.signature.names and getattr(self.values, name) is not None
        return chosen or given.get(name) is not None

    def _gets_attr(self, layer: Any, given: dict[str, Any]) -> bool:
        if self._takes("edge_attr", given):
            return True
        adapter = adapter_of(layer)
        if "edge_attr" not in self.signature.names or adapter.edge_attr_is_optional:
            return False
        if adapter is UNKNOWN and self.edges in given:  # The model knows how to call it.
            return False
        return "edge_attr" in self.signature.required or adapter.edge_width(layer, 1) is not None

    def _case(
        self,
        layer: Any,
        given: dict[str, Any],
        row: Tensor | None,
        self_pairs: bool,
        keep_edges: bool,
    ) -> Case:
        weight = given.get("edge_weight")
        if not keep_edges and self._takes("edge_weight", given):
            weight = self.values.edge_weight or 1.0
        return Case(
            given,
            edges=keep_edges,
            pairs=True,
            self_pairs=self_pairs,
            weight=weight,
            pair_attr=None if row is None else row.reshape(1, -1),
            pair_attr_is_zero=self.values.attr_is_zero(),
            relation=None if keep_edges else self.values.edge_type,
            max_pairs=self.values.max_pairs,
        )

    def _plan(self, layer: Any, case: Case) -> Plan | str:
        plan = adapter_of(layer).plan(layer, case)
        if isinstance(plan, Plan) and case.edges:
            has_weight = self._takes("edge_weight", {})
            if has_weight or case.pair_attr is not None:
                return "the pairs have a weight or features of their own beside the real edges"
            if is_reversed(layer):
                return "it reads the real edges in reverse"
        return plan

    def _rows(
        self,
        layer: Any,
        given: dict[str, Any],
        attr: Tensor | None,
        like: Tensor,
        graph: Complete | EdgesAndPairs,
    ) -> dict[str, Tensor]:
        rows = {} if attr is None else {"edge_attr": attr}
        if self._takes("edge_weight", given) or "edge_weight" in self.signature.required:
            real = given.get("edge_weight")
            real = like.new_empty(0) if real is None else real
            rows["edge_weight"] = real.new_full((1, *real.shape[1:]), self.values.edge_weight or 1)
        # Without an edge_index in the call, nothing shows that the layer can do without types.
        may_need_types = "edge_type" in self.signature.names and not isinstance(
            given.get(self.edges), Tensor
        )
        if self._takes("edge_type", given) or may_need_types:
            chosen = graph.pair_type if isinstance(graph, EdgesAndPairs) else self.values.edge_type
            relation = pair_relation(layer, chosen, beside_edges=isinstance(graph, EdgesAndPairs))
            rows["edge_type"] = torch.full((1,), relation, device=graph.device)
        return rows


def in_both_modes(layer: torch.nn.Module, ask: Callable[[], Plan | str]) -> list[Plan | str]:
    """Asks in training mode, and then in evaluation mode."""
    modes = {module: module.training for module in layer.modules()}
    answers = []
    try:
        for training in (True, False):
            for module in modes:
                module.training = training
            answers.append(ask())
    finally:
        for module, mode in modes.items():
            module.training = mode
    return answers
