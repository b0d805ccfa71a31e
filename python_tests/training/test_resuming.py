"""A run that is stopped, at any moment and in any way, ends as an unbroken one does."""

import itertools
import os
import subprocess
import sys
import time

import pytest
import torch

from oversquash_ext.training import _stepper

from relational_support import write_molecules, write_programs
from run_support import (
    assert_same_training,
    resuming_from,
    succeed,
    timeless,
    toy_tables,
    write_tables,
)

TREE = ("tree", "--preset", "smoke", "--type", "gin", "--dim", 8, "--batch-size", 48)
TREE += ("--num-layers", 3)


class Killed(BaseException):
    pass


def dying_at(monkeypatch, owner, name, call):
    """Makes that call of `owner.name`, counted from 0, end the run."""
    real, calls = getattr(owner, name), itertools.count()

    def dying(*arguments):
        if next(calls) == call:
            raise Killed
        return real(*arguments)

    monkeypatch.setattr(owner, name, dying)


def starts_of_one_step(tmp_path, flags):
    """Checks that they end as the unbroken run does, and counts them."""
    whole = succeed(*flags, "--out", tmp_path / "whole")
    starts, result = 0, {"stopped": "time budget", "seconds": 0}
    while result["stopped"] == "time budget":
        minutes = (result["seconds"] + 1e-6) / 60
        result = succeed(*flags, "--out", tmp_path / "parts", "--minutes", minutes)
        starts += 1
    assert timeless(result) == timeless(whole)
    assert_same_training(tmp_path / "parts", tmp_path / "whole")
    return starts


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_one_step_at_a_time(tmp_path, precision):
    flags = (*TREE, "--precision", precision)
    assert starts_of_one_step(tmp_path, flags) == 9


def test_the_loss_scale_of_float16_is_kept(tmp_path):
    flags = (*TREE, "--precision", "float16", "--out", tmp_path)
    succeed(*flags, "--minutes", 0)
    with resuming_from(tmp_path):
        succeed(*flags)


def test_killed_within_every_write(tmp_path, monkeypatch):
    flags = (*TREE, "--max-epochs", 3, "--checkpoint-seconds", 0)
    whole = succeed(*flags, "--out", tmp_path / "whole")
    for write in itertools.count():
        folder = tmp_path / str(write)
        with monkeypatch.context() as patch:
            dying_at(patch, os, "fsync", write)
            try:
                succeed(*flags, "--out", folder)
                break
            except Killed:
                pass
        assert timeless(succeed(*flags, "--out", folder)) == timeless(whole)
        assert_same_training(folder, tmp_path / "whole")
    assert write > 12


@pytest.mark.parametrize("model", [("gin", "--dropout", 0.5), ("dgcnn",)], ids=str)
def test_the_whole_tu_protocol_with_dropout(tmp_path, monkeypatch, model):
    data = write_tables(tmp_path / "data", toy_tables())
    flags = ("tu", "--data", data, "--preset", "smoke", "--model", *model, "--batch-size", 16)
    whole = succeed(*flags, "--out", tmp_path / "whole")
    deaths = 0
    while True:
        with monkeypatch.context() as patch:
            dying_at(patch, _stepper.Stepper, "step", 7)
            try:
                result = succeed(*flags, "--out", tmp_path / "parts", "--checkpoint-seconds", 0)
                break
            except Killed:
                deaths += 1
    assert deaths == 3
    assert timeless(result) == timeless(whole)
    for trial in ("fold-0/point-0", "fold-1/final-1"):
        assert_same_training(tmp_path / "parts" / trial, tmp_path / "whole" / trial)


def test_a_killed_process(tmp_path):
    flags = (*TREE, "--max-epochs", 100, "--patience", 100, "--threads", 1)
    folder = tmp_path / "killed"
    arguments = map(str, (*flags, "--out", folder, "--checkpoint-seconds", 0))
    with subprocess.Popen([sys.executable, "-P", "-m", "oversquash_ext.cli", *arguments]) as run:
        while not (folder / "metrics.jsonl").exists() and run.poll() is None:
            time.sleep(0.005)
        run.kill()
    assert not (folder / "result.json").exists()
    assert timeless(succeed(*flags, "--out", folder)) == timeless(
        succeed(*flags, "--out", tmp_path / "whole")
    )
    assert_same_training(folder, tmp_path / "whole")


def test_a_run_keeps_its_threads_unless_told_otherwise(tmp_path, set_threads):
    set_threads(2)
    flags = (*TREE, "--out", tmp_path)
    spent = succeed(*flags, "--threads", 1, "--minutes", 0)["seconds"]
    resumed = succeed(*flags, "--minutes", (spent + 1e-6) / 60)
    assert [start["threads"] for start in resumed["starts"]] == [1]
    assert [start["threads"] for start in succeed(*flags, "--threads", 3)["starts"]] == [1, 3]
    assert torch.get_num_threads() == 2


@pytest.mark.parametrize(
    ("write", "flags"),
    [
        (write_molecules, "qm9 --model film --ablation fa-50 --layers 2 --batch-nodes 80"),
        (write_programs, "varmisuse --model rgin --fa --batch-nodes 300"),
    ],
    ids=["qm9", "varmisuse"],
)
def test_the_relational_experiments_one_step_at_a_time(tmp_path, write, flags):
    flags = (*flags.split(), "--data", write(tmp_path / "data"), "--preset", "smoke")
    assert starts_of_one_step(tmp_path, flags) > 5
