"""Reduces messages that depend on both ends: over all pairs in checkpointed tiles."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from oversquash_ext._compat.tracing import is_transformed
from oversquash_ext._layers.neighbours import Graph, Reduce, degrees, merge, reduce_sources
from oversquash_ext._layers.row_maps import Step
from oversquash_ext.graph import Adjacency, Complete, EdgesAndPairs
from oversquash_ext.graph._csr import Segments, group_unchecked
from oversquash_ext.graph._pairs import pairs_into
from oversquash_ext.graph._transfers import is_capturing
from oversquash_ext.ops import film_sum
from oversquash_ext.ops._gated_sum import gated_sum
from oversquash_ext.ops._pool import broadcast
from oversquash_ext.ops._rows import as_dtype
from oversquash_ext.reference import accumulator

# From a row of the target and a row of the source for each pair, to a row for each pair.
Message = Callable[[Tensor, Tensor], Tensor]

# Values in one tensor of a tile: within the cache on a CPU, and enough to fill a GPU.
TILE_VALUES = {"cpu": 2**20, "other": 2**25}


def fused_messages(
    value: Tensor, gate: Tensor | None, shift: Tensor, graph: Graph, reduce: str, act: Step
) -> Tensor:
    """The sum or mean of act(gateᵢ ⊙ valueⱼ + shiftᵢ)."""
    assert act.activation is not None
    dtype = torch.promote_types(value.dtype, shift.dtype)
    value = as_dtype(value, accumulator(dtype))  # The sum of a mean may be too large for 16 bits.
    over = partial(
        film_sum, value, gate, shift, activation=act.activation, negative_slope=act.slope
    )
    out = over(graph.edges) + over(graph.pairs) if isinstance(graph, EdgesAndPairs) else over(graph)
    return _from_sums(out, graph, reduce, dtype)


def gated_messages(
    key: Tensor, query: Tensor, value: Tensor, graph: Complete, reduce: str
) -> Tensor:
    """The sum or mean of sigmoid(keyᵢ + queryⱼ) ⊙ valueⱼ."""
    return _from_sums(gated_sum(key, query, value, graph), graph, reduce, value.dtype)


def _from_sums(sums: Tensor, graph: Graph, reduce: str, dtype: torch.dtype) -> Tensor:
    if reduce == "mean":  # Integer divisors would be converted again for every channel.
        sums = sums / degrees(graph).clamp(min=1).to(sums.dtype).unsqueeze(1)
    return as_dtype(sums, dtype)


def reduce_messages(
    message: Message,
    at_targets: Tensor,
    at_sources: Tensor,
    graph: Graph,
    reduce: Reduce,
    max_pairs: int,
    in_tiles: bool = True,
) -> Tensor:
    """Tiles need a `message` that treats each row on its own. Without them, `max_pairs` holds."""
    over = partial(_over_edges, message, reduce)
    if isinstance(graph, Adjacency):
        return _over_groups(message, reduce, at_targets, at_sources, *map(graph._edges_by, (0, 1)))
    if isinstance(graph, EdgesAndPairs):
        assert isinstance(reduce, str)
        listed, paired = (
            reduce_messages(message, at_targets, at_sources, part, reduce, max_pairs, in_tiles)
            for part in (graph.edges, graph.pairs)
        )
        return merge(reduce, listed, paired, degrees(graph.edges), degrees(graph.pairs))
    # The number of tiles depends on the data, and torch.func cannot checkpoint.
    if torch.compiler.is_compiling() or is_transformed():
        user = "Under torch.compile or torch.func, a layer that runs in tiles"
    elif in_tiles and graph.num_nodes > 0:
        return _in_tiles(over, at_targets, at_sources, graph)
    else:
        user = "A message that may mix rows"
    return over(at_targets, at_sources, graph._all_pairs(max_pairs, user))


def _over_edges(
    message: Message, reduce: Reduce, at_targets: Tensor, at_sources: Tensor, edge_index: Tensor
) -> Tensor:
    by_source = group_unchecked(edge_index[0], at_sources.size(0))
    by_target = group_unchecked(edge_index[1], at_targets.size(0))
    return _over_groups(message, reduce, at_targets, at_sources, by_source, by_target)


def _over_groups(
    message: Message,
    reduce: Reduce,
    at_targets: Tensor,
    at_sources: Tensor,
    by_source: Segments,
    by_target: Segments,
) -> Tensor:
    messages = message(broadcast(at_targets, by_target), broadcast(at_sources, by_source))
    return reduce_sources(messages, by_target, reduce)


def _in_tiles(
    over: Callable[..., Tensor], at_targets: Tensor, at_sources: Tensor, graph: Complete
) -> Tensor:
    def tile(targets: Tensor, sources: Tensor, graphs: Segments, first: int, pairs: int) -> Tensor:
        numbers = torch.arange(first, first + targets.size(0), device=targets.device)
        edge_index = pairs_into(graphs, numbers, graph.self_pairs, pairs)
        edge_index[1] -= first
        return over(targets, sources, edge_index)

    width = max(at_targets.size(1), at_sources.size(1), 1)
    budget = max(TILE_VALUES["cpu" if at_targets.is_cpu else "other"] // width, 1)
    blocks = list(blocks_of_graphs(graph._host_sizes().tolist(), budget))
    order, left_out = graph._graphs.perm.long(), int(not graph.self_pairs)
    # Splitting, unlike slicing, does not make a gradient of full size for each part.
    parts = (
        x.index_select(0, order).split([sum(sizes) for _, sizes in blocks])
        for x in (at_targets, at_sources, graph._graphs.segment_of)
    )
    # A capture cannot put the random state back, so it keeps the tiles.
    run = tile if is_capturing(order.device) else partial(checkpoint, tile, use_reentrant=False)
    outs = []
    for (first_graph, sizes), targets, sources, batch in zip(blocks, *parts, strict=True):
        graphs = group_unchecked(batch - first_graph, len(sizes))
        if len(sizes) > 1:
            pairs = sum(size * (size - left_out) for size in sizes)
            outs.append(run(targets, sources, graphs, 0, pairs))
            continue
        rows = max(budget // sizes[0], 1)
        for place, own in enumerate(targets.split(rows)):
            outs.append(run(own, sources, graphs, place * rows, len(own) * (sizes[0] - left_out)))
    return torch.cat(outs).index_select(0, order.argsort())


def blocks_of_graphs(sizes: list[int], budget: int) -> Iterator[tuple[int, list[int]]]:
    """Runs of graphs with at most `budget` pairs: the first graph, and the sizes from it on.

    A larger graph is alone. No run starts or ends with an empty graph.
    """
    first = last = pairs = 0
    for number, size in enumerate(sizes):
        if size == 0:
            continue
        if pairs and pairs + size * size > budget:
            yield first, sizes[first : last + 1]
            pairs = 0
        first, last, pairs = first if pairs else number, number, pairs + size * size
    yield first, sizes[first : last + 1]
