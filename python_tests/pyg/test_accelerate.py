"""`accelerate(model)` against the untouched model."""

import copy
import pickle

import pytest
import torch
import torch_geometric.nn as pyg
from torch.utils.checkpoint import checkpoint
from torch_geometric import EdgeIndex
from torch_geometric.utils import to_torch_csr_tensor

import oversquash_ext as ox

from pyg_support import (
    FAST,
    PARTLY_FAST,
    STOCK,
    Chain,
    Holder,
    assert_autocast_is_as_accurate,
    edge_inputs,
    problem,
    ran_fast,
    twins,
    with_explicit_edges,
)
from support import Recorder, assert_same_training_step, random_edges, randomized


def count_sorts(run):
    with Recorder() as recorder:
        run()
    return sum("sort_edges" in str(op) for op, _ in recorder.calls)


NOT_FUSED = {
    *("ChebConv", "ChebConv rw", "ChebConv raw", "GCNConv var", "SGConv no loops"),
    *("GINEConv", "GINEConv plain", "SAGEConv projected multi", "FiLMConv max", "PNAConv towers"),
    *(
        "GENConv",
        "GENConv learned",
        "GENConv semi_grad",
        "GATConv mean",
        "TransformerConv features",
    ),
    *(name for name in FAST if name.startswith("ResGated")),
    *(name for name in PARTLY_FAST if name != "GATConv filled"),
}
FUSED_IF_SMALL = {
    *("ChebConv", "GINEConv", "GENConv", "GENConv semi_grad"),
    "ResGatedGraphConv",
}


@pytest.mark.parametrize("name", FAST | PARTLY_FAST)
def test_each_layer_keeps_its_outputs_and_gradients(device, name):
    model, plain = twins(Holder((FAST | PARTLY_FAST)[name]()), device)
    x, edge_index, _ = problem(device=device)
    edge_index = torch.cat([edge_index, torch.arange(11, device=device).expand(2, -1)[:, ::5]], 1)
    given = edge_inputs(plain.conv, edge_index.size(1), device)
    for others in (given, {key: given[key] for key in given if key != "edge_weight"}):
        assert_same_training_step(
            model,
            plain,
            lambda x, o=others: model(x, edge_index, o),
            lambda x, o=others: plain(x, edge_index, o),
            x,
        )
        is_small = device.type == "cpu" and name in FUSED_IF_SMALL and "edge_weight" not in others
        assert ran_fast(model) == (is_small or name not in NOT_FUSED), ox.explain(model)


@pytest.mark.parametrize("name", STOCK)
def test_training_gives_the_untouched_models_losses(device, name):
    losses, batches = [], [problem((9, 14), device) for _ in range(3)]
    plain = STOCK[name](norm="batch_norm", jk="cat").double().to(device)
    for model in (accelerated := ox.accelerate(copy.deepcopy(plain)), plain):
        optimiser, own = torch.optim.SGD(model.parameters(), 0.05), []
        for x, edge_index, _ in batches * 5:
            own.append((model(x, edge_index)[:, :5] - x).square().mean())
            optimiser.zero_grad()
            own[-1].backward()
            optimiser.step()
        losses.append(torch.stack(own))
    torch.testing.assert_close(*losses)
    assert ran_fast(accelerated) != (name == "EdgeCNN"), "only its BatchNorm is on the edges"
    assert losses[0][-3] < losses[0][0]


def test_attention_dropout_keeps_its_distribution():
    """Each of 4,000 targets has the same four sources."""
    model, plain = twins(Holder(pyg.GATConv(5, 3, dropout=0.4, add_self_loops=False)))
    edge_index = torch.cartesian_prod(torch.arange(4), torch.arange(4000)).T
    x = torch.randn(4, 5).double(), torch.ones(4000, 5).double()
    ours, theirs = (torch.std_mean(m(x, edge_index), 0) for m in (model, plain))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0.1 * theirs[0].max().item())


@pytest.mark.parametrize("name", [*STOCK, "ox.nn"])
def test_the_graph_is_sorted_once_for_each_forward_pass(name):
    own = Chain(ox.nn.GCNConv(5, 5), ox.nn.GATConv(5, 5))
    model, (x, edge_index, _) = twins(STOCK.get(name, lambda: own)())[0], problem()
    assert count_sorts(lambda: [model(x, edge_index).sum().backward() for _ in "ab"]) == 2


class Relational(Chain):
    def forward(self, x, edge_index, edge_type):
        for conv in self.convs:
            x = conv(x, edge_index, edge_type)
        return x


def test_relations_are_sorted_as_often_for_three_layers_as_for_one():
    inputs = *problem()[:2], torch.randint(3, (20,))
    models = (twins(Relational(*(pyg.RGCNConv(5, 5, 3) for _ in range(n))))[0] for n in (1, 3))
    shallow, deep = (count_sorts(lambda m=model: m(*inputs)) for model in models)
    assert shallow == deep > 0


