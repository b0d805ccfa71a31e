"""The ops under autocast, and that the tests' error bounds catch a wrong value."""

import pytest
import torch

from attention_support import assert_attention_matches
from every_op import Case
from support import FLOAT_TYPES, assert_matches_float64

ATTENTIONS = ("gat", "gatv2", "dot", "bias", "mapped", "vectors", "scores")
PRODUCTS = ("typed", "tiled")


def check(case, ours, inputs):
    rounds_within = case.name in (*ATTENTIONS, *PRODUCTS)
    matches = assert_attention_matches if rounds_within else assert_matches_float64
    matches(ours, case.plain, inputs, case.device)


@pytest.mark.parametrize(
    ("dtype", "lower"), [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float16)]
)
def test_autocast_lowers_only_matrix_products_and_keeps_the_gradients(case, dtype, lower):
    def under_autocast(*floats):
        with torch.autocast(case.device.type, lower):
            return case.ours(*floats)

    if case.name not in PRODUCTS:
        check(case, under_autocast, case.inputs(dtype=dtype))
    else:
        lowered = case.inputs(dtype=lower)
        check(case, lambda *floats: under_autocast(*(x.float() for x in floats)), lowered)


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize(
    "name",
    ["mean-others", "weighted max-edges", "film-pairs", "gat-pairs", "gatv2-edges", "dot-others"],
)
def test_a_zero_or_scaled_result_or_gradient_fails(name, dtype):
    case = Case(name, torch.device("cpu"))
    inputs = case.inputs(dtype=dtype)
    check(case, case.ours, inputs)
    roundings = 12 if dtype.itemsize == 2 else 1000
    for factor in (0, 1 + roundings * torch.finfo(dtype).eps):
        for place in range(len(inputs) + 1):

            def wrong(*leaves, factor=factor, place=place):
                if place < len(leaves):
                    leaves[place].register_hook(lambda grad: factor * grad)
                    return case.ours(*leaves)
                out = case.ours(*leaves)
                return out + (factor - 1) * out.detach()

            with pytest.raises(AssertionError, match="not close"):
                check(case, wrong, inputs)
