"""An op's result may be changed in place before the backward pass."""

import weakref
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import oversquash_ext as ox

from every_op import Case
from support import REDUCTIONS, Recorder, assert_same_with_gradients, with_gradients

# The ops whose backward pass reads their result.
READ_BACK = ["max-edges", "weighted max-edges", "min-pairs", "max-others", "dot-edges", "gat-pairs"]


def changing(function):
    return lambda *floats: function(*floats).sub_(0.3).relu_()


def test_each_op_under_autograd_and_torch_func(case):
    floats = case.inputs()
    expected, upstream = with_gradients(lambda *floats: (case.plain(*floats) - 0.3).relu(), floats)
    torch.testing.assert_close(with_gradients(changing(case.ours), floats, upstream)[0], expected)
    out, pullback = torch.func.vjp(changing(case.ours), *floats)
    torch.testing.assert_close([out, *pullback(upstream)], expected)


@pytest.mark.parametrize("reduce", [*REDUCTIONS, "mul"])
@pytest.mark.parametrize("index_shape", [(5,), (2, 5)])
@pytest.mark.parametrize("has_out", [False, True])
def test_scatter(device, reduce, index_shape, has_out):
    index = torch.randint(3, index_shape, device=device)

    def scatter(src):
        return ox.ops.scatter(src, index, out=2 * src if has_out else None, reduce=reduce)

    src = torch.randn(2, 5, device=device)
    assert_same_with_gradients(changing(scatter), lambda x: (scatter(x) - 0.3).relu(), [src])


@pytest.mark.parametrize("name", READ_BACK)
@pytest.mark.parametrize("inside", [True, False])
def test_inside_and_after_a_checkpoint(device, name, inside):
    case, saving = Case(name, device), partial(checkpoint, use_reentrant=False)
    ours = partial(saving, changing(case.ours)) if inside else changing(partial(saving, case.ours))
    assert_same_with_gradients(ours, changing(lambda *x: case.plain(*x) + 0), case.inputs())


def test_compiled(device, compile_whole):
    cases = [Case(name, device) for name in ("max-edges", "min-pairs", "dot-edges")]

    def everything(x, heads):
        first, second, third = (changing(case.ours) for case in cases)
        return first(x).sum() + second(x).sum() + third(heads, heads, heads).sum()

    floats = cases[0].inputs()[0], cases[2].inputs()[0]
    assert_same_with_gradients(compile_whole(everything), everything, floats)


def test_dropout_keeps_its_mask(device):
    graph = ox.Complete.from_sizes([9]).to(device)

    def dropping(x):
        torch.manual_seed(1)
        return ox.ops.dot_attention(x, x, x, graph, dropout=0.5)

    x = torch.randn(9, 1, 8, device=device)
    assert_same_with_gradients(changing(dropping), changing(lambda x: dropping(x) + 0), [x])


@pytest.mark.parametrize("name", READ_BACK)
def test_only_a_changed_result_is_computed_again(name):
    case, calls = Case(name, "cpu"), []
    for function in (case.ours, changing(case.ours)):
        out = function(*(x.requires_grad_() for x in case.inputs()))
        with Recorder() as recorder:
            out.sum().backward()
        calls.append(len(recorder.calls))
    assert calls[1] == calls[0] + 1


@pytest.mark.parametrize("name", READ_BACK)
def test_the_result_is_not_copied_and_not_kept_beyond_backward(name):
    case, saved = Case(name, "cpu"), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: saved.append(x.data_ptr()) or x, lambda x: x
    ):
        out = case.ours(*(x.requires_grad_() for x in case.inputs()))
    assert out.data_ptr() in saved
    loss, memory = out.sum(), weakref.ref(out.untyped_storage())
    del out
    loss.backward()
    assert memory() is None
