"""Code that users add to a stock layer runs as it did, with a fast form or without."""

import copy

import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn
from torch.nn.utils import parametrizations, prune

import oversquash_ext as ox

from customisations import WAYS, mixed, on_gradient, on_input, on_instance, on_output
from pyg_support import FAST, Holder, edge_inputs, in_all_steps, problem, ran_fast, values_of_pairs
from support import complete_edges, randomized

LAYERS = FAST | {
    "ox GCNConv": lambda: ox.nn.GCNConv(5, 6),
    "ox SAGEConv": lambda: ox.nn.SAGEConv(5, 6),
    "ox FiLMConv": lambda: ox.nn.FiLMConv(5, 6, 3),
    "ox GGNNLayer": lambda: ox.nn.GGNNLayer(5, 3),
    "ox RGINLayer": lambda: ox.nn.RGINLayer(5, 6, 3),
    "GATConv residual": lambda: pyg.GATConv(5, 3, 2, residual=True),
    "TransformerConv beta": lambda: pyg.TransformerConv(5, 3, 2, beta=True),
}


def step(module, run, x):
    leaves = [x.detach().requires_grad_(), *module.parameters()]
    out = run(leaves[0])
    return out, torch.autograd.grad(out.sin().sum(), leaves, materialize_grads=True)


@pytest.mark.filterwarnings("ignore:Full backward hook", "ignore:For backward hooks")
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("change", [in_all_steps, ox.accelerate])
def test_code_on_any_inner_module_runs(name, change):
    original, (x, edge_index, batch) = Holder(randomized(LAYERS[name]())), problem([3, 4])
    real, keywords = edge_inputs(original.conv, 20), {}
    theirs = edge_index, real
    if change is in_all_steps:
        pairs = complete_edges(batch).flip(0)
        keywords, theirs = {"batch": batch}, (pairs, values_of_pairs(real, pairs.size(1)))
    paths = [path for path, own in original.conv.named_modules() if type(own) is not nn.ModuleList]
    # Each module gets two of the ways in turn, which over all layers covers each often.
    for place, path in enumerate(paths[1:], len(name)):
        for customise in (WAYS[place % 5], WAYS[(place + 2) % 5]):
            plain, model = copy.deepcopy(original), change(copy.deepcopy(original))
            model(x, edge_index, real, **keywords)  # Its plan is made before the change.
            for own in (plain, model):
                customise(own.conv.get_submodule(path))
            torch.testing.assert_close(
                step(model, lambda x, m=model: m(x, edge_index, real, **keywords), x),
                step(plain, lambda x, m=plain: m(x, *theirs), x),
                msg=lambda text, p=path, c=customise: f"{c.__name__} on {p}: {text}",
            )


@pytest.mark.parametrize("name", ["DenseGCNConv", "DenseSAGEConv", "DenseGATConv"])
@pytest.mark.parametrize("alone", [False, True])
def test_a_hook_within_a_dense_layer_sees_its_padded_layout(name, alone):
    class Dense(Holder):
        def forward(self, x, adj):
            return self.conv(x, adj)

    conv, x, ones = getattr(pyg, name)(5, 6), torch.randn(1, 4, 5), torch.ones(1, 4, 4)
    next(conv.children()).register_forward_hook(lambda _module, _args, out: out.softmax(1))
    expected = conv(x, ones)
    out = ox.nn.FullyAdjacent(conv)(x) if alone else ox.fully_adjacent(Dense(conv))(x, ones.triu())
    torch.testing.assert_close(out, expected)


def replace_message(conv):
    conv.message = lambda x_j: x_j.square()


def replace_propagate(conv):
    propagate = conv.propagate
    conv.propagate = lambda *args, **kwargs: propagate(*args, **kwargs).square()


def hook_message(conv):
    conv.register_message_forward_hook(lambda _layer, _inputs, out: out.square())


def replace_lin(conv):
    conv.lin_l = nn.Sequential(conv.lin_l, nn.BatchNorm1d(6).double())


@pytest.mark.parametrize(
    "customise", [replace_message, replace_propagate, hook_message, replace_lin]
)
@pytest.mark.parametrize("change", [ox.fully_adjacent, ox.accelerate])
def test_a_replaced_step_runs(change, customise):
    plain, (x, edge_index, batch) = Holder(pyg.SAGEConv(5, 6)).double(), problem()
    model, keywords = (
        change(copy.deepcopy(plain)),
        {"batch": batch} if change is ox.fully_adjacent else {},
    )
    model(x, edge_index, **keywords)
    for own in (plain, model):
        customise(own.conv)
    expected = plain(x, complete_edges(batch) if keywords else edge_index)
    torch.testing.assert_close(model(x, edge_index, **keywords), expected)
    assert ran_fast(model) == (customise is replace_lin)


def test_a_step_that_is_replaced_on_the_class_runs(monkeypatch):
    conv, (x, _, batch) = pyg.SAGEConv(5, 6).double(), problem()
    layer = ox.nn.FullyAdjacent(conv)
    layer(x, batch)
    monkeypatch.setattr(pyg.SAGEConv, "message", lambda self, x_j: x_j.square())
    torch.testing.assert_close(layer(x, batch), conv(x, complete_edges(batch)))


def test_a_hook_on_every_module_keeps_the_fast_form_and_sees_each_node():
    conv, (x, _, batch) = pyg.GCNConv(5, 6).double(), problem()
    layer = ox.nn.FullyAdjacent(conv)
    with nn.modules.module.register_module_forward_hook(
        lambda module, _, out: mixed(out) if module is conv.lin else None
    ):
        torch.testing.assert_close(layer(x, batch), conv(x, complete_edges(batch)))
        assert ran_fast(layer)


def drop_first_edge(module):
    module.register_forward_pre_hook(lambda _, args: (args[0], args[1][:, 1:]))


@pytest.mark.parametrize(
    ("customise", "is_fast"),
    [
        (on_output, True),
        (on_input, True),
        (on_gradient, False),
        (on_instance, False),
        (drop_first_edge, False),
    ],
)
def test_one_layer_runs_its_own_hooks(customise, is_fast):
    conv, (x, _, batch) = randomized(pyg.SAGEConv(5, 6)), problem()
    layer, pairs = (
        ox.nn.FullyAdjacent(conv, max_pairs=0 if is_fast else 99),
        complete_edges(batch).flip(0),
    )
    customise(conv)
    torch.testing.assert_close(
        step(conv, lambda x: layer(x, batch), x), step(conv, lambda x: conv(x, pairs), x)
    )
    assert ran_fast(layer) == is_fast


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize(
    "reparametrise",
    [
        lambda module, name: prune.l1_unstructured(module, name, 0.5),
        nn.utils.weight_norm,
        parametrizations.weight_norm,
    ],
)
@pytest.mark.parametrize(
    ("name", "path"),
    [("GatedGraphConv", "weight"), ("GCNConv", "lin.weight"), ("EdgeConv", "nn.0.weight")],
)
def test_pruned_and_normalised_weights_are_never_stale(reparametrise, name, path):
    conv, (x, _, batch) = randomized(FAST[name]()), problem()
    owner, _, weight = path.rpartition(".")
    reparametrise(conv.get_submodule(owner), weight)
    layer = ox.nn.FullyAdjacent(conv)
    for _ in range(2):
        randomized(conv)  # as an optimiser would
        torch.testing.assert_close(
            step(conv, lambda x: layer(x, batch), x),
            step(conv, lambda x: conv(x, complete_edges(batch)), x),
        )
    assert ran_fast(layer) or (reparametrise, owner) == (parametrizations.weight_norm, "")
