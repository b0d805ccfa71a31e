"""Reduces messages that depend on both ends: over all pairs in checkpointed tiles."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from oversquash_ext._compat.tracing import is_transformed
from oversquash_ext._layers.neighbours import Graph, Reduce, degrees, merge, reduce_sources
from oversquash_ext._layers.pair_tiles import PairTiles, Span
from oversquash_ext._layers.row_maps import Step
from oversquash_ext.graph import Adjacency, Complete, EdgesAndPairs
from oversquash_ext.graph._csr import Segments, group_unchecked
from oversquash_ext.graph._transfers import is_capturing
from oversquash_ext.ops import film_sum
from oversquash_ext.ops._gated_sum import gated_sum
from oversquash_ext.ops._pool import broadcast
from oversquash_ext.ops._rows import as_dtype
from oversquash_ext.reference import accumulator

# From a row of the target and a row of the source for each pair, to a row for each pair.
Message = Callable[[Tensor, Tensor], Tensor]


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
    elif in_tiles and graph.num_targets > 0:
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
    tiles = PairTiles(graph, max(at_targets.size(1), at_sources.size(1)))

    def tile(targets: Tensor, sources: Tensor, span: Span) -> Tensor:
        return over(targets, sources, tiles.edge_index(span))

    def by_span(x: Tensor, nodes: Segments, spans: list[range]) -> dict[range, Tensor]:
        # Splitting, unlike slicing, does not make a gradient of full size for each part.
        spans = list(dict.fromkeys(spans))
        parts = x.index_select(0, nodes.perm).split([len(own) for own in spans])
        return dict(zip(spans, parts, strict=True))

    targets = by_span(at_targets, graph._targets, [span.targets for span in tiles.spans])
    sources = by_span(at_sources, graph._sources, [span.sources for span in tiles.spans])
    # A capture cannot put the random state back, so it keeps the tiles.
    run = tile if is_capturing(graph.device) else partial(checkpoint, tile, use_reentrant=False)
    outs = [
        run(targets[own.targets], sources[own.sources], own) for own in tiles.spans if own.targets
    ]
    return torch.cat(outs).index_select(0, graph._targets.perm.argsort())
