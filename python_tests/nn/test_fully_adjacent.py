"""`FullyAdjacent` against the same PyG layer on explicit complete edges."""

import copy
import pickle

import pytest
import torch
import torch_geometric.nn as pyg

import oversquash_ext as ox
from oversquash_ext.nn import FullyAdjacent

from support import (
    LAYERS,
    assert_equal,
    assert_same_training_step,
    complete_edges,
    make_layer,
    randomized,
    shuffled_batch,
)

NAMES = list(dict(LAYERS))


def wrapped_and_plain(name, options, device="cpu", **keywords):
    plain = randomized(make_layer(pyg, name, options)).to(device)
    return FullyAdjacent(copy.deepcopy(plain), **keywords), plain


def assert_equals_explicit_edges(wrapped, plain, batch, call=None):
    edges = complete_edges(batch, wrapped.self_pairs)
    x = torch.randn(len(batch), 5, dtype=torch.float64, device=batch.device)
    call = wrapped if call is None else call
    assert_same_training_step(
        wrapped, plain, lambda x: call(x, batch), lambda x: plain(x, edges), x
    )


@pytest.mark.parametrize(("name", "options"), LAYERS, ids=str)
@pytest.mark.parametrize("self_pairs", [True, False])
def test_outputs_and_all_gradients(device, name, options, self_pairs):
    wrapped, plain = wrapped_and_plain(name, options, device, self_pairs=self_pairs)
    for training in (True, False):
        batch = shuffled_batch([0, 4, 1, 0, 2, 9]).to(device)
        assert_equals_explicit_edges(wrapped.train(training), plain.train(training), batch)


@pytest.mark.parametrize("package", [pyg, ox.nn])
def test_values_worked_out_by_hand(package):
    x, batch = torch.tensor([[1.0], [2], [6], [5]]), torch.tensor([0, 0, 0, 1])
    gin, gcn = package.GINConv(torch.nn.Identity()), package.GCNConv(1, 1)
    torch.nn.init.ones_(gcn.lin.weight)
    assert_equal(FullyAdjacent(gin)(x, batch)[:, 0], [10, 11, 15, 10])
    assert_equal(FullyAdjacent(gin, self_pairs=False)(x, batch)[:, 0], [9, 9, 9, 5])
    assert_equal(FullyAdjacent(gin)(x, ox.Complete(batch, self_pairs=False))[:, 0], [9, 9, 9, 5])
    assert_equal(FullyAdjacent(gin, single_graph=True)(x)[:, 0], [15, 16, 20, 19])
    assert_equal(FullyAdjacent(gcn)(x, batch)[:, 0], [3, 3, 3, 5])


@pytest.mark.parametrize("name", NAMES)
def test_no_nodes(name):
    wrapped, _ = wrapped_and_plain(name, {})
    x = torch.zeros(0, 5, dtype=torch.float64, requires_grad=True)
    out = wrapped(x, torch.zeros(0, dtype=torch.int64))
    out.sum().backward()
    assert (out.shape, x.grad.shape) == ((0, 6), (0, 5))


@pytest.mark.parametrize("name", NAMES)
def test_padding_is_never_read(device, name):
    wrapped, plain = wrapped_and_plain(name, {}, device)
    mask = torch.tensor([[1, 0, 1, 1], [0, 0, 0, 0], [0, 1, 1, 0]], device=device).bool()
    x = torch.randn(3, 4, 5, dtype=torch.float64, device=device).masked_fill(
        ~mask[..., None], torch.nan
    )

    def explicit(x):
        out = plain(x[mask], complete_edges(mask.nonzero()[:, 0]))
        return out.new_zeros(3, 4, 6).index_put((mask,), out)

    assert_same_training_step(wrapped, plain, lambda x: wrapped(x, mask=mask), explicit, x)
    full = torch.randn_like(x)
    torch.testing.assert_close(wrapped(full), wrapped(full, mask=torch.ones_like(mask)))


@pytest.mark.parametrize("name", NAMES)
def test_checkpoints_load_strictly_both_ways(name):
    wrapped = torch.nn.Sequential(FullyAdjacent(make_layer(pyg, name, {})))
    plain = torch.nn.Sequential(make_layer(pyg, name, {}))
    assert list(wrapped.state_dict()) == list(plain.state_dict())
    for source, target in ((plain, wrapped), (wrapped, plain)):
        target.double().load_state_dict(randomized(source).state_dict(), assign=True)
        assert_equals_explicit_edges(wrapped[0], copy.deepcopy(plain[0]), shuffled_batch([3, 4]))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))]
)
def test_a_copy_has_weights_of_its_own(name, clone):
    wrapped, plain = wrapped_and_plain(name, {})
    cloned = clone(wrapped)
    wrapped.reset_parameters()
    assert not all(map(torch.equal, wrapped.parameters(), plain.parameters()))
    assert_equals_explicit_edges(cloned, plain, shuffled_batch([3, 4]))


