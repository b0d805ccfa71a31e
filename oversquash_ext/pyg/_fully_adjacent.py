from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar

import torch

from oversquash_ext.nn._adapters import Formula, formula_for
from oversquash_ext.pyg._boundary import BatchArgument, Boundary
from oversquash_ext.pyg._changed_layer import change, is_changed
from oversquash_ext.pyg._find_layers import graph_layers, last_to_run

Model = TypeVar("Model", bound=torch.nn.Module)


def fully_adjacent(
    model: Model,
    layer: str | Sequence[str] | None = None,
    *,
    example: Any = None,
    single_graph: bool = False,
    self_pairs: bool = True,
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
    """
    layers = _candidates(model)
    argument = BatchArgument(model)
    if layer is not None:
        names = [layer] if isinstance(layer, str) else list(dict.fromkeys(layer))
        if not names:
            raise ValueError("layer is empty: name at least one layer, or leave it out")
    elif example is not None:
        names = [last_to_run(model, example, argument.for_forward)]
    else:
        names = [next(reversed(layers))]
    # All refusals come before the first change.
    formulas = {name: _formula(name, layers) for name in names}

    boundary = Boundary(
        argument, names, guessed=layer is None, single_graph=single_graph, self_pairs=self_pairs
    )
    for name, module in layers.items():
        if name in formulas:
            change(module, name, formulas[name], boundary)
        elif boundary.guessed:
            module.register_forward_pre_hook(partial(boundary.check_not_after_the_last, name))
    model.register_forward_pre_hook(boundary.enter, with_kwargs=True)
    model.register_forward_hook(boundary.check_that_layers_ran)
    model.register_forward_hook(boundary.leave, always_call=True)
    return model


def _candidates(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    layers = graph_layers(model)
    if not layers:
        raise ValueError(
            f"{type(model).__name__} holds no PyG or oversquash_ext.nn graph layer. Add "
            "oversquash_ext.nn.FullyAdjacent to it instead, as in examples/padded_model.py."
        )
    if "" in layers:
        raise ValueError(
            f"{type(model).__name__} is itself a graph layer: use oversquash_ext.nn.FullyAdjacent."
        )
    for name, module in layers.items():
        if is_changed(module):
            raise ValueError(
                f"'{name}' is already fully adjacent. To change several layers, name them all in "
                "one call: fully_adjacent(model, layer=[...])."
            )
    return layers


def _formula(name: str, layers: dict[str, torch.nn.Module]) -> Formula:
    if name not in layers:
        raise ValueError(f"The model has no graph layer {name!r}. It has {', '.join(layers)}.")
    try:
        return formula_for(layers[name])
    except (TypeError, ValueError) as error:
        raise type(error)(f"Cannot make '{name}' fully adjacent: {error}") from None
