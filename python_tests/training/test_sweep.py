import json
import multiprocessing
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from oversquash_ext._common.errors import UserError
from oversquash_ext.training import _executors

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


def sweep_and_kill(out, workers, *flags):
    """Kills the workers in the middle of a run, and checks that the sweep makes up for it."""
    with ThreadPoolExecutor(1) as background:
        sweep = background.submit(
            succeed, "sweep", "tree", *LONG, "--seeds", 1, 2, "--out", out, *flags
        )
        while not (started := list(out.glob("*/checkpoint.pt"))):
            assert not sweep.done(), sweep.result()
            time.sleep(0.005)
        for pid in workers():
            os.kill(pid, signal.SIGKILL)
        assert not list(out.glob("*/result.json"))
        assert statuses(sweep.result()) == ["done", "done"]
    folder = started[0].parent
    seed = json.loads((folder / "run.json").read_text())["config"]["seed"]
    succeed("tree", *LONG, "--seed", seed, "--out", out / "unbroken")
    assert_same_training(folder, out / "unbroken")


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


def test_a_local_worker_dies(tmp_path):
    sweep_and_kill(tmp_path, lambda: [child.pid for child in multiprocessing.active_children()])


def test_a_call_that_always_kills_its_worker(monkeypatch):
    monkeypatch.setattr(_executors, "ATTEMPTS", 1)
    with closing(_executors.LocalProcesses(1)) as executor:
        deadly, sound = executor.submit(os._exit, 1), executor.submit(abs, -3)
        with pytest.raises(UserError, match="worker died"):
            deadly.result()
        assert sound.result() == 3


@pytest.mark.filterwarnings("ignore:Port 8787")
def test_a_dask_worker_dies(tmp_path):
    from distributed import LocalCluster

    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=1, threads_per_worker=2, **loopback) as cluster:
        pids = [worker.pid for worker in cluster.workers.values()]
        sweep_and_kill(tmp_path, lambda: pids, "--dask", cluster.scheduler_address)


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
    assert message in refuse("sweep", "tree", *FLAGS, *flags, "--out", tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_quiet_sweep_ends_without_a_warning(tmp_path):
    flags = map(str, ("sweep", "tree", *FLAGS, "--quiet", "--out", tmp_path))
    run = run_python("-m", "oversquash_ext.cli", *flags)
    assert (run.returncode, run.stderr) == (0, "")
