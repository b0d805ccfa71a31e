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
from oversquash_ext._convert.steps.totals import StepTotals, Totals


class ForwardPass:
    """After a graph break, part of a compiled pass runs eagerly.

    Attributes:
        model: None if no running method shows it.
        root: the model, if we will see the pass end.
        batches: None while checkpointing repeats a pass whose batch came from a `graphs` block.
        runs: each call of a layer so far, and for each of its steps whether it was FA.
    """

    backward_id, first_node, has_grad = -1, 0, True

    def __init__(self, model: nn.Module | None, graphs: PassGraphs, block: Block | None) -> None:
        self.model, self.graphs, self.block = model, graphs, block
        self.root = model if graphs.is_running else None
        self.batches: BatchContext | None = None
        self.runs: list[tuple[str, tuple[bool, ...]]] = []
        self.totals: Totals | None = None
        self.counter: StepTotals | None = None  # if it counted them for this very pass
        self.expected: list[tuple[str, ChosenSteps, int | None]] = []
        self.layers: list[str] = []  # all that began, if no layer was named
        self.calls: list[LayerCall] = []
        self.replays: list[Replay] = []
        if not torch.compiler.is_compiling():
            self.backward_id = tensors.backward_pass_id()
            self.first_node = tensors.next_node_number()
            self.has_grad = torch.is_grad_enabled()

    def count_steps(self, counter: StepTotals, model: nn.Module, args: Any, kwargs: Any) -> None:
        self.counter, self.totals = counter, counter.of_call(model, args, kwargs)

    def steps_of(self, name: str) -> tuple[bool, ...]:
        return tuple([step for own, steps in self.runs if own == name for step in steps])

    def choose_steps(
        self, name: str, chosen: ChosenSteps, count: int, likely: int
    ) -> tuple[bool, ...]:
        """Marks the chosen ones of a layer's next `count` steps. `likely` stands in for a total."""
        if self.root is None:
            raise PlacementError(
                f"'{name}' ran outside model(...) and its methods, or in one that trains, so "
                "nothing shows where its steps begin and end. Run it in a method that makes one "
                "pass, or hand fully_adjacent the part of the model that you call."
            )
        totals = (likely,) if self.totals is None else self.totals[name]
        first, total = len(self.steps_of(name)), 0
        is_counted = chosen.counts_from_end or len(totals) > 1
        record(self.expected, (name, chosen, sum(totals) if is_counted else None))
        if is_counted and first + count > sum(totals):
            raise self._miscounted(name, sum(totals), f"{first + count} or more")
        for total in totals:
            if first < total or not is_counted:
                break
            first -= total
        if is_counted and self.totals is not None:
            chosen.check_range(name, total)
        return chosen.among(first, count, total)

    def check_steps(self) -> None:
        """Raises unless the pass, now over, took the steps that were counted on."""
        for name, chosen, total in self.expected:
            taken = len(self.steps_of(name))
            if total is not None and taken != total:
                raise self._miscounted(name, total, str(taken))
            chosen.check_range(name, taken)

    def _miscounted(self, name: str, total: int, taken: str) -> PlacementError:
        cause = "Under a tracer, call the model once before, with the same depth."
        if self.counter is not None and not torch.compiler.is_compiling():
            self.counter.depends_on_input = True
            cause = "From now on, a dry run counts them before every pass."
            if self.counter.failure:
                cause = f"The dry run on a copy that counts them failed: {self.counter.failure}."
        return PlacementError(
            f"'{name}' took {taken} steps in this pass, and not the {total} that were expected, so "
            f"its last ones could not be told. {cause} Steps that count from 0 need no total."
        )


class Caller(NamedTuple):
    """A running method. What is put in `notes` lasts until it returns."""

    model: nn.Module | None
    notes: dict[str, Any]


def find_caller(part: nn.Module, is_model: Callable[[nn.Module], bool]) -> Caller:
    """Finds the model's running `forward`, or else its outermost running method.

    If it has none, that of any other module that holds `part` serves.
    """
    frame: Any = sys._getframe(1)
    found = Caller(None, {})
    while frame is not None:
        code, package = frame.f_code, frame.f_globals.get("__name__", "").partition(".")[0]
        scope = code.co_qualname.rpartition(".")[0]
        is_method = code.co_argcount > 0 and scope and not scope.endswith("<locals>")
        is_method = is_method and package != "oversquash_ext"
        if is_method and isinstance(owner := frame.f_locals.get(code.co_varnames[0]), nn.Module):
            if is_model(owner):
                found = Caller(owner, frame.f_locals)
                if code.co_name == "forward":
                    break
            elif found.model is None and any(own is part for own in owner.modules()):
                found = Caller(None, frame.f_locals)
        frame = frame.f_back
    return found
