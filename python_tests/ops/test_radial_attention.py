"""`radial_attention`, beside an explicit bias that sums the B-splines one by one."""

import random
from functools import partial

import pytest
import torch
from forces_support import (
    CUTOFF,
    assert_near,
    dense_attention,
    dense_scores,
    derivatives,
    explicit_bias,
    seeded,
)
from scipy.interpolate import BSpline

import oversquash_ext as ox
from oversquash_ext import _native
from oversquash_ext._common.measure import peak_bytes
from oversquash_ext.ops._second_order import blocks

from support import SIMULATED, assert_equal, assert_same_with_gradients, shuffled_batch


def make_inputs(nodes, heads=2, width=3, knots=5, axes=3):
    shapes = [*[(nodes, heads, width)] * 3, (nodes, axes), (heads, knots)]
    return [torch.randn(shape, dtype=torch.float64) for shape in shapes]


def ours(graph, query, key, value, pos, radial, dropout=0.0):
    return seeded(ox.ops.radial_attention)(
        query, key, value, graph, pos, radial, CUTOFF, 0.7, dropout=dropout
    )


def dense(batch, self_pairs, query, key, value, pos, radial, dropout=0.0):
    scores = dense_scores("dot", query, key) + explicit_bias(pos, radial)
    return dense_attention(scores, value, batch, self_pairs, dropout)[0]


def check(device, batch, inputs, order, *, self_pairs=True, dropout=0.0, dtype=torch.float64):
    dropout *= device.type == "cpu"  # A GPU draws another seed.
    graph = ox.Complete(batch, self_pairs=self_pairs).to(device)
    inputs = [x.to(dtype) for x in inputs]
    found = derivatives(
        partial(ours, graph, dropout=dropout), [x.to(device) for x in inputs], order
    )
    plain = partial(dense, batch, self_pairs, dropout=dropout)
    assert {x.dtype for x in found} == {dtype}
    share = {torch.float64: 1e-10, torch.float32: 5e-5}.get(dtype, 4 * torch.finfo(dtype).eps)
    assert_near(found, derivatives(plain, [x.double() for x in inputs], order), share)


def test_the_bias_is_the_documented_spline(backend):
    """With values of 0 and 1, two nodes give away the bias between them."""
    radial, distance = torch.randn(1, 6).double(), torch.linspace(0, 3, 25).double()
    pos = torch.stack([torch.zeros(25), distance], 1).view(50, 1)
    value = torch.tensor([0.0, 1.0]).repeat(25).view(50, 1, 1)
    inputs = (x.to(backend) for x in (value * 0, value * 0, value, pos.float(), radial))
    out = ours(ox.Complete.from_sizes([2] * 25).to(backend), *inputs)
    knots = torch.arange(-3, 10).double() * CUTOFF / 6
    spline = BSpline(knots, radial[0, [1, 0, 1, 2, 3, 4, 5, 5, 5]], 3)
    expected = torch.tensor(spline(distance.clamp(max=CUTOFF)) - spline(0))
    assert_near([out[::2].flatten().logit().cpu()], [expected], 1e-5)


def test_kernels_on_random_problems(backend):
    draw = random.Random(0)
    for step in range(4 if SIMULATED else 12):
        sizes = [int(draw.random() ** 2 * 40) for _ in range(draw.randint(0, 4))] + [3]
        shape = (draw.choice(x) for x in ([1, 2, 3], [1, 8, 20], [1, 2, 9], [1, 2, 3]))
        options = {"self_pairs": step % 3 > 0, "dropout": draw.choice([0, 0.3])}
        dtype = [torch.float32, torch.float64][step % 2]
        inputs = make_inputs(sum(sizes), *shape)
        check(backend, shuffled_batch(sizes), inputs, 1, dtype=dtype, **options)


@pytest.mark.parametrize(
    ("sizes", "width"),
    [([270, 2], 8), ([140, *[1] * 9], 8), ([5, 3], 264)],
    ids=["row groups", "runs", "stripes"],
)
def test_kernels_on_large_graphs_and_wide_heads(backend, sizes, width):
    inputs = make_inputs(sum(sizes), 1, width, 3)
    inputs[0] /= width**0.5
    check(backend, shuffled_batch(sizes), inputs, 1, self_pairs=False, dtype=torch.float32)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_lower_precision_under_autocast(device, dtype):
    graph, inputs = ox.Complete.from_sizes([9, 4]), make_inputs(13)
    inputs[3] += 1000  # Only float32 tells these positions apart.
    inputs = [x.to(dtype if x.dim() == 3 else torch.float32) for x in inputs]
    with torch.autocast(device.type, torch.bfloat16):
        found = derivatives(partial(ours, graph.to(device)), [x.to(device) for x in inputs], 2)
    assert [x.dtype for x in found[1:6]] == [x.dtype for x in inputs]
    assert found[0].dtype == dtype
    exact = derivatives(partial(dense, graph.batch, True), [x.double() for x in inputs], 2)
    assert_near(found, exact, max(8 * torch.finfo(dtype).eps, 2e-5))


def test_float64_positions_keep_their_digits_beside_float32_features(device):
    graph, inputs = ox.Complete.from_sizes([9]), make_inputs(9)
    inputs[3] += 1e9
    inputs[:3] = (x.float() for x in inputs[:3])
    out = ours(graph.to(device), *(x.to(device) for x in inputs))
    assert out.dtype == torch.float32
    assert_near([out.cpu()], [dense(graph.batch, True, *(x.double() for x in inputs))], 1e-6)


