"""Adapters for PyG's attention layers."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from oversquash_ext.nn._adapters import Adapter, Formula
from oversquash_ext.nn._gat import gat
from oversquash_ext.nn._gatv2 import gatv2
from oversquash_ext.nn._transformer import transformer
from oversquash_ext.pyg._message_passing import reduction_of, run_unless_explained


def _adapt(formula: Callable[..., Tensor], layer: Any) -> Formula:
    reduction_of(layer, ("sum",))
    return partial(run_unless_explained, formula, ())


ADAPTERS: dict[str, Adapter] = {
    f"torch_geometric.nn.conv.{name}": partial(_adapt, formula)
    for name, formula in {
        "gat_conv.GATConv": gat,
        "gatv2_conv.GATv2Conv": gatv2,
        "transformer_conv.TransformerConv": transformer,
    }.items()
}
