"""The shared computation against the plain one, in float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from oversquash_ext.experiments.tree._config import FA_KINDS, SHUFFLES, TYPES, preset

from plain_tree import assert_same_as_plain


@pytest.mark.parametrize("fa", FA_KINDS)
@pytest.mark.parametrize("chain", [False, True])
@pytest.mark.parametrize("type", TYPES)
def test_the_papers_models(device, type, chain, fa):
    config = preset("paper", type, 4, chain, fa=fa, dim=8, max_permutations=20)
    # Small and large batches are planned differently. The second of each reuses hops.
    assert_same_as_plain(config, device, [3, 12, 3, 7])


@settings(max_examples=60)
@given(
    type=st.sampled_from(TYPES),
    depth=st.integers(1, 5),
    changes=st.fixed_dictionaries(
        {
            "fa": st.sampled_from(FA_KINDS),
            "shuffle": st.sampled_from(SHUFFLES),
            "num_layers": st.integers(1, 7),
            "seed": st.integers(0, 9),
        }
        | dict.fromkeys(["activation", "residual", "layer_norm", "unroll", "chain"], st.booleans())
    ),
)
def test_any_options(type, depth, changes):
    changes["chain"] &= depth > 1
    torch.manual_seed(changes["seed"])
    assert_same_as_plain(preset("smoke", type, depth, dim=4, **changes), "cpu", [2, 9])


@pytest.mark.parametrize("type", TYPES)
def test_depth_eight(type):
    assert_same_as_plain(preset("smoke", type, 8, dim=4), "cpu", [4])


@pytest.mark.parametrize("fa", FA_KINDS)
@pytest.mark.parametrize("type", TYPES)
def test_a_small_batch_with_more_examples_than_keys(type, fa):
    assert_same_as_plain(preset("paper", type, 3, fa=fa), "cpu", [11])


@pytest.mark.parametrize("fa", FA_KINDS)
@pytest.mark.parametrize("type", TYPES)
def test_batches_of_whole_permutations(device, type, fa):
    config = preset("paper", type, 3, fa=fa, shuffle="permutations", max_permutations=5)
    assert_same_as_plain(config, device, [24, 1, 24, 6])
