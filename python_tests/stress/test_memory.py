"""Memory does not grow over many steps."""

import contextlib
import ctypes
import gc
import itertools
import statistics
import sys

import pytest
import torch

import oversquash_ext as ox

from support import each_op, random_edges, shuffled_batch

LIBC = ctypes.CDLL(None)
pytestmark = pytest.mark.skipif(not hasattr(LIBC, "mallinfo2"), reason="needs glibc 2.33")

STEPS, WINDOWS = 10_000, 10
# Less than one object, or one of malloc's smallest blocks, each time that an op takes its turn.
MOST_OBJECTS, MOST_BYTES = 20, 1024


class MallocInfo(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in (
            *("arena", "ordblks", "smblks", "hblks", "hblkhd"),
            *("usmblks", "fsmblks", "uordblks", "fordblks", "keepcost"),
        )
    )


def in_use():
    gc.collect()  # This also empties Python's free lists.
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
    LIBC.mallinfo2.restype = MallocInfo
    malloc = LIBC.mallinfo2()
    return sys.getallocatedblocks(), malloc.uordblks + malloc.hblkhd


def growth(step, steps):
    """Python's objects and malloc's bytes, in the median window: a cache fills in only a few."""
    gc.freeze()  # Or each collection would visit all that other tests have loaded.
    try:
        readings = [in_use()]
        for _ in range(WINDOWS):
            for _ in range(steps // WINDOWS):
                step()
            readings.append(in_use())
    finally:
        gc.unfreeze()
    return [
        statistics.median(after - before for before, after in itertools.pairwise(series))
        for series in zip(*readings, strict=True)
    ]


def test_steps_that_build_graphs_and_run_each_op_in_turn():
    edges, batch = random_edges(40, 40, 400).clamp(max=2), shuffled_batch([38, 0, 2])
    x = torch.randn(40, 1, 8, requires_grad=True)

    def refuse(x):
        with contextlib.suppress(IndexError):
            ox.Adjacency(edges, 2)
        return x

    def turns():
        while True:
            graphs = ox.Adjacency(edges, 40), ox.Complete(batch)
            yield from (*each_op([*graphs, ox.Complete(batch, self_pairs=False)]), refuse)

    ops = turns()
    objects, size = growth(lambda: next(ops)(x).sum().backward(), STEPS)
    assert objects < MOST_OBJECTS
    assert size < MOST_BYTES


def test_a_leak_of_one_small_tensor_in_each_round_of_turns_would_show():
    kept = []
    objects, size = growth(lambda: kept.append(torch.ones(1)), STEPS // 25)
    assert objects >= MOST_OBJECTS
    assert size >= MOST_BYTES
