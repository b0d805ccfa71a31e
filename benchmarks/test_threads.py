"""Each kernel on two threads beside itself on one, on the large workloads."""

import pytest
import torch

import oversquash_ext as ox
from oversquash_ext import ops

import workloads
from racing import Target, forward_and_backward
from workloads import HEADS


def over(graph, op, *inputs):
    return forward_and_backward(lambda *leaves: op(*leaves, graph), inputs)


def steps(data, graph):
    x, (source, target) = data.features(), data.edge_index
    heads, scores = x.view(data.nodes, HEADS, -1), data.features(data.nodes, HEADS)
    return {
        "copy": lambda: x.clone,
        "aggregate": lambda: over(graph, ops.aggregate, x),
        "scatter_sum": lambda: forward_and_backward(
            lambda src: ops.scatter_sum(src, target, 0, dim_size=data.nodes), [x[source]]
        ),
        "gat_attention": lambda: over(graph, ops.gat_attention, heads, scores, -scores),
        "gatv2_attention": lambda: over(graph, ops.gatv2_attention, heads, -heads, heads[0]),
        "dot_attention": lambda: over(graph, ops.dot_attention, heads, -heads, 2 * heads),
        "film_sum": lambda: over(graph, ops.film_sum, x, -x, 2 * x),
    }


OVER_BOTH = ["aggregate", "gat_attention"]
PAIRWISE = ["gatv2_attention", "dot_attention", "film_sum"]


@pytest.mark.skipif(torch.get_num_threads() < 2, reason="needs two cores")
@pytest.mark.parametrize(
    ("op", "kind", "name"),
    [
        *((op, "edges", "hubs") for op in ("copy", "scatter_sum", *OVER_BOTH, *PAIRWISE)),
        *((op, "pairs", "hubs") for op in OVER_BOTH),
        *((op, "pairs", "cora") for op in PAIRWISE),
    ],
)
def test_two_threads_beside_one(race, request, device, op, kind, name):
    """The copy shows what a second thread gains where memory alone sets the pace."""
    if device != "cpu":
        pytest.skip("threads are the CPU's")
    data, threads = workloads.load(name, device), torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    edges = kind == "edges"
    graph = ox.Adjacency(data.edge_index, data.nodes) if edges else ox.Complete(data.batch)
    step = steps(data, graph)[op]()

    def on(count):
        def run():
            torch.set_num_threads(count)
            return step()

        return run

    work, target = (op, None) if op == "copy" else (f"{op}, {kind}", Target(each=1.6))
    race(f"2 threads / 1: {work}", name, on(2), {"one thread": on(1)}, cpu=target)
