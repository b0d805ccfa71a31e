"""A user's dense layer with FA, beside the same layer on a real matrix of ones."""

import dense_layers
import pytest
import torch

import oversquash_ext as ox

from racing import forward_and_backward

WIDTH = 64
# The graphs, and the slots of each. A graph fills between half of its slots and all.
SIZES = {"128 × 32": (128, 32), "32 × 400": (32, 400), "4 × 2,000": (4, 2000)}
LAYERS = [dense_layers.DiffPoolConv, dense_layers.Dgcnn, dense_layers.Symmetric]


@pytest.mark.parametrize("workload", SIZES)
@pytest.mark.parametrize("kind", LAYERS)
def test_beside_the_real_matrix(race, device, kind, workload):
    torch.manual_seed(0)
    graphs, slots = SIZES[workload]
    mask = (torch.arange(slots) < torch.randint(slots // 2, slots + 1, (graphs, 1))).to(device)
    plain = kind(WIDTH, WIDTH).to(device)
    layer, real = ox.nn.FullyAdjacent(plain), mask.unsqueeze(2).float()

    def on_matrix(x):
        return plain(x * real, real * real.mT) * real

    inputs = [torch.randn(graphs, slots, WIDTH, device=device)]
    ours = forward_and_backward(lambda x: layer(x, mask=mask), inputs, plain.parameters())
    peers = {"real matrix": forward_and_backward(on_matrix, inputs, plain.parameters())}
    race(f"dense FA: {kind.__name__}", workload, ours, peers, turns=3, weigh=True)
