import torch
from torch import Tensor

from oversquash_ext._data.qm9.molecules import FEATURES, RELATIONS, MoleculeBatch
from oversquash_ext._layers.neighbours import degrees
from oversquash_ext.experiments._relational.stack import Stack, glorot
from oversquash_ext.experiments.qm9._config import FRACTIONS, QM9Config
from oversquash_ext.graph import Adjacency, Complete
from oversquash_ext.ops._pool import pool


class QM9Model(torch.nn.Module):
    """A relational stack, and for each target a gated sum over the atoms."""

    def __init__(self, config: QM9Config) -> None:
        super().__init__()
        self.config = config
        width = config.hidden_size
        # Made first, so that a seed gives the variants the same weights up to their first FA layer.
        self.gates, self.values = (
            torch.nn.ModuleList(glorot(torch.nn.Linear(inputs, 1)) for _ in config.targets)
            for inputs in (width + FEATURES, width)
        )
        relations = [1 if is_adjacent else RELATIONS for is_adjacent in config.is_adjacent]
        self.stack = Stack(config, FEATURES, width, relations, cell="rnn")

    def forward(self, batch: MoleculeBatch) -> Tensor:
        pairs = self._pairs(batch)
        graphs = [pairs if is_adjacent else batch.edges for is_adjacent in self.config.is_adjacent]
        h = self.stack(batch.x, graphs)
        # Chemical accuracy is finer than 16 bits resolve.
        with torch.autocast(h.device.type, enabled=False):
            h = h.to(batch.x.dtype)
            if self.config.divide_by_size:
                h = h / degrees(batch.pairs).unsqueeze(1)
            gates = _side_by_side(self.gates, torch.cat([h, batch.x], 1)).sigmoid()
            return pool(gates * _side_by_side(self.values, h), batch.pairs._graphs, "sum")

    def _pairs(self, batch: MoleculeBatch) -> Adjacency | Complete:
        """The pairs of FA. A random share is drawn anew in each step, but fixed for evaluation."""
        if self.config.variant not in FRACTIONS:
            return batch.pairs
        seed = int(torch.randint(2**31, ())) if self.training else 0
        return batch.pairs.sample(FRACTIONS[self.config.variant], seed=seed)


def _side_by_side(linears: torch.nn.ModuleList, x: Tensor) -> Tensor:
    weight, bias = (
        torch.cat([getattr(linear, name) for linear in linears]) for name in ("weight", "bias")
    )
    return torch.nn.functional.linear(x, weight, bias)