@pytest.mark.parametrize(("self_pairs", "dropout"), [(True, 0.0), (False, 0.3)])
def test_three_orders_over_several_blocks(device, monkeypatch, self_pairs, dropout):
    monkeypatch.setattr(blocks, "BLOCK_VALUES", {"cpu": 1000, "cuda": 1000})
    batch = shuffled_batch([4, 0, 15, 1, 5])
    check(device, batch, make_inputs(25), 3, self_pairs=self_pairs, dropout=dropout)


@pytest.mark.filterwarnings("ignore:oversquash-ext has no kernels")
@pytest.mark.parametrize("has_kernels", [True, False])
def test_derivatives_where_nodes_meet_are_the_limits_of_those_nearby(
    device, monkeypatch, has_kernels
):
    graph, inputs = ox.Complete.from_sizes([6]).to(device), make_inputs(6)

    def at(gap, dtype=torch.float64, order=2):
        inputs[3][:2] = torch.tensor([[0, 0, 0], [gap, 0, 0]])
        return derivatives(partial(ours, graph), [x.to(device, dtype) for x in inputs], order)

    nearby = at(1e-7)
    monkeypatch.setattr(_native, "has_kernels", lambda device: has_kernels)
    assert_near(at(0), nearby, 1e-5)
    for gap in (0, 1e-30, 1e-20, 1e-7) if has_kernels else (0,):
        found = at(gap, torch.float32, 3)
        assert_near(found[:11], nearby, 1e-4)
        assert all(x.isfinite().all() for x in found)


@pytest.mark.filterwarnings("ignore:oversquash-ext has no kernels")
def test_the_reference(device, monkeypatch):
    monkeypatch.setattr(_native, "has_kernels", lambda device: False)
    check(device, shuffled_batch([4, 1, 7]), make_inputs(12), 2, self_pairs=False, dropout=0.3)


def test_a_wild_position_stays_in_its_graph(backend):
    graph, inputs = ox.Complete.from_sizes([3, 3, 3]).to(backend), make_inputs(9)
    inputs[3][[0, 3]] = torch.tensor([[torch.nan], [1e30]]).double()
    found = derivatives(partial(ours, graph), [x.to(backend, torch.float32) for x in inputs], 1)
    assert found[0][:3].isnan().all()
    assert all(x[3:].isfinite().all() for x in found[:5])
    assert_equal(found[4][3], [0, 0, 0])


def test_no_nodes(backend):
    graph = ox.Complete.from_sizes([0]).to(backend)
    found = derivatives(partial(ours, graph), [x.to(backend) for x in make_inputs(0)], 2)
    assert [x.shape for x in found[6:]] == [x.shape for x in make_inputs(0)]
    assert not any(x.any() for x in found)


def test_results_do_not_depend_on_the_threads(device, set_threads):
    graph = ox.Complete(shuffled_batch([520, 30, 9])).to(device)
    inputs, results = [x.to(device, torch.float32) for x in make_inputs(559, 2, 8)], []
    for threads in (1, 3):
        set_threads(threads)
        leaves = [x.requires_grad_() for x in inputs]
        results.append([out := ours(graph, *leaves), *torch.autograd.grad(out, leaves, out)])
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_memory_is_linear_in_the_nodes(device, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_VALUES", {"cpu": 2**17, "cuda": 2**17})
    graph = ox.Complete.from_sizes([1900]).to(device)
    inputs = [x.to(device, torch.float32) for x in make_inputs(1900, 1, 8)]
    assert peak_bytes(lambda: derivatives(partial(ours, graph), inputs, 2), device) < 1900**2 * 4


def test_compiles_whole_with_the_graph_built_inside(device, compile_whole):
    def function(query, key, value, pos, radial, batch):
        return ox.ops.radial_attention(query, key, value, ox.Complete(batch), pos, radial, CUTOFF)

    compiled = compile_whole(function)
    for nodes in (6, 9):
        inputs, batch = [x.to(device) for x in make_inputs(nodes)], shuffled_batch([2, nodes - 2])
        assert_same_with_gradients(compiled, function, inputs, batch.to(device))


@pytest.mark.parametrize(
    ("name", "wrong", "error", "message"),
    [
        ("graph", ox.Adjacency(torch.zeros(2, 0).long(), 4), TypeError, "must be a Complete"),
        ("key", torch.zeros(4, 2, 5), ValueError, r"key must have shape \[4, 2, 3\]"),
        ("pos", torch.zeros(4, 4), ValueError, "D from 1 to 3"),
        ("pos", torch.zeros(5, 3), ValueError, r"pos must have shape \[4, 3\]"),
        ("pos", torch.zeros(4, 3).long(), TypeError, "pos must be float32"),
        ("radial", torch.zeros(2, 0), ValueError, "K of at least 1"),
        ("radial", torch.zeros(5, 2), ValueError, r"radial must have shape \[2, 2\]"),
        ("cutoff", 0, ValueError, "cutoff must be positive"),
        ("cutoff", float("inf"), ValueError, "cutoff must be finite"),
        ("cutoff", torch.ones(()), TypeError, "cutoff must be a number"),
    ],
)
def test_bad_input_is_named(name, wrong, error, message):
    sound = dict(zip(["query", "key", "value", "pos", "radial"], make_inputs(4), strict=True))
    sound |= {"graph": ox.Complete.from_sizes([4]), "cutoff": 1.0}
    with pytest.raises(error, match=message):
        ox.ops.radial_attention(**sound | {name: wrong})
