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
from oversquash_ext._convert.lazy_edges.tensor import LazyTensor, Storage, lazy_tensors_in, replaced
from oversquash_ext._convert.rules import factories, indexing, pointwise, scatter  # noqa: F401
from oversquash_ext._convert.rules.common import RULES, rule, shape_of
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


def _postponed(scope: Scope, trace: _Trace, run: Any, shape: Any) -> LazyTensor:
    form = _Postponed(trace, run)
    storage = Storage(lambda: replaced(form.settled(), LazyTensor.materialize))
    return LazyTensor.of(scope, storage, form, shape, trace.scores.dtype)


@rule("detach")
def detach(scope: Scope, func: Any, tensor: LazyTensor) -> Tensor:
    if isinstance(tensor.form, Ends):
        return tensor

    def run() -> Tensor:
        return view_of(scope, tensor, Tensor.detach, detached)

    frame: Any = sys._getframe()
    while frame.f_globals.get("__name__", "").startswith(("oversquash_ext.", "torch.")):
        frame = frame.f_back
    if not is_softmax(frame) or is_autocasting(scope.device) or not tensor.is_floating_point():
        return run()
    return _postponed(scope, _Trace(tensor), run, shape_of(tensor))


def _stepping(usual: Rule) -> Rule:
    def run(scope: Scope, func: Any, *args: Any, **kwargs: Any) -> Any:
        forms = [own.form for own in lazy_tensors_in(args) if isinstance(own.form, _Postponed)]
        if not forms:
            return usual.run(scope, func, *args, **kwargs)
        trace = forms[0].trace

        def replay() -> Any:
            settled = replaced(
                args, lambda own: own.form.settled() if isinstance(own.form, _Postponed) else own
            )
            return func(*settled, **kwargs)

        if trace.is_abandoned or func is not _STEPS[len(trace.calls)]:
            return replay()
        trace.calls.append(args)
        if len(trace.calls) < len(_STEPS):
            has_edges = func in (Tensor.index_select, Tensor.sub, Tensor.exp)
            shape = (
                shape_of(trace.scores)
                if has_edges
                else args[1]
                if func is Tensor.new_zeros
                else args[0].shape
            )
            return _postponed(scope, trace, replay, shape)
        try:
            return _weights(scope, trace)
        except NoRule:
            return replay()
        finally:
            trace.calls.clear()

    return usual._replace(run=run)


def _weights(scope: Scope, trace: _Trace) -> Tensor:
    (_, size), (_, dim, index, _), (_, epsilon) = trace.calls[0], trace.calls[1], trace.calls[7]
    if dim != 0 or shape_of(index) != shape_of(trace.scores):
        raise NoRule
    targets = targets_of(scope, trace.calls[2][2], size[0])
    softmax = Softmax(messages_for(scope, trace.scores, targets.parts), targets, epsilon)
    return lazy_rows(scope, [Weights(softmax, place) for place in range(len(targets.parts))])


RULES.update({func: _stepping(RULES[func]) for func in set(_STEPS)})
