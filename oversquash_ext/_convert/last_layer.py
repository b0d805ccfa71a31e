"""Checks at each pass that the layers which were taken to be last are so."""

from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from oversquash_ext._compat.tracing import is_traced, record
from oversquash_ext._convert.bytecode import may_change_in_place
from oversquash_ext._convert.dry_run import dry_run
from oversquash_ext._convert.heads import LayerCall, last_units, suspected_heads
from oversquash_ext._convert.passes import ForwardPass
from oversquash_ext._convert.steps.choice import PlacementError

if TYPE_CHECKING:
    from oversquash_ext._convert.context import ModelContext

_NAME_THE_LAYER = "Name the layer that you mean: fully_adjacent(model, layer=...)."


class LastLayerCheck:
    """`names` were taken to be last. With `may_repeat` they may run several times.

    `units` has the unit of each graph layer, or is empty if the heads are known.
    """

    def __init__(
        self, model: nn.Module, names: list[str], units: dict[str, str], *, may_repeat: bool
    ) -> None:
        self.names, self.units, self.may_repeat = names, units, may_repeat
        self.inputs_stay = bool(units) and not may_change_in_place(model)
        self.modes_without_heads: set[tuple[bool, bool]] = set()

    def watch(self, context: "ModelContext", name: str, layer: nn.Module) -> list[RemovableHandle]:
        """Hooks a layer that is not changed."""
        before = partial(_before_other, context, name)
        handles = [layer.register_forward_pre_hook(before, with_kwargs=True)]
        if self.units:
            handles.append(layer.register_forward_hook(partial(_after_other, context, name)))
        return handles

    def before_other(self, running: ForwardPass, name: str, layer: nn.Module, inputs: Any) -> None:
        if running.runs and not self.may_repeat:
            raise self._not_last(name)
        self._begin_call(running, name, layer, inputs)

    def before_changed(
        self, running: ForwardPass, name: str, layer: nn.Module, inputs: Any
    ) -> None:
        if not self.may_repeat and running.steps_of(name):
            raise PlacementError(
                f"'{name}' was made fully adjacent as the last graph layer, but ran twice. For its "
                "last step alone pass steps=-1. For every run, as on two inputs side by side, "
                f"pass steps='all' or layer='{name}'."
            )
        self._begin_call(running, name, layer, inputs)
        if not running.graphs.is_running:  # No hook will end the pass, or knows its input.
            self._check_heads(running, None)

    def _begin_call(self, running: ForwardPass, name: str, layer: nn.Module, inputs: Any) -> None:
        if is_traced():
            is_followed = self.inputs_stay
        elif running.layers:
            is_followed = bool(running.calls)
        else:
            mode = layer.training, running.has_grad
            is_followed = bool(self.units) and mode not in self.modes_without_heads
        record(running.layers, name)
        if is_followed:
            record(running.calls, LayerCall(self.units[name], inputs, layer.training))

    def after_model(self, running: ForwardPass, model: nn.Module, args: Any, kwargs: Any) -> None:
        if not running.runs:
            raise PlacementError(
                f"'{self.names[0]}' was made fully adjacent, but did not run. {_NAME_THE_LAYER}"
            )
        if running.layers[-1] not in self.names:
            raise self._not_last(running.layers[-1])
        self._check_heads(running, None if is_traced() else (model, self.units, args, kwargs))

    def _not_last(self, name: str) -> PlacementError:
        return PlacementError(
            f"'{self.names[0]}' was made fully adjacent as the last graph layer, but '{name}' ran "
            f"after it. {_NAME_THE_LAYER} Or, unless the model runs all its layers again, pass "
            "example=... to have it found."
        )

    def _check_heads(self, running: ForwardPass, call: tuple[Any, ...] | None) -> None:
        """With the model's `call`, a dry run has the last word."""
        if not running.calls:
            return
        own = [self.units[name] for name in self.names]
        by_inputs = self.inputs_stay or call is not None
        heads = suspected_heads(running.calls, running.first_node, by_inputs)
        if call is not None and any(unit not in own for unit in heads):
            with suppress(Exception):
                heads = last_units(dry_run(*call), self.units)
        if heads := [unit for unit in heads if unit not in own]:
            raise PlacementError(
                f"'{self.names[0]}' was made fully adjacent as the last graph layer, but the model "
                "has several last layers side by side. To change them all, pass "
                f"layer={[*heads, *dict.fromkeys(own)]}, or example=... Or name the one that you "
                "mean."
            )
        if not is_traced():
            self.modes_without_heads.add((running.calls[0].training, running.has_grad))
            running.calls.clear()


def _before_other(context: "ModelContext", name: str, layer: nn.Module, *inputs: Any) -> None:
    running = context.pass_of(layer, name)
    if running is not None and context.last_layer is not None:
        context.last_layer.before_other(running, name, layer, inputs)


def _after_other(context: "ModelContext", name: str, layer: nn.Module, *_: Any) -> None:
    if not torch.compiler.is_compiling():
        running = context.pass_of(layer, name)
        if running is not None and running.calls:
            running.calls[-1].finish()
