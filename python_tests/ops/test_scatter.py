import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from oversquash_ext.ops import scatter, scatter_sum

from support import FLOAT_TYPES, REDUCTIONS, aggregate_by_loop, assert_equal, assert_matches_float64

ALL_REDUCTIONS = [*REDUCTIONS, "mul"]


def scatter_by_loop(src, index, dim, size, reduce, out=None):
    """Python numbers, one element at a time. `index` has the shape of `src`."""
    shape = [size if axis == dim else length for axis, length in enumerate(src.shape)]
    result = torch.empty(shape, dtype=src.dtype)
    for place in itertools.product(*map(range, shape)):
        line = (*place[:dim], slice(None), *place[dim + 1 :])
        values = src[line][index[line] == place[dim]].tolist()
        count = max(len(values), 1)
        values += [] if out is None else [out[place].item()]
        result[place] = {
            "sum": sum(values),
            "mean": sum(values) / count if src.is_floating_point() else sum(values) // count,
            "max": max(values, default=0),
            "min": min(values, default=0),
            "mul": math.prod(values),
        }[reduce]
    return result


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_rows_and_their_gradient(backend, reduce, dtype):
    index = torch.randint(9, (400,)).clamp(max=3) * 2
    edge_index = torch.stack([torch.arange(400), index])
    assert_matches_float64(
        lambda src: scatter(src, index.to(backend), 0, dim_size=8, reduce=reduce),
        lambda src: aggregate_by_loop(src, edge_index, 8, reduce),
        [torch.randn(400, 3, 8).to(dtype)],
        backend,
    )


@pytest.mark.parametrize("reduce", ALL_REDUCTIONS)
@given(
    shape=st.lists(st.integers(0, 4), min_size=1, max_size=3),
    form=st.sampled_from(["vector", "expanded", "full", "leading", "single"]),
    dtype=st.sampled_from([torch.float64, torch.int64, torch.int32]),
    with_out=st.booleans(),
    data=st.data(),
)
def test_shapes_and_broadcasting(device, reduce, shape, form, dtype, with_out, data):
    torch.manual_seed(data.draw(st.integers(0, 999)))
    dim = data.draw(st.integers(0, len(shape) - 1))
    src = torch.randint(-4, 5, shape).to(dtype)
    along = [length if axis == dim else 1 for axis, length in enumerate(shape)]
    leading = shape[: dim + 1] + [1] * (len(shape) - dim - 1)
    index = torch.randint(3, {"full": shape, "leading": leading, "single": [1]}.get(form, along))
    spread = index.expand(shape)
    index = {"vector": index.flatten(), "expanded": spread}.get(form, index)
    index = index.view(shape[: dim + 1]) if form == "leading" else index
    out = torch.randint(-4, 5, [*shape[:dim], 4, *shape[dim + 1 :]]).to(dtype) if with_out else None

    expected = scatter_by_loop(src, spread, dim, 4, reduce, out)
    out = out.to(device) if with_out else None
    actual = scatter(src.to(device), index.to(device), dim - len(shape), out, 4, reduce)
    assert actual is out or not with_out
    torch.testing.assert_close(actual.cpu(), expected)


def test_defaults_are_the_last_dimension_and_the_least_size(device):
    src = torch.tensor([[1.0, 2, 3], [4, 5, 6]], device=device)
    index = torch.tensor([2, 0, 2], device=device)
    assert_equal(scatter_sum(src, index), [[2, 0, 4], [5, 0, 10]])
    assert_equal(scatter(src, index.int(), reduce="add"), [[2, 0, 4], [5, 0, 10]])
    assert scatter_sum(src, index).is_contiguous()
    assert scatter_sum(src[:, :0], index[:0]).shape == (2, 0)


def test_integers_stay_exact(device):
    index = torch.zeros(2, dtype=torch.int64, device=device)
    assert_equal(scatter_sum(torch.tensor([2**60, 1], device=device), index), [2**60 + 1])
    assert_equal(scatter(torch.tensor([-3, 0], device=device), index, reduce="mean"), [-2])
    small = torch.tensor([200, 250], dtype=torch.uint8, device=device)
    assert_equal(scatter(small, index, reduce="mean"), [225])


@pytest.mark.parametrize("reduce", ALL_REDUCTIONS)
@pytest.mark.parametrize("index_shape", [(5,), (2, 5)])
def test_first_and_second_gradients_through_src_and_out(device, reduce, index_shape):
    index = torch.randint(3, index_shape, device=device)
    src, out = (
        torch.randn(2, n, dtype=torch.float64, device=device, requires_grad=True) for n in (5, 4)
    )

    def both_ways(src, out):
        return scatter(src, index, reduce=reduce), scatter(src, index, out=out + 0, reduce=reduce)

    assert torch.autograd.gradcheck(both_ways, (src, out), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(both_ways, (src, out), check_fwd_over_rev=True)


def test_the_tangent_of_a_product_with_zeros(device):
    src = torch.tensor([2.0, 0, 3, 0, 5, 0, 7], device=device)
    index = torch.tensor([1, 1, 1, 2, 2, 2, 4], device=device)
    out, tangent = torch.func.jvp(lambda x: scatter(x, index, reduce="mul"), (src,), (src + 1,))
    assert_equal(out, [1, 0, 0, 1, 7])
    assert_equal(tangent, [0, 6, 0, 0, 8])


@pytest.mark.parametrize("reduce", ALL_REDUCTIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
@pytest.mark.parametrize("bad", [2, -1])
def test_an_index_out_of_range_is_named_and_harms_nothing(device, reduce, dtype, bad):
    src, out = torch.ones(2, dtype=dtype, device=device), torch.ones(2, dtype=dtype, device=device)
    index = torch.tensor([0, bad], device=device)
    for target in ({"dim_size": 2}, {"out": out}):
        with pytest.raises(IndexError, match=rf"index holds {bad}, which is outside \[0, 2\)"):
            scatter(src, index, reduce=reduce, **target)
    assert_equal(scatter_sum(src, torch.tensor([1, 1], device=device), out=out), [1, 3])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"index": torch.zeros(2).long()}, ValueError, r"index of shape \[2\] does not fit"),
        ({"index": torch.zeros(2, 3, 1).long()}, ValueError, "does not fit"),
        ({"index": torch.zeros(3)}, TypeError, "int32 or int64"),
        ({"dim": 2}, IndexError, "dim is 2"),
        ({"reduce": "prod"}, ValueError, "not 'prod'"),
        ({"dim_size": -1}, ValueError, "dim_size must lie between"),
        ({"dim_size": 2**50}, ValueError, "dim_size must lie between"),
        ({"out": torch.zeros(3, 1)}, ValueError, "in every dimension but 1"),
        ({"out": torch.zeros(2, 1).double()}, TypeError, "out is torch.float64"),
        ({"src": torch.ones(2, 3).to(torch.float8_e5m2)}, TypeError, "float8"),
    ],
)
def test_bad_input_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        scatter(**{"src": torch.ones(2, 3), "index": torch.zeros(3).long(), **arguments})
