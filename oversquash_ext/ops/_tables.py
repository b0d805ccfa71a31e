"""The registered op `table_rows`, which checks the row numbers that edges give for a table."""

import torch
from torch import Tensor

from oversquash_ext import _library
from oversquash_ext.graph._checks import check_range


def _table_rows(rows: Tensor, size: int, name: str, table_name: str) -> Tensor:
    check_range(rows, name, size, f"the number of rows in {table_name}")
    return rows.to(torch.int32, memory_format=torch.contiguous_format, copy=True)


table_rows = _library.define(
    "table_rows(Tensor rows, SymInt size, str name, str table_name) -> Tensor",
    _table_rows,
    lambda rows, *_: rows.new_empty(rows.shape, dtype=torch.int32),
    reads_back=True,
)
