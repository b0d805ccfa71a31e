"""The registered op `add_self_loops`, which also normalises as GCN does."""

from typing import Any

import torch
from torch import Tensor

from oversquash_ext import _library, _native
from oversquash_ext.graph._checks import check_count
from oversquash_ext.graph._csr import CsrCsc, sort_edges_unchecked


def add_self_loops(
    edges: Tensor, csr: CsrCsc, dtype: torch.dtype
) -> tuple[Tensor, CsrCsc, Tensor, Tensor]:
    """Returns the edges and then the loops, their `CsrCsc`, `weight` and `weight_index`.

    See csrc/common/self_loops.h for the last two.
    """
    if not _native.has_kernels(edges.device):
        return in_plain_torch(edges, csr.target_ptr.size(0) - 1, dtype)  # type: ignore[union-attr]
    looped, *arrays, weight, weight_index = _op(edges, *csr, dtype == torch.float64)
    return looped, CsrCsc(*arrays), weight, weight_index


def in_plain_torch(
    edges: Tensor, nodes: int, dtype: torch.dtype
) -> tuple[Tensor, CsrCsc, Tensor, Tensor]:
    loops = torch.arange(nodes, dtype=torch.int32, device=edges.device)
    looped, csr, _ = sort_edges_unchecked(torch.cat([edges, loops.expand(2, -1)], 1), nodes, nodes)
    target, is_loop = edges[1].long(), edges[0] == edges[1]
    places = 2 + torch.arange(edges.size(1), dtype=torch.int32, device=edges.device)
    of_loops = torch.zeros_like(loops).scatter_reduce(0, target, places * is_loop, "amax")
    weight_index = torch.cat([places.masked_fill(is_loop, 1), of_loops])
    degree = torch.ones_like(loops).index_add(0, target, (~is_loop).int()).to(dtype)
    return looped, csr, degree[looped].prod(0).rsqrt() * (weight_index != 1), weight_index


def _empty_results(edges: Tensor, ptr: Tensor, *others: Any) -> tuple[Tensor, ...]:
    count = edges.size(1) + ptr.size(0) - 1
    lengths = (ptr.size(0), count, count) * 2
    return (
        edges.new_empty(2, count),
        *(edges.new_empty(length) for length in lengths),
        edges.new_empty(count, dtype=torch.float64 if others[-1] else torch.float32),
        edges.new_empty(count),
    )


def _kernel(edges: Tensor, *others: Any) -> tuple[Tensor, ...]:
    check_count(edges.size(1) + others[0].size(0) - 1, "the number of edges and self loops")
    results = _empty_results(edges, *others)
    _native.binary.add_self_loops(results, edges, others[:3], others[3:6])
    return results


_op = _library.define(
    "add_self_loops(Tensor edges, Tensor target_ptr, Tensor sources, Tensor edge_by_target, "
    "Tensor source_ptr, Tensor targets, Tensor edge_by_source, bool in_float64) "
    f"-> ({', '.join(['Tensor'] * 9)})",
    _kernel,
    _empty_results,
)
