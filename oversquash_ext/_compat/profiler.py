"""Reads the raw events of torch's profiler."""

import os
from collections.abc import Callable

import torch


def is_profiling() -> bool:
    """A second profiler would end the one that is running."""
    return torch.autograd.profiler._is_profiler_enabled


def cpu_allocations(work: Callable[[], object]) -> list[int]:
    """Runs `work`, and returns the bytes of each allocation in order. A release is negative."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or the profiler logs each start and stop.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
