"""Runs one call of a changed layer: by its fast form, or else by its own `forward`."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oversquash_ext._compat.tracing import record
from oversquash_ext._convert.arguments import Call, LayerSignature
from oversquash_ext._convert.inspection.watch import LOOKING, uncompiled, watched
from oversquash_ext._convert.planner import PlanCache
from oversquash_ext._convert.plans import CallSpec, Plan, Route, Unsupported
from oversquash_ext._layers.neighbours import Graph
from oversquash_ext.ops._rows import FLOAT_TYPES

NOT_FLOATS = Unsupported("x is not a floating-point matrix")
OTHER_ARGUMENTS = Unsupported("the kernels do not take its arguments")
JIT_TRACED = Unsupported("torch.jit.trace would freeze the number of nodes")


class Bound(NamedTuple):
    """A call, as a fast form sees it. `source` is whatever else its runner needs to keep."""

    call: Call
    spec: CallSpec
    x: Any
    inputs: dict[str, Any]
    source: Any = None
    on_pairs: tuple[bool, ...] = (True,)  # which steps of a fully-adjacent layer are so


class LayerRunner(ABC):
    """Stands in for a layer's `forward`. Its subclasses differ only in the graph.

    It holds no layer, so it serves the layer's copies and replicas too.
    """

    def __init__(self, layer: torch.nn.Module) -> None:
        self.signature = LayerSignature(layer)
        self.plans = PlanCache()
        # What the latest call in evaluation mode ran, and the latest in training mode. They are
        # plain values, which can leave a trace and be pickled.
        self.routes: list[Any] = [None, None]

    def last_plan(self, training: bool) -> Plan | Unsupported | None:
        route = self.routes[training]
        if route is None:
            return None
        return Unsupported(route) if isinstance(route, str) else Plan(*route)

    def run(
        self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], graph: Any = None
    ) -> Any:
        """Runs the layer on `graph`, or by default on the one that the call implies."""
        if (ready := self.prepare_at_once(layer, args, kwargs)) is not None:
            fast, graph, inputs = ready
            assert fast.run is not None
            out = fast.run(layer, _safe_to_save(args[0], fast, inputs), graph, **inputs)
            return self.noted(layer, fast, _then(layer, fast, out))
        if LOOKING.is_anyone and torch.compiler.is_compiling():
            return uncompiled(self.run)(layer, args, kwargs, graph)
        bound = self.bind(layer, self.signature.bind_layer(args, kwargs), graph)
        plan = self.plan(layer, bound)
        if isinstance(plan, Unsupported):
            out, plan = self.run_own_forward(layer, bound, plan)
        else:
            assert plan.run is not None
            x, graph = bound.x, self.graph(layer, bound, plan)
            inputs = {name: bound.inputs.get(name) for name in plan.arguments}
            if bound.spec.has_samples:
                x, graph, inputs = _samples_as_graphs(x, graph, inputs)
            run = watched(self, layer, plan.run)
            out = run(layer, _safe_to_save(x, plan, inputs), graph, **inputs)
            if bound.spec.has_samples:
                out = out.unflatten(0, bound.x.shape[:-1])
            out = self.finish(layer, bound, plan, out)
        return self.noted(layer, plan, out)

    def prepare_at_once(
        self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Plan, Graph, dict[str, Any]] | None:
        """Returns the plan, graph and inputs of a call so simple that it needs no binding."""
        return None

    def noted(self, layer: Any, plan: Plan | Unsupported, out: Any) -> Any:
        """Records the route for `explain`, now that it has given `out`, and returns that."""
        route = (None, *plan[1:]) if isinstance(plan, Plan) else plan.reason
        record(self.routes, route, int(layer.training))
        return out

    def finish(self, layer: Any, bound: Bound, plan: Plan, out: Tensor) -> Tensor:
        """Turns the result of `plan.run` into the layer's."""
        return _then(layer, plan, out)

    @abstractmethod
    def static_plans(self, layer: Any) -> list[Plan | Unsupported]:
        """Returns the plans for evaluation and for training, as far as known before a call."""

    @abstractmethod
    def bind(self, layer: Any, call: Call, graph: Any) -> Bound: ...

    @abstractmethod
    def plan(self, layer: Any, bound: Bound) -> Plan | Unsupported: ...

    @abstractmethod
    def graph(self, layer: Any, bound: Bound, plan: Plan) -> Graph: ...

    @abstractmethod
    def run_own_forward(self, layer: Any, bound: Bound, why: Unsupported) -> tuple[Any, Route]:
        """Returns the layer's result, and what became of its code."""


def is_features(x: Any) -> bool:
    """Whether the kernels take `x`: floats of shape [N, d] or [..., N, d]."""
    is_dense = isinstance(x, Tensor) and x.layout == torch.strided
    return is_dense and x.dim() >= 2 and x.dtype in FLOAT_TYPES


def _then(layer: Any, plan: Plan, out: Tensor) -> Tensor:
    return out if plan.then is None else getattr(layer, plan.then)(out)


def _samples_as_graphs(
    x: Tensor, graph: Graph, inputs: dict[str, Any]
) -> tuple[Tensor, Graph, dict[str, Any]]:
    """Gives each sample of [..., N, d] a copy of the graph."""
    samples = x.shape[:-2].numel()
    repeated = {
        name: value.repeat(samples, *[1] * (value.dim() - 1))
        for name, value in inputs.items()
        if name in ("edge_weight", "edge_attr", "batch") and isinstance(value, Tensor)
    }
    return x.flatten(0, -2), graph._repeated(samples), {**inputs, **repeated}


def _safe_to_save(x: Any, plan: Plan, inputs: dict[str, Any]) -> Any:
    """Copies `x` where backward would read it, so that `x += layer(x)` works as it does in PyG."""
    weight = inputs.get("edge_weight")
    is_saved = plan.saves_input or (isinstance(weight, Tensor) and weight.requires_grad)
    if not (is_saved and torch.is_grad_enabled()):
        return x
    if isinstance(x, Tensor):
        return x.clone()
    return tuple([None if end is None else end.clone() for end in x])
