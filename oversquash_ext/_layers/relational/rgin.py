from torch import Tensor

from oversquash_ext._layers.relational.base import RelationalLayer, at_slots, layer_norm
from oversquash_ext.graph import Complete
from oversquash_ext.graph._typed import TypedEdges
from oversquash_ext.ops import aggregate


class RGINLayer(RelationalLayer):
    """Relational GIN: LayerNorm(σ(Σ σ(σ(xⱼ Wᵣ) Vᵣ))).

    `weight` is W, and `out_weight` is V. Over all pairs it takes n d time.

    Args:
        in_channels: the input's width.
        out_channels: the output's width.
        num_relations: the number of edge types.
        activation: σ.

    Examples:
        >>> ox.nn.RGINLayer(8, 16)(torch.randn(5, 8), ox.Complete.from_sizes([3, 2])).shape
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
        self.out_weight = self._matrices(out_channels, out_channels)
        self.norm = layer_norm(out_channels)
        self.reset_parameters()

    def _over_edges(self, source: Tensor, target: Tensor, edges: TypedEdges) -> Tensor:
        slots = edges.source_slots()
        hidden = self._activate(at_slots(source, self.weight, slots))
        messages = self._activate(at_slots(hidden, self.out_weight, slots, gathers=False))
        return aggregate(messages, edges.slots_to_nodes())

    def _reduce_pairs(
        self, source: Tensor, target: Tensor, pairs: Complete, relation: int, reduce: str
    ) -> Tensor:
        hidden = self._activate(source @ self.weight[relation])
        return aggregate(self._activate(hidden @ self.out_weight[relation]), pairs, reduce)

    def _update(self, messages: Tensor, target: Tensor) -> Tensor:
        return self.norm(self._activate(messages))
