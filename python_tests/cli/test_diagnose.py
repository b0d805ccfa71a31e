import itertools
import shutil
from pathlib import Path

import networkx as nx
import numpy as np
import pytest
from matplotlib.collections import LineCollection

import oversquash_ext as ox
from oversquash_ext._tools.diagnose import survey

from relational_support import toy_molecules, write_records
from run_support import refuse, succeed, toy_tables, write_tables
from support import real_data
from topology_support import plain_curvature, plain_gap


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(graph):
    nx.write_edgelist(graph, "graph.txt")
    return Path("graph.txt")


def counts(report):
    return report["graphs"], report["nodes"], report["edges"]


def test_every_figure_of_a_barbell_against_networkx():
    graph = nx.barbell_graph(6, 1)
    report = succeed("diagnose", saved(graph), "--layers", 2)
    hops = nx.floyd_warshall_numpy(graph)
    looped = nx.to_numpy_array(graph) + np.eye(13)
    walk = looped / np.sqrt(np.outer(looped.sum(0), looped.sum(0)))
    curvatures = np.array([plain_curvature(graph, *edge) for edge in graph.edges])
    resistance = nx.effective_graph_resistance(graph) / 78
    expected = {
        "receptive_field": [(hops <= r).sum() / 13 for r in range(5)],
        "under_reaching": [(hops > r).sum() / 156 for r in range(5)],
        "source_share": [
            np.exp(np.log(np.linalg.matrix_power(walk, r)[hops == r]).mean()) for r in range(5)
        ],
        "effective_resistance": resistance,
        "commute_time": 64 * resistance,
    }
    assert counts(report) == (1, 13, 32)
    for key, value in expected.items():
        assert report[key]["value"] == pytest.approx(value), key
        assert not np.any(report[key]["error"])
    assert report["diameter"] == {"mean": 4, "max": 4, "error": 0, "share_beyond_layers": 1}
    assert report["spectral_gap"]["median"] == pytest.approx(plain_gap(graph))
    assert report["curvature"]["mean"]["value"] == pytest.approx(curvatures.mean())
    assert [{*edge["nodes"]} for edge in report["bottlenecks"]] == [{"5", "6"}, {"6", "7"}]
    assert [Path(file).read_bytes()[:4] for file in report["files"]] == [b"\x89PNG"] * 2


def test_sampled_figures_state_errors_that_hold(monkeypatch):
    graph = nx.barabasi_albert_graph(300, 2, seed=0)
    exact = ox.diagnose(graph, 3).to_dict()
    monkeypatch.setattr(survey, "_SEARCH_WORK", 1)
    monkeypatch.setattr(survey, "_CURVATURE_WORK", 3e4)
    monkeypatch.setattr("oversquash_ext.diagnostics._resistance.DENSE_NODES", 10)
    result = ox.diagnose(graph, 3)
    rough = result.to_dict()
    assert str(result).count("±") == 6
    assert "The worst of them" in " ".join(str(result).split())
    assert rough["curvature"]["measured_edges"] < rough["edges"]
    for figures in (exact, rough):
        figures["curvature"] = figures["curvature"]["mean"]
    for key in ("receptive_field", "under_reaching", "source_share", "commute_time", "curvature"):
        value, error, truth = (
            np.ravel(part)[:5] for part in (*rough[key].values(), exact[key]["value"])
        )
        assert (value != truth).any()
        assert (np.abs(value - truth) <= 2 * error + 1e-12).all(), key


@pytest.mark.parametrize(
    ("graph", "layers", "phrases"),
    [
        (nx.path_graph(2), 4, ["every node hears every other", "is low", "None of the edges"]),
        (nx.path_graph(10), 4, ["33.3% of pairs", "is moderate"]),
        (nx.balanced_tree(3, 5), 6, ["The diameter is 10.", "is high", "(-1.00)"]),
        (nx.Graph([(0, 1), (2, 3)]), 1, ["66.7% of pairs", "of the largest component is 2,"]),
    ],
)
def test_the_summary_says_what_the_figures_mean(graph, layers, phrases):
    out = str(ox.diagnose(graph, layers))
    assert [phrase for phrase in phrases if phrase not in " ".join(out.split())] == []


