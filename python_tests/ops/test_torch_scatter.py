"""Against loops in float64 that state torch_scatter's rules, one group and channel at a time."""

import itertools
import math
import random
from contextlib import nullcontext

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

from oversquash_ext import _native
from oversquash_ext import torch_scatter as ts

from support import Recorder

INF, NAN = math.inf, math.nan
KINDS = ["sum", "mean", "mul", "min", "max", "std", "logsumexp", "softmax", "log_softmax"]
FUNCTIONS = [name for name in ts.__all__ if name != "install"]
# Under a dispatch mode, as under a compiler, the formulas stand in for the fused kernels.
each_route = pytest.mark.parametrize("route", [nullcontext, Recorder], ids=["fused", "formulas"])


def of_group(kind, rows):
    """Reduces [entries, ...] with torch's dense ops. Their `max` also picks the first at a tie."""
    if not len(rows) and kind != "mul":
        return rows.sum(0)
    if kind == "std":
        divisor = max(len(rows) - 1, 1) + 1e-6
        return rows.std(0, correction=0) * math.sqrt(len(rows) / divisor)
    found = getattr(rows, "prod" if kind == "mul" else kind)(0)
    return found[0] if kind in ("min", "max") else found


def by_loop(kind, src, index, size):
    """Along dimension 0, by a 1-D index. Returns the result, and an extreme's places."""
    members = [(index == group).nonzero()[:, 0] for group in range(size)]
    if "softmax" in kind:
        joined = torch.cat([getattr(src[own], kind)(0) for own in members])
        return (joined[torch.cat(members).argsort()],)
    out = torch.stack([of_group(kind, src[own]) for own in members])
    if kind not in ("min", "max"):
        return (out,)
    nowhere = torch.full(src.shape[1:], len(src))
    places = [own[getattr(src[own], kind)(0)[1]] if len(own) else nowhere for own in members]
    return out, torch.stack(places)


def as_tuple(found):
    return found if isinstance(found, tuple) else (found,)


def with_gradient(function, src):
    out, *places = as_tuple(function(src := src.detach().requires_grad_()))
    weights = (torch.arange(out.numel()) % 5 - 2).to(out).view(out.shape)
    return [own.cpu() for own in (out, *places, *torch.autograd.grad(out, src, weights))]


def caller(name, index, size, **options):
    """The function `name` along dimension 0, by a sorted index."""
    function = getattr(ts, name)
    if name.endswith("csr"):
        indptr = torch.searchsorted(index.cpu(), torch.arange(size + 1)).to(index.device)
        return lambda src: function(src, indptr, **options)
    if name.startswith("scatter"):
        options["dim"] = 0
    sized = {} if "gather" in name else {"dim_size": size}
    return lambda src: function(src, index, **options, **sized)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("dtype", "width"),
    [(torch.float32, 35), (torch.float32, 4), (torch.float64, 1), (torch.float64, 18)],
)
def test_light_heavy_and_empty_groups(backend, kind, dtype, width):
    index = torch.repeat_interleave(torch.tensor([3, 0, 600, 1, 40, 0]))[torch.randperm(644)]
    src = torch.randn(644, width, dtype=dtype)
    if kind in ("min", "max"):
        src = src.round()  # Ties, in every split.
    elif kind == "mul":
        src = (1 + src / 20) * (torch.rand_like(src) > 0.003)
    ours = caller(f"scatter_{kind}", index.to(backend), 6)
    expected = with_gradient(lambda src: by_loop(kind, src, index, 6), src.double())
    tolerance = {"rtol": 1e-5, "atol": 3e-5} if dtype == torch.float32 else {}
    assert_close(with_gradient(ours, src.to(backend)), expected, check_dtype=False, **tolerance)


