"""Calls that fail, crash and wait for each other, in local processes and on Dask, on loopback."""

import os
import signal
import subprocess
import sys
import time
from functools import partial
from unittest import mock

import distributed
import psutil
import pytest
import torch

from oversquash_ext._common.errors import UserError
from oversquash_ext.training import _cores as cores
from oversquash_ext.training import _dask, _processes
from oversquash_ext.training._dask import DaskProcesses, Demand
from oversquash_ext.training._executors import LocalProcesses
from oversquash_ext.training._task import Settings

from run_support import assert_same_training, succeed

# Neither torch nor our package can be imported here. It gives up on a task at the first death.
SCHEDULER = """
import asyncio, sys
sys.modules["oversquash_ext"] = sys.modules["torch"] = None
from distributed import Scheduler
async def main():
    options = {"dashboard": False, "dashboard_address": "127.0.0.1:0", "allowed_failures": 0}
    async with Scheduler(host="127.0.0.1", port=0, **options) as scheduler:
        print(scheduler.address, flush=True)
        await scheduler.finished()
asyncio.run(main())
"""
# Spares each child the seconds of importing torch, by leaving out the package's own imports.
WITHOUT_TORCH = f"""
import sys, types
sys.modules["torch"] = types.SimpleNamespace(set_num_threads=lambda count: None)
for name, folder in [("oversquash_ext", ""), ("oversquash_ext._common", "/_common")]:
    sys.modules[name] = types.ModuleType(name)
    sys.modules[name].__path__ = [{_processes.__file__.rpartition("/training/")[0]!r} + folder]
{_processes._PROGRAM}
"""


@pytest.fixture
def light_children(monkeypatch):
    monkeypatch.setattr(_processes, "_PROGRAM", WITHOUT_TORCH)


@pytest.fixture(scope="module")
def client():
    command = [sys.executable, "-c", SCHEDULER]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as scheduler:
        try:
            address = scheduler.stdout.readline().strip()
            with distributed.Client(address, set_as_default=False) as client:
                yield client
        finally:
            scheduler.kill()


@pytest.fixture
def add_worker(client, monkeypatch):
    """Starts a Dask worker with two cores, by default in this process."""
    monkeypatch.setattr(cores, "available", lambda: 2)
    workers = []

    async def start(kind=distributed.Worker):
        loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
        options = {"nthreads": 2, "memory_limit": 0, **loopback}
        workers.append(await kind(client.scheduler.address, **options))
        return workers[-1]

    yield partial(client.sync, start)
    for worker in workers:
        client.sync(worker.close)
    for _, processes in _dask._POOLS.values():
        processes.end_idle()


@pytest.fixture(params=["local", "dask"])
def one_at_a_time(request, light_children):
    if request.param == "local":
        return LocalProcesses(1)
    request.getfixturevalue("add_worker")()
    return on_dask(request.getfixturevalue("client"), 9, threads=2)


def on_dask(client, runs, **settings):
    return DaskProcesses(client.scheduler.address, runs, Settings(**settings))


def wait_for(find):
    for _ in range(6000):
        if found := find():
            return found
        time.sleep(0.01)
    raise TimeoutError


def meeting(folder, count):
    """Code that leaves its process's id in the folder, and waits until it holds that many."""
    return f"""
import os, pathlib, time
folder = pathlib.Path({str(folder)!r})
(folder / str(os.getpid())).touch()
for _ in range(6000):
    if len(list(folder.iterdir())) >= {count}: break
    time.sleep(0.01)
else: raise TimeoutError
"""


def test_a_call_that_kills_its_process_fails_alone(one_at_a_time):
    with one_at_a_time as executor:
        exits, sound = executor.submit(os._exit, 7), executor.submit(abs, -3)
        killed = executor.submit(signal.raise_signal, signal.SIGKILL)
        with pytest.raises(UserError, match="died 3 times, with exit status 7"):
            exits.result()
        with pytest.raises(UserError, match=r"signal 9 .* more memory"):
            killed.result()
        assert sound.result() == 3


