from typing import Any, NamedTuple

import torch
from torch import Tensor

from oversquash_ext.graph._csr import CsrCsc
from oversquash_ext.graph._two_sets import PairEnds
from oversquash_ext.reference._dropout import keeps
from oversquash_ext.reference._listing import list_edges, list_pairs
from oversquash_ext.reference._scatter import accumulator, scatter_rows, sum_rows


class Settings(NamedTuple):
    """The options of an attention. `score` is "gat", "gatv2" or "dot": see csrc/common/scores.h.

    `over` is "edges", "pairs", or "others" for pairs without self pairs. Over edges, the first
    `loops` nodes get one self loop each in place of their listed ones, numbered after the edges.
    """

    score: str
    over: str
    scale: float
    slope: float
    dropout: float
    loops: int

    def can_sort(self) -> bool:
        """Whether sorting the scores gives this attention exactly."""
        is_gat_over_pairs = self.score == "gat" and self.over == "pairs"
        return is_gat_over_pairs and self.dropout == 0 and 0 <= self.slope <= 1


def attention(*args: Any, block: slice | None = None) -> Tensor:
    """The first result of `attention_with_lse`."""
    return attention_with_lse(*args, block=block)[0]


def attention_with_lse(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    seed: Tensor | None,
    settings: Settings,
    graph: CsrCsc | PairEnds,
    edge_attr: Tensor | None = None,
    edge_map: Tensor | None = None,
    *,
    block: slice | None = None,
) -> tuple[Tensor, Tensor]:
    """Σⱼ softmaxⱼ(scoreᵢⱼ) valueⱼ, and log Σⱼ exp(scoreᵢⱼ).

    It lists every pair, in [pairs, heads, channels] memory.
    """
    dtype, (_, heads, width) = accumulator(value.dtype), value.shape
    if isinstance(graph, CsrCsc):
        source, target, edge = list_edges(graph, settings.loops)
        counter = edge, torch.zeros_like(edge)
    else:
        source, target = list_pairs(graph, settings.over == "pairs", heads * width, block)
        counter = target, source

    q, k, v = query.to(dtype)[target], key.to(dtype)[source], value.to(dtype)[source]
    if edge_attr is not None:
        vectors = _edge_vectors(edge_attr[counter[0]], edge_map)
        k, v = k + vectors, v + vectors if settings.score == "dot" else v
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

    shares, lse = _softmax(scores, target, query.size(0))
    if seed is not None:
        factor = 1 / (1 - settings.dropout) if settings.dropout < 1 else 0
        shares = shares * keeps(seed, *counter, heads, settings.dropout) * factor
    out = sum_rows(shares.unsqueeze(2) * v, target, query.size(0))
    return out.to(value.dtype), lse


def _edge_vectors(rows: Tensor, edge_map: Tensor | None) -> Tensor:
    if edge_map is None:
        return rows
    if rows.is_floating_point():
        with torch.autocast("cuda", enabled=False), torch.autocast("cpu", enabled=False):
            vectors = rows @ edge_map.flatten(1)
    else:
        vectors = torch.nn.functional.embedding(rows, edge_map.flatten(1)).sum(1)
    return vectors.unflatten(1, edge_map.shape[1:])


def _softmax(scores: Tensor, target: Tensor, targets: int) -> tuple[Tensor, Tensor]:
    """Returns the softmax of each target's scores, zeros if all are masked, and their lse."""
    row_max = scatter_rows(scores.detach(), target, targets, "max")
    shift = row_max.masked_fill(row_max.isneginf(), 0)
    weights = (scores - shift[target]).exp()
    row_sum = scatter_rows(weights, target, targets, "sum")
    is_empty = row_sum == 0
    row_sum = row_sum.masked_fill(is_empty, 1)
    return weights / row_sum[target], (shift + row_sum.log()).masked_fill(is_empty, -torch.inf)
