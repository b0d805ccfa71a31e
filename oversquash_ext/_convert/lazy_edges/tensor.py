"""A tensor with a row for each edge, whose values are computed only when an op reads them."""

import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from oversquash_ext._compat import tensors
from oversquash_ext._compat.dispatch import bare_apply, watch
from oversquash_ext._compat.tracing import never_compiled
from oversquash_ext._convert.lazy_edges.expression import NoRule
from oversquash_ext._convert.lazy_edges.modes import recording
from oversquash_ext._convert.lazy_edges.tiles import vjp

if TYPE_CHECKING:
    from oversquash_ext._convert.lazy_edges.scope import Scope

_PROPERTIES = ["shape", "ndim", "dtype", "device", "layout", "is_cuda", "is_cpu", "is_sparse"]
_PROPERTIES += ["requires_grad", "grad_fn", "is_leaf", "is_nested", "is_meta", "is_mps"]
_METHODS = ["size", "dim", "ndimension", "numel", "nelement", "__len__", "element_size"]
_METHODS += ["is_floating_point", "is_complex", "get_device"]
_METADATA = {getattr(Tensor, name).__get__ for name in _PROPERTIES}
_METADATA |= {getattr(Tensor, name) for name in _METHODS}
_METADATA |= {torch.numel, torch.is_floating_point, torch.is_complex}
# Each asks for the gradient of its argument at this place.
_ASKS_FOR_GRADIENT = {Tensor.retain_grad: 0, Tensor.register_hook: 0, torch.autograd.grad: 1}


class Storage:
    """The values that a lazy tensor shares with its views. `compute` makes them, once."""

    shape: Sequence[int]
    real: Tensor | None = None
    is_changed: Callable[[], bool] | None = None
    is_bypassed = False  # Some result depends on it without reading it.

    def __init__(self, compute: Callable[[], Tensor], is_index: bool = False) -> None:
        self.compute, self.is_index = compute, is_index
        self.members: list[weakref.ref[LazyTensor]] = []

    def set(self, real: Tensor) -> None:
        self.real, self.is_changed = real, watch(real) if self.is_index else None

    def live_members(self) -> list["LazyTensor"]:
        return [own for member in self.members if (own := member()) is not None]


