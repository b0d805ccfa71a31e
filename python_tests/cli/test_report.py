import csv
import json
import shutil
from pathlib import Path

import pytest

from oversquash_ext._common.paired import paired_difference

from run_support import command, refuse, succeed, toy_tables, write_tables

STORED = Path(__file__).parents[1] / "training/stored/version-1"


def rows_of(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_every_seed_is_shown_and_marked(tmp_path):
    tree = ("tree", "--type", "gat", "--depth", 2)
    results = [
        succeed(*tree, "--seed", 1, "--minutes", 0, "--out", tmp_path / "cut"),
        succeed(*tree, "--seed", 2, "--preset", "smoke", "--out", tmp_path / "deep/er/small"),
    ]
    (shutil.copytree(tmp_path / "cut", tmp_path / "killed") / "result.json").unlink()
    (shutil.copytree(tmp_path / "cut", tmp_path / "spoiled") / "result.json").write_text("")
    report = succeed("report", tmp_path)
    assert list(report["left_out"]) == ["killed", "spoiled"]

    rows = rows_of(tmp_path / "report/figure-3.csv")
    assert [float(row["train_accuracy"]) for row in rows] == [r["train_accuracy"] for r in results]
    assert [(row["marks"], row["paper"]) for row in rows] == [("†", "1.0"), ("‡", "1.0")]
    text = (tmp_path / "report/report.md").read_text(encoding="utf-8")
    cell = "{:.3f}†, {:.3f}‡".format(*(result["train_accuracy"] for result in results))
    assert f"| GAT, ours | {cell} |" in text
    assert "| GAT, paper | 1.00 | 1.00 | 1.00 | 0.41 | 0.21 | 0.15 | 0.11 |" in text
    assert "| killed |  | unfinished" in text
    assert (tmp_path / "report/figure-3.png").read_bytes().startswith(b"\x89PNG")


def test_fa_is_paired_with_its_own_baseline_and_names_stay_text(tmp_path):
    name = r"=1+1|<b>$\x$"
    flags = (
        "tu",
        "--data",
        write_tables(tmp_path / "data", toy_tables(), name),
        "--preset",
        "smoke",
    )
    base = succeed(*flags, "--out", tmp_path / "base")
    fa = succeed(*flags, "--fa", "--out", tmp_path / "fa")
    succeed(*flags, "--fa", "--width", 4, "--out", tmp_path / "unpaired")
    (pair,) = succeed("report", tmp_path, "--out", tmp_path / "out")["tables"]["table-2-paired"]
    assert pair["difference"] == pytest.approx(fa["test_accuracy"] - base["test_accuracy"])
    assert (pair["marks"], pair["paper"]) == ("†‡", None)
    assert {row["data"] for row in rows_of(tmp_path / "out/table-2.csv")} == {f"'{name}"}
    assert r"| =1+1\|\<b\>\$\\x\$ | GIN + FA |" in (tmp_path / "out/report.md").read_text("utf-8")


def test_a_report_replaces_its_own_files_alone_and_leaves_none_stale(tmp_path):
    for name in ("qm9", "varmisuse"):
        shutil.copytree(STORED / name, tmp_path / "runs" / name)
    succeed("report", tmp_path / "runs")
    runs = (tmp_path / "runs").rename(tmp_path / "moved")
    assert "another input" in refuse("report", runs / "qm9", "--out", runs / "report")
    shutil.rmtree(runs / "qm9")
    succeed("report", runs)
    assert {path.name for path in runs.glob("report/*.csv")} == {"runs.csv", "table-3.csv"}
    (runs / "report/report.md").write_text("my chapter")
    assert "report.md was changed" in refuse("report", runs)
    assert (runs / "report/report.md").read_text() == "my chapter"


def test_a_name_is_no_formula_link_or_terminal_command(tmp_path):
    name = 'a;=1,@b\t+c; -d;"=e\n=f\x1b[2J\u202e\x9bwww.x.org'
    for folder in (name, f"{name}2"):
        shutil.copytree(STORED / "qm9", tmp_path / folder)
    (tmp_path / name / "result.json").unlink()
    status, out, _ = command("report", tmp_path)
    error = refuse("report", tmp_path / name / "absent")
    assert (status, out.count("\n"), error.count("\n")) == (0, 5, 1)
    markdown = (tmp_path / "report/report.md").read_text("utf-8")
    assert all(line.isprintable() for line in (out + error + markdown).split("\n"))
    assert "www.x" not in markdown
    for separator in ",;\t ":
        with (tmp_path / "report/runs.csv").open(newline="", encoding="utf-8") as file:
            cells = [cell for row in csv.reader(file, delimiter=separator) for cell in row]
        assert not [cell for cell in cells if cell.lstrip(' "').startswith(tuple("=+-@"))]


def test_compare_runs_are_listed_and_keep_an_edited_plot(tmp_path):
    flags = ("--variants", "fa", "--seeds", 1, "--epochs", 1, "--layers", 1, "--width", 4)
    data = write_tables(tmp_path / "data", toy_tables())
    made = succeed("compare", "--data", data, *flags, "--out", tmp_path / "new")
    # As the first release stored it: with neither a metric nor a stamp.
    old = shutil.copytree(STORED / "compare", tmp_path / "old") / "result.json"
    old.write_text(json.dumps(json.loads(old.read_text()) | {"variants": made["variants"]}))
    (tmp_path / "new/compare.png").write_text("mine")
    assert succeed("compare", "--data", data, *flags, "--out", tmp_path / "new")["files"] == []
    assert (tmp_path / "new/compare.png").read_text() == "mine"
    assert succeed("report", tmp_path)["runs"] == 2
    rows = rows_of(tmp_path / "report/compare.csv")
    assert [(row["run"], row["variant"], float(row["test"])) for row in rows] == [
        (run, row["variant"], row["test_accuracy"])
        for run in ("new", "old")
        for row in made["variants"]
    ]


def test_the_paired_difference_against_scipy():
    from scipy import stats  # Not at the top: `make gpu-check` collects this file without SciPy.

    gains = [0.05, -0.02, 0.11, 0.03, 0.0, 0.07, 0.02, -0.01, 0.04, 0.06]
    plain = stats.ttest_1samp(gains, 0).confidence_interval()
    mean, error, half = paired_difference(gains, test_share=0.1)
    assert (mean, error) == pytest.approx((0.035, stats.sem(gains)))
    assert half == pytest.approx((plain.high - mean) * (1 + 10 / 9) ** 0.5)


def test_nothing_to_report(tmp_path):
    assert "there are no runs" in refuse("report", tmp_path / "absent")


def test_a_result_that_lacks_a_field_is_left_out(tmp_path):
    succeed("tree", "--preset", "smoke", "--out", tmp_path / "run")
    path = tmp_path / "run/result.json"
    path.write_text(json.dumps({"format": "oversquash-result", "version": 1}))
    assert "lacks" in succeed("report", tmp_path)["left_out"]["run"]
