import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import oversquash_ext as ox
from oversquash_ext.ops._gated_sum import gated_sum

from support import FLOAT_TYPES, assert_matches_float64, complete_edges, shuffled_batch


@given(
    sizes=st.lists(st.sampled_from([0, 1, 2, 17, 70]), max_size=3),
    width=st.sampled_from([1, 5, 16, 33]),
    dtype=st.sampled_from(FLOAT_TYPES),
    spread=st.sampled_from([1, 1000]),
    self_pairs=st.booleans(),
)
def test_matches_a_message_for_each_pair(backend, sizes, width, dtype, spread, self_pairs):
    batch = shuffled_batch(sizes)
    graph = ox.Complete(batch, self_pairs=self_pairs).to(backend)
    source, target = complete_edges(batch, self_pairs)

    def exact(own, far, value):
        messages = (own[target] + far[source]).sigmoid() * value[source]
        return torch.zeros_like(own).index_add(0, target, messages)

    inputs = [(scale * torch.randn(len(batch), width)).to(dtype) for scale in (spread, spread, 1)]
    assert_matches_float64(lambda *rows: gated_sum(*rows, graph).to(dtype), exact, inputs, backend)


@pytest.mark.parametrize("self_pairs", [True, False])
def test_second_derivatives_match_finite_differences(device, self_pairs):
    graph = ox.Complete(shuffled_batch([1, 0, 2, 3]), self_pairs=self_pairs).to(device)
    leaves = [rows.requires_grad_() for rows in torch.randn(3, 6, 2).to(device, torch.float64)]
    assert torch.autograd.gradgradcheck(lambda *rows: gated_sum(*rows, graph), leaves)