class LazyTensor(Tensor):
    """Stands for a tensor. Ops with a rule work on its `form`, and any other gets the real tensor.

    Without a form it is real from the start, and only lets the rules see the ops on it.
    """

    scope: "Scope"
    storage_of: Storage
    form: Any
    as_view: Callable[[Tensor], Tensor] | None
    is_whole: bool  # It holds all the values of its storage, in their order.
    computed: Tensor | None
    node: Any  # the grad_fn that we gave it

    @staticmethod
    def of(
        scope: "Scope",
        storage: Storage,
        form: Any,
        shape: Sequence[int],
        dtype: torch.dtype,
        as_view: Callable[[Tensor], Tensor] | None = None,
    ) -> "LazyTensor":
        if as_view is None:
            storage.shape = shape
        if storage.real is not None and as_view is None:
            tensor = tensors.with_storage_of(LazyTensor, storage.real)
        else:
            tensor = tensors.without_storage(LazyTensor, shape, dtype, scope.device)
        vars(tensor).update(
            scope=scope, storage_of=storage, form=form, as_view=as_view, computed=None, node=None
        )
        tensor.is_whole = as_view is None
        storage.members.append(weakref.ref(tensor))
        return tensor

    @property
    def is_symbolic(self) -> bool:
        """Whether the form still tells the values. An index may be read, and stay symbolic."""
        storage = self.storage_of
        if self.form is None or storage.real is None:
            return self.form is not None
        if storage.is_changed is None or storage.is_changed():
            self.form = None
        return self.form is not None

    def materialize(self) -> Tensor:
        storage = self.storage_of
        with tensors.without_subclass_overrides():
            history, has_gradient = self.grad_fn, self.requires_grad
        if self.computed is None:
            with self.scope.outside_checkpoints(), recording(has_gradient):
                if storage.real is None:
                    storage.set(storage.compute())
                assert storage.real is not None
                self.computed = storage.real if self.as_view is None else self.as_view(storage.real)
            if not storage.is_index:
                self.form = None
        if history is not self.node and not tensors.is_in_function_forward():
            with recording(True):  # Code that we cannot see has changed it in place.
                self.computed, self.node = _Adopted.apply(self, [self.computed]), history
        return self.computed

    def link(self, recompute: Callable[..., Tensor], leaves: Sequence[Tensor]) -> None:
        """Makes it `recompute(*leaves)` to autograd.

        A custom autograd.Function or a scripted function takes the tensor as it is, and would
        otherwise lose the gradient.
        """
        if leaves and torch.is_grad_enabled():
            with tensors.without_subclass_overrides():
                _link(self, recompute, *leaves)
                self.node = self.grad_fn

    @classmethod
    @never_compiled
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA:
            own = args[0] if args[0].computed is None else args[0].computed
            with tensors.without_subclass_overrides():
                return func(own, *args[1:], **kwargs)
        found = lazy_tensors_in([*args, *kwargs.values()])
        scope = next((own.scope for own in found if own.scope.is_open), found[0].scope)
        try:
            return scope.by_rule(func, args, kwargs, found)
        except NoRule:
            pass
        if func in _ASKS_FOR_GRADIENT and len(args) > (place := _ASKS_FOR_GRADIENT[func]):
            _check_not_bypassed(lazy_tensors_in([args[place]]))
        return scope.on_real_tensors(func, args, kwargs, found)

    @classmethod
    @never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        """Serves scripted functions and C++, which bypass `__torch_function__`."""
        found = lazy_tensors_in([*args, *(kwargs or {}).values()])
        with torch.overrides.enable_reentrant_dispatch():
            reals = {id(own): own.scope.read(own, func) for own in found}
        given, options = replaced((args, kwargs or {}), lambda own: reals[id(own)])
        out = func(*given, **options)
        if not tensors.mutates_arguments(func):
            return out
        changed = [own for own in found if reals[id(own)] is out]
        if changed:
            torch.autograd.graph.increment_version(out)
        return changed[0] if changed else out


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: LazyTensor, recompute: Any, *leaves: Tensor) -> Tensor:
        ctx.recompute, ctx.leaves = recompute, leaves
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        places = range(len(ctx.leaves))
        return None, None, *vjp(lambda *own: [ctx.recompute(*own)], ctx.leaves, [grad], places)


_link = bare_apply(_Recomputed)


class _Adopted(torch.autograd.Function):
    """Gives the real values the history of their lazy tensor."""

    @staticmethod
    def forward(ctx: Any, tensor: LazyTensor, real: list[Tensor]) -> Tensor:
        return real[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def _check_not_bypassed(found: list[LazyTensor]) -> None:
    for tensor in found:
        if tensor.storage_of.is_bypassed:
            raise RuntimeError(
                f"{tensor.scope.label} has already used this per-edge tensor without computing it, "
                "so no gradient would reach it. Call retain_grad() on it as soon as it is made, "
                "which computes it, or take this gradient after oversquash_ext.restore(model)."
            )


def lazy_tensors_in(values: Any) -> list[LazyTensor]:
    found = []
    for value in values:
        if type(value) is LazyTensor:
            found.append(value)
        elif isinstance(value, (tuple, list, dict)):
            found += lazy_tensors_in(value.values() if isinstance(value, dict) else value)
        elif type(value) is slice:
            found += lazy_tensors_in((value.start, value.stop, value.step))
    return found


def replaced(value: Any, replace: Callable[[LazyTensor], Tensor]) -> Any:
    """Replaces the lazy tensors in `value`. A container without any stays the same object."""
    if type(value) is LazyTensor:
        return replace(value)
    if not lazy_tensors_in([value]):
        return value
    if type(value) in (tuple, list):
        return type(value)([replaced(own, replace) for own in value])
    if type(value) is dict:
        return {key: replaced(own, replace) for key, own in value.items()}
    return tensors.tree_map_only(LazyTensor, replace, value)


def is_unread(value: Any) -> bool:
    return isinstance(value, LazyTensor) and value.storage_of.real is None
