"""The example that classifies nodes, on small graphs made here."""

import re
import runpy

import pytest

from run_support import write_tables
from support import ROOT


@pytest.fixture
def classify(monkeypatch, capsys):
    def run(path, epochs=15):
        """Returns the spread and the test accuracy of each variant."""
        flags = ["--models", "GCN", "--seeds", "1", "--epochs", str(epochs)]
        monkeypatch.setattr("sys.argv", ["classify_nodes.py", str(path), *flags])
        runpy.run_path(str(ROOT / "examples" / "classify_nodes.py"), run_name="__main__")
        rows = re.findall(r"GCN +(.+?) +([\d.]+) +\S+% +(\S+)%", capsys.readouterr().out)
        return {variant: (float(spread), float(test)) for variant, spread, test in rows}

    return run


def test_weighed_pairs_keep_planted_classes_apart(classify, tmp_path):
    cliques = [(g + u, g + v) for g in range(0, 600, 6) for v in range(6) for u in range(v)]
    (tmp_path / "edges.txt").write_text("".join(f"{u} {v}\n" for u, v in cliques))
    found = classify(tmp_path / "edges.txt")
    for variant in ("FA", "keep_edges"):
        assert found[variant][0] < 0.05
        assert found[variant][1] < 50
    assert found["keep_edges, mean"][0] > 0.5
    assert found["keep_edges, mean"][1] > 70


def test_node_labels_of_a_tu_folder(classify, tmp_path):
    """Each graph is two edges. An edge's nodes have one label, which their attribute shows."""
    nodes = range(80)
    tables = {
        "A": [[node + 1, (node ^ 1) + 1] for node in nodes],
        "graph_indicator": [[node // 4 + 1] for node in nodes],
        "node_labels": [[node // 2 % 2 + 1] for node in nodes],
        "node_attributes": [[node // 2 % 2, 0.5] for node in nodes],
    }
    found = classify(write_tables(tmp_path, tables))
    assert found["FA"] == (0, 50)
    assert found["plain"][1] == found["keep_edges, mean"][1] == 100


def test_a_wrong_folder_is_named(classify, tmp_path):
    with pytest.raises(SystemExit, match="not a TU folder"):
        classify(tmp_path)
