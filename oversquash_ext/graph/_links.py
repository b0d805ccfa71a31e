"""The index arrays that kernels read, and the registered ops that check input and build them."""

from typing import NamedTuple

import torch
from torch import Tensor

from oversquash_ext import _library, _native
from oversquash_ext.graph._checks import check_count, check_range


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


def _own_int32(index: Tensor) -> Tensor:
    return index.to(torch.int32, copy=True, memory_format=torch.contiguous_format)


def _int32(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.int32)


def _counting_sort(keys: Tensor, buckets: int, payload: Tensor | None) -> tuple[Tensor, ...]:
    ptr, order = keys.new_empty(buckets + 1), torch.empty_like(keys)
    carried = None if payload is None else torch.empty_like(payload)
    _native.binary.counting_sort(ptr, order, carried, keys, payload)
    return (ptr, order) if carried is None else (ptr, carried, order)


def _torch_sort(keys: Tensor, buckets: int, payload: Tensor | None) -> tuple[Tensor, ...]:
    sorted_keys, order = keys.sort(stable=True)
    bounds = torch.arange(buckets + 1, dtype=torch.int32, device=keys.device)
    ptr = torch.searchsorted(sorted_keys, bounds, out_int32=True)
    return (ptr, order.int()) if payload is None else (ptr, payload[order], order.int())


def _sort(keys: Tensor, buckets: int, payload: Tensor | None = None) -> tuple[Tensor, ...]:
    """A stable sort. Returns each key's offset, the sorted payload if any, and the permutation."""
    return (_counting_sort if keys.is_cpu else _torch_sort)(keys, buckets, payload)


def _group(index: Tensor, size: int | None, name: str, size_name: str) -> tuple[Tensor, ...]:
    size = check_range(index, name, size, size_name)
    group_of = _own_int32(index)
    return *_sort(group_of, size), group_of


def _group_fake(index: Tensor, size: int | None, name: str, size_name: str) -> tuple[Tensor, ...]:
    offsets = _library.unbacked_size(at_least=1) if size is None else size + 1
    return _int32(index, offsets), _int32(index, *index.shape), _int32(index, *index.shape)


def _sort_edges(edge_index: Tensor, num_sources: int, num_targets: int) -> tuple[Tensor, ...]:
    if num_sources == num_targets:
        for side in (0, 1):
            check_range(edge_index[side], f"edge_index[{side}]", num_sources, "num_nodes")
    else:
        check_range(edge_index[0], "edge_index[0]", num_sources, "the number of sources")
        check_range(edge_index[1], "edge_index[1]", num_targets, "the number of targets")
    edges = _own_int32(edge_index)
    source, target = edges.unbind()
    return edges, *_sort(target, num_targets, source), *_sort(source, num_sources, target)


def _sort_edges_fake(edge_index: Tensor, num_sources: int, num_targets: int) -> tuple[Tensor, ...]:
    count = edge_index.size(1)
    lengths = (num_targets + 1, count, count, num_sources + 1, count, count)
    return _int32(edge_index, 2, count), *(_int32(edge_index, length) for length in lengths)


def _batch_from_sizes(sizes: Tensor) -> Tensor:
    check_range(sizes, "sizes", None, "")
    total = int(sizes.sum())
    check_count(total, "the sum of sizes")
    return torch.repeat_interleave(sizes.long(), output_size=total)


def _batch_from_sizes_fake(sizes: Tensor) -> Tensor:
    return sizes.new_empty(_library.unbacked_size(), dtype=torch.int64)


def _mean_degree(ptr: Tensor, items: int) -> Tensor:
    sizes = ptr.diff().double()
    return ptr.new_empty(round(float(sizes.dot(sizes)) / max(items, 1)), 0)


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
# The size of the average item's group, as the length of a tensor without elements. Ops can read a
# length without synchronising the device, and torch.compile passes it along as it does any size.
mean_degree = _library.define(
    "mean_degree(Tensor ptr, SymInt items) -> Tensor",
    _mean_degree,
    lambda ptr, items: ptr.new_empty(_library.unbacked_size(), 0),
)


def group(index: Tensor, size: int | None, name: str, size_name: str) -> Groups:
    """Checks a 1-D `index` and sorts by it. The names are for error messages."""
    return Groups(*_group_op(index, size, name, size_name))


def sort_edges(edge_index: Tensor, num_sources: int, num_targets: int) -> tuple[Tensor, Links]:
    """Checks `edge_index`. Returns an int32 copy of it, and its CSR arrays."""
    edges, *arrays = _sort_edges_op(edge_index, num_sources, num_targets)
    return edges, Links(*arrays)
