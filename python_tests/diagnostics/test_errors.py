"""Whatever is sampled states an error that holds the truth about 95 times in 100."""

import networkx as nx
import numpy as np
import pytest
import torch

from oversquash_ext import diagnostics
from oversquash_ext._tools.diagnose import survey
from oversquash_ext._topology.graph import Graph
from oversquash_ext.diagnostics import _resistance

from topology_support import batched, grid, tensors


def assert_calibrated(estimates, truth, widest=1.6):
    """The intervals hold the truth, and are not much wider than the real scatter asks for."""
    values, errors = np.array(estimates, float).T
    assert np.mean(np.abs(values - truth) <= errors) >= 0.88
    assert np.median(errors) <= widest * 2 * np.sqrt(np.mean((values - truth) ** 2))


@pytest.mark.parametrize(
    "graph",
    [
        nx.gnp_random_graph(200, 0.02, seed=0),
        nx.barabasi_albert_graph(300, 1, seed=0),
        nx.balanced_tree(2, 7, nx.DiGraph).reverse(),
    ],
    ids=["even", "hubs", "inward tree"],
)
def test_reach(graph):
    edges = tensors(graph)
    truth = diagnostics.under_reaching(*edges, 2).value.item()
    found = [diagnostics.under_reaching(*edges, 2, samples=30, seed=seed) for seed in range(80)]
    assert_calibrated([torch.cat(one).tolist() for one in found], truth)


@pytest.mark.parametrize(
    "graph",
    [
        nx.star_graph(2000),
        nx.star_graph(2000, nx.DiGraph).reverse(),
        nx.disjoint_union(nx.cycle_graph(2000), nx.path_graph(2)),
    ],
    ids=["hub", "sink", "outliers"],
)
def test_a_sample_that_shows_no_spread_still_holds_the_truth(graph):
    value, error = diagnostics.receptive_field(*tensors(graph), 1, samples=50)
    truth = 1 + tensors(graph)[0].size(1) / len(graph)
    assert abs(value[0, 1] - truth) <= error[0, 1] < 0.1 * truth


def test_a_distance_that_one_target_met_has_no_finite_error():
    edge_index, nodes = tensors(nx.path_graph(40))

    class Mixed(torch.nn.Module):
        def forward(self, x, edge_index):
            return x.sum() * x

    _, error = diagnostics.jacobian_sensitivity(
        Mixed(), torch.rand(nodes, 1), edge_index, samples=4
    )
    assert error[1] < error[-1] == np.inf


def test_the_surveys_means_over_many_sampled_graphs():
    graph = Graph(*batched([nx.random_labeled_tree(30, seed=seed) for seed in range(20)]))

    def at_three_hops(samples, seed):
        sample, unknown = survey.Sample(graph, 3, samples, seed), {"max": 30, "error": 0}
        found = survey._by_hop(graph, sample, 3, unknown, survey.tqdm(disable=True))
        return [(curve["value"][3], curve["error"][3]) for curve in found.values()]

    rough = np.array([at_three_hops(12, seed) for seed in range(80)]).swapaxes(0, 1)
    for estimates, (truth, _) in zip(rough, at_three_hops(30, 0), strict=True):
        assert_calibrated(estimates, truth)


@pytest.mark.parametrize("graph", [grid(6, 6), nx.lollipop_graph(30, 6)], ids=["mesh", "tail"])
def test_the_total_resistance(graph, monkeypatch):
    ours, random = Graph(*tensors(graph)), np.random.default_rng(0)
    solver = _resistance.Laplacian(ours.matrix)
    monkeypatch.setattr(_resistance, "Laplacian", lambda _: solver)  # Building it takes longest.
    monkeypatch.setattr(_resistance, "DENSE_NODES", 10)
    monkeypatch.setattr(_resistance, "_MOST_PROBES", 32)
    monkeypatch.setattr(_resistance, "_COLUMNS", 32)
    found = [np.ravel(_resistance.total_resistances(ours, random)) for _ in range(50)]
    assert_calibrated(found, nx.effective_graph_resistance(graph))


@pytest.mark.parametrize("negative", [0.002, 0.3])
def test_the_share_of_negative_edges(negative):
    random, edges = np.random.default_rng(0), np.linspace(-negative, 1 - negative, 10_000)
    found = [survey._curvature(random.choice(edges, 300, False), len(edges)) for _ in range(200)]
    assert_calibrated([[*one["negative_share"].values()] for one in found], negative, widest=2.5)
    assert all(one["min"] - one["min_error"] <= edges.min() for one in found)
