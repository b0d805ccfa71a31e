"""FA outside `model(...)`: in other methods, under `ox.graphs`."""

import asyncio
import contextlib
import copy
import pickle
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


@pytest.mark.parametrize("kind", [tuple, dict])
def test_a_mini_batch_that_is_called_batch_is_not_taken_for_one(kind):
    class Lit(Chain):
        def forward(self, batch):
            return super().forward(*(batch.values() if kind is dict else batch))

    (original, model), (x, edge_index, batch) = twins(Lit()), problem()
    given = {"x": x, "edge_index": edge_index} if kind is dict else (x, edge_index)
    with ox.graphs(batch):
        close(model(given), with_explicit_edges(original, batch)(given))
    with pytest.raises(ValueError, match="needs the graph of each node"):
        model(given)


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


class Processor(nn.Module):
    """It loops over a helper method, which calls a block."""

    def __init__(self):
        super().__init__()
        self.block = Chain(pyg.SAGEConv(5, 5))

    def step(self, x, edge_index):
        return self.block(x.detach() + 0.1 * x, edge_index)

    def embed(self, x, edge_index):
        for _ in range(3):
            x = self.step(x, edge_index)
        return x

    def forward(self, x, edge_index):
        return self.embed(x, edge_index)

    def two_views(self, x, edge_index):
        return self.embed(x, edge_index) + self.embed(-x, edge_index)

    def training_step(self, x, edge_index):
        return self.forward(x, edge_index) + self(-x, edge_index)

    def in_own_block(self, x, edge_index, batch):
        with ox.graphs(batch):
            return self.embed(x, edge_index)


@pytest.mark.parametrize("steps", [-1, 2])
@pytest.mark.parametrize("single_graph", [False, True])
def test_steps_count_within_each_pass_of_any_method(steps, single_graph):
    original, model = twins(Processor(), steps=steps, single_graph=single_graph)
    x, edge_index, batch = problem((7,) if single_graph else (4, 3))

    def wanted(x):
        hidden = original.step(original.step(x, edge_index), edge_index)
        return original.step(hidden, complete_edges(batch))

    model = pickle.loads(pickle.dumps(model))
    with contextlib.nullcontext() if single_graph else ox.graphs(batch):
        for run in (model.embed, model.forward, model):
            close(run(x, edge_index), wanted(x))
        for run in (model.two_views, model.training_step):
            close(run(x, edge_index), wanted(x) + wanted(-x))
        with pytest.raises(ValueError, match="where its steps begin and end"):
            model.block(x, edge_index)
    close(model.in_own_block(x, edge_index, batch), wanted(x))
    assert type(ox.restore(model)) is Processor


def test_the_steps_of_a_compiled_method():
    model, (x, edge_index, batch) = twins(Processor(), steps=-1)[1], problem()
    with ox.graphs(batch):
        found = [
            torch.compile(run, backend="eager")(x, edge_index)
            for run in (model.embed, model.forward)
        ]
        close(found, [model(x, edge_index)] * 2)


def test_each_of_infomaxs_two_passes_has_its_own_last_step():
    encoder, (x, edge_index, batch) = Processor(), problem()
    model = pyg.DeepGraphInfomax(5, encoder, lambda z, *_: z.mean(0), lambda x, e: (-x, e)).double()
    alone = ox.fully_adjacent(copy.deepcopy(encoder), steps=-1)
    found = ox.fully_adjacent(model, steps=-1)(x, edge_index, batch=batch)
    close(found[:2], [alone(own, edge_index, batch=batch) for own in (x, -x)])


def test_a_helper_method_does_not_hide_that_the_edges_go_unread():
    model, (x, edge_index, _) = twins(Processor(), single_graph=True)[1], problem()
    for run in (model.forward, model.embed):
        with pytest.raises(ValueError, match="steps=-1"):
            run(x, edge_index)


def test_a_method_may_run_all_layers_again():
    class Contrastive(Embedder):
        def two_views(self, x, edge_index):
            return self.embed(x, edge_index) + self.embed(-x, edge_index)

    (original, model), (x, edge_index, batch) = twins(Contrastive()), problem()
    with ox.graphs(batch):
        found = model.two_views(x, edge_index)
    close(found, with_explicit_edges(original, batch).two_views(x, edge_index))


def test_a_block_within_forward_comes_before_the_models_batch():
    class Regrouped(Chain):
        def forward(self, x, edge_index, groups):
            with ox.graphs(groups):
                return super().forward(x, edge_index)

    (original, model), (x, edge_index, batch) = twins(Regrouped()), problem()
    wanted = with_explicit_edges(original, merged := batch.clamp(max=1))(x, edge_index, merged)
    close([model(x, edge_index, merged), model(x, edge_index, merged, batch=batch)], [wanted] * 2)


def test_an_autoencoder_takes_the_batch_that_its_encoder_does_not():
    (original, model), (x, edge_index, batch) = twins(pyg.GAE(Chain())), problem()
    wanted = with_explicit_edges(original.encoder, batch)(x, edge_index)
    close(model(x, edge_index, batch=batch), wanted)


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
