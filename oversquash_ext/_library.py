"""Registers ops with torch, so that autograd, torch.compile and torch.func all see them."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

_LIBRARY = torch.library.Library("oversquash_ext", "DEF")
Result = TypeVar("Result", bound=Tensor | tuple[Tensor, ...])


def define(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Registers an op. `fake` gives its output shapes without reading any data."""
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"oversquash_ext::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.oversquash_ext, name).default


def define_differentiable(
    schema: str,
    kernel: Callable[..., Result],
    fake: Callable[..., Result],
    save: Callable[[Any, tuple[Any, ...], Result], None],
    backward: Callable[..., tuple[Tensor | None, ...]],
) -> Callable[..., Result]:
    """Registers an op with its gradient, and returns the function to call it by.

    `save` and `backward` are an autograd.Function's `setup_context` and `backward`.
    """
    op = define(schema, kernel, fake)

    def below_autograd(*args: Any) -> Result:
        with torch._C._AutoDispatchBelowAutograd():
            return op(*args)

    def forward_and_save(ctx: Any, *args: Any) -> Result:
        out = below_autograd(*args)
        save(ctx, args, out)
        return out

    # torch.func needs a Function that wraps the op from outside and has `setup_context`. That kind
    # inspects its signature on every call, so plain autograd gets the cheaper kind.
    recorded = _function(op, forward=forward_and_save, backward=backward)
    transformable = _function(
        op, forward=lambda *args: op(*args), setup_context=save, backward=backward
    )

    def autograd_kernel(*args: Any) -> Result:
        # In forward mode the Function raises, where the bare op would drop the tangent silently.
        if (
            torch.is_grad_enabled() and torch._C._any_requires_grad(*args)
        ) or forward_ad._current_level >= 0:
            return recorded.apply(*args)
        return below_autograd(*args)

    _LIBRARY.impl(op, autograd_kernel, "Autograd")

    def call(*args: Any) -> Result:
        if torch._C._are_functorch_transforms_active():
            return transformable.apply(*args)
        # Entering at the autograd step saves one trip through the dispatcher.
        return op(*args) if torch.compiler.is_compiling() else autograd_kernel(*args)

    return call


def second_derivatives(
    plain: Callable[..., Tensor],
    inputs: Sequence[Tensor | None],
    grad: Tensor,
    upstream: Sequence[Tensor | None],
) -> tuple[Tensor | None, ...]:
    """Differentiates the gradients of `plain(*inputs)`: for `grad`, then for each input."""
    present = {i: tensor for i, tensor in enumerate(inputs) if tensor is not None}
    used = {i: part for i, part in enumerate(upstream) if part is not None and i in present}
    if not used:
        return (None,) * (1 + len(inputs))

    def output(given: dict[int, Tensor]) -> Tensor:
        return plain(*map(given.get, range(len(inputs))))

    def gradients(grad: Tensor, given: dict[int, Tensor]) -> dict[int, Tensor]:
        found = torch.func.vjp(output, given)[1](grad)[0]
        return {i: found[i] for i in used}

    of_grad, of_inputs = torch.func.vjp(gradients, grad, present)[1](used)
    return of_grad, *map(of_inputs.get, range(len(inputs)))


def _function(op: Any, **methods: Callable[..., Any]) -> Any:
    name = op.overloadpacket.__name__.title().replace("_", "")
    members = {key: staticmethod(method) for key, method in methods.items()}
    return type(name, (torch.autograd.Function,), members)


def unbacked_size(at_least: int = 0) -> Any:
    """In a fake kernel: a count that only the data can tell."""
    return torch.library.get_ctx().new_dynamic_size(min=at_least)
