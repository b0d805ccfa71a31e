"""`fully_adjacent` on models as people write them, and what may go wrong around it."""

import copy
import pickle
import sys
import warnings

import pytest
import torch
import torch.distributed as dist
import torch_geometric.nn as pyg
from torch import nn
from torch_geometric.data import Data, HeteroData
from torch_geometric.utils import degree, to_torch_csr_tensor

import oversquash_ext as ox
from oversquash_ext.nn import _gat

from pyg_support import (
    STOCK,
    Chain,
    Holder,
    edge_inputs,
    make_default,
    problem,
    with_explicit_edges,
)
from support import assert_same_training_step, complete_edges, randomized


def assert_last_layer_is_fully_adjacent(original, device, call=lambda model: model):
    original = randomized(original).to(device)
    model = ox.fully_adjacent(copy.deepcopy(original))
    run = call(model)
    for sizes in ([3, 4], [5, 1, 6]):
        x, edge_index, batch = problem(sizes, device)
        explicit = with_explicit_edges(original, batch)
        explicit.load_state_dict(model.state_dict())
        assert_same_training_step(
            model,
            explicit,
            lambda x, e=edge_index, b=batch: run(x, e, batch=b),
            lambda x, e=edge_index, m=explicit: m(x, e),
            x,
        )


@pytest.mark.parametrize("name", STOCK)
@pytest.mark.parametrize("jk", [None, "last", "cat", "max", "lstm"])
def test_stock_models(device, name, jk):
    assert_last_layer_is_fully_adjacent(STOCK[name](jk=jk, norm=jk and "batch_norm"), device)


@pytest.mark.parametrize("name", ["GAT", "PNA", "EdgeCNN"])
def test_stock_models_compile_whole(device, compile_whole, name):
    assert_last_layer_is_fully_adjacent(STOCK[name](layers=2, jk="cat"), device, compile_whole)


@pytest.mark.parametrize("name", STOCK)
def test_stock_models_train_under_autocast_with_an_earlier_optimiser(device, name):
    model, (x, edge_index, batch) = STOCK[name]().to(device), problem(device=device)
    optimiser, losses = torch.optim.Adam(model.parameters(), 0.01), []
    with torch.autocast(device.type, torch.bfloat16):
        dtype = model(x.float(), edge_index).dtype
    ox.fully_adjacent(model)
    for _ in range(15):
        with torch.autocast(device.type, torch.bfloat16):
            out = model(x.float(), edge_index, batch=batch)
        losses.append((out - batch[:, None]).square().mean())
        optimiser.zero_grad()
        losses[-1].backward()
        optimiser.step()
    assert out.dtype == dtype
    assert losses[-1] < losses[0] * 0.7


class GPS(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(pyg.GPSConv(5, pyg.GINEConv(nn.Linear(5, 5))) for _ in "ab")
        self.encoders = nn.ModuleList(nn.Linear(2, 5) for _ in "ab")

    def forward(self, x, edge_index, batch, edge_attr):
        for block, encoder in zip(self.blocks, self.encoders, strict=True):
            x = block(x, edge_index, batch, edge_attr=encoder(edge_attr))
        return x


def gps_inputs():
    x, edge_index, batch = problem()
    return x, edge_index, batch.sort().values, torch.randn(20, 2).double()


@pytest.mark.parametrize("layer", [None, "blocks.1", "blocks.1.conv"])
def test_a_gps_stack(layer):
    model, inputs = GPS().double(), gps_inputs()
    x, edge_index, batch, edge_attr = inputs
    edges = complete_edges(batch)
    hidden = model.blocks[0](x, edge_index, batch, edge_attr=model.encoders[0](edge_attr))
    expected = model.blocks[1](hidden, edges, batch, edge_attr=x.new_zeros(edges.size(1), 5))
    torch.testing.assert_close(ox.fully_adjacent(model, layer)(*inputs), expected)


@pytest.fixture
def process_group(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("process_group")
@pytest.mark.parametrize("name", ["other relations", "edge encoder", "accelerated"])
def test_distributed_training_with_unused_parameters(name):
    """A second step raises if the first left any parameter without a gradient."""
    x, edge_index, batch = problem()
    keywords = {"batch": batch}
    if name == "edge encoder":
        model, inputs, keywords = GPS(), gps_inputs(), {}
    elif name == "accelerated":
        model, inputs = ox.accelerate(STOCK["GAT"]()), (x, edge_index)
    else:
        model = Holder(pyg.FiLMConv(5, 6, 3))
        inputs = x, edge_index, edge_inputs(model.conv, 20)
    alone = copy.deepcopy(ox.fully_adjacent(model.double()))
    wrapped = nn.parallel.DistributedDataParallel(model)
    for _ in range(2):
        wrapped(*inputs, **keywords).square().sum().backward()
        alone(*inputs, **keywords).square().sum().backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, alone)))


