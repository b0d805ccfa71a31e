"""`edge_weight="mean"`, against PyG on listed pairs with listed weights."""

import copy
import inspect
import itertools

import pytest
import torch
import torch_geometric.nn as pyg
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import oversquash_ext as ox
from oversquash_ext._convert.adapters.aggregations import refuse_unweighable

import plain_relational
from pyg_support import (
    FAST,
    Holder,
    Weighed,
    edge_inputs,
    edges_within,
    mlp,
    pna,
    ran_fast,
    values_of_pairs,
)
from support import (
    assert_same_training_step,
    assert_same_with_gradients,
    complete_edges,
    fewer_examples,
    randomized,
    shuffled_batch,
)

BOTH_WAYS = {
    **{
        name: FAST[name]
        for name in [
            *("GCNConv", "GCNConv improved", "GCNConv raw", "SGConv", "APPNP", "APPNP raw"),
            *("TAGConv", "TAGConv raw", "GraphConv", "GatedGraphConv", "SAGEConv", "GINConv"),
            *("RGCNConv", "RGCNConv bases", "RGCNConv blocks", "FastRGCNConv", "GENConv multi"),
            *("FiLMConv", "FiLMConv relations", "FiLMConv network", "FiLMConv max"),
        ]
    },
    "GCNConv no loops": lambda: pyg.GCNConv(5, 6, add_self_loops=False),
    "GCNConv plain sum": lambda: pyg.GCNConv(5, 6, normalize=False),
    "GraphConv mean": lambda: pyg.GraphConv(5, 6, "mean"),
    "GatedGraphConv min": lambda: pyg.GatedGraphConv(6, 2, "min"),
    "SAGEConv list": lambda: pyg.SAGEConv(5, 6, ["sum", "mean", "min"]),
    "FiLMConv tiles": lambda: pyg.FiLMConv(5, 6, 2, act=nn.Softplus(), aggr="sum"),
}
PAIRS_ALONE = {
    **{name: FAST[name] for name in ["ChebConv", "ChebConv raw", "GINEConv", "GINEConv plain"]},
    "SGConv mean": FAST["SGConv no loops"],
    "GraphConv var": lambda: pyg.GraphConv(5, 6, "var"),
}
LAYERS = {**BOTH_WAYS, **PAIRS_ALONE}
CASES = [*itertools.product(LAYERS, [False]), *itertools.product(BOTH_WAYS, [True])]
each_way = pytest.mark.parametrize(
    ("keep_edges", "self_pairs"), list(itertools.product([False, True], repeat=2))
)


def listed(batch, edges, keep_edges, self_pairs, weight="mean"):
    """The real edges that stay, the pairs, and the pairs' weights."""
    pairs = complete_edges(batch, self_pairs)
    sizes = batch.bincount()[batch[pairs[1]]].double()
    weights = 1 / sizes if weight == "mean" else torch.full_like(sizes, weight)
    return edges if keep_edges else edges[:, :0], pairs, weights


def on_listed_pairs(conv, others, edges, pairs, weights, relation):
    """Returns a PyG layer that weighs the listed pairs, and a function that runs it."""
    if isinstance(conv, pyg.FastRGCNConv):  # It does not call its aggregation module.
        conv, state = pyg.RGCNConv(5, 6, 3).double(), conv.state_dict()
        conv.load_state_dict(state)
    kept = {name: value[: edges.size(1)] for name, value in others.items()}
    added = values_of_pairs(others, pairs.size(1), edge_attr=0.0, edge_type=relation)
    inputs = {name: torch.cat([kept[name], added[name]]) for name in others}
    weights = torch.cat([kept.get("edge_weight", weights.new_ones(edges.size(1))), weights])
    if "edge_weight" in inspect.signature(conv.forward).parameters:
        inputs["edge_weight"] = weights
    else:
        count = getattr(conv, "num_relations", 1)
        calls = (
            [weights[inputs["edge_type"] == r] for r in range(count)] if count > 1 else [weights]
        )
        conv.aggr_module = Weighed([conv.aggr] if isinstance(conv.aggr, str) else conv.aggr, calls)
    model = Holder(conv)
    return model, lambda x: model(x, torch.cat([edges, pairs], 1), inputs)


