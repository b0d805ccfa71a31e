"""Code that could tell a lazy per-edge tensor from a real one."""

import copy
import gc
import io

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import oversquash_ext as ox
from oversquash_ext._layers import pair_tiles

from lazy_support import (
    WIDTH,
    Layer,
    a_square,
    assert_exact,
    batch_norm,
    each_change,
    inputs,
    listed,
    messages_change_in_place,
    network,
    results,
    twins,
)

pytestmark = pytest.mark.usefixtures("always_lazy")


def nodes_change_after_their_gather(layer, x, row, col, edge_attr):
    h = x * 1
    sources = h[row]
    h.mul_(-3)
    return (sources * h[col]).tanh()


def weights_change_after_their_use(layer, x, row, col, edge_attr):
    scale = layer.lin.bias * 1
    out = layer.both(x, row, col).tanh() + scale
    scale.zero_()
    return out.sin()


def features_change_after_their_use(layer, x, row, col, edge_attr):
    own = edge_attr[:, :1] + 1
    out = x[row] + own
    own += 2
    return out.relu() * own


def batch_norm_of_one_end(layer, x, row, col, edge_attr):
    return layer.norm(x[row])


def a_mean_over_the_edges(layer, x, row, col, edge_attr):
    out = layer.both(x, row, col).tanh()
    return (out - out.mean(0)) * out.detach().abs().max().item() / len(row)


def a_mask_as_a_factor(layer, x, row, col, edge_attr):
    out = layer.both(x, row, col)
    return out.masked_fill((row == col).unsqueeze(1), 0.5) * (out.sum(1, keepdim=True) > 0)


def a_mask_as_a_place(layer, x, row, col, edge_attr):
    out = layer.both(x, row, col)
    out[out < 0.1] = 0.3
    out[row == col] = -1
    return out


def part_without_gradient(layer, x, row, col, edge_attr):
    out = layer.both(x, row, col).tanh()
    with torch.no_grad():
        gate = (out * x[row]).sigmoid()
    return gate * out


def ones_for_each_edge(layer, x, row, col, edge_attr):
    ones = torch.ones(row.size(0), dtype=x.dtype, device=x.device)
    degree = x.new_zeros(len(x)).scatter_add_(0, col, ones)
    return x[row] / degree[col].unsqueeze(1) + layer.lin.bias.repeat(len(col), 1)


SYMBOLIC = [
    network,
    nodes_change_after_their_gather,
    weights_change_after_their_use,
    features_change_after_their_use,
    messages_change_in_place,
    batch_norm,
    batch_norm_of_one_end,
    a_mean_over_the_edges,
    a_mask_as_a_factor,
    a_mask_as_a_place,
    part_without_gradient,
    ones_for_each_edge,
    a_square,
]


@each_change
@pytest.mark.parametrize("message", SYMBOLIC)
def test_is_exact_and_lists_no_pair(device, message, options):
    assert_exact(message, options, device=device, max_pairs=0)


@each_change
@pytest.mark.parametrize("message", [network, batch_norm])
def test_many_tiles(monkeypatch, message, options):
    monkeypatch.setitem(pair_tiles.TILE_VALUES, "cpu", 20 * WIDTH)
    assert_exact(message, options, inputs((2, 3, 0, 1, 13, 1, 4), 70), max_pairs=0)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows, scale):
        ctx.save_for_backward(rows, scale)
        return rows**3 * scale

    @staticmethod
    def backward(ctx, grad):
        rows, scale = ctx.saved_tensors
        return 3 * rows**2 * scale * grad, (rows**3 * grad).sum(0)


class DoubleInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows):
        ctx.mark_dirty(rows)
        return rows.mul_(2)

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def custom_function(layer, x, row, col, edge_attr):
    return Cube.apply(layer.both(x, row, col).tanh(), layer.lin.bias)


def custom_function_of_a_constant(layer, x, row, col, edge_attr):
    return Cube.apply(x.detach()[row], layer.lin.bias)


