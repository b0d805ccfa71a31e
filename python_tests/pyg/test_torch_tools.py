"""Changed models under checkpointing, compilation, replication, TorchScript and forward mode."""

import copy

import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn
from torch.func import functional_call, jacfwd
from torch.utils.checkpoint import checkpoint
from torch_geometric.data import Data

import oversquash_ext as ox

from pyg_support import (
    FAST,
    STOCK,
    Chain,
    Holder,
    Mean,
    edge_inputs,
    in_all_steps,
    problem,
    values_of_pairs,
    with_explicit_edges,
)
from support import assert_same_training_step, complete_edges, randomized


class Checkpointing(Chain):
    is_reentrant, derives_edges = False, False

    def block(self, x, edge_index):
        return super().forward(x, edge_index.clone() if self.derives_edges else edge_index)

    def forward(self, x, edge_index):
        return checkpoint(self.block, x, edge_index, use_reentrant=self.is_reentrant).sin()


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("derives_edges", [False, True])
@pytest.mark.parametrize("last", [lambda: pyg.GATConv(5, 5), lambda: pyg.LEConv(5, 5)])
def test_checkpointing_with_another_batch_before_backward(
    device, last, is_reentrant, derives_edges
):
    plain = randomized(Checkpointing(pyg.GCNConv(5, 5), last())).to(device)
    plain.is_reentrant, plain.derives_edges = is_reentrant, derives_edges
    model = ox.accelerate(ox.fully_adjacent(copy.deepcopy(plain)))
    x, edge_index, batch = problem(device=device)
    explicit = with_explicit_edges(plain, batch)

    def run(x):
        out = model(x, edge_index, batch=batch)
        model(x, edge_index, batch=0 * batch)
        return out

    assert_same_training_step(model, explicit, run, lambda x: explicit(x, edge_index), x)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_one_checkpointed_layer_on_two_batches(is_reentrant):
    class Siamese(Holder):
        def forward(self, *graphs):
            run = [
                checkpoint(self.conv, g.x, g.edge_index, use_reentrant=is_reentrant) for g in graphs
            ]
            return {"sum": run[0] * run[1]}

    plain, grads = Siamese(Mean()), []
    problems = problem([4, 7]), problem([9, 2])
    for model in (ox.fully_adjacent(copy.deepcopy(plain), "conv"), plain):
        x = problems[0][0].clone().requires_grad_()
        graphs = [
            Data(x, complete_edges(b) if model is plain else e, batch=b) for _, e, b in problems
        ]
        model(*graphs)["sum"].sum().backward()
        grads.append(x.grad)
    torch.testing.assert_close(*grads)


def test_a_gradient_within_the_forward_pass_replays_the_layer():
    class Forces(Checkpointing):
        def forward(self, x, edge_index):
            return torch.autograd.grad(super().forward(x, edge_index).sum(), x)[0]

    plain, (x, edge_index, batch) = Forces().double(), problem()
    expected = with_explicit_edges(plain, batch)(x.requires_grad_(), edge_index)
    torch.testing.assert_close(ox.fully_adjacent(plain)(x, edge_index, batch=batch), expected)


def test_checkpointing_the_whole_model_and_compiling_a_checkpointed_one(compile_whole):
    plain, (x, edge_index, batch) = randomized(Checkpointing()), problem()
    model = ox.accelerate(ox.fully_adjacent(copy.deepcopy(plain)))
    explicit = with_explicit_edges(plain, batch)
    for run in (
        lambda *a, **k: checkpoint(model, *a, **k, use_reentrant=False),
        compile_whole(model),
    ):
        assert_same_training_step(
            model,
            explicit,
            lambda x, r=run: r(x, edge_index, batch=batch),
            lambda x: explicit(x, edge_index),
            x,
        )


