"""Runs a layer on its real edges, for `accelerate`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from oversquash_ext._compat.dispatch import is_plain, is_unobserved, watch
from oversquash_ext._compat.pyg import cached_graph
from oversquash_ext._compat.tracing import is_jit_tracing
from oversquash_ext._convert.adapters import adapter_of
from oversquash_ext._convert.arguments import (
    Call,
    LayerSignature,
    as_edge_index,
    is_edge_index,
    lists_edges,
)
from oversquash_ext._convert.bytecode import names_used
from oversquash_ext._convert.call import (
    JIT_TRACED,
    NOT_FLOATS,
    OTHER_ARGUMENTS,
    Bound,
    LayerRunner,
    is_features,
)
from oversquash_ext._convert.context import ModelContext
from oversquash_ext._convert.lazy_call import (
    TRACED,
    also,
    can_be_lazy,
    route_of,
    run_lazily,
    run_on_real_edges,
)
from oversquash_ext._convert.lazy_edges.scope import Scope
from oversquash_ext._convert.lazy_edges.tensor import LazyTensor
from oversquash_ext._convert.pass_graphs import PassGraphs
from oversquash_ext._convert.patch import has_own_forward
from oversquash_ext._convert.planner import static_plans
from oversquash_ext._convert.plans import (
    NO_ADAPTER,
    UNKNOWN_CLASS,
    CallSpec,
    Plan,
    Route,
    Unsupported,
)
from oversquash_ext._convert.rules import RULES
from oversquash_ext._layers.layer import GraphLayer, is_reversed
from oversquash_ext.graph import Adjacency
from oversquash_ext.graph._cache import GraphCache
from oversquash_ext.ops._rows import FLOAT_TYPES

# With fewer values in all messages, intercepting a layer's ops takes longer than fusing them saves.
LEAST_VALUES = {"cpu": 2**18, "other": 2**22}
_ON_EDGES = CallSpec(edges=True)
_SMALL = [CallSpec(edges=True, has_edge_attr=own, is_small=True) for own in (False, True)]


def plans_on_edges(layer: Any) -> list[Plan | Unsupported]:
    if has_own_forward(layer):
        return [Unsupported("its forward was replaced")] * 2
    if LayerSignature(layer).takes_matrix:
        return [Unsupported("it takes a dense matrix")] * 2
    adapter = adapter_of(layer)
    has_attr = not adapter.edge_attr_is_optional and adapter.edge_width(layer, 1) is not None
    return static_plans(layer, CallSpec(edges=True, has_edge_attr=has_attr))


class AcceleratedForward(LayerRunner):
    """Runs a layer by its fast form, or else runs its own `forward` on lazy edges."""

    title = "Accelerated"

    def __init__(self, layer: torch.nn.Module, context: ModelContext) -> None:
        super().__init__(layer)
        self.context = context
        # Each call's lazy edge_index is a new object, and may get the address of an earlier one.
        self.goes_by_identity = "id" in names_used(layer)
        self.kept_graphs = GraphCache()  # for a layer with cached=True
        is_usual = self.signature.positional[:2] == ["x", "edge_index"]
        self.has_usual_form = is_usual and adapter_of(layer) is not NO_ADAPTER
        self.has_small_form = adapter_of(layer).has_small_form

    def static_plans(self, layer: Any) -> list[Plan | Unsupported]:
        return plans_on_edges(layer)

    def prepare_at_once(
        self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Plan, Adjacency, dict[str, Any]] | None:
        """Serves `layer(x, edge_index)` in eager code, as `bind`, `plan` and `graph` would.

        A layer with a small form may also get its `edge_attr`.
        """
        if len(args) < 2 or kwargs or not self.has_usual_form:
            return None
        x, edges, *others = args
        if not (is_plain(x) and x.dim() == 2 and x.dtype in FLOAT_TYPES and is_edge_index(edges)):
            return None
        given = dict(zip(self.signature.positional[2:], others, strict=False))
        if self.has_small_form and len(given) == len(others) and _is_small(x, edges, given):
            plan = self.plans.get(layer, _SMALL[given.get("edge_attr") is not None])
        elif others:
            return None
        else:
            plan = self.plans.get(layer, _ON_EDGES)
        if isinstance(plan, Unsupported) or plan.only_if_small or plan.on_cached_graph:
            return None
        sizes = (x.shape[0],) * 2
        graph = self.context.graphs().adjacency(edges, None, sizes, is_reversed(layer), id(self))
        return plan, graph, {name: given.get(name) for name in plan.arguments}

    def bind(self, layer: Any, call: Call, graph: None) -> Bound:
        given = call.arguments
        if adapter_of(layer) is NO_ADAPTER:
            return Bound(call, _ON_EDGES, None, given, UNKNOWN_CLASS)
        x = given.get("x")
        spec = CallSpec(
            edges=True,
            has_edge_weight=given.get("edge_weight") is not None,
            has_edge_attr=given.get("edge_attr") is not None,
            has_samples=isinstance(x, Tensor) and x.dim() > 2,
            return_attention_weights=given.get("return_attention_weights"),
        )
        if self.has_small_form and _is_small(x, given.get("edge_index"), given):
            spec = spec._replace(is_small=True)
        return Bound(call, spec, x, given, self._sizes(given))

    def _sizes(self, given: dict[str, Any]) -> tuple[int, int] | Unsupported:
        """Returns the numbers of sources and targets, if the kernels take this input."""
        x, weight, size = given.get("x"), given.get("edge_weight"), given.get("size")
        ends: Any = x if isinstance(x, tuple) and len(x) == 2 else (x, x)
        source, target = ends
        if not lists_edges(given.get("edge_index")):
            return Unsupported("it got a sparse matrix")
        if not (is_features(source) and (target is x or _are_matrices(source, target))):
            return NOT_FLOATS
        if weight is not None and (weight.dim() != 1 or weight.dtype != source.dtype):
            return Unsupported("edge_weight is not a vector with the dtype of x")
        if is_jit_tracing():
            return JIT_TRACED
        sizes = source.size(-2), target.size(-2)
        fits = size is None or (size[0] == sizes[0] and size[1] == sizes[1])
        if not (fits and all(name in self.signature.names for name in given)):
            return OTHER_ARGUMENTS
        return sizes

    def plan(self, layer: Any, bound: Bound) -> Plan | Unsupported:
        if isinstance(bound.source, Unsupported):
            return bound.source
        plan = self.plans.get(layer, bound.spec)
        if isinstance(plan, Unsupported):
            return plan
        if isinstance(bound.x, tuple) and not (plan.takes_bipartite and not is_reversed(layer)):
            return Unsupported("it got bipartite input")
        if plan.only_if_small and can_be_lazy():
            edges = as_edge_index(bound.inputs["edge_index"])
            if edges is not None and _is_worth_lowering(edges, bound.inputs):
                return Unsupported("its fast form suits only small graphs")
        if plan.on_cached_graph and not is_edge_index((cached_graph(layer) or [None])[0]):
            return Unsupported("its first call fills its cache")
        return plan

    def graph(self, layer: Any, bound: Bound, plan: Plan) -> Adjacency:
        sizes, reverse = bound.source, is_reversed(layer)
        if plan.on_cached_graph and (kept := cached_graph(layer)) is not None:
            edges = kept[0]
            return self.kept_graphs.get(
                (sizes, reverse),
                edges.device,
                lambda: Adjacency(edges.flip(0) if reverse else edges, sizes),
                [edges],
            )
        edges, types = bound.inputs["edge_index"], bound.inputs.get("edge_type")
        return self.context.graphs().adjacency(edges, types, sizes, reverse, id(self))

    def run_own_forward(self, layer: Any, bound: Bound, why: Unsupported) -> tuple[Any, Route]:
        call = with_tensors(layer, self.signature, bound.call, self.context)
        if self.goes_by_identity or not can_be_lowered(layer):
            return run_on_real_edges(Call.run, call, layer), why
        if not can_be_lazy():
            return run_on_real_edges(Call.run, call, layer), also(why, TRACED)
        name = self.signature.edges_in(call)
        edges: Any = call.arguments.get(name)
        edges = edges.materialize() if isinstance(edges, LazyTensor) else edges
        if type(edges) is not Tensor or not is_edge_index(edges) or is_jit_tracing():
            return call.run(layer), why
        if not _is_worth_lowering(edges, call.arguments):
            return call.run(layer), also(why, "the graph has too few edges to gain")
        scope = Scope(RULES, edges.device, f"The accelerated {type(layer).__name__}")
        built = bound.call.arguments[name]
        source = built if isinstance(built, Adjacency) else edges
        finder = _GraphFinder(self.context.graphs(), source, watch(edges), id(self))
        changes: dict[str, Tensor] = {name: scope.listed(edges, finder)}
        for own, value in call.arguments.items():
            if type(value) is Tensor and "edge" in own and own != name:
                changes[own] = scope.watched(value)
        try:
            return run_lazily(scope, Call.run, call.changed(changes), layer), route_of(scope, why)
        finally:
            finder.graphs = None


def can_be_lowered(layer: Any) -> bool:
    """Our own layers are fused as they are, and one that caches would keep lazy tensors."""
    return not (isinstance(layer, GraphLayer) or getattr(layer, "cached", False) is True)


def _is_small(x: Any, edges: Any, given: dict[str, Any]) -> bool:
    """See `Adapter.has_small_form`."""
    if not (is_unobserved(x) and x.is_cpu and x.dim() == 2) or torch.is_autocast_enabled("cpu"):
        return False
    if type(edges) is not Tensor or not (is_edge_index(edges) and edges.is_cpu):
        return False
    count, width = edges.shape[1], x.shape[1]
    for name, value in given.items():
        if value is None or name in ("x", "edge_index"):
            continue
        if not (name == "edge_attr" and is_plain(value) and value.is_cpu and value.dim() == 2):
            return False
        if value.shape[0] != count or value.dtype != x.dtype:
            return False
        width = max(width, value.shape[1])
    return count * width < LEAST_VALUES["cpu"]


def _is_worth_lowering(edges: Tensor, given: dict[str, Any]) -> bool:
    count, least = edges.size(1), LEAST_VALUES["cpu" if edges.is_cpu else "other"]
    values = [
        own for value in given.values() for own in (value if type(value) is tuple else [value])
    ]
    shapes = [
        own.shape
        for own in values
        if isinstance(own, Tensor) and own.dim() > 1 and own.is_floating_point()
    ]
    width = max((shape[-1] for shape in shapes), default=1)
    nodes = min((shape[0] for shape in shapes), default=0)
    return count > 0 and count * width >= least and (count >= nodes or least == 0)


class _GraphFinder:
    """Shares the pass's `Adjacency` while the call runs, and the layer leaves its edges alone."""

    def __init__(
        self,
        graphs: PassGraphs,
        edges: Tensor | Adjacency,
        is_changed: Callable[[], bool] | None,
        user: int,
    ) -> None:
        self.graphs: PassGraphs | None = graphs
        self.edges, self.user, self.is_changed = edges, user, is_changed

    def __call__(self, sizes: tuple[int, int]) -> Adjacency | None:
        if self.graphs is None or self.is_changed is None or self.is_changed():
            return None
        found = self.graphs.adjacency(self.edges, None, sizes, False, self.user)
        return found if (found.num_sources, found.num_targets) == sizes else None


