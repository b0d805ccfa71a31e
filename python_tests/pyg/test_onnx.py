"""Changed models and ops in onnxruntime, on other batches than the one that was exported.

An export takes seconds, and a run of it a millisecond. So each export serves many batches.
"""

import copy

import onnxruntime
import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn
from torch.export import Dim

import oversquash_ext as ox

from pyg_support import edges_within, mlp
from support import aggregate_by_loop, complete_edges, randomized, shuffled_batch

pytestmark = pytest.mark.filterwarnings(
    "ignore:While compiling, we found certain side effects", "ignore::FutureWarning"
)


def problem(sizes, edges):
    batch = shuffled_batch(sizes)
    edge_index = edges_within(batch, edges) if edges else torch.zeros(2, 0, dtype=torch.int64)
    return torch.randn(len(batch), 5), edge_index, batch


def other_problems():
    """With one node, no edges, an empty graph, isolated nodes, loops and repeated edges."""
    yield from (problem([1], 0), problem([1], 2), problem([1, 1, 5], 0), problem([3, 0, 70], 30))
    for _ in range(20):
        sizes = torch.randint(1, 9, (int(torch.randint(1, 6, ())),))
        yield problem(sizes.tolist(), int(torch.randint(40, ())))


def exported(model, *example):
    """Returns a function that runs the model's ONNX graph."""
    shapes = [{own.dim() - 1 if own.size(0) == 2 else 0: Dim.DYNAMIC} for own in example]
    program = torch.onnx.export(model.eval(), example, dynamic_shapes=shapes, verbose=False)
    proto = program.model_proto
    assert {node.domain for node in proto.graph.node} == {""}
    assert "ScatterND" not in {node.op_type for node in proto.graph.node}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 2, 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)

    def run(*inputs):
        names = (own.name for own in session.get_inputs())
        feed = {name: own.numpy() for name, own in zip(names, inputs, strict=True)}
        return [torch.from_numpy(out) for out in session.run(None, feed)]

    return run


def assert_close(found, expected):
    """float32 against float64."""
    torch.testing.assert_close(found, expected, check_dtype=False, rtol=1e-4, atol=1e-4)


class TwoLayers(nn.Module):
    def __init__(self, first, last):
        super().__init__()
        self.first, self.last = first, last

    def forward(self, x, edge_index, batch):
        return self.last(self.first(x, edge_index).tanh(), edge_index)

    def on_pairs(self, x, edge_index, pairs):
        return self.last(self.first(x.double(), edge_index).tanh(), pairs)


LAYERS = {
    "GCN": lambda: pyg.GCNConv(5, 5),
    "GIN": lambda: pyg.GINConv(mlp(5, 7, 5), eps=0.2),
    "GraphSAGE": lambda: pyg.SAGEConv(5, 5),
    "GAT": lambda: pyg.GATConv(5, 5, heads=2, concat=False),
}


@pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)
def test_an_accelerated_layer_and_a_fully_adjacent_one(make):
    plain = randomized(TwoLayers(make(), make())).eval()
    model = ox.accelerate(ox.fully_adjacent(copy.deepcopy(plain).float()))
    run = exported(model, *problem([4, 1, 6], 20))
    for x, edge_index, batch in other_problems():
        expected = plain.on_pairs(x, edge_index, complete_edges(batch))
        assert_close(run(x, edge_index, batch), [expected])


class Pooled(nn.Module):
    """PyG counts the graphs with `int`, so this takes the exporter's strict tracer."""

    def __init__(self, conv):
        super().__init__()
        self.conv = ox.nn.FullyAdjacent(conv)

    def forward(self, x, batch):
        return pyg.global_mean_pool(self.conv(x, batch).tanh(), batch)


def test_a_wrapped_layer_with_global_pooling():
    plain, (x, _, batch) = randomized(OwnLayer()), problem([4, 1, 6], 0)
    run = exported(Pooled(copy.deepcopy(plain).float()), x, batch)
    for x, _, batch in other_problems():
        expected = pyg.global_mean_pool(plain(x.double(), complete_edges(batch)).tanh(), batch)
        assert_close(run(x, batch), [expected])


class OwnLayer(nn.Module):
    """Uses the scatters that the exporter would get wrong."""

    def __init__(self):
        super().__init__()
        self.lin = nn.Linear(10, 5)

    def forward(self, x, edge_index):
        source, target = edge_index
        messages = self.lin(torch.cat([x[source], x[target]], 1)).relu()
        index = target.unsqueeze(1).expand_as(messages)
        mean = x.clone().scatter_reduce_(0, index, messages, "mean", include_self=False)
        return mean.index_add(0, target, messages, alpha=0.5)


@pytest.fixture(scope="module")
def own_layers():
    plain = randomized(TwoLayers(OwnLayer(), OwnLayer()))
    model = copy.deepcopy(plain).float()
    ox.accelerate(ox.fully_adjacent(model, self_pairs=False, keep_edges=True, max_pairs=5000))
    return plain, exported(model, *problem([4, 1, 6], 20))


