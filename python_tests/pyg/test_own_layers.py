"""The arguments of layers that users write, under `fully_adjacent`."""

import copy

import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn

import oversquash_ext as ox

from pyg_support import (
    Chain,
    Holder,
    Mean,
    problem,
    with_explicit_edges,
)
from support import complete_edges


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


class Timed(Mean):
    def forward(self, t, h, links):
        return self.propagate(links, x=h) + t.sum()


class EdgesFirst(Mean):
    def forward(self, edge_index, h):
        return self.propagate(edge_index, x=h)


class Reshaping(Mean):
    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x.flatten(1))


class Calling(Holder):
    def forward(self, *arguments):
        return self.conv(*arguments)


X, PATH = torch.tensor([[1.0], [2], [3], [10]]), torch.tensor([[0, 1, 2], [1, 2, 3]])


@pytest.mark.parametrize("keywords", [{}, {"batch": torch.zeros(4).long()}])
@pytest.mark.parametrize(
    ("conv", "arguments"),
    [
        (Timed(), (torch.zeros(1), X, PATH)),
        (Timed(), (torch.zeros(2, 3), X, PATH)),
        (Timed(), (torch.zeros(()), X, PATH)),
        (EdgesFirst(), (PATH, X)),
        (Reshaping(), (X.view(4, 1, 1), PATH)),
    ],
)
def test_the_nodes_need_not_be_the_first_argument(conv, arguments, keywords):
    model = ox.fully_adjacent(Calling(copy.deepcopy(conv)), single_graph=True)
    torch.testing.assert_close(model(*arguments, **keywords), torch.full((4, 1), 4.0))


def test_one_layer_finds_its_nodes_behind_its_edges():
    out = ox.nn.FullyAdjacent(EdgesFirst(), single_graph=True)(X)
    torch.testing.assert_close(out, torch.full((4, 1), 4.0))


def test_two_arguments_that_could_be_the_nodes_are_refused():
    model = ox.fully_adjacent(Calling(Timed()), single_graph=True)
    with pytest.raises(ValueError, match="Name its node features x"):
        model(torch.zeros(9), X, PATH)


class OwnPooling(nn.Module):
    def __init__(self):
        super().__init__()
        self.score = pyg.GCNConv(5, 1)

    def forward(self, x, edge_index):
        return [x * self.score(x, edge_index)]


@pytest.mark.parametrize("has_example", [False, True])
@pytest.mark.parametrize(
    "make", [lambda: pyg.SAGPooling(5), lambda: pyg.ASAPooling(5, GNN=pyg.GraphConv), OwnPooling]
)
def test_a_poolings_scorer_is_not_the_last_layer(make, has_example):
    class Pooled(Chain):
        def __init__(self):
            super().__init__()
            self.pool = make()

        def forward(self, x, edge_index):
            return self.pool(super().forward(x, edge_index), edge_index)[0]

    plain, (x, edge_index, batch) = Pooled(), problem()
    inputs = x.float(), edge_index
    model = ox.fully_adjacent(copy.deepcopy(plain), example=inputs if has_example else None)
    torch.testing.assert_close(
        model(*inputs, batch=batch), with_explicit_edges(plain, batch)(*inputs)
    )


class Bonded(pyg.MessagePassing):
    def __init__(self):
        super().__init__()
        self.bonds = nn.Embedding(5, 1)

    def forward(self, x, edge_index, edge_attr):
        return self.propagate(edge_index, x=x, bond=self.bonds(edge_attr[:, 0]))

    def message(self, x_j, bond):
        return (x_j + bond).relu()


def test_integer_edge_features_stay_integers():
    conv, batch = Bonded(), torch.zeros(4).long()
    expected = conv(X, complete_edges(batch), torch.full((16, 1), 4))
    torch.testing.assert_close(
        ox.nn.FullyAdjacent(conv, edge_attr=torch.tensor([4]))(X, batch), expected
    )
    for value in (4, [4], torch.tensor([4])):
        model = ox.fully_adjacent(Calling(copy.deepcopy(conv)), edge_attr=value, single_graph=True)
        torch.testing.assert_close(model(X, PATH, torch.zeros(3, 1).long()), expected)


def test_a_fraction_for_the_pairs_survives_integer_edge_weights():
    conv = pyg.LEConv(1, 2)
    expected = conv(X, complete_edges(torch.zeros(4)), torch.full((16,), 0.5))
    model = ox.fully_adjacent(Calling(conv), edge_weight=0.5, single_graph=True)
    torch.testing.assert_close(model(X, PATH, torch.ones(3).long()), expected)