def test_a_process_serves_until_a_call_fails(one_at_a_time):
    """The broken `abs` stands for a CUDA context, which stays broken after an error."""
    sticky = "import builtins; builtins.abs = None; raise RuntimeError('device-side assert')"
    with one_at_a_time as executor:
        assert executor.submit(os.getpid).result() == executor.submit(os.getpid).result()
        with pytest.raises(RuntimeError, match="device-side assert"):
            executor.submit(exec, sticky, {}).result()
        assert executor.submit(eval, "abs(-3)", {}).result() == 3


def test_leaving_ends_the_running_calls(one_at_a_time, tmp_path):
    with one_at_a_time as executor:
        executor.submit(exec, meeting(tmp_path, 1) + "time.sleep(600)", {})
        (mark,) = wait_for(lambda: list(tmp_path.iterdir()))
    wait_for(lambda: not psutil.pid_exists(int(mark.name)))


def test_an_error_that_cannot_be_unpickled_keeps_its_text(light_children):
    code = (
        "class Odd(Exception):\n def __init__(self, a, b): super().__init__(a)\nraise Odd('x', 1)"
    )
    with LocalProcesses(1) as executor, pytest.raises(RuntimeError, match="Odd: x"):
        executor.submit(exec, code, {}).result()


def test_a_dask_worker_runs_a_call_on_each_core(client, add_worker, light_children, tmp_path):
    add_worker()
    with on_dask(client, 2) as executor:
        for call in [executor.submit(exec, meeting(tmp_path, 2), {}) for _ in range(2)]:
            call.result()


@pytest.mark.skipif(cores.available() < 2, reason="needs two cores")
def test_a_lone_run_gets_both_cores_of_a_default_dask_worker(client, add_worker, tmp_path):
    with mock.patch.dict(os.environ):  # A nanny sets OMP_NUM_THREADS=1, and starts a daemon.
        add_worker(distributed.Nanny)
    flags = ("tree", "--preset", "smoke", "--dim", 8)
    report = succeed("sweep", *flags, "--dask", client.scheduler.address, "--out", tmp_path)
    folder = tmp_path / report["runs"][0]["name"]
    assert torch.load(folder / "checkpoint.pt")["progress"]["starts"][0]["threads"] == 2
    succeed(*flags, "--threads", 2, "--out", tmp_path / "here")
    assert_same_training(folder, tmp_path / "here")


def test_calls_that_dask_gave_up_on_are_tried_alone(client, add_worker, light_children, tmp_path):
    def drop(worker, started):
        """To the scheduler, a worker whose connection breaks has died."""
        wait_for(lambda: len(list(tmp_path.iterdir())) == started)
        client.sync(worker.batched_stream.comm.close)

    first = add_worker()
    with on_dask(client, 2) as executor:
        calls = [executor.submit(exec, meeting(tmp_path, 4), {}) for _ in range(2)]
        drop(first, 2)
        drop(add_worker(), 3)
        add_worker()
        innocent, guilty = sorted((call.exception() for call in calls), key=bool)
    assert innocent is None
    assert "even when it ran alone" in str(guilty)


def test_a_dask_worker_without_our_package_is_named_as_the_cause(client, add_worker, monkeypatch):
    add_worker()
    monkeypatch.setattr(_dask._OnLoad, "__reduce__", lambda _: (__import__, ("absent_package",)))
    with on_dask(client, 1) as executor, pytest.raises(UserError, match="needs this version"):
        executor.submit(abs, 1).result()


@pytest.mark.parametrize(
    ("demand", "available", "expected"),
    [
        (Demand(100, 16, None, False), 64, (8, 1)),
        (Demand(4, 16, None, False), 64, (8, 4)),
        (Demand(2, 0, None, False), 64, (8, 4)),
        (Demand(100, 16, None, False), 3, (3, 1)),
        (Demand(100, 16, 4, False), 64, (2, 4)),
        (Demand(100, 16, 32, False), 64, (1, 8)),
        (Demand(100, 16, None, True), 64, (1, 8)),
    ],
)
def test_how_a_dask_worker_divides_eight_threads(demand, available, expected):
    assert demand.divide(8, available) == expected