@pytest.mark.parametrize("size", [5, 100])
def test_the_picture_colours_the_bridge_and_names_stay_text(size):
    names = {size - 1: "$\\frac{", size: "\x1b[31m$"}
    path = Path("$x^$.tsv")
    bells = nx.relabel_nodes(nx.barbell_graph(size, 0), names)
    nx.write_edgelist(bells, path, delimiter="\t", data=False)
    result = ox.diagnose(path, 2)
    axes = result.figures()["bottlenecks"].axes[0]
    [lines] = [one for one in axes.collections if isinstance(one, LineCollection)]
    red, _, blue, _ = lines.to_rgba(lines.get_array()).T
    [bridge] = itertools.compress(lines.get_segments(), red > blue)
    assert {tuple(end) for end in bridge} == {label.get_position() for label in axes.texts}
    assert all(label.get_text().isprintable() for label in axes.texts)
    axes.figure.draw_without_rendering()
    assert ("\x1b" in str(result), "frac{" in str(result)) == (False, True)


def test_no_plot_replaces_the_users_file_or_that_of_another_input():
    def plot(length, *flags):
        path = saved(nx.path_graph(length))
        return Path(*succeed("diagnose", path, "--direction", "directed", *flags)["files"])

    before = (first := plot(4)).read_bytes()
    assert plot(5) != first
    assert "another input" in refuse("diagnose", "graph.txt", "--out", first.parent)
    assert first.read_bytes() == before
    ox.diagnose(saved(nx.path_graph(4)), 2, direction="directed", out=first.parent)
    assert first.read_bytes() != before
    Path("overview.png").write_text("mine")
    assert "--out" in refuse("diagnose", "graph.txt", "--out", ".")
    assert Path("overview.png").read_text() == "mine"


def test_a_tu_set_needs_no_labels_and_may_be_zipped():
    tables = toy_tables(6)
    whole = ox.diagnose(write_tables(Path("whole"), tables)).to_dict()
    write_tables(Path("bare"), {part: tables[part] for part in ("A", "graph_indicator")})
    bare = ox.diagnose(shutil.make_archive("TOY", "zip", "bare")).to_dict()
    assert counts(whole) == (6, 24, 21)
    assert whole["diameter"]["mean"] == pytest.approx((2 + 1 + 3 + 2 + 4 + 2) / 6)
    assert bare == whole


def test_an_ogb_folder_of_directed_edges():
    (raw := Path("ogbn_arxiv/raw")).mkdir(parents=True)
    for name, text in [("edge", "1,0\n2,0\n"), ("num-node-list", "4\n"), ("num-edge-list", "2\n")]:
        (raw / f"{name}.csv").write_text(text)
    for symmetrize, hearing in [(False, 2), (True, 6)]:
        report = ox.diagnose(raw.parent, symmetrize=symmetrize).to_dict()
        assert (*counts(report), report["directed"]) == (1, 4, 2, not symmetrize)
        assert report["under_reaching"]["value"][4] == pytest.approx(1 - hearing / 12)


def test_a_qm9_file():
    report = ox.diagnose(write_records(Path("VALID.JSONL.gz"), toy_molecules(7))).to_dict()
    assert (*counts(report), report["isolated_nodes"]) == (7, 28, 21, 1)


def test_refusals():
    assert "cannot read nothing.txt" in refuse("diagnose", "nothing.txt")
    assert "holds no TU data set" in refuse("diagnose", ".")
    assert "no edge between two different nodes" in refuse("diagnose", saved(nx.Graph([(0, 0)])))
    path = saved(nx.path_graph(3))
    assert "--layers must be between" in refuse("diagnose", path, "--layers", 0)
    assert "cannot write to" in refuse("diagnose", path, "--out", path / "below")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("ENZYMES", (600, 19_580, 37_282)),
        ("planetoid/cora_edges.txt", (1, 2708, 5278)),
        ("qm9/valid.jsonl.gz", (10_000, 180_560, 186_733)),
    ],
)
def test_real_data(name, expected):
    report = succeed("diagnose", real_data(name))
    assert counts(report) == expected
    if "qm9" in name:  # The paper's figures, which are over all splits.
        assert report["diameter"]["mean"] == pytest.approx(6.35, abs=0.03)
        assert report["diameter"]["max"] == 10
