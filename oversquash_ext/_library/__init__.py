"""Registers ops with torch, so that autograd, torch.compile and torch.func all see them."""

from oversquash_ext._compat.dispatch import is_eager
from oversquash_ext._library.autograd import Grads, Needs, bilinear_jvp, keep
from oversquash_ext._library.onnx import onnx_form
from oversquash_ext._library.register import (
    define,
    define_composite,
    define_differentiable,
    refuse_jit_trace,
)

__all__ = [
    "Grads",
    "Needs",
    "bilinear_jvp",
    "define",
    "define_composite",
    "define_differentiable",
    "is_eager",
    "keep",
    "onnx_form",
    "refuse_jit_trace",
]
