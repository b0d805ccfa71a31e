from torch import Tensor
from torch.nn.functional import elu

from oversquash_ext._layers.messages import reduce_messages
from oversquash_ext._layers.relational.base import RelationalLayer, at_edges, at_slots, layer_norm
from oversquash_ext.graph import Complete
from oversquash_ext.graph._pairs import DEFAULT_MAX_PAIRS
from oversquash_ext.graph._typed import TypedEdges
from oversquash_ext.ops._pool import broadcast, pool


class EdgeMLPLayer(RelationalLayer):
    """Edge-MLP: LayerNorm(Σ σ([xⱼ, xᵢ] Wᵣ)), in n² d time over all pairs.

    With a hidden layer it is LayerNorm(Σ σ(ELU([xⱼ, xᵢ] Wᵣ) Vᵣ)). V works edge by edge, so that
    takes n² d² time, and under `torch.compile` or `torch.func` it lists the pairs, up to 5 million.
    `weight` is W, and `out_weight` is V.

    Args:
        in_channels: the input's width.
        out_channels: the output's width.
        num_relations: the number of edge types.
        hidden_layers: 0 for Edge-MLP0, or 1 for Edge-MLP1.
        activation: σ.

    Examples:
        >>> layer = ox.nn.EdgeMLPLayer(8, 16, hidden_layers=1)
        >>> layer(torch.randn(5, 8), ox.Complete.from_sizes([3, 2])).shape
        torch.Size([5, 16])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        num_relations: int = 1,
        *,
        hidden_layers: int = 0,
        activation: str = "relu",
    ) -> None:
        super().__init__(in_channels, out_channels, num_relations, activation)
        if hidden_layers not in (0, 1):
            raise ValueError(f"hidden_layers must be 0 or 1, not {hidden_layers!r}")
        self.hidden_layers = hidden_layers
        self.weight = self._matrices(2 * in_channels, out_channels)
        self.out_weight = self._matrices(out_channels, out_channels) if hidden_layers else None
        self.norm = layer_norm(out_channels)
        self.reset_parameters()

    def _over_edges(self, source: Tensor, target: Tensor, edges: TypedEdges) -> Tensor:
        of_source, of_target = self.weight.chunk(2, 1)
        source = at_slots(source, of_source, edges.source_slots())
        target = at_slots(target, of_target, edges.target_slots())
        if self.out_weight is None:
            return self._fused_sum(source, None, target, edges)
        by_source, by_node = map(edges.slots_to_nodes()._edges_by, (0, 1))
        hidden = elu(broadcast(source, by_source) + broadcast(target, edges.edges_by_target_slot()))
        messages = self._activate(at_edges(hidden, self.out_weight, edges))
        return pool(messages, by_node, "sum")

    def _reduce_pairs(
        self, source: Tensor, target: Tensor, pairs: Complete, relation: int, reduce: str
    ) -> Tensor:
        of_source, of_target = self.weight[relation].chunk(2)
        source, target = source @ of_source, target @ of_target
        if self.out_weight is None:
            return self._fused_sum(source, None, target, pairs, reduce)
        matrix = self.out_weight[relation]

        def message(at_target: Tensor, at_source: Tensor) -> Tensor:
            return self._activate(elu(at_target + at_source) @ matrix)

        return reduce_messages(message, target, source, pairs, reduce, DEFAULT_MAX_PAIRS)

    def _update(self, messages: Tensor, target: Tensor) -> Tensor:
        return self.norm(messages)
