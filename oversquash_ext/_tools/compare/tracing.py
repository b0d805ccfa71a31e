"""What a dry run shows of a model: the graph layers that run, and the attributes that it reads."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from oversquash_ext._compat.tensors import tree_leaves
from oversquash_ext._convert.copying import trial_copy
from oversquash_ext._convert.find_layers import find_graph_layers, without_scorers


class Run(NamedTuple):
    name: str
    nodes: Tensor | None  # What the layer returned.


def nodes_in(output: Any) -> Tensor | None:
    """The node features in a layer's output: a tensor, the first of several, or a Data's."""
    first = output[0] if type(output) in (tuple, list) else getattr(output, "x", output)
    is_features = isinstance(first, Tensor) and first.dim() == 2 and first.is_floating_point()
    return first if is_features else None


def layer_runs(model: Module, batch: Any) -> list[Run]:
    """Each call of a graph layer, in order. A copy runs, so that the model stays as it is."""
    trial, runs = trial_copy(model).eval(), []

    def note(name: str, layer: Module, arguments: Any, output: Any) -> None:
        runs.append(Run(name, nodes_in(output)))

    for name, layer in without_scorers(trial, find_graph_layers(trial)).items():
        if name:
            layer.register_forward_hook(partial(note, name))
    with torch.no_grad():
        trial(batch)
    return runs


class Reading(TorchFunctionMode):
    """Notes the names of those of a batch's tensors that any op is handed."""

    def __init__(self, batch: Any) -> None:
        self._held = batch.to_dict()
        self._name_of = {id(value): name for name, value in self._held.items()}
        self.names: set[str] = set()

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        tensors = (own for own in tree_leaves([args, kwargs]) if isinstance(own, Tensor))
        self.names.update(filter(None, map(self._name_of.get, map(id, tensors))))
        return func(*args, **(kwargs or {}))
