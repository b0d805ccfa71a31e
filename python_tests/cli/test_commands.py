import json
import os
import sys
from pathlib import Path

import pytest
import torch

from oversquash_ext import _native
from oversquash_ext._tools.demo import command as demo
from oversquash_ext._tools.demo import race as demo_race
from oversquash_ext._tools.demo import trees as demo_trees
from oversquash_ext._tools.doctor import cases as doctor_cases
from oversquash_ext._tools.doctor import command as doctor_command
from oversquash_ext.cli import main
from oversquash_ext.ops import aggregate

from run_support import refuse


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(demo_race, "_TURN_SECONDS", 0)
    return lambda *arguments: (main(arguments), *capsys.readouterr())


@pytest.fixture
def wrong_sums(monkeypatch):
    sound = _native.binary.aggregate

    def faulty(out, *arguments):
        sound(out, *arguments)
        out.mul_(1.05)

    monkeypatch.setattr(_native.binary, "aggregate", faulty)


@pytest.fixture
def doctor_on(run, monkeypatch):
    """Runs only the checks whose names have the given text."""

    def doctor(text):
        def cases(generator):
            return (case for case in doctor_cases.cases(generator) if text in case[0])

        monkeypatch.setattr(doctor_command, "cases", cases)
        return run("doctor", "--device", "cpu")

    return doctor


def test_doctor_checks_every_dtype(run, device):
    code, out, err = run("doctor", "--json", "--device", device.type)
    report = json.loads(out)
    assert (code, report["ok"]) == (0, True)
    assert report["instruction_set"] in report["instruction_sets"]
    dtypes = {check["dtype"] for check in report["checks"]}
    assert dtypes == {"float32", "float64", "float16", "bfloat16"}
    assert "checking" in err


@pytest.mark.usefixtures("wrong_sums")
def test_doctor_notices_a_wrong_kernel(doctor_on):
    code, out, _ = doctor_on("scatter")
    assert code == 1
    assert next(line for line in out.splitlines() if "scatter" in line).count("FAILED") == 4
    assert out.endswith("Some checks FAILED.\n")


@pytest.mark.parametrize(
    ("kernel", "row"),
    [
        ("attend_edges", "gatv2_attention, edges"),
        ("attend_pairs", "dot_attention, tiles"),
        ("attend_sorted", "gat_attention, sorted"),
    ],
)
def test_doctor_notices_a_wrong_attention_kernel(doctor_on, monkeypatch, kernel, row):
    sound = getattr(_native.binary, kernel)

    def faulty(settings, inputs, results, grads, *graph):
        sound(settings, inputs, results, grads, *graph)
        if grads:
            grads[2].mul_(1.1)

    monkeypatch.setattr(_native.binary, kernel, faulty)
    code, out, _ = doctor_on(row)
    assert code == 1
    assert next(line for line in out.splitlines() if row in line).count("FAILED") == 4


def test_doctor_reports_a_kernel_that_raises(doctor_on, monkeypatch):
    def failing(*arguments):
        raise RuntimeError("CUDA error: no kernel image")

    monkeypatch.setattr(_native.binary, "edge_dot", failing)
    code, out, _ = doctor_on("aggregate")
    assert code == 1
    assert "no kernel image" in out


def test_demo_agrees_with_explicit_edges_in_less_memory(run, device, monkeypatch):
    monkeypatch.setattr(demo_race, "_MAX_PAIRS", 50_000)
    arguments = ["--sizes", "100", "200", "--epochs", "0", "--device", device.type]
    code, out, _ = run("demo", "--json", *arguments)
    report = json.loads(out)
    assert (code, report["training"], os.listdir()) == (0, None, [])
    assert [race["model"][:3] for race in report["races"]] == ["GCN", "GAT"]
    for race in report["races"]:
        small, large = race["rows"]
        assert small["error"] < 1e-11
        assert 0 < 10 * small["ours"]["peak_bytes"] < small["explicit"]["peak_bytes"]
        assert (large["pairs"], large["explicit"], large["agrees"]) == (160_000, None, None)


@pytest.mark.usefixtures("wrong_sums")
def test_demo_says_when_results_disagree(run):
    code, out, _ = run("demo", "--sizes", "8", "--epochs", "0")
    assert code == 1
    assert "DISAGREE" in out


def test_demo_trains_both_models_and_plots(run, device, monkeypatch):
    for name, value in {"_DEPTH": 2, "_LEAVES": 4, "_NODES": 7, "_PERMUTATIONS": 96}.items():
        monkeypatch.setattr(demo_trees, name, value)
    arguments = ["--sizes", "1", "--epochs", "12", "--seed", "5", "--device", device.type]
    code, out, err = run("demo", "--json", "--out", "new/folder", *arguments)
    report = json.loads(out)
    training = report["training"]
    assert code == 0
    plain, changed = training["train_accuracy"].values()
    assert len(plain) == len(changed) == 12
    assert sum(changed) > sum(plain) + 1
    assert training["chance"] == 0.25
    assert max(plain[0], changed[0]) < 0.4 < plain[-1] <= 1
    assert 0.95 < changed[-1] <= 1
    assert f"accuracy={changed[-1]:.3f}" in err.splitlines()[-1]
    assert Path(training["plot"]).parent == Path("new/folder")
    assert Path(training["plot"]).read_bytes().startswith(b"\x89PNG")
    text = " ".join(" ".join(demo.describe(report)).split())
    assert f"epoch without FA with FA 1 {plain[0]:.3f} {changed[0]:.3f} 2" in text
    assert "one seed (5)" in text


def test_the_demo_task_asks_for_the_value_of_the_leaf_with_the_roots_key():
    examples, labels = demo_trees._make_examples()
    keys, values = examples.unbind(2)
    assert torch.equal(values[:, 1:][keys[:, 1:] == keys[:, :1]], labels + 1)
    assert labels.bincount().tolist() == [800] * 16
    # After four steps, each root has heard from its own tree's 16 leaves, once each.
    heard, trees = (values[:64] > 0).float().view(-1, 1), demo_trees._make_forest("cpu")
    for steps in range(1, 5):
        heard = aggregate(heard, trees)
        assert heard[::31].unique().tolist() == [16 if steps == 4 else 0]


def test_demo_without_pyg(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_geometric", None)
    code, out, err = run("demo")
    assert (code, out) == (2, "")
    assert "pip install torch-geometric" in err


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["demo", "--sizes", "0"], "--sizes must lie between"),
        (["demo", "--sizes", "8", "1000000000"], "--sizes must lie between"),
        (["demo", "--epochs", "-1"], "--epochs must be 0 or more"),
        (["demo", "--seed", "-1"], "--seed must lie between"),
        (["demo", "--out", __file__], "--out: cannot write to"),
        (["demo", "--device", "cuda:99"], "no device 'cuda:99'"),
        (["doctor", "--json", "--device", "gpu"], "choose from cpu"),
    ],
)
def test_bad_arguments(run, arguments, complaint):
    code, out, err = run(*arguments)
    assert (code, out) == (2, "")
    assert complaint in err


@pytest.mark.parametrize(
    "line",
    [
        "--vers doctor",
        "doctor --dev gpu",
        "demo --epo -1",
        "tree --dept 99",
        "sweep --js tree --workers 0",
        "sweep tree --work 0",
        "sweep tree --grid dept=99",
    ],
)
def test_no_flag_may_be_abbreviated(line):
    assert "unrecognized arguments: --" in refuse(*line.split())