def test_own_layers(own_layers):
    plain, run = own_layers
    for x, edge_index, batch in other_problems():
        pairs = torch.cat([edge_index, complete_edges(batch, self_pairs=False)], 1)
        assert_close(run(x, edge_index, batch), [plain.on_pairs(x, edge_index, pairs)])


def test_the_step_of_an_own_layer_that_stays_on_the_edges():
    layer = randomized(OwnLayer())
    plain = TwoLayers(layer, layer)
    model = ox.fully_adjacent(copy.deepcopy(plain).float(), layer="first", steps=-1)
    model.eval()(*problem([3, 2], 5))  # It shows its steps, on another batch than the example.
    run = exported(model, *problem([4, 1, 6], 20))
    for x, edge_index, batch in other_problems():
        expected = plain.on_pairs(x, edge_index, complete_edges(batch))
        assert_close(run(x, edge_index, batch), [expected])


@pytest.mark.parametrize(
    ("edge", "batch", "fault"),
    [
        ([-1, 0], [0, 0], 7001),
        ([0, 1], [-1, -1], 7001),
        ([0, 1], [0, 1], 7002),
        ([0, 1], [0] * 72, 7003),
    ],
)
def test_bad_input_fails_with_its_number(own_layers, edge, batch, fault):
    with pytest.raises(Exception, match=f"idx={fault}"):
        own_layers[1](torch.ones(len(batch), 5), torch.tensor(edge)[:, None], torch.tensor(batch))


class OverPairs(nn.Module):
    def forward(self, x, scores, batch):
        pairs, others = ox.Complete(batch), ox.Complete(batch, self_pairs=False)
        attended = ox.ops.gat_attention(x.unsqueeze(1), scores[:, :1], scores[:, 1:], pairs)
        return attended[:, 0], *(ox.ops.aggregate(x, others, own) for own in ("sum", "min"))


@pytest.fixture(scope="module")
def over_pairs():
    return exported(OverPairs(), torch.randn(7, 3), torch.randn(7, 2), shuffled_batch([3, 4]))


def dense_gat(x, scores, batch):
    logits = nn.functional.leaky_relu(scores.double()[:, 0] + scores.double()[:, 1:], 0.2)
    return logits.masked_fill(batch[:, None] != batch, -torch.inf).softmax(1) @ x.double()


@pytest.mark.parametrize("spread", [0, 1, 30, 1e4])
def test_sums_over_pairs_keep_each_graphs_digits(over_pairs, spread):
    """The graphs differ in scale by 1e30, and whole scores tie."""
    for _, _, batch in other_problems():
        scales = 10.0 ** torch.randint(-15, 16, (9, 1))[batch]
        x, scores = torch.randn(len(batch), 3) * scales, torch.randn(len(batch), 2) * spread
        scores, others = scores.round(), complete_edges(batch, self_pairs=False)
        expected = [aggregate_by_loop(x.double(), others, len(x), own) for own in ("sum", "min")]
        assert_close(
            [out / scales for out in over_pairs(x, scores, batch)],
            [out / scales for out in (dense_gat(x, scores, batch), *expected)],
        )


@pytest.mark.parametrize("extreme", [1e8, -torch.inf, torch.nan])
def test_one_extreme_node_spoils_neither_itself_nor_another_graph(over_pairs, extreme):
    x, scores, batch = torch.randn(7, 3), torch.randn(7, 2), torch.tensor([0, 0, 0, 1, 1, 1, 1])
    before = over_pairs(x, scores, batch)
    x[0] = scores[0] = extreme
    after = over_pairs(x, scores, batch)
    assert_close([out[3:] for out in after], [out[3:] for out in before])
    assert_close([out[0] for out in after[1:]], [out[0] for out in before[1:]])
    torch.testing.assert_close(after[2][1], x[[0, 2]].amin(0), equal_nan=True)


def test_fully_adjacent_gat_lists_no_pairs(over_pairs):
    """This graph's pairs would take 80 GB as one index."""
    x, batch = torch.randn(100_000, 3), torch.zeros(100_000, dtype=torch.int64)
    scores = torch.randn(len(x), 2)
    logits = nn.functional.leaky_relu(scores.double()[:, 0] + scores.double()[:9, 1:], 0.2)
    expected = logits.softmax(1) @ x.double()
    torch.testing.assert_close(over_pairs(x, scores, batch)[0][:9], expected.float())


class Scatters(nn.Module):
    def forward(self, x, edge_index):
        args = x[edge_index[0]], edge_index[1], 0, None, x.size(0)
        return *ox.torch_scatter.scatter_max(*args), ox.torch_scatter.scatter_mul(*args)


def test_torch_scatter_fixes_no_size():
    run = exported(Scatters(), *problem([4, 1, 6], 20)[:2])
    for x, edge_index, _ in other_problems():
        assert_close(run(x, edge_index), list(Scatters()(x.double(), edge_index)))


class Dropping(nn.Module):
    def forward(self, x):
        pairs = ox.Complete.from_sizes([3])
        return ox.ops.dot_attention(x, x, x, pairs, dropout=0.5)


def test_what_cannot_be_exported_says_why():
    with pytest.raises(torch.onnx.OnnxExporterError, match="Attention dropout cannot be exported"):
        exported(Dropping(), torch.randn(3, 1, 4))
