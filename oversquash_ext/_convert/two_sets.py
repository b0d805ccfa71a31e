"""Finds the pairs and the layer's arguments for a `FullyAdjacent` that gets two sets of nodes."""

from typing import Any

import torch
from torch import Tensor

from oversquash_ext._compat.tracing import assume
from oversquash_ext._convert.arguments import LayerSignature
from oversquash_ext._layers.layer import check_matrix
from oversquash_ext._layers.neighbours import pairs_of
from oversquash_ext.graph import Complete, EdgesAndPairs
from oversquash_ext.graph._checks import as_count, check_same_device

Batch = Tensor | tuple[Tensor, Tensor] | Complete | EdgesAndPairs | None

_WORDS = (
    {"src", "source", "sources", "sender", "senders"},
    {"dst", "dest", "tgt", "target", "targets", "receiver", "receivers"},
)


def names_of_ends(signature: LayerSignature) -> tuple[str, ...]:
    """Names the sources' argument and the targets', in a layer that takes them one by one."""
    names = [name for name in signature.required if name not in signature.rows]
    found = [[name for name in names if words & set(name.split("_"))] for words in _WORDS]
    is_clear = len(found[0]) == len(found[1]) == 1 and found[0] != found[1]
    return (found[0][0], found[1][0]) if is_clear else ()


def is_between(batch: Any) -> bool:
    return isinstance(batch, (Complete, EdgesAndPairs)) and pairs_of(batch).is_bipartite


def graph_of_ends(
    x: tuple[Any, ...], batch: Batch, size: tuple[int, int] | None, self_pairs: bool, order: slice
) -> Complete | EdgesAndPairs:
    """Returns all pairs between the two sets of `x`. No `batch` is one graph.

    `order` puts the sources first in `x`, in `size` and in a tuple of batches.
    """
    ends = [end for end in x if end is not None]
    if len(x) != 2 or not ends:
        raise ValueError("a tuple x must be (x_source, x_target), of which one may be None")
    if size is not None and not (isinstance(size, (tuple, list)) and len(size) == 2):
        raise ValueError(f"size must be (sources, targets), not {size!r}")
    for end in ends:
        check_matrix(end)
    stated: Any = size or (None, None)
    graph = _graph(x, batch, stated, ends[0].device, self_pairs, order)
    pairs = pairs_of(graph)
    if pairs.is_bipartite and not self_pairs:
        raise ValueError(
            "self_pairs=False has no meaning between two sets of nodes, where no source is also a "
            "target. Leave it out."
        )
    graph._join_stream()
    for place, count in enumerate([pairs.num_sources, pairs.num_targets][order]):
        if x[place] is not None:
            check_same_device(x[place], f"x[{place}]", graph.device, "batch")
            _check_count(x[place].size(0), f"x[{place}] has", count, isinstance(batch, Tensor))
        if stated[place] is not None:
            _check_count(stated[place], f"size[{place}] says", count, False)
    return graph


def _graph(
    x: tuple[Any, ...],
    batch: Batch,
    size: Any,
    device: torch.device,
    self_pairs: bool,
    order: slice,
) -> Complete | EdgesAndPairs:
    if isinstance(batch, (Complete, EdgesAndPairs)):
        return batch
    if isinstance(batch, (tuple, list)):
        if len(batch) != 2:
            raise ValueError("a tuple batch must be (source_batch, target_batch)")
        return Complete.between(*batch[order])
    if batch is not None:
        return Complete(batch, self_pairs=self_pairs)
    if any(end is None and count is None for end, count in zip(x, size, strict=True)):
        raise ValueError("one set has no features, so give size=(sources, targets)")
    counts = [as_count(size[own], "size") if x[own] is None else x[own].size(0) for own in (0, 1)]
    zeros = [torch.zeros(count, dtype=torch.int32, device=device) for count in counts[order]]
    return Complete.between(zeros[0], zeros[1], 1)


def _check_count(found: int, holder: str, count: int, has_one_batch: bool) -> None:
    if torch.compiler.is_compiling():
        assume(found == count)
    elif found != count:
        advice = " Give (source_batch, target_batch), in the order of x." * has_one_batch
        raise ValueError(f"{holder} {found} nodes, but the batch of that set has {count}.{advice}")
