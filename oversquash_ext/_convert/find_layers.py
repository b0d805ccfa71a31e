"""Finds a model's graph layers, and the one that runs last."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch

from oversquash_ext._convert.adapters import dense
from oversquash_ext._convert.context import ModelArgument
from oversquash_ext._layers.layer import GraphLayer, qualified_name

Model = TypeVar("Model", bound=torch.nn.Module)
Layers = dict[str, torch.nn.Module]

_CONV = "torch_geometric.nn.conv."
_GRAPH_LAYERS = (
    f"{_CONV}message_passing.MessagePassing",
    f"{_CONV}wl_conv.WLConv",
    *dense.ADAPTERS,
)


def check_model(model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")


def _is_one_of(module: torch.nn.Module, *names: str) -> bool:
    return any(qualified_name(kind) in names for kind in type(module).__mro__)


def find_graph_layers(model: torch.nn.Module) -> Layers:
    """By name, in the order of registration. Layers within a graph layer are part of it."""
    layers: Layers = {}
    for name, module in model.named_modules():
        is_layer = isinstance(module, GraphLayer) or _is_one_of(module, *_GRAPH_LAYERS)
        if is_layer and not any(is_within(name, outer) for outer in layers):
            layers[name] = module
    return layers


def graph_layers(model: torch.nn.Module) -> Layers:
    """Raises if there are none."""
    check_model(model)
    layers = find_graph_layers(model)
    if not layers:
        raise ValueError(
            f"{type(model).__name__} holds no PyG or oversquash_ext.nn graph layer. Add "
            "oversquash_ext.nn.FullyAdjacent to it instead, as in examples/padded_model.py."
        )
    return layers


def is_within(name: str, outer: str) -> bool:
    return outer in ("", name) or name.startswith(f"{outer}.")


def named_layers(layers: Layers, wanted: str | Sequence[str]) -> list[str]:
    """The name of a block, such as a GPSConv, stands for the graph layers within it."""
    names = []
    for outer in [wanted] if isinstance(wanted, str) else wanted:
        found = [name for name in layers if outer and is_within(name, outer)]
        if not found:
            raise ValueError(f"The model has no graph layer {outer!r}. It has {', '.join(layers)}.")
        names += found
    if not names:
        raise ValueError("layer is empty: name at least one layer, or leave it out")
    return list(dict.fromkeys(names))


def last_layers(model: torch.nn.Module, layers: Layers, example: Any) -> list[str]:
    """The last graph layer, or both halves of a last DirGNNConv."""
    last = next(reversed(layers)) if example is None else _last_to_run(model, example)
    for name, module in model.named_modules():
        if not is_within(last, name):
            continue
        if _is_one_of(module, f"{_CONV}dir_gnn_conv.DirGNNConv"):
            return [inner for inner in layers if is_within(inner, name)]
        # to_hetero names a layer's copies source__relation__target.
        is_converted = isinstance(module, torch.fx.GraphModule) and last.count("__") >= 2
        if is_converted or _is_one_of(module, f"{_CONV}hetero_conv.HeteroConv"):
            raise ValueError(
                f"The model is heterogeneous: '{last}' serves one of several edge types. Name a "
                "layer whose sources and targets have one node type with layer=..., and pass that "
                "type's batch."
            )
    return [last]


def _last_to_run(model: torch.nn.Module, example: Any) -> str:
    """The run is on a copy, so buffers, caches and lazy parameters stay as they are."""
    if isinstance(example, tuple):
        args, kwargs = example, {}
    elif isinstance(example, Mapping):
        args, kwargs = (), dict(example)
        for added in ("batch", "mask"):
            kwargs = ModelArgument(model, added).for_forward(kwargs)
    else:
        args, kwargs = (example,), {}

    trial = copy.deepcopy(model)
    order: list[str] = []
    for name, layer in find_graph_layers(trial).items():
        layer.register_forward_pre_hook(lambda _module, _args, name=name: order.append(name))
    cards = {tensor.get_device() for tensor in model.parameters() if tensor.is_cuda}
    with torch.no_grad(), torch.random.fork_rng(devices=cards):
        trial(*args, **kwargs)
    if not order:
        raise ValueError("no graph layer ran on the example. Name the layer with layer=...")
    return order[-1]
