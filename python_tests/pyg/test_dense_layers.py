"""Models of PyG's dense layers, against a matrix of ones among each graph's real nodes."""

import copy

import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn
from torch_geometric.utils import to_dense_adj, to_dense_batch

import oversquash_ext as ox

from pyg_support import edges_within, problem
from support import assert_same_training_step, randomized

LAYERS = {
    "GCN": (lambda: pyg.DenseGCNConv(5, 6), {}),
    "GCN improved": (lambda: pyg.DenseGCNConv(5, 6, improved=True, bias=False), {}),
    "GCN no loops": (lambda: pyg.DenseGCNConv(5, 6, improved=True), {"add_loop": False}),
    "GIN": (lambda: pyg.DenseGINConv(nn.Linear(5, 6), 0.3, True), {}),
    "GIN by slot": (lambda: pyg.DenseGINConv(nn.BatchNorm1d(4)), {"add_loop": False}),
    "GraphConv": (lambda: pyg.DenseGraphConv(5, 6), {}),
    "GraphConv mean": (lambda: pyg.DenseGraphConv(5, 6, "mean"), {}),
    "GraphConv max": (lambda: pyg.DenseGraphConv(5, 6, "max"), {}),
    "SAGE": (lambda: pyg.DenseSAGEConv(5, 6, normalize=True), {}),
    "GAT": (lambda: pyg.DenseGATConv(5, 3, 2), {}),
    "GAT averaged": (lambda: pyg.DenseGATConv(5, 3, 2, False, 0.4, bias=False), {}),
}
MASK = torch.tensor([[1, 0, 1, 1], [0, 0, 0, 0], [0, 1, 0, 0], [1, 1, 1, 1]]).bool()


class Dense(nn.Module):
    def __init__(self, name):
        super().__init__()
        make, self.options = LAYERS[name]
        self.first, self.last = pyg.DenseSAGEConv(5, 5), make()

    def forward(self, x, adj, mask=None, last_adj=None):
        x = self.first(x, adj, mask).tanh()
        return self.last(x, adj if last_adj is None else last_adj, mask, **self.options)


def ones_among(mask, self_pairs=True):
    pairs = (mask[:, :, None] & mask[:, None, :]).double()
    return pairs if self_pairs else pairs * (1 - torch.eye(mask.size(1), device=mask.device))


def assert_equals_a_matrix_of_ones(name, mask, self_pairs=True, call=lambda model: model):
    device = "cpu" if mask is None else mask.device
    plain = randomized(Dense(name)).to(device)
    model = ox.fully_adjacent(copy.deepcopy(plain), self_pairs=self_pairs)
    x, adj = torch.randn(4, 4, 5).double().to(device), torch.rand(4, 4, 4).double().to(device)
    ones, run = ones_among(torch.ones_like(MASK) if mask is None else mask, self_pairs), call(model)
    assert_same_training_step(
        model, plain, lambda x: run(x, adj, mask), lambda x: plain(x, adj, mask, ones), x
    )


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("self_pairs", [True, False])
def test_outputs_and_all_gradients(device, name, self_pairs):
    assert_equals_a_matrix_of_ones(name, MASK.to(device), self_pairs)
    assert_equals_a_matrix_of_ones(name, None, self_pairs)


@pytest.mark.parametrize("name", ["GCN", "GIN", "GAT"])
def test_compiles_whole(compile_whole, name):
    assert_equals_a_matrix_of_ones(name, MASK, call=compile_whole)


@pytest.mark.parametrize("name", ["GCN", "GIN", "GraphConv max", "SAGE", "GAT"])
def test_one_layer_never_reads_padding_and_keeps_pygs_dtype(name):
    conv, x = LAYERS[name][0](), torch.randn(4, 4, 5)
    layer, ones = ox.nn.FullyAdjacent(conv), ones_among(MASK).float()
    poisoned = x.masked_fill(~MASK[..., None], torch.nan)
    torch.testing.assert_close(layer(poisoned, mask=MASK), conv(x, ones, MASK))
    model = ox.fully_adjacent(Dense(name))
    with torch.autocast("cpu", torch.bfloat16):
        for mask in (None, MASK):
            assert model(x, ones + 1, mask).dtype == Dense(name)(x, ones, mask).dtype


class Densifying(nn.Module):
    """Never hands its layer a mask."""

    def __init__(self):
        super().__init__()
        self.conv = pyg.DenseGraphConv(5, 6)

    def forward(self, x, adj):
        return self.conv(x, adj)


def test_a_layer_without_a_mask_takes_the_models_or_asks_for_one():
    x, _, batch = problem()
    edge_index = edges_within(batch := batch.sort().values)
    (padded, mask), adj = to_dense_batch(x, batch), torch.zeros(3, 6, 6).double()
    plain = Densifying().double()
    model = ox.fully_adjacent(copy.deepcopy(plain))
    expected = plain(padded, ones_among(mask))[mask]
    torch.testing.assert_close(model(padded, adj, mask=mask)[mask], expected)
    with pytest.raises(ValueError, match="padded graphs without a mask"):
        model(padded, adj, batch=batch)  # No edge shows on which side the padding lies.
    adj = to_dense_adj(edge_index, batch).double()
    torch.testing.assert_close(model(padded, adj, batch=batch)[mask], expected)
    blocks = to_dense_adj(edge_index, max_num_nodes=11)[0].double()
    torch.testing.assert_close(model(x, blocks, batch=batch)[0], expected)


