"""Matrices [..., N, N] that are held in linear memory, and multiply in linear time."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from oversquash_ext._convert.lazy_edges.expression import NoRule
from oversquash_ext.graph import Complete
from oversquash_ext.ops import aggregate

Move = Callable[[Tensor], Tensor]


class Matrix(ABC):
    """Each tensor in it is [..., N, k], with leading dimensions that broadcast to the matrix's."""

    @abstractmethod
    def times(self, y: Tensor) -> Tensor:
        """Multiplies [..., N, d]. The result may be a view, and may lack leading dimensions."""

    @abstractmethod
    def dense(self, length: int, like: Tensor) -> Tensor:
        """Returns all the entries, in the dtype and on the device of `like`."""

    @abstractmethod
    def mapped(self, move: Move) -> "Matrix":
        """Replaces each of its tensors."""

    def transposed(self) -> "Matrix":
        return self

    def without_diagonal(self) -> "Matrix":
        raise NoRule

    def real_rows(self) -> Tensor | None:
        """Returns a mask [..., N, 1], outside which all rows and columns are known to be zero."""
        return None

    def parts(self) -> Iterator["Matrix"]:
        yield self


@dataclass(eq=False)
class Table(Matrix):
    """A number for each kind of entry. An op on each entry acts on those four numbers alone.

    Attributes:
        pair: between two nodes of one graph.
        loop: on the diagonal, at a node.
        padding_loop: on the diagonal, in the padding.
        rest: anywhere else.
        real: bool [..., N, 1], true at a node.
        blocks: the graphs of the N slots, if there may be several.
        is_of_pairs: whether it stems from the matrix of all pairs, and not just from `eye`.
    """

    pair: float
    loop: float
    padding_loop: float
    rest: float
    real: Tensor | None = None
    blocks: Complete | None = None
    is_of_pairs: bool = False

    @staticmethod
    def identity(factor: float = 1) -> "Table":
        return Table(0, factor, factor, 0)

    @property
    def values(self) -> tuple[float, float, float, float]:
        return self.pair, self.loop, self.padding_loop, self.rest

    @property
    def ignores_graphs(self) -> bool:
        return self.pair == self.rest and self.loop == self.padding_loop

    @property
    def can_multiply(self) -> bool:
        has_rest = self.rest != 0 and (self.real is not None or self.blocks is not None)
        return not has_rest and math.isfinite(self.pair + self.loop + self.padding_loop)

    def times(self, y: Tensor) -> Tensor:
        nodes = y if self.real is None else y.where(self.real, 0)
        # A node's own term is never subtracted from the total, which would lose the others' digits.
        counts_itself = (self.loop - self.pair) * self.pair >= 0
        own = self.loop - self.pair * counts_itself
        if self.pair == 0:
            out = nodes * own
        else:
            out = self._sums(nodes, counts_itself)
            out = out if self.pair == 1 else out * self.pair
            out = out if own == 0 else out.add(nodes, alpha=own)
        if self.real is None:
            return out.expand(nodes.shape)
        return out.where(self.real, y * self.padding_loop if self.padding_loop else 0)

    def _sums(self, y: Tensor, self_pairs: bool) -> Tensor:
        if self.blocks is None and self_pairs:
            return y.sum(-2, keepdim=True)
        count = math.prod(y.shape[:-2])
        if self.blocks is None:
            graph = Complete._of_equal_sizes(count, y.size(-2), y.device, self_pairs)
        else:
            graph = self.blocks._with_self_pairs(self_pairs)
            graph = graph if count == 1 else graph._repeated(count)
        return aggregate(y.flatten(0, -2), graph).reshape(y.shape)

    def dense(self, length: int, like: Tensor) -> Tensor:
        pair, loop, padding_loop, rest = (like.new_full((), own) for own in self.values)
        if self.real is not None:
            pair = pair.where(self.real & self.real.mT, rest)
            loop = loop.where(self.real, padding_loop)
        if self.blocks is not None:
            batch = self.blocks.batch
            pair = pair.where(batch.unsqueeze(1) == batch, rest)
        return loop.where(_is_diagonal(length, like), pair)

    def mapped(self, move: Move) -> "Table":
        return self if self.real is None else replace(self, real=move(self.real))

    def without_diagonal(self) -> "Table":
        return replace(self, loop=0, padding_loop=0)

    def real_rows(self) -> Tensor | None:
        return self.real if self.padding_loop == self.rest == 0 else None


