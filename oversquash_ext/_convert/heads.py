"""Finds the graph layers of a pass that feed no other one, as a VGAE's two heads do."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from oversquash_ext._compat import tensors
from oversquash_ext._convert.batches import is_data


class LayerCall:
    """One call of a graph layer, as autograd saw it. It begins when it is made."""

    def __init__(self, name: str, inputs: Any, training: bool = False) -> None:
        self.name, self.inputs, self.training = name, tensors_in(inputs), training
        self.first = self.end = 0
        self.before: list[Any] = []
        self.is_compiled = torch.compiler.is_compiling()
        if not self.is_compiled:
            self.before = [own.grad_fn for own in self.inputs]
            self.first = tensors.next_node_number()

    def finish(self) -> None:
        self.end = tensors.next_node_number()

    def made_any(self, numbers: set[int]) -> bool:
        return not numbers.isdisjoint(range(self.first, self.end))

    def has_only_inputs_of(self, earlier: "LayerCall") -> bool:
        return all(any(own is other for other in earlier.inputs) for own in self.inputs)


def last_calls(
    calls: Sequence[LayerCall], output: Any, first_node: int, inputs_stay: bool
) -> list[str]:
    """Names the last of `calls`, and those that feed none of them, but do feed `output`.

    `output` is None if it is not known yet. Without autograd, a call is known not to feed the last
    only if it has that one's inputs, and `inputs_stay` says that nothing changes those in place.
    """
    feeding: set[int] = set()
    used = None
    has_history = not (torch.compiler.is_compiling() or any(own.is_compiled for own in calls))
    if has_history:
        feeding = tensors.node_numbers((node for own in calls for node in own.before), first_node)
        if output is not None:
            used = tensors.node_numbers((own.grad_fn for own in tensors_in(output)), first_node)

    def is_last(call: LayerCall) -> bool:
        if not has_history or call.end <= call.first:
            return inputs_stay and calls[-1].has_only_inputs_of(call)
        return not call.made_any(feeding) and (used is None or call.made_any(used))

    names = [own.name for own in calls[:-1] if is_last(own)]
    return list(dict.fromkeys([*names, calls[-1].name]))


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """Lists the tensors in containers, in a Data and in the attributes of other objects."""
    found = []
    for leaf in tensors.tree_leaves(values):
        is_store = is_data(leaf) or hasattr(leaf, "edge_stores")
        held = leaf.to_dict() if is_store and hasattr(leaf, "to_dict") else leaf
        held = getattr(held, "__dict__", held) if not isinstance(held, Tensor) else held
        found += [value for value in tensors.tree_leaves(held) if isinstance(value, Tensor)]
    return found