@each_route
@pytest.mark.parametrize("kind", KINDS)
def test_any_dim_and_any_broadcast_index(device, kind, route):
    choose = random.Random(kind)
    for _ in range(6):
        shape = [choose.randint(1, 4) for _ in range(choose.randint(1, 3))]
        dim = choose.randrange(len(shape))
        sizes = [choose.choice([1, own, own]) for own in shape[: choose.randint(2, 3)]]
        index = torch.randint(3, sizes if choose.random() < 0.7 else shape[dim : dim + 1])
        src = torch.randn(shape[::-1], dtype=torch.float64).permute(*range(len(shape))[::-1])

        def ours(src, index=index, dim=dim):
            with route():
                return getattr(ts, f"scatter_{kind}")(
                    src, index.to(device), dim - src.dim(), dim_size=3
                )

        def plain(src, index=index, dim=dim):
            moved = src.movedim(dim, -1)
            keys = ts.utils.broadcast(index, src, dim).movedim(dim, -1).reshape(-1, src.size(dim))
            lines = zip(moved.reshape(keys.shape), keys, strict=True)
            found = zip(*(by_loop(kind, *own, 3) for own in lines), strict=True)
            return tuple(
                torch.stack(own).view(*moved.shape[:-1], -1).movedim(-1, dim) for own in found
            )

        assert_close(with_gradient(ours, src.to(device)), with_gradient(plain, src))


@each_route
@pytest.mark.parametrize("kind", ["sum", "mean", "min", "max"])
def test_segments_and_gathers(device, kind, route):
    index, src = torch.tensor([1, 1, 1, 3, 4, 4]), torch.randn(6, 5, dtype=torch.float64).round()
    expected = with_gradient(lambda src: by_loop(kind, src, index, 6), src)
    gathered = with_gradient(lambda src: src[index], src)
    for family in ("coo", "csr"):
        with route():
            for name, wanted in ((f"segment_{kind}", expected), ("gather", gathered)):
                ours = caller(f"{name}_{family}", index.to(device), 6)
                assert_close(with_gradient(ours, src.to(device)), wanted)


def test_offsets_for_each_row_that_leave_entries_out(device):
    src = torch.arange(1.0, 11, device=device).view(2, 5).requires_grad_()
    indptr = torch.tensor([[1, 3, 4], [0, 0, 5]], device=device)
    out, places = ts.segment_max_csr(src, indptr)
    assert (out.tolist(), places.tolist()) == ([[3, 4], [0, 10]], [[2, 3], [5, 4]])
    ts.segment_mean_csr(src, indptr).sum().backward()
    assert_close(src.grad.cpu(), torch.tensor([[0, 0.5, 0.5, 1, 0], [0.2] * 5]))
    assert ts.segment_csr(src, indptr[:1]).tolist() == [[5, 4], [15, 9]]
    assert ts.gather_csr(out, indptr).tolist() == [[0, 3, 3, 4, 0], [10] * 5]
    assert ts.gather_csr(out, indptr, -src.detach()).tolist() == [[-1, 3, 3, 4, -5], [10] * 5]


@each_route
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_values_that_are_not_finite(backend, route, dtype):
    low, high = torch.finfo(dtype).min, torch.finfo(dtype).max
    src = torch.tensor([NAN, 2, -INF, -INF, INF, 1, -INF, 3, low], dtype=dtype, device=backend)
    index = torch.tensor([0, 0, 1, 1, 2, 2, 3, 3, 4], device=backend)
    expected = {
        "scatter_max": ([2, 0, INF, 3, 0, 0], [1, 9, 4, 7, 9, 9]),
        "scatter_min": ([2, -INF, 1, -INF, low, 0], [1, 2, 5, 6, 8, 9]),
        "segment_max_csr": ([2, torch.finfo().min, INF, 3, low, 0],),
        "scatter_logsumexp": ([2, 0, high, 3, low, 0],),
        "scatter_softmax": ([*[NAN] * 6, 0, 1, 1],),
        "scatter_log_softmax": ([NAN, NAN, -INF, -INF, NAN, NAN, -INF, 0, 0],),
        "scatter_std": ([*[NAN] * 4, 0, 0],),
    }
    for name, wanted in expected.items():
        with route():
            found = as_tuple(caller(name, index, 6)(src))
        for own, values in zip(found, wanted, strict=False):
            assert_close(own.cpu(), torch.tensor(values).to(own.dtype), equal_nan=True, msg=name)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int64])
