"""Which layers can be made fully adjacent, and how. `oversquash_ext.pyg` adds PyG's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from oversquash_ext.graph import Complete
from oversquash_ext.nn._gat import GATConv
from oversquash_ext.nn._gated_graph import GatedGraphConv
from oversquash_ext.nn._gatv2 import GATv2Conv
from oversquash_ext.nn._gcn import GCNConv
from oversquash_ext.nn._gin import GINConv
from oversquash_ext.nn._sage import SAGEConv
from oversquash_ext.nn._transformer import TransformerConv

# Runs a layer over all pairs. It holds no layer itself, so it survives copying and pickling.
Formula = Callable[[Any, Tensor, Complete], Tensor]
# Gives the formula for a layer's options, or raises an error that says why there is none.
Adapter = Callable[[Any], Formula]


def qualified_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _own_adapter(layer: torch.nn.Module) -> Formula:
    return type(layer).forward


# By exact type, since a subclass may change the message; by name, so that PyG need not be imported.
ADAPTERS: dict[str, Adapter] = {
    qualified_name(kind): _own_adapter
    for kind in (GCNConv, GINConv, SAGEConv, GatedGraphConv, GATConv, GATv2Conv, TransformerConv)
}


def formula_for(layer: torch.nn.Module) -> Formula:
    adapter = ADAPTERS.get(qualified_name(type(layer)))
    if adapter is None:
        known = ", ".join(sorted({name.rpartition(".")[2] for name in ADAPTERS}))
        raise TypeError(
            f"{qualified_name(type(layer))} has no fully-adjacent form. These layers do, but not "
            f"their subclasses, which may change the message: {known}."
        )
    return adapter(layer)
