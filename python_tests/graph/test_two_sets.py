"""`Complete.between` as a value."""

import pickle
import random

import pytest
import torch

import oversquash_ext as ox

from support import assert_equal, edges_between, shuffled_batch

SOURCES, TARGETS = torch.tensor([2, 0, 0, 4]), torch.tensor([0, 1, 2, 0, 2], dtype=torch.int32)


def test_it_counts_the_graphs_of_both_batches(device):
    graph = ox.Complete.between(SOURCES.to(device), TARGETS.to(device))
    assert (graph.num_sources, graph.num_targets, graph.num_graphs) == (4, 5, 5)
    assert (graph.is_bipartite, graph.self_pairs) == (True, True)
    assert_equal(graph.source_batch, SOURCES)
    assert_equal(graph.target_batch, TARGETS)
    assert ox.Complete.between(TARGETS, SOURCES).num_graphs == 5
    assert ox.Complete.between(SOURCES, TARGETS, 9).num_graphs == 9


def test_one_set_is_both_the_sources_and_the_targets():
    graph = ox.Complete(SOURCES)
    assert (graph.num_sources, graph.num_targets, graph.is_bipartite) == (4, 4, False)
    assert_equal(graph.source_batch, graph.target_batch)


def test_it_lists_the_pairs_whose_ends_are_in_one_graph(device):
    draw = random.Random(0)
    for _ in range(10):
        sizes = ([draw.randint(0, 4) for _ in range(draw.randint(1, 5))] for _ in range(2))
        batches = [shuffled_batch(own) for own in sizes]
        graph = pickle.loads(pickle.dumps(ox.Complete.between(*batches))).to(device)
        pairs, chosen = edges_between(*batches), torch.rand(graph.num_targets) < 0.5
        assert graph._count_pairs() == pairs.size(1)
        assert_equal(graph._all_pairs(99, "a test"), pairs)
        assert_equal(graph._reversed()._all_pairs(99, "a test"), edges_between(*batches[::-1]))
        assert_equal(graph.into(chosen.to(device)).edge_index, pairs[:, chosen[pairs[1]]])
        sampled = graph.sample(1, seed=0)
        assert (sampled.num_sources, sampled.num_targets) == tuple(map(len, batches))
        assert_equal(sampled.edge_index, pairs)
        shift = torch.tensor([[graph.num_sources], [graph.num_targets]])
        twice = graph._repeated(2)
        assert twice._count_pairs() == 2 * pairs.size(1)
        assert_equal(twice._all_pairs(999, "a test"), torch.cat([pairs, pairs + shift], 1))


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda graph: graph.num_nodes, "num_sources or num_targets"),
        (lambda graph: graph.batch, "source_batch or target_batch"),
        (lambda graph: graph._with_self_pairs(False), "needs one set of nodes"),
        (lambda graph: graph._graphs, "needs one set of nodes"),
        (lambda graph: graph._host_sizes(), "needs one set of nodes"),
    ],
)
def test_what_assumes_one_set_is_refused(use, message):
    with pytest.raises(ValueError, match=message):
        use(ox.Complete.between(SOURCES, SOURCES))


def test_it_stands_beside_bipartite_edges():
    edges, pairs = torch.tensor([[3], [4]]), ox.Complete.between(SOURCES, TARGETS)
    assert ox.EdgesAndPairs(ox.Adjacency(edges, (4, 5)), pairs).pairs is pairs
    with pytest.raises(ValueError, match="edges has 5 sources, but pairs has 4"):
        ox.EdgesAndPairs(ox.Adjacency(edges, 5), pairs)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((SOURCES, TARGETS, 4), IndexError, "source_batch holds 4.*num_graphs is 4"),
        ((SOURCES, -TARGETS), IndexError, "target_batch holds -2"),
        ((SOURCES.float(), TARGETS), TypeError, "source_batch must be int32 or int64"),
        ((SOURCES, None), TypeError, "target_batch must be a tensor"),
        ((SOURCES, TARGETS[None]), ValueError, r"target_batch must have shape \[N\]"),
        ((SOURCES, TARGETS.to("meta")), ValueError, "source_batch is on cpu"),
    ],
)
def test_bad_input_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        ox.Complete.between(*arguments)
