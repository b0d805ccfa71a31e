"""The whole `diagnose` command, from the start of Python to the saved plots."""

import time

import numpy as np
import pytest

import workloads
from processes import linux_only, peak_gigabytes

pytestmark = linux_only
MILLION = 10**6


def hubs():
    return (200_000 * np.random.default_rng(0).random((MILLION, 2)) ** 2.5).astype(np.int64)


def mesh():
    nodes = np.arange(708**2).reshape(708, 708)
    return np.concatenate([np.stack([n[1:], n[:-1]], 2).reshape(-1, 2) for n in (nodes, nodes.T)])


def path():
    return np.arange(MILLION)[:, None] + [0, 1]


@pytest.fixture
def diagnose(benchmark, note, tmp_path):
    def run(name, data, most_seconds, most_gigabytes=None):
        def once():
            start = time.perf_counter()
            gigabytes = peak_gigabytes("diagnose", data, "--out", tmp_path)
            return time.perf_counter() - start, gigabytes

        seconds, gigabytes = benchmark.pedantic(once)
        is_met = seconds <= most_seconds and gigabytes <= (most_gigabytes or gigabytes)
        target = f"{most_seconds} s" + (f", {most_gigabytes} GB" if most_gigabytes else "")
        verdict = "met" if is_met else "MISSED"
        note(f"diagnose, {name}: {seconds:.0f} s, {gigabytes:.2f} GB ({target}: {verdict}).")

    return run


@pytest.mark.skipif(workloads.DATA is None, reason="OVERSQUASH_DATA is not set")
@pytest.mark.parametrize("name", ["planetoid/pubmed_edges.txt", "NCI1"])
def test_real_data(diagnose, name):
    diagnose(name, workloads.DATA / name, 60)


@pytest.mark.parametrize("edges", [hubs, mesh, path])
def test_a_million_edges(diagnose, tmp_path, edges):
    np.savetxt(tmp_path / "edges.txt", edges(), fmt="%d")
    diagnose(f"a million edges, {edges.__name__}", tmp_path / "edges.txt", 600, 4)
