"""`fully_adjacent(model)` against the same model with explicit complete edges in one layer."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch_geometric.nn as pyg
from torch_geometric.data import Batch, Data

import oversquash_ext as ox

from pyg_support import Chain, problem, with_explicit_edges
from support import (
    assert_same_training_step,
    complete_edges,
    randomized,
)


class TakesBatchVector(Chain):
    def forward(self, x, edge_index, batch):
        return pyg.global_add_pool(super().forward(x, edge_index), batch)


class TakesBatchObject(Chain):
    def forward(self, batch):
        return super().forward(batch.x, batch.edge_index)


MODELS = {
    "GCN": lambda: pyg.GCN(5, 8, 3, norm="batch_norm"),
    "GIN": lambda: pyg.GIN(5, 8, 3, jk="cat"),
    "GraphSAGE": lambda: pyg.GraphSAGE(5, 8, 2, out_channels=3),
    "GraphConv": Chain,
    "GatedGraphConv": lambda: Chain(pyg.GCNConv(5, 5), pyg.GatedGraphConv(5, 2)),
    "ox.nn": lambda: Chain(ox.nn.GCNConv(5, 5), ox.nn.SAGEConv(5, 5)),
}


def assert_equals_explicit_edges(changed, original, sizes=(4, 1, 6), call=None, **how):
    x, edge_index, batch = problem(sizes, next(original.parameters()).device)
    explicit = with_explicit_edges(original, batch, **how)
    explicit.load_state_dict(changed.state_dict())
    assert_same_training_step(
        changed,
        explicit,
        lambda x: (changed if call is None else call)(x, edge_index, batch=batch),
        lambda x: explicit(x, edge_index),
        x,
    )


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("self_pairs", [True, False])
def test_outputs_and_all_gradients(device, name, self_pairs):
    original = randomized(MODELS[name]()).to(device)
    model = copy.deepcopy(original)
    parameters = list(model.parameters())
    assert ox.fully_adjacent(model, self_pairs=self_pairs) is model
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert_equals_explicit_edges(model, original, self_pairs=self_pairs)
    model.load_state_dict(randomized(original).state_dict())
    assert_equals_explicit_edges(model, original, self_pairs=self_pairs)


@pytest.mark.parametrize("name", MODELS)
def test_compiles_whole(device, compile_whole, name):
    original = randomized(MODELS[name]()).to(device)
    model = ox.fully_adjacent(copy.deepcopy(original))
    compiled = compile_whole(model)
    for sizes in ([3, 4], [5, 1, 6]):
        assert_equals_explicit_edges(model, original, sizes, compiled)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))]
)
def test_a_copy_stays_changed_and_has_weights_of_its_own(name, clone):
    original = randomized(MODELS[name]())
    model = ox.fully_adjacent(copy.deepcopy(original))
    cloned = clone(model)
    randomized(model)
    torch.testing.assert_close(cloned.state_dict(), original.state_dict())
    assert_equals_explicit_edges(cloned, original)


def test_changes_no_other_instance_or_class():
    x, edge_index, _ = problem()
    other, members = Chain().double(), dict(vars(pyg.GraphConv))
    before = other(x, edge_index)
    model = pickle.loads(pickle.dumps(ox.fully_adjacent(Chain())))
    assert torch.equal(other(x, edge_index), before)
    assert dict(vars(pyg.GraphConv)) == members
    assert isinstance(model.convs[1], pyg.GraphConv)
    assert "FullyAdjacent(GraphConv(5, 5))" in repr(model)


def test_batch_by_position_or_in_a_batch_object():
    x, edge_index, batch = problem()
    model = TakesBatchVector().double()
    expected = with_explicit_edges(model, batch)(x, edge_index, batch)
    torch.testing.assert_close(ox.fully_adjacent(model)(x, edge_index, batch), expected)

    data = Batch.from_data_list([Data(*problem([size])[:2]) for size in (3, 5)])
    model = TakesBatchObject().double()
    expected = with_explicit_edges(model, data.batch)(data)
    torch.testing.assert_close(ox.fully_adjacent(model)(data), expected)
    torch.testing.assert_close(model(batch=data), expected)


def test_pygs_sequential():
    x, edge_index, batch = problem()
    first, last = pyg.GCNConv(5, 5).double(), pyg.SAGEConv(5, 5).double()
    expected = last(first(x, edge_index), complete_edges(batch))
    steps = [(first, "x, edge_index -> x"), (last, "x, edge_index -> x")]
    model = ox.fully_adjacent(pyg.Sequential("x, edge_index", steps))
    torch.testing.assert_close(model(x, edge_index, batch=batch), expected)
    model = ox.fully_adjacent(
        pyg.Sequential(
            "x, edge_index, batch",
            [
                (pyg.GCNConv(5, 5).double(), "x, edge_index -> x"),
                (pyg.global_add_pool, "x, batch -> x"),
            ],
        )
    )
    assert model(x, edge_index, batch).shape == model(x, edge_index, batch=batch).shape == (3, 5)


def test_without_a_batch_it_asks_rather_than_mix_graphs():
    x, edge_index, batch = problem([7])
    original = Chain().double()
    model = ox.fully_adjacent(copy.deepcopy(original))
    model(x, edge_index, batch=batch)
    with pytest.raises(ValueError, match=r"batch=data\.batch.*single_graph=True"):
        model(x, edge_index)
    single = ox.fully_adjacent(copy.deepcopy(original), single_graph=True)
    torch.testing.assert_close(single(x, edge_index), model(x, edge_index, batch=batch))
    assert_equals_explicit_edges(single, original)


def test_edge_weights_reach_only_the_sparse_layers():
    x, edge_index, batch = problem()
    model, weight = pyg.GCN(5, 5, 2).double(), torch.rand(20).double()
    expected = model.convs[1](model.convs[0](x, edge_index, weight).relu(), complete_edges(batch))
    torch.testing.assert_close(
        ox.fully_adjacent(model)(x, edge_index, weight, batch=batch), expected
    )


@pytest.mark.parametrize(("layer", "places"), [("convs.0", [0]), (["convs.0", "convs.1"], [0, 1])])
def test_named_layers_are_fully_adjacent_on_every_run(layer, places):
    original = Chain(order=[0, 1, 0]).double()
    model = ox.fully_adjacent(copy.deepcopy(original), layer)
    assert_equals_explicit_edges(model, original, places=places)


@pytest.mark.parametrize("by_keyword", [False, True])
def test_an_example_finds_the_last_layer_to_run_and_leaves_no_trace(by_keyword):
    noisy = torch.nn.Sequential(torch.nn.BatchNorm1d(5), torch.nn.Dropout())
    original = Chain(pyg.GCNConv(5, 5), pyg.GINConv(noisy), order=[1, 0]).double()
    x, edge_index, batch = problem()
    example = {"x": x, "edge_index": edge_index, "batch": batch} if by_keyword else (x, edge_index)
    random_state = torch.get_rng_state()
    model = ox.fully_adjacent(copy.deepcopy(original), example=example)
    assert torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(model.state_dict(), original.state_dict())
    assert_equals_explicit_edges(model.eval(), original.eval(), places=[0])


@pytest.mark.parametrize(
    ("order", "message"),
    [([1, 0], "'convs.0' ran after it"), ([0, 1, 1], "ran twice"), ([0], "did not run")],
)
def test_a_wrong_guess_at_the_last_layer_raises(order, message):
    x, edge_index, batch = problem()
    with pytest.raises(RuntimeError, match=f"'convs.1'.*{message}.*layer="):
        ox.fully_adjacent(Chain(order=order).double())(x, edge_index, batch=batch)


def test_no_batch_outlives_its_call():
    x, edge_index, batch = problem()
    model = ox.fully_adjacent(Chain().double())
    with pytest.raises(ValueError, match="got 11 nodes, but the model's batch has 5"):
        model(x, edge_index, batch=batch[:5])
    with pytest.raises(RuntimeError, match=r"outside model\(\.\.\.\).*FullyAdjacent"):
        model.convs[1](x, edge_index)


def test_threads_keep_their_own_batches():
    original, both_inside = Chain().double(), threading.Barrier(2, timeout=30)
    model = ox.fully_adjacent(copy.deepcopy(original))

    def meet(*_):
        both_inside.wait()

    model.convs[0].register_forward_hook(meet)
    problems = [problem([4, 7]), problem([9, 2])]
    with ThreadPoolExecutor(2) as threads:
        outputs = list(threads.map(lambda args: model(*args[:2], batch=args[2]), problems))
    for out, (x, edge_index, batch) in zip(outputs, problems, strict=True):
        torch.testing.assert_close(out, with_explicit_edges(original, batch)(x, edge_index))


def test_an_edge_index_in_place_of_batch_is_named():
    x, edge_index, _ = problem()
    with pytest.raises(ValueError, match="looks like an edge_index"):
        ox.fully_adjacent(Chain().double())(x, edge_index, batch=edge_index)


@pytest.mark.parametrize(
    ("make", "layer", "error", "message"),
    [
        (lambda: torch.nn.Linear(2, 2), None, ValueError, r"examples/padded_model\.py"),
        (lambda: pyg.GCNConv(2, 2), None, ValueError, "itself a graph layer"),
        (
            lambda: Chain(pyg.GCNConv(5, 5), pyg.HypergraphConv(5, 5)),
            None,
            TypeError,
            "'convs.1'.*Hyper",
        ),
        (Chain, ["convs.0", "convs.7"], ValueError, "no graph layer 'convs.7'.*convs.0, convs.1"),
        (Chain, [], ValueError, "layer is empty"),
        (lambda: ox.fully_adjacent(Chain()), None, ValueError, "already fully adjacent"),
    ],
)
def test_a_refusal_names_its_cause_and_changes_nothing(make, layer, error, message):
    model = make()
    before = repr(model), len(model._forward_pre_hooks)
    with pytest.raises(error, match=message):
        ox.fully_adjacent(model, layer)
    assert (repr(model), len(model._forward_pre_hooks)) == before
