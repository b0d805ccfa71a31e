"""One softmax over real edges and all pairs, against PyG's layers on the two as one list."""

import copy

import pytest
import torch
import torch_geometric.nn as pyg
from torch_geometric.utils import add_self_loops, scatter, softmax

import oversquash_ext as ox

from support import assert_same_training_step, complete_edges, randomized, shuffled_batch

SIZES = [1, 40, 0, 3]
LAYERS = [
    ("TransformerConv", {}),
    ("TransformerConv", {"edge_dim": 3}),
    ("GATConv", {"edge_dim": 9}),  # too wide to be mapped in the kernel
    ("GATv2Conv", {"edge_dim": 9}),
    *(
        (name, options)
        for name in ("GATConv", "GATv2Conv")
        for options in (
            {},
            {"add_self_loops": False},
            {"edge_dim": 3},
            {"edge_dim": 3, "add_self_loops": False},
            {"edge_dim": 3, "fill_value": "sum"},
            {"edge_dim": 3, "fill_value": 0.5},
        )
    ),
]


class Model(torch.nn.Module):
    def __init__(self, name, options, package=pyg):
        super().__init__()
        self.conv = getattr(package, name)(5, 4, heads=2, **options)
        self.pair_attr = torch.nn.Parameter(torch.randn(options.get("edge_dim", 1)))

    def forward(self, x, edge_index, edge_attr, batch):
        return self.conv(x, edge_index, edge_attr)

    def changed(self, **how):
        edge_attr = self.pair_attr if self.conv.edge_dim else None
        return ox.fully_adjacent(self, edge_attr=edge_attr, max_pairs=0, **how)


def problem(device, width):
    """The edges hold loops, and some are repeated."""
    batch = shuffled_batch(SIZES)
    pairs = complete_edges(batch)
    loop = (batch == 1).nonzero()[:1].expand(2, 2)
    edges = torch.cat([pairs[:, torch.randint(pairs.size(1), (60,))], pairs[:, :2], loop], 1)
    floats = torch.randn(len(batch) * 5 + 64 * (width or 0), dtype=torch.float64)
    return floats.to(device), edges.to(device), batch.to(device)


def unpacked(floats):
    x, attr = floats[: sum(SIZES) * 5], floats[sum(SIZES) * 5 :]
    return x.view(-1, 5), attr.view(64, -1) if len(attr) else None


def on_one_list(model, x, edges, attr, batch, monkeypatch, self_pairs, keep_edges, edge_weight):
    pairs, kept = complete_edges(batch, self_pairs), edges.size(1) * keep_edges
    joined = torch.cat([edges[:, :kept], pairs], 1)
    if attr is not None:
        attr = torch.cat([attr[:kept], model.pair_attr.expand(pairs.size(1), -1)])
    logs = torch.cat([x.new_zeros(kept), -batch.bincount()[batch[pairs[1]]].double().log()])
    weights = logs[joined[0] != joined[1]].exp().unsqueeze(1)
    if getattr(model.conv, "add_self_loops", False):
        logs = torch.cat([logs[joined[0] != joined[1]], x.new_zeros(len(x))])

    def with_weighted_loops(index, features, fill_value, num_nodes):
        if features is not None and isinstance(fill_value, str):
            sums, total = (
                scatter(own, index[1], 0, len(x)) for own in (weights * features, weights)
            )
            fill_value = sums if fill_value == "sum" else sums / total.where(total > 0, 1)
        return add_self_loops(index, features, fill_value, num_nodes)

    def weighted(scores, *rest):
        return softmax(scores + logs.unsqueeze(1), *rest)

    with monkeypatch.context() as patch:
        if edge_weight == "mean":
            patch.setitem(model.conv.message.__globals__, "softmax", weighted)
            patch.setitem(model.conv.message.__globals__, "add_self_loops", with_weighted_loops)
        return model.conv(x, joined, attr)


@pytest.mark.parametrize(
    ("self_pairs", "keep_edges", "edge_weight"),
    [(True, True, None), (False, True, None), (True, True, "mean"), (False, False, "mean")],
)
@pytest.mark.parametrize(("name", "options"), LAYERS, ids=str)
def test_it_is_the_layer_on_one_list(
    device, monkeypatch, name, options, self_pairs, keep_edges, edge_weight
):
    how = {"self_pairs": self_pairs, "keep_edges": keep_edges, "edge_weight": edge_weight}
    plain = randomized(Model(name, options)).to(device)
    ours = Model(name, options, pyg if self_pairs else ox.nn).double().to(device)
    ours.load_state_dict(plain.state_dict())
    ours.changed(**how)
    floats, edges, batch = problem(device, options.get("edge_dim"))

    def run_ours(floats):
        x, attr = unpacked(floats)
        return ours(x, edges, attr, batch)

    def run_plain(floats):
        x, attr = unpacked(floats)
        return on_one_list(plain, x, edges, attr, batch, monkeypatch, **how)

    assert_same_training_step(ours, plain, run_ours, run_plain, floats)


@pytest.mark.parametrize("name", ["GATConv", "GATv2Conv", "TransformerConv"])
def test_a_subclass_weighs_the_pairs_as_the_fast_form_does(name):
    fast = randomized(Model(name, {"edge_dim": 3}))
    own = copy.deepcopy(fast)
    own.conv.__class__ = type("Mine", (type(fast.conv),), {})
    floats, edges, batch = problem("cpu", 3)
    x, attr = unpacked(floats)
    how = {"keep_edges": True, "edge_weight": "mean"}
    torch.testing.assert_close(*(one.changed(**how)(x, edges, attr, batch) for one in (own, fast)))
    assert "its own code" in ox.explain(own)


@pytest.mark.filterwarnings("ignore:A fully-adjacent GATConv")
@pytest.mark.parametrize("name", ["GATConv", "GATv2Conv", "TransformerConv"])
def test_dropout_drops_each_edge_pair_and_loop_on_its_own(device, name):
    """Two equal nodes with an edge each way: three sources, of which each is kept or not."""
    options = {"dropout": 0.5, "bias": False} | ({"root_weight": False} if name[0] == "T" else {})
    model = Model(name, options).to(device).changed(keep_edges=True)
    nodes = torch.arange(2000, device=device)
    inputs = torch.ones(2000, 5, device=device), torch.stack([nodes ^ 1, nodes]), None, nodes // 2
    kept = (model(*inputs) / model.eval()(*inputs))[:, 0] * 3 / 2
    torch.testing.assert_close(kept, kept.round(), atol=1e-3, rtol=0)
    shares = kept.round().long().bincount() / 2000
    assert shares.tolist() == pytest.approx([1 / 8, 3 / 8, 3 / 8, 1 / 8], abs=0.04)


def test_it_compiles_whole_with_edge_features(device, compile_whole):
    model = randomized(Model("GATv2Conv", {"edge_dim": 3})).to(device)
    eager, traced = (copy.deepcopy(model).changed(keep_edges=True) for _ in range(2))
    floats, edges, batch = problem(device, 3)
    x, attr = unpacked(floats)
    torch.testing.assert_close(
        compile_whole(traced)(x, edges, attr, batch), eager(x, edges, attr, batch)
    )


def test_features_for_the_pairs_alone_are_refused():
    floats, edges, batch = problem("cpu", 0)
    model = Model("GATConv", {"edge_dim": 3}).double().changed(keep_edges=True)
    with pytest.raises(ValueError, match="needs edge_attr for the real edges too"):
        model(unpacked(floats)[0], edges, None, batch)
