"""Makes lazy tensors of matrices, and says what became of a layer's ops on them."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from oversquash_ext._convert.lazy_edges.expression import NoRule
from oversquash_ext._convert.lazy_edges.methods import Method
from oversquash_ext._convert.lazy_edges.modes import without_autocast
from oversquash_ext._convert.lazy_edges.scope import Scope, _describe
from oversquash_ext._convert.lazy_edges.tensor import LazyTensor, Storage
from oversquash_ext._convert.padded.matrices import Given, Matrix, Table, entries_of

SUMS = Method(0, "sums within each graph", "n d")
PRODUCT = Method(1, "a product with a real matrix", "n² d")
# A recurrence, such as Chebyshev's, doubles the parts at every step.
_MOST_PARTS = 200


class MatrixScope(Scope):
    def check_count(self, count: int, func: Any = None) -> None:
        culprit = _describe(func or self._reader)
        assert self.max_pairs is not None
        if count > self.max_pairs:
            raise too_large(self.label, culprit, count, self.max_pairs)
        self.stopped_by = self.stopped_by or (culprit if count else None)


def too_large(label: str, culprit: str, count: int, max_pairs: int) -> ValueError:
    return ValueError(
        f"{label} needs the real matrix of all pairs, for {culprit}, and {count:,} entries exceed "
        f"max_pairs={max_pairs:,}. Write that step with products and sums of the matrix, use "
        "smaller batches, or raise max_pairs if memory allows."
    )


def lazy_matrix(
    scope: Scope,
    matrix: Matrix,
    shape: Sequence[int],
    dtype: torch.dtype,
    layout: torch.layout = torch.strided,
) -> LazyTensor:
    """`layout` is that of the real tensor, which an op without a rule gets."""
    if not torch.is_grad_enabled():
        matrix = matrix.mapped(lambda own: own.detach() if own.requires_grad else own)
    storage = Storage(_computing(scope, matrix, shape, dtype, layout))
    return _linked(LazyTensor.of(scope, storage, matrix, shape, dtype))


def lazy_view(
    base: LazyTensor, matrix: Matrix, shape: Sequence[int], view: Callable[[Tensor], Tensor]
) -> LazyTensor:
    if base.requires_grad and not torch.is_grad_enabled():
        raise NoRule
    before = base.as_view

    def as_view(real: Tensor) -> Tensor:
        real = real.to_dense()  # A sparse tensor has few views.
        return view(real if before is None else before(real))

    if before is not None:  # `reshape` and `contiguous` copy what is not contiguous.
        whole = torch.empty(base.storage_of.shape, device="meta")
        if as_view(whole).untyped_storage() is not whole.untyped_storage():
            return lazy_matrix(base.scope, matrix, shape, base.dtype)
    return _linked(LazyTensor.of(base.scope, base.storage_of, matrix, shape, base.dtype, as_view))


def assign(tensor: LazyTensor, matrix: Matrix) -> LazyTensor:
    """Changes a lazy tensor in place, unless a view shares its values."""
    if tensor.as_view is not None or len(tensor.storage_of.live_members()) > 1:
        raise NoRule
    if tensor.requires_grad and not torch.is_grad_enabled():
        raise NoRule
    tensor.storage_of.compute = _computing(tensor.scope, matrix, tensor.shape, tensor.dtype)
    tensor.form = matrix
    return _linked(tensor)


def matrix_of(tensor: Any) -> Matrix:
    """Returns the form of a lazy tensor, if that can multiply."""
    form = getattr(tensor, "form", None)
    if not isinstance(form, Matrix) or (isinstance(form, Table) and not form.can_multiply):
        raise NoRule
    return form


def is_of_pairs(matrix: Matrix) -> bool:
    return any(isinstance(own, Table) and own.is_of_pairs for own in matrix.parts())


def multiplied(scope: Scope, matrix: Matrix, y: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns `matrix @ y` in `dtype`, with sums of at least single precision."""
    if dtype.is_complex:
        raise NoRule
    exact = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else torch.float64
    if is_of_pairs(matrix):
        scope.log.add(SUMS)
    if any(isinstance(own, Given) and not own.entries.is_sparse for own in matrix.parts()):
        scope.log.add(PRODUCT)
    with without_autocast(scope.device):
        return matrix.times(y.to(exact)).to(dtype)


def _computing(
    scope: Scope,
    matrix: Matrix,
    shape: Sequence[int],
    dtype: torch.dtype,
    layout: torch.layout = torch.strided,
) -> Callable[[], Tensor]:
    if dtype.is_complex or len(list(matrix.parts())) > _MOST_PARTS:
        raise NoRule

    def compute() -> Tensor:
        if is_of_pairs(matrix):
            scope.check_count(math.prod(shape))
        with without_autocast(scope.device):
            real = entries_of(
                matrix, tuple(shape), torch.empty(0, dtype=dtype, device=scope.device)
            )
        return real if layout == torch.strided else real.to_sparse(layout=layout)

    return compute


def _linked(tensor: LazyTensor) -> LazyTensor:
    leaves: dict[int, Tensor] = {}
    tensor.form.mapped(lambda own: leaves.setdefault(id(own), own) if own.requires_grad else own)
    described = tensor.scope, tensor.form, tensor.shape, tensor.dtype
    if tensor.is_floating_point():
        tensor.link(partial(_recomputed, *described, list(leaves)), list(leaves.values()))
    return tensor


def _recomputed(
    scope: Scope,
    matrix: Matrix,
    shape: Sequence[int],
    dtype: torch.dtype,
    keys: list[int],
    *leaves: Tensor,
) -> Tensor:
    swapped = dict(zip(keys, leaves, strict=True))
    return _computing(scope, matrix.mapped(lambda own: swapped.get(id(own), own)), shape, dtype)()
