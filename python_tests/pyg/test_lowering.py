"""What a user's layer is lowered to: two sets of nodes, samples, attention and weighed pairs."""

import copy

import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn
from torch_geometric.utils import scatter, softmax

import oversquash_ext as ox

from lazy_support import (
    WIDTH,
    Layer,
    Model,
    Plain,
    Stack,
    assert_exact,
    each_change,
    inputs,
    inputs_with,
    listed,
    results,
    twins,
)
from pyg_support import FAST
from support import randomized

pytestmark = pytest.mark.usefixtures("always_lazy")


class Bipartite(pyg.MessagePassing):
    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x)

    def message(self, x_i, x_j):
        return (x_i + x_j).sigmoid() * x_j


def test_two_sets_of_nodes():
    plain, ends = Bipartite(), (torch.randn(4, WIDTH), torch.randn(9, WIDTH))
    edge_index = torch.stack([torch.randint(4, (30,)), torch.randint(8, (30,))])
    layer = ox.accelerate(copy.deepcopy(plain))
    torch.testing.assert_close(layer(ends, edge_index), plain(ends, edge_index))
    assert "fused messages" in ox.explain(layer)


class OverSamples(pyg.MessagePassing):
    def __init__(self, aggr, is_plain):
        super().__init__(aggr)
        self.inner, self.is_plain = Layer(None), is_plain

    def forward(self, x, edge_index, edge_attr):
        x = torch.stack([x, x.cos(), -x])
        if not self.is_plain:
            return self.propagate(edge_index, x=x, edge_attr=edge_attr, index_of=edge_index[1])
        row, col = edge_index
        messages = self.message(x[:, col], x[:, row, :], edge_attr, col)
        with_loops = torch.cat([col, torch.arange(11)])
        return x.index_add(1, with_loops, torch.cat([messages, x.sin()], dim=-2))

    def message(self, x_i, x_j, edge_attr, index_of):
        out = self.inner.pair(torch.cat([x_i, x_j], -1)) + self.inner.edge(edge_attr)
        out = out.type_as(self.inner.lin.weight[None, None]) * self.inner.lin.bias.to(out)
        by_head = out.view(3, -1, 2, WIDTH // 2).tanh()
        weights = softmax(by_head.sum(-1, keepdim=True), index_of, num_nodes=11, dim=1)
        return (by_head * weights).flatten(2) * edge_attr[:, 0].exp().view(1, -1, 1) + 0.1


@each_change
@pytest.mark.parametrize(("aggr", "is_plain"), [("mean", False), ("max", False), ("sum", True)])
def test_samples_before_the_nodes(aggr, is_plain, options):
    assert "lowered" in ox.explain(assert_exact(OverSamples(aggr, is_plain), options, max_pairs=0))


class Attention(nn.Module):
    def __init__(self, score):
        super().__init__()
        self.score, self.maps = score, nn.Linear(WIDTH, 3 * WIDTH)
        self.att, self.edge = nn.Parameter(torch.randn(1, 2, WIDTH // 2)), nn.Linear(3, WIDTH)

    def forward(self, x, edge_index, edge_attr):
        row, col = edge_index
        query, key, value = self.maps(x).view(len(x), 3, 2, -1).unbind(1)
        own, far = query[col], key[row] + self.edge(edge_attr).view(-1, 2, WIDTH // 2)
        if self.score == "dot":
            scores = (own * far).sum(-1) / 2
        elif self.score == "gat":
            scores = nn.functional.leaky_relu((own * self.att).sum(-1) + far.sum(-1), 0.2)
        else:
            scores = (nn.functional.leaky_relu(own + far, 0.2) * self.att).sum(-1)
        messages = softmax(scores, col, num_nodes=len(x)).unsqueeze(-1) * value[row]
        return scatter(messages.flatten(1), col, 0, len(x))


@each_change
@pytest.mark.parametrize("score", ["dot", "gat", "gatv2"])
def test_a_known_score_runs_in_a_kernel(device, score, options):
    text = ox.explain(assert_exact(Attention(score), options, device=device, max_pairs=0))
    assert ("fused messages" if options is None else "fused attention") in text
    assert "tiles" not in text


def test_a_softmax_of_the_sources_alone_is_a_pooling():
    def weighed(layer, x, row, col, edge_attr):
        return softmax(layer.lin(x[row]), col, num_nodes=len(x)) * x[row]

    assert ox.explain(assert_exact(weighed, {})).endswith("pool and broadcast; cost n d")


def test_a_deep_edge_conv_runs_its_own_code_on_many_edges():
    plain, (x, edge_index, *_) = randomized(FAST["EdgeConv deep"]()), inputs()
    layer = ox.accelerate(copy.deepcopy(plain))
    torch.testing.assert_close(layer(x[:, :5], edge_index), plain(x[:, :5], edge_index))
    assert "lowered" in ox.explain(layer)


def weighted_by_hand(layer, x, edge_index, weight):
    row, col = edge_index
    weight, messages = weight.unsqueeze(1), (layer.lin(x[row]) + x[col]).tanh()
    if layer.reduce == "max":
        return scatter(messages, col, 0, len(x), "max")
    sums, total = (scatter(own, col, 0, len(x)) for own in (weight * messages, weight))
    return sums if layer.reduce == "sum" else sums / total.where(total > 0, 1)


@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
@pytest.mark.parametrize("self_pairs", [True, False])
@pytest.mark.parametrize("keep_edges", [True, False])
@pytest.mark.parametrize("compiled", [False, True])
def test_each_pair_weighs_one_nth(reduce, self_pairs, keep_edges, compiled):
    if compiled and (reduce, self_pairs, keep_edges) != ("mean", False, True):
        return pytest.skip("one compiled case will do")
    options, given = {"self_pairs": self_pairs, "keep_edges": keep_edges}, inputs(edges=4)
    model, plain = twins(Plain(reduce), options, edge_weight="mean", max_pairs=0)

    def by_hand(x, edge_index, edge_attr, batch):
        weight = 1 / batch.bincount()[batch[edge_index[1]]].double()
        weight[: 4 * keep_edges] = 1
        return weighted_by_hand(plain.layer, x, edge_index, weight)

    plain.forward = by_hand
    run = torch.compile(model, backend="eager") if compiled else model
    torch.testing.assert_close(results(run, given), results(plain, given, options))


def test_a_layer_with_edge_weight_gets_the_weights():
    class Weighted(Plain):
        def forward(self, x, edge_index, edge_weight=None):
            return weighted_by_hand(self, x, edge_index, edge_weight)

    plain, (x, edge_index, _, batch) = randomized(Stack(Weighted())), inputs()
    edges = listed(inputs_with(x, edge_index, batch), {"keep_edges": True})[1]
    weight = 1 / batch.bincount()[batch[edges[1]]].double()
    weight[:20] = 1
    expected = plain.layers[0](x, edges, weight)
    model = ox.fully_adjacent(plain, "layers.0", keep_edges=True, edge_weight="mean", max_pairs=999)
    torch.testing.assert_close(model(x, edge_index, batch=batch), expected)
    torch.testing.assert_close(
        torch.vmap(lambda x: model(x, edge_index, batch=batch))(x[None])[0], expected
    )


def test_what_cannot_weigh_the_pairs_is_refused():
    x, edge_index, edge_attr, batch = inputs()
    model = twins(Plain("mul"), {}, edge_weight="mean")[0]
    with pytest.raises(ValueError, match=r"`scatter_reduce` at .* is no sum, mean"):
        model(x, edge_index, edge_attr, batch)
    model = twins(Plain(), {}, edge_weight="mean")[0]
    with pytest.raises(ValueError, match="Give the layer an edge_weight argument"):
        torch.vmap(lambda x: model(x, edge_index, edge_attr, batch))(x[None])


def test_a_dense_layer_gets_the_weights_in_its_matrix():
    (x, _, _, batch), conv = inputs(), pyg.DenseGATConv(WIDTH, 2).double()
    ones = (batch[:, None] == batch).double()
    wanted = conv(x, ones / ones.sum(1, keepdim=True))[0]
    torch.testing.assert_close(ox.nn.FullyAdjacent(conv, edge_weight="mean")(x, batch), wanted)


def test_small_graphs_run_the_code_as_it_is(monkeypatch):
    monkeypatch.undo()
    model = assert_exact(Plain(), None)
    assert "too few edges" in ox.explain(model)
    assert "fused messages" in ox.explain(assert_exact(Plain(), None, inputs((200,), 40_000)))


@pytest.mark.usefixtures("process_group")
@each_change
def test_distributed_training(options):
    """A second step raises if the first left a parameter, such as the encoder's, no gradient."""

    class Encoding(Model):
        def forward(self, x, edge_index, edge_attr, batch):
            return self.layer(x, edge_index, self.encoder(edge_attr))

    plain, given = Encoding(Attention("gatv2")), inputs()
    plain.encoder = nn.Linear(3, 3)
    model = copy.deepcopy(randomized(plain))
    model = ox.accelerate(model) if options is None else ox.fully_adjacent(model, **options)
    alone, wrapped = copy.deepcopy(model), nn.parallel.DistributedDataParallel(model)
    for _ in range(2):
        torch.testing.assert_close(results(wrapped, given), results(alone, given))
