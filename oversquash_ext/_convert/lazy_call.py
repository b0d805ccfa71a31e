"""Runs a layer's own code on lazy edges, and says what became of it."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from torch import Tensor

from oversquash_ext._compat.dispatch import may_carry_tangents
from oversquash_ext._compat.tracing import is_exporting_onnx, is_traced
from oversquash_ext._convert.arguments import Call
from oversquash_ext._convert.lazy_edges.scope import Scope
from oversquash_ext._convert.lazy_edges.tensor import LazyTensor, replaced
from oversquash_ext._convert.onnx_scatters import TranslatableScatters
from oversquash_ext._convert.plans import UNKNOWN_CLASS, Plan, Route, Unsupported
from oversquash_ext._convert.rules.factories import WatchingFactories

TRACED = "a tracer or a transform needs real tensors"
LOWERED = "its own code, lowered to"


def can_be_lazy() -> bool:
    """Tracers and forward-mode derivatives do not see through a lazy tensor."""
    return not (is_traced() or may_carry_tangents())


def run_on_real_edges(forward: Callable[[Call, Any], Any], call: Call, layer: Any) -> Any:
    """Returns the layer's result, where its edges cannot be lazy."""
    if not is_exporting_onnx():
        return forward(call, layer)
    with TranslatableScatters():
        return forward(call, layer)


def run_lazily(scope: Scope, forward: Callable[[Call, Any], Any], call: Call, layer: Any) -> Any:
    """Returns the layer's result, in which only what has not been computed is still lazy."""

    def settled(tensor: LazyTensor) -> Tensor:
        # A reentrant checkpoint would give a lazy result a history that we cannot follow.
        is_real = tensor.storage_of.real is not None or scope.began_in_function
        return scope.read(tensor, "checkpoint") if is_real else tensor

    try:
        with WatchingFactories(scope) if scope.has_pairs else nullcontext():
            out = forward(call, layer)
    finally:
        scope.close()
    return replaced(out, settled)


def also(why: Unsupported, reason: str) -> Unsupported:
    """Adds why the layer's code was not lowered to why its class's fast form did not run."""
    return Unsupported(reason if why is UNKNOWN_CLASS else f"{why.reason}, and {reason}")


def route_of(scope: Scope, why: Unsupported) -> Route:
    if scope.stopped_by is not None and (scope.has_pairs or not scope.log):
        return also(why, f"{scope.stopped_by} has no rule")
    if not (scope.log or scope.has_pairs):
        return also(why, "no rule took its reductions")
    used = sorted(scope.log)
    text = f"{LOWERED} {', and '.join(own.text for own in used) or 'work on the nodes'}"
    if scope.stopped_by is not None:
        text += f"; {scope.stopped_by} has no rule, and gets a row for each edge"
    on_pairs = [own.cost for own in used if own.cost != "E d"]
    return Plan(None, text, on_pairs[-1] if on_pairs else "n d", text)
