"""Takes an attention layer's graph apart into listed edges and pairs, and joins their softmaxes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from oversquash_ext._layers.added_loops import refuse_loops_across_graphs
from oversquash_ext._layers.listening import announce
from oversquash_ext._layers.neighbours import Graph, degrees, graph_sizes, pairs_of, reduce_sources
from oversquash_ext.graph import Adjacency, Complete, EdgesAndPairs
from oversquash_ext.graph._checks import check_dense, check_same_device
from oversquash_ext.graph._csr import Segments, group_unchecked
from oversquash_ext.graph._transfers import upload
from oversquash_ext.ops._attend import attend, attend_with_lse, merge_attention
from oversquash_ext.ops._scatter import scatter_unchecked
from oversquash_ext.reference import accumulator

# The reductions that can give a loop its features from edges and pairs together.
FILLS_BESIDE_PAIRS = ("mean", "sum", "add")
# The query, the key and the value.
Heads = tuple[Tensor, Tensor, Tensor]


class Parts(NamedTuple):
    """The sources of a layer's softmax. One of `edges` and `pairs` may be None.

    Attributes:
        loops: how many nodes get a loop among `edges`, in place of their listed ones. Between two
            sets, `pairs` holds them too.
        features: a row for each edge and then for each loop, or None.
        weighs_pairs: whether each pair weighs 1/n of its graph.
    """

    edges: Adjacency | None
    pairs: Complete | None
    loops: int = 0
    features: Tensor | None = None
    weighs_pairs: bool = False


def parts_of(
    layer: Any, graph: Graph, edge_attr: Tensor | None, pair_attr: Tensor | None, weighs_pairs: bool
) -> Parts:
    """Adds the layer's loops to the graph, and finds their features."""
    adds_loops, pairs = getattr(layer, "add_self_loops", False), None
    if adds_loops and not isinstance(graph, Adjacency):
        refuse_loops_across_graphs(pairs_of(graph), type(layer).__name__)
    if isinstance(graph, Complete):
        if edge_attr is not None:
            raise ValueError("edge_attr cannot be used with a Complete, which lists no edges")
        if not (adds_loops and weighs_pairs):  # A weight that all sources share cancels.
            return Parts(None, graph._with_self_pairs(True) if adds_loops else graph)
        nothing = torch.empty(2, 0, dtype=torch.int32, device=graph.device)
        edges, pairs = Adjacency._unchecked(nothing, graph.num_sources, graph.num_targets), graph
        edge_attr = None if pair_attr is None else pair_attr[:0]
    elif isinstance(graph, EdgesAndPairs):
        _check_both_have_features(layer, edge_attr, pair_attr)
        edges, pairs = graph.edges, graph.pairs
    else:
        edges = graph
    loops = min(edges.num_sources, edges.num_targets) if adds_loops else 0
    if adds_loops and pairs is not None and not pairs.is_bipartite:
        pairs = pairs._with_self_pairs(False)
    if edge_attr is None:
        return Parts(edges, pairs, loops, None, weighs_pairs)
    rows = _checked_rows(layer, edge_attr, edges)
    if loops > 0:
        fill = layer.fill_value
        if pairs is not None and pair_attr is not None and isinstance(fill, str):
            of_loops = _reduced_with_pairs(rows, edges, pair_attr, pairs, fill, weighs_pairs)
        else:
            of_loops = _loop_features(rows, edges, loops, fill)
        rows = torch.cat([rows, of_loops])
    return Parts(edges, pairs, loops, rows, weighs_pairs)


def attend_parts(
    score: str,
    parts: Parts,
    heads: Heads,
    of_pairs: Heads,
    of_edges: dict[str, Any],
    **options: Any,
) -> Tensor:
    """One softmax over all parts. The edges take `heads`, and the further options `of_edges`."""
    announce(score, parts, heads, of_pairs, of_edges, **options)
    if parts.edges is None:
        assert parts.pairs is not None
        return attend(score, *of_pairs, parts.pairs, **options)
    query, key, value = heads
    of_edges = {**of_edges, **options, "loops": parts.loops}
    if parts.pairs is None:
        return attend(score, query, key, value, parts.edges, **of_edges)
    if parts.pairs.is_bipartite and parts.loops > 0:
        assert parts.features is None
        assert not (score == "gat" and parts.weighs_pairs)  # Its bias enters before the slope.
        of_edges["bias"] = _without_pairs_of_loops(parts, value)
    listed = attend_with_lse(score, query, key, value, parts.edges, **of_edges)
    out, lse = attend_with_lse(score, *of_pairs, parts.pairs, **options)
    if parts.weighs_pairs:
        lse = lse - graph_sizes(parts.pairs).unsqueeze(1).to(lse.dtype).log()
    return merge_attention([listed, (out, lse)])


