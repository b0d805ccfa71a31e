"""Reduces any expression over all pairs in tiles. Every order of derivative computes them again."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oversquash_ext._convert.lazy_edges.expression import Apply, Constant, Expr, Gather, compute
from oversquash_ext._convert.lazy_edges.modes import without_autocast
from oversquash_ext._convert.lazy_edges.parts import AllPairs, gathered
from oversquash_ext._layers.neighbours import Reduce, reduce_sources
from oversquash_ext._layers.pair_tiles import PairTiles
from oversquash_ext.graph import Complete
from oversquash_ext.graph._csr import Segments, group_unchecked
from oversquash_ext.ops._rows import as_dtype
from oversquash_ext.reference import accumulator

# Which rows of a tensor a tile reads or writes.
TARGETS, SOURCES, ALL = range(3)


class Tile(NamedTuple):
    """Both fields are indexed by TARGETS and SOURCES. Nodes are in their graphs' order."""

    rows: tuple[slice, slice, Any]
    segments: tuple[Segments, Segments]


class Job(NamedTuple):
    """Sums `run(tile, *inputs)` over the tiles. Each input and output has its kind of rows."""

    tiles: Callable[[], Iterator[Tile]]
    run: Callable[..., Sequence[Tensor | None]]
    inputs: Sequence[int]
    outputs: Sequence[int]
    shapes: Sequence[Sequence[int]]


class _InTiles(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: Job, *inputs: Tensor) -> tuple[Tensor | None, ...]:
        ctx.job = job
        ctx.save_for_backward(*inputs)
        totals: list[Any] = [None] * len(job.outputs)
        with without_autocast(inputs[0].device):
            for tile in job.tiles():
                given = [own[tile.rows[kind]] for own, kind in zip(inputs, job.inputs, strict=True)]
                for place, result in enumerate(job.run(tile, *given)):
                    if result is None:
                        continue
                    if totals[place] is None:
                        dtype = accumulator(result.dtype)
                        totals[place] = result.new_zeros(job.shapes[place], dtype=dtype)
                    totals[place][tile.rows[job.outputs[place]]].add_(result)
        return tuple(totals)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        job, inputs = ctx.job, ctx.saved_tensors
        wanted = [place for place, needs in enumerate(ctx.needs_input_grad[1:]) if needs]
        used = [place for place, grad in enumerate(grads) if grad is not None]
        derived = Job(
            job.tiles,
            partial(_tile_gradients, job.run, len(inputs), wanted, used),
            [*job.inputs, *(job.outputs[place] for place in used)],
            [job.inputs[place] for place in wanted],
            [inputs[place].shape for place in wanted],
        )
        found = _InTiles.apply(derived, *inputs, *(grads[place] for place in used))
        by_place = dict(zip(wanted, found, strict=True))
        return None, *map(by_place.get, range(len(inputs)))


def _tile_gradients(
    run: Any, count: int, wanted: list[int], used: list[int], tile: Tile, *given: Tensor
) -> Sequence[Tensor | None]:
    def results(*inputs: Tensor) -> list[Tensor | None]:
        outs = run(tile, *inputs)
        return [outs[place] for place in used]

    return vjp(results, given[:count], given[count:], wanted)


def vjp(
    function: Callable[..., Sequence[Tensor | None]],
    inputs: Sequence[Any],
    grads: Sequence[Tensor],
    wanted: Sequence[int],
) -> Sequence[Tensor | None]:
    """Runs `function` again, for the gradients of the `wanted` inputs. They are differentiable."""
    create_graph, given = torch.is_grad_enabled(), list(inputs)
    with torch.enable_grad():
        for place in wanted:  # An alias counts no path by which one input depends on another.
            own = given[place]
            is_linked = create_graph and own.requires_grad
            given[place] = own.view_as(own) if is_linked else own.detach().requires_grad_()
        pairs = [
            (out, as_dtype(grad, out.dtype))
            for out, grad in zip(function(*given), grads, strict=True)
            if out is not None and out.requires_grad
        ]
    if not pairs:
        return [None] * len(wanted)
    outs, grads = zip(*pairs, strict=True)
    leaves = [given[place] for place in wanted]
    return torch.autograd.grad(outs, leaves, grads, create_graph=create_graph, allow_unused=True)


