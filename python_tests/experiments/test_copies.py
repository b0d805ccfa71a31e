"""Copies are found as NetworkX finds them, and no drawn or given fold lets them leak."""

import itertools
import random

import networkx as nx
import pytest
import torch

from oversquash_ext._common.errors import UserError
from oversquash_ext._data.copies import copy_groups
from oversquash_ext._data.splits import Fold, check_folds, draw_folds


def groups_of(graphs, seed=0):
    """Lists each graph with its nodes renumbered, and all edges in any order."""
    draw, kinds, edges = random.Random(seed), [], []
    for graph in graphs:
        order = draw.sample(list(graph), len(graph))
        number = {node: len(kinds) + place for place, node in enumerate(order)}
        kinds += [graph.nodes[node].get("kind", 0) for node in order]
        listed = graph.to_directed().edges(data="kind", default=0)
        edges += [(number[a], number[b], kind) for a, b, kind in listed]
    draw.shuffle(edges)
    table, sizes = torch.tensor(edges).view(-1, 3).T, torch.tensor(list(map(len, graphs)))
    return copy_groups(table[:2], sizes, torch.tensor(kinds), table[2]).tolist()


def by_networkx(graphs):
    def alike(a, b):
        return a.get("kind") == b.get("kind")

    return [
        next(k for k, other in enumerate(graphs) if nx.is_isomorphic(graph, other, alike, alike))
        for graph in graphs
    ]


@pytest.mark.parametrize("is_directed", [False, True])
def test_groups_are_the_isomorphism_classes_of_labelled_graphs(is_directed):
    draw = random.Random(0)
    graphs = [nx.gnp_random_graph(draw.randrange(5), 0.4, k, is_directed) for k in range(120)]
    for graph in graphs:
        for item in (*graph.nodes.values(), *graph.edges.values()):
            item["kind"] = int(draw.random() < 0.2)
    assert groups_of(graphs) == by_networkx(graphs)


def test_regular_graphs_are_told_apart():
    graphs = [nx.random_regular_graph(3, 8, seed) for seed in range(30)]
    graphs += [nx.cycle_graph(6), nx.disjoint_union(nx.cycle_graph(3), nx.cycle_graph(3))]
    assert groups_of(graphs) == by_networkx(graphs)
    skip_links = [nx.circulant_graph(41, [1, skip]) for skip in (2, 3, 4, 5, 6, 9, 11, 12, 13, 16)]
    assert groups_of(skip_links * 5) == [*range(10)] * 5


def test_features_are_compared_by_value():
    x = torch.tensor([[0.0, torch.nan], [-0.0, -torch.nan], [torch.nan, 0.0], [1e-30, torch.nan]])
    no_edges, sizes = torch.zeros(2, 0, dtype=torch.long), torch.ones(4, dtype=torch.long)
    assert copy_groups(no_edges, sizes, x).tolist() == [0, 0, 2, 3]
    assert copy_groups(no_edges, sizes, [x, torch.arange(4)]).tolist() == [0, 1, 2, 3]
    assert copy_groups(no_edges, sizes).tolist() == [0] * 4


@pytest.mark.parametrize("distinct", [4, 11, 60])
def test_drawn_folds_keep_groups_together_and_test_every_graph_once(distinct):
    groups = torch.randint(distinct, (300,), generator=torch.Generator().manual_seed(0))
    folds = draw_folds(groups, groups % 2, 0)
    assert torch.cat([fold.test for fold in folds]).sort()[0].tolist() == [*range(300)]
    for fold in folds:
        assert min(map(len, fold)) > 0
        assert sum(map(len, fold)) == 300
        for a, b in itertools.combinations(fold, 2):
            assert not set(groups[a].tolist()) & set(groups[b].tolist())


def test_drawn_folds_are_stratified_and_a_large_group_never_validates():
    groups = torch.arange(100).repeat(3)
    for fold in draw_folds(groups, (groups < 20).long(), 0):
        assert (len(fold.test), (groups[fold.test] < 20).sum()) == (30, 6)
    groups = torch.arange(200).clamp(max=120)
    assert max(len(fold.validation) for fold in draw_folds(groups, None, 0)) < 20


@pytest.mark.parametrize("distinct", [2, 10])
def test_a_set_whose_classes_are_single_graphs_is_refused(distinct):
    groups = torch.arange(distinct).repeat(15)
    with pytest.raises(UserError, match=f"copies of only {distinct}.*--split-copies"):
        draw_folds(groups, groups, 0)


def checked(*folds):
    groups = torch.tensor([0, 1, 2, 3, 0, 1])
    return check_folds([Fold(*map(torch.tensor, fold)) for fold in folds], groups, "given")


def test_given_folds_show_which_test_graphs_are_repeats():
    assert checked(([0], [1], [2, 4, 5]))[0].tolist() == [False, True, True]


@pytest.mark.parametrize(
    ("folds", "cause"),
    [
        ([([0], [1], [1, 2])], "graph 1 is in validation and again in test"),
        ([([0, 0], [1], [2])], "graph 0 is in train and again in train"),
        ([([0], [1], [-1])], "test lists -1"),
        ([([0], [], [2])], "validation is empty"),
        ([([0], [1], [4, 5])], "2 of the 2 test graphs are copies"),
        ([([0, 1], [4, 5], [2])], "2 of the 2 validation graphs are copies"),
        ([([0], [1], [2, 3]), ([1], [0], [3])], "folds 0 and 1 both test graph 3"),
    ],
)
def test_given_folds_that_leak_are_refused(folds, cause):
    with pytest.raises(UserError, match=cause):
        checked(*folds)
