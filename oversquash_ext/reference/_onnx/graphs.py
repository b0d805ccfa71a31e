"""The ops that build a graph's arrays."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from oversquash_ext._compat.tracing import assume
from oversquash_ext._library import onnx_form
from oversquash_ext.graph._csr import Segments
from oversquash_ext.graph._two_sets import Extents, PairEnds
from oversquash_ext.reference._listing import as_size, list_pairs, repeated
from oversquash_ext.reference._onnx.checks import Fault, checked, in_range
from oversquash_ext.reference._scatter import count_rows, sum_rows


def _numbers(like: Tensor) -> Tensor:
    return torch.arange(like.size(-1), device=like.device)


def _bound_of(index: Tensor) -> int:
    return as_size(pad(index + 1, (1, 0)).max())


@onnx_form("group_unchecked")
def group_unchecked(index: Tensor, size: int) -> Segments:
    index = index.long()
    ptr = pad(count_rows(index, size), (1, 0)).cumsum(0)
    perm = (index * index.size(0) + _numbers(index)).sort().indices  # No two keys tie.
    return Segments(ptr, perm, index)


@onnx_form("group")
def group(index: Tensor, size: int | None, *names: str) -> Segments:
    index = in_range(index, size)
    return group_unchecked(index, _bound_of(index) if size is None else size)


@onnx_form("group_and_measure")
def group_and_measure(index: Tensor, size: int | None, *names: str) -> tuple[Tensor, ...]:
    groups = group(index, size)
    return *groups, groups.ptr.new_zeros(0, 0, 0), groups.ptr


@onnx_form("group_two_sets")
def group_two_sets(sources: Tensor, targets: Tensor, size: int | None) -> tuple[Tensor, ...]:
    sources, targets = in_range(sources, size), in_range(targets, size)
    size = _bound_of(torch.cat([sources, targets])) if size is None else size
    first, second = group_unchecked(sources, size), group_unchecked(targets, size)
    extents = first.ptr.new_zeros([0] * (len(Extents._fields) + 1))
    return *first, *second, extents, first.ptr, second.ptr


def _both_ways(source: Tensor, target: Tensor, sources: int, targets: int) -> tuple[Tensor, ...]:
    """The edges, then the fields of their `CsrCsc`."""
    arrays = [torch.stack([source, target]).long()]
    for own, far, size in ((target, source, targets), (source, target, sources)):
        ptr, perm, _ = group_unchecked(own, size)
        arrays += [ptr, far.long().index_select(0, perm), perm]
    return tuple(arrays)


@onnx_form("sort_edges")
def sort_edges(edges: Tensor, sources: int, targets: int) -> tuple[Tensor, ...]:
    return _both_ways(in_range(edges[0], sources), in_range(edges[1], targets), sources, targets)


@onnx_form("sort_edges_unchecked")
def sort_edges_unchecked(edges: Tensor, sources: int, targets: int) -> tuple[Tensor, ...]:
    return *_both_ways(edges[0], edges[1], sources, targets), edges.new_zeros(0, dtype=torch.int64)


@onnx_form("add_self_loops")
def add_self_loops(edges: Tensor, target_ptr: Tensor, *others: Tensor | bool) -> tuple[Tensor, ...]:
    """See csrc/common/self_loops.h."""
    nodes, dtype = target_ptr.size(0) - 1, torch.float64 if others[-1] else torch.float32
    loops, source, target = torch.arange(nodes, device=edges.device), edges[0], edges[1].long()
    is_loop, places = source == target, _numbers(edges) + 2
    of_loops = torch.zeros_like(loops).scatter_reduce(0, target, places * is_loop, "amax")
    weight_index = torch.cat([places.masked_fill(is_loop, 1), of_loops])
    scale = (sum_rows((~is_loop).long(), target, nodes) + 1).to(dtype).rsqrt()
    source, target = torch.cat([source.long(), loops]), torch.cat([target, loops])
    weight = scale.index_select(0, source) * scale.index_select(0, target) * (weight_index != 1)
    return *_both_ways(source, target, nodes, nodes), weight, weight_index


@onnx_form("batch_from_sizes")
def batch_from_sizes(sizes: Tensor) -> Tensor:
    return repeated(in_range(sizes, None))


@onnx_form("all_pairs")
def all_pairs(
    ptr: Tensor, perm: Tensor, batch: Tensor, self_pairs: bool, limit: int, user: str
) -> Tensor:
    degrees = ptr.diff().index_select(0, batch).long() - int(not self_pairs)
    batch = checked(batch, degrees.sum() > limit, Fault.TOO_MANY_PAIRS)
    ends = PairEnds(ptr, perm, batch, ptr, perm, batch)  # Of the targets, only `batch` is read.
    pairs = torch.stack(list_pairs(ends, self_pairs, 1, None))
    if self_pairs:  # PyG asks whether there are any edges, and one node makes a pair.
        assume(pairs.size(1) > 0)
    return pairs


@onnx_form("edges_of_type")
def edges_of_type(edge_index: Tensor, edge_type: Tensor, kind: int) -> Tensor:
    return edge_index.index_select(1, (edge_type == kind).nonzero().squeeze(1))


@onnx_form("index_of_offsets")
def index_of_offsets(indptr: Tensor, count: int | None) -> Tensor:
    indptr = in_range(indptr, None if count is None else count + 1)
    indptr = checked(indptr, indptr.diff() < 0, Fault.FALLING_OFFSETS)
    count = as_size(pad(indptr.flatten(), (1, 0)).max()) if count is None else count
    starts = indptr.new_zeros(*indptr.shape[:-1], count + 1)
    index = starts.scatter_add(-1, indptr, torch.ones_like(indptr)).cumsum(-1)[..., :-1] - 1
    return index.where(index >= 0, indptr.size(-1) - 1)
