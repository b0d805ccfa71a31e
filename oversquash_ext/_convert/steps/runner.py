"""Runs each call of a changed layer on the real edges, on all pairs, or step by step on either."""

from functools import partial
from typing import Any

import torch

from oversquash_ext._compat.tracing import record
from oversquash_ext._convert.adapters import adapter_of
from oversquash_ext._convert.adapters.aggregations import basic_reduce
from oversquash_ext._convert.arguments import Call
from oversquash_ext._convert.call import Bound
from oversquash_ext._convert.context import ModelContext
from oversquash_ext._convert.lazy_call import run_on_real_edges
from oversquash_ext._convert.on_edges import AcceleratedForward, with_tensors
from oversquash_ext._convert.on_pairs import FullyAdjacentForward
from oversquash_ext._convert.passes import ForwardPass
from oversquash_ext._convert.plans import Plan, Unsupported
from oversquash_ext._convert.steps.choice import ChosenSteps, PlacementError
from oversquash_ext._convert.steps.layouts import LayerSteps
from oversquash_ext._layers.neighbours import RealSteps

_NO_FORM_ON_BOTH = Unsupported("it has no fast form for steps on two graphs")


class StepRunner:
    """Serves the layer `name`. `chosen` is None for all steps.

    With `needs_real_step`, the user chose neither the layer nor its steps, so something must read
    the real edges. `is_alone` says that the model has no other layer to do so.
    """

    def __init__(
        self,
        layer: torch.nn.Module,
        name: str,
        chosen: ChosenSteps | None,
        *,
        registrations: int,
        needs_real_step: bool,
        is_alone: bool,
    ) -> None:
        self.name, self.chosen, self.registrations = name, chosen, registrations
        self.within = LayerSteps(layer)
        self.needs_real_step, self.is_alone = needs_real_step, is_alone
        self.on_edges: AcceleratedForward | None = None
        self.latest: list[tuple[bool, ...]] = [()]  # which steps of the latest pass were FA
        if needs_real_step and is_alone:
            self._refuse_several(layer, self.within.known_count(layer) or 1)

    def attach(self, layer: torch.nn.Module, context: ModelContext) -> None:
        if self.chosen is not None:
            self.on_edges = AcceleratedForward(layer, context)

    def _refuse_several(self, layer: Any, count: int) -> None:
        if count > 1:
            raise PlacementError(
                f"'{self.name}' ({type(layer).__name__}) takes {count} steps. If all were fully "
                "adjacent, the model would no longer read its edges. Pass steps=-1 for the last "
                "alone, or steps='all' if you mean that."
            )

    def count(self, runner: FullyAdjacentForward, layer: Any, call: Call) -> int:
        count = self.within.count(runner, layer, call)
        if count == 0 and self.within.known_count(layer) is None:
            raise PlacementError(
                f"The steps of '{self.name}' cannot be seen in its code. Put one step in a module "
                "of its own and name that with layer=..., or leave out steps."
            )
        return count

    def choose(
        self, runner: FullyAdjacentForward, layer: Any, call: Call, running: ForwardPass
    ) -> tuple[bool, ...]:
        """Says for each step of this call whether it is fully adjacent."""
        is_chosen: tuple[bool, ...] = (True,)
        is_first = running.root is not None and len(running.layers) == 1
        if self.chosen is not None:
            count = self.count(runner, layer, call)
            likely = count * self.registrations
            is_chosen = running.choose_steps(self.name, self.chosen, count, likely)
        elif self.needs_real_step and (self.is_alone or is_first):
            if running.root is None and torch.compiler.is_compiling():
                raise PlacementError(
                    f"In a compiled method, nothing shows whether '{self.name}' runs again, "
                    "and so leaves the edges unread. Pass steps=..., or name it with layer=..."
                )
            self._refuse_several(layer, self.within.count_if_possible(runner, layer, call))
        record(self.latest, running.steps_of(self.name) + is_chosen, 0)
        return is_chosen

    def run_on_edges(self, layer: Any, call: Call) -> Any:
        assert self.on_edges is not None
        if self.on_edges.context.is_accelerated and self.on_edges.signature.names_edges:
            return self.on_edges.run(layer, *call.unbind())
        return run_on_real_edges(Call.run, call, layer)

    def plan_on_both(
        self, layer: Any, bound: Bound, plan: Plan | Unsupported
    ) -> Plan | Unsupported:
        """Hands the fast form on the pairs what it needs for the steps on the real edges."""
        assert self.on_edges is not None
        if not isinstance(plan, Plan) or not adapter_of(layer).takes_real_steps:
            return _NO_FORM_ON_BOTH
        on_edges, reduce = self.on_edges.bind(layer, bound.call, None), basic_reduce(layer)
        edges_plan = self.on_edges.plan(layer, on_edges)
        if not isinstance(edges_plan, Plan) or reduce is None or bound.spec.has_samples:
            return _NO_FORM_ON_BOTH
        graph = self.on_edges.graph(layer, on_edges, edges_plan)
        real = RealSteps(graph, reduce, on_edges.inputs.get("edge_weight"), bound.on_pairs)
        assert plan.run is not None
        return plan._replace(
            run=partial(plan.run, real=real),
            makes_nodes_equal=plan.makes_nodes_equal and bound.on_pairs[-1],
            saves_input=True,
        )

    def run_on_both(self, runner: FullyAdjacentForward, layer: Any, bound: Bound) -> Any:
        assert self.on_edges is not None
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self.run_on_both)(runner, layer, bound)
        call = with_tensors(layer, runner.signature, bound.call, self.on_edges.context)
        return self.within.run_spliced(runner, layer, bound._replace(call=call), bound.on_pairs)
