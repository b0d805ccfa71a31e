"""benchmarks/ under pytest-benchmark's flags. A clock that the entrants advance sets the times."""

import json
import shutil
import sys
from types import SimpleNamespace

import pytest
import torch

from oversquash_ext import _native

import workloads
from support import ROOT

RACES = """
import pytest
import torch

import workloads
from limits import Cost
from racing import Target
from stand_in_clock import entrant


class Bound(Cost):
    def yardsticks(self, device):
        return {"copy": entrant("c", 1 / 128), "fresh copy": entrant("f", 1 / 64)}


@pytest.mark.parametrize(("name", "peer_seconds"), [("cora", 1 / 16), ("mesh", 1 / 4)])
def test_race(race, device, name, peer_seconds):
    workloads.load(name, device, width=5)
    peers = {"slow": entrant("s", 1), "quick": entrant("q", peer_seconds)}
    target, cost = Target(mean=3.9, each=3, named={"mesh": 8}), Bound(8, target=0.6)
    race("sum", name, entrant("o", 1 / 32), peers, cost=cost, cpu=target, same_result=False)


def test_by_hand(stopwatch, report):
    seconds = stopwatch({"command": entrant("h", 2)})["command"]
    report("command", "any", "seconds", seconds, at_most=2)
    report("command", "any", "peak GB", 1.5)
"""
ONE_CALL = "--benchmark-max-time=0", "--benchmark-min-rounds=1"


@pytest.fixture(scope="module")
def races(tmp_path_factory):
    folder = tmp_path_factory.mktemp("races")
    shutil.copy(ROOT / "benchmarks/conftest.py", folder)
    (folder / "test_races.py").write_text(RACES)
    return folder


@pytest.fixture(scope="module")
def clock():
    found = SimpleNamespace(now=0.0, calls=[])

    def entrant(letter, seconds):
        def call():
            found.now += seconds
            found.calls.append(letter)

        return call

    def perf_counter():
        return found.now

    perf_counter.__module__ = "stand_in_clock"  # pytest-benchmark finds it by name.
    found.entrant, found.perf_counter = entrant, perf_counter
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "stand_in_clock", found)
        yield found


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs pytest in this process, since another would import torch again."""
    for name in ("PYTEST_XDIST_WORKER", "PYTEST_ADDOPTS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)
    speeds = iter(range(100))
    monkeypatch.setattr("pytest_benchmark.plugin.get_cpu_info", lambda: {"hz_actual": next(speeds)})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(workloads, "DATA", None)

    def main(*arguments):
        (path := tmp_path / "run.json").unlink(missing_ok=True)
        flags = [f"--benchmark-json={path}", "-q"]
        flags += ["-p", "no:cacheprovider", "-p", "no:hypothesispytest", "--assert=plain"]
        status = pytest.main([*map(str, arguments), *flags, "-c", str(ROOT / "pyproject.toml")])
        out, err = capsys.readouterr()
        saved = json.loads(text) if path.exists() and (text := path.read_text()) else None
        return SimpleNamespace(status=status, out=out, err=err, json=saved)

    return main


@pytest.fixture
def run_races(run, races, clock):
    """Also gives the entrants' letters, in the order of their calls."""

    def main(*flags, status=0):
        clock.calls.clear()
        found = run(races, "--benchmark-timer=stand_in_clock.perf_counter", *flags)
        assert found.status == status, found.out
        found.calls = "".join(clock.calls)
        return found

    return main


def test_by_default_entrants_take_seven_turns_of_a_tenth_of_a_second(run_races):
    found = run_races("-k", "cora or by_hand")
    assert found.calls == "oooo" + 7 * ("s" + "qq" + 13 * "c" + 7 * "f" + "oooo") + "h"
    race = found.json["benchmarks"][0]
    assert (race["stats"]["rounds"], race["options"]["min_rounds"]) == (28, 7)


@pytest.mark.filterwarnings("ignore:Not saving anything")
@pytest.mark.parametrize(
    ("flags", "calls"),
    [
        (ONE_CALL, "sqcfo" + "h"),
        (["--benchmark-max-time", "0"], 7 * "sqcfo" + "h"),
        (["--benchmark-max-time=0", "--benchmark-min-rounds=5"], 5 * "sqcfo" + 5 * "h"),
        (
            ["--benchmark-max-time=0.1", "--benchmark-min-rounds=2"],
            "oo" + 2 * "sqcccccccffffoo" + "hhh",
        ),
        (["--benchmark-only", *ONE_CALL], "sqcfo" + "h"),
        (["--benchmark-disable"], "o" + "h"),
        (["--benchmark-skip"], ""),
    ],
    ids=lambda value: " ".join(value) if not isinstance(value, str) else "",
)
def test_the_flags_set_the_calls(run_races, flags, calls):
    found = run_races("-k", "cora or by_hand", *flags)
    assert found.calls == calls
    assert ("scorecard" in found.out) == (found.json is not None) == ("s" in calls)