@pytest.mark.parametrize("package", [pyg, ox.nn])
def test_lazy_sizes(package):
    wrapped = FullyAdjacent(package.SAGEConv(-1, 3))
    assert wrapped(torch.ones(4, 7), torch.tensor([0, 0, 1, 1])).shape == (4, 3)
    assert wrapped.lin_l.weight.shape == (3, 7)


def test_ignores_and_keeps_a_cached_graph():
    conv, x = pyg.GCNConv(2, 2, cached=True), torch.randn(3, 2)
    edge_index = torch.tensor([[0], [1]])
    sparse = conv(x, edge_index)
    out = FullyAdjacent(conv)(x, torch.zeros(3).long())
    torch.testing.assert_close(out, conv.lin(x.mean(0)).expand(3, 2))
    assert_equal(conv(x, edge_index), sparse)


@pytest.mark.parametrize(("name", "options"), LAYERS, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast(device, name, options, dtype):
    wrapped, plain = (layer.float() for layer in wrapped_and_plain(name, options, device))
    x, batch = torch.randn(9, 5, device=device).to(dtype), shuffled_batch([4, 5]).to(device)
    with torch.autocast(device.type, torch.bfloat16):
        torch.testing.assert_close(
            wrapped(x, batch), plain(x, complete_edges(batch)), rtol=0.1, atol=0.1
        )


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("padded", [False, True])
def test_compiles_whole(device, compile_whole, name, padded):
    wrapped, plain = wrapped_and_plain(name, {}, device)
    compiled = compile_whole(wrapped)

    def through_padding(x, batch):
        mask = batch == torch.arange(3, device=device)[:, None]
        return compiled(x.expand(3, -1, -1), mask=mask).sum(0)

    for sizes in ([3, 4], [5, 1, 6]):
        batch = shuffled_batch(sizes).to(device)
        assert_equals_explicit_edges(wrapped, plain, batch, through_padding if padded else compiled)


def test_func_grad_through_functional_call():
    wrapped, plain = wrapped_and_plain("GCNConv", {})
    x, batch = torch.randn(7, 5, dtype=torch.float64), shuffled_batch([3, 4])
    parameters = {name: 2 * value.detach() for name, value in plain.named_parameters()}

    def loss(parameters, module, graph):
        return torch.func.functional_call(module, parameters, (x, graph)).square().sum()

    grad = torch.func.grad(loss)
    torch.testing.assert_close(
        grad(parameters, wrapped, batch), grad(parameters, plain, complete_edges(batch))
    )


@pytest.mark.parametrize(
    ("conv", "keywords", "error", "message"),
    [
        (torch.nn.Linear(2, 2), {}, TypeError, "Linear has no fully-adjacent form"),
        (torch.relu, {}, TypeError, "must be a torch.nn.Module"),
        (pyg.GCN2Conv(2, 0.1), {}, TypeError, r"also needs x_0.*fully_adjacent\(model\)"),
        (pyg.SAGEConv(2, 2), {"edge_weight": 2}, ValueError, "SAGEConv takes none"),
        (pyg.GCNConv(2, 2), {"edge_weight": 0}, ValueError, "must be positive"),
        (pyg.GCNConv(2, 2), {"edge_weight": torch.ones(3)}, TypeError, "must be a number"),
        (pyg.GATConv(2, 2), {"edge_attr": torch.ones(3, 2)}, ValueError, "one vector for all"),
        (pyg.GATConv(2, 2), {"edge_attr": "mean"}, TypeError, "a number or a vector"),
        (pyg.RGCNConv(2, 2, 3), {"edge_type": 3}, ValueError, "num_relations=3"),
    ],
)
def test_layers_and_settings_that_cannot_work_are_refused(conv, keywords, error, message):
    with pytest.raises(error, match=message):
        FullyAdjacent(conv, **keywords)


@pytest.mark.parametrize(
    ("shape", "keywords", "error", "message"),
    [
        ((3, 2), {}, ValueError, "needs `batch`.*single_graph=True"),
        ((3, 2), {"batch": torch.zeros(2, 3).long()}, ValueError, "looks like an edge_index"),
        ((3, 2), {"batch": ox.Adjacency(torch.zeros(2, 3).long(), 3)}, TypeError, "not Adjacency"),
        ((3, 2), {"batch": torch.zeros(4).long()}, ValueError, "x has 3 rows, but the graph has 4"),
        ((3, 2), {"mask": torch.ones(1, 3).bool()}, ValueError, "needs padded"),
        ((1, 3, 2), {"batch": torch.ones(1, 3).bool()}, ValueError, "by keyword"),
        ((1, 3, 2), {"mask": torch.ones(3, 1).bool()}, ValueError, r"shape \[1, 3\]"),
        ((2,), {}, ValueError, r"\[N, d\] or \[B, N, d\]"),
    ],
)
def test_bad_input_is_named(shape, keywords, error, message):
    with pytest.raises(error, match=message):
        FullyAdjacent(pyg.GCNConv(2, 2))(torch.ones(shape), **keywords)
