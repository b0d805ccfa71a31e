import re
import runpy

import pytest

from compare_support import write_peptides
from run_support import write_tables
from support import ROOT, real_data, run_python

EXAMPLES = ROOT / "examples"


def percentages(text):
    return [float(number) for number in re.findall(r"([\d.]+)%", text)]


def test_padded_model_learns_without_pyg():
    program = (
        "import runpy, sys; sys.modules['torch_geometric'] = None;"
        f"runpy.run_path({str(EXAMPLES / 'padded_model.py')!r}, run_name='__main__')"
    )
    result = run_python("-c", program)
    ordinary, fully_adjacent = percentages(result.stdout)
    assert ordinary < 50
    assert fully_adjacent > 99


def test_train_forces_learns_them(capsys):
    runpy.run_path(str(EXAMPLES / "train_forces.py"), run_name="__main__")
    first, *_, last = percentages(capsys.readouterr().out)
    assert first > 90
    assert last < 35


def test_compare_peptides_prints_each_seed(tmp_path, capsys):
    folder, out = write_peptides(tmp_path / "data", labels=10), tmp_path / "out"
    main = runpy.run_path(str(EXAMPLES / "compare_peptides.py"))["main"]
    main([str(folder), "--out", str(out), "--seeds", "2", "--epochs", "1"])
    found = re.findall(r"^(\S+) [\d.]+ [\d.]+$", capsys.readouterr().out, re.MULTILINE)
    assert found == ["plain", "fa", "virtual-node"]


@pytest.fixture
def train_tu(monkeypatch, capsys):
    def run(folder, *flags):
        monkeypatch.setattr("sys.argv", ["train_tu.py", str(folder), *flags])
        runpy.run_path(str(EXAMPLES / "train_tu.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_train_tu_learns_a_small_set(train_tu, tmp_path):
    """Each graph is one edge, and has the label of its nodes."""
    graphs = range(100)
    tables = {
        "A": [[2 * g + a, 2 * g + b] for g in graphs for a, b in [(1, 2), (2, 1)]],
        "graph_indicator": [[g + 1] for g in graphs for _ in "ab"],
        "node_labels": [[g % 2 + 1] for g in graphs for _ in "ab"],
        "graph_labels": [[2 * (g % 2) - 1] for g in graphs],
    }
    printed = train_tu(write_tables(tmp_path, tables), "--epochs", "15", "--seeds", "1")
    assert percentages(printed) == [100] * 4


def test_train_tu_names_a_wrong_folder(train_tu, tmp_path):
    with pytest.raises(SystemExit, match="not a TU folder"):
        train_tu(tmp_path)


def test_train_tu_on_real_molecules(train_tu):
    printed = train_tu(real_data("NCI1"), "--epochs", "3", "--seeds", "1")
    assert "4110 graphs" in printed
    assert min(percentages(printed)) > 58  # Chance is 50, give or take 2.5.
