"""Registers ops with torch, so that autograd, torch.compile and torch.func all see them."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C import _dispatch_keys, _dispatch_tls_local_include_set
from torch._C._autograd import _profiler_enabled
from torch.autograd import forward_ad
from torch.overrides import has_torch_function

from oversquash_ext._compat.tracing import is_transformed
from oversquash_ext._vmap import vmap_rule

_LIBRARY = torch.library.Library("oversquash_ext", "DEF")
Result = TypeVar("Result", bound=Tensor | tuple[Tensor, ...])

# The dispatch keys that would only pass a call on to our kernel.
_PLAIN_KEYS = reduce(
    operator.or_,
    (
        torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name)).raw_repr()
        for name in (
            *("CPU", "AutogradCPU", "AutocastCPU", "CUDA", "AutogradCUDA", "AutocastCUDA"),
            *("ADInplaceOrView", "BackendSelect"),
        )
    ),
)
# Ruling these out is quicker than asking whether they are tensors.
_OPTION_TYPES = frozenset({type(None), str, bool, int, float})


def is_eager(args: tuple[Any, ...]) -> bool:
    """Whether no mode, tracer, transform or special tensor would see a call with `args`."""
    if torch.compiler.is_compiling() or has_torch_function(args):
        return False
    keys = _dispatch_tls_local_include_set().raw_repr()
    for arg in args:
        if type(arg) not in _OPTION_TYPES and isinstance(arg, Tensor):
            keys |= _dispatch_keys(arg).raw_repr()
    return not keys & ~_PLAIN_KEYS


def _is_plain(args: tuple[Any, ...]) -> bool:
    """Whether a call can skip the dispatcher, which takes longer than a kernel on a small batch."""
    return is_eager(args) and not _profiler_enabled()


def _register(
    schema: str, kernel: Callable[..., Any], fake: Callable[..., Any], *tags: torch.Tag
) -> Any:
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"oversquash_ext::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.oversquash_ext, name).default


def define(
    schema: str, kernel: Callable[..., Any], fake: Callable[..., Any], *, reads_back: bool = False
) -> Callable[..., Any]:
    """Registers an op, and returns the function to call it by.

    `fake` gives its output shapes without reading any data. If the op `reads_back` a tensor to the
    host, torch.compile keeps it out of CUDA graphs.
    """
    op = _register(schema, kernel, fake, *[torch.Tag.cudagraph_unsafe] * reads_back)
    torch.library.register_vmap(op, vmap_rule(op, ()), lib=_LIBRARY)
    return lambda *args: kernel(*args) if _is_plain(args) else op(*args)


def define_differentiable(
    schema: str,
    kernel: Callable[..., Result],
    fake: Callable[..., Result],
    save: Callable[[Any, tuple[Any, ...], Result], None],
    backward: Callable[..., tuple[Tensor | None, ...]],
    by_channel: Sequence[str] = (),
) -> Callable[..., Result]:
    """Like `define`, for an op with a gradient.

    `save` and `backward` are an autograd.Function's `setup_context` and `backward`. If the op
    treats each channel on its own, `by_channel` names its [rows, channels] arguments.
    """
    op = _register(schema, kernel, fake)
    places = [i for i, argument in enumerate(op._schema.arguments) if argument.name in by_channel]

    def below_autograd(*args: Any) -> Result:
        with torch._C._AutoDispatchBelowAutograd():
            return op(*args)

    def with_autograd(run: Callable[..., Result]) -> Callable[..., Result]:
        def forward(ctx: Any, *args: Any) -> Result:
            out = run(*args)
            save(ctx, args, out)
            return out

        recorded = _function(op, forward=forward, backward=backward)
        # Plain tensors need none of the unwrapping that Function.apply adds to its base class's.
        apply = super(torch.autograd.Function, recorded).apply if run is kernel else recorded.apply

        def differentiable(*args: Any) -> Result:
            # In forward mode the Function raises, where the bare op would drop the tangent.
            if (
                torch.is_grad_enabled() and torch._C._any_requires_grad(*args)
            ) or forward_ad._current_level >= 0:
                return apply(*args)
            return run(*args)

        return differentiable

    direct, dispatched = with_autograd(kernel), with_autograd(below_autograd)

    def call(*args: Any) -> Result:
        if _is_plain(args):
            return direct(*args)
        if is_transformed():
            return transformable.apply(*args)
        return op(*args) if torch.compiler.is_compiling() else dispatched(*args)

    # torch.func needs a Function that wraps the op from outside and has `setup_context`. That kind
    # inspects its signature on every call, so plain autograd gets the cheaper kind.
    transformable = _function(
        op,
        forward=lambda *args: op(*args),
        setup_context=save,
        backward=backward,
        vmap=vmap_rule(call, places),
    )
    _LIBRARY.impl(op, dispatched, "Autograd")
    torch.library.register_vmap(op, vmap_rule(op, places), lib=_LIBRARY)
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
