"""Nothing is sorted twice, and nothing is kept for longer than it can serve."""

import gc
import weakref

import pytest
import torch
import torch_geometric.nn as pyg

import oversquash_ext as ox
from oversquash_ext.graph import _host
from oversquash_ext.graph._cache import ENTRIES_FOR_EACH_USER

from pyg_support import FAST, Chain, Holder, edge_inputs, problem, twins, with_explicit_edges
from support import Recorder, assert_same_training_step


class TeacherFirst(Chain):
    def forward(self, x, edge_index):
        with torch.inference_mode():
            super().forward(x, edge_index)
        return super().forward(x, edge_index)


@pytest.mark.parametrize("is_built", [False, True])
def test_inference_mode_does_not_break_training_after_it(device, is_built):
    layers = pyg.GCNConv(5, 5), pyg.GATConv(5, 5), pyg.SAGEConv(5, 5)
    (model, plain), (x, edge_index, batch) = (
        twins(TeacherFirst(*layers), device),
        problem(device=device),
    )
    ox.fully_adjacent(model, "convs.2")
    plain = with_explicit_edges(plain, batch)
    with torch.inference_mode():
        graphs = (
            (ox.Adjacency(edge_index, 11), ox.Complete(batch)) if is_built else (edge_index, batch)
        )
    assert_same_training_step(
        model,
        plain,
        lambda x: model(x, graphs[0], batch=graphs[1]),
        lambda x: plain(x, edge_index),
        x,
    )


@pytest.mark.parametrize("name", FAST)
def test_a_built_graph_is_not_sorted_again(name):
    model, (x, edge_index, _) = twins(Holder(FAST[name]()))[0], problem()
    others = edge_inputs(model.conv, 20)
    graph = ox.Adjacency(edge_index, 11, edge_type=others.get("edge_type"))
    others = {key: None if key == "edge_type" else value for key, value in others.items()}
    model(x, graph, others)
    with Recorder() as recorder:
        model(x, graph, others)
    ours = [str(op) for op, _ in recorder.calls if "oversquash" in str(op)]
    assert [op for op in ours if "sort" in op or "group" in op or "loops" in op] == []


class Rollout(Holder):
    def forward(self, x, steps):
        for edge_index in steps:
            x = self.conv(x, edge_index).tanh()
        return x


@pytest.mark.parametrize(("keeps_edges", "most"), [(False, 2), (True, ENTRIES_FOR_EACH_USER)])
@pytest.mark.parametrize("is_small", [False, True])
def test_a_rollout_holds_few_graphs(monkeypatch, keeps_edges, most, is_small):
    builder = (_host.HostAdjacency, "__init__") if is_small else (ox.Adjacency, "_build")
    alive, counts, build = weakref.WeakSet(), [], getattr(*builder)
    if not is_small:
        monkeypatch.setattr(_host, "MOST_ON_HOST", 0)

    def counted(graph, *arguments):
        alive.add(graph)
        return build(graph, *arguments)

    monkeypatch.setattr(*builder, counted)
    model, steps = twins(Rollout(pyg.GCNConv(5, 5)))[0], (problem()[1] for _ in range(40))
    model.conv.register_forward_hook(lambda *_: counts.append(len(alive)))
    gc.disable()
    try:
        with torch.no_grad():
            model(problem()[0], list(steps) if keeps_edges else steps)
        assert (len(counts), len(alive)) == (40, 0)
    finally:
        gc.enable()
    # The first small graph is held beside the cache.
    assert 0 < max(counts) <= most + (is_small and keeps_edges)


def test_many_graphs_in_turn_are_each_sorted_once():
    """As the relations of a heterogeneous model are."""

    class Relations(Chain):
        def forward(self, x, graphs):
            return sum(conv(x, edges) for conv, edges in zip(self.convs, graphs * 2, strict=True))

    model = twins(Relations(*(pyg.SAGEConv(5, 5) for _ in range(40))))[0]
    with Recorder() as recorder:
        model(problem()[0], [problem()[1] for _ in range(20)])
    assert sum("sort_edges" in str(op) for op, _ in recorder.calls) == 20
