import json
import shutil
import sys
from pathlib import Path

import filelock
import pytest
import torch

from oversquash_ext.training._formats import read_checkpoint

from relational_support import write_molecules, write_programs
from run_support import (
    command,
    contents,
    log_of,
    read_metrics,
    refuse,
    resuming_from,
    succeed,
    toy_tables,
    write_tables,
)

TREE = ("tree", "--preset", "smoke", "--dim", 4, "--depth", 2)
STORED = Path(__file__).parent / "stored"


def test_what_a_folder_holds(tmp_path, device):
    report = succeed(*TREE, "--out", tmp_path, "--device", device)
    run = json.loads((tmp_path / "run.json").read_text())
    assert (run["format"], run["version"], run["config"]) == ("oversquash-run", 1, report["config"])
    assert run["versions"]["torch"] == torch.__version__
    rows = read_metrics(tmp_path / "metrics.jsonl")
    assert [row["period"] for row in rows] == [1, 2, 3]
    result = json.loads((tmp_path / "result.json").read_text())
    assert result["train_accuracy"] == max(row["train_accuracy"] for row in rows)
    assert read_checkpoint(tmp_path / "checkpoint.pt")["model"]["readout.weight"].shape == (5, 4)


def test_the_default_folder_tells_runs_apart(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    changes = [(), (), ("--seed", 1), ("--fa",), ("--dim", 8), ("--chain",)]
    assert len({succeed(*TREE, *change)["folder"] for change in changes}) == 5
    assert len(list((tmp_path / "oversquash-runs").iterdir())) == 5


def test_no_run_overwrites_another(tmp_path):
    data, out = write_tables(tmp_path / "data", toy_tables()), ("--out", tmp_path / "run")
    first, before = succeed(*TREE, *out), contents(tmp_path / "run")
    assert succeed(*TREE, *out, "--minutes", 5, "--threads", 1) == first
    assert "seed is 11 there and 3 here" in refuse(*TREE, *out, "--seed", 3)
    assert "experiment is tree there and tu here" in refuse("tu", "--data", data, *out)
    assert contents(tmp_path / "run") == before


def test_other_data_make_another_run(tmp_path):
    flags = ("tu", "--preset", "smoke", "--model", "nostruct", "--out", tmp_path / "run", "--data")
    tables = toy_tables()
    first = succeed(*flags, write_tables(tmp_path / "data", tables))
    assert succeed(*flags, write_tables(tmp_path / "moved", tables, end="\r\n")) == first
    tables["graph_labels"][0] = [1]
    assert "data differs" in refuse(*flags, write_tables(tmp_path / "data", tables))


@pytest.mark.parametrize("name", ["run.json", "result.json", "checkpoint.pt", "metrics.jsonl"])
def test_a_strangers_files_are_left_alone(tmp_path, name):
    (tmp_path / name).write_text("[1]")
    assert name in refuse(*TREE, "--out", tmp_path)
    assert contents(tmp_path) == {tmp_path / name: b"[1]"}


def test_a_strangers_lock_file_is_left_alone(tmp_path):
    (tmp_path / ".lock").write_text("mine")
    assert ".lock is not ours" in refuse(*TREE, "--out", tmp_path)
    assert (tmp_path / ".lock").read_text() == "mine"


@pytest.mark.parametrize("name", ["checkpoint.pt", "result.json"])
def test_the_files_of_another_configuration_are_refused(tmp_path, name):
    flags = (*TREE, "--type", "gin")
    old, new = shutil.copytree(STORED / "version-1/tree", tmp_path / "old"), tmp_path / "new"
    succeed(*flags, "--seed", 3, "--minutes", 0, "--out", new)
    theirs = (new / name).read_bytes()
    shutil.copy(old / name, new)
    (old / name).write_bytes(theirs)
    before = contents(tmp_path)
    assert f"{name} does not belong" in refuse(*flags, "--seed", 3, "--out", new)
    assert f"{name} does not belong" in refuse(*flags, "--out", old)
    assert contents(tmp_path) == before


def test_an_old_checkpoint_must_agree_with_its_log(tmp_path):
    folder = shutil.copytree(STORED / "version-1/tree", tmp_path / "run")
    shutil.copy(STORED / "version-1/width/dim-2/metrics.jsonl", folder)
    assert "metrics.jsonl differs" in refuse(*TREE, "--type", "gin", "--out", folder)


def test_a_finished_search_stays_when_its_trials_are_deleted(tmp_path):
    folder = shutil.copytree(STORED / "version-1/width", tmp_path / "run")
    shutil.rmtree(folder / "dim-2")
    before = contents(folder)
    search = ("tree", "--preset", "smoke", "--depth", 1, "--max-epochs", 2, "--least-width", 2)
    assert succeed(*search, "--out", folder, "--minutes", 0)["stopped"] == "no width fits"
    assert contents(folder) == before


def test_a_folder_in_use_or_unusable(tmp_path):
    with filelock.FileLock(tmp_path / ".lock"):
        assert "another process is training" in refuse(*TREE, "--out", tmp_path)
    (tmp_path / "file").touch()
    assert "cannot write to" in refuse(*TREE, "--out", tmp_path / "file")


def with_another_weight(path, checkpoint):
    weight = checkpoint["model"]["readout.weight"].numpy()
    return path.read_bytes().replace(weight.tobytes(), (-weight).tobytes())


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path, _: path.write_bytes(path.read_bytes()[:999]), "damaged"),
        (lambda path, _: path.write_bytes(b""), "damaged"),
        (lambda path, old: path.write_bytes(with_another_weight(path, old)), "damaged"),
        (
            lambda path, old: torch.save(old | {"x": Touches(path.with_name("ran"))}, path),
            "more than",
        ),
        (lambda path, old: torch.save(old | {"version": 2}, path), "version 2"),
        (lambda path, old: torch.save(old | {"model": {}}, path), "does not belong"),
        (lambda path, old: torch.save(old["model"], path), "not an oversquash checkpoint"),
    ],
)
def test_a_spoiled_checkpoint(tmp_path, spoil, message):
    succeed(*TREE, "--out", tmp_path, "--minutes", 0)
    path = tmp_path / "checkpoint.pt"
    spoil(path, torch.load(path))
    before = contents(tmp_path)
    error = refuse(*TREE, "--out", tmp_path)
    assert message in error
    assert "checkpoint.pt" in error
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seconds": "1"}, "result.json: seconds is not valid. Expected `float`, got `str`"),
        ({"seconds": 10**400}, "result.json: seconds is not valid. Number out of range"),
        ({"chance": 25}, "result.json: chance is not valid. Expected `float` <= 1.0"),
        ({"epochs": True}, "result.json: epochs is not valid. Expected `int`, got `bool`"),
        ({"departures": ["", 3]}, "result.json: departures[1] is not valid. Expected `str`"),
        ({"examples": float("nan")}, "result.json is damaged"),
    ],
)
def test_an_edited_result(tmp_path, change, message):
    path = shutil.copytree(STORED / "version-1/tree", tmp_path / "run") / "result.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert message in refuse(*TREE, "--type", "gin", "--out", path.parent, "--minutes", 0)
    assert message in succeed("report", tmp_path)["left_out"]["run"]


