"""Tells when a linear map of xⱼ − xᵢ can be split into a term for each end.

Far from the origin, as coordinates on a map are, the two terms are much larger than their
difference, and rounding each would swamp it.
"""

from typing import Any

import numpy
import torch
from torch import Tensor

from oversquash_ext._layers.neighbours import Graph, pairs_of
from oversquash_ext._library import is_eager
from oversquash_ext.graph import Adjacency, Complete
from oversquash_ext.graph._host import HostAdjacency
from oversquash_ext.ops import aggregate
from oversquash_ext.ops._rows import as_dtype

_SAMPLED_EDGES = 16
# How many times a typical difference the largest value may be, for 32 bits and for 16.
_MOST_CANCELLATION = {False: 64, True: 4}


def keeps_digits(source: Tensor, target: Tensor, graph: Graph) -> bool:
    """Whether the plain split is accurate. It is False where the values cannot be read at once."""
    if source.dtype == torch.float64 or source.numel() == 0 or target.numel() == 0:
        return True
    if not (source.is_cpu and is_eager((source,) if target is source else (source, target))):
        return False
    if isinstance(graph, Adjacency):  # On so few values, NumPy's calls are the quicker.
        listed = graph.as_numpy() if type(graph) is HostAdjacency else graph._edge_index.numpy()
        ends = listed[:, :: graph.num_edges // _SAMPLED_EDGES + 1]
    else:
        ends = _sampled_pairs(pairs_of(graph))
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


def _sampled_pairs(pairs: Complete) -> Any:
    """Takes evenly spaced targets, each with a source of its graph other than its namesake."""
    ptr, sources = pairs._sources.ptr.numpy(), pairs._sources.perm.numpy()
    step = pairs.num_targets // _SAMPLED_EDGES + 1
    targets = pairs._targets.perm.numpy()[::step]
    graphs = pairs._targets.segment_of.numpy()[targets]
    ranks = numpy.arange(0, pairs.num_targets, step) - pairs._targets.ptr.numpy()[graphs]
    sizes = ptr[graphs + 1] - ptr[graphs]
    places = ptr[graphs] + (ranks + 1) % sizes.clip(min=1)
    has_other = sizes > (not pairs.is_bipartite)
    return sources[places[has_other]], targets[has_other]


def centres(source: Tensor, pairs: Complete) -> tuple[Tensor, Tensor]:
    """Returns the mean of each graph's sources: at the sources, and at the targets.

    All pairs lie about as far from it as apart. That would not do for listed edges, which may be
    short in a vast graph.
    """
    at_targets = aggregate(source.detach(), pairs._with_self_pairs(True), "mean")
    if not pairs.is_bipartite:
        return at_targets, at_targets
    return aggregate(at_targets, pairs._reversed(), "max"), at_targets
