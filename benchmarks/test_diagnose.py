"""The whole `diagnose` command, from the start of Python to the saved plots, and how it grows."""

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
def diagnose(stopwatch, report, tmp_path):
    def run(name, data, most_seconds, most_gigabytes=None):
        peaks = []

        def command():
            peaks.append(peak_gigabytes("diagnose", data, "--out", tmp_path))

        seconds = stopwatch({"ours": command})["ours"]
        report("diagnose", name, "seconds", seconds, at_most=most_seconds)
        report("diagnose", name, "peak GB", max(peaks), at_most=most_gigabytes)

    return run


@pytest.mark.skipif(workloads.DATA is None, reason="OVERSQUASH_DATA is not set")
@pytest.mark.parametrize("name", ["planetoid/pubmed_edges.txt", "NCI1"])
def test_real_data(diagnose, name):
    diagnose(name, workloads.real(name), 60)


@pytest.mark.parametrize("edges", [hubs, mesh, path])
def test_a_million_edges(diagnose, tmp_path, edges):
    np.savetxt(tmp_path / "edges.txt", edges(), fmt="%d")
    diagnose(f"a million edges, {edges.__name__}", tmp_path / "edges.txt", 600, 4)


@pytest.mark.parametrize("degree", [3, 10])
def test_ten_times_the_nodes(stopwatch, report, degree):
    """Leaves out Python's start and the plots, whose fixed cost would flatter the ratio."""

    def on(nodes):
        edges = np.random.default_rng(0).integers(nodes, size=(2, nodes * degree // 2))
        graph = Data(edge_index=torch.from_numpy(edges), num_nodes=nodes)
        return lambda: ox.diagnose(graph, symmetrize=True, progress=False)

    on(100)()  # Loads SciPy.
    medians = stopwatch({f"{nodes:,} nodes": on(nodes) for nodes in (200_000, 20_000)})
    work, (large, small) = f"diagnose, degree {degree}", medians.values()
    for workload, seconds in medians.items():
        report(work, workload, "seconds", seconds)
    report(work, "200,000 nodes", "times that of a tenth", large / small, at_most=15)
