import weakref
from typing import Any

import torch
from torch import Tensor

from oversquash_ext._convert import patch
from oversquash_ext._convert.accelerated_gps import AcceleratedGPS, is_gps_conv, obstacle
from oversquash_ext._convert.arguments import Call, Signature, is_edge_index
from oversquash_ext._convert.context import positional_parameters
from oversquash_ext._convert.find_layers import Model, check_model, find_graph_layers, graph_layers
from oversquash_ext._convert.plans import Case, Plan, adapter_of, run_plan
from oversquash_ext._convert.runner import in_both_modes
from oversquash_ext._convert.shared_graphs import SharedGraphs, UnpackGraph
from oversquash_ext._layers.layer import GraphLayer, is_reversed
from oversquash_ext._library import is_eager
from oversquash_ext.graph import Adjacency
from oversquash_ext.ops._rows import FLOAT_TYPES


def accelerate(model: Model) -> Model:
    """Runs a model's sparse layers on the fused kernels, in place, and returns the model.

    Its results stay the same, up to rounding and the random stream of attention dropout. Layers
    without a fused form are left alone, and `explain` lists them. The model then takes a built
    `Adjacency` wherever it took an `edge_index`.
    """
    check_model(model)
    blocks = list(filter(is_gps_conv, model.modules()))
    layers = find_graph_layers(model) if blocks else graph_layers(model)
    scope = SharedGraphs.of(model)
    for layer in layers.values():
        if patch.change_of(layer) is not None:
            continue
        if any(isinstance(plan, Plan) for plan in forecast(layer)):
            patch.apply(layer, AcceleratedLayer(layer, scope))
        elif not scope.is_accelerated and Signature(layer).edges is not None:
            hook = UnpackGraph(layer, scope)
            scope.handles.append(layer.register_forward_pre_hook(hook, with_kwargs=True))
    for block in blocks:
        if patch.change_of(block) is None and obstacle(block) is None:
            patch.apply(block, AcceleratedGPS(block, scope))
    scope.is_accelerated = True
    if not all(isinstance(layer, GraphLayer) for layer in layers.values()):
        scope.unpacks = positional_parameters(model)
    return model


def forecast(layer: torch.nn.Module) -> list[Plan | str]:
    """The plans for training and for evaluation, as far as they are known before a call."""
    if patch.has_own_forward(layer):
        return ["its forward was replaced"] * 2
    adapter = adapter_of(layer)
    has_attr = not adapter.edge_attr_is_optional and adapter.edge_width(layer, 1) is not None
    case = Case({}, edges=True, edge_attr=torch.zeros(0, 1) if has_attr else None)
    return in_both_modes(layer, lambda: adapter.plan(layer, case))


class AcceleratedLayer:
    """Any call that the fused form does not cover goes to the layer's own `forward`."""

    title = "Accelerated"

    def __init__(self, layer: torch.nn.Module, scope: SharedGraphs) -> None:
        self.signature = Signature(layer)
        self.scope = scope
        self._cached: tuple[weakref.ref[Tensor], object, Adjacency] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_cached": None}

    def run(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = self.signature.bind(args, kwargs)
        given = call.arguments
        sizes = self._sizes(call)
        if sizes is None:
            return self._run_own(layer, call)
        x = given["x"]
        case = Case(
            given, edges=True, weight=given.get("edge_weight"), edge_attr=given.get("edge_attr")
        )
        plan = adapter_of(layer).plan(layer, case)
        reverse = is_reversed(layer)
        if isinstance(plan, str) or not (
            isinstance(x, Tensor) or (plan.takes_bipartite and not reverse)
        ):
            return self._run_own(layer, call)
        if plan.edge_index is None:
            graph = self.scope.adjacency(
                given["edge_index"], given.get("edge_type"), sizes, reverse
            )
        else:
            graph = self._graph_of_cache(plan.edge_index, sizes, reverse)
        return run_plan(layer, case, plan, x, graph)

    def _graph_of_cache(self, edges: Tensor, sizes: tuple[int, int], reverse: bool) -> Adjacency:
        """The edges that the layer itself keeps are sorted once, and not in each pass."""
        if not is_eager((edges,)) or edges.is_inference():
            return self.scope.adjacency(edges, None, sizes, reverse)
        how, cached = (edges._version, sizes, reverse), self._cached
        if cached is None or cached[0]() is not edges or cached[1] != how:
            with torch.inference_mode(False):
                graph = Adjacency(edges.flip(0) if reverse else edges, sizes)
            self._cached = cached = weakref.ref(edges), how, graph
        return cached[2]

    def _run_own(self, layer: Any, call: Call) -> Any:
        return call.run(layer, self.scope.as_tensors(layer, self.signature, call))

    def _sizes(self, call: Call) -> tuple[int, int] | None:
        """The numbers of sources and targets, or None for input that the kernels do not take."""
        given = call.arguments
        x: Any = given.get("x")
        weight, size = given.get("edge_weight"), given.get("size")
        edges = given.get("edge_index")
        if not (is_edge_index(edges) or isinstance(edges, Adjacency)):
            return None
        if not all(name in self.signature.names for name in given):
            return None
        ends: Any = x if isinstance(x, tuple) and len(x) == 2 else (x, x)
        source, target = ends
        if not (_is_matrix(source) and _is_matrix(target)):
            return None
        if weight is not None and (weight.dim() != 1 or weight.dtype != source.dtype):
            return None
        sizes = source.size(0), target.size(0)
        return sizes if size is None or (size[0] == sizes[0] and size[1] == sizes[1]) else None


def _is_matrix(x: Any) -> bool:
    is_dense = isinstance(x, Tensor) and x.layout == torch.strided
    return is_dense and x.dim() == 2 and x.dtype in FLOAT_TYPES
