"""Ops that treat each element on its own."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from oversquash_ext._convert.lazy_edges.expression import Expr, Index, NoRule, apply, cast
from oversquash_ext._convert.lazy_edges.forms import Ends, lazy_edge_index, lazy_rows
from oversquash_ext._convert.lazy_edges.scope import Scope
from oversquash_ext._convert.lazy_edges.tensor import LazyTensor
from oversquash_ext._convert.rules.common import (
    broadcast_operands,
    call_on_rows,
    for_each_part,
    is_dense,
    is_lazy,
    pieces_of,
    row_wise,
    rule,
    stand_in,
)
from oversquash_ext.ops._rows import as_dtype

_ARITHMETIC = {
    **dict.fromkeys(["add", "__radd__"], ("add", operator.add)),
    **dict.fromkeys(["sub", "subtract", "__rsub__"], ("sub", operator.sub)),
    **dict.fromkeys(["mul", "multiply", "__rmul__"], ("mul", operator.mul)),
    **dict.fromkeys(
        ["div", "divide", "true_divide", "__rdiv__", "__rtruediv__"], ("div", operator.truediv)
    ),
}
# The options with which the kernels have each activation.
_ACTIVATIONS: dict[str, dict[str, Any]] = {
    **{name: {} for name in ("relu", "silu", "tanh", "sigmoid")},
    "elu": {"alpha": 1.0},
    "gelu": {"approximate": "none"},
    "softplus": {"beta": 1.0, "threshold": 20.0},
}


@rule(" ".join(_ARITHMETIC), in_place=True, is_pointwise=True)
def arithmetic(scope: Scope, func: Any, *args: Any, **kwargs: Any) -> Tensor:
    if kwargs or len(args) != 2:
        return any_pointwise(scope, func, *args, **kwargs)
    op, function = _ARITHMETIC[func.__name__]
    operands = broadcast_operands(args[::-1] if func.__name__.startswith("__r") else args)
    if not all(isinstance(own, (Tensor, int, float)) for own in args):
        return any_pointwise(scope, func, *args)
    _leave_listed_indices(scope, args)
    dtypes = {own.dtype for own in args if isinstance(own, Tensor)}
    dtype = dtypes.pop() if len(dtypes) == 1 else torch.result_type(*stand_in(args))
    if not dtype.is_floating_point:  # The algebra of lowering is that of one type of floats.
        return any_pointwise(scope, func, *args)

    def build(*given: Any) -> Expr:
        return apply(op, function, *(_promoted(own, dtype) for own in given))

    return lazy_rows(scope, for_each_part(scope, build, operands))


def _promoted(operand: Any, dtype: torch.dtype) -> Any:
    if isinstance(operand, Tensor) and not (operand.dim() == 0 and operand.is_floating_point()):
        return as_dtype(operand, dtype)
    return cast(operand, dtype) if isinstance(operand, Expr) else operand


@rule("neg negative __neg__", in_place=True, is_pointwise=True)
def negative(scope: Scope, func: Any, tensor: Tensor) -> Tensor:
    if not tensor.is_floating_point():
        return any_pointwise(scope, func, tensor)
    return row_wise(scope, "mul", operator.mul, tensor, -1.0)


@rule(" ".join(_ACTIVATIONS), in_place=True, is_pointwise=True)
def activation(scope: Scope, func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    usual = _ACTIVATIONS[func.__name__]
    given = {**usual, **dict(zip(usual, args, strict=False)), **kwargs}
    if given != usual or len(args) > len(usual) or not tensor.is_floating_point():
        return any_pointwise(scope, func, tensor, *args, **kwargs)
    return row_wise(scope, "activation", func, tensor, option=(func.__name__, 0.0))


@rule("leaky_relu", in_place=True, is_pointwise=True)
def leaky_relu(scope: Scope, func: Any, tensor: Tensor, negative_slope: float = 0.01) -> Tensor:
    slope = float(negative_slope)
    return row_wise(
        scope,
        "activation",
        lambda rows: functional.leaky_relu(rows, slope),
        tensor,
        option=("leaky_relu", slope),
    )


@rule(
    "abs absolute acos acosh addcdiv addcmul arccos arcsin arctan arctan2 asin asinh atan atan2 "
    "atanh bitwise_and bitwise_or bitwise_xor ceil celu clamp clamp_max clamp_min clip copysign "
    "cos cosh deg2rad erf erfc exp exp2 expit expm1 floor floor_divide fmax fmin fmod frac ge gt "
    "greater hardshrink hardsigmoid hardswish hardtanh heaviside hypot isclose isfinite isinf "
    "isnan le lerp less lgamma log log10 log1p log2 logaddexp logical_and logical_or logical_xor "
    "logit logsigmoid lt masked_fill maximum minimum mish nan_to_num pow rad2deg reciprocal relu6 "
    "remainder round rsqrt selu sgn sign sin sinc sinh softshrink softsign sqrt square tan "
    "tanhshrink threshold trunc xlogy __and__ __or__ __xor__ __pow__ __rpow__ __floordiv__ "
    "__rfloordiv__ __mod__ __rmod__ __lt__ __le__ __gt__ __ge__",
    in_place=True,
    is_pointwise=True,
)
def any_pointwise(scope: Scope, func: Any, *args: Any, **kwargs: Any) -> Tensor:
    _leave_listed_indices(scope, args)
    return call_on_rows(scope, "pointwise", func, args, kwargs)


def _leave_listed_indices(scope: Scope, args: Any) -> None:
    """Arithmetic on a list of node numbers is cheap, and what follows may need its values."""
    if not scope.has_pairs and any(is_lazy(own) and own.storage_of.is_index for own in args):
        raise NoRule


@rule("where", is_pointwise=True)
def where(scope: Scope, func: Any, *args: Any, **kwargs: Any) -> Tensor:
    if len(args) + len(kwargs) != 3:
        raise NoRule
    return any_pointwise(scope, func, *args, **kwargs)


@rule("eq ne not_equal __eq__ __ne__", is_pointwise=True)
def equality(scope: Scope, func: Any, left: Any, right: Any) -> Tensor:
    """Knows the mask of the self loops, which a graph can answer for itself."""
    _leave_listed_indices(scope, (left, right))
    is_equal = "eq" in func.__name__ and "not" not in func.__name__
    if not isinstance(right, (Tensor, int, float)):
        raise NoRule

    def compare(*given: Any) -> Any:
        are_ends = all(isinstance(own, Index) for own in given) and given[0].end != given[1].end
        op = "pointwise" if not are_ends else "is_loop" if is_equal else "is_no_loop"
        return apply(op, operator.eq if is_equal else operator.ne, *given)

    return lazy_rows(scope, for_each_part(scope, compare, broadcast_operands([left, right])))


@rule("__invert__ logical_not bitwise_not", is_pointwise=True)
def invert(scope: Scope, func: Any, mask: Tensor) -> Tensor:
    opposite = {"is_loop": "is_no_loop", "is_no_loop": "is_loop"}
    pieces = pieces_of(scope, mask)
    return lazy_rows(scope, [apply(opposite.get(own.op, "pointwise"), func, own) for own in pieces])


@rule("to type type_as float double half bfloat16 long int bool cpu cuda")
def convert(scope: Scope, func: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = stand_in((args, kwargs))
    if not is_lazy(tensor):
        return func(tensor, *args, **kwargs)
    empty = torch.empty(0, dtype=tensor.dtype, device=scope.device)
    out = func(empty, *args, **kwargs)
    if out is empty or not isinstance(out, Tensor):
        return tensor if out is empty else out
    if out.device != empty.device or out.dtype == empty.dtype:
        raise NoRule
    is_index = out.dtype in (torch.int32, torch.int64)
    if isinstance(tensor.form, Ends):
        if not is_index:
            raise NoRule
        return lazy_edge_index(scope, tensor.form, out.dtype)
    return lazy_rows(
        scope,
        [
            Index(own.part, own.end, out.dtype, own.tail)
            if is_index and isinstance(own, Index)
            else cast(own, out.dtype)
            for own in pieces_of(scope, tensor)
        ],
    )


@rule("contiguous", is_pointwise=True)
def contiguous(scope: Scope, func: Any, tensor: LazyTensor) -> Tensor:
    """A strided view gives a copy, and any other tensor itself."""
    return tensor if is_dense(tensor) else clone(scope, func, tensor)


@rule("clone", is_pointwise=True)
def clone(scope: Scope, func: Any, tensor: LazyTensor) -> Tensor:
    if isinstance(tensor.form, Ends):
        return lazy_edge_index(scope, tensor.form, tensor.dtype)
    return lazy_rows(scope, pieces_of(scope, tensor))
