"""Tables 1 and 3 to 6: their sweeps, and their report."""

import json
import shutil
import statistics
from collections import Counter

import pytest

from oversquash_ext.training import _sweep

from relational_support import write_molecules, write_programs
from run_support import command, succeed, without_worker_processes

TINY = ("--preset", "smoke", "--epochs", 1, "--width", 8, "--threads", 1)


@pytest.mark.parametrize(
    ("flags", "runs"),
    [
        ("qm9 --table 1", 3 * 2 * 13 * 5),
        ("qm9 --table 4 --model film --seed 7", 2 * 13),
        ("qm9 --table 5 --target U0 --seeds 1 2", 6 * 2),
        ("qm9 --table 6 --grid target=mu,gap", 5 * 2 * 5),
        ("varmisuse --table 3", 5 * 2 * 5),
        ("varmisuse --table 3 --grid fa=none,star,all", 5 * 3 * 5),
    ],
)
def test_the_runs_of_a_table(tmp_path, monkeypatch, flags, runs):
    monkeypatch.setattr(_sweep, "stored_result", lambda *run: {"stopped": "last epoch"})
    data = write_programs(write_molecules(tmp_path))
    assert len(succeed("sweep", *flags.split(), "--data", data, "--out", tmp_path)["runs"]) == runs


@without_worker_processes()
def test_the_qm9_tables(tmp_path):
    flags = ("qm9", *TINY, "--layers", 2, "--data", write_molecules(tmp_path / "data"))
    out = tmp_path / "runs"
    swept = succeed("sweep", *flags, "--grid", "fa=false,true", "--seeds", 1, 2, "--out", out)
    errors = [row["test_error"] for row in swept["runs"]]
    base, fa = statistics.fmean(errors[:2]), statistics.fmean(errors[2:])
    shutil.copytree(out / swept["runs"][0]["name"], out / "a copy")
    for name, more in {
        "divided": "--divide-by-size",
        "two": "--ablation two-fa",
        "half": "--ablation fa-50",
        "together": "--model ggnn --target mu gap",
        "cut short": "--model rgat --minutes 0 --batch-nodes 20",
    }.items():
        succeed(*flags, *more.split(), "--out", out / name)

    tables = succeed("report", out)["tables"]
    assert [(row["model"], row["target"], row["paper"]) for row in tables["table-1"]] == [
        ("ggnn", "mu", 3.85),
        ("ggnn", "gap", 2.60),
        ("rgat", "U0", 7.61),
    ]
    assert (tables["table-1"][2]["test_error"], tables["table-1"][2]["marks"]) == (None, "†‡")
    plain, divided, adjacent = tables["table-4"]
    assert (plain["seeds"], plain["change"], plain["paper"]) == ("1 2", None, 7.82)
    assert list(map(json.loads, plain["by_seed"].split())) == errors[:2]
    assert plain["std"] == pytest.approx(abs(errors[0] - errors[1]) / 2)
    assert (divided["paper"], divided["paper_change"]) == (None, None)
    assert adjacent["change"] == pytest.approx(fa / base - 1)
    assert adjacent["paper_change"] == pytest.approx(1.75 / 7.82 - 1)
    assert [row["paper"] for row in tables["table-5"] + tables["table-6"]] == [1.90, None]
    variants = Counter(row["variant"] for row in tables["qm9-changes"])
    assert variants == {"base": 1, "fa": 1, "two-fa": 1, "fa-50": 1}


def test_table_6_has_the_papers_change_over_all_targets(tmp_path):
    flags = ("qm9", *TINY, "--layers", 1, "--data", write_molecules(tmp_path), "--target", "all")
    base, part = (
        succeed(*flags, "--ablation", name, "--out", tmp_path / name)["test_errors"]
        for name in ("base", "fa-25")
    )
    (row,) = succeed("report", tmp_path)["tables"]["qm9-changes"]
    assert row["change"] == pytest.approx(statistics.fmean(part[t] / base[t] - 1 for t in base))
    assert (row["targets"], row["paper"]) == (13, pytest.approx(-0.084))


@without_worker_processes()
def test_table_3(tmp_path):
    flags = ("varmisuse", *TINY, "--data", write_programs(tmp_path / "data"), "--out", tmp_path)
    runs = succeed("sweep", *flags, "--grid", "fa=false,true,all", "--seeds", 1, 2)["runs"]
    rows = succeed("report", tmp_path)["tables"]["table-3"]
    assert [row["paper"] for row in rows] == [0.883, 0.829, 0.884, 0.838, None, None]
    unseen = statistics.fmean(run["unseen_accuracy"] for run in runs[2:4])
    assert (rows[3]["fa"], rows[3]["projects"], rows[3]["accuracy"]) == ("star", "unseen", unseen)
    assert command("report", tmp_path)[0] == 0
    assert f"| unseen | {100 * unseen:.1f} ± " in (tmp_path / "report/report.md").read_text()
