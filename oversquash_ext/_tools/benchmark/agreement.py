"""Tells a change in the results from rounding and from dropout."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from oversquash_ext._convert.copying import random_streams_kept, trial_copy
from oversquash_ext._convert.dry_run import tensors_in
from oversquash_ext._tools.benchmark.entrant import Entrant, Inputs

Pair = tuple[Entrant, Entrant]


class Agreement(NamedTuple):
    agrees: bool | None
    difference: float | None


def _compare(expected: list[Tensor], actual: list[Tensor]) -> Agreement:
    """Half of the digits must be the same."""
    if [own.shape for own in expected] != [own.shape for own in actual]:
        return Agreement(False, None)
    agrees, worst = True, 0.0
    for wanted, got in zip(expected, actual, strict=True):
        kinds = [own.dtype for own in (wanted, got) if own.is_floating_point() or own.is_complex()]
        tolerance = max((torch.finfo(kind).eps ** 0.5 for kind in kinds), default=0.0)
        wide = torch.complex128 if wanted.is_complex() or got.is_complex() else torch.float64
        wanted, got = wanted.to(wide), got.to(wide)
        finite = wanted.isfinite() & got.isfinite()
        if not wanted[~finite].allclose(got[~finite], equal_nan=True):
            return Agreement(False, None)
        scale = max(wanted[finite].norm().item(), got[finite].norm().item())
        error = (got[finite] - wanted[finite]).norm().item() / (scale or 1.0)
        agrees, worst = agrees and error <= tolerance, max(worst, error)
    return Agreement(agrees, worst)


def _from_the_same_streams(pair: Pair, cards: set[int]) -> Agreement:
    results = []
    for entrant in pair:
        with random_streams_kept(cards):
            results.append(entrant.results())
    return _compare(*results)


def _stop_dropout(model: nn.Module) -> None:
    for module in model.eval().modules():
        if isinstance(module, nn.RNNBase):  # cuDNN has no backward pass in evaluation.
            module.train().dropout = 0.0


def _in_float64(inputs: Inputs) -> Inputs:
    narrow = [own for own in tensors_in(inputs) if own.is_floating_point()]
    wide = {id(own): own.detach().double().requires_grad_(own.requires_grad) for own in narrow}
    return trial_copy(inputs, wide)


def check(
    pair: Pair,
    model: nn.Module,
    inputs: Inputs,
    pair_of: Callable[[nn.Module, Inputs], Pair],
    cards: set[int],
) -> Agreement:
    """Compares the entrants. For other trials it changes `model`, and has `pair_of` copy it."""
    if (found := _from_the_same_streams(pair, cards)).agrees:
        return found
    if not _compare(pair[0].results(), pair[0].results()).agrees:
        _stop_dropout(model)  # Our attention dropout has a random stream of its own.
        if (found := _from_the_same_streams(pair_of(model, inputs), cards)).agrees:
            return found
    try:  # Rounding can send a few maxima and ReLUs the other way, which moves whole gradients.
        exact = _from_the_same_streams(pair_of(model.double(), _in_float64(inputs)), cards)
    except (RuntimeError, TypeError, ValueError):  # The model, or its device, has no float64.
        return found
    return exact if exact.agrees else found
