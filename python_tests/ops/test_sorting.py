"""The kernels that build a graph's arrays, beside torch's stable sort."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import add_remaining_self_loops

import oversquash_ext as ox
from oversquash_ext.graph import _sorting
from oversquash_ext.graph._crossing import CrossingCheck
from oversquash_ext.graph._loops import in_plain_torch

from support import SIMULATED, assert_equal, random_edges


@pytest.fixture(autouse=True)
def _build_graphs_in_the_simulator(monkeypatch):
    if SIMULATED:
        monkeypatch.setattr(_sorting, "has_cuda_kernels", lambda index: True)


def sorted_by(keys, buckets):
    ends = keys.bincount(minlength=buckets).cumsum(0)
    return torch.nn.functional.pad(ends, (1, 0)), keys.argsort(stable=True)


@given(
    buckets=st.sampled_from([1, 2, 50, 256, 257, 5000, *([] if SIMULATED else [400_000])]),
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
    for side, size, arrays in ((1, 70, graph._csr[:3]), (0, buckets, graph._csr[3:])):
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
    mean = round(sum(n * n for n in sizes) / max(sum(sizes), 1))
    assert graph._extents.shape == (mean, max(sizes) if (batch.diff() >= 0).all() else 0, 0)
    assert graph._host_sizes().tolist() == sizes


@pytest.mark.parametrize("highest", [0, 1023, 1400, 70_000])
def test_the_number_of_groups_is_found_however_few_the_items(backend, highest):
    """Beyond 65,535, a GPU's sort takes three passes."""
    batch = torch.cat([torch.tensor([highest]), torch.randint(highest + 1, (300,))])
    graph = ox.Complete(batch.to(backend))
    for actual, expected in zip(
        graph._graphs, (*sorted_by(batch, highest + 1), batch), strict=True
    ):
        assert_equal(actual, expected)
    assert_equal(graph._host_sizes(), batch.bincount())


def test_a_gpu_clamps_what_it_has_not_checked_yet(backend):
    if not _sorting.has_cuda_kernels(torch.empty(0, device=backend)):
        pytest.skip("the CPU checks at once")
    edges = torch.tensor([[-5, 1, 2**40], [9, 0, 1]], device=backend)
    graph, check = ox.Adjacency._checked_later(edges, (3, 2), None)
    assert_equal(graph.edge_index, [[0, 1, 2], [1, 0, 1]])
    assert_equal(ox.ops.aggregate(torch.tensor([1.0, 10, 100], device=backend), graph), [10, 101])
    with pytest.raises(IndexError, match=r"edge_index\[0\] holds -5"):
        check.finish()


@given(
    nodes=st.sampled_from([1, 7, 900]),
    count=st.sampled_from([0, 1, 40, 2500]),
    dtype=st.sampled_from([torch.float32, torch.float64]),
)
def test_self_loops_and_their_weights_are_pygs(backend, nodes, count, dtype):
    edges = random_edges(nodes, nodes, count)
    graph, given = ox.Adjacency(edges.to(backend), nodes), torch.rand(count).double()
    looped, weight, places = graph._with_loops(dtype)
    listed = torch.cat([edges, torch.arange(nodes).expand(2, -1)], 1)
    assert_equal(looped.edge_index, listed)
    for side, arrays in ((1, looped._csr[:3]), (0, looped._csr[3:])):
        ptr, order = sorted_by(listed[side], nodes)
        for actual, expected in zip(arrays, (ptr, listed[1 - side][order], order), strict=True):
            assert_equal(actual, expected)

    stays = torch.cat([edges[0] != edges[1], torch.ones(nodes, dtype=torch.bool)])
    chosen = torch.cat([torch.tensor([2.0, 0]), given])[places.cpu()]
    torch.testing.assert_close(weight.cpu()[stays], gcn_norm(edges, None, nodes, dtype=dtype)[1])
    assert_equal(chosen[stays], add_remaining_self_loops(edges, given, 2.0, nodes)[1])
    assert not weight.cpu()[~stays].any()
    assert not chosen[~stays].any()

    _, csr, *plain = in_plain_torch(graph._edge_index, nodes, dtype)
    torch.testing.assert_close((*csr, *plain), (*looped._csr, weight, places))


@pytest.mark.parametrize("place", [0, 1023, 2999])
@pytest.mark.parametrize("value", [-1, 7, 2**32, -(2**40)])
def test_an_index_out_of_range_is_found_anywhere(backend, place, value):
    edges = random_edges(7, 7, 3000).to(backend)
    edges[1, place] = value
    with pytest.raises(IndexError, match=rf"edge_index\[1\] holds {value},"):
        ox.Adjacency(edges, 7)
    with pytest.raises(IndexError, match=f"batch holds {value},"):
        ox.Complete(edges[1], 7)


@given(
    count=st.sampled_from([1, 300, 5000, *([] if SIMULATED else [2_000_000])]),
    dtypes=st.tuples(*[st.sampled_from([torch.int32, torch.int64])] * 2),
    place=st.floats(0, 1),
    end=st.sampled_from([0, 1]),
)
def test_one_edge_between_graphs_or_out_of_range_is_found(backend, count, dtypes, place, end):
    batch = (torch.arange(40) % 4).to(backend, dtypes[0])
    edges = (4 * random_edges(10, 10, count) + torch.randint(4, (count,))).to(backend, dtypes[1])
    at = end, round(place * (count - 1))
    assert CrossingCheck(batch, edges).worst_verdict() == 0
    assert CrossingCheck(batch, edges[:, :0]).worst_verdict() == 0
    for value, verdict in ((edges[at].item() ^ 1, 1), (40, 2), (-1, 2)):
        edges[at] = value
        assert CrossingCheck(batch, edges).worst_verdict() == verdict