def test_integers(device, dtype):
    lowest = torch.iinfo(dtype).min
    src = torch.tensor([-3, -4, 100, 100, lowest], dtype=dtype, device=device)
    index = torch.tensor([0, 0, 1, 1, 3], device=device)
    assert ts.scatter_mean(src, index).tolist() == [-4, 100, 0, lowest]
    for name in ("segment_mean_coo", "segment_mean_csr"):
        assert caller(name, index, 4)(src).tolist() == [-3, 100, 0, lowest]
    assert [own.tolist() for own in ts.scatter_max(src, index)] == [[-3, 100, 0, 0], [0, 2, 5, 5]]
    assert caller("segment_max_csr", index, 4)(src)[0].tolist() == [-3, 100, 0, lowest]
    assert ts.scatter_mul(src[:2], index[:2]).tolist() == [12]
    assert ts.scatter_sum(src, index).dtype == dtype
    with pytest.raises(ValueError, match="scatter_softmax needs a floating-point src"):
        ts.scatter_softmax(src, index)


@pytest.mark.parametrize("kind", KINDS)
def test_16_bits_are_rounded_once_and_autocast_changes_nothing(device, kind):
    src = (1 + torch.randn(700, 4, device=device) / 8).bfloat16()
    ours = caller(f"scatter_{kind}", torch.randint(2, (700,), device=device), 2)
    with torch.autocast(device.type, torch.bfloat16):
        found, wide = with_gradient(ours, src), with_gradient(ours, src.float())
    assert (found[0].dtype, wide[0].dtype) == (torch.bfloat16, torch.float32)
    assert_close(found, [own.to(like) for own, like in zip(wide, found, strict=True)])


@pytest.mark.parametrize("is_scripted", [False, True])
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("scatter_sum", [6, 2, 4]),
        ("scatter_mean", [3, 2, 4]),
        ("scatter_mul", [6, 2, 4]),
        ("scatter_max", [3, 2, 2]),
        ("scatter_std", [4, 2, 2]),
        ("scatter_logsumexp", [math.log(math.e + math.e**2 + math.e**3), 0, 2 + math.log(2)]),
        ("segment_min_coo", [1, 2, 2]),
        ("segment_sum_csr", [4, 0, 2]),
    ],
)
def test_out(device, name, expected, is_scripted):
    src, out = torch.tensor([1.0, 3, 2], device=device), torch.full((6,), 2.0, device=device)[::2]
    index = torch.tensor([0, 2, 2, 3] if "csr" in name else [0, 0, 2], device=device)
    function = torch.jit.script(getattr(ts, name)) if is_scripted else getattr(ts, name)
    found, *places = as_tuple(function(src, index, out=out))
    assert_close(out.cpu(), torch.tensor(expected).float())
    if name == "scatter_std":
        assert_close(found, out.sqrt())
    else:
        assert found.data_ptr() == out.data_ptr()
    assert not places or places[0].tolist() == [int("max" in name), 3, 3]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_scripts_and_takes_empty_input(device, name):
    function, scripted = getattr(ts, name), torch.jit.script(getattr(ts, name))
    index = torch.tensor([0, 1, 3, 3, 4] if "csr" in name else [0, 1, 1, 3], device=device)
    src, dim = torch.randn(4, 5, device=device), (0,) * name.startswith("scatter")
    for given, keys in ((src, index), (src[:0], index[:0]), (src[:, :0], index)):
        ours, expected = (
            with_gradient(lambda src, own=own, keys=keys: own(src, keys, *dim), given)
            for own in (scripted, function)
        )
        assert_close(ours, expected, rtol=0, atol=0)
        assert ours[0].shape == given.shape


@pytest.mark.parametrize(
    "name", [*(f"scatter_{kind}" for kind in KINDS), "segment_mean_csr", "gather_coo"]
)
def test_second_and_forward_derivatives(device, name):
    ours = caller(name, torch.tensor([0, 0, 2, 2, 2], device=device), 3)
    src = torch.randn(5, 4, dtype=torch.float64, device=device, requires_grad=True)

    def function(src):
        return as_tuple(ours(src))[0].sin_()  # In place, as `relu_` often is.

    assert gradcheck(function, src, fast_mode=True, check_forward_ad=True)
    assert gradgradcheck(function, src, fast_mode=True)
    assert_close(
        torch.func.jacrev(function)(src), torch.autograd.functional.jacobian(function, src)
    )


