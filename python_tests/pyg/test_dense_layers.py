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
            assert model(x, ones, mask).dtype == Dense(name)(x, ones, mask).dtype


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
        model(padded, adj, batch=batch)
    blocks = to_dense_adj(edge_index, max_num_nodes=11)[0].double()
    torch.testing.assert_close(model(x, blocks, batch=batch)[0], expected)


def test_real_edges_cannot_be_kept():
    with pytest.raises(ValueError, match="dense matrix"):
        ox.fully_adjacent(Densifying(), keep_edges=True)
