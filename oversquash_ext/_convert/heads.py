"""Finds the graph layers of a pass that feed no other one, as a VGAE's two heads do.

The layers that serve the edge types of one heterogeneous layer count as one *unit*. Any other is a
unit of its own. `units` gives each layer's, by name.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from oversquash_ext._compat import tensors
from oversquash_ext._compat.tracing import is_traced
from oversquash_ext._convert.dry_run import DryRun, tensors_in


def last_units(run: DryRun, units: Mapping[str, str]) -> list[str]:
    """Names the unit that ran last, after those that feed the output and no other unit."""
    of_call = [units[call.name] for call in run.calls]
    pairs = zip(run.calls, of_call, strict=True)
    feeding = {of_call[own] for call, unit in pairs for own in call.fed_by if of_call[own] != unit}
    found = [of_call[own] for own in sorted(run.used) if of_call[own] not in feeding]
    return [*dict.fromkeys(unit for unit in found if unit != of_call[-1]), of_call[-1]]


class LayerCall:
    """One call of a graph layer in a real pass, as autograd saw it. It begins when it is made."""

    def __init__(self, unit: str, inputs: Any, training: bool) -> None:
        self.unit, self.inputs, self.training = unit, tensors_in(inputs), training
        self.first = self.end = 0
        self.before: list[Any] = []
        self.is_traced = is_traced()
        if not self.is_traced:
            self.before = [own.grad_fn for own in self.inputs]
            self.first = tensors.next_node_number()

    def finish(self) -> None:
        self.end = tensors.next_node_number()

    def has_only_inputs_of(self, earlier: "LayerCall") -> bool:
        return all(any(own is other for other in earlier.inputs) for own in self.inputs)


def suspected_heads(calls: Sequence[LayerCall], first_node: int, by_inputs: bool) -> list[str]:
    """Names the units that seem to feed no other, which costs no dry run. The last is not named.

    Where autograd cannot tell, and with `by_inputs`, those are the ones that got its very inputs.
    """
    has_history = not (is_traced() or any(own.is_traced for own in calls))
    numbers = set()
    if has_history:
        numbers = tensors.node_numbers((node for own in calls for node in own.before), first_node)
    feeding = [calls[-1].unit]
    found: list[str] = []
    for call in calls:
        if has_history and call.first < call.end:
            is_feeding = not numbers.isdisjoint(range(call.first, call.end))
            (feeding if is_feeding else found).append(call.unit)
        elif by_inputs and calls[-1].has_only_inputs_of(call):
            found.append(call.unit)
    return list(dict.fromkeys([unit for unit in found if unit not in feeding]))
