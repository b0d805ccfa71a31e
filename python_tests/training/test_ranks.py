"""Two ranks under torchrun, on loopback, against one process."""

import json
import socket

import pytest
import torch

from run_support import log_of, succeed, toy_tables, weights_of, write_tables
from support import run_python

pytestmark = pytest.mark.skipif(not torch.distributed.is_available(), reason="no torch.distributed")


def torchrun(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    program = ["-m", "oversquash_ext.cli", *map(str, arguments), "--json"]
    loopback = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "PYTHONSAFEPATH": "1"}
    run = run_python("-m", "torch.distributed.run", *launch, *program, **loopback)
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout)


def assert_close_training(folder, other):
    for row, expected in zip(log_of(folder), log_of(other), strict=True):
        assert row["train_loss"] == pytest.approx(expected["train_loss"], rel=1e-4)
    ours, expected = weights_of(folder), weights_of(other)
    # A bias before BatchNorm has no gradient but rounding, which Adam scales up to a full step.
    noise = ("lin1.bias", "lin2.bias", "running_mean")
    for key in (key for key in expected if not key.endswith(noise)):
        torch.testing.assert_close(ours[key], expected[key], rtol=1e-3, atol=1e-4, msg=key)


def test_a_tree_run_with_batch_norm_and_accumulation(tmp_path):
    # A round's 128 examples end in a batch of 2, after batches that split unevenly.
    flags = ("tree", "--preset", "smoke", "--type", "gin", "--batch-size", 21, "--accum-grad", 2)
    succeed(*flags, "--out", tmp_path / "one")
    succeed(*flags, "--out", tmp_path / "two", "--minutes", 0)
    report = torchrun(*flags, "--out", tmp_path / "two", "--checkpoint-seconds", 0)
    assert [start["ranks"] for start in report["starts"]] == [1, 2]
    assert_close_training(tmp_path / "two", tmp_path / "one")


def test_the_tu_protocol_with_a_batch_too_small_to_split(tmp_path):
    data = write_tables(tmp_path / "data", toy_tables(attributes=True))
    flags = ("tu", "--data", data, "--preset", "smoke", "--folds", 0, "--batch-size", 23)
    flags += ("--layers", 2, "--learning-rate", 1e-3)
    succeed(*flags, "--out", tmp_path / "one")
    assert torchrun(*flags, "--out", tmp_path / "two")["stopped"] == "last fold"
    for trial in ("fold-0/point-0", "fold-0/final-1"):
        assert_close_training(tmp_path / "two" / trial, tmp_path / "one" / trial)


def test_compare(tmp_path):
    data = write_tables(tmp_path / "data", toy_tables())
    flags = ("compare", "--data", data, "--seeds", 1, "--epochs", 2, "--layers", 2, "--width", 8)
    flags += ("--variants", "virtual-node", "fosr")
    succeed(*flags, "--out", tmp_path / "one")
    assert len(torchrun(*flags, "--out", tmp_path / "two")["files"]) == 1
    for trial in ("seed-0/virtual-node", "seed-0/fosr"):
        assert_close_training(tmp_path / "two" / trial, tmp_path / "one" / trial)
