"""The attention ops, forward and backward."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import leaky_relu

import oversquash_ext as ox
from oversquash_ext.ops._attend_kernels import SORT_FROM

import workloads
from attention_entrants import Padding, as_pyg_does, inputs_for, ours, sdpa_peers
from limits import Cost, traffic
from racing import Target, forward_and_backward
from workloads import HEADS


def cost_of(score, inputs, pairs, indices, target=None):
    """Counts the products of attention that keeps its weights, though ours computes them twice."""
    products = {"gat": 3, "gatv2": 6, "dot": 6}[score]
    operations = 2 * products * pairs * inputs[0][0].numel()
    return Cost(traffic(inputs, inputs[0], indices, backward=True), operations, target)


@pytest.mark.parametrize("name", workloads.SPARSE)
@pytest.mark.parametrize(("score", "least"), [("gat", 7), ("gatv2", 7), ("dot", 6)])
def test_over_edges(race, device, score, least, name):
    data = workloads.load(name, device)
    inputs, share = inputs_for(score, data), 0.6 if name in ("molecules", "peptides") else None
    race(
        f"{score}_attention, edges",
        name,
        ours(score, ox.Adjacency(data.edge_index, data.nodes), inputs),
        {"PyG": forward_and_backward(as_pyg_does(score, data), inputs)},
        cost=cost_of(score, inputs, data.edge_index.size(1), data.csr_size, share),
        cpu=Target(mean=least),
        cuda=Target(mean=3),
    )


@pytest.mark.parametrize("name", workloads.ALL_PAIRS)
def test_gat_over_all_pairs(race, device, name):
    data = workloads.load(name, device)
    inputs, padding = inputs_for("gat", data), Padding(data.batch)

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


@pytest.mark.parametrize("width", [16, 32, 64])
@pytest.mark.parametrize(
    ("sources", "targets"),
    [("peptides-32", "molecules-32"), ("molecules-32", "peptides-32"), ("peptides-32",) * 2],
)
def test_cross_attention(race, device, sources, targets, width):
    """The graphs of one batch are paired with those of the other in reverse order."""
    data, batch = workloads.load(sources, device), workloads.load(targets, device).batch
    batch = (batch[-1] - batch).flip(0)
    inputs = [data.features(len(own), HEADS, width) for own in (batch, data.batch, data.batch)]
    pairs = int(batch.bincount() @ data.batch.bincount())
    race(
        f"cross-attention, width {width}",
        f"{sources} to {targets}",
        ours("dot", ox.Complete.between(data.batch, batch), inputs),
        {"padded SDPA": sdpa_peers(data, inputs, batch)["padded SDPA"]},
        cost=Cost(traffic(inputs, inputs[0], 0, backward=True), 12 * pairs * HEADS * width),
        cpu=Target(each=1.5),
        cuda=Target(each=1.5),
    )


@pytest.mark.parametrize("name", ["peptides-32", "cora"])
def test_dot_with_heads_of_width_64(race, device, name):
    data = workloads.load(name, device, width=64 * HEADS)
    inputs = inputs_for("dot", data)
    race(
        "dot_attention, width 64",
        name,
        ours("dot", ox.Complete(data.batch), inputs),
        sdpa_peers(data, inputs),
        cost=cost_of("dot", inputs, data.pairs, data.nodes, target=0.6),
    )
