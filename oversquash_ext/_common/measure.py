"""Time, memory and error of a piece of work."""

import itertools
import math
import time
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from oversquash_ext._compat.profiler import cpu_allocations

TURNS, TURN_SECONDS = 7, 0.1


def finished(work: Callable[[], object], device: torch.device) -> Callable[[], None]:
    """Makes `work` wait for its device, and drop its result before the next call allocates one."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)

    def call() -> None:
        work()
        synchronize(device)

    return call


def one_turn(
    work: Callable[[], None],
    seconds: float,
    clock: Callable[[], float] = time.perf_counter,
    prepare: Callable[[], None] | None = None,
) -> list[float]:
    """Calls `work` until `seconds` have passed, and at least once. Returns each call's time.

    `prepare` comes before each call, outside its time.
    """
    times, end = list[float](), clock() + seconds
    while not times or clock() < end:
        if prepare is not None:
            prepare()
        start = clock()
        work()
        times.append(clock() - start)
    return times


def take_turns(
    entrants: Mapping[str, Callable[[], object]],
    device: torch.device,
    turns: int,
    seconds: float,
    prepare: Mapping[str, Callable[[], object]] | None = None,
) -> dict[str, list[float]]:
    """Returns the time of each entrant's calls. They alternate, so that a slow spell hits all."""
    calls = {name: finished(work, device) for name, work in entrants.items()}
    before = {name: finished(work, device) for name, work in (prepare or {}).items()}
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(turns):
        for name, call in calls.items():
            times[name] += one_turn(call, seconds, prepare=before.get(name))
    return times


def peak_bytes(work: Callable[[], object], device: torch.device) -> int:
    """The most tensor memory that `work` holds at once. Our kernels' scratch memory counts."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    return max(itertools.accumulate(cpu_allocations(work), initial=0))


def relative_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float | None:
    """The worst difference, over the largest expected value of its tensor. None if not finite."""
    errors = []
    for got, wanted in zip(actual, expected, strict=True):
        got, wanted = got.detach().cpu().double(), wanted.detach().cpu().double()
        errors.append(((got - wanted).abs().max() / wanted.abs().max().clamp(min=1e-30)).item())
    return max(errors) if all(map(math.isfinite, errors)) else None
