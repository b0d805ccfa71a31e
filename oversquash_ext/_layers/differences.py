"""Splits a linear map of xⱼ − xᵢ into a term for each end, without losing its digits.

Far from the origin, as coordinates on a map are, the two terms are much larger than their
difference, and rounding each would swamp it.
"""

import torch
from torch import Tensor
from torch.nn import functional

from oversquash_ext._layers.neighbours import Graph
from oversquash_ext._library import is_eager
from oversquash_ext.graph import Adjacency, EdgesAndPairs
from oversquash_ext.ops import aggregate
from oversquash_ext.reference import accumulator

_SAMPLED_EDGES = 32
# How many times a typical difference the largest value may be, for 32 bits and for 16.
_MOST_CANCELLATION = {False: 64, True: 4}


def keeps_digits(source: Tensor, target: Tensor, graph: Graph) -> bool:
    """Whether the plain split is accurate. It is False where the values cannot be read at once."""
    if source.dtype == torch.float64 or source.numel() == 0:
        return True
    if not (source.is_cpu and is_eager((source, target))):
        return False
    if isinstance(graph, Adjacency):
        ends = graph._edge_index[:, :: graph.num_edges // _SAMPLED_EDGES + 1].unbind()
    else:
        nodes = (graph.pairs if isinstance(graph, EdgesAndPairs) else graph)._graphs.perm
        step = nodes.size(0) // _SAMPLED_EDGES + 1
        ends = nodes[:-1:step], nodes[1::step]
    if ends[0].size(0) == 0:
        return True
    source, target = source.detach(), target.detach()
    differences = source.index_select(0, ends[0]).sub_(target.index_select(0, ends[1]))
    typical = differences.abs_().amax(1).median().item()
    # A target lies about as far out as its sources, or their difference is large as well.
    lowest, highest = source.aminmax()
    is_narrow = source.element_size() == 2 or torch.is_autocast_enabled("cpu")
    return max(-lowest.item(), highest.item()) <= _MOST_CANCELLATION[is_narrow] * typical


def mapped_differences(
    source: Tensor, target: Tensor, graph: Graph, weight: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns u for the sources and v for the targets, so that uⱼ − vᵢ is weight (xⱼ − xᵢ)."""
    if isinstance(graph, Adjacency):  # Neighbours may lie close together in a vast graph.
        weight = weight.double()
        mapped = functional.linear(source.double(), weight)
        return mapped, mapped if target is source else functional.linear(target.double(), weight)
    # All pairs of a graph are about as far apart as it is wide, so its centre will do as origin.
    pairs = (graph.pairs if isinstance(graph, EdgesAndPairs) else graph)._with_self_pairs(True)
    wide = source.to(accumulator(source.dtype))
    mapped = functional.linear(
        (wide - aggregate(wide.detach(), pairs, "mean")).to(source.dtype), weight
    )
    return mapped, mapped
