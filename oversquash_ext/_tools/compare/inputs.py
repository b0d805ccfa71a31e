"""The data as each variant sees it."""

import time
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from oversquash_ext._common.errors import UserError
from oversquash_ext._data.packed import GraphBatch, PackedGraphs
from oversquash_ext._tools.compare.config import NAMES, REWIRINGS, WALK_STEPS, CompareConfig
from oversquash_ext.graph import Adjacency
from oversquash_ext.nn import random_walk_encoding


class Batch(NamedTuple):
    graphs: GraphBatch
    new_edges: Adjacency | None


@dataclass(frozen=True)
class Inputs:
    graphs: PackedGraphs
    new_edges: PackedGraphs | None
    seconds: float  # To prepare.

    def batch(self, numbers: Tensor) -> Batch:
        new = None if self.new_edges is None else self.new_edges.batch(numbers).edges
        return Batch(self.graphs.batch(numbers), new)

    def outputs(self, model: torch.nn.Module, graphs: Tensor, recurs: bool = False) -> Tensor:
        return model(self.batch(graphs))

    def standardised(self, train: Tensor) -> "Inputs":
        """Standardises by the training graphs alone, but for columns of zeros and ones."""
        seen = self.graphs.batch(train).x.double()
        if len(seen) == 0:
            raise UserError("the training graphs have no nodes")
        deviation, mean = torch.std_mean(seen, 0, correction=0)
        scaled = (self.graphs.x - mean) / deviation.masked_fill(deviation == 0, 1)
        x = torch.where(((seen == 0) | (seen == 1)).all(0), self.graphs.x, scaled.float())
        return replace(self, graphs=self.graphs._replace(x=x))


def prepare(
    variant: str, graphs: PackedGraphs, config: CompareConfig, device: torch.device
) -> Inputs:
    from oversquash_ext import rewiring  # Slow to import.

    start, nodes, new_edges = time.perf_counter(), len(graphs.x), None
    try:
        if variant == "gps":
            walks = random_walk_encoding(graphs.edges, nodes, WALK_STEPS)
            graphs = graphs._replace(x=torch.cat([graphs.x, walks], 1))
        elif variant in REWIRINGS:
            graph_of = torch.repeat_interleave(graphs.sizes)
            amount = {} if variant == "expander" else {"num_edges": config.added_edges}
            edges, is_new = getattr(rewiring, variant)(
                graphs.edges, nodes, **amount, batch=graph_of, seed=config.seed
            )
            packed = PackedGraphs.pack(
                graphs.x[:, :0], edges[:, is_new == 1], graph_of, graphs.labels
            )
            new_edges = packed.to(device)
    except ValueError as error:
        cause = str(error).replace("symmetrize=True", "--direction undirected")
        raise UserError(
            f"{NAMES[variant]} cannot run on this data: {cause} Leave it out with --variants."
        ) from error
    return Inputs(graphs.to(device), new_edges, time.perf_counter() - start)
