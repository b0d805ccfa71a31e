"""`torch.func.vmap` and `jacrev` through every op, and whatever else must see a call."""

import pytest
import torch
from torch.func import grad, jacrev, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor

import oversquash_ext as ox
from oversquash_ext import ops

from every_op import EDGES, NODES, ROWS
from support import Recorder, aggregate_by_loop, random_edges

# torch warns where it has to loop over the samples for want of a rule.
pytestmark = pytest.mark.filterwarnings("error:There is a performance drop")


def test_vmap_over_each_argument_and_over_all_equals_a_loop(case):
    function, inputs = case.ours, case.inputs
    shared, stacks = inputs(), inputs(4)
    places = range(len(shared))
    for mapped in [*([place] for place in places), places]:
        dims = tuple(-1 if place in mapped else None for place in places)
        given = [stacks[i].movedim(0, -1) if i in mapped else shared[i] for i in places]
        samples = ([stacks[i][n] if i in mapped else shared[i] for i in places] for n in range(4))
        expected = torch.stack([function(*sample) for sample in samples])
        torch.testing.assert_close(vmap(function, dims)(*given), expected)


def test_vmap_nests_and_takes_an_empty_batch(case):
    function, inputs = case.ours, case.inputs
    stacks = inputs(2, 3)
    flat = vmap(function)(*(stack.flatten(0, 1) for stack in stacks))
    torch.testing.assert_close(vmap(vmap(function))(*stacks), flat.unflatten(0, (2, 3)))
    assert vmap(function)(*inputs(0)).shape == (0, *flat.shape[1:])


def test_gradients_of_each_sample_inside_and_outside_vmap(case):
    function, inputs = case.ours, case.inputs
    stacks = [stack.requires_grad_() for stack in inputs(3)]

    def loss(*floats):
        return function(*floats).sin().sum()

    expected = torch.autograd.grad(sum(map(loss, *stacks)), stacks)
    torch.testing.assert_close(vmap(grad(loss, tuple(range(len(stacks)))))(*stacks), expected)
    torch.testing.assert_close(torch.autograd.grad(vmap(loss)(*stacks).sum(), stacks), expected)


def test_jacrev_equals_a_backward_pass_for_each_output(case):
    function, inputs = case.ours, case.inputs
    floats = inputs()
    expected = torch.autograd.functional.jacobian(function, floats)
    torch.testing.assert_close(jacrev(function, tuple(range(len(floats))))(*floats), expected)


def test_jacrev_twice_gives_the_hessian(case):
    function, inputs = case.ours, case.inputs
    first, *others = inputs()

    def loss(x):
        return function(x, *others).sin().sum()

    expected = torch.autograd.functional.hessian(loss, first)
    torch.testing.assert_close(jacrev(jacrev(loss))(first), expected)


def test_autograd_takes_batched_gradients(case):
    function, inputs = case.ours, case.inputs
    floats = inputs()
    jacobian = torch.autograd.functional.jacobian
    torch.testing.assert_close(
        jacobian(function, floats, vectorize=True), jacobian(function, floats)
    )


def test_vmap_over_graphs_of_one_size(device):
    x = torch.randn(3, *ROWS, device=device)
    edges = torch.stack([random_edges(NODES, NODES, EDGES) for _ in x]).to(device)
    found = vmap(lambda x, edges: ops.aggregate(x, ox.Adjacency(edges, NODES)))(x, edges)
    expected = [aggregate_by_loop(*sample, NODES, "sum") for sample in zip(x, edges, strict=True)]
    torch.testing.assert_close(found, torch.stack(expected))


def test_vmap_refuses_results_that_differ_in_size():
    with pytest.raises(ValueError, match="give dim_size"):
        vmap(ops.scatter_sum)(torch.ones(2, 2), torch.tensor([[0, 1], [0, 2]]))


def summed(x, edge_index):
    return ops.aggregate(x, ox.Adjacency(edge_index, NODES))


@pytest.fixture
def problem():
    return torch.randn(ROWS), random_edges(NODES, NODES, EDGES)


def test_modes_and_the_profiler_see_each_call(problem):
    class Listener(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            heard.append(str(function))
            return function(*args, **(kwargs or {}))

    heard = []
    with Listener():
        summed(*problem)
    with Recorder() as recorder:
        summed(*problem)
    with torch.autograd.profiler.profile() as profile:
        summed(*problem)
    for name in ("sort_edges", "aggregate"):
        assert f"oversquash_ext.{name}.default" in heard
        assert f"oversquash_ext.{name}.default" in [str(op) for op, _ in recorder.calls]
        assert f"oversquash_ext::{name}" in [event.name for event in profile.function_events]


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_make_fx_serves_other_inputs(problem, pre_dispatch):
    traced = make_fx(summed, pre_dispatch=pre_dispatch)(*problem)
    other = torch.randn(ROWS), random_edges(NODES, NODES, EDGES)
    torch.testing.assert_close(traced(*other), aggregate_by_loop(*other, NODES, "sum"))


def test_tensors_whose_memory_is_not_their_value(problem):
    x, edge_index = problem
    expected = aggregate_by_loop(x, edge_index, NODES, "sum")
    torch.testing.assert_close(summed(x._neg_view(), edge_index), -expected)
    assert not summed(torch._efficientzerotensor(ROWS), edge_index).any()
    both = summed(TwoTensor(x, 2 * x), edge_index)
    torch.testing.assert_close((both.a, both.b), (expected, 2 * expected))
