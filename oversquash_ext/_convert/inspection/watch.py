"""Who looks at which fully-adjacent layers in this thread, and the call of such a layer."""

import itertools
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
from oversquash_ext._convert.inspection.in_kernels import KernelCall, kernel_weights
from oversquash_ext._convert.inspection.in_own_code import (
    CatchingSoftmax,
    CaughtSoftmax,
    own_weights,
)
from oversquash_ext._convert.inspection.rows import Rows
from oversquash_ext._convert.lazy_call import can_be_lazy
from oversquash_ext._convert.lazy_edges.modes import without_autocast
from oversquash_ext._layers.layer import is_reversed
from oversquash_ext._layers.listening import LISTENER


@dataclass
class Watch:
    """One look at one layer. `runs` gets `(edge_index, alpha)` for each softmax."""

    runner: Any
    layer: torch.nn.Module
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


def uncompiled(run: Callable[..., Any]) -> Callable[..., Any]:
    """Takes a layer's call out of the graph that is being compiled."""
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
    if not LOOKING.is_anyone or torch.compiler.is_compiling():
        return run
    return partial(_run, runner, layer, run, is_own_code)


def _run(runner: Any, layer: Any, run: Any, is_own_code: bool, /, *args: Any, **kwargs: Any) -> Any:
    # Neither a trial on a copy of the layer nor a checkpoint's replay is a run of the model's.
    watches = [
        own
        for own in LOOKING.watches
        if own.runner is runner and own.layer is layer and own.backward_id == backward_pass_id()
    ]
    if not watches:
        return run(*args, **kwargs)
    if not can_be_lazy():
        raise ValueError(
            f"{runner.label} cannot show its attention weights under torch.func or forward-mode "
            "derivatives. Call the model as it is."
        )
    # The weights are computed afterwards, where no mode of the layer's run sees that work.
    caught: list[CaughtSoftmax | KernelCall] = []
    earlier, LISTENER.hear = LISTENER.hear, lambda *given: caught.append(KernelCall(*given))
    try:
        with CatchingSoftmax(caught.append) if is_own_code else nullcontext():
            out = run(*args, **kwargs)
    finally:
        LISTENER.hear = earlier
    with torch.no_grad():
        for watch, own in itertools.product(watches, caught):
            if isinstance(own, KernelCall):
                watch.add(kernel_weights(watch.targets, runner.label, own), not is_reversed(layer))
                continue
            with without_autocast(own.index[0].part.device):
                watch.add(*own_weights(watch.targets, runner.label, own))
    return out