class _Tiled:
    """An expression's inputs, with the nodes in their graphs' order, and its rows in a tile."""

    def __init__(self, expr: Expr, part: AllPairs, end: int) -> None:
        self.expr, self.end, pairs = expr, end, part.graph(end)
        found: dict[tuple[int, int], Tensor] = {}
        _find_inputs(expr, end, found, set())
        # By TARGETS and SOURCES, unless both are in order already.
        ends = pairs._targets, pairs._sources
        self.orders = [] if pairs._extents.size(1) else [own.perm.long() for own in ends]
        self.keys, self.kinds = list(found), [kind for _, kind in found]
        self.inputs = [
            own.index_select(0, self.orders[kind]) if self.orders and kind != ALL else own
            for (_, kind), own in found.items()
        ]
        self.tiles = partial(_tiles, pairs, expr.widest, part.has_graph)

    def rows(self, tile: Tile, given: Sequence[Tensor]) -> Tensor:
        by_key = dict(zip(self.keys, given, strict=True))

        def rows_of(leaf: Any) -> Tensor | None:
            if isinstance(leaf, Apply):
                return None
            tensor, kind = _input_of(leaf, self.end)
            own = by_key[id(tensor), kind]
            if isinstance(leaf, Constant):
                return own.expand(tile.segments[TARGETS].segment_of.size(0), *leaf.tail)
            return own if kind == ALL else gathered(own, tile.segments[kind])

        return compute(self.expr, rows_of)


def reduce_in_tiles(
    expr: Expr, part: AllPairs, end: int, reduce: Reduce, dtype: torch.dtype
) -> Tensor:
    """Reduces `expr` into the nodes at `end`, in `dtype`."""
    tiled = _Tiled(expr, part, end)

    def run(tile: Tile, *given: Tensor) -> list[Tensor]:
        messages = as_dtype(tiled.rows(tile, given), dtype)
        return [reduce_sources(messages, tile.segments[TARGETS], reduce)]

    job = Job(tiled.tiles, run, tiled.kinds, [TARGETS], [(part.sizes[end], *expr.tail)])
    (out,) = _InTiles.apply(job, *tiled.inputs)
    return out.index_select(0, tiled.orders[TARGETS].argsort()) if tiled.orders else out


def chosen_pairs(mask: Expr, part: AllPairs, check_count: Callable[[int], None]) -> Tensor:
    """Lists only the pairs for which `mask` holds, in their order."""
    tiled, found, count = _Tiled(mask, part, part.sorted_end), [], 0
    with torch.no_grad():
        for tile in tiled.tiles():
            given = map(Tensor.__getitem__, tiled.inputs, (tile.rows[own] for own in tiled.kinds))
            ends = [
                tile.segments[own].segment_of + tile.rows[own].start for own in (SOURCES, TARGETS)
            ]
            found.append(torch.stack(ends)[:, tiled.rows(tile, list(given))])
            check_count(count := count + found[-1].size(1))
    listed = torch.cat(found, 1).long()
    if tiled.orders:
        listed = torch.stack([tiled.orders[SOURCES][listed[0]], tiled.orders[TARGETS][listed[1]]])
        listed = listed[:, listed[1].argsort(stable=True)]
    return listed if part.sorted_end else listed.flip(0)


def _input_of(leaf: Any, end: int) -> tuple[Tensor, int]:
    if isinstance(leaf, Gather):
        return leaf.tensor, TARGETS if leaf.end == end else SOURCES
    return leaf if isinstance(leaf, Tensor) else leaf.tensor, ALL


def _find_inputs(expr: Any, end: int, found: dict[tuple[int, int], Tensor], seen: set[int]) -> None:
    if id(expr) in seen or not isinstance(expr, (Expr, Tensor)):
        return
    seen.add(id(expr))
    if isinstance(expr, Apply):
        for operand in expr.operands:
            _find_inputs(operand, end, found, seen)
    else:
        tensor, kind = _input_of(expr, end)
        found[id(tensor), kind] = tensor


def _tiles(pairs: Complete, width: int, with_diagonal: bool) -> Iterator[Tile]:
    tiles = PairTiles(pairs, width)
    for span in tiles.spans:
        if span.pairs == 0:
            continue
        targets, sources = (slice(own.start, own.stop) for own in (span.targets, span.sources))
        source, target = listed = tiles.edge_index(span)
        if not with_diagonal:
            is_kept = pairs._sources.perm[sources][source] != pairs._targets.perm[targets][target]
            source, target = listed[:, is_kept]
        yield Tile(
            (targets, sources, ...),
            (
                group_unchecked(target, len(span.targets)),
                group_unchecked(source, len(span.sources)),
            ),
        )
