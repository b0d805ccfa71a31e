"""The whole `diagnose` command, from the start of Python to the saved plots, and how it grows."""

import time

import numpy as np
import pytest
import torch
from torch_geometric.data import Data

import oversquash_ext as ox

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


@pytest.mark.parametrize("degree", [3, 10])
def test_ten_times_the_nodes(benchmark, note, degree):
    """Leaves out Python's start and the plots, whose fixed cost would flatter the ratio."""

    def seconds(nodes):
        edges = np.random.default_rng(0).integers(nodes, size=(2, nodes * degree // 2))
        graph = Data(edge_index=torch.from_numpy(edges), num_nodes=nodes)
        start = time.perf_counter()
        ox.diagnose(graph, symmetrize=True, progress=False)
        return time.perf_counter() - start

    seconds(100)  # Loads SciPy.
    small, large = benchmark.pedantic(lambda: (seconds(20_000), seconds(200_000)))
    note(
        f"diagnose, random graph of degree {degree}: {small:.1f} s for 20,000 nodes and "
        f"{large:.1f} s for 200,000, {large / small:.1f} times as long "
        f"(15: {'met' if large <= 15 * small else 'MISSED'})."
    )
