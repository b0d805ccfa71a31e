"""`detach`, and PyG's `softmax`, which begins with it and which torch cannot hand to a rule whole.

Its steps are put off one by one. If they turn out as expected, their result is one expression.
Otherwise they run as any other ops do.
"""

import sys
from functools import cache
from typing import Any

from torch import Tensor

from oversquash_ext._compat.pyg import is_softmax
from oversquash_ext._convert.lazy_edges.expression import NoRule, detached, is_autocasting
from oversquash_ext._convert.lazy_edges.forms import Ends, lazy_rows
from oversquash_ext._convert.lazy_edges.scope import Rule, Scope
from oversquash_ext._convert.lazy_edges.softmax import Softmax, Weights
from oversquash_ext._convert.lazy_edges.tensor import LazyTensor, Storage, replaced
from oversquash_ext._convert.rules.common import rule, shape_of
from oversquash_ext._convert.rules.scatter import messages_for, targets_of
from oversquash_ext._convert.rules.views import view_of

_STEPS = (
    *(Tensor.new_zeros, Tensor.scatter_reduce_, Tensor.index_select, Tensor.sub, Tensor.exp),
    *(Tensor.new_zeros, Tensor.scatter_add_, Tensor.add, Tensor.index_select, Tensor.div),
)


class _Trace:
    """The steps of one softmax so far."""

    def __init__(self, scores: LazyTensor) -> None:
        self.scores, self.is_abandoned = scores, False
        self.calls: list[tuple[Any, ...]] = []


class _Postponed:
    """The form of a step's result."""

    def __init__(self, trace: _Trace, run: Any) -> None:
        self.trace, self._run = trace, cache(run)

    def settled(self) -> Any:
        self.trace.is_abandoned = True
        return self._run()

    def answer(self, scope: Scope, rule: Rule, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        trace = self.trace

        def replay() -> Any:
            return func(*replaced(args, _settled), **kwargs)

        if func is Tensor.expand_as:  # It reads only the shape.
            return rule.run(scope, func, *args, **kwargs)
        if trace.is_abandoned or func is not _STEPS[len(trace.calls)]:
            return replay()
        trace.calls.append(args)
        if func in (Tensor.index_select, Tensor.sub, Tensor.exp):
            return _postponed(scope, trace, replay, shape_of(trace.scores))
        if func is not Tensor.div:
            shape = args[1] if func is Tensor.new_zeros else args[0].shape
            return _postponed(scope, trace, replay, shape)
        try:
            return _weights(scope, trace)
        except NoRule:
            return replay()
        finally:
            trace.calls.clear()


def _settled(tensor: LazyTensor) -> Any:
    return tensor.form.settled() if isinstance(tensor.form, _Postponed) else tensor


def _postponed(scope: Scope, trace: _Trace, run: Any, shape: Any) -> LazyTensor:
    form = _Postponed(trace, run)
    storage = Storage(lambda: replaced(form.settled(), LazyTensor.materialize))
    return LazyTensor.of(scope, storage, form, shape, trace.scores.dtype)


@rule("detach", is_pointwise=True)
def detach(scope: Scope, func: Any, tensor: LazyTensor) -> Tensor:
    if isinstance(tensor.form, Ends):
        return tensor

    def run() -> Tensor:
        return view_of(scope, tensor, Tensor.detach, detached)

    frame: Any = sys._getframe(1)
    while frame.f_code.co_name in ("by_rule", "__torch_function__"):
        frame = frame.f_back
    if not is_softmax(frame) or is_autocasting(scope.device) or not tensor.is_floating_point():
        return run()
    return _postponed(scope, _Trace(tensor), run, shape_of(tensor))


def _weights(scope: Scope, trace: _Trace) -> Tensor:
    (_, size), (_, dim, index, _), (_, epsilon) = trace.calls[0], trace.calls[1], trace.calls[7]
    if dim != 0 or shape_of(index) != shape_of(trace.scores):
        raise NoRule
    targets = targets_of(scope, trace.calls[2][2], size[0])
    softmax = Softmax(messages_for(scope, trace.scores, targets.parts), targets, epsilon)
    if softmax.is_of_sources:
        return lazy_rows(scope, softmax.weights)
    return lazy_rows(scope, [Weights(softmax, place) for place in range(len(targets.parts))])