@pytest.mark.parametrize("kind", [Chain, Checkpointing])
def test_a_layer_that_runs_eagerly_within_a_compiled_model(kind):
    class PartlyEager(kind):
        forward = torch.compiler.disable(kind.forward)

    torch.compiler.reset()
    plain, (x, edge_index, batch) = randomized(PartlyEager()), problem()
    model, explicit = ox.fully_adjacent(copy.deepcopy(plain)), with_explicit_edges(plain, batch)
    compiled = torch.compile(model, backend="eager")
    assert_same_training_step(
        model,
        explicit,
        lambda x: compiled(x, edge_index, batch=batch),
        lambda x: explicit(x, edge_index),
        x,
    )


def count_graphs(model, *args, **kwargs):
    """Compiles as users do, without fullgraph=True."""
    torch.compiler.reset()
    graphs = []
    out = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)(
        *args, **kwargs
    )
    torch.testing.assert_close(out, model(*args, **kwargs))
    return len(graphs)


class Pooling(nn.Module):
    """Its readout breaks the graph once."""

    def __init__(self):
        super().__init__()
        self.gin = STOCK["GIN"](layers=2)

    def forward(self, x, edge_index, batch):
        return pyg.global_add_pool(self.gin(x, edge_index), batch).tanh()


def test_default_compilation_gains_no_graph_break():
    plain, inputs = Pooling().double(), problem()
    model = ox.accelerate(ox.fully_adjacent(copy.deepcopy(plain)))
    assert count_graphs(model, *inputs) <= count_graphs(plain, *inputs)


@pytest.mark.parametrize(
    "name", ["GATConv", "RGCNConv bases", "FiLMConv relations", "EdgeConv deep"]
)
@pytest.mark.parametrize("change", [ox.fully_adjacent, ox.accelerate])
def test_default_compilation_gives_one_graph(name, change):
    model, (x, edge_index, batch) = change(Holder(FAST[name]()).double()), problem()
    keywords = {"batch": batch} if change is ox.fully_adjacent else {}
    assert count_graphs(model, x, edge_index, edge_inputs(model.conv, 20), **keywords) == 1


def test_default_compilation_of_a_masked_batch_gives_one_graph():
    x = torch.randn(3, 4, 5)
    assert count_graphs(ox.nn.FullyAdjacent(pyg.GCNConv(5, 5)), x, mask=x[..., 0] > 0) == 1


def replica_of(model, scale):
    """Does what DataParallel's `replicate` does, with weights that are `scale` times as large."""
    copies = {module: module._replicate_for_data_parallel() for module in model.modules()}
    for module, replica in copies.items():
        replica._former_parameters = {}
        for name, child in module._modules.items():
            setattr(replica, name, copies.get(child))
        for name, weight in module._parameters.items():
            if weight is None:
                replica._parameters[name] = None
            else:
                setattr(replica, name, replica._former_parameters.setdefault(name, weight * scale))
    return copies[model]


@pytest.mark.parametrize("name", ["GCNConv", "GATConv", "EdgeConv deep", "LEConv"])
@pytest.mark.parametrize("change", [ox.fully_adjacent, ox.accelerate, ox.nn.FullyAdjacent])
def test_a_replica_uses_its_own_weights(name, change):
    conv, (x, edge_index, batch) = randomized(FAST.get(name, lambda: pyg.LEConv(5, 6))()), problem()
    doubled = copy.deepcopy(conv)
    for weight in doubled.parameters():
        weight.data *= 2
    model = change(conv if change is ox.nn.FullyAdjacent else Holder(conv))
    args, kwargs = {
        ox.fully_adjacent: ((x, edge_index), {"batch": batch}),
        ox.accelerate: ((x, edge_index), {}),
        ox.nn.FullyAdjacent: ((x, batch), {}),
    }[change]
    model(*args, **kwargs)
    expected = doubled(x, edge_index if change is ox.accelerate else complete_edges(batch))
    torch.testing.assert_close(replica_of(model, 2)(*args, **kwargs), expected)


