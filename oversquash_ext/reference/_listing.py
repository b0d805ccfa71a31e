"""Lists a graph's pairs as (sources, targets), for references that visit each one."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from oversquash_ext._compat.tracing import assume, is_exporting_onnx
from oversquash_ext.graph._csr import CsrCsc
from oversquash_ext.graph._two_sets import PairEnds
from oversquash_ext.reference._scatter import count_rows

MAX_LISTED = 2**27
BLOCK_VALUES = 2**20


def repeated(counts: Tensor, total: int | None = None) -> Tensor:
    """Each number i, `counts[i]` times. `total` is the length of that, if it is known."""
    if not is_exporting_onnx():
        return torch.repeat_interleave(counts.long(), output_size=total)
    # There, repeat_interleave would compare each count with each place.
    total = as_size(counts.sum()) if total is None else total
    return count_rows(counts.long().cumsum(0), total + 1).cumsum(0)[:-1]


def as_size(count: Tensor) -> int:
    """A size that a traced program reads from its data."""
    size: Any = count.item()
    assume(size >= 0)
    return size


def list_edges(csr: CsrCsc, loops: int) -> tuple[Tensor, Tensor, Tensor]:
    assert csr.target_ptr is not None
    assert csr.edge_by_target is not None
    source, edge = csr.sources.long(), csr.edge_by_target.long()
    target = repeated(csr.target_ptr.diff(), source.size(0))
    if loops == 0:
        return source, target, edge
    kept = (source != target) | (target >= loops)
    nodes = torch.arange(loops, device=source.device)
    return (
        torch.cat([source[kept], nodes]),
        torch.cat([target[kept], nodes]),
        torch.cat([edge[kept], edge.size(0) + nodes]),
    )


def blocks(graph: CsrCsc | PairEnds, channels: int) -> list[slice | None]:
    """Splits the targets of all pairs into runs whose pairs take memory linear in the nodes."""
    if isinstance(graph, CsrCsc):
        return [None]
    degrees = _degrees(graph)
    pairs = max(BLOCK_VALUES // max(channels, 1), degrees.size(0), graph.source_perm.size(0), 1)
    sizes = (degrees.cumsum(0) // pairs).unique_consecutive(return_counts=True)[1]
    return [slice(*ends) for ends in pairwise([0, *map(int, sizes.cumsum(0))])] or [None]


def _degrees(graphs: PairEnds) -> Tensor:
    return graphs.sources.counts()[graphs.target_batch].long()


def list_pairs(
    graphs: PairEnds, self_pairs: bool, channels: int, block: slice | None
) -> tuple[Tensor, Tensor]:
    """The pairs into a `block` of targets, or into all."""
    degrees = _degrees(graphs)
    if block is not None:
        after = degrees.size(0) - block.stop
        degrees = torch.nn.functional.pad(degrees[block], (block.start, after))
    elif (
        not torch.compiler.is_compiling() and (pairs := int(degrees.sum())) * channels > MAX_LISTED
    ):
        raise ValueError(
            "Devices without kernels, and the second derivatives of film_sum, list every pair. "
            f"{pairs:,} pairs of {channels} channels exceed the limit of {MAX_LISTED:,} values: "
            "use smaller graphs or batches."
        )
    target = repeated(degrees)
    shift = graphs.source_offsets[graphs.target_batch] - (degrees.cumsum(0) - degrees)
    place = torch.arange(target.size(0), device=target.device) + shift[target]
    source = graphs.source_perm[place].long()
    if self_pairs:
        return source, target
    kept = source != target
    return source[kept], target[kept]
