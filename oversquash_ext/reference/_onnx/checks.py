"""Checks of the input that run inside an ONNX graph.

ONNX has no assertion, but a `Gather` outside its data is an error, which reports the index. So a
failed check gathers at its `Fault`'s number. docs/deploy.md lists them.
"""

from enum import IntEnum

from torch import Tensor

from oversquash_ext._library import onnx_form


class Fault(IntEnum):
    OUT_OF_RANGE = 7001
    CROSSES_GRAPHS = 7002
    TOO_MANY_PAIRS = 7003
    NOT_A_MASK = 7004
    FALLING_OFFSETS = 7005


def checked(values: Tensor, is_wrong: Tensor, fault: Fault) -> Tensor:
    """Returns the integer `values`, by steps that fail if any of `is_wrong` holds."""
    place = is_wrong.long().sum().clamp(max=1) * fault.value
    return values + values.new_zeros(1).index_select(0, place.unsqueeze(0)).squeeze(0)


def in_range(index: Tensor, bound: int | None) -> Tensor:
    """Returns `index` as int64. ONNX itself would count a negative one from the end."""
    index = index.long()
    is_outside = index < 0 if bound is None else (index < 0) | (index >= bound)
    return checked(index, is_outside, Fault.OUT_OF_RANGE)


@onnx_form("checked_batch")
def checked_batch(batch: Tensor, edge_index: Tensor) -> Tensor:
    source, target = (batch.index_select(0, end) for end in in_range(edge_index, batch.size(0)))
    return checked(batch, source != target, Fault.CROSSES_GRAPHS)


@onnx_form("checked_mask")
def checked_mask(mask: Tensor) -> Tensor:
    is_real = mask != 0
    return checked(is_real.int(), is_real & (mask != 1), Fault.NOT_A_MASK) > 0


@onnx_form("table_rows")
def table_rows(rows: Tensor, size: int, name: str, table_name: str) -> Tensor:
    return in_range(rows, size)
