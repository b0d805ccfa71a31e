"""The attention ops, forward and backward."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import leaky_relu, scaled_dot_product_attention
from torch_geometric.utils import scatter, softmax

import oversquash_ext as ox
from oversquash_ext.ops._attend_kernels import SORT_FROM

import workloads
from limits import Cost, traffic
from racing import Target, forward_and_backward
from workloads import HEADS


def inputs_for(score, data):
    rows, per_head = (data.nodes, HEADS, data.width // HEADS), (data.nodes, HEADS)
    shapes = {"gat": [rows, per_head, per_head], "gatv2": [rows, rows, rows[1:]], "dot": [rows] * 3}
    return [data.features(*shape) for shape in shapes[score]]


def ours(score, graph, inputs):
    op = getattr(ox.ops, f"{score}_attention")
    return forward_and_backward(lambda *inputs: op(*inputs, graph), inputs)


def cost_of(score, inputs, pairs, indices, target=None):
    """Counts the products of attention that keeps its weights, though ours computes them twice."""
    products = {"gat": 3, "gatv2": 6, "dot": 6}[score]
    operations = 2 * products * pairs * inputs[0][0].numel()
    return Cost(traffic(inputs, inputs[0], indices, backward=True), operations, target)


def as_pyg_does(score, data):
    source, target = data.edge_index

    def attend(a, b, c):
        if score == "gat":
            scores = leaky_relu(b.index_select(0, source) + c.index_select(0, target), 0.2)
            values = a.index_select(0, source)
        elif score == "gatv2":
            values = a.index_select(0, source)
            scores = (leaky_relu(values + b.index_select(0, target), 0.2) * c).sum(2)
        else:
            scores = (a.index_select(0, target) * b.index_select(0, source)).sum(2)
            scores, values = scores * a.size(2) ** -0.5, c.index_select(0, source)
        weights = softmax(scores, target, num_nodes=data.nodes)
        return scatter(weights.unsqueeze(2) * values, target, 0, data.nodes)

    return attend


@pytest.mark.parametrize("name", workloads.SPARSE)
@pytest.mark.parametrize(("score", "least"), [("gat", 7), ("gatv2", 7), ("dot", 6)])
def test_over_edges(race, device, score, least, name):
    data = workloads.load(name, device)
    inputs = inputs_for(score, data)
    race(
        f"{score}_attention, edges",
        name,
        ours(score, ox.Adjacency(data.edge_index, data.nodes), inputs),
        {"PyG": forward_and_backward(as_pyg_does(score, data), inputs)},
        cost=cost_of(score, inputs, data.edge_index.size(1), data.csr_size),
        cpu=Target(mean=least),
        cuda=Target(mean=3),
    )


class Padding:
    """Moves rows to and from [graphs, heads, nodes, ...]. The mask is None if nothing is padded."""

    def __init__(self, data):
        sizes = data.batch.bincount()
        real = torch.arange(int(sizes.max()), device=sizes.device) < sizes.unsqueeze(1)
        self.shape, self.places = real.shape, real.flatten().nonzero().squeeze(1)
        self.mask = None if real.all() else real[:, None, None, :]

    def pad(self, x):
        if self.mask is not None:
            x = x.new_zeros(self.shape.numel(), *x.shape[1:]).index_copy(0, self.places, x)
        return x.unflatten(0, self.shape).transpose(1, 2)

    def unpad(self, x):
        rows = x.transpose(1, 2).flatten(0, 1)
        return rows if self.mask is None else rows.index_select(0, self.places)


@pytest.mark.parametrize("name", workloads.ALL_PAIRS)
def test_gat_over_all_pairs(race, device, name):
    data = workloads.load(name, device)
    inputs, padding = inputs_for("gat", data), Padding(data)

    def dense(*inputs):
        value, source, target = map(padding.pad, inputs)
        scores = leaky_relu(source.unsqueeze(2) + target.unsqueeze(3), 0.2)
        if padding.mask is not None:
            scores = scores.masked_fill(~padding.mask, -torch.inf)
        return padding.unpad(scores.softmax(3) @ value)

    race(
        "gat_attention, all pairs",
        name,
        ours("gat", ox.Complete(data.batch), inputs),
        {"padded dense": forward_and_backward(dense, inputs)},
        cost=cost_of("gat", inputs, 0, data.nodes),  # Sorting visits no pair.
        cpu=Target(named={"molecules": 4, "peptides-32": 50, "cora": 500}),
        cuda=Target(named={"peptides-32": 10}),
    )


@pytest.mark.parametrize("size", [8, 16, 32, 64, 128, 512])
def test_sorting_beside_tiles(race, monkeypatch, device, size):
    """Shows where SORT_FROM belongs."""
    graph = ox.Complete.from_sizes([size] * (16_384 // size)).to(device)
    inputs = [torch.randn(16_384, HEADS, *width, device=device) for width in ([16], [], [])]
    step = ours("gat", graph, inputs)

    def sorting_from(degree):
        def run():
            monkeypatch.setitem(SORT_FROM, device, degree)
            return step()

        return run

    race("sorting / tiles", f"{size} nodes", sorting_from(0), {"tiles": sorting_from(size + 1)})


@pytest.mark.parametrize("name", workloads.ALL_PAIRS[:2])
def test_gatv2_over_all_pairs(race, device, name):
    data = workloads.load(name, device)
    inputs, listed = inputs_for("gatv2", data), replace(data, edge_index=data.complete_edges())
    race(
        "gatv2_attention, all pairs",
        name,
        ours("gatv2", ox.Complete(data.batch), inputs),
        {"PyG": forward_and_backward(as_pyg_does("gatv2", listed), inputs)},
        cost=cost_of("gatv2", inputs, data.pairs, data.nodes),
    )


def sdpa_peers(data, inputs):
    padding, sizes = Padding(data), data.batch.bincount().tolist()

    def padded(*inputs):
        out = scaled_dot_product_attention(*map(padding.pad, inputs), attn_mask=padding.mask)
        return padding.unpad(out)

    def graph_by_graph(*inputs):
        graphs = zip(*(x.transpose(0, 1).unsqueeze(0).split(sizes, 2) for x in inputs), strict=True)
        outs = [scaled_dot_product_attention(*graph)[0].transpose(0, 1) for graph in graphs]
        return torch.cat(outs)

    peers = {"padded SDPA": padded, "SDPA by graph": graph_by_graph}
    return {peer: forward_and_backward(function, inputs) for peer, function in peers.items()}


@pytest.mark.parametrize("name", workloads.ALL_PAIRS)
def test_dot_over_all_pairs(race, device, name):
    data = workloads.load(name, device)
    inputs = inputs_for("dot", data)
    race(
        "dot_attention, all pairs",
        name,
        ours("dot", ox.Complete(data.batch), inputs),
        sdpa_peers(data, inputs),
        cost=cost_of("dot", inputs, data.pairs, data.nodes),
        cpu=Target(named={"molecules": 3.5, "peptides-32": 1.6, "cora": 2.5}),
        cuda=Target(named={"peptides-32": 1.5}),
    )


@pytest.mark.parametrize("name", ["peptides-32", "cora"])
def test_dot_with_heads_of_width_64(race, device, name):
    data = replace(workloads.load(name, device), width=64 * HEADS)
    inputs = inputs_for("dot", data)
    race(
        "dot_attention, width 64",
        name,
        ours("dot", ox.Complete(data.batch), inputs),
        sdpa_peers(data, inputs),
        cost=cost_of("dot", inputs, data.pairs, data.nodes, target=0.6),
    )
