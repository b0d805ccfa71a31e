"""Who looks at which fully-adjacent layers in this thread, and the call of such a layer."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from oversquash_ext._compat.tensors import backward_pass_id
from oversquash_ext._compat.tracing import may_break_graph
from oversquash_ext._convert.inspection.in_kernels import kernel_weights
from oversquash_ext._convert.inspection.in_own_code import CatchingSoftmax, own_weights
from oversquash_ext._convert.inspection.rows import Rows
from oversquash_ext._convert.lazy_call import can_be_lazy
from oversquash_ext._convert.lazy_edges.modes import without_autocast
from oversquash_ext._layers.layer import is_reversed
from oversquash_ext._layers.listening import LISTENER


@dataclass
class Watch:
    """One look at one layer. `runs` gets `(edge_index, alpha)` for each softmax."""

    runner: Any
    targets: Tensor
    runs: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    backward_id: int = field(default_factory=backward_pass_id)

    def add(self, rows: Rows, target_row: int) -> None:
        self.runs.append((rows.edge_index if target_row else rows.edge_index.flip(0), rows.values))


class _Looking(threading.local):
    def __init__(self) -> None:
        self.is_anyone = False  # Compiled code is guarded by this alone.
        self.watches: list[Watch] = []


LOOKING = _Looking()


@contextmanager
def watching(watches: list[Watch]) -> Iterator[None]:
    LOOKING.watches += watches
    LOOKING.is_anyone = True
    try:
        yield
    finally:
        ended = set(map(id, watches))
        LOOKING.watches = [own for own in LOOKING.watches if id(own) not in ended]
        LOOKING.is_anyone = bool(LOOKING.watches)


def uncompiled_if_watched(run: Callable[..., Any]) -> Callable[..., Any]:
    """Takes a layer's call out of the compiled graph while this thread looks."""
    if not (LOOKING.is_anyone and torch.compiler.is_compiling()):
        return run
    if not (torch.compiler.is_dynamo_compiling() and may_break_graph()):
        raise ValueError(
            "attention_weights cannot look inside fullgraph=True or torch.export. Call the model "
            "that is not compiled."
        )
    return torch.compiler.disable(run)


def watched(
    runner: Any, layer: Any, run: Callable[..., Any], is_own_code: bool = False
) -> Callable[..., Any]:
    """Returns `run`, made to serve those who look at the layer."""
    if torch.compiler.is_compiling() or not LOOKING.is_anyone:
        return run
    return partial(_run, runner, layer, run, is_own_code)


def _run(runner: Any, layer: Any, run: Any, is_own_code: bool, /, *args: Any, **kwargs: Any) -> Any:
    # A checkpoint runs the layer again in the backward pass, which is no run of the model's.
    watches = [
        own
        for own in LOOKING.watches
        if own.runner is runner and own.backward_id == backward_pass_id()
    ]
    if not watches:
        return run(*args, **kwargs)
    if not can_be_lazy():
        raise ValueError(
            f"{runner.label} cannot show its attention weights under torch.func or forward-mode "
            "derivatives. Call the model as it is."
        )

    def hear(*given: Any, **options: Any) -> None:
        with torch.no_grad():
            for watch in watches:
                rows = kernel_weights(watch.targets, runner.label, *given, **options)
                watch.add(rows, int(not is_reversed(layer)))

    catcher, earlier, LISTENER.hear = CatchingSoftmax(), LISTENER.hear, hear
    try:
        with catcher if is_own_code else nullcontext():
            out = run(*args, **kwargs)
    finally:
        LISTENER.hear = earlier
    for watch in watches:
        for softmax in catcher.caught:
            with torch.no_grad(), without_autocast(softmax.index[0].part.device):
                watch.add(*own_weights(watch.targets, runner.label, softmax))
    return out
