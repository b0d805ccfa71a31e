"""Which of a user's modules count as graph layers, and the ways in which they take their edges."""

import copy

import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn
from torch_geometric.data import Batch, Data
from torch_geometric.utils import scatter

import oversquash_ext as ox

from lazy_support import (
    WIDTH,
    Layer,
    Model,
    Plain,
    Stack,
    each_change,
    inputs,
    inputs_with,
    listed,
    network,
    results,
    twins,
)
from support import randomized

pytestmark = pytest.mark.usefixtures("always_lazy")


class Decoder(nn.Module):
    def forward(self, x, edge_index):
        return (x[edge_index[0]] * x[edge_index[1]]).sum(1)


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
