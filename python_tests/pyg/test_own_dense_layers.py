"""Users' layers for an adjacency matrix, against themselves on each graph's matrix of ones."""

import copy
import inspect
import pickle

import dense_layers
import pytest
import torch
from dense_layers import LAYERS, LINEAR
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_geometric.data import Batch, Data
from torch_geometric.utils import to_dense_adj, to_dense_batch

import oversquash_ext as ox

from support import assert_same_training_step, randomized

MASK = torch.tensor([[1, 0, 1, 1], [0, 1, 0, 0], [1, 1, 1, 1], [1, 1, 0, 0]]).bool()
BATCH = torch.tensor([0, 2, 0, 2, 2, 1, 0])
close = torch.testing.assert_close


def call(layer, x, adj, mask=None):
    names = list(inspect.signature(layer.forward).parameters)
    arguments = (adj, x) if names[0] == "A" else (x, adj)
    if len(names) == 3:
        arguments += (torch.ones(x.shape[:-1], dtype=torch.bool) if mask is None else mask,)
    return layer(*arguments)


class Model(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, adj, mask=None):
        return call(self.layer, x, adj, mask)


class Plain(Model):
    def forward(self, x, adj):
        return self.layer(x, adj)


def on_one_graph(layer, x, adj=None, self_pairs=True, edge_weight=1.0):
    pairs = torch.ones(len(x), len(x), dtype=x.dtype) - (not self_pairs) * torch.eye(len(x))
    pairs = pairs / len(x) if edge_weight == "mean" else pairs * edge_weight
    pairs = pairs if adj is None else pairs + adj
    return call(layer, x, pairs) if 2 in layer.RANKS else call(layer, x[None], pairs[None])[0]


def graph_by_graph(layer, x, mask, adj=None, **options):
    real = [None if adj is None else adj[i][own][:, own] for i, own in enumerate(mask)]
    graphs = zip(x, mask, real, strict=True)
    return torch.cat([on_one_graph(layer, x[own], adj, **options) for x, own, adj in graphs])


def poisoned(mask=MASK):
    return torch.randn(*mask.shape, 5).double().masked_fill(~mask[..., None], torch.nan)


def limit(kind):
    return {"max_pairs": 0} if kind in LINEAR else {}


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize(
    "options", [{}, {"self_pairs": False, "edge_weight": 0.5}, {"edge_weight": "mean"}], ids=str
)
def test_one_layer_on_padding_and_on_a_batch(kind, options):
    if kind is dense_layers.PyGat and "self_pairs" in options:
        options = {"edge_weight": 0.5}  # A node without neighbours would attend to every slot.
    plain = randomized(kind())
    is_listed = "mean" in options.values() and kind in (dense_layers.Dgcnn, dense_layers.Gated)
    layer = ox.nn.FullyAdjacent(copy.deepcopy(plain), **options, **{} if is_listed else limit(kind))
    assert_same_training_step(
        layer,
        plain,
        lambda x: layer(x, mask=MASK)[MASK],
        lambda x: graph_by_graph(plain, x, MASK, **options),
        poisoned(),
    )
    assert not layer(poisoned(), mask=MASK)[~MASK].any()
    if kind is not dense_layers.MoleculeAttention and (
        2 in kind.RANKS or kind.__name__ == "MeanSage"
    ):
        x, members = torch.randn(7, 5).double(), torch.arange(3)[:, None] == BATCH
        expected = graph_by_graph(plain, x.expand(3, -1, -1), members, **options)
        close(layer(x, BATCH)[BATCH.argsort(stable=True)], expected)


@pytest.mark.parametrize("kind", LAYERS[1:])
@pytest.mark.parametrize("keep_edges", [False, True])
def test_a_model_on_padding(kind, keep_edges):
    plain, adj = randomized(Model(kind())), torch.rand(4, 4, 4).double()
    options = {"keep_edges": True, "edge_weight": "mean"} if keep_edges else limit(kind)
    model = ox.accelerate(ox.fully_adjacent(copy.deepcopy(plain), **options))
    theirs = {"adj": adj, "edge_weight": "mean"} if keep_edges else {}
    assert_same_training_step(
        model,
        plain,
        lambda x: model(x, adj, MASK)[MASK],
        lambda x: graph_by_graph(plain.layer, x, MASK, **theirs),
        poisoned(),
    )
    if not keep_edges:
        assert (
            "sums within each graph; cost n d" if kind in LINEAR else "real matrix"
        ) in ox.explain(model)


