"""The public attention ops: outᵢ = Σⱼ softmaxⱼ(scoreᵢⱼ) valueⱼ over each target's sources."""

from torch import Tensor

from oversquash_ext.graph import Adjacency, Complete
from oversquash_ext.graph._checks import check_dense, check_index_type, check_same_device
from oversquash_ext.ops._attend import attend
from oversquash_ext.ops._checks import (
    check_dropout,
    check_features,
    check_finite,
    check_floats,
    check_shape,
)
from oversquash_ext.ops._rows import promoted
from oversquash_ext.ops._tables import table_rows


def gat_attention(
    value: Tensor,
    src_score: Tensor,
    dst_score: Tensor,
    graph: Adjacency | Complete,
    negative_slope: float = 0.2,
    *,
    edge_bias: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Attention with the score LeakyReLU(src_scoreⱼ + dst_scoreᵢ + edge_biasᵢⱼ).

    Over a `Complete` it takes O(n log n + n C) time for each head, given self pairs, no dropout and
    a slope from 0 to 1. Otherwise time is quadratic. Memory is always linear.

    Args:
        value: [sources, H, C].
        src_score: [sources, H].
        dst_score: [targets, H].
        graph: the connectivity. No self loops are added, and a node without sources gets zeros.
        negative_slope: the negative slope of the LeakyReLU.
        edge_bias: [E, H], in the order of `edge_index`. Minus infinity masks an edge.
        dropout: the share of attention weights to drop. Pass 0 outside training.

    Returns:
        [targets, H, C] in the dtype of `value`.

    Examples:
        >>> value = torch.tensor([0.0, 8.0]).view(2, 1, 1)
        >>> score = torch.tensor([[1.0], [3.0]]).log()  # for the weights 1/4 and 3/4
        >>> ox.ops.gat_attention(value, score, score, ox.Complete.from_sizes([2])).flatten().round()
        tensor([6., 6.])
    """
    targets = _check_shared(value, "value", graph, edge_bias, dropout)
    check_shape(src_score, "src_score", value.shape[:2], graph)
    check_shape(dst_score, "dst_score", (targets, value.size(1)), graph)
    check_finite(negative_slope, "negative_slope")
    return attend(
        "gat",
        dst_score,
        src_score,
        value,
        graph,
        bias=edge_bias,
        slope=negative_slope,
        dropout=dropout,
    )


def gatv2_attention(
    src: Tensor,
    dst: Tensor,
    att: Tensor,
    graph: Adjacency | Complete,
    negative_slope: float = 0.2,
    *,
    edge_bias: Tensor | None = None,
    dropout: float = 0.0,
    edge_attr: Tensor | None = None,
    edge_map: Tensor | None = None,
) -> Tensor:
    """Attention with the score att · LeakyReLU(srcⱼ + dstᵢ) + edge_biasᵢⱼ, and `src` as the value.

    Args:
        src: [sources, H, C].
        dst: [targets, H, C].
        att: [H, C].
        graph: the connectivity. No self loops are added, and a node without sources gets zeros.
        negative_slope: the negative slope of the LeakyReLU.
        edge_bias: [E, H], in the order of `edge_index`. Minus infinity masks an edge.
        dropout: the share of attention weights to drop. Pass 0 outside training.
        edge_attr: gives each edge a vector, as in `dot_attention`. It is added inside the
            LeakyReLU, and not to the value, as in `GATv2Conv`.
        edge_map: [K, H C], as in `dot_attention`.

    Returns:
        [targets, H, C] in the promoted dtype of `src` and `dst`.

    Examples:
        >>> x, att = torch.tensor([1.0, 3.0]).view(2, 1, 1), torch.tensor([[50.0]])
        >>> ox.ops.gatv2_attention(x, x, att, ox.Complete.from_sizes([2])).flatten()  # the larger
        tensor([3., 3.])
    """
    targets = _check_shared(src, "src", graph, edge_bias, dropout)
    check_shape(dst, "dst", (targets, *src.shape[1:]), graph)
    check_shape(att, "att", src.shape[1:], graph)
    check_finite(negative_slope, "negative_slope")
    src, dst = promoted(src, dst)
    edge_attr, edge_map = _checked_vectors(edge_attr, edge_map, src, graph)
    return attend(
        "gatv2",
        dst,
        src,
        src,
        graph,
        weight=att,
        edge_attr=edge_attr,
        edge_map=edge_map,
        bias=edge_bias,
        slope=negative_slope,
        dropout=dropout,
    )


def dot_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    graph: Adjacency | Complete,
    scale: float | None = None,
    *,
    edge_bias: Tensor | None = None,
    dropout: float = 0.0,
    edge_attr: Tensor | None = None,
    edge_map: Tensor | None = None,
) -> Tensor:
    """Attention with the score scale · queryᵢ · keyⱼ + edge_biasᵢⱼ.

    Over an `Adjacency`, each edge may add a vector to its source's key and value, as in
    `TransformerConv`. With `edge_map`, the kernels make each vector when they need it, so nothing
    of size E H C is stored. Floats then add E K H C to the time: if K is as large as H C, multiply
    first.

    | `edge_attr`, in the order of `edge_index` | `edge_map` | the vector |
    |---|---|---|
    | floats [E, H, C] | None | the edge's row |
    | floats [E, K] | [K, H C] | `edge_attr @ edge_map` |
    | integers [E] or [E, columns] | a small table [K, H C] | the sum of the named rows |

    Args:
        query: [targets, H, C].
        key: [sources, H, C].
        value: [sources, H, C].
        graph: the connectivity. No self loops are added, and a node without sources gets zeros.
        scale: by default 1 / √C.
        edge_bias: [E, H], in the order of `edge_index`. Minus infinity masks an edge.
        dropout: the share of attention weights to drop. Pass 0 outside training.
        edge_attr: see the table. Row numbers are checked on each call, which synchronises a GPU.
        edge_map: see the table. Both get gradients.

    Returns:
        [targets, H, C] in the promoted dtype of `query`, `key` and `value`.

    Examples:
        >>> zeros, value = torch.zeros(3, 1, 1), torch.tensor([1.0, 3.0, 5.0]).view(3, 1, 1)
        >>> graphs = ox.Complete(torch.tensor([0, 0, 1]))
        >>> ox.ops.dot_attention(zeros, zeros, value, graphs).flatten()  # equal scores: the mean
        tensor([2., 2., 5.])
    """
    targets = _check_shared(value, "value", graph, edge_bias, dropout)
    check_shape(key, "key", value.shape, graph)
    check_shape(query, "query", (targets, *value.shape[1:]), graph)
    if scale is None:
        scale = value.size(2) ** -0.5
    else:
        check_finite(scale, "scale")
    query, key, value = promoted(query, key, value)
    edge_attr, edge_map = _checked_vectors(edge_attr, edge_map, value, graph)
    return attend(
        "dot",
        query,
        key,
        value,
        graph,
        bias=edge_bias,
        edge_attr=edge_attr,
        edge_map=edge_map,
        scale=scale,
        dropout=dropout,
    )


def _checked_vectors(
    edge_attr: Tensor | None, edge_map: Tensor | None, value: Tensor, graph: Adjacency | Complete
) -> tuple[Tensor | None, Tensor | None]:
    """Returns the two in the shapes that `attend` takes."""
    if edge_attr is None:
        if edge_map is not None:
            raise ValueError("edge_map was given without edge_attr")
        return None, None
    if isinstance(graph, Complete):
        raise ValueError("edge_attr cannot be used with a Complete, which lists no edges")
    edges, (_, heads, width) = graph.num_edges, value.shape
    if edge_map is None:
        check_shape(edge_attr, "without edge_map, edge_attr", (edges, heads, width), graph)
        return edge_attr, None
    check_floats(edge_map, "edge_map")
    if edge_map.dim() != 2 or edge_map.size(0) == 0:
        raise ValueError(
            f"edge_map must have shape [K, {heads * width}] with K above 0, not "
            f"{list(edge_map.shape)}"
        )
    check_shape(edge_map, "edge_map", (edge_map.size(0), heads * width), graph)
    check_dense(edge_attr, "edge_attr")
    if edge_attr.is_floating_point():
        check_shape(edge_attr, "edge_attr", (edges, edge_map.size(0)), graph)
    else:
        check_index_type(edge_attr, "edge_attr")
        check_same_device(edge_attr, "edge_attr", graph.device, "the graph")
        if edge_attr.dim() not in (1, 2) or edge_attr.size(0) != edges:
            raise ValueError(
                f"integer edge_attr must have shape [{edges}] or [{edges}, columns], not "
                f"{list(edge_attr.shape)}"
            )
        edge_attr = edge_attr.unsqueeze(1) if edge_attr.dim() == 1 else edge_attr
        edge_attr = table_rows(edge_attr, edge_map.size(0), "edge_attr", "edge_map")
    return edge_attr, edge_map.unflatten(1, (heads, width))


def _check_shared(
    value: Tensor, name: str, graph: Adjacency | Complete, edge_bias: Tensor | None, dropout: float
) -> int:
    """Checks what all three ops take, and returns the number of targets."""
    check_features(value, graph, name)
    if value.dim() != 3 or value.size(1) == 0 or value.size(2) == 0:
        raise ValueError(
            f"{name} must have shape [nodes, heads, channels], with at least one head and one "
            f"channel, not {list(value.shape)}"
        )
    check_dropout(dropout)
    if edge_bias is not None:
        if isinstance(graph, Complete):
            raise ValueError("edge_bias cannot be used with a Complete, which lists no edges")
        check_shape(edge_bias, "edge_bias", (graph.num_edges, value.size(1)), graph)
    return graph.num_targets
