"""The path from a model's call to a kernel, its plans, and its lazy edges."""

import gc
import inspect
import re
import weakref
from pathlib import Path

import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn

import oversquash_ext as ox
from oversquash_ext import _native
from oversquash_ext._convert import planner

from pyg_support import FAST, Holder, Mean, edge_inputs, in_all_steps, problem
from support import complete_edges

PACKAGE = Path(ox.__file__).parent
KERNELS = (
    "aggregate",
    "aggregate_complete",
    "attend_edges",
    "attend_pairs",
    "film_sum",
    "sum_edges",
)


@pytest.mark.parametrize("name", [name for name in FAST if " " not in name])
@pytest.mark.parametrize("change", [in_all_steps, ox.accelerate])
def test_a_call_reaches_its_kernel_in_eight_frames(monkeypatch, name, change):
    depths = []

    def counted(kernel):
        def run(*arguments):
            depths.append(sum(PACKAGE in Path(own.filename).parents for own in inspect.stack(0)))
            return kernel(*arguments)

        return run

    for kernel in KERNELS:
        monkeypatch.setattr(_native.binary, kernel, counted(getattr(_native.binary, kernel)))
    model, (x, edge_index, batch) = change(Holder(FAST[name]()).double()), problem()
    others = edge_inputs(model.conv, 20)
    others.pop("edge_weight", None)
    model(x, edge_index, others, **({"batch": batch} if change is in_all_steps else {}))
    assert bool(depths) != ("its own forward" in ox.explain(model))
    assert max(depths, default=0) <= 8


def test_a_plan_is_made_again_only_when_something_it_read_changes(monkeypatch):
    conv, (x, edge_index, batch), made = FAST["EdgeConv"]().double(), problem(), []
    model, make_plan = ox.fully_adjacent(Holder(conv)), planner.make_plan
    monkeypatch.setattr(planner, "make_plan", lambda *args: made.append(1) or make_plan(*args))
    changes = [
        (1, lambda: None),
        (0, lambda: conv.nn[0].weight.data.mul_(2)),
        (1, model.eval),
        (0, model.train),
        (1, lambda: conv.nn.append(nn.Dropout(0.0))),
        (1, lambda: conv.nn.__setitem__(1, nn.LeakyReLU(0.5))),
        (1, lambda: setattr(conv.nn[1], "negative_slope", -2.0)),
        (1, lambda: setattr(conv, "aggr_module", pyg.SumAggregation())),
        (1, lambda: conv.nn[1].register_forward_hook(lambda _module, _args, out: out + 1)),
    ]
    for expected, change in changes:
        change()
        made.clear()
        outs = [model(x, edge_index, batch=batch) for _ in range(3)]
        assert len(made) == expected
        torch.testing.assert_close(outs[0], pyg.EdgeConv.forward(conv, x, complete_edges(batch)))


def test_a_changed_model_is_freed_without_the_collector():
    model, (x, edge_index, batch) = Holder(FAST["EdgeConv deep"]()).double(), problem()
    ox.fully_adjacent(model)(x, edge_index, batch=batch)
    gc.collect()
    gc.disable()
    try:
        weight = weakref.ref(next(model.parameters()))
        del model
        assert weight() is None
    finally:
        gc.enable()


class Counting(Mean):
    def forward(self, x, edge_index, edge_attr):
        assert (edge_index.dtype, edge_attr.shape[1:]) == (torch.int64, (2,))
        return x * edge_index.size(1) * len(edge_attr)


def test_edges_are_listed_only_when_their_values_are_read():
    x, _, batch = problem()
    layer = ox.nn.FullyAdjacent(Counting(), edge_attr=[1, 2], max_pairs=0)
    torch.testing.assert_close(layer(x, batch), x * 53 * 53)

    class Median(Mean):
        def forward(self, x, edge_index):
            return x * edge_index.median()

    with pytest.raises(ValueError, match="53 pairs exceed max_pairs=0"):
        ox.nn.FullyAdjacent(Median(), max_pairs=0)(x, batch)


class Weighing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, edge_index, weight):
        ctx.save_for_backward(x, edge_index, weight)
        return x[edge_index[0]] * weight

    @staticmethod
    def backward(ctx, grad):
        x, edge_index, weight = ctx.saved_tensors
        grad_x = torch.zeros_like(x).index_add_(0, edge_index[0], grad * weight)
        return grad_x, None, grad * x[edge_index[0]]


def summed(x: torch.Tensor, messages: torch.Tensor, edge_index: torch.Tensor):
    return torch.zeros_like(x).index_add_(0, edge_index[1], messages)


@pytest.mark.parametrize("is_learned", [False, True])
def test_code_that_bypasses_tensor_subclasses_gets_values_and_gradients(is_learned):
    class Bypassing(Mean):
        def forward(self, x, edge_index, edge_attr):
            edge_attr.mul_(2)
            return scripted(x, Weighing.apply(x, edge_index, edge_attr), edge_index)

    scripted, (x, _, batch) = torch.jit.script(summed), problem()
    row, edges = torch.randn(5).double().requires_grad_(is_learned), complete_edges(batch)
    leaves = [x.requires_grad_(), *[row] * is_learned]
    outs = (
        ox.nn.FullyAdjacent(Bypassing(), edge_attr=row)(x, batch),
        Bypassing()(x, edges, row.repeat(53, 1)),
    )
    torch.testing.assert_close(
        *((out, torch.autograd.grad(out.sin().sum(), leaves)) for out in outs)
    )


def test_private_names_of_torch_and_pyg_stay_in_compat():
    private = re.compile(
        r"\btorch(\.\w+)*\._(?!_)|^\s*from torch[\w.]* import _(?!_)|\baten\._"
        r"|\._(version|modules|parameters|buffers|\w*ward\w*_hooks|cached_\w+|schema)\b",
        re.MULTILINE,
    )
    found = {path for path in PACKAGE.rglob("*.py") if private.search(path.read_text("utf-8"))}
    assert {path.parent.name for path in found} == {"_compat"}, found
