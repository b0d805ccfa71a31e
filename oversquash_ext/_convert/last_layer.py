"""Checks at each pass that the layers which were taken to be last are so."""

from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from oversquash_ext._compat.tracing import record
from oversquash_ext._convert.bytecode import may_change_in_place
from oversquash_ext._convert.heads import LayerCall, last_calls
from oversquash_ext._convert.passes import ForwardPass
from oversquash_ext._convert.steps.choice import PlacementError

if TYPE_CHECKING:
    from oversquash_ext._convert.context import ModelContext

_NAME_THE_LAYER = "Name the layer that you mean: fully_adjacent(model, layer=...)."


class LastLayerCheck:
    """`names` were taken to be last. With `has_steps` they may run several times."""

    def __init__(
        self, model: nn.Module, names: list[str], *, has_steps: bool, seeks_heads: bool
    ) -> None:
        self.names, self.has_steps, self.seeks_heads = names, has_steps, seeks_heads
        self.inputs_stay = seeks_heads and not may_change_in_place(model)
        self.modes_without_heads: set[tuple[bool, bool]] = set()

    def watch(self, context: "ModelContext", name: str, layer: nn.Module) -> list[RemovableHandle]:
        """Hooks a layer that is not changed."""
        before = partial(_before_other, context, name)
        handles = [layer.register_forward_pre_hook(before, with_kwargs=True)]
        if self.seeks_heads:
            handles.append(layer.register_forward_hook(partial(_after_other, context)))
        return handles

    def before_other(self, running: ForwardPass, name: str, layer: nn.Module, inputs: Any) -> None:
        if not self.has_steps and running.runs:
            raise self._not_last(name)
        self._begin_call(running, name, layer, inputs)

    def before_changed(
        self, running: ForwardPass, name: str, layer: nn.Module, inputs: Any
    ) -> None:
        if not self.has_steps and running.steps_of(name):
            raise PlacementError(
                f"'{name}' was made fully adjacent as the last graph layer, but ran twice. For its "
                f"last step alone pass steps=-1, and for every one steps='all' or layer='{name}'."
            )
        self._begin_call(running, name, layer, inputs)
        if not running.graphs.is_running:  # No hook will end it.
            self._check_heads(running, None)

    def _begin_call(self, running: ForwardPass, name: str, layer: nn.Module, inputs: Any) -> None:
        if torch.compiler.is_compiling():
            is_followed = self.inputs_stay
        elif running.last_layer[0]:
            is_followed = bool(running.calls)
        else:
            mode = layer.training, running.has_grad
            is_followed = self.seeks_heads and mode not in self.modes_without_heads
        record(running.last_layer, name, 0)
        if is_followed:
            record(running.calls, LayerCall(name, inputs, layer.training))

    def after_model(self, running: ForwardPass, output: Any) -> None:
        if not running.runs:
            raise PlacementError(
                f"'{self.names[0]}' was made fully adjacent, but did not run. {_NAME_THE_LAYER}"
            )
        if running.last_layer[0] not in self.names:
            raise self._not_last(running.last_layer[0])
        self._check_heads(running, output)

    def _not_last(self, name: str) -> PlacementError:
        return PlacementError(
            f"'{self.names[0]}' was made fully adjacent as the last graph layer, but '{name}' ran "
            f"after it. {_NAME_THE_LAYER} Or pass example=... to have it found."
        )

    def _check_heads(self, running: ForwardPass, output: Any) -> None:
        if not running.calls:
            return
        heads = last_calls(running.calls, output, running.first_node, self.inputs_stay)
        if any(name not in self.names for name in heads):
            raise PlacementError(
                f"'{self.names[0]}' was made fully adjacent as the last graph layer, but the model "
                f"has several last layers side by side. To change them all, pass layer={heads}, "
                "or example=... Or name the one that you mean."
            )
        if not torch.compiler.is_compiling():
            self.modes_without_heads.add((running.calls[0].training, running.has_grad))
            running.calls.clear()


def _before_other(context: "ModelContext", name: str, layer: nn.Module, *inputs: Any) -> None:
    running = context.pass_of(layer)
    if running is not None and context.last_layer is not None:
        context.last_layer.before_other(running, name, layer, inputs)


def _after_other(context: "ModelContext", layer: nn.Module, args: Any, output: Any) -> None:
    if not torch.compiler.is_compiling():
        running = context.pass_of(layer)
        if running is not None and running.calls:
            running.calls[-1].finish()
