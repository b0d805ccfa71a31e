import math

import torch
from torch import Tensor
from torch.nn.functional import leaky_relu

from oversquash_ext._layers.neighbours import degrees
from oversquash_ext._layers.relational.base import SLOPE, RelationalLayer, at_slots, positive
from oversquash_ext.graph import Adjacency, Complete
from oversquash_ext.graph._csr import Segments
from oversquash_ext.graph._typed import TypedEdges
from oversquash_ext.ops import gat_attention
from oversquash_ext.ops._pool import broadcast, pool
from oversquash_ext.reference import accumulator


class RGATLayer(RelationalLayer):
    """Relational GAT: σ(Σ α xⱼ Wᵣ), with one softmax α over a node's edges of all relations.

    An edge's score is LeakyReLU(`att`ᵣ · [xⱼ Wᵣ, xᵢ Wᵣ]), on the head's own channels. `weight` is
    W. Over all pairs it takes n log n + n d time.

    Args:
        in_channels: the input's width.
        out_channels: the output's width.
        num_relations: the number of edge types.
        heads: the number of heads, which divide `out_channels` between them.
        activation: σ.

    Examples:
        >>> ox.nn.RGATLayer(8, 16, heads=4)(torch.randn(5, 8), ox.Complete.from_sizes([3, 2])).shape
        torch.Size([5, 16])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        num_relations: int = 1,
        *,
        heads: int = 1,
        activation: str = "tanh",
    ) -> None:
        super().__init__(in_channels, out_channels, num_relations, activation)
        self.heads = positive(heads, "heads")
        if out_channels % heads:
            raise ValueError(f"heads={heads} must divide out_channels={out_channels}")
        self.weight = self._matrices(in_channels, out_channels)
        self.att = self._matrices(heads, 2 * out_channels // heads)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        bound = (3 / (2 * self.out_channels)) ** 0.5  # Glorot's, for all heads as one vector.
        torch.nn.init.uniform_(self.att, -bound, bound)

    def _over_edges(self, source: Tensor, target: Tensor, edges: TypedEdges) -> Tensor:
        value, score, bias = self._edge_terms(source, target, edges)
        return _attend(value, score, bias, edges.slots_to_nodes())

    def _over_pairs(self, source: Tensor, target: Tensor, pairs: Complete, relation: int) -> Tensor:
        return gat_attention(*self._pair_terms(source, target, relation), pairs, SLOPE).flatten(1)

    def _over_both(
        self, source: Tensor, target: Tensor, edges: TypedEdges, pairs: Complete, relation: int
    ) -> Tensor:
        """A node's pairs enter its softmax as one more edge, whose score is their log-sum-exp."""
        value, score, bias = self._edge_terms(source, target, edges)
        paired, log_total = _with_log_total(*self._pair_terms(source, target, relation), pairs)
        nodes = torch.arange(target.size(0), dtype=torch.int32, device=target.device)
        added = torch.stack([value.size(0) + nodes, nodes])
        graph = Adjacency._unchecked(
            torch.cat([edges.slots_to_nodes()._edge_index, added], 1),
            value.size(0) + target.size(0),
            target.size(0),
        )
        return _attend(
            torch.cat([value, paired.to(value.dtype)]),
            torch.cat([score, score.new_zeros(log_total.shape)]),
            torch.cat([bias, leaky_relu(log_total, 1 / SLOPE)]),  # Attention applies the slope.
            graph,
        )

    def _update(self, messages: Tensor, target: Tensor) -> Tensor:
        # Attention's backward pass reads its own result, which a model may change in place.
        return messages.clone() if self.activation == "identity" else self._activate(messages)

    def _score_matrices(self, weight: Tensor, att: Tensor) -> tuple[Tensor, ...]:
        """Folds `att` into `weight`: from x to the sources' scores, and to the targets'."""
        by_head = weight.unflatten(-1, (self.heads, -1))
        return tuple((by_head * half.unsqueeze(-3)).sum(-1) for half in att.chunk(2, -1))

    def _edge_terms(self, source: Tensor, target: Tensor, edges: TypedEdges) -> tuple[Tensor, ...]:
        """The value and the score of each source slot, and the target's score for each edge."""
        slots = edges.source_slots()
        value = at_slots(source, self.weight, slots)
        of_source, of_target = self._score_matrices(self.weight, self.att)
        at_targets = at_slots(target, of_target, edges.target_slots())
        return (
            value.unflatten(1, (self.heads, self.out_channels // self.heads)),
            at_slots(source, of_source, slots),
            broadcast(at_targets, edges.edges_by_target_slot()),
        )

    def _pair_terms(
        self, source: Tensor, target: Tensor, relation: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        weight = self.weight[relation]
        of_source, of_target = self._score_matrices(weight, self.att[relation])
        value = (source @ weight).unflatten(1, (self.heads, self.out_channels // self.heads))
        return value, source @ of_source, target @ of_target


def _attend(value: Tensor, score: Tensor, bias: Tensor, graph: Adjacency) -> Tensor:
    no_score = score.new_zeros(graph.num_targets, score.size(1))
    return gat_attention(value, score, no_score, graph, SLOPE, edge_bias=bias).flatten(1)


def _with_log_total(
    value: Tensor, source: Tensor, target: Tensor, pairs: Complete
) -> tuple[Tensor, Tensor]:
    """Attention over all pairs, and the log of each softmax's denominator.

    One more channel of the values marks the best source, so attention returns its weight, which
    is at least 1 / n. That source's score, less the log of its weight, is the log wanted.
    """
    value, source, target = (part.to(accumulator(value.dtype)) for part in (value, source, target))
    graphs, width = pairs._sources, value.size(2)
    marks = [_mark_best(source.detach(), graphs)]
    if not pairs.self_pairs:  # The best source itself goes by the runner-up.
        marks.append(_mark_best(source.detach().masked_fill(marks[0], -math.inf), graphs))
    out = gat_attention(torch.cat([value, torch.stack(marks, 2)], 2), source, target, pairs, SLOPE)
    scores = [broadcast(pool(source * mark, graphs, "sum"), pairs._targets) for mark in marks]
    score, share = scores[0], out[:, :, width]
    if not pairs.self_pairs:
        score, share = scores[1].where(marks[0], score), out[:, :, -1].where(marks[0], share)
    is_alone = (degrees(pairs) == 0).unsqueeze(1)
    log_total = leaky_relu(score + target, SLOPE) - share.masked_fill(is_alone, 1).log()
    return out[:, :, :width], log_total.masked_fill(is_alone, -math.inf)


def _mark_best(scores: Tensor, graphs: Segments) -> Tensor:
    """True for one node of each graph and head: the first with the highest score."""
    nodes = torch.arange(scores.size(0), device=scores.device).unsqueeze(1)
    is_best = scores == broadcast(pool(scores, graphs, "max"), graphs)
    graph_of = graphs.segment_of.long().unsqueeze(1).expand_as(scores)
    first = nodes.new_full((graphs.size, scores.size(1)), scores.size(0))
    first = first.scatter_reduce(0, graph_of, nodes.where(is_best, scores.size(0)), "amin")
    return nodes == first.gather(0, graph_of)
