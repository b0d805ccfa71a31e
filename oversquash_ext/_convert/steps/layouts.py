"""Learns the steps of one layer by trials, and runs a call whose steps differ in their graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from oversquash_ext._compat.tensors import tree_leaves
from oversquash_ext._compat.tracing import is_traced
from oversquash_ext._convert.adapters import adapter_of
from oversquash_ext._convert.arguments import EDGE_ARGUMENTS, Call
from oversquash_ext._convert.bytecode import may_repeat_reductions
from oversquash_ext._convert.call import Bound
from oversquash_ext._convert.copying import apart_from_the_program, plain_settings, trial_copy
from oversquash_ext._convert.lazy_call import can_be_lazy
from oversquash_ext._convert.on_pairs import FullyAdjacentForward
from oversquash_ext._convert.plans import NO_ADAPTER, UNKNOWN_CLASS, Route
from oversquash_ext._convert.state.attributes import preserved
from oversquash_ext._convert.state.memory import Forward
from oversquash_ext._convert.state.trials import kept_out_of_copies
from oversquash_ext._convert.steps.choice import PlacementError
from oversquash_ext._convert.steps.hops import HopCounter, Layout
from oversquash_ext._convert.steps.splice import OtherReductions, Splice
from oversquash_ext._layers.layer import GraphLayer

_MOST_KEPT = 16
_WAY_OUT = (
    "Put one step in a module of its own, call that in the loop, and name it with layer=... Or "
    "pass steps='all'."
)


class LayerSteps:
    """What is known of the steps within one call of a layer, by its settings."""

    def __init__(self, layer: nn.Module) -> None:
        self.may_repeat = not isinstance(layer, GraphLayer) and may_repeat_reductions(layer)
        self.layouts: dict[Any, Layout] = {}
        self.can_splice: set[Any] = set()
        self.latest: int | None = None  # the count, for compiled code

    def known_count(self, layer: Any) -> int | None:
        """Returns the number of steps in a call, if that takes no trial."""
        adapter = adapter_of(layer)
        return adapter.steps(layer) if adapter is not NO_ADAPTER or not self.may_repeat else None

    def count(self, runner: FullyAdjacentForward, layer: Any, call: Call) -> int:
        if (known := self.known_count(layer)) is not None:
            return known
        if not torch.compiler.is_dynamo_compiling():
            self.latest = self._layout(runner, layer, call).count
        elif self.latest != 1:
            return torch.compiler.disable(self.count)(runner, layer, call)
        return self.latest

    def count_if_possible(self, runner: FullyAdjacentForward, layer: Any, call: Call) -> int:
        """Like `count`, but 1 where that would take a graph break or a trial that fails."""
        if (known := self.known_count(layer)) is not None:
            return known
        if is_traced():
            return self.latest or 1
        try:
            return self.count(runner, layer, call)
        except Exception:  # It may not run on these edges, which FA does not need.
            self.layouts[_settings(layer, call)] = Layout(1)
            return 1

    def _layout(self, runner: FullyAdjacentForward, layer: Any, call: Call) -> Layout:
        key = _settings(layer, call)
        if key not in self.layouts:
            if len(self.layouts) >= _MOST_KEPT:  # Some setting counts the calls.
                self.layouts, self.can_splice = {}, set()
            self.layouts[key] = _traced_layout(runner, layer, call)
        return self.layouts[key]

    def run_spliced(
        self, runner: FullyAdjacentForward, layer: Any, bound: Bound, is_chosen: tuple[bool, ...]
    ) -> tuple[Any, Route]:
        layout, key = self._layout(runner, layer, bound.call), _settings(layer, bound.call)
        try:
            if layout.count != len(is_chosen):
                raise OtherReductions
            if key not in self.can_splice:
                _check_splice(runner, layer, bound, layout)
                self.can_splice.add(key)
            return _spliced(runner, layer, bound, layout, is_chosen)
        except OtherReductions:
            raise PlacementError(
                f"{runner.label} does not take the same steps on every input, so they cannot be "
                f"told apart. {_WAY_OUT}"
            ) from None


def _settings(layer: nn.Module, call: Call) -> Any:
    return plain_settings(layer.modules(), call.arguments)


def _in_trial(runner: FullyAdjacentForward, layer: Any, call: Call, run: Callable[..., Any]) -> Any:
    """Returns `run(layer, call)` of copies."""
    if is_traced():
        raise PlacementError(
            f"{runner.label} has not shown its steps yet. Call the model once before "
            "torch.func or torch.export does."
        )
    with apart_from_the_program(layer), torch.no_grad(), preserved(layer):
        layer, arguments = trial_copy((layer, call.arguments), kept_out_of_copies(layer))
        return run(layer, call._replace(arguments=arguments))


def _traced_layout(runner: FullyAdjacentForward, layer: Any, call: Call) -> Layout:
    def trace(layer: Any, call: Call) -> Layout:
        given, edges = call.arguments, runner.signature.edges_in(call)
        others = [own for name, own in given.items() if name not in (edges, *EDGE_ARGUMENTS)]
        matrices = _tensors(given.get(edges)) if runner.is_dense else []
        with HopCounter(_tensors(others), matrices) as counter:
            runner.memory.run_emptied(layer, call, Call.run)
        return counter.layout()

    return _in_trial(runner, layer, call, trace)


def _spliced(
    runner: FullyAdjacentForward,
    layer: Any,
    bound: Bound,
    layout: Layout,
    is_chosen: tuple[bool, ...],
) -> tuple[Any, Route]:
    routes: list[Route] = [UNKNOWN_CLASS]

    def run_on_pairs(forward: Forward) -> None:
        routes.append(_on_pairs(runner, layer, bound, forward)[1])

    on_pairs = [None if step is None else is_chosen[step] for step in layout.of_reductions]
    of_edges = runner.signature.edges_in(bound.call), *EDGE_ARGUMENTS
    features = [name for name in bound.call.arguments if name not in of_edges]
    splice = Splice(on_pairs, features, bound.source.graph.device, run_on_pairs)
    return runner.memory.run_emptied(layer, bound.call, splice.run), routes[-1]


def _on_pairs(
    runner: FullyAdjacentForward, layer: Any, bound: Bound, forward: Forward
) -> tuple[Any, Route]:
    call, scope = runner.with_pairs(layer, bound, can_be_lazy())
    return runner.run_listed(layer, call, scope, bound.source, UNKNOWN_CLASS, forward)


def _check_splice(runner: FullyAdjacentForward, layer: Any, bound: Bound, layout: Layout) -> None:
    """With every step spliced in, the layer must give what it gives on the pairs alone."""

    def outcome(is_spliced: bool, layer: Any, call: Call) -> list[Tensor]:
        own = runner.bind(layer, call, bound.source)
        if is_spliced:
            out = _spliced(runner, layer, own, layout, (True,) * layout.count)[0]
        else:
            out = _on_pairs(runner, layer, own, Call.run)[0]
        return [*_tensors(out), *layer.buffers()]

    spliced, direct = (
        _in_trial(runner, layer, bound.call, lambda *own, how=how: outcome(how, *own))
        for how in (True, False)
    )
    if len(spliced) != len(direct) or not all(map(_agree, spliced, direct)):
        raise PlacementError(
            f"{runner.label} uses its edges outside its steps, as a degree that it divides by or "
            f"statistics that it keeps, and it is not clear to which step that belongs. {_WAY_OUT}"
        )


def _agree(one: Tensor, other: Tensor) -> bool:
    if one.shape != other.shape or one.numel() == 0 or not one.is_floating_point():
        return one.shape == other.shape and one.equal(other)
    rounding = torch.finfo(one.dtype).eps ** 0.5
    largest = float(other.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(one, other, rounding, rounding * largest, equal_nan=True)


def _tensors(values: Any) -> list[Tensor]:
    leaves = [own.to_dict() if hasattr(own, "edge_stores") else own for own in tree_leaves(values)]
    return [own for own in tree_leaves(leaves) if isinstance(own, Tensor)]