def test_a_flag_in_the_environment_counts(run_races, monkeypatch):
    monkeypatch.setenv("PYTEST_ADDOPTS", " ".join(ONE_CALL))
    assert run_races("-k", "cora").calls == "sqcfo"


def test_the_json_and_the_scorecard(run_races):
    found = run_races(*ONE_CALL)
    set_up = {"torch": torch.__version__, "threads": torch.get_num_threads(), "data": "generated"}
    set_up["instruction_set"] = _native.binary.instruction_set()
    assert set_up.items() <= found.json["machine_info"].items()

    cora, mesh, by_hand = (own["extra_info"] for own in found.json["benchmarks"])
    race = {"device": "cpu", "peer": "quick", "ratio": 2, "target": 3, "verdict": "short"}
    assert (race | {"limit_share": 0.25, "limit_set_by": "bytes"}).items() <= cora.items()
    sizes = {"graphs": 1, "nodes": 6000, "edges": 96_000, "width": 5}
    assert mesh["workloads"] == {"mesh": {"data": "generated", **sizes}}
    assert (mesh["ratio"], mesh["target"], mesh["verdict"]) == (8, 8, "met")
    assert [(own["value"], own["verdict"]) for own in by_hand["figures"]] == [
        (2, "met"),
        (1.5, None),
    ]

    expected = [
        "sum cpu mesh ratio 8.00 >= 8 met",
        "command cpu any seconds 2.00 <= 2 met",
        "sum cpu mean of 2 ratio 4.00 >= 3.9 met",
        "sum cpu cora ratio 2.00 >= 3 SHORT",
        "sum cpu cora share of the limit 0.250 >= 0.6 SHORT",
        "sum cpu mesh share of the limit 0.250 >= 0.6 SHORT",
        "3 met and 3 short, of 6 targets.",
    ]
    assert [" ".join(line.split()) for line in found.out.splitlines()[-9:-2]] == expected
    assert "peak GB" in found.out.partition("other figures")[2].partition("scorecard")[0]
    scorecard = found.json["scorecard"]
    assert (scorecard["met"], scorecard["short"], len(scorecard["targets"])) == (3, 3, 6)


def test_a_comparison_warns_only_of_unlike_runs(run_races, set_threads, recwarn):
    def warnings_of(*flags):
        recwarn.clear()
        found = run_races("-k", "by_hand", *flags)
        return found.out + found.err + "".join(str(own.message) for own in recwarn)

    set_threads(1)
    warnings_of("--benchmark-save=first")
    assert "machine_info is different" not in warnings_of("--benchmark-compare")
    set_threads(2)
    assert "threads is 2 now, and was 1" in warnings_of("--benchmark-compare")


def test_real_data_is_told_from_generated(tmp_path, monkeypatch):
    workloads.load("cora", "cpu")  # From now on it is cached.
    monkeypatch.setattr(workloads, "DATA", tmp_path)
    monkeypatch.setattr(workloads, "USED", used := {})
    (tmp_path / "set").mkdir()
    (tmp_path / "set/edges.txt").write_text("0 1\n")
    workloads.load("cora", "cpu"), workloads.load("mesh", "cpu"), workloads.real("set")
    assert [own["data"] for own in used.values()] == ["real", "generated", "real"]
    assert used["set"]["bytes"] == 4


def test_every_file_counts_as_benchmarks():
    """`--benchmark-skip` and `--benchmark-only` go by the same sign."""

    class Fixtures:
        def pytest_collection_finish(self, session):
            self.items = session.items

    seen = Fixtures()
    assert pytest.main([str(ROOT / "benchmarks"), "--collect-only", "-qq"], [seen]) == 0
    assert {item.path for item in seen.items} == set(ROOT.glob("benchmarks/test_*.py"))
    assert [item.nodeid for item in seen.items if "stopwatch" not in item.fixturenames] == []
    assert all("benchmark" in item.fixturenames for item in seen.items)


def test_real_races_bring_their_targets(run):
    tests = [
        "test_attention.py::test_over_edges[cpu-gat-7-peptides]",
        "test_small_batch.py::test_accelerated[cpu-GraphConv-32]",
    ]
    found = run(*(ROOT / "benchmarks" / own for own in tests), *ONE_CALL)
    assert found.status == 0, found.out
    targets = found.json["scorecard"]["targets"]
    assert {(own["workload"], own["measure"], own["at_least"]) for own in targets} == {
        ("mean of 1", "ratio", 7),
        ("peptides", "share of the limit", 0.6),
        ("GraphConv", "ratio", 1),
    }
