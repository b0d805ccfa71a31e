from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from oversquash_ext._convert import patch
from oversquash_ext._convert.adjacent_layer import AdjacentLayer
from oversquash_ext._convert.context import Boundary
from oversquash_ext._convert.find_layers import Model, graph_layers, last_layers, named_layers
from oversquash_ext._convert.pair_values import PairValues
from oversquash_ext._convert.plans import adapter_of
from oversquash_ext._convert.runner import Runner
from oversquash_ext.graph._pairs import DEFAULT_MAX_PAIRS


def fully_adjacent(
    model: Model,
    layer: str | Sequence[str] | None = None,
    *,
    example: Any = None,
    single_graph: bool = False,
    self_pairs: bool = True,
    keep_edges: bool = False,
    edge_weight: float | None = None,
    edge_attr: float | Sequence[float] | Tensor | None = None,
    edge_type: int | None = None,
    max_pairs: int = DEFAULT_MAX_PAIRS,
) -> Model:
    """Makes a model's last graph layer fully adjacent, in place, and returns the model.

    No weights are added or renamed. The model then needs the graph of each node on every call: from
    its own `batch` argument, from a PyG `Batch`, or from `batch=`, which it now always accepts.

    Args:
        model: a model that holds PyG layers or those of `oversquash_ext.nn`.
        layer: the name of the layer to change, such as "convs.2", or several names. By default, the
            graph layer that was registered last.
        example: input for a dry run that finds the layer which runs last: one argument, a tuple of
            them, or a dict of keyword arguments.
        single_graph: take input without a batch to be one graph.
        self_pairs: whether each node is its own neighbour.
        keep_edges: add the pairs to the real edges, as one more relation, and do not replace them.
        edge_weight: the weight of every pair; by default 1.
        edge_attr: the features of every pair, as a vector or one number; by default zeros.
        edge_type: the relation of every pair; by default 0, and with `keep_edges` the last one.
        max_pairs: the most pairs to list as explicit edges, for a layer without a fast form.
    """
    layers = _candidates(model)
    values = PairValues.checked(edge_weight, edge_attr, edge_type, max_pairs)
    names = last_layers(model, layers, example) if layer is None else named_layers(layers, layer)

    # All refusals come before the first change.
    runners, plans = {}, {}
    for name in names:
        try:
            runners[name] = _runner(name, layers[name], values)
            plans[name] = runners[name].forecast(
                layers[name], self_pairs=self_pairs, keep_edges=keep_edges
            )
        except (TypeError, ValueError) as error:
            raise type(error)(f"Cannot make '{name}' fully adjacent: {error}") from None
    for chosen in values.chosen():
        if not any(chosen in runner.signature.names for runner in runners.values()):
            raise ValueError(f"{chosen} was set, but '{names[0]}' takes none")
    for name, runner in runners.items():
        runner.warn_if_explicit(plans[name][0])

    is_dense = [adapter_of(layers[name]).is_dense for name in names]
    boundary = Boundary(
        model,
        names,
        guessed=layer is None,
        needs_batch=not (single_graph or all(is_dense)),
        takes_mask=any(is_dense),
    )
    for name, module in layers.items():
        if name in runners:
            how = {"self_pairs": self_pairs, "keep_edges": keep_edges}
            patch.apply(module, AdjacentLayer(name, runners[name], boundary, **how))
        elif boundary.guessed:
            boundary.watch(name, module)
    boundary.attach(model)
    return model


def _candidates(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    layers = graph_layers(model)
    if "" in layers:
        raise ValueError(
            f"{type(model).__name__} is itself a graph layer: use oversquash_ext.nn.FullyAdjacent."
        )
    for name, module in layers.items():
        if isinstance(patch.change_of(module), AdjacentLayer):
            raise ValueError(
                f"'{name}' is already fully adjacent. To change several layers, name them all in "
                "one call: fully_adjacent(model, layer=[...])."
            )
    return layers


def _runner(name: str, layer: torch.nn.Module, values: PairValues) -> Runner:
    if patch.has_own_forward(layer):
        raise TypeError("its forward was replaced on the instance.")
    return Runner(layer, values, f"The fully-adjacent {type(layer).__name__} '{name}'")
