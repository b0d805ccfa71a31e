import itertools
import pickle

import networkx as nx
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.transforms import Compose

import oversquash_ext as ox
from oversquash_ext import rewiring

from topology_support import (
    as_networkx,
    batched,
    plain_curvature,
    plain_gap,
    small_batches,
    small_graphs,
    tensors,
)

METHODS = {"fosr": rewiring.FoSR, "sdrf": rewiring.SDRF, "expander": rewiring.Expander}
each_method = pytest.mark.parametrize("name", METHODS)
BOTTLENECKS = {
    "barbell": nx.barbell_graph(8, 0),
    "tree": nx.balanced_tree(3, 3),
    "caves": nx.connected_caveman_graph(5, 6),
}


def rewired(name, graph, *args, **options):
    result = getattr(rewiring, name)(*tensors(graph), *args, **options)
    return as_networkx(result.edge_index, len(graph))


def least_curvature(graph):
    return min(plain_curvature(graph, *edge) for edge in graph.edges)


def new_edges(before, after):
    return [edge for edge in after.edges if not before.has_edge(*edge)]


@pytest.mark.parametrize("graph", BOTTLENECKS.values(), ids=BOTTLENECKS)
def test_fosr_widens_the_gap_more_than_random_edges_do(graph):
    random, by_chance = np.random.default_rng(0), []
    for _ in range(20):
        pairs = random.choice(list(nx.non_edges(graph)), 5, replace=False)
        by_chance.append(plain_gap(nx.Graph([*graph.edges, *pairs.tolist()])))
    gap = plain_gap(rewired("fosr", graph, 5))
    assert gap > 2 * plain_gap(graph)
    assert gap > np.mean(by_chance)


@pytest.mark.parametrize("seed", range(4))
def test_fosr_adds_the_pair_that_the_exact_eigenvector_chooses(seed):
    graph = nx.connected_watts_strogatz_graph(20, 4, 0.2, seed=seed)
    for count in (1, 2, 3):
        before = rewired("fosr", graph, count - 1, power_steps=3000)
        x = np.linalg.eigh(nx.normalized_laplacian_matrix(before).toarray())[1][:, 1]
        y = [x[node] / (1 + before.degree[node]) ** 0.5 for node in before]
        [(u, v)] = new_edges(before, rewired("fosr", graph, count, power_steps=3000))
        assert y[u] * y[v] == pytest.approx(min(y[a] * y[b] for a, b in nx.non_edges(before)))


def test_fosr_joins_components_and_isolated_nodes():
    graph = nx.disjoint_union_all([nx.cycle_graph(6), nx.complete_graph(5), nx.empty_graph(1)])
    assert nx.is_connected(rewired("fosr", graph, 2, power_steps=200))


@pytest.mark.parametrize("graph", BOTTLENECKS.values(), ids=BOTTLENECKS)
def test_sdrf_lifts_the_least_curvature(graph):
    assert least_curvature(rewired("sdrf", graph, 30)) > least_curvature(graph) + 0.2


@given(small_graphs)
def test_each_sdrf_step_is_the_best_support_for_a_worst_edge(graph):
    def support(before, i, j):
        rows, columns = {*before[i], i} - {*before[j]} | {i}, {*before[j], j} - {*before[i]} | {j}
        pairs = itertools.product(rows - {j}, columns - {i})
        return {
            frozenset(pair): plain_curvature(nx.Graph([*before.edges, pair]), i, j)
            for pair in pairs
            if not before.has_edge(*pair)
        }

    steps = [rewired("sdrf", graph, count, tau=1e9) for count in range(4)]
    for before, after in itertools.pairwise(steps):
        options = [(plain_curvature(before, *e), support(before, *e)) for e in before.edges]
        options = [option for option in options if option[1]]
        added = list(map(frozenset, new_edges(before, after)))
        assert len(added) == bool(options)
        assert not options or any(
            outcomes.get(added[0], -9) > max(outcomes.values()) - 1e-9
            for curvature, outcomes in options
            if curvature < min(option[0] for option in options) + 1e-9
        )


def test_sdrf_draws_by_the_softmax():
    """The middle edge of a path of four gains 1 from the 4-cycle, and 5/6 from either triangle."""
    path = nx.path_graph(4)
    draws = [
        rewired("sdrf", nx.relabel_nodes(path, {0: 2, 2: 0}), 1, tau=6, seed=s) for s in range(300)
    ]
    closed = np.mean([graph.has_edge(2, 3) for graph in draws])
    assert closed == pytest.approx(np.e / (np.e + 2), abs=0.08)


def test_sdrf_removes_the_most_curved_edges_with_their_attributes():
    graph = nx.barbell_graph(6, 0)
    edge_index, nodes = tensors(graph)
    data = Data(edge_index=edge_index, edge_attr=edge_index.T.float() + 1, num_nodes=nodes)
    result = rewiring.SDRF(3, remove_above=0.5)(data)
    after, is_old = as_networkx(result.edge_index, nodes), result.edge_type == 0
    removed = new_edges(after, graph)
    assert len(removed) == 3
    assert all(plain_curvature(graph, *edge) > 0.5 for edge in removed)
    assert nx.is_connected(after)
    assert torch.equal(result.edge_attr[is_old], result.edge_index.T[is_old] + 1.0)