def check(conv, keep_edges, self_pairs, sizes=(4, 1, 0, 6), real_weights=True, **options):
    ours, weight = options.get("ours", conv), options.get("weight", "mean")
    batch = shuffled_batch(sizes)
    x, edges = torch.randn(len(batch), 5).double(), edges_within(batch)
    others = edge_inputs(randomized(conv), edges.size(1))
    if not real_weights:
        others.pop("edge_weight", None)
    ours.double().load_state_dict(conv.state_dict())
    model = ox.fully_adjacent(
        Holder(copy.deepcopy(ours)),
        "conv",
        edge_weight=weight,
        keep_edges=keep_edges,
        self_pairs=self_pairs,
        max_pairs=options.get("max_pairs", 0),
    )
    relation = getattr(conv, "num_relations", 1) - 1 if keep_edges else 0
    parts = listed(batch, edges, keep_edges, self_pairs, weight)
    plain, run_plain = on_listed_pairs(conv, others, *parts, relation)
    run = options.get("call", lambda model: model)(model)
    assert_same_training_step(
        model, plain, lambda x: run(x, edges, others, batch=batch), run_plain, x
    )
    assert ran_fast(model)


@pytest.mark.parametrize("self_pairs", [True, False])
@pytest.mark.parametrize(("name", "keep_edges"), CASES)
def test_each_layer(name, keep_edges, self_pairs):
    check(LAYERS[name](), keep_edges, self_pairs)


@pytest.mark.parametrize("real_weights", [True, False])
@pytest.mark.parametrize("self_pairs", [True, False])
@pytest.mark.parametrize("name", ["GCNConv improved", "GCNConv raw", "TAGConv", "GraphConv"])
def test_a_number_beside_the_real_edges(name, self_pairs, real_weights):
    check(LAYERS[name](), True, self_pairs, real_weights=real_weights, weight=0.3)


@fewer_examples(4)
@given(
    st.sampled_from(CASES),
    st.booleans(),
    st.lists(st.integers(1, 7), min_size=2, max_size=4).map(lambda sizes: [*sizes, 3]),
    st.booleans(),
)
def test_any_graphs(case, self_pairs, sizes, real_weights):
    check(LAYERS[case[0]](), case[1], self_pairs, sizes, real_weights)


@each_way
@pytest.mark.parametrize(
    "make",
    [
        lambda package: package.GCNConv(5, 6, improved=True),
        lambda package: package.SAGEConv(5, 6),
        lambda package: package.GINConv(mlp(5, 6)),
        lambda package: package.GatedGraphConv(6, 2),
        lambda package: package.RGCNConv(5, 6, 3),
        lambda package: package.FiLMConv(5, 6, 3),
    ],
)
def test_our_twins_without_real_weights(make, keep_edges, self_pairs):
    check(make(pyg), keep_edges, self_pairs, real_weights=False, ours=make(ox.nn))


@pytest.mark.parametrize(
    ("name", "keep_edges", "self_pairs"),
    [
        ("GCNConv", True, True),
        ("GCNConv improved", False, False),
        ("GraphConv", False, True),
        ("SAGEConv list", True, False),
    ],
)
def test_compiled(name, keep_edges, self_pairs, compile_whole):
    check(LAYERS[name](), keep_edges, self_pairs, call=compile_whole)


