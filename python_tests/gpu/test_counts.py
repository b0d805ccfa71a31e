"""Launches, and waits of the host, in a forward and backward pass on the stand-in device."""

import copy
import re

import pytest
import torch
import torch_geometric.nn as pyg

import oversquash_ext as ox
from oversquash_ext.experiments._relational.config import NAMES
from oversquash_ext.experiments.tu._config import MODELS
from oversquash_ext.training._stepper import Stepper

from every_op import sound_calls
from gpu_support import Problem, needs_stand_in, rings, step
from pyg_support import FAST, STOCK, Chain, Holder, pna
from relational_support import write_molecules, write_programs
from run_support import succeed, toy_tables, write_tables
from support import ROOT

stand_in = pytest.importorskip("stand_in", reason="runs on the stand-in device")
pytestmark = needs_stand_in


def logged_step(*arguments, **keywords):
    with stand_in.logged() as log:
        step(*arguments, **keywords)
    return log


def test_the_log_sees_launches_and_each_kind_of_wait():
    x = torch.ones(3, device="cuda")
    waits = [x.tolist, x.nonzero, lambda: x[x > 0], lambda: x[[0]], lambda: torch.ones(3).cuda()]
    for wait in [*waits, lambda: torch.ones(3).cuda(non_blocking=True), torch.cuda.synchronize]:
        with stand_in.logged() as log:
            wait()
        assert len(log.wait) == 1
    graph = ox.Complete.from_sizes([600]).cuda()
    with stand_in.logged() as log:
        ox.ops.aggregate(torch.ones(600, device="cuda").exp().view(-1, 1), graph)
    assert (log.launch, log.wait) == (["fill_", "exp", *["ours.aggregate_complete"] * 2], [])


@pytest.mark.parametrize("method", ["sort", "tiles"])
def test_two_sets_take_one_wait_to_build_and_the_launches_of_one_set(gat_method, method):
    gat_method(method)
    sources, targets = torch.tensor([[2, 0, 0, 3], [1, 0, 2, 2]]).cuda()
    with stand_in.logged() as log:
        between = ox.Complete.between(sources, targets)
    assert log.wait == ["event"]
    x = torch.randn(4, 2, 8).cuda().requires_grad_()

    def run(graph):
        with stand_in.logged() as log:
            out = ox.ops.gat_attention(x, x[..., 0], x[..., 1], graph)
            out = ox.ops.film_sum(*[ox.ops.dot_attention(out, x, x, graph)[:, 0]] * 3, graph)
            torch.autograd.grad(out, x, out)
        return log.launch, log.wait

    assert run(between) == run(ox.Complete(sources))
    with stand_in.capturing():
        out = ox.ops.dot_attention(x, x, x, between)
        torch.autograd.grad(out, x, out, create_graph=True)[0].sum().backward()


LAYERS = FAST | {
    "PNAConv many towers": lambda: pna(["mean", "max"], towers=10),
    "PNAConv divided": lambda: pna(["mean", "max"], towers=5, divide_input=True),
    "EdgeConv linear mean": lambda: pyg.EdgeConv(torch.nn.Linear(10, 6), "mean"),
    "FastRGCNConv many": lambda: pyg.FastRGCNConv(5, 6, 40),
    "RGCNConv one": lambda: pyg.RGCNConv(5, 6, 1),
}


@pytest.mark.parametrize("name", LAYERS)
def test_an_accelerated_layer_launches_no_more_than_pygs_and_waits_at_most_once(name):
    plain = Holder(LAYERS[name]()).cuda()
    model = ox.accelerate(copy.deepcopy(plain))
    for given in (Problem(plain.conv), Problem(plain.conv).without_weights()):
        ours, theirs = (
            logged_step(m, given.x, given.edge_index, given.others) for m in (model, plain)
        )
        assert len(ours.launch) <= len(theirs.launch), (ours.launch, theirs.launch)
        if not any(kernel.startswith("ours.") for kernel in ours.launch):  # It ran PyG's code.
            assert "too few edges to gain" in ox.explain(model)
        else:
            assert ours.wait == ["event"]
            with stand_in.capturing():
                step(model, given.x, given.graph, given.others_of_graph)


@pytest.mark.parametrize("self_pairs", [True, False])
@pytest.mark.parametrize("name", FAST)
def test_a_fully_adjacent_layer_waits_once_for_a_batch_and_never_for_a_complete(name, self_pairs):
    model = ox.fully_adjacent(Holder(FAST[name]()), "conv", self_pairs=self_pairs).cuda()
    given = Problem(model.conv, (3, 0, 7))
    inputs = given.x, given.edge_index, given.others
    assert logged_step(model, *inputs, batch=given.batch).wait == ["event"]
    pairs = ox.Complete(given.batch, self_pairs=self_pairs)
    assert logged_step(model, *inputs, batch=pairs).wait == []
    with stand_in.capturing():
        step(model, *inputs, batch=pairs)


