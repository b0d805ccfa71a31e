"""Runs a layer's own code with some steps on the real edges, and the others on all pairs.

The code runs on the real edges. When it comes to a chosen step, it is run again on the pairs, with
the results of the earlier reductions put in, up to the end of that step. The first run then goes on
with what the second reduced. So degrees, weights and loops are each time those of the step's graph.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from oversquash_ext._compat.tensors import tree_map_only
from oversquash_ext._convert.arguments import Call
from oversquash_ext._convert.state.attributes import preserved
from oversquash_ext._convert.state.memory import Forward
from oversquash_ext._convert.steps.hops import may_reduce, op_name


class OtherReductions(Exception):
    """The code did not make the reductions that its trial made."""


class _Finished(BaseException):  # No `except Exception` of the user's may catch it.
    pass


class _Random(NamedTuple):
    """Both runs must draw one mask for each dropout on the nodes."""

    device: torch.device
    states: list[Tensor]

    @staticmethod
    def now(device: torch.device) -> "_Random":
        on_card = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
        return _Random(device, [torch.get_rng_state(), *on_card])

    def restore(self) -> None:
        torch.set_rng_state(self.states[0])
        if self.device.type == "cuda":
            torch.cuda.set_rng_state(self.states[1], self.device)


class _AtReductions(TorchFunctionMode):
    """Calls `before` and `after` with the number of each reduction, and skips the known ones."""

    def __init__(self, splice: "Splice", before: Callable[[int], None], last: int = -1) -> None:
        super().__init__()
        self.splice, self.before, self.last, self.seen = splice, before, last, 0

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if not may_reduce(op_name(func)):
            return func(*args, **(kwargs or {}))
        number, self.seen, splice = self.seen, self.seen + 1, self.splice
        if number >= len(splice.on_pairs):
            raise OtherReductions
        if splice.on_pairs[number] is None:
            return func(*args, **(kwargs or {}))
        self.before(number)
        if number not in splice.results:
            out = func(*args, **(kwargs or {}))
            splice.results[number] = _copied(out), _Random.now(splice.device)
            if number == self.last:
                raise _Finished
            return out
        result, random = splice.results[number]
        random.restore()
        changed = args[0] if func.__name__.endswith("_") and func.__name__[-2] != "_" else None
        changed = (kwargs or {}).get("out", changed)
        return _copied(result) if changed is None else changed.copy_(result)


class Splice:
    """One call. `on_pairs` marks each reduction that is on the pairs, with None if in no step.

    `run_on_pairs(forward)` hands `forward` the layer, and the call with all pairs for its edges.
    """

    def __init__(
        self,
        on_pairs: Sequence[bool | None],
        features: Sequence[str],
        device: torch.device,
        run_on_pairs: Callable[[Forward], Any],
    ) -> None:
        self.on_pairs, self.device, self.run_on_pairs = on_pairs, device, run_on_pairs
        self.features = features  # the arguments that both runs share
        self.results: dict[int, tuple[Any, _Random]] = {}

    def run(self, call: Call, layer: nn.Module) -> Any:
        start = _Random.now(self.device)
        inputs = {name: _copied(call.arguments[name]) for name in self.features}

        def before(number: int) -> None:
            if self.on_pairs[number] and number not in self.results:
                start.restore()
                with preserved(layer):
                    self._reduce_on_pairs(number, inputs)

        try:
            with _AtReductions(self, before) as mode:
                out = call.run(layer)
        finally:
            self.results.clear()
        if mode.seen != len(self.on_pairs):
            raise OtherReductions
        return out

    def _reduce_on_pairs(self, first: int, inputs: dict[str, Any]) -> None:
        """Adds the results of the reductions from `first` up to the next on the real edges."""
        later = [*self.on_pairs, False][first:]
        last = max(first + place for place in range(later.index(False)) if later[place])

        def forward(call: Call, layer: nn.Module) -> None:
            try:
                with _AtReductions(self, lambda _: None, last):
                    call.changed(_copied(inputs)).run(layer)
            except _Finished:
                return
            raise OtherReductions

        self.run_on_pairs(forward)


def _copied(value: Any) -> Any:
    """The code may change in place what it is handed."""
    return tree_map_only(Tensor, Tensor.clone, value)
