"""`aggregate_messages` and `edge_messages`: messages made from an edge's ends and its features."""

from typing import Any, NamedTuple

from torch import Tensor

from oversquash_ext import _native, reference
from oversquash_ext.graph import Adjacency
from oversquash_ext.graph._checks import (
    as_count,
    check_dense,
    check_index_type,
    check_same_device,
)
from oversquash_ext.ops import _film_sum, _message_kernels
from oversquash_ext.ops._checks import check_finite, check_floats, check_shape
from oversquash_ext.ops._tables import table_rows

ACTIVATIONS = (*_film_sum.ACTIVATIONS, "softplus")
REDUCTIONS = ("sum", "add", "mean", "max", "min", "softmax")


class MessageTerm(NamedTuple):
    """Stands for activation(sourceⱼ + targetᵢ + edge term), on each edge from j to i.

    Any of the three may be None, but not all.

    Attributes:
        source: [sources, C].
        target: [targets, C].
        edge: floats [E, C], in the order of `edge_index`. With `edge_map`, floats [E, K], or int32
            or int64 row numbers [E, K]. Those are checked on each call, which synchronises a GPU.
        edge_map: [K, C], which makes the edge term `edge @ edge_map`. For row numbers it is a table
            [T, C], and the edge term is the sum of the K rows. Beyond about 64 features or a few
            hundred rows, fewer threads share its gradient.
        activation: one of those of `film_sum`, or "softplus".
        negative_slope: the negative slope of "leaky_relu".

    Examples:
        >>> x, bonds = torch.tensor([[1.0], [2.0]]), torch.tensor([[10.0], [-10.0]])
        >>> gine = ox.ops.MessageTerm(source=x, edge=bonds, activation="relu")
        >>> ox.ops.edge_messages(gine, ox.Adjacency(torch.tensor([[0, 1], [1, 0]]), 2)).tolist()
        [[11.0], [0.0]]
    """

    source: Tensor | None = None
    target: Tensor | None = None
    edge: Tensor | None = None
    edge_map: Tensor | None = None
    activation: str = "identity"
    negative_slope: float = 0.01


def aggregate_messages(
    value: MessageTerm,
    graph: Adjacency,
    reduce: str = "sum",
    *,
    gate: MessageTerm | None = None,
    edge_weight: Tensor | None = None,
    normalize: float | None = None,
) -> Tensor:
    """Reduces edge_weight · gate ⊙ value over each target's edges, and stores no message.

    The only tensor of E × C is the gradient of edge features of that shape. Backward makes each
    message again, so time is E K C in each of up to three passes. Tied maxima or minima share the
    gradient equally.

    Args:
        value: the message.
        graph: the connectivity. No self loops are added, and a node without sources gets zeros.
        reduce: "sum" (or "add"), "mean", "max", "min" or "softmax". The last is a sum in which each
            channel of the gate is replaced by its softmax over the target's edges. Without a gate,
            it takes the softmax of the value.
        gate: multiplies the value, channel by channel.
        edge_weight: [E], or [E, H] for H heads of C / H adjacent channels each.
        normalize: if given, a sum is divided by the sum of its gates plus this number, as in
            GatedGCN. Where that is zero, so is the result.

    Returns:
        [targets, C] in the promoted dtype of the floating tensors.

    Examples:
        >>> graph = ox.Adjacency(torch.tensor([[0, 1], [2, 2]]), 3)
        >>> x = torch.tensor([[1.0], [2.0], [4.0]])
        >>> value, gate = ox.ops.MessageTerm(source=x), ox.ops.MessageTerm(target=x)
        >>> ox.ops.aggregate_messages(value, graph, gate=gate).flatten()  # 4 · 1 + 4 · 2
        tensor([ 0.,  0., 12.])
    """
    if reduce not in REDUCTIONS:
        raise ValueError(f"reduce must be one of {', '.join(REDUCTIONS)}, not {reduce!r}")
    reduce = "sum" if reduce == "add" else reduce
    width = _check_terms(value, gate, graph)
    if normalize is not None:
        check_finite(normalize, "normalize")
        if gate is None or reduce != "sum":
            raise ValueError("normalize needs a gate, and reduce='sum'")
        reduce = "normalized"
    if edge_weight is not None:
        edge_weight = _weights_by_head(edge_weight, width, graph)
    return _run(value, gate, edge_weight, reduce, float(normalize or 0), 0, graph)


def edge_messages(
    value: MessageTerm,
    graph: Adjacency,
    *,
    gate: MessageTerm | None = None,
    heads: int | None = None,
) -> Tensor:
    """Computes gate ⊙ value for each edge, in the order of `edge_index`.

    Args:
        value: the message.
        graph: the connectivity.
        gate: multiplies the value, channel by channel.
        heads: if given, sums each run of C / heads adjacent channels, and stores no message.

    Returns:
        [E, C] or [E, heads], in the promoted dtype of the floating tensors.

    Examples:
        >>> graph = ox.Adjacency(torch.tensor([[0, 1], [1, 1]]), 2)
        >>> x = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
        >>> value, gate = ox.ops.MessageTerm(source=x), ox.ops.MessageTerm(target=x)
        >>> ox.ops.edge_messages(value, graph, gate=gate, heads=1).tolist()  # xⱼ · xᵢ
        [[11.0], [25.0]]
    """
    width = _check_terms(value, gate, graph)
    if heads is not None:
        heads = as_count(heads, "heads")
        _check_heads(heads, width, "heads")
    return _run(value, gate, None, "none", 0.0, heads or 0, graph)


