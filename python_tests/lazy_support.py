"""A plain layer whose code each test supplies, and its comparison with listed edges."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric.utils import scatter

import oversquash_ext as ox

from support import complete_edges, randomized, shuffled_batch

WIDTH, EDGE_WIDTH = 8, 3
CHANGES = {
    "accelerate": None,
    "pairs": {},
    "others": {"self_pairs": False},
    "kept": {"keep_edges": True},
}
each_change = pytest.mark.parametrize("options", CHANGES.values(), ids=CHANGES)


class Layer(nn.Module):
    """Sums `message(layer, x, row, col, edge_attr)` into the targets."""

    def __init__(self, message):
        super().__init__()
        self.message = message
        self.pair, self.edge = nn.Linear(2 * WIDTH, WIDTH), nn.Linear(EDGE_WIDTH, WIDTH)
        self.lin, self.norm = nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)

    def both(self, x, row, col):
        return self.pair(torch.cat([x[col], x[row]], 1))

    def forward(self, x, edge_index, edge_attr):
        row, col = edge_index
        messages = self.message(self, x, row, col, edge_attr)
        return messages.new_zeros(len(x), messages.size(1)).index_add_(0, col, messages)


def network(layer, x, row, col, edge_attr):
    return layer.lin((layer.both(x, row, col) + layer.edge(edge_attr)).tanh()).sin()


class Model(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, edge_index, edge_attr, batch=None):
        return self.layer(x, edge_index, edge_attr)


def inputs(sizes=(4, 1, 6), edges=20, device="cpu", dtype=torch.float64):
    """The batch is unsorted. The graph of one node has no edge."""
    batch = shuffled_batch(sizes)
    pairs = complete_edges(batch, self_pairs=False)
    edge_index = pairs[:, torch.randint(pairs.size(1), (edges,))]
    x, edge_attr = torch.randn(len(batch), WIDTH), torch.randn(edges, EDGE_WIDTH)
    return [own.to(device) for own in (x.to(dtype), edge_index, edge_attr.to(dtype), batch)]


def listed(given, options):
    """The inputs on which the untouched model gives what the changed one should."""
    if options is None:
        return given
    x, edge_index, edge_attr, batch = given
    pairs = complete_edges(batch.cpu(), options.get("self_pairs", True)).to(batch.device)
    pairs = pairs[:, (pairs[1] * len(x) + pairs[0]).argsort()]
    kept = slice(None if options.get("keep_edges") else 0)
    zeros = edge_attr.new_zeros(pairs.size(1), *edge_attr.shape[1:])
    return [
        x,
        torch.cat([edge_index[:, kept], pairs], 1),
        torch.cat([edge_attr[kept], zeros]),
        batch,
    ]


def twins(layer, options, device="cpu", **more):
    """The changed model and the untouched one, in float64."""
    plain = randomized(Model(layer if isinstance(layer, nn.Module) else Layer(layer))).to(device)
    model = copy.deepcopy(plain)
    if options is None:
        return ox.accelerate(model), plain
    return ox.fully_adjacent(model, "layer", **options, **more), plain


def results(model, given, options=None):
    """The output, the gradients of the inputs and the parameters, and the buffers."""
    x, edge_attr = (own.detach().requires_grad_() for own in (given[0], given[2]))
    model.zero_grad()
    out = model(*listed([x, given[1], edge_attr, given[3]], options))
    (out * torch.arange(out.numel()).to(out).cos().view_as(out)).sum().backward()
    leaves = x, edge_attr, *model.parameters()
    grads = [torch.zeros_like(own) if own.grad is None else own.grad for own in leaves]
    return out, grads, list(model.buffers())


def assert_exact(layer, options, given=None, device="cpu", **more):
    """Returns the changed model."""
    model, plain = twins(layer, options, device, **more)
    given = given or inputs(device=device)
    torch.testing.assert_close(results(model, given), results(plain, given, options))
    return model


def messages_change_in_place(layer, x, row, col, edge_attr):
    out = layer.both(x, row, col)
    alias, before = out, out + 1
    out += layer.edge(edge_attr)
    return F.relu(alias, inplace=True) * before


def batch_norm(layer, x, row, col, edge_attr):
    return layer.lin(layer.norm(layer.both(x, row, col) + layer.edge(edge_attr)).tanh())


def a_square(layer, x, row, col, edge_attr):
    out = layer.both(x, row, col)
    return out * out


class Plain(nn.Module):
    def __init__(self, reduce="sum"):
        super().__init__()
        self.lin, self.reduce = nn.Linear(WIDTH, WIDTH), reduce

    def forward(self, x, edge_index, edge_attr=None):
        row, col = edge_index
        return scatter((self.lin(x[row]) + x[col]).tanh(), col, 0, len(x), self.reduce)


class Stack(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x, edge_index):
        for layer in self.layers:
            x = layer(x, edge_index)
        return x


def inputs_with(x, edge_index, batch):
    return x, edge_index, x.new_zeros(edge_index.size(1), 1), batch