def test_a_wrong_built_batch_is_reported_without_a_wait():
    model, (x, edge_index, batch) = ox.fully_adjacent(Chain()).cuda(), rings([4, 7])
    wrong, right = ox.Complete(batch.flip(0)), ox.Complete(batch)
    with stand_in.lagging():
        assert logged_step(model, x, edge_index, batch=wrong).wait == []
    with pytest.raises(ValueError, match="joins two graphs"):
        model(x, edge_index, batch=right)
    assert model(x, edge_index, batch=right).isfinite().all()


class Typed(Chain):
    def forward(self, x, edge_index, edge_type):
        for conv in self.convs:
            x = conv(x, edge_index, edge_type)
        return x


class Blocks(Chain):
    def forward(self, x, edge_index, batch):
        for block in self.convs:
            x = block(x, edge_index, batch)
        return x


@pytest.mark.parametrize(
    "options", [{}, {"layer": "convs.0"}, {"layer": ["convs.1", "convs.2"]}, {"keep_edges": True}]
)
@pytest.mark.parametrize("name", ["GCN", "GIN", "GAT", "GraphSAGE", "RGCNConv", "RGATLayer"])
def test_a_model_with_both_changes_waits_once(name, options):
    x, edge_index, batch = rings([4, 7])
    inputs, types = [x, edge_index], None
    if name in STOCK:
        model = STOCK[name]()
    else:
        kind = pyg.RGCNConv if name == "RGCNConv" else ox.nn.RGATLayer
        model, types = Typed(*(kind(5, 5, 3) for _ in range(3))), edge_index[0] % 2
        inputs.append(types)
    model = ox.fully_adjacent(ox.accelerate(model), **options).cuda()
    assert logged_step(model, *inputs, batch=batch).wait == ["event"]
    built = [x, ox.Adjacency(edge_index, 11, edge_type=types), None][: len(inputs)]
    pairs = ox.Complete(batch)
    assert logged_step(model, *built, batch=pairs).wait == []
    with stand_in.capturing():
        step(model, *built, batch=pairs)


class Dropping(Chain):
    def forward(self, x, edge_index):
        for place, conv in enumerate(self.convs):
            x = conv(x, edge_index[:, place:])
        return x


def test_a_model_with_a_graph_for_each_layer_waits_once_from_its_second_pass():
    layers = (pyg.SAGEConv(5, 5) for _ in range(4))
    model, (x, edge_index, _) = ox.accelerate(Dropping(*layers)).cuda(), rings([4, 7])
    assert [len(logged_step(model, x, edge_index).wait) for _ in range(3)] == [2, 1, 1]
    edge_index[0, -1] = 11
    with pytest.raises(IndexError, match="holds 11"):
        model(x, edge_index)


def test_a_cached_layer_is_captured_once_it_has_sorted_its_cache():
    model = ox.accelerate(Chain(pyg.GCNConv(5, 5, cached=True))).cuda()
    x, edge_index, _ = rings([4, 7])
    graph = ox.Adjacency(edge_index, 11)
    filling, sorting = (step(model, x, graph) for _ in range(2))
    with stand_in.capturing():
        captured = step(model, x, graph)
    torch.testing.assert_close([sorting, captured], [filling] * 2)


def test_the_docs_launches():
    page = (ROOT / "docs/install.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `(\w+)` \| (\d+) \| (\d+) \| \d+ \|$", page, re.MULTILINE)
    assert len(rows) == 7
    for name, accelerated, adjacent in rows:
        given = Problem(FAST[name]()).without_weights()
        inputs = given.x, given.edge_index, given.others
        model = ox.accelerate(Holder(FAST[name]())).cuda()
        assert len(logged_step(model, *inputs).launch) <= int(accelerated), name
        model = ox.fully_adjacent(Holder(FAST[name]()), "conv").cuda()
        assert len(logged_step(model, *inputs, batch=given.batch).launch) <= int(adjacent), name


def test_inference_mode_waits_once_too():
    model = ox.fully_adjacent(ox.accelerate(STOCK["GCN"]())).cuda()
    with torch.inference_mode():
        x, edge_index, batch = rings([4, 7])
        with stand_in.logged() as log:
            model(x, edge_index, batch=batch)
    assert log.wait == ["event"]


def test_gps_blocks_share_one_wait():
    blocks = Blocks(*(pyg.GPSConv(5, pyg.GCNConv(5, 5)) for _ in range(3)))
    model, (x, edge_index, batch) = ox.accelerate(blocks).cuda(), rings([4, 7])
    log = logged_step(model, x, edge_index, batch)
    assert (log.wait, log.launch.count("ours.sort_keys")) == (["event"], 2)
    graphs = ox.Adjacency(edge_index, 11), ox.Complete(batch)
    with stand_in.capturing():
        step(model, x, *graphs)


def test_one_graph_and_padded_graphs():
    layer = ox.nn.FullyAdjacent(pyg.GATConv(5, 5), single_graph=True).cuda()
    x = torch.randn(3, 4, 5, device="cuda")
    with stand_in.capturing():
        step(layer, x)
        step(layer, x[0])
    assert logged_step(layer, x, mask=x[..., 0] > 0).wait == ["event"]


