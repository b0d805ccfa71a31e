"""Small inputs with known answers, on which reductions often go wrong."""

import math
import os

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import oversquash_ext as ox
from oversquash_ext import reference
from oversquash_ext._common.measure import peak_bytes
from oversquash_ext.ops import aggregate, scatter, scatter_sum

from support import REDUCTIONS, SIMULATED, assert_equal, with_gradients

NAN, INF = math.nan, math.inf


def zeros_index(count, device):
    return torch.zeros(count, dtype=torch.int64, device=device)


def without_self(values, device, reduce="sum", function=aggregate):
    graph = ox.Complete(zeros_index(len(values), device), self_pairs=False)
    return function(torch.tensor(values, device=device)[:, None], graph, reduce)[:, 0]


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_bitwise_repeatable_whatever_the_thread_count(backend, set_threads, reduce):
    repeats, width = (300, 1) if SIMULATED else (10_000, 8)
    x = torch.tensor([1e8, 1, -1e8], device=backend).repeat(repeats)[:, None].repeat(1, width)
    index = zeros_index(len(x), backend)
    star = ox.Adjacency(torch.stack([torch.arange(len(x), device=backend), index]), len(x))

    def everything(x, weight):
        return torch.cat(
            [
                scatter(x, index, 0, reduce=reduce),
                aggregate(x, star, reduce, weight),
                aggregate(x, ox.Complete(index), reduce),
                aggregate(x, ox.Complete(index, self_pairs=False), reduce),
            ]
        )

    inputs = [x, torch.rand(len(x), device=backend)]
    first, upstream = with_gradients(everything, inputs)
    for threads in (1, 2, 3, 7):
        set_threads(threads)
        again, _ = with_gradients(everything, inputs, upstream)
        torch.testing.assert_close(again, first, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_input_is_accumulated_in_float32(backend, dtype):
    ones, index = torch.ones(4096, dtype=dtype, device=backend), zeros_index(4096, backend)
    assert_equal(scatter_sum(ones, index), [4096])
    assert_equal(scatter(ones, index, reduce="mean"), [1])
    (out, grad), _ = with_gradients(lambda x: aggregate(x, ox.Complete(index)), [ones], ones)
    assert_equal(out, 4096 * ones)
    assert_equal(grad, 4096 * ones)


@pytest.mark.parametrize("self_pairs", [True, False])
@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_sums_beyond_the_float16_range_do_not_overflow(backend, self_pairs, reduce):
    ones = torch.ones(70_000, dtype=torch.float16, device=backend)
    index = zeros_index(70_000, backend)
    assert_equal(scatter(ones, index, reduce=reduce), [1])
    assert_equal(scatter(ones, index, out=ones.new_zeros(1), reduce=reduce), [1])
    graph = ox.Complete(index, self_pairs=self_pairs)
    (out, grad), _ = with_gradients(lambda x: aggregate(x, graph, reduce), [ones], ones)
    assert_equal(out, ones)
    assert_equal(grad, ones)


def needs_gigabytes(count, device):
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
    else:
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if total < count * 2**30:
        pytest.skip(f"needs {count} GiB of memory")


def test_reads_beyond_element_2_to_the_31(backend):
    needs_gigabytes(8, backend)
    rows = 2**19 + 2
    x = torch.empty(rows, 4096, dtype=torch.bfloat16, device=backend)  # Mostly never touched.
    x[1], x[-1] = 2, 5
    graph = ox.Adjacency(torch.tensor([[1, rows - 1], [0, 0]], device=backend), (rows, 1))
    weight = torch.ones(2, device=backend, requires_grad=True)
    out = aggregate(x, graph, "sum", weight)
    assert_equal(out, torch.full((1, 4096), 7))
    out.sum().backward()
    assert_equal(weight.grad, [2 * 4096, 5 * 4096])


@pytest.mark.parametrize("self_pairs", [True, False])
def test_writes_beyond_element_2_to_the_31(device, self_pairs):
    needs_gigabytes(12, device)
    rows = 2**19 + 2
    x = torch.ones(1, 4096, dtype=torch.bfloat16, device=device).expand(rows, -1)
    graph = ox.Complete.from_sizes([rows - 3, 3], self_pairs=self_pairs).to(device)
    out = aggregate(x, graph)
    assert_equal(out[-3:], torch.full((3, 4096), 2 + self_pairs))
    assert_equal(out[:2], torch.full((2, 4096), 2**19))


def test_empty_graphs_at_both_ends(backend):
    ones, batch = torch.ones(2, device=backend), torch.tensor([1, 1], device=backend)
    assert_equal(scatter_sum(ones, batch, dim_size=3), [0, 2, 0])
    assert_equal(aggregate(ones, ox.Complete(batch, 3)), [2, 2])


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("sizes", [(0, 0), (3, 3), (0, 3), (3, 0)])
def test_no_edges(backend, reduce, sizes):
    graph = ox.Adjacency(zeros_index(0, backend).view(2, 0), sizes)
    inputs = [torch.ones(sizes[0], 4, device=backend), torch.ones(0, device=backend)]
    results, _ = with_gradients(lambda x, weight: aggregate(x, graph, reduce, weight), inputs)
    for result, shape in zip(results, [(sizes[1], 4), (sizes[0], 4), (0,)], strict=True):
        assert_equal(result, torch.zeros(shape))


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("graphs", [0, 2])
def test_no_nodes(backend, reduce, graphs):
    x, index = torch.ones(0, 4, device=backend), zeros_index(0, backend)
    for function, rows in [
        (lambda x: scatter(x, index, 0, dim_size=graphs, reduce=reduce), graphs),
        (lambda x: aggregate(x, ox.Complete(index, graphs), reduce), 0),
        (lambda x: aggregate(x, ox.Complete(index, graphs, self_pairs=False), reduce), 0),
    ]:
        (out, grad), _ = with_gradients(function, [x])
        assert_equal(out, torch.zeros(rows, 4))
        assert grad.shape == x.shape


def test_unsorted_batch(backend):
    graph = ox.Complete(torch.tensor([0, 1, 0, 1], device=backend))
    assert_equal(aggregate(torch.tensor([1.0, 10, 3, 30], device=backend), graph), [4, 40, 4, 40])


@pytest.mark.parametrize("function", [aggregate, reference.aggregate], ids=["kernel", "reference"])
@pytest.mark.parametrize(
    ("reduce", "values", "expected"),
    [
        ("sum", [1e8, 1], [1, 1e8]),
        ("sum", [1, -1e8], [-1e8, 1]),
        ("sum", [1e8, -1e8, 1, 2], [-1e8, 1e8, 2, 1]),
        ("sum", [INF, 1, 2], [3, INF, INF]),
        ("sum", [INF, -INF], [-INF, INF]),
        ("sum", [1, NAN, 2], [NAN, 3, NAN]),
        ("sum", [NAN, NAN, 2], [NAN, NAN, NAN]),
        ("mean", [5.0], [0]),
        ("max", [-5.0], [0]),
        ("max", [1, NAN, 2], [NAN, 2, NAN]),
        ("max", [-INF, 1], [1, -INF]),
        ("min", [3.0, 1, 1], [1, 1, 1]),
    ],
)
def test_a_node_left_out_leaves_no_trace(backend, function, reduce, values, expected):
    if function is reference.aggregate and values == [1e8, -1e8, 1, 2]:
        values, expected = values[:3], [-1e8, 1e8, 0]  # Its order of summing keeps no more.
    assert_equal(without_self(values, backend, reduce, function), expected)


@given(st.lists(st.floats(-(2.0**80), 2.0**80, width=32), min_size=1, max_size=12))
def test_sum_without_self_keeps_the_error_bound_of_a_direct_sum(backend, values):
    for node, result in enumerate(without_self(values, backend).tolist()):
        others = values[:node] + values[node + 1 :]
        bound = len(values) * torch.finfo().eps * math.fsum(map(abs, others))
        assert abs(result - math.fsum(others)) <= bound


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("self_pairs", [True, False])
def test_nan_stays_in_its_own_graph(backend, reduce, self_pairs):
    batch = torch.tensor([0, 1, 0, 1, 2, 1, 2], device=backend)
    x = torch.randn(7, 4, device=backend)
    x[3] = NAN
    graph = ox.Complete(batch, self_pairs=self_pairs)
    (out, grad), _ = with_gradients(lambda x: aggregate(x, graph, reduce), [x], x)
    assert out[[1, 5]].isnan().all()
    assert out[batch != 1].isfinite().all()
    assert grad[batch != 1].isfinite().all()
    assert scatter(x, batch, 0, reduce=reduce).isnan().any(1).tolist() == [False, True, False]


@pytest.mark.parametrize("reduce", ["sum", "max"])
@pytest.mark.parametrize("self_pairs", [True, False])
def test_memory_is_linear_in_the_nodes(device, reduce, self_pairs):
    graph = ox.Complete.from_sizes([100_000] + [1] * 63, self_pairs=self_pairs).to(device)
    x = torch.randn(graph.num_nodes, 16, device=device, requires_grad=True)
    peak = peak_bytes(lambda: aggregate(x, graph, reduce).sum().backward(), device)
    assert x.nbytes <= peak < 12 * x.nbytes


def test_second_derivative_of_squared_group_sums(backend):
    v = torch.tensor([0.0, 1, 2], device=backend, requires_grad=True)
    loss = scatter_sum(v, torch.tensor([0, 0, 1], device=backend)).square().sum()
    (grad,) = torch.autograd.grad(loss, v, create_graph=True)
    assert_equal(grad, [2, 2, 4])
    assert_equal(torch.autograd.grad(grad.sum(), v)[0], [4, 4, 2])


@pytest.mark.parametrize(
    ("values", "maximum", "gradient"),
    [
        ([2.0, 2], 2, [0.5, 0.5]),
        ([0.0, -1], 0, [1, 0]),
        ([-3.0, -5], -3, [1, 0]),
        ([-INF, -INF], -INF, [0.5, 0.5]),
    ],
)
@pytest.mark.parametrize(("reduce", "sign"), [("max", 1), ("min", -1)])
def test_extremes_and_their_gradients(backend, values, maximum, gradient, reduce, sign):
    x = (sign * torch.tensor(values, device=backend)).requires_grad_()
    out = scatter(x, zeros_index(2, backend), reduce=reduce)
    assert_equal(out, [sign * maximum])
    assert_equal(torch.autograd.grad(out, x)[0], gradient)