@pytest.mark.parametrize("name", ["GCNConv", "FiLMConv", "ARMAConv", "EdgeConv", "GENConv"])
@pytest.mark.parametrize("alone", [False, True])
def test_lazy_sizes_and_reset_parameters(name, alone):
    arguments = {"EdgeConv": [nn.Sequential(pyg.Linear(-1, 6), nn.ReLU())], "FiLMConv": [-1, 6, 2]}
    conv = getattr(pyg, name)(*arguments.get(name, [-1, 6]))
    x, edge_index, batch = problem()
    x, edges = x.float(), complete_edges(batch)
    if alone:
        layer = ox.nn.FullyAdjacent(conv)
        before = layer(x, batch)
    else:
        before = ox.fully_adjacent(model := Holder(conv))(x, edge_index, batch=batch)
    conv.reset_parameters()
    out = layer(x, batch) if alone else model(x, edge_index, batch=batch)
    assert not torch.equal(out, before)
    conv = conv if alone else ox.restore(model).conv
    types = [torch.zeros(edges.size(1)).long()] if name == "FiLMConv" else []
    torch.testing.assert_close(out, conv(x, edges, *types))


class Remembering(pyg.MessagePassing):
    """A user's layer that keeps the degrees of the first graph that it sees."""

    def __init__(self):
        super().__init__("add")
        self.lin, self.scale, self.gain = nn.Linear(5, 6), None, torch.tensor(3.0)

    def forward(self, h, links):
        if self.scale is None:
            self.scale = degree(links[1], len(h), h.dtype).clamp(min=1)[:, None]
        return self.gain * self.propagate(links, h=self.lin(h)) / self.scale

    def message(self, h_i, h_j):
        return (h_j - h_i).sin()


class OwnMessage(pyg.GCNConv):
    def forward(self, *args, **kwargs):
        return super().forward(*args, **kwargs)

    def message(self, x_j, edge_weight):
        return x_j.square() * edge_weight[:, None]


CACHING = {
    "GCNConv": lambda: pyg.GCNConv(5, 6, cached=True),
    "SGConv": lambda: pyg.SGConv(5, 6, cached=True),
    "APPNP": lambda: pyg.APPNP(2, 0.1, cached=True),
    "SSGConv": lambda: pyg.SSGConv(5, 6, 0.1, cached=True),
    "EGConv": lambda: pyg.EGConv(5, 8, cached=True),
    "subclass": lambda: OwnMessage(5, 6, cached=True),
    "user's": Remembering,
}


@pytest.mark.parametrize("name", CACHING)
@pytest.mark.parametrize("has_run", [False, True])
def test_no_state_leaks_in_or_out(name, has_run):
    fresh = randomized(Chain(CACHING[name]()))
    model, (x, edge_index, _) = copy.deepcopy(fresh), problem()
    sparse = copy.deepcopy(fresh)(x, edge_index)
    if has_run:
        model(x, edge_index)
    ox.fully_adjacent(model)
    for sizes in ([4, 7], [9, 2]):
        other, _, batch = problem(sizes)
        expected = with_explicit_edges(fresh, batch)(other, edge_index)
        torch.testing.assert_close(model(other, edge_index, batch=batch), expected)
    torch.testing.assert_close(ox.restore(model)(x, edge_index), sparse)


@pytest.mark.parametrize("name", ["subclass", "user's"])
def test_a_users_layer_pickles_and_compiles(compile_whole, name):
    fresh, (x, edge_index, batch) = randomized(Chain(CACHING[name]())), problem()
    model = ox.fully_adjacent(copy.deepcopy(fresh))
    clone = copy.deepcopy(model) if name == "subclass" else pickle.loads(pickle.dumps(model))
    expected = with_explicit_edges(fresh, batch)(x, edge_index)
    torch.testing.assert_close(compile_whole(clone)(x, edge_index, batch=batch), expected)


def test_what_is_not_about_a_graph_stays_with_the_layer():
    class Growing(pyg.MessagePassing):
        def __init__(self):
            super().__init__()
            self.lin, self.prior, self.calls = None, None, 0

        def set_prior(self, prior):
            self.prior = prior

        def forward(self, x, edge_index):
            self.calls += 1
            if self.lin is None:
                self.lin = nn.Linear(5, 5).double()
            return self.lin(self.propagate(edge_index, x=x)) + self.prior

    x, edge_index, batch = problem()
    model = Holder(Growing())
    model.conv.set_prior(torch.ones(5))
    first = ox.fully_adjacent(model)(x, edge_index, batch=batch)
    torch.testing.assert_close(ox.restore(model)(x, complete_edges(batch)), first)
    assert model.conv.calls == 2


