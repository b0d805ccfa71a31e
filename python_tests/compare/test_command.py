"""`oversquash compare` with the user's model, and on OGB folders and molecules."""

import sys

import pytest
import torch

from oversquash_ext._tools.compare import command as compare
from oversquash_ext._tools.compare import gin_study

from compare_support import compared, paths, runs_of, write_peptides
from run_support import command, refuse, succeed, toy_tables, write_tables

BRIEFLY = ("--seeds", 1, "--epochs", 1, "--variants", "fa")
MODEL = """
import torch
from compare_support import Net

class Columns(Net):
    def forward(self, batch):
        batch.x, batch.edge_attr = batch.x[:, 0], batch.edge_attr[:, 0]
        return super().forward(batch)

def spread(out, y):
    return out.std()
"""


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(compare, "as_png", lambda figure: b"")  # These two take most of the time.
    monkeypatch.setattr(gin_study, "_TURNS", 1)
    (tmp_path / "net.py").write_text(MODEL)


def write_ogb(root, graphs, labels, parts):
    halves = [graph.num_edges // 2 for graph in graphs]
    tables = {
        "raw/num-node-list": torch.tensor([graph.num_nodes for graph in graphs]),
        "raw/num-edge-list": torch.tensor(halves),
        "raw/edge": torch.cat([g.edge_index.T[:n] for g, n in zip(graphs, halves, strict=True)]),
        "raw/edge-feat": torch.cat([g.edge_attr[:n] for g, n in zip(graphs, halves, strict=True)]),
        "raw/node-feat": torch.cat([graph.x for graph in graphs]),
        f"raw/{labels}-label": torch.cat([graph.y for graph in graphs]),
        **dict(zip(["split/a/train", "split/a/valid", "split/a/test"], parts, strict=True)),
    }
    for name, table in tables.items():
        (path := root / f"{name}.csv").parent.mkdir(parents=True, exist_ok=True)
        rows = table.reshape(len(table), -1).tolist()
        path.write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
    return root


def test_the_command_trains_what_python_does(tmp_path):
    parts = torch.arange(20).split([12, 4, 4])
    data = write_ogb(tmp_path / "set", paths(), "graph", parts)
    report = succeed("compare", "--data", data, "--model", "net.py:Columns", *BRIEFLY)
    result = compared(variants=["fa"], splits=parts)
    assert report.keys() == result.to_dict().keys()
    for row, (expected,) in zip(report["variants"], runs_of(result).values(), strict=True):
        assert {key: row["runs"][0][key] for key in expected} == pytest.approx(expected)


def test_an_edited_model_or_metric_gets_a_folder_of_its_own(tmp_path):
    flags = ("compare", "--data", write_peptides(tmp_path / "set"), "--model", "net.py:Columns")
    flags += (*BRIEFLY, "--metric", "net.py:spread", "--lower-is-better")
    first = succeed(*flags)
    assert (first["higher_is_better"], succeed(*flags)) == (False, first)
    for old, new in [("out.std", "out.var"), ("return super", "return 2 * super")]:
        (tmp_path / "net.py").write_text(MODEL.replace(old, new))
        assert succeed(*flags)["folder"] != first["folder"]
        assert "a different run" in refuse(*flags, "--out", first["folder"])
    assert succeed("report", "oversquash-runs")["runs"] == 3


@pytest.mark.parametrize("labels", ["node", "several"])
def test_our_gin_reads_other_sets_without_pyg(tmp_path, monkeypatch, labels):
    if labels == "node":
        graphs, parts = (
            paths(1, lambda number, graph: torch.arange(6) % 3),
            torch.arange(6).split(2),
        )
        data = write_ogb(tmp_path / "set", graphs, labels, parts)
    else:
        data = write_peptides(tmp_path / "set")
    monkeypatch.setitem(sys.modules, "torch_geometric.data", None)
    status, out, err = command("compare", "--data", data, *BRIEFLY, "gps", "--width", 4)
    assert status == 0, err
    assert f"test: {'accuracy' if labels == 'node' else 'average precision'} in %" in out
    assert "[pyg]" in refuse("compare", "--data", data, "--model", "net.py:Columns")


def test_repeats_in_a_tu_set_are_scored_apart(tmp_path):
    tables = toy_tables(60)
    tables["node_labels"] = [[int(node % 11 == 0)] for node in range(len(tables["node_labels"]))]
    flags = ("compare", "--data", write_tables(tmp_path / "set", tables), *BRIEFLY, "--width", 4)
    assert "test_accuracy_without_repeats" not in succeed(*flags)["variants"][0]
    assert "no repeats" in command(*flags, "--split-copies")[1]


def test_refusals(tmp_path):
    flags = ("compare", "--data", write_peptides(tmp_path / "set"), "--model")
    (tmp_path / "broken.py").write_text("import torch\ndef make(:\n")
    for arguments, message in [
        (["net.py"], "FILE:FUNCTION"),
        (["none.py:make"], "cannot read"),
        (["net.py:make"], "no function or class make"),
        (["net.py:spread"], "spread"),
        (["broken.py:make"], "line 2"),
        (["net.py:Columns", "--width", 8], "size our GIN"),
        (["net.py:Columns", "--variants", "deeper"], "builds another model"),
    ]:
        assert message in refuse(*flags, *arguments)
