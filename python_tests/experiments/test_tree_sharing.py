"""The shared computation against the plain one, in float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy

from oversquash_ext.experiments.tree._config import FA_KINDS, TYPES, preset
from oversquash_ext.experiments.tree._task import TreeTask

from plain_tree import PlainTree


def assert_same_as_plain(config, device, batch_sizes):
    task = TreeTask(config, torch.device(device))
    ours = task.model.double()
    with torch.no_grad():
        for parameter in ours.parameters():  # Or zero biases and unit scales would hide mistakes.
            parameter += 0.1 * torch.randn_like(parameter)
    plain = PlainTree(ours)
    close = {"rtol": 1e-7, "atol": 1e-8}
    for training in (True, False):
        for size in batch_sizes:
            examples = torch.randint(task.data.values.numel(), (size,), device=device)
            logits = ours.train(training)(task.plan(examples))
            expected = plain.train(training)(*plain.inputs(task.data.values, examples))
            torch.testing.assert_close(logits, expected, **close)
            for out in (logits, expected):
                cross_entropy(out, task.data.labels(examples)).backward()
    for own, twin, *view in plain.twins:
        own, twin = (own.grad, twin.grad) if own.requires_grad else (own, twin)
        torch.testing.assert_close(view[0](own) if view else own, twin, **close)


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
