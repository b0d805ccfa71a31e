from dataclasses import dataclass

import torch
from torch import Tensor

from oversquash_ext._common.errors import UserError, check_choice, check_range
from oversquash_ext._common.seeds import seeded_generator
from oversquash_ext.ops._film_sum import ACTIVATIONS
from oversquash_ext.training._task import PRECISIONS

NAMES = {
    "ggnn": "GGNN",
    "rgcn": "R-GCN",
    "rgat": "R-GAT",
    "rgin": "R-GIN",
    "film": "GNN-FiLM",
    "mlp0": "Edge-MLP0",
    "mlp1": "Edge-MLP1",
}
OPTIMIZERS = ("adam", "rmsprop")
HEADS = 8
NEVER = 10_000
MAX_BATCH_VALUES = 2**30


@dataclass(frozen=True)
class RelationalConfig:
    model: str
    layers: int
    width: int
    activation: str
    dropout: float
    residual_every: int  # Layers between averagings with an earlier state.
    dense_every: int  # Layers between dense layers. One always follows the first.
    layer_norm: bool  # Between the layers. Some layers also have one of their own.
    optimizer: str
    learning_rate: float
    batch_nodes: int  # A batch stays below so many nodes.
    epochs: int
    patience: int
    precision: str
    seed: int
    max_train: int | None
    max_held_out: int | None  # Of each other split.

    def __post_init__(self) -> None:
        check_choice("model", self.model, NAMES)
        check_choice("activation", self.activation, ACTIVATIONS)
        check_choice("optimizer", self.optimizer, OPTIMIZERS)
        check_choice("precision", self.precision, PRECISIONS)
        check_range("layers", self.layers, 1, 64)
        check_range("width", self.width, 1, 1024)
        check_range("dropout", self.dropout, 0, 0.99)
        check_range("learning_rate", self.learning_rate, 0, 1e30)
        for name in ("residual_every", "dense_every", "batch_nodes", "epochs", "patience"):
            check_range(name, getattr(self, name), 1, 10**9)
        for name in ("max_train", "max_held_out"):
            if getattr(self, name) is not None:
                check_range(name, getattr(self, name), 1, 10**9)
        if self.model == "rgat" and self.width % HEADS:
            raise UserError(f"width must be a multiple of R-GAT's {HEADS} heads, not {self.width}")
        if (values := self.batch_nodes * self.width * self.layers) > MAX_BATCH_VALUES:
            raise UserError(
                f"batch_nodes × width × layers come to {values:,}, above the limit of "
                f"{MAX_BATCH_VALUES:,}; lower --batch-nodes"
            )

    def subset(self, split: str, count: int) -> Tensor:
        """Picks the graphs to use of a split's `count`: at random, but the same in every run."""
        most = self.max_train if split == "train" else self.max_held_out
        if most is None or most >= count:
            return torch.arange(count)
        return torch.randperm(count, generator=seeded_generator(split))[:most]
