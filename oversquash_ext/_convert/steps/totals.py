"""Counts a pass's steps before it runs, which a step that is numbered from the end needs."""

import threading
from collections import Counter
from typing import Any

import torch
from torch import nn

from oversquash_ext._compat.tensors import tree_leaves
from oversquash_ext._compat.tracing import is_traced, may_break_graph
from oversquash_ext._convert.copying import apart_from_the_program, plain_settings, trial_copy
from oversquash_ext._convert.state.trials import kept_out_of_copies

# A count is trusted once it has held for inputs of so many shapes. Each pass still checks it.
_SHAPES_TO_TRUST, _MOST_KEPT = 3, 16
_dry_run = threading.local()

Totals = dict[str, int]  # by the layer's name


def running_count() -> Counter[str] | None:
    """Returns where to add a layer's steps, if this thread is making a dry run."""
    return None if torch.compiler.is_compiling() else getattr(_dry_run, "totals", None)


class StepTotals:
    """The totals of a model's passes, by its settings. Copies start with the latest alone."""

    def __init__(self) -> None:
        self.known: dict[Any, tuple[Totals, set[Any]]] = {}
        self.latest: list[Totals | None] = [None, None]  # in evaluation, and in training
        self.depends_on_input = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"known": {}}

    def last_counted(self, training: bool) -> Totals | None:
        return self.latest[training] or self.latest[not training]

    def of_call(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Totals | None:
        """Returns None if they cannot be counted."""
        if is_traced():
            known = self.last_counted(module.training)
            if known is None and torch.compiler.is_dynamo_compiling() and may_break_graph():
                return torch.compiler.disable(self.of_call)(module, args, kwargs)
            return known
        key = plain_settings(module.modules(), dict(enumerate(args)) | kwargs)
        totals, shapes = self.known.get(key, (None, set()))
        shape = _shapes_of((args, kwargs))
        if self.depends_on_input or (shape not in shapes and len(shapes) < _SHAPES_TO_TRUST):
            if (counted := _counted(module, args, kwargs)) is None:
                return None
            self.depends_on_input |= totals is not None and counted != totals
            if len(self.known) >= _MOST_KEPT:  # Some setting counts the calls.
                self.known = {}
            totals = counted
            self.known[key] = totals, {shape} if self.depends_on_input else shapes | {shape}
        self.latest[module.training] = totals
        return totals


def _counted(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Totals | None:
    _dry_run.totals = totals = Counter[str]()
    try:
        with apart_from_the_program(module):
            substitutes = kept_out_of_copies(module, keeps_runners=True)
            module, args, kwargs = trial_copy((module, args, kwargs), substitutes)
            module.forward(*args, **kwargs)
    except Exception:  # If the input is at fault, the real pass will say so.
        return None
    finally:
        _dry_run.totals = None
    return dict(totals)


def _shapes_of(values: Any) -> Any:
    sizes = (getattr(own, "shape", None) or _size_of_data(own) for own in tree_leaves(values))
    return tuple(sizes)


def _size_of_data(value: Any) -> tuple[int, int] | None:
    return (value.num_nodes, value.num_edges) if hasattr(value, "edge_stores") else None
