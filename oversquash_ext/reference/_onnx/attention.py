"""The attention ops. Over all pairs, GAT sorts wherever its kernel can; the others list pairs."""

from typing import Any

from torch import Tensor

from oversquash_ext._library import onnx_form
from oversquash_ext.graph._csr import CsrCsc
from oversquash_ext.graph._two_sets import PairEnds
from oversquash_ext.reference._attention import Settings, attention_with_lse
from oversquash_ext.reference._onnx.sorted_gat import sorted_gat
from oversquash_ext.reference._radial_attention import radial_attention


def _refuse_dropout(seed: Tensor | None) -> None:
    if seed is not None:
        raise NotImplementedError(
            "Attention dropout cannot be exported to ONNX. Call model.eval() before the export."
        )


@onnx_form("attend_vectors")
def attend_vectors(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    seed: Tensor | None,
    settings: Settings,
    graph: CsrCsc | PairEnds,
    *vectors: Tensor | None,
) -> tuple[Tensor, ...]:
    _refuse_dropout(seed)
    if settings.can_sort() and isinstance(graph, PairEnds):
        scores = query * settings.scale, key * settings.scale
        out, lse = sorted_gat(*scores, value, settings.slope, graph)
    else:
        args = query, key, value, weight, bias, seed, settings, graph
        out, lse = attention_with_lse(*args, *vectors)
    return out, lse, lse.new_zeros(0), lse.new_zeros(0)


@onnx_form("attend_with_lse")
def attend_with_lse(*args: Any) -> tuple[Tensor, ...]:
    *inputs, _extents = args
    return attend_vectors(*inputs)


@onnx_form("attend")
def attend(*args: Any) -> tuple[Tensor, ...]:
    out, _lse, *unread = attend_with_lse(*args)
    return out, *unread


@onnx_form("attend_radial")
def radial(*args: Any) -> tuple[Tensor, Tensor]:
    *inputs, seed, settings, density, graph, _extents = args
    _refuse_dropout(seed)
    out = radial_attention(*(*inputs, seed, settings, density, graph))
    return out, out.new_zeros(0)
