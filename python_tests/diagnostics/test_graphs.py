"""The graph diagnostics against NetworkX and closed forms. Large means over 1,000 nodes."""

import itertools
import math
import tracemalloc

import networkx as nx
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric import EdgeIndex
from torch_geometric.utils import to_undirected

from oversquash_ext import diagnostics
from oversquash_ext._topology import curvature as curvature_module
from oversquash_ext.diagnostics import _propagation, _resistance

from topology_support import (
    all_pairs,
    batched,
    grid,
    hop_counts,
    plain_curvature,
    plain_gap,
    small_batches,
    small_graphs,
    tensors,
)

NO_EDGES = torch.zeros(2, 0, dtype=torch.int64)
LARGE = {
    "mesh": grid(35, 35),
    "hubs": nx.barabasi_albert_graph(1200, 3, seed=0),
    "dense core with a tail": nx.compose(
        nx.gnp_random_graph(600, 0.15, seed=0), nx.path_graph(range(599, 1200))
    ),
    "star": nx.star_graph(1100),
}
each_large = pytest.mark.parametrize("graph", LARGE.values(), ids=LARGE)


def assert_exact(estimate, expected):
    np.testing.assert_allclose(estimate.value, expected, atol=1e-12)
    assert not estimate.error.any()


@given(small_batches, st.integers(0, 5))
def test_distances_against_networkx(graphs, depth):
    *graph, batch = batched(graphs)
    hops = list(map(hop_counts, graphs))
    within = np.array([[sum(h <= k for h in own) for k in range(depth + 1)] for own in hops])
    sizes = np.array(list(map(len, graphs)))
    assert_exact(diagnostics.receptive_field(*graph, depth, batch=batch), within / sizes[:, None])
    beyond = (sizes**2 - within[:, -1]) / (sizes * (sizes - 1)).clip(1)
    assert_exact(diagnostics.under_reaching(*graph, depth, batch=batch), beyond)
    assert_exact(diagnostics.diameter(*graph, batch=batch), list(map(max, hops)))


@given(small_graphs, st.integers(1, 3))
def test_a_search_cut_short_brackets_the_diameter(graph, samples):
    value, error = diagnostics.diameter(*tensors(graph), samples=samples)
    assert value <= max(hop_counts(graph)) <= value + error


@pytest.mark.parametrize(
    ("graph", "expected"),
    [(nx.path_graph(5000), 4999), (grid(60, 50), 108), (nx.balanced_tree(2, 11), 22)],
)
def test_large_diameters_are_exact_after_a_few_searches(graph, expected):
    assert_exact(diagnostics.diameter(*tensors(graph), samples=20), [expected])


@given(small_graphs, st.integers(0, 5))
def test_source_share_is_an_entry_of_the_matrix_power(graph, steps):
    looped = nx.to_numpy_array(graph) + np.eye(len(graph))
    scale = looped.sum(0) ** -0.5
    expected = np.linalg.matrix_power(scale[:, None] * looped * scale, steps)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_propagation, "BLOCK_ENTRIES", 40)
        shares = diagnostics.source_share(*tensors(graph), all_pairs(len(graph)), steps)
    np.testing.assert_allclose(shares, expected.ravel(), atol=1e-14)


@given(small_batches)
def test_resistance_and_commute_time_against_networkx(graphs):
    graph = nx.disjoint_union_all(graphs)
    resistance = np.where(np.eye(len(graph)), 0, np.inf)
    commute = resistance.copy()
    for part in map(graph.subgraph, nx.connected_components(graph)):
        found = nx.resistance_distance(part)
        for u, v in itertools.permutations(part, 2):
            resistance[u, v], commute[u, v] = found[u][v], 2 * part.size() * found[u][v]
    arguments = *tensors(graph), all_pairs(len(graph))
    np.testing.assert_allclose(diagnostics.effective_resistance(*arguments), resistance.ravel())
    np.testing.assert_allclose(diagnostics.commute_time(*arguments), commute.ravel())


@pytest.mark.parametrize("n", [10, 20_000])
def test_resistance_in_closed_form(n):
    def between(graph, *pair):
        return diagnostics.effective_resistance(*tensors(graph), torch.tensor([pair]).T).item()

    assert between(nx.path_graph(n), 0, n - 1) == pytest.approx(n - 1, rel=1e-9)
    assert between(nx.cycle_graph(n), 0, 3) == pytest.approx(3 * (n - 3) / n, rel=1e-9)
    assert between(nx.barbell_graph(9, n), 0, n + 17) == pytest.approx(n + 1 + 4 / 9, rel=1e-9)
    tree = nx.random_labeled_tree(n, seed=0)
    assert between(tree, 0, 5) == pytest.approx(nx.shortest_path_length(tree, 0, 5), rel=1e-9)


