import os

import pytest

from oversquash_ext.training import _cores as cores
from oversquash_ext.training import _executors


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """A machine with 64 cores and no limit. Returns a function that puts us in cgroups."""
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    monkeypatch.setattr(cores, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(cores, "_CGROUPS", tmp_path)
    for name in cores.GRANTS:
        monkeypatch.delenv(name, raising=False)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


def version_1(folder, quota):
    own = {"own": "5:cpuset:/other\n4:cpu,cpuacct:/docker/a\n0::/"}
    return own | {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 50_000}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 64),
        ({"own": "0::/", "cpu.max": "max 100000"}, 64),
        ({"own": "0::/", "cpu.max": "250000 100000"}, 2),
        ({"own": "0::/", "cpu.max": "50000 100000"}, 1),
        ({"own": "0::/a/b:c", "a/b:c/cpu.max": "800000 100000", "a/cpu.max": "400000 100000"}, 4),
        (version_1("cpu,cpuacct/docker/a", 150_000), 3),
        (version_1("cpu,cpuacct", 150_000), 3),
        (version_1("cpu,cpuacct", -1), 64),
    ],
)
def test_a_quota(cgroups, files, expected):
    cgroups(files)
    assert cores.available() == expected


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, 12),
        ({"SLURM_CPUS_PER_TASK": "4", "SLURM_CPUS_ON_NODE": "8"}, 4),
        ({"SLURM_CPUS_ON_NODE": "8"}, 8),
        ({"SLURM_CPUS_ON_NODE": "32"}, 12),
        ({"NSLOTS": "6", "NCPUS": "", "LSB_DJOB_NUMPROC": "0"}, 6),
    ],
)
def test_the_affinity_and_a_batch_system(cgroups, monkeypatch, variables, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(12)))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert cores.available() == expected


@pytest.mark.parametrize(("workers", "threads"), [(1, 6), (2, 4), (3, 2), (16, 1)])
def test_local_workers_divide_the_allocation(cgroups, monkeypatch, workers, threads):
    cgroups({"own": "0::/", "cpu.max": "800000 100000"})
    monkeypatch.setattr("torch.get_num_threads", lambda: 6)
    monkeypatch.setattr(_executors, "Processes", (made := []).append)
    _executors.LocalProcesses(workers)
    assert made == [threads]
