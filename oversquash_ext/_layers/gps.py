import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from oversquash_ext._compat.modules import reset_attention
from oversquash_ext._layers.gps_parts import activation, normalisation
from oversquash_ext._layers.layer import (
    as_graph,
    check_matrix,
    complete_graph,
    refuse_script,
    reset,
)
from oversquash_ext.graph import Complete
from oversquash_ext.ops import dot_attention


class GPSLayer(torch.nn.Module):
    """GraphGPS (Rampášek et al., NeurIPS 2022): a local layer beside attention over each graph.

    An MLP follows the two. No graph is padded, so memory is linear in the nodes; time is quadratic
    in each graph's size. The arguments and the `state_dict` keys are those of PyG's `GPSConv`. For
    a model that already has one, use `accelerate`.

    Args:
        channels: the width of input and output.
        conv: the local layer, from PyG or `oversquash_ext.nn`, or None for attention alone.
        heads: the number of heads, which must divide `channels`.
        dropout: the rate after both branches, and in the MLP.
        act: the name of an activation in `torch.nn`, or a module.
        act_kwargs: the arguments of a named activation.
        norm: "batch_norm", "layer_norm" or None.
        norm_kwargs: the norm's arguments. As in PyG, "layer_norm" normalises each graph as a whole,
            unless these are `{"mode": "node"}`.
        attn_type: only "multihead".
        attn_kwargs: "dropout" and "bias" of `torch.nn.MultiheadAttention`.
        single_graph: take input without a `batch` to be one graph. Otherwise it is an error.

    Examples:
        >>> layer = ox.nn.GPSLayer(32, ox.nn.GCNConv(32, 32), heads=4)
        >>> edge_index, batch = torch.tensor([[0, 1], [1, 2]]), torch.tensor([0, 0, 0, 1, 1])
        >>> layer(torch.randn(5, 32), edge_index, batch).shape
        torch.Size([5, 32])
    """

    def __init__(
        self,
        channels: int,
        conv: torch.nn.Module | None,
        heads: int = 1,
        dropout: float = 0.0,
        act: str | torch.nn.Module = "relu",
        act_kwargs: dict[str, Any] | None = None,
        norm: str | None = "batch_norm",
        norm_kwargs: dict[str, Any] | None = None,
        attn_type: str = "multihead",
        attn_kwargs: dict[str, Any] | None = None,
        *,
        single_graph: bool = False,
    ) -> None:
        super().__init__()
        if attn_type != "multihead":
            raise ValueError(f"attn_type must be 'multihead', not {attn_type!r}")
        if heads < 1 or channels < 1 or channels % heads:
            raise ValueError(f"channels ({channels}) must be a multiple of heads ({heads})")
        if unknown := set(attn_kwargs or {}) - {"dropout", "bias"}:
            raise ValueError(f"attn_kwargs takes dropout and bias, not {', '.join(unknown)}")
        self.channels, self.heads, self.dropout = channels, heads, dropout
        self.single_graph = single_graph
        self.conv = conv
        self.attn = torch.nn.MultiheadAttention(
            channels, heads, batch_first=True, **(attn_kwargs or {})
        )
        self.mlp = torch.nn.Sequential(
            torch.nn.Linear(channels, 2 * channels),
            activation(act, act_kwargs or {}),
            torch.nn.Dropout(dropout),
            torch.nn.Linear(2 * channels, channels),
            torch.nn.Dropout(dropout),
        )
        self.norm1, self.norm2, self.norm3 = (
            normalisation(norm, channels, norm_kwargs or {}) for _ in range(3)
        )
        self.norm_with_batch = norm is not None and _takes_batch(self.norm1)

    __prepare_scriptable__ = refuse_script

    def reset_parameters(self) -> None:
        reset_attention(self.attn)
        for part in (self.conv, self.mlp, self.norm1, self.norm2, self.norm3):
            reset(part)

    def forward(
        self, x: Tensor, edge_index: Any, batch: Tensor | Complete | None = None, **kwargs: Any
    ) -> Tensor:
        """Runs the local layer and the attention, then the MLP.

        Args:
            x: [N, channels].
            edge_index: [2, E], or whatever graph the local layer takes, such as an `Adjacency`.
            batch: [N], the graph of each node, or a `Complete`.
            **kwargs: go to the local layer.

        Returns:
            [N, channels].
        """
        check_matrix(x)
        if x.size(1) != self.channels:
            raise ValueError(f"x has {x.size(1)} channels, but the layer has {self.channels}")
        if batch is None and not self.single_graph:
            raise ValueError(
                "GPSLayer needs `batch`, the graph of each node, to keep graphs apart. If x is "
                "always one graph, say so with GPSLayer(..., single_graph=True)."
            )
        pairs = complete_graph(x.size(0), x.device, batch, self_pairs=True)
        return gps(self, x, lambda: pairs, edge_index, pairs, kwargs)


def _takes_batch(norm: Any) -> bool:
    return "batch" in inspect.signature(norm.forward).parameters


def gps(
    layer: Any,
    x: Tensor,
    pairs: Callable[[], Complete],
    edge_index: Any,
    batch: Any,
    for_conv: dict[str, Any],
) -> Tensor:
    """Computes a GPS block. `batch` is what the layer's norms take, if they take any.

    `pairs` is asked after the local layer has begun to check its edges, so the host waits once.
    """

    def normalise(norm: Callable[..., Tensor] | None, h: Tensor) -> Tensor:
        if norm is None:
            return h
        return norm(h, batch=batch) if layer.norm_with_batch else norm(h)

    def branch(norm: Callable[..., Tensor] | None, h: Tensor) -> Tensor:
        return normalise(norm, functional.dropout(h, layer.dropout, layer.training) + x)

    convolved = None if layer.conv is None else layer.conv(x, edge_index, **for_conv)
    as_graph(x, graph := pairs())
    local = None if convolved is None else branch(layer.norm1, convolved)
    attn = layer.attn
    heads = dot_attention(*_project(attn, x), graph, dropout=attn.dropout * attn.training)
    attended = functional.linear(heads.flatten(1), attn.out_proj.weight, attn.out_proj.bias)
    out = branch(layer.norm2, attended)
    if local is not None:
        out = local + out
    return normalise(layer.norm3, out + layer.mlp(out))


def _project(attn: torch.nn.MultiheadAttention, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    biases = [None] * 3 if attn.in_proj_bias is None else attn.in_proj_bias.chunk(3)
    query, key, value = (
        functional.linear(x, weight, bias).unflatten(1, (attn.num_heads, attn.head_dim))
        for weight, bias in zip(attn.in_proj_weight.chunk(3), biases, strict=True)
    )
    return query, key, value
