"""Layers on all pairs from one set of nodes to another, against PyG on explicit pairs."""

import copy

import pytest
import torch
import torch_geometric.nn as pyg
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from two_sets_support import Sets, aligned_sets, assert_exact, assert_same, uneven_sets

import oversquash_ext as ox
from oversquash_ext._layers import pair_tiles
from oversquash_ext.nn import FullyAdjacent

from pyg_support import FAST, make_default
from support import LAYERS, complete_edges, fewer_examples, make_layer, randomized, shuffled_batch

WITH_LOOPS = {
    "GATConv": FAST["GATConv"],
    "GATv2Conv": FAST["GATv2Conv"],
    "GATConv filled": lambda: pyg.GATConv(5, 3, 2, edge_dim=3, fill_value=2.0),
    "PointNetConv": lambda: pyg.PointNetConv(nn.Linear(8, 6)),
}
BY_ADAPTER = {
    **{
        name: FAST[name]
        for name in [
            *("SAGEConv", "SAGEConv multi", "GraphConv", "GINConv", "GINEConv", "GENConv learned"),
            *("RGCNConv", "FiLMConv relations", "FiLMConv max", "TransformerConv features"),
            *("EdgeConv", "EdgeConv mean", "EdgeConv deep", "ResGatedGraphConv mean"),
            "ResGatedGraphConv max",
        ]
    },
    "GATConv": lambda: pyg.GATConv(5, 3, 2, add_self_loops=False, edge_dim=3),
    "GATv2Conv": lambda: pyg.GATv2Conv(5, 3, 2, add_self_loops=False),
}
LOWERED = ["MFConv", "LEConv", "NNConv", "CGConv", "GeneralConv", "SimpleConv"]
WEIGHED = ["SAGEConv", "GraphConv", "GINEConv", "EdgeConv mean", "GATv2Conv"]
each_way = pytest.mark.parametrize("keep_edges", [False, True])


@pytest.fixture(autouse=True)
def _small_tiles(monkeypatch):
    monkeypatch.setitem(pair_tiles.TILE_VALUES, "cpu", 60)


def positions(layer, sets):
    return {"pos": sets.features((3, 3))} if isinstance(layer, pyg.PointNetConv) else {}


def assert_as_on_pairs(conv, sets, x, batch=None, theirs=None, **options):
    """Compares `FullyAdjacent`, which may list no pair."""
    assert_same(
        conv,
        x,
        lambda own, x: FullyAdjacent(own, max_pairs=0, **options)(x, batch or tuple(sets)),
        theirs or (lambda own, x: own(x, sets.pairs())),
    )


@each_way
@pytest.mark.parametrize("name", BY_ADAPTER)
def test_stock_layers_take_their_fast_form(name, keep_edges):
    sets = uneven_sets()
    text = assert_exact(BY_ADAPTER[name](), sets, sets.features(), keep_edges, edge_attr=0.5)
    assert "explicit edges" not in text
    assert keep_edges or "its own code" not in text


@each_way
@pytest.mark.parametrize("name", LOWERED)
def test_other_stock_layers_are_lowered(name, keep_edges):
    sets = uneven_sets()
    text = assert_exact(make_default(name), sets, sets.features(), keep_edges, edge_attr=0.5)
    assert "its own code, lowered to" in text


@each_way
@pytest.mark.parametrize("name", WEIGHED)
def test_a_pair_weighs_one_over_the_sources_of_its_graph(name, keep_edges):
    sets = uneven_sets()
    assert_exact(BY_ADAPTER[name](), sets, sets.features(), keep_edges, edge_weight="mean")


def test_weighed_pairs_reach_an_aggregation_of_groups():
    sets = uneven_sets()
    assert_exact(pyg.GraphConv(5, 6, "mul"), sets, sets.features(), edge_weight="mean")


@fewer_examples(4)
@given(
    st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1, max_size=4),
    st.sampled_from([*BY_ADAPTER, "MFConv", "LEConv"]),
    st.booleans(),
)
def test_graphs_of_any_size(sizes, name, keep_edges):
    sets = Sets(*map(shuffled_batch, zip(*sizes, strict=True)))
    layer = BY_ADAPTER[name]() if name in BY_ADAPTER else make_default(name)
    # A tensor with no more rows than the nodes have may be real.
    assert_exact(layer.eval(), sets, sets.features(), keep_edges, max_pairs=max(map(len, sets)))


