"""How a call reaches its kernel: in few frames, without torch's shortcuts, and never in a trace."""

import inspect
from pathlib import Path

import pytest
import torch

import oversquash_ext as ox
from oversquash_ext import _native
from oversquash_ext._compat import dispatch, flash
from oversquash_ext.ops import _flash
from oversquash_ext.ops._attend import attend
from oversquash_ext.ops._gated_sum import gated_sum
from oversquash_ext.ops._pool import broadcast, pool

from every_op import Case
from support import assert_same_with_gradients, random_edges

SPARSE, FULL = ox.Adjacency(random_edges(5, 5, 9), 5), ox.Complete.from_sizes([1] * 5)
FRAMES = {
    "pool": (lambda x: pool(x, FULL._graphs, "max"), 3),
    "broadcast": (lambda x: broadcast(x, FULL._graphs), 3),
    "aggregate over edges": (lambda x: ox.ops.aggregate(x, SPARSE), 3),
    "aggregate over pairs": (lambda x: ox.ops.aggregate(x, FULL), 3),
    "gated_sum": (lambda x: gated_sum(x, x, x, FULL), 3),
    "film_sum": (lambda x: ox.ops.film_sum(x, x, x, FULL), 3),
    "attend over edges": (lambda x: attend("dot", *[x[:, None]] * 3, SPARSE), 4),
    "attend over pairs": (lambda x: attend("dot", *[x[:, None]] * 3, FULL), 4),
}


@pytest.mark.parametrize("name", FRAMES)
@pytest.mark.parametrize("requires_grad", [False, True])
def test_an_eager_call_reaches_the_binary_in_few_frames(monkeypatch, name, requires_grad):
    (function, frames), package, found = FRAMES[name], str(Path(ox.__file__).parent), []

    def count(*_):
        found.append(sum(frame.filename.startswith(package) for frame in inspect.stack(0)))

    for kernel in ("aggregate", "aggregate_complete", "film_sum", "attend_edges", "attend_pairs"):
        monkeypatch.setattr(_native.binary, kernel, count)
    function(torch.ones(5, 8, requires_grad=requires_grad))
    assert found == [frames]


@pytest.mark.parametrize(
    "name",
    [
        "torch._C._dispatch_keys",
        "torch._C._dispatch_tls_local_include_set",
        "torch._C._autograd._profiler_enabled",
        "torch._C.DispatchKeySet",
        "torch.autograd.forward_ad._current_level",
    ],
)
def test_losing_a_name_that_only_buys_speed_changes_no_result(monkeypatch, name):
    before, source = dict(vars(dispatch)), Path(dispatch.__file__).read_text(encoding="utf-8")
    try:
        with monkeypatch.context() as patch:
            patch.delattr(name)
            # The functions that other modules hold read these globals too.
            exec(source, vars(dispatch))
        assert not dispatch.is_eager((torch.ones(1),)) or dispatch.may_carry_tangents()
        for case in (Case(name, "cpu") for name in ("weighted max-edges", "dot-pairs")):
            floats = case.inputs()
            assert_same_with_gradients(lambda *x, f=case.ours: f(*x).mul_(1), case.plain, floats)
            tangents = (torch.func.jvp(own, floats, floats) for own in (case.ours, case.plain))
            torch.testing.assert_close(*tangents)
    finally:
        vars(dispatch).update(before)


def test_without_torchs_flash_attention_our_kernel_serves(monkeypatch):
    assert flash.exists()
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
    monkeypatch.setattr(torch.ops, "aten", object())
    assert not _flash._has_flash_attention.__wrapped__(torch.device("cuda"))


INDEX = torch.tensor([0, 0, 1, 1, 1])
TRACED = {
    "Adjacency": lambda x: ox.Adjacency(INDEX.expand(2, -1), x.size(0)).edge_index,
    "Complete": lambda x: ox.Complete(INDEX).batch,
    "from_sizes": lambda x: ox.Complete.from_sizes([x.size(0)]).batch,
    "from_mask": lambda x: ox.Complete.from_mask(x > 0).batch,
    "scatter": lambda x: ox.ops.scatter(x, INDEX, 0, dim_size=x.size(0)),
    "scatter integers": lambda x: ox.ops.scatter(x.long(), INDEX, 0),
    "aggregate": lambda x: ox.ops.aggregate(x, SPARSE),
    "film_sum": lambda x: ox.ops.film_sum(x, x, x, FULL),
    "gat_attention": lambda x: ox.ops.gat_attention(x[..., None], x, x, SPARSE),
    "dot_attention": lambda x: ox.ops.dot_attention(*[x[:, None]] * 3, FULL),
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit")
@pytest.mark.parametrize("name", TRACED)
def test_jit_trace_is_refused_and_points_to_export(name):
    with pytest.raises(ValueError, match=r"torch\.export"):
        torch.jit.trace(TRACED[name], torch.ones(5, 8))
    TRACED[name](torch.ones(5, 8))
