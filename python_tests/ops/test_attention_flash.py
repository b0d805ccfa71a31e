"""16-bit dot attention over large graphs, which torch's flash attention serves on a GPU."""

from functools import partial

import pytest
import torch

import oversquash_ext as ox
from oversquash_ext import _native
from oversquash_ext.ops import _attend_flash

from attention_support import assert_attention_matches, attention_by_loop, make_inputs
from support import complete_edges, shuffled_batch, with_gradients

CUDA = torch.device("cuda")
pytestmark = pytest.mark.skipif(
    not (torch.cuda.is_available() and _native.has_kernels(CUDA) and _attend_flash._runs_on(CUDA)),
    reason="needs a GPU that runs flash attention",
)


@pytest.fixture
def tiled_calls(monkeypatch):
    """Lets flash take small graphs, and lists the calls that still reach our tiles."""
    monkeypatch.setattr(_attend_flash, "FLASH_FROM", {"degree": 1, "work": 0})
    calls, tiles = [], _native.binary.attend_pairs
    monkeypatch.setattr(_native.binary, "attend_pairs", lambda *given: calls.append(tiles(*given)))
    return calls


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def check(sizes, width, dtype, scale=None, self_pairs=True):
    batch = shuffled_batch(sizes)
    graph, edges = (
        ox.Complete(batch.cuda(), self_pairs=self_pairs),
        complete_edges(batch, self_pairs),
    )
    assert_attention_matches(
        partial(ox.ops.dot_attention, graph=graph, scale=scale),
        partial(attention_by_loop, "dot", edge_index=edges, option=scale),
        make_inputs("dot", len(batch), len(batch), 2, width, dtype),
        CUDA,
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("width", [5, 32, 128])
@pytest.mark.parametrize("sizes", [[257], [3, 0, 140, 1, 0, 64], [1] * 200 + [130]])
def test_cuda_flash_matches_float64(tiled_calls, sizes, width, dtype):
    check(sizes, width, dtype)
    assert not tiled_calls


@pytest.mark.parametrize(
    "change",
    [{"scale": -0.5}, {"self_pairs": False}, {"width": 136}, {"dtype": torch.float32}],
)
def test_cuda_tiles_take_what_flash_cannot(tiled_calls, change):
    check([70, 3], **{"width": 8, "dtype": torch.bfloat16, **change})
    assert len(tiled_calls) == 2


@pytest.mark.usefixtures("deterministic")
def test_cuda_deterministic_mode_keeps_our_backward_pass(tiled_calls):
    check([3, 400], 16, torch.bfloat16)
    assert len(tiled_calls) == 1


def test_cuda_flash_keeps_nan_in_its_graph_and_can_be_captured(tiled_calls):
    batch = shuffled_batch([5, 70, 3]).cuda()
    attend, outside = partial(ox.ops.dot_attention, graph=ox.Complete(batch)), batch != 1
    inputs = [part.cuda() for part in make_inputs("dot", 78, 78, 2, 8, torch.float16)]
    clean, upstream = with_gradients(attend, inputs)
    with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
        dirty, _ = with_gradients(attend, inputs, upstream)
    for part in inputs:
        part[~outside] = torch.nan
    captured.replay()
    for actual, expected in zip(dirty, clean, strict=True):
        assert actual[~outside].isnan().all()
        assert torch.equal(actual[outside], expected[outside])
    assert not tiled_calls
