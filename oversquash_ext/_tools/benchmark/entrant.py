"""One side of the race: a model of our own, with input of its own."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from oversquash_ext._common.measure import peak_bytes
from oversquash_ext._compat.profiler import is_profiling
from oversquash_ext._compat.tensors import tree_leaves
from oversquash_ext._convert.api import restore
from oversquash_ext._convert.arguments import Signature, as_edge_index, model_signature
from oversquash_ext._convert.batches import without_added
from oversquash_ext._convert.context import ModelContext, context_of
from oversquash_ext._convert.copying import trial_copy
from oversquash_ext._convert.dry_run import tensors_in
from oversquash_ext._convert.two_sets import is_between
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


def _without_added(signature: Signature, module: nn.Module, *inputs: Any) -> Inputs:
    call = signature.bind(*inputs)
    return without_added(signature, call, "batch", "batch_dict", "mask").unbind()


def _restore_with_callers(model: nn.Module) -> None:
    """The model's own code may hand a changed part the keywords that only the change accepts."""
    parts = [own for own in list(model.modules())[1:] if context_of(own) is not None]
    restore(model)
    for part in parts:
        hook = partial(_without_added, model_signature(part))
        part.register_forward_pre_hook(hook, with_kwargs=True)


def restored(model: nn.Module, inputs: Inputs) -> Inputs:
    """Restores the model, and returns the input with tensors for the graphs that it cannot take."""
    tensors: dict[int, Any] = {}
    unpacks_graphs = any(context.unpacks_graphs for context in contexts_in(model))
    for graph in _built_graphs(inputs) if unpacks_graphs else ():
        if isinstance(graph, Adjacency):
            tensors[id(graph)] = as_edge_index(graph)
        elif isinstance(graph, Complete) and _is_just_a_batch(graph):
            tensors[id(graph)] = graph.batch
    _restore_with_callers(model)
    return trial_copy(inputs, _as_leaves(inputs) | tensors)


def _is_just_a_batch(pairs: Complete) -> bool:
    return pairs.self_pairs and not is_between(pairs)


def _as_leaves(inputs: Inputs) -> dict[int, Any]:
    """Another model's output still takes a gradient."""
    computed = [own for own in tensors_in(inputs) if not own.is_leaf]
    return {id(own): own.detach().clone().requires_grad_() for own in computed}


class Entrant:
    """Each `step` needs a `prepare` before it, since a model may change its input in place."""

    def __init__(self, model: nn.Module, inputs: Inputs, backward: bool) -> None:
        if not fully_adjacent_parts(model):
            inputs = _without_added(model_signature(model), model, *inputs)
        self.model, self.backward = model, backward
        self._original = self._inputs = trial_copy(inputs, _as_leaves(inputs))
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
        if device.type != "cuda" and (device.type != "cpu" or is_profiling()):
            return None
        self.prepare()
        _held = tensors_in(self._inputs)  # A step that drops one must not count that as a saving.
        return peak_bytes(self.step, device)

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