def custom_function_in_place(layer, x, row, col, edge_attr):
    return DoubleInPlace.apply(layer.both(x, row, col)).sin()


def custom_function_after_an_unknown_op_in_place(layer, x, row, col, edge_attr):
    out = layer.both(x, row, col)
    out[:, 0] = 0.5
    return Cube.apply(out, layer.lin.bias)


def custom_function_of_a_softmax(layer, x, row, col, edge_attr):
    from torch_geometric.utils import softmax

    weights = softmax(layer.both(x, row, col), col, num_nodes=len(x))
    return Cube.apply(weights, layer.lin.bias)


@torch.jit.script
def _swish(rows: torch.Tensor) -> torch.Tensor:
    return rows * rows.sigmoid()


@torch.jit.script
def _halve(rows: torch.Tensor) -> torch.Tensor:
    return rows.mul_(0.5)


@torch.jit.script
def _gather(x: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    return x.index_select(0, index)


def scripted(layer, x, row, col, edge_attr):
    return _swish(layer.both(x, row, col)) * _gather(x, row)


def scripted_in_place(layer, x, row, col, edge_attr):
    out = layer.both(x, row, col)
    _halve(out)
    return out.sin()


def reentrant_checkpoint(layer, x, row, col, edge_attr):
    return checkpoint(layer.pair, torch.cat([x[row], x[col]], 1), use_reentrant=True).tanh()


def checkpoint_of_messages(layer, x, row, col, edge_attr):
    def block(joined):
        return layer.lin(layer.pair(joined).tanh()) * x[row]

    return checkpoint(block, torch.cat([x[row], x[col]], 1).sin(), use_reentrant=False)


def a_view_changes_in_place(layer, x, row, col, edge_attr):
    out = layer.both(x, row, col)
    first, second = out.narrow(1, 0, WIDTH // 2), out[:, WIDTH // 2 :]
    second.mul_(3)
    return torch.cat([first, second], 1) * out


def a_mask_of_values(layer, x, row, col, edge_attr):
    out = layer.both(x, row, col)
    is_kept = out[:, 0] > 0
    return torch.zeros_like(out).index_put((is_kept,), out[is_kept].tanh())


def edges_change_in_place(layer, x, row, col, edge_attr):
    before = x[row]
    other = row.clone()
    other[:] = 0
    return before * x[other]


def a_tensor_hook(layer, x, row, col, edge_attr):
    out = layer.both(x, row, col)
    out.register_hook(lambda grad: grad * 3)
    return out.tanh()


def a_long_chain(layer, x, row, col, edge_attr):
    out = layer.both(x, row, col)
    for _ in range(300):
        out = out.sin() + 0.1 * x[row]
    return out


@each_change
@pytest.mark.parametrize(
    "message",
    [
        custom_function,
        custom_function_of_a_constant,
        custom_function_in_place,
        custom_function_after_an_unknown_op_in_place,
        custom_function_of_a_softmax,
        scripted,
        scripted_in_place,
        reentrant_checkpoint,
        checkpoint_of_messages,
        a_view_changes_in_place,
        a_mask_of_values,
        edges_change_in_place,
        a_tensor_hook,
        a_long_chain,
    ],
)
def test_what_no_rule_covers_is_exact(message, options):
    assert_exact(message, options)


def test_the_limit_names_the_op_and_the_line():
    def running_sum(layer, x, row, col, edge_attr):
        return x[row].cumsum(0)

    line = running_sum.__code__.co_firstlineno + 1
    culprit = f"`cumsum` at test_lazy_hazards.py:{line}"
    with pytest.raises(ValueError, match=f"{culprit}, and 53 pairs exceed max_pairs=52"):
        twins(running_sum, {}, max_pairs=52)[0](*inputs())
    with pytest.warns(UserWarning, match=culprit):
        assert culprit in ox.explain(assert_exact(running_sum, {}, max_pairs=53))
    assert culprit in ox.explain(assert_exact(running_sum, None))


class WithCutoff(Layer):
    def forward(self, x, edge_index, edge_attr):
        distance = (x[edge_index[0]] - x[edge_index[1]]).square().sum(1)
        is_near = distance < 10
        row, col = edge_index[:, is_near]
        scale = distance[is_near].unsqueeze(1) * torch.arange(len(row)).unsqueeze(1)
        messages = network(self, x, row, col, edge_attr[is_near]) * scale
        return torch.zeros_like(x).index_add_(0, col, messages)


@each_change
def test_a_cutoff_lists_only_the_pairs_that_it_keeps(monkeypatch, options):
    monkeypatch.setitem(pair_tiles.TILE_VALUES, "cpu", 100 * WIDTH)
    given = inputs((20, 1, 30))
    assert_exact(WithCutoff(None), options, given, max_pairs=1301 // 2)
    if options is not None:
        with pytest.raises(ValueError, match="exceed max_pairs=60"):
            twins(WithCutoff(None), options, max_pairs=60)[0](*given)


def test_a_random_value_for_each_pair_is_capped():
    def noisy(layer, x, row, col, edge_attr):
        return x[row] * torch.rand(len(row), 1)

    with pytest.raises(ValueError, match=r"`rand` at .* exceed max_pairs"):
        twins(noisy, {}, max_pairs=52)[0](*inputs())


@each_change
@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward"])
def test_hooks_see_the_messages(kind, options):
    given, seen = inputs(), [[], []]
    models = twins(network, options)
    for model, log in zip(models, seen, strict=True):

        def hook(module, *values, log=log):
            tensor = values[-1] if kind == "forward" else values[-1][0]
            log.append(tensor.detach().clone().tolist())

        getattr(model.layer.lin, f"register_{kind}_hook")(hook)
    torch.testing.assert_close(results(models[0], given), results(models[1], given, options))
    torch.testing.assert_close(*seen)


def dropping(layer, x, row, col, edge_attr):
    layer.kept = F.dropout(layer.both(x, row, col).exp(), 0.3)
    return layer.kept


def test_dropout_on_edges_draws_what_the_untouched_layer_draws():
    given, found = inputs(), []
    for model in twins(dropping, None):
        torch.manual_seed(1)
        found.append(results(model, given))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("options", [{}, {"keep_edges": True}])
def test_dropout_on_pairs_has_one_mask_for_each_pair_in_every_pass(monkeypatch, options):
    monkeypatch.setitem(pair_tiles.TILE_VALUES, "cpu", 500 * WIDTH)
    (model, plain), given = twins(dropping, options), inputs((40, 1, 30))
    found = results(model, given)
    mask = model.layer.kept.detach() != 0
    plain.layer.message = lambda own, x, row, col, _: own.both(x, row, col).exp() * mask / 0.7
    torch.testing.assert_close(found, results(plain, given, options))
    assert abs(mask.double().mean() - 0.7) < 0.015
    # No node and no channel shares its fate.
    index = listed(given, options)[1]
    for end in index:
        shares = torch.zeros(71, WIDTH).index_reduce(
            0, end, mask.float(), "mean", include_self=False
        )
        assert abs(shares[end.bincount() > 20].std() - (0.21 / 35) ** 0.5) < 0.012


def storing(layer, x, row, col, edge_attr):
    layer.stored = network(layer, x, row, col, edge_attr)
    return x[row]


@each_change
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_a_stored_tensor_is_right_whenever_it_is_read(mode, options):
    (model, plain), given = twins(storing, options), inputs()
    plain(*listed(given, options))
    (expected,) = torch.autograd.grad(plain.layer.stored.sum(), plain.layer.pair.weight)
    model(*given)
    with torch.no_grad():
        for tensor in (*model.parameters(), *given[:3]):
            tensor.zero_()
    with mode():
        torch.testing.assert_close(model.layer.stored.tolist(), plain.layer.stored.tolist())
    (grad,) = torch.autograd.grad(model.layer.stored.sum(), model.layer.pair.weight)
    torch.testing.assert_close(grad, expected)


def test_a_stored_tensor_costs_nothing_unread():
    model = twins(storing, {}, max_pairs=0)[0]
    model(*inputs())
    assert model.layer.stored.shape == (53, WIDTH)
    assert model.layer.stored.square().mean().isfinite()
    with pytest.raises(ValueError, match="`tolist` at test_lazy_hazards"):
        model.layer.stored.tolist()


@each_change
def test_a_gradient_that_would_not_arrive_is_refused(options):
    def late(layer, x, row, col, edge_attr):
        layer.stored = x[row]
        return layer.lin(layer.stored)

    model = twins(late, options)[0]
    x, *others = inputs()
    model(x.requires_grad_(), *others)
    with pytest.raises(RuntimeError, match="as soon as it is made"):
        model.layer.stored.retain_grad()


@each_change
def test_copies_and_pickles_hold_a_stored_tensor(options):
    (model, plain), given, file = twins(storing, options), inputs(), io.BytesIO()
    with torch.no_grad():
        model(*given)
        expected = plain(*listed(given, options))
    torch.save(model, file)
    file.seek(0)
    for twin in (copy.deepcopy(model), torch.load(file, weights_only=False)):
        assert type(twin.layer.stored) is torch.Tensor
        torch.testing.assert_close(twin.layer.stored, plain.layer.stored)
        torch.testing.assert_close(twin(*given), expected)


@each_change
@pytest.mark.parametrize("width", [3, WIDTH])
def test_far_coordinates_keep_their_digits(width, options):
    def relative(layer, x, row, col, edge_attr):
        offset = (x[row] - x[col])[:, :width]
        return F.linear(offset, layer.lin.weight[:, :width]) + offset.sum(1, keepdim=True)

    (model, plain), given = twins(relative, options), inputs(dtype=torch.float32)
    given[0] = given[0] + 1e6 * (1 + given[3].unsqueeze(1))
    exact = plain(*listed([given[0].double(), given[1], given[2].double(), given[3]], options))
    torch.testing.assert_close(model.float()(*given).double(), exact, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("options", [None, {"self_pairs": False}])
def test_a_nan_that_no_edge_reads_reaches_nothing(device, options):
    def scaled(layer, x, row, col, edge_attr):
        return layer.lin(x[row]).tanh() * layer.lin(x[col]) + layer.both(x, row, col)

    given = inputs(device=device)
    given[0][given[3] == 1] = torch.nan
    assert_exact(scaled, options, given, device)


@each_change
@pytest.mark.parametrize("edges", [0, 1, 3])
def test_fewer_edges_than_nodes(edges, options):
    assert_exact(network, options, inputs(edges=edges))


def test_no_pairs_at_all():
    given = inputs((2, 1), 0)
    given[3] = torch.arange(3)
    assert_exact(network, {"self_pairs": False}, given)


def test_an_index_from_the_end_means_what_it_does_in_torch():
    given = inputs()
    given[1][0, 0] = -1
    assert_exact(network, None, given)


def test_nothing_is_saved_for_each_pair():
    model, saved = twins(batch_norm, {})[0], []
    x, *others = inputs((300,))
    with torch.autograd.graph.saved_tensors_hooks(
        lambda own: saved.append(own.numel()), lambda _: None
    ):
        model(x.requires_grad_(), *others)
    assert 0 < max(saved) <= 300 * 2 * WIDTH


def test_int32_edges():
    given = inputs()
    given[1] = given[1].int()
    assert "lowered" in ox.explain(assert_exact(Layer(network), None, given))


@each_change
@pytest.mark.parametrize("message", [network, batch_norm, custom_function_of_a_softmax])
def test_a_call_leaves_no_tensor_for_the_collector(message, options):
    model, given = twins(message, options)[0], inputs()
    results(model, given)
    while gc.collect():  # What a compiler left in other tests goes in several rounds.
        pass
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        results(model, given)
        gc.collect()
        assert [own for own in gc.garbage if isinstance(own, torch.Tensor)] == []
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
