"""Slots: the distinct (relation, node) pairs at one end of some typed edges, in that order."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from oversquash_ext import _library
from oversquash_ext._compat.tracing import unbacked_size
from oversquash_ext.graph._csr import Segments, group_unchecked

# The slots that share a matrix in a batched product.
TILE = 256
_NODE_BITS = 31


class Slots(NamedTuple):
    """Exact slots have `ptr`, each relation's first slot, on the CPU, which loops over them.

    Tiled ones have `tiles`, grouped by their relation, and `by_node`.
    """

    ptr: Tensor | None
    nodes: Tensor
    of_edges: Tensor
    tiles: Segments | None = None
    by_node: Segments | None = None

    @property
    def count(self) -> int:  # type: ignore[override]
        return self.nodes.size(0)


def _keys(types: Tensor, nodes: Tensor) -> Tensor:
    return torch.add(nodes, types.long(), alpha=1 << _NODE_BITS)


def _nodes(keys: Tensor) -> Tensor:
    return keys & ((1 << _NODE_BITS) - 1)


# As ops of our own, these do not break the graph of torch.compile, whatever its settings.
_unique = _library.define(
    "unique_keys(Tensor keys) -> (Tensor, Tensor)",
    lambda keys: torch.unique(keys, return_inverse=True),
    lambda keys: (keys.new_empty(unbacked_size()), keys.new_empty(keys.shape, dtype=torch.int64)),
    reads_back=True,
)
edges_of_type = _library.define(
    "edges_of_type(Tensor edge_index, Tensor edge_type, int kind) -> Tensor",
    lambda edge_index, edge_type, kind: edge_index[:, edge_type == kind].contiguous(),
    lambda edge_index, edge_type, kind: edge_index.new_empty(2, unbacked_size()),
    reads_back=True,
)


def exact_slots(types: Tensor, nodes: Tensor, relations: int) -> Slots:
    keys, of_edges = _unique(_keys(types, nodes))
    bounds = torch.arange(relations + 1, device=keys.device) << _NODE_BITS
    return Slots(torch.searchsorted(keys, bounds).cpu(), _nodes(keys), of_edges.int())


def sort_keys(types: Tensor, by_node: Segments, relations: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each edge's (relation, node) as one number; those sorted; and where each relation starts."""
    keys = _keys(types, by_node.segment_of)
    by_type = group_unchecked(types.index_select(0, by_node.perm), relations)
    order = by_node.perm.index_select(0, by_type.perm)
    return keys, keys.index_select(0, order), by_type.ptr


def tiled_slots(types: Tensor, by_node: Segments, relations: int) -> Slots:
    """Fills whole tiles for each relation, and as many in all as any such graph could need.

    So the host learns nothing from the device. A spare slot repeats the one before it, and no edge
    reads it: even a NaN then reaches only the gradients that it would have reached anyway.
    """
    keys, in_order, edge_ptr = sort_keys(types, by_node, relations)
    edges = keys.size(0)
    most_slots = torch.sym_min(edges, relations * by_node.size)
    tiles = torch.sym_min(edges, most_slots // TILE + relations)

    seen = pad((pad(in_order, (1, 0), value=-1).diff() != 0).cumsum(0), (1, 0))
    spare = -seen.index_select(0, edge_ptr).diff() % TILE
    ends = seen[1:] + (spare.cumsum(0) - spare).index_select(0, in_order >> _NODE_BITS)
    places = torch.arange(1, tiles * TILE + 1, device=keys.device)
    padded = in_order.index_select(0, torch.searchsorted(ends, places, right=True) - 1)

    slots = group_unchecked(_nodes(padded), by_node.size)
    of_edges = torch.searchsorted(padded, keys, out_int32=True)
    by_relation = group_unchecked(padded[::TILE] >> _NODE_BITS, relations)
    return Slots(None, slots.segment_of, of_edges, by_relation, slots)