@dataclass(eq=False)
class Diagonal(Matrix):
    """`entries` is [..., N, 1], or [..., 1, 1] if they are all alike."""

    entries: Tensor

    def times(self, y: Tensor) -> Tensor:
        return self.entries.to(y.dtype) * y

    def dense(self, length: int, like: Tensor) -> Tensor:
        return self.entries.to(like.dtype).where(_is_diagonal(length, like), 0)

    def mapped(self, move: Move) -> "Diagonal":
        return Diagonal(move(self.entries))

    def without_diagonal(self) -> Table:
        return Table.identity(0)


@dataclass(eq=False)
class Given(Matrix):
    """A real matrix, dense or sparse, that no one else can change."""

    entries: Tensor

    def times(self, y: Tensor) -> Tensor:
        entries = self.entries.to(y.dtype)
        if not entries.is_sparse:
            return entries @ y
        columns = y.movedim(-2, 0)
        return (entries @ columns.flatten(1)).view(columns.shape).movedim(0, -2)

    def dense(self, length: int, like: Tensor) -> Tensor:
        return self.entries.to(like.dtype).to_dense()

    def mapped(self, move: Move) -> "Given":
        return Given(move(self.entries))

    def transposed(self) -> "Given":
        return Given(self.entries.transpose(-1, -2))

    def without_diagonal(self) -> "Given":
        entries = self.entries.to_dense()
        return Given(entries.masked_fill(_is_diagonal(entries.size(-1), entries), 0))


@dataclass(eq=False)
class _OfTwo(Matrix):
    left: Matrix
    right: Matrix

    def mapped(self, move: Move) -> Matrix:
        return type(self)(self.left.mapped(move), self.right.mapped(move))

    def parts(self) -> Iterator[Matrix]:
        yield from self.left.parts()
        yield from self.right.parts()


class Sum(_OfTwo):
    def times(self, y: Tensor) -> Tensor:
        return self.left.times(y) + self.right.times(y)

    def dense(self, length: int, like: Tensor) -> Tensor:
        return self.left.dense(length, like) + self.right.dense(length, like)

    def transposed(self) -> "Sum":
        return Sum(self.left.transposed(), self.right.transposed())

    def without_diagonal(self) -> "Sum":
        return Sum(self.left.without_diagonal(), self.right.without_diagonal())


class Product(_OfTwo):
    def times(self, y: Tensor) -> Tensor:
        return self.left.times(self.right.times(y))

    def dense(self, length: int, like: Tensor) -> Tensor:
        if isinstance(self.right, Diagonal):
            return self.left.dense(length, like) * self.right.entries.mT.to(like.dtype)
        return self.left.times(self.right.dense(length, like))

    def transposed(self) -> "Product":
        return Product(self.right.transposed(), self.left.transposed())

    def without_diagonal(self) -> "Product":
        if isinstance(self.left, Diagonal):
            return Product(self.left, self.right.without_diagonal())
        if isinstance(self.right, Diagonal):
            return Product(self.left.without_diagonal(), self.right)
        raise NoRule

    def real_rows(self) -> Tensor | None:
        if isinstance(self.left, Diagonal):
            return self.right.real_rows()
        return self.left.real_rows() if isinstance(self.right, Diagonal) else None


def entries_of(matrix: Matrix, shape: tuple[int, ...], like: Tensor) -> Tensor:
    """Returns the real tensor, in memory of its own."""
    is_exact = isinstance(matrix, Table) or like.is_floating_point()
    dense = matrix.dense(shape[-1], like if is_exact else like.double())
    return dense.to(like.dtype).expand(shape).contiguous()


def _is_diagonal(length: int, like: Tensor) -> Tensor:
    slot = torch.arange(length, device=like.device)
    return slot.unsqueeze(1) == slot
