"""The baselines that never see an edge."""

from torch import Tensor
from torch.nn import Linear, Module, ReLU, Sequential

from oversquash_ext._data.packed import GraphBatch
from oversquash_ext._data.tu.node_sets import NodeBatch


class Fingerprint(Module):
    """Counts each node label. The original has a ReLU on the logits, which can kill a run."""

    def __init__(self, features: int, classes: int, width: int, logit_relu: bool) -> None:
        super().__init__()
        self.head = Sequential(Linear(features, width), ReLU(), Linear(width, classes))
        if logit_relu:
            self.head.append(ReLU())

    def forward(self, batch: GraphBatch | NodeBatch) -> Tensor:
        return self.head(batch.pool(batch.x, "sum"))


class DeepSets(Module):
    def __init__(self, features: int, classes: int, width: int) -> None:
        super().__init__()
        self.per_node = Linear(features, width)
        self.head = Sequential(Linear(width, width), ReLU(), Linear(width, classes))

    def forward(self, batch: GraphBatch | NodeBatch) -> Tensor:
        return self.head(batch.pool(self.per_node(batch.x).relu(), "sum"))
