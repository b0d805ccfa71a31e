"""Unusual arguments, types and aliases, for which a rule must be exact or stand aside."""

import importlib.util

import pytest
import torch
import torch.nn.functional as F
from torch_geometric.utils import scatter

from lazy_support import WIDTH, Layer, assert_exact, each_change, inputs, listed, twins

pytestmark = pytest.mark.usefixtures("always_lazy")

PAIRS = {"pairs": {}, "others": {"self_pairs": False}, "kept": {"keep_edges": True}}
on_pairs = pytest.mark.parametrize("options", PAIRS.values(), ids=PAIRS)
one_part = pytest.mark.parametrize("options", [None, {}], ids=["accelerate", "pairs"])


def a_clone_changes_in_place(layer, x, row, col, edge_attr):
    out = layer.both(x, row, col).exp().clone()
    out[:, 0] = 0
    return out


def a_hook_on_a_clone(layer, x, row, col, edge_attr):
    out = layer.both(x, row, col).sin()
    copy = out.clone()
    copy.register_hook(lambda grad: grad * 3)
    return copy + out


def detach_in_place_after_a_use(layer, x, row, col, edge_attr):
    out = layer.both(x, row, col).sin()
    twice = out * 2
    out.detach_()
    return twice + out


def data_changes_after_a_use(layer, x, row, col, edge_attr):
    out = layer.both(x, row, col)
    before = out + 1
    out.data.clamp_(min=0)
    return before


def contiguous_then_view(layer, x, row, col, edge_attr):
    out = layer.both(x, row, col).view(-1, 2, 4).transpose(1, 2).sin().contiguous()
    return out.view(-1, 2).softmax(1).view(-1, WIDTH)


@one_part
@pytest.mark.parametrize(
    "message",
    [
        a_clone_changes_in_place,
        a_hook_on_a_clone,
        detach_in_place_after_a_use,
        data_changes_after_a_use,
        contiguous_then_view,
    ],
)
def test_computed_rows_are_the_readers_own(message, options):
    assert_exact(message, options)


def contiguous_is_a_copy(layer, x, row, col, edge_attr):
    out = layer.both(x, row, col).view(-1, 2, 4).transpose(1, 2) * 2
    copy = out.contiguous()
    copy += 1
    return (out * copy).flatten(1)


def a_reshape_that_copies(layer, x, row, col, edge_attr):
    out = layer.both(x, row, col)
    copy = out.view(-1, 2, 4).transpose(1, 2).reshape(-1, WIDTH)
    out.mul_(2)
    return copy + out


def a_channel_by_a_scalar_tensor(layer, x, row, col, edge_attr):
    out = layer.both(x, row, col)
    for channel in torch.arange(2):
        out[:, channel].mul_(3)
    return out


def a_slice_without_gradient(layer, x, row, col, edge_attr):
    both = torch.cat([x[row], x[col]], 1)
    with torch.no_grad():
        gate = both[:, :WIDTH]
    return gate * x[col]


def a_view_without_gradient(layer, x, row, col, edge_attr):
    out = layer.both(x, row, col)
    with torch.no_grad():
        gate = out.view(-1, WIDTH)
    return gate * x[col]


def ties_with_the_initial_value(layer, x, row, col, edge_attr):
    h = x + (x.round() - x).detach()
    return h.index_reduce(0, col, h[row], "amax")[col]


def an_integer_divisor(layer, x, row, col, edge_attr):
    return 1e4 * layer.both(x, row, col).tanh() / torch.arange(3, len(x) + 3)[row, None]


def a_rounding_cast(layer, x, row, col, edge_attr):
    return layer.both(x, row, col).tanh().bfloat16().double()


def minus_unsigned(layer, x, row, col, edge_attr):
    return x[row] + x[col] - torch.ones(WIDTH, dtype=torch.uint8)


def var_with_unbiased_by_position(layer, x, row, col, edge_attr):
    out = layer.both(x, row, col)
    return out * out.var(True).reshape(-1, 1)


def type_as_by_keyword(layer, x, row, col, edge_attr):
    return x[row] * layer.lin.bias.type_as(other=x[row])


