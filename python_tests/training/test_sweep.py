import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from run_support import (
    assert_same_training,
    command,
    refuse,
    succeed,
    toy_tables,
    without_worker_processes,
    write_tables,
)
from support import run_python

FLAGS = ("--preset", "smoke", "--dim", 8, "--threads", 1)
LONG = (*FLAGS, "--max-epochs", 300, "--patience", 300, "--checkpoint-seconds", 0.15)


def statuses(report):
    return [row["status"] for row in report["runs"]]


def test_a_grid_runs_once(tmp_path):
    grid = ("--grid", "type=GCN,gat", "fa=false,true", "--seeds", 1, "--workers", 2)
    first = succeed("sweep", "tree", *FLAGS, *grid, "--out", tmp_path)
    assert statuses(first) == ["done"] * 4
    alone = tmp_path / "alone"
    succeed("tree", *FLAGS, "--type", "gat", "--fa", "--seed", 1, "--out", alone)
    assert_same_training(tmp_path / first["runs"][3]["name"], alone)

    (tmp_path / first["runs"][0]["name"] / "result.json").write_text("{")
    status, out, _ = command("sweep", "tree", *FLAGS, *grid, "--out", tmp_path, "--json")
    assert (status, statuses(json.loads(out))) == (1, ["failed", "skipped", "skipped", "skipped"])


@without_worker_processes()
def test_one_failure_leaves_the_others_and_folds_add_up(tmp_path):
    flags = ("--data", write_tables(tmp_path / "data", toy_tables()), "--preset", "smoke")
    flags += ("--model", "sage", "--threads", 1)
    grid = ("--grid", "learning_rate=1e30,0.001", "folds=0,1", "--out", tmp_path / "runs")
    status, out, _ = command("sweep", "tu", *flags, *grid, "--json")
    assert (status, statuses(json.loads(out))) == (1, ["failed", "failed", "done", "done"])
    together = succeed("tu", *flags, "--out", tmp_path / "together")
    rows = succeed("report", tmp_path / "runs")["tables"]["table-2"]
    assert {row["folds"]: row["test_accuracy"] for row in rows} == {
        0: None,
        2: together["test_accuracy"],
    }


def test_a_run_goes_on_when_its_worker_is_killed(tmp_path):
    flags, others = (*LONG, "--seed", 1), psutil.Process().children()
    with ThreadPoolExecutor(1) as background:
        sweep = background.submit(succeed, "sweep", "tree", *flags, "--out", tmp_path)
        while not (started := list(tmp_path.glob("*/checkpoint.pt"))):
            assert not sweep.done(), sweep.result()
            time.sleep(0.005)
        (worker,) = set(psutil.Process().children()) - set(others)
        worker.kill()
        assert not list(tmp_path.glob("*/result.json"))
        assert statuses(sweep.result()) == ["done"]
    succeed("tree", *flags, "--out", tmp_path / "unbroken")
    assert_same_training(started[0].parent, tmp_path / "unbroken")


def test_a_sweep_stays_within_its_allocation_even_for_a_run_that_began_with_more(
    tmp_path, monkeypatch, set_threads
):
    flags = ("sweep", "tree", "--preset", "smoke", "--out", tmp_path)
    with without_worker_processes():
        succeed(*flags, "--seeds", 1, "--threads", 3, "--minutes", 0)
    set_threads(8)
    monkeypatch.setattr("os.cpu_count", lambda: 64)
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    rows = succeed(*flags, "--seeds", 1, 2)["runs"]
    results = [json.loads((tmp_path / row["name"] / "result.json").read_text()) for row in rows]
    assert [[start["threads"] for start in own["starts"]] for own in results] == [[3, 1], [1]]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--grid", "depth"], "FLAG=A,B"),
        (["--grid", "colour=red"], "--colour=red"),
        (["--grid", "depth=2,x"], "invalid int value: 'x'"),
        (["--grid", "depth=2,99"], "depth must be between"),
        (["--grid", "seed=1,2", "--seeds", 3], "varies --seed twice"),
        (["--grid", "minutes=1,2"], "cannot vary --minutes"),
        (["--workers", 0], "workers must be"),
        (["--seeds", *range(10_001)], "limit is 10,000"),
        (["--dask", "tcp://127.0.0.1:1"], "oversquash-ext[dask]"),
    ],
)
def test_mistakes_show_before_any_training(tmp_path, monkeypatch, flags, message):
    monkeypatch.setitem(sys.modules, "distributed", None)
    monkeypatch.delitem(sys.modules, "oversquash_ext.training._dask", raising=False)
    assert message in refuse("sweep", "tree", *FLAGS, *flags, "--out", tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_quiet_sweep_ends_without_a_warning(tmp_path):
    flags = map(str, ("sweep", "tree", *FLAGS, "--quiet", "--out", tmp_path))
    run = run_python("-m", "oversquash_ext.cli", *flags)
    assert (run.returncode, run.stderr) == (0, "")
