"""GAT over all pairs in O(n log n), by a sort and running sums. See csrc/common/attend_sorted.h.

A pair is *high* if its source's score s and its target's t have s + t > 0, and else *low*. With
m the graph's highest s and a the slope, a target's weights over their largest are exp(s − m) for a
high pair, and exp((a − 1) max(t + m, 0)) exp(a (s − m)) for a low one. Once the sources are sorted
by s, each kind is one run of them.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from oversquash_ext.graph._csr import Segments
from oversquash_ext.graph._two_sets import PairEnds
from oversquash_ext.reference._scatter import scatter_rows, sum_rows


def sorted_gat(
    of_targets: Tensor, of_sources: Tensor, value: Tensor, slope: float, graph: PairEnds
) -> tuple[Tensor, Tensor]:
    """Takes scores [nodes, H] and values [sources, H, C]. Returns the output and its lse."""
    sources, graph_of = graph.sources, graph.target_batch
    highest = scatter_rows(of_sources, sources.segment_of, sources.size, "max")
    below = of_sources - highest.index_select(0, sources.segment_of)
    is_masked = (of_sources == -torch.inf).unsqueeze(2)
    terms = pad(value.to(of_sources.dtype), (0, 1), value=1)  # The last channel sums the weights.
    high, low = (
        (below * factor).exp().unsqueeze(2).masked_fill(is_masked, 0) * terms
        for factor in (1, slope)
    )

    order, split = _sorted_events(of_sources, -of_targets, graph)
    start, end = (
        ptr.index_select(0, graph_of).long().unsqueeze(1).expand_as(split)
        for ptr in (sources.ptr[:-1], sources.ptr[1:])
    )
    top = of_targets + highest.index_select(0, graph_of)
    above = top.clamp(min=0)
    low = _sums_of_runs(low, order, start, split, sources, graph_of)
    sums = _sums_of_runs(high, order, split, end, sources, graph_of)
    sums = sums + ((slope - 1) * above).exp().unsqueeze(2) * low

    is_empty = (top == -torch.inf) | (start == end)
    out = (sums[:, :, :-1] / sums[:, :, -1:]).masked_fill(is_empty.unsqueeze(2), 0)
    lse = sums[:, :, -1].log() + above + slope * top.clamp(max=0)
    return out.to(value.dtype), lse.masked_fill(is_empty, -torch.inf).to(top.dtype)


def _sorted_events(of_sources: Tensor, of_targets: Tensor, graph: PairEnds) -> tuple[Tensor, ...]:
    """For each head, the sources by graph and then by value, and how many precede each target."""
    events, count = torch.cat([of_sources, of_targets]).nan_to_num(), of_sources.size(0)
    batch = torch.cat([graph.source_batch, graph.target_batch]).long()
    numbers = torch.arange(events.size(0), device=events.device).unsqueeze(1).expand_as(events)
    rank = torch.zeros_like(numbers).scatter(0, events.sort(0).indices, numbers)
    order = (batch.unsqueeze(1) * events.size(0) + rank).sort(0).indices
    seen = torch.zeros_like(numbers).scatter(0, order, (order < count).long().cumsum(0))
    own, at_targets = seen.split([count, of_targets.size(0)])
    return torch.zeros_like(own).scatter(0, own - 1, numbers[:count]), at_targets


def _sums_of_runs(
    terms: Tensor, order: Tensor, start: Tensor, end: Tensor, sources: Segments, graph_of: Tensor
) -> Tensor:
    """For each target and head, the sum of `terms[order[start:end]]`.

    ONNX has no running sum that starts afresh in each graph. So this one is in float64, and each
    graph's terms are scaled to a total size of 1: no graph's size or NaN then reaches another.
    """
    terms = terms.double()
    sizes = sum_rows(terms.abs(), sources.segment_of, sources.size)
    shares = terms / sizes.index_select(0, sources.segment_of)
    shares = shares.masked_fill(shares.isnan(), 0)
    running = pad(_rows_by_head(shares, order), (0, 0, 0, 0, 1, 0)).cumsum(0)
    sums = _rows_by_head(running, end) - _rows_by_head(running, start)
    return sums * sizes.index_select(0, graph_of)


def _rows_by_head(x: Tensor, rows: Tensor) -> Tensor:
    return x.gather(0, rows.unsqueeze(2).expand(-1, -1, x.size(2)))
