"""Lists a graph's pairs as (sources, targets), for references that visit each one."""

import torch
from torch import Tensor

from oversquash_ext.graph._links import Groups, Links

MAX_LISTED = 2**27


def list_edges(links: Links, loops: int) -> tuple[Tensor, Tensor, Tensor]:
    assert links.target_ptr is not None
    assert links.edge_by_target is not None
    source, edge = links.sources.long(), links.edge_by_target.long()
    target = torch.repeat_interleave(links.target_ptr.diff().long(), output_size=source.size(0))
    if loops == 0:
        return source, target, edge
    kept = (source != target) | (target >= loops)
    nodes = torch.arange(loops, device=source.device)
    return (
        torch.cat([source[kept], nodes]),
        torch.cat([target[kept], nodes]),
        torch.cat([edge[kept], edge.size(0) + nodes]),
    )


def list_pairs(graphs: Groups, self_pairs: bool, channels: int) -> tuple[Tensor, Tensor]:
    degrees = graphs.counts()[graphs.group_of].long()
    if not torch.compiler.is_compiling() and (pairs := int(degrees.sum())) * channels > MAX_LISTED:
        raise ValueError(
            "Second derivatives, and devices without kernels, list every pair. "
            f"{pairs:,} pairs of {channels} channels exceed the limit of {MAX_LISTED:,} values: "
            "use smaller graphs or batches."
        )
    target = torch.repeat_interleave(degrees)
    shift = graphs.ptr[graphs.group_of] - (degrees.cumsum(0) - degrees)
    place = torch.arange(target.size(0), device=target.device) + shift[target]
    source = graphs.members[place].long()
    if self_pairs:
        return source, target
    kept = source != target
    return source[kept], target[kept]