@pytest.mark.parametrize(
    "name", ["GGNNLayer", "RGCNLayer", "RGINLayer", "FiLMLayer", "EdgeMLPLayer"]
)
def test_relational_layers_take_one_product_however_many_relations(name):
    x, edge_index, _ = rings([40] * 4)
    launches = []
    for relations in (2, 20):
        sizes = (5, relations) if name == "GGNNLayer" else (5, 5, relations)
        options = {"hidden_layers": 1} if name == "EdgeMLPLayer" else {}
        layer = getattr(ox.nn, name)(*sizes, **options).cuda()
        graph = ox.Adjacency(edge_index, len(x), edge_type=edge_index[0] % relations)
        with stand_in.capturing():
            step(layer, x, graph)
        assert not graph._cache, "what a capture builds holds nothing until a replay"
        log = logged_step(layer, x, graph)
        assert log.wait == []
        launches.append(log.launch)
    assert launches[0] == launches[1]


@pytest.mark.parametrize("dim_size", [None, 50])
@pytest.mark.parametrize("segments", [1, 50])
def test_scatter_sum_takes_three_launches(segments, dim_size):
    src = torch.randn(5000, 8, device="cuda", requires_grad=True)
    index = torch.randint(segments, (5000,), device="cuda")
    with stand_in.logged() as log:
        out = ox.ops.scatter_sum(src, index, 0, dim_size=dim_size)
        torch.autograd.grad(out, src, out.detach())
    assert (log.launch, log.wait) == (["ours.sort_keys", *["ours.aggregate"] * 2], ["event"])


@pytest.fixture
def steps_of(monkeypatch, tmp_path):
    """Runs a command on the device, and returns the log of each step but a training's first."""
    logs, original = [], Stepper.step

    def logged(stepper, batches):
        with stand_in.logged() as log:
            sums = original(stepper, batches)
        logs.extend([log] * hasattr(stepper, "has_stepped"))
        stepper.has_stepped = True
        return sums

    def run(*flags):
        succeed(*flags, "--device", "cuda", "--out", tmp_path / "run")
        assert logs
        assert [log.wait for log in logs if len(log.wait) > 1] == []
        return logs

    monkeypatch.setattr(Stepper, "step", logged)
    return run


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        *((name, ["--fa"]) for name in NAMES),
        ("rgcn", ["--ablation", "fa-50"]),
        ("rgcn", ["--fa", "--precision", "float16"]),
    ],
)
def test_a_qm9_step(steps_of, tmp_path, model, flags):
    data = write_molecules(tmp_path / "data", 120)
    size = ["--preset", "paper", "--width", 16, "--epochs", 2]
    logs = steps_of("qm9", "--data", data, "--model", model, "--target", "U0", *size, *flags)
    if (model, flags) == ("rgcn", ["--fa"]):
        assert max(len(log.launch) for log in logs) <= 300


@pytest.mark.parametrize("model", NAMES)
def test_a_varmisuse_step(steps_of, tmp_path, model):
    data = write_programs(tmp_path / "data")
    steps_of("varmisuse", "--data", data, "--model", model, "--fa", "--preset", "smoke")


@pytest.mark.parametrize("model", [*MODELS, "sage --aggregation sum"])
def test_a_tu_step(steps_of, tmp_path, model):
    data, fa = write_tables(tmp_path / "data", toy_tables()), ["--fa"] * (model != "nostruct")
    steps_of("tu", "--data", data, "--model", *model.split(), *fa, "--preset", "smoke")


@pytest.mark.parametrize("batch_size", [2, 64])
@pytest.mark.parametrize("kind", ["gcn", "gin", "gat", "ggnn"])
def test_a_tree_step(steps_of, kind, batch_size):
    size = ["--depth", 2, "--preset", "smoke", "--batch-size", batch_size]
    logs = steps_of("tree", "--type", kind, *size)
    assert all(log.wait for log in logs)


def test_a_step_of_each_variant_in_compare(steps_of, tmp_path):
    data = write_tables(tmp_path / "data", toy_tables(attributes=True))
    steps_of("compare", "--data", data, "--epochs", 2, "--layers", 2, "--width", 8, "--seeds", 2)


def test_exactly_the_ops_that_read_back_are_kept_out_of_cuda_graphs():
    for name, calls in sound_calls(torch.device("cuda")).items():
        op = getattr(torch.ops.oversquash_ext, name).default
        with stand_in.logged() as log:
            for arguments in calls:
                op(*arguments.values())
        assert calls
        assert bool(log.wait) == (torch.Tag.cudagraph_unsafe in op.tags), name


def test_a_capture_that_would_wait_names_the_way_out():
    model, (x, edge_index, _) = ox.accelerate(STOCK["GCN"]()).cuda(), rings([4, 7])
    with stand_in.capturing(), pytest.raises(RuntimeError, match="before the capture"):
        model(x, edge_index)
