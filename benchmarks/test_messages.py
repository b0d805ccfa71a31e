"""`aggregate_messages`, forward and backward, beside listed messages, plain and compiled."""

import pytest
import torch
from torch.nn.functional import softplus
from torch_geometric.utils import scatter, softmax

import oversquash_ext as ox
from oversquash_ext.ops import MessageTerm, aggregate_messages

import workloads
from racing import forward_and_backward

WIDTH, FEATURES = 64, 16


def gine(graph, edge, x, weight):
    return aggregate_messages(MessageTerm(x, None, edge, weight, "relu"), graph)


def plain_gine(j, i, edge, x, weight):
    return scatter((x.index_select(0, j) + edge @ weight).relu(), i, 0, len(x))


def gated(graph, edge, x, far, own, weight, gate_weight):
    gate = MessageTerm(far, own, edge, gate_weight, "sigmoid")
    return aggregate_messages(MessageTerm(x, None, edge, weight, "softplus"), graph, gate=gate)


def plain_gated(j, i, edge, x, far, own, weight, gate_weight):
    gate = (far.index_select(0, j) + own.index_select(0, i) + edge @ gate_weight).sigmoid()
    return scatter(gate * softplus(x.index_select(0, j) + edge @ weight), i, 0, len(x))


def gen(graph, edge, x, weight):
    return aggregate_messages(MessageTerm(x, None, edge, weight, "relu"), graph, "softmax")


def plain_gen(j, i, edge, x, weight):
    messages = (x.index_select(0, j) + edge @ weight).relu()
    return scatter(softmax(messages, i, num_nodes=len(x)) * messages, i, 0, len(x))


# Ours, the peer, and how many tensors of nodes and how many maps they take.
MESSAGES = {
    "ReLU": (gine, plain_gine, 1, 1),
    "gated softplus": (gated, plain_gated, 3, 2),
    "softmax": (gen, plain_gen, 1, 1),
}


@pytest.mark.parametrize("name", ["mesh", "peptides"])
@pytest.mark.parametrize("message", MESSAGES)
def test_with_narrow_features(race, benchmark, device, message, name):
    ours, plain, node_tensors, maps = MESSAGES[message]
    data = workloads.load(name, device, WIDTH)
    edges, edge = data.edge_index, data.features(data.edge_index.size(1), FEATURES)
    inputs = [data.features() for _ in range(node_tensors)]
    inputs += [data.features(FEATURES, WIDTH) / FEATURES**0.5 for _ in range(maps)]
    peers = {"PyG": plain}
    if not benchmark.disabled:
        peers["compiled"] = torch.compile(plain, dynamic=False)

    def sorting_too(*floats):
        return ours(ox.Adjacency(edges, data.nodes), edge, *floats)

    steps = {
        label: forward_and_backward(lambda *floats, f=peer: f(*edges, edge, *floats), inputs)
        for label, peer in peers.items()
    }
    race(f"aggregate_messages, {message}", name, forward_and_backward(sorting_too, inputs), steps)
