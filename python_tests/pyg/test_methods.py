"""FA outside `model(...)`: in other methods, under `ox.graphs`."""

import asyncio
import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_geometric.data import Batch, Data

import oversquash_ext as ox

from pyg_support import Chain, problem, with_explicit_edges
from support import complete_edges, randomized

close = torch.testing.assert_close


class Embedder(Chain):
    def embed(self, x, edge_index):
        return Chain.forward(self, x, edge_index)

    def training_step(self, data):
        return self.forward(data.x, data.edge_index) + self.forward(-data.x, data.edge_index)

    def checkpointed(self, x, edge_index, reentrant):
        return checkpoint(self.embed, x, edge_index, use_reentrant=reentrant)


def twins(original=None, **options):
    original = randomized(original or Embedder())
    return original, ox.fully_adjacent(copy.deepcopy(original), **options)


def test_each_method_takes_the_batch_of_the_block(device):
    (original, model), (x, edge_index, batch) = twins(), problem(device=device)
    explicit, data = with_explicit_edges(original.to(device), batch), Data(x, edge_index)
    model.to(device)
    for stated in (batch, ox.Complete(batch), Data(x, edge_index, batch=batch)):
        with ox.graphs(stated):
            for run in (model, model.forward, model.embed):
                close(run(x, edge_index), explicit(x, edge_index))
            close(model.training_step(data), explicit.training_step(data))
    with pytest.raises(RuntimeError, match=r"outside model.*oversquash_ext\.graphs\(batch\)"):
        model.embed(x, edge_index)


def test_one_graph_needs_no_block():
    (original, model), (x, edge_index, batch) = twins(single_graph=True), problem((7,))
    for _ in range(2):
        close(model.embed(x, edge_index), with_explicit_edges(original, batch)(x, edge_index))


def test_blocks_nest_and_a_calls_own_batch_comes_first():
    (original, model), (x, edge_index, batch) = twins(), problem()
    merged = batch.clamp(max=1)
    wanted = [with_explicit_edges(original, own)(x, edge_index) for own in (batch, merged)]
    with ox.graphs(merged):
        with ox.graphs(batch):
            close(model.embed(x, edge_index), wanted[0])
        close(model.embed(x, edge_index), wanted[1])
        close(model(x, edge_index, batch=batch), wanted[0])


def test_a_lone_layer_takes_the_batch_of_the_block():
    conv, (x, _, batch) = randomized(pyg.SAGEConv(5, 5)), problem()
    with ox.graphs(batch):
        close(ox.nn.FullyAdjacent(conv)(x), conv(x, complete_edges(batch)))


def test_the_batch_of_a_block_is_checked():
    model, (x, edge_index, batch) = twins()[1], problem()
    with ox.graphs(batch.roll(1)), pytest.raises(ValueError, match="joins two graphs"):
        model.embed(x, edge_index)
    for wrong, message in [(edge_index, "edge_index"), (Data(x), "has no batch"), (None, "None")]:
        with pytest.raises((ValueError, TypeError), match=message), ox.graphs(wrong):
            pass


def test_threads_and_tasks_keep_their_own_blocks():
    (original, model), problems = twins(), [problem(), problem((2, 9))]
    wanted = [with_explicit_edges(original, batch)(x, edges) for x, edges, batch in problems]
    both_inside = threading.Barrier(2, timeout=30)

    def in_thread(own):
        with ox.graphs(own[2]):
            both_inside.wait()
            out = model.embed(*own[:2])
            both_inside.wait()
            return out

    async def in_task(own):
        with ox.graphs(own[2]):
            await asyncio.sleep(0)
            return model.embed(*own[:2])

    async def both():
        return await asyncio.gather(*map(in_task, problems))

    with ThreadPoolExecutor(2) as pool:
        close(list(pool.map(in_thread, problems)), wanted)
    close(asyncio.run(both()), wanted)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("is_whole_call", [False, True])
def test_a_checkpoint_repeats_with_the_batch_of_its_own_block(reentrant, is_whole_call):
    (original, model), problems, loss = twins(), [problem(), problem((2, 9))], 0
    for x, edge_index, batch in problems:
        with ox.graphs(batch):
            run = model if is_whole_call else model.embed
            out = checkpoint(run, x.requires_grad_(), edge_index, use_reentrant=reentrant)
        loss = loss + out.sin().sum()
    with ox.graphs(torch.zeros_like(batch)):
        loss.backward()
    for x, edge_index, batch in problems:
        wanted = with_explicit_edges(original, batch)(x, edge_index).sin().sum()
        close(x.grad, torch.autograd.grad(wanted, x)[0])


def test_a_compiled_method_reads_each_calls_block(compile_whole):
    original, model = twins()
    compiled = compile_whole(model.embed)
    for x, edge_index, batch in (problem(), problem((2, 9))):
        with ox.graphs(batch):
            close(compiled(x, edge_index), with_explicit_edges(original, batch)(x, edge_index))


@pytest.mark.parametrize(("order", "message"), [([1, 0], "ran after it"), ([0, 1, 1], "ran twice")])
def test_a_wrong_guess_is_an_error_in_a_method_too(order, message):
    model, (x, edge_index, _) = twins(Embedder(order=order), single_graph=True)[1], problem()
    with pytest.raises(ValueError, match=message):
        model.embed(x, edge_index)


def test_the_steps_of_an_autoencoders_encoder():
    model, (x, edge_index, _) = randomized(pyg.GAE(Chain(order=[0, 1, 1, 1]))), problem((7,))
    first, tied = model.encoder.convs
    hidden = tied(tied(first(x, edge_index).tanh(), edge_index).tanh(), edge_index).tanh()
    wanted = tied(hidden, complete_edges(torch.zeros(7))).tanh()
    ox.fully_adjacent(model, steps=-1, single_graph=True)
    for _ in range(2):
        close(model.encode(x, edge_index), wanted)


def test_steps_in_a_method_are_right_or_refused():
    _, model = twins(Embedder(order=[0, 1, 1]), steps=-1, single_graph=True)
    x, edge_index, batch = problem((7,))
    with ox.graphs(batch), pytest.raises(ValueError, match="example="):
        model.embed(x, edge_index)
    wanted = model(x, edge_index)
    with pytest.raises(ValueError, match=r"when its steps are over.*graphs\(batch\)"):
        model.embed(x, edge_index)
    with ox.graphs(batch):
        close([model.embed(x, edge_index), model.embed(x, edge_index)], [wanted] * 2)
    model.order = [0, 1]
    with pytest.raises(ValueError, match="took 1 steps"), ox.graphs(batch):
        model.embed(x, edge_index)


def test_learned_features_of_the_pairs_reach_a_method():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.features = pyg.GINEConv(nn.Identity()), nn.Parameter(torch.randn(5))

        def embed(self, data):
            return self.conv(data.x, data.edge_index, data.edge_attr)

    model, (x, edge_index, _) = Net().double(), problem((7,))
    data = Batch.from_data_list([Data(x, edge_index, torch.ones(20, 5).double())] * 2)
    pairs = complete_edges(data.batch)
    wanted = model.conv(data.x, pairs, model.features.expand(pairs.size(1), 5))
    with ox.graphs(data):
        close(ox.fully_adjacent(model, edge_attr=model.features).embed(data), wanted)