class LearnedPairs(nn.Module):
    def __init__(self, conv, alone):
        super().__init__()
        self.pair, self.alone = nn.Parameter(torch.randn(3).double()), alone
        self.conv = ox.nn.FullyAdjacent(conv, edge_attr=self.pair) if alone else conv

    def forward(self, x, edge_index, batch):
        if self.alone:
            return self.conv(x, batch)
        return self.conv(x, edge_index, x.new_ones(edge_index.size(1), 3))


@pytest.mark.parametrize("make", [FAST["GINEConv"], lambda: pyg.CGConv(5, 3)])
@pytest.mark.parametrize("alone", [False, True])
def test_functional_call_reaches_a_learned_edge_attr(make, alone):
    conv, (x, edge_index, batch) = make().double(), problem()
    model = LearnedPairs(copy.deepcopy(conv), alone)
    model = model if alone else ox.fully_adjacent(model, edge_attr=model.pair)
    assert set(model.state_dict()) == {"pair", *(f"conv.{key}" for key in conv.state_dict())}
    pair, edges = torch.randn(3).double().requires_grad_(), complete_edges(batch)
    outs = (
        functional_call(copy.deepcopy(model), {"pair": pair}, (x, edge_index, batch)),
        conv(x, edges, pair.expand(edges.size(1), 3)),
    )
    torch.testing.assert_close(*((out, torch.autograd.grad(out.sin().sum(), pair)) for out in outs))


@pytest.mark.parametrize("name", [name for name in FAST if " " not in name or "deep" in name])
@pytest.mark.parametrize("change", [in_all_steps, ox.accelerate])
def test_forward_mode_derivatives(name, change):
    plain, (x, edge_index, batch) = Holder(randomized(FAST[name]())).eval(), problem([2, 3])
    model, real = change(copy.deepcopy(plain)), edge_inputs(plain.conv, 20)
    keywords, theirs = {}, (edge_index, real)
    if change is in_all_steps:
        pairs = complete_edges(batch)
        keywords, theirs = {"batch": batch}, (pairs, values_of_pairs(real, pairs.size(1)))
    torch.testing.assert_close(
        jacfwd(lambda x: model(x, edge_index, real, **keywords))(x),
        torch.autograd.functional.jacobian(lambda x: plain(x, *theirs), x, vectorize=False),
    )


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit.trace")
def test_torchscript_is_right_or_refused_and_leaves_the_model_usable():
    plain, (x, edge_index, batch) = Chain(pyg.GCNConv(5, 5)).double().eval(), problem([11])
    more = torch.cat([x, x[:1]])
    accelerated = ox.accelerate(copy.deepcopy(plain))
    traced = torch.jit.trace(accelerated, (x, edge_index), check_trace=False)
    torch.testing.assert_close(traced(more, edge_index), plain(more, edge_index))

    calls = [
        (ox.fully_adjacent(copy.deepcopy(plain), single_graph=True), (x, edge_index)),
        (ox.nn.FullyAdjacent(plain.convs[0]), (x, batch)),
        (ox.nn.GCNConv(5, 5).double(), (x, edge_index)),
        (ox.nn.GPSLayer(5, None).double().eval(), (x, edge_index, batch)),
    ]
    for model, inputs in [*calls, (accelerated, (x, edge_index))]:
        before = model(*inputs)
        with pytest.raises(ValueError, match=r"torch\.export"):
            torch.jit.script(model)
        if model is not accelerated:
            with pytest.raises(ValueError, match=r"torch\.export"):
                torch.jit.trace(model, inputs)
        assert torch.equal(model(*inputs), before)


def test_the_dry_run_leaves_its_example_alone():
    class WritesBack(Holder):
        def forward(self, data):
            data.x = data.x.add_(self.conv(data.x, data.edge_index))
            return data.x

    x, edge_index, batch = problem()
    data = Data(x.clone().requires_grad_() + 0, edge_index, batch=batch)
    model = ox.fully_adjacent(WritesBack(Mean()), example=data)
    torch.testing.assert_close(model(data), x + Mean()(x, complete_edges(batch)))
