"""The registered ops `tiled_linear`, `tiled_scatter` and `tiled_outer`: `typed_linear` for a GPU.

Each is one batched product for all relations, over tiles of slots (see graph/_slots.py), and reads
nothing back to the host. See `_slot_products.py`.
"""

import torch
from torch import Tensor

from oversquash_ext.graph._csr import Segments
from oversquash_ext.graph._slots import TILE
from oversquash_ext.ops._pool import broadcast, pool
from oversquash_ext.ops._slot_products import autocast, define_products


def tiled_linear(x: Tensor, weight: Tensor, tiles: Segments, by_node: Segments | None) -> Tensor:
    """x[node(s)] @ weight[relation(s)] for each slot s. Without `by_node`, x has a row a slot."""
    return _linear_op(*autocast(x, weight), tiles, by_node)


def _in_tiles(x: Tensor, by_node: Segments | None = None) -> Tensor:
    rows = x if by_node is None else broadcast(x, by_node)
    return rows.unflatten(0, (rows.size(0) // TILE, TILE))


def _matrices(weight: Tensor, tiles: Segments) -> Tensor:
    return broadcast(weight.flatten(1), tiles).unflatten(1, weight.shape[1:])


def _linear(x: Tensor, weight: Tensor, tiles: Segments, by_node: Segments | None) -> Tensor:
    rows = _in_tiles(x, by_node)
    y = x.new_empty(rows.size(0) * TILE, weight.size(2))
    torch.bmm(rows, _matrices(weight, tiles), out=_in_tiles(y))
    return y


def _scatter(
    y: Tensor, weight: Tensor, tiles: Segments, by_node: Segments | None, rows: int
) -> Tensor:
    x = y.new_empty(y.size(0), weight.size(1))
    torch.bmm(_in_tiles(y), _matrices(weight, tiles).mT, out=_in_tiles(x))
    return x if by_node is None else pool(x, by_node, "sum")


def _outer(x: Tensor, y: Tensor, tiles: Segments, by_node: Segments | None) -> Tensor:
    shares = x.new_empty(y.size(0) // TILE, x.size(1), y.size(1))
    torch.bmm(_in_tiles(x, by_node).mT, _in_tiles(y), out=shares)
    return pool(shares.flatten(1), tiles, "sum").unflatten(1, shares.shape[1:])


_linear_op = define_products("tiled", _linear, _scatter, _outer)
