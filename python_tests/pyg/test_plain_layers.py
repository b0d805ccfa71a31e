"""Which of a user's modules count as graph layers, and the ways in which they take their edges."""

import copy

import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn
from torch_geometric.data import Batch, Data
from torch_geometric.utils import scatter, softmax

import oversquash_ext as ox

from lazy_support import (
    WIDTH,
    Layer,
    Model,
    assert_exact,
    each_change,
    inputs,
    listed,
    network,
    results,
    twins,
)
from pyg_support import FAST
from support import randomized

pytestmark = pytest.mark.usefixtures("always_lazy")


class Plain(nn.Module):
    def __init__(self, reduce="sum"):
        super().__init__()
        self.lin, self.reduce = nn.Linear(WIDTH, WIDTH), reduce

    def forward(self, x, edge_index, edge_attr=None):
        row, col = edge_index
        return scatter((self.lin(x[row]) + x[col]).tanh(), col, 0, len(x), self.reduce)


class Decoder(nn.Module):
    def forward(self, x, edge_index):
        return (x[edge_index[0]] * x[edge_index[1]]).sum(1)


class Stack(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x, edge_index):
        for layer in self.layers:
            x = layer(x, edge_index)
        return x


class Network(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.encoder, self.decoder = Stack(*layers), Decoder()

    def forward(self, x, edge_index):
        return self.decoder(self.encoder(x, edge_index), edge_index)


def changed(model):
    return [line.split()[0] for line in ox.explain(model).splitlines() if line[0] != " "]


@pytest.mark.parametrize("first", [Plain, lambda: pyg.GCNConv(WIDTH, WIDTH)])
def test_the_last_layer_is_found_in_a_stack_and_is_no_decoder(first):
    model = Network(first(), Plain())
    assert changed(ox.fully_adjacent(copy.deepcopy(model))) == ["encoder.layers.1"]
    both = ["encoder.layers.0", "encoder.layers.1"]
    assert changed(ox.fully_adjacent(copy.deepcopy(model), "encoder")) == both
    assert changed(ox.accelerate(model)) == both
    assert changed(ox.restore(model)) == ["No"]


def test_two_layers_of_different_classes_are_a_stack():
    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = Layer(network), Plain()

        def forward(self, x, edge_index, edge_attr):
            return self.last(self.first(x, edge_index, edge_attr), edge_index)

    assert changed(ox.fully_adjacent(Model(Two()))) == ["layer.last"]


def test_a_cache_that_goes_by_the_identity_of_the_edges_stays_right():
    class Caching(nn.Module):
        def __init__(self):
            super().__init__()
            self.degrees = {}

        def forward(self, x, edge_index):
            if id(edge_index) not in self.degrees:
                self.degrees[id(edge_index)] = edge_index[1].bincount(minlength=len(x)) + 1
            sums = x.index_add(0, edge_index[1], x[edge_index[0]])
            return sums / self.degrees[id(edge_index)].unsqueeze(1)

    layer, graphs = ox.accelerate(Caching()), [inputs()[:2] for _ in range(5)]
    torch.testing.assert_close([layer(*own) for own in graphs], [Caching()(*own) for own in graphs])
    assert set(layer.degrees) == {id(edge_index) for _, edge_index in graphs}


def test_any_module_that_is_handed_edges_can_be_named():
    model, (x, edge_index, _, batch) = randomized(Network(Plain())), inputs()
    expected = model.decoder(
        model.encoder(x, edge_index), listed(inputs_with(x, edge_index, batch), {})[1]
    )
    out = ox.fully_adjacent(model, "decoder")(x, edge_index, batch=batch)
    torch.testing.assert_close(out.clone(), expected)


def inputs_with(x, edge_index, batch):
    return x, edge_index, x.new_zeros(edge_index.size(1), 1), batch


def test_a_layer_alone_is_accelerated_or_wrapped(monkeypatch):
    plain, (x, edge_index, _, batch) = randomized(Plain()), inputs()
    layer = ox.accelerate(copy.deepcopy(plain))
    torch.testing.assert_close(layer(x, edge_index), plain(x, edge_index))
    graph = ox.Adjacency(edge_index, len(x))
    with monkeypatch.context() as patch:
        patch.setattr(ox.Adjacency, "_build", None)  # It must not sort the edges again.
        for out in (layer(x, graph), layer.forward(x, graph)):
            torch.testing.assert_close(out, plain(x, edge_index))
    assert "fused messages" in ox.explain(layer)
    pairs = listed(inputs_with(x, edge_index, batch), {})[1]
    torch.testing.assert_close(ox.nn.FullyAdjacent(plain, max_pairs=0)(x, batch), plain(x, pairs))


class OnData(nn.Module):
    def __init__(self, copies):
        super().__init__()
        self.inner, self.copies = Layer(None), copies

    def forward(self, data):
        data = copy.copy(data) if self.copies else data
        row, col = data.edge_index
        gate = self.inner.edge(data.edge_attr).sigmoid()
        data.x = scatter(gate * self.inner.both(data.x, row, col), col, 0, data.num_nodes)
        return data


class DataModel(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, data):
        return self.layer(data)


def as_batch(x, edge_index, edge_attr, batch):
    return Batch(x=x, edge_index=edge_index, edge_attr=edge_attr, batch=batch)


@each_change
@pytest.mark.parametrize("copies", [False, True])
def test_a_data_keeps_what_the_layer_wrote_and_gets_its_edges_back(copies, options):
    plain, given = randomized(DataModel(OnData(copies))), inputs()
    model, data = copy.deepcopy(plain), as_batch(*given)
    model = (
        ox.accelerate(model)
        if options is None
        else ox.fully_adjacent(model, max_pairs=0, **options)
    )
    out = model(data)
    torch.testing.assert_close(out.x, plain(as_batch(*listed(given, options))).x)
    assert (out is data, data.x is given[0]) == (not copies, copies)
    for holder in (data, out):
        assert (holder.edge_index is given[1], holder.edge_attr is given[2]) == (True, True)


def test_a_data_gets_its_edges_back_after_an_error():
    model, given = ox.fully_adjacent(DataModel(OnData(False))), inputs()  # Its weights are float32.
    data = as_batch(*given)
    with pytest.raises(RuntimeError, match="dtype"):
        model(data)
    assert (data.edge_index is given[1], data.edge_attr is given[2]) == (True, True)


def test_another_field_of_the_edges_is_refused():
    class WithLengths(nn.Module):
        def forward(self, data):
            row, col = data.edge_index
            return scatter(data.x[row] * data.length, col, 0, data.num_nodes)

    data = as_batch(*inputs())
    data.length = torch.rand(20, 1)
    with pytest.raises(ValueError, match="'length' with a row for each edge"):
        ox.fully_adjacent(DataModel(WithLengths()))(data)


def test_a_field_that_the_layer_writes_anew_is_not_refused():
    class Scratching(OnData):
        calls = 0

        def forward(self, data):
            row, col = data.edge_index
            self.calls += 1  # So its state is tried on copies of the Data.
            data.gate = self.inner.edge(data.edge_attr).sigmoid()
            return scatter(data.gate * data.x[row], col, 0, data.num_nodes)

    plain, given = randomized(DataModel(Scratching(False))), inputs()
    data = as_batch(*given)
    plain(data)
    out = ox.fully_adjacent(copy.deepcopy(plain), max_pairs=0)(data)
    torch.testing.assert_close(out, plain(as_batch(*listed(given, {}))))


class OtherNames(Layer):
    def forward(self, nodes, receivers, senders, *, edge_features):
        return nodes.index_add(
            0, receivers, network(self, nodes, senders, receivers, edge_features)
        )


@each_change
def test_two_rows_and_features_under_other_names(options):
    class Calling(Model):
        def forward(self, x, edge_index, edge_attr, batch):
            return self.layer(x, edge_index[1], senders=edge_index[0], edge_features=edge_attr)

    plain, given = randomized(Calling(OtherNames(None))), inputs()
    model = copy.deepcopy(plain)
    model = (
        ox.accelerate(model)
        if options is None
        else ox.fully_adjacent(model, max_pairs=0, **options)
    )
    torch.testing.assert_close(results(model, given), results(plain, given, options))
    assert "lowered" in ox.explain(model)


@pytest.mark.parametrize("hooked", [False, True])
def test_the_wrapper_knows_other_names_too(hooked):
    class Short(Layer):
        def forward(self, x, edge_index, e):
            return super().forward(x, edge_index, e)

    plain, given = randomized(Short(network)), inputs()
    if hooked:
        plain.register_forward_hook(lambda _, args, out: out * len(args))
    out = ox.nn.FullyAdjacent(plain, edge_attr=[0, 0, 0], max_pairs=0)(given[0], given[3])
    torch.testing.assert_close(out, plain(*listed(given, {})[:3]))


def test_pairs_that_meet_the_real_edges_later_are_explained():
    class Returning(Layer):
        def forward(self, x, edge_index, edge_attr):
            return super().forward(x, edge_index, edge_attr), x[edge_index[0]]

    x, edge_index, *others = inputs()
    _, of_pairs = twins(Returning(network), {})[0](x, edge_index, *others)
    with pytest.raises(
        RuntimeError, match="Returning 'layer' gave a tensor with a row for each pair"
    ):
        of_pairs + x[edge_index[0]]


def test_the_wrapper_refuses_a_layer_that_takes_a_data():
    with pytest.raises(TypeError, match=r"also needs data.*fully_adjacent\(model\)"):
        ox.nn.FullyAdjacent(OnData(False))


def test_a_layer_that_reads_a_data_compiles_whole(compile_whole):
    class Reading(Plain):
        def forward(self, data):
            return super().forward(data.x, data.edge_index)

    plain, given = randomized(DataModel(Reading())), inputs()
    model = compile_whole(ox.fully_adjacent(copy.deepcopy(plain)))
    data = Data(x=given[0], edge_index=given[1], edge_attr=given[2], batch=given[3])
    torch.testing.assert_close(model(data), plain(as_batch(*listed(given, {}))))
    assert data.edge_index is given[1]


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
    dense = ox.nn.FullyAdjacent(pyg.DenseGATConv(WIDTH, 2), edge_weight="mean")
    with pytest.raises(ValueError, match="cannot weigh its pairs"):
        dense(x.float(), batch)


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
