"""What only the attention layers have, against PyG's layers of the same names."""

import copy

import pytest
import torch
import torch_geometric.nn as pyg
from torch.nn.utils import prune

import oversquash_ext as ox
from oversquash_ext._layers import gat

from pyg_support import problem
from support import (
    assert_same_training_step,
    complete_edges,
    random_edges,
    randomized,
    shuffled_batch,
)

NAMES = ["GATConv", "GATv2Conv", "TransformerConv"]


def twins(name, device, in_channels=5, **options):
    theirs = randomized(getattr(pyg, name)(in_channels, 4, heads=2, **options)).to(device)
    ours = getattr(ox.nn, name)(in_channels, 4, heads=2, **options).double().to(device)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def features(count, device, width=5):
    return torch.randn(count, width, dtype=torch.float64, device=device)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("TransformerConv", {}),
        *(
            (name, options)
            for name in NAMES[:2]
            for options in (
                {},
                {"add_self_loops": False},
                {"fill_value": "max"},
                {"fill_value": 0.5},
                {"fill_value": torch.tensor([1.0, -2, 3])},
            )
        ),
    ],
    ids=str,
)
def test_edge_features_and_their_gradient(device, name, options):
    ours, theirs = twins(name, device, edge_dim=3, **options)
    edge_index = torch.cat([random_edges(9, 9, 30), torch.tensor([[1, 1], [1, 1]])], 1).to(device)
    x, attr = features(11, device), features(32, device, 3)
    assert_same_training_step(
        ours,
        theirs,
        lambda attr: ours(x, edge_index, attr),
        lambda attr: theirs(x, edge_index, attr),
        attr,
    )


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("size", [(7, 4), (4, 7)])
def test_unequal_sources_and_targets(device, name, size):
    ours, theirs = twins(name, device, (5, 3))
    edge_index, target = random_edges(*size, 25).to(device), features(size[1], device, 3)
    assert_same_training_step(
        ours,
        theirs,
        lambda x: ours((x, target), edge_index),
        lambda x: theirs((x, target), edge_index),
        features(size[0], device),
    )


@pytest.mark.parametrize("name", NAMES)
def test_a_gradient_penalty_and_a_repeated_backward(device, name):
    x, edge_index = features(9, device).requires_grad_(), random_edges(9, 9, 30).to(device)

    def results(layer):
        loss = layer(x, edge_index).sin().sum()
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        total = loss + slope.square().sum()
        names, wanted = zip(("x", x), *layer.named_parameters(), strict=True)
        return [
            dict(zip(names, torch.autograd.grad(total, wanted, retain_graph=True), strict=True))
            for _ in range(2)
        ]

    torch.testing.assert_close(*map(results, twins(name, device)))


@pytest.mark.parametrize("learned", ["lin.weight", "att_src", "att_dst", "bias"])
def test_gat_with_all_but_one_parameter_frozen(device, learned):
    x, edge_index = features(9, device), random_edges(9, 9, 30).to(device)

    def gradient(layer):
        parameter = layer.requires_grad_(False).get_parameter(learned).requires_grad_()
        return torch.autograd.grad(layer(x, edge_index).sin().sum(), parameter)

    torch.testing.assert_close(*map(gradient, twins("GATConv", device)))


def test_a_transformer_sees_the_weights_that_a_hook_computes(device):
    x, edge_index = features(9, device), random_edges(9, 9, 30).to(device)

    def result(layer):
        prune.l1_unstructured(layer.lin_value, "bias", 0.5)
        torch.nn.init.ones_(layer.lin_value.bias_orig)
        return layer(x, edge_index)

    torch.testing.assert_close(*map(result, twins("TransformerConv", device)))


def test_gat_without_target_features(device):
    ours, theirs = twins("GATConv", device)
    arguments = (features(7, device), None), random_edges(7, 4, 25).to(device), None, (7, 4)
    torch.testing.assert_close(ours(*arguments), theirs(*arguments))


