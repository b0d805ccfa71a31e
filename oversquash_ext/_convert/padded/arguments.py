"""Rewrites a dense layer's arguments so that its matrix holds all pairs."""

import math
from typing import Any

import torch
from torch import Tensor

from oversquash_ext._compat.tracing import assert_on_device, is_traced
from oversquash_ext._convert.arguments import Call, LayerSignature
from oversquash_ext._convert.call import Bound
from oversquash_ext._convert.lazy_call import TRACED
from oversquash_ext._convert.lazy_edges.scope import Scope
from oversquash_ext._convert.padded.lazy import MatrixScope, lazy_matrix, too_large
from oversquash_ext._convert.padded.matrices import (
    Diagonal,
    Given,
    Matrix,
    Product,
    Sum,
    Table,
    entries_of,
)
from oversquash_ext._convert.padded.padding import Padding, aligned
from oversquash_ext._convert.padded.rules import RULES
from oversquash_ext._convert.pair_arguments import Pairs
from oversquash_ext._convert.pair_values import PairValues
from oversquash_ext.graph import Complete
from oversquash_ext.graph._checks import holds_for_certain


class MatrixArguments:
    """Makes the matrix of one layer. `label` names it in messages.

    Attributes:
        is_users: the layer is none of PyG's five, so what it does in the padding is its own affair.
        rank: the dimensions that its code needs the matrix to have, if that is known.
    """

    def __init__(
        self,
        signature: LayerSignature,
        values: PairValues,
        label: str,
        *,
        is_users: bool,
        rank: int | None,
        keep_edges: bool,
    ) -> None:
        self.signature, self.values, self.label = signature, values, label
        self.is_users, self.rank, self.keep_edges = is_users, rank, keep_edges
        self.nodes, self.matrix = signature.nodes or "x", signature.edges or "adj"

    def shape(self, pairs: Pairs) -> tuple[int, ...]:
        padding, nodes = pairs.padding, pairs.complete.num_nodes
        if padding is None:
            return (1, nodes, nodes) if self.rank == 3 else (nodes, nodes)
        leading = padding.shape[:-1] if self.is_users else (padding.rows,)
        return (*leading, padding.length, padding.length)

    def with_pairs(self, bound: Bound, is_lazy: bool) -> tuple[Call, Scope | None]:
        """Returns the call with the matrix of all pairs, and its scope if that is lazy."""
        pairs, given = bound.source, bound.call.arguments
        shape, adj = self.shape(pairs), given.get(self.matrix)
        like = torch.empty(0, dtype=self._dtype(bound.x, adj), device=pairs.complete.device)
        matrix, changes = self._matrix(pairs, adj, like), self._others(pairs.padding, given)
        if not is_lazy:
            self._check_count(math.prod(shape))
            changes[self.matrix] = entries_of(matrix, shape, like)
            return bound.call.changed(changes), None
        scope = MatrixScope(RULES, like.device, self.label, self.values.max_pairs, shape[-1])
        layout = torch.strided if adj is None else adj.layout
        changes[self.matrix] = lazy_matrix(scope, matrix, shape, like.dtype, layout)
        return bound.call.changed(changes), scope

    def _dtype(self, x: Any, adj: Tensor | None) -> torch.dtype:
        is_weighed = self.values.is_mean or self.values.edge_weight is not None
        if self.is_users and adj is not None and (adj.is_floating_point() or not is_weighed):
            return adj.dtype
        is_float = isinstance(x, Tensor) and x.is_floating_point()
        return x.dtype if is_float else torch.get_default_dtype()

    def _check_count(self, count: int) -> None:
        limit, culprit = self.values.max_pairs, "a tracer or a transform"
        if holds_for_certain(count > limit):
            raise too_large(self.label, culprit, count, limit)
        if not holds_for_certain(count <= limit):  # Comparing here would bound the traced sizes.
            fits = torch.full((), count, device="cpu") <= limit
            assert_on_device(fits, f"{self.label} exceeds max_pairs={limit}: {TRACED}.")

    def _matrix(self, pairs: Pairs, adj: Any, like: Tensor) -> Matrix:
        padding, weight = pairs.padding, self.values.edge_weight or 1.0
        real, blocks, has_loops = None, None, None
        if padding is None:
            blocks = pairs.complete
        else:
            blocks = None if padding.batch is None else Complete(padding.batch)
            real = (
                None if padding.mask is None else self._laid_out(padding.mask[..., None], padding)
            )
            has_loops = padding.has_loops
        loop = float(has_loops is not None and not is_traced() and bool(has_loops))
        values = weight, weight * pairs.complete.self_pairs, loop, 0
        matrix: Matrix = Table(*values, real, blocks, is_of_pairs=True)
        if self.values.is_mean:
            exact = torch.promote_types(like.dtype, torch.float32)
            ones = like.new_ones(self.shape(pairs)[-1], 1, dtype=exact)
            sizes = Table(1, 1, 0, 0, real, blocks).times(ones)
            matrix = Product(Diagonal(1 / sizes.clamp(min=1)), matrix)
        if real is not None and has_loops is not None and is_traced():
            matrix = Sum(matrix, Diagonal(has_loops & ~real))
        if self.keep_edges:
            assert padding is not None
            matrix = Sum(_copy_among(real, self._laid_out(adj, padding)), matrix)
        return matrix

    def _laid_out(self, tensor: Tensor, padding: Padding) -> Tensor:
        """PyG's layers take one dimension before the nodes, so further ones are joined to it."""
        if self.is_users or len(padding.shape) == 2:
            return tensor
        return tensor.expand(*padding.shape, -1).flatten(0, -3)

    def _others(self, padding: Padding | None, given: dict[str, Any]) -> dict[str, Any]:
        """Returns those of the nodes and the mask that change."""
        x, name = given.get(self.nodes), self.signature.mask
        if padding is not None and not self.is_users:
            x = self._laid_out(padding.zeroed(x.expand(*padding.shape, -1)), padding)  # type: ignore[union-attr]
            return {self.nodes: x} if len(padding.shape) == 2 else {self.nodes: x, "mask": None}
        if self.matrix in given:
            return {self.nodes: _finite_padding(x, padding)} if self.nodes in given else {}
        assert x is not None  # `FullyAdjacent` hands over nothing else.
        changes = {self.nodes: x.unsqueeze(0) if padding is None and self.rank == 3 else x}
        if name is not None and padding is not None and padding.given_mask is not None:
            changes[name] = padding.given_mask
        elif name is not None and name in self.signature.required:
            changes[name] = x.new_ones(changes[self.nodes].shape[:-1], dtype=torch.bool)
        return changes


def _copy_among(real: Tensor | None, adj: Tensor) -> Given:
    if real is not None:
        return Given(adj.to_dense().masked_fill(~(real & real.mT), 0))
    if adj.layout == torch.strided:
        return Given(adj.clone())
    return Given(adj.to_sparse_coo().clone() if adj.dim() == 2 else adj.to_dense())


def _finite_padding(x: Any, padding: Padding | None) -> Any:
    """Replaces NaN and infinities in the padding, which a product with zero would not stop."""
    if padding is None or padding.mask is None:
        return x
    if not (isinstance(x, Tensor) and x.layout == torch.strided and x.dim() > 1):
        return x
    mask = aligned(padding.mask, x.shape[:-1]) if x.is_floating_point() else None
    if mask is None or (x.is_cpu and not is_traced() and x.detach().sum().isfinite()):
        return x
    return x.where(mask.unsqueeze(-1) | x.isfinite(), 0)
