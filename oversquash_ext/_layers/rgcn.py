from functools import partial
from typing import Any

import torch
from torch import Tensor

from oversquash_ext._layers.layer import Features, GraphLayer, widths
from oversquash_ext._layers.neighbours import Graph, Reduce, aggregate_then
from oversquash_ext._layers.relations import by_relation, into_relations, typed_ends
from oversquash_ext.graph import Adjacency
from oversquash_ext.graph._checks import holds_for_certain
from oversquash_ext.ops import aggregate

# The most values to hold at once for all relations. More are taken one relation at a time.
_MOST_VALUES, _MOST_CACHED_VALUES = 2**28, 2**19


class RGCNConv(GraphLayer):
    """The relational layer of Schlichtkrull et al.: xᵢ root + Σᵣ meanⱼ xⱼ Wᵣ + b.

    Args:
        in_channels: the input's width, or those of (sources, targets).
        out_channels: the output's width.
        num_relations: the number of edge types.
        num_bases: if given, each Wᵣ is a learned mix of so many shared matrices.
        num_blocks: if given in its place, each Wᵣ has so many diagonal blocks.
        aggr: "sum" (or "add"), "mean", "max" or "min".
        root_weight: whether to add xᵢ root.
        is_sorted: has no effect.
        bias: whether to add b.

    Examples:
        >>> edge_index, edge_type = torch.tensor([[0, 1], [1, 2]]), torch.tensor([0, 2])
        >>> ox.nn.RGCNConv(8, 16, num_relations=3)(torch.randn(5, 8), edge_index, edge_type).shape
        torch.Size([5, 16])
    """

    def __init__(
        self,
        in_channels: int | tuple[int, int],
        out_channels: int,
        num_relations: int,
        num_bases: int | None = None,
        num_blocks: int | None = None,
        aggr: str = "mean",
        root_weight: bool = True,
        is_sorted: bool = False,
        bias: bool = True,
    ) -> None:
        super().__init__(aggr)
        source, target = widths(in_channels)
        if num_relations < 1:
            raise ValueError(f"num_relations must be positive, not {num_relations}")
        shape = [num_bases or num_relations, source, out_channels]
        if num_blocks is not None:
            if num_bases is not None:
                raise ValueError("num_bases and num_blocks cannot be used together")
            if source % num_blocks or out_channels % num_blocks:
                raise ValueError(f"num_blocks={num_blocks} must divide both numbers of channels")
            shape[1:] = num_blocks, source // num_blocks, out_channels // num_blocks
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.num_relations = num_relations
        self.num_bases = num_bases
        self.num_blocks = num_blocks
        self.is_sorted = is_sorted
        self.weight = _parameter(*shape)
        self.comp = None if num_bases is None else _parameter(num_relations, num_bases)
        self.root = _parameter(target, out_channels) if root_weight else None
        self.bias = _parameter(out_channels) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for matrices in (self.weight, self.comp, self.root):
            if matrices is not None:
                bound = (6 / sum(matrices.shape[-2:])) ** 0.5
                torch.nn.init.uniform_(matrices, -bound, bound)
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)

    def forward(
        self, x: Features, edge_index: Graph | Tensor, edge_type: Tensor | int | None = None
    ) -> Tensor:
        """Passes messages over each relation.

        Args:
            x: [N, in_channels], or a pair (sources, targets).
            edge_index: [2, E], or any kind of graph.
            edge_type: [E] beside a raw `edge_index`; an `Adjacency` brings its own. With a
                `Complete` it is one number, by default 0.

        Returns:
            [targets, out_channels].
        """
        return rgcn(self, x, edge_index, self.aggr, edge_type)


def _parameter(*shape: int) -> torch.nn.Parameter:
    return torch.nn.Parameter(torch.empty(shape))


def rgcn(
    layer: Any, x: Features, graph: Graph | Tensor, reduce: Reduce, edge_type: Tensor | int | None
) -> Tensor:
    source, target, graph, relation = typed_ends(layer, x, graph, edge_type)
    weight = layer.weight
    if layer.num_bases is not None:
        weight = (layer.comp @ weight.flatten(1)).unflatten(1, weight.shape[1:])
    out: Any = None if layer.root is None else target @ layer.root
    if (
        isinstance(graph, Adjacency)
        and isinstance(reduce, str)
        and _fits_at_once(layer, source, graph)
    ):
        rows = aggregate(source, into_relations(graph, layer.num_relations), reduce)
        term = _times_all(weight, rows.unflatten(0, (graph.num_targets, layer.num_relations)))
        out = term if out is None else out + term
    else:
        matrices = weight.unbind()
        for kind, own in by_relation(graph, layer.num_relations, relation).items():
            term = aggregate_then(partial(_times, matrices[kind]), source, own, reduce)
            out = term if out is None else out + term
    return out if layer.bias is None else out + layer.bias


def _fits_at_once(layer: Any, source: Tensor, graph: Adjacency) -> bool:
    """One product for all relations saves calls. On a CPU, its rows must fit the cache."""
    if layer.num_relations == 1 or (source.is_cpu and torch.compiler.is_compiling()):
        return False
    most = _MOST_CACHED_VALUES if source.is_cpu else _MOST_VALUES
    return holds_for_certain(
        graph.num_targets * layer.num_relations * max(source.size(1), 1) <= most
    )


def _times_all(weight: Tensor, rows: Tensor) -> Tensor:
    """The sum over the relations of `_times`, for `rows` [N, relations, channels]."""
    if weight.dim() == 3:
        return rows.flatten(1) @ weight.flatten(0, 1)
    return torch.einsum("nrbi,rbio->nbo", rows.unflatten(2, weight.shape[1:3]), weight).flatten(1)


def _times(matrix: Tensor, rows: Tensor) -> Tensor:
    """`matrix` may be a stack of diagonal blocks."""
    if matrix.dim() == 2:
        return rows @ matrix
    return torch.einsum("nbi,bio->nbo", rows.unflatten(1, matrix.shape[:2]), matrix).flatten(1)
