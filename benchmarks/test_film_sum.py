"""`film_sum` with ReLU, forward and backward, beside a message for each listed edge."""

import pytest
from torch_geometric.utils import scatter

import oversquash_ext as ox

import workloads
from limits import Cost, traffic
from racing import forward_and_backward


def run_race(race, work, name, data, graph, edge_index, indices):
    inputs = [data.features() for _ in range(3)]
    source, target = edge_index

    def as_pyg_does(x, gate, shift):
        gate, shift = gate.index_select(0, target), shift.index_select(0, target)
        return scatter((gate * x.index_select(0, source) + shift).relu(), target, 0, data.nodes)

    ours = forward_and_backward(lambda *inputs: ox.ops.film_sum(*inputs, graph), inputs)
    # A multiply-add and a sum going forward, and three gradients' terms going back.
    operations = 8 * len(source) * data.width
    cost = Cost(traffic(inputs, inputs[0], indices, backward=True), operations)
    race(work, name, ours, {"PyG": forward_and_backward(as_pyg_does, inputs)}, cost=cost)


@pytest.mark.parametrize("name", workloads.SPARSE)
def test_over_edges(race, device, name):
    data = workloads.load(name, device)
    graph = ox.Adjacency(data.edge_index, data.nodes)
    run_race(race, "film_sum, edges", name, data, graph, data.edge_index, data.csr_size)


@pytest.mark.parametrize("name", workloads.ALL_PAIRS)
def test_over_all_pairs(race, device, name):
    data = workloads.load(name, device)
    graph = ox.Complete(data.batch)
    run_race(race, "film_sum, all pairs", name, data, graph, data.complete_edges(), data.nodes)