@pytest.mark.parametrize(
    ("conv", "value", "real", "message"),
    [
        (pyg.GATConv(5, 5, edge_dim=3), [1, 2], torch.ones(20, 3), r"2 entries.*\[3\]"),
        (pyg.GINEConv(nn.Identity()), 0.5, torch.ones(20, 5).long(), "integer features"),
        (pyg.NNConv(5, 5, nn.Linear(3, 25)), None, None, "does not state the width"),
    ],
)
def test_pair_features_that_do_not_fit_are_named(conv, value, real, message):
    x, edge_index, batch = problem()
    model = ox.fully_adjacent(Holder(conv), edge_attr=value)
    with pytest.raises(ValueError, match=message):
        model(x.float(), edge_index, {"edge_attr": real}, batch=batch)


def test_a_per_edge_argument_of_unknown_meaning_is_refused():
    class Gated(pyg.MessagePassing):
        def forward(self, x, edge_index, gates):
            return self.propagate(edge_index, x=x, gates=gates)

        def message(self, x_j, gates):
            return x_j * gates

    x, edge_index, batch = problem()
    with pytest.raises(ValueError, match=r"'gates' with a row for each edge.*edge_attr"):
        ox.fully_adjacent(Holder(Gated()))(x, edge_index, {"gates": torch.ones(20, 1)}, batch=batch)


@pytest.mark.parametrize("change", [ox.fully_adjacent, ox.accelerate])
def test_a_hook_on_the_message_still_runs(change):
    x, edge_index, batch = problem()
    model = Chain(pyg.SAGEConv(5, 6)).double()
    model.convs[0].register_message_forward_hook(lambda _layer, _inputs, out: out.square())
    if change is ox.accelerate:
        expected, keywords = model(x, edge_index), {}
    else:
        expected, keywords = model(x, complete_edges(batch)), {"batch": batch}
    torch.testing.assert_close(change(model)(x, edge_index, **keywords), expected)


def test_a_linear_map_that_was_replaced_is_not_moved_behind_the_pooling():
    x, edge_index, batch = problem()
    model = Holder(pyg.GCNConv(5, 6))
    model.conv.lin = nn.Sequential(nn.Linear(5, 6), nn.Tanh())
    expected = model.double()(x, complete_edges(batch))
    torch.testing.assert_close(ox.fully_adjacent(model)(x, edge_index, batch=batch), expected)


@pytest.mark.parametrize("name", ["GENConv", "PNAConv", "EdgeConv", "ChebConv", "RGCNConv"])
def test_a_large_graph_beside_small_ones_takes_linear_memory(name):
    """Its pairs would take 80 GB as an edge_index."""
    batch = torch.cat([torch.zeros(70_000).long(), torch.arange(1, 64)])
    conv, x = make_default(name).eval(), torch.randn(len(batch), 5, requires_grad=True)
    layer = ox.nn.FullyAdjacent(conv, self_pairs=False)
    out = layer(x, batch)
    assert torch.autograd.grad(out.sum(), x)[0].isfinite().all()
    torch.testing.assert_close(out[-63:], layer(x[-63:], batch[-63:]))


def test_both_halves_of_a_directed_layer_are_changed():
    x, edge_index, batch = problem()
    model = Holder(make_default("DirGNNConv")).double()
    expected = model(x, complete_edges(batch))
    torch.testing.assert_close(ox.fully_adjacent(model)(x, edge_index, batch=batch), expected)


def test_static_graphs_and_missing_features_run_on_explicit_edges():
    _, edge_index, batch = problem()
    edges, x = complete_edges(batch), torch.randn(3, 11, 5)
    model = Holder(pyg.GCNConv(5, 6))
    expected = model(x, edges)
    torch.testing.assert_close(ox.fully_adjacent(model)(x, edge_index, batch=batch), expected)
    model = Holder(pyg.RGCNConv(11, 6, 3))
    expected = model(None, edges, {"edge_type": 0 * edges[0]})
    out = ox.fully_adjacent(model)(None, edge_index, edge_inputs(model.conv, 20), batch=batch)
    torch.testing.assert_close(out, expected)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_matrix_input_is_right_or_refused():
    x, edge_index, batch = problem()
    x, matrix = x.float(), to_torch_csr_tensor(edge_index.flip(0), size=11)
    model = STOCK["GraphSAGE"]()
    expected = with_explicit_edges(model, batch)(x, matrix)
    torch.testing.assert_close(ox.fully_adjacent(model)(x, matrix, batch=batch), expected)
    for conv, keep_edges in ((pyg.LEConv(5, 6), False), (pyg.SAGEConv(5, 6), True)):
        with pytest.raises(TypeError, match="no sparse matrix"):
            ox.fully_adjacent(Holder(conv), keep_edges=keep_edges)(x, matrix, batch=batch)


