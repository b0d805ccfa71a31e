from typing import NamedTuple

import torch
from torch import Tensor

from oversquash_ext.graph._links import Groups, Links
from oversquash_ext.reference._dropout import keeps
from oversquash_ext.reference._scatter import accumulator, scatter_rows

MAX_LISTED = 2**27


class Settings(NamedTuple):
    """`score` is "gat", "gatv2" or "dot". See csrc/common/scores.h.

    `over` is "edges", "pairs", or "others" for pairs without self pairs. Over edges, the first
    `loops` nodes get one self loop each in place of their listed ones, numbered after the edges.
    """

    score: str
    over: str
    scale: float
    slope: float
    dropout: float
    loops: int


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    seed: Tensor | None,
    settings: Settings,
    graph: Links | Groups,
) -> Tensor:
    """Lists every pair, so it takes [pairs, heads, channels] memory."""
    dtype, (_, heads, width) = accumulator(value.dtype), value.shape
    if isinstance(graph, Links):
        source, target, edge = _list_edges(graph, settings.loops)
        counter = edge, torch.zeros_like(edge)
    else:
        source, target = _list_pairs(graph, settings.over == "pairs", heads * width)
        counter = target, source

    q, k = query.to(dtype)[target], key.to(dtype)[source]
    if settings.score == "gat":
        raw = q + k
    elif weight is not None:
        raw = (torch.nn.functional.leaky_relu(q + k, settings.slope) * weight).sum(2)
    else:
        raw = (q * k).sum(2)
    scores = raw * settings.scale
    if bias is not None:
        scores = scores + bias[counter[0]]
    if settings.score == "gat":
        leaky = torch.nn.functional.leaky_relu(scores, settings.slope)
        scores = torch.where(scores.isneginf(), scores, leaky)

    shares = _softmax(scores, target, query.size(0))
    if seed is not None:
        factor = 1 / (1 - settings.dropout) if settings.dropout < 1 else 0
        shares = shares * keeps(seed, *counter, heads, settings.dropout) * factor
    messages = shares.unsqueeze(2) * value.to(dtype)[source]
    out = messages.new_zeros(query.size(0), heads, width).index_add(0, target, messages)
    return out.to(value.dtype)


def _softmax(scores: Tensor, target: Tensor, targets: int) -> Tensor:
    """Zeros for a target whose scores are all minus infinity."""
    top = scatter_rows(scores.detach(), target, targets, "max")
    weights = (scores - top.masked_fill(top.isneginf(), 0)[target]).exp()
    total = scatter_rows(weights, target, targets, "sum")
    return weights / total.masked_fill(total == 0, 1)[target]


def _list_edges(links: Links, loops: int) -> tuple[Tensor, Tensor, Tensor]:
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


def _list_pairs(graphs: Groups, self_pairs: bool, channels: int) -> tuple[Tensor, Tensor]:
    degrees = graphs.counts()[graphs.group_of].long()
    if not torch.compiler.is_compiling() and (pairs := int(degrees.sum())) * channels > MAX_LISTED:
        raise ValueError(
            "Second derivatives of attention, and devices without kernels, list every pair. "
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
