"""Everything follows an edge_index as messages do, or asks before it symmetrises."""

import networkx as nx
import numpy as np
import pytest
import torch
import torch_geometric.nn as pyg
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.data import Data
from torch_geometric.transforms import AddRandomWalkPE

import oversquash_ext as ox
from oversquash_ext import diagnostics, rewiring

from topology_support import all_pairs, batched, hop_counts, small_digraphs, tensors

INWARDS = torch.tensor([[1, 2, 3, 4], [0, 0, 0, 0]])
PAIRS = all_pairs(5)
digraph_batches = st.lists(small_digraphs, min_size=1, max_size=3)


@given(digraph_batches, st.integers(0, 4))
def test_distances_against_networkx(graphs, depth):
    *graph, batch = batched(graphs)
    hops, sizes = list(map(hop_counts, graphs)), np.array(list(map(len, graphs)))
    within = np.array([sum(h <= depth for h in own) for own in hops])
    found = [
        torch.stack(diagnostics.receptive_field(*graph, depth, batch=batch))[..., -1],
        torch.stack(diagnostics.under_reaching(*graph, depth, batch=batch)),
        torch.stack(diagnostics.diameter(*graph, batch=batch, samples=12)),
    ]
    values, errors = torch.stack(found, 1)
    beyond = (sizes**2 - within) / (sizes * (sizes - 1)).clip(1)
    np.testing.assert_allclose(values, [within / sizes, beyond, list(map(max, hops))])
    assert not errors.any()


@given(small_digraphs, st.integers(1, 3))
def test_a_search_cut_short_brackets_the_diameter(graph, samples):
    value, error = diagnostics.diameter(*tensors(graph), samples=samples)
    assert value <= max(hop_counts(graph)) <= value + error


@pytest.mark.parametrize(
    ("graph", "expected"),
    [
        (nx.path_graph(3000, nx.DiGraph), 2999),
        (nx.cycle_graph(3000, nx.DiGraph), 2999),
        (nx.balanced_tree(2, 10, nx.DiGraph), 10),
        (nx.balanced_tree(2, 10, nx.DiGraph).reverse(), 10),
    ],
)
def test_large_diameters_are_exact_after_a_few_searches(graph, expected):
    assert torch.cat(diagnostics.diameter(*tensors(graph), samples=20)).tolist() == [expected, 0]


@given(small_digraphs, st.integers(1, 4))
def test_source_share_is_what_pygs_gcn_delivers(graph, steps):
    edge_index, nodes = tensors(graph)
    delivered = pyg.APPNP(steps, alpha=0)(torch.eye(nodes, dtype=torch.float64), edge_index)
    shares = diagnostics.source_share(edge_index, nodes, all_pairs(nodes), steps)
    torch.testing.assert_close(shares.view(nodes, nodes), delivered.T)


@given(digraph_batches)
def test_random_walk_encoding_against_pyg(graphs):
    edge_index, nodes, _ = batched(graphs)
    expected = AddRandomWalkPE(6)(Data(edge_index=edge_index, num_nodes=nodes)).random_walk_pe
    torch.testing.assert_close(ox.nn.random_walk_encoding(edge_index, nodes, 6), expected)


@pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
def test_sensitivity_follows_the_layers_flow(flow):
    layer, x = pyg.GraphConv(1, 1, flow=flow), torch.randn(5, 1)
    weights = torch.cat([layer.lin_root.weight, layer.lin_rel.weight]).abs().flatten().double()
    torch.testing.assert_close(diagnostics.jacobian_sensitivity(layer, x, INWARDS).value, weights)


