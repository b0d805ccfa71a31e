"""Time, memory and error of a piece of work."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from oversquash_ext._compat.profiler import cpu_allocations


def median_seconds(work: Callable[[], object], device: torch.device, budget: float = 0.5) -> float:
    """Runs `work` at least three times, and until `budget` seconds are spent."""
    times, synchronize = list[float](), torch.get_device_module(device).synchronize
    while len(times) < 3 or sum(times) < budget:
        synchronize(device)
        start = time.perf_counter()
        work()
        synchronize(device)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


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
