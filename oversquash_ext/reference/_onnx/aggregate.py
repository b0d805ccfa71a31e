"""The ops that reduce rows. All take linear time."""

import torch
from torch import Tensor

from oversquash_ext._library import onnx_form
from oversquash_ext.graph._csr import CsrCsc, Segments
from oversquash_ext.reference import _scatter
from oversquash_ext.reference._listing import repeated
from oversquash_ext.reference._scatter import accumulator, scatter_rows, sum_rows


@onnx_form("aggregate")
def aggregate(
    x: Tensor, weight: Tensor | None, reduce: str, transposed: bool, csr: CsrCsc, ties: None
) -> Tensor:
    assert csr.target_ptr is not None
    targets = csr.target_ptr.size(0) - 1
    if csr.source_ptr is None and weight is None and not transposed:  # A pooling needs no sort.
        return scatter_rows(x, csr.targets, targets, reduce)
    if csr.source_ptr is None and weight is None and reduce == "sum":
        return x.index_select(0, csr.targets)
    if transposed or ties is not None:
        raise NotImplementedError("The gradient of aggregate cannot be exported to ONNX.")
    messages = x.to(accumulator(x.dtype)).index_select(0, csr.sources)
    if weight is not None:
        assert csr.edge_by_target is not None
        messages = messages * weight.index_select(0, csr.edge_by_target).unsqueeze(1)
    target = repeated(csr.target_ptr.diff(), csr.sources.size(0))
    return scatter_rows(messages, target, targets, reduce).to(x.dtype)


@onnx_form("aggregate_complete")
def aggregate_complete(x: Tensor, reduce: str, self_pairs: bool, graphs: Segments) -> Tensor:
    if self_pairs:
        return _over_graph(x, graphs, reduce)
    values = x.to(accumulator(x.dtype))
    others = (graphs.counts() - 1).index_select(0, graphs.segment_of).unsqueeze(1)
    if reduce in ("max", "min"):
        sign = 1 if reduce == "max" else -1
        out = sign * _max_of_others(sign * values, graphs)
    else:
        out = _sum_of_others(values, graphs)
        out = out / others.clamp(min=1) if reduce == "mean" else out
    return out.where(others > 0, 0).to(x.dtype)


def _over_graph(x: Tensor, graphs: Segments, reduce: str) -> Tensor:
    pooled = scatter_rows(x, graphs.segment_of, graphs.size, reduce)
    return pooled.index_select(0, graphs.segment_of)


def _sum_of_others(x: Tensor, graphs: Segments) -> Tensor:
    # Taking a value back out of the total would lose the others where it dwarfs them. At most one
    # value of a graph does, and it stays out of the total.
    largest = torch.finfo(x.dtype).max
    size = x.abs().nan_to_num(largest, largest)
    dwarfs = size > 0.75 * _over_graph(size, graphs, "sum")
    large, small = x.where(dwarfs, 0), x.masked_fill(dwarfs, 0)
    rest = _over_graph(small, graphs, "sum") - small
    return rest + _over_graph(large, graphs, "sum").masked_fill(dwarfs, 0)


def _max_of_others(x: Tensor, graphs: Segments) -> Tensor:
    # Everyone sees the graph's maximum, except a node that holds it alone: that sees the runner-up.
    first = _over_graph(x, graphs, "max")
    leads = (x == first) | x.isnan()
    leaders = sum_rows(leads.long(), graphs.segment_of, graphs.size)
    alone = leads & (leaders == 1).index_select(0, graphs.segment_of)
    return _over_graph(x.masked_fill(alone, -torch.inf), graphs, "max").where(alone, first)


@onnx_form("first_extremes")
def first_extremes(
    x: Tensor, ptr: Tensor, perm: Tensor, group_of: Tensor, reduce: str, limit: float, keeps: bool
) -> tuple[Tensor, Tensor]:
    wide = x.to(accumulator(x.dtype)) if x.is_floating_point() else x
    best, items = _scatter.first_extremes(wide, group_of, ptr.size(0) - 1, reduce, limit, keeps)
    return best.to(x.dtype), items