def test_compiles_whole_when_the_size_is_given(device, compile_whole):
    def everything(src, index, indptr):
        size = indptr.size(0) - 1
        found = [getattr(ts, f"scatter_{kind}")(src, index, 0, dim_size=size) for kind in KINDS[1:]]
        found += ts.segment_max_csr(src.T, indptr[None]), ts.gather_coo(src, index)
        found += (ts.scatter_add(src.T, index.expand(4, -1), out=src.new_ones(4, size)),)
        return torch.cat([own.flatten() for each in found for own in as_tuple(each)])

    index, src = torch.tensor([2, 0, 2, 2, 0], device=device), torch.randn(5, 4, device=device)
    indptr = torch.tensor([0, 2, 2, 5], device=device)
    ours, expected = (
        with_gradient(lambda src, own=own: own(src, index, indptr), src)
        for own in (compile_whole(everything), everything)
    )
    assert_close(ours, expected)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_trace_serves_other_sizes():
    def pooled(src, index, like):
        mean = ts.scatter_mean(src, index, 0, dim_size=like.size(0))
        return mean, ts.scatter_max(src, index, 0)[0]

    small, large = ((torch.randn(n, 4), torch.arange(n) // 2, torch.ones(n)) for n in (3, 8))
    assert_close(torch.jit.trace(pooled, small)(*large), pooled(*large))


@pytest.mark.parametrize("kind", KINDS)
def test_any_number_of_threads_gives_the_same_bits(kind, set_threads):
    src, index = 1 + torch.randn(5000, 32) / 99, (torch.rand(5000) ** 4 * 50).long()
    found = []
    for threads in (1, 3):
        set_threads(threads)
        found.append(with_gradient(caller(f"scatter_{kind}", index, 50), src))
    assert_close(*found, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:oversquash-ext has no kernels")
@pytest.mark.parametrize("kind", ["max", "softmax"])
def test_a_device_without_kernels(kind, monkeypatch):
    src, index = torch.randn(4, 9, dtype=torch.float64).round(), torch.randint(3, (9,))
    monkeypatch.setattr(_native, "has_kernels", lambda device: False)
    ours = caller(f"scatter_{kind}", index, 4)
    with Recorder():
        found = with_gradient(ours, src.T)
    assert_close(found, with_gradient(lambda src: by_loop(kind, src, index, 4), src.T))


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if "csr" not in name])
def test_a_bad_index_is_named(device, name):
    for width, bad in itertools.product((1, 8), (-1, 3, 2**40)):
        ours = caller(name, torch.tensor([0, 1, bad], device=device), 3)
        with pytest.raises(IndexError, match=rf"index holds {bad}, which is outside \[0, 3\)"):
            ours(torch.ones(3, width, device=device))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ts.segment_csr(x, torch.tensor([0, 4])), r"indptr holds 4, .* \[0, 3\]"),
        (lambda x: ts.gather_csr(x, torch.tensor([-1, 0, 1, 2])), "indptr holds -1"),
        (lambda x: ts.segment_csr(x, torch.tensor([0, 2, 1, 3])), "goes from 2 to 1"),
        (lambda x: ts.gather_csr(x, torch.tensor([0, 3])), "indptr has 1 segments"),
        (lambda x: ts.scatter(x, torch.tensor([0, 1]), 0), r"index of shape \[2\] does not fit"),
        (lambda x: ts.scatter(x, x[:, 0], 0), "index must be int32 or int64"),
        (lambda x: ts.scatter(x, x.long(), 2), "dim is 2"),
        (lambda x: ts.scatter(x, x.long(), dim_size=-1), "dim_size must lie between"),
        (lambda x: ts.segment_coo(x, x.long(), reduce="mul"), "not 'mul'"),
    ],
)
def test_other_errors_name_their_cause(call, message):
    with pytest.raises((IndexError, TypeError, ValueError), match=message):
        call(torch.ones(3, 4))
