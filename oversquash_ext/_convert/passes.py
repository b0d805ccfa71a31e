"""One pass through a changed model: a call of it, or else of one of its methods."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from oversquash_ext._compat import tensors
from oversquash_ext._compat.tracing import record
from oversquash_ext._convert.batches import BatchContext
from oversquash_ext._convert.given_batch import Block
from oversquash_ext._convert.heads import LayerCall
from oversquash_ext._convert.pass_graphs import PassGraphs
from oversquash_ext._convert.replays import Replay
from oversquash_ext._convert.steps.choice import ChosenSteps, PlacementError
from oversquash_ext._convert.steps.totals import StepTotals


class ForwardPass:
    """After a graph break, part of a compiled pass runs eagerly.

    Attributes:
        model: None if no running method shows it.
        root: the module whose hooks end the pass, if one does.
        batches: None while checkpointing repeats a pass whose batch came from a `graphs` block.
        runs: each call of a layer so far, and for each of its steps whether it was FA.
    """

    backward_id, first_node, has_grad = -1, 0, True

    def __init__(self, model: nn.Module | None, graphs: PassGraphs, block: Block | None) -> None:
        self.model, self.graphs, self.block = model, graphs, block
        self.root = model if graphs.is_running else None
        self.batches: BatchContext | None = None
        self.runs: list[tuple[str, tuple[bool, ...]]] = []
        self.totals: dict[str, int] | None = None
        self.counter: StepTotals | None = None  # if it counted them for this very pass
        self.expected: list[tuple[str, ChosenSteps, int]] = []
        self.last_layer = [""]  # the graph layer that began latest
        self.calls: list[LayerCall] = []
        self.replays: list[Replay] = []
        if not torch.compiler.is_compiling():
            self.backward_id = tensors.backward_pass_id()
            self.first_node = tensors.next_node_number()
            self.has_grad = torch.is_grad_enabled()

    def count_steps(self, counter: StepTotals, module: nn.Module, args: Any, kwargs: Any) -> None:
        self.counter, self.totals = counter, counter.of_call(module, args, kwargs)

    def steps_of(self, name: str) -> tuple[bool, ...]:
        return tuple([step for own, steps in self.runs if own == name for step in steps])

    def expect_steps(self, name: str, chosen: ChosenSteps, count: int, likely: int) -> int:
        """Returns the layer's steps in the whole pass, of which the next `count` are to run."""
        total = likely if self.totals is None else self.totals.get(name, 0)
        taken = len(self.steps_of(name)) + count
        if chosen.counts_from_end and taken > total:
            raise self._miscounted(name, total, f"{taken} or more")
        is_open = taken < (total if chosen.counts_from_end else chosen.fewest)
        if torch.compiler.is_compiling():  # There, each call seems to be a pass of its own.
            is_checkable = self.totals is not None and total == count
        else:
            is_checkable = self.block is not None or not is_open
        if self.root is None and not is_checkable:
            raise PlacementError(
                f"'{name}' ran outside model(...), where nothing shows when its steps are over. "
                "Call the model itself, or put `with oversquash_ext.graphs(batch):` round each "
                "uncompiled pass."
            )
        if not is_open:
            chosen.check_range(name, taken)
        record(self.expected, (name, chosen, total))
        return total

    def check_steps(self) -> None:
        """Raises unless the pass, now over, took the steps that were counted on."""
        for name, chosen, total in self.expected:
            taken = len(self.steps_of(name))
            if chosen.counts_from_end and taken != total:
                raise self._miscounted(name, total, str(taken))
            chosen.check_range(name, taken)

    def _miscounted(self, name: str, total: int, taken: str) -> PlacementError:
        if self.counter is not None and not torch.compiler.is_compiling():
            self.counter.depends_on_input = True
        return PlacementError(
            f"'{name}' took {taken} steps in this pass, and not the {total} that were expected, so "
            "its last ones could not be told. Count the steps from 0, or pass example=... If a "
            "method makes several passes, put `with oversquash_ext.graphs(batch):` round each."
        )


class Caller(NamedTuple):
    """A running method. What is put in `notes` lasts until it returns."""

    model: nn.Module | None
    notes: dict[str, Any]


def find_caller(part: nn.Module, is_model: Callable[[nn.Module], bool]) -> Caller:
    """Finds the innermost running method of the model, or else the outermost that holds `part`."""
    frame: Any = sys._getframe(1)
    found = Caller(None, {})
    while frame is not None:
        is_method = frame.f_code.co_varnames[:1] == ("self",) and frame.f_code.co_argcount > 0
        if is_method and not frame.f_globals.get("__name__", "").startswith("oversquash_ext."):
            owner = frame.f_locals.get("self")
            if isinstance(owner, nn.Module):
                if is_model(owner):
                    return Caller(owner, frame.f_locals)
                if any(own is part for own in owner.modules()):
                    found = Caller(None, frame.f_locals)
        frame = frame.f_back
    return found
