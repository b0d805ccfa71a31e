"""The GIN's Linear, BatchNorm and ReLU, of which the kernel `norm_relu` fuses the last two."""

import pytest
import torch

from oversquash_ext.experiments._gin_mlp import GinMlp

import workloads
from limits import Cost, traffic
from racing import Target, forward_and_backward


@pytest.mark.parametrize("name", ["molecules-32", "citations"])
def test_two_stages(race, device, name):
    x = workloads.load(name, device).features()
    width = x.size(1)
    mlp = GinMlp(width, width).to(device)

    def in_torch(x):
        for lin, norm in ((mlp.lin1, mlp.norm1), (mlp.lin2, mlp.norm2)):
            x = torch.nn.functional.batch_norm(lin(x), None, None, norm.weight, norm.bias, True)
            x = x.relu_()
        return x

    weights = [mlp.lin1.weight, mlp.lin2.weight]
    race(
        "Linear and norm_relu, twice",
        name,
        forward_and_backward(mlp, [x], weights),
        {"torch": forward_and_backward(in_torch, [x], weights)},
        cost=Cost(2 * traffic([x], x, 0, backward=True), 12 * x.numel() * width),
        cpu=Target(mean=1),
    )


@pytest.mark.parametrize("name", ["molecules-32", "citations"])
def test_two_stages_of_weighted_rows(race, device, name):
    """What the kernel is for. torch's BatchNorm takes no weights, so the peer is ours in torch."""
    x = workloads.load(name, device).features()
    mlp = GinMlp(x.size(1), x.size(1)).to(device)
    counts = torch.randint(1, 9, (len(x),), device=device).float()

    def unfused(x):
        for lin, norm in ((mlp.lin1, mlp.norm1), (mlp.lin2, mlp.norm2)):
            x = norm(lin(x), counts).relu_()
        return x

    weights = [mlp.lin1.weight, mlp.lin2.weight]
    race(
        "Linear and weighted norm_relu, twice",
        name,
        forward_and_backward(lambda x: mlp(x, counts), [x], weights),
        {"torch": forward_and_backward(unfused, [x], weights)},
        cpu=Target(each=1),
    )