@pytest.mark.parametrize("self_pairs", [True, False])
@pytest.mark.parametrize("name", ["GCNConv", "GraphConv"])
def test_the_real_weights_get_their_gradient(name, self_pairs):
    conv, batch = randomized(LAYERS[name]()), shuffled_batch([4, 6])
    edges = edges_within(batch)
    edges = edges[:, edges[0] != edges[1]]  # PyG gives a gradient to a loop that it overwrites.
    _, pairs, weights = listed(batch, edges, True, self_pairs)
    model = Holder(copy.deepcopy(conv))
    ox.fully_adjacent(model, edge_weight="mean", keep_edges=True, self_pairs=self_pairs)
    assert_same_with_gradients(
        lambda x, real: model(x, edges, {"edge_weight": real[:, None]}, batch=batch),
        lambda x, real: conv(x, torch.cat([edges, pairs], 1), torch.cat([real, weights])),
        [torch.randn(10, 5).double(), torch.rand(edges.size(1)).double()],
    )


@each_way
@pytest.mark.parametrize("name", ["GCNConv", "GraphConv", "GINConv"])
def test_a_large_graph_stays_in_range_in_16_bits(name, keep_edges, self_pairs):
    conv = pyg.GINConv(nn.Linear(5, 6)) if name == "GINConv" else LAYERS[name]()
    options = {"keep_edges": keep_edges, "self_pairs": self_pairs, "single_graph": True}
    model = ox.fully_adjacent(Holder(conv), edge_weight="mean", **options)
    x, edges = torch.rand(20_000, 5) + 30, torch.tensor([[0, 1], [1, 0]])
    wide = model(x, edges)
    error = model.half()(x.half(), edges) - wide
    assert error.abs().max() < 0.01 * wide.abs().max()


RELATIONAL = {
    "GGNN": lambda: ox.nn.GGNNLayer(5, 3),
    "R-GCN": lambda: ox.nn.RGCNLayer(5, 6, 3, activation="tanh"),
    "R-GIN": lambda: ox.nn.RGINLayer(5, 6, 3, activation="tanh"),
    "FiLM": lambda: ox.nn.FiLMLayer(5, 6, 3, activation="leaky_relu"),
    "MLP0": lambda: ox.nn.EdgeMLPLayer(5, 6, 3, activation="gelu"),
    "MLP1": lambda: ox.nn.EdgeMLPLayer(5, 6, 3, hidden_layers=1, activation="tanh"),
}


@each_way
@pytest.mark.parametrize("name", RELATIONAL)
def test_the_papers_layers(name, keep_edges, self_pairs, monkeypatch):
    layer, batch = randomized(RELATIONAL[name]()), shuffled_batch([4, 1, 6])
    x, edges, types = torch.randn(11, 5).double(), edges_within(batch), torch.randint(3, (20,))
    kept, pairs, of_pairs = listed(batch, edges, keep_edges, self_pairs)
    graph = plain_relational.by_type(kept, types[: kept.size(1)], 3)
    weights = [of_pairs.new_ones(own.size(1)) for own in graph]
    graph[2], weights[2] = torch.cat([graph[2], pairs], 1), torch.cat([weights[2], of_pairs])

    def weighed_sum(layer, h, graph, message):
        total = 0
        for r, (u, v) in enumerate(graph):
            rows, shares = message(r, u, v), weights[r]
            if name == "R-GCN":
                rows = h[u] @ layer.weight[r]
                shares = shares / (h.new_zeros(11).index_add(0, v, shares)[v] + 1e-7)
            total = total + h.new_zeros(11, rows.size(1)).index_add(0, v, shares[:, None] * rows)
        return total

    monkeypatch.setattr(plain_relational, "_summed", weighed_sum)
    options = {"keep_edges": keep_edges, "self_pairs": self_pairs, "edge_type": 2}
    model = ox.fully_adjacent(Holder(copy.deepcopy(layer)), edge_weight="mean", **options)
    assert_same_training_step(
        model,
        Holder(layer),
        lambda x: model(x, edges, {"edge_type": types}, batch=batch),
        lambda x: plain_relational.plain_layer(layer, x, graph),
        x,
    )


