"""Defines ops, and picks for each call the shortest safe way to its kernel."""

from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar, cast

import torch

from oversquash_ext._compat.dispatch import bare_apply, below_autograd, is_eager, is_profiling
from oversquash_ext._compat.tracing import is_exporting_onnx, is_jit_tracing, is_transformed
from oversquash_ext._library.autograd import Derivatives, Grads, needs_autograd
from oversquash_ext._library.onnx import run_onnx_form
from oversquash_ext._library.signature import Signature
from oversquash_ext._library.vmap import Dims, vmap_rule

_LIBRARY = torch.library.Library("oversquash_ext", "DEF")
Args = ParamSpec("Args")
Result = TypeVar("Result")


def define(
    schema: str, kernel: Callable[..., Any], fake: Callable[..., Any], *, reads_back: bool = False
) -> Callable[..., Any]:
    """Registers an op, and returns the function to call it by.

    `fake` gives its output shapes without reading any data. If the op `reads_back` a tensor to the
    host, torch.compile keeps it out of CUDA graphs.
    """
    op = _register(schema, kernel, fake, (), *[torch.Tag.cudagraph_unsafe] * reads_back)
    name = schema.partition("(")[0]

    def call(*args: Any) -> Any:
        if is_eager(args) and not is_profiling():
            return kernel(*args)
        refuse_jit_trace()
        return run_onnx_form(name, args) if is_exporting_onnx() else op(*args)

    return call


def define_composite(schema: str, function: Callable[..., Any]) -> None:
    """Registers a function of other ops, by which TorchScript can call it and a trace record it."""
    _LIBRARY.impl(_LIBRARY.define(schema), function, "CompositeImplicitAutograd")


def define_differentiable(
    name: str,
    kernel: Callable[Args, Result],
    fake: Callable[..., Any],
    backward: Callable[..., Grads],
    jvp: Callable[..., Any],
    *,
    save: Callable[..., Sequence[Any]] | None = None,
    has_aux: bool = False,
    by_channel: Sequence[str] = (),
) -> Callable[Args, Result]:
    """Like `define`, for an op with `Derivatives`. The `Signature` of `kernel` gives its schema.

    If the op treats each channel on its own, `by_channel` names its [rows, channels] arguments.
    """
    signature, rules = Signature(kernel), Derivatives(backward, jvp, save, has_aux)
    flatten, taking_flat = signature.flatten, signature.taking_flat
    places = [signature.names.index(argument) for argument in by_channel]
    op = _register(name + signature.schema, taking_flat(kernel), taking_flat(fake), places)

    def call(*args: Any) -> Any:
        # On a small batch, the dispatcher takes longer than the kernel.
        if is_eager(args) and not is_profiling():
            return apply_kernel(*args) if needs_autograd(args) else run_kernel(*args)
        refuse_jit_trace()
        if torch.compiler.is_compiling():
            return run_onnx_form(name, args) if is_exporting_onnx() else op(*flatten(args))
        if is_transformed():
            return transformable.apply(*args)
        return recorded.apply(*args) if needs_autograd(args) else dispatch(*args)

    def dispatch(*args: Any) -> Any:
        with below_autograd():
            return op(*flatten(args))

    def dispatch_and_save(ctx: Any, *args: Any) -> Any:
        rules.setup_context(ctx, args, out := dispatch(*args))
        return out

    def on_autograd_key(*args: Any) -> Any:
        """Serves compiled and exported programs, which call `op` itself."""
        if is_eager(args):
            return apply_kernel(*args) if needs_autograd(args) else run_kernel(*args)
        if not needs_autograd(args):
            return dispatch(*args)
        if is_transformed():
            raise NotImplementedError(
                f"torch.func cannot differentiate {name} in a compiled or exported program. Use "
                "torch.autograd there, or apply the transform to the eager model."
            )
        return recorded.apply(*args)

    def vmap(info: Any, dims: Dims, *args: Any) -> Any:
        return vmap_rule(taking_flat(call), places)(info, flatten(dims), *flatten(args))

    run_kernel: Callable[..., Any] = kernel
    setup = rules.setup_context
    apply_kernel = bare_apply(rules.function(name, forward=kernel, setup_context=setup))
    # torch.func needs `setup_context`, with which `apply` inspects a signature on every call.
    transformable = rules.function(name, forward=dispatch, setup_context=setup, vmap=vmap)
    recorded = rules.function(name, forward=dispatch_and_save)
    _LIBRARY.impl(op, taking_flat(on_autograd_key), "Autograd")
    return cast(Callable[Args, Result], call)


def _register(
    schema: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    by_channel: Sequence[int],
    *tags: torch.Tag,
) -> Any:
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    op = getattr(torch.ops.oversquash_ext, name).default
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(op, fake, lib=_LIBRARY)
    torch.library.register_vmap(op, vmap_rule(op, by_channel), lib=_LIBRARY)
    return op


def refuse_jit_trace() -> None:
    if is_jit_tracing():
        raise ValueError(
            "torch.jit.trace would freeze the sizes of the example's graph, and give wrong results "
            "on others. Use torch.export, with dynamic_shapes for the sizes that vary."
        )
