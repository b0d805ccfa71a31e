import torch
from torch import Tensor
from torch.nn import Linear, Module, ModuleList, ReLU, Sequential
from torch.nn.functional import linear

from oversquash_ext._data.packed import GraphBatch
from oversquash_ext.ops import aggregate


class SAGE(Module):
    """A node is one of its own neighbours, and has no weight of its own."""

    def __init__(
        self, features: int, classes: int, width: int, layers: int, fa: bool, aggregation: str
    ) -> None:
        super().__init__()
        self.fa, self.aggregation = fa, aggregation
        self.convs = ModuleList(Linear(width if i else features, width) for i in range(layers))
        # Only the maximum is followed by an activation, through one Linear for all layers.
        self.after = Sequential(*([Linear(width, width), ReLU()] if aggregation == "max" else []))
        self.head = Sequential(Linear(layers * width, width), ReLU(), Linear(width, classes))

    def forward(self, batch: GraphBatch) -> Tensor:
        h, looped, pooled = batch.x, batch.edges._with_loops().graph, []
        for conv in self.convs:
            assert isinstance(conv, Linear)
            graph = batch.pairs if self.fa and conv is self.convs[-1] else looped
            h = self.after(aggregate(linear(h, conv.weight), graph, self.aggregation) + conv.bias)
            pooled.append(batch.pool(h, "max"))
        return self.head(torch.cat(pooled, 1))
