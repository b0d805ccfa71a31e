"""A fully-adjacent layer gets the batch or the mask of its own nodes, or the call is refused."""

import copy

import pytest
import torch
import torch_geometric.nn as pyg
from torch_geometric.data import Batch, Data

import oversquash_ext as ox

from pyg_support import Chain, Holder, Mean, edges_within, problem
from support import complete_edges

X = torch.tensor([[1.0], [2], [3], [10]])
HALVES, LAST_THREE = torch.tensor([0, 0, 1, 1]), torch.tensor([0, 1, 1, 1])
# It lies within one graph of either batch.
EDGE = torch.tensor([[2], [3]])
BY_HALVES, BY_LAST_THREE = (
    torch.tensor([[1.5], [1.5], [6.5], [6.5]]),
    torch.tensor([[1.0], [5], [5], [5]]),
)


class Reordering(Holder):
    def forward(self, x, edge_index):
        return self.conv(x.flip(0), len(x) - 1 - edge_index)


@pytest.mark.parametrize("how", ["plain", "built", "compiled", "transformed"])
def test_an_edge_between_two_graphs_is_an_error(device, compile_whole, how):
    if how == "built" and device.type == "cuda":
        pytest.skip("a GPU reports it once the result is ready")
    model = ox.fully_adjacent(Reordering(pyg.GCNConv(1, 1))).to(device)
    x, batch, edges = X.to(device), LAST_THREE.to(device), EDGE.to(device)
    batch = ox.Complete(batch) if how == "built" else batch
    run = compile_whole(model) if how == "compiled" else model
    run = torch.func.jacrev(lambda *a: model(*a, batch=batch)) if how == "transformed" else run
    keywords = {} if how == "transformed" else {"batch": batch}
    with pytest.raises(ValueError, match=r"joins two graphs.*FullyAdjacent.*check_batch=False"):
        run(x, edges, **keywords)
    assert run(x, edges - 1, **keywords).isfinite().all()


@pytest.mark.filterwarnings("ignore:Sparse")
def test_every_kind_of_edges_is_checked():
    crossing = torch.tensor([[1], [2]])
    matrix = torch.sparse_coo_tensor(crossing, torch.ones(1), (4, 4), check_invariants=True)
    model = ox.fully_adjacent(Holder(pyg.SAGEConv(1, 1)))
    for edges in (crossing.int(), ox.Adjacency(crossing, 4), matrix, matrix.to_sparse_csr()):
        with pytest.raises(ValueError, match="joins two graphs"):
            model(X, edges, batch=HALVES)
    with pytest.raises(IndexError, match=r"edge_index\[1\] holds 4"):
        model(X, EDGE + 1, batch=HALVES)


def test_groups_may_be_chosen_on_purpose():
    model = ox.fully_adjacent(Holder(Mean()), check_batch=False)
    torch.testing.assert_close(model(X, torch.tensor([[1], [2]]), batch=HALVES), BY_HALVES)


class SecondEncoder(Holder):
    def forward(self, x, batch, other_x, other_edges, other_batch):
        return self.conv(other_x, other_edges)


class Unnamed(Holder):
    def forward(self, x, links, batch, second_batch):
        return self.conv(x, links)


class Siamese(Holder):
    def forward(self, first, second):
        return [self.conv(data.x, data.edge_index) for data in (first, second)]


class SiameseOnTensors(Holder):
    def forward(self, x, e1, b1, e2, b2):
        return self.conv(x, e1), self.conv(x, e2)


class BesideData(Holder):
    def forward(self, data, batch):
        return self.conv(data.x, data.edge_index)


class Deriving(Holder):
    def forward(self, first, second=None):
        return self.conv(first.x, first.edge_index.clone())


def test_a_batch_goes_with_the_edges_that_came_beside_it():
    model = ox.fully_adjacent(SecondEncoder(Mean()))
    torch.testing.assert_close(model(X, HALVES, X, EDGE, LAST_THREE), BY_LAST_THREE)
    both = [Data(X, EDGE.clone(), batch=batch) for batch in (HALVES, LAST_THREE)]
    model = ox.fully_adjacent(Siamese(Mean()), "conv")
    for keywords in ({}, {"batch": HALVES}):
        torch.testing.assert_close(model(*both, **keywords), [BY_HALVES, BY_LAST_THREE])


