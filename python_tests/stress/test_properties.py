"""Each public op against its float64 reference, and bit for bit against itself on more threads."""

import os
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import oversquash_ext as ox
from oversquash_ext import _native
from oversquash_ext.ops._film_sum import ACTIVATIONS
from oversquash_ext.ops._gated_sum import gated_sum
from oversquash_ext.reference import _attention

from attention_support import (
    SCORES,
    attention,
    make_inputs,
    misreading,
)
from message_support import ENDINGS, Problem
from support import FLOAT_TYPES, REDUCTIONS, assert_matches_float64, fewer_examples, with_gradients

# Elements of work: the last is enough to start threads.
WORK = [2**7, 2**13, 2**18]

# Each gives one end of `count` edges.
ENDS = {
    "uniform": lambda nodes, count: torch.randint(nodes, (count,)),
    "sorted": lambda nodes, count: torch.randint(nodes, (count,)).sort().values,
    "power law": lambda nodes, count: torch.randperm(nodes)[
        (torch.rand(count) ** 6 * nodes).long()
    ],
    "star": lambda nodes, count: torch.full((count,), nodes - 1),
    "whole splits": lambda nodes, count: torch.randperm(count) // 512 % nodes,
    "just heavy": lambda nodes, count: torch.randperm(count) // 257 % nodes,
}
# Each gives the sizes of graphs in which about `pairs` pairs, or with `power` 1 nodes, lie.
SIZES = {
    "one graph": lambda pairs, power: [round(pairs ** (1 / power))],
    "molecules": lambda pairs, power: torch.randint(20, (pairs // 10**power + 1,)).tolist(),
    "ragged": lambda pairs, power: [
        *(0, 1, 1),
        *(round((pairs / 2**rank) ** (1 / power)) for rank in range(1, 12)),
        0,
    ],
}
LAYOUTS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "every other row": lambda x: torch.stack([x, x], 1)[:, 1],
    "every other element": lambda x: torch.stack([x, x], -1)[..., 1],
    "padded rows": lambda x: torch.cat([x, x[..., :1]], -1)[..., : x.size(-1)],
    "misaligned": lambda x: torch.cat([x.flatten()[:1], x.flatten()])[1:].view(x.shape),
    "expanded": lambda x: x[:1].expand_as(x),
}


def one_of(choices):
    return st.sampled_from(list(choices))


def widths(most):
    return st.integers(1, most) | one_of(2**power for power in range(most.bit_length()))


class Case:
    """The choices that all ops share. Hypothesis makes each, and prints them on a failure."""

    def __init__(self, data, device):
        self.data, self.device = data, device
        torch.manual_seed(self.draw("seed", st.integers(0, 2**20)))
        self.work = self.draw("work", one_of([*WORK, WORK[-1]]))
        self.dtype = self.draw("dtype", one_of(FLOAT_TYPES))

    def draw(self, name, strategy):
        return self.data.draw(strategy, label=name)

    def indices(self, index):
        index = index.to(self.device, self.draw("index type", one_of([torch.int64, torch.int32])))
        is_strided = self.draw("strided index", st.booleans())
        return LAYOUTS["every other element"](index) if is_strided else index

    def ends(self, count):
        nodes = count // self.draw("mean degree", one_of([1, 3, 40, 700])) + 1
        return ENDS[self.draw("ends", one_of(ENDS))](nodes, count), nodes

    def graph(self, over, count, power=2):
        """Returns a function that builds it, then its sources, targets and edges."""
        if over == "edges":
            (source, sources), (target, targets) = self.ends(count), self.ends(count)
            edges = self.indices(torch.stack([source, target]))
            return lambda: ox.Adjacency(edges, (sources, targets)), sources, targets, count
        sizes = [*SIZES[self.draw("sizes", one_of(SIZES))](count, power), 1]
        batch = self.batch(sizes)
        if over == "pairs" and self.draw("two sets", st.booleans()):
            # Some graphs lose all their targets, and some get their first.
            targets = self.batch(
                [1 + size * 2 if size < 2 else size * (size % 4) // 2 for size in sizes]
            )
            return lambda: ox.Complete.between(batch, targets), len(batch), len(targets), 0
        return lambda: ox.Complete(batch, self_pairs=over == "pairs"), len(batch), len(batch), 0

    def batch(self, sizes):
        batch = torch.repeat_interleave(torch.tensor(sizes))
        is_shuffled = self.draw("shuffled", st.booleans())
        return self.indices(batch[torch.randperm(len(batch))] if is_shuffled else batch)

    def laid_out(self, x):
        x = x.to(self.device, self.dtype)
        return LAYOUTS[self.draw("layout", one_of(LAYOUTS))](x) if x.numel() else x

    def check(self, op, inputs, set_threads, has_kinks=True, is_attention=False, run=256):
        if has_kinks:  # On this grid products are exact, so no rounding crosses a kink or a tie.
            inputs = [(x * 512).round() / 512 for x in inputs]
        inputs = [self.laid_out(x) for x in inputs]

        def seeded(*leaves):
            torch.manual_seed(0)
            return op(*leaves)

        def plain(*leaves):
            with mock.patch.object(_native, "needs_reference", return_value=True):
                return rounding(seeded, *leaves) if is_attention else seeded(*leaves)

        set_threads(self.draw("threads", one_of([2, 3, 4, 7])))
        upstream = self.laid_out(torch.randn(seeded(*inputs).shape))
        shared, _ = with_gradients(seeded, inputs, upstream)
        set_threads(1)
        # Kernels sum up to 256 terms in a row, and equal terms all round the same way.
        options = {"floor": run, "widen": not is_attention}
        alone = assert_matches_float64(seeded, plain, inputs, self.device, upstream, **options)
        for first, second in zip(alone, shared, strict=True):
            assert torch.equal(bits(first), bits(second))


def rounding(reference, *leaves):
    """An attention by the `reference`, whose backward pass misreads its output as ours does."""
    if leaves[0].dtype == torch.float64:
        return reference(*leaves)
    with mock.patch.object(_attention, "_softmax", wraps=_attention._softmax) as softmax:
        out = reference(*leaves)
    scores, target, targets = softmax.call_args.args
    normalised = scores, _attention._softmax(scores, target, targets)[0], target
    unrounded = reference(*(x.detach().float() for x in leaves))
    # Its product with the gradient is rounded too, which plain PyTorch may cancel exactly.
    product = misreading(unrounded.abs() * torch.finfo().eps / 4, *normalised)
    product.register_hook(torch.abs)
    return (out + misreading(out.detach() - unrounded, *normalised) + product).to(out.dtype)


def bits(x):
    return x.flatten().contiguous().view(torch.uint8)


OVER = ["edges", "pairs", "others"]


@pytest.mark.parametrize("over", OVER)
@fewer_examples(4)
@given(data=st.data(), reduce=one_of(REDUCTIONS), width=widths(300), is_weighted=st.booleans())
def test_aggregate(backend, set_threads, over, data, reduce, width, is_weighted):
    case = Case(data, backend)
    build, sources, _, edges = case.graph(over, case.work // width, power=1)
    inputs = [torch.randn(sources, width), torch.randn(edges)]
    case.check(
        lambda x, *weight: ox.ops.aggregate(x, build(), reduce, *weight),
        inputs[: 1 + (is_weighted and over == "edges")],
        set_threads,
        has_kinks=reduce in ("max", "min"),
    )


@fewer_examples(4)
@given(
    data=st.data(),
    reduce=one_of(REDUCTIONS),
    others=st.lists(st.integers(1, 12), max_size=2),
    has_out=st.booleans(),
    index_varies=st.booleans(),
)
def test_scatter(backend, set_threads, data, reduce, others, has_out, index_varies):
    case = Case(data, backend)
    dim = case.draw("dim", st.integers(0, len(others)))
    count, width = case.work // torch.Size(others).numel(), torch.Size(others).numel()
    index, size = case.ends(count * width if index_varies else count)
    if index_varies:
        index, size = index.view(count, *others).movedim(0, dim) // width, size // width + 1
    index = case.indices(index)
    inputs = [torch.randn(rows, *others).movedim(0, dim) for rows in (count, size)]

    def op(src, out=None):
        out = None if out is None else out.clone(memory_format=torch.contiguous_format)
        if reduce == "sum":
            return ox.ops.scatter_sum(src, index, dim, out, size)
        return ox.ops.scatter(src, index, dim, out, size, reduce)

    case.check(op, inputs[: 1 + has_out], set_threads, has_kinks=False)


@pytest.mark.parametrize("over", OVER)
@fewer_examples(8)
@given(data=st.data(), activation=one_of(ACTIVATIONS), width=widths(150), is_gated=st.booleans())
def test_film_sum(backend, set_threads, over, data, activation, width, is_gated):
    case = Case(data, backend)
    build, sources, targets, _ = case.graph(over, case.work // width)
    inputs = [torch.randn(rows, width) for rows in (sources, targets, targets)]
    case.check(
        lambda x, shift, gate=None: ox.ops.film_sum(x, gate, shift, build(), activation, 0.3),
        inputs[: 2 + is_gated],
        set_threads,
    )


@fewer_examples(3)
@given(data=st.data(), seed=st.integers(0, 2**20), ending=one_of(ENDINGS), width=widths(150))
def test_messages(backend, set_threads, data, seed, ending, width):
    case = Case(data, backend)
    build, *sizes, _ = case.graph("edges", case.work // width)
    problem = Problem.drawn(random.Random(seed), build().edge_index, sizes, width, ending)
    # In float64 the reference errs more than we do: it sums a map's gradient in one long run.
    run = max(problem.edges.size(1), 256) if case.dtype == torch.float64 else 256
    case.check(problem.ours, problem.floats, set_threads, run=run)


@fewer_examples(8)
@given(data=st.data(), over=one_of(OVER[1:]), width=widths(150))
def test_gated_sum(backend, set_threads, data, over, width):
    case = Case(data, backend)
    build, sources, targets, _ = case.graph(over, case.work // width)
    inputs = [torch.randn(rows, width) for rows in (targets, sources, sources)]
    case.check(lambda *rows: gated_sum(*rows, build()).to(rows[0].dtype), inputs, set_threads)


@pytest.mark.parametrize("over", OVER)
@pytest.mark.parametrize("score", SCORES)
@fewer_examples(10)
@given(
    data=st.data(),
    heads=st.integers(1, 9),
    width=widths(80),
    dropout=one_of([0, 0, 0.3]),
    is_biased=st.booleans(),
    method=one_of(["sort", "tiles"]),
)
def test_attention(
    backend, set_threads, gat_method, score, over, data, heads, width, dropout, is_biased, method
):
    gat_method(method)
    case = Case(data, backend)
    count = case.work // (heads * (width + 8)) * (1 if over == "edges" else 3)
    build, sources, targets, edges = case.graph(over, count)
    inputs = [*make_inputs(score, sources, targets, heads, width), torch.randn(edges, heads)]

    def op(a, b, c, bias=None):
        return attention(score, a, b, c, build(), edge_bias=bias, dropout=dropout)

    inputs = inputs[: 3 + (is_biased and over == "edges")]
    case.check(op, inputs, set_threads, is_attention=True)


@pytest.mark.parametrize("over", OVER[1:])
@fewer_examples(4)
@given(data=st.data(), heads=st.integers(1, 5), width=widths(40), knots=st.integers(2, 20))
def test_radial_attention(backend, set_threads, over, data, heads, width, knots):
    case = Case(data, backend)
    build, sources, targets, _ = case.graph(over, case.work // (heads * (width + 8)))
    inputs = [
        *make_inputs("dot", sources, targets, heads, width),
        torch.randn(sources + targets * build().is_bipartite, 3),
        torch.randn(heads, knots),
    ]

    def op(query, key, value, pos, radial):
        pos = pos if len(pos) == sources else pos.split([sources, targets])
        return ox.ops.radial_attention(query, key, value, build(), pos, radial, 2.5)

    case.check(op, inputs, set_threads, has_kinks=False)


def test_every_public_op_is_here():
    attentions = [f"{score}_attention" for score in (*SCORES, "radial")]
    messages = "MessageTerm", "aggregate_messages", "edge_messages", "film_sum"
    assert {*ox.ops.__all__} == {"aggregate", "scatter", "scatter_sum", *attentions, *messages}


@pytest.mark.skipif(
    sys.platform != "linux" or not _native.binary.build_info()["openmp"],
    reason="counts OpenMP's threads in /proc",
)
@pytest.mark.parametrize(("work", "started"), [(WORK[0], 0), (WORK[-1], 2)])
@pytest.mark.parametrize("op", ["aggregate", "film_sum", "dot_attention"])
@pytest.mark.parametrize("over", OVER)
def test_the_most_work_starts_threads(set_threads, over, op, work, started):
    count = work // 8 if op != "dot_attention" else work // 16 * (1 if over == "edges" else 3)
    if over == "edges":
        graph, nodes = ox.Adjacency(torch.randint(9, (2, count)), 9), 9
    else:
        nodes = count if op == "aggregate" else round(count**0.5)
        graph = ox.Complete.from_sizes([nodes], self_pairs=over == "pairs")
    x = torch.randn(nodes, 1, 8) if op == "dot_attention" else torch.randn(nodes, 8)

    def new_threads():
        before = set(os.listdir("/proc/self/task"))
        getattr(ox.ops, op)(*[x] * (1 if op == "aggregate" else 3), graph)
        return set(os.listdir("/proc/self/task")) - before

    set_threads(3)
    with ThreadPoolExecutor(1) as fresh:  # OpenMP keeps a pool for each calling thread.
        assert len(fresh.submit(new_threads).result()) == started
