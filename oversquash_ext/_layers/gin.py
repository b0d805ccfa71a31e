from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from oversquash_ext._layers.layer import Features, GraphLayer, as_bipartite, reset
from oversquash_ext._layers.neighbours import Graph, Reduce, aggregate_then
from oversquash_ext._layers.small_graphs import sum_with_own


class GINConv(GraphLayer):
    """The graph isomorphism layer of Xu et al.: nn((1 + eps) xᵢ + Σⱼ xⱼ).

    Args:
        nn: maps [N, in_channels] to [N, out_channels]. As in PyG, its parameters are reset.
        eps: the extra weight of a node's own features.
        train_eps: whether `eps` is learned.
        aggr: "sum" (or "add"), "mean", "max" or "min".

    Examples:
        >>> layer = ox.nn.GINConv(torch.nn.Identity())
        >>> layer(torch.tensor([[1.0], [2.0]]), torch.tensor([[0], [1]])).tolist()  # 0 → 1
        [[1.0], [3.0]]
    """

    eps: Tensor

    def __init__(
        self,
        nn: Callable[[Tensor], Tensor],
        eps: float = 0.0,
        train_eps: bool = False,
        *,
        aggr: str = "add",
    ) -> None:
        super().__init__(aggr)
        self.nn = nn
        self.initial_eps = eps
        if train_eps:
            self.eps = torch.nn.Parameter(torch.empty(1))
        else:
            self.register_buffer("eps", torch.empty(1))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset(self.nn)
        torch.nn.init.constant_(self.eps, self.initial_eps)

    def forward(
        self, x: Features, edge_index: Graph | Tensor, size: tuple[int, int] | None = None
    ) -> Tensor:
        """Applies `nn` to the sum of each node and its sources.

        Args:
            x: [N, in_channels], or a pair (sources, targets), whose targets may be None.
            edge_index: [2, E], or any kind of graph.
            size: the numbers of (sources, targets) of a raw `edge_index`; by default from `x`.

        Returns:
            [targets, out_channels].
        """
        return self.nn(gin_sum(self, x, edge_index, self.aggr, size))


def gin_sum(
    layer: Any,
    x: Features,
    graph: Graph | Tensor,
    reduce: Reduce,
    size: tuple[int, int] | None = None,
) -> Tensor:
    """Computes the input of GIN's network."""
    source, target, graph = as_bipartite(x, graph, size)
    if (whole := sum_with_own(x, graph, reduce, layer.eps)) is not None:
        return whole
    out = aggregate_then(None, source, graph, reduce)
    return out if target is None else torch.addcmul(out, 1 + layer.eps, target)
