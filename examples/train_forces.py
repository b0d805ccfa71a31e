"""Learns the energies and forces of small clusters with one layer of radial attention.

Atoms of one element repel each other, and those of two attract. PyG is not needed.
"""

import torch
from torch import Tensor

import oversquash_ext as ox

CLUSTERS, ATOMS, HEADS, WIDTH, KNOTS, CUTOFF = 16, 6, 4, 8, 12, 4.0


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = torch.nn.Embedding(2, 4 * HEADS * WIDTH)
        self.radial = torch.nn.Parameter(torch.zeros(HEADS, KNOTS))
        self.energy = torch.nn.Sequential(
            torch.nn.Linear(HEADS * WIDTH, 32), torch.nn.SiLU(), torch.nn.Linear(32, 1)
        )

    def forward(self, element: Tensor, pos: Tensor, graph: ox.Complete) -> Tensor:
        x, query, key, value = self.embed(element).view(-1, 4, HEADS, WIDTH).unbind(1)
        x = x * ox.ops.radial_attention(query, key, value, graph, pos, self.radial, CUTOFF)
        return ox.ops.scatter_sum(self.energy(x.flatten(1))[:, 0], graph.batch)


def true_energy(element: Tensor, pos: Tensor) -> Tensor:
    charge, pos = 2 * element.view(-1, ATOMS) - 1, pos.view(-1, ATOMS, 3)
    squared = (pos[:, None] - pos[:, :, None]).square().sum(3)
    return (charge[:, None] * charge[:, :, None] * (-squared / 2).exp()).triu(1).sum((1, 2))


def forces(energy: Tensor, pos: Tensor) -> Tensor:
    return -torch.autograd.grad(energy.sum(), pos, create_graph=True)[0]


if __name__ == "__main__":
    torch.manual_seed(0)
    model, graph = Model(), ox.Complete.from_sizes([ATOMS] * CLUSTERS, self_pairs=False)
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 200)
    for step in range(201):
        element = torch.randint(2, (CLUSTERS * ATOMS,))
        pos = torch.randn(CLUSTERS * ATOMS, 3, requires_grad=True)
        energy, wanted = model(element, pos, graph), true_energy(element, pos)
        wanted_forces = forces(wanted, pos).detach()
        force_loss = (forces(energy, pos) - wanted_forces).square().mean()
        optimizer.zero_grad()
        (force_loss + 0.1 * (energy - wanted.detach()).square().mean()).backward()
        optimizer.step()
        schedule.step()
        if step % 50 == 0:
            share = force_loss / wanted_forces.square().mean()
            print(f"step {step}: the squared error of the forces is {share:.0%} of their square")
