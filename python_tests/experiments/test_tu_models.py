"""Each model against PyG on explicit edges, in float64."""

import copy
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.data import Batch

from oversquash_ext._common.errors import UserError
from oversquash_ext._data.packed import PackedGraphs
from oversquash_ext._data.tu.colours import Colours, _distinct_lists
from oversquash_ext._data.tu.dataset import Dataset, read_dataset
from oversquash_ext._data.tu.node_sets import FeatureSums, NodeSets, as_one_batch
from oversquash_ext.experiments.tu._config import preset_grid
from oversquash_ext.experiments.tu._models import build_model
from oversquash_ext.experiments.tu._models.dgcnn import nodes_kept
from oversquash_ext.experiments.tu._models.diffpool import check_fits

import plain_tu
from support import complete_edges, real_data, shuffled_batch

CLOSE = {"rtol": 1e-6, "atol": 1e-7}


def random_graphs(sizes, one_hot=False, density=0.2):
    """Nodes come shuffled, and some are isolated."""
    graph_of = shuffled_batch(sizes)
    pairs = complete_edges(graph_of)
    edges = pairs[:, (pairs[0] < pairs[1]) & (torch.rand(pairs.size(1)) < density)]
    x = torch.eye(3)[torch.randint(2, graph_of.shape)] if one_hot else torch.randn(len(graph_of), 3)
    labels = torch.arange(len(sizes)) % 2
    return PackedGraphs.pack(x.double(), torch.cat([edges, edges.flip(0)], 1), graph_of, labels)


def model_for(name, fa, graphs, has_attributes=True, **fixed):
    (point,) = preset_grid("quick", name, has_attributes, width=6, **fixed)
    data = Dataset("random", graphs, 4, has_attributes, [], False, [], graphs.labels, False)
    return build_model(name, fa, point, data).to(graphs.x)


def pyg_batch(graphs, chosen):
    every = plain_tu.as_pyg_graphs(graphs)
    return Batch.from_data_list([every[number] for number in chosen]).to(graphs.x.device)


def backward(out):
    logits, own_loss = out if isinstance(out, tuple) else (out, 0)
    (logits.sin().sum() + own_loss).backward()


@pytest.mark.parametrize("fa", [False, True])
@pytest.mark.parametrize(
    ("name", "fixed"),
    [
        ("sage", {"aggregation": "sum"}),
        ("sage", {"aggregation": "mean"}),
        ("sage", {"aggregation": "max"}),
        ("dgcnn", {"quantile": 0.6}),
        ("diffpool", {"layers": 1}),
        ("diffpool", {"layers": 2}),
        ("nostruct", {"has_attributes": True}),
        ("nostruct", {"has_attributes": False}),
    ],
)
def test_outputs_and_gradients(device, name, fixed, fa):
    graphs = random_graphs([5, 1, 25, 11, 40, 2]).to(device)
    chosen = torch.tensor([4, 1, 0, 3, 2])
    ours = model_for(name, fa, graphs, **fixed).train(name == "diffpool")
    assert_agrees(name, graphs, graphs, ours, chosen)


def assert_agrees(name, graphs, source, ours, chosen):
    twin = copy.deepcopy(ours)
    out, expected = (
        ours(source.batch(chosen)),
        getattr(plain_tu, name)(twin, pyg_batch(graphs, chosen)),
    )
    torch.testing.assert_close(out, expected, **CLOSE)
    backward(out)
    backward(expected)
    grads = [{key: p.grad for key, p in model.named_parameters()} for model in (ours, twin)]
    torch.testing.assert_close(*grads, **CLOSE)


@pytest.mark.parametrize("one_hot", [False, True])
@pytest.mark.parametrize("fa", [False, True])
@pytest.mark.parametrize(("aggregation", "layers"), [("sum", 3), ("mean", 5), ("sum", 1)])
def test_sage_from_walks(device, aggregation, layers, fa, one_hot):
    graphs = random_graphs([5, 1, 25, 11, 0, 40, 2], one_hot).to(device)
    ours = model_for("sage", fa, graphs, aggregation=aggregation, layers=layers)
    source = NodeSets(ours.walks(as_one_batch(graphs)), graphs)
    assert_agrees("sage", graphs, source, ours, torch.tensor([5, 1, 0, 3, 2]))
    for chosen in map(torch.tensor, ([4], [0, 4, 6])):  # With the graph that has no nodes.
        torch.testing.assert_close(ours(source.batch(chosen)), ours(graphs.batch(chosen)), **CLOSE)


@pytest.mark.parametrize(
    ("fixed", "nodes", "features", "gains"),
    [
        ({}, 100, 12, True),
        ({}, 100, 13, False),
        ({}, 2**27, 3, False),
        ({"aggregation": "max"}, 100, 3, False),
        ({"layers": 64}, 100, 3, False),
    ],
)
def test_walks_serve_only_where_they_are_exact_and_small(fixed, nodes, features, gains):
    model = model_for("sage", False, random_graphs([2]), **{"aggregation": "sum"} | fixed)
    assert model.gains_from_walks(torch.empty(nodes, features, device="meta")) == gains


@pytest.mark.parametrize("has_attributes", [False, True])
def test_no_struct_without_edges(device, has_attributes):
    graphs = random_graphs([5, 1, 25, 0, 11]).to(device)
    ours = model_for("nostruct", False, graphs, has_attributes)
    source = NodeSets(graphs.x, graphs) if has_attributes else FeatureSums(graphs)
    assert_agrees("nostruct", graphs, source, ours, torch.tensor([4, 3, 1, 0]))