@each_large
def test_large_resistances_are_exact_unless_an_error_is_allowed(graph):
    inverse = np.pad(np.linalg.inv(nx.laplacian_matrix(graph).toarray()[1:, 1:]), (1, 0))
    u, v = pairs = torch.randperm(len(graph))[:1000].view(2, -1)
    truth = inverse[u, u] + inverse[v, v] - 2 * inverse[u, v]
    for count in (20, 500):
        exact = diagnostics.effective_resistance(*tensors(graph), pairs[:, :count])
        np.testing.assert_allclose(exact, truth[:count], rtol=1e-9)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_resistance, "_INVERTED_NODES", 0)
        u, v = many = pairs.flatten()[all_pairs(44)]  # 946 distinct pairs.
        exact = diagnostics.effective_resistance(*tensors(graph), many)
    np.testing.assert_allclose(exact, inverse[u, u] + inverse[v, v] - 2 * inverse[u, v], rtol=1e-8)
    rough = diagnostics.effective_resistance(*tensors(graph), pairs, relative_error=0.2)
    assert 0.01 < np.sqrt(np.mean((rough.numpy() / truth - 1) ** 2)) < 0.25


@given(small_batches)
def test_spectral_gap_against_networkx(graphs):
    *graph, batch = batched(graphs)
    expected = [plain_gap(one) if len(one) > 1 and nx.is_connected(one) else 0 for one in graphs]
    assert_exact(diagnostics.spectral_gap(*graph, batch=batch), expected)


@each_large
def test_a_large_gap_is_within_its_stated_error(graph):
    value, error = map(float, diagnostics.spectral_gap(*tensors(graph)))
    assert abs(value - plain_gap(graph)) <= error + 1e-13
    assert error <= 1e-3 * value


@pytest.mark.parametrize("n", [12, 20_000])
def test_spectral_gap_in_closed_form(n):
    *graph, batch = batched([nx.path_graph(n), nx.cycle_graph(n), nx.complete_graph(7)])
    expected = [1 - math.cos(math.pi / (n - 1)), 1 - math.cos(2 * math.pi / n), 7 / 6]
    np.testing.assert_allclose(diagnostics.spectral_gap(*graph, batch=batch).value, expected, 1e-5)


@given(small_graphs)
def test_curvature_against_its_definition(graph):
    edge_index, nodes = tensors(graph)
    expected = [plain_curvature(graph, *edge) for edge in edge_index.T.tolist()]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(curvature_module, "BLOCK_ENTRIES", 100)
        found = diagnostics.balanced_forman_curvature(edge_index, nodes)
    np.testing.assert_allclose(found, expected, atol=1e-12)


@pytest.mark.parametrize(
    ("graph", "edge", "expected"),
    [
        (nx.cycle_graph(3), (0, 1), 3 / 2),
        (nx.cycle_graph(4), (0, 1), 1),
        (nx.cycle_graph(5), (0, 1), 0),
        (nx.complete_graph(7), (0, 1), 7 / 6),
        (grid(6, 6), (14, 15), 0),
        (nx.balanced_tree(4, 3), (1, 5), 4 / 5 - 2),
        (nx.barbell_graph(10, 0), (9, 10), 4 / 10 - 2),
    ],
)
def test_curvature_in_closed_form(graph, edge, expected):
    found = diagnostics.balanced_forman_curvature(*tensors(graph), edges=torch.tensor([edge]).T)
    assert found.item() == pytest.approx(expected)


def test_leaf_share():
    shares = [round(diagnostics.leaf_share(depth), 5) for depth in range(2, 8)]
    assert shares == [0.10206, 0.02552, 0.00638, 0.00159, 0.00040, 0.00010]
    for arity, depth in itertools.product((1, 2, 3), range(6)):
        tree = nx.balanced_tree(arity, depth)
        share = diagnostics.source_share(
            *tensors(tree), torch.tensor([[len(tree) - 1], [0]]), depth
        )
        assert diagnostics.leaf_share(depth, arity=arity) == pytest.approx(share.item())


