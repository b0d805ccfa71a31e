"""The one way in for all functions, from Python and from TorchScript."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from oversquash_ext import _library
from oversquash_ext._compat.dispatch import is_plain
from oversquash_ext._compat.tracing import is_jit_tracing
from oversquash_ext._native import MAX_COUNT, binary
from oversquash_ext.ops._rows import FLOAT_TYPES
from oversquash_ext.torch_scatter._fused import fused
from oversquash_ext.torch_scatter._general import LEAST_SORTED_WIDTH, general, sum_with_torch
from oversquash_ext.torch_scatter._request import Request

_INDEX_TYPES = (torch.int64, torch.int32)
# A vector of these is summed sooner than its index is sorted.
_TORCH_SUMS = (torch.float32, torch.int64, torch.float64, torch.int32)
# Up to this many narrow rows, sorting them takes less time than the checks of `general`.
_FEW_ROWS = 1000


def run(
    family: str,
    kind: str,
    src: Tensor,
    index: Tensor,
    dim: int,
    out: Tensor | None,
    size: int | None,
    option: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Returns the result, and the places of an extreme. Only the `scatter` family reads `dim`."""
    if not torch.jit.is_scripting():  # type: ignore[attr-defined]
        return torch_scatter(family, kind, src, index, dim, out, size, option)
    return through_op(family, kind, src, index, dim, out, size, option)


def run_on_floats(
    kind: str,
    src: Tensor,
    index: Tensor,
    dim: int,
    out: Tensor | None,
    size: int | None,
    eps: float,
) -> Tensor:
    if not src.is_floating_point():
        raise ValueError(f"scatter_{kind} needs a floating-point src")
    return run("scatter", kind, src, index, dim, out, size, eps)[0]


def through_op(
    family: str,
    kind: str,
    src: Tensor,
    index: Tensor,
    dim: int,
    out: Tensor | None,
    size: int | None,
    option: float,
) -> tuple[Tensor, Tensor]:
    found, places = torch.ops.oversquash_ext.torch_scatter(
        family, kind, src, index, dim, out, size, option
    )
    return found if out is None else out.copy_(found), places


def torch_scatter(
    family: str,
    kind: str,
    src: Tensor,
    index: Tensor,
    dim: int,
    out: Tensor | None,
    size: Any,
    option: float,
) -> tuple[Tensor, Any]:
    if out is None and (found := _shortcut(family, kind, src, index, dim, size, option)):
        return found
    arguments = family, kind, src, index, dim, out, size, option
    if not torch.compiler.is_compiling() and has_torch_function((src, index, out)):
        return handle_torch_function(torch_scatter, (src, index, out), *arguments)
    if is_jit_tracing() and (family != "scatter" or kind not in ("sum", "mean")):
        return through_op(*arguments)
    return general(Request(family, kind, option), src, index, dim, out, size)


def _shortcut(
    family: str, kind: str, src: Tensor, index: Tensor, dim: int, size: Any, option: float
) -> tuple[Tensor, Any] | None:
    """Serves the commonest call, on the rows of a CPU tensor. Gives None for any other."""
    if not (
        is_plain(src)
        and type(index) is Tensor
        and src.is_cpu
        and index.is_cpu
        and index.dim() == 1
        and index.dtype in _INDEX_TYPES
        and (size is None or (type(size) is int and 0 <= size <= MAX_COUNT))
        and (shape := src.shape)
        and (dim == 0 or dim == -len(shape))
    ):
        return None
    is_csr, count = family == "csr", shape[0]
    if kind == "sum" and not is_csr and shape == index.shape and src.dtype in _TORCH_SUMS:
        return sum_with_torch(kind, src, index, 0, None, size, "dim_size"), None
    if src.dtype not in FLOAT_TYPES:
        return None
    is_narrow = count > _FEW_ROWS and src.numel() < count * LEAST_SORTED_WIDTH
    if is_narrow and family == "scatter" and kind in ("sum", "mean"):
        return None
    if kind == "gather":
        size, count = count, -1 if is_csr else index.numel()
    groups = binary.host_groups(index.contiguous(), is_csr, count, -1 if size is None else size)
    if groups is None or (is_csr and size is not None and groups.size != size):
        return None
    return fused(family, kind, option, src, groups)


def _scripted(
    family: str, kind: str, src: Tensor, index: Tensor, dim: int, out: Tensor | None, *others: Any
) -> tuple[Tensor, Tensor]:
    """Changes no argument, so that TorchScript may reorder it."""
    start = None if out is None else out.clone()
    found, places = torch_scatter(family, kind, src, index, dim, start, *others)
    return found, index.new_empty(0) if places is None else places


_library.define_composite(
    "torch_scatter(str family, str kind, Tensor src, Tensor index, int dim, Tensor? out, "
    "SymInt? size, float option) -> (Tensor, Tensor)",
    _scripted,
)
