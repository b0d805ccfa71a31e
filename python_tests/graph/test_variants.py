"""Parts of a `Complete` as an `Adjacency`, and `EdgesAndPairs`."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import oversquash_ext as ox

from support import complete_edges, shuffled_batch

BATCHES = st.lists(st.integers(0, 3), max_size=12).map(lambda ids: torch.tensor(ids).long())


def listed(edge_index):
    return sorted(map(tuple, edge_index.T.tolist()))


@given(batch=BATCHES, self_pairs=st.booleans(), data=st.data())
def test_into_keeps_the_pairs_that_end_in_a_target(batch, self_pairs, data):
    flags = st.lists(st.booleans(), min_size=len(batch), max_size=len(batch))
    chosen = torch.tensor(data.draw(flags), dtype=torch.bool)
    full, pairs = ox.Complete(batch, self_pairs=self_pairs), complete_edges(batch, self_pairs)
    expected = listed(pairs[:, chosen[pairs[1]]])
    assert listed(full.into(chosen).edge_index) == expected
    assert listed(full.into(chosen.nonzero()[:, 0].repeat(2).int()).edge_index) == expected


@given(batch=BATCHES, self_pairs=st.booleans(), fraction=st.floats(0, 1), seed=st.integers(0, 99))
def test_a_sample_holds_each_pair_at_most_once(batch, self_pairs, fraction, seed):
    full = ox.Complete(batch, self_pairs=self_pairs)
    everything = listed(complete_edges(batch, self_pairs))
    sample = listed(full.sample(fraction, seed=seed).edge_index)
    assert sample == sorted(set(sample) & set(everything))
    assert listed(full.sample(1, seed=seed).edge_index) == everything
    assert full.sample(0, seed=seed).num_edges == 0


def test_each_pair_is_sampled_equally_often():
    batch, counts = shuffled_batch([3, 1, 4]), torch.zeros(8, 8)
    full = ox.Complete(batch, self_pairs=False)
    for seed in range(1000):
        counts[tuple(full.sample(0.3, seed=seed).edge_index)] += 1
    assert (counts[tuple(complete_edges(batch, False))] - 300).abs().max() < 4 * 14.5


def test_a_seed_decides_the_sample_alone(device):
    full, state = ox.Complete.from_sizes([30, 20]), torch.get_rng_state()
    sample = full.sample(0.2, seed=1).edge_index
    assert torch.equal(full.to(device).sample(0.2, seed=1).edge_index.cpu(), sample)
    assert listed(full.sample(0.2, seed=2).edge_index) != listed(sample)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_trillion_pairs_are_never_listed(device):
    full = ox.Complete.from_sizes([1_000_000]).to(device)
    assert abs(full.sample(1e-8, seed=0).num_edges - 10_000) < 400
    assert full.into(torch.tensor([7], device=device)).num_edges == 1_000_000


FULL, EDGES = ox.Complete.from_sizes([2, 1]), torch.tensor([[0], [1]])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: FULL.into(torch.tensor([3])), IndexError, r"targets holds 3.*\[0, 3\)"),
        (lambda: FULL.into(torch.tensor([-1])), IndexError, "targets holds -1"),
        (lambda: FULL.into(torch.ones(2).bool()), ValueError, r"shape \[3\]"),
        (lambda: FULL.into(torch.ones(2)), TypeError, "int32 or int64"),
        (lambda: FULL.into(EDGES), ValueError, "one dimension"),
        (lambda: FULL.sample(25, seed=0), ValueError, "between 0 and 1"),
        (lambda: FULL.sample(float("nan"), seed=0), ValueError, "between 0 and 1"),
        (lambda: FULL.sample(0.5, seed=None), TypeError, "seed must be an integer"),
        (
            lambda: ox.Complete.from_sizes([10**5]).sample(0.9, seed=0),
            ValueError,
            "number of pairs",
        ),
        (lambda: ox.EdgesAndPairs(EDGES, FULL), TypeError, "not Tensor and Complete"),
        (lambda: ox.EdgesAndPairs(ox.Adjacency(EDGES, 2), FULL), ValueError, "2 nodes.*has 3"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
