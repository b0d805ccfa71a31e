"""A fully-adjacent last layer in plain PyTorch, on padded [B, N, d] tensors. PyG is not needed.

Each graph is a path. Every node must name the colour of the path's first node, which two ordinary
layers carry only two steps.
"""

import torch
from torch import Tensor

import oversquash_ext as ox

COLOURS, SLOTS, WIDTH = 4, 24, 32


class DenseLayer(torch.nn.Module):
    """The kind of layer that a model on padded tensors already has."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.linear = torch.nn.Linear(2 * inputs, WIDTH)

    def forward(self, x: Tensor, adjacency: Tensor) -> Tensor:
        return self.linear(torch.cat([x, adjacency @ x], -1))


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.last = DenseLayer(COLOURS), DenseLayer(WIDTH)
        self.classify = torch.nn.Linear(WIDTH, COLOURS)

    def forward(self, x: Tensor, adjacency: Tensor, mask: Tensor) -> Tensor:
        x = self.first(x, adjacency).relu()
        return self.classify(self.last(x, adjacency).relu()) * mask.unsqueeze(-1)


def paths(count: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Features [B, N, d], adjacency [B, N, N], mask [B, N] and labels [B, N]."""
    slot = torch.arange(SLOTS)
    mask = slot < torch.randint(SLOTS // 2, SLOTS + 1, (count, 1))
    adjacency = ((slot[:, None] - slot).abs() == 1) & mask[:, None] & mask[:, :, None]
    colour = torch.randint(COLOURS, (count,))
    x = torch.zeros(count, SLOTS, COLOURS)
    x[torch.arange(count), 0, colour] = 1
    return x, adjacency.float(), mask, colour[:, None].expand(count, SLOTS)


def train(fully_adjacent: bool) -> float:
    """Returns the accuracy on new paths."""
    torch.manual_seed(0)
    model = ox.fully_adjacent(Model()) if fully_adjacent else Model()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for _ in range(100):
        x, adjacency, mask, labels = paths(32)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x, adjacency, mask)[mask], labels[mask]).backward()
        optimizer.step()
    x, adjacency, mask, labels = paths(512)
    return (model(x, adjacency, mask).argmax(-1) == labels)[mask].float().mean().item()


if __name__ == "__main__":
    print(f"ordinary last layer:       {train(False):.0%}")
    print(f"fully-adjacent last layer: {train(True):.0%}")
