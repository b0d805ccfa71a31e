import copy
import inspect
import pickle

import pytest
import torch
import torch_geometric.nn as pyg

import oversquash_ext as ox

from pyg_support import FAST, STOCK, Chain, Holder, problem, ran_fast
from support import randomized


def test_explain_names_each_layer_its_method_and_its_cost():
    model = Chain(pyg.GATConv(5, 5), pyg.LEConv(5, 5), pyg.GINConv(torch.nn.Identity()))
    assert ox.explain(model) == "No layer of this model is changed."
    before = ox.explain(ox.accelerate(ox.fully_adjacent(model)))
    assert before.count("(expected: it has not run yet)") == 3
    x, edge_index, batch = problem()
    model(x.float(), edge_index, batch=batch)
    assert ox.explain(model).splitlines() == [
        "convs.0 (GATConv): accelerated",
        "  fused edge attention; cost E d",
        "convs.1 (LEConv): accelerated",
        "  its own forward (the graph has too few edges to gain)",
        "convs.2 (GINConv): fully adjacent",
        "  pool, broadcast, add the node's own term; cost n d",
    ]


@pytest.mark.parametrize("change", [ox.fully_adjacent, ox.accelerate])
def test_explain_reports_the_route_of_the_latest_call(change):
    model, (x, edge_index, batch) = change(Chain(pyg.GINConv(torch.nn.Identity()))), problem()
    keywords = {"batch": batch} if change is ox.fully_adjacent else {}
    for features, is_fast in ((x, True), (x.long(), False), (x, True)):
        model(features, edge_index, **keywords)
        assert ran_fast(model) == is_fast
        assert ("its own" in ox.explain(model).replace("node's own", "")) != is_fast


def test_explain_claims_no_call_that_failed():
    model, (x, edge_index, batch) = (
        ox.fully_adjacent(Chain(pyg.SuperGATConv(5, 5).double()), max_pairs=3),
        problem(),
    )
    with pytest.raises(ValueError, match="max_pairs"):
        model(x, edge_index, batch=batch)
    assert "has not run yet" in ox.explain(model)


def test_explain_leaves_each_modules_mode_alone():
    model = ox.fully_adjacent(STOCK["EdgeCNN"](norm="batch_norm"))
    model.convs[2].nn.norms.eval()
    before = [module.training for module in model.modules()]
    _, training, evaluation, compiled = ox.explain(model).splitlines()
    assert compiled.startswith("  under torch.compile: one tile")
    assert training.startswith("  in training: its own code, on lazy edges")
    assert evaluation.startswith("  in evaluation: messages in checkpointed tiles")
    assert [module.training for module in model.modules()] == before


MAKERS = FAST | {
    "SAGEConv rootless": lambda: pyg.SAGEConv(5, 6, root_weight=False),
    "APPNP forgetful": lambda: pyg.APPNP(2, 0.0),
    "DenseGCNConv": lambda: pyg.DenseGCNConv(5, 6),
}


@pytest.mark.parametrize("self_pairs", [True, False])
def test_explain_warns_exactly_where_all_nodes_become_equal(self_pairs):
    x, equal, warned = torch.randn(9, 5).double(), set(), set()
    for name, make in MAKERS.items():
        layer = ox.nn.FullyAdjacent(randomized(make()), self_pairs=self_pairs, single_graph=True)
        if layer.eval()(x).std(0).max() < 1e-12:
            equal.add(name)
        if "all nodes of a graph get the same output" in ox.explain(layer):
            warned.add(name)
    assert warned == equal
    assert "GCNConv" in warned


@pytest.mark.parametrize(
    ("conv", "unused"),
    [
        (pyg.FiLMConv(5, 6, 3), "lins.0, films.0, lins.2, films.2"),
        (pyg.RGCNConv(5, 6, 3), "weight[0], weight[2]"),
    ],
)
def test_explain_lists_the_other_relations(conv, unused):
    model = ox.fully_adjacent(Holder(conv), edge_type=1)
    assert ox.explain(model).endswith(f"zero: {unused}")
    assert "unused" not in ox.explain(ox.fully_adjacent(ox.restore(model), keep_edges=True))


def fingerprint(model):
    return [
        (type(part), sorted(vars(part)), len(part._forward_pre_hooks), len(part._forward_hooks))
        for part in model.modules()
    ]


@pytest.mark.parametrize(
    "changes", [[ox.fully_adjacent], [ox.accelerate], [ox.accelerate, ox.fully_adjacent]]
)
@pytest.mark.parametrize(
    "clone", [lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_restore_leaves_no_trace(changes, clone):
    model, (x, edge_index, batch) = STOCK["GIN"]().double(), problem()
    before, expected = fingerprint(model), model(x, edge_index)
    for change in changes:
        change(model)
    changed = model(x, edge_index, batch=batch)
    restored = clone(model)
    assert ox.restore(restored) is restored
    assert fingerprint(restored) == before
    assert torch.equal(restored(x, edge_index), expected)
    assert b"oversquash" not in pickle.dumps(restored)
    if restored is model:
        for change in changes:
            change(model)
    assert torch.equal(model(x, edge_index, batch=batch), changed)


@pytest.mark.parametrize("change", [ox.fully_adjacent, ox.accelerate])
def test_a_changed_layer_keeps_its_signature(change):
    model = Chain()
    before = inspect.signature(model.convs[1].forward)
    assert inspect.signature(change(model).convs[1].forward) == before


def test_restoring_a_part_of_a_changed_model_is_refused():
    with pytest.raises(ValueError, match="larger model"):
        ox.restore(ox.fully_adjacent(Chain()).convs)
