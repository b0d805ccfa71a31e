"""Input other than one matrix of nodes and an edge_index is right, or clearly refused."""

import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn
from torch_geometric.data import Data, HeteroData
from torch_geometric.utils import to_torch_csr_tensor

import oversquash_ext as ox

from pyg_support import (
    STOCK,
    Chain,
    Holder,
    edge_inputs,
    problem,
    with_explicit_edges,
)
from support import complete_edges


def test_static_graphs_and_missing_features_run_on_explicit_edges():
    _, edge_index, batch = problem()
    edges, x = complete_edges(batch), torch.randn(3, 11, 5)
    model = Holder(pyg.GCNConv(5, 6))
    expected = model(x, edges)
    torch.testing.assert_close(ox.fully_adjacent(model)(x, edge_index, batch=batch), expected)
    model = Holder(pyg.RGCNConv(11, 6, 3))
    expected = model(None, edges, {"edge_type": 0 * edges[0]})
    out = ox.fully_adjacent(model)(None, edge_index, edge_inputs(model.conv, 20), batch=batch)
    torch.testing.assert_close(out, expected)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_matrix_input_is_right_or_refused():
    x, edge_index, batch = problem()
    x, matrix = x.float(), to_torch_csr_tensor(edge_index.flip(0), size=11)
    model = STOCK["GraphSAGE"]()
    expected = with_explicit_edges(model, batch)(x, matrix)
    torch.testing.assert_close(ox.fully_adjacent(model)(x, matrix, batch=batch), expected)
    for conv, keep_edges in ((pyg.LEConv(5, 6), False), (pyg.SAGEConv(5, 6), True)):
        with pytest.raises(TypeError, match=r"no sparse (or dense )?matrix"):
            ox.fully_adjacent(Holder(conv), keep_edges=keep_edges)(x, matrix, batch=batch)


def test_an_explicit_layer_returns_its_attention_weights():
    x, edge_index, batch = problem()
    others = {"x_0": x, "return_attention_weights": True}
    model = Holder(pyg.FAConv(5)).double()
    expected = model(x, complete_edges(batch).flip(0), others)
    out = ox.fully_adjacent(model)(x, edge_index, others, batch=batch)
    torch.testing.assert_close(out, expected)


class TwoLayers(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = pyg.SAGEConv(5, 5), pyg.SAGEConv(5, 5)

    def forward(self, x, edge_index):
        return self.last(self.first(x, edge_index), edge_index)


def test_a_heterogeneous_model_can_be_accelerated_and_have_one_layer_changed():
    x, edge_index, batch = problem()
    data = HeteroData({"a": {"x": x}, "b": {"x": x.cos()}})
    for relation in (("a", "to", "a"), ("a", "to", "b")):
        data[relation].edge_index = edge_index
    inputs = data.x_dict, data.edge_index_dict
    model = pyg.to_hetero(TwoLayers(), data.metadata()).double()
    expected = model(*inputs)
    torch.testing.assert_close(ox.accelerate(model)(*inputs), expected)
    hidden = model.first["a__to__a"](x, edge_index)
    expected["a"] = model.last["a__to__a"](hidden, complete_edges(batch))
    torch.testing.assert_close(
        ox.fully_adjacent(model, "last.a__to__a")(*inputs, batch=batch), expected
    )


def test_neighbour_samples_are_refused():
    class TakesData(Chain):
        def forward(self, data):
            return super().forward(data.x, data.edge_index)

    x, edge_index, _ = problem()
    model = ox.fully_adjacent(STOCK["GraphSAGE"](layers=2).double(), single_graph=True)
    with pytest.raises(ValueError, match="neighbour sample"):
        model(x, edge_index, num_sampled_nodes_per_hop=[2, 4, 5], num_sampled_edges_per_hop=[8, 12])
    sample = Data(x, edge_index, n_id=torch.arange(11), input_id=torch.arange(2), batch_size=2)
    with pytest.raises(ValueError, match="neighbour sample"):
        ox.fully_adjacent(TakesData().double(), single_graph=True)(sample)


def test_pooling_midway_names_the_layer_and_the_way_out():
    class Pooling(Chain):
        def __init__(self):
            super().__init__()
            self.pool = pyg.TopKPooling(5)

        def forward(self, x, edge_index, batch):
            x, edge_index, *_ = self.pool(self.convs[0](x, edge_index), edge_index, batch=batch)
            return self.convs[1](x, edge_index)

    x, edge_index, batch = problem()
    with pytest.raises(ValueError, match=r"'convs.1' got 6 nodes.*FullyAdjacent"):
        ox.fully_adjacent(Pooling().double())(x, edge_index, batch.sort().values)
