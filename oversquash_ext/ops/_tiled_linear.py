"""The registered ops `tiled_linear`, `tiled_scatter` and `tiled_outer`: `typed_linear` for a GPU.

Each is one batched product for all relations, over tiles of slots (see graph/_slots.py), and reads
nothing back to the host. See `_slot_products.py`.
"""

from typing import Any

import torch
from torch import Tensor

from oversquash_ext.graph._csr import Segments
from oversquash_ext.graph._slots import TILE
from oversquash_ext.ops._pool import broadcast, pool
from oversquash_ext.ops._slot_products import autocast, define_products


def tiled_linear(x: Tensor, weight: Tensor, tiles: Segments, by_node: Segments | None) -> Tensor:
    """x[node(s)] @ weight[relation(s)] for each slot s. Without `by_node`, x has a row a slot."""
    node_ptr, slots_by_node, nodes = by_node or (None, None, None)
    return _linear_op(*autocast(x, weight), tiles.ptr, nodes, *tiles[1:], node_ptr, slots_by_node)


def _groups(
    tile_ptr: Tensor,
    nodes: Any,
    tiles_by_relation: Tensor,
    relations: Tensor,
    node_ptr: Any,
    slots_by_node: Any,
) -> tuple[Segments, Segments | None]:
    by_node = None if nodes is None else Segments(node_ptr, slots_by_node, nodes)
    return Segments(tile_ptr, tiles_by_relation, relations), by_node


def _in_tiles(x: Tensor, by_node: Segments | None = None) -> Tensor:
    rows = x if by_node is None else broadcast(x, by_node)
    return rows.unflatten(0, (rows.size(0) // TILE, TILE))


def _matrices(weight: Tensor, tiles: Segments) -> Tensor:
    return broadcast(weight.flatten(1), tiles).unflatten(1, weight.shape[1:])


def _linear(x: Tensor, weight: Tensor, *slots: Any) -> Tensor:
    tiles, by_node = _groups(*slots)
    rows = _in_tiles(x, by_node)
    y = x.new_empty(rows.size(0) * TILE, weight.size(2))
    torch.bmm(rows, _matrices(weight, tiles), out=_in_tiles(y))
    return y


def _scatter(y: Tensor, weight: Tensor, *others: Any) -> Tensor:
    tiles, by_node = _groups(*others[:-1])
    rows = y.new_empty(y.size(0), weight.size(1))
    torch.bmm(_in_tiles(y), _matrices(weight, tiles).mT, out=_in_tiles(rows))
    return rows if by_node is None else pool(rows, by_node, "sum")


def _outer(x: Tensor, y: Tensor, *slots: Any) -> Tensor:
    tiles, by_node = _groups(*slots)
    shares = x.new_empty(y.size(0) // TILE, x.size(1), y.size(1))
    torch.bmm(_in_tiles(x, by_node).mT, _in_tiles(y), out=shares)
    return pool(shares.flatten(1), tiles, "sum").unflatten(1, shares.shape[1:])


_linear_op = define_products(
    "tiled",
    "Tensor tile_ptr, Tensor? nodes, Tensor tiles_by_relation, Tensor relations, "
    "Tensor? node_ptr, Tensor? slots_by_node",
    _linear,
    _scatter,
    _outer,
)