@pytest.mark.parametrize("keep_edges", [False, True])
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_matrix_of_blocks(keep_edges, layout):
    plain = randomized(Plain(dense_layers.Kipf()))
    model = ox.fully_adjacent(copy.deepcopy(plain), max_pairs=0, keep_edges=keep_edges)
    ones = (BATCH[:, None] == BATCH).double()
    adj = ones * torch.rand(7, 7)
    assert_same_training_step(
        model,
        plain,
        lambda x: model(x, adj.to_sparse(layout=layout), batch=BATCH),
        lambda x: plain(x, ones + keep_edges * adj),
        torch.randn(7, 5).double(),
    )


class Running(nn.Module):
    """Runs any function of the nodes and the matrix."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, adj):
        is_watched = torch.eye and torch.diag_embed  # A layer's code shows that it makes these.
        return is_watched and self.function(x, adj)


def with_diagonal(x, a):
    a, slot = (a / (1 + x[..., :1] ** 2)).clone(), torch.arange(4)
    a[:, slot, slot] = 2
    return a @ x


def in_place(x, a):
    a = a.clone()
    a += torch.eye(4)
    a.div_(a.sum(-1, keepdim=True)).mul_(x[..., :1])
    return a @ x


def factor_changed_later(x, a):
    factor = x[..., :1].clone()
    a = a * factor
    factor.zero_()
    return a @ x


LAZY = {
    "from the right": lambda x, a: (x.mT @ (a * x[..., :1])).mT,
    "vectors": lambda x, a: (a * x[..., :1]) @ x[0, :, 0].cos() + x[0, :, 1] @ (x[..., :1] * a),
    "einsum": lambda x, a: torch.einsum("...ij,...jd", a * x[..., :1], x),
    "einsum over graphs": lambda x, a: torch.einsum("bji,jd->di", a * x[..., :1], x[2]),
    "einsum of degrees": lambda x, a: torch.einsum("bij->bj", a * x[..., :1]),
    "einsum of factors": lambda x, a: torch.einsum("bi,bij,jb->bij", x[..., 0], a, x[..., 1].T) @ x,
    "sums": lambda x, a: (b := a * x[..., :1]).sum(1) + b.mean(2) + b.sum() + b.sum((0, -1)),
    "integer degrees": lambda x, a: x * (a != 0).sum(-1, keepdim=True) + a.long().sum(1)[..., None],
    "one by one": lambda x, a: torch.stack(
        [b.t().mm(y) for b, y in zip(a * x[..., :1], x, strict=True)]
    ),
    "slices": lambda x, a: (a * x[..., :1])[1:, None].expand(3, 2, 4, 4).reshape(6, 4, 4) @ x[0],
    "permuted": lambda x, a: (a * x[..., :1]).view(2, 2, 4, 4).permute(1, 0, 3, 2) @ x[0],
    "differences": lambda x, a: (
        (torch.diag_embed(x[..., 0]) - a / 2).sub(-a * x[..., :1], alpha=3) @ x
    ),
    "learned matrix": lambda x, a: (x[0, :, :4] + a).mT @ x,
    "thresholds": lambda x, a: (a + torch.eye(4) * 2).clamp(max=2.5).pow(2).float().double() @ x,
    "diagonal": with_diagonal,
    "in place": in_place,
    "factor changed later": factor_changed_later,
}


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a):
        return a * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


def changed_through_a_view(x, a):
    a = a * x[..., :1]
    transposed = a.mT
    a.mul_(2)
    transposed[0].mul_(3)
    return a @ x + transposed @ x


def changed_after_a_copy(x, a):
    a = a * x[..., :1]
    copied = a.mT.contiguous()
    a[0].mul_(3)
    return a @ x + copied @ x


REAL = {
    "copy": changed_after_a_copy,
    "softmax": lambda x, a: (a * x[..., :1]).softmax(-1) @ x,
    "complement": lambda x, a: (1 - a) @ x,
    "corner": lambda x, a: (a * x[..., :1])[:, :2, 1:] @ x[:, 1:],
    "channels": lambda x, a: (a.unsqueeze(-1) * x.unsqueeze(1)).amax(2),
    "graphs and rows swapped": lambda x, a: a.transpose(0, 1) @ x,
    "custom Function": lambda x, a: Doubled.apply(a * x[..., :1]) @ x,
    "checkpoint": lambda x, a: checkpoint(torch.matmul, a * x[..., :1], x, use_reentrant=False),
    "view": changed_through_a_view,
    "returned": lambda x, a: a * x[..., :1],
}


@pytest.mark.parametrize("name", LAZY | REAL)
@pytest.mark.parametrize("self_pairs", [True, False])
def test_each_op_equals_that_on_the_real_matrix(name, self_pairs):
    plain = Plain(Running((LAZY | REAL)[name]))
    ones = (MASK[:, :, None] & MASK[:, None]) * (1 - (not self_pairs) * torch.eye(4).double())
    options = {"self_pairs": self_pairs, "max_pairs": 0 if name in LAZY else 64}
    model, x = ox.fully_adjacent(copy.deepcopy(plain), "layer", **options), torch.randn(4, 4, 5)
    assert_same_training_step(
        model, plain, lambda x: model(x, ones, mask=MASK) + 0, lambda x: plain(x, ones), x.double()
    )


def test_the_real_matrix_is_bounded_and_its_op_is_named():
    with pytest.raises(
        ValueError, match=r"`where` at dense_layers.py:\d+.* 64 entries .*max_pairs=63"
    ):
        ox.nn.FullyAdjacent(dense_layers.PyGat(), max_pairs=63)(torch.randn(4, 4, 5))


def test_a_matrix_too_large_for_any_memory():
    x, plain = torch.randn(1, 200_000, 5).double(), randomized(dense_layers.RowNormalised())
    h = plain.lin(x)
    close(ox.nn.FullyAdjacent(plain)(x), (h.sum(1, keepdim=True) + h) / 200_001)


def test_a_node_that_is_left_out_costs_the_others_no_digits():
    layer = ox.nn.FullyAdjacent(Running(lambda x, a: a @ x), self_pairs=False)
    assert layer(torch.tensor([[[1e8], [1]]])).flatten().tolist() == [1, 1e8]


def test_half_precision_and_autocast():
    layer = ox.nn.FullyAdjacent(Running(lambda x, a: a / 70_000 @ x))
    close(layer(torch.ones(1, 70_000, 1).half())[0, 0].item(), 1.0, rtol=2e-2, atol=0)
    plain, x = dense_layers.Symmetric(), torch.randn(2, 4, 5)
    with torch.autocast("cpu", torch.bfloat16):
        close(ox.nn.FullyAdjacent(plain)(x), plain(x, torch.ones(2, 4, 4)), rtol=0.02, atol=0.02)


@pytest.mark.parametrize("matrices", [(), (4, 1), (4, 3)])
def test_further_leading_dimensions(matrices):
    plain, x = randomized(Plain(dense_layers.DiffPoolConv())), torch.randn(4, 3, 4, 5).double()
    model, adj = (
        ox.fully_adjacent(copy.deepcopy(plain), max_pairs=0),
        torch.rand(*matrices, 4, 4).double(),
    )
    close(model(x, adj), plain(x, torch.ones_like(adj)))
    ones = (MASK[:, :, None] & MASK[:, None]).double()
    close(model(x, adj, mask=MASK), plain(x, ones[:, None]))


def test_loops_on_the_padding_keep_a_division_by_the_degree_finite():
    class Mean(dense_layers.Layer):
        def forward(self, x, adj):
            return self.lin(adj @ x / adj.sum(-1, keepdim=True))

    plain = randomized(Plain(Mean()))
    model = ox.fully_adjacent(copy.deepcopy(plain))
    adj = (MASK[:, :, None] & MASK[:, None]) * torch.rand(4, 4, 4).double() + torch.eye(4)
    assert_same_training_step(
        model,
        plain,
        lambda x: model(x, adj, mask=MASK)[MASK],
        lambda x: graph_by_graph(plain.layer, x, MASK),
        poisoned(),
    )


def test_a_remembered_matrix_is_hidden_and_kept():
    class Caching(dense_layers.Layer):
        normalised = None

        def forward(self, x, adj):
            if self.normalised is None:
                self.normalised = adj / adj.sum(-1, keepdim=True)
            return self.lin(self.normalised @ x)

    plain, x = Caching(), torch.randn(1, 4, 5)
    sparse = plain(x, torch.eye(4)[None])
    close(ox.nn.FullyAdjacent(plain)(x), plain.lin(x.mean(1, keepdim=True)).expand(1, 4, 6))
    close(plain(x, None), sparse)


def test_hooks_see_the_matrix_of_ones():
    plain, x, seen = dense_layers.MeanSage(), torch.randn(4, 4, 5), []
    expected = graph_by_graph(plain, x, MASK)
    plain.register_forward_pre_hook(lambda _layer, args: seen.append(args[1].tolist()))
    close(ox.nn.FullyAdjacent(plain)(x, mask=MASK)[MASK], expected)
    assert seen == [(MASK[:, :, None] & MASK[:, None]).tolist()]


class Readout(nn.Module):
    def forward(self, x, adj):
        return x * adj.sum(-1, keepdim=True)


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = dense_layers.DiffPoolConv(), dense_layers.DiffPoolConv(6)
        self.readout = Readout()

    def forward(self, x, adj, last_adj=None):
        x, last_adj = self.first(x, adj), adj if last_adj is None else last_adj
        return self.readout(checkpoint(self.last, x, last_adj, use_reentrant=False), adj)


def test_the_last_layer_is_found_copied_checkpointed_and_restored():
    plain, x, adj = randomized(Stack()), torch.randn(4, 4, 5).double(), torch.rand(4, 4, 4).double()
    model = pickle.loads(pickle.dumps(ox.accelerate(ox.fully_adjacent(copy.deepcopy(plain)))))
    ones = (MASK[:, :, None] & MASK[:, None]).double()
    assert_same_training_step(
        model, plain, lambda x: model(x, adj, mask=MASK), lambda x: plain(x, adj, ones), x
    )
    assert "first (DiffPoolConv): left alone: it takes a dense matrix" in ox.explain(model)
    close(ox.restore(model)(x, adj), plain(x, adj))


def test_compiles_and_exports_whole(compile_whole):
    plain, adj = randomized(Plain(dense_layers.Symmetric())), torch.rand(4, 4, 4).double()
    model = ox.fully_adjacent(copy.deepcopy(plain), edge_weight="mean")
    compiled = compile_whole(model)
    assert_same_training_step(
        model,
        plain,
        lambda x: compiled(x, adj, mask=MASK.float())[MASK],
        lambda x: graph_by_graph(plain.layer, x, MASK, edge_weight="mean"),
        poisoned(),
    )
    x, any_size = torch.randn(3, 6, 5).double(), torch.export.Dim.DYNAMIC
    shapes = [{0: any_size, 1: any_size}, {0: any_size, 1: any_size, 2: any_size}]
    exported = torch.export.export(
        model, (x[:2, :3].clone(), adj[:2, :3, :3].clone()), dynamic_shapes=shapes
    )
    close(
        exported.module()(x, torch.rand(3, 6, 6).double()),
        plain(x, torch.ones(3, 6, 6).double() / 6),
    )
    with pytest.raises(ValueError, match="not connected"):
        exported.module()(x, torch.eye(6).double().repeat(3, 1, 1))


@pytest.mark.parametrize(
    ("shape", "mask", "message"),
    [
        ((4, 4, 5), ~MASK, "0 wherever its matrix has edges"),
        ((4, 4, 5), MASK[:, :3], r"shape \[4, 4\]"),
        ((4, 4, 5), MASK.log(), "additive"),
        ((4, 4, 4, 5), MASK, "dimension of size 1"),
    ],
)
def test_a_mask_that_may_mean_something_else_is_refused(shape, mask, message):
    adj = (MASK[:, :, None] & MASK[:, None]).float() if len(shape) == 3 else torch.ones(4, 4)
    with pytest.raises(ValueError, match=message):
        ox.fully_adjacent(Plain(dense_layers.DiffPoolConv()))(torch.ones(shape), adj, mask=mask)


def test_a_model_that_pads_its_own_batch():
    class Padding(Plain):
        def forward(self, data):
            x, adj = (
                to_dense_batch(data.x, data.batch)[0],
                to_dense_adj(data.edge_index, data.batch),
            )
            return self.layer(x, adj)

    plain, edges = dense_layers.DiffPoolConv(), torch.tensor([[0], [1]])
    graphs = [Data(torch.randn(nodes, 5), edges) for nodes in (2, 3)]
    out = ox.fully_adjacent(Padding(copy.deepcopy(plain)))(Batch.from_data_list(graphs))
    close([out[0, :2], out[1]], [on_one_graph(plain, own.x) for own in graphs])


def test_attention_by_a_mask_does_not_mix_the_graphs_of_a_batch():
    with pytest.raises(ValueError, match="padded"):
        ox.nn.FullyAdjacent(dense_layers.MoleculeAttention())(torch.ones(7, 5), BATCH)


class Summing(nn.Module):
    def forward(self, x, adj):
        return (adj[..., None] * x[:, None]).sum(2)


class Greatest(nn.Module):
    def forward(self, x, adj):
        return x[:, None].where(adj.unsqueeze(-1) > 0, -9).amax(2)


class Degrees(nn.Module):
    def forward(self, x, adj):
        return x + adj.sum(-1).unsqueeze(-1)


@pytest.mark.filterwarnings("ignore:.*lists every pair")
@pytest.mark.parametrize("kind", [Summing, Greatest])
def test_a_last_layer_that_broadcasts_its_matrix_is_found(kind):
    class Stack(nn.ModuleList):
        def forward(self, x, adj):
            for layer in self:
                x = layer(x, adj)
            return x

    x, adj = torch.randn(2, 4, 3), torch.ones(2, 4, 4).tril(1).triu(-1)
    model = Stack([kind(), kind(), Degrees()])
    expected = model[2](model[1](model[0](x, adj), torch.ones_like(adj)), adj)
    torch.testing.assert_close(ox.fully_adjacent(model)(x, adj), expected)
