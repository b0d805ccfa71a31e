"""Builds autograd.Functions from rules that take named arguments in place of a context."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import islice
from typing import Any, NamedTuple, get_type_hints

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from oversquash_ext._compat import dispatch
from oversquash_ext._compat.tracing import is_transformed

# Gradients or tangents, with None for zero.
Grads = Sequence[Tensor | None]
# For each argument, whether it needs a gradient.
Needs = Sequence[bool]


class Derivatives(NamedTuple):
    """The rules that differentiate `out = op(*args)`.

    Attributes:
        backward: `(grad, needs, *saved)` gives the gradients of the leading arguments. With
            several outputs, `grad` is a tuple.
        jvp: `(tangents, *args)` gives the tangent of each output.
        save: `(out, *args)` gives `saved`, which is `args` by default.
        has_aux: whether only the first output is differentiable.
    """

    backward: Callable[..., Grads]
    jvp: Callable[..., Any]
    save: Callable[..., Sequence[Any]] | None = None
    has_aux: bool = False

    def setup_context(self, ctx: Any, args: Sequence[Any], out: Any) -> None:
        ctx.set_materialize_grads(False)
        if self.has_aux:
            ctx.mark_non_differentiable(*out[1:])
        tensors, ctx.saved_layout = _pack(args if self.save is None else self.save(out, *args))
        ctx.save_for_backward(*tensors)
        if dispatch.may_carry_tangents():
            tensors, ctx.args_layout = _pack(args)
            ctx.save_for_forward(*tensors)

    def function(self, name: str, **methods: Callable[..., Any]) -> Any:
        """An autograd.Function with these derivatives, given `forward` and its other methods."""

        def backward(ctx: Any, *grads: Tensor | None) -> Grads:
            needs = ctx.needs_input_grad
            grad = grads[0] if len(grads) == 1 or self.has_aux else grads
            if grad is None:
                return (None,) * len(needs)
            found = self.backward(grad, needs, *_unpack(ctx.saved_tensors, ctx.saved_layout))
            return *found, *(None,) * (len(needs) - len(found))

        def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
            # An outer `jvp` must see this work, or its second derivatives would be zero.
            with dispatch.set_forward_grad_enabled(True):
                args = _unpack(map(_primal, ctx.saved_tensors), ctx.args_layout)
                tangents = tuple(
                    tangent.to(arg.dtype) if isinstance(tangent, Tensor) else None
                    for tangent, arg in zip(tangents, args, strict=True)
                )
                return self.jvp(tangents, *args)

        methods.update(backward=backward, jvp=jvp)
        members = {key: staticmethod(method) for key, method in methods.items()}
        return type(name.title().replace("_", ""), (torch.autograd.Function,), members)


def needs_autograd(args: Sequence[Any]) -> bool:
    """Whether a call must be recorded. Tensors inside tuples are constants."""
    if torch.is_grad_enabled():
        for arg in args:
            if getattr(arg, "requires_grad", False):
                return True
    return dispatch.may_carry_tangents()


def keep(out: Tensor) -> tuple[Tensor, Callable[[], bool]]:
    """Returns what to save of a result, and a test of whether the caller has since changed it.

    Eager code copies nothing, and its backward pass must compute a changed result again. Other code
    saves a copy, which Inductor leaves out where it can.
    """
    is_traced = torch.compiler.is_compiling() or is_transformed()
    if not is_traced and (is_changed := dispatch.watch(out)) is not None:
        return out.data, is_changed
    return out.detach().clone(), lambda: False


def bilinear_jvp(op: Callable[..., Tensor], tangents: Grads, a: Any, b: Any, *others: Any) -> Any:
    """The tangent of an `op(a, b, ...)` that is linear in `a`, and in `b`."""
    tangent_a, tangent_b, *_ = tangents
    if tangent_b is None:
        return op(tangent_a, b, *others)
    through_b = op(a, tangent_b, *others)
    return through_b if tangent_a is None else through_b + op(tangent_a, b, *others)


def _primal(tensor: Tensor | None) -> Tensor | None:
    return tensor if tensor is None or not tensor.is_floating_point() else unpack_dual(tensor)[0]


@cache
def _mark(kind: Any) -> Any:
    """What stands in a layout for a value of this type, if the value holds tensors."""
    if issubclass(kind, Tensor):
        return Tensor
    return kind if issubclass(kind, tuple) and Tensor in get_type_hints(kind).values() else None


def _pack(values: Sequence[Any]) -> tuple[list[Tensor | None], list[Any]]:
    """Splits `values` into their tensors, and a layout that holds all else."""
    tensors: list[Tensor | None] = []
    layout = list(values)
    for place, value in enumerate(values):
        if (mark := _mark(type(value))) is not None:  # type: ignore[arg-type]
            tensors += (value,) if mark is Tensor else value
            layout[place] = mark
    return tensors, layout


def _unpack(saved: Iterable[Tensor | None], layout: Sequence[Any]) -> list[Any]:
    tensors, values = iter(saved), list(layout)
    for place, kind in enumerate(layout):
        if kind is Tensor:
            values[place] = next(tensors)
        elif type(kind) is type:
            values[place] = tuple.__new__(kind, islice(tensors, len(kind._fields)))  # type: ignore
    return values
