"""How many cores this process may use, which on a cluster is fewer than the machine has."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import torch

# What SLURM, PBS, Grid Engine and LSF grant a job. They need not enforce it.
GRANTS = ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE", "NCPUS", "NSLOTS", "LSB_DJOB_NUMPROC")
_OWN_CGROUPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_share: int | None = None


def available() -> int:
    """The least that the machine, the affinity, a cgroup's quota and a batch system allow."""
    limits = [os.cpu_count() or 1, *_quotas()]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    limits += [int(text) for name in GRANTS if (text := os.environ.get(name, "")).isdecimal()]
    return min(limit for limit in limits if limit > 0)


def take_share(threads: int) -> None:
    """Makes this process one of several that divide the cores."""
    global _share
    _share = threads
    torch.set_num_threads(threads)


def within_share(threads: int) -> int:
    return min(threads, _share or threads)


def _quotas() -> Iterator[int]:
    """Whole cores, for each of our cgroups and their ancestors that has a quota."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # Version 1 names its controllers. A container may see its own cgroup as the root.
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        own = PurePosixPath(path.lstrip("/"))
        for group in (own, *own.parents):
            with suppress(OSError, ValueError):  # No such file, or "max".
                texts = [(_CGROUPS / controllers / group / name).read_text() for name in files]
                quota, period = map(int, " ".join(texts).split())
                if quota > 0:
                    yield max(quota // period, 1)
