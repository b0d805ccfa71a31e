"""`fully_adjacent` on models as people write them, and what may go wrong around it."""

import copy
import warnings

import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn

import oversquash_ext as ox
from oversquash_ext._layers import gat

from pyg_support import (
    STOCK,
    Holder,
    edge_inputs,
    edges_within,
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
    x, _, batch = problem()
    batch = batch.sort().values
    return x, edges_within(batch), batch, torch.randn(20, 2).double()


@pytest.mark.parametrize("layer", [None, "blocks.1", "blocks.1.conv"])
def test_a_gps_stack(layer):
    model, inputs = GPS().double(), gps_inputs()
    x, edge_index, batch, edge_attr = inputs
    edges = complete_edges(batch)
    hidden = model.blocks[0](x, edge_index, batch, edge_attr=model.encoders[0](edge_attr))
    expected = model.blocks[1](hidden, edges, batch, edge_attr=x.new_zeros(edges.size(1), 5))
    torch.testing.assert_close(ox.fully_adjacent(model, layer)(*inputs), expected)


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


def test_stock_gat_with_dropout_warns_once_and_explains_both_costs():
    gat._warn_of_quadratic_training.cache_clear()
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
