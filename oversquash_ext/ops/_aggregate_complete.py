"""The registered op `aggregate_complete`: for each node, a reduction over its own graph."""

from collections.abc import Callable, Iterator
from functools import reduce as fold

import torch
from torch import Tensor

from oversquash_ext import _library, _native
from oversquash_ext._library import Grads, Needs
from oversquash_ext.graph import Complete
from oversquash_ext.graph._csr import Segments
from oversquash_ext.ops._arrays import by_graph_and_node
from oversquash_ext.ops._pool import broadcast, pool
from oversquash_ext.ops._rows import as_dtype, dense_rows, empty_like
from oversquash_ext.reference import accumulator


def _kernel(x: Tensor, reduce: str, self_pairs: bool, graphs: Segments) -> Tensor:
    out, arrays = empty_like(x), by_graph_and_node(graphs)
    _native.binary.aggregate_complete(out, dense_rows(x), *arrays, reduce, self_pairs)
    return out


def _save(out: Tensor, x: Tensor, reduce: str, *others: object) -> tuple[object, ...]:
    if reduce in ("max", "min"):
        return x, reduce, *others, *_library.keep(out)
    return None, reduce, *others


def _backward(
    grad: Tensor,
    needs: Needs,
    x: Tensor,
    reduce: str,
    self_pairs: bool,
    graphs: Segments,
    out: Tensor | None = None,
    is_changed: Callable[[], bool] = lambda: False,
) -> Grads:
    if out is None:  # A sum and a mean are symmetric maps.
        return (aggregate_complete(grad, reduce, self_pairs, graphs),)
    shares, out = [], None if is_changed() else out
    for targets, sources, counts in _ties(x, reduce, self_pairs, graphs, out):
        given = grad if targets is None else grad.where(targets, 0)
        share = aggregate_complete(given / counts, "sum", self_pairs, graphs)
        shares.append(share.where(sources, 0))
    return (as_dtype(fold(torch.add, shares), grad.dtype),)


def _jvp(tangents: Grads, x: Tensor, reduce: str, self_pairs: bool, graphs: Segments) -> Tensor:
    tangent = tangents[0]
    assert tangent is not None
    if reduce in ("sum", "mean"):
        return aggregate_complete(tangent, reduce, self_pairs, graphs)
    means = []
    for targets, sources, counts in _ties(x, reduce, self_pairs, graphs, None):
        given = tangent.to(counts.dtype).where(sources, 0)
        mean = aggregate_complete(given, "sum", self_pairs, graphs) / counts
        means.append(mean if targets is None else mean.where(targets, 0))
    return fold(torch.add, means).to(x.dtype)


def _ties(
    x: Tensor, reduce: str, self_pairs: bool, graphs: Segments, out: Tensor | None
) -> Iterator[tuple[Tensor | None, Tensor, Tensor]]:
    """Yields a triple for each value that the outputs take in one graph and channel.

    It marks the targets that got the value (None for all), marks the sources that hold it, and
    counts those for each target.
    """
    x = x.detach()
    out = aggregate_complete(x, reduce, self_pairs, graphs) if out is None else out
    values: list[tuple[Tensor | None, Tensor]] = [(None, out)]
    if not self_pairs:  # A node that holds the extreme alone gets the runner-up.
        highest, lowest = (aggregate_complete(out, end, True, graphs) for end in ("max", "min"))
        at_highest = out == highest
        values = [(at_highest, highest), (~at_highest, lowest)]
    for targets, value in values:
        marks = (sources := x == value).to(accumulator(x.dtype))
        yield targets, sources, aggregate_complete(marks, "sum", self_pairs, graphs).clamp_min_(1)


def count_ties(x: Tensor, reduce: str, pairs: Complete) -> Tensor:
    """For each target and channel, how many of its sources attain its maximum or minimum."""
    if pairs.is_bipartite:
        x, sources = x.detach(), pairs._sources
        marks = (x == broadcast(pool(x, sources, reduce), sources)).to(accumulator(x.dtype))
        return broadcast(pool(marks, sources, "sum").clamp(min=1), pairs._targets)
    found = _ties(x, reduce, pairs.self_pairs, pairs._graphs, None)
    return fold(torch.add, (own if at is None else own * at for at, _, own in found))


aggregate_complete = _library.define_differentiable(
    "aggregate_complete",
    _kernel,
    lambda x, *_: empty_like(x),
    _backward,
    _jvp,
    save=_save,
    by_channel=("x",),
)
