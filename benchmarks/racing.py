"""Times our code and its peers in turns, and judges the ratios against their targets."""

import itertools
import statistics
import time
from dataclasses import dataclass, field

import torch

TURNS = 7
TURN_SECONDS = 0.1
COLUMNS = [
    *("work", "device", "workload", "ours ms", "fastest peer", "peer ms", "ratio", "target"),
    *("limit ms", "set by", "share", "target", "memory", "target"),
]


@dataclass(frozen=True)
class Target:
    """The least speed-ups to aim for: as a geometric mean, on each workload, or on named ones.

    `memory` is the largest share of the peer's peak.
    """

    mean: float | None = None
    each: float | None = None
    named: dict[str, float] = field(default_factory=dict)
    memory: float | None = None


@dataclass(frozen=True)
class Limit:
    seconds: float
    set_by: str
    least_share: float | None


@dataclass(frozen=True)
class Result:
    work: str
    workload: str
    device: str
    seconds: float
    peer: str
    peer_seconds: float
    target: Target
    limit: Limit | None
    memory_share: float | None

    @property
    def ratio(self):
        return self.peer_seconds / self.seconds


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


def run_in_turns(benchmark, ours, peers, device, turns):
    """Returns the median seconds of `ours`, and of each peer by name."""

    def finished(work):
        # Returns nothing: pytest-benchmark would hold our last result, and no peer's, during the
        # next call, which doubles the memory that one entrant cycles through.
        def call():
            work()
            if device == "cuda":
                torch.cuda.synchronize()

        return call

    ours, peers = finished(ours), {name: finished(peer) for name, peer in peers.items()}
    calls_per_turn = len(_one_turn(ours))
    peer_times = {name: [] for name in peers}
    calls = 0

    def let_peers_run():
        nonlocal calls
        if calls % calls_per_turn == 0:
            for name, peer in peers.items():
                peer_times[name] += _one_turn(peer)
        calls += 1

    benchmark.pedantic(ours, setup=let_peers_run, rounds=turns * calls_per_turn)
    medians = {name: statistics.median(times) for name, times in peer_times.items()}
    benchmark.extra_info["peer_seconds"] = medians
    return benchmark.stats["median"], medians


def _one_turn(work):
    times = []
    while sum(times) < TURN_SECONDS:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return times


def summary(results):
    """The rows of the table of ratios, without its empty columns."""
    rows = [COLUMNS]
    for work, device in dict.fromkeys((result.work, result.device) for result in results):
        group = [result for result in results if (result.work, result.device) == (work, device)]
        rows += map(_row, group)
        if (least := group[0].target.mean) is not None:
            mean = statistics.geometric_mean(result.ratio for result in group)
            rows.append([work, device, f"mean of {len(group)}", "", "", "", *_judge(mean, least)])
    columns = itertools.zip_longest(*rows, fillvalue="")
    return list(map(list, zip(*(own for own in columns if any(own[1:])), strict=True))) or rows


def _row(result):
    target, limit = result.target, result.limit
    row = [result.work, result.device, result.workload, _ms(result.seconds)]
    row += result.peer, _ms(result.peer_seconds)
    row += _judge(result.ratio, target.named.get(result.workload, target.each))
    if limit:
        row += _ms(limit.seconds), limit.set_by
        row += _judge(limit.seconds / result.seconds, limit.least_share)
    if (share := result.memory_share) is not None:
        most = target.memory
        row += [""] * (0 if limit else 4) + [f"{share:.0%}"]
        row += [f"{most:.0%} {'met' if share <= most else 'OVER'}"] if most else []
    return row


def _ms(seconds):
    return f"{1e3 * seconds:.3f}"


def _judge(ratio, least):
    verdict = "" if least is None else f"{least:g} {'met' if ratio >= least else 'SHORT'}"
    return f"{ratio:.{3 if ratio < 0.1 else 2}f}", verdict