def test_bipartite_input_is_refused():
    x, edge_index, batch = problem()
    model = ox.fully_adjacent(Holder(pyg.SAGEConv(5, 6)).double())
    for features, others in (((x, x[:4]), {}), (x, {"size": (11, 4)})):
        with pytest.raises(TypeError, match=r"'conv'.*bipartite"):
            model(features, edge_index, others, batch=batch)


def test_an_explicit_layer_returns_its_attention_weights():
    x, edge_index, batch = problem()
    others = {"x_0": x, "return_attention_weights": True}
    model = Holder(pyg.FAConv(5)).double()
    expected = model(x, complete_edges(batch).flip(0), others)
    out = ox.fully_adjacent(model)(x, edge_index, others, batch=batch)
    torch.testing.assert_close(out, expected)


class TwoLayers(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = pyg.SAGEConv(5, 5), pyg.SAGEConv(5, 5)

    def forward(self, x, edge_index):
        return self.last(self.first(x, edge_index), edge_index)


def test_a_heterogeneous_model_needs_a_named_layer_and_can_be_accelerated():
    x, edge_index, batch = problem()
    data = HeteroData({"a": {"x": x}, "b": {"x": x.cos()}})
    for relation in (("a", "to", "a"), ("a", "to", "b")):
        data[relation].edge_index = edge_index
    inputs = data.x_dict, data.edge_index_dict
    model = pyg.to_hetero(TwoLayers(), data.metadata()).double()
    with pytest.raises(ValueError, match=r"heterogeneous.*layer="):
        ox.fully_adjacent(model)
    expected = model(*inputs)
    torch.testing.assert_close(ox.accelerate(model)(*inputs), expected)
    hidden = model.first["a__to__a"](x, edge_index)
    expected["a"] = model.last["a__to__a"](hidden, complete_edges(batch))
    torch.testing.assert_close(
        ox.fully_adjacent(model, "last.a__to__a")(*inputs, batch=batch), expected
    )


def test_neighbour_samples_are_refused():
    class TakesData(Chain):
        def forward(self, data):
            return super().forward(data.x, data.edge_index)

    x, edge_index, _ = problem()
    model = ox.fully_adjacent(STOCK["GraphSAGE"](layers=2).double(), single_graph=True)
    with pytest.raises(ValueError, match="neighbour sample"):
        model(x, edge_index, num_sampled_nodes_per_hop=[2, 4, 5], num_sampled_edges_per_hop=[8, 12])
    sample = Data(x, edge_index, n_id=torch.arange(11), input_id=torch.arange(2), batch_size=2)
    with pytest.raises(ValueError, match="neighbour sample"):
        ox.fully_adjacent(TakesData().double(), single_graph=True)(sample)


def test_pooling_midway_names_the_layer_and_the_way_out():
    class Pooling(Chain):
        def __init__(self):
            super().__init__()
            self.pool = pyg.TopKPooling(5)

        def forward(self, x, edge_index, batch):
            x, edge_index, *_ = self.pool(self.convs[0](x, edge_index), edge_index, batch=batch)
            return self.convs[1](x, edge_index)

    x, edge_index, batch = problem()
    with pytest.raises(ValueError, match=r"'convs.1' got 6 nodes.*FullyAdjacent"):
        ox.fully_adjacent(Pooling().double())(x, edge_index, batch.sort().values)


def test_stock_gat_with_dropout_warns_once_and_explains_both_costs():
    _gat._warn_of_quadratic_training.cache_clear()
    original, (x, edge_index, batch) = STOCK["GAT"](dropout=0.5).double(), problem()
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        model = ox.fully_adjacent(copy.deepcopy(original))
        for _ in range(2):
            model(x, edge_index, batch=batch)
    assert ["quadratic" in str(warning.message) for warning in said] == [True]
    _, training, evaluation = ox.explain(model).splitlines()
    assert ("in training" in training, "n² d time" in training) == (True, True)
    assert ("in evaluation" in evaluation, "n log n" in evaluation) == (True, True)
    expected = with_explicit_edges(original.eval(), batch)(x, edge_index)
    torch.testing.assert_close(model.eval()(x, edge_index, batch=batch), expected)
