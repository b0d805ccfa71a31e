"""Counts a pass's steps before it runs, which a step that is numbered from the end needs."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from oversquash_ext._compat.tensors import tree_leaves
from oversquash_ext._compat.tracing import is_traced, may_break_graph
from oversquash_ext._convert.copying import plain_settings
from oversquash_ext._convert.dry_run import DryRun, dry_run

# A count is trusted once it has held for inputs of so many shapes, or for so many values of a
# setting. Each pass still checks it.
_TIMES_TO_TRUST, _MOST_KEPT = 3, 16

# By the layer's name, its steps in each pass that a call makes.
Totals = dict[str, tuple[int, ...]]


class StepTotals:
    """The totals of one method of a model, by its settings. Copies start with the latest alone."""

    def __init__(self, names: Sequence[str], method: str, has_several_passes: bool) -> None:
        self.names, self.method, self.has_several_passes = names, method, has_several_passes
        self.latest: list[Totals | None] = [None, None]  # in evaluation, and in training
        self.depends_on_input = False
        self.failure = ""  # of the latest dry run
        self.known: dict[Any, tuple[Totals, set[Any]]] = {}
        self.counted_with: tuple[Any, ...] = ()
        self.idle_changes = Counter[int]()  # of each setting, that left the totals as they were

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"known": {}, "counted_with": ()}

    def of_call(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> Totals | None:
        """Returns None if they cannot be counted."""
        if is_traced():
            known = self.latest[int(model.training)] or self.latest[int(not model.training)]
            if known is None and torch.compiler.is_dynamo_compiling() and may_break_graph():
                return torch.compiler.disable(self.of_call)(model, args, kwargs)
            return known
        settings = plain_settings(model.modules(), dict(enumerate(args)) | kwargs)
        totals, shapes = self.known.get(self._key(settings), (None, set()))
        shape = _shapes_of((args, kwargs))
        if self.depends_on_input or (shape not in shapes and len(shapes) < _TIMES_TO_TRUST):
            if (counted := self._count(model, args, kwargs)) is None:
                return None
            self.depends_on_input |= totals is not None and counted != totals
            self._note_changes(settings, is_idle=counted in self.latest)
            if len(self.known) >= _MOST_KEPT or self.depends_on_input:
                self.known, shapes = {}, set()
            totals = counted
            self.known[self._key(settings)] = totals, shapes | {shape}
        self.latest[model.training] = totals
        return totals

    def _key(self, settings: tuple[Any, ...]) -> tuple[Any, ...]:
        """Leaves out the settings that only count calls or epochs."""
        idle = {place for place, count in self.idle_changes.items() if count >= _TIMES_TO_TRUST}
        return tuple(own for place, own in enumerate(settings) if place not in idle)

    def _note_changes(self, settings: tuple[Any, ...], *, is_idle: bool) -> None:
        if len(settings) == len(self.counted_with):
            pairs = enumerate(zip(settings, self.counted_with, strict=True))
            changed = [place for place, (now, before) in pairs if now != before]
            self.idle_changes.update(dict.fromkeys(changed, 1 if is_idle else -_MOST_KEPT))
        self.counted_with = settings

    def _count(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> Totals | None:
        try:
            run = dry_run(model, self.names, args, kwargs, self.method)
        except Exception as error:  # If the input is at fault, the real pass will say so.
            self.failure = repr(error)
            return None
        self.failure = ""
        self.depends_on_input |= run.draws_numbers
        return {name: self._passes(run, name) for name in self.names}

    def _passes(self, run: DryRun, name: str) -> tuple[int, ...]:
        """If there may be several passes, a call that no earlier one feeds begins one."""
        totals, earlier = list[int](), set[int]()
        for number, call in enumerate(run.calls):
            if call.name == name:
                if not totals or (self.has_several_passes and call.fed_by.isdisjoint(earlier)):
                    totals.append(0)
                totals[-1] += call.steps
                earlier.add(number)
        return tuple(totals)


def _shapes_of(values: Any) -> Any:
    sizes = (getattr(own, "shape", None) or _size_of_data(own) for own in tree_leaves(values))
    return tuple(sizes)


def _size_of_data(value: Any) -> tuple[int, int] | None:
    return (value.num_nodes, value.num_edges) if hasattr(value, "edge_stores") else None
