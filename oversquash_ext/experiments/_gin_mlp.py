from torch import Tensor
from torch.nn import Linear, Module

from oversquash_ext.training._batch_norm import BatchNorm


class GinMlp(Module):
    """Linear, BatchNorm and ReLU, twice. `counts` is how many nodes each row stands for."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.lin1, self.norm1 = Linear(inputs, width), BatchNorm(width)
        self.lin2, self.norm2 = Linear(width, width), BatchNorm(width)

    def forward(self, x: Tensor, counts: Tensor | None = None) -> Tensor:
        x = self.norm1(self.lin1(x), counts).relu_()
        return self.norm2(self.lin2(x), counts).relu_()
