"""Runs a copy of a user's model, and listens to its layers."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from oversquash_ext._convert.arguments import model_signature
from oversquash_ext._convert.batches import find, without_added
from oversquash_ext._convert.context import context_of
from oversquash_ext._convert.copying import trial_copy
from oversquash_ext._convert.find_layers import check_model, find_graph_layers, is_within
from oversquash_ext._convert.gps import is_gps_conv
from oversquash_ext._topology.graph import Graph
from oversquash_ext.graph import Adjacency, Complete
from oversquash_ext.nn import FullyAdjacent, GPSLayer


class Probe:
    """Runs a copy in evaluation mode, so the user's weights, buffers and caches stay as is."""

    def __init__(
        self,
        model: torch.nn.Module,
        inputs: tuple[Any, ...],
        keywords: dict[str, Any],
        symmetrize: bool,
    ) -> None:
        check_model(model)
        self.takes_data = bool(inputs) and hasattr(inputs[0], "edge_index")
        if not self.takes_data and len(inputs) < 2:
            raise TypeError("give the model's inputs: x and edge_index by position, or a PyG Data")
        x, edges = (inputs[0].x, inputs[0].edge_index) if self.takes_data else inputs[:2]
        if not isinstance(x, Tensor) or x.dim() == 0:
            raise TypeError(f"x must be a tensor with a row for each node, not {x!r:.40}")
        signature = model_signature(model)
        call = signature.bind(inputs, keywords)
        batch = next((found.value for found in find(call.arguments, "batch")), None)
        edge_index = edges.edge_index if isinstance(edges, Adjacency) else edges
        batch = batch.batch if isinstance(batch, Complete) else batch
        self.graph = Graph(edge_index, len(x), batch, symmetrize)
        if self.graph.is_directed and _flows_backwards(model):
            self.graph = Graph(edge_index.flip(0), len(x), batch)
        self.model = trial_copy(model).eval()
        self.x, self._inputs, self._keywords = x, inputs, keywords
        if (context := context_of(model)) is None or context.rules is None:
            self._keywords = without_added(signature, call, "batch").unbind()[1]

    def layers(self, names: str | Sequence[str] | None = None) -> dict[str, torch.nn.Module]:
        """The named modules, or else the graph layers, of which a GPS block counts as one."""
        modules = dict(self.model.named_modules())
        if names is not None:
            names = [names] if isinstance(names, str) else names
            if missing := [name for name in names if name not in modules]:
                known = ", ".join(self.layers())
                raise ValueError(f"The model has no module {missing[0]!r}. Its layers: {known}")
            return {name: modules[name] for name in names}
        inner, found = find_graph_layers(self.model), dict[str, torch.nn.Module]()
        for name, module in modules.items():
            is_block = isinstance(module, (FullyAdjacent, GPSLayer)) or is_gps_conv(module)
            if (is_block or name in inner) and not any(is_within(name, one) for one in found):
                found[name] = module
        return found

    def is_node_state(self, value: Any) -> bool:
        is_floating = isinstance(value, Tensor) and value.is_floating_point()
        return is_floating and value.dim() > 0 and len(value) == self.graph.num_nodes

    def run(
        self, x: Tensor, layers: dict[str, torch.nn.Module], listen: Callable[[str, Tensor], None]
    ) -> Any:
        """Calls `listen` on each output of the layers that has a row for each node."""

        def hook(name: str, layer: Any, args: Any, output: Any) -> None:
            state = output[0] if isinstance(output, tuple) else output
            if self.is_node_state(state):
                listen(name, state)

        for name, layer in layers.items():
            layer.register_forward_hook(partial(hook, name))
        first: Any = x
        if self.takes_data:
            first = copy.copy(self._inputs[0])
            first.x = x
        with torch.random.fork_rng(devices=[x.get_device()] * x.is_cuda):
            return self.model(first, *self._inputs[1:], **self._keywords)


def _flows_backwards(model: torch.nn.Module) -> bool:
    """Whether PyG's layers in it send their messages from the second row to the first."""
    flows = [getattr(module, "flow", None) for module in model.modules()]
    if "target_to_source" in flows and "source_to_target" in flows:
        raise ValueError(
            "The graph is directed, and the model's layers differ in their flow. Pass "
            "symmetrize=True to read every edge as going both ways."
        )
    return "target_to_source" in flows
