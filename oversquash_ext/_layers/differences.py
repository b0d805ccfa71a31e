"""Tells when a linear map of xⱼ − xᵢ can be split into a term for each end.

Far from the origin, as coordinates on a map are, the two terms are much larger than their
difference, and rounding each would swamp it.
"""

import numpy
import torch
from torch import Tensor

from oversquash_ext._layers.neighbours import Graph
from oversquash_ext._library import is_eager
from oversquash_ext.graph import Adjacency, EdgesAndPairs
from oversquash_ext.ops import aggregate
from oversquash_ext.ops._rows import as_dtype

_SAMPLED_EDGES = 16
# How many times a typical difference the largest value may be, for 32 bits and for 16.
_MOST_CANCELLATION = {False: 64, True: 4}


def keeps_digits(source: Tensor, target: Tensor, graph: Graph) -> bool:
    """Whether the plain split is accurate. It is False where the values cannot be read at once."""
    if source.dtype == torch.float64 or source.numel() == 0:
        return True
    if not (source.is_cpu and is_eager((source,) if target is source else (source, target))):
        return False
    if isinstance(graph, Adjacency):  # On so few values, NumPy's calls are the quicker.
        ends = graph._edge_index.numpy()[:, :: graph.num_edges // _SAMPLED_EDGES + 1]
    else:
        nodes = (graph.pairs if isinstance(graph, EdgesAndPairs) else graph)._graphs.perm.numpy()
        step = len(nodes) // _SAMPLED_EDGES + 1
        ends = nodes[:-1:step], nodes[1::step]  # type: ignore[assignment]
    if len(ends[0]) == 0:
        return True
    is_narrow = source.element_size() == 2 or torch.is_autocast_enabled("cpu")
    rows = as_dtype(source.detach(), torch.float32)
    at_sources = rows.numpy()
    at_targets = at_sources if target is source else target.detach().float().numpy()
    with numpy.errstate(all="ignore"):
        lengths = sorted(abs(at_sources[ends[0]] - at_targets[ends[1]]).max(1).tolist())
    # A target lies about as far out as its sources, or their difference is large as well.
    lowest, highest = rows.aminmax()
    farthest, typical = max(-lowest.item(), highest.item()), lengths[(len(lengths) - 1) // 2]
    return farthest <= _MOST_CANCELLATION[is_narrow] * typical


def centred(x: Tensor, graph: Graph) -> Tensor:
    """Moves each graph's origin to its centre, from which all pairs lie about as far as apart.

    That would not do for listed edges, which may be short in a vast graph.
    """
    assert not isinstance(graph, Adjacency)
    pairs = (graph.pairs if isinstance(graph, EdgesAndPairs) else graph)._with_self_pairs(True)
    return x - aggregate(x.detach(), pairs, "mean")
