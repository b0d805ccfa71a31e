"""What a layer stores stays stored, and what it remembers of one graph serves no other."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import ClassVar

import pytest
import torch
import torch_geometric.nn as pyg

import oversquash_ext as ox

from pyg_support import Chain, Mean, problem, with_explicit_edges
from stateful_layers import REMEMBERING, InTensor, Scaled, Storing, StoringAndRemembering, degrees
from support import complete_edges, randomized


@pytest.mark.parametrize("name", REMEMBERING)
@pytest.mark.parametrize("earlier", [None, "the same nodes", "fewer nodes"])
def test_no_graph_leaks_in_or_out(name, earlier):
    fresh = randomized(Chain(REMEMBERING[name]())).eval()
    model, first = copy.deepcopy(fresh), problem([3] if earlier == "fewer nodes" else [11])[:2]
    sparse = copy.deepcopy(fresh)(*first)
    if earlier:
        model(*first)
    ox.fully_adjacent(model, steps="all")
    for sizes, training in ([4, 7], True), ([4, 7], False), ([7, 4], False), ([9, 2], False):
        x, edge_index, batch = problem(sizes)
        expected = with_explicit_edges(fresh, batch).train(training)(x, edge_index)
        torch.testing.assert_close(model.train(training)(x, edge_index, batch=batch), expected)
    torch.testing.assert_close(ox.restore(model)(*first), sparse)


def test_a_memory_on_the_class_is_neither_read_nor_filled():
    class Shared(Scaled):
        memo: ClassVar = {}

        def scale(self, x, edges):
            return self.memo.setdefault("degree", degrees(x, edges))

    layer = ox.nn.FullyAdjacent(conv := Shared().double())
    for sizes in ([4, 7], [9, 2]):
        x, _, batch = problem(sizes)
        out = layer(x, batch)
        assert Shared.memo == {}
        torch.testing.assert_close(out, conv(x, complete_edges(batch)))
        Shared.memo.clear()


@pytest.mark.parametrize("name", ["subclass", "InTensor", "InDict"])
def test_a_remembering_layer_pickles_and_compiles(compile_whole, name):
    fresh = randomized(Chain(REMEMBERING[name]()))
    model = ox.fully_adjacent(copy.deepcopy(fresh))
    clone = copy.deepcopy(model) if name == "subclass" else pickle.loads(pickle.dumps(model))
    compiled = compile_whole(clone)
    for sizes in ([4, 7], [9, 2]):
        x, edge_index, batch = problem(sizes)
        expected = with_explicit_edges(fresh, batch)(x, edge_index)
        torch.testing.assert_close(compiled(x, edge_index, batch=batch), expected)


def test_threads_do_not_share_a_memory():
    fresh, problems = Chain(InTensor()).double(), [problem([4, 7]), problem([9, 2])] * 20
    model = ox.fully_adjacent(copy.deepcopy(fresh))
    model.convs[0].lin.register_forward_hook(lambda *_: threading.Event().wait(1e-3) or None)
    with ThreadPoolExecutor(2) as threads:
        outputs = list(threads.map(lambda args: model(*args[:2], batch=args[2]), problems))
    for out, (x, edge_index, batch) in zip(outputs, problems, strict=True):
        torch.testing.assert_close(out, with_explicit_edges(fresh, batch)(x, edge_index))


@pytest.mark.parametrize("kind", [Storing, StoringAndRemembering])
def test_what_a_layer_stores_stays_stored(kind):
    plain = kind().double()
    model = ox.fully_adjacent(Chain(conv := copy.deepcopy(plain)))
    for seed, sizes in enumerate(([4, 7], [9, 2], [11])):
        x, edge_index, batch = problem(sizes)
        torch.manual_seed(seed)
        plain.kept = None
        expected = plain(x, complete_edges(batch)).tanh()
        torch.manual_seed(seed)
        torch.testing.assert_close(model(x, edge_index, batch=batch), expected)
    ox.restore(model)
    for name in ("penalty", "hidden", "calls", "log", "first", "cache_of_last_edges"):
        torch.testing.assert_close(getattr(conv, name), getattr(plain, name))
    torch.testing.assert_close(conv.state_dict(), plain.state_dict())
    assert conv.penalty.requires_grad


class Refreshing(Scaled):
    def scale(self, x, edges):
        if self.count % 10 == 0:
            self.kept = degrees(x, edges)
        self.count += 1
        return self.kept


class Checkpointed(Scaled):
    def __init__(self):
        super().__init__()
        self.register_buffer("typical", torch.zeros(()))

    def scale(self, x, edges):
        if not self.is_ready:
            self.is_ready = self.typical.copy_(degrees(x, edges).mean()) is not None
        return self.typical


class ForEachEdge(Scaled):
    def scale(self, x, edges):
        self.kept = x[edges[0]] + (0 if self.kept is None else self.kept)
        return self.kept.abs().mean()


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        (Refreshing, "refills that by 'count'"),
        (Checkpointed, "'typical'.*which checkpoints hold"),
        (ForEachEdge, "'kept' passes from call to call"),
    ],
)
def test_state_that_cannot_be_told_apart_is_refused(kind, reason):
    plain, (x, edge_index, batch) = Chain(kind()).double(), problem()
    model = ox.fully_adjacent(copy.deepcopy(plain))
    with pytest.raises(ValueError, match=f"cannot be told from the rest.*{reason}.*in every call"):
        model(x, edge_index, batch=batch)
    torch.testing.assert_close(ox.restore(model)(x, edge_index), plain(x, edge_index))


def test_trials_fire_no_hook_draw_no_random_number_and_share_a_lock():
    model, (x, edge_index, batch), calls = Chain(InTensor()).double(), problem(), []
    model.convs[0].lin.register_forward_hook(lambda *_: calls.append(1))
    model.convs[0].lock, state = threading.Lock(), torch.get_rng_state()
    ox.fully_adjacent(model)(x, edge_index, batch=batch)
    assert (len(calls), torch.get_rng_state().equal(state)) == (1, True)


def test_torch_func_needs_one_plain_call_first():
    fresh, (x, edge_index, batch) = Chain(InTensor()).double(), problem()
    model = ox.fully_adjacent(copy.deepcopy(fresh))
    gradient = torch.func.grad(lambda x: model(x, edge_index, batch=batch).sum())
    with pytest.raises(ValueError, match="call the model once before"):
        gradient(x)
    model(x, edge_index, batch=batch)
    explicit = with_explicit_edges(fresh, batch)
    torch.testing.assert_close(
        gradient(x), torch.func.grad(lambda x: explicit(x, edge_index).sum())(x)
    )


def test_a_layer_that_reads_back_nothing_needs_no_trial():
    class Penalised(pyg.GCNConv):
        def forward(self, x, edge_index):
            self.penalty = x.square().mean()
            return super().forward(x, edge_index)

        def message(self, x_j):
            return x_j.sin()

    for conv in (Penalised(5, 5), REMEMBERING["subclass"](), Mean()):
        layer, (x, _, batch) = ox.nn.FullyAdjacent(conv.double()), problem()
        found = torch.func.grad(lambda x, m=layer, b=batch: m(x, b).sum())(x)
        torch.testing.assert_close(
            found, torch.autograd.grad(layer(x.requires_grad_(), batch).sum(), x)[0]
        )


def test_trials_leave_no_trace_in_a_module_that_a_closure_holds():
    conv, (x, _, batch) = Storing().double(), problem()
    forward = conv.norm.forward
    conv.norm.forward = lambda rows: forward(rows).tanh()
    ox.nn.FullyAdjacent(conv)(x, batch)
    assert conv.norm.num_batches_tracked == 1
    torch.testing.assert_close(conv.norm.running_mean, 0.1 * x[complete_edges(batch)[0]].mean(0))
