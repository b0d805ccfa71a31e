"""A tensor with a row for each pair, whose values are computed only when an op reads them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from oversquash_ext._compat.tensors import (
    tree_leaves,
    tree_map_only,
    without_storage,
    without_subclass_overrides,
)
from oversquash_ext._compat.tracing import is_traced

# For an op of torch, what to call in its place. A rule that does not apply returns NotImplemented.
Rules = Mapping[Callable[..., Any], Callable[..., Any]]

_PROPERTIES = ("shape", "ndim", "dtype", "device", "layout", "is_cuda", "is_cpu", "is_sparse")
_METHODS = ("size", "dim", "numel", "__len__", "is_floating_point")
_METADATA = {getattr(Tensor, name).__get__ for name in (*_PROPERTIES, "requires_grad", "grad_fn")}
_METADATA |= {getattr(Tensor, name) for name in _METHODS}


class LazyTensor(Tensor):
    """Answers questions about its shape and type. An op without a rule gets the real tensor."""

    compute: Callable[[], Tensor]
    rules: Rules
    computed: Tensor | None

    def materialize(self) -> Tensor:
        if self.computed is None:
            self.computed = self.compute()
        return self.computed

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA and args[0].computed is None:
            with without_subclass_overrides():
                return func(*args, **kwargs)
        leaves = tree_leaves([args, kwargs])
        rule = next(leaf for leaf in leaves if isinstance(leaf, LazyTensor)).rules.get(func)
        out = NotImplemented if rule is None else rule(*args, **kwargs)
        return _on_real_tensors(func, args, kwargs) if out is NotImplemented else out

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        """Serves scripted functions and C++, which bypass `__torch_function__`."""
        return _on_real_tensors(func, args, kwargs or {})


def _on_real_tensors(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs = tree_map_only(LazyTensor, LazyTensor.materialize, (args, kwargs))
    return func(*args, **kwargs)


def lazy_tensor(
    compute: Callable[[], Tensor],
    shape: Callable[[], Sequence[int]],
    inputs: Sequence[Tensor],
    rules: Rules,
) -> Tensor:
    """Stands for `compute()`, which reads `inputs`, and has the dtype and device of the first.

    It is computed at once if a tracer or autograd must see that: a custom autograd.Function would
    bypass the subclass, and lose the gradient.
    """
    if is_traced() or (torch.is_grad_enabled() and any(own.requires_grad for own in inputs)):
        return compute()
    tensor: LazyTensor = without_storage(LazyTensor, shape(), inputs[0])
    tensor.compute, tensor.rules, tensor.computed = compute, rules, None
    return tensor


def is_unread(value: Any) -> bool:
    return isinstance(value, LazyTensor) and value.computed is None
