"""`fully_adjacent` between two sets of nodes, and across the node types of a model."""

import copy
import pickle

import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn
from torch_geometric.data import Batch, Data, HeteroData

import oversquash_ext as ox

from pyg_support import Holder
from support import randomized, shuffled_batch

close = torch.testing.assert_close
TYPES = [("user", "rates", "film"), ("film", "rated by", "user"), ("user", "knows", "user")]


def between(source_batch, target_batch):
    return (source_batch[:, None] == target_batch).nonzero().T


def some(pairs):
    return pairs[:, torch.randint(pairs.size(1), (9,), device=pairs.device)]


def two_sets(device="cpu"):
    """The second graph has no sources, and the last no targets."""
    batches = tuple(shuffled_batch(own).to(device) for own in [(3, 0, 2, 2), (2, 1, 3)])
    x = tuple(torch.randn(len(own), 5, device=device).double() for own in batches)
    return x, some(between(*batches)), batches


@pytest.mark.parametrize("keep_edges", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda: pyg.SAGEConv(5, 4),
        lambda: pyg.GATConv((5, 5), 4, add_self_loops=False),
        lambda: pyg.TransformerConv((5, 5), 4),
    ],
)
def test_a_bipartite_layer(device, make, keep_edges):
    original, (x, edges, batches) = Holder(randomized(make())).to(device), two_sets(device)
    wanted = original(x, torch.cat([*[edges] * keep_edges, between(*batches)], 1))
    model = ox.fully_adjacent(original, keep_edges=keep_edges, max_pairs=1)
    for batch in (batches, ox.Complete.between(*batches)):
        close(model(x, edges, batch=batch), wanted)
        with ox.graphs(batch):
            close(model.forward(x, edges), wanted)


@pytest.mark.parametrize("keep_edges", [False, True])
def test_messages_that_flow_from_the_second_set_to_the_first(keep_edges):
    class Sum(pyg.MessagePassing):
        def forward(self, x, edge_index):
            return self.propagate(edge_index, x=x)

    original, (x, edges, batches) = Holder(Sum(flow="target_to_source")), two_sets()
    wanted = original(x, torch.cat([*[edges] * keep_edges, between(*batches)], 1))
    close(ox.fully_adjacent(original, keep_edges=keep_edges)(x, edges, batch=batches), wanted)


def test_one_graph_needs_no_batches():
    original, (x, edges, _) = Holder(randomized(pyg.SAGEConv(5, 4))), two_sets()
    model = ox.fully_adjacent(copy.deepcopy(original), single_graph=True)
    for features, others in [(x, {}), ((x[0], None), {"size": (7, 6)})]:
        close(
            model(features, edges, others), original(features, torch.ones(7, 6).nonzero().T, others)
        )


def test_the_batches_that_a_loader_follows_are_found():
    class Net(Holder):
        def forward(self, data):
            return self.conv((data.x_s, data.x_t), data.edge_index)

    original, (x, edges, batches) = Net(randomized(pyg.SAGEConv(5, 4))), two_sets()
    data = Data(None, edges, x_s=x[0], x_t=x[1], x_s_batch=batches[0], x_t_batch=batches[1])
    wanted = original.conv(x, between(*batches))
    close(ox.fully_adjacent(original)(data), wanted)


def test_batches_that_do_not_describe_the_two_sets_are_refused():
    (x, edges, batches), conv = two_sets(), randomized(pyg.SAGEConv(5, 4))
    model = ox.fully_adjacent(Holder(conv))
    for features, batch, message in [
        (x, batches[0], r"two sets.*batch=\(source_batch, target_batch\)"),
        ((x[0], x[0].cos()), batches[0], "two sets"),
        (x, batches[::-1], "got 7 sources, but their batch has 6"),
        (x, (batches[0], batches[1] + 1), "joins two graphs"),
        (x, (*batches, batches[0]), "a pair of tensors"),
    ]:
        with pytest.raises(ValueError, match=message):
            model(features, edges, batch=batch)
    with pytest.raises(ValueError, match="self_pairs=False has no meaning"):
        ox.fully_adjacent(ox.restore(model), self_pairs=False)(x, edges, batch=batches)


