"""One problem that every layer can be called on, and a model to hold the layer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

HEADS = 4
RELATIONS = 4
BOND_FEATURES = (5, 6, 2)


class Problem(NamedTuple):
    """A batch of graphs. Each layer takes the fields that it needs."""

    x: Tensor  # [N, width]
    edge_index: Tensor
    batch: Tensor
    pos: Tensor  # [N, 3]
    vectors: Tensor  # [N, 3, width]
    edge_attr: Tensor  # [E, edge_width]
    edge_state: Tensor  # [E, width], as an earlier layer would leave it
    edge_weight: Tensor  # [E]
    edge_type: Tensor  # [E], integers
    bonds: Tensor  # [E, 3], integers

    def with_leaves(self, names=("x", "pos", "vectors", "edge_attr", "edge_state", "edge_weight")):
        """The same problem with fresh leaves for these fields, and the leaves by name."""
        leaves = {name: getattr(self, name).detach().requires_grad_() for name in names}
        return self._replace(**leaves), leaves


@dataclass(frozen=True)
class Case:
    """`make(width, edge_width)` builds a layer, and `call(layer, problem)` runs it.

    The last `edge_outputs` of the results have a row for each edge. Widths are multiples of HEADS.
    """

    make: Callable
    call: Callable
    edge_outputs: int = 0
    source_only: bool = False
    has_dropout: bool = False
    twice_differentiable: bool = True


def taking(*fields):
    """A call that hands the layer these fields of the problem, in order."""
    return lambda layer, problem: layer(*[getattr(problem, name) for name in fields])


class Model(nn.Module):
    """`model(*problem)` gives a tuple: the node outputs, then the edge outputs `with_edges`."""

    def __init__(self, case, width, edge_width, with_edges=False):
        super().__init__()
        self.layer, self.call = case.make(width, edge_width), case.call
        self.dropped = 0 if with_edges else case.edge_outputs

    def forward(
        self,
        x,
        edge_index,
        batch,
        pos,
        vectors,
        edge_attr,
        edge_state,
        edge_weight,
        edge_type,
        bonds,
    ):
        per_edge = edge_attr, edge_state, edge_weight, edge_type, bonds
        out = self.call(self.layer, Problem(x, edge_index, batch, pos, vectors, *per_edge))
        out = out if isinstance(out, tuple) else (out,)
        return out[: len(out) - self.dropped]


def make_problem(edge_index, batch, width, edge_width, dtype=torch.float32):
    """Random features for a graph."""
    nodes, edges, device = len(batch), edge_index.size(1), batch.device
    shapes = (nodes, width), (nodes, 3), (nodes, 3, width), (edges, edge_width), (edges, width)
    x, *floats = (torch.randn(shape, dtype=dtype, device=device) for shape in shapes)
    weight = torch.rand(edges, dtype=dtype, device=device) + 0.5
    counts = RELATIONS, *BOND_FEATURES
    edge_type, *bonds = (torch.randint(count, (edges,), device=device) for count in counts)
    return Problem(x, edge_index, batch, *floats, weight, edge_type, torch.stack(bonds, 1))


def tiny_problem(width, edge_width):
    """Graphs of 4, 1, 6 and 2 nodes in float64, with unsorted edges.

    Nodes 3 and 4 are isolated, 10 only sends and 12 only receives. One edge is a loop, and one
    comes twice.
    """
    source = [5, 0, 7, 1, 11, 10, 2, 6, 8, 9, 0, 7, 6, 10, 8, 1, 5, 9, 5]
    target = [6, 1, 6, 0, 12, 6, 1, 5, 8, 6, 2, 8, 7, 9, 5, 2, 6, 7, 9]
    batch = torch.repeat_interleave(torch.tensor([4, 1, 6, 2]))
    return make_problem(torch.tensor([source, target]), batch, width, edge_width, torch.float64)


def explicit_pairs(problem, self_pairs=True, keep_edges=False):
    """The problem with all pairs as its edges, sorted by target, after the real edges if kept."""
    joined = problem.batch[:, None] == problem.batch
    if not self_pairs:
        joined.fill_diagonal_(False)
    pairs = joined.nonzero().T.flip(0)
    kept = slice(None if keep_edges else 0)
    fields = {"edge_index": torch.cat([problem.edge_index[:, kept], pairs], 1)}
    for name in ("edge_attr", "edge_state", "edge_weight", "edge_type", "bonds"):
        real = getattr(problem, name)
        own = real.new_full((pairs.size(1), *real.shape[1:]), int(name == "edge_weight"))
        fields[name] = torch.cat([real[kept], own])
    return problem._replace(**fields)
