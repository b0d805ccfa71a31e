"""Times our code and its peers in turns."""

import itertools
import math
import statistics
from dataclasses import dataclass, field

import torch

from oversquash_ext._common.measure import finished, one_turn


@dataclass(frozen=True)
class Target:
    """The least speed-ups to aim for: as a geometric mean, on each workload, or on named ones.

    `memory` is the largest share of the peer's peak.
    """

    mean: float | None = None
    each: float | None = None
    named: dict[str, float] = field(default_factory=dict)
    memory: float | None = None


def forward_and_backward(function, inputs, parameters=()):
    """A training step whose upstream gradient is dense, and the same for every entrant."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    with torch.no_grad():
        out = function(*leaves)
    upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(out)
    wanted = [*leaves, *parameters]

    def step():
        out = function(*leaves)
        return out, *torch.autograd.grad(out, wanted, upstream)

    return step


def assert_agree(ours, theirs):
    """A race means nothing unless both compute the same thing."""
    ours, theirs = (value if isinstance(value, tuple) else (value,) for value in (ours, theirs))
    pairs, error = list(zip(ours, theirs, strict=True)), 1e-3
    if ours[0].dtype == torch.bfloat16:  # The peers' gradients round after every term of a sum.
        pairs, error = pairs[:1], 4 * torch.finfo(torch.bfloat16).eps
    for actual, expected in pairs:
        assert (actual.float() - expected).norm() <= error * expected.float().norm() + 1e-3


def run_in_turns(benchmark, entrants, device, turns, seconds, clock):
    """Returns the median seconds of each entrant. pytest-benchmark times the first.

    If it is disabled, each is called once, and the first has no time.
    """
    turn_seconds = 0 if benchmark.disabled else seconds / turns
    calls = {name: finished(work, torch.device(device)) for name, work in entrants.items()}
    first, *others = calls
    calls_per_turn = len(one_turn(calls[first], turn_seconds, clock)) if turn_seconds else 1
    times, rounds = {name: [] for name in others}, itertools.count()

    def let_the_others_run():
        if next(rounds) % calls_per_turn == 0:
            for name in others:
                times[name] += one_turn(calls[name], turn_seconds, clock)

    benchmark.pedantic(calls[first], setup=let_the_others_run, rounds=turns * calls_per_turn)
    medians = {name: statistics.median(own) for name, own in times.items()}
    if benchmark.disabled:
        return {first: math.nan} | medians
    benchmark.stats.options.update(min_rounds=turns, max_time=seconds)
    return {first: benchmark.stats["median"]} | medians
