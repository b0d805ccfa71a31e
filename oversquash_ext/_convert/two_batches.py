"""Finds the batches of a layer's sources and of its targets, where those are different nodes."""

from typing import Any

import torch
from torch import Tensor

from oversquash_ext._compat.pyg import is_named_for
from oversquash_ext._compat.tracing import assert_on_device, assume, record
from oversquash_ext._convert.arguments import EDGE_ARGUMENTS, as_edge_index, is_index
from oversquash_ext._convert.batches import BatchContext
from oversquash_ext.graph import Complete

Counts = tuple[int | None, int | None]
_CROSSES = (
    "A real edge of the fully-adjacent layer joins two graphs, so the batches do not describe its "
    "two sets of nodes: they may be swapped, or another layer's. If you chose these groups on "
    "purpose, pass check_batch=False."
)


def two_counts(
    layer: Any, given: dict[str, Any], edges_name: str, ends: tuple[str, ...]
) -> Counts | None:
    """Returns the nodes at each row of the edges, or None unless the arguments show two sets.

    `ends` names the sources' argument and the targets', if the layer takes them one by one.
    """
    counts: list[Any] = [None, None]
    size, are_same = given.get("size"), True
    if ends:
        given = {"x": (given.get(ends[0]), given.get(ends[1]))} | given
    for name, value in given.items():
        if name in (edges_name, "size", "batch", *EDGE_ARGUMENTS) or not _is_pair(value):
            continue
        are_same &= value[0] is value[1]
        for end, own in enumerate(value):
            if own is not None and counts[end] is None:
                counts[end] = own.size(getattr(layer, "node_dim", 0) if own.dim() > 1 else 0)
    if isinstance(size, (tuple, list)):
        are_same &= None in size or size[0] == size[1]
        counts = [found if own is None else own for own, found in zip(size, counts, strict=True)]
    return None if are_same else (counts[0], counts[1])


def _is_pair(value: Any) -> bool:
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        return False
    return all(own is None or (isinstance(own, Tensor) and own.dim() > 0) for own in value)


def stated_batches(batches: BatchContext, name: str, edges: Any) -> Any:
    """Returns what the call says of this layer: two batches, a bipartite `Complete`, or None.

    For a layer within one node type, both batches are the same object.
    """
    if batches.of_two_sets is not None:
        return batches.of_two_sets
    if batches.by_type is None or batches.batches:
        return None
    kinds = [kind for kind, own in batches.typed_edges if own is edges]
    if len({(own[0], own[-1]) for own in kinds}) != 1:
        kinds = [kind for kind, _ in batches.typed_edges if is_named_for(name, kind)]
        any_relation = [(one, None, other) for one in batches.by_type for other in batches.by_type]
        kinds = kinds or [kind for kind in any_relation if is_named_for(name, kind)]
    ends = list(dict.fromkeys([(own[0], own[-1]) for own in kinds]))
    if len(ends) != 1:
        raise ValueError(
            f"Nothing shows which node types '{name}' joins. Hand it its entry of the model's "
            "edge_index_dict, or pass batch=(source_batch, target_batch)."
        )
    for kind in ends[0]:
        if kind not in batches.by_type:
            raise ValueError(f"'{name}' needs the batch of '{kind}', which batch_dict lacks")
    return batches.by_type[ends[0][0]], batches.by_type[ends[0][1]]


def fitting_batches(batches: BatchContext, name: str, counts: Counts) -> tuple[Tensor, Tensor]:
    """Finds among the model's arguments the one batch that fits each set of nodes."""
    vectors = [own for own in batches.all_batches() if "batch" in own.name]
    found = [
        [own.value for own in vectors if is_index(own.value, 1) and own.value.size(0) == count]
        for count in counts
    ]
    if not all(found) or any(own is not side[0] for side in found for own in side):
        found = []
    if not found or found[0][0] is found[1][0]:
        raise ValueError(
            f"'{name}' joins two sets of nodes, and needs the graph of each node of both. Call "
            "model(..., batch=(source_batch, target_batch)), in the order of the layer's input, or "
            "pass batch_dict=... for several node types. If both are the same nodes, pass "
            "batch=(batch, batch). If the input is always one graph, say so "
            "with fully_adjacent(model, single_graph=True); on a sample of one, a prediction then "
            "depends on its batch."
        )
    return found[0][0], found[1][0]


def in_fitting_order(
    batches: BatchContext, name: str, ends: Any, counts: Counts, edges: Any
) -> Any:
    """A model's layers may run both ways between its two sets. The first takes them as stated."""
    record(batches.edges_seen, edges)
    sizes = ends[0].size(0), ends[1].size(0)
    if edges is batches.edges_seen[0]:
        return ends
    if sizes[0] != sizes[1]:
        return ends[::-1] if counts == sizes[::-1] else ends
    if not torch.compiler.is_compiling() and ends[0].equal(ends[1]):
        return ends
    raise ValueError(
        f"Both sets have {sizes[0]} nodes, so nothing shows which are the sources of '{name}'. Put "
        "`with oversquash_ext.graphs((source_batch, target_batch)):` round each layer's call."
    )


def pairs_between(
    name: str, ends: Any, counts: Counts, device: torch.device, is_reversed: bool
) -> Complete:
    """`ends` is a `Complete`, None for one graph, or two batches in the order of `counts`."""
    if ends is None:
        if counts[0] is None or counts[1] is None:
            raise ValueError(f"The arguments of '{name}' do not show its nodes. Hand it size=...")
        ends = [torch.zeros(own or 0, dtype=torch.int64, device=device) for own in counts]
    if is_reversed:
        counts, ends = (counts[1], counts[0]), ends if isinstance(ends, Complete) else ends[::-1]
    pairs = ends if isinstance(ends, Complete) else Complete.between(*ends)
    sizes = pairs.num_sources, pairs.num_targets
    for role, count, size in zip(("sources", "targets"), counts, sizes, strict=True):
        if count is not None and torch.compiler.is_compiling():
            assume(count == size)
        elif count is not None and count != size:
            raise ValueError(f"'{name}' got {count} {role}, but their batch has {size}")
    return pairs


def check_no_crossing(pairs: Complete, edges: Any, is_reversed: bool) -> None:
    edge_index = as_edge_index(edges) if isinstance(edges, Tensor) else None
    if edge_index is None or edge_index.device != pairs.device:
        return
    is_transposed = is_reversed != (edges.layout != torch.strided)  # A sparse one is adj_t.
    rows = edge_index.flip(0) if is_transposed else edge_index
    # An index that is out of range finds one of the two added entries, which match nothing.
    source, target = (
        torch.nn.functional.pad(batch, (1, 1), value=none)[row.clamp(-1, batch.size(0)) + 1]
        for batch, row, none in zip(
            (pairs.source_batch, pairs.target_batch), rows, (-1, -2), strict=True
        )
    )
    if torch.compiler.is_compiling():
        assert_on_device((source == target).all(), _CROSSES)
    elif not source.equal(target):
        raise ValueError(_CROSSES)
