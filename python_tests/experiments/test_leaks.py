"""No experiment scores on copies of its training graphs without giving the score without them."""

import json
import shutil

import pytest

from oversquash_ext._data.tu.dataset import read_dataset

from relational_support import (
    toy_molecules,
    toy_programs,
    write_molecules,
    write_programs,
    write_records,
)
from run_support import command, refuse, succeed, write_tables

SMOKE = ("--preset", "smoke", "--layers", 1)


def write_pairs(folder, kinds):
    """Graphs of two nodes, told apart by one's label. Every other one lists its nodes backwards."""
    tables = {"A": [], "graph_indicator": [], "graph_labels": [], "node_labels": []}
    for number, kind in enumerate(kinds, 1):
        tables["A"] += [[2 * number - 1, 2 * number], [2 * number, 2 * number - 1]]
        tables["graph_indicator"] += [[number]] * 2
        tables["graph_labels"].append([kind % 2])
        tables["node_labels"] += [[kind], [-1]][:: 1 if number % 2 else -1]
    return write_tables(folder, tables)


def write_fold(folder, train, validation, test):
    selection = [{"train": [*train], "validation": [*validation]}]
    entries = [{"test": [*test], "model_selection": selection}]
    (folder / "TOY_splits.json").write_text(json.dumps(entries))


def test_drawn_tu_folds_keep_renumbered_copies_together(tmp_path):
    kinds = [*range(21)] * 5
    for fold in read_dataset(write_pairs(tmp_path, kinds), 0).folds:
        assert sum(len({kinds[graph] for graph in part}) for part in fold) == 21


def test_a_tu_set_of_two_graphs_trains_only_when_asked(tmp_path):
    flags = ("tu", "--data", write_pairs(tmp_path, [0, 1] * 10), *SMOKE, "--out", tmp_path / "run")
    assert "--split-copies" in refuse(*flags)
    report = succeed(*flags, "--split-copies", "--folds", 0, "--final-runs", 1)
    assert (report["test_repeats"], report["test_accuracy_without_repeats"]) == (2, None)


def test_a_tu_fold_file_with_repeats(tmp_path):
    # The two new test graphs are one graph in two classes, so exactly one is right.
    data = write_pairs(tmp_path, [*range(8), 0, 1, 2, 8, 8])
    (data / "TOY_graph_labels.txt").write_text("0\n1\n" * 6 + "0\n")
    write_fold(data, range(6), [6, 7], range(8, 13))
    flags = ("tu", "--data", data, *SMOKE, "--final-runs", 1, "--out", tmp_path / "run")
    report = succeed(*flags)
    assert (report["test_repeats"], report["test_accuracy_without_repeats"]) == (3, 0.5)
    assert "graphs. Without them: 0.500." in command(*flags)[1]
    succeed("report", tmp_path)
    assert "| 50.0 (repeats: 3) |" in (tmp_path / "report/report.md").read_text("utf-8")
    write_fold(data, range(6), [6, 7, 11, 12], [8, 9, 10])
    assert "3 of the 3 test graphs are copies" in refuse(*flags)


def backwards(molecule):
    last = len(molecule["node_features"]) - 1
    bonds = [[last - b, kind, last - a] for a, kind, b in molecule["graph"]]
    return molecule | {"graph": bonds, "node_features": molecule["node_features"][::-1]}


def test_qm9_gives_the_error_without_repeats_and_refuses_copied_splits(tmp_path):
    flags = ("qm9", *SMOKE, "--data", data := write_molecules(tmp_path / "data"), "--out")
    clean = succeed(*flags, tmp_path / "clean")
    assert (clean["test_repeats"], clean["test_error_without_repeats"]) == (0, clean["test_error"])
    copies = list(map(backwards, toy_molecules(5) + toy_molecules(2, seed=1)))
    write_records(data / "test.jsonl.gz", copies + toy_molecules(21, seed=2))
    mixed = succeed(*flags, tmp_path / "mixed")
    assert mixed["test_repeats"] == 7
    assert mixed["test_error_without_repeats"] == pytest.approx(clean["test_error"])
    assert mixed["test_error"] != pytest.approx(clean["test_error"])
    write_records(data / "test.jsonl.gz", copies)
    assert "7 of the 7 test graphs are copies" in refuse(*flags, tmp_path / "copied")


def test_varmisuse_gives_the_accuracy_without_repeats(tmp_path):
    flags = ("varmisuse", *SMOKE, "--data", data := write_programs(tmp_path / "data"), "--out")
    known = toy_programs(48) + toy_programs(12, seed=1)
    new = [program for program in toy_programs(18, seed=2) if program not in known]
    mixed = succeed(*flags, tmp_path / "mixed")
    write_records(data / "graphs-test/chunk.jsonl.gz", new)
    clean = succeed(*flags, tmp_path / "clean")
    assert (mixed["seen_repeats"], clean["seen_repeats"]) == (18 - len(new), 0)
    assert (
        mixed["seen_accuracy_without_repeats"] == clean["seen_accuracy"] != mixed["seen_accuracy"]
    )


@pytest.mark.parametrize(
    ("original", "copy"), [("train", "valid"), ("valid", "test"), ("test", "testonly")]
)
def test_varmisuse_refuses_copied_splits(tmp_path, original, copy):
    data = write_programs(tmp_path)
    shutil.copy(data / f"graphs-{original}/chunk.jsonl.gz", data / f"graphs-{copy}")
    assert "are copies of" in refuse("varmisuse", *SMOKE, "--data", data, "--out", data / "run")
