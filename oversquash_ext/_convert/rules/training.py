"""Dropout and BatchNorm on messages.

On listed edges, training computes the messages and runs torch's own op, with its random stream.
"""

from functools import reduce as fold
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from oversquash_ext._convert.lazy_edges.algebra import plus, terms_of, times
from oversquash_ext._convert.lazy_edges.expression import Data, Expr, Gather, NoRule, apply, cast
from oversquash_ext._convert.lazy_edges.forms import lazy_rows
from oversquash_ext._convert.lazy_edges.parts import AllPairs
from oversquash_ext._convert.lazy_edges.scope import Scope
from oversquash_ext._convert.lazy_edges.tensor import LazyTensor, lazy_tensors_in
from oversquash_ext._convert.rules.channels import reduce_all
from oversquash_ext._convert.rules.common import pieces_of, rule
from oversquash_ext.reference import accumulator


@rule("dropout", in_place=True, is_pointwise=True)
def dropout(
    scope: Scope, func: Any, tensor: LazyTensor, p: float = 0.5, training: bool = True
) -> Tensor:
    if not 0 <= p < 1:
        raise NoRule
    if p == 0 or not training:
        return tensor
    if not scope.has_pairs or not tensor.is_floating_point():
        raise NoRule
    return lazy_rows(
        scope, [times(own, _dropout_factors(scope, own, p)) for own in pieces_of(scope, tensor)]
    )


def _dropout_factors(scope: Scope, expr: Expr, rate: float) -> Expr:
    """A pair's fate is a hash of a random key at each of its ends, so any pass finds it again."""
    part, dtype = expr.part, expr.dtype
    if not isinstance(part, AllPairs):
        if scope.counts_pairs(part.count):
            raise NoRule
        ones = torch.ones(part.count, *expr.tail, dtype=dtype, device=part.device)
        return Data(part, functional.dropout(ones, rate))
    keys = torch.randint(
        -(2**31), 2**31, (2, scope.nodes, *expr.tail), dtype=torch.int32, device=part.device
    )
    lowest_kept = min(round(rate * 2**32), 2**32 - 1) - 2**31

    def factors(source_key: Tensor, target_key: Tensor) -> Tensor:
        mixed = source_key + target_key
        for shift, odd in ((16, 0x7FEB352D), (15, 0x46CA68B5)):
            mixed.bitwise_xor_(mixed >> shift).mul_(odd)
        return (mixed >= lowest_kept).to(dtype).div_(1 - rate)

    return apply(
        "dropout", factors, *(Gather(part, keys[end, : part.sizes[end]], end) for end in (0, 1))
    )


@rule("batch_norm")
def batch_norm(
    scope: Scope,
    func: Any,
    tensor: LazyTensor,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    given = [running_mean, running_var, weight, bias]
    if func is not functional.batch_norm or lazy_tensors_in(given) or tensor.dim() < 2:
        raise NoRule
    channels, rows, dtype = tensor.size(1), tensor.numel() // tensor.size(1), tensor.dtype
    if (
        any(own is not None and own.shape != (channels,) for own in given)
        or not dtype.is_floating_point
    ):
        raise NoRule
    if (not scope.has_pairs or rows < 2) if training else running_mean is None:
        raise NoRule
    wide, shape = accumulator(dtype), (channels, *[1] * (tensor.dim() - 2))
    # The gradients of the three passes nearly cancel, so they meet in the wide type.
    pieces = [fold(plus, terms_of(cast(own, wide))) for own in pieces_of(scope, tensor)]

    def mean_of(values: list[Expr]) -> Tensor:
        return reduce_all(scope, values, "sum").reshape(channels, -1).sum(1) / rows

    mean = mean_of(pieces) if training else running_mean.to(wide)
    centred = [plus(own, -mean.view(shape)) for own in pieces]
    variance = (
        mean_of([apply("pointwise", torch.square, own) for own in centred])
        if training
        else running_var.to(wide)
    )
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight.to(wide))
    outs = [times(own, scale.view(shape)) for own in centred]
    outs = outs if bias is None else [plus(own, bias.to(wide).view(shape)) for own in outs]
    out = lazy_rows(scope, [cast(own, dtype) for own in outs])
    if training and running_mean is not None:
        for running, value in ((running_mean, mean), (running_var, variance * (rows / (rows - 1)))):
            running.data.lerp_(value.detach().to(running.dtype), momentum)
    return out
