"""Reads the tables in which a `torch.nn.Module` keeps its hooks and its tensors."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import nn
from torch.nn.modules import module as global_hooks
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

_MEMBER_TABLES = ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules")
_MODULE_INTERNALS = frozenset(vars(nn.Module()))


def hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    """The live tables of the hooks round a call: before it, after it, and those of backward."""
    forward = [module._forward_pre_hooks, module._forward_hooks]
    return [*forward, module._backward_pre_hooks, module._backward_hooks]


def global_hook_tables() -> list[dict[int, Any]]:
    """The live tables of the hooks that run round every module."""
    forward = [global_hooks._global_forward_pre_hooks, global_hooks._global_forward_hooks]
    return [*forward, global_hooks._global_backward_pre_hooks, global_hooks._global_backward_hooks]


def makes_weights(hook: Any) -> bool:
    """Whether a pre-hook only prepares the weights, as pruning and lazy modules do."""
    if isinstance(hook, (BasePruningMethod, SpectralNorm, WeightNorm)):
        return True
    owner, name = getattr(hook, "__self__", None), getattr(hook, "__name__", None)
    is_pygs = hasattr(owner, "_hook") and name == "initialize_parameters"
    return is_pygs or (isinstance(owner, LazyModuleMixin) and name == "_infer_parameters")


def has_pre_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks)


def has_backward_hooks(module: nn.Module) -> bool:
    return bool(module._backward_pre_hooks or module._backward_hooks)


def is_hooked(module: nn.Module) -> bool:
    """Whether a hook of its own, or a `forward` on the instance, sees its input or output."""
    if module._forward_hooks or has_backward_hooks(module) or "forward" in module.__dict__:
        return True
    return has_pre_hooks(module) and not all(map(makes_weights, pre_hooks(module)))


def is_observed(module: nn.Module) -> bool:
    """Like `is_hooked`, counting also the hooks that run round every module."""
    return is_hooked(module) or any(global_hook_tables())


def runs_bare(module: nn.Module) -> bool:
    """Whether a call runs the `forward` of its class, and nothing else."""
    return not (module._forward_pre_hooks or is_observed(module) or module._compiled_call_impl)


def run_pre_hooks(module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Runs a module's forward pre-hooks, and returns the arguments as they leave them."""
    for number, hook in list(module._forward_pre_hooks.items()):
        if number in module._forward_pre_hooks_with_kwargs:
            args, kwargs = hook(module, args, kwargs) or (args, kwargs)
        elif (changed := hook(module, args)) is not None:
            args = changed if isinstance(changed, tuple) else (changed,)
    return args, kwargs


def run_forward_hooks(module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
    """Runs a module's forward hooks, and returns the output as they leave it."""
    for number, hook in list(module._forward_hooks.items()):
        given = (args, kwargs) if number in module._forward_hooks_with_kwargs else (args,)
        changed = hook(module, *given, output)
        output = output if changed is None else changed
    return output


def child_table(module: nn.Module) -> dict[str, Any]:
    """The live table of a module's children. Unlike `children`, it lists a shared one twice."""
    return module._modules


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """The live table of a module's own parameters. It is quicker to read than an attribute."""
    return module._parameters


def share_members(module: nn.Module, source: nn.Module) -> None:
    """Makes `module` hold the parameters, buffers and children of `source`, under their names."""
    for table in _MEMBER_TABLES:
        vars(module)[table] = vars(source)[table]


def as_replica(source: nn.Module, holder: nn.Module) -> Any:
    """Returns `source`, or if `holder` is a replica of DataParallel, a copy with its members."""
    if holder._modules is source._modules:
        return source
    replica: Any = source._replicate_for_data_parallel()
    share_members(replica, holder)
    # A replica holds its copies of the parameters as plain attributes.
    vars(replica).update(getattr(holder, "_former_parameters", {}))
    return replica


def attribute_names(owner: Any) -> Iterable[str]:
    """The names of what an object holds: for a module, its tensors but not its children."""
    if not isinstance(owner, nn.Module):
        return list(vars(owner))
    own = [name for name in vars(owner) if name not in _MODULE_INTERNALS]
    return [*own, *owner._parameters, *owner._buffers]


def holds(owner: Any, name: str) -> bool:
    """Whether the attribute is the instance's own, and not its class's."""
    return name in vars(owner) or (isinstance(owner, nn.Module) and name in owner._buffers)


def is_saved_buffer(owner: Any, name: str) -> bool:
    is_buffer = isinstance(owner, nn.Module) and name in owner._buffers
    return is_buffer and name not in owner._non_persistent_buffers_set


def reset_attention(attention: nn.MultiheadAttention) -> None:
    attention.out_proj.reset_parameters()
    attention._reset_parameters()


def pre_hooks(module: nn.Module) -> Iterable[Callable[..., Any]]:
    return module._forward_pre_hooks.values()
