"""The ops under autograd, torch.compile and torch.func."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import oversquash_ext as ox
from oversquash_ext import _native
from oversquash_ext.ops import aggregate, scatter

from support import (
    REDUCTIONS,
    Recorder,
    assert_same_with_gradients,
    random_edges,
    shuffled_batch,
    with_gradients,
)


def problem(device, nodes=6, edges=11, dtype=torch.float64):
    floats = [torch.randn(nodes, 3, dtype=dtype), torch.randn(edges, dtype=dtype)]
    indices = [random_edges(nodes, nodes, edges), shuffled_batch([1, 0, 2, nodes - 3])]
    return [tensor.to(device) for tensor in floats], [tensor.to(device) for tensor in indices]


def every_op(x, weight, edge_index, batch, reduce):
    outputs = [
        aggregate(x, ox.Adjacency(edge_index, x.size(0)), reduce, weight),
        aggregate(x, ox.Complete(batch), reduce),
        aggregate(x, ox.Complete(batch, self_pairs=False), reduce),
        scatter(x, batch, 0, dim_size=4, reduce=reduce),
    ]
    assert all(out.dtype == x.dtype for out in outputs)
    return torch.cat([out.double() for out in outputs])


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_first_and_second_derivatives_match_finite_differences(backend, reduce):
    floats, indices = problem(backend)
    leaves = [tensor.requires_grad_() for tensor in floats]

    def function(*leaves):
        return every_op(*leaves, *indices, reduce)

    assert torch.autograd.gradcheck(function, leaves, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, leaves, fast_mode=True, check_fwd_over_rev=True)


@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_opcheck_on_every_call_that_forward_and_backward_make(device, reduce):
    floats, indices = problem(device, dtype=torch.float32)
    with Recorder() as recorder:
        ox.Complete.from_sizes(indices[1])
        with_gradients(lambda *leaves: every_op(*leaves, *indices, reduce), floats)
    seen = set()
    for op, args in recorder.calls:
        kind = (op, *(None if isinstance(arg, torch.Tensor) else repr(arg) for arg in args))
        if kind not in seen:
            seen.add(kind)
            # The first two arguments are the differentiable ones.
            leaves = [
                arg.detach().clone().requires_grad_(place < 2 and arg.is_floating_point())
                if isinstance(arg, torch.Tensor)
                else arg
                for place, arg in enumerate(args)
            ]
            torch.library.opcheck(op, leaves)
    names = {kind[0].overloadpacket.__name__ for kind in seen}
    assert names == {
        "aggregate",
        "aggregate_complete",
        "edge_dot",
        "group",
        "group_and_measure",
        "sort_edges",
        "batch_from_sizes",
    }


@pytest.mark.parametrize(
    ("reduce", "compiler"), [("mean", "aot_eager"), ("min", "aot_eager"), ("max", "inductor")]
)
def test_compiles_whole_with_graphs_built_inside_and_then_other_sizes(
    device, compile_whole, reduce, compiler
):
    compiled = compile_whole(every_op, compiler)
    for step, (nodes, edges) in enumerate([(6, 11), (9, 20), (40, 700)]):
        floats, indices = problem(device, nodes, edges)
        with torch.compiler.set_stance("fail_on_recompile" if step == 2 else "default"):
            assert_same_with_gradients(compiled, every_op, floats, *indices, reduce)


def test_compiles_whole_with_graphs_built_outside(device, compile_whole):
    compiled = compile_whole(aggregate)
    for nodes in (6, 9, 14):
        (x, _), (edge_index, batch) = problem(device, nodes, 2 * nodes)
        for graph in (ox.Adjacency(edge_index, nodes), ox.Complete(batch)):
            assert_same_with_gradients(compiled, aggregate, [x], graph, "mean")


@pytest.mark.parametrize(
    "function",
    [
        lambda x, batch: ox.ops.scatter_sum(x, batch, 0),
        lambda x, batch: scatter(x.T, batch, reduce="max"),
        lambda x, batch: scatter(x, batch[:, None] + (x > 0), 0, reduce="mean"),
        lambda x, batch: scatter(x, batch, 0, reduce="mul"),
        lambda x, batch: scatter(x, batch, 0, out=x * 2, reduce="min"),
        lambda x, batch: aggregate(x, ox.Complete.from_sizes([2, x.size(0) - 2]).to(x.device)),
        lambda x, batch: aggregate(x[x > 0], ox.Complete.from_mask(x > 0)),
        lambda x, batch: aggregate(x, ox.Adjacency(batch.expand(2, -1), len(x), edge_type=batch)),
    ],
    ids=["size", "dim", "elements", "mul", "out", "from_sizes", "from_mask", "types"],
)
def test_compiles_whole_where_only_the_data_tell_a_size(device, compile_whole, function):
    compiled = compile_whole(function)
    for nodes in (6, 9):
        (x, _), (_, batch) = problem(device, nodes)
        assert_same_with_gradients(compiled, function, [x], batch)


def test_compiled_code_still_checks_its_index(device, compile_whole):
    compiled = compile_whole(lambda x, index: scatter(x, index, dim_size=2))
    with pytest.raises(IndexError, match="index holds 2"):
        compiled(torch.ones(2, device=device), torch.tensor([0, 2], device=device))


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_func_grad_twice(device, reduce):
    floats, indices = problem(device)

    def loss(x, weight):
        return every_op(x, weight, *indices, reduce).sin().sum()

    def gradient_norm(x, weight):
        return sum(grad.square().sum() for grad in torch.func.grad(loss, (0, 1))(x, weight))

    leaves = [tensor.clone().requires_grad_() for tensor in floats]
    first = torch.autograd.grad(loss(*leaves), leaves, create_graph=True)
    second = torch.autograd.grad(sum(grad.square().sum() for grad in first), leaves)
    torch.testing.assert_close(torch.func.grad(loss, (0, 1))(*floats), first)
    torch.testing.assert_close(torch.func.grad(gradient_norm, (0, 1))(*floats), second)


def test_inference_mode_and_other_threads(device):
    floats, indices = problem(device, 3000, 50_000)
    expected = every_op(*floats, *indices, "sum")
    with ThreadPoolExecutor(4) as threads:
        work = torch.inference_mode()(lambda _: every_op(*floats, *indices, "sum"))
        assert all(torch.equal(result, expected) for result in threads.map(work, range(8)))


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_a_device_without_kernels_gets_the_reference_and_one_warning(monkeypatch, reduce):
    floats, indices = problem("cpu")

    def without_kernels(*args):
        with monkeypatch.context() as patch:
            patch.setattr(_native, "has_kernels", lambda device: False)
            patch.setattr(_native, "_warned_devices", set())
            with Recorder() as recorder, warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                out = every_op(*args)
        assert ["no kernels for 'cpu'" in str(warning.message) for warning in caught] == [True]
        assert not any("aggregate" in str(op) for op, _ in recorder.calls)
        return out

    assert_same_with_gradients(without_kernels, every_op, floats, *indices, reduce)
