"""A write that fails gets a clear error, spoils nothing, and changes no later result."""

import errno
import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest

from relational_support import write_molecules, write_programs
from run_support import (
    assert_same_training,
    contents,
    disk_with_room_for,
    refuse,
    succeed,
    timeless,
    toy_tables,
    write_tables,
)

TREE = ("tree", "--preset", "smoke", "--dim", 4, "--depth", 2, "--quiet")
TOO_LARGE, NO_SPACE = os.strerror(errno.EFBIG), os.strerror(errno.ENOSPC)


@pytest.mark.parametrize("room", [0, 5000])
def test_the_last_checkpoint_stays(tmp_path, room):
    folder = tmp_path / "full"
    succeed(*TREE, "--out", folder, "--minutes", 0)
    before = contents(folder)
    with disk_with_room_for(room):
        error = refuse(*TREE, "--out", folder)
    assert f"cannot write {folder / 'checkpoint.pt'}: {TOO_LARGE}" in error
    assert contents(folder) == before
    assert not list(folder.glob("*.partial"))
    whole = succeed(*TREE, "--out", tmp_path / "whole")
    assert timeless(succeed(*TREE, "--out", folder)) == timeless(whole)
    assert_same_training(folder, tmp_path / "whole")


def test_at_every_write_of_a_run_of_several_trainings(tmp_path, monkeypatch):
    flags = ("tu", "--data", write_tables(tmp_path / "data", toy_tables()), "--preset", "smoke")
    flags += ("--folds", 0, "--stop", "loss", "--layers", 1, "--checkpoint-seconds", 0, "--quiet")
    writes, room = [], float("inf")

    def sync(descriptor):
        writes.append(descriptor)
        if len(writes) > room:
            raise OSError(errno.ENOSPC, NO_SPACE)

    monkeypatch.setattr(os, "fsync", sync)
    whole, named = succeed(*flags, "--out", tmp_path / "whole"), set()
    for write in range(len(writes)):
        folder, room = tmp_path / str(write), len(writes) + write
        *_, path, cause = refuse(*flags, "--out", folder).split(": ")
        named.add((Path(path).name, cause.strip()))
        room = float("inf")
        assert timeless(succeed(*flags, "--out", folder)) == timeless(whole)
        assert_same_training(folder / "fold-0/final-1", tmp_path / "whole/fold-0/final-1")
    names = ["run.json", "checkpoint.pt", "metrics.jsonl", "result.json"]
    assert named == set(itertools.product(names, [NO_SPACE]))


def test_tensorboards_log(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    flags = (*TREE, "--out", tmp_path, "--tensorboard")
    succeed(*flags, "--minutes", 0)
    with disk_with_room_for(300):
        error = refuse(*flags)
    assert "events.out.tfevents" in error
    assert TOO_LARGE in error
    succeed(*flags)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("train_loss")
    assert [event.step for event in events] == [1, 2, 3]


def test_the_caches(tmp_path, monkeypatch):
    monkeypatch.setenv("OVERSQUASH_CACHE", str(cache := tmp_path / "cache"))
    data = write_programs(write_molecules(tmp_path / "data"))
    flags = ("varmisuse", "--preset", "smoke", "--data", data, "--out", tmp_path / "run")
    with disk_with_room_for(1000):
        assert succeed("qm9", "--data", data, "--coverage")["molecules"] == 95
        assert "Set OVERSQUASH_CACHE" in refuse(*flags)
    assert {path.suffix for path in cache.glob("*/*")} <= {".lock"}
    assert succeed(*flags)["config"]["data"]["train"] == 48


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="no /dev/full")
def test_standard_output(tmp_path):
    flags = ("qm9", "--data", write_molecules(tmp_path), "--coverage")
    with open("/dev/full", "w") as full:
        program = [sys.executable, "-P", "-m", "oversquash_ext.cli", *flags]
        run = subprocess.run(program, stdout=full, stderr=subprocess.PIPE, text=True)
    assert run.stderr == f"oversquash qm9: cannot write to standard output: {NO_SPACE}\n"
    assert run.returncode == 2
