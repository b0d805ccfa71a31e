"""Talks to torch.compile, torch.export and torch.func."""

import ctypes
from collections.abc import Callable
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

# Tells the compiler a fact about sizes that it cannot know yet, and checks it at run time.
assume = torch._check
# Checks a bool tensor without a graph break, and without waiting for a GPU.
assert_on_device = torch._assert_async
# Whether the call runs under a transform of torch.func.
is_transformed = torch._C._are_functorch_transforms_active
is_jit_tracing: Callable[[], bool] = torch.jit.is_tracing  # type: ignore[attr-defined]


def is_traced() -> bool:
    """Whether the tensors made now belong to a compiler or a transform, and must not outlive it."""
    if torch.compiler.is_compiling() or is_transformed():
        return True
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def is_mapped(tensor: torch.Tensor) -> bool:
    """Whether a tensor has another value for each sample of an uncompiled `vmap`."""
    functorch = torch._C._functorch
    while not torch.compiler.is_compiling() and functorch.is_functorch_wrapped_tensor(tensor):
        if functorch.is_batchedtensor(tensor):
            return True
        tensor = functorch.get_unwrapped(tensor)
    return False


def unbacked_size(at_least: int = 0) -> Any:
    """Returns a count that only the data can tell, for the shape function of an op.

    The public `new_dynamic_size` would break the graph unless it is compiled with fullgraph=True.
    """
    from torch._library import fake_impl

    context = torch.library.get_ctx()
    shapes = getattr(context, "_shape_env", None)
    if shapes is None or not hasattr(fake_impl, "allocate_size"):
        return context.new_dynamic_size(min=at_least)
    return fake_impl.allocate_size(shapes, at_least)


def runs_while_tracing(function: Function) -> Function:
    """Makes torch.compile call a function instead of tracing it, and keep its result.

    This is `torch.compiler.assume_constant_result`, which takes a second to import.
    """
    vars(function)["_dynamo_marked_constant"] = True
    return function


@runs_while_tracing
def may_break_graph() -> bool:
    """Whether the running compiler would take a graph break. With fullgraph it would not."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    tracer = InstructionTranslator.current_tx()
    return not (tracer.one_graph or tracer.export or tracer.error_on_graph_break)


@runs_while_tracing
def is_exporting_onnx() -> bool:
    """Whether `torch.onnx.export` is tracing. Asked directly, its strict tracer always says no."""
    return torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export()


def never_compiled(function: Function) -> Function:
    """Keeps torch.compile off a function that uncompiled code calls, and off all that it calls.

    This is `torch.compiler.disable`, which takes a second to import.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def object_at(address: int) -> Any:
    """Undoes `id`, for a function that `runs_while_tracing`: torch 2.11 hands it only constants.

    The caller must hold the object.
    """
    return ctypes.cast(address, ctypes.py_object).value


def record(log: list[Any], value: Any, place: int | None = None) -> None:
    """Appends `value` or puts it at `place`, even where compiled code is checkpointed.

    There the compiler refuses side effects, since the replay skips them.
    """
    if torch.compiler.is_compiling():
        from torch._dynamo import utils

        if hasattr(utils, "_disable_side_effect_safety_checks_for_current_subtracer"):
            utils._disable_side_effect_safety_checks_for_current_subtracer(_put, log, value, place)
            return
    _put(log, value, place)


def _put(log: list[Any], value: Any, place: int | None) -> None:
    if place is None:
        log.append(value)
    else:
        log[place] = value