def expand_as_by_keyword(layer, x, row, col, edge_attr):
    return x[row] * layer.lin.bias.expand_as(other=x[row])


def a_cat_of_one_tensor(layer, x, row, col, edge_attr):
    return (torch.cat([x[row] * x[col]], 1) * layer.lin.bias).sum(-1, keepdim=True)


def a_mask_after_an_ellipsis(layer, x, row, col, edge_attr):
    return x[row][..., torch.ones(len(row), WIDTH).cumsum(0) > 0].view(-1, WIDTH)


def a_group_from_the_end(layer, x, row, col, edge_attr):
    group = torch.arange(len(x)) % 3 - 1
    sums = x.new_zeros(3, WIDTH).index_put((group[row],), x[row] * x[col], accumulate=True)
    return sums[group][col]


def an_integer_einsum(layer, x, row, col, edge_attr):
    h = (x * 3).int()
    assert torch.einsum("ec,ec->e", h[row], h[col]).dtype == torch.int32
    return x[row]


@each_change
@pytest.mark.parametrize(
    "message",
    [
        contiguous_is_a_copy,
        a_reshape_that_copies,
        a_channel_by_a_scalar_tensor,
        a_slice_without_gradient,
        a_view_without_gradient,
        ties_with_the_initial_value,
        an_integer_divisor,
        a_rounding_cast,
        minus_unsigned,
        var_with_unbiased_by_position,
        type_as_by_keyword,
        expand_as_by_keyword,
        a_cat_of_one_tensor,
        a_mask_after_an_ellipsis,
        a_group_from_the_end,
        an_integer_einsum,
    ],
)
def test_is_exact(message, options):
    assert_exact(message, options)


def two_masks_in_a_sum(layer, x, row, col, edge_attr):
    return (x[col] + (x > 0)[row] + (x > -1)[row]).tanh()


def a_map_of_mixed_types(layer, x, row, col, edge_attr):
    return layer.lin(
        x[row] + F.linear(edge_attr.detach().round().float(), torch.ones(WIDTH, 3).triu())
    )


def data_of_real_rows_changes(layer, x, row, col, edge_attr):
    weight = edge_attr[:, :1].detach() + 1
    before = x.detach()[row] * weight
    weight.data.mul_(2)
    return before + x[col] * weight


@pytest.mark.parametrize(
    "message", [two_masks_in_a_sum, a_map_of_mixed_types, data_of_real_rows_changes]
)
def test_is_exact_on_listed_edges(message):
    assert_exact(message, None)


def an_infinity_in_a_difference(layer, x, row, col, edge_attr):
    return (x.masked_fill(x > 1, -torch.inf)[row] - x[col]).sigmoid()


def a_minimum_of_large_integers(layer, x, row, col, edge_attr):
    hops = torch.where(x[:, 0] > 1, 0, torch.iinfo(torch.int64).max)
    return hops.scatter_reduce(0, col, hops[row], "amin").clamp(-5, 99)[col, None] * x[row]


def a_sum_of_large_integers(layer, x, row, col, edge_attr):
    hashes = torch.arange(len(x)) * 7 + 2**55 + 1
    return x[row] * (torch.zeros_like(hashes).index_add(0, col, hashes[row]) % 5)[col, None]


def a_complex_sum(layer, x, row, col, edge_attr):
    return x[row] * (layer.both(x, row, col) * 1j + x[row]).sum(0).abs()


def a_virtual_node(layer, x, row, col, edge_attr):
    nodes = len(x)
    targets = torch.cat([col, torch.full((nodes,), nodes)])
    out = x.new_zeros(nodes + 1, WIDTH).index_add(0, targets, torch.cat([x[row] * x[col], x]))
    return out[col] + out[nodes]


def a_bincount_past_minlength(layer, x, row, col, edge_attr):
    return x[row] * torch.bincount(col * 2, minlength=len(x))[col * 2, None]


def a_bincount_of_int32(layer, x, row, col, edge_attr):
    assert torch.bincount(col.int()).dtype == torch.int64
    return x[row]


