"""The index arrays that kernels read, and the registered ops that check input and build them."""

from typing import NamedTuple

import torch
from torch import Tensor

from oversquash_ext import _library
from oversquash_ext._native import MAX_COUNT
from oversquash_ext.graph._checks import check_count
from oversquash_ext.graph._sorting import Limit, sort_both_ways, sort_into_groups


class Links(NamedTuple):
    """Edges as int32 CSR arrays, once by target and once by source.

    A `ptr` of None means one edge in each row. The `edge` arrays give each entry's place in the
    caller's edge order; they are None where edges carry no values.
    """

    target_ptr: Tensor | None
    sources: Tensor
    edge_by_target: Tensor | None
    source_ptr: Tensor | None
    targets: Tensor
    edge_by_source: Tensor | None

    def to(self, device: torch.device | str | int) -> "Links":
        return Links(*(None if array is None else array.to(device) for array in self))  # type: ignore[arg-type]


class Groups(NamedTuple):
    """Items sorted into groups: nodes into graphs, or rows into the segments of a scatter."""

    ptr: Tensor
    members: Tensor
    group_of: Tensor

    @property
    def size(self) -> int:
        return self.ptr.size(0) - 1

    def counts(self) -> Tensor:
        return self.ptr[1:] - self.ptr[:-1]

    def links(self) -> Links:
        """An edge from each item to its group."""
        return Links(self.ptr, self.members, None, None, self.group_of, None)

    def to(self, device: torch.device | str | int) -> "Groups":
        return Groups(*(array.to(device) for array in self))


def _int32(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.int32)


def _group(index: Tensor, size: int | None, name: str, size_name: str) -> tuple[Tensor, ...]:
    return sort_into_groups(index, Limit(name, size, size_name))[:3]


def _group_fake(index: Tensor, size: int | None, name: str, size_name: str) -> tuple[Tensor, ...]:
    offsets = _library.unbacked_size(at_least=1) if size is None else size + 1
    return _int32(index, offsets), _int32(index, *index.shape), _int32(index, *index.shape)


def _group_nodes(batch: Tensor, size: int | None) -> tuple[Tensor, ...]:
    limit = Limit("batch", size, "num_graphs")
    ptr, members, group_of, pairs = sort_into_groups(batch, limit, counts_squares=True)
    return ptr, members, group_of, ptr.new_empty(round(pairs / max(batch.size(0), 1)), 0)


def _group_nodes_fake(batch: Tensor, size: int | None) -> tuple[Tensor, ...]:
    return *_group_fake(batch, size, "", ""), _int32(batch, _library.unbacked_size(), 0)


def _sort_edges(edge_index: Tensor, num_sources: int, num_targets: int) -> tuple[Tensor, ...]:
    names = ("the number of sources", "the number of targets")
    if num_sources == num_targets:
        names = ("num_nodes", "num_nodes")
    limits = [
        Limit("edge_index[0]", num_sources, names[0]),
        Limit("edge_index[1]", num_targets, names[1]),
    ]
    return sort_both_ways(edge_index, limits)


def _sort_edges_fake(edge_index: Tensor, num_sources: int, num_targets: int) -> tuple[Tensor, ...]:
    count = edge_index.size(1)
    lengths = (num_targets + 1, count, count, num_sources + 1, count, count)
    return _int32(edge_index, 2, count), *(_int32(edge_index, length) for length in lengths)


def _batch_from_sizes(sizes: Tensor) -> Tensor:
    check_count(sizes.size(0), "the number of sizes")
    low, high = torch.stack(sizes.aminmax()).tolist() if sizes.size(0) else (0, 0)
    if low < 0 or high > MAX_COUNT:
        raise IndexError(f"sizes holds {low if low < 0 else high}, outside [0, {MAX_COUNT}]")
    total = int(sizes.sum())
    check_count(total, "the sum of sizes")
    return torch.repeat_interleave(sizes.long(), output_size=total)


def _batch_from_sizes_fake(sizes: Tensor) -> Tensor:
    return sizes.new_empty(_library.unbacked_size(), dtype=torch.int64)


_group_op = _library.define(
    "group(Tensor index, SymInt? size, str name, str size_name) -> (Tensor, Tensor, Tensor)",
    _group,
    _group_fake,
)
_sort_edges_op = _library.define(
    "sort_edges(Tensor edge_index, SymInt num_sources, SymInt num_targets)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _sort_edges,
    _sort_edges_fake,
)
batch_from_sizes = _library.define(
    "batch_from_sizes(Tensor sizes) -> Tensor", _batch_from_sizes, _batch_from_sizes_fake
)
_group_nodes_op = _library.define(
    "group_nodes(Tensor batch, SymInt? size) -> (Tensor, Tensor, Tensor, Tensor)",
    _group_nodes,
    _group_nodes_fake,
)


def group(index: Tensor, size: int | None, name: str, size_name: str) -> Groups:
    """Checks a 1-D `index` and sorts by it. The names are for error messages."""
    return Groups(*_group_op(index, size, name, size_name))


def group_nodes(batch: Tensor, size: int | None) -> tuple[Groups, Tensor]:
    """Like `group`. Also returns the size of the average node's graph, as a tensor's length.

    Ops can read a length without synchronising, and torch.compile passes it along as any size.
    """
    *arrays, mean_degree = _group_nodes_op(batch, size)
    return Groups(*arrays), mean_degree


def sort_edges(edge_index: Tensor, num_sources: int, num_targets: int) -> tuple[Tensor, Links]:
    """Checks `edge_index`. Returns an int32 copy of it, and its CSR arrays."""
    edges, *arrays = _sort_edges_op(edge_index, num_sources, num_targets)
    return edges, Links(*arrays)
