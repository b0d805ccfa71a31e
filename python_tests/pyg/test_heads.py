"""Last layers side by side: all change, or the choice is refused."""

import contextlib
import copy

import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn

import oversquash_ext as ox

from pyg_support import problem
from support import complete_edges, randomized

close = torch.testing.assert_close


class Wired(nn.Module):
    """Its `wiring` calls the layers, and hands the last ones `last_edges`."""

    def __init__(self, wiring):
        super().__init__()
        self.first, self.mu, self.logstd = (pyg.SAGEConv(5, 5) for _ in range(3))
        self.wiring = wiring

    def forward(self, x, edge_index, last_edges=None):
        return self.wiring(self, x, edge_index, edge_index if last_edges is None else last_edges)


def heads(model, x, edges, last):
    hidden = model.first(x, edges).relu()
    return model.mu(hidden, last), model.logstd(hidden, last)


def heads_with_own_input(model, x, edges, last):
    hidden = model.first(x, edges)
    return {"mu": model.mu(hidden.sin(), last), "logstd": model.logstd(hidden.cos(), last)}


def towers(model, x, edges, last):
    return model.mu(x, last) * model.logstd(model.first(x.cos(), edges), last)


def jumping(model, x, edges, last):
    first = model.first(x, edges)
    second = model.mu(first, edges)
    return first + second + model.logstd(second, last)


def through_a_frozen_layer(model, x, edges, last):
    first = model.first(x, edges)
    with torch.no_grad():
        second = model.mu(first, edges)
    return first + model.logstd(second, last)


def detached(model, x, edges, last):
    return model.logstd(model.mu(model.first(x, edges), edges).detach(), last)


def through_labels(model, x, edges, last):
    first = model.first(x, edges)
    second = model.mu(nn.functional.one_hot(first.argmax(1), 5).double(), edges)
    return first, second, model.logstd(second.detach(), last)


class InPlace(Wired):
    def forward(self, x, edge_index, last_edges=None):
        x = x.clone()
        x += self.first(x, edge_index)
        x += self.mu(x, edge_index)
        return self.logstd(x, edge_index if last_edges is None else last_edges)


@pytest.mark.parametrize("wiring", [heads, heads_with_own_input, towers])
def test_heads_are_refused_by_default_and_all_found_by_an_example(wiring):
    original, (x, edge_index, batch) = randomized(Wired(wiring)), problem()
    with pytest.raises(ValueError, match=r"side by side.*layer=\['mu', 'logstd'\]"):
        ox.fully_adjacent(copy.deepcopy(original))(x, edge_index, batch=batch)
    wanted = original(x, edge_index, complete_edges(batch))
    with torch.no_grad():
        model = ox.fully_adjacent(original.requires_grad_(False), example=(x, edge_index))
    close(model(x, edge_index, batch=batch), wanted)


@pytest.mark.parametrize("how", ["no_grad", "inference_mode", "compile", "method"])
def test_heads_are_seen_however_the_model_runs(how):
    x, edge_index, _ = problem()
    model = ox.fully_adjacent(pyg.VGAE(Wired(heads)).double(), single_graph=True)
    run = {"compile": torch.compile(model, backend="eager"), "method": model.encode}.get(how, model)
    mode = getattr(torch, how)() if how.endswith(("grad", "mode")) else contextlib.nullcontext()
    with mode, pytest.raises(ValueError, match=r"'encoder\.mu', 'encoder\.logstd'"):
        run(x, edge_index)


@pytest.mark.parametrize("has_grad", [True, False])
@pytest.mark.parametrize(
    "wiring", [jumping, through_a_frozen_layer, detached, through_labels, None]
)
def test_a_chain_has_one_last_layer(wiring, has_grad):
    original, (x, edge_index, batch) = randomized((Wired if wiring else InPlace)(wiring)), problem()
    wanted = original(x, edge_index, complete_edges(batch))
    for example in (None, (x, edge_index)):
        model = ox.fully_adjacent(copy.deepcopy(original), example=example)
        with torch.set_grad_enabled(has_grad):
            close(model(x, edge_index, batch=batch), wanted)


def test_a_chain_is_no_pair_of_heads_under_vmap():
    original, (x, edge_index, batch) = randomized(Wired(jumping)), problem()
    wanted, model = original(x, edge_index, complete_edges(batch)), ox.fully_adjacent(original)
    close(torch.vmap(lambda x: model(x, edge_index, batch=batch))(x[None])[0], wanted)
