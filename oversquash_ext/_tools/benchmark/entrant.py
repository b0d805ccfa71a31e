"""One side of the race: a model of our own, with input of its own."""

from typing import Any

import torch
from torch import Tensor, nn

from oversquash_ext._common.measure import peak_bytes
from oversquash_ext._compat.tensors import tree_leaves
from oversquash_ext._convert.arguments import as_edge_index, model_signature
from oversquash_ext._convert.batches import without_added
from oversquash_ext._convert.context import ModelContext, context_of
from oversquash_ext._convert.copying import trial_copy
from oversquash_ext._convert.dry_run import tensors_in
from oversquash_ext.graph import Adjacency, Complete, EdgesAndPairs

Inputs = tuple[tuple[Any, ...], dict[str, Any]]


def contexts_in(model: nn.Module) -> list[ModelContext]:
    return list(filter(None, map(context_of, model.modules())))


def fully_adjacent_parts(model: nn.Module) -> int:
    return sum(context.rules is not None for context in contexts_in(model))


def _built_graphs(inputs: Inputs) -> list[Any]:
    """Finds them in containers, and in a Data."""
    opened = [own.to_dict() if hasattr(own, "edge_stores") else own for own in tree_leaves(inputs)]
    kinds = Adjacency, Complete, EdgesAndPairs
    return [own for own in tree_leaves(opened) if isinstance(own, kinds)]


def with_listed_edges(inputs: Inputs) -> Inputs:
    """Puts its edge_index in the place of each `Adjacency`."""
    built = [own for own in _built_graphs(inputs) if isinstance(own, Adjacency)]
    return trial_copy(inputs, {id(own): as_edge_index(own) for own in built})


class Entrant:
    """Each `step` needs a `prepare` before it, since a model may change its input in place."""

    def __init__(self, model: nn.Module, inputs: Inputs, backward: bool) -> None:
        if not fully_adjacent_parts(model):
            signature, added = model_signature(model), ("batch", "batch_dict", "mask")
            inputs = without_added(signature, signature.bind(*inputs), *added).unbind()
        self.model, self.backward = model, backward
        self._original = self._inputs = trial_copy(inputs)
        # They never change, and keep what layers derive from them, as in a user's loop.
        self._graphs = {id(graph): graph for graph in _built_graphs(self._original)}
        self._upstream: dict[tuple[Any, ...], Tensor] = {}

    def prepare(self) -> None:
        self.model.zero_grad()
        self._inputs = trial_copy(self._original, self._graphs)

    def step(self) -> list[Tensor]:
        """Returns the tensors of the output."""
        args, kwargs = self._inputs
        with torch.set_grad_enabled(self.backward):
            outputs = tensors_in([self.model(*args, **kwargs)])
        if self.backward:
            learned = [own for own in outputs if own.requires_grad and own.layout == torch.strided]
            if not learned:
                raise ValueError(
                    "No dense tensor in the model's output requires a gradient. To time the "
                    "forward pass alone, pass backward=False."
                )
            # Not autograd.grad, which reentrant checkpointing refuses.
            torch.autograd.backward(learned, list(map(self._upstream_of, learned)))
        return outputs

    def _upstream_of(self, output: Tensor) -> Tensor:
        """A dense gradient, the same for each entrant. A sum's would be one broadcast value."""
        if (key := (output.shape, output.dtype, output.device)) not in self._upstream:
            values = torch.randn(
                output.shape, generator=torch.Generator().manual_seed(0), device="cpu"
            )
            self._upstream[key] = values.to(output.device, output.dtype)
        return self._upstream[key]

    def peak_bytes(self, device: torch.device) -> int | None:
        self.prepare()
        _held = tensors_in(self._inputs)  # A step that drops one must not count that as a saving.
        return peak_bytes(self.step, device) if device.type in ("cpu", "cuda") else None

    def results(self) -> list[Tensor]:
        """Runs a step, and returns each output and then all gradients as one vector.

        Some gradients are zero but for rounding, and have no scale of their own.
        """
        self.prepare()
        leaves = [*self.model.parameters(), *tensors_in(self._inputs)]
        leaves = [own for own in leaves if own.requires_grad and not nn.parameter.is_lazy(own)]
        found = [own.detach().to_dense().cpu() for own in self.step()]
        if self.backward and leaves:
            grads = (torch.zeros_like(own) if own.grad is None else own.grad for own in leaves)
            found.append(torch.cat([own.to_dense().flatten().cpu() for own in grads]))
        return found
