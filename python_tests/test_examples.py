import re

import pytest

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


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_train_tu_learns_a_small_set(tmp_path, newline):
    """Each graph is one edge, and has the label of its nodes."""
    graphs = range(100)
    files = {
        "A": [f"{2 * g + a}, {2 * g + b}" for g in graphs for a, b in [(1, 2), (2, 1)]],
        "graph_indicator": [g + 1 for g in graphs for _ in "ab"],
        "node_labels": [g % 2 + 1 for g in graphs for _ in "ab"],
        "graph_labels": [2 * (g % 2) - 1 for g in graphs],
    }
    for name, lines in files.items():
        text = "".join(f"{line}\n" for line in lines)
        (tmp_path / f"TOY_{name}.txt").write_text(text, newline=newline)
    result = run_python(EXAMPLES / "train_tu.py", tmp_path, "--epochs", "15", "--seeds", "1")
    assert percentages(result.stdout) == [100] * 4, result.stderr


def test_train_tu_names_a_wrong_folder(tmp_path):
    assert "not a TU folder" in run_python(EXAMPLES / "train_tu.py", tmp_path).stderr


def test_train_tu_on_real_molecules():
    result = run_python(
        EXAMPLES / "train_tu.py", real_data("NCI1"), "--epochs", "3", "--seeds", "1"
    )
    assert "4110 graphs" in result.stdout, result.stderr
    assert min(percentages(result.stdout)) > 58  # Chance is 50, give or take 2.5.