def path(nodes):
    return torch.ones(nodes - 1).diag(1)


ORDER = torch.tensor([2, 0, 3, 1])
UNCLEAR = {
    "blocks": torch.block_diag(path(2), path(2)),
    "shuffled blocks": torch.block_diag(path(2), path(2))[ORDER][:, ORDER],
    "padding": torch.stack([path(4), torch.block_diag(path(3), path(1))]),
    "padding with loops": torch.stack([path(4), torch.block_diag(path(1), path(3))]) + torch.eye(4),
    "NaN in the padding": nn.functional.pad(path(3), (0, 1, 0, 1), value=torch.nan),
    "no edges": torch.zeros(2, 4, 4),
}


@pytest.mark.parametrize("name", UNCLEAR)
def test_a_matrix_that_is_not_connected_needs_a_word(name):
    plain, x, adj = Densifying(), torch.randn(2, 4, 5), UNCLEAR[name]
    model, expected = ox.fully_adjacent(copy.deepcopy(plain)), plain(x, torch.ones(4, 4))
    with pytest.raises(ValueError, match=r"mask=.*batch=.*single_graph=True"):
        model(x, adj)
    torch.testing.assert_close(model(x, adj, mask=torch.ones(2, 4)), expected)
    torch.testing.assert_close(model(x, path(4)[ORDER][:, ORDER]), expected)
    torch.testing.assert_close(ox.fully_adjacent(plain, single_graph=True)(x, adj), expected)


def test_compiled_code_checks_the_matrix_too(compile_whole):
    plain, x = Densifying(), torch.randn(4, 5)
    model = compile_whole(ox.fully_adjacent(copy.deepcopy(plain)))
    torch.testing.assert_close(model(x, path(4)), plain(x, torch.ones(4, 4)))
    with pytest.raises(ValueError, match="not connected"):
        model(x, UNCLEAR["blocks"])
    with pytest.raises(ValueError, match="joins two graphs"):
        model(x, path(4), batch=torch.tensor([0, 0, 1, 1]))


def test_clusters_need_no_mask_even_if_their_graph_has_no_edges():
    class Pooling(Densifying):
        def forward(self, x, adj, mask, ones=None):
            x, adj, _, _ = pyg.dense_diff_pool(x, adj, x[..., :2], mask)
            return self.conv(x, adj if ones is None else ones)

    plain, x, adj = Pooling(), torch.randn(4, 4, 5), ones_among(MASK, self_pairs=False).float()
    model = ox.fully_adjacent(copy.deepcopy(plain))
    torch.testing.assert_close(model(x, adj, MASK), plain(x, adj, MASK, torch.ones(2, 2)))


def test_a_mask_of_the_training_nodes_is_no_padding():
    class Training(Densifying):
        def forward(self, x, adj, mask):
            return self.conv(x, adj)[0, mask]

    plain, x = Training(), torch.randn(4, 5)
    expected = plain(x, torch.ones(4, 4), MASK[0])
    torch.testing.assert_close(ox.fully_adjacent(plain)(x, path(4), MASK[0]), expected)


def test_one_layer_asks_for_the_mask_of_rows_that_look_padded():
    layer, x = ox.nn.FullyAdjacent(pyg.DenseGCNConv(5, 6)), torch.randn(2, 4, 5)
    x[0, 2:] = 0
    with pytest.raises(ValueError, match="mask="):
        layer(x)
    x[1, 0] = 0
    torch.testing.assert_close(layer(x), layer.conv(x, torch.ones(4, 4)))


@pytest.mark.parametrize("name", ["GCN", "GIN", "SAGE", "GAT"])
@pytest.mark.parametrize("keep_edges", [False, True])
def test_a_weight_for_the_pairs_and_the_real_edges_beside_them(name, keep_edges):
    plain, adj = randomized(Dense(name)), torch.rand(4, 4, 4).double() * ones_among(MASK)
    options = {"edge_weight": 0.3, "keep_edges": keep_edges, "max_pairs": 64 * (name == "GAT")}
    model, last = ox.fully_adjacent(copy.deepcopy(plain), **options), keep_edges * adj
    assert_same_training_step(
        model,
        plain,
        lambda x: model(x, adj, MASK),
        lambda x: plain(x, adj, MASK, last + 0.3 * ones_among(MASK)),
        torch.randn(4, 4, 5).double(),
    )


@pytest.mark.parametrize("options", [{}, {"edge_weight": 1}])
def test_further_leading_dimensions(options):
    plain, x = randomized(Dense("GCN")), torch.randn(3, 4, 4, 5).double()
    model, adj = ox.fully_adjacent(copy.deepcopy(plain), **options), torch.rand(4, 4, 4).double()
    for mask in (MASK[..., None].half(), MASK.long()):
        torch.testing.assert_close(model(x, adj, mask), plain(x, adj, MASK, ones_among(MASK)))
    torch.testing.assert_close(model(x, adj[0]), plain(x, adj[0], None, torch.ones_like(adj[0])))


def test_vmap_over_masks():
    model, x = ox.fully_adjacent(randomized(Dense("GAT"))), torch.randn(4, 4, 5).double()
    adj = ones_among(MASK)
    torch.testing.assert_close(torch.vmap(model)(x, adj, MASK.int())[:, 0], model(x, adj, MASK))