DENSE = {
    "GCN": (lambda: pyg.DenseGCNConv(5, 6), {}),
    "GCN improved": (lambda: pyg.DenseGCNConv(5, 6, improved=True), {}),
    "GCN no loops": (lambda: pyg.DenseGCNConv(5, 6), {"add_loop": False}),
    "GIN": (lambda: pyg.DenseGINConv(nn.Linear(5, 6), 0.3), {}),
    "GraphConv": (lambda: pyg.DenseGraphConv(5, 6), {}),
    "GraphConv max": (lambda: pyg.DenseGraphConv(5, 6, "max"), {}),
    "GraphConv mean": (lambda: pyg.DenseGraphConv(5, 6, "mean"), {}),
    "SAGE mean": (lambda: pyg.DenseSAGEConv(5, 6), {}),
}


class DenseHolder(Holder):
    def forward(self, x, adj, mask, options):
        return self.conv(x, adj, mask, **options)


@pytest.mark.parametrize("self_pairs", [True, False])
@pytest.mark.parametrize("name", DENSE)
def test_dense_layers(name, self_pairs):
    make, options = DENSE[name]
    plain = randomized(DenseHolder(make()))
    model = ox.fully_adjacent(copy.deepcopy(plain), edge_weight="mean", self_pairs=self_pairs)
    mask = torch.tensor([[1, 0, 1, 1], [0, 1, 0, 0], [1, 1, 1, 1]]).bool()
    adj = (mask[:, :, None] & mask[:, None, :]).double() * (1 - (not self_pairs) * torch.eye(4))
    if "mean" not in name:  # Equal weights leave a mean as it is. PyG's would clamp their total.
        adj = adj / mask.sum(1)[:, None, None]
    assert_same_training_step(
        model,
        plain,
        lambda x: model(x, torch.rand_like(adj), mask, options),
        lambda x: plain(x, adj, mask, options),
        torch.randn(3, 4, 5).double(),
    )
    assert ran_fast(model)


@pytest.mark.parametrize(
    "make",
    [
        lambda: pyg.SAGEConv(5, 6, "median"),
        lambda: pyg.SAGEConv(5, 6, ["mean", "std"]),
        lambda: pyg.GENConv(5, 6),
        lambda: pyg.RGCNConv(5, 6, 3, aggr="mul"),
        lambda: ox.nn.RGATLayer(5, 6),
    ],
)
def test_other_aggregations_refuse(make):
    with pytest.raises(ValueError, match=r"edge_weight='mean' has no meaning.*out edge_weight"):
        ox.fully_adjacent(Holder(make()), edge_weight="mean")


def test_any_layer_is_judged_by_its_aggregation_module():
    class Own(pyg.aggr.SumAggregation):
        pass

    for aggr in ("add", "mean", ["max", pyg.aggr.MinAggregation()]):
        refuse_unweighable(pyg.SimpleConv(aggr))
    for layer in (pna(), pyg.SimpleConv(Own()), pyg.SimpleConv(["sum", "softmax"])):
        with pytest.raises(ValueError, match="aggr='sum', 'mean', 'max', 'min'"):
            refuse_unweighable(layer)


@pytest.mark.parametrize("edge_attr", [None, 0.5])
@pytest.mark.parametrize("name", ["GINEConv", "GINEConv plain", "GENConv learned"])
def test_kept_edges_keep_their_features(name, edge_attr):
    conv, batch = randomized(FAST[name]()), shuffled_batch([4, 1, 6])
    edges, pairs = edges_within(batch), complete_edges(batch)
    real = edge_inputs(conv, 20)
    added = values_of_pairs(real, pairs.size(1), edge_attr=edge_attr or 0.0)
    features = torch.cat([real["edge_attr"], added["edge_attr"]])
    model = ox.fully_adjacent(Holder(copy.deepcopy(conv)), keep_edges=True, edge_attr=edge_attr)
    assert_same_training_step(
        model,
        Holder(conv),
        lambda x: model(x, edges, real, batch=batch),
        lambda x: conv(x, torch.cat([edges, pairs], 1), features),
        torch.randn(11, 5).double(),
    )
