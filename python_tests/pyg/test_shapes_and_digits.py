"""Samples before the nodes, and coordinates far from the origin."""

import copy

import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn

import oversquash_ext as ox

from pyg_support import FAST, Holder, edge_inputs, problem, ran_fast, values_of_pairs
from support import assert_same_training_step, complete_edges, randomized

# PyG takes no samples in the other layers.
WITH_SAMPLES = {
    name: FAST[name]
    for name in (
        *("GCNConv", "GCNConv raw", "GCNConv reversed", "SGConv", "APPNP", "TAGConv", "ChebConv"),
        *("SAGEConv", "SAGEConv multi", "GraphConv", "FiLMConv", "FiLMConv relations"),
        *("EdgeConv", "EdgeConv deep", "ResGatedGraphConv", "GINEConv plain"),
    )
} | {
    "GINConv": lambda: pyg.GINConv(nn.BatchNorm1d(11)),
    "GENConv": lambda: pyg.GENConv(5, 6, "mean", norm="layer"),
}
NOT_FUSED = ("ChebConv", "ResGatedGraphConv", "GINEConv plain")


@pytest.mark.parametrize("name", WITH_SAMPLES)
@pytest.mark.parametrize("how", ["accelerated", "pairs", "other pairs", "edges and pairs"])
def test_samples_have_the_fast_form(device, name, how):
    plain = Holder(randomized(WITH_SAMPLES[name]())).to(device)
    _, edge_index, batch = problem(device=device)
    real, keywords = edge_inputs(plain.conv, 20, device), {"batch": batch}
    edges = complete_edges(batch, how != "other pairs").flip(0)
    new = values_of_pairs(real, edges.size(1), edge_type=2 * (how == "edges and pairs"))
    if how == "accelerated":
        model, keywords, edges, new = ox.accelerate(copy.deepcopy(plain)), {}, edge_index, real
    else:
        options = {"self_pairs": how != "other pairs", "keep_edges": how == "edges and pairs"}
        model = ox.fully_adjacent(copy.deepcopy(plain), "conv", **options)
    if how == "edges and pairs":
        edges, new = (
            torch.cat([edge_index, edges], 1),
            {k: torch.cat([real[k], new[k]]) for k in real},
        )
    for samples in [(11,)] if name == "GINConv" else [(2, 3), (11,)]:
        x = torch.randn(*samples, 11, 5, dtype=torch.float64).to(device)
        assert_same_training_step(
            model,
            plain,
            lambda x: model(x, edge_index, real, **keywords),
            lambda x: plain(x, edges, new),
            x,
        )
    if how in ("pairs", "other pairs") or (how == "accelerated" and name not in NOT_FUSED):
        assert ran_fast(model), ox.explain(model)


def test_a_part_that_tells_samples_apart_gets_them():
    plain, (_, edge_index, batch) = Holder(pyg.SAGEConv(5, 6)), problem()
    plain.conv.lin_l.register_forward_hook(lambda _module, _args, out: out.softmax(0))
    model, x = ox.fully_adjacent(copy.deepcopy(plain)), torch.randn(3, 11, 5)
    torch.testing.assert_close(model(x, edge_index, batch=batch), plain(x, complete_edges(batch)))
    assert "its own code" in ox.explain(model)


@pytest.mark.parametrize("name", ["EdgeConv", "EdgeConv linear", "EdgeConv mean", "EdgeConv deep"])
@pytest.mark.parametrize("change", [ox.fully_adjacent, ox.accelerate])
@pytest.mark.parametrize("far_graphs", ["all", "one"])
def test_differences_of_far_coordinates_keep_their_digits(device, name, change, far_graphs):
    plain, (x, edge_index, batch) = Holder(FAST[name]()).to(device), problem([30, 4, 9], device)
    first = next(own for own in plain.modules() if isinstance(own, nn.Linear))
    first.weight.data[:, :5] = 0  # So only the differences count.
    origins = torch.tensor([5e6, -3e6, 7e5] if far_graphs == "all" else [0, 4e6, 0]).to(device)
    x = (8 * x + origins[batch, None]).float()
    model, keywords = (
        change(copy.deepcopy(plain)),
        {"batch": batch} if change is ox.fully_adjacent else {},
    )
    edges = complete_edges(batch) if keywords else edge_index

    def results(module, out):
        (grad,) = torch.autograd.grad(out.sum(), next(module.parameters()))
        return out, grad[:, 5:]

    exact = copy.deepcopy(plain).double()
    found, peers = results(model, model(x, edge_index, **keywords)), results(plain, plain(x, edges))
    for own, peer, right in zip(
        found, peers, results(exact, exact(x.double(), edges)), strict=True
    ):
        floor = 8 * torch.finfo().eps * right.norm()
        assert (own - right).norm() <= 3 * torch.maximum((peer - right).norm(), floor)
    assert ran_fast(model)