def _are_matrices(source: Tensor, target: Any) -> bool:
    return is_features(target) and source.dim() == target.dim() == 2


def with_tensors(layer: Any, signature: LayerSignature, call: Call, context: ModelContext) -> Call:
    """Puts tensors in place of a built graph, for a layer that runs its own code."""
    graphs, name = context.graphs(), signature.edges_in(call)
    graphs.finish_checks()  # That code would trust an index that has not been read yet.
    edges: Any = call.arguments.get(name)
    graph = graphs.given.graph_of(edges)
    if graph is None or (graph is edges and isinstance(layer, GraphLayer)):
        return call
    changes: dict[str, Any] = {name: graph.edge_index} if graph is edges else {}
    takes_types = "edge_type" in signature.names and call.arguments.get("edge_type") is None
    if takes_types and graph._types is not None:
        changes["edge_type"] = graph.edge_type
    return call.changed(changes)


class UnpackGraph:
    """Lets a layer that `accelerate` leaves alone take an `Adjacency`, as its pre-hook."""

    def __init__(self, layer: torch.nn.Module, context: ModelContext) -> None:
        self.signature, self.context = LayerSignature(layer), context

    def __call__(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = self.signature.bind(args, kwargs)
        return with_tensors(layer, self.signature, call, self.context).unbind()