def test_energy_of_a_directed_graph():
    graph = nx.gnp_random_graph(9, 0.3, seed=0, directed=True)
    x, layer = torch.randn(9, 2, dtype=torch.float64), pyg.APPNP(1, alpha=0)
    scaled = {v: x[v] / (1 + graph.in_degree[v]) ** 0.5 for v in graph}
    rough = sum((scaled[u] - scaled[v]).square().sum() / 2 for u, v in graph.edges)
    total = sum((1 + graph.degree[v] / 2) * scaled[v].square().sum() for v in graph)
    found = diagnostics.dirichlet_energy(layer, x, tensors(graph)[0])
    assert found["input"] == pytest.approx((rough / total).item())
    smooth = diagnostics.dirichlet_energy(pyg.APPNP(300, alpha=0), x[:5], INWARDS[:, :1].flip(0))
    assert smooth["model"] < 1e-12 < smooth["input"]


@given(small_digraphs)
def test_an_expander_adds_each_direction_that_is_missing(graph):
    edge_index, nodes = tensors(graph)
    listed = list(map(tuple, rewiring.expander(edge_index, nodes).edge_index.T.tolist()))
    cycles = rewiring.expander(edge_index[:, :0], nodes).edge_index.T.tolist()
    assert sorted(listed) == sorted({*graph.edges, *map(tuple, cycles)})


def new_edges(result):
    return result.edge_index[:, result.edge_type == 1]


def on_data(transform):
    return lambda edges, n, **kw: new_edges(transform(2, **kw)(Data(edge_index=edges, num_nodes=n)))


UNDIRECTED = {
    "gap": diagnostics.spectral_gap,
    "resistance": lambda *graph, **kw: diagnostics.effective_resistance(*graph, PAIRS, **kw),
    "commute": lambda *graph, **kw: diagnostics.commute_time(*graph, PAIRS, **kw),
    "curvature": lambda *graph, **kw: diagnostics.balanced_forman_curvature(*graph, **kw)[:4],
    "laplacian": lambda *graph, **kw: ox.nn.laplacian_encoding(*graph, 2, **kw),
    "fosr": lambda *graph, **kw: new_edges(rewiring.fosr(*graph, 2, **kw)),
    "sdrf": lambda *graph, **kw: new_edges(rewiring.sdrf(*graph, 2, **kw)),
    "FoSR": on_data(rewiring.FoSR),
    "SDRF": on_data(rewiring.SDRF),
}
LAYER, X = pyg.SimpleConv(), torch.arange(5.0)[:, None]
DIRECTED = {
    "field": lambda *graph, **kw: diagnostics.receptive_field(*graph, 2, **kw),
    "beyond": lambda *graph, **kw: diagnostics.under_reaching(*graph, 2, **kw),
    "diameter": diagnostics.diameter,
    "share": lambda *graph, **kw: diagnostics.source_share(*graph, PAIRS, 2, **kw),
    "energy": lambda edges, _, **kw: diagnostics.dirichlet_energy(LAYER, X, edges, **kw)["input"],
    "hops": lambda edges, _, **kw: len(diagnostics.jacobian_sensitivity(LAYER, X, edges, **kw)[0]),
    "walk": lambda *graph, **kw: ox.nn.random_walk_encoding(*graph, 2, **kw),
    "Expander": on_data(rewiring.Expander),
}


@pytest.mark.parametrize("name", UNDIRECTED | DIRECTED)
def test_symmetrize_is_asked_for_and_equals_listing_both_ways(name):
    measure, both = (UNDIRECTED | DIRECTED)[name], torch.cat([INWARDS, INWARDS.flip(0)], 1)
    for edges in (INWARDS, both[:, :-1]):
        torch.testing.assert_close(measure(edges, 5, symmetrize=True), measure(both, 5))
        if name in UNDIRECTED:
            with pytest.raises(ValueError, match=r"-> 0 and not its reverse.*symmetrize=True"):
                measure(edges, 5)


def test_a_one_way_ring_has_a_resistance_but_no_commute_time():
    ring = tensors(nx.cycle_graph(5, nx.DiGraph))
    assert diagnostics.effective_resistance(*ring, PAIRS)[2] == pytest.approx(2 * 3 / 5)
    with pytest.raises(ValueError, match="symmetrize=True"):
        diagnostics.commute_time(*ring, PAIRS)
