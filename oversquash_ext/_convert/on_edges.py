"""Runs a layer on its real edges, for `accelerate`."""

from typing import Any

import torch
from torch import Tensor

from oversquash_ext._compat.pyg import cached_graph
from oversquash_ext._compat.tracing import is_jit_tracing
from oversquash_ext._convert.adapters import adapter_of
from oversquash_ext._convert.arguments import Call, LayerSignature, is_edge_index, lists_edges
from oversquash_ext._convert.call import (
    JIT_TRACED,
    NOT_FLOATS,
    OTHER_ARGUMENTS,
    Bound,
    LayerRunner,
    is_features,
)
from oversquash_ext._convert.context import ModelContext
from oversquash_ext._convert.patch import has_own_forward
from oversquash_ext._convert.planner import static_plans
from oversquash_ext._convert.plans import CallSpec, Plan, Unsupported
from oversquash_ext._layers.layer import GraphLayer, is_reversed
from oversquash_ext.graph import Adjacency
from oversquash_ext.graph._cache import GraphCache


def plans_on_edges(layer: Any) -> list[Plan | Unsupported]:
    if has_own_forward(layer):
        return [Unsupported("its forward was replaced")] * 2
    adapter = adapter_of(layer)
    has_attr = not adapter.edge_attr_is_optional and adapter.edge_width(layer, 1) is not None
    return static_plans(layer, CallSpec(edges=True, has_edge_attr=has_attr))


class AcceleratedForward(LayerRunner):
    """Runs a layer on the fused kernels. Any call that they do not cover gets its own `forward`."""

    title = "Accelerated"

    def __init__(self, layer: torch.nn.Module, context: ModelContext) -> None:
        super().__init__(layer)
        self.context = context
        self.kept_graphs = GraphCache()  # for a layer with cached=True

    def static_plans(self, layer: Any) -> list[Plan | Unsupported]:
        return plans_on_edges(layer)

    def bind(self, layer: Any, call: Call, graph: None) -> Bound:
        given = call.arguments
        x = given.get("x")
        spec = CallSpec(
            edges=True,
            has_edge_weight=given.get("edge_weight") is not None,
            has_edge_attr=given.get("edge_attr") is not None,
            has_samples=isinstance(x, Tensor) and x.dim() > 2,
            return_attention_weights=given.get("return_attention_weights"),
        )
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
        if source.is_mps or not (fits and all(name in self.signature.names for name in given)):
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

    def run_own_forward(self, layer: Any, bound: Bound, why: Unsupported) -> Any:
        return with_tensors(layer, self.signature, bound.call, self.context).run(layer)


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
