"""Brings tensors into the form that kernels read: rows of adjacent elements."""

import math

import torch
from torch import Tensor

FLOAT_TYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


def as_matrix(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.reshape(x.size(0), math.prod(x.shape[1:]))


def shaped_like_rows_of(matrix: Tensor, x: Tensor) -> Tensor:
    return matrix if x.dim() == 2 else matrix.reshape(matrix.size(0), *x.shape[1:])


def dense_rows(x: Tensor) -> Tensor:
    """Copies only where the elements of a row lie apart: kernels take any stride between rows."""
    if x.dim() != 2 or x.stride(1) == 1:
        return x
    if x.stride(0) == 0:  # The gradient of a sum: one row stands for all.
        return x[:1].contiguous().expand_as(x)
    return x.contiguous()


def aligned_rows(x: Tensor) -> Tensor:
    """`dense_rows` that also start on 16 bytes, given a width that allows it."""
    if x.is_contiguous() and x.data_ptr() % 16 == 0:
        return x
    x = dense_rows(x)
    if (x.data_ptr() | x.stride(0) * x.element_size()) % 16 == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def as_dtype(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)`, without the microseconds that it takes to do nothing."""
    return x if x.dtype == dtype else x.to(dtype)


def promoted(*tensors: Tensor) -> list[Tensor]:
    dtype = tensors[0].dtype
    for tensor in tensors[1:]:
        if tensor.dtype != dtype:
            dtype = torch.promote_types(dtype, tensor.dtype)
    return [as_dtype(tensor, dtype) for tensor in tensors]


def empty_like(x: Tensor) -> Tensor:
    """A contiguous tensor of the shape of `x`, in half the time of `x.new_empty(x.shape)`."""
    return torch.empty_like(x, memory_format=torch.contiguous_format)


def dense_vector(values: Tensor | None) -> Tensor | None:
    return None if values is None else values.contiguous()
