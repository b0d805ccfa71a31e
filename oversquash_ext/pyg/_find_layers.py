"""Finds a model's graph layers, and the one that runs last."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch

from oversquash_ext.nn._adapters import qualified_name
from oversquash_ext.nn._layer import GraphLayer

_MESSAGE_PASSING = "torch_geometric.nn.conv.message_passing.MessagePassing"


def graph_layers(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """By name, in the order of registration. Layers within a graph layer are part of it."""
    layers: dict[str, torch.nn.Module] = {}
    for name, module in model.named_modules():
        is_layer = isinstance(module, GraphLayer) or any(
            qualified_name(kind) == _MESSAGE_PASSING for kind in type(module).__mro__
        )
        if is_layer and not any(name.startswith(f"{outer}.") for outer in layers):
            layers[name] = module
    return layers


def last_to_run(
    model: torch.nn.Module, example: Any, prepare: Callable[[dict[str, Any]], dict[str, Any]]
) -> str:
    """Names the last graph layer of a dry run. `prepare` adjusts the keyword arguments.

    The run is on a copy, so buffers, caches and lazy parameters stay as they are.
    """
    if isinstance(example, tuple):
        args, kwargs = example, {}
    elif isinstance(example, Mapping):
        args, kwargs = (), prepare(dict(example))
    else:
        args, kwargs = (example,), {}

    trial = copy.deepcopy(model)
    order: list[str] = []
    for name, layer in graph_layers(trial).items():
        layer.register_forward_pre_hook(lambda _module, _args, name=name: order.append(name))
    cards = {tensor.get_device() for tensor in model.parameters() if tensor.is_cuda}
    with torch.no_grad(), torch.random.fork_rng(devices=cards):
        trial(*args, **kwargs)
    if not order:
        raise ValueError("no graph layer ran on the example. Name the layer with layer=...")
    return order[-1]