@given(small_batches)
def test_sdrf_removes_the_same_edges_in_any_batch(graphs):
    graphs = [nx.complete_graph(4), nx.path_graph(5), *graphs]
    edge_index, nodes, batch = batched(graphs)
    edges, _ = rewiring.sdrf(edge_index, nodes, 3, remove_above=0.5, batch=batch)
    alone = nx.disjoint_union_all([rewired("sdrf", one, 3, remove_above=0.5) for one in graphs])
    assert nx.utils.edges_equal(as_networkx(edges, nodes).edges, alone.edges)


def test_an_expander_has_a_short_diameter_and_a_gap_that_does_not_shrink():
    for size in (100, 500):
        after = rewired("expander", nx.empty_graph(size))
        assert max(degree for _, degree in after.degree) == 4
        assert plain_gap(after) > 0.9 * (1 - 3**0.5 / 2)  # The limit for degree 4.
    assert nx.diameter(rewired("expander", nx.path_graph(200))) <= 7


@each_method
@given(small_batches, st.integers(-5, 5))
def test_new_edges_are_new_marked_and_the_same_in_any_batch(name, graphs, seed):
    edge_index, nodes, batch = batched(graphs)
    state = torch.get_rng_state()
    edges, types = getattr(rewiring, name)(edge_index, nodes, 4, batch=batch, seed=seed)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(edges[:, types == 0], edge_index)
    assert types.tolist() == sorted(types.tolist())
    listed = set(map(tuple, edges.T.tolist()))
    assert len(listed) == edges.size(1)
    assert all(u != v and (v, u) in listed for u, v in listed)
    alone = nx.disjoint_union_all([rewired(name, graph, 4, seed=seed) for graph in graphs])
    assert nx.utils.edges_equal(as_networkx(edges, nodes).edges, alone.edges)


@each_method
def test_the_seed_matters(name):
    results = {frozenset(rewired(name, BOTTLENECKS["barbell"], seed=s).edges) for s in range(6)}
    assert len(results) > 1


@pytest.mark.parametrize("name", ["fosr", "sdrf"])
def test_stops_at_the_complete_graph(name):
    assert rewired(name, nx.path_graph(6), 10**9).number_of_edges() == 15


@each_method
def test_no_nodes(name):
    edges, types = getattr(rewiring, name)(torch.zeros(2, 0, dtype=torch.int32), 0)
    assert (edges.shape, edges.dtype, types.shape) == ((2, 0), torch.int32, (0,))


@each_method
def test_a_transform_equals_its_function_and_feeds_a_relational_layer(name):
    edge_index, nodes = tensors(nx.barbell_graph(4, 3))
    count = edge_index.size(1)
    data = Data(
        torch.randn(nodes, 3),
        edge_index,
        edge_attr=torch.rand(count, 2),
        edge_weight=torch.rand(count),
        edge_type=torch.arange(count) % 2,
        edge_label=torch.rand(count),
    )
    transform = pickle.loads(pickle.dumps(METHODS[name](2, num_types=3, seed=1)))
    result = Compose([transform])(data)
    expected = getattr(rewiring, name)(
        edge_index, nodes, 2, edge_type=data.edge_type, num_types=3, seed=1
    )
    assert data.num_edges == len(data.edge_attr) == len(result.edge_label) == count
    assert torch.equal(result.edge_index, expected.edge_index)
    assert torch.equal(result.edge_type, expected.edge_type)
    assert torch.equal(result.edge_attr[:count], data.edge_attr)
    new = [
        result[key][count:].unique().tolist() for key in ("edge_type", "edge_weight", "edge_attr")
    ]
    assert new == [[3], [1], [0]]
    assert ox.nn.RGCNConv(3, 5, 4)(result.x, result.edge_index, result.edge_type).shape == (
        nodes,
        5,
    )
    assert repr(transform) != repr(METHODS[name](2, num_types=3))  # PyG tells stale data by it.


PATH = tensors(nx.path_graph(4))
ONE = Data(edge_index=PATH[0], num_nodes=4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rewiring.fosr(*PATH, -1), "num_edges must be at least 0"),
        (lambda: rewiring.fosr(*PATH, batch=torch.tensor([0, 0, 1, 1])), "joins graphs 0 and 1"),
        (lambda: rewiring.fosr(*PATH, edge_type=torch.zeros(2).long()), r"shape \[6\]"),
        (lambda: rewiring.fosr(*PATH, edge_type=PATH[0][0], num_types=2), "num_types is 2"),
        (lambda: rewiring.sdrf(*PATH, tau=float("nan")), "tau must be finite"),
        (lambda: rewiring.SDRF(remove_above=-1), "remove_above must be at least 0"),
        (lambda: rewiring.Expander(3), "degree must be even"),
        (lambda: rewiring.expander(*PATH, 2**30), "degree × num_nodes"),
        (lambda: rewiring.FoSR()(Batch.from_data_list([ONE, ONE])), "not a Batch"),
        (lambda: rewiring.FoSR()(HeteroData()), "takes a PyG Data"),
        (lambda: rewiring.FoSR()(rewiring.FoSR()(ONE)), "num_types="),
    ],
)
def test_refusals(call, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        call()