@pytest.mark.parametrize("sizes", [(0, 3), (3, 0), (0, 0)])
@pytest.mark.parametrize("name", ["SAGEConv", "GATConv", "EdgeConv deep", "LEConv"])
def test_a_whole_set_may_be_empty(name, sizes):
    sets = Sets(*(torch.arange(size) // 2 for size in sizes))
    layer = BY_ADAPTER[name]() if name in BY_ADAPTER else make_default(name)
    assert_exact(layer, sets, sets.features())


def test_the_sources_of_a_graph_without_targets_reach_nothing():
    sets = uneven_sets()
    source, target = sets.features()
    source[sets.sources == 0] = torch.nan
    assert_as_on_pairs(pyg.SAGEConv(5, 6), sets, (source, target))
    # PyG pads each target's sources to the largest number of any, which an LSTM can tell.
    assert_as_on_pairs(pyg.SAGEConv(5, 6, "lstm"), sets, sets.features())


@pytest.mark.parametrize("weight", [None, "mean"])
@each_way
@pytest.mark.parametrize("name", WITH_LOOPS)
def test_self_loops_that_join_no_two_graphs(name, keep_edges, weight):
    sets = aligned_sets(3, 0) if keep_edges == (weight is None) else aligned_sets(0, 3)
    layer, chosen = WITH_LOOPS[name](), {"edge_weight": weight} if weight else {}
    assert_exact(layer, sets, sets.features(), keep_edges, positions(layer, sets), **chosen)


@pytest.mark.parametrize("name", WITH_LOOPS)
def test_self_loops_that_join_two_graphs_are_refused(name):
    sets, layer = Sets(torch.tensor([0, 0, 1]), torch.tensor([0, 1, 1])), WITH_LOOPS[name]()
    with pytest.raises(ValueError, match="add_self_loops=False"):
        assert_exact(layer, sets, sets.features(), others=positions(layer, sets))


@pytest.mark.parametrize("name", ["SAGEConv", "GraphConv", "GINConv", "GATConv", "MFConv"])
def test_the_targets_need_no_features(name):
    sets = uneven_sets()
    layer = BY_ADAPTER[name]() if name in BY_ADAPTER else make_default(name)
    size, x = tuple(map(len, sets)), (sets.features()[0], None)
    assert_as_on_pairs(layer, sets, x, theirs=lambda own, x: own(x, sets.pairs(), size=size))


def test_one_graph_needs_no_batch():
    conv, x = randomized(pyg.GATConv(5, 6)), torch.randn(4, 5).double()
    layer, pairs = FullyAdjacent(conv, single_graph=True), torch.ones(4, 3).nonzero().T
    torch.testing.assert_close(layer((x, x[1:])), conv((x, x[1:]), pairs))
    assert "same output" not in ox.explain(layer)
    torch.testing.assert_close(layer((x, None), size=(4, 3)), conv((x, None), pairs, size=(4, 3)))
    assert "all nodes of a graph get the same output" in ox.explain(layer)


@pytest.mark.parametrize(
    "make",
    [
        lambda: pyg.SAGEConv((-1, -1), 6),
        lambda: pyg.GATConv((-1, -1), 6, add_self_loops=False),
        lambda: pyg.TransformerConv((-1, -1), 6),
        lambda: pyg.ResGatedGraphConv((-1, -1), 6),
        lambda: pyg.GENConv((-1, -1), 6),
    ],
)
def test_lazy_sizes(make):
    sets, conv = uneven_sets(), make().double()
    x = sets.features((4, 7))
    out = FullyAdjacent(conv, max_pairs=0)(x, ox.Complete.between(*sets))
    torch.testing.assert_close(out, conv(x, sets.pairs()))


@pytest.mark.parametrize("self_pairs", [True, False])
@pytest.mark.parametrize("name", ["SAGEConv", "GATConv", "EdgeConv mean", "ResGatedGraphConv"])
def test_two_tensors_for_one_set(name, self_pairs):
    batch = shuffled_batch([4, 1, 6])
    sets, edges = Sets(batch, batch), complete_edges(batch, self_pairs)
    graph = ox.Complete(batch, self_pairs=self_pairs)
    assert_as_on_pairs(FAST[name](), sets, sets.features(), graph, lambda own, x: own(x, edges))


@pytest.mark.parametrize("is_one_set", [False, True])
def test_differences_far_from_the_origin_keep_their_digits(is_one_set):
    sets, conv = uneven_sets(), pyg.EdgeConv(nn.Linear(10, 6), "mean")
    sets = Sets(sets.sources, sets.sources) if is_one_set else sets
    nn.init.zeros_(conv.nn.weight[:, :5])
    x = tuple(end.float() + 1e5 for end in sets.features())
    out = FullyAdjacent(conv)(x, sets.sources if is_one_set else tuple(sets))
    torch.testing.assert_close(out, conv(x, sets.pairs()))


@each_way
def test_our_layers_take_two_sets(keep_edges):
    for name, options in LAYERS:
        if name in ("GCNConv", "GatedGraphConv", "GraphConv") or "edge_dim" in options:
            continue
        sets = aligned_sets(3, 0) if name.startswith("GAT") else uneven_sets()
        x, graph, edges = sets.features(), ox.Complete.between(*sets), sets.pairs()
        if keep_edges:
            real = sets.some_edges()
            graph = ox.EdgesAndPairs(ox.Adjacency(real, tuple(map(len, sets))), graph)
            edges = torch.cat([real, edges], 1)
        ours, theirs = make_layer(ox.nn, name, options), randomized(make_layer(pyg, name, options))
        ours.double().load_state_dict(theirs.state_dict())
        torch.testing.assert_close(ours(x, graph), theirs(x, edges), msg=f"{name} {options}")


@each_way
@pytest.mark.parametrize(
    "make",
    [
        *(ox.nn.RGCNLayer, ox.nn.RGATLayer, ox.nn.RGINLayer, ox.nn.FiLMLayer, ox.nn.RGCNConv),
        lambda *sizes: ox.nn.EdgeMLPLayer(*sizes, hidden_layers=1),
        lambda *sizes: ox.nn.GGNNLayer(5, 2),
    ],
)
def test_our_relational_layers_take_two_sets(make, keep_edges):
    sets = uneven_sets()
    real, pairs = sets.some_edges()[:, : 9 * keep_edges], sets.pairs()
    graph, types = ox.Complete.between(*sets), torch.randint(2, (real.size(1),))
    if keep_edges:
        graph = ox.EdgesAndPairs(ox.Adjacency(real, tuple(map(len, sets)), edge_type=types), graph)
    types = torch.cat([types, torch.full_like(pairs[0], keep_edges)])
    assert_same(
        make(5, 6, 2),
        sets.features(),
        lambda own, x: own(x, graph),
        lambda own, x: own(x, torch.cat([real, pairs], 1), types),
    )


def test_a_layer_of_one_set_refuses_two():
    batch = torch.tensor([0, 0, 1])
    with pytest.raises(ValueError, match="needs one set of nodes"):
        ox.nn.GCNConv(5, 6)(torch.randn(3, 5), ox.Complete.between(batch, batch.flip(0)))
    with pytest.raises(TypeError, match="GCNConv takes one set of nodes"):
        FullyAdjacent(pyg.GCNConv(5, 6))(X, BATCHES)


def test_hooks_see_the_pairs_of_two_sets():
    sets, conv, seen = uneven_sets(), randomized(pyg.SAGEConv(5, 6)), []
    x, plain = sets.features(), copy.deepcopy(conv)
    conv.register_forward_pre_hook(lambda _, args: seen.append(args[1] + 0))
    torch.testing.assert_close(FullyAdjacent(conv)(x, tuple(sets)), plain(x, sets.pairs()))
    assert seen[0].equal(sets.pairs())


def test_compiles_whole(compile_whole):
    sets, conv = aligned_sets(3, 0), randomized(FAST["GATConv"]())
    x = sets.features()
    out = compile_whole(FullyAdjacent(conv), "eager")(x, tuple(sets))
    torch.testing.assert_close(out, conv(x, sets.pairs()))


BATCHES = torch.tensor([0, 0, 1]), torch.tensor([0, 1])
X = torch.randn(3, 5), torch.randn(2, 5)


@pytest.mark.parametrize(
    ("options", "call", "message"),
    [
        ({}, (X,), "sampled together, so a prediction depends on its batch"),
        ({"self_pairs": False}, (X, BATCHES), "no meaning between two sets"),
        ({}, (X, BATCHES[::-1]), r"x\[0\] has 3 nodes, but the batch of that set has 2"),
        ({}, (X, BATCHES[0]), r"Give \(source_batch, target_batch\)"),
        ({}, (X[0], BATCHES), r"x must be \(x_source, x_target\)"),
        ({}, ((*X, X[0]), BATCHES), "a tuple x must be"),
        ({"single_graph": True}, ((X[0], None),), r"give size=\(sources, targets\)"),
    ],
)
def test_what_is_refused(options, call, message):
    with pytest.raises(ValueError, match=message):
        FullyAdjacent(pyg.SAGEConv(5, 6), **options)(*call)


def test_large_sets_list_no_pair():
    x = torch.ones(100_000, 1), torch.zeros(50_000, 1)
    layer = FullyAdjacent(pyg.SimpleConv(), single_graph=True, max_pairs=0)
    assert layer(x).equal(x[1] + 100_000)