class Rewiring(Chain):
    def forward(self, x, edge_index):
        x = self.convs[0](x, edge_index)
        edge_index[0] = edge_index[0].roll(1)
        return self.convs[1](x, edge_index)


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode", "compiled"])
@pytest.mark.parametrize("kind", [Chain, Rewiring])
def test_an_edge_index_changed_in_place_is_never_stale(compile_whole, mode, kind):
    model, plain = twins(kind())
    run = compile_whole(model) if mode == "compiled" else model
    with torch.inference_mode() if mode == "inference_mode" else torch.no_grad():
        x, edge_index, _ = problem()
        for _ in range(2):
            expected = plain(x, edge_index.clone())
            torch.testing.assert_close(run(x, edge_index), expected)
            # Through NumPy, which leaves the tensor's version as it is.
            edge_index.numpy()[:] = random_edges(11, 11, 20).numpy()


@pytest.mark.parametrize("name", ["GCN", "GAT", "PNA"])
def test_compiles_whole_and_sorts_once(device, compile_whole, name):
    model, plain = twins(STOCK[name](layers=2), device)
    compiled = compile_whole(model)
    for sizes in ([7], [12]):
        x, edge_index, _ = problem(sizes, device)
        assert_same_training_step(
            model,
            plain,
            lambda x, e=edge_index: compiled(x, e),
            lambda x, e=edge_index: plain(x, e),
            x,
        )
    with torch.profiler.profile() as profile:
        compiled(x.requires_grad_(), edge_index)
    assert sum("sort_edges" in event.name for event in profile.events()) == 1


@pytest.mark.parametrize("name", STOCK)
def test_autocast(device, name):
    model, plain = twins(STOCK[name](layers=2, act="tanh"), device)
    x, edge_index, _ = problem(device=device)
    assert_autocast_is_as_accurate(
        model, plain, lambda m, x: m(x, edge_index), lambda m, x: m(x, edge_index), x
    )
    assert ran_fast(model)


def test_a_cached_layer_keeps_running_on_its_first_graph():
    model, plain = twins(Chain(pyg.GCNConv(5, 5, cached=True)))
    sorts = []
    for _ in range(2):
        x, edge_index, _ = problem()
        sorts.append(
            count_sorts(
                lambda x=x, e=edge_index: torch.testing.assert_close(model(x, e), plain(x, e))
            )
        )
    assert sorts == [0, 1]


@pytest.mark.filterwarnings("ignore:Sparse")
def test_unusual_input_gives_the_same_result():
    x, edge_index, _ = problem()
    matrix = to_torch_csr_tensor(edge_index, torch.rand(20).double(), 11)
    calls = [
        (pyg.SAGEConv(5, 6), (x, matrix)),
        (pyg.SAGEConv(5, 6), (x, EdgeIndex(edge_index, sparse_size=(11, 11)))),
        (pyg.SAGEConv(5, 6), ((x, x[:4]), edge_index % 4)),
        (pyg.SAGEConv(5, 6), ((x, None), edge_index % 4, {"size": (11, 4)})),
        (pyg.GATConv(5, 6), ((x, x[:4]), edge_index % 4)),
        (pyg.GATConv(5, 6), (x, edge_index, {"return_attention_weights": True})),
        (pyg.GCNConv(5, 6), (torch.stack([x, -x]), edge_index)),
        (pyg.GCNConv(5, 6), (x, edge_index[:, :0])),
        (pyg.GraphConv(5, 6), (x, edge_index, {"edge_weight": torch.rand(20, 1).double()})),
        (pyg.FiLMConv(5, 6), (x, edge_index, {"edge_type": edge_index[0]})),
    ]
    for conv, inputs in calls:
        model, plain = twins(Holder(conv))
        torch.testing.assert_close(model(*inputs), plain(*inputs))


def test_works_outside_the_models_call_and_after_copying():
    model, plain = twins(STOCK["GAT"]())
    x, edge_index, _ = problem()
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same_training_step(
            clone,
            plain,
            lambda x, m=clone: checkpoint(m.forward, x, edge_index, use_reentrant=False),
            lambda x: plain(x, edge_index),
            x,
        )
        assert count_sorts(lambda m=clone: m(x, edge_index)) == 1


@pytest.mark.parametrize("order", [1, -1])
def test_combines_with_fully_adjacent_in_either_order(order):
    plain, (x, edge_index, batch) = randomized(STOCK["GCN"]()), problem()
    model = copy.deepcopy(plain)
    for change in [ox.accelerate, ox.accelerate, ox.fully_adjacent][::order]:
        change(model)
    expected = with_explicit_edges(plain, batch)(x, edge_index)
    torch.testing.assert_close(model(x, edge_index, batch=batch), expected)
    assert count_sorts(lambda: model(x, edge_index, batch=batch)) == 1


def test_a_model_without_graph_layers_is_refused():
    with pytest.raises(ValueError, match=r"examples/padded_model\.py"):
        ox.accelerate(torch.nn.Linear(2, 2))
