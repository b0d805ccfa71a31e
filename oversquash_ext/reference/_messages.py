from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from oversquash_ext.graph._csr import CsrCsc
from oversquash_ext.reference._film_sum import ACTIVATIONS
from oversquash_ext.reference._listing import list_edges
from oversquash_ext.reference._scatter import accumulator, scatter_rows


class MessageForm(NamedTuple):
    """All that describes a message and its reduction, other than tensors."""

    value_activation: str
    value_slope: float
    gate_activation: str  # empty without a gate
    gate_slope: float
    shares_edge: bool  # whether the gate reads the value's `edge`, in place of its own
    reduce: str  # also "normalized", and "none" for a row for each edge
    eps: float  # of "normalized"
    heads: int  # with "none", the heads to sum each row into, or 0


def result_type(*tensors: Tensor | None) -> torch.dtype:
    """The promoted dtype of the floating ones."""
    dtype = None
    for tensor in tensors:
        if tensor is not None and tensor.dtype != dtype and tensor.is_floating_point():
            dtype = tensor.dtype if dtype is None else torch.promote_types(dtype, tensor.dtype)
    assert dtype is not None
    return dtype


def messages(
    value_source: Tensor | None,
    value_target: Tensor | None,
    value_edge: Tensor | None,
    value_map: Tensor | None,
    gate_source: Tensor | None,
    gate_target: Tensor | None,
    gate_edge: Tensor | None,
    gate_map: Tensor | None,
    weight: Tensor | None,
    form: MessageForm,
    csr: CsrCsc,
) -> Tensor:
    """weight · gate · value on each edge, reduced as `form` says. `weight` is [E, heads]."""
    value_parts = value_source, value_target, value_edge, value_map
    gate_parts = gate_source, gate_target, value_edge if form.shares_edge else gate_edge, gate_map
    dtype = result_type(*value_parts, *gate_parts, weight)
    source, target, edge = list_edges(csr, 0)
    source, target = (torch.zeros_like(end).scatter(0, edge, end) for end in (source, target))
    ends, wide = (source, target), accumulator(dtype)
    value = _term(value_parts, form.value_activation, form.value_slope, ends, wide)
    gate = None
    if form.gate_activation:
        gate = _term(gate_parts, form.gate_activation, form.gate_slope, ends, wide)

    assert csr.target_ptr is not None
    targets, reduce = csr.target_ptr.size(0) - 1, form.reduce
    if reduce == "softmax":
        gate = _exponentials(value if gate is None else gate, target, targets)
    out = value if gate is None else gate * value
    if weight is not None:
        out = (_by_head(out, weight.size(1)) * weight.to(wide).unsqueeze(2)).flatten(1)
    if reduce in ("softmax", "normalized"):
        assert gate is not None
        total = scatter_rows(gate, target, targets, "sum") + form.eps
        out = scatter_rows(out, target, targets, "sum") / total.masked_fill(total == 0, torch.inf)
    elif reduce != "none":
        out = scatter_rows(out, target, targets, reduce)
    elif form.heads:
        out = _by_head(out, form.heads).sum(2, dtype=wide)
    return out.to(dtype)


def _term(
    parts: tuple[Tensor | None, ...],
    activation: str,
    slope: float,
    ends: tuple[Tensor, Tensor],
    dtype: torch.dtype,
) -> Tensor:
    *at_ends, edge, edge_map = parts
    terms = [
        rows.to(dtype)[end] for rows, end in zip(at_ends, ends, strict=True) if rows is not None
    ]
    if edge is not None:
        terms.append(_edge_term(edge, edge_map, dtype))
    z = sum(terms[1:], terms[0])
    if activation == "leaky_relu":
        return functional.leaky_relu(z, slope)
    if activation == "softplus":
        return functional.softplus(z)
    return z if activation == "identity" else ACTIVATIONS[activation](z)


def _edge_term(edge: Tensor, edge_map: Tensor | None, dtype: torch.dtype) -> Tensor:
    if edge_map is None:
        return edge.to(dtype)
    if not edge.is_floating_point():
        return edge_map.to(dtype)[edge].sum(1, dtype=dtype)
    if torch.amp.is_autocast_available(edge.device.type):
        with torch.autocast(edge.device.type, enabled=False):
            return edge.to(dtype) @ edge_map.to(dtype)
    return edge.to(dtype) @ edge_map.to(dtype)


def _exponentials(scores: Tensor, target: Tensor, targets: int) -> Tensor:
    peak = scatter_rows(scores.detach(), target, targets, "max")
    return (scores - peak.clamp(min=torch.finfo(peak.dtype).min)[target]).exp()


def _by_head(rows: Tensor, heads: int) -> Tensor:
    return rows.unflatten(1, (heads, rows.size(1) // heads))