def test_a_choice_that_cannot_be_made_is_refused():
    first, second = (Data(X, EDGE, batch=batch) for batch in (HALVES, LAST_THREE))
    calls = [
        (Unnamed, (X, EDGE, HALVES, LAST_THREE), {}),
        (Deriving, (first, second), {}),
        (BesideData, (second, HALVES), {}),
        (Deriving, (Data(X, EDGE, batch=HALVES, x_t_batch=LAST_THREE),), {}),
        (SiameseOnTensors, (X, EDGE, HALVES, EDGE.clone(), LAST_THREE), {"batch": HALVES}),
    ]
    for kind, arguments, keywords in calls:
        with pytest.raises(ValueError, match=r"several batches.*FullyAdjacent"):
            ox.fully_adjacent(kind(Mean()), "conv")(*arguments, **keywords)
        chosen = {"batch": HALVES} if kind not in (Unnamed, BesideData) else {}
        out = ox.fully_adjacent(kind(Mean()), "conv", check_batch=False)(*arguments, **chosen)
        torch.testing.assert_close(out[0] if isinstance(out, tuple) else out, BY_HALVES)


def test_a_batch_that_is_equal_or_does_not_fit_is_no_rival():
    model, edges = ox.fully_adjacent(Unnamed(Mean())), torch.tensor([[0], [1]])
    for other in (HALVES.clone(), HALVES[:3], LAST_THREE):
        torch.testing.assert_close(model(X, edges, HALVES, other), BY_HALVES)
    graphs = Batch.from_data_list([Data(x, edges) for x in X.split(2)], follow_batch=["x"])
    torch.testing.assert_close(ox.fully_adjacent(Deriving(Mean()))(graphs), BY_HALVES)


def test_a_layer_that_is_handed_the_pooled_batch_uses_it():
    class Pooling(Chain):
        def __init__(self):
            super().__init__(pyg.ChebConv(5, 5, 2))
            self.pool = pyg.TopKPooling(5)

        def forward(self, x, edge_index, batch, is_explicit=False):
            x, edge_index, _, batch, *_ = self.pool(x, edge_index, batch=batch)
            return self.convs[0](
                x, complete_edges(batch) if is_explicit else edge_index, None, batch
            )

    model, (x, _, batch) = Pooling().double(), problem()
    inputs = x, edges_within(batch := batch.sort().values), batch
    expected = model(*inputs, is_explicit=True)
    torch.testing.assert_close(ox.fully_adjacent(model)(*inputs), expected)


class Clustering(Holder):
    def forward(self, x, adj, mask):
        x, adj, _, _ = pyg.dense_diff_pool(x, adj, x * torch.arange(4.0), mask)
        return self.conv(x, torch.ones_like(adj))


class Normalising(Holder):
    def forward(self, x, adj, mask):
        return self.conv(x, adj / 2 + torch.eye(4))


def test_a_mask_serves_the_nodes_but_not_their_clusters():
    x, mask = X[None] / 5, torch.tensor([[True, True, False, False]])
    conv, adj = pyg.DenseSAGEConv(1, 1), (mask[:, :, None] & mask[:, None]).float()
    clusters = Clustering(conv)
    model = ox.fully_adjacent(copy.deepcopy(clusters))
    torch.testing.assert_close(model(x, adj, mask), clusters(x, adj, mask))
    model = ox.fully_adjacent(Normalising(copy.deepcopy(conv)))
    torch.testing.assert_close(model(x, adj, mask), conv(x, adj, mask))


def test_blocks_of_one_matrix_are_checked_too():
    class Dense(Holder):
        def forward(self, x, adj):
            return self.conv(x, adj)

    with pytest.raises(ValueError, match="joins two graphs"):
        ox.fully_adjacent(Dense(pyg.DenseGCNConv(1, 1)))(X, torch.ones(4, 4), batch=HALVES)
