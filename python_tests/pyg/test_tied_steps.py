"""`steps=`: FA in some calls of a layer with tied weights, and how those are counted."""

import copy
import pickle
import random

import pytest
import torch
import torch_geometric.nn as pyg
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import oversquash_ext as ox

from pyg_support import Holder, problem
from stepping_layers import Recurrent, by_swapping_edges
from support import complete_edges, randomized

close = torch.testing.assert_close


class Tied(nn.Module):
    def __init__(self, conv=None, reentrant=None):
        super().__init__()
        self.conv, self.times, self.reentrant = conv or pyg.SAGEConv(5, 5), 3, reentrant

    def step(self, x, edge_index):
        return self.conv(x.tanh(), edge_index)

    def count(self, x, times):
        return times or self.times

    def forward(self, x, edge_index, times=None):
        for _ in range(self.count(x, times)):
            if self.reentrant is None:
                x = self.step(x, edge_index)
            else:
                x = checkpoint(self.step, x, edge_index, use_reentrant=self.reentrant)
        return x


def stepwise(model, x, edge_index, batch, chosen, times=3):
    for step in range(times):
        x = model.step(x, complete_edges(batch) if step in chosen else edge_index)
    return x


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(1, 3), st.integers(1, 3), st.booleans(), st.data())
def test_steps_count_through_every_call_of_tied_weights(calls, hops, accelerates, data):
    total, (x, edge_index, batch) = calls * hops, problem()
    steps = data.draw(st.lists(st.integers(-total, total - 1), min_size=1, max_size=3))
    original, wanted = Tied(randomized(pyg.TAGConv(5, 5, hops))), x
    for call in range(calls):
        chosen = [step % total - call * hops for step in steps]
        pairs = complete_edges(batch)
        wanted = by_swapping_edges(original.conv, wanted.tanh(), edge_index, pairs, chosen)
    model = ox.fully_adjacent(original, steps=steps)
    model = ox.accelerate(model) if accelerates else model
    close(model(x, edge_index, calls, batch=batch), wanted)


def test_the_last_step_follows_the_models_depth():
    class BySize(Tied):
        def count(self, x, times):
            return times or self.times + len(x) // 8

    original = randomized(BySize())
    model = ox.fully_adjacent(copy.deepcopy(original), steps=-1)
    for sizes, times, argument in [(7, 3, None), (9, 3, None), (9, 1, None), (7, 3, 5), (17, 2, 0)]:
        x, edge_index, batch = problem((sizes,))
        model.times, count = times, argument or times + sizes // 8
        wanted = stepwise(original, x, edge_index, batch, [count - 1], count)
        close(model(x, edge_index, argument, batch=batch), wanted)


@pytest.mark.parametrize("later", [2, 4])
def test_a_depth_that_could_not_be_foreseen_is_an_error_and_then_counted_anew(later):
    depth = [3]

    class Hidden(Tied):
        def count(self, x, times):
            return depth[0]

    original, (x, edge_index, batch) = randomized(Hidden()), problem()
    model = ox.fully_adjacent(copy.deepcopy(original), steps=-1)
    model(x, edge_index, batch=batch)
    depth[0] = later
    with pytest.raises(ValueError, match=rf"took {later}.*not the 3.*from 0"):
        model(x, edge_index, batch=batch)
    close(
        model(x, edge_index, batch=batch),
        stepwise(original, x, edge_index, batch, [later - 1], later),
    )


def test_a_counter_among_the_settings_stops_costing_dry_runs():
    passes = []

    class Counting(Tied):
        def count(self, x, times):
            passes.append(1)
            self.calls = getattr(self, "calls", 0) + 1
            return 3

    model, (x, edge_index, batch) = ox.fully_adjacent(Counting().double(), steps=-1), problem()
    for _ in range(12):
        passes.clear()
        model(x, edge_index, batch=batch)
    assert passes == [1]


def test_counting_leaves_no_trace():
    class Noisy(Tied):
        def step(self, x, edge_index):
            return super().step(self.norm(x) + torch.rand(()) + random.random(), edge_index)

    original, (x, edge_index, batch), seen = Noisy(), problem(), []
    original.norm = nn.BatchNorm1d(5)
    model = ox.fully_adjacent(copy.deepcopy(randomized(original)), steps=-1)
    model.conv.register_forward_hook(lambda *_: seen.append(1))
    torch.manual_seed(1), random.seed(1)
    found = model(x, edge_index, batch=batch)
    torch.manual_seed(1), random.seed(1)
    close(found, stepwise(original, x, edge_index, batch, [2]))
    close(model.state_dict(), original.state_dict())
    assert len(seen) == 3


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_repeats_each_step_on_its_own_graph(reentrant):
    original = randomized(Tied(reentrant=reentrant))
    model = ox.fully_adjacent(copy.deepcopy(original), steps=-2)
    problems = [problem(), problem((6, 5))]
    sum(model(x.requires_grad_(), e, batch=b).sin().sum() for x, e, b in problems).backward()
    sum(stepwise(original, *own, [1]).sin().sum() for own in problems).backward()
    close(*([weight.grad for weight in own.parameters()] for own in (model, original)))


def test_steps_compile_whole(compile_whole):
    original, (x, edge_index, batch) = randomized(Tied(pyg.APPNP(2, 0.1))), problem()
    model = ox.fully_adjacent(original, steps=-1, example=(x, edge_index))
    found = compile_whole(model)(x, edge_index, batch=batch)
    close(found, model(x, edge_index, batch=batch))
    assert "steps: 6; fully adjacent: 5; on the real edges: 0, 1, 2, 3, 4" in ox.explain(model)


@pytest.mark.parametrize("make", [Tied, lambda: Holder(Recurrent()).eval()])
def test_steps_are_right_in_a_first_call_that_may_break_the_graph(make):
    model, (x, edge_index, batch) = ox.fully_adjacent(randomized(make()), steps=-1), problem()
    wanted = copy.deepcopy(model)(x, edge_index, batch=batch)
    close(torch.compile(model, backend="eager")(x, edge_index, batch=batch), wanted)


def test_copies_keep_their_steps_and_restore_undoes_them():
    original, (x, edge_index, batch) = randomized(Tied()), problem()
    model = ox.fully_adjacent(copy.deepcopy(original), steps=-1)
    wanted = model(x, edge_index, batch=batch)
    close(pickle.loads(pickle.dumps(model))(x, edge_index, batch=batch), wanted)
    close(ox.restore(model)(x, edge_index), original(x, edge_index))


@pytest.mark.parametrize(
    ("steps", "error", "message"),
    [
        (3, ValueError, "needs 4 steps, but 'conv' took 3"),
        ([0, -4], ValueError, "needs 4 steps, but 'conv' took 3"),
        ([], ValueError, "empty"),
        ("last", ValueError, "a list of them or 'all'"),
        (1.0, TypeError, "whole number"),
        (True, TypeError, "whole number"),
    ],
)
def test_steps_that_do_not_exist(steps, error, message):
    x, edge_index, batch = problem()
    with pytest.raises(error, match=message):
        ox.fully_adjacent(Tied().double(), steps=steps)(x, edge_index, batch=batch)


def test_a_sparse_matrix_serves_whole_calls():
    original, (x, edge_index, batch) = randomized(Tied()), problem()
    edge_index = edge_index.unique(dim=1)
    adj_t = torch.zeros(11, 11).double().index_put_(tuple(edge_index.flip(0)), x.new_ones(()))
    wanted = stepwise(original, x, edge_index, batch, [2])
    close(ox.fully_adjacent(original, steps=-1)(x, adj_t.to_sparse_csr(), batch=batch), wanted)
