import torch
from torch import Tensor

from oversquash_ext._layers.neighbours import aggregate_then, degrees, scaled, total_pair_weight
from oversquash_ext._layers.relational.base import RelationalLayer, at_slots
from oversquash_ext.graph import Complete, EdgesAndPairs
from oversquash_ext.graph._typed import TypedEdges
from oversquash_ext.ops import aggregate
from oversquash_ext.reference import accumulator


class RGCNLayer(RelationalLayer):
    """Relational GCN: σ(Σ xⱼ Wᵣ / (cᵣᵢ + 10⁻⁷)), where cᵣᵢ counts the edges of r into i.

    `weight` is W. Unlike `RGCNConv`, it has an activation, and no root weight or bias. Over all
    pairs it takes n d time.

    Args:
        in_channels: the input's width.
        out_channels: the output's width.
        num_relations: the number of edge types.
        activation: σ.

    Examples:
        >>> layer = ox.nn.RGCNLayer(8, 16, num_relations=3)
        >>> layer(torch.randn(5, 8), torch.tensor([[0, 1], [1, 2]]), torch.tensor([0, 2])).shape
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
        self.reset_parameters()

    def _over_edges(self, source: Tensor, target: Tensor, edges: TypedEdges) -> Tensor:
        dtype = accumulator(source.dtype)
        shares = edges.keep(("shares", dtype), lambda: _inverse(edges.relation_degrees(), dtype))
        return self._share_of_edges(source, edges, shares)

    def _over_pairs(self, source: Tensor, target: Tensor, pairs: Complete, relation: int) -> Tensor:
        paired = degrees(pairs)
        return self._share_of_pairs(source, pairs, relation, paired, paired)

    def _over_both(
        self, source: Tensor, target: Tensor, edges: TypedEdges, pairs: Complete, relation: int
    ) -> Tensor:
        return self._share_of_both(source, edges, pairs, relation, degrees(pairs))

    def _over_weighed(
        self, source: Tensor, target: Tensor, graph: Complete | EdgesAndPairs, relation: int
    ) -> Tensor:
        pairs = graph if isinstance(graph, Complete) else graph.pairs
        paired = total_pair_weight(pairs, source.dtype)
        if isinstance(graph, Complete):
            return self._share_of_pairs(source, pairs, relation, paired, paired)
        edges = TypedEdges.of(graph.edges, self.num_relations)
        return self._share_of_both(source, edges, pairs, relation, paired)

    def _share_of_both(
        self, source: Tensor, edges: TypedEdges, pairs: Complete, relation: int, paired: Tensor
    ) -> Tensor:
        """Listed edges may have the pairs' relation, and are then counted with the `paired`."""
        is_shared = (edges.types == relation).to(paired.dtype)
        of_edges = edges.relation_degrees() + is_shared * paired[edges.target]
        of_nodes = paired.index_add(0, edges.target, is_shared)
        listed = self._share_of_edges(source, edges, _inverse(of_edges, source.dtype))
        return listed + self._share_of_pairs(source, pairs, relation, paired, of_nodes)

    def _share_of_edges(self, source: Tensor, edges: TypedEdges, shares: Tensor) -> Tensor:
        messages = at_slots(source, self.weight, edges.source_slots())
        return aggregate(messages, edges.slots_to_nodes(), "sum", shares)

    def _share_of_pairs(
        self, source: Tensor, pairs: Complete, relation: int, paired: Tensor, counts: Tensor
    ) -> Tensor:
        # The mean stays in range in 16 bits, where the sum may not.
        mean = aggregate_then(lambda row: row @ self.weight[relation], source, pairs, "mean")
        return scaled(mean, paired * _inverse(counts, source.dtype))


def _inverse(counts: Tensor, dtype: torch.dtype) -> Tensor:
    return (counts.to(accumulator(dtype)) + 1e-7).reciprocal()