@pytest.mark.parametrize("name", NAMES)
def test_new_pairs_have_edge_features_of_zero(device, name):
    _, plain = twins(name, device, edge_dim=3)
    batch = shuffled_batch([600, 2]).to(device)
    x, edges = features(602, device), complete_edges(batch)
    expected = plain(x, edges, x.new_zeros(edges.size(1), 3))
    torch.testing.assert_close(ox.nn.FullyAdjacent(plain)(x, batch), expected)


@pytest.mark.filterwarnings("ignore:A fully-adjacent GATConv")
@pytest.mark.parametrize("name", NAMES)
def test_dropout_acts_in_training_alone(device, name):
    ours, theirs = twins(name, device, dropout=0.5)
    batch, x = shuffled_batch([9, 2]).to(device), features(11, device)
    edges = complete_edges(batch)
    expected = theirs.eval()(x, edges)
    for layer, graph in ((ours, edges), (ox.nn.FullyAdjacent(theirs), batch)):
        torch.testing.assert_close(layer.eval()(x, graph), expected)
        assert not torch.allclose(layer.train()(x, graph), expected)


def test_a_stock_gat_with_dropout_warns_once_of_quadratic_training():
    gat._warn_of_quadratic_training.cache_clear()
    model = ox.fully_adjacent(pyg.GAT(5, 8, num_layers=2, dropout=0.5), single_graph=True)
    with pytest.warns(UserWarning, match="quadratic") as caught:
        [model(torch.randn(6, 5), random_edges(6, 6, 9)) for _ in range(2)]
    assert len(caught) == 1


@pytest.mark.parametrize("v2", [False, True])
def test_a_stock_gat_in_one_line(device, v2):
    plain = randomized(pyg.GAT(5, 8, num_layers=2, out_channels=3, heads=2, v2=v2)).to(device)
    ours = ox.fully_adjacent(copy.deepcopy(plain))
    _, edges, batch = problem([9, 2], device)
    plain.convs[-1].register_forward_pre_hook(lambda _, args: (args[0], complete_edges(batch)))
    assert_same_training_step(
        ours,
        plain,
        lambda x: ours(x, edges, batch=batch),
        lambda x: plain(x, edges),
        features(11, device),
    )


class Inspecting(torch.nn.Module):
    def __init__(self, conv):
        super().__init__()
        self.conv = conv

    def forward(self, x, edge_index, wanted):
        return self.conv(x, edge_index, return_attention_weights=wanted)


@pytest.mark.parametrize(
    ("name", "wanted"), [*((name, True) for name in NAMES), ("TransformerConv", False)]
)
def test_returning_attention_weights_is_refused(name, wanted):
    """PyG's TransformerConv returns them for False too."""
    model = ox.fully_adjacent(Inspecting(getattr(pyg, name)(5, 4)), single_graph=True)
    assert model(torch.ones(3, 5), None, None).shape == (3, 4)
    with pytest.raises(ValueError, match="cannot return_attention_weights"):
        model(torch.ones(3, 5), None, wanted)


X, EDGES, FULL = torch.ones(3, 2), torch.tensor([[0], [1]]), ox.Complete.from_sizes([3])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ox.nn.GATConv(2, 2, heads=0), "must be positive"),
        (lambda: ox.nn.GATv2Conv(2, 2, dropout=2), "between 0 and 1"),
        (lambda: ox.nn.GATConv(2, 2, edge_dim=2)(X, FULL, X), "lists no edges"),
        (lambda: ox.nn.GATConv(2, 2, edge_dim=2)(X, EDGES, X), r"shape \[1, edge_dim\]"),
        (lambda: ox.nn.GATv2Conv(2, 2)(X, EDGES, X[:1]), "built with edge_dim"),
        (lambda: ox.nn.GATv2Conv(2, 2)((X, None), EDGES), "targets' features"),
        (lambda: ox.nn.TransformerConv(2, 2, edge_dim=2)(X, EDGES), "needs edge_attr"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
