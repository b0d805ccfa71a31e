"""Layers that users write, customise, or that keep state, under `fully_adjacent`."""

import copy
import pickle

import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn
from torch_geometric.utils import degree

import oversquash_ext as ox

from pyg_support import (
    Chain,
    Holder,
    problem,
    with_explicit_edges,
)
from support import complete_edges, randomized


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
