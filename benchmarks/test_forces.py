"""Training on forces through attention over all pairs, beside dense torch."""

import pytest
import torch
from torch.nn.functional import leaky_relu

import oversquash_ext as ox

from racing import Target, forward_and_backward
from workloads import HEADS

WIDTH, KNOTS, CUTOFF = 16, 32, 6.0
# The graphs, and the nodes of each.
SIZES = {"600 nodes": (1, 600), "1,500 nodes": (1, 1500), "128 × 20 nodes": (128, 20)}


def on_forces(function, inputs, moved):
    """Forward, the gradient of the input at `moved`, and backward of a loss on that gradient."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]

    def step():
        energy = function(*leaves).square().sum()
        (force,) = torch.autograd.grad(energy, leaves[moved], create_graph=True)
        return force.detach(), *torch.autograd.grad(force.square().sum(), leaves)

    return step


def by_graph(x, graphs):
    return x.unflatten(0, (graphs, -1)).transpose(1, 2)


def dense_dot(graphs, query, key, value, bias=None):
    scores = by_graph(query * WIDTH**-0.5, graphs) @ by_graph(key, graphs).mT
    return weighted(scores if bias is None else scores + bias, value)


def weighted(scores, value):
    return (scores.softmax(3) @ by_graph(value, len(scores))).transpose(1, 2).flatten(0, 1)


def explicit_bias(pos, radial):
    """The same spline as [graphs, H, n, n], from a table of cubics."""
    table = radial[:, torch.arange(-1, KNOTS + 3, device=pos.device).abs().clamp(max=KNOTS - 1)]
    a, b, c, d = table.T.unfold(0, 4, 1).unbind(2)
    cubics = (a + 4 * b + c) / 6, (c - a) / 2, (a + c) / 2 - b, (d - a) / 6 + (b - c) / 2
    squared = (pos.unsqueeze(2) - pos.unsqueeze(1)).square().sum(3)
    distance = ((squared + 1e-12).sqrt() * (KNOTS / CUTOFF)).clamp(max=KNOTS)
    knot = distance.detach().long()
    t, bias = (distance - knot).unsqueeze(1), 0
    for factor in reversed(cubics):
        found = factor.T.gather(1, knot.view(1, -1).expand(HEADS, -1))
        bias = found.view(HEADS, *knot.shape).transpose(0, 1) + t * bias
    return bias


@pytest.mark.parametrize("name", SIZES)
@pytest.mark.parametrize("score", ["dot", "gat"])
def test_second_derivatives(race, device, score, name):
    graphs, size = SIZES[name]
    graph = ox.Complete.from_sizes([size] * graphs).to(device)
    widths = [[WIDTH]] * 3 if score == "dot" else [[WIDTH], [], []]
    inputs = [torch.randn(graphs * size, HEADS, *width, device=device) for width in widths]
    op = getattr(ox.ops, f"{score}_attention")

    def dense(a, b, c):
        if score == "dot":
            return dense_dot(graphs, a, b, c)
        scores = by_graph(b, graphs).unsqueeze(2) + by_graph(c, graphs).unsqueeze(3)
        return weighted(leaky_relu(scores, 0.2), a)

    race(
        f"{score}_attention, second derivatives",
        name,
        on_forces(lambda *inputs: op(*inputs, graph), inputs, 0),
        {"dense torch": on_forces(dense, inputs, 0)},
        weigh=True,
        cpu=Target(named={"600 nodes": 0.7, "1,500 nodes": 0.7} if score == "dot" else {}),
    )


@pytest.mark.parametrize("name", SIZES)
@pytest.mark.parametrize("work", ["forward and backward", "second derivatives"])
def test_radial_attention(race, device, work, name):
    graphs, size = SIZES[name]
    graph = ox.Complete.from_sizes([size] * graphs).to(device)
    # An atom in 10 Å³, as in water.
    pos = torch.rand(graphs * size, 3, device=device) * (10 * size) ** (1 / 3)
    heads = torch.randn(3, graphs * size, HEADS, WIDTH, device=device)
    inputs = [*heads, pos, torch.randn(HEADS, KNOTS, device=device).cumsum(1) / 4]

    def ours(query, key, value, pos, radial):
        return ox.ops.radial_attention(query, key, value, graph, pos, radial, CUTOFF)

    def dense(query, key, value, pos, radial):
        bias = explicit_bias(pos.view(graphs, size, 3), radial)
        return dense_dot(graphs, query, key, value, bias)

    step, peer = (
        on_forces(function, inputs, 3)
        if work == "second derivatives"
        else forward_and_backward(function, inputs)
        for function in (ours, dense)
    )
    race(f"radial_attention, {work}", name, step, {"dense torch": peer}, weigh=True)