def _without_pairs_of_loops(parts: Parts, value: Tensor) -> Tensor:
    """Returns the log weight of each edge, and of each loop less what its pair brings."""
    assert parts.edges is not None
    assert parts.pairs is not None
    sizes = graph_sizes(parts.pairs)[: parts.loops].to(accumulator(value.dtype))
    of_pairs = sizes.reciprocal() if parts.weighs_pairs else torch.ones_like(sizes)
    weights = torch.nn.functional.pad((-of_pairs).log1p(), (parts.edges.num_edges, 0))
    return weights.unsqueeze(1).repeat(1, value.size(1))


def _check_both_have_features(
    layer: Any, edge_attr: Tensor | None, pair_attr: Tensor | None
) -> None:
    user = f"On an EdgesAndPairs, {type(layer).__name__}"
    if edge_attr is not None and pair_attr is None:
        raise ValueError(f"{user} takes no edge_attr: the pairs would have none")
    if edge_attr is None and pair_attr is not None:
        raise ValueError(
            f"{user} needs edge_attr for the real edges too. Hand it to the layer in a model, and "
            "use fully_adjacent(model, keep_edges=True)."
        )


def _checked_rows(layer: Any, edge_attr: Tensor, graph: Adjacency) -> Tensor:
    if layer.lin_edge is None:
        raise ValueError(f"edge_attr needs a {type(layer).__name__} that was built with edge_dim")
    check_dense(edge_attr, "edge_attr")
    check_same_device(edge_attr, "edge_attr", graph.device, "the graph")
    if edge_attr.dim() not in (1, 2) or edge_attr.size(0) != graph.num_edges:
        raise ValueError(
            f"edge_attr must have shape [{graph.num_edges}, edge_dim], not {list(edge_attr.shape)}"
        )
    return edge_attr.unsqueeze(1) if edge_attr.dim() == 1 else edge_attr


def _loop_features(rows: Tensor, graph: Adjacency, loops: int, fill: Any) -> Tensor:
    if isinstance(fill, str):
        segments = _by_loop(graph, loops)
        if fill == "mul":
            return scatter_unchecked(rows, segments.segment_of, loops + 1, fill)[:loops]
        return reduce_sources(rows, segments, fill)[:loops]
    if isinstance(fill, Tensor):
        return upload(fill, rows.device).to(rows.dtype).expand(loops, rows.size(1))
    return rows.new_full((loops, rows.size(1)), 1 if fill is None else fill)


def _reduced_with_pairs(
    rows: Tensor,
    edges: Adjacency,
    pair_attr: Tensor,
    pairs: Complete,
    fill: str,
    weighs_pairs: bool,
) -> Tensor:
    """The sum or mean of the features of each node's edges and pairs, but for loops."""
    segments, others = _by_loop(edges, edges.num_targets), degrees(pairs).unsqueeze(1)
    dtype = accumulator(rows.dtype)
    others = others / graph_sizes(pairs).unsqueeze(1).to(dtype) if weighs_pairs else others
    total = reduce_sources(rows.to(dtype), segments, "sum")[:-1] + others * pair_attr.to(dtype)
    if fill == "mean":
        counts = segments.counts()[:-1, None] + others
        total = total / counts.where(counts > 0, 1)
    return total.to(rows.dtype)


def _by_loop(graph: Adjacency, loops: int) -> Segments:
    """Groups the edges by their target. Listed loops go to one more segment, which is dropped."""

    def make() -> Segments:
        source, target = graph._edge_index.unbind()
        segment_of = target.masked_fill(source == target, loops).clamp_(max=loops)
        return group_unchecked(segment_of, loops + 1)

    return graph._derive(("loop features", loops), make)