def _run(
    value: MessageTerm,
    gate: MessageTerm | None,
    weight: Tensor | None,
    reduce: str,
    eps: float,
    heads: int,
    graph: Adjacency,
) -> Tensor:
    gate = _NO_GATE if gate is None else gate
    # Features that both terms read get one gradient, not two that autograd must add.
    shares_edge = (
        value.edge is not None
        and value.edge is gate.edge
        and value.edge.is_floating_point()
        and (value.edge_map is None) == (gate.edge_map is None)
    )
    activations = (
        *(value.activation, float(value.negative_slope)),
        *(gate.activation, float(gate.negative_slope)),
    )
    form = reference.MessageForm(*activations, shares_edge, reduce, eps, heads)
    value_edge, gate_edge = _edge(value, "value"), None if shares_edge else _edge(gate, "gate")
    args: Any = (
        *(value.source, value.target, value_edge, value.edge_map),
        *(gate.source, gate.target, gate_edge, gate.edge_map),
        *(weight, form, graph._csr),
    )
    if _native.needs_reference(graph.device):
        return reference.messages(*args)
    return _message_kernels.messages(*args)[0]


def _edge(term: MessageTerm, name: str) -> Tensor | None:
    if term.edge is None or term.edge_map is None or term.edge.is_floating_point():
        return term.edge
    return table_rows(term.edge, term.edge_map.size(0), f"{name}.edge", f"{name}.edge_map")


def _check_terms(value: MessageTerm, gate: MessageTerm | None, graph: Adjacency) -> int:
    """Returns the number of channels."""
    if not isinstance(graph, Adjacency):
        raise TypeError(
            f"graph must be an Adjacency, not {type(graph).__name__}. "
            "Build one with Adjacency(edge_index, num_nodes)."
        )
    graph._join_stream()
    width = _check_term(value, "value", None, graph)
    return width if gate is None else _check_term(gate, "gate", width, graph)


def _check_term(term: MessageTerm, name: str, width: int | None, graph: Adjacency) -> int:
    if not isinstance(term, MessageTerm):
        raise TypeError(f"{name} must be a MessageTerm, not {type(term).__name__}")
    source, target, edge, edge_map, activation, slope = term
    if activation not in ACTIVATIONS:
        raise ValueError(
            f"{name}.activation must be one of {', '.join(ACTIVATIONS)}, not {activation!r}"
        )
    check_finite(slope, f"{name}.negative_slope")
    if source is not None:
        width = _check_rows(source, f"{name}.source", graph.num_sources, width, graph)
    if target is not None:
        width = _check_rows(target, f"{name}.target", graph.num_targets, width, graph)
    if edge is None:
        if edge_map is not None:
            raise ValueError(f"{name}.edge_map was given without {name}.edge")
        if width is None or (source is None and target is None):
            raise ValueError(f"{name} needs a source, a target or an edge")
        return width
    if edge_map is None:
        return _check_rows(edge, f"{name}.edge", graph.num_edges, width, graph)
    check_dense(edge, f"{name}.edge")
    if edge.is_floating_point():
        features = _check_rows(edge, f"{name}.edge", graph.num_edges, None, graph)
        return _check_rows(edge_map, f"{name}.edge_map", features, width, graph)
    check_index_type(edge, f"{name}.edge")
    check_same_device(edge, f"{name}.edge", graph.device, "the graph")
    if edge.dim() != 2 or edge.size(0) != graph.num_edges:
        raise ValueError(
            f"{name}.edge must have shape [{graph.num_edges}, K], not {list(edge.shape)}"
        )
    return _check_rows(edge_map, f"{name}.edge_map", None, width, graph)


def _check_rows(x: Tensor, name: str, rows: int | None, width: int | None, graph: Adjacency) -> int:
    """Returns the width of a matrix. None stands for any size."""
    check_dense(x, name)
    if x.dim() != 2:
        raise ValueError(f"{name} must have two dimensions, but has shape {list(x.shape)}")
    width = x.size(1) if width is None else width
    check_shape(x, name, (x.size(0) if rows is None else rows, width), graph)
    return width


def _weights_by_head(weight: Tensor, width: int, graph: Adjacency) -> Tensor:
    check_floats(weight, "edge_weight")
    if weight.dim() == 1:
        check_shape(weight, "edge_weight", (graph.num_edges,), graph)
        return weight.unsqueeze(1)
    heads = _check_rows(weight, "edge_weight", graph.num_edges, None, graph)
    _check_heads(heads, width, "the number of columns in edge_weight")
    return weight


def _check_heads(heads: int, width: int, name: str) -> None:
    if heads < 1 or width % heads != 0:
        raise ValueError(f"{name} must be positive and divide the {width} channels, not {heads}")


_NO_GATE = MessageTerm(activation="")
