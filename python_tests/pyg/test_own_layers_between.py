"""Users' own layers on lazy edges between two sets of nodes, against explicit pairs."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric import utils
from two_sets_support import Sets, aligned_sets, assert_same, uneven_sets

import oversquash_ext as ox
from oversquash_ext._layers import pair_tiles
from oversquash_ext.nn import FullyAdjacent

from support import randomized

WIDTH = 8


@pytest.fixture(autouse=True)
def _small_tiles(monkeypatch):
    monkeypatch.setitem(pair_tiles.TILE_VALUES, "cpu", 10 * WIDTH)


class Cross(nn.Module):
    """Runs `body` on two sets that come as separate arguments."""

    def __init__(self, body):
        super().__init__()
        self.body, self.lin, self.norm = body, nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)
        self.att = nn.Parameter(torch.randn(1, 2, WIDTH // 2))

    def forward(self, x_dst, x_src, edge_index):
        return self.body(self, x_src, x_dst, edge_index)


class Model(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, edge_index):
        return self.layer(x[1], x[0], edge_index)


def into_targets(message, reduce="sum"):
    def body(layer, a, b, edge_index):
        row, col = edge_index
        return utils.scatter(message(layer, a[row], b[col]), col, 0, len(b), reduce)

    return body


def attention(score):
    def body(layer, a, b, edge_index):
        row, col = edge_index
        key, query = layer.lin(a)[row].view(-1, 2, 4), b[col].view(-1, 2, 4)
        weights = utils.softmax(score(layer, key, query), col, num_nodes=len(b))
        return utils.scatter(weights.unsqueeze(-1) * key, col, 0, len(b))

    return body


def backwards(body):
    return lambda layer, a, b, edge_index: body(layer, b, a, edge_index.flip(0))


def normalised(layer, a, b, edge_index):
    row, col = edge_index
    out_degree, in_degree = utils.degree(row, len(a), a.dtype), col.bincount(minlength=len(b))
    weight = out_degree.rsqrt()[row] / in_degree[col]
    return torch.zeros_like(b).index_add_(0, col, weight[:, None] * a[row])


def within_a_cutoff(layer, a, b, edge_index):
    row, col = edge_index
    return NETWORK(layer, a, b, edge_index[:, (a[row] - b[col]).norm(dim=1) < 3.5])


def without_loops(body):
    return lambda layer, a, b, edges: body(layer, a, b, utils.remove_self_loops(edges)[0])


def only_loops(layer, a, b, edge_index):
    return NETWORK(layer, a, b, edge_index[:, edge_index[0] == edge_index[1]])


def with_loops(layer, a, b, edge_index):
    return NETWORK(layer, a, b, utils.add_self_loops(edge_index, num_nodes=len(b))[0])


NETWORK = into_targets(lambda layer, a, b: layer.lin((a * b).tanh()).sin())
DOT = attention(lambda layer, key, query: (key * query).sum(-1) / 2)
# Each with words that `explain` must say.
BODIES = {
    "difference": (into_targets(lambda layer, a, b: layer.lin(a - b), "max"), "pool"),
    "normalised": (normalised, "pool"),
    "film": (into_targets(lambda layer, a, b: (layer.lin(a) + b).relu(), "mean"), "fused"),
    "gate": (into_targets(lambda layer, a, b: (a + b).sigmoid() * layer.lin(a)), "fused"),
    "network": (NETWORK, "tiles"),
    "batch norm": (into_targets(lambda layer, a, b: layer.norm(a * b).tanh()), "tiles"),
    "dot": (DOT, "fused attention"),
    "gatv2": (
        attention(lambda layer, key, query: (F.leaky_relu(key + query) * layer.att).sum(-1)),
        "fused attention",
    ),
    "softmax of sources": (attention(lambda layer, key, query: key.sum(-1)), "pool"),
    "dot, backwards": (backwards(DOT), "fused attention"),
    "network, backwards": (backwards(NETWORK), "tiles"),
    "dot without loops": (without_loops(DOT), "tiles"),
    "normalised without loops": (without_loops(normalised), "tiles"),
    "only loops": (only_loops, "lowered"),
}


def assert_exact(body, sets, keep_edges=False, max_pairs=0):
    edges, explained = sets.some_edges(), []
    listed = torch.cat([edges, sets.pairs()], 1) if keep_edges else sets.pairs()

    def run(model, x):
        ox.fully_adjacent(model, "layer", keep_edges=keep_edges, max_pairs=max_pairs)
        out = model(x, edges, batch=tuple(sets))
        explained.append(ox.explain(model))
        return out

    assert_same(Model(Cross(body)), sets.features((WIDTH, WIDTH)), run, lambda m, x: m(x, listed))
    return explained[0]


@pytest.mark.parametrize("keep_edges", [False, True])
@pytest.mark.parametrize("name", BODIES)
def test_no_pair_is_listed(name, keep_edges):
    body, method = BODIES[name]
    text = assert_exact(body, uneven_sets(), keep_edges)
    assert keep_edges or method in text
    assert keep_edges or ("tiles" in text) == (method == "tiles")


def test_a_cutoff_lists_only_the_pairs_within_it():
    sets = uneven_sets()
    assert_exact(within_a_cutoff, sets, max_pairs=sets.pairs().size(1) - 1)


def test_an_op_without_a_rule_gets_the_pairs_in_order():
    body, sets = without_loops(into_targets(lambda layer, a, b: (a * b).cumsum(0))), aligned_sets(2)
    assert "`cumsum`" in assert_exact(body, sets, max_pairs=100)
    with pytest.raises(ValueError, match="max_pairs=5"):
        assert_exact(body, sets, max_pairs=5)


def test_loops_that_the_layer_adds_may_join_no_two_graphs():
    assert_exact(with_loops, aligned_sets(3))
    with pytest.raises(ValueError, match="different graphs"):
        assert_exact(with_loops, Sets(torch.tensor([0, 0, 1]), torch.tensor([0, 1])))


def test_dropout_draws_for_each_pair():
    layer = FullyAdjacent(
        Cross(into_targets(lambda layer, a, b: F.dropout(a * b, 0.25), "mean")),
        single_graph=True,
        max_pairs=0,
    )
    kept = 0.75 * layer((torch.ones(400, WIDTH), torch.ones(3, WIDTH)))
    assert kept.std() > 0
    assert (kept - 0.75).abs().max() < 0.1


def test_separate_arguments_are_found_by_their_names():
    layer, sets = randomized(Cross(NETWORK)), Sets(torch.zeros(4).long(), torch.zeros(3).long())
    x = sets.features((WIDTH, WIDTH))
    expected = layer(x[1], x[0], sets.pairs())
    torch.testing.assert_close(FullyAdjacent(layer)(x, tuple(sets)), expected)
    model = ox.fully_adjacent(Model(layer), "layer", single_graph=True)
    torch.testing.assert_close(model(x, sets.some_edges()), expected)


def test_a_transform_gets_listed_pairs():
    layer, sets = randomized(Cross(NETWORK)), uneven_sets()
    a, b = sets.features((WIDTH, WIDTH))
    changed = FullyAdjacent(layer)
    found = torch.func.grad(lambda a: changed((a, b), tuple(sets)).sum())(a)
    torch.testing.assert_close(found, torch.func.grad(lambda a: layer(b, a, sets.pairs()).sum())(a))
    assert "explicit edges" in ox.explain(changed)


class Reversed(nn.Module):
    """Row 0 of its edges holds the targets."""

    flow = "target_to_source"

    def forward(self, x, edge_index, edge_weight):
        row, col = edge_index
        messages = edge_weight[:, None] * (x[0][row] * x[1][col]).sin()
        return torch.zeros_like(x[0]).index_add_(0, row, messages)


class Holder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = Reversed()

    def forward(self, x, edge_index, edge_weight):
        return self.layer(x, edge_index, edge_weight)


def test_a_reversed_layer_takes_its_batches_in_the_order_of_x():
    sets = uneven_sets()
    x, batch = sets.features()[::-1], tuple(sets)[::-1]
    edges, pairs = sets.some_edges().flip(0), sets.pairs().flip(0)
    shares = 1 / sets.sources.bincount()[sets.targets[pairs[0]]].double()
    layer = FullyAdjacent(Reversed(), edge_weight="mean", max_pairs=0)
    for given in (batch, ox.Complete.between(*sets)):
        torch.testing.assert_close(layer(x, given), Reversed()(x, pairs, shares))
    model = ox.fully_adjacent(Holder(), "layer", keep_edges=True, edge_weight="mean", max_pairs=0)
    weights = torch.rand(edges.size(1)).double()
    expected = Reversed()(x, torch.cat([edges, pairs], 1), torch.cat([weights, shares]))
    torch.testing.assert_close(model(x, edges, weights, batch=batch), expected)


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.counts = None

    def forward(self, x, edge_index):
        row, col = edge_index
        if self.counts is None:
            self.counts = utils.degree(col, len(x[1]), x[0].dtype)[:, None] + 1
        return torch.zeros_like(x[1]).index_add_(0, col, x[0][row]) / self.counts


@pytest.mark.parametrize("is_compiled", [False, True])
def test_what_a_layer_remembers_of_its_edges_is_hidden(compile_whole, is_compiled):
    sets, layer = uneven_sets(), Remembering()
    x = sets.features()
    expected = copy.deepcopy(layer)(x, sets.pairs())
    layer(x, sets.some_edges())
    changed = compile_whole(FullyAdjacent(layer)) if is_compiled else FullyAdjacent(layer)
    torch.testing.assert_close(changed(x, tuple(sets)), expected)