@on_pairs
@pytest.mark.parametrize(
    "message",
    [
        an_infinity_in_a_difference,
        a_minimum_of_large_integers,
        a_sum_of_large_integers,
        a_complex_sum,
        a_virtual_node,
        a_bincount_past_minlength,
        a_bincount_of_int32,
    ],
)
def test_is_exact_on_pairs(message, options):
    assert_exact(message, options)


def test_a_maximum_over_all_edges_beside_a_lone_node():
    def shifted(layer, x, row, col, edge_attr):
        return x[row] - x[row].amax(0)

    given = inputs()
    batch = given[3]
    given[0][(batch == batch[batch != 1][0]).nonzero()[-1]] = 9  # a source of the first target
    assert_exact(shifted, {"self_pairs": False}, given)


@each_change
@pytest.mark.parametrize("kind", ["quotient", "product"])
def test_half_precision_does_not_overflow(kind, options):
    def scaled(layer, x, row, col, edge_attr):
        h = (x.detach() * 1e-3).half()
        by = h.new_full((len(x), 1), 1e-5 if kind == "quotient" else 300)
        out = h[row] + h[col]
        out = out / by[row] if kind == "quotient" else out * by[row] * by[row]
        return scatter(out, col, 0, len(x)).isfinite()[col] * x[row]

    assert_exact(scaled, options)


class ByRelation(Layer):
    def forward(self, x, edge_index, edge_attr):
        row, col = edge_index
        relation = torch.zeros_like(col)
        return x.new_zeros(2 * len(x), WIDTH).index_add_(0, col * 2 + relation, x[row])[::2]


class ByStackedIndex(Layer):
    def forward(self, x, edge_index, edge_attr):
        row, col = edge_index
        return torch.zeros_like(x).scatter_add_(0, col[:, None].repeat_interleave(WIDTH, 1), x[row])


@pytest.mark.parametrize("kind", [ByRelation, ByStackedIndex])
def test_mean_weights_reach_a_computed_index(kind):
    (model, plain), given = twins(kind(None), {}, edge_weight="mean"), inputs()
    expected = plain(*listed(given, {})) / given[3].bincount()[given[3]].unsqueeze(1)
    torch.testing.assert_close(model(*given), expected)


@each_change
def test_a_reshape_changes_in_place_without_listing(options):
    def through_a_view(layer, x, row, col, edge_attr):
        sources = x[row]
        by_head = sources.view(-1, 2, 4)
        by_head += layer.edge(edge_attr).view(-1, 2, 4)
        return sources.tanh() * by_head.flatten(1)

    assert_exact(through_a_view, options, max_pairs=0)


@each_change
def test_a_mask_that_keeps_everything_gives_a_copy(options):
    def to_unit_length(layer, x, row, col, edge_attr):
        offset, is_other = x[row] - x[col], row != col
        offset[is_other] = offset[is_other] / offset[is_other].norm(dim=1, keepdim=True)
        return offset

    assert_exact(to_unit_length, options)


@pytest.fixture(scope="module")
def scatter_max():
    """Stands in for torch_scatter's compiled op, unless that is installed."""
    if importlib.util.find_spec("torch_scatter"):
        yield importlib.import_module("torch_scatter").scatter_max
        return

    def kernel(src, index, dim, out, size):
        highest = scatter(src, index, dim, size, "max")
        numbers = torch.arange(len(src)).unsqueeze(1).where(src == highest[index], len(src))
        places = torch.full_like(highest, len(src), dtype=torch.int64)
        return highest, places.index_reduce(0, index, numbers, "amin")

    library = torch.library.Library("torch_scatter", "FRAGMENT")
    library.define(
        "scatter_max(Tensor src, Tensor index, int dim, Tensor? out, int? size) -> (Tensor, Tensor)"
    )
    library.impl("scatter_max", kernel, "CompositeImplicitAutograd")
    yield torch.ops.torch_scatter.scatter_max


@each_change
@pytest.mark.parametrize("reads_places", [False, True])
def test_torch_scatters_maximum(scatter_max, reads_places, options):
    def shifted(layer, x, row, col, edge_attr):
        out = layer.both(x, row, col).sin()
        highest, places = scatter_max(out, col, 0, None, len(x))
        return (out - highest[col]).exp() * (places[col] if reads_places else 1)

    assert_exact(shifted, options, max_pairs=99 * reads_places)