def assert_gin_agrees(graphs, source, ours, chosen):
    with torch.no_grad():
        for conv in ours.convs:
            conv.eps += 0.3 * conv.eps.requires_grad
    plain = plain_tu.PlainGIN(ours)
    optimizers = [torch.optim.SGD(model.parameters(), 1e-3) for model in (ours, plain)]
    # A wrong gradient shows after a step, and a wrong running statistic at evaluation.
    for training in (True, True, False):
        out = ours.train(training)(source.batch(chosen))
        expected = plain.train(training)(pyg_batch(graphs, chosen))
        torch.testing.assert_close(out, expected, **CLOSE)
        for logits, optimizer in zip((out, expected), optimizers, strict=True):
            backward(logits)
            optimizer.step()


@pytest.mark.parametrize("by_colour", [False, True])
@pytest.mark.parametrize("fa", [False, True])
@pytest.mark.parametrize(
    ("layers", "pooling", "train_eps"),
    [(4, "sum", False), (1, "mean", False), (2, "mean", True), (1, "sum", True)],
)
def test_gin(device, layers, pooling, train_eps, fa, by_colour):
    if by_colour and device.type != "cpu":
        pytest.skip("colours serve the CPU alone")
    graphs = random_graphs([5, 1, 25, 11, 0, 2], one_hot=by_colour, density=0.1).to(device)
    ours = model_for("gin", fa, graphs, layers=layers, pooling=pooling, train_eps=train_eps)
    source = Colours(graphs, layers - fa) if by_colour else graphs
    assert_gin_agrees(graphs, source, ours, torch.tensor([3, 4, 1, 0, 2]))


@given(sizes=st.lists(st.integers(1, 9), min_size=1, max_size=6), density=st.floats(0, 1))
def test_colours_are_those_of_weisfeiler_and_leman(sizes, density):
    graphs = random_graphs(sizes, one_hot=True, density=density)
    source, target = graphs.edges
    names = [tuple(row) for row in graphs.x.tolist()]
    for colours in Colours(graphs, 3)._node_colours.tolist():
        assert len(set(names)) == len(set(colours)) == len(set(zip(names, colours, strict=True)))
        names = [
            (name, *sorted(names[other] for other in source[target == node]))
            for node, name in enumerate(names)
        ]


@given(
    st.lists(st.lists(st.integers(0, 2), max_size=11), min_size=1), st.sampled_from([0, 1, 3000])
)
def test_lists_are_numbered_by_length_and_content(lists, shared):
    lists = [(1,) * shared + tuple(entries) for entries in lists]
    distinct = sorted(set(lists), key=lambda entries: (len(entries), entries))
    values = torch.tensor([value for entries in lists for value in entries], dtype=torch.int64)
    count, numbers = _distinct_lists(values, torch.tensor(list(map(len, lists))))
    assert (count, numbers.tolist()) == (len(distinct), list(map(distinct.index, lists)))


def test_a_batch_with_few_of_the_colours():
    graphs = random_graphs([3, 4, 300], one_hot=True, density=0.02)
    ours = model_for("gin", False, graphs)
    assert_gin_agrees(graphs, Colours(graphs, 4), ours, torch.tensor([1, 0]))


def test_gin_drops_its_first_term_at_evaluation_and_no_other():
    graphs = random_graphs([5, 6, 7])
    model, batch = model_for("gin", False, graphs, dropout=1.0), graphs.batch(torch.arange(3))
    assert not model(batch).any()
    dropped = model.eval()(batch)
    with torch.no_grad():
        model.head_weights[0] = model.head_biases[0] = model.dropout = 0
    torch.testing.assert_close(dropped, model(batch))


@pytest.mark.parametrize("name", ["gin", "sage", "dgcnn", "diffpool", "nostruct"])
@pytest.mark.parametrize("graph", [0, 1], ids=["no node", "one node"])
def test_the_smallest_batches(name, graph):
    graphs = random_graphs([0, 1, 6], one_hot=True)
    model = model_for(name, name != "nostruct", graphs)
    for source in (graphs, Colours(graphs, 3))[: 1 + (name == "gin")]:
        backward(model(source.batch(torch.tensor([graph]))))
    for tensor in (*model.buffers(), *(parameter.grad for parameter in model.parameters())):
        assert tensor.isfinite().all()


def test_diffpool_refuses_what_would_not_fit():
    with pytest.raises(UserError, match="8 graphs of up to 6,000 nodes"):
        check_fits(8, 6000)


@pytest.mark.parametrize(("name", "kept"), [("NCI1", [30, 46]), ("ENZYMES", [36, 48])])
def test_dgcnn_keeps_as_many_nodes_as_in_errica_et_al(name, kept):
    sizes = read_dataset(real_data(name), 0).graphs.sizes
    assert [nodes_kept(sizes, quantile) for quantile in (0.6, 0.9)] == kept


def test_gin_by_colour_on_real_molecules():
    data = read_dataset(real_data("NCI1"), 0)
    data = replace(data, graphs=data.graphs._replace(x=data.graphs.x.double()))
    ours = model_for("gin", False, data.graphs)
    assert_gin_agrees(data.graphs, data.colours(4), ours, torch.randperm(4110)[:64])
