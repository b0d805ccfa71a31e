import json
import sys

import pytest

from oversquash_ext import _native
from oversquash_ext.cli import _demo, main


@pytest.fixture
def run(capsys):
    return lambda *arguments: (main(arguments), *capsys.readouterr())


@pytest.fixture
def wrong_sums(monkeypatch):
    sound = _native.binary.aggregate

    def faulty(out, *arguments):
        sound(out, *arguments)
        out.mul_(1.05)

    monkeypatch.setattr(_native.binary, "aggregate", faulty)


def test_doctor_checks_every_dtype(run, device):
    code, out, err = run("doctor", "--json", "--device", device.type)
    report = json.loads(out)
    assert (code, report["ok"]) == (0, True)
    assert report["instruction_set"] in report["instruction_sets"]
    dtypes = {check["dtype"] for check in report["checks"]}
    assert dtypes == {"float32", "float64", "float16", "bfloat16"}
    assert "checking" in err


@pytest.mark.usefixtures("wrong_sums")
def test_doctor_notices_a_wrong_kernel(run):
    code, out, _ = run("doctor", "--device", "cpu")
    assert code == 1
    assert next(line for line in out.splitlines() if "scatter" in line).count("FAILED") == 4
    assert out.endswith("Some checks FAILED.\n")


def test_doctor_reports_a_kernel_that_raises(run, monkeypatch):
    def failing(*arguments):
        raise RuntimeError("CUDA error: no kernel image")

    monkeypatch.setattr(_native.binary, "edge_dot", failing)
    code, out, _ = run("doctor", "--device", "cpu")
    assert code == 1
    assert "no kernel image" in out


def test_demo_agrees_with_explicit_edges_in_less_memory(run, device, monkeypatch):
    monkeypatch.setattr(_demo, "_MAX_PAIRS", 50_000)
    code, out, _ = run("demo", "--json", "--sizes", "100", "200", "--device", device.type)
    small, large = json.loads(out)["rows"]
    assert code == 0
    assert small["error"] < 1e-12
    assert 0 < 10 * small["ours"]["peak_bytes"] < small["explicit"]["peak_bytes"]
    assert (large["pairs"], large["explicit"], large["agrees"]) == (160_000, None, None)


@pytest.mark.usefixtures("wrong_sums")
def test_demo_says_when_results_disagree(run):
    code, out, _ = run("demo", "--sizes", "8")
    assert code == 1
    assert "DISAGREE" in out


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
        (["demo", "--device", "cuda:99"], "no device 'cuda:99'"),
        (["doctor", "--json", "--device", "gpu"], "choose from cpu"),
    ],
)
def test_bad_arguments(run, arguments, complaint):
    code, out, err = run(*arguments)
    assert (code, out) == (2, "")
    assert complaint in err
