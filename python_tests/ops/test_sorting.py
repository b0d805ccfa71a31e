"""The kernels that build a graph's arrays, beside torch's stable sort."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import oversquash_ext as ox
from oversquash_ext.graph import _sorting

from support import SIMULATED, assert_equal, random_edges


@pytest.fixture(autouse=True)
def _build_graphs_in_the_simulator(monkeypatch):
    if SIMULATED:
        monkeypatch.setattr(_sorting, "_has_cuda_kernels", lambda index: True)


def sorted_by(keys, buckets):
    ends = keys.bincount(minlength=buckets).cumsum(0)
    return torch.nn.functional.pad(ends, (1, 0)), keys.argsort(stable=True)


@given(
    buckets=st.sampled_from([1, 2, 50, 5000, *([] if SIMULATED else [400_000])]),
    count=st.sampled_from([0, 1, 100, 2500, *([] if SIMULATED else [200_000])]),
    dtype=st.sampled_from([torch.int32, torch.int64]),
    sorted_rows=st.integers(0, 2),
    threads=st.integers(1, 5),
)
def test_edges(backend, set_threads, buckets, count, dtype, sorted_rows, threads):
    set_threads(threads)
    edges = random_edges(buckets, 70, count).T.contiguous().T.to(dtype)
    edges[:sorted_rows] = edges[:sorted_rows].sort().values
    graph = ox.Adjacency(edges.to(backend), (buckets, 70))
    assert_equal(graph.edge_index, edges)
    for side, size, arrays in ((1, 70, graph._links[:3]), (0, buckets, graph._links[3:])):
        ptr, order = sorted_by(edges[side], size)
        for found in (arrays, _sorting._torch_sort(edges[side].int(), size, edges[1 - side])):
            for actual, expected in zip(found, (ptr, edges[1 - side][order], order), strict=True):
                assert_equal(actual, expected)


@given(
    sizes=st.lists(st.sampled_from([0, 1, 2, 3, 31, 64, 1100]), min_size=1, max_size=6),
    swap=st.none() | st.integers(0, 10_000),
)
def test_nodes_in_order_or_with_one_pair_swapped(backend, sizes, swap):
    batch = torch.repeat_interleave(torch.tensor(sizes))
    if swap is not None and len(batch) > 0:
        places = [swap % len(batch), -1]
        batch[places] = batch[places[::-1]]
    graph = ox.Complete(batch.to(backend), len(sizes))
    for actual, expected in zip(graph._graphs, (*sorted_by(batch, len(sizes)), batch), strict=True):
        assert_equal(actual, expected)
    assert len(graph._mean_degree) == round(sum(n * n for n in sizes) / max(sum(sizes), 1))


@pytest.mark.parametrize("place", [0, 1023, 2999])
@pytest.mark.parametrize("value", [-1, 7, 2**32, -(2**40)])
def test_an_index_out_of_range_is_found_anywhere(backend, place, value):
    edges = random_edges(7, 7, 3000).to(backend)
    edges[1, place] = value
    with pytest.raises(IndexError, match=rf"edge_index\[1\] holds {value},"):
        ox.Adjacency(edges, 7)
    with pytest.raises(IndexError, match=f"batch holds {value},"):
        ox.Complete(edges[1], 7)