class TwoLayers(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = pyg.SAGEConv(5, 5), pyg.GraphConv(5, 4)

    def forward(self, x, edge_index):
        return self.last(self.first(x, edge_index).relu(), edge_index)


class WithHeteroConvs(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = pyg.HeteroConv({kind: pyg.SAGEConv(5, 5) for kind in TYPES})
        self.last = pyg.HeteroConv({kind: pyg.GraphConv(5, 4) for kind in TYPES})

    def forward(self, x_dict, edge_index_dict):
        hidden = {kind: own.relu() for kind, own in self.first(x_dict, edge_index_dict).items()}
        return self.last(hidden, {kind: own.clone() for kind, own in edge_index_dict.items()})


def typed_batch():
    graphs = [HeteroData() for _ in range(3)]
    for data, sizes in zip(graphs, [(2, 3), (4, 1), (1, 3)], strict=True):  # 7 of each type
        data["user"].x, data["film"].x = (torch.randn(own, 5).double() for own in sizes)
        for kind in TYPES:
            ends = [torch.randint(len(data[own].x), (3,)) for own in kind[::2]]
            data[kind].edge_index = torch.stack(ends)
    return Batch.from_data_list(graphs)


def with_pairs_in_last(model, data, self_pairs=True):
    model, batches = copy.deepcopy(model), data.batch_dict
    convs = list(getattr(model.last, "convs", model.last).values())
    for (source, _, target), conv in zip(TYPES, convs, strict=True):
        pairs = between(batches[source], batches[target])
        pairs = pairs if self_pairs or source != target else pairs[:, pairs[0] != pairs[1]]
        conv.register_forward_pre_hook(lambda _, args, pairs=pairs: (args[0], pairs))
    return model(data.x_dict, data.edge_index_dict)


MODELS = {
    "to_hetero": lambda: pyg.to_hetero(TwoLayers(), (["user", "film"], TYPES)),
    "HeteroConv": WithHeteroConvs,
}
pytestmark = pytest.mark.filterwarnings("ignore:The type 'rated by' contains invalid")


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("way", ["default", "named", "example", "no self pairs"])
def test_every_edge_type_of_the_last_layer_changes(name, way):
    original, data = randomized(MODELS[name]()), typed_batch()
    inputs = data.x_dict, data.edge_index_dict
    plain, wanted = original(*inputs), with_pairs_in_last(original, data, way != "no self pairs")
    options = {"named": {"layer": "last"}, "example": {"example": inputs}, "default": {}}
    model = ox.fully_adjacent(original, **options.get(way, {"self_pairs": False}), max_pairs=1)
    close(model(*inputs, batch_dict=data.batch_dict), wanted)
    close(ox.accelerate(model)(*inputs, batch=data.batch_dict), wanted)
    for stated in (data, data.batch_dict):
        with ox.graphs(stated):
            close([model(*inputs), model.forward(*inputs)], [wanted] * 2)
    for copied in (copy.deepcopy(copy.deepcopy(model)), pickle.loads(pickle.dumps(model))):
        close(copied(*inputs, batch_dict=data.batch_dict), wanted)
        close(ox.restore(copied)(*inputs), plain)
    assert ox.explain(model).count("fully adjacent") == len(TYPES)


@pytest.mark.parametrize("name", MODELS)
def test_node_types_compile_whole(compile_whole, name):
    original, data = randomized(MODELS[name]()), typed_batch()
    wanted = with_pairs_in_last(original, data)
    compiled = compile_whole(ox.fully_adjacent(original))
    close(compiled(data.x_dict, data.edge_index_dict, batch_dict=data.batch_dict), wanted)


def test_a_model_that_takes_a_batch_of_hetero_data():
    class Net(WithHeteroConvs):
        def forward(self, batch):
            return super().forward(batch.x_dict, batch.edge_index_dict)

    model, plain, data = randomized(Net()), WithHeteroConvs().double(), typed_batch()
    plain.load_state_dict(model.state_dict())
    close(ox.fully_adjacent(model)(data), with_pairs_in_last(plain, data))
    with pytest.raises(ValueError, match="single_graph=True"):
        model(data[0])
    sample = data[0]
    sample["user"].input_id = torch.arange(2)
    with pytest.raises(ValueError, match=r"neighbour sample.*depend on its batch"):
        model(sample)


def test_a_node_type_without_a_batch_is_named():
    model, data = ox.fully_adjacent(WithHeteroConvs().double()), typed_batch()
    with pytest.raises(ValueError, match="batch of 'film'"):
        model(data.x_dict, data.edge_index_dict, batch_dict={"user": data["user"].batch})
    with pytest.raises(ValueError, match=r"batch_dict.*sample.*depends on its batch"):
        model(data.x_dict, data.edge_index_dict)


class TypedHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.mu, self.logstd = (pyg.SAGEConv(5, 5) for _ in range(3))

    def forward(self, x, edge_index):
        x = self.first(x, edge_index).relu()
        return self.mu(x, edge_index), self.logstd(x, edge_index)


def test_the_heads_of_a_heterogeneous_model():
    data = typed_batch()
    inputs, original = (
        (data.x_dict, data.edge_index_dict),
        pyg.to_hetero(TypedHeads(), data.metadata()).double(),
    )
    with pytest.raises(ValueError, match=r"side by side.*layer=\['mu', 'logstd'\]"):
        ox.fully_adjacent(copy.deepcopy(original))(*inputs, batch_dict=data.batch_dict)
    named = ox.fully_adjacent(copy.deepcopy(original), ["mu", "logstd"])
    assert ox.explain(ox.fully_adjacent(original, example=inputs)) == ox.explain(named)


def test_a_heterogeneous_layer_that_does_not_run_last_is_refused():
    model, data = WithHeteroConvs().double(), typed_batch()
    first = model.first
    del model.first
    model.first = first
    with pytest.raises(ValueError, match="ran after it"):
        ox.fully_adjacent(model)(data.x_dict, data.edge_index_dict, batch_dict=data.batch_dict)


def test_edge_types_may_share_one_layer():
    model, data = pyg.HeteroConv(dict.fromkeys(TYPES, pyg.SAGEConv(5, 4))).double(), typed_batch()
    pairs = {kind: between(data[kind[0]].batch, data[kind[2]].batch) for kind in TYPES}
    wanted = model(data.x_dict, pairs)
    with ox.graphs(data):
        close(ox.fully_adjacent(model)(data.x_dict, data.edge_index_dict), wanted)


def test_bases_are_refused_by_name():
    model = pyg.to_hetero_with_bases(TwoLayers(), (["user", "film"], TYPES), 2)
    with pytest.raises(TypeError, match="to_hetero_with_bases"):
        ox.fully_adjacent(model)


def test_layers_that_run_both_ways_between_two_sets():
    class BothWays(nn.Module):
        def __init__(self):
            super().__init__()
            self.there, self.back = pyg.SAGEConv(5, 5), pyg.SAGEConv(5, 5)

        def forward(self, x, edge_index):
            return self.back((self.there(x, edge_index), x[0]), edge_index.flip(0))

    model, (x, edges, batches) = randomized(BothWays()), two_sets()
    wanted = model(x, between(*batches))
    close(ox.fully_adjacent(model, ["there", "back"])(x, edges, batch=batches), wanted)
    batches = torch.tensor([0, 0, 1]), torch.tensor([0, 1, 1])
    with pytest.raises(ValueError, match=r"Both sets have 3 nodes.*graphs"):
        model((x[0][:3], x[1][:3]), torch.tensor([[0, 2], [0, 2]]), batch=batches)