def test_a_non_finite_loss(tmp_path):
    flags = (*TREE, "--no-layer-norm", "--learning-rate", 1e30, "--batch-size", 8)
    for _ in range(2):
        status, out, err = command(*flags, "--out", tmp_path, "--checkpoint-seconds", 0, "--json")
        assert status == 1
        assert "the loss is not finite" in err
        assert json.loads(out)["stopped"] == "non-finite loss"
    weights = read_checkpoint(tmp_path / "checkpoint.pt")["model"]
    assert all(tensor.isfinite().all() for tensor in weights.values())


def test_tensorboard_shows_each_round_once(tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    flags = (*TREE, "--out", tmp_path, "--tensorboard")
    succeed(*flags, "--minutes", 0)
    succeed(*flags)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("train_loss")
    assert [event.step for event in events] == [1, 2, 3]
    losses = [row["train_loss"] for row in log_of(tmp_path)]
    assert [event.value for event in events] == pytest.approx(losses)
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    assert "oversquash-ext[tensorboard]" in refuse(*flags)


def test_runs_of_format_version_1_report_and_resume(tmp_path):
    """A release wrote `stored`. Never write it anew: add a folder for each later version."""
    runs = shutil.copytree(STORED / "version-1", tmp_path / "runs")
    report = succeed("report", runs)
    assert (report["runs"], report["left_out"]) == (6, {})
    assert "| not counted |" in (runs / "report/report.md").read_text("utf-8")

    with resuming_from(runs / "tree"):
        assert succeed(*TREE, "--type", "gin", "--out", runs / "tree")["stopped"] == "last epoch"

    data = write_tables(tmp_path / "data", toy_tables())
    flags = ("tu", "--data", data, "--preset", "smoke", "--layers", 1, "--folds", 0)
    flags += ("--pooling", "sum")
    with resuming_from(runs / "tu/fold-0/point-0"):
        resumed = succeed(*flags, "--out", runs / "tu")
    assert resumed["stopped"] == "last fold"
    # Two of these graphs are copies, so a new run draws other folds.
    assert "may be parted" in resumed["assumptions"][-1]
    anew = succeed(*flags, "--minutes", 0, "--out", tmp_path / "anew")
    assert anew["config"]["data"]["sha256"] != resumed["config"]["data"]["sha256"]

    search = ("tree", "--preset", "smoke", "--depth", 1, "--max-epochs", 2, "--least-width", 2)
    stored = json.loads((runs / "width" / "result.json").read_text())
    assert succeed(*search, "--out", runs / "width")["tried"] == stored["tried"]

    # Gzip's bytes, and so the data's digest, would depend on the version of zlib.
    data = write_programs(write_molecules(tmp_path / "plain", suffix=".jsonl"), suffix=".jsonl")
    flags = ("--preset", "smoke", "--layers", 1, "--width", 2, "--fa", "--data", data)
    for name in ("qm9", "varmisuse"):
        with resuming_from(runs / name):
            assert succeed(name, *flags, "--out", runs / name)["periods"] == 2