def test_min_hidden_size():
    sizes = [diagnostics.min_hidden_size(depth) for depth in range(2, 12)]
    assert sizes == [1, 1, 1, 3, 8, 19, 45, 106, 243, 548]
    # Nine leaves fall into three unordered triples in 280 ways.
    assert diagnostics.min_hidden_size(2, arity=3, bits=1) == (280).bit_length()
    exact = (math.factorial(2**14) >> (2**14 - 1)).bit_length()
    assert diagnostics.min_hidden_size(14, bits=1) == exact


def everything(edge_index, nodes, batch=None):
    pairs = all_pairs(nodes).long()
    return [
        *diagnostics.receptive_field(edge_index, nodes, 2, batch=batch),
        *diagnostics.under_reaching(edge_index, nodes, 2, batch=batch),
        *diagnostics.diameter(edge_index, nodes, batch=batch),
        *diagnostics.spectral_gap(edge_index, nodes, batch=batch),
        diagnostics.source_share(edge_index, nodes, pairs, 3),
        diagnostics.commute_time(edge_index, nodes, pairs),
    ]


def test_loops_repeats_and_index_types_do_not_matter():
    edge_index, nodes = tensors(nx.lollipop_graph(4, 3))
    messy = torch.cat([edge_index, edge_index[:, :2], torch.tensor([[5], [5]])], 1)
    for given_edges in (messy.int(), EdgeIndex(messy)):
        torch.testing.assert_close(everything(given_edges, nodes), everything(edge_index, nodes))
    curvature = diagnostics.balanced_forman_curvature(messy, nodes)
    assert curvature[-3:].tolist() == [*curvature[:2].tolist(), 0]


def test_an_unsorted_batch_with_an_empty_graph():
    edge_index, batch = torch.tensor([[0, 2, 1], [2, 4, 3]]), torch.tensor([2, 0, 2, 0, 2])
    field, _, beyond, _, diameter, _, gap, *_ = everything(to_undirected(edge_index), 5, batch)
    np.testing.assert_allclose(field, [[1, 2, 2], [0, 0, 0], [1, 7 / 3, 3]])
    np.testing.assert_allclose([beyond, diameter, gap], [[0, 0, 0], [1, 0, 2], [2, 0, 1]])


def test_no_nodes():
    assert not any(result.any() for result in everything(NO_EDGES, 0))
    assert diagnostics.balanced_forman_curvature(NO_EDGES, 0).shape == (0,)


def test_a_large_graph_needs_no_dense_matrix():
    graph, pairs = tensors(nx.barabasi_albert_graph(10_000, 2, seed=0)), torch.tensor([[0], [9999]])
    tracemalloc.start()
    try:
        diagnostics.effective_resistance(*graph, pairs)
        diagnostics.spectral_gap(*graph)
        diagnostics.source_share(*graph, pairs, 4)
        diagnostics.under_reaching(*graph, 4, samples=20)
        diagnostics.balanced_forman_curvature(*graph)
        assert tracemalloc.get_traced_memory()[1] < 10_000**2  # A byte for each pair.
    finally:
        tracemalloc.stop()


PATH = tensors(nx.path_graph(4))
PAIR = torch.tensor([[0], [3]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: diagnostics.diameter(PATH[0], 3), "edge_index holds 3"),
        (lambda: diagnostics.diameter(PATH[0].T, 4), r"shape \[2, count\]"),
        (lambda: diagnostics.diameter(PATH[0].float(), 4), "int32 or int64"),
        (lambda: diagnostics.diameter(*PATH, batch=PATH[0]), r"batch must have shape \[4\]"),
        (lambda: diagnostics.receptive_field(*PATH, -1), "hops must be at least 0"),
        (lambda: diagnostics.receptive_field(*PATH, 10**9), "graphs × hops"),
        (lambda: diagnostics.under_reaching(*PATH, 1.5), "depth must be an integer"),
        (lambda: diagnostics.effective_resistance(*PATH, -PAIR), "pairs holds -3"),
        (lambda: diagnostics.commute_time(*PATH, PAIR, relative_error=-1), "between 0 and 1"),
        (
            lambda: diagnostics.balanced_forman_curvature(*PATH, edges=PAIR),
            r"\[0, 3\], which is not",
        ),
        (lambda: diagnostics.leaf_share(-1), "depth must be at least 0"),
        (lambda: diagnostics.min_hidden_size(10**6), r"limit is 2\^40"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        call()
