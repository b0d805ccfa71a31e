"""What the three attention layers share."""

from typing import Any

import torch
from torch import Tensor

from oversquash_ext._layers.layer import GraphLayer, reset
from oversquash_ext._layers.neighbours import degrees, scaled
from oversquash_ext._layers.row_maps import commutes_with_sums
from oversquash_ext.graph import Complete
from oversquash_ext.ops._checks import check_dropout


class AttentionLayer(GraphLayer):
    def __init__(
        self,
        in_channels: int | tuple[int, int],
        out_channels: int,
        heads: int,
        concat: bool,
        dropout: float,
        edge_dim: int | None,
    ) -> None:
        super().__init__("add")
        if heads < 1 or out_channels < 1:
            raise ValueError(
                f"heads and out_channels must be positive, not {heads}, {out_channels}"
            )
        check_dropout(dropout)
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.heads = heads
        self.concat = concat
        self.dropout = dropout
        self.edge_dim = edge_dim

    def reset_parameters(self) -> None:
        for child in self.children():
            reset(child)


def glorot(*parameters: Tensor | None) -> None:
    """Initialises attention vectors. As in PyG, the fans are the last two dimensions."""
    for parameter in parameters:
        if parameter is not None:
            torch.nn.init.xavier_uniform_(parameter[0].detach())


def averaged(out: Tensor, pairs: Complete | None) -> Tensor:
    """Divides by the degree after the softmax, as PyG's aggr="mean" does."""
    assert pairs is not None
    dtype = torch.promote_types(out.dtype, torch.float32)
    return scaled(out, degrees(pairs).clamp(min=1).to(dtype).reciprocal())


def split_heads(layer: Any, x: Tensor) -> Tensor:
    return x.unflatten(1, (layer.heads, layer.out_channels))


def join_heads(layer: Any, out: Tensor) -> Tensor:
    return out.flatten(1) if layer.concat or layer.heads == 1 else out.mean(1)


def finish_gat(layer: Any, out: Tensor, target: Tensor | None, att: Tensor) -> Tensor:
    """Joins the heads, and adds the residual and the bias, for GAT and GATv2."""
    # Under autocast, PyG's attention vectors bring back their own precision.
    out = join_heads(layer, out.to(torch.promote_types(out.dtype, att.dtype)))
    if layer.res is not None and target is not None:
        out = out + layer.res(target)
    return out if layer.bias is None else out + layer.bias


def dropout_now(layer: Any) -> float:
    rate = layer.dropout if layer.training else 0.0
    check_dropout(rate)
    return rate


def edge_matrix(layer: Any, features: Tensor) -> Tensor | None:
    """`lin_edge` as a matrix [K, H C], if that is all it is, and if it widens the features."""
    width = features.size(1)
    if not (0 < width < layer.heads * layer.out_channels and commutes_with_sums(layer.lin_edge)):
        return None
    # Calling it keeps its own errors, and its rounding under autocast.
    return layer.lin_edge(torch.eye(width, dtype=features.dtype, device=features.device))


def edge_vectors(layer: Any, features: Tensor | None) -> dict[str, Any]:
    """The options of `attend` that add `lin_edge` of each edge's features."""
    if features is None:
        return {}
    if (matrix := edge_matrix(layer, features)) is None:
        return {"edge_attr": split_heads(layer, layer.lin_edge(features))}
    return {"edge_attr": features, "edge_map": split_heads(layer, matrix)}
