"""Two ranks under torchrun, on loopback, against one process."""

import json
import os
import socket
from pathlib import Path

import pytest
import torch

from run_support import log_of, succeed, toy_tables, weights_of, write_tables
from support import ROOT, run_python

pytestmark = pytest.mark.skipif(not torch.distributed.is_available(), reason="no torch.distributed")

# A round's 128 examples end in a batch of 2, after batches that split unevenly.
TREE = "tree --preset smoke --type gin --batch-size 21 --accum-grad 2"
COMMANDS = {
    "tree": f"{TREE} --checkpoint-seconds 0 --tensorboard",
    "tu": "tu --preset smoke --folds 0 --batch-size 23 --layers 2 --learning-rate 0.001",
    "compare": "compare --seeds 1 --epochs 2 --layers 2 --width 8 --variants virtual-node fosr",
    "blocked": TREE,
}


def arguments(root, name, out):
    data = ["--data", root / name / "data"] if name in ("tu", "compare") else []
    return list(map(str, [*COMMANDS[name].split(), *data, "--out", root / name / out, "--json"]))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Has each command's run on two ranks, and what each rank printed."""
    root = tmp_path_factory.mktemp("ranks")
    write_tables(root / "tu/data", toy_tables(attributes=True))
    write_tables(root / "compare/data", toy_tables())
    succeed(*arguments(root, "tree", "two"), "--minutes", 0)
    (root / "blocked/two/.checkpoint.pt.partial").mkdir(parents=True)

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    commands = json.dumps({name: arguments(root, name, "two") for name in COMMANDS})
    program = [Path(__file__).with_name("on_each_rank.py"), commands, root]
    variables = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "PYTHONSAFEPATH": "1"}
    paths = [str(ROOT / "python_tests"), os.environ.get("PYTHONPATH")]
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    run = run_python("-m", "torch.distributed.run", *launch, *program, **variables)
    assert run.returncode == 0, run.stderr
    return root


def outcomes(root, name):
    return [json.loads((root / f"rank-{rank}.json").read_text())[name] for rank in (0, 1)]


def report_of(root, name):
    (status, out, err), second = outcomes(root, name)
    assert (status, second[:2]) == (0, [0, ""]), err
    return json.loads(out)


def assert_close_training(folder, other):
    for row, expected in zip(log_of(folder), log_of(other), strict=True):
        assert row["train_loss"] == pytest.approx(expected["train_loss"], rel=1e-4)
    ours, expected = weights_of(folder), weights_of(other)
    # A bias before BatchNorm has no gradient but rounding, which Adam scales up to a full step.
    noise = ("lin1.bias", "lin2.bias", "running_mean")
    for key in (key for key in expected if not key.endswith(noise)):
        torch.testing.assert_close(ours[key], expected[key], rtol=1e-3, atol=1e-4, msg=key)


def assert_as_on_one_rank(root, name, *trials):
    succeed(*arguments(root, name, "one"))
    for trial in trials:
        assert_close_training(root / name / "two" / trial, root / name / "one" / trial)


def test_a_tree_run_with_batch_norm_and_accumulation(root):
    assert [start["ranks"] for start in report_of(root, "tree")["starts"]] == [1, 2]
    assert_as_on_one_rank(root, "tree", ".")


def test_the_tu_protocol_with_a_batch_too_small_to_split(root):
    assert report_of(root, "tu")["stopped"] == "last fold"
    assert_as_on_one_rank(root, "tu", "fold-0/point-0", "fold-0/final-1")


def test_compare(root):
    assert len(report_of(root, "compare")["files"]) == 1
    assert_as_on_one_rank(root, "compare", "seed-0/virtual-node", "seed-0/fosr")


def test_the_others_wait_for_the_first_rank_beyond_the_limit_of_a_step(root):
    assert outcomes(root, "slow") == [0, 0]


def test_every_rank_learns_of_a_failed_write(root):
    for status, _, err in outcomes(root, "blocked"):
        assert status == 2
        assert f"cannot write {root / 'blocked/two/checkpoint.pt'}" in err
