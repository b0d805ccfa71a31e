from torch import Tensor

from oversquash_ext._layers.relational.base import RelationalLayer, at_slots, layer_norm
from oversquash_ext.graph import Complete
from oversquash_ext.graph._typed import TypedEdges


class FiLMLayer(RelationalLayer):
    """GNN-FiLM: LayerNorm(Σ σ(gate ⊙ xⱼ Wᵣ + shift)), where [gate, shift] = xᵢ Fᵣ.

    `weight` is W, and `film_weight` is F. Unlike `FiLMConv`, it sums, normalises, and has no skip
    or bias. Over all pairs it takes n² d time.

    Args:
        in_channels: the input's width.
        out_channels: the output's width.
        num_relations: the number of edge types.
        activation: σ.

    Examples:
        >>> edges = ox.Adjacency(torch.tensor([[0, 1], [1, 2]]), 5, edge_type=torch.tensor([0, 2]))
        >>> ox.nn.FiLMLayer(8, 16, num_relations=3)(torch.randn(5, 8), edges).shape
        torch.Size([5, 16])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        num_relations: int = 1,
        *,
        activation: str = "relu",
    ) -> None:
        super().__init__(in_channels, out_channels, num_relations, activation)
        self.weight = self._matrices(in_channels, out_channels)
        self.film_weight = self._matrices(in_channels, 2 * out_channels)
        self.norm = layer_norm(out_channels)
        self.reset_parameters()

    def _over_edges(self, source: Tensor, target: Tensor, edges: TypedEdges) -> Tensor:
        value = at_slots(source, self.weight, edges.source_slots())
        gate, shift = (
            at_slots(target, half, edges.target_slots()) for half in self.film_weight.chunk(2, 2)
        )
        return self._fused_sum(value, gate, shift, edges)

    def _reduce_pairs(
        self, source: Tensor, target: Tensor, pairs: Complete, relation: int, reduce: str
    ) -> Tensor:
        gate, shift = (target @ half for half in self.film_weight[relation].chunk(2, 1))
        return self._fused_sum(source @ self.weight[relation], gate, shift, pairs, reduce)

    def _update(self, messages: Tensor, target: Tensor) -> Tensor:
        return self.norm(messages)
